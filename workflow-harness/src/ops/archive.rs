//! Search over past sessions, which no master is given unasked.

use super::error::{at, invalid};
use super::work::with_runner;
use super::{Ops, Result};
use futures_util::TryStreamExt;
use serde::Serialize;
use serde_json::Value;
use std::io::{BufRead, BufReader, ErrorKind};
use std::{collections::BTreeSet, fs::File};
use workflow_runtime::{Event, RunFilter};

/// Characters on either side of a match.
const MARGIN: usize = 80;

/// Stored transcripts.
pub trait Archive: Send + Sync {
    /// At most `limit` places that hold the text, in any case.
    fn search(&self, text: &str, limit: usize) -> Result<Vec<Hit>>;
}

/// A place in a transcript.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Hit {
    /// Where to read more: `FILE:LINE`, or `RUN KEY`.
    pub source: String,
    /// The match, with a little around it.
    pub excerpt: String,
}

/// The first match in any of a value's strings. `wanted` is in lower case.
fn excerpt(value: &Value, wanted: &str) -> Option<String> {
    match value {
        Value::String(text) => {
            let lower = text.to_lowercase();
            let start = lower[..lower.find(wanted)?].chars().count().saturating_sub(MARGIN);
            Some(text.chars().skip(start).take(2 * MARGIN + wanted.chars().count()).collect())
        }
        Value::Array(items) => items.iter().find_map(|it| excerpt(it, wanted)),
        Value::Object(fields) => fields.values().find_map(|it| excerpt(it, wanted)),
        _ => None,
    }
}

/// The masters' session files, and then the agent calls of the runs in the store.
struct Stored<'a>(&'a Ops);

impl Archive for Stored<'_> {
    fn search(&self, text: &str, limit: usize) -> Result<Vec<Hit>> {
        let (Self(ops), wanted, mut hits) = (self, text.to_lowercase(), Vec::new());
        for path in BTreeSet::from_iter(ops.masters()?.into_iter().filter_map(|it| it.transcript)) {
            let path = ops.root.join(path);
            let file = match File::open(&path) {
                // Agents delete their old sessions.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file.map_err(at(&path))?,
            };
            for (line, number) in BufReader::new(file).split(b'\n').zip(1u64..) {
                if hits.len() >= limit {
                    return Ok(hits);
                }
                let line = line.map_err(at(&path))?;
                let value = serde_json::from_slice(&line)
                    .unwrap_or_else(|_| String::from_utf8_lossy(&line).into());
                let hit = |excerpt| Hit { source: format!("{}:{number}", path.display()), excerpt };
                hits.extend(excerpt(&value, &wanted).map(hit));
            }
        }
        with_runner(&ops.store, &ops.runtime, async |runner| {
            for run in runner.list(RunFilter::new()).await? {
                let mut events = runner.events_so_far(&run.id, 0);
                while hits.len() < limit
                    && let Some((cursor, event)) = events.try_next().await?
                {
                    if let Event::StepFinished(finished) = event
                        && finished.attempts > 0
                        && let Some(transcript) = runner.transcript(&run.id, cursor).await?
                    {
                        let hit = |excerpt| Hit {
                            source: format!("{} {}", run.id, finished.step.key),
                            excerpt,
                        };
                        hits.extend(excerpt(&transcript, &wanted).map(hit));
                    }
                }
            }
            Ok(hits)
        })
    }
}

impl Ops {
    /// Searches what masters and workers have said.
    pub fn search(&self, text: &str, limit: usize) -> Result<Vec<Hit>> {
        if text.trim().is_empty() {
            return Err(invalid("the text to search for is empty"));
        }
        self.archive.as_deref().unwrap_or(&Stored(self)).search(text, limit)
    }
}
