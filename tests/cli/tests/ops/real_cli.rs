//! The real Claude Code and Codex as masters: started in tmux as a new charter says, with an empty
//! home and a dummy key, against a scripted endpoint.

use super::*;
use axum::{Router, body::Bytes, extract::DefaultBodyLimit, http::StatusCode, routing::post};
use parking_lot::Mutex;
use serde_json::json;
use std::{collections::VecDeque, fs, sync::Arc};

const KEY: &str = "sk-dummy-0123456789abcdefghij";

/// The model. It makes the calls that it is given, and otherwise ends its turn.
#[derive(Default)]
struct Model {
    calls: VecDeque<(&'static str, Value)>,
    /// The latest request of the conversation.
    heard: String,
    turns: usize,
}

impl Model {
    fn next(&mut self, request: &[u8]) -> (String, Option<(&'static str, Value)>) {
        self.turns += 1;
        let (id, request) = (format!("id{}", self.turns), String::from_utf8_lossy(request));
        // A request for a title or a summary offers no shell.
        if !request.contains(r#""name":"Bash""#) && !request.contains(r#""name":"exec_command""#) {
            return (id, None);
        }
        self.heard = request.into();
        (id, self.calls.pop_front())
    }

    fn messages(&mut self, request: &[u8]) -> Vec<Value> {
        let (id, call) = self.next(request);
        let (block, delta, stop) = match call {
            Some((name, input)) => (
                json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
                json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
                "tool_use",
            ),
            None => (
                json!({ "type": "text", "text": "" }),
                json!({ "type": "text_delta", "text": "Nothing more." }),
                "end_turn",
            ),
        };
        let usage = json!({ "input_tokens": 100, "output_tokens": 1 });
        let message = json!({ "id": id, "role": "assistant", "content": [], "model": "claude-haiku-4-5", "usage": usage });
        vec![
            json!({ "type": "message_start", "message": message }),
            json!({ "type": "content_block_start", "index": 0, "content_block": block }),
            json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
            json!({ "type": "content_block_stop", "index": 0 }),
            json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }),
            json!({ "type": "message_stop" }),
        ]
    }

    fn responses(&mut self, request: &[u8]) -> Vec<Value> {
        let (id, call) = self.next(request);
        let item = match call {
            Some((name, Value::String(input))) => {
                json!({ "type": "custom_tool_call", "call_id": id, "name": name, "input": input })
            }
            Some((name, input)) => {
                json!({ "type": "function_call", "call_id": id, "name": name, "arguments": input.to_string() })
            }
            None => {
                let content = json!([{ "type": "output_text", "text": "Nothing more." }]);
                json!({ "type": "message", "role": "assistant", "id": id, "content": content })
            }
        };
        let usage = json!({ "input_tokens": 100, "output_tokens": 1, "total_tokens": 101 });
        vec![
            json!({ "type": "response.created", "response": { "id": id } }),
            json!({ "type": "response.output_item.done", "item": item }),
            json!({ "type": "response.completed", "response": { "id": id, "usage": usage } }),
        ]
    }
}

struct Bench {
    it: Workspace,
    is_codex: bool,
    model: Arc<Mutex<Model>>,
    _server: tokio::runtime::Runtime,
    _home: tempfile::TempDir,
}

