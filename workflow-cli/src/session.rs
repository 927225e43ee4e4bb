//! What commands work with: the store, the program's workflows, and runners over them.

use crate::args::Place;
use crate::config::Config;
use crate::exit::{Failure, Outcome};
use crate::{Program, hint::Hints};
use std::{mem, sync::Arc};
use workflow_runtime::{RunError, Runner, RunnerBuilder, Sqlite, Store, Workflow};

pub(crate) struct Session {
    program: Program,
    place: Place,
    store: Option<Arc<dyn Store>>,
    pub hints: Hints,
}

/// What to do if there is no store yet.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfMissing {
    Create,
    /// With an error of the kind `NotFound`.
    Fail,
}

impl Session {
    pub fn new(program: Program, place: Place) -> Self {
        Self { hints: Hints::new(program.command.clone(), &place), program, place, store: None }
    }

    pub fn workflows(&self) -> &[Workflow] {
        &self.program.workflows
    }

    /// The workflow that `run` or `plan` names, or that a stored run is of.
    pub fn workflow(&self, name: &str) -> Outcome<Workflow> {
        self.workflows().iter().find(|it| it.name() == name).cloned().ok_or_else(|| {
            let known: Vec<_> = self.workflows().iter().map(Workflow::name).collect();
            Failure::usage(match known.as_slice() {
                [] => format!("this program has no workflow {name:?}; use the one that defines it"),
                known => format!("there is no workflow {name:?}; there is {}", known.join(", ")),
            })
        })
    }

    /// The store that `--store` names, opened once.
    pub fn store(&mut self, missing: IfMissing) -> Result<Arc<dyn Store>, RunError> {
        if let Some(store) = &self.store {
            return Ok(store.clone());
        }
        let store = match missing {
            IfMissing::Create => Sqlite::open(&self.place.store)?,
            IfMissing::Fail => Sqlite::open_existing(&self.place.store)?,
        };
        Ok(self.store.insert(Arc::new(store)).clone())
    }

    /// A runner that reads and steers runs. It has no executor and never creates a store.
    pub fn reader(&mut self) -> Result<Runner, RunError> {
        let runner = Runner::builder().store(self.store(IfMissing::Fail)?).build()?;
        Ok(runner.scope(self.place.runtime.clone()))
    }

    /// The runner that executes steps. It takes the program's executor, so there can be only one.
    pub fn runner(
        &mut self,
        store: impl Store,
        _config: &Config,
        tune: impl FnOnce(RunnerBuilder) -> RunnerBuilder,
    ) -> Outcome<Runner> {
        let parts = mem::take(&mut self.program.parts);
        let models = parts.models;
        #[cfg(feature = "models")]
        let models = models.config(_config.models.clone());
        let builder = Runner::builder().runtime((parts.equip)(parts.runtime, models));
        let builder = parts.tunes.into_iter().fold(builder, |builder, tune| tune(builder));
        let builder = self.workflows().iter().cloned().fold(builder, RunnerBuilder::register);
        Ok(tune(builder).store(store).build()?.scope(self.place.runtime.clone()))
    }

    /// A step's key within its run, with or without `RUN/AGENT_RUNTIME/` before it.
    pub fn key<'k>(&self, run: &str, key: &'k str) -> &'k str {
        key.strip_prefix(&format!("{run}/{}/", self.place.runtime)).unwrap_or(key)
    }
}
