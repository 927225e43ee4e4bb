//! The real Claude Code and Codex, with an empty home and a dummy key, against a scripted endpoint.

mod capped;
mod interrupted;
mod unpriced;

use crate::{
    mock::{KEY, Mock, Seen, refuses, stream},
    repo::{Repo, logs},
    support::{Job, agent, builder, one},
};
use axum::response::Response;
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};
use tempfile::TempDir;
use workflow_agents::{Models, Price, Program};
use workflow_runtime::{Attachment, Changes, Effort, Event, RunError, Usage, Usd, prelude::*};

const CLAUDE: &str = "claude-code/claude-haiku-4-5";
const CODEX: &str = "codex/gpt-5";
const BOTH: [&str; 2] = [CLAUDE, CODEX];

/// What the endpoint does with one request. Its last turn repeats.
#[derive(Clone)]
enum Turn {
    Say(&'static str),
    Shell(String),
    Tool(&'static str, Value),
    /// A value for the schema, which is wrapped because it is not an object.
    Output(Value),
    Stop(&'static str),
    Rerouted,
    /// A turn by a model that is newer than any price table.
    Unpriced(Box<Turn>),
    Refuse(u16, Value),
}
use Turn::*;

/// What each answered request uses.
const USED: Usage = Usage { input: 100, cache_read: 1000, cache_write: 0, output: 6, reasoning: 4 };

fn messages(turn: Turn, seen: &Seen) -> Response {
    let (model, turn) = match turn {
        Rerouted => ("claude-opus-4-1", Say("done")),
        Unpriced(turn) => ("claude-next-9", *turn),
        turn => ("claude-haiku-4-5-20251001", turn),
    };
    let says = |text, stop| {
        (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": text }), stop)
    };
    let calls = |name, input: Value| {
        let block = json!({ "type": "tool_use", "id": format!("t{}", seen.number), "name": name, "input": {} });
        (
            block,
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        )
    };
    let (block, delta, stop) = match turn {
        Say(text) => says(text, "end_turn"),
        Rerouted | Unpriced(_) => unreachable!("they wrap another turn"),
        Stop(reason) => says("Half of", reason),
        Shell(command) => calls("Bash", json!({ "command": command })),
        Tool(name, input) => calls(name, input),
        Output(value) => calls("StructuredOutput", json!({ "value": value })),
        Refuse(status, error) => return refuses(status, error),
    };
    let usage = json!({ "input_tokens": 100, "cache_read_input_tokens": 1000, "output_tokens": 1 });
    let id = format!("m{}", seen.number);
    let message =
        json!({ "id": id, "role": "assistant", "content": [], "model": model, "usage": usage });
    let usage = json!({ "output_tokens": 10, "output_tokens_details": { "thinking_tokens": 4 } });
    stream(&[
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ])
}

fn responses(turn: Turn, seen: &Seen) -> Response {
    let (model, turn) = match turn {
        Rerouted => ("gpt-5-mini", Say("done")),
        Unpriced(turn) => ("next-9", *turn),
        turn => ("gpt-5", turn),
    };
    let id = format!("r{}", seen.number);
    let says = |text: &str| {
        let content = json!([{ "type": "output_text", "text": text }]);
        json!({ "type": "message", "role": "assistant", "id": id, "content": content })
    };
    let item = match turn {
        Say(text) => says(text),
        Rerouted | Unpriced(_) => unreachable!("they wrap another turn"),
        Output(value) => says(&json!({ "value": value }).to_string()),
        Shell(command) => {
            let arguments = json!({ "cmd": command }).to_string();
            json!({ "type": "function_call", "call_id": id, "name": "exec_command", "arguments": arguments })
        }
        Stop(reason) => {
            let reason = if reason == "refusal" { "content_filter" } else { "max_output_tokens" };
            let response = json!({ "id": id, "incomplete_details": { "reason": reason } });
            return stream(&[
                json!({ "type": "response.output_item.done", "item": says("Half of") }),
                json!({ "type": "response.incomplete", "response": response }),
            ]);
        }
        Refuse(status, error) => return refuses(status, error),
        Tool(..) => unreachable!("only Claude Code has file tools"),
    };
    let usage = json!({
        "input_tokens": 1100, "input_tokens_details": { "cached_tokens": 1000 },
        "output_tokens": 10, "output_tokens_details": { "reasoning_tokens": 4 }, "total_tokens": 1110,
    });
    let mut response = stream(&[
        json!({ "type": "response.created", "response": { "id": id } }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": id, "usage": usage } }),
    ]);
    response.headers_mut().insert("openai-model", model.parse().unwrap());
    response
}

/// Both CLIs, with this endpoint and home. Claude Code gets its key in the variable `login`.
fn models(url: &str, home: &Path, login: &str) -> Models {
    let clis = std::env::var("WORKFLOW_TEST_CLI_DIR").expect("see .ci/install-clis");
    let bin = format!("{clis}/node_modules/.bin");
    let program = |name: &str, args: Vec<String>| {
        Program::new(format!("{bin}/{name}"), args)
            .clear_env()
            .env("HOME", home.to_str().unwrap())
            .env("PATH", format!("{bin}:/usr/bin:/bin"))
            // Whatever else it tries to reach ends at the mock too.
            .env("HTTPS_PROXY", url)
            .env("NO_PROXY", "127.0.0.1")
    };
    let claude = program("claude", Vec::new())
        .env("ANTHROPIC_BASE_URL", url)
        .env(login, KEY)
        .env("CLAUDE_CODE_MAX_RETRIES", "0")
        .env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    let settings = format!(
        r#"model = "gpt-5"
        model_provider = "mock"
        web_search = "disabled"
        check_for_update_on_startup = false
        otel.metrics_exporter = "none"
        analytics.enabled = false
        feedback.enabled = false
        features = {{ plugins = false, apps = false }}
        sandbox_workspace_write.exclude_slash_tmp = true
        [model_providers.mock]
        name = "mock"
        base_url = "{url}/v1"
        env_key = "MOCK_KEY"
        wire_api = "responses"
        request_max_retries = 0
        stream_max_retries = 0"#
    );
    fs::create_dir_all(home.join(".codex")).unwrap();
    fs::write(home.join(".codex/config.toml"), settings).unwrap();
    let codex = program("codex", Vec::new()).env("MOCK_KEY", KEY);
    Models::new().command("claude-code", claude).command("codex", codex)
}

struct Bench {
    mock: Mock,
    turns: Arc<Mutex<Vec<Turn>>>,
    repo: Repo,
    home: TempDir,
    login: &'static str,
}

impl Bench {
    async fn new(turns: impl FnOnce(&Repo) -> Vec<Turn>) -> Self {
        let repo = Repo::new();
        let turns = Arc::new(Mutex::new(turns(&repo)));
        let script = turns.clone();
        let mock = Mock::new(move |seen| {
            let speak = match seen.path.split('?').next() {
                Some("/v1/messages") => messages,
                Some("/v1/responses") => responses,
                _ => return refuses(404, json!({})),
            };
            let mut turns = script.lock();
            speak(if turns.len() > 1 { turns.remove(0) } else { turns[0].clone() }, &seen)
        });
        // Codex does not set its sandbox up from a home in the system's temporary directory.
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { mock: mock.await, turns, repo, home, login: "ANTHROPIC_API_KEY" }
    }

    fn models(&self) -> Models {
        models(&self.mock.url, self.home.path(), self.login)
    }

    fn runner(&self) -> Runner {
        builder(self.models()).build().unwrap()
    }

    fn job(&self, agent: Agent) -> Job {
        Job { cwd: Some(self.repo.path.clone()), ..Job::by(agent) }
    }

    async fn ask(&self, agent: Agent) -> Result<crate::support::Done, RunError> {
        self.runner().run(one::with(self.job(agent))).await
    }

    /// The model requests, as text.
    fn requests(&self) -> Vec<String> {
        let seen = self.mock.seen().into_iter().filter(|seen| seen.body["model"].is_string());
        seen.map(|seen| seen.body.to_string()).collect()
    }
}

/// The cost of one request, by each vendor's price list.
fn price(model: &str) -> Usd {
    Usd::new(if model == CLAUDE { 0.000_25 } else { 0.000_35 })
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn an_answer_comes_with_its_model_tokens_and_cost() {
    for (model, answered) in BOTH.into_iter().zip(["claude-haiku-4-5-20251001", "gpt-5"]) {
        let bench = Bench::new(|_| vec![Say("done")]).await;
        bench.repo.sh("echo hidden-words > ../secret");
        let goal = format!("/clear @{}", bench.repo.beside("secret").display());
        let agent =
            agent().model(model).instructions("Say \"é\"\n\x7f nicely.").effort(Effort::Max);
        let attachments = vec![Attachment::new("notes.txt", "text/plain", &b"notes"[..])];
        let job = Job { goal: goal.clone(), attachments, ..bench.job(agent) };
        let runner = bench.runner();
        let done = runner.run(one::with(job)).id("r").await.unwrap();
        assert_eq!((done.value, done.model), ("done".into(), Some(answered.into())));
        assert_eq!((done.usage.total(), done.usage.cache_read), (USED.total(), USED.cache_read));
        assert_eq!(done.cost, Some(price(model)));
        assert_eq!(logs(&runner, "r").await, "");
        let text = async |event: Result<_, _>| match event.unwrap() {
            (_, Event::Delta { text, .. }) => Some(text),
            _ => None,
        };
        assert_eq!(runner.events("r", 0).filter_map(text).collect::<String>().await, "done");

        let sent = &bench.requests()[0];
        assert!(sent.contains("Say \\\"é\\\"\\n\x7f nicely.") && sent.contains(&goal), "{model}");
        assert!(sent.contains("0-notes.txt") && !sent.contains("hidden-words"));
        assert!(model != CODEX || sent.contains(r#""effort":"max""#), "{sent}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn claude_codes_read_only_shell_neither_writes_nor_reaches_the_network() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let send = format!("curl -m 1 http://{}/", server.local_addr().unwrap());
    let lines = ["git diff", "touch new", &send].map(|line| Shell(line.into()));
    let bench = Bench::new(|_| [&lines[..], &[Say("done")]].concat()).await;
    bench.repo.sh("echo changed-words > a.txt");
    bench.ask(agent().model(CLAUDE).tools(["read_only_shell"])).await.unwrap();
    assert!(bench.requests()[1].contains("+changed-words"));
    server.set_nonblocking(true).unwrap();
    assert!(!bench.repo.path.join("new").exists() && server.accept().is_err());
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn claude_code_takes_a_subscription_token() {
    let bench =
        Bench { login: "CLAUDE_CODE_OAUTH_TOKEN", ..Bench::new(|_| vec![Say("done")]).await };
    assert_eq!(bench.ask(agent().model("claude-code")).await.unwrap().value, "done");
    let seen = bench.mock.seen().into_iter().find(|seen| seen.path.starts_with("/v1/messages"));
    assert_eq!(seen.unwrap().headers["authorization"], format!("Bearer {KEY}"));
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn only_an_agent_or_a_run_that_allows_it_writes() {
    for model in BOTH {
        for (permissions, run_allows, writes) in [
            (Permissions::None, false, false),
            (Permissions::None, true, true),
            (Permissions::Read, true, false),
            (Permissions::Write, false, true),
        ] {
            let write = Shell("echo $WORKFLOW_AGENT_STEP > new".into());
            let bench = Bench::new(|_| vec![write, Say("done")]).await;
            let job = bench.job(agent().model(model).permissions(permissions));
            let runner = bench.runner();
            runner.run(one::with(job)).allow_writes(run_allows).await.unwrap();
            let new = fs::read_to_string(bench.repo.path.join("new")).ok();
            assert_eq!(new.as_deref(), writes.then_some("a0\n"), "{model} {permissions:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn claude_codes_file_tools_stay_in_their_directory_and_a_reader_runs_no_hook() {
    let write = |path: PathBuf| Tool("Write", json!({ "file_path": path, "content": "x" }));
    let bench = Bench::new(|repo| {
        let read = Tool("Read", json!({ "file_path": repo.beside("secret") }));
        let shell = Shell("touch shell".into());
        vec![write(repo.path.join("in")), write(repo.beside("out")), read, shell, Say("done")]
    });
    let bench = bench.await;
    bench.repo.sh("echo hidden-words > ../secret");
    bench.ask(agent().model(CLAUDE).tools(["read", "write"])).await.unwrap();
    assert_eq!(bench.repo.git("status --porcelain"), "?? in");
    assert!(
        !bench.repo.beside("out").exists() && !bench.requests().concat().contains("hidden-words")
    );

    let hook = json!({ "SessionStart": [{ "hooks": [{ "type": "command", "command": "touch hooked" }] }] });
    bench
        .repo
        .sh(&format!("mkdir .claude; echo '{}' > .claude/settings.json", json!({ "hooks": hook })));
    bench.ask(agent().model(CLAUDE)).await.unwrap();
    assert!(!bench.repo.path.join("hooked").exists());
}

#[workflow]
async fn talk(ctx: &mut Ctx, model: String, cwd: PathBuf) -> Result<(u8, u32, Changes, Vec<u64>)> {
    let writer = Agent::new("writer").model(model).permissions(Permissions::Write);
    let first =
        ctx.agent(&writer, "first-goal").cwd(cwd).isolate().output::<u8>().detailed().await?;
    let mut tokens = vec![first.usage.total()];
    let mut changes = first.changes()?.clone();
    for goal in ["second-goal", "third-goal"] {
        let writer = writer.clone().instructions("new-instructions");
        let next = ctx.agent(&writer, goal).continuing(&first).isolate_from(&changes);
        let next = next.detailed().await?;
        tokens.push(next.usage.total());
        changes = next.changes()?.clone();
    }
    Ok((first.value, first.attempts, changes, tokens))
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_repair_and_later_steps_continue_a_conversation_across_worktrees() {
    for model in BOTH {
        let add = |word: &str| Shell(format!("echo {word} >> a.txt"));
        let first = [add("first"), Output(json!(300)), add("redone"), Output(json!(7))];
        let bench = Bench::new(|_| [&first[..], &[add("second"), Say("done")]].concat()).await;
        let runner = bench.runner();
        let run = || runner.run(talk::with(model.into(), bench.repo.path.clone())).id("r");
        let (value, attempts, changes, tokens) = run().await.unwrap();
        assert_eq!((value, attempts), (7, 2), "{model}");
        assert_eq!(bench.repo.file(&changes, "a.txt"), "a\nfirst\nsecond", "{model}");
        assert_eq!(tokens, [4, 2, 1].map(|calls| calls * USED.total()), "{model}");

        let last = bench.requests().pop().unwrap();
        assert!(last.contains("first-goal") && last.contains("new-instructions"));
        assert!(last.contains("third-goal") && !last.contains("second-goal"));
        assert!(last.contains("Your working directory is now"));
        assert_eq!(runner.resume("r").workflow(talk::workflow()).await.unwrap().2, changes);
        assert_eq!(bench.requests().len(), 7);
        let spent = runner.status("r").await.unwrap().summary.spent.usd;
        assert_eq!(spent, Usd::new(7.0 * price(model).dollars()), "{model}");
        bench.repo.assert_no_worktree_is_left();
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn an_error_that_is_printed_as_a_result_fails_and_can_be_retried() {
    for model in BOTH {
        let error = json!({ "type": "invalid_request_error", "message": "no-such-thing" });
        let bench = Bench::new(|_| vec![Refuse(400, error)]).await;
        let runner = bench.runner();
        let run = || runner.run(one::with(bench.job(agent().model(model)))).id("r");
        let error = run().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Failed && error.message().contains("no-such-thing"));
        *bench.turns.lock() = vec![Say("done")];
        assert_eq!(run().retry_failed().await.unwrap().value, "done");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn each_way_to_end_badly_has_its_kind() {
    let refuse =
        |status, kind, message| Refuse(status, json!({ "type": kind, "message": message }));
    let no_model = "model: it does not exist or you do not have access to it.";
    for model in BOTH {
        for (turn, kind) in [
            (refuse(401, "authentication_error", format!("{KEY} is wrong")), ErrorKind::Quota),
            (refuse(429, "usage_limit_reached", "No more.".into()), ErrorKind::Quota),
            (refuse(404, "not_found_error", no_model.into()), ErrorKind::Unavailable),
            (Stop("refusal"), ErrorKind::Refused),
            (Stop("max_tokens"), ErrorKind::Truncated),
            (Say("No JSON."), ErrorKind::InvalidOutput),
            (Output(json!("seven")), ErrorKind::InvalidOutput),
        ] {
            let bench = Bench::new(|_| vec![turn]).await;
            let job = bench.job(agent().model(model).max_repairs(0)).output::<u8>();
            let error = bench.runner().run(one::with(job)).await.unwrap_err();
            assert_eq!(error.kind(), kind, "{model}: {error}");
            assert!(!error.message().contains(KEY));
            assert!(kind != ErrorKind::Truncated || error.text() == Some("Half of"), "{model}");
        }
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn turn_and_dollar_limits_end_an_endless_agent() {
    for model in BOTH {
        let writer = agent().model(model).permissions(Permissions::Write);
        for agent in [writer.clone().max_turns(2), writer.max_usd(1.5 * price(model).dollars())] {
            let bench = Bench::new(|_| vec![Shell("true".into()), Shell("sleep 3".into())]).await;
            let runner = bench.runner();
            let error = runner.run(one::with(bench.job(agent))).id("r").await.unwrap_err();
            assert_eq!(
                (error.kind(), bench.requests().len()),
                (ErrorKind::Truncated, 2),
                "{model}"
            );
            let spent = runner.status("r").await.unwrap().summary.spent;
            assert_eq!((spent.tokens, spent.usd), (2 * USED.total(), price(model) + price(model)));
        }
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_price_that_is_set_wins_and_a_made_up_one_is_not_used() {
    let bench = Bench::new(|_| vec![Say("done")]).await;
    assert_eq!(
        bench.ask(agent().model("claude-code/own-model")).await.unwrap().usage.total(),
        1110
    );
    for model in ["claude-code/own-model", "codex/own-model", "codex"] {
        let error = bench.ask(agent().model(model).max_usd(1.0)).await.unwrap_err();
        assert!(error.message().contains("has no price"), "{error}");
        let models = bench.models().price(model, Price::per_million(1000.0, 1000.0));
        let done = crate::support::ask(models, bench.job(agent().model(model))).await.unwrap();
        assert_eq!(done.cost, Some(Usd::new(1.11)), "{model}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn another_model_than_was_asked_for_is_flagged() {
    for (model, answered) in BOTH.into_iter().zip(["claude-opus-4-1", "gpt-5-mini"]) {
        let bench = Bench::new(|_| vec![Rerouted]).await;
        let runner = bench.runner();
        let done = runner.run(one::with(bench.job(agent().model(model)))).id("r").await.unwrap();
        assert_eq!(done.model.unwrap(), answered);
        assert_eq!(
            logs(&runner, "r").await,
            format!("{model} was asked for, but {answered} answered\n")
        );
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_stop_ends_the_tools_and_counts_what_was_used() {
    for model in BOTH {
        // Ids mean nothing outside a sandbox's own namespace, so a lock shows whether it lives.
        let daemon =
            r#"setsid flock held sh -c 'trap "" TERM; echo > began; sleep 600' & sleep 600"#;
        let bench = Bench::new(|_| vec![Shell(daemon.into()), Shell("sleep 600".into())]).await;
        let runner = bench.runner();
        let job = bench.job(agent().model(model).permissions(Permissions::Write));
        let run = runner.start(one::with(job)).id("r").await.unwrap();
        crate::repo::written(&bench.repo.path.join("began")).await;
        let held = fs::File::open(bench.repo.path.join("held")).unwrap();
        assert!(held.try_lock().is_err());
        runner.stop("r").await.unwrap();
        held.try_lock().unwrap();
        assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Stopped);
        let spent = runner.status("r").await.unwrap().summary.spent;
        assert!(spent.tokens >= USED.total() && spent.usd >= price(model), "{model}: {spent:?}");
    }
}
