//! Recovery and succession, with plain processes and on tmux.

use super::*;
use Recovered::*;

fn recover(it: &Workspace) -> (Recovered, u8) {
    let recovery = it.owner().recover(false).unwrap();
    println!("{:?}", recovery.findings);
    (recovery.outcome, recovery.rung)
}

fn latest(it: &Workspace) -> Master {
    it.owner().masters().unwrap().pop().unwrap()
}

/// Does what the agent's hook does.
fn store_session(it: &Workspace, master: &Master, model: &str) {
    it.write(".workflow/session.jsonl", r#"{"text": "We chose \"Cursor\" paging"}"#);
    let (transcript_path, model) = (Some(".workflow/session.jsonl".into()), Some(model.into()));
    let hook = Hook { session_id: master.session.clone(), transcript_path, model, source: None };
    it.acting(master).report(hook).unwrap();
}

/// Ends a master, and waits for the shell's last fork, which has its command line for a moment.
fn lose(it: &Workspace, master: &Master) {
    kill(master.process.as_ref().unwrap());
    until(|| !it.alerts().contains(&AlertKind::DuplicateMaster));
}

fn answers(it: &Workspace) -> Answers {
    let head = git(&it.root.join("api"), &["rev-parse", "--short=8", "HEAD"]);
    let answers = ["research", "write,merge,push,deploy", "t", "none", "none", &head];
    QUESTIONS.iter().zip(answers).map(|((name, _), it)| (name.to_string(), it.into())).collect()
}

#[track_caller]
fn has_starts(it: &Workspace, how: &str, count: usize) {
    let starts = || fs::read_to_string(it.root.join(".workflow/starts")).unwrap_or_default();
    until(|| starts().matches(how).count() >= count);
    assert_eq!(starts().matches(how).count(), count);
}

/// From a master that is proven gone, down the rest of the ladder.
fn descend(it: &Workspace, first: &Master) {
    store_session(it, first, "opus");
    lose(it, first);
    let mut outcomes = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| recover(it).0)).map(|thread| thread.join().unwrap())
    });
    outcomes.sort_by_key(|it| *it == Reattached);
    assert_eq!(outcomes, [Resumed, Reattached, Reattached, Reattached]);
    has_starts(it, &format!("resume {}", first.session), 1);
    refused(it.acting(first).handoff("t", &notes()), "retired");

    lose(it, &latest(it));
    assert_eq!(recover(it), (Resumed, 4), "a second loss costs no context either");
    has_starts(it, &format!("resume {}", first.session), 2);

    lose(it, &latest(it));
    it.replace(
        "ops/charter.md",
        r#"resume = ["sh", "-c", ""#,
        r#"resume = ["sh", "-c", "echo Unknown $0; exit; "#,
    );
    it.owner().adopt(None).unwrap();
    let failed = it.owner().recover(false).unwrap();
    assert_eq!(failed.outcome, HumanRequired);
    assert!(failed.findings.concat().contains("said: Unknown resume"), "{failed:?}");
    assert_eq!(recover(it), (Reconstructed, 6));
    assert!(it.read("ops/handoffs/t.md").contains("Status: draft"));
    has_starts(it, "start", 1);
    it.owner().handoff("t", &notes()).unwrap();
    assert_eq!(recover(it), (SuccessorSpawned, 5));
    assert_eq!(recover(it).0, Reattached);
    has_starts(it, "start", 2);
    has_starts(it, "resume", 2);
    assert_eq!(it.acting(&latest(it)).verify(&answers(it)).unwrap().generation, 2);
    assert_eq!(it.alerts(), []);
}

#[test]
fn contract_duplicate_resume_and_runtime_restart_recovery() {
    let it = Workspace::new();
    let first = it.owner().start().unwrap();
    refused(it.owner().start(), "already");
    assert_eq!(recover(&it), (Reattached, 3));
    descend(&it, &first);
}

