use workflow_runtime::prelude::*;

#[step]
async fn push(ctx: &StepCtx, list: &mut Vec<u32>) -> Result<()> {
    list.push(1);
    Ok(())
}

fn main() {}
