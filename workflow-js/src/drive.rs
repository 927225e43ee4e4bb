//! Runs a script: its work on an open fan-out, and its own code on a thread that may block.

use crate::Script;
use crate::calls::{self, Answer, Conversation, Host};
use crate::engine::{Engine, News};
use crate::lanes::{Lanes, confused};
use crate::ops::{Op, Point, Work};
use crate::{
    guard::Guard,
    sandbox::{Sandbox, Thrown},
};
use futures_util::future::{AbortHandle, Abortable, FutureExt};
use serde_json::{Value, json};
use std::collections::{HashMap, HashSet};
use std::{sync::Arc, time::UNIX_EPOCH};
use workflow_runtime::ext::{Group, OpenFanOut, Trail};
use workflow_runtime::{Ctx, Error, ErrorKind, Result};

struct Drive<'c> {
    host: Arc<Host>,
    fan: OpenFanOut<'c, Answer>,
    engine: Arc<Engine>,
    lanes: Lanes,
    timers: HashMap<Point, AbortHandle>,
    /// Each `parallel` and `pipeline` that has not ended, by its join, with its name.
    groups: HashMap<Point, (Group, String)>,
    /// The ends of the calls that gave `null`, and why.
    failures: HashMap<Point, Error>,
    /// The `detailed` calls, by their ends.
    conversations: HashMap<Point, Arc<Conversation>>,
    /// How many of the engine's scripts the run has stored.
    stored: usize,
    /// Until an agent has answered: the ends of the calls, and the first failure among them.
    unanswered: Option<(HashSet<Point>, Option<Error>)>,
}

