//! `show`: a run's tree, or one step of it.

use super::{Format, closing, follow, step};
use crate::exit::{Exit, Failure, Outcome};
use crate::session::Session;
use crate::text::{self, count, line, number};
use crate::tree::{Kind, Origin, Row, State, Tree};
use console::{StyledObject, style};
use serde::Serialize;
use workflow_runtime::{Decision, Question, RunInfo, RunState, Why};

/// A tree with more rows than this is folded.
const UNFOLDED: usize = 200;
/// The children of each sort, done and not, that a folded group still shows.
const CHILDREN: usize = 10;

#[derive(clap::Args)]
pub(crate) struct Show {
    /// The run
    id: String,
    /// A step, for its request, answer and transcript; or a part of the tree
    key: Option<String>,
    /// Do not fold a large tree
    #[arg(long)]
    all: bool,
    /// Print what the run's agents write, as they write it; with --json, every event
    #[arg(long, short, conflicts_with = "all")]
    follow: bool,
    /// Follow from after the event with this cursor
    #[arg(long, value_name = "CURSOR", requires = "follow")]
    after: Option<u64>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Report<'a> {
    run: &'a RunInfo,
    questions: &'a [Question],
    steps: &'a [Row],
    #[cfg(feature = "harness")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tasks: Vec<workflow_harness::supervise::Status>,
}

impl Show {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let (id, runner, mut tree) = (&self.id, session.reader()?, Tree::default());
        let key = self.key.as_deref().map(|key| session.key(id, key));
        let no_step = |key: &str| {
            let all = session.hints.command("show", &[id], "--all");
            Failure::usage(format_args!("run {id} has no step {key:?}; to list them: {all}"))
        };
        if self.follow {
            let after = self.after.unwrap_or_default();
            let is_found = follow::follow(&runner, id, key, after, self.format.json).await?;
            let unknown = key.filter(|_| !is_found && after == 0);
            return unknown.map_or(Ok(Exit::Done), |key| Err(no_step(key)));
        }
        let (run, questions) = (runner.status(id).await?, runner.questions(id).await?);
        tree.update(&runner, id).await?;
        let rows = tree.rows(key.unwrap_or_default(), run.state.is_owned(), &questions);

        let mut steps = rows.as_slice();
        if let Some(key) = key {
            let at = rows.iter().position(|row| &*row.key == key).ok_or_else(|| no_step(key))?;
            steps = &rows[at..=at + rows[at].descendants];
            if !rows[at].is_group() {
                let mut detail = step::Detail::read(&runner, id, &tree, &rows[at], None).await?;
                detail.steps = &steps[1..];
                return self.format.print(&detail, || detail.text(&session.hints, self.all));
            }
        }
        let report = Report {
            run: &run,
            questions: &questions,
            steps,
            #[cfg(feature = "harness")]
            tasks: match rows
                .iter()
                .filter_map(|row| row.label.as_deref())
                .any(workflow_harness::supervise::Status::is_label)
            {
                true => workflow_harness::supervise::statuses(&runner, id).await?,
                false => Vec::new(),
            },
        };
        let next = match self.format.json || self.key.is_some() {
            true => String::new(),
            false => closing::next(&runner, &session.hints, &run, &questions).await,
        };
        self.format.print(&report, || {
            let tree = table(steps, self.all);
            match self.key {
                Some(_) => tree,
                None => {
                    #[cfg(feature = "harness")]
                    let tree = tree + &super::supervise::table(&report.tasks);
                    page(&run, &tree) + &next
                }
            }
        })
    }
}

fn page(run: &RunInfo, tree: &str) -> String {
    let (id, state) = (style(line(&run.id, 256)).bold(), closing::paint(run.state));
    let mut about = vec![format!("a run of {}", run.workflow)];
    about.push(format!("started {}", text::ago(run.created)));
    about.extend(run.forked_from.iter().map(|from| format!("forked from {from}")));
    about.extend(run.model.clone());
    about.extend(run.charged_to.iter().map(|budget| format!("charged to {budget}")));
    about.extend(run.tags.iter().map(|(name, value)| format!("{name}={value}")));
    let mut page = format!("{id} {state} ({})\n", line(&about.join(", "), 999));
    if let Some(error) = run.summary.error.as_ref().filter(|_| run.state == RunState::Failed) {
        let halted = if crate::advice::is_halted(run) { "halted: " } else { "" };
        page += &text::block(&format!("{halted}{}", closing::reason(error)), "  ");
    }
    page.extend(closing::wait(run).map(|wait| text::block(&wait, "  ")));
    let summary = closing::summary(&run.summary, run.budget);
    format!("{page}\n{tree}\n{summary}")
}

