use workflow_runtime::prelude::*;

struct Report;

#[step]
async fn write(ctx: &StepCtx) -> Result<Report> {
    Ok(Report)
}

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<()> {
    write(ctx).await?;
    Ok(())
}

fn main() {}
