//! Scripts that are wrong, or run away.

use crate::{call, echo, kit, logs, script};
use serde_json::json;
use std::time::Duration;
use workflow_js::Limits;
use workflow_runtime::{Budget, ErrorKind, Event, Memory, RunState, Runner, testing};

async fn failure(body: &str, limits: Limits) -> String {
    let invocation = script(body).limits(limits).workflow().with_json("null");
    let run = echo(kit()).run(invocation).await;
    assert_eq!(run.state(), RunState::Failed, "{body}");
    run.error().message().into()
}

#[tokio::test(start_paused = true)]
async fn mistakes_are_errors_that_say_what_and_where() {
    for (body, expected) in [
        ("await agent('a')\n  missing()", "test.js:3:3: ReferenceError: missing is not defined"),
        ("throw 'plain'", "test.js: plain"),
        ("throw { code: 7 }", r#"test.js: {"code":7}"#),
        ("await new Promise(() => {})", "waits for a promise that nothing can settle"),
        ("await agent('a'); await new Promise(() => {})", "nothing can settle"),
        ("Promise.reject(new Error('lost')); return 1", "never handled: Error: lost"),
        ("setTimeout(() => { throw new Error('late') }, 5); await ask('?')", "Error: late"),
        ("queueMicrotask(() => { throw new Error('job') }); await agent('a')", "Error: job"),
        ("const a = {}; a.a = a; return a", "the result is not JSON: TypeError: circular"),
        ("return 1n", "the result is not JSON"),
        (
            "let a = []; for (let n = 0; n < 200; n++) a = [a]; return a",
            "the result is nested too deeply",
        ),
        ("await agent({ prompt: 'a' })", "test.js:2:7: TypeError: agent() takes a prompt"),
        ("await agent('a', { isolation: 'vm' })", "the only isolation is 'worktree'"),
        ("await agent('a', { schema: { type: 'thing' } })", "the schema is wrong"),
        ("await parallel(() => 1)", "parallel() takes an array"),
        ("await pipeline([1], 'stage')", "a stage of pipeline() is a function"),
        ("await approve('high', 1)", "approve() takes a risk"),
        ("const deep = () => deep() + 1; deep()", "Maximum call stack size exceeded"),
        ("const deep = () => { Promise.reject().catch(log); deep() }; deep()", "stack size"),
        ("await import('node:fs')", "node:fs"),
        ("Array.prototype.toJSON = () => 1; await agent('a')", "has changed built-in objects"),
    ] {
        let message = failure(body, Limits::default()).await;
        assert!(message.contains(expected), "{body}\n{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_may_be_handled_later() {
    let body = "const a = agent('a'), b = Promise.reject(1); await a; return b.catch(it => it + 1)";
    assert_eq!(echo(kit()).run(call(body)).await.output(), 2);
}

#[tokio::test(start_paused = true)]
async fn nothing_of_the_host_is_in_reach() {
    let body =
        "return ['require', 'process', 'fetch', 'std', 'os', 'Deno', 'performance', 'Atomics',
        'WeakRef', 'scriptArgs', 'print'].filter(name => name in globalThis)";
    assert_eq!(kit().run(call(body)).await.output(), json!([]));
}

#[tokio::test(start_paused = true)]
async fn endless_computing_ends_the_run() {
    let limits = Limits { busy: Duration::from_millis(300), ..Limits::default() };
    for body in [
        "while (true) {}",
        "while (true) try { while (true) {} } catch {}",
        "while (true) await null",
        "await agent('a'); await parallel([() => { while (true) {} }])",
        "while (true) new Promise(() => { while (true) {} })",
        "const again = () => Promise.resolve({ then() { again(); while (true) {} } }); await again()",
        "void /^(a+)+$/.test('a'.repeat(60) + '!')",
        "return { toJSON() { while (true) {} } }",
        "while (true) (async function* () { while (true) {} })().next()",
        "while (true) agent('never awaited')",
    ] {
        let message = failure(body, limits).await;
        assert!(message.contains("computed for over 300ms"), "{body}\n{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn endless_memory_ends_the_run() {
    let limits = Limits { memory: 16 << 20, ..Limits::default() };
    for body in [
        "const all = []; while (true) all.push('x'.repeat(100_000))",
        "let list = null; while (true) list = { list }",
        "await parallel([() => { const all = []; while (true) all.push(new Array(9999).fill(0)) }])",
        "await parallel([() => { let list = null; while (true) list = { list } }])",
        "try { 'x'.repeat(500_000_000) } catch {}",
        "while (true) log('x'.repeat(100_000))",
    ] {
        let message = failure(body, limits).await;
        assert!(message.contains("more than its 16 MiB"), "{body}\n{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_used_up_budget_cannot_be_caught_and_a_higher_one_goes_on() {
    let kit = echo(kit());
    let body = "for (let n = 0; n < 5; n++) try { await agent(`${n}`) } catch { log('caught') }
        return 'done'";
    let run = kit.run(call(body)).budget(Budget::new().agents(2)).await;
    assert_eq!((run.error().kind(), logs(&run)), (ErrorKind::Budget, vec![]));
    assert_eq!(run.resume().budget(Budget::new().agents(5)).await.output(), "done");
    assert_eq!(kit.requests().len(), 5);
}

/// On one thread, so the stop gets through only if the script computes elsewhere.
#[test]
fn a_stop_reaches_a_script_that_never_waits() {
    let tokio = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    tokio.block_on(async {
        let (model, (finished, mut heard)) =
            (testing::Script::new(), tokio::sync::mpsc::unbounded_channel());
        model.any().text("");
        let runner = Runner::builder().store(Memory::new()).executor(model);
        let runner = runner.on_event(move |_, _, event| {
            if matches!(event, Event::StepFinished(_)) {
                finished.send(()).unwrap();
            }
        });
        let runner = runner.build().unwrap();
        let endless = Limits { busy: Duration::MAX, ..Limits::default() };
        let script = script("await agent('a'); while (true) {}").limits(endless);
        runner.start(script.workflow().with_json("null")).id("spin").await.unwrap();
        heard.recv().await;
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert_eq!(runner.stop("spin").await.unwrap().state, RunState::Stopped);
    });
    // This waits for the script's thread.
    drop(tokio);
}
