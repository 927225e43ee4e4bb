//! Support tickets through classify, draft and check.
//!
//! ```text
//! cargo triage [FOLDER] [--model MODEL]
//! ```

mod agents;
#[cfg(test)]
mod tests;
mod tickets;

pub use agents::Topic;
use agents::{Check, Class, Draft, Promise};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use workflow_runtime::prelude::*;

/// The folder of sample tickets.
pub const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tickets");

/// What became of one ticket.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum Report {
    /// It has a reply, which needs a person's approval if it promises money.
    Answered { ticket: String, topic: Topic, reply: String, needs_approval: bool },
    /// It could not be read or answered.
    Failed { ticket: String, error: String },
}

/// Answers each support ticket in a folder.
///
/// A bad ticket fails only itself; the run fails if all do.
#[workflow]
pub async fn triage(ctx: &mut Ctx, folder: PathBuf) -> Result<Vec<Report>> {
    let (classifier, drafter, checker) =
        (agents::classifier(), agents::drafter(), agents::checker());
    let tickets = tickets::list(ctx, &folder).await?;

    ctx.phase("Triage");
    let outcomes = pipeline!(
        ctx,
        &tickets,
        async |ctx, ticket| tickets::read(ctx, ticket).await,
        async |ctx, text| {
            let class = ctx.agent(&classifier, format!("Ticket: {text}")).output::<Class>().await?;
            Ok((text, class.topic))
        },
        async |ctx, (text, topic)| {
            let goal = format!("Ticket: {text}\nPolicy: {}", topic.policy());
            Ok((topic, ctx.agent(&drafter, goal).output::<Draft>().await?.reply))
        },
        async |ctx, (topic, reply), ticket| {
            let check = ctx.agent(&checker, format!("Reply: {reply}")).output::<Check>().await?;
            let needs_approval = check.promise == Promise::Money;
            Ok(Report::Answered { ticket: ticket.name.clone(), topic, reply, needs_approval })
        },
    )
    .key(|ticket| ticket.name.clone())
    .await?;

    let outcomes: Vec<_> = tickets.into_iter().map(|ticket| ticket.name).zip(outcomes).collect();
    if let [(name, Err(error)), rest @ ..] = &outcomes[..]
        && rest.iter().all(|(_, outcome)| outcome.is_err())
    {
        return Err(error.clone().context(format_args!("no ticket was answered: {name}")));
    }
    let reports = outcomes.into_iter().map(|(ticket, outcome)| {
        outcome.unwrap_or_else(|error| Report::Failed { ticket, error: error.to_string() })
    });
    Ok(reports.collect())
}
