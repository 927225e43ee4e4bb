use crate::prelude::*;
use crate::{Estimate, Executor, Invocation, Reply, Request, RunFilter};

struct Untouched;

impl Executor for Untouched {
    async fn execute(&self, _: &Request, _: &StepCtx) -> Result<Reply> {
        panic!("an estimate calls no executor")
    }
}

async fn estimate<T>(invocation: Invocation<T>) -> Estimate {
    let runner = Runner::builder().store(Memory::new()).executor(Untouched).build().unwrap();
    let estimate = runner.run(invocation).estimate().await.unwrap();
    assert_eq!(runner.list(RunFilter::new()).await.unwrap(), []);
    estimate
}

#[step]
async fn locate(_: &StepCtx) -> Result<std::net::IpAddr> {
    panic!("an estimate runs no step")
}

#[workflow]
async fn polish(ctx: &mut Ctx) -> Result<()> {
    while ctx.agent(&Agent::new("critic"), "Done?").await? != "done" {}
    Ok(())
}

#[workflow]
async fn insist(ctx: &mut Ctx) -> Result<()> {
    while ctx.ask::<bool>("Again?").await? {}
    Ok(())
}

#[workflow]
async fn probe(ctx: &mut Ctx) -> Result<()> {
    let (namer, judge) = (Agent::new("namer"), Agent::new("judge"));
    let found = parallel!(ctx, 0..3, async |ctx, _| ctx.agent(&namer, "Name one.").await);
    let names = found.await?.all()?;
    ctx.sleep(std::time::Duration::from_secs(86_400)).await?;
    let judged = parallel!(ctx, names.iter().enumerate(), async |ctx, (index, name)| {
        if index == 0 {
            locate(ctx).await?;
        }
        ctx.agent(&judge, name).await
    });
    judged.key(|(_, name)| name.to_string()).await?.all().map(drop)
}

#[tokio::test]
async fn a_loop_that_made_up_answers_never_satisfy_is_left() {
    let polished = estimate(polish::with()).await;
    assert_eq!((polished.calls[0].count, polished.calls[0].max_usd), (1000, None));
    assert_eq!((polished.unfollowed, polished.preview.complete), (vec!["a0.999".into()], false));
    assert_eq!(estimate(insist::with()).await.unfollowed, ["g0.999"]);
}

#[tokio::test]
async fn a_result_that_cannot_be_made_up_ends_only_its_branch() {
    let Estimate { calls, unfollowed, preview } = estimate(probe::with()).await;
    let calls = Vec::from_iter(calls.iter().map(|it| (it.agent.as_str(), it.count)));
    assert_eq!((calls, unfollowed.len()), (vec![("judge", 2), ("namer", 3)], 1));
    assert_eq!(preview.error, None);
}
