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
    let path = std::env::args_os().nth(1).ok_or("usage: victim STORE")?;
    let runner = Runner::builder().store(Sqlite::open(path)?).build()?;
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
