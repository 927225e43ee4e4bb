use workflow_runtime::prelude::*;

#[step]
async fn load(ctx: &StepCtx) -> std::io::Result<String> {
    std::fs::read_to_string("a")
}

fn main() {}
