//! Who may use the API: a client with its token, and the page in a browser that was given the link.
//!
//! The link's token is in its fragment, which no request or `Referer` carries. A browser's history
//! does keep it, so it works only once: the page trades it for a session token, which it sends in
//! a header. A cookie would not do, as cookies also go to every other port of this machine.

use super::api::Refusal;
use crate::output;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, middleware, middleware::Next, routing::post};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use std::io::{self, IsTerminal};
use std::{net::SocketAddr, sync::Arc};

/// 256 bits that print as hex and compare in constant time.
pub(super) type Token = blake3::Hash;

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
    /// The [`digest`] of the API's token, if it has one. The token itself is not kept.
    api: Option<Token>,
    invitation: Mutex<Option<(Token, SocketAddr)>>,
    session: Token,
}

/// SHA-256, which `sha256sum` gives too.
pub(super) fn digest(token: &str) -> Token {
    <[u8; 32]>::from(Sha256::digest(token)).into()
}

pub(super) fn token() -> io::Result<Token> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes.into())
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token)
}

impl Guard {
    pub fn new(api: Option<Token>) -> io::Result<Self> {
        Ok(Self { api, invitation: Mutex::default(), session: token()? })
    }

    /// A link that lets one browser in.
    pub fn invite(&self, address: SocketAddr) -> io::Result<String> {
        let token = self.invitation.lock().insert((token()?, address)).0;
        Ok(format!("http://{address}/#token={token}"))
    }
}

pub(super) fn router(guard: Arc<Guard>) -> Router {
    Router::new().route("/session", post(open_session)).with_state(guard)
}

/// Gives a link to whoever has the API's token, for a server that has no terminal to print one to.
pub(super) fn invitations(guard: Arc<Guard>, address: SocketAddr) -> Router {
    let check = middleware::from_fn_with_state(guard.clone(), require_token);
    let invite = async move || {
        guard
            .invite(address)
            .map_err(|it| Refusal(StatusCode::INTERNAL_SERVER_ERROR, it.to_string()))
    };
    Router::new().route("/api/link", post(invite)).route_layer(check)
}

async fn open_session(
    State(guard): State<Arc<Guard>>,
    headers: HeaderMap,
) -> Result<Json<String>, Refusal> {
    let given = bearer(&headers).and_then(|token| token.parse().ok());
    let taken = guard.invitation.lock().take_if(|(token, _)| Some(*token) == given);
    let (_, address) = taken.ok_or_else(uninvited)?;
    // A link that nobody opens stays good, and so must not be left in a log.
    if io::stdout().is_terminal()
        && let Ok(link) = guard.invite(address)
    {
        let _ = output::print(&format!("For another browser: {link}\n"));
    }
    Ok(Json(guard.session.to_string()))
}

fn uninvited() -> Refusal {
    let message = "Open the last link that the command printed. Each link works once.";
    Refusal(StatusCode::UNAUTHORIZED, message.into())
}

pub(super) async fn require_token(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Response {
    let given = bearer(request.headers()).unwrap_or_default();
    if (!given.is_empty() && Some(digest(given)) == guard.api)
        || given.parse().ok() == Some(guard.session)
    {
        return next.run(request).await;
    }
    let mut refusal = uninvited();
    if guard.api.is_some() {
        refusal.1 = format!("Send `Authorization: Bearer TOKEN`. For the page: {}", refusal.1);
    }
    ([(header::WWW_AUTHENTICATE, "Bearer")], refusal).into_response()
}

/// Turns away other sites, including one whose name has been pointed at this machine.
pub(super) async fn require_own_page(request: Request, next: Next) -> Response {
    match is_own_page(request.headers()) {
        Some(true) => next.run(request).await,
        _ => Refusal(StatusCode::FORBIDDEN, "only the inspector's own page may ask".into())
            .into_response(),
    }
}

pub(super) async fn add_headers(mut response: Response) -> Response {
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
