use workflow_runtime::prelude::*;

struct Client;

#[step]
async fn fetch(ctx: &StepCtx, _client: &Client) -> Result<u32> {
    Ok(1)
}

fn main() {}
