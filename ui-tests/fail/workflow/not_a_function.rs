use workflow_runtime::prelude::*;

#[workflow]
struct Review;

fn main() {}
