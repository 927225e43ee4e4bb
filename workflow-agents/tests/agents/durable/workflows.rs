//! Workflows as tools.

use super::*;

#[derive(Serialize, Deserialize, JsonSchema)]
struct Parcel {
    /// In grams.
    weight: u32,
    inside: Vec<Parcel>,
}

#[step]
async fn label(ctx: &StepCtx, order: u64) -> Result<String> {
    Bank::book(ctx, "label", order).await
}

/// Sends an order off.
#[workflow]
async fn dispatch(ctx: &mut Ctx, order: u64, parcel: Option<Parcel>) -> Result<Vec<String>> {
    let label = label(ctx, order).await?;
    let note = ctx.agent(&agent(), parcel.map_or(0, |it| it.weight)).await?;
    Ok(vec![label, note])
}

#[tokio::test]
async fn a_workflow_is_a_tool_whose_steps_are_recorded() {
    let is_down = Arc::new(AtomicBool::new(true));
    let outage = is_down.clone();
    let mock = Mock::new(move |seen| match seen.last() {
        "Serve." => {
            let right = json!({ "order": 7, "parcel": { "weight": 5, "inside": [] } });
            calls(&[("dispatch", json!({ "id": 7 })), ("dispatch", right)])
        }
        "5" if outage.load(SeqCst) => refuses(401, json!("no")),
        "5" => says("light"),
        _ => says(&seen.results().join("\n")),
    })
    .await;
    let (_folder, bank) = bank();
    let runner = || {
        let models = mock.models().tool(dispatch::workflow().tool());
        bank.bare_runner(models, Agent::new("clerk").tools(["dispatch"]))
    };
    assert_eq!(start(&runner()).await.unwrap_err().kind(), ErrorKind::Quota);
    is_down.store(false, SeqCst);
    let told = resume(&runner()).await.unwrap();
    let (wrong, right) = told.split_once('\n').unwrap();
    assert!(wrong.starts_with("Error: wrong arguments") && wrong.contains("`id`"), "{wrong}");
    assert_eq!(right, r#"["label 7 is done","light"]"#);
    assert_eq!((bank.effects().len(), mock.seen().len()), (1, 4));

    let function = &mock.seen()[0].body["tools"][0]["function"];
    assert_eq!(function["description"], "Sends an order off.");
    let fits = |arguments| jsonschema::is_valid(&function["parameters"], &arguments);
    let nested = |weight: Value| {
        let inner = json!({ "weight": weight, "inside": [] });
        json!({ "order": 1, "parcel": { "weight": 1, "inside": [inner] } })
    };
    assert!(fits(order(1)) && fits(nested(2.into())));
    assert!(!fits(json!({})) && !fits(nested("heavy".into())));
}

#[tokio::test]
async fn a_tool_that_cannot_work_is_refused_before_any_call() {
    let mock = Mock::new(|_| says("hi")).await;
    for (tool, name, advice) in [
        (
            Tool::from(one::workflow().tool()),
            "one",
            "`job: Job` has no schema; derive `JsonSchema`",
        ),
        (pay::tool().read_only(), "pay", "remove one"),
    ] {
        let error =
            ask(mock.models().tool(tool), Job::by(agent().tools([name]))).await.unwrap_err();
        assert!(error.message().contains(advice) && mock.seen().is_empty(), "{error}");
    }
}
