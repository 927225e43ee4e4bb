//! What a worker is given: the terms of its lease, its brief and its agent.

use super::acceptance::{Objection, ends, list};
use super::plan::{MOST_BRIEF_BYTES, Task, Worker, invalid};
use super::scope::{Globs, Scope};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt::Write, time::Duration};
use workflow_agents::{Models, Program};
use workflow_runtime::{Agent, Changes, Permissions, Result, StepCtx, Usd, step};

/// The model name under which a task's own command runs.
const COMMAND: &str = "task-command";
/// How a line of a worker's answer begins if it asks for more scope.
const PROPOSAL: &str = "NEED-SCOPE:";

/// Lets `models` run the workers and reviewers that a plan gives as commands.
///
/// The command travels in the model's name, so whoever can name a model to this executor can run
/// any program. Do not give it scripts or agent files that you would not give a shell.
pub fn equip(models: Models) -> Models {
    let run = r#"line=$WORKFLOW_MODEL; unset WORKFLOW_MODEL; eval "$line""#;
    models.command(COMMAND, Program::new("sh", ["-c", run]))
}

/// What a lease fixes. The runtime gives it a worktree for each start of its worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Terms {
    pub task: String,
    pub reason: String,
    pub start: Changes,
    pub scope: Scope,
    pub rules: Vec<String>,
    pub verify: Vec<String>,
    /// The accepted work that it depends on, by task.
    pub inputs: BTreeMap<String, Changes>,
    /// The answers of those among them that only read.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub answers: BTreeMap<String, String>,
    pub attempts: u32,
    pub max_usd: Option<Usd>,
    pub expires_after: Duration,
}

/// Puts the terms on record.
#[step(read_only, __digest = 0x581116c07200ac2ccbf3ed0fbbc49de8_u128)]
pub(super) async fn issue(_ctx: &StepCtx, terms: &Terms) -> Result<Terms> {
    Ok(terms.clone())
}

impl Terms {
    pub fn rules(&self) -> String {
        match self.rules.is_empty() {
            true => String::new(),
            false => format!("The repository's rules are in:\n{}", list(&self.rules)),
        }
    }

    /// The message for the worker. A later attempt is told what became of the last.
    pub fn brief(&self, task: &Task, last: Option<&Objection>) -> Result<String> {
        let all = |items: &[String]| String::from_iter(items.iter().map(|it| format!("- {it}\n")));
        let mut text = format!("{}\n\n# Terms\n\n{}", task.goal, self.rules());
        match self.scope.writable.is_empty() {
            true => text += "Change no file.\n",
            false => write!(text, "Change only these paths:\n{}", all(&self.scope.writable))?,
        }
        write!(text, "Never change:\n{}", all(&self.scope.protected))?;
        if !self.verify.is_empty() {
            write!(
                text,
                "These must pass in a fresh checkout of your work:\n{}",
                all(&self.verify)
            )?;
        }
        writeln!(
            text,
            "Stay in this directory, and do not merge, push or deploy. What you leave here is \
             committed for you, except for ignored files. If the task needs other paths, leave \
             them alone, and end your answer with a line such as `{PROPOSAL} \
             {{\"writable\": [\"docs/**\"], \"reason\": \"why\"}}`."
        )?;
        if !self.inputs.is_empty() {
            text += "\n# Accepted work that this builds on\n\n";
        }
        for (id, Changes { repository, base, commit, .. }) in &self.inputs {
            writeln!(text, "- {id}: commit {commit} in {repository}, made from {base}")?;
        }
        for (id, answer) in &self.answers {
            write!(
                text,
                "\n# The answer of {id}\n\n{}\n",
                ends(answer, self.answers.len().div_ceil(4))
            )?;
        }
        if let Some(Objection { summary, details, .. }) = last {
            let title = "# Your last attempt, which is in this directory, was not accepted";
            write!(text, "\n{title}\n\n{summary}\n\n{details}")?;
        }
        if text.len() > MOST_BRIEF_BYTES {
            return Err(invalid(format_args!("its brief is over {MOST_BRIEF_BYTES} bytes")));
        }
        Ok(text)
    }

    pub fn worker(&self, task: &Task, attempt: u32, dollars: Option<Usd>) -> Result<Agent> {
        let commits =
            self.inputs.iter().map(|(id, it)| format!("{id} {} {}", it.commit, it.repository));
        let (attempt, inputs) = (attempt.to_string(), commits.collect::<Vec<_>>().join("\n"));
        let variables = [
            ("WORKFLOW_TASK", task.id.as_str()),
            ("WORKFLOW_ATTEMPT", &attempt),
            ("WORKFLOW_INPUTS", &inputs),
        ];
        let writes = !self.scope.writable.is_empty();
        let mut worker = agent("worker", &task.worker, &variables, writes, dollars)?;
        worker.effort = task.effort;
        task.tools.iter().for_each(|tools| worker.tools.clone_from(tools));
        Ok(worker)
    }
}

/// The agent for a worker or a reviewer. Only a command is given the `variables`.
pub(super) fn agent(
    name: &str,
    worker: &Worker,
    variables: &[(&str, &str)],
    writes: bool,
    dollars: Option<Usd>,
) -> Result<Agent> {
    let agent = Agent::new(name).tools(["read", "list", "search"]);
    let agent = match writes {
        true => agent.tools(["write", "edit", "shell"]).permissions(Permissions::Write),
        false => agent.permissions(Permissions::Read),
    };
    match worker {
        Worker::Model(model) => {
            Ok(dollars.into_iter().fold(agent.model(model), |it, most| it.max_usd(most.dollars())))
        }
        // It reports no cost, so there is none to limit.
        Worker::Command { command } => {
            let mut line = String::new();
            for (name, value) in variables {
                write!(line, "export {name}={}; ", shlex::try_quote(value).map_err(invalid)?)?;
            }
            let words = shlex::try_join(command.iter().map(String::as_str)).map_err(invalid)?;
            Ok(agent.model(format!("{COMMAND}/{line}exec {words}")))
        }
    }
}

/// A worker's request for more scope: all that is ever read from its answer.
#[derive(Serialize, Deserialize)]
pub(super) struct Proposal {
    pub writable: Vec<String>,
    pub reason: String,
}

impl Proposal {
    pub fn within(answer: &str) -> Option<Self> {
        let json = answer
            .lines()
            .rev()
            .find_map(|line| line.trim().trim_matches('`').strip_prefix(PROPOSAL))?;
        let proposal: Self = serde_json::from_str(json).ok().filter(|_| json.len() <= 10_000)?;
        (!proposal.writable.is_empty() && Globs::new(&proposal.writable).is_ok())
            .then_some(proposal)
    }
}
