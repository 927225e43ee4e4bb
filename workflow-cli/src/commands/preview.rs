//! `--dry-run`.

use super::{Format, closing::reason};
use crate::exit::Outcome;
use crate::text::{count, line, table};
use serde_json::Value;
use workflow_runtime::Launch;

/// Lists what a resume would execute, and why.
pub(super) async fn resume(launch: Launch<Value>, format: &Format) -> Outcome {
    let preview = launch.dry_run().await?;
    format.print(&preview, || {
        let (replayed, run) = (count(preview.replayed, "step"), preview.would_run.len() as u64);
        let mut text =
            format!("{replayed} would be replayed, and {} executed\n", count(run, "step"));
        let steps = preview.would_run.iter();
        let rows = steps.map(|(step, why)| {
            [format!("  {}", line(&step.key, 999)), line(&step.label, 60), why.to_string()]
        });
        text += &table(&rows.collect::<Vec<_>>());
        for (key, kind) in &preview.would_ask {
            text += &format!("It would ask at {}\n", line(&format!("{key}: {kind}"), 999));
        }
        match &preview.error {
            Some(error) => text += &format!("It would fail: {}\n", line(&reason(error), 999)),
            None if !preview.complete => text += "More may follow, depending on the new results.\n",
            None => {}
        }
        text
    })
}
