//! One execution's part in an agent's [session](crate::record::session): its place among the turns,
//! and what it gives up while it waits.

use super::execute::Permits;
use super::tool_call::{self, ToolCall};
use super::turns::{SessionInfo, Turns};
use crate::engine::ctx::Path;
use crate::engine::fanout::BranchSlot;
use crate::engine::run::Counted;
use crate::engine::step::{ActiveStep, Meter, Stopwatch};
use crate::engine::{Run, StepCtx};
use crate::record::{CallNumber, Entry, SessionEnd, Step, Turn};
use crate::replay::Recorded;
use crate::types::{Hash, Result, Spend, Why};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use std::{collections::HashSet, mem, sync::Arc};

pub(crate) struct Session {
    pub(super) step: Step,
    pub(super) path: Path,
    pub(super) slot: Arc<BranchSlot>,
    pub stopwatch: Stopwatch,
    pub has_run_before: bool,
    is_continued: bool,
    /// In a worktree too: work that is lost there has been paid for, and its commands may reach further.
    may_write: bool,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// 0 until there is something to record.
    id: u64,
    /// How many turns have been replayed or recorded, and how many of them a person would count.
    index: u32,
    count: u32,
    /// The number that the next call gets.
    next_call: CallNumber,
    /// See [`Turn::after`].
    after: Vec<u64>,
    /// Until a turn has said it.
    pub directory: Option<String>,
    pub permits: Permits,
    /// Whether a call has had an effect that no worktree holds.
    pub has_left_a_mark: bool,
    /// Keeps the run from ending. While its calls are made, they do that for themselves.
    pub working: Option<Counted>,
    /// See [`ActiveStep::executing`]. It is empty while all its calls wait, so that an agent which
    /// has lost a race is dropped there, as a gate is.
    pub executing: Vec<Counted>,
}

impl Session {
    pub(super) fn new(step: &mut ActiveStep<'_>, permits: Permits, may_write: bool) -> Self {
        let id = step.plan.session.unwrap_or_default();
        let (working, executing) = (Some(step.run.working.count()), mem::take(&mut step.executing));
        Self {
            step: step.step.clone(),
            path: Path::clone(&step.ctx.path),
            slot: step.ctx.slot.clone(),
            stopwatch: Stopwatch::new(step.timeout),
            has_run_before: step.plan.why != Why::New || step.plan.tries > 0,
            is_continued: id > 0,
            may_write,
            state: Mutex::new(State { id, permits, working, executing, ..State::default() }),
        }
    }

    pub(crate) fn is_calling(&self) -> bool {
        self.state.lock().working.is_none()
    }

    /// Has the open fan-outs around it wait for it again.
    pub(super) fn keep_scope(&self) {
        let executing = &mut self.state.lock().executing;
        if let Some(branch) = self.path.scope.as_ref().filter(|_| executing.is_empty()) {
            *executing = branch.scope.count();
        }
    }

    /// Its id. The first call stores that it has begun.
    pub(super) fn open(&self, run: &Run) -> u64 {
        let mut state = self.state.lock();
        if state.id == 0 {
            let entry = Entry::Session { step: self.step.clone() };
            run.journal.note(|batch| state.id = batch.append(&entry));
            run.with_replay(|replay| replay.history.begin_session(state.id));
        }
        state.id
    }

    /// The turns that earlier executions have recorded, and this one so far.
    pub(crate) fn turns(&self, run: &Run) -> Vec<(u64, Arc<Turn>)> {
        match self.state.lock().id {
            0 => Vec::new(),
            id => run.with_replay(|replay| replay.history.turns(id).to_vec()),
        }
    }

    /// Goes on after this turn.
    pub(crate) fn pass(&self, entry: u64, turn: &Turn) {
        let mut state = self.state.lock();
        (state.index, state.count) = (turn.index + 1, turn.count);
        (state.next_call, state.after) = ((entry, 0), vec![entry]);
    }

    /// The recorded turn that has so many before it.
    pub(crate) fn turn(&self, run: &Run, index: u32) -> Option<(u64, Arc<Turn>)> {
        let id = Some(self.state.lock().id).filter(|id| *id > 0)?;
        run.with_replay(|replay| replay.history.turns(id).get(index as usize).cloned())
    }

    pub(super) fn after(&self) -> Vec<u64> {
        self.state.lock().after.clone()
    }

    /// Numbers so many calls of the latest turn, and gives the first number.
    pub(super) fn number_calls(&self, calls: usize) -> CallNumber {
        let (turn, next) = &mut self.state.lock().next_call;
        (*turn, mem::replace(next, *next + calls as u32))
    }

    pub(crate) fn key_of_call(&self, index: u32) -> Arc<str> {
        format!("{}/t{}/{index}", self.step.place.key, self.state.lock().index).into()
    }

    /// Nothing is left for a context that outlives its step to hold.
    pub(crate) fn release(&self) -> Permits {
        let mut state = self.state.lock();
        (state.working, state.executing) = (None, Vec::new());
        mem::take(&mut state.permits)
    }
}

impl Meter {
    /// Takes in the outcome of a call of the latest turn.
    pub(crate) fn add_call(&self, session: &Session, Recorded(entry, finished): &Recorded) {
        let mut state = session.state.lock();
        state.after.push(*entry);
        let (id, index) = (state.id, state.index as usize);
        drop(state);
        // A later turn has the cost of the calls before it.
        if finished.step.call().is_some_and(|(of, _)| of == id)
            && self.run.with_replay(|replay| replay.history.turns(id).len()) <= index
        {
            self.carry(finished.usage, finished.cost, finished.spend);
        }
    }

