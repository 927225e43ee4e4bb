//! What the body of a step, or an executor, can see.

use crate::engine::agent::{Text, Turns};
use crate::engine::{AgentRuntime, Services};
use crate::record::Details;
use crate::types::{Error, ErrorKind, Event, Hash, Key, Quote, Result, Usage, Usd};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{any, fmt, sync::Arc, time::Duration};
use tokio::sync::Notify;

/// The context of one executing step. It cannot start other steps. Clones are cheap.
#[derive(Clone)]
pub struct StepCtx(pub(crate) Arc<Shared<dyn Host>>);

/// The process in which a step executes: its run's owner, or a worker that reports to the owner.
pub(crate) trait Host: Send + Sync {
    fn run(&self) -> RunView<'_>;
    /// What tells this run from all others, and this attempt from earlier ones.
    fn instance(&self) -> (Hash, u64);
    fn log(&self, text: String);
    fn notify(&self, event: Event);
    fn remember<'a>(&'a self, name: &'a str, value: &'a str) -> BoxFuture<'a, Result<String>>;
    fn charge(&self, usage: Usage, cost: Option<Usd>);
    fn cost(&self) -> Option<Usd>;
    fn forfeit(&self);
    fn reserve_again<'a>(
        &'a self,
        quote: Quote,
        model: Option<&'a str>,
    ) -> BoxFuture<'a, Result<()>>;
    /// See [`ext::top_up`](crate::ext::top_up).
    fn top_up<'a>(&'a self, quote: Quote, model: &'a str) -> BoxFuture<'a, Result<()>>;
    /// `None` unless the step is an agent.
    fn turns(&self) -> Option<&dyn Turns>;
    /// The step has streamed text that nobody has taken yet.
    fn has_text(&self, _: &StepCtx) {}
    /// Whether readers may have text from another execution at the step's key.
    fn has_run_before(&self) -> bool {
        false
    }
    /// Whether tool calls are in flight, which end by themselves when the run is stopped.
    fn is_calling(&self) -> bool {
        false
    }
}

/// What any host knows of a step's run.
pub(crate) struct RunView<'a> {
    pub id: &'a str,
    pub number: u64,
    pub details: &'a Details,
    pub runtime: &'a AgentRuntime,
    pub services: &'a Services,
}

/// What a step's idempotency key is made of.
pub(crate) enum Identity {
    /// Its key and this request.
    AtKey(Hash),
    /// Its branch, this request, and the entry of the last write before it. Unlike its key, those
    /// stay the same when an edit adds other steps.
    AfterWrite(Hash, u64),
    /// A `once` step's name and key, and with `across_runs` its agent runtime.
    Once(Arc<str>, Arc<str>, Option<Hash>),
}

/// What the clones of a [`StepCtx`] share.
pub(crate) struct Shared<H: ?Sized> {
    pub key: Arc<str>,
    identity: Identity,
    pub text: Mutex<Text>,
    transcript: Mutex<Vec<Value>>,
    cancelled: AtomicBool,
    watched: AtomicBool,
    cancel: Notify,
    pub host: H,
}

impl<H: Host> Shared<H> {
    pub fn new(key: Arc<str>, identity: Identity, host: H) -> Arc<Self> {
        Arc::new(Self {
            key,
            identity,
            text: Mutex::default(),
            transcript: Mutex::default(),
            cancelled: AtomicBool::new(false),
            watched: AtomicBool::new(false),
            cancel: Notify::new(),
            host,
        })
    }
}

impl StepCtx {
    /// Reports progress.
    pub fn log(&self, message: impl fmt::Display) {
        self.0.host.log(message.to_string());
    }

