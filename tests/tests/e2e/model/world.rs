//! All that is outside the runtime: the clock, the store, what steps do, and the notes on it.

use super::case::{Cut, Episode, Kind, hash};
use super::trace::{Outcome, Pass, Visit};
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use workflow_runtime::prelude::*;
use workflow_runtime::store::{self, Change, Store, StoreResult, Write, Written};
use workflow_runtime::{Event, Executor, Quote, Reply, Request, StopReason, Usage};

pub const TIMEOUT: Duration = Duration::from_millis(60);
/// The most tokens that one call takes.
pub const QUOTE: u64 = 10;

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<World>>);

#[derive(Default)]
pub struct World {
    pub episode: Episode,
    pub passes: Vec<Pass>,
    /// Broken promises that show without the reference.
    pub faults: Vec<String>,
    /// Whether `no_cache` steps have stopped changing, so that a run can come to its end.
    pub calm: bool,
    /// Edits and redos so far. After one, a sleep may have another deadline.
    pub upheavals: u64,
    /// The results whose entries have been damaged.
    pub damaged: Vec<String>,
    pub unreadable: usize,
    /// What the run has really spent.
    pub agents: u64,
    pub tokens: u64,
    pub process: Process,
    pub moment: u64,
    elapsed: Duration,
    readings: u64,
    /// The values that steps have returned and no commit has held yet.
    unstored: Vec<String>,
    drawn: HashSet<String>,
    randoms: HashMap<u64, usize>,
}

