//! What a person tells a stored run as it goes on: what to redo or keep, and what has moved.

use super::decide::require_person;
use crate::exit::{Failure, Outcome};
use crate::hint::quote;
use crate::session::Session;
use crate::text::{count, line, listed};
use crate::tree::{agent_around, call_numbers};
use crate::{advice, output};
use std::path::PathBuf;
use workflow_runtime::{Key, Launch, RetriedBy, Runner};

/// What `--redo` takes besides keys.
const WORDS: [&str; 3] = ["all", "changed", "failed"];

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Going on with a stored run")]
pub(super) struct Orders {
    /// Execute again the steps at or under KEY, agents from their first turn; or those that have `changed`, the `failed` ones even
    /// if an effect rests on them, or `all` that wait to be told
    #[arg(long, value_name = "KEY|changed|failed|all")]
    redo: Vec<String>,
    /// Go on with the earlier result of the steps at or under KEY, of those whose goal or arguments
    /// have `changed`, or of `all` that wait to be told
    #[arg(long, value_name = "KEY|changed|all")]
    keep: Vec<String>,
    /// Retry every failure on which no effect rests, handled or not, whatever the run's state
    #[arg(long)]
    retry_failed: bool,
    /// The run's directory has moved here
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// The run's workflow has moved to this Cargo package
    #[arg(long, value_name = "NAME")]
    package: Option<String>,
}

impl Orders {
    /// Whether they ask for more than the stored result of a run that has returned.
    pub fn revisit(&self) -> bool {
        self.retry_failed || !(self.redo.is_empty() && self.keep.is_empty())
    }

    /// Refuses those that hold for one attempt only, and so would never reach a worker.
    #[cfg(feature = "temporal")]
    pub fn check_stored(&self) -> Outcome<()> {
        let redoes_many = self.redo.iter().any(|key| key == "all" || key == "changed");
        match redoes_many || !self.keep.is_empty() || self.cwd.is_some() {
            true => Err(Failure::usage(
                "workers cannot be given --keep, --cwd, --redo all or --redo changed; use `resume`",
            )),
            false => Ok(()),
        }
    }

    /// Takes them as being about the stored run `id`.
    pub fn address(&mut self, session: &Session, id: &str) -> Outcome<()> {
        if self.cwd.is_some() || self.package.is_some() {
            require_person()?;
        }
        for key in self.redo.iter_mut().chain(&mut self.keep) {
            require_person()?;
            *key = session.key(id, key).into();
        }
        Ok(())
    }

    /// Names the effects that rest on what is to be redone, since nothing takes them back, and the
    /// agents that lose their turns. Refuses a tool call that is not in question.
    pub async fn warn(&self, runner: &Runner, id: &str) -> Outcome<()> {
        let keys = self.redo.iter().filter(|key| !WORDS.contains(&key.as_str()));
        let mut keys = Vec::from_iter(keys.cloned());
        for key in keys.iter().filter(|key| call_numbers(key).is_some()) {
            if !runner.questions(id).await?.iter().any(|it| Key::new(&it.key).is_under(key)) {
                let (call, agent) = (line(key, 200), quote(agent_around(key).unwrap_or_default()));
                return Err(Failure::usage(format_args!(
                    "{call} is a tool call, which can be redone only while the run asks about it; \
                     resume without --redo to go on, or start its agent over with --redo {agent}"
                )));
            }
        }
        if !keys.is_empty() {
            let agents = advice::started_over(runner, id, &keys).await?;
            let lines = agents.iter().map(|it| {
                let label = line(it.label.as_deref().unwrap_or_default(), 60);
                format!("{} {label}, after {}", it.key, count(it.turns.into(), "turn"))
            });
            output::progress(&listed("These agents start over, and may repeat tool calls", lines));
        }
        if self.redo.iter().any(|key| key == "failed") {
            let failures = runner.failures(id).await?.into_iter();
            let redone = failures.filter(|it| it.retried_by == RetriedBy::RedoFailed);
            keys.extend(redone.map(|it| it.step.key.to_string()));
        }
        if !keys.is_empty() {
            let effects = runner.effects_resting_on(id, &keys).await?;
            let lines = effects.iter().map(|it| format!("{} {}", it.key, line(&it.label, 60)));
            let title = "These effects rested on what is redone, and are not taken back";
            output::progress(&listed(title, lines));
        }
        Ok(())
    }

    pub fn give<T>(self, mut launch: Launch<T>) -> Launch<T> {
        launch = self.redo.into_iter().fold(launch, Launch::redo);
        launch = self.keep.into_iter().fold(launch, Launch::keep);
        launch = self.package.into_iter().fold(launch, Launch::package);
        if self.retry_failed { launch.retry_failed() } else { launch }
    }
}
