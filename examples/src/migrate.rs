//! Gives each package to a coding agent in its own worktree, tests its commit, and merges those
//! that pass.

use std::path::PathBuf;
use workflow_agents::worktree::{merge, run_command};
use workflow_runtime::prelude::*;

/// How often an agent is shown its failing tests and asked again.
const RETRIES: u32 = 1;

/// What became of one package.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Outcome {
    /// Its tests passed, and its changes are in the checkout.
    Merged { files: Vec<String> },
    /// Its tests pass, and the agent changed nothing.
    Unchanged,
    /// Its tests still fail. The work is kept on the ref.
    TestsFailed { reference: Option<String>, output: String },
    /// Its tests passed, but these files are in the way. The work is kept on the ref.
    Conflict { reference: Option<String>, files: Vec<String> },
    /// A step failed. A resume tries it again.
    Failed { error: String },
}

/// Migrates `packages`, which are directories of `repository`. `test` is a command line that is run
/// in each package's directory.
#[workflow]
pub async fn migrate(
    ctx: &mut Ctx,
    repository: PathBuf,
    packages: Vec<String>,
    task: String,
    test: String,
) -> Result<Vec<(String, Outcome)>> {
    let migrator = Agent::new("migrator")
        .instructions("Migrate the package in your working directory. Leave other packages alone.")
        .permissions(Permissions::Write)
        .max_turns(60);

    let outcomes = parallel!(ctx, &packages, async |ctx, package| {
        let directory = repository.join(package);
        let test = format!("cd './{}' && {{\n{test}\n}}", package.replace('\'', r"'\''"));
        let first = ctx.agent(&migrator, &task).label(package).cwd(&directory).isolate();
        let mut work = first.detailed().await?;
        let mut tested = run_command(ctx, work.changes()?, &test).await?;

        for _ in 0..RETRIES {
            if tested.passed() {
                break;
            }
            let goal = format!("{task}\n\nAfter a first try, the tests fail:\n{}", tested.output);
            let mut again = ctx.agent(&migrator, goal).label(package).cwd(&directory);
            if work.conversation.is_some() {
                again = again.continuing(&work);
            }
            work = again.isolate_from(work.changes()?).detailed().await?;
            tested = run_command(ctx, work.changes()?, &test).await?;
        }

        let changes = work.changes()?;
        let reference = changes.reference.clone();
        if !tested.passed() {
            return Ok(Outcome::TestsFailed { reference, output: tested.output });
        }
        if changes.is_empty() {
            return Ok(Outcome::Unchanged);
        }
        let merged = merge(ctx, changes).await?;
        Ok(if merged.is_merged() {
            Outcome::Merged { files: changes.files.clone() }
        } else {
            let files = merged.conflicts.into_iter().map(|conflict| conflict.path).collect();
            Outcome::Conflict { reference, files }
        })
    })
    .key(|package| package.to_string())
    .concurrency(4)
    .await?;

    let failed = |error: Error| Outcome::Failed { error: error.to_string() };
    Ok(packages.into_iter().zip(outcomes.into_iter().map(|it| it.unwrap_or_else(failed))).collect())
}
