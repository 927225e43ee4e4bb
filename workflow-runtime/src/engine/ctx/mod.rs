//! The context of a workflow or a branch: one path through a run.

mod values;

use super::fanout::{Arrival, BranchScope, BranchSlot};
use super::gate::Grant;
use super::limiter::Rank;
use super::{Run, Workflow, run::Counted};
use crate::record::{Class, Entry, Within};
use crate::replay::{Position, Wait};
use crate::types::{Agent, Budget, Error, ErrorKind, Result, Spend, key::Level};
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem, ops, sync::Arc, task::Poll};

/// Workflows and fan-outs inside each other. Each costs stack and lengthens every key below it.
const MAX_NESTING: u32 = 128;

/// What a workflow runs its steps through.
///
/// Steps borrow it mutably, so each context runs one at a time. [`parallel!`](crate::parallel) and
/// [`pipeline!`](crate::pipeline) give each branch a context of its own.
pub struct Ctx {
    pub(crate) run: Arc<Run>,
    pub(crate) slot: Arc<BranchSlot>,
    /// Boxed, as a context is moved through several frames for each level of nesting.
    pub(crate) path: Box<Path>,
    pub(crate) spent: Spend,
    level: Level,
    /// The construct that has begun and not ended. If another finds it set, it was dropped.
    open: Option<Arc<str>>,
    /// Whether the started workflow is yet to be entered. Its keys have no prefix.
    at_root: bool,
    ticks: u8,
}

/// What a branch inherits.
#[derive(Clone, Default)]
pub(crate) struct Path {
    pub position: Position,
    pub rank: Rank,
    /// Fan-outs around it.
    pub depth: u32,
    /// Fan-outs and workflows around it.
    pub nesting: u32,
    pub phase: Option<Arc<str>>,
    /// An approval that no step has used yet.
    pub grant: Option<Arc<Grant>>,
    /// Set in a branch of a race or an open fan-out.
    pub scope: Option<Arc<BranchScope>>,
    /// The entry of the last step, if it failed. Whatever comes next on the path has handled that.
    pub failure: Option<u64>,
    /// Set inside an agent's tool call.
    pub within: Option<Arc<Within>>,
}

impl Ctx {
    /// Names the part of the work that the following steps belong to. Branches inherit it.
    pub fn phase(&mut self, title: impl fmt::Display) {
        let title: Arc<str> = title.to_string().into();
        self.path.phase = Some(title.clone());
        let fingerprint = self.path.position.fingerprint;
        self.run.say(
            fingerprint.then(&[b"phase", title.as_bytes()]),
            Entry::Phase { title, fingerprint },
        );
    }

    /// Reports progress.
    pub fn log(&self, message: impl fmt::Display) {
        let (text, fingerprint) = (message.to_string(), self.path.position.fingerprint);
        let key = self.level.prefix.trim_end_matches('/').into();
        let said = fingerprint.then(&[b"log", text.as_bytes()]);
        self.run.say(said, Entry::Log { key, text, fingerprint: Some(fingerprint) });
    }

    /// What is left of the budget now. It is not replayed: a resume sees all that has been spent.
    pub fn budget(&self) -> Budget {
        self.run.ledger.left()
    }

    /// What this context's own steps cost when they executed, failed ones too, so it is the same on
    /// every resume. Each branch counts apart, from zero.
    pub fn spent(&self) -> Spend {
        self.spent
    }

    /// Awaits something that another branch of this run will bring about, such as a value on a
    /// channel. Meanwhile this branch gives up its place, so the run can come to wait for a person.
    /// Nothing is recorded: the other branch must send again when it replays.
    pub async fn wait_for_sibling<T>(&mut self, sibling: impl Future<Output = T>) -> T {
        // A wake-up that tokio puts off would look like a run with nothing left to do.
        self.slot.while_away(tokio::task::coop::unconstrained(sibling)).await
    }

    /// The run's id.
    pub fn run_id(&self) -> &str {
        &self.run.id
    }

    /// The agent of this name in the run's [`AgentRuntime`](crate::AgentRuntime).
    pub fn named_agent(&self, name: &str) -> Result<Agent> {
        self.run.runtime.named(name)
    }

    /// The workflow of this name that is [registered](crate::RunnerBuilder::register) with the runner.
    pub fn named_workflow(&self, name: &str) -> Option<Workflow> {
        self.run.services.workflows.get(name).cloned()
    }

    pub(crate) fn root(run: Arc<Run>, slot: Arc<BranchSlot>) -> Self {
        let mut ctx = Self::new(
            run,
            slot,
            Path { position: Position::start(), ..Path::default() },
            Level::default(),
        );
        ctx.at_root = true;
        ctx
    }

    pub(crate) fn new(run: Arc<Run>, slot: Arc<BranchSlot>, path: Path, level: Level) -> Self {
        let spent = Spend::default();
        Self { run, slot, path: Box::new(path), spent, level, open: None, at_root: false, ticks: 0 }
    }

    /// Begins a construct and gives its key. [`Ctx::close`] must follow.
    pub(crate) async fn open(&mut self, letter: char) -> Result<Arc<str>> {
        // Replayed and refused steps never wait, and a loop of them must not hog the thread.
        self.ticks = self.ticks.wrapping_add(1);
        if self.ticks == 0 {
            yield_now().await;
        }
        self.check()?;
        self.run.admit()?;
        if let Some(failure) = self.path.failure.take() {
            self.run.tally.lock().handled(failure);
        }
        let key: Arc<str> = self.level.next(letter).into();
        self.open = Some(key.clone());
        Ok(key)
    }

