//! Asking a person, and waiting for the decision.

use super::board::{Earlier, Reach};
use crate::engine::{Run, step::ActiveStep};
use crate::record::{Body, Class, Decided, Entry, Place, stored};
use crate::replay::Wait;
use crate::store::{Change, MESSAGE_IDS, QuestionQuery, Write};
use crate::types::{Error, Hash, QuestionKind, Result, Why, clock};
use futures_util::future::{Either, select};
use std::future::{pending, poll_fn};
use std::{pin::pin, sync::Arc, task::Poll};

/// Asks a person, or finds the same question from an earlier attempt, and waits without the branch's
/// slot. The question is known by `request` and by `about`, the number of the entry that it
/// concerns, if any. A question whether to redo or keep ends with no decision if another step comes
/// for that entry. An error ends the run.
pub(crate) async fn consult(
    step: &mut ActiveStep<'_>,
    kind: QuestionKind,
    request: Hash,
    about: u64,
) -> Result<Decided> {
    let (run, key, tag) = (step.run.clone(), step.step.place.key.clone(), kind.tag());
    let reached = matches!(kind, QuestionKind::Rerun { .. }).then(|| run.gates.watch(about));
    step.arrival = None;
    let (id, deadline) = pose(step, &kind, request, about).await?;
    let _waits = step.ctx.count_wait(step.step.class);
    let decided = match run.gates.take_decision(id) {
        Some(decided) => decided,
        None if run.dry.is_some() => imagine(step, kind, deadline).await,
        None if let Some(reached) = reached => {
            let decided = reached.run_until_cancelled(run.gates.decision(id, &key, tag, None));
            let decided = step.ctx.slot.while_away(async {
                let decided = decided.await;
                run.gates.stop_waiting(id);
                decided
            });
            let nobody = Decided { decision: None, by: String::new(), at: 0 };
            decided.await.unwrap_or(nobody)
        }
        None => step.ctx.slot.while_away(wait(&run, id, &key, tag, deadline)).await?,
    };
    if step.step.class == Class::Gate {
        step.arrival = step.ctx.arrive(decided.at).await.map(Box::new);
    }
    step.decided.push(id);
    Ok(decided)
}

/// Stores the question, unless an earlier attempt has. Gives its id and its deadline.
pub(super) async fn pose(
    step: &mut ActiveStep<'_>,
    kind: &QuestionKind,
    request: Hash,
    about: u64,
) -> Result<(u64, Option<u64>)> {
    let (run, tag) = (step.run.clone(), kind.tag());
    let subject = subject(request, tag, about);
    let links = step.step.links.unwrap_or_default();
    let mut earlier = find_earlier(step, &subject).await;
    // It must no longer offer to keep what has turned out to be another step's.
    let cannot_keep =
        |it: &QuestionKind| matches!(it, QuestionKind::Rerun { why: Why::ItemChanged, .. });
    let is_outdated = |it: &mut Earlier| {
        cannot_keep(kind)
            && !cannot_keep(&it.body.kind)
            && !run.gates.is_decided(it.id)
            && run.with_replay(|replay| replay.will_be_reached(about))
    };
    if let Some(Earlier { id, .. }) = earlier.take_if(is_outdated) {
        run.journal.note(|batch| batch.changes.push(Change::Close(id)));
    }
    let (id, deadline) = match earlier {
        Some(Earlier { id, body, .. }) => {
            run.with_replay(|replay| replay.claim_question(id, &step.step.place, links));
            (id, body.deadline)
        }
        None => {
            let asked = run.services.clock.now();
            let timeout = step.timeout.filter(|_| !step.step.class.is_step() && about == 0);
            let deadline = timeout.map(|timeout| clock::later(asked, timeout));
            let repeats_a_call = step.step.call().is_some() && step.plan.why != Why::New;
            let may_repeat = tag == "approval" && (step.approvals.may_repeat() || repeats_a_call);
            let body =
                Body { kind: kind.clone(), subject, asked, deadline, item: links.item, may_repeat };
            (post(step, &body).await?, deadline)
        }
    };

    if let Some(branch) = &step.ctx.path.scope {
        branch.scope.all().for_each(|scope| scope.asked.lock().push(id));
    }
    Ok((id, deadline))
}

/// In a dry run: lists the question, and ends the branch unless there is a decision to imagine.
pub(super) async fn imagine(
    step: &ActiveStep<'_>,
    kind: QuestionKind,
    deadline: Option<u64>,
) -> Decided {
    let (run, at) = (&step.run, step.run.services.clock.now());
    let is_late = deadline.is_some_and(|it| it <= at);
    let decision = if is_late { None } else { run.imagine_decision(&step.step.place.key, kind) };
    if decision.is_none() && !is_late {
        step.ctx.slot.while_away(pending::<()>()).await;
    }
    Decided { decision, by: "a dry run".into(), at }
}

fn subject(request: Hash, kind: &str, about: u64) -> String {
    request.then(&[kind.as_bytes(), &about.to_le_bytes()]).short_hex()
}

