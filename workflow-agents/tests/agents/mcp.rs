//! MCP servers. The real ones are `mcp-server-everything`, from the npm package
//! `@modelcontextprotocol/server-everything`, at the path in `WORKFLOW_TEST_MCP_SERVER`; and
//! `mcp_server.py`, for the Python in `WORKFLOW_TEST_MCP_PYTHON`.

use crate::{mock::*, support::*};
use axum::{
    http::StatusCode,
    response::{IntoResponse, Redirect},
};
use serde_json::{Value, json};
use workflow_agents::{McpServer, Models};
use workflow_runtime::{ErrorKind, Executor, Memory, Permissions, QuestionKind, Request};

async fn http_server() -> Mock {
    server_with(&[]).await
}

/// A call for the id `lost` gets no answer, and one for `wrong` an error of the protocol.
async fn server_with(more: &'static [&'static str]) -> Mock {
    Mock::new(move |Seen { body, .. }| {
        let tool = |name, hints: Value| json!({ "name": name, "inputSchema": { "type": "object" }, "annotations": hints });
        let result = match body["method"].as_str() {
            Some("initialize") => json!({
                "protocolVersion": "2025-06-18",
                "capabilities": { "tools": {} },
                "serverInfo": { "name": "notes", "version": "1" },
            }),
            Some("tools/list") => {
                let others = ["count", "drop"].iter().chain(more).map(|name| tool(*name, json!({})));
                let tools = [tool("get.note", json!({ "readOnlyHint": true }))].into_iter().chain(others);
                json!({ "tools": Value::from_iter(tools) })
            }
            Some("tools/call") if body["params"]["arguments"]["id"] == "lost" => {
                return StatusCode::BAD_GATEWAY.into_response();
            }
            Some("tools/call") if body["params"]["arguments"]["id"] == "wrong" => {
                let error = json!({ "code": -32602, "message": "no such id" });
                let answer = json!({ "jsonrpc": "2.0", "id": body["id"], "error": error });
                return ([("content-type", "application/json")], answer.to_string()).into_response();
            }
            Some("tools/call") if body["params"]["name"] == "count" => json!({
                "content": [{ "type": "image", "mimeType": "image/png", "data": "AP8A" }],
            }),
            Some("tools/call") => json!({
                "content": [{ "type": "text", "text": body["params"]["arguments"]["id"] }],
                "isError": body["params"]["name"] == "drop",
            }),
            Some(_) => return StatusCode::ACCEPTED.into_response(),
            None => return StatusCode::METHOD_NOT_ALLOWED.into_response(),
        };
        let answer = json!({ "jsonrpc": "2.0", "id": body["id"], "result": result });
        ([("content-type", "application/json")], answer.to_string()).into_response()
    })
    .await
}

#[tokio::test]
async fn a_servers_tools_write_unless_declared_read_only() {
    let server = http_server().await;
    let models = Models::new().mcp("notes", McpServer::url(&server.url).read_only(["count"]));
    let prepare = async |tool: &str| {
        let mut request = Request::new(agent().model("openai/m").tools([tool]), "Go.");
        models.prepare(&mut request).await.map(|()| request.agent.permissions)
    };
    assert_eq!(prepare("notes/get.note").await.unwrap(), Permissions::Read);
    assert_eq!(prepare("notes/count").await.unwrap(), Permissions::Read);
    assert_eq!(prepare("notes/drop").await.unwrap(), Permissions::Write);
    assert_eq!(prepare("notes").await.unwrap(), Permissions::Write);
    assert!(prepare("notes/nope").await.unwrap_err().message().ends_with("get.note, count, drop"));
    assert_eq!(server.seen().iter().filter(|seen| seen.body["method"] == "initialize").count(), 1);
}

#[tokio::test]
async fn a_results_image_follows_it_unless_the_model_refuses_images() {
    let server = http_server().await;
    for can_see in [true, false] {
        let mock = Mock::new(move |seen| match seen.body.to_string().contains("base64,AP8A") {
            _ if seen.number == 0 => calls(&[("notes__count", json!({}))]),
            true if can_see => says("seen"),
            true => refuses(400, json!("content must be a string")),
            false => says(seen.last()),
        })
        .await;
        let models = mock.models().mcp("notes", McpServer::url(&server.url));
        let done = ask(models, Job::by(agent().tools(["notes"]))).await.unwrap();
        assert_eq!(done.value, if can_see { "seen" } else { "[image 1]" });
    }
}

