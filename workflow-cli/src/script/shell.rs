//! A script's `sh`.

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use std::{path::Path, time::Duration};
use workflow_agents::Sandbox;
use workflow_js::ShellLine;
use workflow_runtime::prelude::*;

#[derive(Serialize, Deserialize)]
struct Ran {
    status: i32,
    output: String,
}

pub(super) fn run(
    ctx: &mut Ctx,
    it: ShellLine,
    may_write: bool,
) -> BoxFuture<'_, Result<serde_json::Value>> {
    Box::pin(async move {
        let (label, cwd) =
            (it.label.as_ref().unwrap_or(&it.line), it.cwd.as_deref().unwrap_or("."));
        let limit = Duration::from_millis(it.timeout_ms);
        let ran = match (it.writes, may_write) {
            (false, _) => sh(ctx, &it.line, cwd).label(label).timeout(limit).await,
            (true, true) => match &it.once {
                Some(key) => sh_once(ctx, key, &it.line, cwd).label(label).timeout(limit).await,
                None => writing_sh(ctx, &it.line, cwd).label(label).timeout(limit).await,
            },
            // A script that went on without it would lose the work in silence.
            (true, false) => Err(Error::new(
                ErrorKind::Unavailable,
                "`sh` with { writes: true } needs --allow-writes",
            )),
        };
        Ok(serde_json::to_value(ran?)?)
    })
}

// Stored runs know these by their digests, which so must not follow their bodies.
#[step(read_only, __digest = 1_u128)]
async fn sh(ctx: &StepCtx, line: &str, cwd: &str) -> Result<Ran> {
    capture(ctx, line, cwd, false).await
}

#[step(__digest = 1_u128)]
async fn writing_sh(ctx: &StepCtx, line: &str, cwd: &str) -> Result<Ran> {
    capture(ctx, line, cwd, true).await
}

#[step(once = key, __digest = 1_u128)]
async fn sh_once(ctx: &StepCtx, key: &str, line: &str, cwd: &str) -> Result<Ran> {
    capture(ctx, line, cwd, true).await
}

async fn capture(ctx: &StepCtx, line: &str, cwd: &str, writes: bool) -> Result<Ran> {
    let (status, output) = Sandbox::of(ctx).capture(ctx, Path::new(cwd), line, writes).await?;
    Ok(Ran { status, output })
}
