//! The built-in `shell` tool. Nothing confines it.

use super::{RESULT_BYTES, StepDir};
use crate::{
    process::{Excerpt, Job},
    tool,
};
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
    let mut job = Job::shell(&command, dir.path())?;
    for variable in dir.keys.variables() {
        job.command.env_remove(variable);
    }
    let mut output = Excerpt::new(RESULT_BYTES / 4);
    let seconds = timeout.unwrap_or(DEFAULT_SECONDS);
    let limit = tokio::time::sleep(Duration::from_secs(seconds));
    let verdict = match job.run(ctx, limit, |bytes| output.push(bytes)).await?.code {
        Some(code) => format!("exit status: {code}"),
        None => format!("ended after {seconds} s"),
    };
    Ok(format!("{}\n[{verdict}]", output.text()))
}
