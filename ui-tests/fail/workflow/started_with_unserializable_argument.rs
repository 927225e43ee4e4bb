use workflow_runtime::prelude::*;

struct Repo;

#[workflow]
async fn review(ctx: &mut Ctx, _repo: Repo) -> Result<()> {
    Ok(())
}

fn main() {
    let _ = review::with(Repo);
}
