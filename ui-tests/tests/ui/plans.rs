//! The plan of the sample that the documentation opens with.

use workflow_runtime::prelude::*;

#[derive(Serialize, Deserialize, JsonSchema)]
struct Findings {
    bugs: Vec<String>,
}

#[step]
async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
    Ok(tokio::fs::read_to_string(path).await?)
}

/// Finds bugs,
/// and checks each.
#[workflow]
async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<Vec<Vec<String>>> {
    let finder = Agent::new("finder").instructions("List the bugs in this file.");
    let skeptic = Agent::new("skeptic").instructions("Is this really a bug?");

    ctx.phase("Review");
    let reviewed = pipeline!(
        ctx,
        &files,
        async |ctx, file| read(ctx, file).await,
        async |ctx, source| ctx.agent(&finder, source).output::<Findings>().await,
        async |ctx, found, file| {
            let checked = parallel!(ctx, found.bugs, async |ctx, bug| {
                let real = ctx.agent(&skeptic, format!("{file}: {bug}")).output::<bool>().await?;
                Ok(real.then_some(bug))
            })
            .await?;
            Ok(checked.all()?.into_iter().flatten().collect())
        },
    )
    .concurrency(8)
    .await?;
    reviewed.all()
}

#[tokio::test]
async fn starts() {
    assert!(crate::run(review::with(Vec::new())).await.is_empty());
}

#[test]
fn shows_every_key() {
    insta::assert_snapshot!(review::PLAN, @"
    review
      q0 files
      q0/*/c0 read
      q0/*/a1 finder
      q0/*/p2 found.bugs
      q0/*/p2/*/a0 skeptic
    ");
}

#[test]
fn points_at_the_source() {
    let line = |site: &workflow_runtime::Site| {
        include_str!("plans.rs").lines().nth(site.line as usize - 1).unwrap()
    };
    let pipeline = &review::PLAN.sites[0];
    assert!(line(pipeline).contains("pipeline!("));
    assert!(line(&pipeline.branches[0][2].branches[0][0]).contains("ctx.agent(&skeptic"));
    assert_eq!(review::PLAN.file, file!());
    assert_eq!(review::PLAN.doc, "Finds bugs,\nand checks each.");
}
