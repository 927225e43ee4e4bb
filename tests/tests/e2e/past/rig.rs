//! Makes attempts at a run, each in a runner of its own as a new process would, and says in a line
//! what each did.

use super::world::World;
use futures_util::{FutureExt, StreamExt, future::LocalBoxFuture};
use serde_json::Value;
use std::time::{Duration, SystemTime};
use tokio::time::{Instant, sleep};
use workflow_runtime::prelude::*;
use workflow_runtime::{
    Decision, Event, Launch, Question, QuestionKind, Recover, RunError, RunFilter, RunInfo,
    RunnerBuilder, Workflow,
};

pub type Code = Workflow<()>;

/// A store and a world, to which it dereferences. Unless a test names another, the run is `r`.
pub struct Rig {
    world: World,
    open: Box<dyn Fn() -> RunnerBuilder>,
    began: (SystemTime, Instant),
}

impl std::ops::Deref for Rig {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Rig {
    /// One in memory, with a [plan](World::plan) of faults.
    pub fn new(faults: &str) -> Self {
        let store = Memory::new();
        let rig = Self::on(move || Runner::builder().store(store.clone()));
        rig.plan(faults);
        rig
    }

    pub fn on(open: impl Fn() -> RunnerBuilder + 'static) -> Self {
        let began = (SystemTime::now(), Instant::now());
        Self { world: World::default(), open: Box::new(open), began }
    }

    /// A new process, whose wall clock follows Tokio's.
    pub fn process(&self, setup: impl FnOnce(RunnerBuilder) -> RunnerBuilder) -> Runner {
        let builder = (self.open)().executor(self.world.clone()).provide(self.world.clone());
        let (time, instant) = self.began;
        setup(builder).__simulate(move || time + instant.elapsed(), None).unwrap()
    }

    pub fn runner(&self, code: &Code) -> Runner {
        self.process(|it| it.register(code.clone()))
    }

    /// A process with no workflows, to look and to decide.
    pub fn desk(&self) -> Runner {
        self.process(|it| it)
    }

    pub fn attempt(&self, launch: Launch<()>) -> Attempt<'_> {
        Attempt { rig: self, launch, id: None }
    }

    pub fn start(&self, code: &Code) -> Attempt<'_> {
        self.start_with(code, serde_json::json!({}))
    }

    pub fn start_with(&self, code: &Code, input: Value) -> Attempt<'_> {
        self.attempt(self.runner(code).run(code.with_json(input.to_string()))).id("r")
    }

    pub fn resume(&self, code: &Code) -> Attempt<'_> {
        self.attempt(self.runner(code).resume("r").output()).id("r")
    }

    /// Forks `r` as `id`.
    pub fn fork(&self, code: &Code, id: &str) -> Attempt<'_> {
        self.attempt(self.runner(code).fork("r").output()).id(id)
    }

    pub async fn recover(&self, code: &Code) -> String {
        self.recover_with(code, |it| it).await
    }

    /// The line has each different ending once, and none if no run was taken up.
    pub async fn recover_with(&self, code: &Code, options: fn(Recover) -> Recover) -> String {
        let (runner, mut endings) = (self.runner(code), Vec::new());
        for run in options(runner.recover()).await.unwrap() {
            let info = run.settled().await.unwrap();
            endings.push(match run.into_future().now_or_never() {
                Some(result) => ending(result.map(drop)),
                None => self.waits(&info.id).await,
            });
        }
        runner.shutdown(Duration::ZERO).await.unwrap();
        endings.dedup();
        self.line(&endings.join(", "))
    }

    pub async fn question(&self) -> Question {
        self.desk().question("r", None).await.unwrap()
    }

    /// Decides the only question of `r`, as Ann.
    pub async fn decide(&self, decision: Decision) {
        self.desk().decide(&self.question().await, decision, "ann").await.unwrap();
    }

    pub async fn approve(&self) {
        self.decide(Decision::Approve).await;
    }

    pub async fn answer(&self, answer: impl Serialize) {
        self.decide(Decision::Answer(serde_json::to_value(answer).unwrap())).await;
    }

    pub async fn status(&self) -> RunInfo {
        self.desk().status("r").await.unwrap()
    }

    pub async fn events(&self) -> Vec<Event> {
        self.desk().events_so_far("r", 0).map(|it| it.unwrap().1).collect().await
    }

    /// All that `r` has ever emitted.
    pub async fn emitted(&self) -> Vec<Value> {
        let value = |it| if let Event::Emitted { value, .. } = it { Some(value) } else { None };
        self.events().await.into_iter().filter_map(value).collect()
    }

    async fn waits(&self, id: &str) -> String {
        let questions = self.desk().questions(id).await.unwrap();
        let kinds = questions.iter().map(|it| match it.kind {
            QuestionKind::Approval { .. } => "approve?",
            QuestionKind::Answer { .. } => "answer?",
            QuestionKind::Message { .. } => "message?",
            QuestionKind::Rerun { .. } => "redo?",
            QuestionKind::InDoubt { .. } => "happened?",
        });
        kinds.collect::<Vec<_>>().join(" ")
    }

    fn line(&self, ending: &str) -> String {
        format!("{} | {ending}", self.calls().join(" ")).trim().into()
    }
}

