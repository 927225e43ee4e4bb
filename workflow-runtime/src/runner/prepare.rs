//! From an order to all that an attempt needs: the checked input, and the record.

use super::Shared;
use super::order::{Order, Origin};
use crate::record::{Batch, Entry, History};
use crate::run::{Details, Orders};
use crate::store::{Change, QuestionQuery, QuestionRow, RunRow};
use crate::workflow::{Main, input_hash};
use crate::{AgentRuntime, Error, Result, RunState, RuntimeId, Workflow, clock};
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
    pub keeps_failures: bool,
    /// The number of the attempt's first entry.
    pub began: u64,
}

/// What is stored of a run.
#[derive(Default)]
struct Record {
    history: History,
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
        let mut details = known.map(Details::of).transpose()?.unwrap_or_default();
        if let Some(row) = known {
            order.check_same(self, row, &details).await?;
        }
        let workflow = match (&order.workflow, known) {
            (Some(workflow), _) => workflow.clone(),
            (None, Some(row)) => self.workflow_of(row, &details).await?,
            (None, None) => return Err(Error::invalid("a new run needs a workflow")),
        };
        let input = match (&order.input, known) {
            (Some(input), _) => input.clone()?,
            (None, Some(row)) => self.json(row, "input").await?,
            (None, None) => "{}".into(),
        };
        let main = workflow.bind(&input)?;
        let runtime = self.agent_runtime(runtime_id)?;

        let forks = matches!(order.origin, Origin::Fork(_));
        let Record { mut history, questions, copy: mut changes } = match known {
            Some(row) => self.load(row.lease.run, &details, forks).await?,
            None => Record::default(),
        };
        order.check_keys(&history, &questions)?;
        details.extent.reaches = history.last;
        // Their numbers are used again.
        details.extent.refused.retain(|first| *first <= history.last);
        let hash = input_hash(&input)?;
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
        for key in &order.redo {
            append(Entry::Redo { key: key.clone() });
        }

        if details.nonce.is_empty() {
            details.nonce = format!("{:016x}{:016x}", clock::entropy(), clock::entropy());
        }
        details.input = hash;
        details.enqueued = false;
        details.budget = order.budget.or(details.budget);
        details.model = order.model.clone().or(details.model);
        details.allow_writes = order.allow_writes.unwrap_or(details.allow_writes);
        details.delegate_g2 = order.delegate_g2.clone().or(details.delegate_g2);
        details.tags.extend(order.tags.clone());
        details.summary = crate::Summary { spent: history.spent, ..Default::default() };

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
            keeps_failures: waits && !order.retry_failed,
            began,
        };
        Ok((prepared, batch.changes))
    }

    /// A run's history and open questions; or, for a fork, its history and a copy of its entries.
    async fn load(&self, run: u64, details: &Details, forks: bool) -> Result<Record> {
        let (extent, spent) = (details.extent.clone(), details.summary.spent);
        let open = QuestionQuery { run: Some(run), open: true, ..QuestionQuery::default() };
        let load = self.db.read(move |store| {
            let mut copy = Vec::new();
            let mut history = History::load(store, run, extent, |number, bytes| {
                copy.extend(forks.then_some(Change::Append(number, bytes)));
            })?;
            if !history.unreadable.is_empty() {
                // Damage must not refund what it hides.
                history.spent = history.spent + (spent - history.spent);
            }
            let questions = if forks { Vec::new() } else { store.questions(&open)? };
            Ok(Record { history, questions, copy })
        });
        load.await
    }
}
