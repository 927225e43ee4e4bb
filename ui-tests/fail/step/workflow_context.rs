use workflow_runtime::prelude::*;

#[step]
async fn add(ctx: &mut Ctx, a: u32) -> Result<u32> {
    Ok(a + 1)
}

fn main() {}
