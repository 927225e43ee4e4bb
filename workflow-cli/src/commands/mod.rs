//! The commands, and the one place that chooses between them.

mod budget;
#[cfg(feature = "models")]
pub(crate) mod changes;
mod check;
mod closing;
mod decide;
mod detach;
#[cfg(feature = "models")]
mod doctor;
mod drive;
mod follow;
#[cfg(feature = "js")]
mod init;
mod launch;
mod limits;
mod list;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(feature = "harness")]
mod ops;
mod orders;
mod plan;
mod preview;
mod prune;
mod send;
mod show;
mod step;
#[cfg(feature = "temporal")]
mod submit;
#[cfg(feature = "harness")]
pub(crate) mod supervise;
#[cfg(feature = "temporal")]
mod worker;

#[cfg(feature = "models")]
pub(crate) use decide::require_person;
pub(crate) use {closing::wait, limits::Limits};
#[cfg(feature = "ui")]
pub(crate) use {decide::Person, launch::check_tag, step::Detail};

use crate::exit::Outcome;
use crate::{args, output, session::Session};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a workflow and print its result as JSON
    Run(launch::Run),
    /// Go on with a run, replaying the steps that it has finished
    Resume(launch::Resume),
    /// Resume a copy of a run, and leave the original as it is
    Fork(launch::Fork),
    /// Say what this build would do with each unfinished run, and fail if one would wait or halt
    Check(check::Check),
    /// Give the tasks in a file to coding agents, and accept only what is verified
    #[cfg(feature = "harness")]
    Supervise(supervise::Supervise),
    /// Keep a workspace going under a master agent: tracks, roles, handoffs, recovery
    #[cfg(feature = "harness")]
    Ops(ops::Operations),
    /// List runs, newest first
    List(list::List),
    /// Show a run's steps or one step in full, or follow what its agents write
    Show(show::Show),
    /// Stop a run, and return once it has stopped
    Stop(decide::Stop),
    /// List what waits for a person
    Questions(decide::Questions),
    /// Approve the action that a run waits on
    Approve(decide::Approve),
    /// Turn down an action or a question, or say that a step in doubt did not happen
    Reject(decide::Reject),
    /// Answer a question, or give the result of a step in doubt
    Answer(decide::Answer),
    /// Print what a run's isolated steps or supervised tasks have changed, as a patch
    #[cfg(feature = "models")]
    Diff(changes::Diff),
    /// Merge those changes into what is checked out
    #[cfg(feature = "models")]
    Merge(changes::Merge),
    /// Send a supervised task back to its worker
    #[cfg(feature = "harness")]
    RequestChanges(decide::RequestChanges),
    /// Queue a message for a run to receive
    Send(send::Send),
    /// List the budgets that runs share, or set the caps of one
    Budget(budget::Budgets),
    /// Print a workflow's steps without running it
    Plan(plan::Draw),
    /// Set this project up for scripts: an example, the editor's types and the MCP server
    #[cfg(feature = "js")]
    Init,
    /// Try a model with your key, for a few cents, and say what works
    #[cfg(feature = "models")]
    Doctor(doctor::Doctor),
    /// Delete finished runs
    Prune(prune::Prune),
    /// Serve the inspector: a page that shows and steers runs
    #[cfg(feature = "ui")]
    Ui(crate::ui::Ui),
    /// Host the store's runs, with an HTTP API and the inspector
    #[cfg(feature = "ui")]
    Serve(crate::ui::Serve),
    /// Let a coding agent start and follow runs, as a Model Context Protocol server on stdio
    #[cfg(feature = "mcp")]
    Mcp(mcp::Mcp),
    /// Hand a run to the workers, now or on a schedule
    #[cfg(feature = "temporal")]
    Submit(submit::Submit),
    /// Host submitted runs and execute their agent calls
    #[cfg(feature = "temporal")]
    Worker(worker::Worker),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

pub(crate) async fn dispatch(session: &mut Session, command: Command) -> Outcome {
    match command {
        Command::Run(it) => it.execute(session).await,
        Command::Resume(it) => it.execute(session).await,
        Command::Fork(it) => it.execute(session).await,
        Command::Check(it) => it.execute(session).await,
        #[cfg(feature = "harness")]
        Command::Supervise(it) => it.execute(session).await,
        #[cfg(feature = "harness")]
        Command::Ops(it) => it.execute(session).await,
        Command::List(it) => it.execute(session).await,
        Command::Show(it) => it.execute(session).await,
        Command::Prune(it) => it.execute(session).await,
        Command::Stop(it) => it.execute(session).await,
        Command::Questions(it) => it.execute(session).await,
        Command::Approve(it) => it.execute(session).await,
        Command::Reject(it) => it.execute(session).await,
        Command::Answer(it) => it.execute(session).await,
        #[cfg(feature = "models")]
        Command::Diff(it) => it.execute(session).await,
        #[cfg(feature = "models")]
        Command::Merge(it) => it.execute(session).await,
        #[cfg(feature = "harness")]
        Command::RequestChanges(it) => it.execute(session).await,
        Command::Budget(it) => it.execute(session).await,
        Command::Send(it) => it.execute(session).await,
        #[cfg(feature = "models")]
        Command::Doctor(it) => it.execute(session).await,
        Command::Plan(it) => it.execute(session),
        #[cfg(feature = "js")]
        Command::Init => init::execute(&session.hints),
        #[cfg(feature = "ui")]
        Command::Ui(it) => it.execute(session).await,
        #[cfg(feature = "ui")]
        Command::Serve(it) => it.execute(session).await,
        #[cfg(feature = "mcp")]
        Command::Mcp(it) => it.execute(session).await,
        #[cfg(feature = "temporal")]
        Command::Submit(it) => it.execute(session).await,
        #[cfg(feature = "temporal")]
        Command::Worker(it) => it.execute(session).await,
        Command::Completions { shell } => {
            let (mut command, mut script) = (args::definition(session.workflows()), Vec::new());
            let name = command.get_name().to_owned();
            clap_complete::generate(shell, &mut command, name, &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
    }
}

/// The option of every command that reports.
#[derive(clap::Args)]
pub(crate) struct Format {
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl Format {
    fn print(&self, value: &impl serde::Serialize, text: impl FnOnce() -> String) -> Outcome {
        if self.json { output::json(value) } else { output::print(&text()) }
    }
}
