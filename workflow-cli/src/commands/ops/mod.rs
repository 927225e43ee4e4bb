//! `ops`: the commands of a workspace's master agent and its owner.

mod dispatch;
mod knowledge;
mod masters;
mod tracks;

pub(super) use dispatch::{guard, refuse_master};

use super::{Format, decide::Person};
use crate::exit::{Exit, Failure, Outcome};
use crate::output;
use crate::session::{IfMissing, Session};
use crate::text::{harmless, line};
use clap::Subcommand;
use serde_json::json;
use std::fs;
use tokio::task::block_in_place;
use workflow_harness::ops::{self, Caller, Flavor, Ops};

/// Codex's sandbox hides processes, protects `.git`, and ends all that a command has started.
const CODEX_RULE: &str = r#"prefix_rule(pattern = ["workflow", ["ops", "resume", "stop", "show"]], decision = "allow")
"#;

#[derive(clap::Args)]
pub(crate) struct Operations {
    /// The name to record with your decisions [default: your user name]
    #[arg(long, global = true, value_name = "NAME")]
    by: Option<String>,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make this directory a workspace, and give the agent the hooks that call `boot`
    Init {
        /// The coding agent that is to be the master
        #[arg(long, value_parser = ["claude-code", "codex"], default_value = "claude-code")]
        agent: String,
    },
    /// Put the edited charter into effect
    Adopt {
        /// The promoted knowledge that says why it adds a repository, role or capability
        #[arg(long, value_name = "ID")]
        decision: Option<String>,
    },
    /// Print the least that a new master needs
    Boot {
        /// Answer an agent's hook, whose JSON is on stdin
        #[arg(long)]
        hook: bool,
    },
    /// Supervise a task file as part of a track, within the current role
    Dispatch(Box<dispatch::Dispatch>),
    #[command(flatten)]
    Tracks(tracks::Command),
    #[command(flatten)]
    Masters(masters::Command),
    #[command(flatten)]
    Knowledge(knowledge::Command),
    /// Measure the workspace, and exit with 1 if an alert is open
    Doctor,
}

impl From<ops::Error> for Failure {
    fn from(error: ops::Error) -> Self {
        match error.kind() {
            ops::ErrorKind::Invalid | ops::ErrorKind::NotFound => Self::usage(error),
            _ => Self::failed(error),
        }
    }
}

/// The workspace around the current directory, whose store is the default one in any folder of it.
fn open(session: &mut Session, by: Option<String>, missing: IfMissing) -> Outcome<Ops> {
    let here = std::env::current_dir()?;
    let root = match Ops::find(&here) {
        Err(_) if missing == IfMissing::Create => &here,
        root => root?,
    };
    let caller = match Caller::agent() {
        Some(agent) => agent,
        None => Caller::Person(Person { by }.name()?),
    };
    let store = session.settle_in(root)?;
    let ops = Ops::new(root, session.store(missing)?, session.runtime().clone(), caller)?;
    Ok(ops.variable("WORKFLOW_STORE", store))
}

/// Writes a file of the agent's in the workspace's root, unless the owner has one there.
fn place(name: &str, text: &str) -> Outcome<()> {
    let path = Ops::find(&std::env::current_dir()?)?.join(name);
    if !path.exists() {
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text))?;
        output::note(format_args!("Wrote {name}."));
    } else if fs::read(&path)? != text.as_bytes() {
        output::note(format_args!("{name} is left as it is. See that it has this:\n{text}"));
    }
    Ok(())
}

impl Operations {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let Self { by, json, command } = self;
        let is_init = matches!(command, Command::Init { .. });
        let ops = open(session, by, if is_init { IfMissing::Create } else { IfMissing::Fail })?;
        match command {
            Command::Dispatch(it) => it.execute(&ops, session).await,
            other => block_in_place(|| other.execute(&ops, session, &Format { json })),
        }
    }
}

impl Command {
    fn execute(self, ops: &Ops, session: &Session, format: &Format) -> Outcome {
        match self {
            Self::Init { agent } => {
                let (flavor, file) = match agent.as_str() {
                    "codex" => (Flavor::Codex, ".codex/hooks.json"),
                    _ => (Flavor::ClaudeCode, ".claude/settings.json"),
                };
                ops.init(flavor)?;
                let command = session.hints.command("ops boot", &[], "--hook");
                let all = json!([{ "hooks": [{ "type": "command", "command": command }] }]);
                let hooks =
                    json!({ "SessionStart": all, "UserPromptSubmit": all, "PreToolUse": all });
                let hooks = json!({ "hooks": hooks });
                output::note("The charter is ops/charter.md.");
                place(file, &format!("{hooks:#}\n"))?;
                if flavor == Flavor::Codex {
                    place(".codex/rules/workflow.rules", CODEX_RULE)?;
                }
                output::json(&hooks)
            }
            Self::Adopt { decision } => {
                let revision = ops.adopt(decision.as_deref())?;
                format.print(&revision, || format!("adopted the charter at {revision:.12}\n"))
            }
            Self::Boot { hook } => {
                let text = match hook {
                    true => ops.hook(&super::decide::value("the hook's input", "@-")?)?,
                    false => ops.boot()?,
                };
                format.print(&text, || harmless(&text))
            }
            Self::Doctor => {
                let alerts = ops.doctor()?;
                let describe = |it: &ops::Alert| {
                    let who = format!("for {}, measured at {}", it.owner, it.measured_at);
                    format!("{}\n    {}\n", line(&it.to_string(), 2000), line(&who, 200))
                };
                format.print(&alerts, || match alerts.is_empty() {
                    true => "no alerts\n".into(),
                    false => alerts.iter().map(describe).collect(),
                })?;
                Ok(if alerts.is_empty() { Exit::Done } else { Exit::Failed })
            }
            Self::Tracks(it) => it.execute(ops, format),
            Self::Masters(it) => it.execute(ops, format),
            Self::Knowledge(it) => it.execute(ops, format),
            Self::Dispatch(_) => unreachable!("it is not a blocking command"),
        }
    }
}
