//! Who may use the inspector: its own page, in a browser that was given the link.
//!
//! The link's token is in its fragment, which no request or `Referer` carries. A browser's history
//! does keep it, so it works only once: the page trades it for a session token, which it sends in
//! a header. A cookie would not do, as cookies also go to every other port of this machine.

use super::api::Refusal;
use crate::output;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, middleware::Next, routing::post};
use parking_lot::Mutex;
use std::io::{self, IsTerminal};
use std::{net::SocketAddr, sync::Arc};

/// 256 bits that print as hex and compare in constant time.
type Token = blake3::Hash;

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

pub(super) struct Guard {
    address: SocketAddr,
    invitation: Mutex<Option<Token>>,
    session: Token,
}

fn token() -> io::Result<Token> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes.into())
}

fn bearer(headers: &HeaderMap) -> Option<Token> {
    headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")?.parse().ok()
}

impl Guard {
    pub fn new(address: SocketAddr) -> io::Result<Self> {
        Ok(Self { address, invitation: Mutex::default(), session: token()? })
    }

    /// A link that lets one browser in.
    pub fn invite(&self) -> io::Result<String> {
        let token = *self.invitation.lock().insert(token()?);
        Ok(format!("http://{}/#token={token}", self.address))
    }
}

pub(super) fn router(guard: Arc<Guard>) -> Router {
    Router::new().route("/session", post(open_session)).with_state(guard)
}

async fn open_session(
    State(guard): State<Arc<Guard>>,
    headers: HeaderMap,
) -> Result<Json<String>, Refusal> {
    let given = bearer(&headers);
    guard.invitation.lock().take_if(|token| Some(*token) == given).ok_or_else(uninvited)?;
    // A link that nobody opens stays good, and so must not be left in a log.
    if io::stdout().is_terminal()
        && let Ok(link) = guard.invite()
    {
        let _ = output::print(&format!("For another browser: {link}\n"));
    }
    Ok(Json(guard.session.to_string()))
}

fn uninvited() -> Refusal {
    let message = "Open the last link that the ui command printed. Each link works once.";
    Refusal(StatusCode::UNAUTHORIZED, message.into())
}

pub(super) async fn require_session(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    if bearer(request.headers()) != Some(guard.session) {
        return Err(uninvited());
    }
    Ok(next.run(request).await)
}

/// Turns away other sites, including one whose name has been pointed at this machine.
pub(super) async fn require_own_page(request: Request, next: Next) -> Response {
    let mut response = match is_own_page(request.headers()) {
        Some(true) => next.run(request).await,
        _ => Refusal(StatusCode::FORBIDDEN, "only the inspector's own page may ask".into())
            .into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn is_own_page(headers: &HeaderMap) -> Option<bool> {
    // Any port will do, since `ssh -L` may change it.
    let host: Authority = headers.get(header::HOST)?.to_str().ok()?.parse().ok()?;
    let own = format!("http://{host}");
    let same_origin = headers.get(header::ORIGIN).is_none_or(|origin| *origin == own);
    Some(same_origin && matches!(host.host(), "127.0.0.1" | "localhost"))
}
