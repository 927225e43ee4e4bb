//! Agent calls that another process executes.
//!
//! The run's owner keeps the record and the budget. It leaves a request in the store, a
//! [`Dispatcher`] takes a [`Ticket`] for it to some worker, and that worker's
//! [`serve`](crate::ext::serve) leaves the reply in the store.

mod call;
mod heartbeat;
mod link;
mod turns;
mod wire;
mod worker;

pub(crate) use worker::serve;

use crate::engine::Request;
use crate::record::Details;
use crate::runner::RunnerBuilder;
use crate::types::Result;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

impl RunnerBuilder {
    /// Has workers execute the agent calls that `dispatcher` takes. The runner's own
    /// [limit](Self::concurrency) then counts the calls that execute in it, whoever's they are.
    pub fn dispatcher(mut self, dispatcher: impl Dispatcher) -> Self {
        self.remote = Some(Box::new(call::Workers(Arc::new(dispatcher))));
        self
    }
}

/// Whether each model call needs a reservation.
fn is_capped(details: &Details) -> bool {
    details.shared.is_some() || details.budget.tokens.is_some() || details.budget.usd.is_some()
}

/// Takes agent calls to workers that share the runner's store.
pub trait Dispatcher: Send + Sync + 'static {
    /// Whether a worker can answer this prepared request. A call that may write, is isolated or
    /// continues a conversation is never offered.
    fn takes(&self, request: &Request) -> bool;

    /// The most agent calls that a run with these tags may have in flight, here and on workers.
    fn width(&self, tags: &BTreeMap<String, String>) -> usize;

    /// Has one worker [serve](crate::ext::serve) the ticket, and completes when it has. For a
    /// ticket that was sent before, by any process, it only waits.
    ///
    /// An error says that the worker was lost. If the store shows no sign of it either, the call is
    /// sent again under a new ticket, unless the error
    /// [ends the run](crate::ErrorKind::is_run_fatal). That is done four times, not counting a
    /// `Timeout` before any worker began. Dropping the future must leave the call going, for the
    /// run's next owner.
    fn send<'a>(&'a self, ticket: &'a Ticket) -> BoxFuture<'a, Result<()>>;

    /// Ends the wait for a ticket that no worker has taken. One that has learns from the store.
    fn cancel<'a>(&'a self, ticket: &'a Ticket) -> BoxFuture<'a, Result<()>>;
}

/// Names one execution of an agent call. It holds nothing of the request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    runtime: String,
    run: u64,
    id: String,
}

impl Ticket {
    /// An id that follows from the run, the step's key, its request and its attempt. The owner that
    /// takes over a run comes to the same ids for the calls that were in flight.
    pub fn id(&self) -> &str {
        &self.id
    }

    fn blob(&self, part: &str) -> String {
        format!("call/{}/{part}", self.id)
    }
}
