//! What a turn of a durable tool loop costs, and what repeats after `kill -9`. Linux only.
//!
//!     cargo run --release -p workflow-agents --example agent_loop time|crash HOST:PORT TURNS
//!
//! It prints one line of JSON. `time` has the cost of a turn, the store's size and the peak memory.
//! `crash` kills the process two turns before the end, once in the model call and once in the tool,
//! and times the resume.
//!
//! The address is that of a mock, which other libraries can be measured on too:
//!
//! | Request | Answer |
//! |---|---|
//! | `POST /v1/chat/completions` | For "Take N notes.", calls of `note(1)` to `note(N)`, one a turn, and then "done" |
//! | `POST /reset/K` | Zeroes the counts. Unless K is 0, the next request for turn K is never answered |
//! | `GET /stats` | `requests`, `last_request_bytes`, `held` (1 once that request has come) and `cpu_s` |

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use std::io::Write;
use std::time::{Duration, Instant};
use std::{collections::BTreeSet, env, fs, process::Stdio, sync::Arc};
use tokio::process::Command;
use workflow_agents::{Models, tool};
use workflow_runtime::{Decision, prelude::*};

const STORE: &str = "store";
const LEDGER: &str = "ledger";

/// Record note number n.
#[tool]
async fn note(n: u64) -> Result<String> {
    let mut ledger = fs::File::options().create(true).append(true).open(LEDGER)?;
    ledger.write_all(format!("{n}\n").as_bytes())?;
    #[cfg(unix)]
    if env::var("DIE_AT") == Ok(n.to_string()) {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    Ok(receipt(n))
}

/// 2,000 characters that do not compress.
fn receipt(n: u64) -> String {
    let mut bytes = [0; 1500];
    fastrand::Rng::with_seed(n).fill(&mut bytes);
    BASE64_STANDARD.encode(bytes)
}

fn ledger() -> Result<Vec<u64>> {
    fs::read_to_string(LEDGER)?.lines().map(|line| Ok(line.parse()?)).collect()
}

#[workflow]
async fn notes(ctx: &mut Ctx, count: u32) -> Result<String> {
    let agent = Agent::new("notes").model("local/mock").tools(["note"]).max_turns(count + 1);
    ctx.agent(&agent, format!("Take {count} notes.")).await
}

struct Mock<'a> {
    address: &'a str,
    client: reqwest::Client,
}

impl Mock<'_> {
    async fn reset(&self, held_turn: u32) -> Result<()> {
        let url = format!("http://{}/reset/{held_turn}", self.address);
        self.client.post(url).json(&json!({})).send().await?.error_for_status()?.bytes().await?;
        Ok(())
    }

    async fn stat(&self, name: &str) -> Result<f64> {
        let url = format!("http://{}/stats", self.address);
        let stats: Value = self.client.get(url).send().await?.json().await?;
        Ok(stats[name].as_f64().ok_or_else(|| format!("the mock's stats have no `{name}`"))?)
    }
}

/// The seconds that this process's threads have been on a core.
fn cpu_seconds() -> Result<f64> {
    let mut nanoseconds = 0.0;
    for thread in fs::read_dir("/proc/self/task")? {
        let stats = fs::read_to_string(thread?.path().join("schedstat"))?;
        nanoseconds += stats.split(' ').next().unwrap_or_default().parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}

fn peak_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(kib.unwrap_or_default().parse::<f64>()? / 1024.0)
}

