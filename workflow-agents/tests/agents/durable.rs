//! Turns and tool calls across kills, failures, edits and approvals. Effects are counted in a file.

mod workflows;

use crate::{mock::*, support::*};
use axum::response::Response;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, io::Write, sync::Arc, time::Duration};
use tokio::sync::{Barrier, OnceCell};
use workflow_agents::{Models, Price, Tool, tool};
use workflow_runtime::{AgentRuntime, Decision, QuestionKind, RunError, prelude::*};

/// The world outside the run: a folder with a ledger of effects.
#[derive(Clone)]
struct Bank(PathBuf);

impl Bank {
    /// A call hangs after its effect while the folder has a file named `hang`.
    async fn book(ctx: &StepCtx, what: &str, order: u64) -> Result<String> {
        let folder = &ctx.get::<Self>()?.0;
        let mut ledger =
            fs::File::options().create(true).append(true).open(folder.join("ledger"))?;
        ledger.write_all(format!("{what} {order}/{}\n", ctx.idempotency_key()).as_bytes())?;
        if folder.join("hang").exists() {
            std::future::pending::<()>().await;
        }
        Ok(format!("{what} {order} is done"))
    }

    /// Each effect, and its idempotency key.
    fn ledger(&self) -> (Vec<String>, Vec<String>) {
        let text = fs::read_to_string(self.0.join("ledger")).unwrap_or_default();
        text.lines()
            .filter_map(|line| line.split_once('/'))
            .map(|(a, b)| (a.into(), b.into()))
            .unzip()
    }

    fn effects(&self) -> Vec<String> {
        self.ledger().0
    }

    /// A process's runner, with this agent as `clerk`.
    fn runner(&self, models: Models, clerk: Agent) -> Runner {
        let tools = [refund::tool(), ship::tool(), pay::tool(), wire::tool(), lookup::tool()];
        self.bare_runner(tools.into_iter().fold(models, Models::tool), clerk)
    }

    fn bare_runner(&self, models: Models, clerk: Agent) -> Runner {
        let runtime = AgentRuntime::new().executor(models).agent(clerk);
        let store = Sqlite::open(self.0.join("runs.db")).unwrap();
        let builder = Runner::builder().provide(workflow_agents::Sandbox::new().writable(&self.0));
        builder.runtime(runtime).store(store).provide(self.clone()).build().unwrap()
    }
}

fn bank() -> (tempfile::TempDir, Bank) {
    let folder = tempfile::tempdir().unwrap();
    let bank = Bank(folder.path().into());
    (folder, bank)
}

/// Pays an order back.
#[tool]
async fn refund(ctx: &StepCtx, order: u64) -> Result<String> {
    Bank::book(ctx, "refund", order).await
}

/// Ships an order.
#[tool(idempotent)]
async fn ship(ctx: &StepCtx, order: u64) -> Result<String> {
    Bank::book(ctx, "ship", order).await
}

/// Pays for an order.
#[tool(once = order)]
async fn pay(ctx: &StepCtx, order: u64, card: &str) -> Result<String> {
    match card {
        "expired" => Err(Error::msg(format_args!("declined for {KEY}")).not_performed()),
        "silent" => Err(Error::msg("the bank did not answer")),
        _ => Bank::book(ctx, "pay", order).await,
    }
}

/// Wires the money for an order.
#[tool(once = format!("wire-{order}"), approve = Risk::G3)]
async fn wire(ctx: &StepCtx, order: u64) -> Result<String> {
    Bank::book(ctx, "wire", order).await
}

/// Looks an order up.
#[tool(read_only)]
async fn lookup(ctx: &StepCtx, order: u64) -> Result<String> {
    Bank::book(ctx, "lookup", order).await
}

fn clerk() -> Agent {
    Agent::new("clerk").tools(["refund", "ship", "pay", "wire", "lookup", "shell"]).max_tokens(100)
}

#[workflow]
async fn serve(ctx: &mut Ctx) -> Result<String> {
    let clerk = ctx.named_agent("clerk")?;
    ctx.agent(&clerk, "Serve.").await
}

