//! One attempt, from an owned run to its release. An attempt that ends to wait can be kept in memory,
//! and goes on from there if nobody else has owned the run since.

use super::open::{Opened, Taken};
use super::order::{Order, Origin};
use super::{Shared, live::Live, live::Status, prepare::Prepared, put_json};
use crate::engine::agent::Leftovers;
use crate::engine::run::{DryRun, Ending, Flow, Imagination, Setup};
use crate::engine::shared_budget::UsedUp;
use crate::engine::{Control, Run, limiter::Permit, trace, workflow::Main};
use crate::record::{Batch, Entry};
use crate::replay::{Orders, Replay};
use crate::store::{Change, Halt, Lease, RunRow, Write};
use crate::types::{Error, ErrorKind, Event, Preview, Result, RunState, RuntimeId, clock};
use futures_util::future::{Either, select};
use std::future::{pending, poll_fn};
use std::{mem, pin::pin, sync::Arc, task::Poll};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

pub(super) struct Attempt {
    run: Arc<Run>,
    flow: Flow,
    /// How many outcomes it had replayed when it last ended to wait, if it has.
    replayed: Option<usize>,
}

pub(super) enum Attempted {
    Ended(Result<Arc<str>>),
    /// With the attempt, if it can go on.
    Waiting(Option<Attempt>),
}

impl Attempt {
    /// The run as this attempt last had it.
    pub fn lease(&self) -> Lease {
        Lease { run: self.run.number, epoch: self.run.journal.epoch() }
    }
}

impl Shared {
    pub(super) fn begin(&self, live: &Live, opened: Opened) -> (Attempt, Taken) {
        let Opened { prepared, taken } = opened;
        let (row, control) = (Some(&taken.ownership.row), live.control.clone());
        let (run, main) = self.assemble(&live.runtime, row, prepared, control, None);
        if let Some((name, value)) = run.runtime.starting_point() {
            run.remember(&name, &value);
        }
        (Attempt { flow: Flow::new(&run, main), run, replayed: None }, taken)
    }

    /// Takes the run back for an attempt that has waited. Gives `None` if another has owned it since.
    pub(super) async fn take_back(&self, attempt: &mut Attempt) -> Result<Option<Taken>> {
        let (lease, run) = (attempt.lease(), &attempt.run);
        let mut batch = run.journal.next_batch();
        batch.append(&Entry::Woke { at: self.clock.now() });
        let (Batch { changes, last }, details) = (batch, run.details_now(None));
        let claim = |changes| Write::Claim(lease, changes);
        let taken = self.take(&Origin::Wake, &details, changes, claim).await?;
        Ok(taken.inspect(|it| run.journal.reopen(it.ownership.row.lease.epoch, last)))
    }

    pub(super) async fn attempt(&self, live: &Live, attempt: Attempt, taken: Taken) -> Attempted {
        let Taken { mut ownership, place } = taken;
        let Attempt { run, mut flow, replayed } = attempt;
        ownership.run = Some(run.clone());
        live.control.raise_decisions(ownership.row.decisions);

        let span = trace::run(&run, &ownership.row.workflow);
        let queued = ownership.row.state == RunState::Pending;
        let work = async {
            let mut _permit = place;
            if queued {
                _permit = match self.take_turn(&run.control).await {
                    Ok(permit) => Some(permit),
                    Err(error) => return Ending::Latched(error),
                };
                let running = Change::State(RunState::Running, run.details_now(None).to_json());
                let _ = run.journal.write(|batch| batch.changes.push(running)).await;
            }
            if let Some(error) = run.control.error() {
                return Ending::Latched(error);
            }
            let at = clock::time(self.clock.now());
            if replayed.is_some() {
                run.notify(|| Event::Woke { at });
            } else {
                run.notify(|| Event::Began { at });
                let unreadable = run.with_replay(|replay| replay.history.unreadable.clone());
                unreadable.into_iter().for_each(|entry| run.notify(|| Event::Unreadable { entry }));
            }
            flow.drive().instrument(span.clone()).await
        };
        let stop = stop_with(live.parent(), &run.control);
        let ending = select(pin!(stop), pin!(work)).await.factor_first().0;

        let end = End::of(&run, ending);
        if end.state == RunState::Waiting {
            // Whoever takes the run once it is released must not look like a usurper.
            live.status.send_replace(Status::Opening);
        }
        // What a dropped workflow still has to record must come before the end.
        let flow = Some(flow).filter(|_| end.can_go_on);
        let leftovers = Leftovers::of(&run).filter(|_| end.has_returned);
        if let Some(shared) = &run.ledger.shared {
            // If this fails, its share is written off like that of a crash.
            let _ = Box::pin(shared.close(&run)).await;
        }
        let claims = Some(run.with_replay(|replay| replay.claims));
        let ended = finish(&run, &end, span, claims != replayed).await;
        // If the store has failed, dropping the ownership keeps trying to release the run.
        ownership.held = ended.is_err();
        if let Some(leftovers) = leftovers.filter(|_| ended.is_ok()) {
            Box::pin(self.clean_up_after(&run, leftovers)).await;
        }
        if let Some(used_up) = end.used_up.as_ref().filter(|_| ended.is_ok()) {
            // A later `budget` wakes it if this fails.
            let _ = Box::pin(self.wake_if_raised(&run, used_up.version)).await;
        }
        match (ended, end.result) {
            (Err(fault), _) => Attempted::Ended(Err(fault)),
            (_, Some(result)) if end.state != RunState::Waiting => {
                Attempted::Ended(result.map(Into::into))
            }
            _ => Attempted::Waiting(flow.map(|flow| Attempt { run, flow, replayed: claims })),
        }
    }

