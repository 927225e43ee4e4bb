//! From an order to all that an attempt needs: the checked input, and the record.

use super::Shared;
use super::order::{Order, Origin};
use crate::engine::workflow::{Main, input_hash};
use crate::engine::{AgentRuntime, Workflow};
use crate::record::{Batch, Body, Details, Entry, parse};
use crate::replay::{History, Orders, Retry};
use crate::store::{Change, QuestionQuery, QuestionRow, RunRow};
use crate::types::{Error, Result, RunState, RuntimeId, clock};
use crate::types::{ErrorKind, QuestionKind, Summary};
use std::collections::BTreeMap;
use std::sync::Arc;

/// All that an attempt needs.
pub(super) struct Prepared {
    pub runtime: Arc<AgentRuntime>,
    pub workflow: Workflow,
    pub main: Main,
    pub details: Details,
    pub history: History,
    pub questions: Vec<QuestionRow>,
    /// How many decisions `questions` is known to include.
    pub heard: u64,
    pub orders: Orders,
    /// Whether the run was waiting, and is to retry nothing.
    pub waits: bool,
    /// The number of the attempt's first entry.
    pub began: u64,
}

/// What is stored of a run.
#[derive(Default)]
pub(super) struct Record {
    pub history: History,
    /// The open ones.
    questions: Vec<QuestionRow>,
    /// For a fork, the entries to copy.
    copy: Vec<Change>,
}

impl Shared {
    /// Reads and checks everything, and gives the changes that begin the attempt. `known` is the
    /// run to resume or to fork.
    pub(super) async fn prepare(
        &self,
        runtime_id: &RuntimeId,
        order: &Order,
        known: Option<&RunRow>,
    ) -> Result<(Prepared, Vec<Change>)> {
        let (mut prepared, changes) = self.read(runtime_id, order, known).await?;
        if order.orders.keeps() {
            let (trial, _) = Box::pin(self.read(runtime_id, order, known)).await?;
            prepared.orders = Box::pin(self.try_orders(runtime_id, known, trial)).await;
        }
        Ok((prepared, changes))
    }

