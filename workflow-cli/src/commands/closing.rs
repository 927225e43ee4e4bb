//! The summary that closes a run, and the next command to type.

use crate::exit::{Exit, Outcome};
use crate::text::{self, count, line, number};
use crate::{advice, hint::Hints, output, progress::Progress};
use console::{StyledObject, style};
use std::fmt::Write;
use workflow_runtime::{
    Budget, Error, ErrorKind, Question, RunError, RunInfo, RunState, Runner, Spend, Summary, Why,
};

pub(super) async fn report(
    runner: &Runner,
    hints: &Hints,
    progress: &Progress,
    id: &str,
    error: Option<RunError>,
) -> Outcome {
    // By now another process may have taken the run, so the store does not say how it ended here.
    let (state, exit) = match error.as_ref().map(|error| error.kind()) {
        None => (RunState::Completed, Exit::Done),
        Some(ErrorKind::Waiting) => (RunState::Waiting, Exit::Waiting),
        Some(ErrorKind::Interrupted) => (RunState::Interrupted, Exit::Interrupted),
        Some(ErrorKind::Stopped) => (RunState::Stopped, Exit::Failed),
        Some(_) => (RunState::Failed, Exit::Failed),
    };
    let (name, state_name) = (line(id, 256), paint(state).for_stderr());
    output::note(format_args!(
        "\n{name} {state_name} after {}",
        text::duration(progress.elapsed())
    ));
    let error = error.map(RunError::into_inner);
    if let Some(error) = error.as_ref().filter(|_| state == RunState::Failed) {
        output::progress(&text::block(&reason(error), "  "));
    }

    let mut run = runner.status(id).await?;
    wait(&run).inspect(|wait| output::progress(&text::block(wait, "  ")));
    if state != RunState::Waiting {
        run.summary.error = error;
    }
    run.state = state;
    progress.join_attempts(&mut run.summary);
    let questions = runner.questions(id).await?;
    let mut next = next(runner, hints, &run, &questions).await;
    if next.is_empty() {
        next = format!("To see its steps: {}\n", hints.command("show", &[id], ""));
    }
    output::progress(&(summary(&run.summary, run.budget) + &next));
    Ok(exit)
}

pub(super) fn paint(state: RunState) -> StyledObject<&'static str> {
    let name = style(state.as_str());
    match state {
        RunState::Completed => name.green(),
        RunState::Failed => name.red(),
        RunState::Pending | RunState::Running => name.cyan(),
        RunState::Waiting | RunState::Interrupted | RunState::Stopped => name.yellow(),
    }
}

pub(super) fn reason(error: &Error) -> String {
    match error.key() {
        Some(key) => format!("{key}: {error}"),
        None => error.to_string(),
    }
}

/// When a waiting run goes on by itself, and what has held it up if that is no sleep or question.
pub(crate) fn wait(run: &RunInfo) -> Option<String> {
    let cause = run.summary.error.as_ref().filter(|_| run.state == RunState::Waiting);
    let wakes = run.wakes.map(|at| format!("wakes at {}", humantime::format_rfc3339_seconds(at)));
    let parts = Vec::from_iter(cause.map(|it| line(it.message(), 1000)).into_iter().chain(wakes));
    (!parts.is_empty()).then(|| parts.join("; "))
}

