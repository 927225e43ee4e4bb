//! The builder behind `main!`.

use crate::args::{self, Args};
use crate::exit::Failure;
use crate::{commands, output, session::Session};
use std::{ffi::OsString, fmt, panic, process::ExitCode, thread};
#[cfg(feature = "models")]
use workflow_agents::{Models, Tool};
use workflow_runtime::{Agent, AgentRuntime, Executor, RunnerBuilder, Workflow};

/// As on Linux and macOS. Windows gives the main thread 1 MiB, which a script alone may use.
const STACK: usize = 8 << 20;

/// Without the feature there is no default executor to hand on.
#[cfg(not(feature = "models"))]
pub(crate) struct Models;

type Equip = Box<dyn FnOnce(AgentRuntime, Models) -> AgentRuntime + Send + Sync>;
type Tune = Box<dyn FnOnce(RunnerBuilder) -> RunnerBuilder + Send + Sync>;
type Shorthand = Box<dyn FnOnce(Vec<OsString>) -> Vec<OsString> + Send + Sync>;

/// A command-line program for a set of workflows.
///
/// ```no_run
/// # use workflow_runtime::prelude::*;
/// # #[workflow] async fn review(_ctx: &mut Ctx) -> Result<()> { Ok(()) }
/// struct Tracker(&'static str);
///
/// fn main() -> std::process::ExitCode {
///     workflow_cli::Program::new()
///         .workflow(review::workflow())
///         .provide(Tracker("https://tracker.example"))
///         .runner(|runner| runner.max_depth(2))
///         .main()
/// }
/// ```
#[derive(Default)]
#[must_use = "call `.main()` to run the program"]
pub struct Program {
    pub(crate) workflows: Vec<Workflow>,
    pub(crate) parts: Parts,
    pub(crate) command: Option<String>,
    version: Option<&'static str>,
    shorthand: Option<Shorthand>,
}

/// What goes into the one runner that executes steps.
pub(crate) struct Parts {
    pub models: Models,
    pub equip: Equip,
    pub runtime: AgentRuntime,
    pub tunes: Vec<Tune>,
}

impl Default for Parts {
    fn default() -> Self {
        #[cfg(feature = "models")]
        let (models, equip): (_, Equip) = (Models::from_env(), Box::new(AgentRuntime::executor));
        #[cfg(not(feature = "models"))]
        let (models, equip): (_, Equip) = (Models, Box::new(|runtime, _| runtime));
        Self { models, equip, runtime: AgentRuntime::new(), tunes: Vec::new() }
    }
}

impl Program {
    /// A program with no workflows yet, whose agents are answered by `workflow_agents::Models`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a workflow, as `review::workflow()` gives it.
    pub fn workflow<T>(mut self, workflow: Workflow<T>) -> Self {
        self.workflows.push(workflow.output());
        self
    }

    /// Answers agent calls with this in place of the default executor.
    pub fn executor(mut self, executor: impl Executor) -> Self {
        self.parts.equip = Box::new(|runtime, _| runtime.executor(executor));
        self
    }

    /// Adjusts or wraps the default executor, once it has its tools and `workflow.toml`.
    ///
    /// ```
    /// let program = workflow_cli::Program::new().models(|models| models.retries(2));
    /// ```
    #[cfg(feature = "models")]
    pub fn models<E: Executor>(
        mut self,
        make: impl FnOnce(Models) -> E + Send + Sync + 'static,
    ) -> Self {
        self.parts.equip = Box::new(|runtime, models| runtime.executor(make(models)));
        self
    }

    /// Gives the default executor a tool for the agents that name it.
    #[cfg(feature = "models")]
    pub fn tool(mut self, tool: Tool) -> Self {
        self.parts.models = self.parts.models.tool(tool);
        self
    }

    /// Adds an agent that workflows can find by name.
    pub fn agent(mut self, agent: Agent) -> Self {
        self.parts.runtime = self.parts.runtime.agent(agent);
        self
    }

    /// Adds a value, such as a connection pool, for `StepCtx::get`.
    pub fn provide<X: Send + Sync + 'static>(mut self, value: X) -> Self {
        self.parts.runtime = self.parts.runtime.provide(value);
        self
    }

    /// Adjusts the runner's limits and observers. `--store` and `--concurrency` come after this.
    pub fn runner(
        mut self,
        tune: impl FnOnce(RunnerBuilder) -> RunnerBuilder + Send + Sync + 'static,
    ) -> Self {
        self.parts.tunes.push(Box::new(tune));
        self
    }

    /// Rewrites a command line that names no command, to give the program a front door of its own.
    /// Every command stays available, so the ones that the program prints work when pasted.
    ///
    /// ```
    /// // `review --model M` stands for `review run review --model M`.
    /// let program = workflow_cli::Program::new()
    ///     .shorthand(|args| [vec!["run".into(), "review".into()], args].concat());
    /// ```
    pub fn shorthand(
        mut self,
        rewrite: impl FnOnce(Vec<OsString>) -> Vec<OsString> + Send + Sync + 'static,
    ) -> Self {
        self.shorthand = Some(Box::new(rewrite));
        self
    }

    /// Begins the commands that the program prints with this shell text, such as a cargo alias.
    /// The default is the path that it was started by.
    pub fn command(mut self, text: impl Into<String>) -> Self {
        self.command = Some(text.into());
        self
    }

    /// Sets what `--version` prints. Without it there is no such option.
    pub fn version(mut self, version: &'static str) -> Self {
        self.version = Some(version);
        self
    }

    /// Carries out the process's command line. Return the code from `main`.
    pub fn main(self) -> ExitCode {
        self.main_with(std::env::args_os().skip(1))
    }

    /// Carries out these arguments, which do not include the program's name.
    pub fn main_with(self, args: impl IntoIterator<Item: Into<OsString>>) -> ExitCode {
        let tokio = match tokio::runtime::Builder::new_multi_thread().enable_all().build() {
            Ok(tokio) => tokio,
            Err(error) => return Failure::from(error).report().into(),
        };
        let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
        let thread =
            thread::Builder::new().name("main".into()).stack_size(STACK).spawn(move || {
                let code = tokio.block_on(self.run(args));
                // A cancelled step's blocking thread must not keep the process alive.
                tokio.shutdown_background();
                code
            });
        match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
            Err(error) => Failure::from(error).report().into(),
        }
    }

    /// [`main_with`](Self::main_with) for a program that has a multi-threaded tokio runtime
    /// already, say to connect to a database first.
    pub async fn run(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> ExitCode {
        let args = match self.parse(args.into_iter().map(Into::into).collect()) {
            Ok(args) => args,
            Err(error) => return output::clap_error(&error).into(),
        };
        if let Err(error) = crate::store::check(&args.place.store) {
            return Failure::from(error).report().into();
        }
        #[cfg(feature = "otlp")]
        let _export = match crate::otlp::Export::start(&mut self) {
            Ok(export) => export,
            Err(failure) => return failure.report().into(),
        };
        let done = commands::dispatch(&mut Session::new(self, args.place), args.command).await;
        let exit = done.unwrap_or_else(Failure::report);
        crate::signals::before_exit();
        exit.into()
    }

    fn parse(&mut self, mut words: Vec<OsString>) -> Result<Args, clap::Error> {
        if let Some(rewrite) =
            self.shorthand.take().filter(|_| !args::names_command(self.version, &words))
        {
            words = rewrite(words);
        }
        args::parse(&self.workflows, self.version, words)
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("workflows", &self.workflows).finish_non_exhaustive()
    }
}
