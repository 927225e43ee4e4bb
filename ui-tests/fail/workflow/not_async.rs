use workflow_runtime::prelude::*;

#[workflow]
fn review(ctx: &mut Ctx) -> Result<u64> {
    ctx.log("started");
    Ok(1)
}

fn main() {
    let _ = review::with();
}
