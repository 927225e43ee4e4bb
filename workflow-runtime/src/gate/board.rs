//! The questions of one attempt: asking, waiting, and hearing decisions.

use super::question::{Body, Decided, parse, stored};
use crate::record::Entry;
use crate::run::Run;
use crate::step::Leaf;
use crate::store::{Change, QuestionQuery, QuestionRow, Write};
use crate::{Error, QuestionKind, Result, clock};
use futures_util::future::{Either, select};
use parking_lot::Mutex;
use std::collections::{HashMap, HashSet};
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::task::{Poll, Waker};

#[derive(Default)]
pub(crate) struct Board(Mutex<State>);

#[derive(Default)]
struct State {
    /// Questions of earlier attempts that this one has not come to, by key and subject.
    earlier: HashMap<(String, String), (u64, Body)>,
    earlier_keys: HashSet<String>,
    /// Those whose text or decision cannot be read. They are closed, and asked afresh.
    damaged: Vec<u64>,
    decided: HashMap<u64, Decided>,
    /// Each with its deadline.
    waiting: HashMap<u64, (Option<u64>, Waker)>,
    /// How many of the run's decisions have been read.
    heard: u64,
}

impl Board {
    pub fn new(open: Vec<QuestionRow>, heard: u64) -> Self {
        let board = Self(Mutex::new(State { heard, ..State::default() }));
        board.hear(&open, heard);
        let mut state = board.0.lock();
        for row in open {
            let is_whole = row.decision.is_none() || state.decided.contains_key(&row.id);
            let Some(body) = parse::<Body>(&row.body, &row.key).ok().filter(|_| is_whole) else {
                state.damaged.push(row.id);
                continue;
            };
            state.earlier.insert((row.key.clone(), body.subject.clone()), (row.id, body));
            state.earlier_keys.insert(row.key.clone());
        }
        drop(state);
        board
    }

    /// Whether a person could see a question at this key before the attempt began.
    pub fn was_asked(&self, key: &str) -> bool {
        self.0.lock().earlier_keys.contains(key)
    }

    pub fn heard(&self) -> u64 {
        self.0.lock().heard
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.0.lock().waiting.values().filter_map(|waiting| waiting.0).min()
    }

    /// The earlier questions that the workflow no longer asks.
    pub fn unreached(&self) -> Vec<u64> {
        let state = self.0.lock();
        state.earlier.values().map(|(id, _)| id).chain(&state.damaged).copied().collect()
    }

    fn hear(&self, rows: &[QuestionRow], heard: u64) {
        let mut state = self.0.lock();
        state.heard = state.heard.max(heard);
        for row in rows {
            if let Some(decided) = row.decision.as_deref().and_then(|it| parse(it, &row.key).ok()) {
                state.decided.insert(row.id, decided);
                state.waiting.remove(&row.id).into_iter().for_each(|(_, waker)| waker.wake());
            }
        }
    }

    async fn decision(&self, id: u64, deadline: Option<u64>) -> Decided {
        poll_fn(|cx| {
            let mut state = self.0.lock();
            state.decided.remove(&id).map(Poll::Ready).unwrap_or_else(|| {
                state.waiting.insert(id, (deadline, cx.waker().clone()));
                Poll::Pending
            })
        })
        .await
    }
}

impl Run {
    /// Reads decisions whenever the run's control says that there are more. Ends only on a fault.
    pub async fn listen(&self) -> Error {
        loop {
            // The control wakes the run's driver, which polls this.
            let more =
                || Some(self.control.decisions()).filter(|count| *count > self.gates.heard());
            let count = poll_fn(|_| more().map_or(Poll::Pending, Poll::Ready)).await;
            if let Err(error) = self.fetch_decisions(count).await {
                return error;
            }
        }
    }

