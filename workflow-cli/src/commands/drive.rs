//! Sees a run through: shows its progress, heeds Ctrl-C, and puts its questions to a person.

use super::closing;
use crate::exit::{Exit, Failure, Outcome};
use crate::progress::{Progress, Prompt};
use crate::{hint::Hints, output, signals::Signals};
use serde_json::{Value, value::RawValue};
use std::time::Duration;
use tokio::time::{MissedTickBehavior, interval};
use workflow_runtime::{ErrorKind, Launch, RunError, RunInfo, Runner, Workflow};

const TICK: Duration = Duration::from_millis(100);

/// The result as the workflow wrote it, with its fields in order and its numbers exact.
type Ended = Result<Box<RawValue>, RunError>;

pub(super) struct Drive<'a> {
    pub hints: &'a Hints,
    pub runner: Runner,
    pub workflow: Workflow,
    pub progress: Progress,
    /// Who decides what is asked on the terminal, if anyone may.
    pub person: Option<String>,
}

impl Drive<'_> {
    pub async fn run(mut self, launch: Launch<Value>) -> Outcome {
        let mut signals = Signals::listen()?;
        let ended = self.attend(launch, &mut signals).await;
        self.progress.finish();
        // A handler cannot be removed, and a full pipe or a slow executor may yet hold things up.
        tokio::spawn(async move {
            signals.next().await;
            std::process::exit(Exit::Interrupted as i32)
        });
        let ended = ended?;
        if let Err(error) = self.runner.shutdown(Duration::ZERO).await {
            output::note(format_args!("warning: {}", crate::text::line(&error.to_string(), 1000)));
        }
        let printed = ended.as_ref().map_or(Ok(Exit::Done), |json| output::json_text(json.get()));
        let Some(id) = self.progress.run_id() else {
            // It never began, so there is nothing to sum up.
            return ended.map_err(Failure::from).and(printed);
        };
        let error = ended.as_ref().err().cloned();
        let exit = closing::report(&self.runner, self.hints, &self.progress, &id, error).await;
        printed.and(self.close(&id, ended.as_deref().ok(), exit?).await)
    }

    /// Prints what the run has returned, which is all that starting its id again gives.
    pub async fn recall(self, launch: Launch<Value>, run: &RunInfo) -> Outcome {
        // This tells a refusal, as of other input, from the workflow's own error.
        let error = launch.dry_run().await?.error;
        let result: Option<Box<RawValue>> = match error {
            None => Some(self.runner.output(&run.id).await?),
            Some(_) => None,
        };
        let printed = result.as_ref().map_or(Ok(Exit::Done), |json| output::json_text(json.get()));
        let exit = closing::recall(&self.runner, self.hints, run, error).await;
        printed.and(self.close(&run.id, result.as_deref(), exit).await)
    }

    #[cfg_attr(not(feature = "harness"), allow(unused_variables))]
    async fn close(&self, id: &str, result: Option<&RawValue>, exit: Exit) -> Outcome {
        #[cfg(feature = "harness")]
        if super::supervise::is_supervise(&self.workflow) {
            return super::supervise::close(&self.runner, id, result.map(RawValue::get), exit)
                .await;
        }
        Ok(exit)
    }

    async fn attend(&mut self, launch: Launch<Value>, signals: &mut Signals) -> Outcome<Ended> {
        // In a task of its own, so that a step which blocks its thread cannot block Ctrl-C.
        let spawn = |launch: Launch<Value>| tokio::spawn(launch.output().into_future());
        let mut interrupts = 0;
        let mut prompt = self.person.take().map(Prompt::new);
        let mut attempt = spawn(launch);
        // Set while the run has ended its attempt and waits for the person at this terminal.
        let mut waiting: Option<RunError> = None;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                ended = &mut attempt, if waiting.is_none() => match ended.map_err(Failure::failed)? {
                    Err(error) if error.kind() == ErrorKind::Waiting => waiting = Some(error),
                    ended => return Ok(ended),
                },
                () = signals.next() => {
                    (prompt, interrupts) = (None, interrupts + 1);
                    if waiting.is_none() {
                        self.interrupt(interrupts)?;
                    }
                }
                _ = ticks.tick() => {}
            }

            let id = self.progress.run_id();
            if let Some(id) = &id {
                self.progress.refresh(&self.runner, id).await;
                if waiting.is_none() {
                    self.progress.explain_wait(&self.runner, id).await;
                }
            }
            let mut news = false;
            if let Some((prompt, id)) = prompt.as_mut().zip(id.as_deref()) {
                news = prompt.tend(&self.runner, id, &self.progress, waiting.is_some()).await;
            }
            let asking = prompt.as_ref().and_then(Prompt::line);
            match (waiting.take(), id) {
                (Some(_), Some(id)) if news => {
                    self.progress.forget_run();
                    attempt = spawn(self.runner.resume(id).workflow(self.workflow.clone()));
                }
                (Some(error), _) if asking.is_none() => return Ok(Err(error)),
                (error, _) => waiting = error,
            }
            self.progress.draw(asking.as_deref());
        }
    }

    fn interrupt(&self, times: u32) -> Outcome<()> {
        let (grace, line) = match times {
            1 => (Duration::MAX, "Finishing the steps in flight. Ctrl-C again cancels them."),
            2 => (Duration::ZERO, "Cancelling the steps in flight. Ctrl-C again quits at once."),
            _ => {
                let next =
                    self.progress.run_id().map(|id| self.hints.command("resume", &[&id], ""));
                let next = next.map(|next| format!("; to go on: {next}")).unwrap_or_default();
                return Err(RunError::new(ErrorKind::Interrupted, format!("quit{next}")).into());
            }
        };
        self.progress.say(line);
        let runner = self.runner.clone();
        tokio::spawn(async move { runner.shutdown(grace).await });
        Ok(())
    }
}