/// Interrupts the script when its run is stopped or dropped.
struct Abandon(Arc<Guard>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

pub(crate) async fn run(script: Script, ctx: &mut Ctx, args: Value) -> Result<Value> {
    let (fan, start) = OpenFanOut::open(ctx)?;
    let sandbox = Sandbox::new(script.limits)?;
    let _abandon = Abandon(sandbox.guard.clone());
    let engine = Arc::new(Engine::new(sandbox, script.source.clone()));

    let (time, seed) = fan.origin();
    let now = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    // Each place that calls a script has its own random numbers.
    let seed = blake3::hash(format!("{seed} {start}").as_bytes());
    let seed: Vec<_> =
        seed.as_bytes().as_chunks().0[..2].iter().map(|it| u32::from_le_bytes(*it)).collect();
    let setting = {
        let mut setting = json!({ "now": now, "seed": seed, "total": fan.caps().tokens });
        setting["args"] = args;
        setting.to_string()
    };

    let links = crate::role::links(&setting).map(Into::into).collect();
    let mut drive = Drive {
        unanswered: script.needs_an_answer.then(Default::default),
        host: Arc::new(Host { script, scripts: Vec::new(), links }),
        fan,
        engine,
        lanes: Lanes::new(start.clone()),
        timers: HashMap::new(),
        groups: HashMap::new(),
        failures: HashMap::new(),
        conversations: HashMap::new(),
        stored: 0,
    };
    match drive.until_done(News::Begin(setting)).await {
        Ok((value, end)) => {
            drive.fan.cancel(&end).await;
            match drive.unanswered.and_then(|it| it.1) {
                Some(first) => {
                    Err(Error::msg(format_args!("every agent call has failed: {first}")))
                }
                None => Ok(value),
            }
        }
        Err(error) => {
            drive.fan.close(&start.join([])).await;
            Err(error)
        }
    }
}

impl Drive<'_> {
    async fn until_done(&mut self, first: News) -> Result<(Value, Trail)> {
        let mut news = vec![first];
        loop {
            let (engine, stuck) = (self.engine.clone(), matches!(news[..], [News::Stuck]));
            let turn = tokio::task::spawn_blocking(move || engine.tell(news));
            let ops = self.fan.alongside(turn).await??;
            self.store_sources();
            self.lanes.survey(&ops);
            for op in ops {
                if let Some(done) = self.carry_out(op)? {
                    return Ok(done);
                }
            }
            if stuck {
                return Err(confused());
            }

            news = Vec::new();
            for ended in self.fan.next().await? {
                self.timers.remove(&ended.id);
                self.lanes.ended(ended.id, ended.trail);
                self.count(ended.id, &ended.result);
                let result = ended.result.and_then(|answer| match answer {
                    Answer::Value(value) => Ok(value),
                    Answer::Detailed(value, conversation) => {
                        self.conversations.insert(ended.id, conversation);
                        Ok(value)
                    }
                    Answer::Failed(error) => {
                        self.failures.insert(ended.id, error);
                        Ok(Value::Null)
                    }
                    Answer::Gated => {
                        Err(Error::new(ErrorKind::Skipped, "it waits for an approval"))
                    }
                });
                news.push(News::Ended(ended.id, result, ended.usage));
            }
            if news.is_empty() {
                news.push(News::Stuck);
            }
        }
    }

    fn count(&mut self, end: Point, result: &Result<Answer>) {
        let Some((_, first)) = self.unanswered.as_mut().filter(|it| it.0.contains(&end)) else {
            return;
        };
        match result {
            Ok(Answer::Failed(error)) | Err(error) => {
                _ = first.get_or_insert_with(|| error.clone())
            }
            Ok(Answer::Gated) => {}
            Ok(_) => self.unanswered = None,
        }
    }

    fn store_sources(&mut self) {
        for source in self.engine.sources(self.stored) {
            let host = Arc::make_mut(&mut self.host);
            host.scripts.extend(source.path.clone());
            host.links.extend(crate::role::links(&source.text).map(Into::into));
            self.fan.remember(&format!("script/{}", source.version()), &source.text);
            if let Some(path) = source.path.as_ref().filter(|_| self.stored > 0) {
                self.fan.declare(&path.to_string_lossy(), source.text.as_bytes());
            }
            self.stored += 1;
        }
    }

    /// Gives the script's result and last place, once it has returned.
    fn carry_out(&mut self, op: Op) -> Result<Option<(Value, Trail)>> {
        let lanes = &mut self.lanes;
        match op {
            Op::Start(at, end, work) => {
                let trail = lanes.start(at, end, &work)?;
                self.start(trail, end, work)?;
            }
            Op::Split(at, join, width, name) => {
                let trail = lanes.split(at, join, width)?;
                if let Some(name) = name {
                    self.groups.insert(join, (self.fan.group(&trail, width), name));
                }
            }
            Op::Gather(at, join) => _ = lanes.split(at, join, 0)?,
            Op::Heard(end) => lanes.reach(end, None)?,
            Op::Joined(join, ends) => {
                self.groups.remove(&join);
                lanes.reach(join, Some(&ends))?;
            }
            Op::Clear(end) => self.timers.remove(&end).iter().for_each(AbortHandle::abort),
            Op::Item(join, index, at, thrown) => self.end_item(join, index, at, thrown)?,
            Op::Log(at, text) => self.fan.log(lanes.trail(at)?, text),
            Op::Phase(at, title) => self.fan.phase(lanes.trail(at)?, &title),
            Op::Returned(at, json) => {
                return Ok(Some((calls::parse("the result", &json)?, lanes.trail(at)?.clone())));
            }
            Op::Threw(thrown, kind) => {
                // A script must not end more than itself.
                let kind = kind.filter(|kind| !kind.is_run_fatal());
                let error = self.engine.explain(thrown);
                return Err(Error::new(kind.unwrap_or(ErrorKind::Failed), error));
            }
        }
        Ok(None)
    }

    /// An item has failed if it threw, or if its last call gave `null`.
    fn end_item(
        &mut self,
        join: Point,
        index: u32,
        at: Point,
        thrown: Option<Thrown>,
    ) -> Result<()> {
        // A lack of stack can end a fan-out before its items.
        let Some((group, name)) = self.groups.get_mut(&join) else { return Ok(()) };
        let thrown = thrown.map(|thrown| self.engine.explain(thrown));
        if let Some(error) = &thrown {
            let line = format_args!("{name} item {index} gives null: {error}");
            self.fan.log(self.lanes.trail(at)?, line);
        }
        // What it threw is most likely the consequence of such a `null`.
        group.end(index, self.failures.get(&at).filter(|_| at > join).cloned().or(thrown));
        Ok(())
    }

    fn start(&mut self, trail: Trail, end: Point, work: Work) -> Result<()> {
        let continued = if let Work::Agent(call) = &work { call.continuing } else { None };
        let earlier = continued.map(|it| self.conversations.get(&it).cloned().ok_or_else(confused));
        let earlier = earlier.transpose()?;
        let (host, identity) = (self.host.clone(), work.identity().into_owned());
        if let (Work::Agent(_), Some((calls, _))) = (&work, &mut self.unanswered) {
            calls.insert(end);
        }
        let clearable = matches!(work, Work::Sleep(_)).then(|| {
            let (clear, clearable) = AbortHandle::new_pair();
            self.timers.insert(end, clear);
            clearable
        });
        self.fan.add(trail, end, identity.as_bytes(), move |mut ctx| {
            let work = async move { work.perform(&mut ctx, &host, earlier.as_deref()).await };
            match clearable {
                Some(it) => {
                    let cleared = Ok(Answer::Value(Value::Null));
                    Abortable::new(work, it).map(|it| it.unwrap_or(cleared)).boxed()
                }
                None => work.boxed(),
            }
        });
        Ok(())
    }
}
