//! One attempt, from an owned run to its release.

use super::order::{Order, Origin};
use super::{Shared, live::Live, live::Status, put_json};
use super::{open::Opened, prepare::Prepared};
use crate::engine::agent::Leftovers;
use crate::engine::run::{DryRun, Ending, Imagination, Setup, drive};
use crate::engine::{Control, Run, limiter::Permit, trace, workflow::Main};
use crate::record::Entry;
use crate::replay::{Orders, Replay};
use crate::store::{Change, Halt, RunRow};
use crate::types::{Error, ErrorKind, Event, Preview, Result, RunState, RuntimeId, clock};
use futures_util::future::{Either, select};
use std::future::{pending, poll_fn};
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, pin::pin, sync::Arc, task::Poll};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

pub(super) enum Attempted {
    Ended(Result<Arc<str>>),
    Waiting,
}

impl Shared {
    pub(super) async fn attempt(self: &Arc<Self>, live: &Live, opened: Opened) -> Attempted {
        let Opened { prepared, mut ownership, place } = opened;
        let (run, main) = self.assemble(
            &live.runtime,
            Some(&ownership.row),
            prepared,
            live.control.clone(),
            None,
        );
        ownership.run = Some(run.clone());
        if let Some((name, value)) = run.runtime.starting_point() {
            run.remember(&name, &value);
        }
        live.control.raise_decisions(ownership.row.decisions);

        let span = trace::run(&run, &ownership.row.workflow);
        let queued = ownership.row.state == RunState::Pending;
        let work = async {
            let mut permit = place;
            if queued {
                permit = match self.take_turn(&run.control).await {
                    Ok(permit) => Some(permit),
                    Err(error) => return Ending::Latched(error),
                };
                let running = Change::State(RunState::Running, run.details.to_json());
                let _ = run.journal.write(|batch| batch.changes.push(running)).await;
            }
            if let Some(error) = run.control.error() {
                return Ending::Latched(error);
            }
            run.notify(|| Event::Began { at: clock::time(self.clock.now()) });
            let unreadable = run.with_replay(|replay| replay.history.unreadable.clone());
            unreadable.into_iter().for_each(|entry| run.notify(|| Event::Unreadable { entry }));
            self.in_turns(&run, permit, drive(&run, main).instrument(span.clone())).await
        };
        let stop = stop_with(live.parent(), &run.control);
        let ending = select(pin!(stop), pin!(work)).await.factor_first().0;

        if matches!(ending, Ending::Waiting) {
            // Whoever takes the run once it is released must not look like a usurper.
            live.status.send_replace(Status::Opening);
        }
        let leftovers = Leftovers::of(&run).filter(|_| matches!(ending, Ending::Returned(_)));
        let ended = finish(&run, ending, span).await;
        // If the store has failed, dropping the ownership keeps trying to release the run.
        ownership.held = ended.is_err();
        if let Some(leftovers) = leftovers.filter(|_| ended.is_ok()) {
            Box::pin(self.clean_up_after(&run, leftovers)).await;
        }
        ended.unwrap_or_else(|fault| Attempted::Ended(Err(fault)))
    }

    async fn take_turn(&self, control: &Control) -> Result<Permit> {
        match select(pin!(latched(control)), pin!(self.runs.acquire(0, [0; 6]))).await {
            Either::Left((error, _)) => Err(error),
            Either::Right((permit, _)) => Ok(permit),
        }
    }

    /// Lets another run have this one's place while it only sleeps, which can be for days.
    async fn in_turns(
        &self,
        run: &Run,
        mut permit: Option<Permit>,
        drive: impl Future<Output = Ending>,
    ) -> Ending {
        let mut drive = pin!(drive);
        loop {
            let woken = poll_fn(|cx| match drive.as_mut().poll(cx) {
                Poll::Ready(ending) => Poll::Ready(Some(ending)),
                Poll::Pending if run.asleep.load(Relaxed) => Poll::Ready(None),
                Poll::Pending => Poll::Pending,
            });
            if let Some(ending) = woken.await {
                return ending;
            }
            drop(permit);
            // The workflow has this task's waker, so the next poll is its doing.
            let mut slept = false;
            poll_fn(
                |_| if mem::replace(&mut slept, true) { Poll::Ready(()) } else { Poll::Pending },
            )
            .await;
            permit = self.take_turn(&run.control).await.ok();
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
        let (complete, error) = match drive(&run, main).await {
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
        drive(&run, main).await;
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

/// Stores how the attempt ended, which releases the run.
async fn finish(run: &Run, ending: Ending, span: Span) -> Result<Attempted> {
    let (state, result) = match ending {
        Ending::Returned(Ok(output)) => (RunState::Completed, Some(Ok(output))),
        Ending::Returned(Err(error)) => (RunState::Failed, Some(Err(error))),
        Ending::Waiting => (RunState::Waiting, None),
        Ending::Latched(error) => match error.kind() {
            ErrorKind::Stopped => (RunState::Stopped, Some(Err(error))),
            ErrorKind::Interrupted => (RunState::Interrupted, Some(Err(error))),
            _ => (RunState::Failed, Some(Err(error))),
        },
    };
    run.journal.close();
    let details = run.details_now(result.as_ref().and_then(|result| result.as_ref().err()));
    trace::run_ended(&span, run, state, &details.summary);
    let moot = match state {
        RunState::Completed | RunState::Waiting => run.gates.moot(state == RunState::Waiting),
        _ => Vec::new(),
    };
    let entry = Entry::Ended { at: run.services.clock.now(), state };
    let replayed = run.with_replay(|replay| replay.history.replayed());
    let stored = run.journal.write(|batch| {
        if let Some(replayed) = &replayed {
            batch.append(replayed);
        }
        batch.append(&entry);
        batch.changes.extend(moot.into_iter().map(Change::Close));
        match &result {
            Some(Ok(output)) => batch.changes.push(put_json("output", output.clone())),
            // The summary has only the start of its message.
            Some(Err(error)) if !error.kind().is_run_fatal() => {
                batch
                    .changes
                    .extend(serde_json::to_string(error).map(|json| put_json("error", json)));
            }
            _ => {}
        }
        batch.changes.push(Change::State(state, details.to_json()));
    });
    // There is time for this while the commit is synced.
    run.with_replay(Replay::forget);
    stored.await.map_err(|fault| {
        run.control.error().filter(|it| it.kind() == fault.kind()).unwrap_or(fault)
    })?;
    run.announce(0, || entry);
    Ok(match result {
        Some(result) => Attempted::Ended(result.map(Into::into)),
        None => Attempted::Waiting,
    })
}
