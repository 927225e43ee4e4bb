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
        async |ctx, file| Ok(file.len()),
        async |ctx, length| read(ctx, length).await,
    )
    .await?;
    Ok(())
}

fn main() {}
