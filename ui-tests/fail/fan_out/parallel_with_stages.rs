use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<()> {
    parallel!(
        ctx,
        &files,
        async |ctx, file| read(ctx, file).await,
        async |ctx, text| Ok(text.len()),
    )
    .await?;
    Ok(())
}

fn main() {}
