use super::*;
use crate::support::again;
use futures_util::StreamExt;
use workflow_runtime::{Event, Role, Store};

#[tokio::test(start_paused = true)]
async fn a_call_that_continues_gets_all_that_was_said_and_done_even_after_a_crash() {
    #[workflow]
    async fn chat(ctx: &mut Ctx) -> Result<String> {
        let kept = [Message::user("hi"), Message::assistant("hello")];
        let first = ctx.agent(&worker(), "r1+w2").history(kept).detailed().await?;
        let second = ctx.agent(&worker(), "").continuing(&first).detailed().await?;
        ctx.agent(&worker(), "w3").continuing(&second).await
    }
    let it = Looper::default();
    it.world.crash(&["w3"], it.runner().run(chat::with()).id("r")).await;
    let before = std::mem::take(&mut *it.history.lock().unwrap());
    let said = Vec::from_iter(before.iter().map(|it| (it.role == Role::User, &*it.content)));
    let answer = "Well, r1#2 w2#3";
    assert_eq!(
        said,
        [
            (true, "hi"),
            (false, "hello"),
            (true, "r1+w2"),
            (false, answer),
            (true, ""),
            (false, "Well, ")
        ]
    );
    assert_eq!(before[3].turns, ["r1+w2", "r1#2", "w2#3"]);

    again(&it.runner(), chat::workflow()).await.unwrap_err();
    assert_eq!(*it.history.lock().unwrap(), before);
}

#[tokio::test(start_paused = true)]
async fn an_executor_that_would_ignore_a_history_is_not_called() {
    #[workflow]
    async fn chat(ctx: &mut Ctx) -> Result<String> {
        ctx.agent(&worker(), "go").history([Message::user("hi")]).await
    }
    let world = World::default();
    let error = world.runner().run(chat::with()).await.unwrap_err();
    assert!(error.to_string().contains("takes no history") && world.calls().is_empty(), "{error}");
}

fn pasted(round: usize) -> String {
    let words = (0..round * 500).map(|n| format!("{:09}\n", n * n * 7919 % 999_999_937));
    format!("Round {round}.\n{}Go on.", String::from_iter(words))
}

#[tokio::test(start_paused = true)]
async fn goals_that_paste_a_growing_history_are_stored_once_across_resumes() {
    struct Terse;
    impl Executor for Terse {
        async fn execute(&self, _: &Request, _: &StepCtx) -> Result<Reply> {
            Ok(Reply::new("yes"))
        }
    }
    #[workflow]
    async fn chat(ctx: &mut Ctx) -> Result<()> {
        for round in 1..=40 {
            ctx.agent(&Agent::new("terse"), pasted(round)).await?;
            if round % 10 == 0 {
                ctx.approve(Risk::G3, round).await?;
            }
        }
        Ok(())
    }
    let world = World::default();
    let runner = world.builder().executor(Terse).build().unwrap();
    while runner.run(chat::with()).id("r").await.is_err() {
        runner.approve("r", &asked(&runner).await[0], "ann").await.unwrap();
    }
    let run = world.store.runs(&Default::default()).unwrap()[0].lease.run;
    let all: Vec<_> = runner.events("r", 0).map(Result::unwrap).collect().await;
    let (mut stored, finished) =
        (0, all.iter().filter(|it| matches!(it.1, Event::StepFinished(_))));
    for (round, (cursor, _)) in (1..).zip(finished) {
        let transcript = runner.transcript("r", *cursor).await.unwrap().unwrap();
        assert!(transcript["goal"] == pasted(round) && transcript["reply"]["text"] == "yes");
        stored += world.store.blob(run, &format!("step/{cursor}")).unwrap().unwrap().len();
    }
    assert!(stored < pasted(40).len() * 3 / 2, "{stored} bytes");
}
