//! Stores, runs, inputs and scripts that are large in one way each.

use crate::Bench;
use serde_json::json;
use workflow_runtime::Result;

const SCRIPT: &str = "run job.js --id j --max-agents 1000000";

/// 10,000 runs of 100 steps.
pub fn store(bench: &Bench) -> Result<()> {
    bench.run("fill 10000 100")?;
    let lists = ["list", "list --state failed", "list --tag a=b", "list --all", "questions"];
    let one = ["show fanout:5000", "resume fanout:5000 --dry-run", "fork fanout:5000", "prune"];
    lists.into_iter().chain(one).try_for_each(|line| bench.time(line))?;
    bench.measure("prune --yes", || {
        let took = bench.run("prune --yes")?;
        bench.run("fill 10000 100").map(|_| took)
    })
}

/// One run of 100,000 steps.
pub fn large(bench: &Bench) -> Result<()> {
    bench.run("fill 1 100000")?;
    let show = ["show fanout:1", "show fanout:1 p0/7/c0", "show fanout:1 --json"];
    let go_on = ["resume fanout:1 --dry-run", "resume fanout:1", "prune", "fork fanout:1"];
    show.into_iter().chain(go_on).try_for_each(|line| bench.time(line))
}

/// One run that waits at 10,000 gates.
pub fn gates(bench: &Bench) -> Result<()> {
    let run = r#"run gates --id g --args {"n":10000}"#;
    bench.time_fresh("run, until all wait", run)?;
    ["questions", "show g", "resume g"].into_iter().try_for_each(|line| bench.time(line))?;
    let mut index = 0..;
    bench.measure("approve g KEY", || {
        bench.run(&format!("approve g p0/{}/g0 --by bench", index.next().unwrap_or(0)))
    })?;
    let anew = || bench.forget_runs().and_then(|()| bench.run(run));
    let approve = || anew().and_then(|_| bench.run("approve g --all --by bench"));
    bench.measure("approve g --all", approve)?;
    bench.measure("resume g, with all approved", || approve().and_then(|_| bench.run("resume g")))
}

/// Large answers and inputs.
pub fn sizes(bench: &Bench) -> Result<()> {
    bench.script("return parallel(Array(200).fill(() => agent('bytes 1000000')))")?;
    bench.time_fresh("a script that returns 200 answers of 1 MB", SCRIPT)?;
    ["resume j", "show j", "show j ~p0/7/~a0"].into_iter().try_for_each(|line| bench.time(line))?;

    let item = |id| json!({ "id": id, "path": format!("src/{id:070}.rs"), "tags": ["a", "b"] });
    let items = json!({ "items": Vec::from_iter((0..250_000).map(item)) });
    bench.write("args.json", items.to_string())?;
    bench.script("return args.items.length")?;
    bench.time_fresh("--args of 250,000 objects, 29 MB", "run count --args @args.json")?;
    bench.time_fresh("the same for a script", "run job.js --args @args.json")
}

/// Scripts of 10,000 calls, as they are and after an edit of their first.
pub fn scripts(bench: &Bench) -> Result<()> {
    // With no tools the calls are pure, so that an edit moves their answers and repeats none.
    std::fs::create_dir_all(bench.folder.path().join(".claude/agents"))?;
    bench.write(".claude/agents/general-purpose.md", "Answer.")?;
    bench.script("await agent('a')")?;
    bench.time_fresh("one call", SCRIPT)?;
    bench.time_fresh("the pipeline in Rust: run", "run stages --id j --max-agents 1000000")?;
    bench.measure("the pipeline in Rust: resume", || bench.run("resume j"))?;
    for (shape, body) in [
        ("a pipeline", "await pipeline(range(5000), n => agent(`${n}`), it => agent(`${it}!`))"),
        ("a loop", "for (const n of range(10000)) await agent(`${n}`)"),
        ("Promise.all", "await Promise.all(range(10000).map(n => agent(`${n}`)))"),
        (
            "a pool of 16",
            "let n = 0; await Promise.all(range(16).map(async () => {
                while (n < 10000) await agent(`${n++}`) }))",
        ),
    ] {
        let write = |first| {
            bench.script(&format!("const range = n => [...Array(n).keys()]\n{first}\n{body}"))
        };
        write("")?;
        bench.time_fresh(&format!("{shape}: run"), SCRIPT)?;
        bench.measure(&format!("{shape}: resume"), || bench.run("resume j"))?;
        bench.measure(&format!("{shape}: resume after an edit"), || {
            write("").and_then(|()| bench.forget_runs()).and_then(|()| bench.run(SCRIPT))?;
            write("await agent('new')").and_then(|()| bench.run("resume j"))
        })?;
    }
    Ok(())
}

/// Scripts that are deep, or that do much of something other than calling agents.
pub fn shapes(bench: &Bench) -> Result<()> {
    bench.write("child.js", "export const meta = { name: 'child' }\nreturn agent(`${args}`)")?;
    let tree = |depth, width| {
        format!(
            "const down = n => n ? parallel(Array({width}).fill(() => down(n - 1))) : agent('leaf')
             await down({depth})"
        )
    };
    let each = |call| format!("await pipeline([...Array(10000).keys()], n => {call})");
    for (label, body) in [
        ("a binary tree of 8,192 calls", tree(13, 2)),
        ("parallel within parallel, 100 deep", tree(100, 1)),
        ("10,000 child scripts", each("workflow('child', n)")),
        ("10,000 items that throw", each("{ throw new Error(n) }")),
        ("10,000 emitted values", each("emit(n)")),
        ("10,000 timers", each("new Promise(it => setTimeout(it, 1))")),
        ("10,000 schemas", each("agent(`${n}`, { schema: { type: 'integer', maximum: n } })")),
        ("100,000 log lines", "for (let n = 0; n < 100000; n++) log(n)".into()),
    ] {
        bench.script(&body)?;
        bench.time_fresh(label, SCRIPT)?;
    }
    bench.script("for (let n = 0; n < 5000; n++) await approve('G2', n)")?;
    bench.time_fresh("5,000 delegated approvals in a row", "run job.js --delegate-g2 --by bench")
}
