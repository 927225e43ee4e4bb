use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx) -> std::io::Result<u32> {
    Ok(1)
}

fn main() {}
