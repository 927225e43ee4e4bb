//! An agent call that the record cannot answer: its permits, its workspace and its repairs.

use super::executor::DynExecutor;
use super::{Agent, Changes, Repair, Reply, Request, Schema, StopReason, Workspace};
use crate::limiter::Permit;
use crate::record::{Answer, Class, Finished};
use crate::remote::Errand;
use crate::step::Leaf;
use crate::{Error, ErrorKind, Result, StepCtx};
use serde_json::{Value, json};
use std::{borrow::Cow, future::poll_fn, mem, pin::pin};

const DEFAULT_REPAIRS: u32 = 2;

/// Tries JSON against the call's type, and keeps the value if it fits.
type Accept<'a> = &'a mut (dyn FnMut(&str) -> Result<(), String> + Send);

/// The right to have a call in flight. It is kept until the answer is stored: a crash then loses no
/// more calls than the limit.
pub(super) struct Turn {
    permits: [Option<Permit>; 3],
    errand: Option<Box<Errand>>,
}

impl Turn {
    /// Apart from [`execute`], whose state is large, because thousands of calls may be waiting here.
    pub async fn wait(leaf: &mut Leaf<'_>, request: &Request) -> Self {
        let run = leaf.run.clone();
        let errand = Errand::of(leaf, request).map(Box::new);
        // The narrow limits first, so that calls which queue for one model do not hold up the
        // others. A worker takes the last permit for itself.
        let for_model = request.agent.model.as_ref().and_then(|it| run.shared.models.get(it));
        let limiters =
            [run.width.as_ref(), for_model, errand.is_none().then_some(&run.shared.agents)];
        let mut permits = [None, None, None];
        for (permit, limiter) in permits.iter_mut().zip(limiters) {
            if let Some(limiter) = limiter {
                *permit = Some(leaf.permit(limiter).await);
            }
        }
        Self { permits, errand }
    }
}

pub(super) async fn execute(
    leaf: &mut Leaf<'_>,
    Turn { permits, mut errand }: Turn,
    request: &mut Request,
    schema: Option<&Schema>,
    may_be_pure: bool,
    accept: Accept<'_>,
) -> Result<()> {
    let run = leaf.run.clone();
    let checked = schema.map(Schema::validator).transpose().and(run.runtime.require_executor());
    let executor = match checked {
        Ok(executor) => executor,
        Err(error) => return Box::pin(leaf.decline(error)).await,
    };
    let model = request.agent.model.clone();
    let flight = leaf.take_off(Some((executor.quote(request), model.as_deref()))).await?;
    let (mut last, mut workspace) = (None, None);
    let talk = async {
        if request.isolated {
            Box::pin(isolate(request, &flight.ctx, &mut workspace)).await?;
        }
        let errand = errand.as_deref_mut();
        converse(executor, errand, request, schema, &flight.ctx, &mut last, accept).await
    };
    let mut outcome = {
        let mut talk = pin!(talk);
        flight.guard(poll_fn(|cx| flight.ctx.metered(|| talk.as_mut().poll(cx)))).await
    };
    if let Some(workspace) = workspace {
        flight.ctx.note_charges();
        outcome = with_changes(outcome, workspace.close().await, &flight.ctx);
    }
    let reads = leaf.step.class == Class::Reading && !request.isolated;
    let mut replies = request.repairs.iter().map(|repair| &repair.reply).chain(&last);
    if may_be_pure && reads && outcome.is_ok() && replies.all(|reply| reply.called_no_tool) {
        leaf.step.class = Class::Pure;
    }
    let unfinished = mem::take(&mut *flight.ctx.transcript());
    let finished = Finished {
        attempts: request.repairs.len() as u32 + 1,
        model: last.as_ref().and_then(|reply| reply.model.clone()).or(model),
        ..leaf.bill(flight)
    };
    crate::trace::exchange(&leaf.span, &run, request, last.as_ref());
    if !unfinished.is_empty() {
        last.get_or_insert_default().transcript.extend(unfinished);
    }
    let transcript = transcript(request, last.as_ref());
    // An answer may be large, and is about to be copied into its entry.
    drop(last);
    if run.ledger.is_strict {
        // The next call waits for its own reservation, which is queued behind this answer.
        drop(permits);
    }
    let stored = leaf.store(finished, outcome.map(|answer| (answer, ())), Some(transcript)).await;
    errand.filter(|_| leaf.finished.is_some()).into_iter().for_each(|errand| errand.tidy());
    stored.map(drop)
}

