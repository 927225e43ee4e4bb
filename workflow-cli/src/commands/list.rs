//! `list`.

use super::{Format, closing::paint, launch::tag};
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
    let head = ["ID", "WORKFLOW", "STATE", "STEPS", "FAILED", "TOKENS", "COST", "UPDATED"];
    let rows = runs.iter().map(|run| {
        let Summary { succeeded, failed, replayed, spent, .. } = run.summary;
        [
            line(&run.id, 256),
            line(&run.workflow, 60),
            paint(run.state).to_string(),
            number(succeeded + replayed),
            number(failed),
            number(spent.tokens),
            spent.usd.to_string(),
            ago(run.updated),
        ]
    });
    let head = (!runs.is_empty()).then(|| head.map(String::from));
    table(&head.into_iter().chain(rows).collect::<Vec<_>>())
}
