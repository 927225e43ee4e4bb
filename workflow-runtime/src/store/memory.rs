//! A store that lasts as long as the process.

use super::*;
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Weak;

/// A store in memory, for tests and for runs that need not outlive the process.
///
/// A clone shares the data but is an owner of its own, as another process would be.
#[derive(Default)]
pub struct Memory {
    tables: Arc<Mutex<Tables>>,
    alive: Arc<()>,
}

#[derive(Default)]
struct Tables {
    runs: BTreeMap<u64, Run>,
    ids: HashMap<(String, String), u64>,
    counters: HashMap<(String, String), u64>,
    last_run: u64,
}

struct Run {
    row: RunRow,
    owner: Weak<()>,
    entries: Vec<(u64, Vec<u8>)>,
    blobs: HashMap<String, Vec<u8>>,
    /// Each with its place among the run's decisions, or 0.
    questions: BTreeMap<u64, (QuestionRow, u64)>,
    message_keys: HashSet<String>,
}

impl Memory {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Clone for Memory {
    fn clone(&self) -> Self {
        Self { tables: self.tables.clone(), alive: Arc::default() }
    }
}

impl Run {
    fn last_entry(&self) -> u64 {
        self.entries.last().map_or(0, |(number, _)| *number)
    }

    fn state(&self) -> RunState {
        let orphaned = self.row.state.is_owned() && self.owner.strong_count() == 0;
        if orphaned { RunState::Interrupted } else { self.row.state }
    }

    fn read(&self) -> RunRow {
        RunRow { state: self.state(), ..self.row.clone() }
    }

    fn change(&mut self, changes: &[Change]) {
        for change in changes.iter().cloned() {
            match change {
                Change::Append(number, entry) => self.entries.push((number, entry)),
                Change::Put(name, bytes) => drop(self.blobs.insert(name, bytes)),
                Change::Ask { id, key, body } => {
                    let run = self.row.lease.run;
                    let row = QuestionRow { run, id, key, body, decision: None, closed: false };
                    self.questions.insert(id, (row, 0));
                }
                Change::Close(id) => {
                    self.questions.entry(id).and_modify(|(row, _)| row.closed = true);
                }
                Change::State(state, details) => {
                    (self.row.state, self.row.details, self.row.updated) =
                        (state, details, now_ms());
                }
            }
        }
    }

    fn take(&mut self, owner: &Arc<()>, changes: &[Change]) -> Written {
        self.row.lease.epoch += 1;
        (self.row.state, self.row.halt) = (RunState::Pending, None);
        self.owner = Arc::downgrade(owner);
        self.change(changes);
        Written::Owner(Box::new(self.read()))
    }
}

impl Tables {
    fn at(&mut self, lease: &Lease) -> Option<&mut Run> {
        self.runs.get_mut(&lease.run).filter(|run| run.row.lease == *lease)
    }

    fn create(&mut self, runtime: &str, workflow: &str, id: Option<&str>) -> Option<&mut Run> {
        let taken = |id: &str| self.ids.contains_key(&(runtime.into(), id.into()));
        let id = match id {
            Some(id) if taken(id) => return None,
            Some(id) => id.to_owned(),
            None => {
                let counter = self.counters.entry((runtime.into(), workflow.into())).or_default();
                *counter = (*counter + 1..).find(|n| !taken(&format!("{workflow}:{n}")))?;
                format!("{workflow}:{counter}")
            }
        };
        self.last_run += 1;
        self.ids.insert((runtime.into(), id.clone()), self.last_run);
        let row = RunRow {
            lease: Lease { run: self.last_run, epoch: 0 },
            runtime: runtime.into(),
            id,
            workflow: workflow.into(),
            state: RunState::Pending,
            halt: None,
            decisions: 0,
            created: now_ms(),
            updated: now_ms(),
            details: String::new(),
        };
        let (owner, entries, blobs, questions) = Default::default();
        Some(self.runs.entry(self.last_run).or_insert(Run {
            row,
            owner,
            message_keys: HashSet::new(),
            entries,
            blobs,
            questions,
        }))
    }

