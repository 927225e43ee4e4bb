//! What is going on in a run, kept up to date by its events.

use super::{activity::Activity, running::Running};
use crate::text::{self, count, line};
use crate::{transcript, tree::agent_around};
use console::style;
use foldhash::{HashMap, HashSet};
use std::fmt::{Display, Write};
use std::time::Instant;
use std::{mem, sync::Arc};
use workflow_runtime::{Budget, ErrorKind, Event, Key, RunInfo, RunState, Spend, StepReport, Why};

/// Lines of each sort between two draws. Past this, nobody could read them anyway.
const LINES: u64 = 40;

#[derive(Default)]
pub(super) struct Board {
    pub run: Option<String>,
    pub has_begun_to_wait: bool,
    quiet: bool,
    /// Without one, what only the panel shows is not kept.
    has_panel: bool,
    attempts: u32,
    pub phases: Vec<Phase>,
    fan_outs: HashMap<Arc<str>, FanOut>,
    pub running: Running,
    /// Of the agents among those.
    pub activities: HashMap<Arc<str>, Activity>,
    /// The steps whose last try in this attempt failed. With `retries`, another may follow.
    failed: HashSet<Arc<str>>,
    /// The models that are being waited for, and until when.
    pub back_offs: HashMap<String, Instant>,
    pub budget: Budget,
    /// What the store said had been spent when it was first asked, and when it was last.
    stored: Option<(Spend, Spend)>,
    /// What the steps that this command has finished cost.
    counted: Spend,
    /// The steps that this command has executed with success, and what they cost.
    done: (u64, Spend),
    /// The same, as of the start of the latest attempt.
    pub carried: (u64, Spend),
    lines: String,
    /// Since the last draw: steps that succeeded, were replayed, failed and began to wait.
    reported: [u64; 4],
}

#[derive(Default)]
pub(super) struct Phase {
    pub title: Option<Arc<str>>,
    /// The branches of its outermost fan-outs.
    pub branches: u64,
    pub ended: u64,
    /// Steps that succeeded, were replayed and failed.
    pub steps: [u64; 3],
}

struct FanOut {
    phase: usize,
    outermost: bool,
    left: u64,
}

impl Board {
    pub fn new(quiet: bool, has_panel: bool) -> Self {
        Self { quiet, has_panel, ..Self::default() }
    }

    pub fn apply(&mut self, run: &str, event: &Event) {
        if self.has_panel {
            self.watch(event);
        }
        match event {
            Event::Began { .. } => self.begin(run),
            Event::Phase { title } => {
                let known = self.phases.len();
                if self.phase(&Some(title.clone())) == known {
                    self.tell(style(format!("== {}", line(title, 200))).for_stderr().bold());
                }
            }
            Event::Log { text, .. } => self.tell(text::block(text, "  ").trim_end()),
            Event::FanOut { key, width, phase } if self.has_panel => {
                self.fan_out(key, *width, phase)
            }
            // A branch that the run's end turned away is still to do.
            Event::BranchEnded { error: Some(error), .. } if error.kind().is_run_fatal() => {}
            Event::BranchEnded { key, .. } => self.end_branch(key),
            Event::StepStarted { step, at } if self.has_panel => self.running.start(step, *at),
            Event::StepFinished(report) => self.finish(report),
            Event::ToolFinished(call) => self.counted = self.counted + spend(call),
            Event::StepReplayed(report) => self.count(report, true),
            Event::BackingOff { model, wait, .. } => {
                let now = Instant::now();
                let until = now.checked_add(*wait).unwrap_or(now);
                if self.back_offs.insert(model.clone(), until).is_none_or(|last| last <= now) {
                    let wait = text::duration(*wait);
                    self.tell(format_args!("  waiting {wait} for {}", line(model, 100)));
                }
            }
            Event::Emitted { value, .. } => {
                self.tell(format_args!("> {}", line(&value.to_string(), 300)));
            }
            Event::Asked(question) => {
                self.reported[3] += 1;
                if self.reported[3] <= LINES {
                    self.tell(format_args!(
                        "? {} {}",
                        line(&question.key, 200),
                        crate::text::waits(&question.kind)
                    ));
                }
            }
            // A run that is interrupted at once never says that it began.
            Event::Ended { state, .. } => {
                (self.run, self.has_begun_to_wait) =
                    (Some(run.into()), *state == RunState::Waiting);
            }
            _ => {}
        }
    }

    pub fn learn(&mut self, run: &RunInfo) {
        self.budget = run.budget;
        self.stored.get_or_insert((run.summary.spent, Spend::default())).1 = run.summary.spent;
    }

    /// The greater on each axis of two figures: the store's lags, and events omit steps in flight.
    pub fn spent(&self) -> Spend {
        let (before, stored) = self.stored.unwrap_or_default();
        stored + (before + self.counted - stored)
    }

    pub fn say(&mut self, text: impl Display) {
        let _ = writeln!(self.lines, "{text}");
    }

    pub fn take_lines(&mut self) -> String {
        let reported = mem::take(&mut self.reported).into_iter();
        for (steps, sort) in reported.zip(["succeeded", "replayed", "failed", "waiting"]) {
            if steps > LINES {
                self.tell(format_args!("  and {} {sort}", count(steps - LINES, "more step")));
            }
        }
        mem::take(&mut self.lines)
    }

