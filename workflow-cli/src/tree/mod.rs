//! A run's steps as a tree, built from its stored events.
//!
//! [`Tree`] follows the record and can be brought up to date at any time. [`Tree::rows`] lays it
//! out, for `show` and for the inspector alike.

mod rows;
mod site;
mod work;

pub(crate) use rows::{Kind, Origin, Row, State};
#[cfg(feature = "ui")]
pub(crate) use site::Site;
pub(crate) use work::{agent_around, call_numbers};

use foldhash::HashMap;
use futures_util::TryStreamExt;
use std::{sync::Arc, time::SystemTime};
use work::{Work, sum};
use workflow_runtime::{
    Decision, Event, Question, RunError, RunState, Runner, StepInfo, StepReport, Usd, Why,
};

#[derive(Default)]
pub(crate) struct Tree {
    /// The last event read.
    pub cursor: u64,
    /// Where the latest attempt begins.
    began: u64,
    /// In the order of their cursors. One that has lost its place stays, as an edit can bring it back.
    items: Vec<Item>,
    /// The index of the item at each key.
    places: HashMap<Arc<str>, usize>,
    /// The questions whose decisions are not stored yet, by id.
    asked: HashMap<u64, Question>,
    /// The id of the last of them at each key.
    asked_at: HashMap<String, u64>,
    /// The tries of each step whose last one in the latest attempt failed.
    failed: HashMap<Arc<str>, Tries>,
    works: Vec<Work>,
    /// The cursor of each turn, in order, and the index of its work.
    turns: Vec<(u64, usize)>,
    /// Whether the latest attempt has ended to wait for a person.
    waits: bool,
    /// What the agents that have not ended have streamed since their last reset.
    pub texts: HashMap<Arc<str>, String>,
    /// What `ctx.log` said: the step or the branch, and the text.
    pub logs: Vec<(Arc<str>, String)>,
}

struct Item {
    cursor: u64,
    key: Arc<str>,
    /// The start of the last attempt that made or reused it.
    used: u64,
    is_placed: bool,
    /// `None` for the start of a step that has since ended or begun again.
    what: Option<Box<What>>,
    /// The index of its work, if it is an agent that has recorded any.
    work: Option<usize>,
    /// That of the agent whose tool call it is or lies in. It comes and goes with that agent.
    within: Option<usize>,
}

enum What {
    FanOut {
        width: u64,
        phase: Option<Arc<str>>,
    },
    Started {
        step: StepInfo,
        at: SystemTime,
    },
    /// The last try, with the figures of all.
    Finished(StepReport, Tries),
    Decided {
        question: Option<Question>,
        decision: Option<Decision>,
        by: String,
        at: SystemTime,
    },
}

/// The executions of one step in one attempt: more than one if it has `retries`.
#[derive(Clone, Copy)]
struct Tries {
    count: u32,
    /// Why the first was made.
    why: Why,
    started: SystemTime,
    tokens: u64,
    cost: Option<Usd>,
}

impl Tries {
    fn after(earlier: Option<Self>, report: &StepReport) -> Self {
        let (tokens, &StepReport { why, started, cost, .. }) = (report.usage.total(), report);
        let Some(mut all) = earlier else { return Self { count: 1, why, started, tokens, cost } };
        // An agent's try reports the turns that it went on from too.
        let carried = report.carried;
        all.add(tokens.saturating_sub(carried.tokens), cost.map(|cost| cost - carried.usd));
        Self {
            count: all.count + 1,
            tokens: all.tokens.max(tokens),
            cost: all.cost.max(cost),
            ..all
        }
    }

    fn add(&mut self, tokens: u64, cost: Option<Usd>) {
        (self.tokens, self.cost) = (self.tokens.saturating_add(tokens), sum(self.cost, cost));
    }
}

impl Tree {
    /// Reads the events that have been stored since the last call.
    pub async fn update(&mut self, runner: &Runner, id: &str) -> Result<(), RunError> {
        let mut events = runner.events_so_far(id, self.cursor);
        while let Some((cursor, event)) = events.try_next().await? {
            self.apply(cursor, event);
        }
        Ok(())
    }

