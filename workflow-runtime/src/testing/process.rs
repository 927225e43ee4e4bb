//! A runner that can die as a process does: at once, and with nothing more stored.

use super::Kit;
use super::crashes::{Crashes, Strike};
use crate::record::{Class, Entry, Step};
use crate::runner::Runner;
use crate::store::{self, Change, QuestionQuery, QuestionRow, RunQuery, RunRow, StoreResult};
use crate::store::{Memory, Store};
use crate::store::{Write, Written};
use crate::types::clock::Clock;
use crate::types::{Event, Key, RunError, RunState, StepInfo};
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::collections::HashSet;
use std::{fmt, future::pending, sync::Arc, time::Duration};
use tokio_util::sync::CancellationToken;

/// The most that shuffling holds a step back, in milliseconds.
const STAGGER: u64 = 1000;

/// Where a process dies.
#[derive(Clone)]
pub(super) enum Crash {
    /// Once the outcome of the step with this key or label is stored.
    After(String),
    /// Just before that.
    During(String),
    /// Once it has stored that it is about to act.
    Before(String),
    /// Once the turn with this number of that agent is stored.
    AfterTurn(String, u32),
    /// Once this many outcomes are stored.
    AfterSteps(usize),
    /// Where the replay check says, if anywhere.
    Planned(Arc<Mutex<Crashes>>),
}

/// The id of the run that has begun, and its events.
type Seen = (Option<String>, Vec<Event>);

pub(super) struct Process {
    pub runner: Runner,
    pub events: Arc<Mutex<Seen>>,
    pub died: CancellationToken,
}

impl Process {
    pub fn new(kit: &Kit, crash: Option<Crash>, seed: Option<u64>) -> Result<Self, RunError> {
        let (events, died) = (Arc::<Mutex<Seen>>::default(), CancellationToken::new());
        let store = Mortal {
            life: Mutex::new(Life { store: Some(kit.store.clone()), ..Life::default() }),
            crash,
            died: died.clone(),
        };
        let seen = events.clone();
        let builder = kit.setup.iter().fold(Runner::builder(), |builder, setup| setup(builder));
        let builder = match &kit.executor {
            Some(set) => set(builder),
            None => builder.executor(kit.script.clone()),
        };
        let mut builder = builder.store(store).on_event(move |_, run, event| {
            let (id, events) = &mut *seen.lock();
            id.get_or_insert_with(|| run.to_owned());
            events.push(event.clone());
        });

        let time = kit.clone();
        builder.clock = Clock::new(move || time.now());
        let (dead, random) = (died.clone(), seed.map(fastrand::Rng::with_seed).map(Mutex::new));
        builder.under_test = Some(Box::new(move || match &random {
            // The workflow is dropped only when it next yields, and must start nothing before then.
            _ if dead.is_cancelled() => pending().boxed(),
            Some(random) => {
                let (delay, dead) = (random.lock().u64(..STAGGER), dead.clone());
                Box::pin(async move {
                    tokio::time::sleep(Duration::from_millis(delay)).await;
                    if dead.is_cancelled() {
                        pending().await
                    }
                })
            }
            None => Box::pin(async {}),
        }));
        Ok(Self { runner: builder.build()?, events, died })
    }
}

/// Whether a test means this step by `name`. A tool call's label is its tool and its arguments.
pub(super) fn is_named(step: &StepInfo, name: &str) -> bool {
    let is_call = || Key::new(&step.key).segments().last().is_some_and(|it| it.is_branch);
    let has_tool = || step.label.split_once(' ').is_some_and(|(tool, _)| tool == name);
    *step.key == *name || *step.label == *name || (has_tool() && is_call())
}

/// One process's view of the kit's store.
struct Mortal {
    life: Mutex<Life>,
    crash: Option<Crash>,
    died: CancellationToken,
}

#[derive(Default)]
struct Life {
    /// Dropping it is what makes the process's run read as interrupted.
    store: Option<Memory>,
    steps: usize,
    /// The keys of the agents that a crash names. Their turns have no labels.
    named: HashSet<Arc<str>>,
    /// A `once` step's result on its way to other runs. It waits for the step's own entry, with
    /// which a store that groups its writes would commit it.
    held: Vec<Write>,
}

