use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<()> {
    pipeline!(
        ctx,
        &files,
        async |ctx, file, index| Ok(index),
    )
    .await?;
    Ok(())
}

fn main() {}
