#![deny(deprecated)]

use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<Vec<String>> {
    parallel!(ctx, 0..3, async |ctx, _| Ok(format!("{}", fastrand::u8(..)))).await?.all()
}

fn main() {}
