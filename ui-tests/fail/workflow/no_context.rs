use workflow_runtime::prelude::*;

#[workflow]
async fn review(files: Vec<String>) -> Result<usize> {
    Ok(files.len())
}

fn main() {
    let _ = review::with(Vec::new());
}
