use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<String> {
    let task = tokio::spawn(async move { read(ctx, "a").await });
    task.await?
}

fn main() {}
