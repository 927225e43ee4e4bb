//! The HTTP client behind model calls and remote MCP servers.

use reqwest::{Client, ClientBuilder, Url, redirect::Policy};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use std::{net::IpAddr, sync::Arc, time::Duration};
use workflow_runtime::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// Parses an HTTP address. The error does not repeat it, since it may hold a password.
pub(crate) fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::msg("it is not a URL that starts with http:// or https://"))
}

/// A client for one server.
pub(crate) fn client(url: &Url) -> Result<Client> {
    Ok(builder(url)?.build()?)
}

pub(crate) fn builder(url: &Url) -> Result<ClientBuilder> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    // The provider is passed, not installed: the process-wide default is the application's.
    let tls =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    // A local server must work on a machine that has no certificate store.
    let tls = match url.scheme() {
        "https" => tls.with_platform_verifier()?,
        _ => tls.with_root_certificates(RootCertStore::empty()),
    };
    let mut tls = tls.with_no_client_auth();
    tls.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];

    // Any other redirect would lose the body, or carry a key in a vendor's own header elsewhere.
    let origin = url.origin();
    let redirects = Policy::custom(move |next| {
        let is_safe = matches!(next.status().as_u16(), 307 | 308) && next.url().origin() == origin;
        if is_safe { Policy::default().redirect(next) } else { next.stop() }
    });
    let client = Client::builder()
        .tls_backend_preconfigured(tls)
        .redirect(redirects)
        .connect_timeout(CONNECT_TIMEOUT);
    Ok(if is_loopback(url) { client.no_proxy() } else { client })
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
