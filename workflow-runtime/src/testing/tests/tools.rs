use super::*;
use crate::engine::{Message, Request, Role, StepCtx, ToolCall};
use serde_json::{Value, json};

/// Writes its name and arguments in the outbox. `shape` gives its options.
struct Post(&'static str, for<'a> fn(ToolCall<'a>, &Value) -> ToolCall<'a>);

impl ScriptedTool for Post {
    fn name(&self) -> &str {
        self.0
    }

    fn is_read_only(&self) -> bool {
        self.0 == "lookup"
    }

    fn call(&self, arguments: Value, _: &Request) -> ToolCall<'_> {
        let line = format!("{} {arguments}", self.0);
        let call = ToolCall::new(self.0, arguments.clone(), move |ctx: StepCtx| {
            let line = line.clone();
            async move {
                ctx.get::<Outbox>()?.lock().extend((!self.is_read_only()).then(|| line.clone()));
                Ok(line.into())
            }
        });
        self.1(call, &arguments)
    }
}

struct Nested;

impl ScriptedTool for Nested {
    fn name(&self) -> &str {
        "mail"
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn call(&self, arguments: Value, _: &Request) -> ToolCall<'_> {
        ToolCall::workflow("mail", mail::workflow().output(), arguments)
    }
}

#[workflow]
async fn help(ctx: &mut Ctx, retries: u32) -> Result<String> {
    let support = Agent::new("support").tools(["lookup", "note", "ping", "refund", "mail"]);
    ctx.agent(&support, "Help.").retries(retries).await
}

fn desk() -> (Kit, Outbox) {
    let (kit, outbox) = mailer();
    kit.tool(Post("lookup", |call, _| call.read_only()));
    kit.tool(Post("note", |call, _| call));
    kit.tool(Post("ping", |call, _| call.idempotent()));
    kit.tool(Post("refund", |call, order| call.once(order.to_string()).approve(Risk::G3)));
    kit.tool(Nested);
    (kit, outbox)
}

fn tell(_: &Request, results: &[Result<Value>]) -> Result<Reply> {
    let text = |it: &Result<Value>| match it {
        Ok(value) => value.as_str().unwrap_or_default().to_owned(),
        Err(error) => error.message().to_owned(),
    };
    Ok(Reply::new(Vec::from_iter(results.iter().map(text)).join(", ")))
}

