use workflow_runtime::prelude::*;

struct Report;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<Report> {
    Ok(Report)
}

fn main() {
    let _ = review::with();
}
