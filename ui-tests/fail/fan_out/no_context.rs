use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<()> {
    parallel!(&files, async |ctx, file| read(ctx, file).await).await?;
    Ok(())
}

fn main() {}
