use workflow_runtime::prelude::*;

#[step]
fn add(ctx: &StepCtx, a: u32) -> Result<u32> {
    Ok(a + 1)
}

fn main() {}