#[tokio::test]
async fn results_and_errors_come_back_over_http() {
    let server = http_server().await;
    let made =
        vec![("notes__get_note", json!({ "id": "a" })), ("notes__drop", json!({ "id": "b" }))];
    let offer = |models: Models| models.mcp("notes", McpServer::url(&server.url));
    assert_eq!(use_tools(offer, Job::by(agent().tools(["notes"])), made).await, ["a", "Error: b"]);
}

fn calls_of(server: &Mock) -> usize {
    server.seen().iter().filter(|seen| seen.body["method"] == "tools/call").count()
}

#[tokio::test]
async fn a_call_waits_for_its_approval_and_a_slip_in_that_list_is_an_error() {
    let server = http_server().await;
    let mock = Mock::new(|seen| match seen.last() {
        "Go." => calls(&[("notes__drop", json!({ "id": "a" }))]),
        result => says(result),
    })
    .await;
    let approving = |tool| mock.models().mcp("notes", McpServer::url(&server.url).approve([tool]));
    let job = Job::by(agent().tools(["notes/drop"]));
    let error = ask(approving("dorp"), job.clone()).await.unwrap_err();
    assert!(
        error.message().ends_with("`dorp`, but its tools are get.note, count, drop"),
        "{error}"
    );

    let runner = builder(approving("drop")).build().unwrap();
    let error = runner.run(one::with(job)).id("r").await.unwrap_err();
    assert_eq!((error.kind(), calls_of(&server)), (ErrorKind::Waiting, 0));
    runner.approve("r", "a0/t1/0", "ann").await.unwrap();
    runner.resume("r").workflow(one::workflow()).await.unwrap();
    assert_eq!((calls_of(&server), mock.seen().len()), (1, 2));
}

#[tokio::test]
async fn only_a_writing_call_with_no_answer_is_in_doubt() {
    let server = http_server().await;
    let offer = |models: Models| models.mcp("notes", McpServer::url(&server.url));
    let job = Job::by(agent().tools(["notes"]));
    let made = vec![
        ("notes__drop", json!({ "id": "wrong" })),
        ("notes__get_note", json!({ "id": "lost" })),
    ];
    let told = use_tools(offer, job.clone(), made).await;
    assert!(told[0].contains("no such id") && told[1].starts_with("Error: no answer"), "{told:?}");

    let mock = Mock::new(|_| calls(&[("notes__drop", json!({ "id": "lost" }))])).await;
    let runner = builder(offer(mock.models())).build().unwrap();
    assert_eq!(runner.run(one::with(job)).id("r").await.unwrap_err().kind(), ErrorKind::Waiting);
    let question = runner.question("r", None).await.unwrap();
    assert!(matches!(question.kind, QuestionKind::InDoubt { .. }), "{question:?}");
    assert_eq!((calls_of(&server), mock.seen().len()), (3, 1));
}

#[tokio::test]
async fn a_finished_step_replays_when_its_server_is_down_or_has_gained_a_tool() {
    let (server, grown) = (http_server().await, server_with(&["new"]).await);
    let down = Mock::new(|_| StatusCode::SERVICE_UNAVAILABLE.into_response()).await;
    let (mock, store) = (Mock::new(|_| says("done")).await, Memory::new());
    let runner = |server: &Mock| {
        let models = mock.models().mcp("notes", McpServer::url(&server.url));
        builder(models).store(store.clone()).register(one::workflow()).build().unwrap()
    };
    let job = Job::by(agent().tools(["notes", "notes/drop"]));
    runner(&server).run(one::with(job.clone())).id("r").await.unwrap();
    for server in [&grown, &down] {
        assert_eq!(runner(server).resume("r").await.unwrap()["value"], "done");
        assert_eq!(runner(server).fork("r").await.unwrap()["value"], "done");
        assert_eq!((server.seen().len(), mock.seen().len()), (0, 1));
    }
    runner(&grown).run(one::with(job)).await.unwrap();
    assert_eq!(mock.seen()[1].body["tools"][3]["function"]["name"], "notes__new");
}

