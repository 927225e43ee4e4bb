use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<usize> {
    let mut total = 0;
    parallel!(ctx, &files, async |ctx, file| {
        total += file.len();
        Ok(())
    })
    .await?;
    Ok(total)
}

fn main() {}