/// Closes the store, which folds its log in, and gives its bytes.
async fn close(runner: Runner) -> Result<f64> {
    runner.shutdown(Duration::ZERO).await?;
    drop(runner);
    for _ in 0..1_000 {
        if !fs::exists(format!("{STORE}-wal"))? {
            return Ok(fs::metadata(STORE)?.len() as f64);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Err("the store was not closed".into())
}

/// Resumes the run. If a note is in doubt, it does what a person would: it looks in the ledger.
async fn resume(runner: &Runner, questions: &mut f64) -> Result<String> {
    loop {
        match runner.resume("main").workflow(notes::workflow()).await {
            Err(error) if error.kind() == ErrorKind::Waiting => *questions += 1.0,
            answer => return Ok(answer?),
        }
        let found = receipt(*ledger()?.last().ok_or("the ledger is empty")?);
        let question = runner.question("main", None).await?;
        runner.decide(&question, Decision::Answer(found.into()), "benchmark").await?;
    }
}

/// One process, in a folder of its own. Its phase is `time`, `start` or `resume`.
async fn child(mock: &Mock<'_>, phase: &str, n: u32) -> Result<Value> {
    let models = Models::new().base_url("local", format!("http://{}/v1", mock.address));
    let models = Arc::new(models.tool(note::tool()));
    let open = || Runner::builder().store(Sqlite::open(STORE)?).executor(models.clone()).build();
    let mut store = 0.0;
    // The connection, the price table and the store's schema stay off the clock.
    if phase == "time" {
        let runner = open()?;
        runner.run(notes::with(1)).id("warm-up").await?;
        store = close(runner).await?;
        fs::remove_file(LEDGER)?;
        mock.reset(0).await?;
    }
    let (runner, mut questions) = (open()?, 0.0);
    let (rss, mock_cpu) = (peak_mib()?, mock.stat("cpu_s").await?);
    let (cpu, start) = (cpu_seconds()?, Instant::now());
    let answer = match phase {
        "resume" => resume(&runner, &mut questions).await?,
        _ => runner.run(notes::with(n)).id("main").await?,
    };
    let (wall, cpu, peak) = (start.elapsed().as_secs_f64(), cpu_seconds()? - cpu, peak_mib()?);
    let (taken, turns) = (ledger()?, f64::from(n));
    if answer != "done" || !BTreeSet::from_iter(taken.iter().copied()).into_iter().eq(1..=n.into())
    {
        return Err("wrong result".into());
    }
    let mut row = vec![
        ("wall_s", wall),
        ("cpu_s", cpu),
        ("model_calls_repeated", mock.stat("requests").await? - turns - 1.0),
        ("tool_effects_repeated", taken.len() as f64 - turns),
    ];
    if phase == "time" {
        row.extend([
            ("wall_ms_per_turn", wall / turns * 1e3),
            ("cpu_ms_per_turn", cpu / turns * 1e3),
            ("mock_cpu_ms_per_turn", (mock.stat("cpu_s").await? - mock_cpu) / turns * 1e3),
            ("peak_rss_mb", peak),
            ("warm_rss_mb", rss),
            ("warm_store_bytes", store),
            ("store_growth_bytes", close(runner).await? - store),
            ("conversation_bytes", mock.stat("last_request_bytes").await?),
        ]);
    } else {
        row.push(("questions_answered", questions));
    }
    let rounded = |value: f64| match value.fract() {
        0.0 => json!(value as i64),
        _ => json!((value * 1e3).round() / 1e3),
    };
    Ok(row.into_iter().map(|(name, value)| (name, rounded(value))).collect())
}

/// Runs the loop on a fresh store. Its first process dies in the `model`, in the `tool`, or not.
async fn trial(mock: &Mock<'_>, n: u32, kill: Option<&str>) -> Result<Value> {
    let (folder, program) = (tempfile::tempdir()?, env::current_exe()?);
    let command = |phase| {
        let mut command = Command::new(&program);
        command.args(["child", mock.address, &n.to_string(), phase]);
        command.current_dir(&folder).kill_on_drop(true);
        command
    };
    mock.reset(if kill == Some("model") { n - 2 } else { 0 }).await?;
    if let Some(place) = kill {
        let die_at = (place == "tool").then(|| ("DIE_AT", (n - 2).to_string()));
        let mut first = command("start").envs(die_at).spawn()?;
        while first.try_wait()?.is_none() {
            if mock.stat("held").await? > 0.0 {
                first.kill().await?;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        // A process that is killed has no exit code.
        if first.wait().await?.code().is_some() {
            return Err("the first process did not die as planned".into());
        }
    }
    let mut last = command(if kill.is_some() { "resume" } else { "time" });
    let output = last.stdout(Stdio::piped()).spawn()?.wait_with_output().await?;
    serde_json::from_slice(&output.stdout).map_err(|_| "the measuring process failed".into())
}

#[tokio::main]
async fn main() -> Result<()> {
    #[allow(deprecated, reason = "the client needs some provider, and never uses it")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let usage = "usage: agent_loop time|crash HOST:PORT TURNS, with at least 3 turns";
    let args = Vec::from_iter(env::args().skip(1));
    let [mode, address, turns, rest @ ..] = &args[..] else { return Err(usage.into()) };
    let n = turns.parse::<u16>().ok().filter(|&n| n > 2).ok_or(usage)?.into();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let mock = Mock { address, client };
    let row = match (mode.as_str(), rest) {
        ("child", [phase]) => return child(&mock, phase, n).await.map(|row| println!("{row}")),
        ("time", []) => trial(&mock, n, None).await?,
        ("crash", []) => json!({
            "kill_in_model": trial(&mock, n, Some("model")).await?,
            "kill_in_tool": trial(&mock, n, Some("tool")).await?,
        }),
        _ => return Err(usage.into()),
    };
    let mut line = json!({ "peer": "workflow", "mode": mode, "n": n });
    for (name, value) in row.as_object().into_iter().flatten() {
        line[name] = value.clone();
    }
    let load = fs::read_to_string("/proc/loadavg")?;
    line["load1"] = load.split(' ').next().unwrap_or_default().parse::<f64>()?.into();
    println!("{line}");
    Ok(())
}
