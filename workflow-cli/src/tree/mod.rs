//! A run's steps as a tree, built from its stored events.
//!
//! [`Tree`] follows the record and can be brought up to date at any time. [`Tree::rows`] lays it
//! out, for `show` and for the inspector alike.

mod rows;

pub(crate) use rows::{Kind, Origin, Row, State};

use futures_util::TryStreamExt;
use std::collections::{BTreeMap, HashMap};
use std::{sync::Arc, time::SystemTime};
use workflow_runtime::{
    Decision, Event, Question, RunError, RunState, Runner, StepInfo, StepReport,
};

#[derive(Default)]
pub(crate) struct Tree {
    /// The last event read.
    pub cursor: u64,
    /// Where the latest attempt begins.
    began: u64,
    /// By cursor. One that has lost its place stays, as a later edit can bring it back.
    items: BTreeMap<u64, Item>,
    places: HashMap<Arc<str>, u64>,
    /// The last question at each key, until its decision is stored.
    asked: HashMap<String, Question>,
    /// What `ctx.log` said: the step or the branch, and the text.
    pub logs: Vec<(Arc<str>, String)>,
}

struct Item {
    key: Arc<str>,
    /// The start of the last attempt that made or reused it.
    used: u64,
    what: What,
}

enum What {
    FanOut { width: u64, phase: Option<Arc<str>> },
    Started { step: StepInfo, at: SystemTime },
    Finished(StepReport),
    Decided { question: Option<Question>, decision: Option<Decision>, by: String, at: SystemTime },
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
            Event::Began { .. } => self.began = cursor,
            Event::FanOut { key, width, phase } => self.add(key, What::FanOut { width, phase }),
            Event::StepStarted { step, at } => {
                self.add(step.key.clone(), What::Started { step, at })
            }
            Event::StepFinished(report) => {
                self.add(report.step.key.clone(), What::Finished(report))
            }
            Event::Asked(question) => _ = self.asked.insert(question.key.clone(), question),
            Event::Decided { key, decision, by, at } => {
                let question = self.asked.remove(&*key);
                self.add(key, What::Decided { question, decision, by, at });
            }
            Event::Log { key, text } => self.logs.push((key, text)),
            Event::Moved { cursor, key } => {
                let Some(item) = self.items.get_mut(&cursor) else { return };
                if self.places.get(&item.key) == Some(&cursor) {
                    self.places.remove(&item.key);
                }
                (item.key, item.used) = (key.clone(), self.began);
                self.places.insert(key, cursor);
            }
            Event::Replayed { cursors } => {
                for range in cursors {
                    for (cursor, item) in self.items.range_mut(range) {
                        item.used = self.began;
                        self.places.insert(item.key.clone(), *cursor);
                    }
                }
            }
            // Only an attempt that reached the end shows what the workflow no longer does.
            Event::Ended { state: RunState::Completed, .. } => {
                self.places.retain(|_, cursor| self.items[cursor].used == self.began);
            }
            _ => {}
        }
    }

    fn add(&mut self, key: Arc<str>, what: What) {
        let earlier = self.places.insert(key.clone(), self.cursor);
        if let Some(earlier) =
            earlier.filter(|it| matches!(self.items[it].what, What::Started { .. }))
        {
            self.items.remove(&earlier);
        }
        self.items.insert(self.cursor, Item { key, used: self.began, what });
    }
}
