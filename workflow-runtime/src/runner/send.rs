//! Messages to runs.

use super::{Runner, conflict};
use crate::engine::gate::check_name;
use crate::record::{Details, Sent, stored};
use crate::store::QuestionQuery;
use crate::types::{Error, Hash, Result, RunError, clock, json};
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde_json::Value;
use std::fmt;

/// Made by [`Runner::send`]. Awaiting it gives false if the message is a repeat, which is dropped.
#[must_use = "nothing is sent until this is awaited"]
pub struct Sending {
    runner: Runner,
    run: String,
    name: String,
    value: Result<Value>,
    id: Option<String>,
}

impl Runner {
    /// Queues a message for the run to [receive](crate::Ctx::receive), whether or not it is waiting
    /// for one, and returns once that is stored. Only a run whose workflow has returned refuses it.
    ///
    /// If the run is live in any process, or a runner has it in the background, it goes on;
    /// otherwise resume it.
    ///
    /// ```
    /// # use workflow_runtime::prelude::*;
    /// # async fn webhook(runner: Runner, delivery: &str) -> Result<()> {
    /// runner.send("order-7", "paid", &1250).id(delivery).await?;
    /// # Ok(()) }
    /// ```
    pub fn send(&self, id: &str, name: &str, value: &(impl Serialize + ?Sized)) -> Sending {
        let value = json::value(value).map_err(|it| it.context("the message cannot be stored"));
        Sending { runner: self.clone(), run: id.into(), name: name.into(), value, id: None }
    }
}

impl Sending {
    /// Drops it if the run has been sent one with this name and id, as when a webhook comes twice.
    pub fn id(self, id: impl fmt::Display) -> Self {
        Self { id: Some(id.to_string()), ..self }
    }

    async fn store(self) -> Result<bool> {
        let Self { runner, run: run_id, name, value, id } = self;
        // An agent could otherwise say for itself that it has been paid.
        runner.require_person("send a message")?;
        check_name(&name)?;
        let id = match id {
            // An unset variable must not make all messages one.
            Some(id) if id.is_empty() => return Err(Error::invalid("the message's id is empty")),
            Some(id) => id,
            None => format!("{:x} {:x}", clock::entropy(), clock::entropy()),
        };
        let key = format!("#message {}", Hash::of(&(&name, id))?.short_hex());
        let row = runner.row(&run_id).await?;
        let (run, has_returned) = (row.lease.run, Details::of(&row)?.has_returned(&row));
        let body = stored(&Sent { name, value: value?, at: runner.shared.clock.now() }, &key)?;
        let send = runner.shared.db.read(move |store| {
            if !has_returned {
                return store.send(run, &key, &body).map(Some);
            }
            let same = QuestionQuery { run: Some(run), key: Some(key), ..QuestionQuery::default() };
            Ok(store.questions(&same)?.first().map(|_| false))
        });
        let is_new = send.await?.ok_or_else(|| {
            conflict(format_args!(
                "the workflow of run {run_id} has returned, so it takes no messages"
            ))
        })?;
        match is_new {
            true => runner.tell(&run_id).await?,
            // This fails if it was refused because the run has just been deleted.
            false => _ = runner.row(&run_id).await?,
        }
        Ok(is_new)
    }
}

impl IntoFuture for Sending {
    type Output = Result<bool, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.store().await.map_err(Error::into_std) })
    }
}
