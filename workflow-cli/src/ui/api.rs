//! What the page reads and does. Ids and keys may hold any character, so they go in the query.

use super::steps::Cache;
use crate::{advice, commands::Detail, hint::Hints, session};
use axum::extract::{Query, State};
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};
use workflow_runtime::{Decision, ErrorKind, RunError, RunFilter, RunState, Runner, Workflow};

/// The most recent log lines that the page shows.
const LOG_LINES: usize = 2000;
/// The questions of a run that get a card at a time.
const CARDS: usize = 20;

pub(super) struct Inspector {
    pub runner: Runner,
    pub hints: Hints,
    /// The workflows that this program has the code of.
    pub workflows: Vec<Workflow>,
    /// Who decides, or why nobody may.
    pub person: Result<String, String>,
    pub cache: Cache,
}

type App = State<Arc<Inspector>>;
type Reply<T = Json<Value>> = Result<T, Refusal>;

pub(super) struct Refusal(pub StatusCode, pub String);

pub(super) fn router(inspector: Inspector) -> Router {
    let inspector = Arc::new(inspector);
    tokio::spawn(read_newest(inspector.clone()));
    Router::new()
        .route("/runs", get(runs))
        .route("/run", get(run))
        .route("/plan", get(plan))
        .route("/values", get(values))
        .route("/steps", get(steps))
        .route("/step", get(step))
        .route("/diff", get(diff))
        .route("/log", get(log))
        .route("/decide", post(decide))
        .route("/stop", post(stop))
        .with_state(inspector)
}

/// Reads the run that the page opens with while the browser is still on its way. If that fails, it
/// fails again when the page asks.
async fn read_newest(app: Arc<Inspector>) -> Result<(), RunError> {
    for run in app.runner.list(RunFilter::new().limit(1)).await? {
        drop(app.cache.read(&app.runner, &run.id).await?);
    }
    Ok(())
}

#[derive(Deserialize)]
struct Listing {
    limit: usize,
    state: Option<RunState>,
}

#[derive(Deserialize)]
struct Target {
    run: String,
    #[serde(default)]
    key: String,
    /// What the page has already: a version of the steps, or the cursor of a step's last turn.
    known: Option<String>,
}

#[derive(Deserialize)]
struct Verdict {
    question: u64,
    decision: Decision,
}

async fn runs(app: App, Query(Listing { limit, state }): Query<Listing>) -> Reply {
    let filter = state.into_iter().fold(RunFilter::new().limit(limit), RunFilter::state);
    let mut asking = BTreeMap::<_, u64>::new();
    for question in app.runner.all_questions().await? {
        *asking.entry(question.run).or_default() += 1;
    }
    let asking: Vec<_> = asking.into_iter().collect();
    Ok(Json(json!({"runs": app.runner.list(filter).await?, "asking": asking})))
}

async fn run(app: App, Query(Target { run, .. }): Query<Target>) -> Reply {
    let status = app.runner.status(&run).await?;
    // Only compiled code has a plan, and only a program with that code can resume it.
    let resumable = app.workflows.iter().any(|it| session::is_of(&status, it))
        || app.runner.plan(&run).await?.is_none();
    let questions = app.runner.questions(&run).await?;
    let mut steps = app.cache.read(&app.runner, &run).await?;
    let version = format!("{}-{:?}", steps.version, status.updated);
    if steps.advice.0 != version {
        let asks = !questions.is_empty();
        steps.advice = (version, advice::about(&app.runner, &app.hints, &status, asks).await);
    }
    Ok(Json(json!({
        "run": status,
        "questions": questions[..questions.len().min(CARDS)],
        "asking": questions.len(),
        "resumable": resumable,
        "advice": steps.advice.1,
    })))
}

async fn plan(app: App, Query(Target { run, .. }): Query<Target>) -> Reply {
    Ok(Json(json!(app.runner.plan(&run).await?)))
}

async fn values(app: App, Query(Target { run, .. }): Query<Target>) -> Reply {
    let mut values = json!({"input": app.runner.input(&run).await?});
    if app.runner.status(&run).await?.state == RunState::Completed {
        values["output"] = app.runner.output(&run).await?;
    }
    Ok(Json(values))
}

async fn steps(app: App, Query(Target { run, known, .. }): Query<Target>) -> Reply<Response> {
    let steps = app.cache.read(&app.runner, &run).await?;
    let json = if known.as_ref() == Some(&steps.version) { b"null".into() } else { steps.json() };
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

async fn step(app: App, Query(Target { run, key, known }): Query<Target>) -> Reply {
    let steps = app.cache.read(&app.runner, &run).await?;
    let known = known.and_then(|cursor| cursor.parse().ok());
    Ok(Json(json!(Detail::read(&app.runner, &run, &steps.tree, steps.row(&key)?, known).await?)))
}

#[cfg(feature = "models")]
async fn diff(app: App, Query(Target { run, key, .. }): Query<Target>) -> Reply<Json<String>> {
    let changes = app.cache.read(&app.runner, &run).await?.row(&key)?.changes.clone();
    let Some(mut changes) = changes else { return Ok(Json(String::new())) };
    let moves = crate::directory::moves(&app.runner.status(&run).await?);
    changes.repository = moves.apply(&changes.repository).to_string_lossy().into();
    Ok(Json(workflow_agents::worktree::diff(&changes).await.map_err(|error| error.into_std())?))
}

#[cfg(not(feature = "models"))]
async fn diff() -> Refusal {
    Refusal(StatusCode::NOT_IMPLEMENTED, "diffs need the cargo feature `models`".into())
}

async fn log(app: App, Query(Target { run, .. }): Query<Target>) -> Reply {
    let steps = app.cache.read(&app.runner, &run).await?;
    let earlier = steps.tree.logs.len().saturating_sub(LOG_LINES);
    Ok(Json(json!({"earlier": earlier, "lines": steps.tree.logs[earlier..]})))
}

/// Decides the question that the page showed, never one that has since taken its key.
async fn decide(app: App, Query(target): Query<Target>, Json(verdict): Json<Verdict>) -> Reply {
    let by = app.person.as_ref().map_err(|why| Refusal(StatusCode::FORBIDDEN, why.clone()))?;
    let question = app.runner.question(&target.run, Some(&target.key)).await?;
    if question.id != verdict.question {
        let message = format!("the question at {} has changed; read it again", question.key);
        return Err(Refusal(StatusCode::CONFLICT, message));
    }
    app.runner.decide(&question, verdict.decision, by).await?;
    Ok(Json(Value::Null))
}

async fn stop(app: App, Query(Target { run, .. }): Query<Target>) -> Reply {
    Ok(Json(json!(app.runner.stop(&run).await?)))
}

impl From<RunError> for Refusal {
    fn from(error: RunError) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Conflict | ErrorKind::Timeout => StatusCode::CONFLICT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}
