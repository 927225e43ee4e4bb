//! One attempt at a run: what its contexts share, and the loop that drives it.

mod control;
mod counter;
mod drive;
mod dry;
mod shortage;
mod siblings;
mod tally;
mod timers;

pub(crate) use control::Control;
pub(crate) use counter::{Counted, Counter};
pub(crate) use drive::{Ending, Flow};
pub(crate) use dry::{DryRun, Imagination, StandIn};

use super::agent::Streams;
use super::ctx::yield_now;
use super::gate::Board;
use super::ledger::Ledger;
use super::limiter::Limiter;
use super::step::{OnceKeys, Windows, Work};
use super::{AgentRuntime, Journal, Services};
use crate::record::{Answer, Details, Entry, Step, text};
use crate::replay::{Recorded, Replay};
use crate::store::{Change, QuestionRow, RunRow};
use crate::types::{Decision, Error, Event, Hash, Preview, QuestionKind, Result, RunState};
use crate::types::{RuntimeId, StepInfo, Summary, Why};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Microseconds between updates of a running run's stored summary.
const REFRESH: u64 = 1_000_000;

/// What an attempt starts from.
pub(crate) struct Setup<'a> {
    pub services: Arc<Services>,
    pub runtime: Arc<AgentRuntime>,
    pub runtime_id: RuntimeId,
    pub workflow: &'a str,
    /// `None` in a dry run of a new run.
    pub row: Option<&'a RunRow>,
    pub details: Details,
    pub replay: Replay,
    /// The open questions, and how many decisions they are known to include.
    pub questions: (Vec<QuestionRow>, u64),
    pub control: Arc<Control>,
    pub dry: Option<DryRun>,
}

pub(crate) struct Run {
    pub services: Arc<Services>,
    pub runtime: Arc<AgentRuntime>,
    pub runtime_id: RuntimeId,
    pub workflow: String,
    pub id: String,
    pub number: u64,
    /// See [`RunRow::created`].
    pub created: u64,
    /// The number of this attempt's first entry.
    pub began: u64,
    pub details: Details,
    pub control: Arc<Control>,
    pub journal: Journal,
    replay: Mutex<Replay>,
    pub ledger: Ledger,
    /// Its own limit on agent calls, if workers execute them.
    pub width: Option<Arc<Limiter>>,
    pub gates: Board,
    pub once: OnceKeys,
    pub windows: Windows,
    pub streams: Streams,
    /// The long goals that the transcripts of this attempt's steps have.
    pub goals: Mutex<text::Index>,
    pub siblings: siblings::Siblings,
    /// How often claims have stood still while a step [waited](Self::replayed).
    lulls: AtomicU64,
    pub dry: Option<DryRun>,
    pub tally: Mutex<tally::Tally>,
    refreshed: AtomicU64,
    /// Whether the latch has kept any step from its outcome.
    refused: AtomicBool,
    /// Steps and writes in flight. An ending run waits for them.
    pub working: Counter,
    /// Steps that pause before another try. The run keeps its owner for them.
    pub backing_off: Counter,
    /// Waits inside a step, which may hold a worktree or a `once` key that another owner would need.
    pub waits_in_steps: Counter,
    pub timers: timers::Timers,
    pub shortage: shortage::Shortage,
    /// Live branches.
    pub slots: Counter,
}

