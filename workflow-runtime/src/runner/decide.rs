//! Listing and deciding what runs wait for.

use super::{Runner, conflict};
use crate::record::{Decided, Details, parse, stored};
use crate::store::{MESSAGE_IDS, QuestionQuery, QuestionRow, RunQuery, Write, Written};
use crate::types::{Decision, Error, ErrorKind, Question, Result, RunError, RunState, clock};
use std::collections::HashMap;

/// An environment variable that executors set for every process that an agent can start.
/// A process that has it cannot [decide](Runner::decide), so an agent cannot approve its own work.
pub const AGENT_MARKER: &str = "WORKFLOW_AGENT_STEP";

impl Runner {
    /// The undecided questions of one run, oldest first.
    pub async fn questions(&self, id: &str) -> Result<Vec<Question>, RunError> {
        let questions = async {
            let run = self.row(id).await?.lease.run;
            self.undecided(QuestionQuery { run: Some(run), ..QuestionQuery::default() }).await
        };
        questions.await.map_err(Error::into_std)
    }

    /// The undecided questions of all runs that are not stopped, oldest run first.
    pub async fn all_questions(&self) -> Result<Vec<Question>, RunError> {
        let runtime = Some(self.runtime_id().to_string());
        self.undecided(QuestionQuery { runtime, ..QuestionQuery::default() })
            .await
            .map_err(Error::into_std)
    }

    /// The undecided question at `key`, or the run's only one. The error says if it has been decided,
    /// and by whom.
    pub async fn question(&self, id: &str, key: Option<&str>) -> Result<Question, RunError> {
        self.find_question(id, key).await.map_err(Error::into_std)
    }

    /// Decides exactly this question, once, in the name of `by`. If the run is live in any process, or
    /// a runner has it in the background, it goes on; otherwise resume it.
    pub async fn decide(
        &self,
        question: &Question,
        decision: Decision,
        by: &str,
    ) -> Result<(), RunError> {
        self.store_decision(question, decision, by).await.map_err(Error::into_std)
    }

    /// Approves the action that the run asks about at `key`, and gives what was approved. To be sure
    /// that it is the one a person saw earlier, [`decide`](Self::decide) that [`Question`] instead.
    pub async fn approve(&self, id: &str, key: &str, by: &str) -> Result<Question, RunError> {
        self.decide_at(id, key, Decision::Approve, by).await
    }

    /// Rejects the gate at `key`.
    pub async fn reject(
        &self,
        id: &str,
        key: &str,
        reason: &str,
        by: &str,
    ) -> Result<Question, RunError> {
        self.decide_at(id, key, Decision::Reject(reason.into()), by).await
    }

    /// Answers the question at `key`, or gives the result of the step in doubt there.
    pub async fn answer(
        &self,
        id: &str,
        key: &str,
        answer: serde_json::Value,
        by: &str,
    ) -> Result<Question, RunError> {
        self.decide_at(id, key, Decision::Answer(answer), by).await
    }

    async fn decide_at(
        &self,
        id: &str,
        key: &str,
        decision: Decision,
        by: &str,
    ) -> Result<Question, RunError> {
        let question = self.question(id, Some(key)).await?;
        self.decide(&question, decision, by).await.map(|()| question)
    }

    async fn undecided(&self, query: QuestionQuery) -> Result<Vec<Question>> {
        let read = self.shared.db.read(move |store| {
            let mut rows = store.questions(&QuestionQuery { open: true, ..query })?;
            rows.retain(|row| row.decision.is_none());
            let numbers = Some(rows.iter().map(|row| row.run).collect());
            Ok((rows, store.runs(&RunQuery { numbers, ..RunQuery::default() })?))
        });
        let (rows, runs) = read.await?;
        let runs = runs.iter().filter(|run| run.state != RunState::Stopped);
        let moved = |run| Details::of(run).unwrap_or_default().moved_questions;
        let runs: HashMap<_, _> = runs.map(|run| (run.lease.run, (&run.id, moved(run)))).collect();
        // One damaged question must not hide the others.
        let read = |row: &QuestionRow| {
            let (run, moved) = runs.get(&row.run)?;
            let question = Question::read(run, row.id, &row.key, &row.body).ok()?;
            Some(Question { key: moved.get(&row.id).cloned().unwrap_or(question.key), ..question })
        };
        Ok(rows.iter().filter_map(read).collect())
    }

