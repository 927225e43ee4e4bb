//! Search over past sessions, which no master is given unasked.

use super::error::{at, refuse_if};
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

impl Ops {
    /// Searches what masters and workers have said: the masters' session files, and then the agent
    /// calls of the runs in the store.
    pub fn search(&self, text: &str, limit: usize) -> Result<Vec<Hit>> {
        refuse_if!(text.trim().is_empty(), invalid, "the text to search for is empty");
        if let Some(archive) = &self.archive {
            return archive.search(text, limit);
        }
        let (wanted, mut hits) = (text.to_lowercase(), Vec::new());
        let hit = |source, said: &Value| Some(Hit { source, excerpt: excerpt(said, &wanted)? });
        let transcripts = self.masters()?.into_iter().filter_map(|it| it.transcript);
        for path in BTreeSet::from_iter(transcripts) {
            let path = self.root.join(path);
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
                hits.extend(hit(format!("{}:{number}", path.display()), &value));
            }
        }
        self.with_runner(async |runner| {
            for run in runner.list(RunFilter::new()).await? {
                let mut events = runner.events_so_far(&run.id, 0);
                while hits.len() < limit
                    && let Some((cursor, event)) = events.try_next().await?
                {
                    if let Event::StepFinished(finished) = event
                        && finished.attempts > 0
                        && let Some(transcript) = runner.transcript(&run.id, cursor).await?
                    {
                        let source = format!("{} {}", run.id, finished.step.key);
                        hits.extend(hit(source, &transcript));
                    }
                }
            }
            Ok(hits)
        })
    }
}
