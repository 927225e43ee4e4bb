//! `run`, `resume` and `fork`: from options to a launch.

use super::{Format, Limits, decide, detach, drive, orders::Orders, preview};
use crate::config::Config;
use crate::directory::{self, Former};
use crate::exit::{Exit, Outcome};
use crate::file;
use crate::progress::Progress;
use crate::session::{IfMissing, Session};
use std::{collections::BTreeMap, sync::Arc};
use workflow_runtime::{ErrorKind, Launch, Memory, RunInfo, Runner, Workflow};

/// The tag that lets a resume keep `--concurrency`.
const CONCURRENCY: &str = "concurrency";

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The workflow, which `run NAME --help` describes, or a script's file
    pub(super) name: String,
    /// Name the run. A known id with the same input goes on with that run, or gives what it returned
    #[arg(long)]
    pub(super) id: Option<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    orders: Orders,
}

#[derive(clap::Args)]
pub(crate) struct Resume {
    /// The run
    id: String,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    orders: Orders,
}

#[derive(clap::Args)]
pub(crate) struct Fork {
    /// The run to copy
    #[arg(value_name = "ID")]
    from: String,
    /// Name the copy
    #[arg(long, value_name = "NEW")]
    id: Option<String>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    orders: Orders,
}

#[derive(clap::Args)]
pub(super) struct Options {
    /// The input: a JSON object that names the parameters, a file that holds one, or @- for stdin
    #[arg(long, value_name = "JSON|@FILE")]
    pub(super) args: Option<String>,
    /// The model of agents that name none, such as anthropic/NAME or openai/NAME
    #[arg(long)]
    model: Option<String>,
    /// Store a label with the run, for `list --tag`
    #[arg(long, value_name = "NAME=VALUE", value_parser = own_tag)]
    tag: Vec<(String, String)>,
    /// Let a script's agents, and coding agents that state no permissions, write. A resume keeps it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_writes: Option<bool>,
    /// Sleep when a provider's quota is used up, rather than fail. A resume keeps it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    wait_for_quota: Option<bool>,
    /// Approve this run's G2 gates in your name. G3 gates still wait
    #[arg(long)]
    delegate_g2: bool,
    #[command(flatten)]
    person: decide::Person,
    /// Execute and store nothing. Estimate a new run's calls and cost, or list what a resume would do
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    format: Format,
    /// Print the run's id, and leave it going in a process that outlives the terminal
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    /// Show no progress, only the closing summary
    #[arg(long, short)]
    quiet: bool,
    /// Exit with code 3 rather than ask questions on the terminal
    #[arg(long)]
    no_input: bool,
    #[command(flatten)]
    limits: Limits,
    /// Spend from this shared budget too, and wait when it is used up
    #[arg(long, value_name = "NAME")]
    charge_to: Option<String>,
    #[cfg(feature = "js")]
    #[arg(skip)]
    script: Option<workflow_js::Script>,
    #[cfg(feature = "temporal")]
    #[arg(skip)]
    submission: Option<super::submit::Submission>,
}

/// The stored run that a launch starts from.
struct Known {
    run: RunInfo,
    /// `None` if it is not to execute in this process: it has returned, or is for the workers.
    former: Option<Former>,
}

impl Known {
    /// Takes the process to where the run is to go on.
    fn enter(session: &mut Session, run: RunInfo, orders: &Orders) -> Outcome<Self> {
        directory::enter(session, Some(&run), orders.cwd.as_deref())?;
        Ok(Self { former: Some(Former::follow(&run)?), run })
    }
}

impl Run {
    #[cfg(feature = "harness")]
    pub(super) fn new(name: &str, id: Option<String>, options: Options) -> Self {
        Self { name: name.into(), id, options, orders: Orders::default() }
    }

    #[cfg(feature = "temporal")]
    pub(super) async fn submit(
        mut self,
        session: &mut Session,
        to: super::submit::Submission,
    ) -> Outcome {
        self.orders.check_stored()?;
        self.options.submission = Some(to);
        self.execute(session).await
    }

