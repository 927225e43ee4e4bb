//! `list`.

use super::closing::{paint, reason, wait};
use super::{Format, launch::tag};
use crate::advice::is_halted;
use crate::exit::Outcome;
use crate::text::{ago, line, number, table};
use crate::{output, session::Session};
use workflow_runtime::{ErrorKind, RunFilter, RunInfo, RunState, Summary};

#[derive(clap::Args)]
pub(crate) struct List {
    /// Only runs of this workflow
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
    /// Only runs in these states: pending, running, waiting, interrupted, stopped, failed, completed
    #[arg(long, value_delimiter = ',')]
    state: Vec<RunState>,
    /// Only runs with this tag
    #[arg(long, value_name = "NAME=VALUE", value_parser = tag)]
    tag: Vec<(String, String)>,
    /// At most this many
    #[arg(long, short = 'n', value_name = "N", default_value_t = 50)]
    limit: u32,
    /// Every run that matches
    #[arg(long, conflicts_with = "limit")]
    all: bool,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let mut filter = self.workflow.into_iter().fold(RunFilter::new(), RunFilter::workflow);
        filter = self.state.into_iter().fold(filter, RunFilter::state);
        filter = self.tag.into_iter().fold(filter, |filter, (name, value)| filter.tag(name, value));
        let limit = self.limit as usize;
        if !self.all {
            filter = filter.limit(limit.saturating_add(1));
        }
        let mut runs = match session.reader() {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            reader => reader?.list(filter).await?,
        };
        if !self.all && runs.len() > limit {
            runs.truncate(limit);
            output::note(format_args!("These are the newest {limit}; --all lists the rest too."));
        } else if runs.is_empty() && !self.format.json {
            output::note("There are no such runs.");
        }
        self.format.print(&runs, || rows(&runs))
    }
}

pub(super) fn rows(runs: &[RunInfo]) -> String {
    // Most runs have neither, and an empty column takes no room.
    let has_handled = runs.iter().any(|run| run.summary.handled > 0);
    let has_kept = runs.iter().any(|run| run.summary.kept > 0);
    let only = |shown: bool, cell: String| if shown { cell } else { String::new() };
    let mut head = [
        "ID", "WORKFLOW", "STATE", "STEPS", "FAILED", "HANDLED", "KEPT", "TOKENS", "COST",
        "UPDATED", "",
    ];
    for (column, shown) in [(5, has_handled), (6, has_kept)] {
        head[column] = if shown { head[column] } else { "" };
    }
    let rows = runs.iter().map(|run| {
        let Summary { succeeded, failed, handled, replayed, kept, spent, .. } = run.summary;
        let halt = run.summary.error.as_ref().filter(|_| is_halted(run));
        [
            line(&run.id, 256),
            line(&run.workflow, 60),
            paint(run.state).to_string(),
            number(succeeded + replayed),
            number(failed),
            only(has_handled, number(handled)),
            only(has_kept, number(kept)),
            number(spent.tokens),
            spent.usd.to_string(),
            ago(run.updated),
            halt.map(|it| format!("halted: {}", line(&reason(it), 300)))
                .or(wait(run))
                .unwrap_or_default(),
        ]
    });
    let head = (!runs.is_empty()).then(|| head.map(String::from));
    table(&head.into_iter().chain(rows).collect::<Vec<_>>())
}