    /// The value of this type that the run's [`AgentRuntime`], or else the
    /// [runner](crate::RunnerBuilder::provide), was given.
    pub fn get<X: Send + Sync + 'static>(&self) -> Result<&X> {
        let RunView { runtime, services, .. } = self.0.host.run();
        runtime.resources.get().or_else(|| services.resources.get()).ok_or_else(|| {
            let name = any::type_name::<X>();
            let message = format_args!("no `{name}` was given to `Runner::builder().provide(..)`");
            Error::new(ErrorKind::NotFound, message).permanent()
        })
    }

    /// The step's key within its run.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// The run's id.
    pub fn run_id(&self) -> &str {
        self.0.host.run().id
    }

    /// 32 hexadecimal digits for a service that can tell a repeated request. They are the same each
    /// time that this step tries this request, and differ for every other step, run and store. A
    /// `once` step's depend only on its name and key, and forks share them; with `across_runs`, so
    /// do all runs of its agent runtime, in any store.
    pub fn idempotency_key(&self) -> String {
        let (key, run) = (&*self.0.key, self.0.host.run());
        let (family, number) =
            (Hash::of_bytes(run.details.nonce.as_bytes()), run.number.to_le_bytes());
        match &self.0.identity {
            Identity::AtKey(request) => family.then(&[&number, key.as_bytes(), &request.0]),
            Identity::AfterWrite(request, write) => family.then(&[
                &number,
                Key::new(key).branch().as_bytes(),
                &request.0,
                &write.to_le_bytes(),
            ]),
            Identity::Once(name, key, runtime) => {
                runtime.unwrap_or(family).then(&[name.as_bytes(), key.as_bytes()])
            }
        }
        .short_hex()
    }

    /// The value that the run has under `name`, which is `value` if it had none. It is stored
    /// before it is given out, holds across resumes and edits, and is inherited by forks.
    pub async fn remember(&self, name: &str, value: &str) -> Result<String> {
        self.0.host.remember(name, value).await
    }

    /// Completes when the step has timed out or its run is stopped.
    ///
    /// A step that never awaits this is simply dropped then. One that does gets ten seconds to
    /// clean up and return an error.
    pub async fn cancelled(&self) {
        self.0.watched.store(true, SeqCst);
        let cancel = self.0.cancel.notified();
        if !self.is_cancelled() {
            cancel.await;
        }
    }

    /// Whether the step has been cancelled, for work on another thread to check.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(SeqCst)
    }

    /// Adds tokens, and their cost if it is known, to the step's bill and the run's spend.
    ///
    /// Under a cap, a `#[step]` reserves the most that its function has charged in the run so far,
    /// and the first to execute goes alone. One whose cost varies can state a bound first, with
    /// [`reserve_again`](Self::reserve_again).
    pub fn charge(&self, usage: Usage, cost: Option<Usd>) {
        self.0.host.charge(usage, cost);
    }

    /// What the step has been charged so far, with the turns that it goes on from, if any of it had a price.
    pub fn cost(&self) -> Option<Usd> {
        self.0.host.cost()
    }

    /// Counts what is left of the reservation as spent, for a request that was cut off and whose
    /// cost nobody knows. Another request then needs [`reserve_again`](Self::reserve_again).
    pub fn forfeit(&self) {
        self.0.host.forfeit();
    }

    /// Settles the last call, and reserves the budget for one more to `model`. An executor that
    /// makes several billed calls quotes the first, and awaits this before each of the others.
    pub async fn reserve_again(&self, quote: Quote, model: Option<&str>) -> Result<()> {
        self.0.host.reserve_again(quote, model).await
    }

    /// Whether the run has a cap on dollars, so that a call must keep to its [`Quote`].
    pub fn has_dollar_cap(&self) -> bool {
        self.0.host.run().details.capped().usd.is_some()
    }

    /// Whether the run has a cap on tokens, likewise.
    pub fn has_token_cap(&self) -> bool {
        self.0.host.run().details.capped().tokens.is_some()
    }

    /// Adds to an agent step's [transcript](crate::Runner::transcript), which is stored with the
    /// next [turn](Self::record_turn), or when the step ends. The usual roles are `reasoning`, `assistant`, `call` (with the
    /// tool's name, and its arguments as the text) and `tool` (its result). The goal and the final
    /// reply are there already.
    pub fn transcribe(&self, role: &str, name: Option<&str>, text: &str) {
        self.transcript().push(json!({ "role": role, "name": name, "text": text }));
    }

    /// Tells progress displays that an executor is waiting before it calls `model` again.
    pub fn backing_off(&self, model: impl fmt::Display, wait: Duration) {
        let (key, model) = (self.0.key.clone(), model.to_string());
        self.0.host.notify(Event::BackingOff { key, model, wait });
    }

    pub(crate) fn transcript(&self) -> parking_lot::MutexGuard<'_, Vec<Value>> {
        self.0.transcript.lock()
    }

    /// Gives whether the step is watching.
    pub(super) fn cancel(&self) -> bool {
        self.0.cancelled.store(true, SeqCst);
        self.0.cancel.notify_waiters();
        self.0.watched.load(SeqCst) || self.0.host.is_calling()
    }
}

impl fmt::Debug for StepCtx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepCtx").field("run", &self.run_id()).field("key", &self.key()).finish()
    }
}
