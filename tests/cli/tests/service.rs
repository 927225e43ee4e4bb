//! Runs that outlive a command: `serve`, `--detach`, shared budgets, and processes that are stuck.

use crate::support::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use std::process::Stdio;

const META: &str = r#"export const meta = { name: "chat", description: "Chats" };"#;

struct Server {
    process: Started,
    url: String,
    token: String,
}

fn serve(folder: &Folder) -> Server {
    let hash = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b";
    let process = folder.start(&["serve", "--listen", "127.0.0.1:0", "--token-sha256", hash]);
    until(|| process.printed().ends_with("/api\n"));
    let url = process.printed().trim().replace("API: ", "");
    Server { process, url, token: "secret".into() }
}

impl Server {
    fn curl(&self, folder: &Folder, path: &str, body: &str) -> Ended {
        let (url, token) =
            (format!("{}/{path}", self.url), format!("Authorization: Bearer {}", self.token));
        let json = ["--json", body].into_iter().filter(|_| !body.is_empty());
        let mut curl =
            folder.program("curl", &["--silent", "--fail-with-body", "-H", &token, &url]);
        Started::new(curl.args(json)).wait()
    }
}

fn until_state(folder: &Folder, id: &str, state: &str) {
    until(|| folder.ids(&format!("--state {state}")).contains(&id.into()));
}

