use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<()> {
    pipeline!(
        ctx,
        &files,
        async |ctx, file| file.parse::<u32>(),
        async |ctx, number| Ok(number + 1),
    )
    .await?;
    Ok(())
}

fn main() {}
