//! The program that `docs/tutorial.md` builds. A test keeps the two the same.
//!
//! ```text
//! cargo run -p workflow-examples --example tutorial -- run support --args '{"tickets": ["Hello?"]}'
//! ```

use std::{process::ExitCode, time::Duration};
use workflow_runtime::{prelude::*, testing::Script};

#[derive(Serialize, Deserialize, JsonSchema)]
struct Sorted {
    /// Whether the customer asks for money back.
    refund: bool,
}

#[step(once = ticket)]
async fn send(ctx: &StepCtx, ticket: &str, reply: &str) -> Result<()> {
    // A real one would call your mail service here.
    ctx.log(format!("sent to {ticket:?}: {reply}"));
    Ok(())
}

/// Sorts and answers support tickets.
#[workflow]
async fn support(ctx: &mut Ctx, tickets: Vec<String>) -> Result<Vec<String>> {
    let sorter = Agent::new("sorter").instructions("Sort this support ticket.");
    let writer = Agent::new("writer").instructions("Answer this support ticket in one sentence.");
    let answered = pipeline!(
        ctx,
        &tickets,
        async |ctx, ticket| ctx.agent(&sorter, ticket).output::<Sorted>().await,
        async |ctx, sorted, ticket| {
            let reply = ctx.agent(&writer, ticket).await?;
            if sorted.refund {
                ctx.approve(Risk::G3, reply.clone()).await?;
            }
            send(ctx, ticket, &reply).await?;
            Ok(reply)
        },
    );
    answered.await?.all()
}

fn stand_in() -> Script {
    let (script, second) = (Script::new(), Duration::from_secs(1));
    script.price(0.01);
    script.agent("sorter").goal("refund").delay(second).json(Sorted { refund: true });
    script.agent("sorter").delay(second).json(Sorted { refund: false });
    script.agent("writer").goal("refund").delay(second).text("We will pay you back.");
    script.agent("writer").delay(second).text("We are looking into it.");
    script
}

fn main() -> ExitCode {
    workflow_cli::Program::new().workflow(support::workflow()).executor(stand_in()).main()
}

#[tokio::test(start_paused = true)]
async fn a_refund_is_sent_once_and_only_when_approved() {
    let kit = workflow_runtime::testing::Kit::with_script(stand_in());
    let start = || support::with(vec!["I want a refund.".into()]);

    let run = kit.run(start()).crash_after("sorter").await.resume().await;
    run.assert_executed(["writer"]);
    assert_eq!(run.questions().len(), 1);

    let run = run.approve_all().await;
    run.assert_executed(["send"]);
    assert_eq!(run.output(), ["We will pay you back."]);
    run.resume().await.assert_executed([]);

    kit.check_replay(start()).await;
}
