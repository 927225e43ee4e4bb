//! A user on edition 2021, who knows the runtime only as `flow` or through a re-export.

use flow::prelude::*;

mod facade {
    pub use flow as engine;
}

#[step(crate = crate::facade::engine)]
async fn length(ctx: &StepCtx, text: &str) -> Result<usize> {
    Ok(text.len())
}

#[workflow(crate = flow)]
async fn trimmed(ctx: &mut Ctx, text: &str) -> Result<usize> {
    length(ctx, text.to_owned().trim()).await
}

/// Measures each text.
#[workflow(crate = flow)]
pub async fn lengths(ctx: &mut Ctx, texts: Vec<String>) -> Result<Vec<usize>> {
    parallel!(ctx, texts, async |ctx, text| trimmed(ctx, &text).await).await?.all()
}
