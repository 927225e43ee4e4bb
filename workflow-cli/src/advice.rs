//! What a person can do next about a run, for the terminal and the inspector alike.

use crate::directory::Whereabouts;
use crate::hint::{Hints, quote};
use crate::text::{line, number};
use crate::tree::{Row, Tree};
use serde::Serialize;
use workflow_runtime::{Budget, ErrorKind, Failure, Key, RetriedBy, RunError};
use workflow_runtime::{RunInfo, RunState, Runner};

/// A command, and what it is for.
#[derive(Clone, Serialize)]
pub(crate) struct Advice {
    pub purpose: String,
    pub command: String,
}

/// `asks` says whether the run has undecided questions.
pub(crate) async fn about(
    runner: &Runner,
    hints: &Hints,
    run: &RunInfo,
    asks: bool,
) -> Vec<Advice> {
    if run.state.is_owned() {
        return Vec::new();
    }
    // Reading the failures takes the whole record.
    let has_failures =
        run.summary.failed + run.summary.handled > 0 || run.state == RunState::Failed;
    // A record that cannot be read must not keep the rest from being shown.
    let failures =
        if has_failures { runner.failures(&run.id).await.unwrap_or_default() } else { Vec::new() };
    let mut retries = retries(run, &failures);
    retries.extend(redo(runner, run, &failures).await);
    let go_on = go_on(run, asks).filter(|_| !run.has_returned() || retries.is_empty());
    let cwd = if matches!(Whereabouts::of(run), Whereabouts::Gone(_)) { " --cwd DIR" } else { "" };
    let advice = |(purpose, options): Resume| Advice {
        purpose,
        command: hints.command("resume", &[&run.id], (options + cwd).trim_start()),
    };
    go_on.into_iter().chain(retries).map(advice).collect()
}

/// A purpose, and the options of the `resume` that serves it.
type Resume = (String, String);

fn go_on(run: &RunInfo, asks: bool) -> Option<Resume> {
    let purpose = match run.state {
        RunState::Completed => return None,
        RunState::Failed if let Some(option) = doubled(run) => {
            return Some(("To go on with a higher budget".into(), option));
        }
        // With the same code and input it would only end the same way.
        RunState::Failed if run.has_returned() || is_halted(run) => "Once that is put right",
        RunState::Waiting if run.summary.error.is_some() => "Once there is more",
        RunState::Waiting if asks => "Then",
        _ => "To go on",
    };
    Some((purpose.into(), String::new()))
}

pub(crate) fn is_halted(run: &RunInfo) -> bool {
    let is_halt = run.summary.error.as_ref().is_some_and(|it| it.kind() == ErrorKind::Halted);
    is_halt && run.state == RunState::Failed
}

/// For each sort of failure that the run has, the least that tries it again. With these, an agent
/// goes on from its last turn.
fn retries(run: &RunInfo, failures: &[Failure]) -> Vec<Resume> {
    let of = |by| failures.iter().filter(move |it| it.retried_by == by);
    let has = |by| of(by).next().is_some();
    let mut all = Vec::new();
    // A plain resume replays every failure until the workflow has returned.
    let (ended, by_resume) = (has(RetriedBy::Resume), run.has_returned());
    if ended && by_resume {
        all.push(("To retry what failed".into(), String::new()));
    }
    let purpose = match (ended, has(RetriedBy::RetryFailed)) {
        (true, true) => Some("To retry what failed, handled or not"),
        (true, false) => (!by_resume).then_some("To retry what failed"),
        (false, handled) => handled.then_some("To retry the handled failures"),
    };
    all.extend(purpose.map(|purpose| (purpose.into(), "--retry-failed".into())));
    if has(RetriedBy::RedoFailed) {
        let purpose = "To retry what failed even where an effect rests on it";
        all.push((purpose.into(), "--redo failed".into()));
    }
    all
}

/// For the first of the failures that nothing but a redo of their key tries again.
async fn redo(runner: &Runner, run: &RunInfo, failures: &[Failure]) -> Option<Resume> {
    let mut all = failures.iter().filter(|it| it.retried_by == RetriedBy::Redo);
    let key = &all.next()?.step.key;
    let others = match all.count() as u64 {
        0 => String::new(),
        others => format!(" (and on {} more)", number(others)),
    };
    let agents = started_over(runner, &run.id, &[key.to_string()]).await.unwrap_or_default();
    let how = if agents.is_empty() { "" } else { ", which only starting the agent over can do" };
    let name = line(key, 200);
    let purpose =
        format!("To retry {name} although the run has acted on that failure{others}{how}");
    Some((purpose, format!("--redo {}", quote(key))))
}

/// The agents whose recorded turns a redo of these keys throws away.
pub(crate) async fn started_over(
    runner: &Runner,
    id: &str,
    keys: &[String],
) -> Result<Vec<Row>, RunError> {
    let mut tree = Tree::default();
    tree.update(runner, id).await?;
    if !tree.has_turns() {
        return Ok(Vec::new());
    }
    let mut rows = tree.rows("", false, &[]);
    rows.retain(|row| row.turns > 0 && keys.iter().any(|key| Key::new(&row.key).is_under(key)));
    Ok(rows)
}

/// The option that doubles the cap which ended the run, and no other. For dollars it doubles what
/// was spent, if a resume has set the cap below that.
fn doubled(run: &RunInfo) -> Option<String> {
    let error = run.summary.error.as_ref().filter(|error| error.kind() == ErrorKind::Budget)?;
    let ended_by = |cap: String| error.message().contains(&format!("budget of {cap} is used up"));
    let Budget { agents, tokens, usd } = run.budget;
    let counted = |cap: Option<u64>, noun| {
        let cap = cap.filter(|cap| ended_by(format!("{cap} {noun}")))?;
        Some(format!("--max-{noun} {}", cap.saturating_mul(2).max(1)))
    };
    let spent = run.summary.spent;
    let usd = usd.filter(|usd| ended_by(usd.to_string())).map(|usd| usd.max(spent.usd));
    usd.map(|usd| format!("--max-usd {}", (usd + usd).dollars().max(0.01)))
        .or(counted(tokens, "tokens"))
        .or(counted(agents.or(Some(spent.agents)), "agents"))
}