    pub async fn execute(self, session: &mut Session) -> Outcome {
        let Self { name, id, mut options, mut orders } = self;
        if let Some(exit) = options.hand_over(session)? {
            return Ok(exit);
        }
        // Files that were typed are read before the process changes its directory.
        #[cfg(feature = "js")]
        if crate::script::is_file(&name) {
            options.script = crate::script::named(session, &name)?;
        }
        let input = options.args.take().map(|args| file::json(&args)).transpose()?;
        let known = match &id {
            Some(id) => match async { session.reader()?.status(id).await }.await {
                Err(error) if error.kind() == ErrorKind::NotFound => None,
                known => Some(known?),
            },
            None => None,
        };
        known.iter().try_for_each(|run| orders.address(session, &run.id))?;
        let known = match known {
            Some(run) if options.is_for_workers() => Some(Known { run, former: None }),
            // Its result is still there when its directory is not.
            Some(run) if run.has_returned() && !orders.revisit() => {
                if !matches!(directory::Whereabouts::of(&run), directory::Whereabouts::Gone(_)) {
                    directory::enter(session, Some(&run), None)?;
                }
                Some(Known { run, former: None })
            }
            Some(run) => Some(Known::enter(session, run, &orders)?),
            None => directory::enter(session, None, orders.cwd.as_deref()).map(|()| None)?,
        };
        #[cfg(feature = "js")]
        let input = {
            if options.script.is_none() {
                options.script = crate::script::named(session, &name)?;
            }
            if options.script.is_some() && known.is_none() {
                input.iter().try_for_each(|input| crate::script::check_input(input))?;
            }
            input.or(options.script.as_ref().map(|_| "null".into()))
        };
        let (workflow, input) = (options.workflow(session, &name)?, input.unwrap_or("{}".into()));
        workflow.check(&input)?;
        #[cfg(feature = "temporal")]
        if let Some(submission) = &mut options.submission {
            submission.accept(session, &workflow, &input)?;
        }
        #[cfg(feature = "harness")]
        super::ops::guard(session, &workflow, id.as_deref(), Some(&input)).await?;
        let invocation = workflow.with_json(input);
        let begin = |runner: &Runner| named(runner.run(invocation), id);
        options.launch(session, workflow, known, orders, begin).await
    }
}

impl Resume {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let Self { id, orders, options } = self;
        options.go_on(session, &id, orders, |runner| runner.resume(&id)).await
    }
}

impl Fork {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let Self { from, id, orders, options } = self;
        #[cfg(feature = "harness")]
        super::ops::refuse_master("fork a run")?;
        options.go_on(session, &from, orders, |runner| named(runner.fork(&from), id)).await
    }
}

type Begun = Launch<serde_json::Value>;

fn named(launch: Begun, id: Option<String>) -> Begun {
    id.into_iter().fold(launch, Launch::id)
}

impl Options {
    /// Gives how the command ends, if a detached process has taken it over.
    fn hand_over(&self, session: &Session) -> Outcome<Option<Exit>> {
        if self.detach && !self.is_for_workers() { detach::spawn(&session.hints) } else { Ok(None) }
    }

    fn is_for_workers(&self) -> bool {
        #[cfg(feature = "temporal")]
        return self.submission.is_some();
        #[cfg(not(feature = "temporal"))]
        false
    }

    fn workflow(&self, session: &Session, name: &str) -> Outcome<Workflow> {
        #[cfg(feature = "js")]
        if let Some(script) = &self.script {
            return Ok(script.workflow());
        }
        session.workflow(name)
    }

    /// Launches from the record of the run `id`.
    async fn go_on(
        mut self,
        session: &mut Session,
        id: &str,
        mut orders: Orders,
        begin: impl FnOnce(&Runner) -> Begun,
    ) -> Outcome {
        if let Some(exit) = self.hand_over(session)? {
            return Ok(exit);
        }
        let run = session.reader()?.status(id).await?;
        orders.address(session, id)?;
        let input = self.args.take().map(|args| file::json(&args)).transpose()?;
        let known = Known::enter(session, run, &orders)?;
        #[cfg(feature = "js")]
        if let Some(script) = crate::script::of_run(session, &known.run).await? {
            input.iter().try_for_each(|input| crate::script::check_input(input))?;
            self.script = Some(script);
        }
        let workflow = self.workflow(session, &known.run.workflow)?;
        #[cfg(feature = "harness")]
        super::ops::guard(session, &workflow, Some(id).filter(|_| input.is_none()), None).await?;
        let begin = |runner: &Runner| input.into_iter().fold(begin(runner), Launch::input_json);
        self.launch(session, workflow, Some(known), orders, begin).await
    }