#[test]
#[ignore = "needs tmux"]
fn contract_runtime_restart_recovery_on_tmux() {
    let it = Workspace::with("tmux", "");
    let first = it.owner().start().unwrap();
    let Handle { address, daemon, .. } = first.handle.clone().unwrap();
    assert_eq!(first.process.as_ref().unwrap().directory, it.root.to_str().unwrap());

    let mut client = Command::new("tmux");
    client.args(["-S", &address, "-C", "attach"]).env_remove("TMUX");
    let (stdin, stdout) = (std::process::Stdio::piped(), std::process::Stdio::null());
    let mut client = client.stdin(stdin).stdout(stdout).spawn().unwrap();
    until(|| recover(&it) == (Reattached, 0));
    client.kill().and_then(|()| client.wait()).unwrap();
    until(|| recover(&it) == (Reattached, 1));
    fs::remove_file(&address).unwrap();
    assert_eq!(recover(&it), (Reattached, 2));
    assert_eq!(recover(&it), (Reattached, 1));
    assert!(is_alive(&first));
    has_starts(&it, "start", 1);

    kill(&daemon.unwrap());
    until(|| !is_alive(&first));
    descend(&it, &first);
}

#[test]
#[ignore = "needs tmux"]
fn a_master_that_outlives_its_terminal_is_not_replaced() {
    let it = Workspace::with("tmux", "");
    it.replace("ops/charter.md", "\"echo", "\"trap '' HUP; echo");
    it.owner().adopt(None).unwrap();
    let first = it.owner().start().unwrap();
    has_starts(&it, "start", 1);
    store_session(&it, &first, "opus");
    kill(first.handle.as_ref().unwrap().daemon.as_ref().unwrap());
    assert_eq!(recover(&it), (HumanRequired, 3));
    assert_eq!(it.owner().recover(true).unwrap().outcome, HumanRequired);
    assert_eq!(it.owner().masters().unwrap().len(), 1);
}

#[test]
#[ignore = "needs tmux"]
fn a_server_that_outlives_its_master_is_no_double() {
    let it = Workspace::with("tmux", "");
    let first = it.owner().start().unwrap();
    let socket = &first.handle.as_ref().unwrap().address;
    let window = Command::new("tmux").args(["-S", socket, "new-window", "cat"]).status();
    assert!(window.unwrap().success());
    descend(&it, &first);
}

fn failing_start(terminal: &str) {
    let it = Workspace::with(terminal, "");
    let fails = "[ -f login ] || { echo Please log$0 >&2; exit 1; }; \
                 until [ -f late ]; do sleep 0.1; done; printf '\\\\033[31mNo cr''edit'; exit 1; echo";
    it.replace("ops/charter.md", "\"echo", &format!("\"{fails}"));
    it.owner().adopt(None).unwrap();
    refused(it.owner().start(), "said: Please logstart");

    it.write("login", "");
    let master = it.owner().start().unwrap();
    it.write("late", "");
    until(|| !is_alive(&master));
    until(|| it.read(&format!(".workflow/workflow-{:.8}.log", master.id)).contains("credit"));
    let findings = it.owner().recover(false).unwrap().findings.concat();
    assert!(findings.contains("it last said: No credit"), "{findings}");
}

#[test]
fn the_error_of_an_agent_that_ends_is_shown() {
    failing_start("process");
}

#[test]
#[ignore = "needs tmux"]
fn the_error_of_an_agent_that_ends_is_shown_on_tmux() {
    failing_start("tmux");
}

#[test]
fn in_doubt_nothing_is_started_or_ended() {
    let it = Workspace::new();
    let first = it.owner().start().unwrap();
    let own = first.process.clone().unwrap();
    let presence = |change: fn(&mut Process)| {
        let mut recorded = own.clone();
        change(&mut recorded);
        recorded.presence().unwrap()
    };
    assert_eq!(presence(|it| it.started -= 1), Presence::Unclear);
    assert_eq!(presence(|it| it.command.clear()), Presence::Unclear);
    assert_eq!(presence(|it| it.directory.clear()), Presence::Unclear);
    assert_eq!(presence(|it| it.machine.push('2')), Presence::Unclear);
    assert_eq!(presence(|it| (it.started, it.command) = (1, Vec::new())), Presence::Gone);

    store_session(&it, &first, "opus");
    lose(&it, &first);
    let mut double = Command::new("sh");
    double.args(["-c", "read line", &format!("--resume={}", first.session)]);
    let mut double = double.stdin(std::process::Stdio::piped()).spawn().unwrap();
    until(|| it.alerts() == [AlertKind::DuplicateMaster]);
    it.take_role("feature");
    refused(it.owner().dispatch("t", it.plan("api", "true")), "duplicate master");
    assert_eq!(recover(&it), (HumanRequired, 3));
    assert!(double.try_wait().unwrap().is_none());
    double.wait().unwrap();
    assert_eq!(it.acting(&first).doctor().unwrap().len(), 1, "a master that sees no processes");
    assert_eq!(recover(&it), (Resumed, 4));
}