async fn start(runner: &Runner) -> Result<String, RunError> {
    runner.run(serve::with()).id("r").await
}

async fn resume(runner: &Runner) -> Result<String, RunError> {
    runner.resume("r").workflow(serve::workflow()).await
}

fn order(number: usize) -> Value {
    json!({ "order": number })
}

/// Looks up an order in each of nine turns, but refunds one in the fourth, and answers in the tenth.
fn ten_turns(seen: &Seen) -> Response {
    match seen.body.to_string().matches(" is done").count() + 1 {
        4 => uses(seen, "refund", order(4)),
        10 => answers(seen, "served"),
        turn => uses(seen, "lookup", order(turn)),
    }
}

fn nine_effects() -> Vec<String> {
    (1..=9).map(|turn| format!("{} {turn}", if turn == 4 { "refund" } else { "lookup" })).collect()
}

/// Makes these calls in one turn, and answers with their results, one a line.
async fn calling(made: Vec<(&'static str, Value)>) -> Mock {
    Mock::new(move |seen| match seen.results() {
        results if results.is_empty() => calls(&made),
        results => says(&results.join("\n")),
    })
    .await
}

const VICTIM: &str = "WORKFLOW_TEST_VICTIM";

/// In the process that [`kill`] starts, this serves the run and never returns.
async fn be_the_victim() {
    let Ok(place) = std::env::var(VICTIM) else { return };
    let (url, folder) = place.split_once(' ').unwrap();
    let outcome = start(&Bank(folder.into()).runner(models_at(url), clerk())).await;
    panic!("the run ended before it was killed: {outcome:?}");
}

/// Starts the calling test again as a process of its own, and kills that `when` the time has come.
async fn kill(mock: &Mock, bank: &Bank, when: impl Fn() -> bool) {
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).kill_on_drop(true);
    command.env(VICTIM, format!("{} {}", mock.url, bank.0.display()));
    let mut victim = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    while !when() {
        assert_eq!(victim.try_wait().unwrap(), None);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    victim.kill().await.unwrap();
}

#[tokio::test]
async fn an_agent_that_is_killed_in_turn_nine_goes_on_there() {
    be_the_victim().await;
    let mock = Mock::slow(async |seen: Seen| {
        if seen.number == 8 {
            std::future::pending::<()>().await;
        }
        ten_turns(&seen)
    })
    .await;
    let (_folder, bank) = bank();
    kill(&mock, &bank, || mock.seen().len() == 9).await;
    assert_eq!(resume(&bank.runner(mock.models(), clerk())).await.unwrap(), "served");
    let seen = mock.seen();
    assert_eq!((bank.effects(), seen.len()), (nine_effects(), 11));
    assert_eq!(seen[9].body, seen[8].body);
}

#[tokio::test]
async fn a_tool_that_is_cut_off_repeats_only_if_that_is_harmless() {
    be_the_victim().await;
    for (tool, times) in [("refund", 1), ("ship", 2), ("lookup", 2)] {
        let (mock, (_folder, bank)) = (calling(vec![(tool, order(7))]).await, bank());
        fs::write(bank.0.join("hang"), "").unwrap();
        kill(&mock, &bank, || !bank.effects().is_empty()).await;
        fs::remove_file(bank.0.join("hang")).unwrap();

        let runner = bank.runner(mock.models(), clerk());
        let mut expected = format!("{tool} 7 is done");
        if times == 1 {
            assert_eq!(resume(&runner).await.unwrap_err().kind(), ErrorKind::Waiting);
            runner.answer("r", "a0/t1/0", json!({ "paid": true }), "ann").await.unwrap();
            expected = r#"{"paid":true}"#.into();
        }
        assert_eq!(resume(&runner).await.unwrap(), expected);
        let (effects, keys) = bank.ledger();
        assert_eq!((effects.len(), mock.seen().len()), (times, 2), "{tool}");
        assert_eq!(keys.first(), keys.last());
    }
}

#[cfg(unix)]
#[tokio::test]
async fn the_model_is_told_of_a_shell_command_that_was_cut_off() {
    be_the_victim().await;
    let (_folder, bank) = bank();
    let command = format!("echo ran/ >> '{}/ledger'; sleep 300", bank.0.display());
    let mock = calling(vec![("shell", json!({ "command": command }))]).await;
    kill(&mock, &bank, || !bank.effects().is_empty()).await;
    let told = resume(&bank.runner(mock.models(), clerk())).await.unwrap();
    assert!(told.starts_with("Error: the call was cut off"), "{told}");
    assert_eq!(bank.effects(), ["ran"]);
}

#[tokio::test]
async fn a_refusal_in_turn_nine_loses_no_turn_in_any_protocol() {
    for model in MODELS {
        let mock = Mock::new(|seen| match seen.number {
            8 => refuses(400, json!("no")),
            _ => ten_turns(&seen),
        })
        .await;
        let (_folder, bank) = bank();
        let runner = || bank.runner(mock.models(), clerk().model(model));
        assert_eq!(start(&runner()).await.unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(resume(&runner()).await.unwrap(), "served");
        let seen = mock.seen();
        assert_eq!((bank.effects(), seen.len()), (nine_effects(), 11), "{model}");
        assert_eq!(seen[9].body, seen[8].body, "{model}");
    }
}

#[tokio::test]
async fn a_retry_goes_on_from_the_last_turn() {
    #[workflow]
    async fn persist(ctx: &mut Ctx) -> Result<String> {
        ctx.agent(&clerk(), "Serve.").retries(1).await
    }
    let mock =
        Mock::new(
            |seen| if seen.number == 8 { refuses(400, json!("no")) } else { ten_turns(&seen) },
        )
        .await;
    let (_folder, bank) = bank();
    assert_eq!(bank.runner(mock.models(), clerk()).run(persist::with()).await.unwrap(), "served");
    assert_eq!((bank.effects(), mock.seen().len()), (nine_effects(), 11));
}

#[tokio::test]
async fn the_end_of_the_budget_loses_no_turn() {
    let mock = Mock::new(|seen| ten_turns(&seen)).await;
    let (_folder, bank) = bank();
    // A turn costs $5, and reserves $100.
    let runner =
        bank.runner(mock.models().price("openai/test", Price::per_million(0.0, 1e6)), clerk());
    let error = runner.run(serve::with()).id("r").budget(Budget::new().usd(137.0)).await;
    assert_eq!((error.unwrap_err().kind(), mock.seen().len()), (ErrorKind::Budget, 8));
    assert_eq!(
        runner
            .resume("r")
            .workflow(serve::workflow())
            .budget(Budget::new().usd(146.0))
            .await
            .unwrap(),
        "served"
    );
    assert_eq!((bank.effects(), mock.seen().len()), (nine_effects(), 10));
    assert_eq!(runner.status("r").await.unwrap().summary.spent.usd.dollars(), 50.0);
}

#[tokio::test]
async fn an_edited_agent_goes_on_with_another_model_and_without_a_tool_that_it_has_called() {
    for model in ["openai/test", "anthropic/new"] {
        let mock = Mock::new(|seen| match seen.number {
            8 => refuses(401, json!("no")),
            _ => ten_turns(&seen),
        })
        .await;
        let (_folder, bank) = bank();
        let error = start(&bank.runner(mock.models(), clerk())).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Quota);

        let edited = Agent::new("clerk").instructions("Be brief.").model(model).tools(["lookup"]);
        let runner = bank.bare_runner(mock.models().tool(lookup::tool()), edited.max_turns(12));
        assert_eq!(resume(&runner).await.unwrap(), "served");
        let seen = mock.seen();
        assert_eq!((bank.effects(), seen.len()), (nine_effects(), 11), "{model}");
        let sent = seen[9].body.to_string();
        assert!(sent.contains("Be brief.") && sent.contains("refund 4 is done"), "{sent}");
        assert_eq!(sent.contains("You called the tool refund"), model == "anthropic/new");
    }
}

#[tokio::test]
async fn turns_whose_signatures_are_refused_are_told_in_words() {
    let mock = Mock::new(|seen| match seen.body.to_string() {
        _ if seen.number == 0 => uses(&seen, "refund", order(1)),
        sent if sent.contains("tool_use") => {
            refuses(400, json!("Invalid `signature` in `thinking` block"))
        }
        sent => answers(&seen, &sent.contains("refund 1 is done").to_string()),
    })
    .await;
    let (_folder, bank) = bank();
    let runner = bank.runner(mock.models(), clerk().model("anthropic/m"));
    assert_eq!((start(&runner).await.unwrap(), bank.effects().len()), ("true".into(), 1));
}

#[tokio::test]
async fn each_call_has_its_own_idempotency_key() {
    let made = [7, 8, 7].map(|number| ("refund", order(number)));
    let (mock, (_folder, bank)) = (calling(made.into()).await, bank());
    start(&bank.runner(mock.models(), clerk())).await.unwrap();
    let (effects, keys) = bank.ledger();
    assert_eq!(effects, ["refund 7", "refund 8", "refund 7"]);
    assert_eq!(std::collections::HashSet::<_>::from_iter(keys).len(), 3);
}

#[tokio::test]
async fn a_once_tool_has_one_effect_a_key_and_its_unknown_outcome_waits() {
    let pay = |order, card| ("pay", json!({ "order": order, "card": card }));
    let made = vec![pay(1, "expired"), pay(1, "good"), pay(1, "other"), pay(2, "silent")];
    let (mock, (_folder, bank)) = (calling(made).await, bank());
    let runner = bank.runner(mock.models(), clerk());
    assert_eq!(start(&runner).await.unwrap_err().kind(), ErrorKind::Waiting);
    let question = runner.question("r", None).await.unwrap();
    assert!(matches!(&question.kind, QuestionKind::InDoubt { once: Some(key), .. } if key == "2"));
    runner.decide(&question, Decision::Reject("no trace of it".into()), "ann").await.unwrap();

    let told = resume(&runner).await.unwrap();
    let told: Vec<_> = told.lines().collect();
    assert_eq!(told[..3], ["Error: declined for [key]", "pay 1 is done", "pay 1 is done"]);
    assert!(told[3].starts_with("Error: ") && told[3].contains("no trace of it"), "{told:?}");
    assert_eq!(bank.effects(), ["pay 1"]);
}

#[tokio::test]
async fn an_approval_holds_up_one_call_and_the_model_hears_of_a_rejection() {
    let wrong = ("wire", json!({ "order": "all" }));
    let made = vec![("wire", order(1)), ("refund", order(2)), wrong, ("wire", order(3))];
    let (mock, (_folder, bank)) = (calling(made).await, bank());
    let runner = || bank.runner(mock.models(), clerk());
    assert_eq!(start(&runner()).await.unwrap_err().kind(), ErrorKind::Waiting);
    assert_eq!(bank.effects(), ["refund 2"]);

    let runner = runner();
    let [first, second] = &runner.questions("r").await.unwrap()[..] else { panic!("not two") };
    let action = json!({ "tool": "wire", "arguments": order(1) });
    assert_eq!(first.kind, QuestionKind::Approval { risk: Risk::G3, action });
    runner.decide(first, Decision::Approve, "ann").await.unwrap();
    runner.decide(second, Decision::Reject("it is over the limit".into()), "ann").await.unwrap();

    let told = resume(&runner).await.unwrap();
    let told: Vec<_> = told.lines().collect();
    assert_eq!(told[..2], ["wire 1 is done", "refund 2 is done"]);
    assert!(told[2].starts_with("Error: wrong arguments: order: "), "{told:?}");
    assert!(told[3].starts_with("Error: ") && told[3].contains("it is over the limit"), "{told:?}");
    assert_eq!((bank.effects(), mock.seen().len()), (vec!["refund 2".into(), "wire 1".into()], 2));
}

#[tokio::test]
async fn the_reading_calls_of_a_turn_run_together() {
    /// Waits for two more calls.
    #[tool(read_only)]
    async fn meet(ctx: &StepCtx) -> Result<&'static str> {
        ctx.get::<Barrier>()?.wait().await;
        Ok("met")
    }
    let mock = calling(vec![("meet", json!({})); 3]).await;
    let runner =
        builder(mock.models().tool(meet::tool())).provide(Barrier::new(3)).build().unwrap();
    let done = runner.run(one::with(Job::by(agent().tools(["meet"])))).await.unwrap();
    assert_eq!(done.value, "met\nmet\nmet");
}