    async fn fetch_decisions(&self, count: u64) -> Result<()> {
        let (run, decided_after) = (Some(self.number), Some(self.gates.heard()));
        let query = QuestionQuery { run, decided_after, open: true, ..QuestionQuery::default() };
        let rows = self.shared.db.read(move |store| store.questions(&query)).await?;
        self.gates.hear(&rows, count);
        Ok(())
    }

    /// Decides that the deadline came first, unless a person just did decide.
    async fn time_out(&self, id: u64, key: &str) -> Result<()> {
        let _working = self.working.count();
        let late =
            Decided { decision: None, by: "the deadline".into(), at: self.shared.clock.now() };
        let decision = stored(&late, key)?;
        self.shared.db.write(Write::Decide { run: self.number, id, decision }).await?;
        self.fetch_decisions(0).await
    }
}

impl Leaf<'_> {
    /// Asks a person, or finds the same question from an earlier attempt, and waits away from the
    /// branch's seat. `about` is the number of the entry that the question concerns, if any.
    pub async fn consult(&mut self, kind: QuestionKind, about: u64) -> Result<Decided> {
        let (run, key) = (self.run.clone(), self.step.place.key.clone());
        let subject = self.step.place.request.then(&[kind.tag(), &about.to_le_bytes()]).short_hex();
        let earlier = run.gates.0.lock().earlier.remove(&(key.to_string(), subject.clone()));
        let (id, deadline) = match earlier {
            Some((id, body)) => (id, body.deadline),
            None => {
                let asked = run.shared.clock.now();
                let timeout = self.timeout.filter(|_| !self.step.class.is_step());
                let deadline = timeout.map(|timeout| clock::later(asked, timeout));
                let body = Body { kind: kind.clone(), subject, asked, deadline };
                (self.post(&body).await.map_err(|error| self.refuse(error))?, deadline)
            }
        };

        self.ctx.path.leash.iter().for_each(|leash| leash.reins.asked.lock().push(id));
        let ready = run.gates.0.lock().decided.remove(&id);
        let decided = match ready {
            Some(decided) => decided,
            None if run.preview.is_some() => {
                let decision = run.imagine_decision(&key, &kind);
                run.foresee(|preview| preview.would_ask.push((key.to_string(), kind)));
                if decision.is_none() {
                    self.ctx.seat.while_away(pending::<()>()).await;
                }
                Decided { decision, by: "a dry run".into(), at: run.shared.clock.now() }
            }
            None => {
                let decided = self.ctx.seat.while_away(wait(&run, id, &key, deadline)).await;
                decided.map_err(|error| self.refuse(error))?
            }
        };
        self.decided.push(id);
        Ok(decided)
    }

    async fn post(&mut self, body: &Body) -> Result<u64> {
        let key = &self.step.place.key;
        let body = stored(body, key)?;
        let entry = Entry::Asked { key: key.clone(), body: body.clone() };
        let _working = self.run.working.count();
        let stored = self.run.journal.write(|batch| {
            let id = batch.append(&entry);
            batch.changes.push(Change::Ask { id, key: key.to_string(), body });
        });
        let id = stored.await?;
        self.run.announce(id, || entry);
        Ok(id)
    }
}

async fn wait(run: &Run, id: u64, key: &str, deadline: Option<u64>) -> Result<Decided> {
    let decision = pin!(run.gates.decision(id, deadline));
    let Some(deadline) = deadline else { return Ok(decision.await) };
    let due = async {
        if deadline > run.shared.clock.now() {
            run.shared.clock.sleep_until(deadline).await;
        }
    };
    match select(decision, pin!(due)).await {
        Either::Left((decided, _)) => Ok(decided),
        Either::Right(((), decision)) => {
            run.time_out(id, key).await?;
            Ok(decision.await)
        }
    }
}

impl QuestionKind {
    fn tag(&self) -> &'static [u8] {
        match self {
            Self::Approval { .. } => b"approval",
            Self::Answer { .. } => b"answer",
            Self::Rerun { .. } => b"rerun",
            Self::InDoubt { .. } => b"doubt",
        }
    }
}
