"""Drives `PROGRAM mcp` with the official client, in the fixture program's folder."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from mcp import ClientSession, StdioServerParameters, stdio_client
from mcp.types import TextContent

META = 'export const meta = { name: "own", description: "The agent\'s" };\n'


@asynccontextmanager
async def connect(*options: str) -> AsyncIterator[ClientSession]:
    server = StdioServerParameters(command=sys.argv[1], args=["mcp", *options])
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield session


async def call(session: ClientSession, tool: str, says: str, **arguments: object) -> None:
    """`says` begins with ! if the call is to be refused."""
    result = await session.call_tool(tool, arguments)
    text = "".join(part.text for part in result.content if isinstance(part, TextContent))
    assert bool(result.is_error) == says.startswith("!"), text
    assert says.removeprefix("!") in text, text


async def main() -> None:
    async with connect("--max-usd", "0.05") as session:
        names = {tool.name for tool in (await session.list_tools()).tools}
        assert names == {"workflows", "start", "status", "result", "resume", "stop"}, names
        await call(session, "workflows", "goals: Vec<String>")
        await call(session, "start", "!export const meta", script="return 1")
        await call(session, "start", "!script.js:2", script=META + "return (;")
        await call(session, "start", "!agnet is not defined", script=META + "await agnet('a');")
        await call(session, "start", "!goals", workflow="shout", args={})
        for tool in ["status", "result", "resume", "stop"]:
            await call(session, tool, "!not started through this server", id="typed")
        held = META + "return [await agent('first'), await agent(`hold ${args}`)];"
        await call(session, "start", "Started run own:1", script=held, args="a")

    # The agent has gone, and its run has not.
    Path("a.go").touch()
    async with connect("--max-usd", "0.03") as session:
        await call(session, "status", "is completed", id="own:1", wait_seconds=50)
        await call(session, "result", '["FIRST","HOLD A"]', id="own:1")
        edited = META + "return [await agent('first'), await agent('second')];"
        await call(session, "resume", "Resumed", id="own:1", script=edited)
        await call(session, "status", "1 succeeded, 0 failed, 1 replayed", id="own:1", wait_seconds=50)

        await call(session, "start", "Started run quiz:1", workflow="quiz")
        await call(session, "status", "Only a person can settle this", id="quiz:1", wait_seconds=50)
        await call(session, "result", "!is waiting", id="quiz:1")
        await call(session, "stop", "is stopped", id="quiz:1")

        # Within its own cap, but the session has spent a cent already.
        await call(session, "start", "Started", workflow="shout", args={"goals": ["x", "y", "z"]})
        await call(session, "status", "is used up", id="shout:1", wait_seconds=50)
        await call(session, "stop", "is stopped", id="shout:1")


asyncio.run(main())