/// Whether an earlier attempt has left this gate's question open in its branch.
pub(crate) fn is_asked(gate: &ActiveStep<'_>) -> bool {
    let Place { key, request, .. } = &gate.step.place;
    let has = |kind| gate.run.gates.has(&subject(*request, kind, 0), key, 0, Reach::Branch);
    gate.run.gates.has_listed() && ["approval", "answer", "message"].into_iter().any(has)
}

/// Whether a person has decided an approval that an earlier attempt has asked for here. `about` is
/// as for [`consult`].
pub(crate) fn is_decided(step: &ActiveStep<'_>, about: u64) -> bool {
    let (Place { key, request, .. }, gates) = (&step.step.place, &step.run.gates);
    // No other step has the request of a tool call, wherever its agent has moved.
    let reach = if step.step.call().is_some() { Reach::Item } else { Reach::Branch };
    let item = step.ctx.path.position.links.item;
    gates.has_listed() && gates.has_decided(&subject(*request, "approval", about), key, item, reach)
}

/// A question follows its step when an edit shifts keys, once other steps have taken their own.
async fn find_earlier(step: &mut ActiveStep<'_>, subject: &str) -> Option<Earlier> {
    let (run, key) = (step.run.clone(), step.step.place.key.clone());
    let item = step.ctx.path.position.links.item;
    let order = [
        (Reach::Key, Wait::No),
        (Reach::Branch, Wait::Replayed),
        (Reach::Item, Wait::Replayed),
        (Reach::Item, Wait::Idle),
    ];
    for (reach, wait) in order {
        if !run.gates.has(subject, &key, item, reach) {
            continue;
        }
        if step.ctx.path.depth > 0 {
            step.ctx.let_others_go_first(wait).await;
        }
        let may_take = (reach, wait) != (Reach::Item, Wait::Replayed);
        if let Some(earlier) =
            may_take.then(|| run.gates.take(subject, &key, item, reach)).flatten()
        {
            return Some(earlier);
        }
    }
    None
}

async fn post(step: &ActiveStep<'_>, body: &Body) -> Result<u64> {
    let (run, key) = (&step.run, &step.step.place.key);
    let body = stored(body, key)?;
    let entry = Entry::Asked { key: key.clone(), body: body.clone(), links: step.step.links };
    let _working = run.working.count();
    let stored = run.journal.write(|batch| {
        let id = batch.append(&entry);
        run.gates.expect(id);
        batch.changes.push(Change::Ask { id, key: key.to_string(), body });
    });
    let id = stored.await?;
    run.announce(id, || entry);
    Ok(id)
}

pub(super) async fn wait(
    run: &Run,
    id: u64,
    key: &Arc<str>,
    kind: &'static str,
    deadline: Option<u64>,
) -> Result<Decided> {
    let decision = pin!(run.gates.decision(id, key, kind, deadline));
    let Some(deadline) = deadline else { return Ok(decision.await) };
    let due = async {
        if deadline > run.services.clock.now() {
            run.services.clock.sleep_until(deadline).await;
        }
    };
    match select(decision, pin!(due)).await {
        Either::Left((decided, _)) => Ok(decided),
        Either::Right(((), decision)) => {
            time_out(run, id, key).await?;
            Ok(decision.await)
        }
    }
}

/// Decides that the deadline came first, unless a person just did decide.
async fn time_out(run: &Run, id: u64, key: &str) -> Result<()> {
    let _working = run.working.count();
    let late = Decided { decision: None, by: "the deadline".into(), at: run.services.clock.now() };
    // A decision's checksum covers the key under which its question is stored.
    let decision = stored(&late, &run.gates.stored_key(id).unwrap_or_else(|| key.into()))?;
    run.services.db.write(Write::Decide { run: run.number, id, decision }).await?;
    fetch_decisions(run, 0).await
}

/// Reads decisions whenever the run's control says that there are more. Ends only on a fault.
pub(crate) async fn listen(run: &Run) -> Error {
    loop {
        // The control wakes the run's driver, which polls this.
        let more = || Some(run.control.decisions()).filter(|count| *count > run.gates.heard());
        let count = poll_fn(|_| more().map_or(Poll::Pending, Poll::Ready)).await;
        if let Err(error) = fetch_decisions(run, count).await {
            return error;
        }
    }
}

async fn fetch_decisions(run: &Run, count: u64) -> Result<()> {
    let (heard, oldest) = (run.gates.heard(), run.gates.oldest_undecided());
    let query = QuestionQuery {
        run: Some(run.number),
        decided_after: Some(heard),
        open: true,
        ..QuestionQuery::default()
    };
    // With these, the time that it takes does not grow with the questions that are closed.
    let ids =
        oldest.map(|id| id..MESSAGE_IDS).into_iter().chain(Some(MESSAGE_IDS + heard..u64::MAX));
    let read = run.services.db.read(move |store| {
        let each =
            ids.map(|ids| store.questions(&QuestionQuery { ids: Some(ids), ..query.clone() }));
        Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
    });
    let rows = read.await?;
    run.gates.hear(&rows, count);
    Ok(())
}