impl Life {
    /// Whether the process dies at this commit.
    fn strike(&mut self, crash: &Crash, writes: &[Write]) -> Option<Strike> {
        let has_name = |step: &Step, name: &str| is_named(&StepInfo::of(step), name);
        match crash {
            Crash::After(name) => {
                finishing(writes).any(|it| has_name(&it, name)).then_some(Strike::Stored)
            }
            Crash::During(name) => {
                finishing(writes).any(|it| has_name(&it, name)).then_some(Strike::Lost)
            }
            Crash::Before(name) => entries(writes).find_map(|entry| {
                let Entry::Started { step, .. } = entry else { return None };
                (step.class == Class::Once && has_name(&step, name)).then_some(Strike::Unheard)
            }),
            Crash::AfterTurn(name, number) => entries(writes).find_map(|entry| match entry {
                Entry::Started { step, .. } if has_name(&step, name) => {
                    self.named.insert(step.place.key);
                    None
                }
                Entry::Turn(turn) if turn.index + 1 == *number => {
                    self.named.contains(&turn.key).then_some(Strike::Stored)
                }
                _ => None,
            }),
            Crash::AfterSteps(count) => {
                self.steps += finishing(writes).filter(|it| it.call().is_none()).count();
                (self.steps >= *count).then_some(Strike::Stored)
            }
            Crash::Planned(crashes) => {
                self.store.as_ref().and_then(|_| crashes.lock().strike(writes))
            }
        }
    }

    fn store(&self) -> StoreResult<&Memory> {
        self.store.as_ref().ok_or_else(|| store::fault("the test has crashed this process"))
    }
}

/// The entries that these writes would add to a record.
pub(super) fn entries(writes: &[Write]) -> impl Iterator<Item = Entry> {
    let changes = writes.iter().flat_map(|write| match write {
        Write::Change(_, changes) => changes.as_slice(),
        _ => &[],
    });
    changes.filter_map(|change| match change {
        Change::Append(number, bytes) => Entry::decode(*number, bytes),
        _ => None,
    })
}

/// The steps and tool calls whose outcomes these writes would store.
fn finishing(writes: &[Write]) -> impl Iterator<Item = Step> {
    entries(writes).filter_map(|entry| {
        let Entry::Finished(finished) = entry else { return None };
        finished.step.class.is_step().then(|| finished.step.clone())
    })
}

/// Whether it completes a [claim](crate::record::Claim). No run is taken and completed at once.
fn shares_a_result(write: &Write) -> bool {
    let Write::Claim(_, changes) = write else { return false };
    matches!(changes[..], [Change::Put(..), Change::State(RunState::Completed, _)])
}

impl Store for Mortal {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        let mut life = self.life.lock();
        let Some(crash) = &self.crash else { return life.store()?.commit(writes) };
        if writes.iter().all(shares_a_result) {
            life.held.extend_from_slice(writes);
            return Ok(vec![Written::Done; writes.len()]);
        }
        let strike = life.strike(crash, writes);
        life.store.take_if(|_| strike == Some(Strike::Lost));
        let held = std::mem::take(&mut life.held);
        let written =
            life.store().and_then(|store| store.commit(&held).and_then(|_| store.commit(writes)));
        if strike.is_some() {
            life.store = None;
            self.died.cancel();
        }
        if strike == Some(Strike::Unheard) {
            life.store()?;
        }
        written
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        self.life.lock().store()?.runs(query)
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        self.life.lock().store()?.entries(run, after, limit)
    }

    fn last_entry(&self, run: u64) -> StoreResult<u64> {
        self.life.lock().store()?.last_entry(run)
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        self.life.lock().store()?.blob(run, name)
    }

    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>> {
        self.life.lock().store()?.questions(query)
    }

    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        self.life.lock().store()?.send(run, key, body)
    }

    fn blocks(&self) -> bool {
        false
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::After(name) => write!(f, "after `{name}`"),
            Self::During(name) => write!(f, "during `{name}`"),
            Self::Before(name) => write!(f, "before the `once` step or writing tool `{name}` acts"),
            Self::AfterTurn(name, number) => write!(f, "after turn {number} of `{name}`"),
            Self::AfterSteps(count) => write!(f, "after {count} steps"),
            Self::Planned(_) => f.write_str("where the replay check says"),
        }
    }
}
