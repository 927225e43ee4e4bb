//! The service's requests. All state is the runner's, so the handlers keep none.

use super::{Ticket, helpdesk};
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header::AUTHORIZATION};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::routing::{get, post, put};
use axum::{BoxError, Json, Router};
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::json;
use std::collections::HashSet;
use subtle::ConstantTimeEq;
use workflow_runtime::{Budget, Decision, ErrorKind, Event, Question, RunError, RunInfo, Runner};

/// The service. Each request needs `Authorization: Bearer TOKEN`, and bodies are JSON.
///
/// | Request | Body | Effect |
/// |---|---|---|
/// | `PUT /batches/ID` | A list of [`Ticket`]s | Starts a batch under `budget`. Repeating it repeats no work. |
/// | `GET /batches/ID` | | Its state and spend |
/// | `GET /batches/ID/events` | | Server-sent `outcome`, `question` and `state` events, from `Last-Event-ID` on |
/// | `GET /batches/ID/questions` | | What waits for a person |
/// | `POST /batches/ID/questions/N` | `{"by": NAME, "decision": "approve"}` | Decides question N. Or `{"reject": WHY}`; and for a mail or refund that a crash left in doubt, `"keep"` (it went out) or `"redo"`. |
/// | `POST /batches/ID/resume` | `{}` or `{"max_usd": 2}` | Tries what failed again, under a new cap if one is given |
///
/// ```text
/// alias desk='curl -H "Authorization: Bearer secret"'
/// desk -X PUT localhost:3000/batches/monday \
///     --json '[{"id": "1", "from": "a@example.com", "text": "Refund me.", "paid_cents": 900}]'
/// desk -N localhost:3000/batches/monday/events
/// desk localhost:3000/batches/monday/questions/N --json '{"by": "me", "decision": "approve"}'
/// ```
pub fn router(runner: Runner, budget: Budget, token: &str) -> Router {
    Router::new()
        .route("/batches/{id}", put(start).get(status))
        .route("/batches/{id}/events", get(events))
        .route("/batches/{id}/questions", get(questions))
        .route("/batches/{id}/questions/{number}", post(decide))
        .route("/batches/{id}/resume", post(resume))
        .layer(from_fn_with_state(format!("Bearer {token}"), authorize))
        .with_state(App { runner, budget })
}

#[derive(Clone)]
struct App {
    runner: Runner,
    budget: Budget,
}

async fn authorize(State(wanted): State<String>, request: Request, next: Next) -> Response {
    let given = request.headers().get(AUTHORIZATION);
    if given.is_some_and(|given| given.as_bytes().ct_eq(wanted.as_bytes()).into()) {
        return next.run(request).await;
    }
    Refusal(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer TOKEN`".into()).into_response()
}

async fn start(
    State(App { runner, budget }): State<App>,
    Path(id): Path<String>,
    Json(tickets): Json<Vec<Ticket>>,
) -> Reply<(StatusCode, Json<RunInfo>)> {
    let mut ids = HashSet::new();
    for (index, Ticket { id, from, text, .. }) in tickets.iter().enumerate() {
        if !ids.insert(id) {
            return Err(invalid(format!("two tickets have the id {id:?}")));
        }
        if [id, from, text].iter().any(|field| field.trim().is_empty()) {
            return Err(invalid(format!("[{index}] needs an id, a sender and a text")));
        }
    }
    // A batch that is sent again keeps its cap, which may have been changed since.
    let budget = runner.status(&id).await.map_or(budget, |known| known.budget);
    let batch = runner.start(helpdesk::with(tickets)).id(id).budget(budget).await?;
    Ok((StatusCode::ACCEPTED, Json(batch.status().await?)))
}

async fn status(State(app): State<App>, Path(id): Path<String>) -> Reply<Json<RunInfo>> {
    Ok(Json(app.runner.status(&id).await?))
}

/// An event's id is its cursor in the store, so it holds across reconnections and restarts.
async fn events(
    State(app): State<App>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Reply<impl IntoResponse> {
    let last = headers.get("last-event-id").map(|last| last.to_str().ok()?.parse().ok());
    let last = last.unwrap_or(Some(0)).ok_or_else(|| invalid("Last-Event-ID must be a number"))?;
    app.runner.status(&id).await?;

    let events = app.runner.events(&id, last).err_into::<BoxError>();
    let events = events.try_filter_map(|(cursor, event)| async move {
        let (name, data) = match event {
            Event::Emitted { value, .. } => ("outcome", value),
            Event::Asked(question) => ("question", json!(question)),
            Event::Ended { state, .. } => ("state", json!(state)),
            _ => return Ok(None),
        };
        Ok(Some(sse::Event::default().id(cursor.to_string()).event(name).json_data(data)?))
    });
    Ok(Sse::new(events).keep_alive(sse::KeepAlive::default()))
}

async fn questions(State(app): State<App>, Path(id): Path<String>) -> Reply<Json<Vec<Question>>> {
    Ok(Json(app.runner.questions(&id).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Decided {
    /// A service with accounts would take this from the session.
    by: String,
    decision: Decision,
}

/// A question's number stands for exactly the action that was shown under it.
async fn decide(
    State(app): State<App>,
    Path((id, number)): Path<(String, u64)>,
    Json(Decided { by, decision }): Json<Decided>,
) -> Reply<StatusCode> {
    let open = app.runner.questions(&id).await?;
    let question = open.iter().find(|question| question.id == number).ok_or_else(|| {
        Refusal(StatusCode::CONFLICT, format!("question {number} is decided, or was never asked"))
    })?;
    app.runner.decide(question, decision, &by).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Resume {
    max_usd: Option<f64>,
}

async fn resume(
    State(app): State<App>,
    Path(id): Path<String>,
    Json(Resume { max_usd }): Json<Resume>,
) -> Reply<(StatusCode, Json<RunInfo>)> {
    if max_usd.is_some_and(|dollars| dollars <= 0.0) {
        return Err(invalid("max_usd must be above zero"));
    }
    let budget = max_usd.map(|dollars| Budget::new().usd(dollars)).unwrap_or_default();
    let batch = app.runner.resume(id).budget(budget).retry_failed().background().await?;
    Ok((StatusCode::ACCEPTED, Json(batch.status().await?)))
}

type Reply<T> = Result<T, Refusal>;

struct Refusal(StatusCode, String);

fn invalid(message: impl Into<String>) -> Refusal {
    Refusal(StatusCode::UNPROCESSABLE_ENTITY, message.into())
}

impl From<RunError> for Refusal {
    fn from(error: RunError) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::QueueFull | ErrorKind::Interrupted => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}
