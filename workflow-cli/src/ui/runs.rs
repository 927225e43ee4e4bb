//! The requests that start, follow and steer runs.

use super::api::{App, Refusal, Refusals, Reply, Routes, State};
use super::bodies::{Budget, BudgetChange, Resume, Sent, Start, Status, Verdict};
use crate::config::Config;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Sse, sse};
use axum::{BoxError, Json};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;
use utoipa_axum::routes;
use workflow_runtime::{ErrorKind, Launch, RunError, RunInfo, RunState, Workflow};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(start))
        .routes(routes!(status))
        .routes(routes!(events))
        .routes(routes!(send))
        .routes(routes!(decide))
        .routes(routes!(stop))
        .routes(routes!(resume))
        .routes(routes!(budgets))
        .routes(routes!(budget))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Run {
    /// The run's id.
    run: String,
}

impl App {
    fn defaults(&self) -> Reply<&Config> {
        let message = "the inspector executes no steps; `serve` does";
        self.defaults.as_ref().ok_or_else(|| Refusal(StatusCode::FORBIDDEN, message.into()))
    }

    async fn status(&self, run: RunInfo) -> Reply<Json<Status>> {
        let (runner, id) = (&self.runner, &run.id);
        let (asked, output) = match run.state {
            RunState::Completed => (Vec::new(), Some(runner.output(id).await?)),
            _ => (runner.questions(id).await?, None),
        };
        Ok(Json(Status::new(run, asked, output)))
    }

    /// With the tags that its runs need, and its input if none is given.
    #[cfg_attr(not(feature = "js"), allow(unused_variables))]
    fn workflow(&self, start: &Start, model: Option<&str>) -> Reply<Found> {
        let missing = match self.runner.workflow(&start.workflow, None) {
            Ok(workflow) => return Ok((workflow, Vec::new(), "{}")),
            Err(missing) => missing,
        };
        #[cfg(feature = "js")]
        match workflow_js::Script::find(&start.workflow) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            script => {
                start.input.iter().try_for_each(|it| crate::script::check_input(it.get()))?;
                let (config, writes) = (self.defaults()?, Some(start.allow_writes));
                let (workflow, tags) =
                    crate::script::equip(script?, config, None, model, writes, true);
                return Ok((workflow, tags, "null"));
            }
        }
        Err(missing.into())
    }
}

