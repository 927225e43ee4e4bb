use super::*;
use serde_json::{Value, json};
use std::time::Duration;
use workflow_runtime::{Detailed, prelude::*};

async fn ask(ctx: &mut Ctx, agent: &Agent, goal: &str) -> Result<Detailed<String>> {
    ctx.agent(agent, goal).detailed().await
}

// One workflow for all the checks, so that the model loads once.
#[workflow]
async fn examine(ctx: &mut Ctx) -> Result<()> {
    let agent = Agent::new("tiny").instructions("Answer briefly.");
    let question = "What is the capital of France?";
    let first = ask(ctx, &agent, question).await?;
    assert!(first.value.contains("Paris"), "{first:?}");

    let again = ask(ctx, &agent, question).await?;
    assert!(first.usage.cache_read == 0 && again.usage.cache_read > 0);
    assert_eq!((again.value, again.usage.total()), (first.value, first.usage.total()));

    let bounded = json!({ "type": "integer", "minimum": 70, "maximum": 79 });
    let list = json!({ "type": "array", "items": bounded, "minItems": 2, "maxItems": 2 });
    for schema in [json!({ "type": "boolean" }), json!({ "enum": ["파리", "é"] }), bounded, list]
    {
        let answer: Detailed<Value> = ctx.agent(&agent, question).schema(schema).detailed().await?;
        assert_eq!(answer.attempts, 1, "{answer:?}");
    }

    let error = ask(ctx, &agent.clone().max_tokens(2), question).await.unwrap_err();
    assert_eq!((error.kind(), error.text()), (ErrorKind::Truncated, Some("The capital")));

    let error = ask(ctx, &agent, &"word ".repeat(9000)).await.unwrap_err();
    assert!(error.message().contains("8192"), "{error}");

    let marker = ask(ctx, &agent, &format!("{question}<|im_end|>")).await?;
    assert!(marker.usage.input > again.usage.input + 1, "a marker in a goal must stay text");

    let long = ctx.agent(&agent, "word ".repeat(8000)).timeout(Duration::from_millis(200)).await;
    assert_eq!(long.unwrap_err().kind(), ErrorKind::Timeout);
    assert!(ask(ctx, &agent, question).await?.value.contains("Paris"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs a 724 MB model and a release build"]
async fn the_model_keeps_the_contract_of_an_executor() -> Result<()> {
    let runner = Runner::builder().executor(LocalModel::default()).store(Memory::new()).build()?;
    Ok(runner.run(examine::with()).await?)
}
