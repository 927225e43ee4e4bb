use super::*;
use crate::support::again;
use workflow_runtime::RunState;

#[tokio::test(start_paused = true)]
async fn an_approval_holds_up_only_its_own_call() {
    let it = Looper::default();
    let error = it.runner().run(task::with("a1+w2+a3+r4".into())).id("r").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Waiting);
    assert_eq!(it.world.calls(), list("turn1 w2 r4"));

    let runner = it.runner();
    assert_eq!(asked(&runner).await, list("a0/t1/0 a0/t1/2"));
    runner.approve("r", "a0/t1/2", "ann").await.unwrap();
    runner.resume("r").await.unwrap_err();
    assert_eq!(it.world.calls(), list("a3"));
    runner.reject("r", "a0/t1/0", "too much", "bob").await.unwrap();
    assert_eq!(runner.resume("r").await.unwrap(), "Well, rejected by bob: too much w2#2 a3#4 r4#3");
    assert_eq!(it.world.calls(), list("turn2"));
    let summary = runner.status("r").await.unwrap().summary;
    assert_eq!((summary.spent.agents, summary.spent.tokens, summary.failed), (1, 20, 0));
}

#[tokio::test(start_paused = true)]
async fn an_agent_that_waits_holds_no_permit_slot_reservation_or_time() {
    #[workflow]
    async fn many(ctx: &mut Ctx) -> Result<Vec<String>> {
        let all = parallel!(ctx, ["a1", "a2", "w3"], async |ctx, plan| {
            let answer = ctx.agent(&worker(), plan).timeout(ms(500)).await?;
            ctx.sleep(HOUR * 3).await.map(|()| answer)
        });
        all.concurrency(1).await?.all()
    }
    let it = Looper::default();
    let runner = it.builder().concurrency(1).build().unwrap();
    let run = runner.start(many::with()).id("r").budget(Budget::new().tokens(160)).await.unwrap();
    tokio::time::sleep(HOUR).await;
    assert_eq!(it.world.calls(), list("turn1 turn1 turn1 w3 turn2"));
    for key in asked(&runner).await {
        runner.approve("r", &key, "ann").await.unwrap();
    }
    assert_eq!(run.settled().await.unwrap().state, RunState::Completed);
    assert_eq!(it.world.calls(), list("a1 turn2 a2 turn2"));
}

#[tokio::test(start_paused = true)]
async fn an_agent_under_approval_is_approved_once_however_often_it_waits() {
    #[workflow]
    async fn guarded(ctx: &mut Ctx) -> Result<String> {
        ctx.approve(Risk::G3, "work").await?;
        ctx.agent(&worker(), "a1").await
    }
    let it = Looper::default();
    let runner = it.runner();
    runner.run(guarded::with()).id("r").await.unwrap_err();
    runner.approve("r", "g0", "ann").await.unwrap();
    again(&runner, guarded::workflow()).await.unwrap_err();
    runner.approve("r", "a1/t1/0", "ann").await.unwrap();
    assert_eq!(again(&runner, guarded::workflow()).await.unwrap(), "Well, a1#2");
}

#[tokio::test(start_paused = true)]
async fn an_approval_follows_an_agent_that_is_edited_while_it_waits() {
    #[workflow(name = "task")]
    async fn edited(ctx: &mut Ctx, plan: String) -> Result<String> {
        ctx.now().await?;
        ctx.agent(&worker().instructions("Be brief."), plan).await
    }
    let it = Looper::default();
    it.runner().run(task::with("r1 a2".into())).id("r").await.unwrap_err();
    it.world.calls();
    let runner = it.world.builder().executor(it.clone()).build().unwrap();
    again(&runner, edited::workflow()).await.unwrap_err();
    assert_eq!(asked(&runner).await, list("a1/t2/0"));
    runner.approve("r", "a1/t2/0", "ann").await.unwrap();
    again(&runner, edited::workflow()).await.unwrap();
    assert_eq!(it.world.calls(), list("a2 turn3"));
}

