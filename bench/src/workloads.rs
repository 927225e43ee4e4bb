//! The workloads of `tests/src/bin/bench/workloads.rs`, as durare's guides would write them.

use durare::{DurableContext, Result, WorkflowOptions};
use futures::future::try_join_all;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use tokio::sync::Notify;

pub static EXECUTED: AtomicUsize = AtomicUsize::new(0);
/// The step inside which the process dies.
pub static DIE_IN: OnceLock<usize> = OnceLock::new();
/// Told when the body of a `seq` run returns.
pub static SEQ_RETURNED: Notify = Notify::const_new();

#[durare::step]
async fn work(ctx: &DurableContext, index: usize, sleep_ms: u64) -> Result<String> {
    EXECUTED.fetch_add(1, Relaxed);
    if DIE_IN.get() == Some(&index) {
        std::process::exit(9);
    }
    if sleep_ms > 0 {
        tokio::time::sleep(Duration::from_millis(sleep_ms)).await;
    }
    Ok(crate::payload(index))
}

#[durare::workflow]
async fn seq(ctx: DurableContext, n: usize) -> Result<usize> {
    let mut bytes = 0;
    for index in 0..n {
        bytes += work(&ctx, index, 0).await?.len();
    }
    SEQ_RETURNED.notify_one();
    Ok(bytes)
}

#[durare::workflow]
async fn fanout(ctx: DurableContext, n: usize) -> Result<usize> {
    let texts = try_join_all((0..n).map(|index| work(&ctx, index, 0))).await?;
    Ok(texts.iter().map(String::len).sum())
}

/// durare numbers steps in the order that they are made, which in a pipeline depends on timing.
/// So each item has to be a child workflow.
#[durare::workflow]
async fn pipeline(ctx: DurableContext, n: usize) -> Result<usize> {
    let start = |item| ctx.start_workflow::<_, usize>("stages", item, WorkflowOptions::default());
    let children = try_join_all((0..n).map(start)).await?;
    Ok(try_join_all(children.iter().map(|child| child.result())).await?.into_iter().sum())
}

#[durare::workflow]
async fn stages(ctx: DurableContext, item: usize) -> Result<usize> {
    let mut bytes = 0;
    for stage in 0..3 {
        let sleep_ms = if (item * 7 + stage * 13).is_multiple_of(20) { 200 } else { 10 };
        bytes += work(&ctx, item, sleep_ms).await?.len();
    }
    Ok(bytes)
}
