//! What the inspector's page reads. These answers follow the page, and may change with a release.

use super::api::{App, Refusals, Reply, Routes, State};
use crate::{advice, commands::Detail, session};
use axum::Json;
use axum::extract::Query;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::json;
use std::{collections::BTreeMap, sync::Arc};
use utoipa::IntoParams;
use utoipa_axum::routes;
use workflow_runtime::{QuestionKind, RunError, RunFilter, RunState};

/// The most recent log lines that the page shows.
const LOG_LINES: usize = 2000;
/// The questions of a run that get a card at a time.
const CARDS: usize = 20;

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(runs))
        .routes(routes!(run))
        .routes(routes!(plan))
        .routes(routes!(values))
        .routes(routes!(steps))
        .routes(routes!(step))
        .routes(routes!(diff))
        .routes(routes!(tasks))
        .routes(routes!(log))
}

/// Reads the run that the page opens with while the browser is still on its way. If that fails, it
/// fails again when the page asks.
pub(super) async fn read_newest(app: Arc<App>) -> Result<(), RunError> {
    for run in app.runner.list(RunFilter::new().limit(1)).await? {
        drop(app.cache.read(&app.runner, &run.id).await?);
    }
    Ok(())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Listing {
    /// At most this many; 50 unless given.
    limit: Option<u16>,
    /// Only those in this state.
    #[param(value_type = Option<String>)]
    state: Option<RunState>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Target {
    run: String,
    /// A step's key, where one is wanted.
    #[serde(default)]
    key: String,
    /// What the page has already: a version of the steps, or the cursor of a step's last turn.
    known: Option<String>,
}

/// The newest runs, and how many questions each run has for a person.
#[utoipa::path(get, path = "/runs", tag = "inspector", params(Listing), responses((status = OK, body = Value), Refusals))]
async fn runs(app: State, Query(Listing { limit, state }): Query<Listing>) -> Reply {
    let filter = state
        .into_iter()
        .fold(RunFilter::new().limit(limit.unwrap_or(50).into()), RunFilter::state);
    let mut asking = BTreeMap::<_, u64>::new();
    for question in app.runner.all_questions().await? {
        if !matches!(question.kind, QuestionKind::Message { .. }) {
            *asking.entry(question.run).or_default() += 1;
        }
    }
    let asking: Vec<_> = asking.into_iter().collect();
    Ok(Json(json!({"runs": app.runner.list(filter).await?, "asking": asking})))
}

/// A run, its first questions, and the commands that go on with it.
#[utoipa::path(get, path = "/run", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn run(app: State, Query(Target { run, .. }): Query<Target>) -> Reply {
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
    let cards = questions.iter().take(CARDS).map(|question| {
        let mut _card = json!(question);
        #[cfg(feature = "harness")]
        if let Some(submission) = workflow_harness::supervise::Submission::of(question) {
            _card["task"] = submission.task.into();
        }
        _card
    });
    Ok(Json(json!({
        "run": status,
        "questions": Vec::from_iter(cards),
        "asking": questions.len(),
        "resumable": resumable,
        "advice": steps.advice.1,
    })))
}

/// The plan of a run's workflow.
#[utoipa::path(get, path = "/plan", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn plan(app: State, Query(Target { run, .. }): Query<Target>) -> Reply {
    Ok(Json(json!(app.runner.plan(&run).await?)))
}

/// A run's input and result.
#[utoipa::path(get, path = "/values", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn values(app: State, Query(Target { run, .. }): Query<Target>) -> Reply {
    let mut values = json!({"input": app.runner.input(&run).await?});
    if app.runner.status(&run).await?.state == RunState::Completed {
        values["output"] = app.runner.output(&run).await?;
    }
    Ok(Json(values))
}

/// A run's steps as rows.
#[utoipa::path(get, path = "/steps", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn steps(app: State, Query(Target { run, known, .. }): Query<Target>) -> Reply<Response> {
    let steps = app.cache.read(&app.runner, &run).await?;
    let json = if known.as_ref() == Some(&steps.version) { b"null".into() } else { steps.json() };
    Ok(([(CONTENT_TYPE, "application/json")], json).into_response())
}

/// One step in full.
#[utoipa::path(get, path = "/step", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn step(app: State, Query(Target { run, key, known }): Query<Target>) -> Reply {
    let steps = app.cache.read(&app.runner, &run).await?;
    let known = known.and_then(|cursor| cursor.parse().ok());
    Ok(Json(json!(Detail::read(&app.runner, &run, &steps.tree, steps.row(&key)?, known).await?)))
}

/// The status of each supervised task.
#[utoipa::path(get, path = "/tasks", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn tasks(app: State, Query(Target { run, .. }): Query<Target>) -> Reply {
    #[cfg(feature = "harness")]
    let tasks = workflow_harness::supervise::statuses(&app.runner, &run).await?;
    #[cfg(feature = "harness")]
    let tasks = tasks.iter().map(|task| json!({ "state": task.state(), "status": task }));
    #[cfg(not(feature = "harness"))]
    let tasks = app.runner.status(&run).await.map(|_| [(); 0])?;
    Ok(Json(json!(Vec::from_iter(tasks))))
}

/// What an isolated step or a supervised task has changed, or what its gate asks about, as a patch.
#[utoipa::path(get, path = "/diff", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn diff(app: State, Query(Target { run, key, .. }): Query<Target>) -> Reply<Json<String>> {
    let changes = app.cache.read(&app.runner, &run).await?.row(&key).map(|it| it.changes.clone());
    #[cfg(feature = "harness")]
    let changes = match changes {
        Ok(Some(changes)) => Ok(Some(changes)),
        none => {
            match crate::commands::changes::tasks::parts(&app.runner, &run, Some(&key)).await? {
                Some(mut parts) => Ok(parts.pop().map(|part| part.shown.into())),
                None => none,
            }
        }
    };
    let Some(_changes) = changes? else { return Ok(Json(String::new())) };
    #[cfg(feature = "models")]
    {
        let (mut changes, run) = (_changes, app.runner.status(&run).await?);
        let moves = crate::directory::moves(&run);
        changes.repository = moves.apply(&changes.repository).to_string_lossy().into();
        Ok(Json(workflow_agents::worktree::diff(&changes).await.map_err(|it| it.into_std())?))
    }
    #[cfg(not(feature = "models"))]
    Err(super::api::Refusal::invalid("diffs need the cargo feature `models`"))
}

/// A run's last log lines.
#[utoipa::path(get, path = "/log", tag = "inspector", params(Target), responses((status = OK, body = Value), Refusals))]
async fn log(app: State, Query(Target { run, .. }): Query<Target>) -> Reply {
    let steps = app.cache.read(&app.runner, &run).await?;
    let earlier = steps.tree.logs.len().saturating_sub(LOG_LINES);
    Ok(Json(json!({"earlier": earlier, "lines": steps.tree.logs[earlier..]})))
}
