//! What a caller asks of a run.

use super::{Shared, conflict};
use crate::engine::Workflow;
use crate::engine::workflow::{difference, input_hash};
use crate::record::Details;
use crate::replay::{History, Orders};
use crate::store::{QuestionRow, RunRow};
use crate::types::{Budget, Error, ErrorKind, Key, Result};
use std::{collections::BTreeMap, env, path::PathBuf};
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default, PartialEq)]
pub(crate) enum Origin {
    /// A new run, or a known one with the same input.
    #[default]
    Start,
    Resume,
    /// A resume that the runner itself began, which a full queue does not refuse.
    Wake,
    Fork(String),
}

#[derive(Clone, Default)]
pub(crate) struct Order {
    pub origin: Origin,
    pub id: Option<String>,
    pub workflow: Option<Workflow>,
    pub input: Option<Result<String>>,
    pub budget: Budget,
    pub charge_to: Option<String>,
    pub model: Option<String>,
    pub allow_writes: Option<bool>,
    pub waits_for_quota: Option<bool>,
    pub tags: BTreeMap<String, String>,
    pub delegate_g2: Option<String>,
    pub parent: Option<CancellationToken>,
    pub redo: Vec<String>,
    pub orders: Orders,
    pub retry_failed: bool,
    pub redo_failed: bool,
    /// Where the run's directory has moved to.
    pub cwd: Option<PathBuf>,
    /// The package that its workflow has moved to.
    pub package: Option<String>,
    /// Whether it is for workers, each of which has its own directory.
    pub enqueues: bool,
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
        if let Some(workflow) = &self.workflow {
            self.check_package(workflow, row, details)?;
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

    /// Refuses to run one package's workflow over the record of another's.
    pub fn check_package(
        &self,
        workflow: &Workflow,
        row: &RunRow,
        details: &Details,
    ) -> Result<()> {
        let (id, name, ours) = (&row.id, &row.workflow, workflow.package);
        match self.package.as_ref().or(details.package.as_ref()) {
            Some(package) if package != ours => Err(Error::invalid(format_args!(
                "{id} is a run of {name} from the package {package}, and this {name} is from {ours}; \
                 if the workflow has moved, say so with `--package {ours}`"
            ))),
            _ => Ok(()),
        }
    }

    /// The directory that the run is to have. A process has only one, so that must be the run's.
    pub fn directory(&self, row: Option<&RunRow>, details: &Details) -> Result<Option<PathBuf>> {
        // JSON has no way to store another path.
        let here = || env::current_dir().ok().filter(|here| here.to_str().is_some());
        let (id, moved) = (row.map_or("", |row| &row.id), self.cwd.as_ref());
        match moved.or(details.directory.as_ref()) {
            _ if self.enqueues => Ok(None),
            None if details.is_for_workers => Ok(None),
            None => Ok(here()),
            Some(wanted) => {
                let here = here();
                let is_here = |it: &PathBuf| {
                    it == wanted || it.canonicalize().ok() == wanted.canonicalize().ok()
                };
                if here.as_ref().is_some_and(is_here) {
                    return Ok(here);
                }
                Err(Error::invalid(format_args!(
                    "run {id} works in {}, and this process is in {}; resume it from there, or if \
                     it has moved, say so with `--cwd` (in Rust, `.cwd(..)`)",
                    wanted.display(),
                    here.unwrap_or_default().display()
                )))
            }
        }
    }

    /// Whether a person wants any of the record's steps executed again or kept.
    pub fn revisits(&self) -> bool {
        !(self.redo.is_empty() && self.orders.is_empty()) || self.retry_failed || self.redo_failed
    }

    /// Whether it asks for anything that a live attempt with these details is not doing.
    pub fn steers(&self, details: &Details) -> bool {
        self.revisits()
            || self.budget.or(details.budget) != details.budget
            || self.allow_writes.is_some_and(|allow| allow != details.allow_writes)
            || self.waits_for_quota.is_some_and(|waits| waits != details.waits_for_quota)
            || self
                .charge_to
                .as_ref()
                .is_some_and(|it| Some(it) != details.shared.as_ref().map(|it| &it.0))
            || (self.delegate_g2.is_some() && self.delegate_g2 != details.delegate_g2)
            || (self.model.is_some() && self.model != details.model)
            || (self.origin != Origin::Start && self.input.is_some())
            || matches!(self.origin, Origin::Fork(_))
    }

    pub fn check_keys(&self, history: &History, questions: &[QuestionRow]) -> Result<()> {
        let asked = |key: &str| questions.iter().any(|it| Key::new(&it.key).is_under(key));
        let mut named = self.redo.iter().chain(&self.orders.keep);
        match named.find(|key| !history.has_key(key) && !asked(key)) {
            Some(key) => {
                Err(Error::new(ErrorKind::NotFound, format!("the run has no step {key:?}")))
            }
            None if self.orders.redo_all && self.orders.keep_all => {
                Err(Error::invalid("a run cannot both redo all and keep all"))
            }
            None if self.orders.redo_changed && self.orders.keep_changed => {
                Err(Error::invalid("a run cannot both redo and keep what has changed"))
            }
            None => Ok(()),
        }
    }
}
