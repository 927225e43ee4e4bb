//! The HTTP API and the inspector's page. `ui` serves them to look at a store, and `serve` hosts it too.

mod api;
mod bodies;
mod guard;
mod runs;
mod serve;
mod steps;
#[cfg(test)]
mod tests;
mod views;

pub use api::api;
pub(crate) use serve::Serve;

use crate::commands::Person;
use crate::exit::{Exit, Failure, Outcome};
use crate::{config::Config, output, session::Session, signals::Signals};
use axum::http::header::CONTENT_TYPE;
use axum::{Router, middleware, routing::get};
use std::{net::Ipv4Addr, sync::Arc};
use tokio::net::TcpListener;
use workflow_runtime::Runner;
use {api::App, guard::Guard};

#[derive(clap::Args)]
pub(crate) struct Ui {
    /// The port on 127.0.0.1 [default: a free one]
    #[arg(long, default_value_t, hide_default_value = true)]
    port: u16,
    #[command(flatten)]
    person: Person,
}

impl Ui {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let app = App::new(session.reader()?, session, &self.person, None);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).await;
        let listener = listener.map_err(|error| {
            Failure::failed(format_args!("cannot listen on port {}: {error}", self.port))
        })?;
        let (guard, mut signals) = (Arc::new(Guard::new(None)?), Signals::listen()?);
        output::note("Open this link; it works once. Ctrl-C closes the inspector.");
        output::print(&format!("{}\n", guard.invite(listener.local_addr()?)?))?;
        tokio::select! {
            served = axum::serve(listener, site(app, guard, true)) => served?,
            () = signals.next() => {}
        }
        Ok(Exit::Done)
    }
}

impl App {
    fn new(runner: Runner, session: &Session, person: &Person, defaults: Option<Config>) -> Self {
        let workflows = session.workflows().to_vec();
        #[cfg(feature = "harness")]
        let workflows = [workflows, vec![crate::commands::supervise::workflow()]].concat();
        // Looking needs no name, so its lack is an error only once there is a decision.
        let person = person.name().map_err(|failure| failure.to_string());
        Self {
            runner,
            hints: session.hints.clone(),
            workflows,
            person,
            defaults,
            cache: <_>::default(),
        }
    }
}

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

/// The page's own files, which hold nothing of any run, and the API behind its token. Unless it
/// `is_local`, it may have any host name, as behind a proxy.
fn site(app: App, guard: Arc<Guard>, is_local: bool) -> Router {
    let app = Arc::new(app);
    if is_local {
        tokio::spawn(views::read_newest(app.clone()));
    }
    let mut site = Router::new().nest("/api", api::router(app, &guard).merge(guard::router(guard)));
    for (name, text) in files![
        "index.html",
        "icon.svg",
        "shell.css",
        "views.css",
        "activity.js",
        "api.js",
        "app.js",
        "cost.js",
        "diff.js",
        "tasks.js",
        "dom.js",
        "format.js",
        "header.js",
        "model.js",
        "plan.js",
        "questions.js",
        "route.js",
        "runs.js",
        "scale.js",
        "step.js",
        "timeline.js",
    ] {
        let (path, kind) = match name.rsplit('.').next() {
            Some("html") => ("", "text/html; charset=utf-8"),
            Some("svg") => (name, "image/svg+xml"),
            Some("css") => (name, "text/css; charset=utf-8"),
            _ => (name, "text/javascript; charset=utf-8"),
        };
        site = site.route(&format!("/{path}"), get(([(CONTENT_TYPE, kind)], text)));
    }
    site = site.fallback(async || {
        (axum::http::StatusCode::NOT_FOUND, "there is no such path; see /api/openapi.json")
    });
    if is_local {
        site = site.layer(middleware::from_fn(guard::require_own_page));
    }
    site.layer(middleware::map_response(guard::add_headers))
}
