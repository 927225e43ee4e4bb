//! `ops dispatch`, and keeping a master from getting round it.

use super::super::detach;
use super::super::launch::{Options, Run};
use super::super::supervise::{self, is_supervise};
use crate::exit::{Failure, Outcome};
use crate::session::{IfMissing, Session};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::PathBuf;
use tokio::task::block_in_place;
use workflow_harness::ops::{Caller, Ops};
use workflow_harness::supervise::Plan;
use workflow_runtime::Workflow;

/// What `supervise` takes, apart from what the track decides.
const MOOT: [&str; 4] = ["args", "model", "allow_writes", "dry_run"];

#[derive(clap::Args)]
#[command(mut_args(|arg| {
    let is_moot = MOOT.contains(&arg.get_id().as_str());
    arg.hide(is_moot)
}))]
pub(super) struct Dispatch {
    /// The track
    track: String,
    /// The task file, such as tasks.toml
    #[arg(conflicts_with_all = MOOT)]
    file: PathBuf,
    #[command(flatten)]
    options: Options,
}

impl Dispatch {
    pub async fn execute(self, ops: &Ops, session: &mut Session) -> Outcome {
        let Self { track, file, mut options } = self;
        // Before the dispatch is recorded, as the detached process begins the command anew.
        let handed_over = match std::env::args_os().any(|it| it == "--detach") {
            true => detach::spawn(&session.hints)?,
            false if is_master() => detach::follow(|| Ok(()))?,
            false => None,
        };
        if let Some(exit) = handed_over {
            return Ok(exit);
        }
        let (id, plan) =
            block_in_place(|| Ok::<_, Failure>(ops.dispatch(&track, supervise::read(&file)?)?))?;
        options.args = Some(json!({ "plan": plan }).to_string());
        let ended =
            Run::new(supervise::workflow().name(), Some(id), options).execute(session).await;
        let settled = block_in_place(|| ops.settle(&track));
        ended.and_then(|exit| Ok(settled.map(|()| exit)?))
    }
}

fn is_master() -> bool {
    matches!(Caller::agent(), Some(Caller::Master(_)))
}

/// A copy of a run would belong to no track.
pub(crate) fn refuse_master(action: &str) -> Outcome<()> {
    match is_master() {
        true => Err(Failure::failed(format_args!("a master may not {action}; use `ops dispatch`"))),
        false => Ok(()),
    }
}

/// Lets a master run `supervise` only as a track's run that its role still allows. Without an
/// `input`, the run's own is checked.
pub(crate) async fn guard(
    session: &mut Session,
    workflow: &Workflow,
    run: Option<&str>,
    input: Option<&str>,
) -> Outcome<()> {
    if !is_supervise(workflow) || !is_master() {
        return Ok(());
    }
    let Some(run) = run else { return refuse_master("supervise tasks outside a track") };
    let ops = super::open(session, None, IfMissing::Fail)?;
    let input: Value = match input {
        Some(input) => serde_json::from_str(input).map_err(Failure::usage)?,
        None => {
            // A resume outlives the master as a dispatch does.
            let track = run.strip_prefix("ops.").and_then(|it| Some(it.rsplit_once('.')?.0));
            let settle = || Ok(block_in_place(|| track.map_or(Ok(()), |it| ops.settle(it)))?);
            if let Some(exit) = detach::follow(settle)? {
                std::process::exit(exit as i32);
            }
            session.reader()?.input(run).await?
        }
    };
    let plan = Plan::deserialize(&input["plan"]).map_err(Failure::usage)?;
    Ok(block_in_place(|| ops.check_resume(run, &plan))?)
}
