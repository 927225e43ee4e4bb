//! Plays a case's episodes, each as a process of its own, and then lets the run come to its end.

use super::case::*;
use super::interpret::{compile, outcome};
use super::notes::{Notes, Process};
use super::person;
use super::steps::QUOTE;
use super::world::Shared;
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;
use std::{panic::AssertUnwindSafe, time::Duration};
use tokio::time::{sleep, timeout};
use workflow_runtime::prelude::*;
use workflow_runtime::{Event, RunError, RunFilter, RunInfo, RunState, Workflow};

/// Processes that a run gets to come to its end once nothing cuts it short any more.
const LAST_PROCESSES: usize = 150;

const FIRST: &str = "run";

struct Player<'c> {
    case: &'c Case,
    world: Shared,
    store: Memory,
    program: Vec<Statement>,
    edition: u32,
    /// The id of the run that is gone on with.
    run: String,
    cap: u64,
}

pub fn play(case: &Case) -> Notes {
    let mut player = Player {
        case,
        world: Shared::default(),
        store: Memory::new(),
        program: case.program.clone(),
        edition: 0,
        run: FIRST.into(),
        cap: case.cap.map_or(0, |(Cap::Agents(cap) | Cap::Tokens(cap))| cap),
    };
    player.world.lock().dice = case.dice;
    player.world.lock().failures = case.failures;
    case.episodes.iter().for_each(|episode| _ = player.episode(episode));

    let calm = Episode { decided: 100, attended: true, raise: 10_000, ..Episode::default() };
    let accepted = |notes: &Notes| notes.rulings.iter().filter(|it| it.accepted).count();
    let mut idle = 0;
    for number in 0.. {
        let rulings = accepted(&player.world.lock().notes);
        if player.episode(&calm) != Some(ErrorKind::Waiting) {
            break;
        }
        let mut world = player.world.lock();
        idle = if accepted(&world.notes) == rulings { idle + 1 } else { 0 };
        if number == LAST_PROCESSES || (idle == 2 && world.process().open_questions == 0) {
            world.fault("the run ends", "it never stops waiting");
        } else if idle == 2 {
            break;
        }
    }
    player.episode(&Episode { start: Start::SameId, ..Episode::default() });
    std::mem::take(&mut player.world.lock().notes)
}

fn has_returned(run: &RunInfo) -> bool {
    let is_fatal = run.summary.error.as_ref().is_some_and(|it| it.kind().is_run_fatal());
    run.state == RunState::Completed || (run.state == RunState::Failed && !is_fatal)
}

