use workflow_runtime::prelude::*;

#[step(once = order, pure)]
async fn pay(ctx: &StepCtx, order: u32) -> Result<u32> {
    Ok(order)
}

fn main() {}