/// What lasts for one episode.
#[derive(Default)]
pub struct Process {
    /// Taken away by a crash. Nothing that the process does after that counts.
    pub store: Option<Memory>,
    pub started: Option<Instant>,
    pub cut: Arc<Notify>,
    pub was_cut: bool,
    pub store_failed: bool,
    /// Counted from the launch.
    pub moments: Option<u32>,
    in_flight: usize,
    /// Whether a step has been told that the run is ending.
    latched: bool,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl World {
    /// No two readings are equal, so the time of its start names an execution.
    pub fn clock(&mut self) -> SystemTime {
        self.readings += 1;
        UNIX_EPOCH + self.time() + Duration::from_micros(self.readings)
    }

    fn time(&self) -> Duration {
        self.elapsed + self.process.started.map_or(Duration::ZERO, |it| it.elapsed())
    }

    pub fn exit(&mut self) {
        self.elapsed = self.time() + Duration::from_millis(self.episode.dice % 40);
        (self.process.store, self.process.started) = (None, None);
    }

    /// A value that no other is, with a last digit for the program to branch on.
    pub fn token(&mut self, letter: char, dice: u64) -> String {
        self.moment += 1;
        format!("{letter}{}:{}", self.moment, dice % 8)
    }

    /// Randomness must not reach the case, or a seed would not repeat.
    pub fn name_random(&mut self, number: u64) -> String {
        let count = self.randoms.len();
        format!("r{}", self.randoms.entry(number).or_insert(count))
    }

    /// A moment at which the episode may be cut short.
    fn tick(&mut self) -> u64 {
        let process = &mut self.process;
        match self.episode.cut {
            Some(cut @ (Cut::Crash(at) | Cut::Stop(at) | Cut::Drain(at)))
                if Some(at) == process.moments =>
            {
                process.store.take_if(|_| matches!(cut, Cut::Crash(_)));
                process.was_cut = true;
                process.cut.notify_one();
            }
            _ => {}
        }
        process.moments = process.moments.map(|it| it + 1);
        self.moment += 1;
        self.moment
    }

    fn pass(&mut self) -> Option<&mut Pass> {
        self.passes.last_mut().filter(|_| self.process.store.is_some())
    }

    fn visit(&mut self, key: &str) -> Option<&mut Visit> {
        let index = self.pass()?.visits.iter().rposition(|it| it.place.key == key);
        if index.is_none() {
            self.faults.push(format!("keys: no step should have the key {key}"));
        }
        Some(&mut self.pass()?.visits[index?])
    }

    pub fn begin_pass(&mut self) {
        if self.passes.len() > 20 {
            self.faults.push("hangs: it wakes for ever".into());
            self.process.store = None;
        }
        if self.process.store.is_some() {
            self.moment += 1;
            self.passes.push(Pass { began: self.moment, ..Pass::default() });
        }
    }

    pub fn begin(&mut self, visit: Visit) -> Option<usize> {
        let (began, refused) = (self.time(), self.process.latched);
        let visits = &mut self.pass()?.visits;
        visits.push(Visit { began, refused, ..visit });
        Some(visits.len() - 1)
    }

    pub fn refused(&mut self, number: Option<usize>) {
        self.process.latched = true;
        self.pass().zip(number).into_iter().for_each(|(pass, n)| pass.visits[n].refused = true);
    }

    /// Notes what the workflow saw. Gives what else there is to the outcome, for the fingerprint.
    pub fn end(&mut self, number: Option<usize>, outcome: Outcome) -> Option<u64> {
        self.pass()?;
        let now = (self.time(), self.tick());
        let visit = &mut self.passes.last_mut()?.visits[number?];
        (visit.outcome, visit.took, visit.ended) = (Some(outcome), now.0 - visit.began, now.1);
        if visit.refused {
            self.faults.push(format!("limits: the run was ending, and went on to {visit}"));
        }
        let value = visit.value().unwrap_or_default().to_owned();
        match visit.kind() {
            Kind::Now | Kind::Random | Kind::Approve | Kind::Ask => {
                visit.executed = self.drawn.insert(value.clone()).then_some(now.1);
                visit.replayed = visit.executed.is_none();
                visit.execution = Some(value);
            }
            Kind::NoCache if value.starts_with('v') && !self.unstored.contains(&value) => {
                self.faults.push(format!("no_cache: its value was saved: {visit}"));
            }
            Kind::Pure | Kind::Read | Kind::Write | Kind::Once
                if self.unstored.contains(&value) =>
            {
                self.faults.push(format!("6: seen before it was stored: {visit}"));
            }
            _ => {}
        }
        if let (Kind::NoCache, Some(value)) = (visit.kind(), visit.value()) {
            self.unstored.retain(|it| it != value);
        }
        match visit.kind() {
            Kind::Write | Kind::Once => Some(hash(&visit.execution)),
            Kind::Sleep => Some(self.upheavals),
            _ => None,
        }
    }

    pub fn observe(&mut self, event: &Event) -> Option<()> {
        let name = |at: &SystemTime| Some(format!("{:?}", at.duration_since(UNIX_EPOCH).ok()?));
        match event {
            Event::StepStarted { step, at } => self.visit(&step.key)?.execution = name(at),
            Event::StepFinished(report) | Event::StepReplayed(report) => {
                let visit = self.visit(&report.step.key)?;
                visit.replayed = matches!(event, Event::StepReplayed(_));
                (visit.execution, visit.why) = (name(&report.started), Some(report.why));
            }
            Event::Emitted { key, .. } => self.visit(key)?.executed = Some(self.moment),
            Event::Asked(question) => self.visit(&question.key)?.asked.push(question.kind.clone()),
            Event::Unreadable { .. } => self.unreadable += 1,
            _ => {}
        }
        Some(())
    }
}

/// Counts a body in flight.
struct Flying<'a>(&'a Shared);

impl Drop for Flying<'_> {
    fn drop(&mut self) {
        self.0.lock().process.in_flight -= 1;
    }
}

impl Shared {
    /// The body of every step and agent.
    async fn work(&self, ctx: &StepCtx) -> Result<Reply> {
        let Some((visit, dice)) = self.take_off(ctx) else { return std::future::pending().await };
        let _flying = visit.agent.then(|| Flying(self));
        match dice % 5 {
            0 => {}
            1 => tokio::task::yield_now().await,
            _ => sleep(Duration::from_millis(hash((dice, 0)) % 40)).await,
        }
        let fails = hash((dice, 1)) % 100 < self.lock().episode.failures;
        let failure = fails.then(|| hash((dice, 2)) % 6);
        if failure == Some(0) {
            return std::future::pending().await;
        }

        let mut world = self.lock();
        world.tick();
        if visit.agent && world.process.store.is_some() {
            let tokens = 1 + hash((dice, 3)) % QUOTE;
            world.tokens += tokens;
            drop(world);
            ctx.charge(Usage::new(tokens, 0), None);
            world = self.lock();
        }
        let steady = visit.step.steady || (world.calm && visit.kind() == Kind::NoCache);
        let value = world.token('v', hash((dice, 4)));
        let value = if steady { format!("same:{}", hash(&visit.request) % 8) } else { value };
        world.unstored.extend((failure.is_none() && !steady).then(|| value.clone()));
        if let Some(visit) = world.visit(ctx.key()) {
            visit.produced = failure.is_none().then(|| value.clone());
            visit.not_performed = matches!(failure, Some(1 | 2));
        }
        drop(world);
        match failure {
            None => Ok(Reply::new(value)),
            Some(1 | 2) => Err(Error::msg(dice).not_performed()),
            Some(3) => std::panic::resume_unwind(Box::new("a panic")),
            Some(4) if visit.agent => Ok(Reply::new("half").stop(StopReason::MaxTokens)),
            Some(_) => Err(Error::msg(dice)),
        }
    }

