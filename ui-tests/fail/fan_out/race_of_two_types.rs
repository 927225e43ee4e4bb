use workflow_runtime::prelude::*;

#[workflow]
async fn wait(ctx: &mut Ctx) -> Result<u64> {
    race!(ctx, async |ctx| ctx.random().await, async |ctx| ctx.now().await).await
}

fn main() {}
