//! Executing another owner's agent call.

use super::Ticket;
use super::link::{WorkerLink, is_stopped};
use super::wire::{Order, Outcome};
use crate::engine::step::{Identity, Limits, Shared, Stopwatch};
use crate::engine::{Control, StepCtx};
use crate::runner::Runner;
use crate::store::Halt;
use crate::types::{Result, RunError};
use futures_util::future::select;
use std::{future::pending, pin::pin};
use tokio::time::Instant;

/// An error means that it left nothing in the store.
pub(crate) async fn serve(runner: &Runner, ticket: &Ticket) -> Result<()> {
    let services = &runner.shared.services;
    let _permit = services.agents.acquire(0, [0; 6]).await;
    let row = ticket.row(&services.db).await?;
    if is_stopped(&row) {
        return Ok(());
    }
    let runtime =
        runner.shared.agent_runtime(&row.runtime.parse().map_err(RunError::into_inner)?)?;
    let executor = runtime.require_executor()?;
    let link = WorkerLink::begin(services.clone(), runtime.clone(), row, ticket.clone());
    let Some(link) = link.await? else { return Ok(()) };
    let Some(order) = Order::read(&services.db, ticket).await? else { return Ok(()) };
    *link.recorded.lock() = order.recorded;
    let shared =
        Shared::new(order.step.place.key.clone(), Identity::AtKey(order.step.place.request), link);
    let (ctx, link, control) = (StepCtx(shared.clone()), &shared.host, Control::default());

    let give_up = async {
        select(pin!(link.until_unwanted()), pin!(link.relay(&ctx))).await;
        control.halt(Halt::Stop);
        pending().await
    };
    let began = Instant::now();
    let stopwatch = &Stopwatch::new(order.timeout);
    let limits = Limits { control: &control, stopwatch, unwanted: None, has_effects: false };
    let call = limits.run(&ctx, executor.execute(&order.request, &ctx));
    let (reply, cut_off) = select(pin!(call), pin!(give_up)).await.factor_first().0;
    link.tell_text(&ctx);
    let transcript = std::mem::take(&mut *ctx.transcript());
    let outcome = Outcome { reply, transcript, took: began.elapsed(), cut_off };
    // Being stopped is no outcome: the run may be resumed, and would be stopped again by it.
    link.finish(Some(outcome).filter(|it| it.reply.is_ok() || !control.is_cancelled())).await
}
