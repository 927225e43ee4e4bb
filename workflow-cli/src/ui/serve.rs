//! `serve`: hosts a store's runs, behind the HTTP API and the inspector.

use super::guard::{self, Guard, Token};
use super::{App, site};
use crate::commands::Person;
use crate::exit::{Exit, Failure, Outcome};
use crate::session::{IfMissing, Session};
use crate::{config::Config, output, signals::Signals, text::line};
use axum::serve::ListenerExt;
use std::io::{self, IsTerminal};
use std::{net::SocketAddr, num::NonZeroUsize, sync::Arc, time::Duration};
use tokio::net::TcpListener;
use workflow_runtime::{ErrorKind, Event, RunState, RuntimeId};

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// The address and port. With port 0, it is a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7070")]
    listen: SocketAddr,
    /// The SHA-256 of the API's token, in hex [default: on a terminal, make a token and print it]
    #[arg(long, value_name = "HEX", env = "WORKFLOW_TOKEN_SHA256", value_parser = hex)]
    token_sha256: Option<Token>,
    /// The most agent calls in flight, over all runs [default: 16]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// How long the steps in flight may take to finish when it shuts down
    #[arg(long, value_name = "TIME", default_value = "30s")]
    grace: humantime::Duration,
    /// Take up the runs of other directories too, which have moved here
    #[arg(long)]
    moved: bool,
    /// Keep each step that an edit has changed, in the runs that it finds when it starts
    #[arg(long, value_name = "changed", value_parser = ["changed"])]
    keep: Option<String>,
    #[command(flatten)]
    person: Person,
}

fn hex(text: &str) -> Result<Token, &'static str> {
    text.parse().map_err(|_| "write 64 hex digits, as `printf %s TOKEN | sha256sum` prints them")
}

impl Serve {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let is_seen = io::stdout().is_terminal();
        if self.token_sha256.is_none() && !is_seen {
            return Err(Failure::usage(
                "a token is printed only to a terminal, as agents may read a log; choose one, and \
                 give --token-sha256 what `printf %s TOKEN | sha256sum` prints",
            ));
        }
        // Tokens pass through its memory, which agents of the same user could otherwise read.
        #[cfg(target_os = "linux")]
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)
            .map_err(io::Error::from)?;
        let (config, mut signals) = (Config::load()?, Signals::listen()?);
        let listener = TcpListener::bind(self.listen).await.map_err(|error| {
            Failure::failed(format_args!("cannot listen on {}: {error}", self.listen))
        })?;
        let store = session.store(IfMissing::Create)?;
        let runner = session.runner(store, &config, |builder| {
            #[cfg(feature = "js")]
            let builder = builder.interpreter(crate::script::interpreter(config.clone()));
            let calls = self.concurrency.or(config.limits.concurrency);
            calls
                .into_iter()
                .fold(builder.on_event(report), |it, calls| it.concurrency(calls.get()))
        })?;
        let mut recover = runner.recover().on_error(|run, error| {
            // It is shutting down, or another host has been quicker.
            if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Waiting) {
                return;
            }
            output::note(format_args!(
                "{} cannot go on: {}",
                line(run, 256),
                line(error.message(), 999)
            ));
        });
        recover = self.keep.into_iter().fold(recover, |it, keep| it.keep(keep));
        if self.moved { recover.cwd(".") } else { recover }.host().await?;

        let (address, made) = (listener.local_addr()?, guard::token()?.to_string());
        let guard = Arc::new(Guard::new(self.token_sha256.or(Some(guard::digest(&made))))?);
        let token =
            if self.token_sha256.is_none() { format!("Token: {made}\n") } else { "".into() };
        let page =
            if is_seen { format!("Inspector: {}\n", guard.invite(address)?) } else { "".into() };
        output::print(&format!("API: http://{address}/api\n{token}{page}"))?;
        if !address.ip().is_loopback() {
            output::note("warning: this is plain HTTP, so put a proxy with TLS in front of it");
        }

        let app = App::new(runner.clone(), session, &self.person, Some(config));
        let site = site(app, guard.clone(), false).merge(guard::invitations(guard, address));
        // An event must not wait for the next to fill its packet.
        let listener = listener.tap_io(|stream| _ = stream.set_nodelay(true));
        tokio::select! {
            served = axum::serve(listener, site) => served?,
            () = signals.next() => {}
        }
        output::note("Finishing the steps in flight. Ctrl-C again cancels them.");
        tokio::select! {
            ended = runner.shutdown(*self.grace) => return Ok(ended.map(|()| Exit::Done)?),
            () = signals.next() => {}
        }
        tokio::select! {
            ended = runner.shutdown(Duration::ZERO) => ended?,
            () = signals.next() => {}
        }
        Ok(Exit::Interrupted)
    }
}

fn report(_: &RuntimeId, run: &str, event: &Event) {
    if matches!(event, Event::Ended { state: RunState::Failed, .. }) {
        output::note(format_args!("{} failed", line(run, 256)));
    }
}
