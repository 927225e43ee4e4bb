//! Time and memory of agent features at a large size, and at ten times that:
//!
//!     cargo run --release -p workflow-agents --example sizes [WORD...]
//!
//! Each figure is one run with SQLite, in a process of its own. The model server is in this one.
//! With words, only the cases that have one in their names are timed. It needs Linux.

mod server;

use serde_json::{Map, Value, json};
use std::{env, fs, path::Path, process::Command, time::Instant};
use workflow_agents::{Models, Program, git::Git};
use workflow_runtime::{Attachment, prelude::*};

/// A case, its provider, and its smaller size with the unit of that.
const CASES: &[(&str, &str, usize, &str)] = &[
    ("text", "openai", 1_000_000, "bytes"),
    ("text", "anthropic", 1_000_000, "bytes"),
    ("text", "gemini", 1_000_000, "bytes"),
    ("json", "openai", 1_000_000, "bytes"),
    ("arguments", "openai", 100_000, "bytes"),
    ("arguments", "anthropic", 100_000, "bytes"),
    ("loop", "openai", 20, "turns"),
    ("attachment", "openai", 3_000_000, "bytes"),
    ("schema", "openai", 200, "levels"),
    ("schema", "anthropic", 200, "levels"),
    ("schema", "gemini", 200, "levels"),
    ("search", "openai", 5_000, "files"),
    ("shell", "openai", 100_000_000, "bytes"),
    ("worktree", "command", 2_000, "files"),
    ("changes", "command", 100, "files"),
    ("output", "command", 5_000_000, "bytes"),
    ("events", "claude-code", 20_000, "events"),
];

#[workflow]
async fn ask(ctx: &mut Ctx, case: String, size: usize) -> Result<()> {
    let agent = Agent::new("bench").max_turns(1_000).max_repairs(0);
    let agent = match case.as_str() {
        "arguments" | "loop" | "search" | "shell" => {
            agent.tools(["read", "write", "search", "shell"])
        }
        _ => agent,
    };
    match case.as_str() {
        "json" => drop(ctx.agent(&agent, "").output::<Vec<String>>().await?),
        "schema" => drop(ctx.agent(&agent, "").schema(deep_schema(size)).await?),
        "attachment" => {
            let file = Attachment::new("a.pdf", "application/pdf", vec![7; size]);
            ctx.agent(&agent, "").attach(file).await?;
        }
        "worktree" => drop(ctx.agent(&agent, "echo more >> 0/0.txt").isolate().await?),
        "changes" => {
            let script = format!("for n in $(seq {size}); do echo $n > $n.new; done");
            ctx.agent(&agent, script).isolate().await?;
        }
        "output" => drop(ctx.agent(&agent, format!("yes | head -c {size}")).await?),
        _ => drop(ctx.agent(&agent, "Go.").await?),
    }
    Ok(())
}

/// Each level refers to the next twice, so whatever inlines references never ends.
fn deep_schema(levels: usize) -> Value {
    let level = |depth: usize| {
        let next = json!({ "$ref": format!("#/$defs/{}", depth + 1), "description": "A branch." });
        json!({ "type": "object", "properties": { "left": next, "right": next } })
    };
    let mut definitions: Map<_, _> = (1..levels).map(|it| (it.to_string(), level(it))).collect();
    definitions.insert(levels.to_string(), json!({ "type": "string" }));
    let mut schema = level(0);
    schema["$defs"] = definitions.into();
    schema
}

fn set_up(directory: &Path, case: &str, size: usize) -> Result<()> {
    let files = if ["search", "worktree"].contains(&case) { size } else { 1 };
    for number in 0..files {
        let folder = directory.join((number / 100).to_string());
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join(format!("{number}.txt")),
            format!("a line of {number}\n").repeat(200),
        )?;
    }
    if ["worktree", "changes"].contains(&case) {
        for line in [
            "init",
            "config workflow.worktrees ../trees",
            "-c core.fsync=none add .",
            "-c core.fsync=none commit --no-gpg-sign -m files",
        ] {
            Git::at(directory).bytes(&Vec::from_iter(line.split(' ')))?;
        }
    }
    if case == "events" {
        let content = json!([{ "type": "text", "text": "word ".repeat(100) }]);
        let event = json!({ "type": "assistant", "message": { "content": content } });
        let end = json!({ "type": "result", "subtype": "success", "is_error": false });
        fs::write(
            directory.join("events"),
            format!("{event}\n").repeat(size) + &format!("{end}\n"),
        )?;
    }
    Ok(())
}

async fn measure(url: &str, case: &str, provider: &str, size: usize) -> Result<()> {
    let models = Models::new()
        .base_url(provider, format!("{url}/{case}/{size}"))
        .command("command", Program::new("sh", ["-s"]))
        .command("claude-code", Program::new("sh", ["-c", "cat events"]))
        .default_model(format!("{provider}/bench"));
    let runner = Runner::builder().executor(models).store(Sqlite::open("../runs.db")?).build()?;
    let start = Instant::now();
    runner.run(ask::with(case.into(), size)).await?;
    let seconds = start.elapsed().as_secs_f64();
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
    print!("{seconds:>8.3} s{:>5} MB", peak.ok_or("no peak")?.parse::<u64>()? / 1000);
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let words: Vec<_> = env::args().skip(1).collect();
    if let [url, case, provider, size] = &words[..]
        && url.starts_with("http:")
    {
        return measure(url, case, provider, size.parse()?).await;
    }
    let url = server::start().await?;
    for &(case, provider, size, unit) in CASES {
        if !words.is_empty() && !words.iter().any(|word| case.contains(word)) {
            continue;
        }
        let mut row = format!("{case:<11}{provider:<12}{size:>10} {unit:<7}");
        for size in [size, size * 10] {
            let temp = tempfile::tempdir()?;
            let directory = temp.path().join("work");
            set_up(&directory, case, size)?;
            let mut child = Command::new(env::current_exe()?);
            let child =
                child.args([&url, case, provider, &size.to_string()]).current_dir(directory);
            let output = child.output()?;
            row += &String::from_utf8_lossy(&[output.stdout, output.stderr].concat());
        }
        println!("{row}");
    }
    Ok(())
}
