//! An agent call that the record cannot answer: its permits, its workspace and its repairs.

use super::executor::DynExecutor;
use super::isolation::{isolate, with_changes};
use super::{
    Repair, Reply, Request, Session, StopReason, transcript::transcript, turns::has_spoken,
};
use crate::engine::limiter::{Limiter, Permit, Rank};
use crate::engine::step::{ActiveStep, Cost, Execution, Meter, Performed};
use crate::engine::{RemoteCall, StepCtx, trace};
use crate::record::{Answer, Class, Entry, Finished, Worked, text::Chunks};
use crate::types::{Agent, Error, ErrorKind, Permissions, Result, Schema};
use std::{future::poll_fn, mem, pin::pin, sync::Arc};

const DEFAULT_REPAIRS: u32 = 2;

/// The right to have a call in flight. It is kept until the answer is stored: a crash then loses no
/// more calls than the limit.
#[derive(Default)]
pub(crate) struct Permits {
    limiters: [Option<Arc<Limiter>>; 3],
    held: Option<[Option<Permit>; 3]>,
}

impl Permits {
    /// Apart from [`execute`], whose state is large, because thousands of calls may be waiting here.
    pub(super) async fn for_call(
        step: &mut ActiveStep<'_>,
        request: &Request,
    ) -> (Self, Option<Box<dyn RemoteCall>>) {
        let run = step.run.clone();
        let remote = run.services.remote.as_ref().and_then(|remote| remote.take(step, request));
        // The narrow limits first, so that calls which queue for one model do not hold up the
        // others. A worker takes the last permit for itself.
        let for_model = request.agent.model.as_ref().and_then(|it| run.services.models.get(it));
        let limiters =
            [run.width.as_ref(), for_model, remote.is_none().then_some(&run.services.agents)];
        let mut permits = Self { limiters: limiters.map(Option::<&_>::cloned), held: None };
        permits.acquire(run.number, step.ctx.path.rank).await;
        (permits, remote)
    }

    pub(super) async fn acquire(&mut self, run: u64, rank: Rank) {
        for (permit, limiter) in self.held.insert([None, None, None]).iter_mut().zip(&self.limiters)
        {
            if let Some(limiter) = limiter {
                *permit = Some(limiter.acquire(run, rank).await);
            }
        }
    }

    pub(super) fn give_up(&mut self) {
        self.held = None;
    }

    /// What to acquire, if they have been given up.
    pub(super) fn wanted(&self) -> Option<Self> {
        self.held.is_none().then(|| Self { limiters: self.limiters.clone(), held: None })
    }
}

/// What an agent is to do, and what its answer must be like.
pub(super) struct Task<'a> {
    pub request: &'a mut Request,
    pub schema: Option<&'a Schema>,
    pub chunks: Option<&'a Chunks>,
    pub may_be_pure: bool,
    /// Tries JSON against the call's type, and keeps the value if it fits.
    pub accept: &'a mut (dyn FnMut(&str) -> Result<(), String> + Send),
}

