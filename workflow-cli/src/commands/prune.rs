//! `prune`.

use super::{Format, list};
use crate::exit::{Failure, Outcome};
use crate::session::Session;
use crate::text::{count, line};
use serde::Serialize;
use std::collections::HashSet;
use std::time::Duration;
use workflow_runtime::{ErrorKind, RunFilter, RunInfo, RunState, Runner};

#[derive(clap::Args)]
pub(crate) struct Prune {
    /// Only runs that have not changed for this long, such as 12h or 30d
    #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Only runs of this workflow
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
    /// Runs in these states: completed, failed, stopped
    #[arg(long, value_delimiter = ',', default_value = "completed")]
    state: Vec<RunState>,
    /// Delete them. Without this they are only listed
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Default, Serialize)]
struct Report {
    deleted: bool,
    runs: Vec<RunInfo>,
    spared: Vec<Spared>,
}

#[derive(Serialize)]
struct Spared {
    id: String,
    reason: String,
}

impl Prune {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        use RunState::{Completed, Failed, Stopped};
        if let Some(state) =
            self.state.iter().find(|it| !matches!(it, Completed | Failed | Stopped))
        {
            return Err(Failure::usage(format_args!(
                "a run that is {state} is unfinished; stop it first"
            )));
        }
        let report = match session.reader() {
            Err(error) if error.kind() == ErrorKind::NotFound => Report::default(),
            reader => self.prune(&reader?).await?,
        };
        self.format.print(&report, || {
            let mut text = list::rows(&report.runs);
            for Spared { id, reason } in &report.spared {
                text += &format!("{}\n", line(&format!("Spared {id}: {reason}."), 999));
            }
            let runs = count(report.runs.len() as u64, "run");
            text + &match report.deleted {
                true if report.runs.is_empty() && !report.spared.is_empty() => {
                    "No run was deleted. Any worktrees that they had kept are saved and removed.\n"
                        .into()
                }
                _ if report.runs.is_empty() => "There is nothing to delete.\n".into(),
                true => format!("Deleted {runs}.\n"),
                false => format!("Add --yes to delete {runs}.\n"),
            }
        })
    }

    async fn prune(&self, runner: &Runner) -> Outcome<Report> {
        let filter = self.workflow.iter().fold(RunFilter::new(), RunFilter::workflow);
        let listed = runner.list(self.state.iter().copied().fold(filter, RunFilter::state)).await?;
        let age = self.older_than.unwrap_or_default();
        let (mut chosen, mut spared) = (Vec::new(), Vec::new());
        for run in listed.into_iter().filter(|run| run.updated.elapsed().unwrap_or_default() >= age)
        {
            match unmerged(runner, &run.id, self.yes).await? {
                Some(work) => {
                    spared.push(Spared { id: run.id, reason: format!("{work} is not merged") })
                }
                None => chosen.push(run),
            }
        }
        let runs = if self.yes {
            runner.delete(&chosen).await?
        } else {
            runner.deletable(&chosen).await?
        };
        let going: HashSet<_> = runs.iter().map(|run| &run.id).collect();
        let reason = "a fork that is kept descends from it, or it has just been resumed";
        let left = chosen.into_iter().filter(|run| !going.contains(&run.id));
        spared.extend(left.map(|run| Spared { id: run.id, reason: reason.into() }));
        Ok(Report { deleted: self.yes, runs, spared })
    }
}

/// Where some of a run's unmerged work is. With `clear`, a run that has none loses its refs.
#[cfg(feature = "models")]
async fn unmerged(runner: &Runner, id: &str, clear: bool) -> Outcome<Option<String>> {
    use workflow_agents::worktree;
    crate::directory::moves(&runner.status(id).await?).install();
    let work = match clear {
        true => worktree::prune(runner, id).await?,
        false => worktree::unmerged(runner, id).await?,
    };
    Ok(work.into_iter().next().map(|work| work.location))
}

/// Without git support any refs simply stay.
#[cfg(not(feature = "models"))]
async fn unmerged(_: &Runner, _: &str, _: bool) -> Outcome<Option<String>> {
    Ok(None)
}
