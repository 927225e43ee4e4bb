//! Runs a command against a step's commit.

use super::{
    blocking,
    checkout::{Checkout, Purpose},
    git::Repository,
};
use crate::{
    Config,
    keys::Keys,
    process::{Excerpt, Job},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::Path};
use workflow_runtime::{Changes, Result, StepCtx, Workspace, step};

/// How much of each end of the output is kept.
const END_BYTES: usize = 32 * 1024;

/// How a command went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ran {
    /// The commit that it ran against.
    pub commit: String,
    /// Its exit status. Death by a signal gives 128 and the signal's number.
    pub code: i32,
    /// Its standard output and error. Of a long one, the first and the last 32 KiB.
    pub output: String,
}

impl Ran {
    /// Whether its exit status is 0.
    pub fn passed(&self) -> bool {
        self.code == 0
    }
}

/// Runs a `sh` command line at the root of a fresh worktree of the changes' commit, which is then
/// thrown away. A command that fails is a result, not an error.
///
/// The code that it runs is an agent's, so it is not given the vendors' keys and cannot approve
/// anything, and whatever it leaves running is ended. Nothing else confines it.
#[step]
pub async fn run_command(ctx: &StepCtx, changes: &Changes, command: &str) -> Result<Ran> {
    let top = changes.repository.clone();
    let repository = blocking(move || Repository::around(Path::new(&top))).await?;
    let checkout = Checkout::open(repository, changes.clone(), Purpose::Scratch, ctx).await?;

    let keys = Keys::gather(&Config::default(), &BTreeMap::new(), true);
    let mut job = Job::shell(command, checkout.directory())?;
    keys.variables().iter().for_each(|name| _ = job.command.env_remove(name));
    let mut output = Excerpt::new(END_BYTES);
    let ended = job.run(ctx, ctx.cancelled(), |bytes| output.push(bytes)).await;
    let commit = Box::new(checkout).close().await?.commit;
    let code = ended?.code.ok_or("the command was stopped")?;
    Ok(Ran { commit, code, output: keys.redact(output.text()) })
}
