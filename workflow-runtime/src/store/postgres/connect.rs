//! Connections: the URL, TLS, the pool, trying again, and setting up the schema.

use super::Outcome;
use postgres::config::{Host, SslMode};
use postgres::error::SqlState;
use postgres::{Client, Config};
use r2d2_postgres::{PostgresConnectionManager, r2d2};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use std::time::{Duration, Instant};
use std::{error::Error, sync::Arc, thread};
use tokio_postgres_rustls::MakeRustlsConnect;
use url::Url;

const FORMAT: i32 = 1;
/// "WkFl", as an advisory lock.
const SETUP_LOCK: i64 = 0x576b_466c;
const CONNECTIONS: u32 = 6;

pub(super) struct Pool(r2d2::Pool<PostgresConnectionManager<MakeRustlsConnect>>);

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

impl Pool {
    /// Gives `None` if the database has no store and `create` is false.
    pub fn open(url: &str, create: bool) -> Outcome<Option<Self>> {
        let (config, tls) = configure(url)?;
        // Not through the pool, which would wait out its timeout before it told of a wrong password.
        if !set_up(&mut config.connect(tls.clone())?, create)? {
            return Ok(None);
        }
        let pool = r2d2::Pool::builder()
            .max_size(CONNECTIONS)
            .min_idle(Some(1))
            .test_on_check_out(false)
            .connection_timeout(Duration::from_secs(2))
            .error_handler(Box::new(r2d2::NopErrorHandler));
        Ok(Some(Self(pool.build_unchecked(PostgresConnectionManager::new(config, tls)))))
    }

    /// Runs `query`, and again for as long as `patience` if the server is away or asks for that.
    pub fn with<T>(
        &self,
        patience: Duration,
        query: impl Fn(&mut Client) -> Result<T, postgres::Error>,
    ) -> Outcome<T> {
        let began = Instant::now();
        loop {
            let error: Box<dyn Error + Send + Sync> =
                match self.0.get().map(|mut it| query(&mut it)) {
                    Ok(Ok(value)) => return Ok(value),
                    Ok(Err(error)) if !is_passing(&error) => return Err(error.into()),
                    Ok(Err(error)) => error.into(),
                    Err(error) => error.into(),
                };
            if began.elapsed() >= patience {
                return Err(error);
            }
            thread::sleep(
                Duration::from_millis(20) + (began.elapsed() / 4).min(Duration::from_secs(1)),
            );
        }
    }
}

fn is_passing(error: &postgres::Error) -> bool {
    match error.code() {
        // Connection faults, shutdowns, deadlocks, and a primary that has become a standby.
        Some(code) => {
            ["08", "57P", "40"].iter().any(|class| code.code().starts_with(class))
                || *code == SqlState::READ_ONLY_SQL_TRANSACTION
        }
        None => error.is_closed() || error.source().is_some_and(|it| it.is::<std::io::Error>()),
    }
}

fn configure(url: &str) -> Outcome<(Config, MakeRustlsConnect)> {
    if redact(url) == "postgres://.." {
        return Err("it is not a URL; percent-encode any @, /, ? or # in its password".into());
    }
    // The client library knows neither `sslrootcert` nor the `verify-` modes.
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let (tls, rest): (Vec<_>, Vec<_>) = query
        .split('&')
        .partition(|pair| pair.starts_with("sslmode=") || pair.starts_with("sslrootcert="));
    let tls = tls.join("&");
    let option =
        |name| url::form_urlencoded::parse(tls.as_bytes()).find(|it| it.0 == name).map(|it| it.1);
    let mut config: Config = format!("{base}?{}", rest.join("&")).parse()?;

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
    Ok((config, MakeRustlsConnect::new(tls.with_no_client_auth())))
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