impl Run {
    pub fn new(setup: Setup<'_>) -> Arc<Self> {
        let Setup {
            services, row, details, replay, questions: (open, heard), control, dry, ..
        } = setup;
        let target = row.filter(|_| dry.is_none()).map(|row| (services.db.clone(), row.lease));
        let run = Self {
            runtime: setup.runtime,
            runtime_id: setup.runtime_id,
            workflow: setup.workflow.into(),
            id: row.map(|row| row.id.clone()).unwrap_or_default(),
            number: row.map_or(0, |row| row.lease.run),
            created: row.map_or(u64::MAX, |row| row.created),
            began: replay.began,
            journal: Journal::new(target, control.clone(), replay.history.last),
            ledger: Ledger::new(
                details.budget,
                details.shared.clone().filter(|_| dry.is_none()),
                replay.history.spent,
                &replay.history.charges,
            ),
            width: services.remote.as_ref().map(|it| Limiter::new(it.width(&details.tags).max(1))),
            gates: Board::new(open, &details.moved_questions, heard),
            tally: Mutex::new(tally::Tally::new(replay.history.written_off)),
            replay: Mutex::new(replay),
            once: OnceKeys::default(),
            windows: Windows::default(),
            streams: Streams::new(),
            goals: Mutex::default(),
            siblings: siblings::Siblings::default(),
            lulls: AtomicU64::new(0),
            refreshed: AtomicU64::new(0),
            refused: AtomicBool::new(false),
            working: Counter::default(),
            backing_off: Counter::default(),
            waits_in_steps: Counter::default(),
            timers: timers::Timers::default(),
            shortage: shortage::Shortage::default(),
            slots: Counter::default(),
            services,
            details,
            control,
            dry,
        };
        run.with_replay(|replay| {
            replay.declare("#input", Hash::of_bytes(run.details.input.as_bytes()))
        });
        Arc::new(run)
    }

    /// The one way to the record. It appends the entries that `ask` has made.
    pub fn with_replay<T>(&self, ask: impl FnOnce(&mut Replay) -> T) -> T {
        let mut replay = self.replay.lock();
        let (answer, entries) = (ask(&mut replay), replay.take_entries());
        if !entries.is_empty() {
            self.journal.note(|batch| entries.iter().for_each(|entry| _ = batch.append(entry)));
        }
        answer
    }

    /// A person has decided that the step at `key` is to execute again.
    pub fn redo(&self, key: &str) {
        let (entry, mut number) = (Entry::Redo { key: key.into() }, u64::MAX);
        self.journal.note(|batch| number = batch.append(&entry));
        self.with_replay(|replay| replay.history.apply(number, entry));
    }

    pub fn is_damaged(&self) -> bool {
        self.with_replay(|replay| !replay.history.unreadable.is_empty())
    }

    /// Replay never waits, so a few quiet turns show that every running branch has gone as far as
    /// the record takes it. One such lull serves all who wait, or each answer that moved would make
    /// the rest start over.
    pub async fn replayed(&self) {
        let (lulls, mut quiet) = (self.lulls.load(Relaxed), 0);
        while self.lulls.load(Relaxed) == lulls {
            let before = self.replay.lock().claims;
            yield_now().await;
            quiet = if self.replay.lock().claims == before { quiet + 1 } else { 0 };
            if quiet == 2 {
                self.lulls.fetch_max(lulls + 1, Relaxed);
            }
        }
    }

    /// Whether another step may start.
    pub fn admit(&self) -> Result<()> {
        self.control.error().map_or(Ok(()), |error| Err(self.refuse(error)))
    }

    /// Latches a run-fatal error on its way to the workflow.
    pub fn refuse(&self, error: Error) -> Error {
        self.refused.store(true, Relaxed);
        self.control.latch(error.clone());
        error
    }

    pub fn was_refused(&self) -> bool {
        self.refused.load(Relaxed)
    }

    /// A number that differs from run to run and from try to try, and is the same in a repeated test.
    pub fn jitter(&self, key: &str, tries: u32) -> u64 {
        Hash::default().then(&[self.id.as_bytes(), key.as_bytes(), &tries.to_le_bytes()]).short()
    }

    pub fn notify(&self, event: impl FnOnce() -> Event) {
        if self.is_observed() {
            let event = event();
            self.services
                .observers
                .iter()
                .for_each(|observer| observer(&self.runtime_id, &self.id, &event));
        }
    }

