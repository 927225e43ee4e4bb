use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<String> {
    let (a, b) = tokio::join!(read(ctx, "a"), read(ctx, "b"));
    Ok(a? + &b?)
}

fn main() {}