pub(super) async fn execute(
    step: &mut ActiveStep<'_>,
    permits: Permits,
    mut remote: Option<Box<dyn RemoteCall>>,
    mut task: Task<'_>,
) -> Result<Option<Performed>> {
    let run = step.run.clone();
    let checked =
        task.schema.map(Schema::validator).transpose().and(run.runtime.require_executor());
    let executor = match checked {
        Ok(executor) => executor,
        Err(error) => return Ok(Some(step.decline(error).into())),
    };
    let (model, is_inherited) = (task.request.agent.model.clone(), step.inherited.is_some());
    // A worker keeps the time limit itself, so that time in its queue does not count.
    let timeout = step.timeout.take_if(|_| remote.is_some());
    let so_far = |id| run.with_replay(|it| it.history.turns(id).last()?.1.cost);
    let quote =
        task.request.quote_after(executor.quote(task.request), step.plan.session.and_then(so_far));
    let cost = Cost::Call(quote, model.as_deref());
    let may_write = task.request.agent.permissions == Permissions::Write;
    let begun = Execution::begin(step, cost).await.map(|begun| {
        let mut execution = begun?;
        execution.attach(Session::new(step, permits, may_write));
        Some(execution)
    });
    (step.timeout, step.inherited) = (step.timeout.or(timeout), None);
    let Some(execution) = begun? else { return Ok(None) };
    let (ctx, meter) = (&execution.ctx, execution.meter());
    let session = meter.agent();
    let (mut last, mut workspace) = (None, None);
    let talk = async {
        if let Some(id) = step.plan.session {
            // A worker that is still at the call reports all its charges from the start.
            if let Some(last) = run.with_replay(|it| it.history.turns(id).last().cloned())
                && !is_inherited
            {
                meter.carry(last.1.usage, last.1.cost, last.1.spend);
            }
        }
        if task.request.isolated {
            Box::pin(isolate(&run, task.request, ctx, &mut workspace)).await?;
        }
        if let Some(id) = step.plan.session {
            Box::pin(take_up(meter, task.request, id)).await?;
        }
        session.state.lock().directory =
            task.request.cwd.as_ref().map(|it| it.display().to_string());
        converse(executor, remote.as_mut(), &mut task, ctx, meter, &mut last).await
    };
    let mut outcome = {
        let mut talk = pin!(talk);
        execution
            .run(&step.step, poll_fn(|cx| meter.defer_charges(|| talk.as_mut().poll(cx))))
            .await
    };
    let Task { request, schema, chunks, may_be_pure, .. } = task;
    if let Some(workspace) = workspace {
        meter.note_charges();
        let saved = if outcome.is_ok() { workspace.close() } else { workspace.suspend() };
        outcome = with_changes(outcome, saved.await, ctx);
    }
    let reads = step.step.class == Class::Reading && !request.isolated;
    let mut replies = request.repairs.iter().map(|repair| &repair.reply).chain(&last);
    if may_be_pure && reads && outcome.is_ok() && replies.all(|reply| reply.called_no_tool) {
        step.step.class = Class::Pure;
    }
    // A worktree does not hold what the program's own tools have done.
    if request.isolated
        && session.state.lock().has_left_a_mark
        && outcome.is_ok()
        && !step.step.no_cache
    {
        step.step.class = Class::Writing;
    }
    let first = ctx.end_stream(last.as_ref().filter(|_| outcome.is_ok()).map(|it| &*it.text));
    let (unfinished, end) = (mem::take(&mut *ctx.transcript()), meter.session_end(session));
    step.executing = mem::take(&mut session.state.lock().executing);
    // Under a cap, the next call waits for its own reservation, which is queued behind this answer.
    let permits = Some(session.release()).filter(|_| !run.ledger.is_strict);
    let finished = Finished {
        attempts: request.repairs.len() as u32 + 1,
        model: last.as_ref().and_then(|reply| reply.model.clone()).or(model),
        session: end,
        ..execution.end(step, outcome)
    };
    (step.plan.session, step.plan.goes_on) = (finished.session.as_ref().map(|it| it.id), false);
    trace::exchange(&step.span, &run, request, last.as_ref());
    if !unfinished.is_empty() {
        last.get_or_insert_default().transcript.extend(unfinished);
    }
    if let Some(last) = last.as_mut().filter(|_| schema.is_none() && finished.outcome.is_ok()) {
        // The outcome has it.
        last.text.clear();
    }
    let then = Box::new(move || {
        drop(permits);
        if let Some(remote) = remote {
            remote.clean_up();
        }
    });
    let goal = chunks.and_then(|chunks| run.goals.lock().pieces(&request.goal, chunks));
    let transcript = Some(transcript(request, goal, last.as_ref()));
    Ok(Some(Performed { finished: Arc::new(finished), transcript, first, then: Some(then) }))
}

/// Starts after the last reply that earlier executions have sent back.
async fn take_up(meter: &Meter, request: &mut Request, id: u64) -> Result<()> {
    let (session, run) = (meter.agent(), &meter.run);
    if request.notice.is_some() {
        // A repair could not make again the edits that its answer speaks of.
        run.with_replay(|replay| replay.history.forget_repairs(id));
    }
    let turns = session.turns(run);
    if let Some((turn, _)) = turns.last() {
        let (key, arguments) = (session.step.place.key.clone(), session.step.arguments);
        let entry = Entry::Continued { key, session: id, arguments, turn: *turn };
        run.journal.note_entry(&entry);
        run.announce(0, || entry);
    }
    for (entry, turn) in turns.iter().filter(|(_, turn)| turn.is_reply) {
        session.pass(*entry, turn);
        add_repair(meter, request, serde_json::from_str(&turn.json)?).await?;
    }
    Ok(())
}

