use workflow_runtime::prelude::*;

#[workflow]
async fn review(count: u32, ctx: &mut Ctx) -> Result<u32> {
    Ok(count)
}

fn main() {}
