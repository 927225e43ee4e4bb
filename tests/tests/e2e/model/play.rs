//! Plays a case's episodes, each as a process of its own, and has the reference judge them.

use super::case::*;
use super::interpret::compile;
use super::reference::Reference;
use super::trace::{Pass, Ruling};
use super::world::{Process, QUOTE, Shared};
use futures_util::FutureExt;
use std::fmt::Write;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};
use workflow_runtime::prelude::*;
use workflow_runtime::{Decision, Event, Question, QuestionKind, RunInfo, RunState};

/// Wakes that a run gets to come to its end once nothing goes wrong any more.
const WAKES: u64 = 8;

#[derive(Default)]
pub struct Player {
    world: Shared,
    store: Memory,
    rulings: Arc<Mutex<Vec<Ruling>>>,
    pub reference: Reference,
    program: Vec<Statement>,
    /// The number of the run: one more for each fork.
    run: u32,
    cap: u64,
    /// Whether a call of this run was cut off, and so may have been charged its whole quote.
    overcharged: bool,
    keys: Vec<String>,
    pub log: String,
}

/// How an episode began and ended.
#[derive(Default)]
struct Course {
    orders: Pass,
    error: Option<ErrorKind>,
    after: Option<RunInfo>,
}

impl Player {
    /// Gives the first broken promise.
    pub fn play(&mut self, case: &Case) -> Result<(), String> {
        self.program = case.program.clone();
        self.cap = case.cap.map_or(0, |(Cap::Agents(cap) | Cap::Tokens(cap))| cap);
        for (number, episode) in case.episodes.iter().enumerate() {
            let _ = writeln!(self.log, "episode {number}");
            self.episode(case, episode)?;
        }
        self.world.lock().calm = true;
        let mut ends = 0;
        for dice in 0..WAKES {
            let _ = writeln!(self.log, "with nothing going wrong");
            let calm =
                Episode { dice, decided: 100, attended: true, raise: 10_000, ..Episode::default() };
            ends += u32::from(self.episode(case, &calm)? != Some(ErrorKind::Waiting));
            if ends == 2 {
                return Ok(());
            }
        }
        Err("hangs: the run never stops asking".into())
    }

    fn episode(&mut self, case: &Case, episode: &Episode) -> Result<Option<ErrorKind>, String> {
        let before = self.program.clone();
        episode.edits.iter().for_each(|edit| _ = edit.apply(&mut self.program));
        self.reference.edition += u32::from(before != self.program);
        let damage = episode.damage.and_then(|choice| self.reference.damage(choice));
        {
            let mut world = self.world.lock();
            world.upheavals += u64::from(before != self.program);
            damage.iter().for_each(|value| _ = writeln!(self.log, "  {value} is damaged"));
            world.damaged.extend(damage);
            (world.episode, world.process) = (episode.clone(), Process::default());
            (world.process.store, world.unreadable) = (Some(self.store.clone()), 0);
        }

        let tokio =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let (world, mut course) = (self.world.clone(), Course::default());
        let ended = tokio.expect("a runtime").block_on(async {
            world.lock().process.started = Some(Instant::now());
            let ended =
                timeout(Duration::from_secs(60), self.process(case, episode, &mut course)).await;
            // Dropping the runtime does not give the process a last word.
            let crashed = world.lock().process.store.is_none();
            world.lock().exit();
            ended.ok().map(|()| crashed)
        });
        let signature = compile(&self.world, case, &self.program).2;
        self.judge(&course, signature, ended.unwrap_or(true))?;
        match ended.ok_or("hangs: the run neither ends nor waits")? {
            true => self.overcharged = true,
            false => self.check_ending(case, &course)?,
        }
        Ok(course.error)
    }

