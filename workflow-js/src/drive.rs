//! Runs a script: its work on an open fan-out, and its own code on a thread that may block.

use crate::engine::{Engine, News};
use crate::lanes::{Lanes, confused};
use crate::ops::{Op, Point, Work};
use crate::{Script, calls};
use crate::{guard::Guard, sandbox::Sandbox};
use futures_util::future::{AbortHandle, Abortable, FutureExt};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::{sync::Arc, time::UNIX_EPOCH};
use workflow_runtime::{Ctx, Error, ErrorKind, OpenFanOut, Result, Trail};

struct Drive<'c> {
    script: Script,
    fan: OpenFanOut<'c, Value>,
    engine: Arc<Engine>,
    lanes: Lanes,
    timers: HashMap<Point, AbortHandle>,
    /// How many of the engine's scripts the run has stored.
    stored: usize,
}

/// Interrupts the script when its run is stopped or dropped.
struct Abandon(Arc<Guard>);

impl Drop for Abandon {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

pub(crate) async fn run(script: Script, ctx: &mut Ctx, args: Value) -> Result<Value> {
    let (fan, start) = ctx.open_fan_out()?;
    let sandbox = Sandbox::new(script.limits)?;
    let _abandon = Abandon(sandbox.guard.clone());
    let engine = Arc::new(Engine::new(sandbox, script.source.clone()));

    let (time, seed) = fan.origin();
    let now = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    // Each place that calls a script has its own random numbers.
    let seed = blake3::hash(format!("{seed} {start}").as_bytes());
    let seed: Vec<_> =
        seed.as_bytes().as_chunks().0[..2].iter().map(|it| u32::from_le_bytes(*it)).collect();
    let setting = json!({ "args": args, "now": now, "seed": seed, "tokens": fan.caps().tokens });

    let (lanes, timers) = (Lanes::new(start.clone()), HashMap::new());
    let mut drive = Drive { script, fan, engine, lanes, timers, stored: 0 };
    match drive.until_done(News::Begin(setting.to_string())).await {
        Ok((value, end)) => {
            drive.fan.cancel(&end).await;
            Ok(value)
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
                news.push(News::Ended(ended.id, ended.result, ended.usage));
            }
            if news.is_empty() {
                news.push(News::Stuck);
            }
        }
    }

    fn store_sources(&mut self) {
        for source in self.engine.sources(self.stored) {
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
                self.start(trail, end, work);
            }
            Op::Split(at, join, width) => lanes.split(at, join, width)?,
            Op::Gather(at, join) => lanes.split(at, join, 0)?,
            Op::Heard(end) => lanes.reach(end, None)?,
            Op::Joined(join, ends) => lanes.reach(join, Some(&ends))?,
            Op::Clear(end) => self.timers.remove(&end).iter().for_each(AbortHandle::abort),
            Op::Dropped(at, item, thrown) => {
                let error = self.engine.explain(thrown);
                self.fan.log(lanes.trail(at)?, format_args!("{item} gives null: {error}"));
            }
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

    fn start(&mut self, trail: Trail, end: Point, work: Work) {
        let (cast, identity) = (self.script.cast.clone(), work.identity().into_owned());
        let clearable = matches!(work, Work::Sleep(_)).then(|| {
            let (clear, clearable) = AbortHandle::new_pair();
            self.timers.insert(end, clear);
            clearable
        });
        self.fan.add(trail, end, identity.as_bytes(), move |mut ctx| {
            let work = async move { work.perform(&mut ctx, &*cast).await };
            match clearable {
                Some(it) => {
                    Abortable::new(work, it).map(|it| it.unwrap_or(Ok(Value::Null))).boxed()
                }
                None => work.boxed(),
            }
        });
    }
}