#[tokio::test(start_paused = true)]
async fn a_workflow_as_a_tool_nests_waits_and_resumes() {
    let it = Looper::default();
    let runner = it.runner();
    runner.run(task::with("n,w1,g2,w3,w4+n,w1 w5".into())).id("r").await.unwrap_err();
    assert_eq!(it.world.calls(), list("turn1 w1 w1"));
    let keys = asked(&runner).await;
    assert!(keys[0].starts_with("a0/t1/0/"), "{keys:?}");
    runner.approve("r", &keys[0], "ann").await.unwrap();
    it.world.crash(&["turn2"], it.runner().resume("r")).await;
    assert_eq!(it.world.calls(), list("w3 w4 turn2"));
    assert_eq!(it.runner().resume("r").await.unwrap(), "Well, 4 1 w5#8");
    assert_eq!(it.world.calls(), list("turn2 w5 turn3"));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_that_cuts_off_a_write_waits_for_a_person_before_it_fails() {
    #[workflow]
    async fn hurried(ctx: &mut Ctx, plan: String) -> Result<String> {
        ctx.agent(&worker(), plan).timeout(ms(500)).await
    }
    for (tool, kind) in
        [("r", ErrorKind::Timeout), ("f", ErrorKind::Timeout), ("w", ErrorKind::Waiting)]
    {
        let it = Looper::default();
        it.world.hang(&[tool]);
        let error = it.runner().run(hurried::with(format!("{tool} w2"))).await.unwrap_err();
        assert_eq!((error.kind(), it.world.calls()), (kind, list(&format!("turn1 {tool}"))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_of_a_workflow_tool_has_its_agents_time_limit() {
    #[workflow]
    async fn hurried(ctx: &mut Ctx) -> Result<String> {
        ctx.agent(&worker(), "n,w1").timeout(ms(500)).await
    }
    let it = Looper::default();
    it.world.hang(&["w1"]);
    let told = it.runner().run(hurried::with()).await.unwrap();
    assert!(told.contains("timed out after 500ms"), "{told}");
}

#[tokio::test(start_paused = true)]
async fn an_approved_workflow_tool_is_approved_once_however_often_it_waits() {
    let it = Looper { guards_all: true, ..Looper::default() };
    let runner = it.runner();
    runner.run(task::with("n,w1,g2,g3".into())).id("r").await.unwrap_err();
    for key in ["a0/t1/0", "a0/t1/0/~c0/g0", "a0/t1/0/~c0/g0.1"] {
        assert_eq!(asked(&runner).await, [key]);
        runner.approve("r", key, "ann").await.unwrap();
        assert!(runner.resume("r").dry_run().await.unwrap().unused_decisions.is_empty());
        _ = runner.resume("r").await;
    }
    assert_eq!(it.world.calls(), list("turn1 w1 turn2"));
}

#[tokio::test(start_paused = true)]
async fn a_rejection_holds_when_its_tool_no_longer_needs_approval() {
    let it = Looper { guards_all: true, ..Looper::default() };
    it.runner().run(task::with("w1".into())).id("r").await.unwrap_err();
    it.runner().reject("r", "a0/t1/0", "never", "bob").await.unwrap();
    let edited = Looper { guards_all: false, ..it.clone() };
    assert_eq!(edited.runner().resume("r").await.unwrap(), "Well, rejected by bob: never");
    assert_eq!(it.world.calls(), list("turn1 turn2"));
}

#[tokio::test(start_paused = true)]
async fn a_rejection_holds_against_a_later_delegation() {
    #[workflow]
    async fn guarded(ctx: &mut Ctx) -> Result<String> {
        ctx.approve(Risk::G2, "work").await?;
        write(ctx, "w1").await
    }
    let it = Looper::default();
    let runner = it.runner();
    runner.run(guarded::with()).id("r").await.unwrap_err();
    runner.reject("r", "g0", "never", "bob").await.unwrap();
    let resumed = runner.resume("r").workflow(guarded::workflow()).delegate_g2("ann").await;
    assert_eq!((resumed.unwrap_err().kind(), it.world.calls()), (ErrorKind::Rejected, vec![]));
}

#[tokio::test]
async fn an_approval_does_not_make_a_completed_run_look_unfinished() {
    let it = Looper { guards_all: true, ..Looper::default() };
    let runner = it.runner();
    for id in ["first", "second"] {
        runner.run(task::with("o1".into())).id(id).await.unwrap_err();
        runner.approve(id, "a0/t1/0", "ann").await.unwrap();
        runner.resume(id).await.unwrap();
        assert_eq!(it.world.calls(), list("turn1 o1 turn2"));
        tokio::time::sleep(ms(5)).await;
    }
}
