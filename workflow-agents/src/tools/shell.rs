//! The built-in `shell` and `read_only_shell` tools.

use super::{RESULT_BYTES, StepDir};
use crate::{process::run_shell, tool};
use std::time::Duration;
use workflow_runtime::{Result, StepCtx};

const DEFAULT_SECONDS: u64 = 600;

/// Runs a command with `sh` in the working directory, and returns its output and exit status.
/// Whatever it leaves running is ended.
#[tool(crate = crate)]
pub(super) async fn shell(
    ctx: &StepCtx,
    dir: &StepDir,
    /// The command line.
    command: String,
    /// How many seconds it may take; 600 if not given.
    timeout: Option<u64>,
) -> Result<String> {
    run(ctx, dir, true, &command, timeout).await
}

/// Runs a command with `sh` in the working directory, such as `git diff` or `wc`, and returns its
/// output and exit status. It cannot change files outside /tmp.
#[tool(crate = crate, read_only)]
pub(super) async fn read_only_shell(
    ctx: &StepCtx,
    dir: &StepDir,
    /// The command line.
    command: String,
    /// How many seconds it may take; 600 if not given.
    timeout: Option<u64>,
) -> Result<String> {
    run(ctx, dir, false, &command, timeout).await
}

async fn run(
    ctx: &StepCtx,
    dir: &StepDir,
    writes: bool,
    command: &str,
    timeout: Option<u64>,
) -> Result<String> {
    let seconds = timeout.unwrap_or(DEFAULT_SECONDS);
    let limit = tokio::time::sleep(Duration::from_secs(seconds));
    let sandbox = dir.sandbox(ctx, writes).await?;
    if sandbox.is_none() && !writes {
        return Err("only the sandbox can keep a command from writing, and it is off".into());
    }
    let (code, output) =
        run_shell(ctx, sandbox, dir.path(), command, &dir.keys, RESULT_BYTES / 4, limit).await?;
    let verdict = match code {
        Some(code) => format!("exit status: {code}"),
        None => format!("ended after {seconds} s"),
    };
    Ok(format!("{output}\n[{verdict}]"))
}
