use workflow_runtime::prelude::*;

#[workflow]
async fn child(ctx: &mut Ctx) -> Result<()> {
    Ok(())
}

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<()> {
    let _ = child(ctx);
    Ok(())
}

fn main() {}
