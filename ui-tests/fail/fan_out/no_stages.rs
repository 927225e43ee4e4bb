use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<()> {
    pipeline!(ctx, &files).await?;
    Ok(())
}

fn main() {}