/// Counts, reasons and money.
pub(super) fn summary(summary: &Summary, budget: Budget) -> String {
    let [succeeded, failed, replayed] =
        [summary.succeeded, summary.failed, summary.replayed].map(number);
    let mut text =
        format!("  steps: {succeeded} succeeded, {failed} failed, {replayed} replayed\n");
    if summary.handled > 0 {
        let _ = writeln!(text, "  failures handled: {}", number(summary.handled));
    }
    if summary.kept > 0 {
        let _ = writeln!(text, "  kept although changed: {}", number(summary.kept));
    }
    if summary.repaired > 0 {
        let _ =
            writeln!(text, "  answers that fitted after a repair: {}", number(summary.repaired));
    }
    let again = summary.executed.iter().filter(|(why, _)| **why != Why::New);
    let again: Vec<_> = again.map(|(why, steps)| format!("{} {why}", number(*steps))).collect();
    if !again.is_empty() {
        let _ = writeln!(text, "  ran again: {}", again.join(", "));
    }

    let mut told = Vec::new();
    for fan_out in &summary.fan_outs {
        let (key, succeeded, total) =
            (line(&fan_out.key, 200), number(fan_out.succeeded), number(fan_out.total));
        let _ = writeln!(text, "  {key}: {succeeded} of {total} branches succeeded");
        for error in fan_out.failures.iter().filter(|error| !is_cut_off(error)) {
            if !told.contains(&error) {
                let _ = writeln!(text, "    {}", line(&reason(error), 300));
                told.push(error);
            }
        }
    }
    let told = |error: &Error| {
        told.iter().copied().chain(&summary.error).any(|it| it.key() == error.key())
    };
    for error in summary.failures.iter().filter(|error| !told(error)) {
        let _ = writeln!(text, "  failed: {}", line(&reason(error), 300));
    }
    if summary.unreadable > 0 {
        let _ = writeln!(text, "  damaged and ignored: {}", count(summary.unreadable, "record"));
    }
    if summary.spent != Spend::default() {
        let _ = writeln!(text, "  spent: {}", crate::progress::against(summary.spent, budget));
    }
    if summary.written_off != Spend::default() {
        let bill = |it: Spend| text::bill(it.tokens, it.usd).join(", ");
        let (known, held) = (bill(summary.spent - summary.written_off), bill(summary.written_off));
        let known = if known.is_empty() { "nothing" } else { &known };
        let _ =
            writeln!(text, "    known: {known}; written off for calls that were cut off: {held}");
    }
    if summary.saved != Spend::default() {
        let _ = writeln!(text, "  saved by replay: {}", text::spend(summary.saved));
    }
    text
}

fn is_cut_off(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Stopped)
}

/// What a person can do about the run now.
pub(super) async fn next(
    runner: &Runner,
    hints: &Hints,
    run: &RunInfo,
    questions: &[Question],
) -> String {
    let mut text =
        if questions.is_empty() { "".into() } else { format!("\n{}", hints.questions(questions)) };
    // A supervised plan has its own report of them.
    if cfg!(feature = "models") && !run.summary.changed.is_empty() && run.workflow != "supervise" {
        for (key, reference) in &run.summary.changed {
            let _ =
                writeln!(text, "  {} left its changes at {}", line(key, 200), line(reference, 999));
        }
        let [diff, merge] = ["diff", "merge"].map(|name| hints.command(name, &[&run.id], ""));
        let _ = writeln!(text, "To read all changes: {diff}\nTo merge them: {merge}");
    }
    for it in advice::about(runner, hints, run, !questions.is_empty()).await {
        let _ = writeln!(text, "{}: {}", it.purpose, it.command);
    }
    text
}

/// Closes a `run --id` that found the workflow returned, with this error or else with a result.
pub(super) async fn recall(
    runner: &Runner,
    hints: &Hints,
    run: &RunInfo,
    error: Option<Error>,
) -> Exit {
    let (id, state) = (line(&run.id, 256), paint(run.state).for_stderr());
    let (ago, what) = (text::ago(run.updated), if error.is_some() { "error" } else { "result" });
    output::note(format_args!(
        "{id} {state} {ago}. This is its stored {what}; nothing was executed."
    ));
    error.iter().for_each(|error| output::progress(&text::block(&reason(error), "  ")));
    let mut next = next(runner, hints, run, &[]).await;
    if next.is_empty() {
        next = format!(
            "To resume it, as after an edit: {}\n",
            hints.command("resume", &[&run.id], "")
        );
    }
    output::progress(&next);
    if error.is_some() { Exit::Failed } else { Exit::Done }
}
