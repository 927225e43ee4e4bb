#![deny(deprecated)]

use workflow_runtime::prelude::*;

#[workflow]
async fn review(ctx: &mut Ctx) -> Result<String> {
    let started = std::time::SystemTime::now();
    Ok(format!("{started:?}"))
}

fn main() {}