    fn take_off(&self, ctx: &StepCtx) -> Option<(Visit, u64)> {
        let world = &mut *self.lock();
        let moment = world.tick();
        let visit = world.visit(ctx.key())?;
        let twice = visit.executed.replace(moment).is_some();
        let visit = visit.clone();
        world.agents += u64::from(visit.agent);
        world.process.in_flight += usize::from(visit.agent);
        if twice
            || visit.refused
            || world.episode.limit.is_some_and(|it| world.process.in_flight > it)
        {
            world.faults.push(format!("limits: it should not have started: {visit}"));
        }
        // By identity, so that shrinking one part of a case leaves the luck of the others alone.
        let dice = hash((world.episode.dice, visit.place.identity));
        Some((visit, dice))
    }
}

impl Executor for Shared {
    async fn execute(&self, _: &Request, ctx: &StepCtx) -> Result<Reply> {
        self.work(ctx).await
    }

    fn quote(&self, _: &Request) -> Quote {
        Quote { max_tokens: Some(QUOTE), ..Quote::default() }
    }
}

/// A result with a part that storing loses.
#[derive(Serialize, Deserialize)]
pub struct Said(String, #[serde(skip)] bool);

impl Said {
    pub fn text(self) -> String {
        if self.1 { format!("{}, with what a replay would not have", self.0) } else { self.0 }
    }
}

#[step(pure)]
pub async fn think(ctx: &StepCtx, _text: &str) -> Result<Said> {
    Ok(Said(ctx.get::<Shared>()?.work(ctx).await?.text, true))
}

#[step]
pub async fn read(ctx: &StepCtx, _text: &str) -> Result<Said> {
    Ok(Said(ctx.get::<Shared>()?.work(ctx).await?.text, true))
}

#[step(once = key)]
pub async fn send(ctx: &StepCtx, key: &str, text: &str) -> Result<String> {
    ctx.log(format_args!("sending {text} as {key}"));
    Ok(ctx.get::<Shared>()?.work(ctx).await?.text)
}

impl World {
    fn store(&self) -> StoreResult<&Memory> {
        self.process.store.as_ref().ok_or_else(|| store::fault("the process is dead"))
    }
}

impl Store for Shared {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        let world = &mut *self.lock();
        let moment = world.tick();
        let by_owner = writes.iter().all(|it| matches!(it, Write::Change(..)));
        let process = &mut world.process;
        let due = matches!(world.episode.cut, Some(Cut::Fault(at)) if Some(at) < process.moments);
        if due && by_owner && !process.store_failed {
            (process.store_failed, process.was_cut) = (true, true);
            return Err(store::fault("the disk is full"));
        }
        let written = world.store()?.commit(writes)?;
        for write in writes {
            let Write::Change(_, changes) = write else { continue };
            for change in changes {
                let Change::Append(_, entry) = change else { continue };
                let entry = String::from_utf8_lossy(entry);
                let texts: Vec<_> = entry.split('"').collect();
                world.unstored.retain(|value| !texts.contains(&value.as_str()));
            }
        }
        if let Some(pass) = world.passes.last_mut().filter(|_| !world.process.store_failed) {
            pass.durable = moment;
        }
        // A crash here leaves results stored that nobody has seen.
        if world.episode.slow_store {
            world.tick();
        }
        Ok(written)
    }

    fn runs(&self, query: &store::RunQuery) -> StoreResult<Vec<store::RunRow>> {
        self.lock().store()?.runs(query)
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        let world = self.lock();
        let mut entries = world.store()?.entries(run, after, limit)?;
        for (_, entry) in &mut entries {
            for value in &world.damaged {
                let at = entry.windows(value.len()).position(|it| it == value.as_bytes());
                at.into_iter().for_each(|at| entry[at] = b'X');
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

    fn blocks(&self) -> bool {
        false
    }
}