/// Adds the repair that the session's latest turn is, with all that led to its reply.
async fn add_repair(meter: &Meter, request: &mut Request, mut repair: Repair) -> Result<()> {
    let (run, after) = (meter.run.number, meter.agent().after());
    let read = meter.run.services.db.read(move |store| Worked::read(store, run, &after)).await?;
    repair.reply.transcript =
        Worked::transcripts(read.0).into_iter().nth_back(1).unwrap_or_default();
    request.repairs.push(repair);
    Ok(())
}

/// Calls the executor until its answer fits, or the repairs run out.
async fn converse(
    executor: &dyn DynExecutor,
    mut remote: Option<&mut Box<dyn RemoteCall>>,
    Task { request, schema, accept, .. }: &mut Task<'_>,
    ctx: &StepCtx,
    meter: &Meter,
    last: &mut Option<Reply>,
) -> Result<Answer> {
    loop {
        if !request.repairs.is_empty() {
            Box::pin(meter.regain_permits(meter.agent())).await;
            let quote = request.quote_after(executor.quote(request), ctx.cost());
            Box::pin(ctx.reserve_again(quote, request.agent.model.as_deref())).await?;
        }
        let reply = last.insert(match &mut remote {
            Some(remote) => remote.execute(request, executor.quote(request), ctx, meter).await?,
            None => executor.execute(request, ctx).await?,
        });
        request.notice = None;
        reply.transcript.append(&mut ctx.transcript());
        let failure =
            |kind, message: &str| Err(Error::new(kind, message).with_text(reply.text.clone()));
        match reply.stop {
            StopReason::Completed => {}
            StopReason::MaxTokens => {
                return failure(ErrorKind::Truncated, "the answer was cut off at its token limit");
            }
            StopReason::MaxTurns => {
                return failure(ErrorKind::Truncated, &at_limit(&request.agent));
            }
            StopReason::Refused => return failure(ErrorKind::Refused, "the model refused"),
        }
        let json = match schema {
            Some(schema) => schema.extract(&reply.text).map(str::to_owned),
            None => serde_json::to_string(&reply.text).map_err(|error| error.to_string()),
        };
        let problem = match json.and_then(|json| accept(&json).map(|()| json)) {
            Ok(json) => {
                let (conversation, drifted) = (reply.conversation.clone(), reply.drifted);
                return Ok(Answer { conversation, drifted, ..Answer::new(json) });
            }
            Err(problem) => problem,
        };
        if request.repairs.len() as u32 >= request.agent.max_repairs.unwrap_or(DEFAULT_REPAIRS) {
            let message = format!("the answer does not fit its schema: {problem}");
            return failure(ErrorKind::InvalidOutput, &message);
        }
        let message = format!(
            "Your answer does not fit the JSON Schema: {problem}\n\
             Do not redo the task. Reply with the corrected JSON and nothing else."
        );
        let lines = mem::take(&mut reply.transcript);
        let repair = Repair { reply: last.take().unwrap_or_default(), message };
        ctx.reset_stream();
        meter
            .append_turn(
                meter.agent(),
                serde_json::to_string(&repair)?,
                &lines,
                has_spoken(&lines),
                true,
            )
            .await?;
        Box::pin(add_repair(meter, request, repair)).await?;
    }
}

fn at_limit(agent: &Agent) -> String {
    let limit = match (agent.max_turns, agent.max_usd) {
        (Some(turns), Some(usd)) => format!("`max_turns` of {turns} or `max_usd` of {usd}"),
        (None, Some(usd)) => format!("`max_usd` of {usd}"),
        (Some(turns), None) => format!("`max_turns` of {turns}"),
        (None, None) => "turn limit".into(),
    };
    format!("the agent reached its {limit}; raise that, and a retry goes on from there")
}