    async fn launch(
        self,
        session: &mut Session,
        workflow: Workflow,
        known: Option<Known>,
        orders: Orders,
        begin: impl FnOnce(&Runner) -> Begun,
    ) -> Outcome {
        let (known, former) = known.map_or((None, None), |it| (Some(it.run), it.former));
        let config = Config::load()?;
        #[cfg(feature = "js")]
        let config = Config { sandbox: session.sandbox(&config)?, ..config };
        let (mut limits, mut model) = (self.limits, self.model);
        match &known {
            // The file's defaults are stored with a new run, so that editing it changes no resume.
            None => (limits, model) = (limits.or(config.limits), model.or(config.model())),
            Some(run) => {
                let stored = run.tags.get(CONCURRENCY).and_then(|calls| calls.parse().ok());
                limits.concurrency = limits.concurrency.or(stored);
            }
        }
        if self.allow_writes == Some(true) {
            decide::require_person()?;
        }
        let delegator = self.delegate_g2.then(|| self.person.name()).transpose()?;

        #[cfg(feature = "js")]
        let (workflow, script_tags) = self.script.map_or((workflow, Vec::new()), |script| {
            let (known, model) = (known.as_ref(), model.as_deref());
            crate::script::equip(script, &config, known, model, self.allow_writes, self.quiet)
        });

        let progress = Progress::new(self.quiet);
        let store = match (self.dry_run, &known) {
            (true, None) => Arc::new(Memory::new()),
            _ => session.store(IfMissing::Create)?,
        };
        #[cfg(feature = "harness")]
        session.equip_for(&workflow);
        let runner = session.runner(store, &config, |builder| {
            let builder = if self.detach { builder } else { builder.on_event(progress.observer()) };
            limits.concurrency.into_iter().fold(builder, |it, calls| it.concurrency(calls.get()))
        })?;
        let concurrency = limits.concurrency.map(|calls| (CONCURRENCY.into(), calls.to_string()));
        let tags = self.tag.into_iter().chain(concurrency);
        #[cfg(feature = "js")]
        let tags = tags.chain(script_tags);
        let tags: BTreeMap<_, _> = tags.collect();
        #[cfg(feature = "temporal")]
        let submission = self.submission.map(|mut submission| {
            let run = &mut submission.each_time;
            (run.budget, run.allow_writes) = (limits.budget(), self.allow_writes == Some(true));
            (run.charge_to, run.wait_for_quota) =
                (self.charge_to.clone(), self.wait_for_quota == Some(true));
            (run.model, run.delegate_g2, run.tags) =
                (model.clone(), delegator.clone(), tags.clone());
            submission
        });
        let mut launch = begin(&runner).workflow(workflow.clone()).budget(limits.budget());
        launch = model.into_iter().fold(launch, Launch::model);
        launch = self.allow_writes.into_iter().fold(launch, Launch::allow_writes);
        launch = self.wait_for_quota.into_iter().fold(launch, Launch::wait_for_quota);
        launch =
            self.charge_to.filter(|_| !self.dry_run).into_iter().fold(launch, Launch::charge_to);
        launch = delegator.into_iter().fold(launch, Launch::delegate_g2);
        launch = tags.into_iter().fold(launch, |it, (name, value)| it.tag(name, value));

        launch = self.person.name().into_iter().fold(launch, Launch::by);
        launch = former.iter().fold(launch, |launch, former| former.tell(launch));
        if let Some(run) = &known {
            orders.warn(&runner, &run.id).await?;
        }
        launch = orders.give(launch);

        if self.dry_run {
            return match known {
                Some(_) => preview::resume(launch, &self.format).await,
                None => preview::estimate(launch, &self.format).await,
            };
        }
        #[cfg(feature = "temporal")]
        if let Some(submission) = submission {
            return submission.send(launch, &session.hints, &self.format).await;
        }
        if self.detach {
            return detach::attend(&runner, launch).await;
        }
        let person = self.person.name().ok().filter(|_| !self.no_input);
        let drive = drive::Drive { hints: &session.hints, runner, workflow, progress, person };
        match known.filter(|_| former.is_none()) {
            Some(returned) => drive.recall(launch, &returned).await,
            None => drive.run(launch).await,
        }
    }
}

pub(super) fn tag(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn own_tag(text: &str) -> Result<(String, String), &'static str> {
    tag(text).and_then(|tag| check_tag(&tag.0).map(|()| tag))
}

/// Refuses a tag that the commands would take for one of theirs.
pub(crate) fn check_tag(name: &str) -> Result<(), &'static str> {
    let is_kept = name == CONCURRENCY || name == directory::MOVED_FROM;
    #[cfg(feature = "js")]
    let is_kept = is_kept
        || [crate::script::FILE, crate::script::VERSION, crate::script::TOOLS].contains(&name);
    if is_kept { Err("a resume relies on the tag of that name; choose another") } else { Ok(()) }
}
