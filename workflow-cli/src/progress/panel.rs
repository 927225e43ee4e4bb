//! The part of the screen that is redrawn.

use super::activity::Activity;
use super::board::{Board, Phase};
use crate::text::{self, count, line, number};
use console::{measure_text_width, style};
use std::time::{Duration, Instant};
use workflow_runtime::{Budget, Spend, Usd};

const BAR: u64 = 20;
const PHASES: usize = 6;
const RUNNING: usize = 8;
/// The most lines of text that the agents in flight share.
const TEXT: usize = 8;

/// At most `rows` lines: phases, the steps longest in flight, back-offs and the totals.
pub(super) fn lines(board: &Board, elapsed: Duration, rows: usize, width: usize) -> Vec<String> {
    let Some(run) = &board.run else { return Vec::new() };
    let shown = board.phases.iter().rev().filter(|it| it.branches > 0 || it.title.is_some());
    let mut phases: Vec<_> = shown.take(PHASES).map(phase).collect();
    phases.reverse();
    let mut lines = vec![String::new()];
    lines.extend(text::table(&phases).lines().map(String::from));

    let now = Instant::now();
    for (model, until) in board.back_offs.iter().filter(|(_, until)| **until > now) {
        let wait =
            format!("backing off from {}: {}", line(model, 100), text::duration(*until - now));
        lines.push(style(wait).for_stderr().yellow().to_string());
    }

    lines.extend(in_flight(board, rows.saturating_sub(lines.len() + 1), width));

    let (run, running) =
        (style(line(run, 40)).for_stderr().bold(), number(board.running.count() as u64));
    let (time, spent) = (text::duration(elapsed), against(board.spent(), board.budget));
    lines.push(format!("{run}  {time}  {running} running  {spent}"));
    lines.split_off(lines.len().saturating_sub(rows))
}

/// The steps longest in flight, each with the end of what it is writing.
fn in_flight(board: &Board, room: usize, width: usize) -> Vec<String> {
    let mut steps = board.running.oldest(room.min(RUNNING));
    let writing = |steps: &[(_, &str, _)]| {
        let activities = steps.iter().filter_map(|step| board.activities.get(step.1));
        activities.filter(|it| !it.text.is_empty()).count()
    };
    while steps.len() > 1 && steps.len() + writing(&steps) > room {
        steps.pop();
    }
    let each = (room - steps.len()).min(TEXT) / writing(&steps).max(1);
    let cells = steps.iter().map(|&(at, key, label)| {
        let time = text::duration(at.elapsed().unwrap_or_default());
        let status = board.activities.get(key).map(Activity::status).unwrap_or_default();
        [format!("  {}", line(label, 40)), line(key, 60), time, status]
    });
    let mut lines = Vec::new();
    for (row, (_, key, _)) in text::table(&Vec::from_iter(cells)).lines().zip(&steps) {
        lines.push(style(row).for_stderr().dim().to_string());
        let text =
            board.activities.get(*key).map(|it| it.last_lines(each, width.saturating_sub(4)));
        lines.extend(text.into_iter().flatten().map(|line| format!("  │ {line}")));
    }
    lines
}

fn phase(phase: &Phase) -> [String; 4] {
    let (mut bar, mut branches) = Default::default();
    if let Some(full) = (phase.ended * BAR).checked_div(phase.branches) {
        let (full, empty) = ("━".repeat(full as usize), "─".repeat((BAR - full) as usize));
        bar = format!("{}{}", style(full).for_stderr().cyan(), style(empty).for_stderr().dim());
        branches = format!("{}/{}", number(phase.ended), number(phase.branches));
    }
    let [succeeded, replayed, failed] = phase.steps;
    let mut steps = count(succeeded + replayed, "step");
    if replayed > 0 {
        steps += &format!(", {} replayed", number(replayed));
    }
    if failed > 0 {
        steps += &format!(", {}", style(format!("{} failed", number(failed))).for_stderr().red());
    }
    [line(phase.title.as_deref().unwrap_or_default(), 24), bar, branches, steps]
}

/// What is spent, with the cap on each axis that has one: `$0.12 of $2.00, 5 agent calls`.
pub(crate) fn against(spent: Spend, cap: Budget) -> String {
    let counted = |spent: u64, cap: Option<u64>, noun| match cap {
        Some(cap) => Some(format!("{} of {}", number(spent), count(cap, noun))),
        None => (spent > 0).then(|| count(spent, noun)),
    };
    let usd = match cap.usd {
        Some(cap) => Some(format!("{} of {cap}", spent.usd)),
        None => (spent.usd > Usd::ZERO).then(|| spent.usd.to_string()),
    };
    let agents = counted(spent.agents, cap.agents, "agent call");
    let parts = [usd, counted(spent.tokens, cap.tokens, "token"), agents];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The end of a line that is being typed.
pub(super) fn tail(mut line: &str, width: usize) -> String {
    while measure_text_width(line) > width {
        line = &line[line.chars().next().map_or(0, char::len_utf8)..];
    }
    line.into()
}
