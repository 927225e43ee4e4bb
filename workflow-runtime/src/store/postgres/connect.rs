//! From a URL to a pool: TLS, our own parameters, and setting up the schema.

use super::{Outcome, pool::Pool};
use postgres::config::{Host, SslMode};
use postgres::{Client, Config};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use std::{sync::Arc, time::Duration};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::Url;

const FORMAT: i32 = 1;
/// "WkFl", as an advisory lock.
const SETUP_LOCK: i64 = 0x576b_466c;
/// How long an owner may be silent before its runs can be taken over.
const DEFAULT_LEASE: Duration = Duration::from_secs(15);

/// The URL without its password or parameters, which is how messages name the store.
pub(super) fn redact(url: &str) -> String {
    // A URL that does not parse could have its password anywhere.
    let Ok(mut url) = Url::parse(url) else { return "postgres://..".into() };
    if url.path().contains('@')
        || url.fragment().is_some()
        || url.query().is_some_and(|it| it.contains('@'))
    {
        return "postgres://..".into();
    }
    let _ = url.set_password(None);
    url.set_query(None);
    url.into()
}

/// Gives the pool and the lease, or `None` if the database has no store and `create` is false.
pub(super) fn open(url: &str, create: bool) -> Outcome<Option<(Pool, Duration)>> {
    let (config, tls, lease) = configure(url)?;
    // Not through the pool, which would wait out its timeout before it told of a wrong password.
    let exists = set_up(&mut config.connect(tls.clone())?, create)?;
    Ok(exists.then(|| (Pool::new(config, tls), lease)))
}

fn configure(url: &str) -> Outcome<(Config, MakeRustlsConnect, Duration)> {
    if redact(url) == "postgres://.." {
        return Err("it is not a URL; percent-encode any @, /, ? or # in its password".into());
    }
    // The client library knows none of these, nor the `verify-` modes.
    let is_ours =
        |pair: &&str| ["lease=", "sslmode=", "sslrootcert="].iter().any(|it| pair.starts_with(it));
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (ours, rest): (Vec<_>, Vec<_>) = query.split('&').partition(is_ours);
    let ours = ours.join("&");
    let option = |name| {
        url::form_urlencoded::parse(ours.as_bytes()).filter(|it| it.0 == name).last().map(|it| it.1)
    };
    let mut config: Config = format!("{base}?{}", rest.join("&")).parse()?;
    let lease = option("lease").map_or(Some(DEFAULT_LEASE), |seconds| {
        seconds.parse().ok().filter(|it| (1.0..=3600.0).contains(it)).map(Duration::from_secs_f64)
    });
    let lease = lease.ok_or("`lease` must be 1 to 3600 seconds")?;

    let is_local = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
        }
        #[cfg(unix)]
        Host::Unix(_) => true,
    };
    let local = config.get_hosts().iter().all(is_local)
        && config.get_hostaddrs().iter().all(|ip| ip.is_loopback());
    config.ssl_mode(match option("sslmode").as_deref() {
        None if local && option("sslrootcert").is_none() => SslMode::Disable,
        Some("disable") => SslMode::Disable,
        Some("prefer") => SslMode::Prefer,
        None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
        Some(mode) => {
            return Err(
                format!("sslmode {mode:?} is not disable, prefer, require or verify-full").into()
            );
        }
    });
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    // Without these, a server that vanishes would hang a commit for a quarter of an hour.
    let soon = Duration::from_secs(10);
    let connect_timeout = config.get_connect_timeout().copied().unwrap_or(soon);
    config.connect_timeout(connect_timeout).tcp_user_timeout(soon).keepalives_idle(soon);

    let mut roots = rustls::RootCertStore::empty();
    match option("sslrootcert") {
        Some(path) if path != "system" => {
            let unreadable = |error| format!("sslrootcert {path}: {error}");
            for certificate in CertificateDer::pem_file_iter(&*path).map_err(unreadable)? {
                roots.add(certificate.map_err(unreadable)?)?;
            }
        }
        _ if config.get_ssl_mode() == SslMode::Disable => {}
        _ => drop(roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)),
    }
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider);
    let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots);
    Ok((config, MakeRustlsConnect::new(tls.with_no_client_auth()), lease))
}

/// Gives whether the store is there.
fn set_up(client: &mut Client, create: bool) -> Outcome<bool> {
    // Held by the session, not by a transaction, whose view of the catalogue would predate the wait.
    client.execute("SELECT pg_advisory_lock($1)", &[&SETUP_LOCK])?;
    let exists = "SELECT to_regclass('workflow.format') IS NOT NULL";
    if !client.query_one(exists, &[])?.try_get::<_, bool>(0)? {
        if create {
            client.batch_execute(include_str!("schema.sql"))?;
        }
        return Ok(create);
    }
    match client.query_one("SELECT version FROM workflow.format", &[])?.try_get(0)? {
        FORMAT => Ok(true),
        format => Err(crate::store::other_format(format, FORMAT).into()),
    }
}
