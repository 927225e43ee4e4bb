//! The HTTP API as a whole: its state, its description and its refusals. Ids and keys may hold any
//! character, so they go in the query.

use super::{guard, guard::Guard, runs, steps::Cache, views};
use crate::args::Place;
use crate::{config::Config, hint::Hints};
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, middleware::from_fn_with_state, routing::get};
use serde_json::Value;
use std::{collections::BTreeMap, sync::Arc};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{self, Content, Info, RefOr, ResponseBuilder, Server};
use utoipa::{IntoResponses, PartialSchema};
use workflow_runtime::{ErrorKind, RunError, Runner, Sqlite, Workflow};

/// The bytes of a request's body.
const BODY: usize = 8 << 20;

/// The HTTP API of `serve`, for a service of your own to mount.
///
/// ```
/// # use workflow_runtime::prelude::*;
/// # #[workflow] async fn order(_: &mut Ctx) -> Result<()> { Ok(()) }
/// # async fn example(token: &str) -> Result<axum::Router> {
/// let runner = Runner::builder().register(order::workflow()).build()?;
/// runner.recover().host().await?;
/// let app = axum::Router::new().nest("/api", workflow_cli::api(runner, token)?);
/// # Ok(app) }
/// ```
///
/// It starts the runner's registered workflows. Each request needs `Authorization: Bearer TOKEN`,
/// and a token of under 16 bytes is refused.
pub fn api(runner: Runner, token: &str) -> Result<Router, RunError> {
    if token.len() < 16 {
        return Err(RunError::new(ErrorKind::Invalid, "the token must have at least 16 bytes"));
    }
    let place =
        Place { store: Sqlite::DEFAULT_PATH.into(), runtime: <_>::default(), no_sandbox: false };
    let app = App {
        runner,
        hints: Hints::new(None, &place),
        workflows: Vec::new(),
        person: Err("say who decides, as `by`".into()),
        defaults: Some(Config::default()),
        cache: Cache::default(),
    };
    let guard = Guard::new(Some(guard::digest(token)))
        .map_err(|it| RunError::new(ErrorKind::Failed, it))?;
    Ok(router(Arc::new(app), &Arc::new(guard)))
}

pub(super) struct App {
    pub runner: Runner,
    pub hints: Hints,
    /// The workflows that this program has the code of.
    pub workflows: Vec<Workflow>,
    /// Who decides unless a request says, or why nobody does.
    pub person: Result<String, String>,
    /// Those of new runs. `None` if the runner executes no steps.
    pub defaults: Option<Config>,
    pub cache: Cache,
}

pub(super) type State = axum::extract::State<Arc<App>>;
pub(super) type Routes = utoipa_axum::router::OpenApiRouter<Arc<App>>;
pub(super) type Reply<T = Json<Value>> = Result<T, Refusal>;

pub(super) fn router(app: Arc<App>, guard: &Arc<Guard>) -> Router {
    let (router, mut description) = runs::routes().merge(views::routes()).split_for_parts();
    description.info = Info::new("Workflow runs", env!("CARGO_PKG_VERSION"));
    // Relative to the description itself, wherever that is mounted.
    description.servers = Some(vec![Server::new(".")]);
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", bearer);
    description.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    router
        .route("/openapi.json", get(Json(description)))
        .route_layer(from_fn_with_state(guard.clone(), guard::require_token))
        .layer(DefaultBodyLimit::max(BODY))
        .with_state(app)
}

pub(super) struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn invalid(message: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, message.to_string())
    }
}

impl From<RunError> for Refusal {
    fn from(error: RunError) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Conflict | ErrorKind::Timeout => StatusCode::CONFLICT,
            ErrorKind::QueueFull | ErrorKind::Interrupted => StatusCode::SERVICE_UNAVAILABLE,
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

/// Describes what any request may be answered with.
pub(super) struct Refusals;

impl IntoResponses for Refusals {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let all = [
            (400, "The request is wrong."),
            (401, "The token is missing or wrong."),
            (403, "This server may not do that."),
            (404, "There is no such run, step, workflow, question or budget."),
            (409, "It does not fit the state that the run is in."),
            (413, "The body is over 8 MiB."),
            (415, "The body is not declared as JSON."),
            (422, "The body is JSON of another shape."),
            (503, "The queue of runs is full, or the server is shutting down."),
        ];
        let text = || Content::new(Some(String::schema()));
        let response = |(status, why): (u16, _)| {
            let response = ResponseBuilder::new().description(why).content("text/plain", text());
            (status.to_string(), response.build().into())
        };
        all.map(response).into()
    }
}
