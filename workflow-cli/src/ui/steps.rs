//! The step trees of the runs being looked at, kept between requests, and their form on the wire.

use crate::advice::Advice;
use crate::text::{self, line};
use crate::tree::{Kind, Origin, Row, Site, Tree};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use tokio::sync::{Mutex, OwnedMutexGuard};
use workflow_runtime::{ErrorKind, Key, RunError, Runner};

/// Runs whose trees are kept.
const KEPT: usize = 8;
/// The characters of a label or an error that a row of the timeline gets.
const BRIEF: usize = 200;

/// A run's id, and when it was made: an id can be pruned and used again.
type Identity = (String, SystemTime);

/// The most recently used is last.
#[derive(Default)]
pub(super) struct Cache(parking_lot::Mutex<Vec<(Identity, Arc<Mutex<Steps>>)>>);

#[derive(Default)]
pub(super) struct Steps {
    pub tree: Tree,
    rows: Vec<Row>,
    /// Changes whenever the rows do.
    pub version: String,
    /// What to do next, which takes the whole record to find, and the version that it is for.
    pub advice: (String, Vec<Advice>),
}

impl Cache {
    /// A run's steps as they are now.
    pub async fn read(
        &self,
        runner: &Runner,
        id: &str,
    ) -> Result<OwnedMutexGuard<Steps>, RunError> {
        let (run, questions) = (runner.status(id).await?, runner.questions(id).await?);
        let mut steps = self.slot((run.id, run.created)).lock_owned().await;
        steps.tree.update(runner, id).await?;
        let (made, running) = (millis(run.created), run.state.is_owned());
        let version = format!("{made}-{}-{running}-{}", steps.tree.cursor, questions.len());
        if steps.version != version {
            (steps.rows, steps.version) = (steps.tree.rows("", running, &questions), version);
        }
        Ok(steps)
    }

    fn slot(&self, run: Identity) -> Arc<Mutex<Steps>> {
        let mut kept = self.0.lock();
        let known = kept.iter().position(|it| it.0 == run).map(|at| kept.remove(at).1);
        if kept.len() == KEPT {
            kept.remove(0);
        }
        kept.push_mut((run, known.unwrap_or_default())).1.clone()
    }
}

impl Steps {
    pub fn row(&self, key: &str) -> Result<&Row, RunError> {
        self.rows.iter().find(|row| &*row.key == key).ok_or_else(|| {
            RunError::new(ErrorKind::NotFound, format_args!("the run has no step {key:?}"))
        })
    }

    /// All rows, as `Steps` in `page/types.d.ts` has them. Each is an array, each text is sent
    /// once, and a branch of one step is left out, so that a large run loads in one go.
    pub fn json(&self) -> Vec<u8> {
        let epoch = self.rows.iter().filter_map(|row| row.started).min().unwrap_or(UNIX_EPOCH);
        let micros =
            |at: SystemTime| at.duration_since(epoch).unwrap_or_default().as_micros() as u64;
        let (mut texts, mut numbers) = (vec![String::new()], HashMap::new());
        // A text comes in two parts, so that a site's name needs no string for each row.
        let mut joined = |parts| {
            let add = |parts: &[&str; 2]| {
                texts.push(line(&parts.concat(), BRIEF));
                texts.len() - 1
            };
            *numbers.entry(parts).or_insert_with_key(add)
        };
        let notes = Vec::from_iter(self.rows.iter().map(note));
        let mut rows = Vec::with_capacity(self.rows.len());
        // The depths of the branches around a row that are left out.
        let mut lifted = Vec::new();
        for (index, (row, note)) in self.rows.iter().zip(&notes).enumerate() {
            lifted.retain(|depth| *depth < row.depth);
            let depth = row.depth - lifted.len();
            if row.is_needless(&self.rows[index + 1..]) {
                lifted.push(row.depth);
                continue;
            }
            let (mut name, mut around) = ("", "");
            for segment in Key::new(&row.key).segments() {
                (around, name) = (name, segment.name);
            }
            let site = match row.kind {
                Kind::Branch => 0,
                // All calls of one tool are one site.
                Kind::Tool => {
                    let tool = row.label.as_deref().and_then(|label| label.split(' ').next());
                    joined([tool.unwrap_or_default(), ""])
                }
                _ => joined(Site::of(name).without_visit()),
            };
            let mut text = |text: Option<_>| text.map_or(0, |text| joined([text, ""]));
            rows.push((
                &*row.key,
                depth,
                row.kind,
                row.state,
                text(row.label.as_deref()),
                text(row.phase.as_deref()),
                text(row.model.as_deref()),
                text(row.error.as_ref().map(|error| error.message())),
                row.started.map(micros),
                row.duration.map_or(0, |duration| duration.as_micros() as u64),
                row.tokens,
                row.cost,
                row.width.unwrap_or_default(),
                u8::from(row.origin.is_some_and(|origin| origin != Origin::Executed)),
                text(note.as_deref()),
                (site, around.parse::<u32>().unwrap_or_default()),
            ));
        }
        serde_json::to_vec(&(&self.version, millis(epoch), texts, rows)).expect("it is plain data")
    }
}

/// That a step is kept, or where an agent is.
fn note(row: &Row) -> Option<String> {
    let Some(agent) = &row.agent else {
        return row.kept.then(|| text::kept(row.kept_by.as_deref()));
    };
    let turn = (row.turns > 0).then(|| format!("turn {}", row.turns));
    Some(Vec::from_iter(turn.into_iter().chain(agent.call.clone())).join(" · "))
}

fn millis(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64() * 1e3
}