    fn apply(&mut self, write: &Write, owner: &Arc<()>) -> Option<Written> {
        match write {
            Write::Create { runtime, workflow, id, changes } => {
                return Some(self.create(runtime, workflow, id.as_deref())?.take(owner, changes));
            }
            Write::Claim(lease, changes) => {
                let run = self.at(lease).filter(|run| !run.state().is_owned())?;
                let is_current = run.last_entry() < Change::first_entry(changes);
                return is_current.then(|| run.take(owner, changes));
            }
            Write::Change(lease, changes) => {
                self.at(lease).filter(|run| run.row.state.is_owned())?.change(changes);
            }
            Write::Halt(lease, halt) => {
                let row = &mut self.at(lease)?.row;
                row.halt = row.halt.max(Some(*halt));
            }
            Write::Decide { run, id, decision } => {
                let run = self.runs.get_mut(run)?;
                let question = run.questions.get_mut(id);
                let (row, place) = question.filter(|(row, place)| *place == 0 && !row.closed)?;
                run.row.decisions += 1;
                (row.decision, *place) = (Some(decision.clone()), run.row.decisions);
            }
            Write::Leave { run, name, bytes } => {
                self.runs.get_mut(run)?.blobs.insert(name.clone(), bytes.clone());
            }
            Write::Delete(lease) => {
                self.at(lease).filter(|run| !run.state().is_owned())?;
                let row = self.runs.remove(&lease.run)?.row;
                self.ids.remove(&(row.runtime, row.id));
            }
        }
        Some(Written::Done)
    }

    /// The runs with these numbers, or all, oldest first.
    fn among(&self, numbers: Option<Vec<u64>>) -> Vec<&Run> {
        let Some(mut numbers) = numbers else { return self.runs.values().collect() };
        numbers.sort_unstable();
        numbers.dedup();
        numbers.iter().filter_map(|number| self.runs.get(number)).collect()
    }
}

fn fits(wanted: &Option<String>, value: &str) -> bool {
    wanted.as_deref().is_none_or(|wanted| wanted == value)
}

impl Store for Memory {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        let mut tables = self.tables.lock();
        let apply = |write| tables.apply(write, &self.alive).unwrap_or(Written::Refused);
        Ok(writes.iter().map(apply).collect())
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        let tables = self.tables.lock();
        let by_id = query.runtime.clone().zip(query.id.clone());
        let by_id = by_id.map(|id| tables.ids.get(&id).copied().into_iter().collect());
        let runs = tables.among(query.numbers.clone().or(by_id)).into_iter().rev().filter(|run| {
            fits(&query.runtime, &run.row.runtime)
                && fits(&query.id, &run.row.id)
                && fits(&query.workflow, &run.row.workflow)
                && query.states.as_ref().is_none_or(|states| states.contains(&run.state()))
        });
        Ok(runs.take(query.limit.unwrap_or(usize::MAX)).map(Run::read).collect())
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        let tables = self.tables.lock();
        let entries = tables.runs.get(&run).map_or(&[][..], |run| &run.entries);
        let first = entries.partition_point(|(number, _)| *number <= after);
        Ok(entries[first..].iter().take(limit).cloned().collect())
    }

    fn last_entry(&self, run: u64) -> StoreResult<u64> {
        Ok(self.tables.lock().runs.get(&run).map_or(0, |run| run.last_entry()))
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        Ok(self.tables.lock().runs.get(&run).and_then(|run| run.blobs.get(name).cloned()))
    }

    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>> {
        let tables = self.tables.lock();
        let runs = tables.among(query.run.map(|run| vec![run])).into_iter();
        let runs = runs.filter(|run| fits(&query.runtime, &run.row.runtime));
        let ids = query.ids.clone().unwrap_or(0..u64::MAX);
        let questions = runs.flat_map(|run| run.questions.range(ids.clone())).map(|it| it.1);
        let questions = questions.filter(|(row, place)| {
            fits(&query.key, &row.key)
                && !(query.open && row.closed)
                && query.decided_after.is_none_or(|after| *place > after)
        });
        Ok(questions.map(|(row, _)| row.clone()).collect())
    }

    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        let mut tables = self.tables.lock();
        let Some(to) = tables.runs.get_mut(&run) else { return Ok(false) };
        if !to.message_keys.insert(key.into()) {
            return Ok(false);
        }
        to.row.decisions += 1;
        let (id, key, body) = (MESSAGE_IDS + to.row.decisions, key.into(), body.into());
        let row = QuestionRow { run, id, key, body, decision: Some(String::new()), closed: false };
        to.questions.insert(id, (row, to.row.decisions));
        Ok(true)
    }

    fn blocks(&self) -> bool {
        false
    }
}
