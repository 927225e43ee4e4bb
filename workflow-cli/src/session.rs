//! What commands work with: the store, the program's workflows, and runners over them.

use crate::args::Place;
use crate::config::Config;
use crate::exit::{Failure, Outcome};
use crate::{Program, hint::Hints};
use std::{mem, sync::Arc};
use workflow_runtime::{RunError, RunInfo, Runner, RunnerBuilder, Store, Workflow};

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
        let found = self.workflows().iter().find(|it| it.name() == name).cloned();
        #[cfg(feature = "harness")]
        let found =
            found.or(Some(crate::commands::supervise::workflow()).filter(|it| it.name() == name));
        found.ok_or_else(|| {
            let known: Vec<_> = self.workflows().iter().map(Workflow::name).collect();
            Failure::usage(match known.as_slice() {
                [] => format!("this program has no workflow {name:?}; use the one that defines it"),
                known => format!("there is no workflow {name:?}; there is {}", known.join(", ")),
            })
        })
    }

    /// Whether this program has the code of a stored run. Any program can run a script.
    pub fn can_run(&self, run: &RunInfo) -> bool {
        #[cfg(feature = "js")]
        if run.tags.contains_key(crate::script::FILE) {
            return true;
        }
        self.workflow(&run.workflow).is_ok_and(|it| is_of(run, &it))
    }

    /// Only a task file may give a command as a worker.
    #[cfg(feature = "harness")]
    pub fn equip_for(&mut self, workflow: &Workflow) {
        if crate::commands::supervise::is_supervise(workflow) {
            let models = &mut self.program.parts.models;
            *models = workflow_harness::supervise::equip(mem::take(models));
        }
    }

    /// Gives the default executor one more tool.
    #[cfg(feature = "models")]
    pub fn offer(&mut self, tool: workflow_agents::Tool) {
        let models = &mut self.program.parts.models;
        *models = mem::take(models).tool(tool);
    }

    /// Takes the default store from `root` and not from the current directory. Gives the store
    /// as it can be named from anywhere.
    #[cfg(feature = "harness")]
    pub fn settle_in(&mut self, root: &std::path::Path) -> std::io::Result<std::path::PathBuf> {
        let store = &mut self.place.store;
        match store.to_string_lossy().into_owned().as_str() {
            url if url.contains("://") => {}
            workflow_runtime::Sqlite::DEFAULT_PATH if std::env::current_dir()? == root => {
                return Ok(root.join(&*store));
            }
            workflow_runtime::Sqlite::DEFAULT_PATH => *store = root.join(&*store),
            _ => *store = std::path::absolute(&*store)?,
        }
        self.hints = Hints::new(self.program.command.clone(), &self.place);
        Ok(self.place.store.clone())
    }

    /// Keeps `--store` meaning what was typed when the process changes its directory. Printed
    /// commands stay as they are, since the person's shell does too.
    pub fn pin_store(&mut self) -> std::io::Result<()> {
        let store = &mut self.place.store;
        if crate::store::url(store).is_none() && store.is_relative() {
            (*store, self.store) = (std::path::absolute(&*store)?, None);
        }
        Ok(())
    }

    /// The store that `--store` names, opened once.
    pub fn store(&mut self, missing: IfMissing) -> Result<Arc<dyn Store>, RunError> {
        if let Some(store) = &self.store {
            return Ok(store.clone());
        }
        Ok(self.store.insert(crate::store::open(&self.place.store, missing)?).clone())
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
        config: &Config,
        tune: impl FnOnce(RunnerBuilder) -> RunnerBuilder,
    ) -> Outcome<Runner> {
        Ok(self.unscoped_runner(store, config, tune)?.scope(self.runtime().clone()))
    }

    /// This program as a new process, for the same runs. A URL may hold a password, so it is no argument.
    #[cfg(feature = "mcp")]
    pub fn again(&self) -> std::io::Result<impl Fn(&str) -> tokio::process::Command + use<>> {
        let (program, Place { store, runtime, no_sandbox }) =
            (std::env::current_exe()?, self.place.clone());
        Ok(move |name: &str| {
            let mut command = tokio::process::Command::new(&program);
            command.arg(name).arg(format!("--runtime={runtime}")).env("WORKFLOW_STORE", &store);
            command.args(no_sandbox.then_some("--no-sandbox"));
            command
        })
    }

    pub fn runtime(&self) -> &workflow_runtime::RuntimeId {
        &self.place.runtime
    }

    /// The same for all agent runtimes, whichever `--runtime` names.
    pub fn unscoped_runner(
        &mut self,
        store: impl Store,
        _config: &Config,
        tune: impl FnOnce(RunnerBuilder) -> RunnerBuilder,
    ) -> Outcome<Runner> {
        let parts = mem::take(&mut self.program.parts);
        let models = parts.models;
        #[cfg(feature = "models")]
        let models = models.config(_config.models.clone());
        let (builder, runtime) = (Runner::builder(), (parts.equip)(parts.runtime, models));
        // What the program provides wins over the file, and the option over both.
        #[cfg(feature = "models")]
        let (builder, runtime) = match self.place.no_sandbox {
            true => (builder, runtime.provide(self.sandbox(_config)?)),
            false => (builder.provide(self.sandbox(_config)?), runtime),
        };
        let builder = builder.runtime(runtime);
        let builder = parts.tunes.into_iter().fold(builder, |builder, tune| tune(builder));
        let builder = self.workflows().iter().cloned().fold(builder, RunnerBuilder::register);
        Ok(tune(builder).store(store).build()?)
    }

    #[cfg(feature = "models")]
    pub fn sandbox(&self, config: &Config) -> Outcome<workflow_agents::Sandbox> {
        match self.place.no_sandbox {
            true => crate::commands::require_person().map(|()| workflow_agents::Sandbox::off()),
            false => Ok(config.sandbox.clone()),
        }
    }

    /// A step's key within its run, with or without `RUN/AGENT_RUNTIME/` before it.
    pub fn key<'k>(&self, run: &str, key: &'k str) -> &'k str {
        key.strip_prefix(&format!("{run}/{}/", self.place.runtime)).unwrap_or(key)
    }
}

/// Whether a run is of this workflow, and not of another package's with the same name.
pub(crate) fn is_of(run: &RunInfo, workflow: &Workflow) -> bool {
    run.workflow == workflow.name()
        && run.package.as_ref().is_none_or(|it| it == workflow.package())
}