/// Sibling rows and those under them, folded if they are many unless `all` are wanted.
pub(super) fn table(rows: &[Row], all: bool) -> String {
    let mut lines = Vec::new();
    add(&mut lines, rows, !all && rows.len() > UNFOLDED, 0);
    text::table(&lines)
}

/// Adds sibling rows and those under them.
fn add(lines: &mut Vec<[String; 6]>, mut rows: &[Row], fold: bool, depth: usize) {
    let (indent, mut seen) = ("  ".repeat(depth), [0; 2]);
    while let Some((row, rest)) = rows.split_first() {
        let (under, rest) = rest.split_at(row.descendants);
        let seen = &mut seen[usize::from(row.state != State::Done)];
        (rows, *seen) = (rest, *seen + 1);
        if fold && *seen > CHILDREN {
            continue;
        }
        let shown = !row.is_needless(under);
        lines.extend(shown.then(|| cells(row, &indent)));
        add(lines, under, fold, depth + usize::from(shown));
    }
    let [done, others] =
        seen.map(|seen| if fold { seen.saturating_sub(CHILDREN) as u64 } else { 0 });
    if done + others > 0 {
        let mut more: [String; 6] = Default::default();
        more[0] = format!("{indent}… {} more", number(done + others));
        more[5] = format!("{} of them done; --all shows them", number(done));
        lines.push(more);
    }
}

fn cells(row: &Row, indent: &str) -> [String; 6] {
    let label = match row.width {
        Some(1) => "1 branch".into(),
        Some(width) => format!("{} branches", number(width)),
        None if row.kind == Kind::Gate && row.label.is_none() => "gate".into(),
        None => line(row.label.as_deref().unwrap_or_default(), 40),
    };
    [
        format!("{indent}{} {}", mark(row.state), line(&row.key, 999)),
        label,
        row.duration.map(text::duration).unwrap_or_default(),
        if row.tokens > 0 { count(row.tokens, "token") } else { String::new() },
        row.cost.map(|cost| cost.to_string()).unwrap_or_default(),
        line(&[remarks(row), status(row)].concat().join("; "), 400),
    ]
}

/// Where an agent that has not ended is.
fn status(row: &Row) -> Vec<String> {
    let Some(agent) = &row.agent else { return Vec::new() };
    let turn = (row.turns > 0).then(|| format!("turn {}", number(row.turns.into())));
    let call = agent.call.as_deref().map(|call| line(call, 80));
    let directory = agent.directory.as_ref().map(|directory| format!("in {directory}"));
    [turn, call, directory].into_iter().flatten().collect()
}

pub(super) fn mark(state: State) -> StyledObject<&'static str> {
    match state {
        State::Done => style("✓").green(),
        State::Failed => style("✗").red(),
        State::Interrupted => style("!").yellow(),
        State::Waiting => style("?").yellow(),
        State::Running => style("▸").cyan(),
    }
}

/// Where a step's outcome came from, and what became of it.
pub(super) fn remarks(row: &Row) -> Vec<String> {
    let origin = match (row.origin, row.why) {
        _ if row.kept => Some(text::kept(row.kept_by.as_deref())),
        // Its agent's row says as much.
        (Some(Origin::Replayed | Origin::Earlier), _) if row.kind == Kind::Tool => None,
        (Some(Origin::Replayed), _) => Some("replayed".into()),
        (Some(Origin::Earlier), _) => Some("from an earlier attempt".into()),
        (_, Some(why)) if why != Why::New && row.went_on => Some(format!("went on: {why}")),
        (_, Some(why)) if why != Why::New => Some(format!("ran again: {why}")),
        _ => None,
    };
    let state = match (row.state, &row.error) {
        _ if row.is_group() => {
            row.phase.as_ref().filter(|_| row.depth == 0).map(|it| it.to_string())
        }
        (State::Running, _) => Some("running".into()),
        (State::Waiting, _) => Some("waiting".into()),
        (State::Interrupted, _) => Some("interrupted".into()),
        (_, error) => error.as_ref().map(|error| format!("failed: {error}")),
    };
    let decision = row.decision.as_ref().map(|it| match &it.decision {
        None => "nobody decided in time".into(),
        Some(Decision::Reject(why)) if why.is_empty() => format!("rejected by {}", it.by),
        Some(Decision::Reject(why)) => format!("rejected by {}: {why}", it.by),
        Some(Decision::Answer(answer)) => format!("answered by {}: {answer}", it.by),
        Some(_) => format!("approved by {}", it.by),
    });
    let tries = (row.tries > 1).then(|| format!("{} tries", number(row.tries.into())));
    let repairs = (row.repairs > 0).then(|| count(row.repairs.into(), "repair"));
    let model = row.model.as_ref().filter(|_| row.drifted).map(|it| format!("answered by {it}"));
    [origin, model, tries, repairs, state, decision].into_iter().flatten().collect()
}