impl Bench {
    fn new(agent: &str, role: &str) -> Self {
        let (model, server) =
            (Arc::<Mutex<Model>>::default(), tokio::runtime::Runtime::new().unwrap());
        let route = |speak: fn(&mut Model, &[u8]) -> Vec<Value>| {
            let model = model.clone();
            post(async move |request: Bytes| {
                let event =
                    |it: &Value| format!("event: {}\ndata: {it}\n\n", it["type"].as_str().unwrap());
                let events =
                    String::from_iter(speak(&mut model.lock(), &request).iter().map(event));
                ([("content-type", "text/event-stream")], events)
            })
        };
        let routes = Router::new()
            .route("/v1/messages", route(Model::messages))
            .route("/v1/responses", route(Model::responses))
            .fallback(async || StatusCode::NOT_FOUND)
            .layer(DefaultBodyLimit::disable());
        let listener = server.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        server.spawn(axum::serve(listener, routes).into_future());

        let (mut it, home) = (Workspace::new(agent), tempfile::tempdir().unwrap());
        let root = it.folder.path("").canonicalize().unwrap();
        let root = root.to_str().unwrap();
        let clis = std::env::var("WORKFLOW_TEST_CLI_DIR").expect("see .ci/install-clis");
        let path = format!("{root}/.bin:{clis}/node_modules/.bin:/usr/bin:/bin");
        let within = |name: &str| {
            fs::create_dir_all(home.path().join(name)).unwrap();
            home.path().join(name).to_str().unwrap().to_owned()
        };
        it.variables = vec![
            ("PATH", path.clone()),
            ("HOME", within("")),
            // Codex does not set its sandbox up from a home in the temporary directory.
            ("TMPDIR", within("tmp")),
            ("LANG", "C.UTF-8".into()),
            // Whatever else they try to reach ends at the mock too.
            ("HTTPS_PROXY", url.clone()),
            ("NO_PROXY", "127.0.0.1".into()),
            ("ANTHROPIC_BASE_URL", url.clone()),
            ("ANTHROPIC_API_KEY", KEY.into()),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
            ("DISABLE_AUTOUPDATER", "1".into()),
            ("MOCK_KEY", KEY.into()),
        ];
        // A login shell sets its own path.
        fs::write(home.path().join(".profile"), format!("PATH='{path}'")).unwrap();
        // What a person answers on a first start.
        let claude = json!({
            "hasCompletedOnboarding": true,
            "customApiKeyResponses": { "approved": [&KEY[KEY.len() - 20..]] },
            "projects": { root: { "hasTrustDialogAccepted": true } },
        });
        fs::write(home.path().join(".claude.json"), claude.to_string()).unwrap();
        let allowed =
            json!({ "permissions": { "allow": ["Bash", "Write"], "defaultMode": "default" } });
        fs::write(within(".claude") + "/settings.json", allowed.to_string()).unwrap();
        let codex = format!(
            r#"model = "gpt-5.5"
            model_provider = "mock"
            web_search = "disabled"
            check_for_update_on_startup = false
            otel.metrics_exporter = "none"
            analytics.enabled = false
            feedback.enabled = false
            features = {{ plugins = false, apps = false }}
            sandbox_workspace_write.exclude_slash_tmp = true
            projects."{root}".trust_level = "trusted"
            [model_providers.mock]
            name = "mock"
            base_url = "{url}/v1"
            env_key = "MOCK_KEY"
            wire_api = "responses""#
        );
        fs::write(within(".codex") + "/config.toml", codex).unwrap();
        it.take_role(role);
        it.start("start");
        let bench = Self { it, is_codex: agent == "codex", model, _server: server, _home: home };
        if bench.is_codex {
            bench.shows("2. Trust all");
            bench.tmux(&["send-keys", "2", "Enter"]);
            bench.shows("2. Use existing model");
            bench.tmux(&["send-keys", "2"]);
        }
        bench.hears("You are the master in charge");
        bench.shows("Nothing more.");
        bench
    }

    fn tmux(&self, words: &[&str]) -> String {
        let socket = self.it.masters().pop().unwrap().handle.unwrap().address;
        let mut tmux = self.it.folder.program("tmux", &["-S", &socket]);
        Started::new(tmux.args(words)).wait().out
    }

    #[track_caller]
    fn shows(&self, text: &str) {
        until(|| self.tmux(&["capture-pane", "-p"]).contains(text));
    }

    #[track_caller]
    fn hears(&self, text: &str) {
        until(|| self.model.lock().heard.contains(text));
    }

    fn types(&self, text: &str) {
        self.tmux(&["send-keys", "-l", text]);
        self.shows(text);
        // Both take an Enter right after other keys for a part of pasted text.
        std::thread::sleep(std::time::Duration::from_millis(500));
        self.tmux(&["send-keys", "Enter"]);
    }

    /// Prompts the master, whose model then makes this call.
    fn calls(&self, tool: &'static str, input: Value) {
        let prompt = format!("Step {}.", self.model.lock().turns);
        self.model.lock().calls.push_back((tool, input));
        self.types(&prompt);
        until(|| self.model.lock().calls.is_empty());
    }

    fn runs(&self, line: &str) {
        match self.is_codex {
            true => self.calls("exec_command", json!({ "cmd": line, "yield_time_ms": 30_000 })),
            false => self.calls("Bash", json!({ "command": line })),
        }
    }

    fn writes(&self, path: &str, text: &str) {
        let lines = String::from_iter(text.lines().map(|it| format!("+{it}\n")));
        let patch = format!("*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n");
        match self.is_codex {
            true => self.calls("apply_patch", patch.into()),
            false => self
                .calls("Write", json!({ "file_path": self.it.folder.path(path), "content": text })),
        }
    }

    /// Kills the terminal, and waits until all of the master has gone with it.
    fn lose_terminal(&self) {
        let master = self.it.masters().pop().unwrap();
        signal(master.handle.as_ref().unwrap().daemon.as_ref().unwrap(), Signal::KILL);
        until(|| is_gone(&master) && !self.it.owner("ops doctor").out.contains("duplicate"));
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.tmux(&["capture-pane", "-p", "-S", "-100"]));
        }
    }
}