    async fn read(
        &self,
        runtime_id: &RuntimeId,
        order: &Order,
        known: Option<&RunRow>,
    ) -> Result<(Prepared, Vec<Change>)> {
        let mut details = known.map(Details::of).transpose()?.unwrap_or_default();
        if let Some(row) = known {
            order.check_same(self, row, &details).await?;
        }
        let workflow = match (&order.workflow, known) {
            (Some(workflow), _) => workflow.clone(),
            (None, Some(row)) => self.workflow_of(row, &details).await?,
            (None, None) => return Err(Error::invalid("a new run needs a workflow")),
        };
        if let Some(row) = known {
            order.check_package(&workflow, row, &details)?;
        }
        details.directory = order.directory(known, &details)?;
        let input = match (&order.input, known) {
            (Some(input), _) => input.clone()?,
            (None, Some(row)) => self.json(row, "input").await?,
            (None, None) => "{}".into(),
        };
        let (forks, hash) = (matches!(order.origin, Origin::Fork(_)), input_hash(&input));
        let has_returned = known.is_some_and(|row| details.has_returned(row));
        let goes_on =
            known.is_some() && !(has_returned || forks) && hash.as_ref() == Ok(&details.input);
        let main = workflow
            .bind(&input)
            .or_else(|error| if goes_on { Ok(halt(error)) } else { Err(error) })?;
        let runtime = self.agent_runtime(runtime_id)?;

        let Record { mut history, mut questions, copy: mut changes } = match known {
            Some(row) => self.load(row.lease.run, &details, forks).await?,
            None => Record::default(),
        };
        order.check_keys(&history, &questions)?;
        details.extent.reaches = history.last;
        // Their numbers are used again.
        details.extent.refused.retain(|first| *first <= history.last);
        let hash = hash?;
        let new_input = known.is_some() && hash != details.input;
        if hash != details.input || forks {
            changes.push(super::put_json("input", input));
        }

        // For readers that do not have the code. A wake runs the code that was here already.
        if order.origin != Origin::Wake {
            let plan = workflow.plan().map(serde_json::to_vec).transpose()?;
            changes.extend(plan.map(|plan| Change::Put("plan".into(), plan)));
            changes.extend(workflow.source().map(|text| super::put_json("source", text.into())));
            details.has_source = workflow.source().is_some();
        }

        let (handled, redo_failed) = (order.retry_failed, order.redo_failed);
        let mut first =
            history.retry(Retry { ended_branches: has_returned || forks, handled, redo_failed });
        first.extend(order.redo.iter().map(|key| Entry::Redo { key: key.clone() }));
        if forks || new_input || known.is_some_and(|row| row.state == RunState::Completed) {
            first.push(Entry::Revised { new_input });
        }
        if forks {
            questions.clear();
        }
        if new_input {
            // An approval that looks the same may now be for something else.
            first.extend(history.void_approvals());
            for void in questions.extract_if(.., |row| is_approval(row)) {
                history.forget_question(void.id);
                changes.push(Change::Close(void.id));
            }
        }

        let mut batch = Batch { changes, last: history.last };
        let mut append = |entry: Entry| {
            let number = batch.append(&entry);
            history.apply(number, entry);
            number
        };
        if let Some(row) = known.filter(|_| forks) {
            append(Entry::Forked);
            details.ancestors.insert(0, row.lease.run);
            details.forked_from = Some(row.id.clone());
        }
        let began = append(Entry::Began { at: self.clock.now() });
        for entry in first {
            append(entry);
        }

        if details.nonce.is_empty() {
            details.format = 2;
            details.nonce = format!("{:016x}{:016x}", clock::entropy(), clock::entropy());
        }
        (details.input, details.process) = (hash, Some(std::process::id()));
        details.package = Some(workflow.package.into());
        details.is_for_workers |= order.enqueues;
        details.enqueued = false;
        details.budget = order.budget.or(details.budget);
        if let Some(name) = order.charge_to.clone().or(details.shared.take().map(|it| it.0)) {
            let caps = Box::pin(self.account(runtime_id, &name)).await?.caps;
            details.shared = Some((name, caps));
        }
        details.model = order.model.clone().or(details.model);
        details.allow_writes = order.allow_writes.unwrap_or(details.allow_writes);
        details.waits_for_quota = order.waits_for_quota.unwrap_or(details.waits_for_quota);
        details.delegate_g2 = order.delegate_g2.clone().or(details.delegate_g2);
        details.tags.extend(order.tags.clone());
        details.summary = Summary {
            spent: history.spent,
            written_off: history.written_off,
            ..Default::default()
        };

        let waits = known.is_some_and(|row| row.state == RunState::Waiting);
        let prepared = Prepared {
            runtime,
            workflow,
            main,
            details,
            history,
            questions,
            heard: known.filter(|_| !forks).map_or(0, |row| row.decisions),
            orders: order.orders.clone(),
            waits: waits && !(forks || order.retry_failed || order.redo_failed),
            began,
        };
        Ok((prepared, batch.changes))
    }

    /// A run's history and open questions, and for a fork a copy of its entries.
    pub(super) async fn load(&self, run: u64, details: &Details, forks: bool) -> Result<Record> {
        let (extent, spent) = (details.extent.clone(), details.summary.spent);
        let open = QuestionQuery { run: Some(run), open: true, ..QuestionQuery::default() };
        let load = self.db.read(move |store| {
            let mut copy = BTreeMap::new();
            let mut history = History::load(store, run, extent, |number, bytes| {
                copy.extend(forks.then_some((number, bytes)));
            })?;
            // A mere gap could pass for a write that the store refused.
            for &number in history.unreadable.iter().filter(|_| forks) {
                copy.entry(number).or_insert_with(|| b"damaged".to_vec());
            }
            let copy = copy.into_iter().map(|(number, it)| Change::Append(number, it)).collect();
            let questions = store.questions(&open)?;
            let read = history.spent;
            history.settle(&questions);
            if !history.unreadable.is_empty() {
                // Damage must not refund what it hides.
                history.spent = history.spent + (spent - read);
            }
            Ok(Record { history, questions, copy })
        });
        load.await
    }
}

/// In place of a workflow that cannot read its run's stored input: an attempt that says so.
fn halt(error: Error) -> Main {
    let message = format_args!(
        "{error}; the stored input no longer fits, so make its type read it again or resume with new input"
    );
    let error = Error::new(ErrorKind::Halted, message);
    Box::new(|ctx| Box::pin(async { Err(ctx.run.refuse(error)) }))
}

fn is_approval(row: &QuestionRow) -> bool {
    parse(&row.body, &row.key)
        .is_ok_and(|body: Body| matches!(body.kind, QuestionKind::Approval { .. }))
}
