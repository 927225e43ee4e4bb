#!/usr/bin/env python3
"""Times `cargo check` of a workflow of one step and of 200, each step a function of its own."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MANIFEST = f"""
[package]
name = "many-steps"
edition = "2024"

[dependencies]
workflow-runtime = {{ path = '{ROOT / "workflow-runtime"}' }}
"""


def source(steps: int) -> str:
    functions = "".join(
        f"#[step] async fn step{n}(_: &StepCtx, x: u64) -> Result<u64> {{ Ok(x + {n + 1}) }}\n"
        for n in range(steps)
    )
    calls = "".join(f"let x = step{n}(ctx, x).await?;\n" for n in range(steps))
    workflow = f"pub async fn all(ctx: &mut Ctx, x: u64) -> Result<u64> {{ {calls} Ok(x) }}"
    return f"use workflow_runtime::prelude::*;\n{functions}#[workflow] {workflow}\n"


def check(crate: Path, steps: int) -> float:
    (crate / "src/lib.rs").write_text(source(steps))
    settings = {"CARGO_TARGET_DIR": str(ROOT / "target"), "CARGO_INCREMENTAL": "0"}
    start = time.perf_counter()
    subprocess.run(["cargo", "check", "--quiet"], cwd=crate, env=os.environ | settings, check=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        crate = Path(folder)
        (crate / "src").mkdir()
        (crate / "Cargo.toml").write_text(MANIFEST)
        shutil.copy(ROOT / "Cargo.lock", crate)
        check(crate, 2)
        samples = [(check(crate, 1), check(crate, 200)) for _ in range(5)]
    one, many = (statistics.median(times) for times in zip(*samples))
    print(f"1 step: {one:.2f} s; 200 steps: {many:.2f} s; added: {many - one:.2f} s")


if __name__ == "__main__":
    main()