    async fn process(&mut self, case: &Case, episode: &Episode, course: &mut Course) {
        let (world, observer) = (self.world.clone(), self.world.clone());
        let (ask, mut asked) = tokio::sync::mpsc::unbounded_channel();
        let builder =
            Runner::builder().store(world.clone()).executor(world.clone()).provide(world.clone());
        let on_the_spot = Arc::new(OnceLock::<Person>::new());
        let spot = Arc::downgrade(&on_the_spot);
        let builder = builder.on_event(move |_, _, event| {
            observer.lock().observe(event);
            let Event::Asked(question) = event else { return };
            match spot.upgrade().as_deref().and_then(OnceLock::get) {
                Some(person) => _ = person.decide(question).now_or_never(),
                None => drop(ask.send(question.clone())),
            }
        });
        let builder = match episode.limit {
            Some(n) => {
                builder.concurrency(n).step_concurrency(n).max_depth(n as u32).max_branches(n * 2)
            }
            None => builder,
        };
        let latency = episode.slow_store.then(|| Duration::from_millis(episode.dice % 7));
        let runner = builder.__simulate(move || world.lock().clock(), latency).expect("a runner");
        let person = Person {
            runner: runner.clone(),
            world: self.world.clone(),
            rulings: self.rulings.clone(),
        };

        let id = self.run.to_string();
        let Ok(before) = self.outside(&id) else { return };
        for question in runner.questions(&id).await.unwrap_or_default() {
            if hash((episode.dice, &question.key)) % 100 < episode.decided {
                person.decide(&question).await;
            }
        }
        // Deciding on the spot spares a wake for each question, but needs a store that never waits.
        if episode.attended && !episode.slow_store {
            on_the_spot.get_or_init(|| person);
        } else if episode.attended {
            tokio::spawn(async move {
                // A `no_cache` step can change the question on every wake, so patience must end.
                for _ in 0..12 {
                    let Some(question) = asked.recv().await else { return };
                    sleep(Duration::from_millis(hash(&question.key) % 3 * 4)).await;
                    person.decide(&question).await;
                }
            });
        }

        let (workflow, input, _) = compile(&self.world, case, &self.program);
        let fork = episode.fork && before.is_some();
        let target = (self.run + u32::from(fork)).to_string();
        let mut launch = match before {
            None => runner.run(workflow.with_json(input)),
            Some(_) if fork => runner.fork(&id).workflow(workflow).input_json(input),
            Some(_) => runner.resume(&id).workflow(workflow).input_json(input),
        }
        .id(&target);
        self.cap += episode.raise;
        launch = launch.budget(match case.cap {
            Some(Cap::Agents(_)) => Budget::new().agents(self.cap),
            Some(Cap::Tokens(_)) => Budget::new().tokens(self.cap),
            None => Budget::new(),
        });
        let orders = &mut course.orders;
        orders.woke =
            before == Some(RunState::Waiting) && episode.order != Some(Order::RetryFailed);
        let key = |n: usize| self.keys.get(n % self.keys.len().max(1)).cloned();
        let around = |key: String| Some(key.rsplit_once('/')?.0.to_owned());
        match episode.order {
            Some(Order::Redo(n)) => orders.redo = key(n),
            Some(Order::RedoAround(n)) => orders.redo = key(n).and_then(around),
            Some(Order::Keep(n)) => orders.keep = key(n),
            Some(Order::RedoAll) => (launch, orders.redo_all) = (launch.redo_all(), true),
            Some(Order::KeepAll) => {
                (launch, orders.keep) = (launch.keep_all(), Some(String::new()))
            }
            Some(Order::RetryFailed) => launch = launch.retry_failed(),
            None => {}
        }
        launch = orders.redo.iter().fold(launch, |launch, key| launch.redo(key));
        launch =
            orders.keep.iter().filter(|it| !it.is_empty()).fold(launch, |it, key| it.keep(key));

        let spent = {
            let mut world = self.world.lock();
            world.process.moments = Some(0);
            world.upheavals += u64::from(orders.redo.is_some());
            let spent = (world.agents, world.tokens);
            if fork {
                (world.agents, world.tokens) = (0, 0);
            }
            spent
        };
        let cut = async {
            let cut = self.world.lock().process.cut.clone();
            cut.notified().await;
            match episode.cut {
                Some(Cut::Stop(_)) => drop(runner.stop(&target).await),
                Some(Cut::Drain(_)) => drop(runner.drain(&target).await),
                _ => return,
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = cut => {}
            result = launch.into_future() => course.error = result.err().map(|it| it.into_inner().kind()),
        }
        if fork && self.outside(&target).is_ok_and(|it| it.is_some()) {
            self.run += 1;
            self.reference.fork();
        } else if fork {
            let mut world = self.world.lock();
            (world.agents, world.tokens) = spent;
        }
        course.after = runner.status(&target).await.ok();
        if course.error == Some(ErrorKind::Waiting) && !episode.attended {
            let lacks = runner.questions(&target).await.is_ok_and(|it| it.is_empty());
            self.world.lock().faults.extend(lacks.then(|| "hangs: it waits for nobody".into()));
        }
    }

    /// A run's state as another process reads it.
    fn outside(&self, id: &str) -> Result<Option<RunState>> {
        use workflow_runtime::store::{RunQuery, Store};
        let query = RunQuery { id: Some(id.into()), ..RunQuery::default() };
        Ok(self.store.runs(&query)?.pop().map(|row| row.state))
    }

    fn judge(&mut self, course: &Course, signature: u64, crashed: bool) -> Result<(), String> {
        let mut world = self.world.lock();
        let (passes, orders) = (std::mem::take(&mut world.passes), &course.orders);
        let mut rulings = std::mem::take(&mut *self.rulings.lock().unwrap());
        for Ruling { by, decision, key, .. } in &rulings {
            let _ = writeln!(self.log, "  {by} says {decision:?} at {key}");
        }
        let ends: Vec<_> = passes.iter().skip(1).map(|it| it.began).chain([u64::MAX]).collect();
        let count = passes.len();
        // The order may be stored although the process died before the workflow began.
        if let (0, Some(key)) = (count, &orders.redo) {
            self.reference.order_redo(key, false);
        }
        for (number, pass) in passes.into_iter().enumerate() {
            let ending = course.error.is_some_and(ErrorKind::is_run_fatal);
            let faulted = world.process.store_failed;
            let whole = !faulted && (number + 1 < count || !(crashed || ending));
            let pass = match number {
                0 => Pass {
                    faulted,
                    redo: orders.redo.clone(),
                    keep: orders.keep.clone(),
                    redo_all: orders.redo_all,
                    woke: orders.woke,
                    whole,
                    ..pass
                },
                _ => Pass { faulted, woke: true, whole, ..pass },
            };
            let (redo, keep, woke) = (&pass.redo, &pass.keep, pass.woke);
            let _ =
                writeln!(self.log, "  pass: woke={woke} whole={whole} redo={redo:?} keep={keep:?}");
            pass.visits.iter().for_each(|visit| _ = writeln!(self.log, "    {visit}"));
            self.overcharged |= pass
                .visits
                .iter()
                .any(|it| it.agent && it.execution.is_some() && it.produced.is_none());
            self.overcharged |= !whole;
            let stored =
                pass.visits.iter().filter(|it| it.executed.is_some() && it.outcome.is_some());
            self.keys.extend(stored.map(|it| it.place.key.clone()));
            if let Some(fault) = world.faults.first() {
                return Err(fault.clone());
            }
            if world.unreadable < world.damaged.len() {
                return Err("6: a damaged entry was not reported".into());
            }
            let heard = rulings.extract_if(.., |it| it.at < ends[number]);
            heard.for_each(|ruling| self.reference.hear(ruling));
            self.reference.judge(pass, signature)?;
        }
        rulings.into_iter().for_each(|ruling| self.reference.hear(ruling));
        let _ = writeln!(
            self.log,
            "  {}",
            if crashed { "crashed".into() } else { format!("error: {:?}", course.error) }
        );
        Ok(())
    }

    fn check_ending(&self, case: &Case, course: &Course) -> Result<(), String> {
        use ErrorKind::*;
        let world = self.world.lock();
        let expected = match course.error {
            error if world.process.store_failed => error == Some(Store),
            None | Some(Failed | Panicked | Timeout | Truncated | Rejected | Waiting) => true,
            Some(Stopped | Interrupted) => world.process.was_cut,
            Some(Budget) => case.cap.is_some(),
            // A key that an edit has emptied can no longer be named.
            Some(NotFound) => self.reference.edition > 0 || !world.damaged.is_empty(),
            Some(_) => false,
        };
        if !expected {
            return Err(format!("6: the run should not end with {:?}", course.error));
        }
        let Some(after) = course.after.as_ref().filter(|_| !world.process.store_failed) else {
            return Ok(());
        };
        let (real, billed, next) = match case.cap {
            Some(Cap::Agents(_)) => (world.agents, after.summary.spent.agents, 1),
            Some(Cap::Tokens(_)) => (world.tokens, after.summary.spent.tokens, QUOTE),
            None => return Ok(()),
        };
        let exact = !self.overcharged && world.damaged.is_empty();
        let early = course.error == Some(Budget) && billed + next <= self.cap;
        if real > self.cap || billed < real || (exact && billed != real) || early {
            let cap = self.cap;
            return Err(format!("budget: {real} spent and {billed} billed under a cap of {cap}"));
        }
        Ok(())
    }
}

struct Person {
    runner: Runner,
    world: Shared,
    rulings: Arc<Mutex<Vec<Ruling>>>,
}

impl Person {
    async fn decide(&self, question: &Question) {
        let dice = hash((self.world.lock().episode.dice, &question.key, 0));
        let by = self.world.lock().token('d', dice / 8);
        let decision = match (&question.kind, dice % 6) {
            (QuestionKind::Approval { .. } | QuestionKind::Answer { .. }, 0) => {
                Decision::Reject(String::new())
            }
            (QuestionKind::Approval { .. }, _) => Decision::Approve,
            (QuestionKind::Rerun { .. } | QuestionKind::InDoubt { .. }, 0..3) => Decision::Redo,
            (QuestionKind::Rerun { .. }, _) => Decision::Keep,
            _ => Decision::Answer(by.as_str().into()),
        };
        // Noted first, because it may be stored although the process dies before it hears so.
        let (key, kind) = (question.key.clone(), question.kind.clone());
        let at = self.world.lock().moment;
        let ruling = Ruling { at, key, question: kind, decision: decision.clone(), by: by.clone() };
        self.rulings.lock().unwrap().push(ruling);
        let _ = self.runner.decide(question, decision, &by).await;
    }
}
