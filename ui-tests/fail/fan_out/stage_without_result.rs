use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<()> {
    pipeline!(
        ctx,
        &files,
        async |ctx, file| read(ctx, file).await,
        async |ctx, text| text.len(),
        async |ctx, length| Ok(length),
    )
    .await?;
    Ok(())
}

fn main() {}
