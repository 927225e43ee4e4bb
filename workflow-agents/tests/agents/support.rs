//! Workflows that make whatever calls a test describes.

use crate::mock::{Mock, calls, says};
use futures_util::StreamExt;
use serde_json::Value;
use std::{path::PathBuf, time::Duration};
use workflow_agents::Models;
use workflow_runtime::{
    Attachment, Error, Event, RunError, RunnerBuilder, Usage, Usd, prelude::*, store::Memory,
};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Job {
    pub agent: Agent,
    pub goal: String,
    pub schema: Option<Value>,
    pub attachments: Vec<Attachment>,
    pub cwd: Option<PathBuf>,
    pub timeout: Option<Duration>,
}

pub fn agent() -> Agent {
    Agent::new("tester")
}

impl Job {
    pub fn new(goal: impl ToString) -> Self {
        Self { agent: agent(), goal: goal.to_string(), ..Self::default() }
    }

    pub fn by(agent: Agent) -> Self {
        Self { agent, ..Self::new("Go.") }
    }

    pub fn on(model: &str) -> Self {
        Self::by(agent().model(model))
    }

    pub fn output<T: JsonSchema>(self) -> Self {
        Self { schema: Some(schemars::schema_for!(T).into()), ..self }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Done {
    pub value: Value,
    pub usage: Usage,
    pub cost: Option<Usd>,
    pub attempts: u32,
    pub model: Option<String>,
}

impl Done {
    fn new<T: Into<Value>>(it: workflow_runtime::Detailed<T>) -> Self {
        let (usage, cost, attempts) = (it.usage, it.cost, it.attempts);
        Self { value: it.value.into(), usage, cost, attempts, model: it.model }
    }
}

#[workflow]
pub async fn one(ctx: &mut Ctx, job: Job) -> Result<Done> {
    let mut call = ctx.agent(&job.agent, &job.goal).detailed();
    call = job.attachments.into_iter().fold(call, |call, it| call.attach(it));
    call = job.cwd.into_iter().fold(call, |call, it| call.cwd(it));
    call = job.timeout.into_iter().fold(call, |call, it| call.timeout(it));
    match job.schema {
        Some(schema) => call.schema(schema).await.map(Done::new),
        None => call.await.map(Done::new),
    }
}

#[workflow]
pub async fn many(ctx: &mut Ctx, jobs: Vec<Job>) -> Result<Vec<Result<Done, Error>>> {
    Ok(parallel!(ctx, jobs, async |ctx, job| one(ctx, job).await).await?.into_iter().collect())
}

pub fn builder(models: Models) -> RunnerBuilder {
    Runner::builder().executor(models).store(Memory::new())
}

pub async fn ask(models: Models, job: Job) -> Result<Done, RunError> {
    builder(models).build().unwrap().run(one::with(job)).await
}

/// Has a model make these tool calls in one turn, and gives the results that it is then shown.
pub async fn use_tools(
    offer: impl FnOnce(Models) -> Models,
    job: Job,
    made: Vec<(&'static str, Value)>,
) -> Vec<String> {
    let mock =
        Mock::new(move |seen| if seen.number == 0 { calls(&made) } else { says("done") }).await;
    let runner = builder(offer(mock.models())).provide(42_u32).build().unwrap();
    runner.run(one::with(job)).await.unwrap();
    runner.shutdown(std::time::Duration::ZERO).await.unwrap();
    mock.seen()[1].results().into_iter().map(str::to_owned).collect()
}

/// The transcript of a run's last step, as `role: text`.
pub async fn transcript(runner: &Runner, run: &str) -> Vec<String> {
    let events: Vec<_> = runner.events(run, 0).map(Result::unwrap).collect().await;
    let (cursor, _) = events.iter().rfind(|it| matches!(it.1, Event::StepFinished(_))).unwrap();
    let exchange = runner.transcript(run, *cursor).await.unwrap().unwrap();
    let entries = exchange["reply"]["transcript"].as_array().unwrap().iter();
    entries.map(|it| ["role", "text"].map(|field| it[field].as_str().unwrap()).join(": ")).collect()
}

/// The lines that a run has logged.
pub async fn log(runner: &Runner, run: &str) -> Vec<String> {
    let events: Vec<_> = runner.events(run, 0).map(Result::unwrap).collect().await;
    let text = |(_, event)| if let Event::Log { text, .. } = event { Some(text) } else { None };
    events.into_iter().filter_map(text).collect()
}
