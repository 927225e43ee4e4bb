use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx, path: &str) -> Result<usize> {
    Ok(path.len())
}

fn main() {
    let _ = review::with("a");
}
