//! `mcp`: lets a coding agent start and follow runs. Each run is a detached process of this program,
//! so it outlives the agent, and is checked and limited as one that a person starts is.

mod tools;

use super::Limits;
use crate::exit::{Exit, Failure, Outcome};
use crate::hint::Hints;
use crate::session::{IfMissing, Session};
use rmcp::ServiceExt;
use std::process::Stdio;
use std::time::SystemTime;
use tokio::{io::AsyncWriteExt, process::Command, sync::OnceCell};
use workflow_runtime::{Budget, RunInfo, Runner, Workflow};

/// The tag of the runs that an agent has started, and the only ones that it can see.
const TAG: (&str, &str) = ("started-by", "mcp");

#[derive(clap::Args)]
pub(crate) struct Mcp {
    /// The model of agents that name none
    #[arg(long)]
    model: Option<String>,
    /// Let scripts' agents, and coding agents that state no permissions, write
    #[arg(long)]
    allow_writes: bool,
    /// Have the runs share this budget, in place of one with the limits below
    #[arg(long, value_name = "NAME")]
    charge_to: Option<String>,
    #[command(flatten)]
    limits: Limits,
}

struct Server {
    runner: Runner,
    hints: Hints,
    workflows: Vec<Workflow>,
    program: Box<dyn Fn(&str) -> Command + Send + Sync>,
    given: Mcp,
    /// The name of the budget that its runs share, if they do.
    budget: OnceCell<Option<String>>,
}

impl Mcp {
    pub async fn execute(mut self, session: &mut Session) -> Outcome {
        self.limits = self.limits.or(crate::config::Config::load()?.limits);
        session.store(IfMissing::Create)?;
        let runner = session.reader()?;
        if let Some(name) = &self.charge_to {
            runner.budget(name).await?;
        }
        let server = Server {
            runner,
            hints: session.hints.clone(),
            workflows: session.workflows().to_vec(),
            program: Box::new(session.again()?),
            given: self,
            budget: OnceCell::new(),
        };
        let served = server.serve(rmcp::transport::stdio()).await.map_err(Failure::failed)?;
        served.waiting().await.map_err(Failure::failed)?;
        Ok(Exit::Done)
    }
}

/// Errors are text for the agent.
type Told<T> = Result<T, String>;

fn told(error: impl ToString) -> String {
    error.to_string()
}

impl Server {
    /// Otherwise an agent could pass the caps by starting one run after another.
    async fn shared_budget(&self) -> Told<Option<String>> {
        let caps = self.given.limits.budget();
        if self.given.charge_to.is_some() || caps == Budget::new() {
            return Ok(self.given.charge_to.clone());
        }
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        let name = format!("mcp-{now}-{}", std::process::id());
        Ok(Some(self.runner.budget(name).caps(caps).await.map_err(told)?.name))
    }

    /// `run` or `resume`, under the person's limits.
    async fn launch(&self, name: &str) -> Told<Command> {
        let (mut command, given) = ((self.program)(name), &self.given);
        let budget = self.budget.get_or_try_init(|| self.shared_budget()).await?;
        command.args(given.limits.options()).arg(format!("--allow-writes={}", given.allow_writes));
        command.args(budget.iter().map(|name| format!("--charge-to={name}")));
        command
            .args(given.model.iter().filter(|_| name == "run").map(|it| format!("--model={it}")));
        command.arg(format!("--tag={}={}", TAG.0, TAG.1)).arg("--quiet");
        Ok(command)
    }

    /// A run that an agent has started.
    async fn own(&self, id: &str) -> Told<RunInfo> {
        let run = self.runner.status(id).await.map_err(told)?;
        let is_own = run.tags.get(TAG.0).is_some_and(|it| it == TAG.1);
        is_own.then_some(run).ok_or_else(|| format!("run {id} was not started through this server"))
    }
}

/// Gives the command's stdout, or if it has printed nothing, its complaint.
async fn execute(mut command: Command, input: &str) -> Told<String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(told)?;
    if let Some(mut stdin) = child.stdin.take() {
        // One that refuses its options reads nothing.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = child.wait_with_output().await.map_err(told)?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    match text(&output.stdout) {
        printed if printed.is_empty() => Err(text(&output.stderr)),
        printed => Ok(printed),
    }
}
