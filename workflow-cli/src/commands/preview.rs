//! `--dry-run`.

use super::{Format, closing::reason};
use crate::exit::{Exit, Outcome};
use crate::text::{count, line, number, table};
use serde_json::Value;
use workflow_runtime::{Estimate, Launch, Preview, Usd};

/// Keys that are named in one list.
const LISTED: usize = 10;

/// Lists what a resume would execute, and why.
pub(super) async fn resume(launch: Launch<Value>, format: &Format) -> Outcome {
    let preview = launch.dry_run().await?;
    format.print(&preview, || {
        let (replayed, run) = (count(preview.replayed, "step"), preview.would_run.len() as u64);
        let rows = preview.would_run.iter().map(|(step, why)| {
            [format!("  {}", line(&step.key, 999)), line(&step.label, 60), why.to_string()]
        });
        let (rows, run) = (table(&rows.collect::<Vec<_>>()), number(run));
        let more =
            if preview.complete { "" } else { "More may follow, depending on new results.\n" };
        format!(
            "{replayed} would be replayed and {run} executed.\n{rows}{}{more}",
            ending(&preview)
        )
    })?;
    Ok(exit(&preview))
}

/// Counts what a new run would call.
pub(super) async fn estimate(launch: Launch<Value>, format: &Format) -> Outcome {
    let estimate = launch.estimate().await?;
    format.print(&estimate, || calls(&estimate))?;
    Ok(exit(&estimate.preview))
}

fn exit(preview: &Preview) -> Exit {
    if preview.error.is_some() { Exit::Failed } else { Exit::Done }
}

fn calls(Estimate { preview, calls, unfollowed, .. }: &Estimate) -> String {
    let row = |name: &str, model: &str, calls, tokens: Option<u64>, usd: Option<Usd>| {
        let unknown = || "unknown".into();
        let (tokens, usd) = (tokens.map_or_else(unknown, number), usd.map(|usd| usd.to_string()));
        [line(name, 60), line(model, 60), number(calls), tokens, usd.unwrap_or_else(unknown)]
    };
    let mut rows =
        vec![["AGENT", "MODEL", "CALLS", "TOKENS AT MOST", "COST AT MOST"].map(String::from)];
    let (mut all, mut tokens, mut usd) = (0, Some(0_u64), Some(Usd::ZERO));
    for it in calls {
        let model = it.model.as_deref().unwrap_or("-");
        rows.push(row(&it.agent, model, it.count, it.max_tokens, it.max_usd));
        all += it.count;
        tokens = tokens.zip(it.max_tokens).map(|(sum, more)| sum.saturating_add(more));
        usd = usd.zip(it.max_usd).map(|(sum, more)| sum + more);
    }
    rows.push(row("total", "", all, tokens, usd));

    let others = count(preview.would_run.len() as u64 - all, "other step");
    let mut text = format!("It would make {} and run {others}.\n", count(all, "agent call"));
    if all > 0 {
        text += &format!("\n{}\n", table(&rows));
    }
    text += "Results were made up: each list has one item and each yes-or-no is yes.\n\
             Repairs and an agent's further turns cost extra. Nothing was executed or stored.\n";
    let stuck = unfollowed.iter().map(|key| format!("{key}: no result was made up to go on with"));
    text + &listed("It was not followed past", stuck) + &ending(preview)
}

fn ending(preview: &Preview) -> String {
    let asked = preview.would_ask.iter().map(|(key, kind)| format!("{key}: {kind}"));
    listed("It would ask", asked)
        + &listed("It ended in an error", preview.error.iter().map(reason))
}

fn listed(title: &str, lines: impl ExactSizeIterator<Item = String>) -> String {
    let more = lines.len().saturating_sub(LISTED) as u64;
    let mut text: String = lines.take(LISTED).map(|it| format!("  {}\n", line(&it, 300))).collect();
    if more > 0 {
        text += &format!("  and {} more\n", number(more));
    }
    if text.is_empty() { text } else { format!("{title}:\n{text}") }
}
