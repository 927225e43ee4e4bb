//! The keys that steps really get. A change here strands the results that users have stored.

use crate::{after, key, run};
use workflow_runtime::prelude::*;

#[tokio::test]
async fn a_branch_not_taken_shifts_nothing() {
    #[workflow]
    async fn choose(ctx: &mut Ctx, first: bool) -> Result<[String; 2]> {
        let chosen = if first { key(ctx).await? } else { key(&mut *ctx).await? };
        Ok([chosen, key(ctx).await?])
    }
    assert_eq!(run(choose::with(true)).await, ["c0", "c2"]);
    assert_eq!(run(choose::with(false)).await, ["c1", "c2"]);
}

#[tokio::test]
async fn a_repeat_visit_is_counted() {
    #[workflow]
    async fn repeat(cx: &mut Ctx) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        loop {
            keys.push(key(cx).await?);
            if keys.len() == 3 {
                keys.push(key(cx).await?);
                return Ok(keys);
            }
        }
    }
    assert_eq!(run(repeat::with()).await, ["c0", "c0.1", "c0.2", "c1"]);
}

#[tokio::test]
async fn an_argument_may_run_a_step() {
    #[workflow]
    async fn nest(ctx: &mut Ctx) -> Result<String> {
        ctx.log(key(ctx).await?);
        after(ctx, &after(ctx, &key(ctx).await?).await?).await
    }
    assert_eq!(run(nest::with()).await, "c1 after c2 after c3");
}

#[tokio::test]
async fn stages_share_a_level() {
    #[workflow]
    async fn stages(ctx: &mut Ctx) -> Result<Vec<Vec<String>>> {
        let outcomes = pipeline!(
            ctx,
            [key(ctx).await?, "b".to_owned()],
            async |ctx, item| after(ctx, &item).await,
            async |inner, text| {
                parallel!(inner, 0..1, async |ctx, _| after(ctx, &text).await).await?.all()
            },
        );
        outcomes.await?.all()
    }
    assert_eq!(
        run(stages::with()).await,
        [["q0/0/p1/0/c0 after q0/0/c0 after c1"], ["q0/1/p1/0/c0 after q0/1/c0 after b"]]
    );
}

#[tokio::test]
async fn tuple_branches_have_their_own_levels_and_types() {
    #[workflow]
    async fn both(ctx: &mut Ctx) -> Result<(String, Vec<String>)> {
        let (one, other) =
            parallel!(ctx, async |ctx| key(ctx).await, async |ctx| Ok(vec![key(ctx).await?]))
                .await?;
        Ok((one?, other?))
    }
    assert_eq!(run(both::with()).await, ("p0/0/c0".into(), vec!["p0/1/m0~c0".into()]));
}

#[tokio::test]
async fn a_key_replaces_the_index() {
    #[workflow]
    async fn keyed(ctx: &mut Ctx) -> Result<Vec<String>> {
        let branches = parallel!(ctx, ["x", "y"], async |ctx, _| key(ctx).await);
        branches.key(|name| name.to_string()).await?.all()
    }
    assert_eq!(run(keyed::with()).await, ["p0/x/c0", "p0/y/c0"]);
}

#[tokio::test]
async fn a_child_is_a_level_under_its_call() {
    #[workflow]
    async fn descend(ctx: &mut Ctx, depth: u8) -> Result<String> {
        if depth == 0 { key(ctx).await } else { descend(ctx, depth - 1).await }
    }
    assert_eq!(run(descend::with(2)).await, "c1/c1/c0");
}

#[tokio::test]
async fn unseen_code_shifts_no_static_key() {
    async fn helper(ctx: &mut Ctx) -> Result<String> {
        let first = key(ctx).await?;
        let rest = parallel!(ctx, 0..1, async |ctx, _| key(ctx).await).await?.all()?;
        Ok(format!("{first} {}", rest[0]))
    }

    #[workflow]
    async fn mixed(ctx: &mut Ctx) -> Result<Vec<String>> {
        let mut keys = vec![key(ctx).await?, key(ctx).await?];
        keys.push(helper(ctx).await?);
        assert!(!key(ctx).await?.is_empty());
        keys.push(format!("{}", key(ctx).await?.as_str()).to_lowercase());
        keys.push(key(ctx).await?);
        Ok(keys)
    }
    assert_eq!(run(mixed::with()).await, ["m0~c0", "m0~c1", "c0 c0~p1/0/c0", "m2~c0", "c1"]);
}
