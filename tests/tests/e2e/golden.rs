//! Stored records depend on these keys and hashes. If one has to change, old stores need a migration.

use crate::support::*;
use workflow_runtime::prelude::*;
use workflow_runtime::{Attachment, Store};

#[step(pure, version = 2)]
async fn add(_: &StepCtx, left: i64, right: Option<f64>) -> Result<f64> {
    Ok(left as f64 + right.unwrap_or(0.5))
}

#[workflow]
async fn golden(ctx: &mut Ctx, names: Vec<String>) -> Result<Vec<String>> {
    let agent =
        Agent::new("judge").instructions("Judge.").model("a/b").max_tokens(9).temperature(0.5);
    let picture = Attachment::new("a.png", "image/png", [1, 2, 3]);
    let mut all = vec![ctx.agent(&agent, "first").attach(picture).cwd("src").await?];
    for n in 0..2 {
        all.push(add(ctx, -n, None).await?.to_string());
    }
    let staged =
        pipeline!(ctx, &names, async |ctx, name| read(ctx, name).await, async |ctx, text| {
            parallel!(ctx, 0..2, async |ctx, _| perform(ctx, &text).await).await?.all()
        },);
    all.extend(staged.key(|name| *name).await?.all()?.concat());
    all.push(ctx.approve(Risk::G1, ("mail", 1)).await?.by().into());
    all.push(ctx.agent(&writer(), "write").await?);
    all.push(send(ctx, "s", "hello").await?);
    all.push(ctx.random().await?.to_string());
    ctx.emit(&all).await?;
    Ok(all)
}

const STORE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format-1.db");

fn runner(world: &World, path: impl AsRef<std::path::Path>) -> Runner {
    world.builder().store(Sqlite::open(path).unwrap()).register(golden::workflow()).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn keys_are_as_pinned() {
    let runner = World::default().runner();
    runner.run(golden::with(list("a/b"))).id("r").await.unwrap();
    let pinned = "m0~a0 c0 c0.1 q1/a%2Fb/c0 q1/a%2Fb/p1/0/c0~a0 q1/a%2Fb/p1/1/c0~a0 a3 c4";
    assert_eq!(keys(&runner, "r").await, list(pinned));
}

/// The fixture pins request hashes, fingerprints and the entry format together.
/// `WRITE_FIXTURE=1` makes it anew, which is right only until its format is released.
#[tokio::test]
async fn a_stored_run_resumes_without_a_call() {
    if std::env::var_os("WRITE_FIXTURE").is_some() {
        let _ = std::fs::remove_file(STORE);
        runner(&World::default(), STORE).run(golden::with(list("a/b é"))).id("r").await.unwrap();
        std::fs::remove_dir_all(format!("{STORE}-owners")).unwrap();
    }
    let (world, folder) = (World::default(), tempfile::tempdir().unwrap());
    let path = folder.path().join("runs.db");
    std::fs::copy(STORE, &path).unwrap();
    let (runner, store) = (runner(&world, &path), Sqlite::open(&path).unwrap());
    let (stored, before) =
        (runner.output::<serde_json::Value>("r").await.unwrap(), store.entries(1, 0, 999).unwrap());

    assert_eq!(runner.resume("r").await.unwrap(), stored);
    assert_eq!((world.calls().len(), runner.status("r").await.unwrap().summary.replayed), (0, 11));
    let added = store.entries(1, 0, 999).unwrap().len() - before.len();
    assert!(added <= 3, "{added} new entries: the record was taken for that of other code");
}