type Found = (Workflow, Vec<(String, String)>, &'static str);

/// Starts a run.
///
/// It answers once the run is stored. A request that names the run can safely be repeated.
#[utoipa::path(post, path = "/start", tag = "runs", request_body = Start, responses((status = OK, body = Status), Refusals))]
async fn start(app: State, Json(start): Json<Start>) -> Reply<Json<Status>> {
    let (defaults, runner) = (app.defaults()?, &app.runner);
    let model = start.model.clone().or(defaults.model());
    let (workflow, own_tags, no_input) = app.workflow(&start, model.as_deref())?;
    let input = start.input.as_ref().map_or(no_input, |input| input.get());
    workflow.check(input)?;
    start
        .tags
        .keys()
        .try_for_each(|name| crate::commands::check_tag(name))
        .map_err(Refusal::invalid)?;
    // It may have been stopped since, or given other caps, and a repeat must not undo that.
    let repeated = async || {
        let Some(id) = &start.id else { return Ok(None) };
        let run = match runner.status(id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            run => run?,
        };
        let given = serde_json::from_str(input).ok();
        if run.workflow != workflow.name() || Some(runner.input(id).await?) != given {
            let message = format!("run {id} has another workflow or other input; choose a new id");
            return Err(Refusal(StatusCode::CONFLICT, message));
        }
        Ok(Some(run))
    };
    if let Some(run) = repeated().await? {
        return app.status(run).await;
    }

    let mut launch = runner.run(workflow.with_json(input)).allow_writes(start.allow_writes);
    let (own, default) = (start.caps.budget().map_err(Refusal::invalid)?, defaults.limits.budget());
    let (agents, tokens) = (own.agents.or(default.agents), own.tokens.or(default.tokens));
    launch =
        launch.budget(workflow_runtime::Budget { agents, tokens, usd: own.usd.or(default.usd) });
    launch = launch.wait_for_quota(start.wait_for_quota);
    launch = start.id.iter().fold(launch, Launch::id);
    launch = model.into_iter().fold(launch, Launch::model);
    launch = start.charge_to.iter().fold(launch, Launch::charge_to);
    let tags = start.tags.clone().into_iter().chain(own_tags);
    launch = tags.fold(launch, |it, (name, value)| it.tag(name, value));
    match in_background(launch).await {
        Ok(run) => app.status(run).await,
        // The same request has been sent to two servers at once.
        Err(error) if error.kind() == ErrorKind::Conflict => {
            app.status(repeated().await?.ok_or(error)?).await
        }
        Err(error) => Err(error.into()),
    }
}

/// In a task of its own, so that a client which hangs up does not interrupt the run.
async fn in_background(launch: Launch<Value>) -> Result<RunInfo, RunError> {
    let started = tokio::spawn(async { launch.background().await?.status().await });
    started.await.map_err(|error| RunError::new(ErrorKind::Interrupted, error))?
}

/// How a run stands, with its questions or its result.
#[utoipa::path(get, path = "/status", tag = "runs", params(Run), responses((status = OK, body = Status), Refusals))]
async fn status(app: State, Query(Run { run }): Query<Run>) -> Reply<Json<Status>> {
    app.status(app.runner.status(&run).await?).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Cursor {
    /// The run's id.
    run: String,
    /// The id of the last event that the client has had. `Last-Event-ID` comes first.
    after: Option<u64>,
}

/// A run's events, until it ends.
///
/// Each has its cursor as `id`, its kind as `event`, and JSON as `data`. Cursors hold across restarts.
#[utoipa::path(get, path = "/events", tag = "runs", params(Cursor), responses((status = OK, content_type = "text/event-stream"), Refusals))]
async fn events(
    app: State,
    Query(Cursor { run, after }): Query<Cursor>,
    headers: HeaderMap,
) -> Reply<impl IntoResponse> {
    let last = headers.get("last-event-id").map(|last| last.to_str().ok()?.parse().ok());
    let after = last.unwrap_or(after.or(Some(0)));
    let after = after.ok_or_else(|| Refusal::invalid("Last-Event-ID must be an event's id"))?;
    app.runner.status(&run).await?;
    let events = app.runner.events(&run, after).map(|event| {
        let (cursor, event) = event?;
        let event = serde_json::to_value(event)?;
        let named = sse::Event::default().event(event["event"].as_str().unwrap_or_default());
        Ok::<_, BoxError>(named.id(cursor.to_string()).json_data(event)?)
    });
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::default()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Address {
    /// The run's id.
    run: String,
    /// The name that the workflow receives it by.
    name: String,
    /// Drops the message if the run has been sent one with this name and id.
    id: Option<String>,
}

/// Queues the body as a message for a run.
#[utoipa::path(post, path = "/send", tag = "runs", params(Address), request_body = Value, responses((status = OK, body = Sent), Refusals))]
async fn send(
    app: State,
    Query(to): Query<Address>,
    Json(message): Json<Value>,
) -> Reply<Json<Sent>> {
    let sending = app.runner.send(&to.run, &to.name, &message);
    Ok(Json(Sent { is_new: to.id.into_iter().fold(sending, |it, id| it.id(id)).await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Gate {
    /// The run's id.
    run: String,
    /// The question's key.
    key: String,
}

/// Decides the question with this id, and never one that has since taken its key.
#[utoipa::path(post, path = "/decide", tag = "runs", params(Gate), request_body = Verdict, responses((status = OK, body = Value), Refusals))]
async fn decide(app: State, Query(gate): Query<Gate>, Json(verdict): Json<Verdict>) -> Reply {
    let by = verdict.by.map_or_else(|| app.person.clone(), Ok);
    let by = by.map_err(|why| Refusal(StatusCode::FORBIDDEN, why))?;
    let question = app.runner.question(&gate.run, Some(&gate.key)).await?;
    if question.id != verdict.question {
        let message = format!("the question at {} has changed; read it again", question.key);
        return Err(Refusal(StatusCode::CONFLICT, message));
    }
    app.runner.decide(&question, verdict.decision.into(), &by).await?;
    Ok(Json(Value::Null))
}

/// Stops a run, and answers once it has stopped.
#[utoipa::path(post, path = "/stop", tag = "runs", params(Run), responses((status = OK, body = Status), Refusals))]
async fn stop(app: State, Query(Run { run }): Query<Run>) -> Reply<Json<Status>> {
    app.status(app.runner.stop(&run).await?).await
}

/// Goes on with a run, as the command `resume` does.
#[utoipa::path(post, path = "/resume", tag = "runs", params(Run), request_body = Option<Resume>, responses((status = OK, body = Status), Refusals))]
async fn resume(
    app: State,
    Query(Run { run }): Query<Run>,
    how: Option<Json<Resume>>,
) -> Reply<Json<Status>> {
    let Json(how) = how.unwrap_or_default();
    app.defaults()?;
    let launch = app.runner.resume(run).budget(how.caps.budget().map_err(Refusal::invalid)?);
    app.status(in_background(if how.retry_failed { launch.retry_failed() } else { launch }).await?)
        .await
}

/// The shared budgets, with their spend.
#[utoipa::path(get, path = "/budgets", tag = "budgets", responses((status = OK, body = Vec<Budget>), Refusals))]
async fn budgets(app: State) -> Reply<Json<Vec<Budget>>> {
    Ok(Json(app.runner.budgets().await?.into_iter().map(Into::into).collect()))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Named {
    /// The budget's name.
    name: String,
}

/// Makes or changes a shared budget, and wakes the runs that wait for it.
#[utoipa::path(put, path = "/budget", tag = "budgets", params(Named), request_body = BudgetChange, responses((status = OK, body = Budget), Refusals))]
async fn budget(
    app: State,
    Query(Named { name }): Query<Named>,
    Json(BudgetChange { caps, per }): Json<BudgetChange>,
) -> Reply<Json<Budget>> {
    let change = app.runner.budget(name).caps(caps.budget().map_err(Refusal::invalid)?);
    Ok(Json(per.into_iter().fold(change, |it, per| it.per(per)).await?.into()))
}