/// Moves the request into a workspace, which outlives this future so that it is always closed.
async fn isolate(
    request: &mut Request,
    ctx: &StepCtx,
    workspace: &mut Option<Box<dyn Workspace>>,
) -> Result<()> {
    let opened = ctx.run().runtime.require_isolation()?.open(request, ctx).await;
    let opened = opened.map_err(|error| {
        let message = format_args!("the step cannot be isolated: {error}");
        ctx.run().refuse(Error::new(ErrorKind::Unavailable, message))
    })?;
    request.cwd = Some(workspace.insert(opened).directory().to_owned());
    // A sibling's isolation may have failed meanwhile. Past a budget or a drain this step goes on,
    // as it is already in flight.
    ctx.run().control.error().filter(|it| it.kind() == ErrorKind::Unavailable).map_or(Ok(()), Err)
}

fn with_changes(outcome: Result<Answer>, saved: Result<Changes>, ctx: &StepCtx) -> Result<Answer> {
    match (outcome, saved) {
        (Ok(answer), Ok(changes)) => Ok(Answer { changes: Some(changes.into()), ..answer }),
        (Ok(_), Err(unsaved)) => Err(unsaved),
        (Err(error), Ok(changes)) => {
            if let Some(reference) = &changes.reference {
                ctx.log(format_args!("the unfinished work is saved at {reference}"));
            }
            Err(error.with_changes(changes))
        }
        (Err(error), Err(unsaved)) => {
            ctx.log(unsaved);
            Err(error)
        }
    }
}

/// Calls the executor until its answer fits, or the repairs run out.
async fn converse(
    executor: &dyn DynExecutor,
    mut errand: Option<&mut Errand>,
    request: &mut Request,
    schema: Option<&Schema>,
    ctx: &StepCtx,
    last: &mut Option<Reply>,
    accept: Accept<'_>,
) -> Result<Answer> {
    loop {
        let reply = last.insert(match &mut errand {
            Some(errand) => Box::pin(errand.execute(request, executor.quote(request), ctx)).await?,
            None => executor.execute(request, ctx).await?,
        });
        reply.transcript.append(&mut ctx.transcript());
        let failure =
            |kind, message: &str| Err(Error::new(kind, message).with_text(reply.text.clone()));
        match reply.stop {
            StopReason::Completed => {}
            StopReason::MaxTokens => {
                return failure(ErrorKind::Truncated, "the answer was cut off at its token limit");
            }
            StopReason::MaxTurns => {
                return failure(ErrorKind::Truncated, "the agent reached its turn or dollar limit");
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
        request.repairs.extend(last.take().map(|reply| Repair { reply, message }));
        Box::pin(ctx.reserve_again(executor.quote(request), request.agent.model.as_deref()))
            .await?;
    }
}

/// The whole exchange as JSON, for people to read.
fn transcript(request: &Request, reply: Option<&Reply>) -> Vec<u8> {
    #[derive(serde::Serialize)]
    struct Transcript<'a> {
        agent: &'a Agent,
        goal: &'a str,
        attachments: Vec<Value>,
        cwd: Option<Cow<'a, str>>,
        schema: Option<&'a Value>,
        repairs: Vec<Value>,
        reply: Option<&'a Reply>,
    }
    let Request { agent, goal, attachments, cwd, schema, repairs, .. } = request;
    let attachments = attachments
        .iter()
        .map(|it| json!({"name": it.name, "media_type": it.media_type, "size": it.bytes.len()}));
    let repairs = repairs.iter().map(|it| json!({"reply": it.reply, "message": it.message}));
    let transcript = Transcript {
        agent,
        goal,
        attachments: attachments.collect(),
        cwd: cwd.as_deref().map(|cwd| cwd.to_string_lossy()),
        schema: schema.as_deref(),
        repairs: repairs.collect(),
        reply,
    };
    let texts = agent.instructions.len() + goal.len() + reply.map_or(0, |it| it.text.len());
    let mut json = Vec::with_capacity(texts + 512);
    serde_json::to_writer(&mut json, &transcript).expect("a transcript is plain data");
    json
}
