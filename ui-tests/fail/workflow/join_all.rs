use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<usize> {
    let texts = futures_util::future::join_all(files.iter().map(|file| read(ctx, file))).await;
    Ok(texts.len())
}

fn main() {}
