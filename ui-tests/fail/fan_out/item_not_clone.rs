use workflow_runtime::prelude::*;

struct Ticket;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<()> {
    pipeline!(ctx, [Ticket], async |ctx, _first| Ok(1), async |ctx, n, _again| Ok(n)).await?;
    Ok(())
}

fn main() {}