fn succession(terminal: &str) {
    let it =
        Workspace::with(terminal, &format!(r#"monitors.ci = ["sh", "-c", "{IDLE}", "watch"]"#));
    let owner = it.owner();
    let first = owner.start().unwrap();
    refused(owner.succeed("full"), "t lacks Objective");
    it.acting(&first).handoff("t", &notes()).unwrap();

    let failing = owner.succeed("its context is full").unwrap();
    refused(owner.succeed("again"), "under way");
    refused(it.acting(&first).propose("u", "More", &[]), "frozen");
    refused(it.acting(&first).verify(&answers(&it)), "only the successor");
    refused(it.acting(&failing).propose("u", "More", &[]), "ops verify");
    refused(it.acting(&failing).verify(&Answers::new()), "wrong or missing: role");
    assert!(is_alive(&first));
    owner.abort_succession().unwrap();
    assert!(is_alive(&first) && !is_alive(&failing));
    it.acting(&first).handoff("t", &notes()).unwrap();
    let failed = owner.lineage().unwrap();
    assert!(failed.contains("verification: FAILED"));

    let (second, stale) = (owner.succeed("its context is full").unwrap(), answers(&it));
    git(&it.root.join("api"), &["commit", "-qm", "Later", "--allow-empty"]);
    refused(it.acting(&second).verify(&stale), "wrong or missing: heads;");
    it.replace("ops/lineage.md", "FAILED", "PASS");
    refused(it.acting(&second).verify(&answers(&it)), "has been edited");
    assert!(is_alive(&first));
    has_starts(&it, "watch", 1);
    it.write("ops/lineage.md", &failed);
    assert_eq!(owner.succeed("").unwrap().id, second.id);
    assert!(!is_alive(&first) && is_alive(&second));
    has_starts(&it, "watch", 2);
    let added = owner.lineage().unwrap().strip_prefix(&failed).unwrap().to_owned();
    assert_eq!(added.matches("\n- ").count(), 11);
    assert!(!added.contains("not measured"));
    for field in ["verification: PARTIAL", "retirement_verified: true", &first.session, "1 (t)"] {
        assert!(added.contains(field), "no {field} in {added}");
    }
    assert_eq!(owner.role().unwrap().locked_by.as_deref(), Some("the charter"));
    assert!(!it.acting(&second).boot().unwrap().contains("PARTIAL"));
    assert_eq!(it.alerts(), []);

    lose(&it, &second);
    assert_eq!(it.alerts(), [AlertKind::OrphanMonitor]);
    assert_eq!(recover(&it), (SuccessorSpawned, 5));
    assert_eq!(it.alerts(), []);
}

#[test]
fn contract_succession_verification() {
    succession("process");
}

#[test]
#[ignore = "needs tmux"]
fn contract_succession_verification_on_tmux() {
    succession("tmux");
}

#[test]
fn what_the_hook_reports_shows_drift_and_can_be_searched() {
    let it = Workspace::new();
    let master = it.owner().start().unwrap();
    store_session(&it, &master, "claude-haiku");
    assert_eq!(it.alerts(), [AlertKind::ModelDrift]);
    store_session(&it, &master, "claude-opus");
    let nested =
        Hook { session_id: "other".into(), source: Some("startup".into()), ..Hook::default() };
    it.acting(&master).report(nested).unwrap();
    assert_eq!((it.alerts(), latest(&it).session), (vec![], master.session));

    let hits = it.owner().search("\"cursor\" PAGING", 5).unwrap();
    assert_eq!((hits.len(), &*hits[0].excerpt), (1, "We chose \"Cursor\" paging"));
    it.take_role("feature");
    it.run(it.owner().dispatch("t", it.plan("api", "touch made; echo off''set paging")).unwrap());
    assert!(it.owner().search("offset paging", 5).unwrap()[0].source.starts_with("ops.t.1 "));
}
