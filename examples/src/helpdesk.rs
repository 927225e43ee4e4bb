//! A shop's support desk, as a service. Each order has one run, which lasts for days.
//!
//! ```text
//! alias helpdesk='cargo run -q -p workflow-examples --bin helpdesk --'
//! helpdesk budget ann --max-usd 5 --per month
//! helpdesk serve        # prints a token on a terminal; name a model in workflow.toml, or with each start
//!
//! api() { path=$1; shift; curl -NH "Authorization: Bearer $TOKEN" "localhost:7070/api/$path" "$@"; }
//! api start --json '{"workflow": "helpdesk", "id": "7", "input": {"order": 7}, "charge_to": "ann"}'
//! api 'events?run=7' &                                    # the replies, as they are written
//! api 'send?run=7&name=paid&id=hook-1' --json '{"cents": 900}'
//! api 'send?run=7&name=says' --json '"It came broken. Please refund me."'
//! ```
//!
//! The refund then waits for a person, in the inspector or with `helpdesk approve 7`. The agent's
//! instructions are in `helpdesk.md`, if there is such a file. Edit it and restart: what has been
//! said stands, and the next reply follows the new text.

use serde_json::{Value, json};
use std::{fs::OpenOptions, io::Write, time::Duration};
use workflow_agents::tool;
use workflow_runtime::prelude::*;

const DAY: Duration = Duration::from_secs(86_400);

/// What the bank's webhook sends.
#[derive(Serialize, Deserialize)]
struct Payment {
    cents: u64,
}

/// Ships an order that is paid in time, and answers its customer until they have been silent for a week.
#[workflow]
pub async fn helpdesk(ctx: &mut Ctx, order: u64, pay_within_seconds: Option<u64>) -> Result<bool> {
    let time = pay_within_seconds.map_or(3 * DAY, Duration::from_secs);
    let both = parallel!(ctx, async |ctx| settle(ctx, order, time).await, async |ctx| {
        chat(ctx, order).await
    });
    let (is_shipped, chat) = both.await?;
    chat.and(is_shipped)
}

#[workflow]
async fn settle(ctx: &mut Ctx, order: u64, time: Duration) -> Result<bool> {
    let paid = match ctx.receive::<Payment>("paid").timeout(time).await {
        Err(error) if error.kind() == ErrorKind::Timeout => None,
        paid => Some(paid?.cents),
    };
    close_order(ctx, order, paid).await.map(|()| paid.is_some())
}

#[workflow]
async fn chat(ctx: &mut Ctx, order: u64) -> Result<()> {
    let (agent, mut last) = (ctx.named_agent("support")?, None);
    loop {
        let next = race!(
            ctx,
            async |ctx| ctx.receive::<String>("says").await.map(Some),
            async |ctx| ctx.receive::<()>("done").await.map(|()| None),
            async |ctx| ctx.sleep(7 * DAY).await.map(|()| None),
        );
        let Some(text) = next.await? else { return Ok(()) };
        let call = ctx.agent(&agent, format!("About order {order}: {text}")).retries(3);
        last = Some(match &last {
            Some(last) => call.continuing(last).detailed().await?,
            None => call.detailed().await?,
        });
    }
}

/// The agent, under these instructions.
pub fn support(instructions: &str) -> Agent {
    // An output limit keeps down what each call reserves of the customer's budget.
    Agent::new("support").instructions(instructions).tools(["refund"]).max_tokens(2000)
}

#[step(once = order)]
async fn close_order(_: &StepCtx, order: u64, paid: Option<u64>) -> Result<()> {
    send(&match paid {
        Some(cents) => json!({"ship": order, "cents": cents}),
        None => json!({"cancel": order}),
    })
}

/// Pays an order back in full.
#[tool(once = order, approve = Risk::G3)]
pub async fn refund(order: u64) -> Result<String> {
    send(&json!({"refund": order})).map(|()| "It has been paid back.".into())
}

/// Where a real shop would call its warehouse and its bank. Like them, the file cannot tell a
/// repeat from a new order.
fn send(order: &Value) -> Result<()> {
    let file = OpenOptions::new().create(true).append(true).open("outbox.jsonl");
    let mut file = file.map_err(|error| Error::from(error).not_performed())?;
    file.write_all(format!("{order}\n").as_bytes())?;
    Ok(file.sync_data()?)
}
