//! A workflow for tests to kill. It prints each step that it executes and each value that it sees.

use workflow_runtime::Decision;
use workflow_runtime::prelude::*;

#[step]
async fn roll(_: &StepCtx, name: &str) -> Result<u64> {
    println!("ran {name}");
    Ok(fastrand::u64(..))
}

#[step(once = name)]
async fn send(_: &StepCtx, name: &str) -> Result<u64> {
    println!("sent {name}");
    Ok(fastrand::u64(..))
}

#[workflow]
async fn victim(ctx: &mut Ctx) -> Result<()> {
    if std::env::args().nth(2).is_some_and(|mode| mode == "nap") {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        println!("napping");
        tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    }
    let items = parallel!(ctx, 0..40, async |ctx, item| {
        for stage in 0..3 {
            let name = format!("{item}.{stage}");
            let value = if stage == 1 { send(ctx, &name).await? } else { roll(ctx, &name).await? };
            println!("saw {name} {value}");
        }
        Ok(())
    });
    items.concurrency(3).await?.all().map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let runner = match std::env::args().nth(1).ok_or("usage: victim STORE [nap]")? {
        #[cfg(feature = "postgres")]
        url if url.starts_with("postgres:") => {
            Runner::builder().store(workflow_runtime::Postgres::connect(&url)?)
        }
        path => Runner::builder().store(Sqlite::open(path)?),
    };
    let runner = runner.build()?;
    loop {
        match runner.run(victim::with()).id("r").await {
            Err(error) if error.kind() == ErrorKind::Waiting => {}
            ended => return Ok(ended?),
        }
        for doubt in runner.questions("r").await? {
            runner.decide(&doubt, Decision::Answer(0.into()), "the test").await?;
        }
    }
}