#[tokio::test]
async fn a_server_that_does_not_start_ends_the_run_before_any_call() {
    let mock = Mock::new(|_| says("hi")).await;
    let folder = tempfile::tempdir().unwrap();
    let absent = McpServer::command(folder.path().join("absent").to_str().unwrap(), [""; 0]);
    for server in [absent, McpServer::command("git", ["--version"]), McpServer::default()] {
        let error =
            ask(mock.models().mcp("m", server), Job::by(agent().tools(["m"]))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.message().starts_with("cannot use the MCP server `m`: "), "{error}");
    }
    assert!(mock.seen().is_empty());
}

#[cfg(unix)]
#[tokio::test]
#[ignore = "needs an MCP server"]
async fn a_real_server_is_started_once_revived_and_closed() {
    use rustix::process::{Pid, Signal, kill_process, test_kill_process};
    let program =
        std::env::var("WORKFLOW_TEST_MCP_SERVER").expect("WORKFLOW_TEST_MCP_SERVER is not set");
    let starts = tempfile::NamedTempFile::new().unwrap();
    let server =
        McpServer::command("sh", ["-c", r#"echo $$ >> "$STARTS"; exec "$0" stdio"#, &program])
            .env("STARTS", starts.path().to_str().unwrap());
    let mock = Mock::new(|seen| match seen.last() {
        echoed if echoed.starts_with("Echo") => says(echoed),
        goal => calls(&[("all__echo", json!({ "message": goal }))]),
    })
    .await;
    let runner = builder(mock.models().mcp("all", server)).build().unwrap();
    for _run in 0..2 {
        let jobs = (0..8).map(|number| Job { agent: agent().tools(["all"]), ..Job::new(number) });
        for (number, done) in
            runner.run(many::with(jobs.collect())).await.unwrap().into_iter().enumerate()
        {
            assert_eq!(done.unwrap().value, format!("Echo: {number}"));
        }
    }
    let started = || {
        let ids = std::fs::read_to_string(&starts).unwrap();
        Vec::from_iter(ids.lines().map(|id| Pid::from_raw(id.parse().unwrap()).unwrap()))
    };
    let [first] = started()[..] else { panic!("{:?}", started()) };

    // A call that meets the dying server is told so, and this model then tries again.
    kill_process(first, Signal::KILL).unwrap();
    runner.run(one::with(Job::by(agent().tools(["all"])))).await.unwrap();
    let [_, second] = started()[..] else { panic!("{:?}", started()) };
    runner.shutdown(std::time::Duration::ZERO).await.unwrap();
    assert!(test_kill_process(second).is_err());
}

#[tokio::test]
async fn a_redirect_to_another_origin_is_not_followed() {
    let elsewhere = http_server().await;
    let target = elsewhere.url.clone();
    let server = Mock::new(move |_| Redirect::temporary(&target).into_response()).await;
    let models = server.models().mcp("m", McpServer::url(&server.url));
    let error = ask(models, Job::by(agent().tools(["m"]))).await.unwrap_err();
    assert!(error.message().contains("307") && elsewhere.seen().is_empty(), "{error}");
}

#[tokio::test]
#[ignore = "needs Python's `mcp` package"]
async fn a_real_server_with_no_handshake_gives_its_results_whole_and_once() {
    use tokio::io::{AsyncBufReadExt, BufReader};
    let python =
        std::env::var("WORKFLOW_TEST_MCP_PYTHON").expect("WORKFLOW_TEST_MCP_PYTHON is not set");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents/mcp_server.py");
    let mut http = tokio::process::Command::new(&python);
    http.args([script, "http"]).stdout(std::process::Stdio::piped()).kill_on_drop(true);
    let mut http = http.spawn().unwrap();
    let port = BufReader::new(http.stdout.take().unwrap()).lines().next_line().await.unwrap();
    let url = format!("http://127.0.0.1:{}/mcp", port.unwrap());

    for server in [McpServer::command(&python, [script]), McpServer::url(url)] {
        let plain = ["m__word", "m__numbers", "m__point", "m__rows"].map(|name| (name, json!({})));
        let pictures = ["png", "tiff"].map(|kind| ("m__picture", json!({ "kind": kind })));
        let made = [&plain[..], &pictures].concat();
        let job = Job::by(agent().tools(["m"]));
        let results = use_tools(|models| models.mcp("m", server), job, made).await;
        let rows = "Found 1 row.\n{\"rows\":[7]}";
        assert_eq!(results[..5], ["plain", "1\n2", r#"{"x":1}"#, rows, "[image 1]"]);
        assert!(results[5].starts_with("[an image that is not a PNG"), "{results:?}");
    }
}
