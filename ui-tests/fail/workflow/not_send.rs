use workflow_runtime::prelude::*;

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(std::fs::read_to_string(path)?)
}

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<u32> {
    let path = std::rc::Rc::new(1);
    read(ctx, "a").await?;
    Ok(*path)
}

fn main() {}
