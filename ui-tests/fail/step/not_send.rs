use workflow_runtime::prelude::*;

#[step]
async fn add(ctx: &StepCtx) -> Result<u32> {
    let count = std::rc::Rc::new(1);
    tokio::task::yield_now().await;
    Ok(*count)
}

fn main() {}