#[test]
fn serve_goes_on_with_what_commands_leave_and_shuts_down_cleanly() {
    let folder = Folder::new();
    folder.line("serve").exits(2).says("only to a terminal");
    let server = serve(&folder);
    server.curl(&folder, "link", "{}").exits(0).prints("/#token=");
    server.curl(&folder, "send?run=r&name=says&message_id=1", "1").prints("unknown field");
    let script = "const text = await receive('says');
        await new Promise((wake) => setTimeout(wake, 1000)); return agent(text);";
    std::fs::create_dir_all(folder.path(".claude/workflows")).unwrap();
    folder.write(".claude/workflows/chat.js", format!("{META}\n{script}"));
    folder.line("run chat --id typed").exits(3);
    folder.line(r#"send typed says "one""#).exits(0);
    server.curl(&folder, "start", r#"{"workflow": "chat", "id": "posted"}"#).exits(0);
    server.curl(&folder, "send?run=posted&name=says", r#""two""#).exits(0);
    server
        .curl(&folder, "events?run=posted", "")
        .exits(0)
        .prints("event: woke")
        .prints("completed");
    until_state(&folder, "typed", "completed");
    assert_eq!(server.curl(&folder, "status?run=typed", "").json()["output"], "ONE");

    let killed = folder.start(&["run", "shout", "--id", "killed", "--args", &goals(&["hold a"])]);
    until(|| folder.log("calls").contains(&"hold a".into()));
    drop(killed);
    until(|| folder.log("calls").len() == 4);
    server.process.signal(Signal::TERM);
    server.process.until_it_says("Finishing the steps in flight");
    folder.write("a.go", "");
    server.process.wait().exits(0);
    folder.line("resume killed").exits(0).prints("HOLD A");
    assert_eq!(folder.log("calls"), ["hold a", "hold a", "one", "two"]);
}

#[test]
#[ignore = "needs schemathesis; see .ci/run"]
fn the_api_keeps_to_its_description() {
    let folder = Folder::new();
    let server = serve(&folder);
    server.curl(&folder, "start", r#"{"workflow": "quiz", "id": "0"}"#).exits(0);
    let (description, token) =
        (format!("{}/openapi.json", server.url), format!("Authorization: Bearer {}", server.token));
    let program = std::env::var("WORKFLOW_TEST_SCHEMATHESIS").unwrap();
    let mut command =
        folder.program(&program, &["run", &description, "--url", &server.url, "-H", &token]);
    // A stream has no end to check, and no schema says which names and ids exist or are allowed.
    command.args(["--exclude-path", "/events", "--exclude-checks", "positive_data_acceptance"]);
    Started::new(command.args(["--max-examples", "30", "--seed", "1"])).wait().exits(0);
}

#[test]
fn a_detached_run_outlives_its_terminal_and_is_woken_by_a_decision() {
    let folder = Folder::new();
    folder.line("run nothing --detach").exits(2).says("there is no workflow");
    // The shell reads both streams to their ends, and then hangs up on its whole group.
    let line = format!(
        "out=$(echo '{{\"to\": [\"kim\"]}}' | '{FIXTURE}' run mail --args @- --detach 2>&1); echo \"$out\"; kill -HUP 0"
    );
    let mut shell = folder.program("sh", &["-c", &line]);
    let ended =
        Started::new(std::os::unix::process::CommandExt::process_group(&mut shell, 0)).wait();
    let said = ended.prints("mail:1 goes on in process").prints(r#""mail:1""#).out;
    let id = said.split("process ").nth(1).unwrap().split('.').next().unwrap().parse().unwrap();
    until_state(&folder, "mail:1", "waiting");
    assert!(rustix::process::test_kill_process(Pid::from_raw(id).unwrap()).is_ok());
    folder.line("approve mail:1 --by ann").exits(0);
    until_state(&folder, "mail:1", "completed");
    assert_eq!(folder.log("sent"), ["kim"]);
}

#[test]
fn runs_share_a_budget_and_say_what_they_wait_for() {
    let folder = Folder::new();
    let run = |id: &str| {
        folder.run(&[
            "run",
            "shout",
            "--id",
            id,
            "--charge-to",
            "acme",
            "--args",
            &goals(&["a", "b"]),
        ])
    };
    run("early").exits(2).says(r#"there is no budget "acme""#);
    folder.line("budget acme --max-usd 0.03 --per month").exits(0).prints("acme $0.00 of $0.03");
    run("one").exits(0);
    run("two").exits(3).says(r#"the budget "acme" of $0.03 is used up"#).says("wakes at");
    folder.line("list").exits(0).prints("its next period or a higher cap");
    assert_eq!(
        folder.line("budget --json").json()[0]["spent"],
        json!({"agents": 3, "tokens": 45, "usd": 0.03})
    );
    folder
        .line_with("WORKFLOW_AGENT_STEP", "budget acme --max-usd 9")
        .exits(2)
        .says("only a person");

    let _server = serve(&folder);
    folder.line("budget acme --max-usd 1").exits(0).prints("$0.03 of $1.00").prints("month");
    until_state(&folder, "two", "completed");
    assert_eq!(folder.log("calls"), ["a", "a", "b", "b"]);
}

#[test]
fn a_foreground_run_says_when_it_wakes_and_ctrl_c_leaves_it_asleep() {
    let folder = Folder::new();
    folder.write(
        "chat.js",
        format!("{META}\nawait new Promise((wake) => setTimeout(wake, 3600_000));"),
    );
    let run = folder.start(&["run", "chat.js", "--id", "r"]);
    run.until_it_says("wakes at");
    run.signal(Signal::INT);
    run.wait().exits(130);
    folder.line("show r").exits(0).prints("r waiting").prints("wakes at");
    folder.line("stop r").exits(0).prints("r is stopped");
}

#[test]
fn stop_names_a_suspended_owner_and_the_run_stops_once_that_goes_on() {
    let folder = Folder::new();
    let run = folder.start(&["run", "dawdle", "--id", "r"]);
    until_state(&folder, "r", "running");
    run.signal(Signal::STOP);
    let stop = folder.start(&["stop", "r"]);
    stop.until_it_says(&format!("kill -CONT {}", run.child.id()));
    run.signal(Signal::CONT);
    stop.wait().exits(0).prints("r is stopped");
}

#[test]
#[ignore = "suspends a script for longer than it may compute"]
fn a_script_goes_on_after_it_was_suspended() {
    let folder = Folder::new();
    let script =
        "await agent('begin'); let sum = 0; for (let n = 0; n < 1e7; n++) sum += n; return sum;";
    folder.write("chat.js", format!("{META}\n{script}"));
    let run = folder.start(&["run", "chat.js"]);
    until(|| folder.log("calls").len() == 1);
    std::thread::sleep(std::time::Duration::from_millis(100));
    run.signal(Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(11));
    run.signal(Signal::CONT);
    run.wait().exits(0).prints("49999995000000");
}

#[test]
fn a_run_whose_stderr_nobody_reads_ends_when_it_is_told_to() {
    let folder = Folder::new();
    let script =
        "for (let n = 0; ; n++) { log(`${n} ${'x'.repeat(4000)}`); await agent(`nap ${n % 2}`); }";
    folder.write("chat.js", format!("{META}\n{script}"));
    let mut command = folder.command(&["run", "chat.js", "--id", "r", "--max-agents", "1000000"]);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    until(|| folder.log("calls").len() > 300);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    until(|| child.try_wait().unwrap().is_some());
    assert_eq!(
        (child.wait().unwrap().code(), folder.state("r")),
        (Some(130), json!("interrupted"))
    );
}
