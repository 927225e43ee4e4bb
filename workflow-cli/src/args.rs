//! The command line. Each command's own options are beside its code.

use crate::commands::Command;
use clap::{CommandFactory, FromArgMatches, Parser, error::ErrorKind};
use std::{ffi::OsString, fmt::Write, path::Path};
use workflow_runtime::{Plan, RuntimeId, Sqlite, Workflow};

/// Runs, resumes and steers durable workflows
#[derive(Parser)]
#[command(after_help = "Exit codes: 0 completed, 1 failed or stopped, 2 usage, \
                        3 waiting for a person or a message, 130 interrupted")]
pub(crate) struct Args {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub place: Place,
}

/// Whose runs a command is about.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Where runs are kept")]
pub(crate) struct Place {
    /// The store: a SQLite file, or a postgres:// URL
    #[arg(long, global = true, value_name = "PATH|URL", default_value = Sqlite::DEFAULT_PATH)]
    #[arg(env = "WORKFLOW_STORE", hide_env_values = true)]
    pub store: std::path::PathBuf,
    /// The agent runtime that the runs belong to
    #[arg(long, global = true, value_name = "ID", default_value_t)]
    pub runtime: RuntimeId,
    /// Let agents and their commands do all that you can
    #[arg(long, global = true, help_heading = "Options", hide = !cfg!(feature = "models"))]
    pub no_sandbox: bool,
}

/// The path that the process was started by.
pub(crate) fn program() -> String {
    std::env::args_os().next().map_or("workflow".into(), |it| it.to_string_lossy().into_owned())
}

pub(crate) fn definition(workflows: &[Workflow]) -> clap::Command {
    let program = program();
    let name = Path::new(&program).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let listed = listing(workflows);
    let command = Args::command().name(name).mut_subcommand("run", |run| run.after_help(&listed));
    let codes = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    command.after_help(format!("{listed}\n{codes}").trim().to_owned())
}

pub(crate) fn parse(
    workflows: &[Workflow],
    version: Option<&'static str>,
    words: Vec<OsString>,
) -> Result<Args, clap::Error> {
    let line = || [program().into()].into_iter().chain(words.iter().cloned());
    let matches =
        definition(workflows).version(version).try_get_matches_from(line()).or_else(|error| {
            let mut after_run = words.iter().skip_while(|word| *word != "run").skip(1);
            let named = after_run.find_map(|word| workflows.iter().find(|it| word == it.name()));
            match named.and_then(Workflow::plan) {
                Some(plan) if error.kind() == ErrorKind::DisplayHelp => {
                    let describe =
                        |run: clap::Command| run.about(description(plan)).after_help(None);
                    definition(workflows)
                        .mut_subcommand("run", describe)
                        .try_get_matches_from(line())
                }
                _ => Err(error),
            }
        })?;
    Args::from_arg_matches(&matches)
}

/// Whether the line asks for help or the version, or its first word after any global options is a command.
pub(crate) fn names_command(version: Option<&'static str>, words: &[OsString]) -> bool {
    let line = [OsString::new()].into_iter().chain(words.iter().cloned());
    let matches = Args::command().version(version).ignore_errors(true).try_get_matches_from(line);
    !words.is_empty() && matches.map_or(true, |matches| matches.subcommand().is_some())
}

fn listing(workflows: &[Workflow]) -> String {
    let width = workflows.iter().map(|it| it.name().chars().count()).max().unwrap_or(0);
    let mut text = String::from(if workflows.is_empty() { "" } else { "Workflows:\n" });
    for workflow in workflows {
        let about = workflow.plan().and_then(|plan| plan.doc.trim().lines().next());
        let line = format!("  {:width$}  {}", workflow.name(), about.unwrap_or_default());
        let _ = writeln!(text, "{}", line.trim_end());
    }
    text
}

/// A workflow's doc comment and parameters.
pub(crate) fn description(plan: &Plan) -> String {
    let mut text = format!("{}\n\n", plan.doc.trim());
    text += match plan.params {
        [] => "It takes no parameters.",
        _ => "Parameters, as the fields of --args:",
    };
    for param in plan.params {
        let _ = write!(text, "\n  {}: {}", param.name, param.ty);
    }
    text.trim_start().into()
}