    async fn find_question(&self, id: &str, key: Option<&str>) -> Result<Question> {
        let (row, key) = (self.row(id).await?, key.map(str::to_owned));
        let query = QuestionQuery {
            run: Some(row.lease.run),
            key: key.clone(),
            ..QuestionQuery::default()
        };
        let mut open = Vec::new();
        // A question that an edit has moved is stored under its old key, and answers to both.
        if Details::of(&row)
            .is_ok_and(|it| it.moved_questions.values().any(|it| Some(it) == key.as_ref()))
        {
            open = self.undecided(QuestionQuery { key: None, ..query.clone() }).await?;
            open.retain(|it| Some(&it.key) == key.as_ref());
        }
        if open.is_empty() {
            open = self.undecided(query.clone()).await?;
        }
        if open.len() > 1 && key.is_none() {
            let keys: Vec<_> = open.iter().take(10).map(|it| it.key.as_str()).collect();
            let (count, keys) = (open.len(), keys.join(", "));
            return Err(Error::invalid(format!(
                "run {id} has {count} questions; name one: {keys}"
            )));
        }
        if let Some(question) = open.pop() {
            return Ok(question);
        }
        let last = self.shared.db.read(move |store| store.questions(&query)).await?;
        let last = last.into_iter().rfind(|row| row.id < MESSAGE_IDS);
        if let Some(row) = last.as_ref().filter(|row| !row.closed) {
            Question::read(id, row.id, &row.key, &row.body)?;
        }
        let at = key.map(|key| format!(" at {key:?}")).unwrap_or_default();
        Err(last.as_ref().and_then(decided_already).unwrap_or_else(|| {
            Error::new(ErrorKind::NotFound, format_args!("run {id} is not asking anything{at}"))
        }))
    }

    async fn stored_question(&self, run: u64, question: &Question) -> Result<Option<QuestionRow>> {
        let (id, key) = (question.id, Some(question.key.clone()));
        let read = self.shared.db.read(move |store| {
            let find = |key| {
                let rows = store.questions(&QuestionQuery {
                    run: Some(run),
                    key,
                    ..QuestionQuery::default()
                })?;
                Ok(rows.into_iter().find(|row| row.id == id))
            };
            // If an edit has moved it, it is stored under another key.
            find(key)?.map_or_else(|| find(None), |row| Ok(Some(row)))
        });
        read.await
    }

    pub(super) fn require_person(&self, in_order_to: &str) -> Result<()> {
        // An agent may run a project's tests, whose gates guard nothing real.
        if std::env::var_os(AGENT_MARKER).is_some() && self.shared.under_test.is_none() {
            let message = "this process was started by an agent; only a person may";
            return Err(Error::invalid(format_args!("{message} {in_order_to}")));
        }
        Ok(())
    }

    async fn store_decision(
        &self,
        question: &Question,
        decision: Decision,
        by: &str,
    ) -> Result<()> {
        self.require_person("decide")?;
        if by.trim().is_empty() {
            return Err(Error::invalid("a decision needs the name of who decides"));
        }
        let run = self.row(&question.run).await?.lease.run;
        // What is stored counts, not the caller's copy, which may be of another tenant's run.
        let id = question.id;
        let current = || self.stored_question(run, question);
        let gone = || {
            conflict(format_args!("{} is no longer asking that at {}", question.run, question.key))
        };
        let row = current().await?.ok_or_else(gone)?;
        if (Question {
            key: question.key.clone(),
            ..Question::read(&question.run, id, &row.key, &row.body)?
        }) != *question
        {
            return Err(gone());
        }
        question.kind.check(&decision)?;
        let at = self.shared.clock.now();
        if row.decision.is_none() && question.deadline.is_some_and(|it| it <= clock::time(at)) {
            return Err(Error::new(ErrorKind::Timeout, "the time to decide this has run out"));
        }

        let decision = stored(&Decided { decision: Some(decision), by: by.into(), at }, &row.key)?;
        if self.shared.db.write(Write::Decide { run, id, decision }).await? == Written::Refused {
            return Err(current().await?.as_ref().and_then(decided_already).unwrap_or_else(gone));
        }
        self.tell(&question.run).await
    }

    /// Has a run hear of what has just been stored for it, if it is this runner's.
    pub(super) async fn tell(&self, id: &str) -> Result<()> {
        let lives = &self.shared.lives;
        if lives.is_hosting() || lives.get(&self.runtime_id(), id).is_some() {
            lives.hear(&self.row(id).await?);
        }
        Ok(())
    }
}

fn decided_already(row: &QuestionRow) -> Option<Error> {
    Some(match parse(row.decision.as_deref()?, &row.key) {
        Ok(Decided { by, .. }) => {
            conflict(format_args!("{} has been decided already, by {by}", row.key))
        }
        Err(damaged) => damaged,
    })
}
