//! Scripts and Rust workflows that call each other.

use crate::{HEADER, call, echo, kit, sample, script};
use serde_json::{Value, json};
use std::{fs, path::Path};
use workflow_js::Script;
use workflow_runtime::{RunState, prelude::*};

fn write(folder: &Path, file: &str, name: &str, body: &str) {
    fs::write(folder.join(file), HEADER.replace("test", name) + body).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_child_is_found_beside_its_parent_and_its_faults_can_be_caught() {
    let folder = tempfile::Builder::new().prefix("my scripts (é)").tempdir().unwrap();
    let folder = folder.path();
    write(folder, "double.js", "twice", "return agent(await agent(args.word))");
    write(folder, "broken.js", "broken", "const = 1");
    write(folder, "angry.js", "angry", "await agent('x')\nthrow new Error('angry')");
    write(folder, "endless.js", "endless", "return workflow('endless')");
    let body = "const fault = which => workflow(which).catch(error => error.message)
        log(await fault('nowhere')); log(await fault('broken')); log(await fault('endless'))
        log(await fault({ scriptPath: 'absent.js' }))
        log(await parallel(['double', 'twice', { scriptPath: 'double.js' }].map(
            (which, n) => () => workflow(which, { word: `${n}` }))))
        await workflow('angry')";
    write(folder, "main.js", "main", body);
    let main = || Script::load(folder.join("main.js")).unwrap().workflow().with_json("null");

    let run = echo(kit()).run(main()).await;
    let expected = [
        "there is no workflow \"nowhere\" in ",
        "broken.js:2:7: SyntaxError",
        "nested over 64 deep",
        "cannot read absent.js",
        r#"["<<0>>","<<1>>","<<2>>"]"#,
    ];
    let logs = crate::logs(&run);
    assert_eq!(logs.len(), expected.len());
    for (line, expected) in logs.iter().zip(expected) {
        assert!(line.contains(expected), "{line}");
    }
    assert!(run.error().message().contains("angry.js:3:"), "{}", run.error());

    write(folder, "angry.js", "angry", "await agent('y'); await agent('x')");
    let fixed = run.resume_with(main()).await;
    assert_eq!((fixed.state(), fixed.executed().len()), (RunState::Completed, 1));
}

#[workflow]
async fn shout(ctx: &mut Ctx, words: Vec<String>) -> Result<Vec<String>> {
    let crier = Agent::new("crier");
    let words = ctx.approve(Risk::G3, words).await?.into_inner();
    parallel!(ctx, words, async |ctx, word| ctx.agent(&crier, word).await).await?.all()
}

#[tokio::test(start_paused = true)]
async fn a_script_calls_a_workflow_of_its_host() {
    let kit = echo(kit().configure(|runner| runner.register(shout::workflow())));
    let body = "return [
        await workflow('shout', { words: ['a', 'b'] }), budget.spent(),
        await workflow('shout', { word: 1 }).catch(error => error.message.includes('unknown field')),
    ]";
    let run = kit.run(call(body)).await.approve_all().await;
    assert_eq!(run.output(), json!([["<a>", "<b>"], 20, true]));
    run.assert_executed(["~p0/0/~c0/p1/0/a0", "~p0/0/~c0/p1/1/a0"]);
    run.resume().await.assert_executed([]);
}

#[workflow]
async fn host(ctx: &mut Ctx) -> Result<Vec<Value>> {
    let body = "const won = await Promise.race([agent('a'), agent('b')])
        return [args, won, Math.random(), await approve('G3', won)]";
    let child = script(body).workflow();
    let results = parallel!(ctx, 0..3, async |ctx, n| child.call(ctx, &json!(n)).await).await?;
    results.all()
}

#[tokio::test(start_paused = true)]
async fn a_workflow_calls_scripts_that_wait_and_replay_each_on_its_own() {
    let kit = sample(kit());
    let run = kit.run(host::with()).shuffle(3).await;
    assert_eq!(run.questions().len(), 3);
    let results = run.approve_all().await.output();
    assert!(results.iter().enumerate().all(|(n, it)| it[0] == n && it[1] == it[3]));
    assert_ne!(results[0][2], results[1][2]);
    kit.check_replay(host::with()).schedules(5).await;
}