    async fn take_turn(&self, control: &Control) -> Result<Permit> {
        match select(pin!(latched(control)), pin!(self.runs.acquire(0, [0; 6]))).await {
            Either::Left((error, _)) => Err(error),
            Either::Right((permit, _)) => Ok(permit),
        }
    }

    /// Walks the workflow over its record, and executes and stores nothing.
    pub(crate) async fn dry_run(
        self: &Arc<Self>,
        runtime: &RuntimeId,
        order: Order,
        imagination: Option<Arc<dyn Imagination>>,
    ) -> Result<Preview> {
        let id =
            if let Origin::Fork(from) = &order.origin { Some(from) } else { order.id.as_ref() };
        let row = match self.row(runtime, id.map_or("", String::as_str)).await {
            Err(error) if error.kind() == ErrorKind::NotFound && order.origin == Origin::Start => {
                None
            }
            row => Some(row?),
        };
        if let Some(row) = &row
            && let Some(result) = self.stored_result(&order, row).await?
        {
            return Ok(Preview { complete: true, error: result.err(), ..Preview::default() });
        }
        let (prepared, _) = self.prepare(runtime, &order, row.as_ref()).await?;
        let dry = Some(DryRun { imagination, ..DryRun::default() });
        let (run, main) = self.assemble(runtime, row.as_ref(), prepared, Arc::default(), dry);
        let (complete, error) = match Flow::new(&run, main).drive().await {
            Ending::Returned(result) => (true, result.err()),
            Ending::Waiting => (false, None),
            Ending::Latched(error) => (false, Some(error)),
        };
        let found =
            run.dry.as_ref().map(|dry| mem::take(&mut *dry.preview.lock())).unwrap_or_default();
        let (replayed, mut unused_decisions) =
            (run.tally.lock().summary().replayed, run.gates.unused_decisions());
        // A dry run does not look inside an agent, which will come to its calls as it goes on.
        run.with_replay(|it| unused_decisions.retain(|key| !it.is_in_a_claimed_session(key)));
        Ok(Preview { replayed, unused_decisions, complete, error, ..found })
    }

    /// See [`Replay::informed_orders`].
    pub(super) async fn try_orders(
        &self,
        runtime: &RuntimeId,
        row: Option<&RunRow>,
        trial: Prepared,
    ) -> Orders {
        let (run, main) =
            self.assemble(runtime, row, trial, Arc::default(), Some(DryRun::default()));
        Flow::new(&run, main).drive().await;
        run.with_replay(Replay::informed_orders)
    }

    fn assemble(
        &self,
        runtime_id: &RuntimeId,
        row: Option<&RunRow>,
        prepared: Prepared,
        control: Arc<Control>,
        dry: Option<DryRun>,
    ) -> (Arc<Run>, Main) {
        let setup = Setup {
            services: self.services.clone(),
            runtime: prepared.runtime,
            runtime_id: runtime_id.clone(),
            workflow: prepared.workflow.name(),
            row,
            details: prepared.details,
            replay: Replay::new(prepared.history, prepared.began, prepared.orders),
            questions: (prepared.questions, prepared.heard),
            control,
            dry,
        };
        (Run::new(setup), prepared.main)
    }
}

