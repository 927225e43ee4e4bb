use workflow_runtime::prelude::*;

#[derive(Deserialize)]
struct Findings;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<()> {
    let finder = Agent::new("finder");
    ctx.agent(&finder, "List the bugs.").output::<Findings>().await?;
    Ok(())
}

fn main() {}
