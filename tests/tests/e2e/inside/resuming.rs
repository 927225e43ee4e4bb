use super::*;
use crate::support::{again, events};
use workflow_runtime::{Decision, Event, QuestionKind};

#[tokio::test(start_paused = true)]
async fn a_crash_in_a_model_call_loses_only_that_call() {
    let it = Looper::default();
    it.world.crash(&["turn4"], it.runner().run(task::with("r1 w2 w3+w4 r5".into())).id("r")).await;
    assert_eq!(it.world.calls(), list("turn1 r1 turn2 w2 turn3 w3 w4 turn4"));

    let runner = it.runner();
    assert_eq!(runner.resume("r").await.unwrap(), "Well, r1#2 w2#4 w3#6 w4#7 r5#10");
    assert_eq!(it.world.calls(), list("turn4 r5 turn5"));
    let spent = runner.status("r").await.unwrap().summary;
    assert_eq!((spent.spent.agents, spent.spent.tokens, spent.succeeded), (1, 50, 1));
    assert_eq!(spent.written_off.tokens, 0);
    let Some(Event::StepFinished(report)) =
        events(&runner, "r").await.into_iter().find(|it| matches!(it, Event::StepFinished(_)))
    else {
        panic!("the agent has no outcome")
    };
    assert_eq!((&*report.step.key, report.cost), ("a0", Some(Usd::new(5.0))));

    let mut keys = it.keys.lock().unwrap().clone();
    keys.sort();
    keys.dedup();
    assert_eq!(keys.len(), 5, "each call has its own idempotency key");
    runner.resume("r").await.unwrap();
    assert!(it.world.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_error_a_stop_and_the_end_of_the_budget_lose_nothing() {
    for cause in ["error", "stop", "budget"] {
        let it = Looper::default();
        let runner = it.runner();
        let run = runner.run(task::with("w1 w2 w3".into())).id("r");
        match cause {
            "error" => {
                it.world.fail(&["turn3"]);
                run.await.unwrap_err();
            }
            "budget" => drop(run.budget(Budget::new().tokens(115)).await.unwrap_err()),
            _ => {
                it.world.hang(&["turn3"]);
                let run = run.background().await.unwrap();
                tokio::time::sleep(HOUR).await;
                run.stop().await.unwrap();
            }
        }
        it.world.fail(&[]);
        it.world.hang(&[]);
        assert_eq!(it.world.calls()[..4], list("turn1 w1 turn2 w2"), "{cause}");
        runner.resume("r").budget(Budget::new().tokens(999)).await.unwrap();
        assert_eq!(it.world.calls(), list("turn3 w3 turn4"), "{cause}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_on_from_the_last_turn() {
    #[workflow]
    async fn stubborn(ctx: &mut Ctx) -> Result<f64> {
        let answer = ctx.agent(&worker(), "w1 w2").retries(3).detailed().await?;
        Ok(answer.cost.unwrap_or_default().dollars())
    }
    let it = Looper::default();
    it.world.fail(&["turn2"]);
    let mend = async {
        tokio::time::sleep(ms(100)).await;
        it.world.fail(&[]);
    };
    let runner = it.runner();
    let (cost, ()) = tokio::join!(runner.run(stubborn::with()).id("r").into_future(), mend);
    assert_eq!(it.world.calls(), list("turn1 w1 turn2 turn2 w2 turn3"));
    assert_eq!(cost.unwrap(), 3.0);
    assert_eq!(runner.status("r").await.unwrap().summary.spent.usd, Usd::new(3.0));
}

#[tokio::test(start_paused = true)]
async fn what_a_call_that_was_cut_off_gets_depends_on_its_tool() {
    for (tool, calls, answer) in [
        ("r", "r turn2", "Well, r#3"),
        ("i", "i turn2", "Well, i#3"),
        ("f", "turn2", "Well, cut off"),
    ] {
        let it = Looper::default();
        it.world.crash(&[tool], it.runner().run(task::with(tool.into())).id("r")).await;
        it.world.calls();
        assert_eq!(it.runner().resume("r").await.unwrap(), answer);
        assert_eq!(it.world.calls(), list(calls));
        let keys = it.keys.lock().unwrap();
        assert_eq!(keys.first(), keys.last());
    }
    for tool in ["w", "o"] {
        for (decision, calls, answer) in [
            (Decision::Answer("paid".into()), "turn2".into(), "Well, paid".to_owned()),
            (Decision::Redo, format!("{tool} turn2"), format!("Well, {tool}#3")),
            (
                Decision::Reject("no".into()),
                "turn2".into(),
                "Well, it was cut off; it did not happen, says ann: no".into(),
            ),
        ] {
            let it = Looper::default();
            it.world.crash(&[tool], it.runner().run(task::with(tool.into())).id("r")).await;
            it.world.calls();
            let runner = it.runner();
            assert_eq!(runner.resume("r").await.unwrap_err().kind(), ErrorKind::Waiting);
            let question = runner.question("r", None).await.unwrap();
            assert!(
                matches!(question.kind, QuestionKind::InDoubt { .. }) && question.key == "a0/t1/0"
            );
            runner.decide(&question, decision, "ann").await.unwrap();
            assert_eq!(runner.resume("r").await.unwrap(), answer);
            assert_eq!(it.world.calls(), list(&calls));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_once_tool_is_once_across_turns_and_a_redo() {
    let it = Looper::default();
    let runner = it.runner();
    assert_eq!(runner.run(task::with("o w o".into())).id("r").await.unwrap(), "Well, o#2 w#4 o#2");
    it.world.calls();
    runner.resume("r").redo("a0").await.unwrap();
    assert_eq!(it.world.calls(), list("turn1 turn2 w turn3 turn4"));
}

#[tokio::test(start_paused = true)]
async fn reading_calls_run_together_and_the_others_in_order() {
    let it = Looper::default();
    it.runner().run(task::with("r1+r2+r3+w4+w5+r6".into())).await.unwrap();
    assert_eq!(it.world.calls(), list("turn1 r1 r2 r3 w4 w5 r6 turn2"));
    assert_eq!(it.world.state().peak, 3);
}

/// [`task`] with other instructions, and a step before it.
#[workflow(name = "task")]
async fn edited(ctx: &mut Ctx, plan: String) -> Result<String> {
    ctx.now().await?;
    ctx.agent(&worker().instructions("Be brief."), plan).await
}

#[tokio::test(start_paused = true)]
async fn an_edited_agent_goes_on_if_it_has_acted_and_otherwise_starts_over() {
    for (plan, calls) in [("w1 r2", "turn3"), ("r1 r2", "turn1 r1 turn2 r2 turn3")] {
        let it = Looper::default();
        it.world.crash(&["turn3"], it.runner().run(task::with(plan.into())).id("r")).await;
        it.world.calls();
        let runner = it.world.builder().executor(it.clone()).build().unwrap();
        again(&runner, edited::workflow()).await.unwrap();
        assert_eq!(it.world.calls(), list(calls));
    }
}

#[tokio::test(start_paused = true)]
async fn another_goal_or_another_effect_waits_for_an_agent_that_has_acted() {
    #[workflow(name = "task")]
    async fn reworded(ctx: &mut Ctx, plan: String) -> Result<String> {
        ctx.agent(&worker(), format!("{plan} w3")).await
    }
    #[workflow(name = "task")]
    async fn replaced(ctx: &mut Ctx, plan: String) -> Result<String> {
        write(ctx, &plan[..2]).await
    }
    for (code, decision, calls) in [
        (reworded::workflow(), Decision::Keep, "turn3 w3 turn4"),
        (reworded::workflow(), Decision::Redo, "turn1 w1 turn2 w2 turn3 w3 turn4"),
        (replaced::workflow(), Decision::Redo, "w1"),
    ] {
        let it = Looper::default();
        it.world.crash(&["turn3"], it.runner().run(task::with("w1 w2".into())).id("r")).await;
        it.world.calls();
        let runner = it.world.builder().executor(it.clone()).build().unwrap();
        assert_eq!(again(&runner, code.clone()).await.unwrap_err().kind(), ErrorKind::Waiting);
        assert!(it.world.calls().is_empty());
        runner.decide(&runner.question("r", None).await.unwrap(), decision, "ann").await.unwrap();
        again(&runner, code).await.unwrap();
        assert_eq!(it.world.calls(), list(calls));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_was_handled_stands_with_all_that_the_agent_did() {
    #[workflow]
    async fn careful(ctx: &mut Ctx) -> Result<()> {
        if ctx.agent(&worker(), "w1 n,w2 w3").await.is_err() {
            write(ctx, "undo").await?;
            write(ctx, "tell").await?;
        }
        Ok(())
    }
    let it = Looper::default();
    it.world.fail(&["turn3"]);
    it.world.crash(&["tell"], it.runner().run(careful::with()).id("r")).await;
    assert_eq!(it.world.calls(), list("turn1 w1 turn2 w2 turn3 undo tell"));
    again(&it.runner(), careful::workflow()).await.unwrap();
    assert_eq!(it.world.calls(), list("tell"));
}

#[tokio::test(start_paused = true)]
async fn a_crash_in_a_repair_does_not_redo_the_task() {
    #[workflow]
    async fn typed(ctx: &mut Ctx) -> Result<(u8, u32)> {
        let answer = ctx.agent(&worker(), "w1").output::<u8>().detailed().await?;
        Ok((answer.value, answer.attempts))
    }
    let it = Looper::default();
    it.world.crash(&["repair"], it.runner().run(typed::with()).id("r")).await;
    it.world.calls();
    assert_eq!(again(&it.runner(), typed::workflow()).await.unwrap(), (7, 2));
    assert_eq!(it.world.calls(), list("repair"));
}

#[tokio::test(start_paused = true)]
async fn a_killed_step_keeps_its_transcript_and_a_finished_one_has_all() {
    use futures_util::StreamExt;
    let it = Looper::default();
    it.world.crash(&["turn3"], it.runner().run(task::with("r1+r2 w3".into())).id("r")).await;
    let runner = it.runner();
    let lines = async |is_wanted: fn(&Event) -> bool| {
        let all: Vec<_> = runner.events_so_far("r", 0).map(Result::unwrap).collect().await;
        let (cursor, _) = all.iter().rfind(|it| is_wanted(&it.1)).unwrap();
        let transcript = runner.transcript("r", *cursor).await.unwrap().unwrap();
        let said = |it: &Value| it["name"].as_str().or(it["text"].as_str()).unwrap().to_owned();
        Vec::from_iter(transcript["reply"]["transcript"].as_array().unwrap().iter().map(said))
    };
    assert_eq!(lines(|it| matches!(it, Event::Turn { .. })).await, list("r1 r1#2 r2 r2#3 w3"));
    runner.resume("r").await.unwrap();
    assert_eq!(
        lines(|it| matches!(it, Event::StepFinished(_))).await,
        list("r1 r1#2 r2 r2#3 w3 w3#5")
    );
}

#[tokio::test(start_paused = true)]
async fn an_order_keeps_an_agents_turns_for_a_new_goal_for_good_and_settles_none_of_its_calls() {
    #[workflow(name = "task")]
    async fn reworded(ctx: &mut Ctx, plan: String) -> Result<String> {
        ctx.agent(&worker(), format!("{plan} a3")).await
    }
    for order in ["a0", "changed", "all"] {
        let it = Looper::default();
        it.world.crash(&["w2"], it.runner().run(task::with("w1 w2".into())).id("r")).await;
        it.runner().resume("r").await.unwrap_err();
        it.world.calls();
        let runner = it.world.builder().executor(it.clone()).build().unwrap();
        let resume = || runner.resume("r").workflow(reworded::workflow());
        resume().keep(order).await.unwrap_err();
        assert_eq!(asked(&runner).await, list("a0/t2/0"), "{order}");
        runner.answer("r", "a0/t2/0", "sent".into(), "ann").await.unwrap();
        resume().await.unwrap_err();
        runner.approve("r", "a0/t3/0", "ann").await.unwrap();
        resume().await.unwrap();
        assert_eq!(it.world.calls(), list("turn3 a3 turn4"), "{order}");
    }
}