    /// Lets other branches claim what is theirs before this one takes it, or asks about it.
    pub(crate) async fn let_others_go_first(&mut self, wait: Wait) {
        match wait {
            Wait::No => {}
            Wait::Replayed => self.run.replayed().await,
            Wait::Idle | Wait::Settled => self.slot.while_away(self.run.siblings.idle(wait)).await,
        }
    }

    /// Whether a race or an open fan-out around this branch is ending without it.
    pub(crate) fn has_lost(&self) -> bool {
        self.path.scope.as_ref().is_some_and(|branch| branch.scope.is_closed())
    }

    /// In a race: waits for the turn of something that has happened at this time, and for ever if
    /// another branch has won by then. The race waits for as long as the turn is held.
    pub(crate) async fn arrive(&self, at: u64) -> Option<(Arrival, Vec<Counted>)> {
        let scope = &self.path.scope.as_ref().filter(|_| self.run.dry.is_none())?.scope;
        let arrival = scope.contests().last()?.arrive(at);
        self.run.replayed().await;
        arrival.admitted().await;
        if scope.contests().any(|it| it.is_won.load(Relaxed)) {
            drop(arrival);
            return self.slot.while_away(std::future::pending()).await;
        }
        Some((arrival, scope.count()))
    }

    /// Keeps a step that would only be cancelled from starting in a race that its record has decided.
    pub(crate) async fn let_race_replay(&self) {
        let Some(scope) = self.path.scope.as_ref().map(|it| &it.scope) else { return };
        if scope.contests().any(|it| it.is_replaying.load(Relaxed)) {
            self.run.replayed().await;
        }
        if scope.contests().any(|it| it.is_won.load(Relaxed)) {
            self.slot.while_away(std::future::pending()).await
        }
    }

    /// See [`Within::salt`].
    pub(crate) fn salt(&self) -> u64 {
        self.path.within.as_ref().map_or(0, |within| within.salt)
    }

    /// Waits for the clock, and gives up the branch's slot meanwhile.
    pub(crate) async fn sleep_until(&self, deadline: u64) {
        let clock = &self.run.services.clock;
        if deadline > clock.now() && self.run.dry.is_none() {
            self.slot.while_away(Box::pin(clock.sleep_until(deadline))).await;
        }
    }

    /// Counts a wait, if it is inside a step.
    pub(crate) fn count_wait(&self, class: Class) -> Option<Counted> {
        let is_inside = self.path.within.is_some() || !matches!(class, Class::Gate | Class::Value);
        is_inside.then(|| self.run.waits_in_steps.count())
    }

    #[cfg(feature = "dynamic")]
    pub(crate) fn hand_over_keys(&mut self) -> String {
        self.level.hand_over()
    }

    pub(crate) fn close(&mut self) {
        self.open = None;
    }

    fn check(&self) -> Result<()> {
        self.open.as_deref().map_or(Ok(()), |key| {
            let message = "a step was dropped after it had started, as by `select!` or an outside \
                           timeout; to bound its time, write `.timeout(duration)` on the step";
            Err(Error::invalid(message).at(key))
        })
    }

    pub(crate) fn check_nesting(&self) -> Result<()> {
        if self.path.nesting < MAX_NESTING {
            return Ok(());
        }
        let message = format_args!("workflows and fan-outs are nested over {MAX_NESTING} deep");
        Err(Error::new(ErrorKind::Invalid, message))
    }

    #[doc(hidden)]
    pub fn __at(&mut self, letter: char, number: u32) -> &mut Self {
        self.level.tag(letter, number);
        self
    }

    #[doc(hidden)]
    pub fn __enter(&mut self, name: &str, digest: u128) -> Result<Entered<'_>> {
        self.check_nesting()?;
        self.run.with_replay(|replay| replay.enter(name, digest));
        let level = match mem::take(&mut self.at_root) {
            true => Level::default(),
            false => Level::under(self.level.next('c')),
        };
        self.path.nesting += 1;
        let outer = (mem::replace(&mut self.level, level), self.path.phase.clone());
        Ok(Entered { ctx: self, outer })
    }
}

impl Drop for Ctx {
    fn drop(&mut self) {
        self.slot.leave(mem::take(&mut *self.path), self.check());
    }
}

impl fmt::Debug for Ctx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ctx").field("run", &self.run.id).field("at", &self.level.prefix).finish()
    }
}

/// A context inside a called workflow.
pub struct Entered<'c> {
    ctx: &'c mut Ctx,
    outer: (Level, Option<Arc<str>>),
}

impl ops::Deref for Entered<'_> {
    type Target = Ctx;

    fn deref(&self) -> &Ctx {
        self.ctx
    }
}

impl ops::DerefMut for Entered<'_> {
    fn deref_mut(&mut self) -> &mut Ctx {
        self.ctx
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        (self.ctx.level, self.ctx.path.phase) = mem::take(&mut self.outer);
        self.ctx.path.nesting -= 1;
    }
}

/// Unlike Tokio's, this wakes at once, so the run's driver can tell a yield from being idle.
pub(crate) async fn yield_now() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
