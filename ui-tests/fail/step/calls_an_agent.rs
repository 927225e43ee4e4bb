use workflow_runtime::prelude::*;

#[step]
async fn find(ctx: &StepCtx) -> Result<String> {
    ctx.agent(&Agent::new("finder"), "List the bugs.").await
}

fn main() {}
