use workflow_runtime::prelude::*;

#[step]
async fn length(path: &str) -> Result<usize> {
    Ok(path.len())
}

fn main() {}
