use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<()> {
    let finder = Agent::new("finder");
    ctx.agent(&finder, "List the bugs.").label("find");
    Ok(())
}

fn main() {}
