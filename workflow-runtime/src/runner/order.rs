//! What a caller asks of a run.

use super::{Shared, conflict};
use crate::ctx::keys;
use crate::record::History;
use crate::run::{Details, Orders};
use crate::store::{QuestionRow, RunRow};
use crate::workflow::{difference, input_hash};
use crate::{Budget, Error, ErrorKind, Result, Workflow};
use std::collections::BTreeMap;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default, PartialEq)]
pub(super) enum Origin {
    /// A new run, or a known one with the same input.
    #[default]
    Start,
    Resume,
    /// A resume that the runner itself began, which a full queue does not refuse.
    Wake,
    Fork(String),
}

#[derive(Clone, Default)]
pub(super) struct Order {
    pub origin: Origin,
    pub id: Option<String>,
    pub workflow: Option<Workflow>,
    pub input: Option<Result<String>>,
    pub budget: Budget,
    pub model: Option<String>,
    pub allow_writes: Option<bool>,
    pub tags: BTreeMap<String, String>,
    pub delegate_g2: Option<String>,
    pub parent: Option<CancellationToken>,
    pub redo: Vec<String>,
    pub orders: Orders,
    pub retry_failed: bool,
}

impl Order {
    pub fn new(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    /// Refuses to treat a run of another workflow, or with other input, as this one.
    pub async fn check_same(&self, shared: &Shared, row: &RunRow, details: &Details) -> Result<()> {
        if let Some(workflow) = self.workflow.as_ref().filter(|it| it.name() != row.workflow) {
            let (id, is, wanted) = (&row.id, &row.workflow, workflow.name());
            return Err(conflict(format_args!("{id} is a run of {is}, not of {wanted}")));
        }
        if let (Origin::Start, Some(Ok(input))) = (&self.origin, &self.input)
            && input_hash(input)? != details.input
        {
            return Err(conflict(format_args!(
                "run {} has other input: {}; choose a new id, or resume it with the new input",
                row.id,
                difference(&shared.json(row, "input").await?, input)?
            )));
        }
        Ok(())
    }

    pub fn names_steps(&self) -> bool {
        !(self.redo.is_empty() && self.orders.keep.is_empty())
    }

    /// Whether it asks for anything that a live attempt with these details is not doing.
    pub fn steers(&self, details: &Details) -> bool {
        self.names_steps()
            || self.orders.redo_all
            || self.orders.keep_all
            || self.retry_failed
            || self.budget.or(details.budget) != details.budget
            || self.allow_writes.is_some_and(|allow| allow != details.allow_writes)
            || (self.delegate_g2.is_some() && self.delegate_g2 != details.delegate_g2)
            || (self.model.is_some() && self.model != details.model)
            || (self.origin != Origin::Start && self.input.is_some())
            || matches!(self.origin, Origin::Fork(_))
    }

    pub fn check_keys(&self, history: &History, questions: &[QuestionRow]) -> Result<()> {
        let asked = |key: &str| questions.iter().any(|it| keys::is_under(&it.key, key));
        let mut named = self.redo.iter().chain(&self.orders.keep);
        match named.find(|key| !history.has_key(key) && !asked(key)) {
            Some(key) => {
                Err(Error::new(ErrorKind::NotFound, format!("the run has no step {key:?}")))
            }
            None if self.orders.redo_all && self.orders.keep_all => {
                Err(Error::invalid("a run cannot both redo all and keep all"))
            }
            None => Ok(()),
        }
    }
}
