//! The workloads, on the public API. A step returns 200 bytes at once unless it is told to sleep.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use workflow_runtime::prelude::*;

/// What steps share: a count of executions, and the step inside which the process dies.
#[derive(Default)]
pub struct Probe {
    pub executed: AtomicUsize,
    pub die_in: Option<usize>,
}

#[step]
async fn work(ctx: &StepCtx, index: usize, sleep_ms: u64) -> Result<String> {
    let probe = ctx.get::<&'static Probe>()?;
    probe.executed.fetch_add(1, Relaxed);
    if probe.die_in == Some(index) {
        std::process::exit(9);
    }
    if sleep_ms > 0 {
        tokio::time::sleep(Duration::from_millis(sleep_ms)).await;
    }
    Ok(format!("{index:-<200}"))
}

/// `n` steps, one after another.
#[workflow]
pub async fn seq(ctx: &mut Ctx, n: usize) -> Result<usize> {
    let mut bytes = 0;
    for index in 0..n {
        bytes += work(ctx, index, 0).await?.len();
    }
    Ok(bytes)
}

/// `n` steps at once.
#[workflow]
pub async fn fanout(ctx: &mut Ctx, n: usize) -> Result<usize> {
    let texts = parallel!(ctx, 0..n, async |ctx, index| work(ctx, index, 0).await).await?.all()?;
    Ok(texts.iter().map(String::len).sum())
}

/// `n` items through three stages. One step in twenty is slow, so the ideal is 0.22 s, and with
/// barriers it would take 0.60 s.
#[workflow]
pub async fn staged(ctx: &mut Ctx, n: usize) -> Result<usize> {
    let ms = |item: usize, stage: usize| {
        if (item * 7 + stage * 13).is_multiple_of(20) { 200 } else { 10 }
    };
    let sizes = pipeline!(
        ctx,
        0..n,
        async |ctx, item| Ok(work(ctx, item, ms(item, 0)).await?.len()),
        async |ctx, bytes, item| Ok(bytes + work(ctx, item, ms(item, 1)).await?.len()),
        async |ctx, bytes, item| Ok(bytes + work(ctx, item, ms(item, 2)).await?.len()),
    );
    Ok(sizes.await?.all()?.into_iter().sum())
}