    pub fn apply(&mut self, cursor: u64, event: Event) {
        self.cursor = cursor;
        match event {
            Event::Began { .. } => {
                (self.began, self.failed, self.waits) = (cursor, HashMap::default(), false);
            }
            Event::Woke { .. } => self.waits = false,
            Event::FanOut { key, width, phase } => self.add(key, What::FanOut { width, phase }),
            Event::StepStarted { step, at } | Event::ToolStarted { step, at } => {
                self.add(step.key.clone(), What::Started { step, at })
            }
            Event::StepFinished(report) => {
                let key = report.step.key.clone();
                let tries =
                    Tries::after(self.failed.remove(&key).filter(|_| !report.kept), &report);
                self.failed.extend(report.error.as_ref().map(|_| (key.clone(), tries)));
                self.add(key, What::Finished(report, tries))
            }
            Event::ToolFinished(report) => {
                self.end_call(&report);
                let tries = Tries::after(None, &report);
                self.add(report.step.key.clone(), What::Finished(report, tries))
            }
            Event::Turn { key, turn, usage, cost, directory, transcript } => {
                self.add_turn(&key, turn, (usage, cost), directory, &transcript)
            }
            Event::Continued { key, cursor } => self.go_on(&key, cursor),
            Event::Delta { key, text } => *self.texts.entry(key).or_default() += &text,
            Event::Reset { key } => _ = self.texts.remove(&key),
            Event::Kept { cursor, by } => {
                let item = self.index_of(cursor).and_then(|at| self.items[at].what.as_deref_mut());
                if let Some(What::Finished(report, _)) = item {
                    (report.kept, report.kept_by) = (true, by.or(report.kept_by.take()));
                }
            }
            Event::Asked(question) => self.ask(question),
            Event::Decided { key, decision, by, at } => {
                let question = self.asked_at.remove(&*key).and_then(|id| self.asked.remove(&id));
                self.add(key, What::Decided { question, decision, by, at });
            }
            Event::Log { key, text } => self.logs.push((key, text)),
            Event::Moved { cursor, key } => {
                if let Some(mut question) = self.asked.remove(&cursor) {
                    // Another may have moved to its old key already.
                    if self.asked_at.get(&question.key) == Some(&cursor) {
                        self.asked_at.remove(&question.key);
                    }
                    question.key = key.to_string();
                    return self.ask(question);
                }
                if let Some(index) = self.index_of(cursor) {
                    self.move_item(index, key);
                }
            }
            Event::Replayed { cursors } => {
                for range in cursors {
                    let [first, end] = [range.start, range.end]
                        .map(|cursor| self.items.partition_point(|it| it.cursor < cursor));
                    for index in first..end {
                        if self.items[index].within.is_none() {
                            self.place(index);
                        }
                    }
                }
            }
            // Only an attempt that reached the end shows what the workflow no longer does.
            Event::Ended { state: RunState::Completed, .. } => {
                for index in 0..self.items.len() {
                    if self.items[index].used != self.began && self.items[index].within.is_none() {
                        self.unplace(index);
                    }
                }
            }
            Event::Ended { state, .. } => self.waits = state == RunState::Waiting,
            _ => {}
        }
    }

    fn index_of(&self, cursor: u64) -> Option<usize> {
        self.items.binary_search_by_key(&cursor, |it| it.cursor).ok()
    }

    fn ask(&mut self, question: Question) {
        self.asked_at.insert(question.key.clone(), question.id);
        self.asked.insert(question.id, question);
    }

    fn add(&mut self, key: Arc<str>, what: What) {
        if !self.texts.is_empty() {
            self.texts.remove(&key);
        }
        let (has_ended, is_kept) = match &what {
            What::Finished(report, _) => (true, report.kept && report.attempts > 0),
            _ => (false, false),
        };
        let (cursor, what, index) = (self.cursor, Some(Box::new(what)), self.items.len());
        let item = Item { cursor, key, used: 0, is_placed: false, what, work: None, within: None };
        self.items.push(item);
        self.nest(index);
        if let Some(earlier) = self.place(index) {
            let start = earlier.what.take_if(|it| matches!(**it, What::Started { .. }));
            let work = earlier.work.filter(|_| (has_ended && start.is_some()) || is_kept);
            self.items[index].work = work;
        }
    }

    fn move_item(&mut self, index: usize, key: Arc<str>) {
        self.unplace(index);
        self.items[index].key = key.clone();
        self.place(index);
        if let Some(work) = self.items[index].work {
            self.move_work(work, &key);
        }
    }

    fn unplace(&mut self, index: usize) {
        let item = &mut self.items[index];
        if std::mem::take(&mut item.is_placed) {
            self.places.remove(&item.key);
        }
    }

    /// Puts an item at its key for the latest attempt, and gives the one that it ousts.
    fn place(&mut self, index: usize) -> Option<&mut Item> {
        let item = Some(&mut self.items[index]).filter(|it| it.what.is_some())?;
        item.used = self.began;
        if std::mem::replace(&mut item.is_placed, true) {
            return None;
        }
        let earlier = self.places.insert(item.key.clone(), index)?;
        self.items[earlier].is_placed = false;
        Some(&mut self.items[earlier])
    }
}
