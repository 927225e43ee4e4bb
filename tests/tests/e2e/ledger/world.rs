//! What outlives a process: the clock, the store and the notes. It also cuts processes short.

use super::case::{Cut, Episode};
use super::notes::{Notes, Outcome, Pass, Process, Visit};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::{sync::Notify, time::Instant};
use workflow_runtime::store::{self, Change, Store, StoreResult, Write, Written};
use workflow_runtime::{ErrorKind, Memory};

/// Calls of the workflow in one case, past which it is taken never to end.
const MAX_PASSES: usize = 500;

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<World>>);

#[derive(Default)]
pub struct World {
    pub notes: Notes,
    pub dice: u64,
    pub failures: u64,
    pub episode: Episode,
    pub life: Life,
    /// The agent calls and tokens that the run has really spent.
    pub spent: (u64, u64),
    moment: u64,
    elapsed: Duration,
    randoms: HashMap<u64, usize>,
}

/// What lasts for one process.
#[derive(Default)]
pub struct Life {
    /// Taken away by a crash. Nothing that the process does after that counts.
    store: Option<Memory>,
    started: Option<Instant>,
    pub cut: Arc<Notify>,
    pub calls_in_flight: usize,
    /// When a step was first told that the run is ending.
    ending_at: Option<u64>,
    /// If the next pass is the dry run that tries an order to keep: the passes and visits before it.
    pub trial: Option<(usize, usize)>,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl World {
    pub fn begin_process(&mut self, episode: &Episode, store: Memory, process: Process) {
        self.elapsed += Duration::from_millis(episode.pause);
        self.episode = episode.clone();
        self.life = Life { store: Some(store), started: Some(Instant::now()), ..Life::default() };
        let at = self.moment();
        self.notes.processes.push(Process { at, ..process });
    }

    pub fn end_process(&mut self) {
        self.forget_trial();
        self.elapsed = self.time();
        (self.life.store, self.life.started) = (None, None);
    }

    pub fn process(&mut self) -> &mut Process {
        self.notes.processes.last_mut().expect("a process has begun")
    }

    pub fn is_alive(&self) -> bool {
        self.life.store.is_some()
    }

    pub fn clock(&self) -> SystemTime {
        UNIX_EPOCH + self.time()
    }

    fn time(&self) -> Duration {
        self.elapsed + self.life.started.map_or(Duration::ZERO, |it| it.elapsed())
    }

    pub fn moment(&mut self) -> u64 {
        self.moment += 1;
        self.moment
    }

    /// A value that no other is or contains, with a last digit for the program to branch on.
    pub fn token(&mut self, dice: u64) -> String {
        format!("#{}:{}", self.moment(), dice % 8)
    }

    /// Randomness must not reach the case, or a seed would not repeat.
    pub fn name_random(&mut self, number: u64) -> String {
        let count = self.randoms.len();
        format!("r{}", self.randoms.entry(number).or_insert(count))
    }

    pub fn fault(&mut self, rule: &'static str, detail: impl ToString) {
        self.notes.faults.push((rule, detail.to_string()));
    }

    /// A point at which the process may be cut short. Gives whether it lives on.
    pub fn point(&mut self) -> bool {
        if self.is_alive() {
            let point = self.process().points;
            self.process().points += 1;
            if let Some((cut, _)) =
                self.episode.cut.filter(|it| it.1 == point && it.0 != Cut::Fault)
            {
                self.cut(cut);
            }
        }
        self.is_alive()
    }

    fn cut(&mut self, cut: Cut) {
        self.process().cut = Some(cut);
        self.life.store.take_if(|_| cut == Cut::Crash);
        self.life.cut.notify_one();
    }

    /// Nothing that a dry run is given counts.
    fn forget_trial(&mut self) {
        if let Some((passes, visits)) = self.life.trial.take_if(|it| self.notes.passes.len() > it.0)
        {
            self.notes.passes.truncate(passes);
            self.notes.visits.truncate(visits);
        }
    }

    pub fn begin_pass(&mut self) {
        self.forget_trial();
        if self.notes.passes.len() > MAX_PASSES {
            self.fault("the run ends", "it wakes for ever");
            self.cut(Cut::Crash);
        }
        if self.is_alive() {
            let (at, process) = (self.moment(), self.notes.processes.len() - 1);
            self.notes.passes.push(Pass { at, process, result: None });
            self.life.ending_at = None;
        }
    }

    pub fn end_pass(&mut self, result: Outcome) {
        if self.is_alive() {
            self.notes.passes.last_mut().expect("a pass has begun").result = Some(result);
        }
    }

    pub fn begin_visit(&mut self, visit: Visit) -> Option<usize> {
        self.life.store.as_ref()?;
        let (at, time, pass) = (self.moment(), self.time(), self.notes.passes.len() - 1);
        self.notes.visits.push(Visit { at, time, pass, ..visit });
        Some(self.notes.visits.len() - 1)
    }

    pub fn end_visit(&mut self, number: usize, outcome: Outcome) {
        let (at, time) = (self.moment(), self.time());
        match outcome {
            _ if !self.is_alive() => {}
            Err((kind, _)) if kind.is_run_fatal() => _ = self.life.ending_at.get_or_insert(at),
            Err((ErrorKind::Skipped, _)) if self.notes.visits[number].place.raced => {}
            outcome => {
                self.check_not_ending(number);
                let visit = &mut self.notes.visits[number];
                (visit.outcome, visit.ended_at, visit.ended) = (Some(outcome), at, time);
            }
        }
    }

    /// A workflow that swallows the error which ends its run must get no further.
    pub fn check_not_ending(&mut self, number: usize) {
        let visit = &self.notes.visits[number];
        if self.life.ending_at.is_some_and(|at| at < visit.at) {
            self.fault("nothing starts once the run is ending", visit.to_string());
        }
    }

    /// Damages the entry of one stored result, and gives the number of its run.
    pub fn damage(&mut self, choice: usize) -> Option<u64> {
        let at = self.moment();
        let stored = self.notes.executions.iter_mut();
        let mut stored: Vec<_> =
            stored.filter(|it| it.succeeded() && it.stored.is_some_and(|it| it.1 > 0)).collect();
        let choice = choice % stored.len().max(1);
        let it = stored.get_mut(choice)?;
        it.damaged_at.get_or_insert(at);
        it.stored.map(|(_, run, _)| run)
    }

    fn store(&self) -> StoreResult<&Memory> {
        self.life.store.as_ref().ok_or_else(|| store::fault("the process is dead"))
    }

    fn note_stored(&mut self, run: u64, changes: &[Change]) {
        let (at, began) = (self.moment(), self.process().at);
        for change in changes {
            let Change::Append(number, entry) = change else { continue };
            let Notes { executions, turns, uses, .. } = &mut self.notes;
            let inner = turns
                .iter_mut()
                .map(|it| &mut it.work)
                .chain(uses.iter_mut().map(|it| &mut it.work));
            for it in executions.iter_mut().chain(inner).filter(|it| it.returned && it.at > began) {
                if it.stored.is_none() && find(entry, &it.token).is_some() {
                    it.stored = Some((at, run, *number));
                }
            }
        }
    }
}

fn find(bytes: &[u8], token: &str) -> Option<usize> {
    bytes.windows(token.len()).position(|it| it[0] == b'#' && it == token.as_bytes())
}

impl Store for Shared {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        let world = &mut *self.lock();
        world.point();
        let by_owner = !writes.iter().any(|it| matches!(it, Write::Decide { .. }));
        let Process { points, cut, .. } = *world.process();
        if matches!(world.episode.cut, Some((Cut::Fault, at)) if at < points)
            && by_owner
            && cut.is_none()
        {
            world.cut(Cut::Fault);
            return Err(store::fault("the disk is full"));
        }
        let written = world.store()?.commit(writes)?;
        for (write, written) in writes.iter().zip(&written) {
            if let (Write::Change(lease, changes), Written::Done) = (write, written) {
                world.note_stored(lease.run, changes);
            }
        }
        // A crash here leaves results stored that nobody has seen.
        world.point();
        Ok(written)
    }

    fn runs(&self, query: &store::RunQuery) -> StoreResult<Vec<store::RunRow>> {
        self.lock().store()?.runs(query)
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        let world = self.lock();
        let mut entries = world.store()?.entries(run, after, limit)?;
        for it in world.notes.executions.iter().filter(|it| it.damaged_at.is_some()) {
            for (number, entry) in &mut entries {
                if it.stored.is_some_and(|stored| (stored.1, stored.2) == (run, *number)) {
                    find(entry, &it.token).into_iter().for_each(|at| entry[at] = b'X');
                }
            }
        }
        Ok(entries)
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        self.lock().store()?.blob(run, name)
    }

    fn questions(&self, query: &store::QuestionQuery) -> StoreResult<Vec<store::QuestionRow>> {
        self.lock().store()?.questions(query)
    }

    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        let world = &mut *self.lock();
        world.point();
        let is_new = world.store()?.send(run, key, body);
        world.point();
        is_new
    }

    fn blocks(&self) -> bool {
        false
    }
}