#[tokio::test]
async fn sixteen_agents_whose_tools_await_other_runs_finish() {
    struct Desk(Arc<OnceCell<Runner>>, Barrier);

    /// Asks a colleague.
    #[tool]
    async fn consult(ctx: &StepCtx) -> Result<Value> {
        let Desk(runner, all) = ctx.get()?;
        all.wait().await;
        Ok(runner.get().ok_or("no runner")?.run(one::with(Job::new("Help."))).await?.value)
    }
    let mock = Mock::new(|seen| match seen.last() {
        "Go." => calls(&[("consult", json!({}))]),
        "Help." => says("helped"),
        result => says(result),
    })
    .await;
    let cell = Arc::new(OnceCell::new());
    let runner = builder(mock.models().tool(consult::tool())).concurrency(16);
    let runner = runner.provide(Desk(cell.clone(), Barrier::new(16))).build().unwrap();
    assert!(cell.set(runner.clone()).is_ok());
    let done = runner.run(many::with(vec![Job::by(agent().tools(["consult"])); 16])).await.unwrap();
    assert_eq!(Vec::from_iter(done.into_iter().map(|it| it.unwrap().value)), ["helped"; 16]);
}

fn bytes_in(folder: &Path) -> u64 {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
}

#[tokio::test]
async fn the_store_grows_with_what_is_said() {
    /// Gives 5 KB.
    #[tool(read_only)]
    async fn fetch() -> Result<String> {
        Ok(noise())
    }
    fn noise() -> String {
        std::iter::repeat_with(fastrand::alphanumeric).take(5_000).collect()
    }
    #[workflow]
    async fn chat(ctx: &mut Ctx) -> Result<String> {
        let agent = agent().tools(["fetch"]);
        let mut latest = ctx.agent(&agent, "Go.").detailed().await?;
        for _ in 1..50 {
            latest = ctx.agent(&agent, "Go.").continuing(&latest).detailed().await?;
        }
        Ok(latest.value)
    }
    let mock = Mock::new(|seen| {
        if seen.last() == "Go." { calls(&[("fetch", json!({}))]) } else { says(&noise()) }
    })
    .await;
    let (_folder, bank) = bank();
    let runner = bank.bare_runner(mock.models().tool(fetch::tool()), clerk());
    runner.run(chat::with()).await.unwrap();
    runner.shutdown(Duration::ZERO).await.unwrap();
    drop(runner);
    let (said, stored) = (mock.seen()[99].body.to_string().len() as u64, bytes_in(&bank.0));
    assert!(said > 495_000 && stored < 3 * said, "{stored} bytes for {said}");
}

#[tokio::test]
async fn an_agent_that_has_only_read_goes_on_when_its_limit_is_raised() {
    let mock = Mock::new(|seen| match seen.results().len() {
        5 => says("served"),
        turns => uses(&seen, "lookup", order(turns)),
    })
    .await;
    let (_folder, bank) = bank();
    // A turn costs $5.
    let runner = |most| {
        let models = mock.models().price("openai/test", Price::per_million(0.0, 1e6));
        bank.runner(models, Agent::new("clerk").tools(["lookup"]).max_tokens(5).max_usd(most))
    };
    let error = start(&runner(12.0)).await.unwrap_err();
    assert!(error.message().contains("`max_usd` of $12"), "{error}");
    assert_eq!(resume(&runner(100.0)).await.unwrap(), "served");
    assert_eq!((bank.effects().len(), mock.seen().len()), (5, 6));
}
