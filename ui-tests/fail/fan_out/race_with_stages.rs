use workflow_runtime::prelude::*;

#[workflow]
async fn wait(ctx: &mut Ctx) -> Result<u64> {
    race!(ctx, 0..2, async |ctx, _| ctx.random().await, async |ctx, _| ctx.random().await).await
}

fn main() {}