async fn latched(control: &Control) -> Error {
    poll_fn(|cx| {
        control.begin_poll(cx.waker());
        control.error().map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// Stops the run when `parent` is cancelled. Never completes.
async fn stop_with(parent: Option<CancellationToken>, control: &Control) -> Ending {
    if let Some(parent) = parent {
        parent.cancelled().await;
        control.halt(Halt::Stop);
    }
    pending().await
}

/// How an attempt ends.
struct End {
    state: RunState,
    /// A run that waits has none, or the error that has held it up.
    result: Option<Result<String>>,
    /// See [`Details::deadline`](crate::record::Details::deadline) and `sleeps` beside it.
    wakes: (Option<u64>, bool),
    /// Set if it waits for its shared budget.
    used_up: Option<UsedUp>,
    has_returned: bool,
    /// The questions of earlier attempts that are to be closed.
    moot: Vec<u64>,
    /// Whether its workflow can be kept, to go on from where it is.
    can_go_on: bool,
}

impl End {
    fn of(run: &Run, ending: Ending) -> Self {
        let (has_returned, mut retry) = (matches!(ending, Ending::Returned(_)), (None, false));
        let mut used_up = None;
        let (state, result) = match ending {
            Ending::Returned(Ok(output)) => (RunState::Completed, Some(Ok(output))),
            Ending::Returned(Err(error)) => (RunState::Failed, Some(Err(error))),
            Ending::Waiting if run.shortage.steps.get() > 0 => {
                used_up = run.ledger.shared.as_ref().and_then(|shared| shared.used_up());
                let (quota, until) = run.last_quota().unzip();
                let renews = used_up.as_ref().and_then(|it| it.renews);
                retry = (until.into_iter().chain(renews).min(), until.is_some());
                (RunState::Waiting, used_up.as_ref().map(|it| it.error.clone()).or(quota).map(Err))
            }
            Ending::Waiting => (RunState::Waiting, None),
            Ending::Latched(error) => {
                let state = match error.kind() {
                    ErrorKind::Stopped => RunState::Stopped,
                    ErrorKind::Interrupted => RunState::Interrupted,
                    _ => RunState::Failed,
                };
                (state, Some(Err(error)))
            }
        };
        let (waits, sleep) = (result.is_none(), run.timers.first());
        // A branch that sleeps may yet come to an earlier question.
        let is_through = (waits && sleep.is_none()) || state == RunState::Completed;
        let moot = if is_through { run.gates.moot(waits) } else { Vec::new() };
        let can_go_on = waits && moot.is_empty() && run.waits_in_steps.get() == 0;
        let deadline = [run.gates.next_deadline(), sleep, retry.0].into_iter().flatten().min();
        let wakes = (deadline, sleep.is_some() || retry.1);
        Self { state, result, wakes, used_up, has_returned, moot, can_go_on }
    }
}

/// Stores how the attempt ended, which releases the run.
async fn finish(run: &Run, end: &End, span: Span, has_replayed_more: bool) -> Result<()> {
    run.journal.close();
    let mut details = run.details_now(end.result.as_ref().and_then(|it| it.as_ref().err()));
    (details.deadline, details.sleeps) = end.wakes;
    trace::run_ended(&span, run, end.state, &details.summary);
    let entry = Entry::Ended { at: run.services.clock.now(), state: end.state };
    let replayed = has_replayed_more.then(|| run.with_replay(|replay| replay.history.replayed()));
    let stored = run.journal.write(|batch| {
        if let Some(Some(replayed)) = &replayed {
            batch.append(replayed);
        }
        batch.append(&entry);
        batch.changes.extend(end.moot.iter().copied().map(Change::Close));
        match &end.result {
            Some(Ok(output)) => batch.changes.push(put_json("output", output.clone())),
            // The summary has only the start of its message.
            Some(Err(error)) if !error.kind().is_run_fatal() => {
                batch
                    .changes
                    .extend(serde_json::to_string(error).map(|json| put_json("error", json)));
            }
            _ => {}
        }
        batch.changes.push(Change::State(end.state, details.to_json()));
    });
    if !end.can_go_on {
        // There is time for this while the commit is synced.
        run.with_replay(Replay::forget);
    }
    stored.await.map_err(|fault| {
        run.control.error().filter(|it| it.kind() == fault.kind()).unwrap_or(fault)
    })?;
    run.announce(0, || entry);
    Ok(())
}