    /// Takes in the calls of the latest turn, which a worker has reported in any order.
    #[cfg(feature = "remote")]
    pub(crate) fn add_reported_calls(&self) {
        let session = self.agent();
        loop {
            let number = session.number_calls(0);
            let id = session.state.lock().id;
            let Some(call) = self.run.with_replay(|it| it.history.call(id, number).cloned()) else {
                return;
            };
            session.number_calls(1);
            self.add_call(session, &call);
        }
    }

    /// Queues a turn. The future completes once it is durable.
    pub(crate) fn append_turn(
        &self,
        session: &Session,
        json: String,
        lines: &[Value],
        counts: bool,
        is_reply: bool,
    ) -> impl Future<Output = Result<u64>> + use<> {
        let run = &self.run;
        let has = |role: &str| lines.iter().any(|line| line["role"] == role);
        let ((charged, usage, cost), (earlier, owed)) = (self.total(), self.for_turn());
        let mut state = session.state.lock();
        let turn = Turn {
            session: state.id,
            key: session.step.place.key.clone(),
            index: state.index,
            count: state.count + u32::from(counts),
            json,
            is_reply,
            lines: Value::from(lines).to_string(),
            may_have_written: session.may_write && has("tool"),
            directory: state.directory.take(),
            after: mem::take(&mut state.after),
            usage,
            cost,
            spend: earlier + charged,
            charged,
            owed,
        };
        let is_new = state.id == 0;
        let opening = is_new.then(|| Entry::Session { step: session.step.clone() });
        // One write, since a turn is of no use if its session has been lost.
        let ((number, turn), stored) = run.journal.queue(move |batch| {
            let id = if let Some(entry) = &opening { batch.append(entry) } else { turn.session };
            let turn = Arc::new(Turn { session: id, ..turn });
            (batch.append(&Entry::Turn(turn.clone())), turn)
        });
        state.id = turn.session;
        drop(state);
        session.pass(number, &turn);
        run.with_replay(|replay| {
            if is_new {
                replay.history.begin_session(turn.session);
            }
            replay.history.add_turn(number, turn.clone());
        });
        run.announce(number, || Entry::Turn(turn));
        run.refresh_summary(run.services.clock.now());
        stored
    }

    /// Takes the permits back, if a tool call has given them up.
    pub(super) async fn regain_permits(&self, session: &Session) {
        let wanted = session.state.lock().permits.wanted();
        if let Some(mut permits) = wanted {
            let _paused = session.stopwatch.pause();
            permits.acquire(self.run.number, session.path.rank).await;
            session.state.lock().permits = permits;
        }
    }

    /// What the step's outcome is to say of its session, if it has one.
    pub(super) fn session_end(&self, session: &Session) -> Option<Box<SessionEnd>> {
        let State { id, after, .. } = &*session.state.lock();
        (*id > 0).then(|| {
            Box::new(SessionEnd { id: *id, after: after.clone(), earlier: self.for_turn().0 })
        })
    }

    pub(crate) fn agent(&self) -> &Session {
        self.session.get().expect("an agent's meter has its session")
    }
}

impl Turns for Meter {
    fn next_turn(&self) -> BoxFuture<'_, Option<String>> {
        Box::pin(async {
            let session = self.agent();
            let index = session.state.lock().index;
            let Some((entry, turn)) = session.turn(&self.run, index) else {
                self.regain_permits(session).await;
                return None;
            };
            session.pass(entry, &turn);
            Some(turn.json.clone())
        })
    }

    fn record_turn(
        &self,
        json: String,
        lines: Vec<Value>,
        counts: bool,
    ) -> BoxFuture<'_, Result<()>> {
        let stored = self.append_turn(self.agent(), json, &lines, counts, false);
        Box::pin(async { stored.await.map(drop) })
    }

    fn call_tools<'a>(
        &'a self,
        ctx: &'a StepCtx,
        calls: Vec<ToolCall<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Result<Value>>>> {
        Box::pin(tool_call::call_all(self, ctx, calls))
    }

    fn session(&self) -> SessionInfo {
        let (session, run) = (self.agent(), &self.run);
        let (id, turns) = (session.open(run), session.turns(run));
        SessionInfo {
            id: session_id(run, id),
            is_continued: session.is_continued,
            turns: turns.last().map_or(0, |(_, turn)| turn.count),
            directory: turns.iter().rev().find_map(|it| it.1.directory.as_ref()).map(Into::into),
        }
    }

    fn open_sessions(&self) -> HashSet<String> {
        let open = self.run.with_replay(|replay| replay.history.open_sessions());
        open.into_iter().map(|id| session_id(&self.run, id)).collect()
    }

    fn set_at_risk(&self, most: Option<Spend>) {
        self.limit_risk(most);
    }
}

/// See [`SessionInfo::id`].
pub(crate) fn session_id(run: &Run, entry: u64) -> String {
    let family = Hash::of_bytes(run.details.nonce.as_bytes());
    family.then(&[&run.number.to_le_bytes(), &entry.to_le_bytes()]).short_hex()
}
