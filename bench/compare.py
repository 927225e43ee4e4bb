#!/usr/bin/env python3
"""Times the runtime and its peers in turn, and prints the medians and their ratios.

Each sample is a new process on a new store under $TMPDIR, which must be a real disk.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

PEERS = {
    "durare:sqlite": "Its default: no sync",
    "durare:sqlite-normal": "No sync, one connection",
    "durare:sqlite-full": "Synced, one connection",
    "durare:postgres": "Synced",
    "floor:sqlite-normal": "No sync",
    "floor:sqlite-full": "Synced",
}

# A workload, its size, our store, and the peers that it is held against.
CASES = [
    ("fanout", 1000, "sqlite", ["durare:sqlite", "floor:sqlite-full"]),
    ("fanout", 10_000, "sqlite", ["durare:sqlite", "floor:sqlite-full"]),
    ("runs", 1000, "sqlite", ["durare:sqlite"]),
    ("replay", 1000, "sqlite", ["durare:sqlite", "durare:sqlite-full", "floor:sqlite-full"]),
    ("seq", 1000, "sqlite", ["durare:sqlite-full", "floor:sqlite-full"]),
    ("seq", 1000, "relaxed", ["durare:sqlite-normal", "floor:sqlite-normal"]),
    ("pipeline", 200, "sqlite", ["durare:sqlite"]),
    ("cold", 1, "sqlite", ["durare:sqlite"]),
    ("fanout", 1000, "postgres", ["durare:postgres"]),
    ("seq", 1000, "postgres", ["durare:postgres"]),
]


def build(folder: Path, *options: str) -> str:
    """Builds one program for release, and gives its path."""
    command = ["cargo", "build", "--release", "--locked", *options]
    command.append("--message-format=json-render-diagnostics")
    built = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    paths = (json.loads(line).get("executable") for line in built.stdout.splitlines())
    return str(next(path for path in paths if path))


def sample(bench: str, program: str, store: str, workload: str, n: int) -> str:
    """One line of JSON from `bench`, which starts `program` and checks its result."""
    environment = {**os.environ, "BENCH_PROGRAM": program}
    command = [bench, store, workload, str(n)]
    return subprocess.check_output(command, env=environment, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", help="only these, such as: fanout seq")
    add("--samples", type=int, default=5, help="of each side; 0 only builds")
    add("--postgres", action="store_true", help="also on a server from `pg_config`")
    add("--json", action="store_true", help="print each sample, and no table")
    options = parser.parse_args()
    known = {workload for workload, *_ in CASES}
    if unknown := set(options.workloads) - known:
        parser.error(f"{unknown.pop()} is none of: {', '.join(sorted(known))}")

    features = ["--features", "postgres"] if options.postgres else []
    bench = build(ROOT, "--package", "workflow-tests", "--bin", "bench", *features)
    theirs = build(ROOT / "bench")
    if options.samples < 1:
        return

    if not options.json:
        print("| Workload | Store | Ours | Peer | Its durability | Its time | Ratio |")
        print("|---|---|---|---|---|---|---|")
    for workload, n, ours, peers in CASES:
        if workload not in (options.workloads or known):
            continue
        if ours == "postgres" and not options.postgres:
            continue
        seconds: dict[str, list[float]] = {store: [] for store in [ours, *peers]}
        # In turn, since the time of a sync can change from one minute to the next.
        for _ in range(options.samples):
            for store, times in seconds.items():
                program = bench if store == ours else theirs
                line = sample(bench, program, store, workload, n)
                times.append(json.loads(line)["wall_s"])
                if options.json:
                    print(line, end="", flush=True)
        ms = {store: statistics.median(it) * 1e3 for store, it in seconds.items()}
        for peer in [] if options.json else peers:
            print(
                f"| `{workload}` {n:,} | {ours} | {ms[ours]:,.1f} ms | `{peer}` "
                f"| {PEERS[peer]} | {ms[peer]:,.1f} ms | {ms[peer] / ms[ours]:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
