//! The workflows, and the faults that they meet.

use crate::{ledger, ms};
use parking_lot::Mutex;
use serde_json::Value;
use std::sync::LazyLock;
use workflow_agents::{Models, Program};
use workflow_runtime::prelude::*;
use workflow_runtime::store::*;
use workflow_runtime::{Event, Executor, Launch, Quote, Reply, Request, RunError, Usage, Usd};

/// The message of every fault that is made on purpose.
pub const INJECTED: &str = "injected";
pub const PRICE: f64 = 0.01;

static DICE: Mutex<fastrand::Rng> = Mutex::new(fastrand::Rng::with_seed(0));

pub fn roll(sides: u64) -> u64 {
    DICE.lock().u64(..sides)
}

/// Takes a while, and at times fails, panics or hangs.
async fn risk() -> Result<()> {
    tokio::time::sleep(ms(roll(40))).await;
    match roll(100) {
        0 => Err(INJECTED.into()),
        1 => std::panic::panic_any(INJECTED),
        2 => std::future::pending().await,
        _ => Ok(()),
    }
}

/// Passes only the errors that the faults, or another process, account for.
pub fn expected<T>(result: Result<T, RunError>) -> Result<Option<T>> {
    use ErrorKind::*;
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.kind() {
            Budget | Conflict | Interrupted | NotFound | Stopped | Timeout | Waiting => Ok(None),
            _ if error.message().contains(INJECTED) => Ok(None),
            _ => Err(error.into_inner()),
        },
    }
}

#[step]
async fn fetch(ctx: &StepCtx, name: &str) -> Result<String> {
    risk().await?;
    Ok(ledger::act(ctx.run_id(), "ran", name))
}

#[step(once = name)]
async fn send(ctx: &StepCtx, name: &str) -> Result<String> {
    risk().await.map_err(Error::not_performed)?;
    let receipt = ledger::act(ctx.run_id(), "sent", name);
    risk().await.map(|()| receipt)
}

/// One step of this kind. The observer of the log writes what it saw into the ledger.
async fn perform(ctx: &mut Ctx, kind: &str, item: u64) -> Result<String> {
    let (name, agent, limit) = (format!("{kind}-{item}"), Agent::new(kind), ms(300));
    let value = match kind {
        "fetch" => fetch(ctx, &name).timeout(limit).await?,
        "send" => send(ctx, &name).timeout(limit).await?,
        "ask" => ctx.ask(&name).await?,
        "random" => ctx.random().await?.to_string(),
        "write" => ctx.agent(&agent.permissions(Permissions::Write), &name).timeout(limit).await?,
        "command" => ctx.agent(&agent.model("sh"), &name).timeout(limit * 4).await?,
        _ => ctx.agent(&agent, &name).timeout(limit).await?,
    };
    ctx.log(format_args!("{name} {value}"));
    Ok(value)
}

#[workflow]
async fn staged(ctx: &mut Ctx, width: u64) -> Result<Vec<String>> {
    let items = pipeline!(
        ctx,
        0..width,
        async |ctx, item| perform(ctx, "fetch", item).await,
        async |ctx, _, item| perform(ctx, "think", item).await,
        async |ctx, _, item| perform(ctx, "send", item).await,
    );
    items.concurrency(4).await?.all()
}

#[workflow]
async fn gated(ctx: &mut Ctx, width: u64) -> Result<Vec<String>> {
    let items = parallel!(ctx, 0..width, async |ctx, item| {
        perform(ctx, "random", item).await?;
        ctx.sleep(ms(item * 100)).await?;
        perform(ctx, "ask", item).await?;
        // A timeout is final, so it is the workflow that asks again.
        let limit = ms(if item == 0 { 400 } else { 600_000 });
        while let Err(error) = ctx.approve(Risk::G3, item).timeout(limit).await {
            if error.kind() != ErrorKind::Timeout {
                return Err(error);
            }
        }
        perform(ctx, if item % 2 == 0 { "write" } else { "send" }, item).await
    });
    items.await?.all()
}