fn ending(result: Result<(), RunError>) -> String {
    result.map_or_else(|error| format!("{:?}", error.kind()).to_lowercase(), |()| "done".into())
}

/// Awaiting it gives its line, which ends in `done`, `crashed`, the kind of an error, or what the
/// run asks: `approve?`, `answer?`, `redo?` (or keep) and `happened?` (a doubt).
pub struct Attempt<'r> {
    rig: &'r Rig,
    launch: Launch<()>,
    id: Option<String>,
}

impl Attempt<'_> {
    pub fn with(self, options: impl FnOnce(Launch<()>) -> Launch<()>) -> Self {
        Self { launch: options(self.launch), ..self }
    }

    pub fn id(self, id: &str) -> Self {
        Self { id: Some(id.into()), ..self.with(|it| it.id(id)) }
    }

    pub fn input(self, input: Value) -> Self {
        self.with(|it| it.input_json(input.to_string()))
    }
}

impl<'r> IntoFuture for Attempt<'r> {
    type Output = String;
    type IntoFuture = LocalBoxFuture<'r, String>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { rig, launch, id } = self;
        Box::pin(async move {
            let crash = async {
                rig.crashed.notified().await;
                // The other branches get as far as they can, so that a line depends on no race.
                sleep(Duration::from_millis(100)).await;
            };
            let result = tokio::select! {
                result = launch.into_future() => Some(result),
                () = crash => None,
            };
            let newest = async || rig.desk().list(RunFilter::new()).await.unwrap().remove(0).id;
            let id = async || if let Some(id) = &id { id.clone() } else { newest().await };
            rig.line(&match result {
                Some(Err(error)) if error.kind() == ErrorKind::Waiting => {
                    rig.waits(&id().await).await
                }
                Some(result) => ending(result),
                None => {
                    while rig.desk().status(&id().await).await.unwrap().state.is_owned() {
                        sleep(Duration::from_millis(10)).await;
                    }
                    "crashed".into()
                }
            })
        })
    }
}

/// The ways to go on with a run that has not returned, which must all do the same.
#[derive(Clone, Copy, Debug)]
pub enum Restart {
    Resume,
    SameId,
    Recover,
}

impl Restart {
    pub const ALL: [Self; 3] = [Self::Resume, Self::SameId, Self::Recover];

    pub async fn go(self, rig: &Rig, code: &Code) -> String {
        match self {
            Self::Resume => rig.resume(code).await,
            Self::SameId => rig.start(code).await,
            Self::Recover => rig.recover(code).await,
        }
    }
}