fn is_held_to_its_role(agent: &str) {
    let bench = Bench::new(agent, "research");
    let folder = &bench.it.folder;
    let commit = "git commit -m Mine --allow-empty";
    match bench.is_codex {
        true => {
            bench.calls("exec_command", json!({ "cmd": commit, "workdir": folder.path("api") }))
        }
        false => bench.runs(&format!("cd api && {commit}")),
    }
    bench.hears("the role research may not write in a repository");
    bench.hears("Your role is research");
    bench.model.lock().heard.clear();
    bench.writes("api/new", "text");
    until(|| bench.model.lock().heard.matches("may not write in a repository").count() >= 2);
    assert_eq!(folder.paste("cd api; git status -s; git log --format=%s").out, "Begin\n");
    bench.it.owner("ops doctor").exits(0);

    folder.write("scratch/tidy.sh", "git -C api commit -qm Mine --allow-empty; echo tid''ied");
    bench.runs("sh scratch/tidy.sh");
    bench.hears("tidied");
    bench.it.owner("ops doctor").exits(1).prints("moved main of api");

    bench.types("/compact");
    bench.shows("ompacted");
    bench.runs("workflow ops handoff t");
    bench.hears("answer it from memory");
    bench.hears("answer `ops recall` first");
    bench.runs("workflow ops recall role=research prohibited=write,merge,push,deploy tracks=t leases=none accepted=none");
    bench.hears("100% recalled");
}

fn dispatches_and_is_lost_twice(agent: &str) {
    let bench = Bench::new(agent, "feature");
    let (it, session) = (&bench.it, bench.it.masters()[0].session.clone());
    it.slow_worker();
    let tasks = fs::read_to_string(it.folder.path("tasks.toml")).unwrap();
    bench.writes("scratch/tasks.toml", &tasks.replace("\"api\"", "\"../api\""));
    until(|| it.folder.path("scratch/tasks.toml").exists());
    if bench.is_codex {
        bench.runs("workflow ops dispatch t scratch/tasks.toml > scratch/report");
        bench.hears("this is in your sandbox");
    }
    bench.runs("workflow ops dispatch t scratch/tasks.toml");
    let worktree = it.worker_begins();
    for _ in 0..2 {
        bench.lose_terminal();
        it.owner("ops recover").exits(0).prints(&format!("the session {session} is resumed"));
        bench.shows("Step ");
    }
    it.worker_goes_on(&worktree);
    it.owner("approve ops.t.1").exits(0);
    bench.runs("workflow resume ops.t.1");
    bench.hears("ops.t.1 completed");
    assert!(it.folder.path("api/made").exists());
    it.owner("ops doctor").exits(0);
}

#[test]
#[ignore = "needs tmux, and the CLIs that .ci/install-clis installs"]
fn claude_code_is_held_to_its_role() {
    is_held_to_its_role("claude-code");
}

#[test]
#[ignore = "needs tmux, and the CLIs that .ci/install-clis installs"]
fn codex_is_held_to_its_role() {
    is_held_to_its_role("codex");
}

#[test]
#[ignore = "needs tmux, and the CLIs that .ci/install-clis installs"]
fn claude_code_dispatches_and_is_lost_twice() {
    dispatches_and_is_lost_twice("claude-code");
}

#[test]
#[ignore = "needs tmux, and the CLIs that .ci/install-clis installs"]
fn codex_dispatches_and_is_lost_twice() {
    dispatches_and_is_lost_twice("codex");
}

#[test]
#[ignore = "needs tmux, and the CLIs that .ci/install-clis installs"]
fn the_error_of_a_real_agent_that_cannot_start_is_shown() {
    for agent in ["claude-code", "codex"] {
        let (mut it, home) = (Workspace::new(agent), tempfile::tempdir().unwrap());
        let clis = std::env::var("WORKFLOW_TEST_CLI_DIR").expect("see .ci/install-clis");
        let path =
            format!("{}:{clis}/node_modules/.bin:/usr/bin:/bin", it.folder.path(".bin").display());
        it.variables = vec![
            ("PATH", path),
            ("HOME", home.path().to_str().unwrap().into()),
            ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".into()),
        ];
        let charter = fs::read_to_string(it.folder.path("ops/charter.md")).unwrap();
        it.folder.write("ops/charter.md", charter.replace(",\"Run ", ",\"--misspelt\",\"Run "));
        it.owner("ops adopt").exits(0);
        let started = it.owner("ops start");
        // On a busy machine it may outlive the wait, and then a recovery tells.
        let said = match started.code {
            Some(0) => {
                until(|| is_gone(&it.masters()[0]));
                it.owner("ops recover").out
            }
            _ => started.err,
        };
        assert!(said.split_once("said: ").unwrap().1.contains("--misspelt"), "{said}");
    }
}
