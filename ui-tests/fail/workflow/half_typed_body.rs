use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<()> {
    let count = ;
    Ok(())
}

fn main() {
    let _ = review::with();
}