/// A tree of workflows and fan-outs with `width` leaves. One leaf in four is a real process.
#[workflow]
async fn nested(ctx: &mut Ctx, width: u64, first: Option<u64>) -> Result<Vec<String>> {
    let (first, half) = (first.unwrap_or(0), width / 2);
    if width == 1 {
        let kind = if first % 4 == 0 { "command" } else { "write" };
        return Ok(vec![perform(ctx, kind, first).await?]);
    }
    let halves = [(half, first), (width - half, first + half)];
    let halves = parallel!(ctx, halves, async |ctx, it| nested(ctx, it.0, Some(it.1)).await);
    Ok(halves.fail_fast().await?.all()?.concat())
}

static SCRIPT: LazyLock<workflow_runtime::Workflow> = LazyLock::new(|| {
    let text = "export const meta = { name: 'scripted' }
        const ask = (kind) => async (_, item) => {
          const value = await agent(`${kind}-${item}`)
          if (value === null) throw new Error('injected')
          log(`${kind}-${item} ${value}`)
          return value
        }
        const values = await pipeline([...Array(args.width).keys()], ask('draft'), ask('check'))
        if (values.includes(null)) throw new Error('injected')
        return values";
    workflow_js::Script::parse("scripted.js", text).expect("it is a script").workflow()
});

/// A new run of any workflow, in the background.
pub fn launch(runner: &Runner) -> Launch<Value, true> {
    let input = format!(r#"{{"width": {}}}"#, 1 + roll(6));
    let start = |workflow: workflow_runtime::Workflow| runner.start(workflow.with_json(&*input));
    match roll(5) {
        0 => start(staged::workflow().output()),
        1 => start(staged::workflow().output()).budget(Budget::new().usd(PRICE * 2.0)),
        2 => start(gated::workflow().output()),
        3 => start(nested::workflow().output()),
        _ => start(SCRIPT.clone()),
    }
}

struct Agents(Models);

impl Executor for Agents {
    async fn prepare(&self, request: &mut Request) -> Result<()> {
        if request.agent.model.is_some() { self.0.prepare(request).await } else { Ok(()) }
    }

    fn quote(&self, _: &Request) -> Quote {
        Quote { priced: true, max_tokens: Some(2), max_usd: Some(Usd::new(PRICE)) }
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        ledger::act(ctx.run_id(), "billed", &request.goal);
        if request.agent.model.is_some() {
            self.0.execute(request, ctx).await?;
        }
        ctx.charge(Usage::new(1, 1), Some(Usd::new(PRICE)));
        tokio::time::timeout(ms(1000), risk()).await.unwrap_or(Err(INJECTED.into()))?;
        Ok(Reply::new(ledger::act(ctx.run_id(), "ran", &request.goal)))
    }
}

/// Fails one call in `.1`.
struct Faulty(Sqlite, u64);

impl Faulty {
    fn store(&self) -> StoreResult<&Sqlite> {
        if roll(self.1) == 0 { Err(fault(INJECTED)) } else { Ok(&self.0) }
    }
}

impl Store for Faulty {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        self.store()?.commit(writes)
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        self.store()?.runs(query)
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        self.store()?.entries(run, after, limit)
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        self.store()?.blob(run, name)
    }

    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>> {
        self.store()?.questions(query)
    }
}

pub fn runner(seed: u64) -> Result<Runner> {
    DICE.lock().seed(seed);
    // It leaves a child behind. Both hold a lock, by which the keeper knows if any still lives.
    let line = "exec 9<descendants; flock -s 9; sleep 600 >/dev/null 2>&1 & sleep 0.1";
    let models = Models::new().command("sh", Program::new("sh", ["-c", line]).read_only());
    let builder = Runner::builder()
        .store(Faulty(Sqlite::open("store/runs.db")?, 200))
        .executor(Agents(models))
        .concurrency(6)
        .max_runs(8)
        .on_event(|_, run, event| {
            if let Event::Log { text, .. } = event {
                ledger::write(run, &format!("saw {text}"));
            }
        });
    let builder = builder.register(staged::workflow()).register(gated::workflow());
    Ok(builder.register(nested::workflow()).register(SCRIPT.clone()).build()?)
}
