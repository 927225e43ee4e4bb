use workflow_runtime::prelude::*;

#[workflow(retries = 3)]
async fn review(ctx: &mut Ctx) -> Result<()> {
    Ok(())
}

fn main() {
    let _ = review::with();
}