#[tokio::test(start_paused = true)]
async fn an_agent_goes_on_after_any_turn_and_pays_for_each_once() {
    for (turn, left) in [(1, &["lookup", "note", "note"][..]), (2, &["note", "note"])] {
        let (kit, outbox) = desk();
        let rule = kit.agent("support").times(1).cost(0.25).calls("lookup", 7);
        rule.calls("note", 1).and_calls("note", 1).with_results(tell);
        let run = kit.run(help::with(0)).crash_after_turn("support", turn).await;
        assert!(outbox.lock().is_empty());
        let run = run.resume().await;
        run.assert_called(left.iter().copied());
        assert_eq!(run.output(), "lookup 7, note 1, note 1");
        assert_eq!(*outbox.lock(), ["note 1", "note 1"]);
        assert_eq!(run.executed()[0].cost, Some(Usd::new(0.75)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_inside_a_tool_leaves_it_in_doubt_before_and_after_its_effect() {
    let (kit, outbox) = desk();
    kit.agent("support").calls("note", 1).calls("note", 2).calls("ping", 3).with_results(tell);
    let run = kit.run(help::with(0)).crash_before("note").await.resume().await;
    assert!(outbox.lock().is_empty());
    assert!(matches!(run.questions()[0].kind, QuestionKind::InDoubt { .. }));

    let run = run.decide("a0/t1/0", Decision::Redo).crash_during("a0/t2/0").await.resume().await;
    assert_eq!(*outbox.lock(), ["note 1", "note 2"]);
    let run = run.answer("a0/t2/0", "noted").crash_during("ping").await.resume().await;
    assert_eq!(run.output(), "note 1, noted, ping 3");
    assert_eq!(*outbox.lock(), ["note 1", "note 2", "ping 3", "ping 3"]);
}

#[tokio::test(start_paused = true)]
async fn an_agent_keeps_its_rule_while_it_waits_and_hears_a_rejection() {
    let (kit, outbox) = desk();
    let rule = kit.agent("support").times(1).calls("refund", 7).and_calls("refund", 8);
    rule.calls("refund", 7).with_results(tell);
    let run = kit.run(help::with(0)).await.approve("a0/t1/0").await;
    run.assert_called(["refund"]);
    let run = run.reject("a0/t1/1", "too much").await;
    assert_eq!(run.output(), "refund 7, rejected by test: too much, refund 7");
    assert_eq!(*outbox.lock(), ["refund 7"]);
    assert_eq!(kit.goals("support"), ["Help."]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_retry_nor_a_repair_takes_a_turn_again() {
    #[workflow]
    async fn count(ctx: &mut Ctx) -> Result<u32> {
        ctx.agent(&Agent::new("support").tools(["note"]), "Count.").retries(1).output().await
    }
    let (kit, outbox) = desk();
    kit.agent("support").times(1).calls("note", 1).fail("overloaded");
    kit.agent("support").times(1).calls("note", 1).calls("note", 2).text("two");
    kit.agent("support").calls("note", 1).calls("note", 2).json(2);
    assert_eq!(kit.run(count::with()).await.output(), 2);
    assert_eq!(*outbox.lock(), ["note 1", "note 2"]);
    let check = kit.check_replay(count::with()).schedules(1);
    check.ledger(Outbox::default, |it, _| assert_eq!(*it.lock(), ["note 1", "note 2"])).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_of_a_tool_that_is_missing_fails_the_test() {
    let (kit, _) = desk();
    kit.tool(Post("erase", |call, _| call));
    kit.agent("support").times(1).calls("refnd", 7).text("");
    kit.agent("support").calls("erase", 7).text("");
    assert_says(&failure(kit.run(help::with(0))).await, &["`refnd`", "no such tool", "refund"]);
    assert_says(&failure(kit.run(help::with(0))).await, &["`erase`", "does not have it"]);
    let never = kit.run(mail::with()).crash_after_turn("writer", 1);
    assert_says(&failure(never).await, &["after turn 1 of `writer`, but never came there"]);
}

#[tokio::test(start_paused = true)]
async fn a_test_sees_the_history_of_a_conversation() {
    #[workflow]
    async fn chat(ctx: &mut Ctx) -> Result<String> {
        let support = Agent::new("support").tools(["lookup"]);
        let first =
            ctx.agent(&support, "Where?").history([Message::user("Hi.")]).detailed().await?;
        ctx.agent(&support, "When?").continuing(&first).await
    }
    let (kit, _) = desk();
    kit.goal("Where").calls("lookup", 7).text("Here.");
    kit.goal("When").text("Now.");
    kit.run(chat::with()).crash_after("a0").await.resume().await.output();
    let history = kit.requests().pop().unwrap().history;
    let said = Vec::from_iter(history.iter().map(|it| (it.role, &*it.content)));
    assert_eq!(said, [(Role::User, "Hi."), (Role::User, "Where?"), (Role::Assistant, "Here.")]);
    let turn = json!({ "calls": [{ "name": "lookup", "arguments": 7 }] });
    assert_eq!(history[2].turns, [turn, "lookup 7".into()]);
}

#[tokio::test(start_paused = true)]
async fn the_replay_check_settles_the_doubts_of_its_crashes_inside_tools() {
    let (kit, _) = desk();
    kit.agent("support").times(1).calls("lookup", 7).and_calls("note", 1).fail("overloaded");
    let rule = kit.agent("support").times(1).calls("lookup", 7).calls("refund", 7);
    rule.and_calls("note", 2).calls("mail", json!({})).calls("refund", 7).with_results(tell);
    let check = kit.check_replay(help::with(1)).schedules(2);
    let check = check.ledger(Outbox::default, |outbox, run| {
        assert_eq!(*outbox.lock(), ["note 1", "note 2", "refund 7", "Hello"]);
        assert_eq!(run.output(), "lookup 7, note 1, refund 7, note 2, test, refund 7");
    });
    check.await;
}

#[tokio::test(start_paused = true)]
async fn the_replay_check_catches_a_tool_that_is_not_as_idempotent_as_it_says() {
    let (kit, _) = desk();
    kit.agent("support").calls("ping", 1).text("Done.");
    let check = kit.check_replay(help::with(0));
    let check = check.ledger(Outbox::default, |it, _| assert_eq!(*it.lock(), ["ping 1"]));
    assert_says(&failure(check).await, &["with a crash during `ping 1` at a0/t1/0", "ledger"]);
}

#[tokio::test(start_paused = true)]
async fn the_replay_check_catches_an_executor_that_starts_over() {
    struct Noter {
        goes_on: bool,
    }
    impl crate::engine::Executor for Noter {
        async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
            let note = Post("note", |call, _| call);
            for number in 0..2 {
                if !self.goes_on || ctx.next_turn::<u32>().await?.is_none() {
                    ctx.record_turn(&number).await?;
                }
                ctx.call_tools(vec![note.call(number.into(), request)]).await?;
            }
            Ok(Reply::new("Done."))
        }
    }
    let check = |goes_on| desk().0.executor(Noter { goes_on }).check_replay(help::with(0));
    check(true).await;
    let message = failure(check(false)).await;
    assert_says(&message, &["made tool calls again", "note 0 at a0/t1/0", "`next_turn`"]);
}