impl Player<'_> {
    /// Gives the kind of the error that the process ended with.
    fn episode(&mut self, episode: &Episode) -> Option<ErrorKind> {
        if !self.world.lock().notes.faults.is_empty() {
            return None;
        }
        let before = self.program.clone();
        episode.edits.iter().for_each(|edit| _ = edit.apply(&mut self.program));
        self.edition += u32::from(before != self.program);
        self.cap += episode.raise;

        let mut tokio = tokio::runtime::Builder::new_current_thread();
        tokio.enable_time().start_paused(true).build().expect("a runtime").block_on(async {
            let process = AssertUnwindSafe(self.process(episode)).catch_unwind();
            match timeout(Duration::from_secs(600), process).await {
                Ok(Ok(())) => {}
                Ok(Err(_)) => self.world.lock().fault("the runtime does not panic", "it did"),
                Err(_) => self.world.lock().fault("the run ends", "it neither ends nor waits"),
            }
            // Dropping the runtime must not give the process a last word.
            self.world.lock().end_process();
        });
        self.world.lock().process().result.as_ref()?.as_ref().err().map(|error| error.0)
    }

    /// A runner that is no part of the case, and only looks.
    fn onlooker(&self) -> Runner {
        Runner::builder().store(self.store.clone()).build().expect("a runner")
    }

    async fn process(&mut self, episode: &Episode) {
        let before = self.onlooker().status(&self.run).await.ok();
        let after_return = before.as_ref().is_some_and(has_returned);
        let start = self.start(episode, before.as_ref());
        let damaged = episode.damage.and_then(|choice| self.world.lock().damage(choice));
        // The first run has the number 1. A fork has a copy, which the damage does not reach.
        let damaged = damaged == Some(1) && self.run == FIRST && !start.is_fork();
        let edition = self.edition;
        let process = Process { start, damaged, edition, after_return, ..Process::default() };
        self.world.lock().begin_process(episode, self.store.clone(), process);
        let spent = self.world.lock().spent;
        let mut target = self.run.clone();
        if start.is_fork() {
            let mut world = self.world.lock();
            (target, world.spent) = (format!("fork{}", world.notes.processes.len()), (0, 0));
        }

        let (workflow, input) = compile(&self.world, self.case, &self.program);
        let runner = self.runner(episode, workflow.clone());
        let work = async {
            for (number, it) in runner.questions(&self.run).await.iter().flatten().enumerate() {
                self.world.lock().note_question(it);
                self.world.lock().process().open_questions += 1;
                if hash((self.case.dice, it.id, number)) % 100 < episode.decided {
                    person::decide(&runner, &self.world, it).await;
                }
            }
            self.launch(&runner, start, &target, workflow, input).await
        };
        let cut = async {
            let cut = self.world.lock().life.cut.clone();
            cut.notified().await;
            let cut = self.world.lock().process().cut;
            match cut {
                Some(Cut::Stop) => drop(runner.stop(&target).await),
                Some(Cut::Drain) => drop(runner.drain(&target).await),
                Some(Cut::Fault) => {}
                _ => return,
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = cut => {}
            result = work => {
                let text = |value: Value| value.as_str().unwrap_or_default().to_owned();
                let result = outcome(&result.map(text).map_err(RunError::into_inner));
                let mut world = self.world.lock();
                let result = world.is_alive().then_some(result);
                world.process().result = result;
            }
        }
        let after = self.onlooker().status(&target).await.ok();
        // A run in the background may have been woken just now, and then leaving kills it.
        if after.as_ref().is_some_and(|it| it.state.is_owned()) {
            let mut world = self.world.lock();
            let cut = &mut world.process().cut;
            *cut = cut.filter(|cut| *cut == Cut::Fault).or(Some(Cut::Crash));
        }
        self.world.lock().end_process();
        if let Some(after) = &after {
            self.look_at(after).await;
        }
        match start {
            Start::Fork if after.is_some() => self.run = target,
            Start::Fork | Start::ForkAside => self.world.lock().spent = spent,
            _ => {}
        }
    }

    /// The episode's way to start, or the nearest that the run's state allows.
    fn start(&self, episode: &Episode, before: Option<&RunInfo>) -> Start {
        let Some(before) = before else { return Start::SameId };
        let recoverable = matches!(before.state, RunState::Interrupted | RunState::Waiting);
        // Only a resume can give a run other input or another cap.
        let same_input = self.case.edits_in != EditsIn::Input || self.edition == 0;
        match episode.start {
            _ if has_returned(before) && !self.case.revised => Start::SameId,
            Start::SameId | Start::Recover if !same_input => Start::Resume,
            Start::Recover if !recoverable || self.case.cap.is_some() => Start::SameId,
            start => start,
        }
    }

    fn runner(&self, episode: &Episode, workflow: Workflow) -> Runner {
        let world = self.world.clone();
        let (ask, mut asked) = tokio::sync::mpsc::unbounded_channel();
        let builder = Runner::builder().store(world.clone()).executor(world.clone());
        let mut builder = builder.provide(world.clone()).register(workflow);
        builder = builder.on_event(move |_, _, event| match event {
            Event::Emitted { .. } => world.lock().note_emitted(),
            Event::Unreadable { .. } => world.lock().process().saw_damage = true,
            Event::Asked(question) => {
                world.lock().note_question(question);
                drop(ask.send(question.clone()));
            }
            _ => {}
        });
        if let Some(n) = episode.limit {
            builder = builder.concurrency(n).step_concurrency(n);
            builder = builder.max_depth(n as u32).max_branches(n * 2);
        }
        let (world, latency) = (self.world.clone(), episode.latency.map(Duration::from_millis));
        let runner = builder.__simulate(move || world.lock().clock(), latency).expect("a runner");
        if episode.attended {
            let (runner, world) = (runner.clone(), self.world.clone());
            tokio::spawn(async move {
                while let Some(question) = asked.recv().await {
                    sleep(Duration::from_millis(hash(question.id) % 3 * 4)).await;
                    person::decide(&runner, &world, &question).await;
                }
            });
        }
        runner
    }

    async fn launch(
        &self,
        runner: &Runner,
        start: Start,
        target: &str,
        workflow: Workflow,
        input: String,
    ) -> Result<Value, RunError> {
        if matches!(start, Start::KeepChanged | Start::KeepAll) {
            let world = &mut *self.world.lock();
            world.life.trial = Some((world.notes.passes.len(), world.notes.visits.len()));
        }
        let resume = || runner.resume(target).input_json(&input);
        let launch = match start {
            Start::Recover => return self.recover(runner).await,
            Start::SameId => runner.run(workflow.with_json(&input)),
            Start::Resume => resume(),
            Start::RetryFailed => resume().retry_failed(),
            Start::KeepChanged => resume().keep("changed"),
            Start::KeepAll => resume().keep_all(),
            Start::Fork | Start::ForkAside => runner.fork(&self.run).input_json(&input),
        };
        let budget = match self.case.cap {
            Some(Cap::Agents(_)) => Budget::new().agents(self.cap),
            Some(Cap::Tokens(_)) => Budget::new().tokens(self.cap),
            // In place of the guard on runs that have no cap, which `no_cache` calls could trip.
            None => Budget::new().agents(1_000_000),
        };
        launch.id(target).budget(budget).await
    }

    async fn recover(&self, runner: &Runner) -> Result<Value, RunError> {
        // Runs that forks have left behind would be recovered too.
        for other in self.onlooker().list(RunFilter::default()).await? {
            if other.id != self.run {
                self.onlooker().stop(&other.id).await?;
            }
        }
        let handle = runner.recover().await?.pop();
        let handle = handle.ok_or_else(|| RunError::new(ErrorKind::Stopped, "not recovered"))?;
        match handle.settled().await?.state {
            RunState::Waiting | RunState::Pending | RunState::Running => {
                Err(RunError::new(ErrorKind::Waiting, "it waits"))
            }
            _ => handle.await,
        }
    }

    /// Notes what the store says of a run whose process has ended.
    async fn look_at(&self, run: &RunInfo) {
        if has_returned(run) && !self.case.revised {
            let events: Vec<_> = self.onlooker().events(&run.id, 0).collect().await;
            let emitted = events.into_iter().filter_map(|event| match event {
                Ok((_, Event::Emitted { value, .. })) => value.as_str().map(str::to_owned),
                _ => None,
            });
            self.world.lock().notes.published = emitted.collect();
        }
        let mut world = self.world.lock();
        let (real, billed, next) = match self.case.cap {
            Some(Cap::Agents(_)) => (world.spent.0, run.summary.spent.agents, 1),
            Some(Cap::Tokens(_)) => (world.spent.1, run.summary.spent.tokens, QUOTE),
            None => return,
        };
        let notes = &world.notes;
        let process = notes.processes.last().expect("a process has begun");
        // A call that is cut off is billed its whole quote, and a crash leaves the summary behind.
        let is_current = !matches!(process.cut, Some(Cut::Crash | Cut::Fault));
        let is_exact = notes.processes.iter().all(|it| it.cut.is_none())
            && notes.executions.iter().all(|it| it.returned && it.damaged_at.is_none())
            // Whether an agent that goes on counts as a new one is not known here.
            && (next == QUOTE || notes.ledger().all(|(it, by)| !it.went_on && !by.is_given))
            && notes.visits.iter().all(|it| !it.place.raced);
        let ran = notes.passes.last().is_some_and(|it| it.at > process.at);
        let refused = matches!(process.result, Some(Err((ErrorKind::Budget, _))));
        let wrong =
            billed < real || (is_exact && billed != real) || (refused && billed + next <= self.cap);
        if real > self.cap || (is_current && ran && wrong) {
            let detail = format!("{real} spent and {billed} billed under a cap of {}", self.cap);
            world.fault("the budget holds", detail);
        }
    }
}
