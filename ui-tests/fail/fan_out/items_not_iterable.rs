use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx, count: u32) -> Result<()> {
    parallel!(ctx, count, async |ctx, item| Ok(1)).await?;
    Ok(())
}

fn main() {}
