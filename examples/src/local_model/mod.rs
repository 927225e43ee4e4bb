//! An executor that runs SmolLM2-360M-Instruct in this process, with no key and no server.
//!
//! This file is the executor, and its modules are the model. `docs/executors.md` explains the rules
//! that it follows.

mod engine;
mod hub;
mod network;
#[cfg(test)]
mod tests;
mod vocabulary;

use engine::{Engine, Progress, Prompt};
use hub::Hub;
use std::sync::Arc;
use tokio::sync::{Mutex, OnceCell, mpsc};
use workflow_runtime::{
    Error, ErrorKind, Executor, Quote, Reply, Request, Result, StepCtx, StopReason, Usage, Usd,
};

/// The name that the model has in requests and records.
pub const MODEL: &str = "local/smollm2-360m-instruct";
/// A model this small can repeat itself for ever.
const DEFAULT_MAX_TOKENS: u32 = 512;

/// SmolLM2-360M-Instruct on the CPU. The first call that is not replayed downloads and loads it.
#[derive(Default)]
pub struct LocalModel {
    engine: OnceCell<Arc<Mutex<Engine>>>,
}

impl Executor for LocalModel {
    async fn prepare(&self, request: &mut Request) -> Result<()> {
        let refuse = |message: String| Err(Error::new(ErrorKind::Invalid, message));
        let model = request.agent.model.get_or_insert_with(|| MODEL.into());
        if model != MODEL {
            return refuse(format!("this executor runs only {MODEL}, not {model}"));
        }
        if !request.agent.tools.is_empty() || !request.attachments.is_empty() {
            return refuse(format!("{MODEL} takes neither tools nor attachments"));
        }
        // Other weights give other answers, so they must give another request hash.
        request.extra.insert("revision".into(), hub::REVISION.into());
        Ok(())
    }

    fn quote(&self, request: &Request) -> Quote {
        let max_tokens = Some(prompt(request).most_tokens() as u64);
        Quote { priced: true, max_tokens, max_usd: Some(Usd::ZERO) }
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        let engine = self.engine.get_or_try_init(|| load(ctx)).await;
        // No other step could do without the model either, so this kind ends the run.
        let engine = engine.map_err(|e| Error::new(ErrorKind::Unavailable, format!("{e:#}")))?;
        // One answer keeps all of candle's threads busy, so calls take turns.
        let mut engine = Arc::clone(engine).lock_owned().await;

        // A cancelled step drops this future and `reports` with it, which stops the thread.
        let (reporter, mut reports) = mpsc::unbounded_channel();
        let prompt = prompt(request);
        let answer = tokio::task::spawn_blocking(move || {
            engine.answer(&prompt, |progress| Ok(reporter.send(progress)?))
        });
        while let Some(progress) = reports.recv().await {
            ctx.charge(usage(progress), Some(Usd::ZERO));
        }
        let answer = answer.await??;
        let stop = if answer.finished { StopReason::Completed } else { StopReason::MaxTokens };
        Ok(Reply::new(answer.text).stop(stop))
    }
}

fn prompt(request: &Request) -> Prompt {
    let repairs = request.repairs.iter().flat_map(|repair| [&repair.reply.text, &repair.message]);
    Prompt {
        system: request.agent.instructions.clone(),
        turns: [&request.goal].into_iter().chain(repairs).cloned().collect(),
        schema: request.schema.as_deref().cloned(),
        max_tokens: request.agent.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS) as usize,
        temperature: request.agent.temperature.unwrap_or(0.0) as f32,
    }
}

fn usage(progress: Progress) -> Usage {
    match progress {
        Progress::Read(tokens) => Usage::new(tokens as u64, 0),
        Progress::Remembered(tokens) => Usage { cache_read: tokens as u64, ..Usage::default() },
        Progress::Written(tokens) => Usage::new(0, tokens as u64),
    }
}

async fn load(ctx: &StepCtx) -> anyhow::Result<Arc<Mutex<Engine>>> {
    let hub = Hub::from_env()?;
    let tokenizer = hub.fetch(&hub::TOKENIZER, drop).await?;
    let weights = hub.fetch(&hub::WEIGHTS, progress_bar(ctx, hub::WEIGHTS.size)).await?;
    ctx.log(format_args!("loading {MODEL}"));
    let engine = tokio::task::spawn_blocking(move || Engine::load(&weights, &tokenizer)).await??;
    Ok(Arc::new(Mutex::new(engine)))
}

/// The terminal belongs to whoever shows the run, so the bar goes through the step's log.
fn progress_bar(ctx: &StepCtx, size: u64) -> impl FnMut(u64) {
    let mut shown = None;
    move |bytes| {
        let tenths = bytes * 10 / size;
        if shown.replace(tenths) != Some(tenths) {
            let bar = "##".repeat(tenths as usize);
            let (done, all) = (bytes.div_ceil(1_000_000), size.div_ceil(1_000_000));
            ctx.log(format_args!("downloading the model [{bar:20}] {done} of {all} MB"));
        }
    }
}