    /// Keeps up with what happens inside agents.
    fn watch(&mut self, event: &Event) {
        let activities = &mut self.activities;
        let mut set_call = |key: &str, call: Option<String>| {
            if let Some(agent) = agent_around(key) {
                activities.entry(agent.into()).or_default().call = call;
            }
        };
        match event {
            Event::ToolStarted { step, .. } => set_call(&step.key, Some(step.label.to_string())),
            Event::ToolFinished(call) => set_call(&call.step.key, None),
            Event::Asked(question) => set_call(&question.key, Some("waits for a person".into())),
            Event::Turn { key, turn, cost, transcript, .. } => {
                let activity = activities.entry(key.clone()).or_default();
                (activity.turn, activity.cost) = (*turn, *cost);
                transcript::follow_call(&mut activity.call, transcript);
            }
            Event::Delta { key, text } => activities.entry(key.clone()).or_default().write(text),
            Event::Reset { key } => {
                activities.get_mut(key).into_iter().for_each(|it| it.text.clear())
            }
            Event::StepFinished(report) if !activities.is_empty() => {
                activities.remove(&report.step.key);
            }
            // An agent that waits for a person has not finished, and starts again with the next attempt.
            Event::Ended { .. } => (self.running, *activities) = Default::default(),
            _ => {}
        }
    }

    fn tell(&mut self, text: impl Display) {
        if !self.quiet {
            self.say(text);
        }
    }

    fn begin(&mut self, run: &str) {
        self.run = Some(run.into());
        if self.attempts == 0 {
            self.tell(format_args!("Running {}", line(run, 256)));
        }
        (self.attempts, self.carried) = (self.attempts + 1, self.done);
        self.fan_outs.clear();
        self.failed.clear();
        for phase in &mut self.phases {
            *phase = Phase { title: phase.title.take(), ..Phase::default() };
        }
    }

    fn phase(&mut self, title: &Option<Arc<str>>) -> usize {
        // Only the latest are searched, so that a phase for each item does not take quadratic time.
        let recent = self.phases.iter().enumerate().rev().take(64);
        recent.into_iter().find(|(_, it)| it.title == *title).map(|it| it.0).unwrap_or_else(|| {
            self.phases.push(Phase { title: title.clone(), ..Phase::default() });
            self.phases.len() - 1
        })
    }

    fn fan_out(&mut self, key: &Arc<str>, width: u64, phase: &Option<Arc<str>>) {
        let phase = self.phase(phase);
        let outer = Key::new(key).fan_outs().filter_map(|outer| self.fan_outs.get(outer)).last();
        let outermost = outer.is_none_or(|outer| outer.phase != phase);
        if outermost {
            self.phases[phase].branches += width;
        }
        if width > 0 {
            self.fan_outs.insert(key.clone(), FanOut { phase, outermost, left: width });
        }
    }

    fn end_branch(&mut self, key: &str) {
        let Some(fan_out) = self.fan_outs.get_mut(key) else { return };
        self.phases[fan_out.phase].ended += u64::from(fan_out.outermost);
        fan_out.left -= 1;
        if fan_out.left == 0 {
            self.fan_outs.remove(key);
        }
    }

    fn finish(&mut self, report: &StepReport) {
        self.running.end(&report.step.key);
        let (spend, mut carried) = (spend(report), report.carried);
        // Another try is another agent call, and going on after an interruption is not.
        carried.agents *= u64::from(report.why == Why::Interrupted);
        self.counted = self.counted + (spend - carried);
        match report.error.as_ref().map(|error| error.kind()) {
            // A step that was cancelled has not failed; it is still to do.
            Some(ErrorKind::Interrupted | ErrorKind::Stopped) => return,
            Some(_) => {}
            None => self.done = (self.done.0 + 1, self.done.1 + spend),
        }
        self.count(report, false);
    }

    fn count(&mut self, report: &StepReport, replayed: bool) {
        let sort = if report.error.is_some() { 2 } else { usize::from(replayed) };
        let phase = self.phase(&report.step.phase);
        let steps = &mut self.phases[phase].steps;
        steps[2] = steps[2].saturating_sub(self.failed.remove(&report.step.key).into());
        steps[sort] += 1;
        self.failed.extend(report.error.as_ref().map(|_| report.step.key.clone()));
        if replayed && self.attempts > 1 && report.kept_by.is_none() {
            return;
        }
        // The summary gives what ends the run, and every step in flight would repeat it.
        if report.error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Unavailable) {
            return;
        }
        self.reported[sort] += 1;
        if self.reported[sort] <= LINES && !self.quiet {
            self.say(step_line(report, replayed));
        }
    }
}

fn spend(report: &StepReport) -> Spend {
    let (agents, usd) = (u64::from(report.attempts > 0), report.cost.unwrap_or_default());
    Spend { agents, tokens: report.usage.total(), usd }
}

fn step_line(report: &StepReport, replayed: bool) -> String {
    let (key, label) = (line(&report.step.key, 200), line(&report.step.label, 80));
    let mut notes = vec!["replayed".to_owned()];
    if report.kept {
        notes = vec![text::kept(report.kept_by.as_deref())];
    } else if !replayed {
        notes = vec![text::duration(report.duration)];
        notes.extend(text::bill(report.usage.total(), report.cost.unwrap_or_default()));
        notes.extend((report.why != Why::New).then(|| report.why.to_string()));
    }
    let notes = style(format!("({})", notes.join(", "))).for_stderr().dim();
    match &report.error {
        Some(error) => {
            let (mark, error) = (style("✗").for_stderr().red(), line(error.message(), 300));
            format!("{mark} {key} {label} {notes}: {error}")
        }
        None if replayed => format!("{} {key} {label} {notes}", style("↺").for_stderr().cyan()),
        None => format!("{} {key} {label} {notes}", style("✓").for_stderr().green()),
    }
}