    /// Tells observers what an entry says.
    pub fn announce(&self, number: u64, entry: impl FnOnce() -> Entry) {
        if let Some(event) =
            self.is_observed().then(|| Event::of(&self.id, number, entry())).flatten()
        {
            self.notify(|| event);
        }
    }

    /// Stores a log line or a phase, unless an earlier attempt did.
    pub fn say(&self, said: Hash, entry: Entry) {
        if !self.with_replay(|replay| replay.history.said.contains(&said)) {
            self.journal.note_entry(&entry);
        }
        self.announce(0, || entry);
    }

    /// The value that the run has under `name`, which is `value` if it had none.
    pub fn remember(&self, name: &str, value: &str) -> String {
        self.with_replay(|replay| {
            let value = replay.history.remembered.entry(name.into()).or_insert_with(|| {
                self.journal
                    .note_entry(&Entry::Remembered { name: name.into(), value: value.into() });
                value.into()
            });
            value.clone()
        })
    }

    pub fn foresee(&self, add: impl FnOnce(&mut Preview)) {
        if let Some(dry) = &self.dry {
            add(&mut dry.preview.lock());
        }
    }

    /// In a dry run, lists a step that would execute, and gives `work` an answer to go on with.
    pub fn imagine(&self, step: &Step, why: Why, work: &mut dyn Work) -> Option<Answer> {
        self.foresee(|preview| preview.would_run.push((StepInfo::of(step), why)));
        let Some(imagination) = &self.dry.as_ref()?.imagination else {
            let last = self.with_replay(|replay| replay.last_answer(&step.place.key));
            return last.filter(|answer| work.accept(&answer.json).is_ok());
        };
        let answer = imagination.answer(step, work.stand_in()?)?;
        work.accept(&answer.json).inspect_err(|_| imagination.did_not_fit(&step.place.key)).ok()?;
        Some(answer)
    }

    /// In a dry run, lists a question, and perhaps makes up its decision.
    pub fn imagine_decision(&self, key: &str, kind: QuestionKind) -> Option<Decision> {
        let decision =
            self.dry.as_ref()?.imagination.as_ref().and_then(|it| it.decision(key, &kind));
        self.foresee(|preview| preview.would_ask.push((key.into(), kind)));
        decision
    }

    /// Counts a step that has executed, and now and then stores the summary.
    pub fn count_execution(&self, recorded: &Recorded) {
        self.tally.lock().executed(recorded);
        if self.journal.has_gap() {
            // Until the store has the extent, the gap before this result looks like damage.
            let state = self.running_state();
            drop(self.journal.write(|batch| batch.changes.push(state)));
        } else {
            self.refresh_summary(recorded.1.started + recorded.1.micros);
        }
    }

    /// Stores the summary, unless that was just done. Many runs end so soon that they need none
    /// before their last, so the first time only starts the clock.
    pub fn refresh_summary(&self, now: u64) {
        let last = self.refreshed.load(Relaxed);
        if last == 0 || now > last + REFRESH {
            self.refreshed.store(now, Relaxed);
            if last != 0 {
                let state = self.running_state();
                self.journal.note(|batch| batch.changes.push(state));
            }
        }
    }

    fn running_state(&self) -> Change {
        Change::State(RunState::Running, self.details_now(None).to_json())
    }

    pub fn details_now(&self, error: Option<&Error>) -> Details {
        let summary = Summary {
            unreadable: self.with_replay(|replay| replay.history.unreadable.len() as u64),
            spent: self.ledger.spent(),
            error: error.map(Error::brief),
            ..self.tally.lock().summary()
        };
        Details {
            summary,
            heard: self.gates.heard(),
            moved_questions: self.gates.moved(),
            extent: self.journal.extent(&self.details.extent),
            ..self.details.clone()
        }
    }

    fn is_observed(&self) -> bool {
        !self.services.observers.is_empty() && self.dry.is_none()
    }
}
