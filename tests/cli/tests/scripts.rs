//! `run FILE.js`.

use crate::support::{Folder, Started, until};
use serde_json::{Value, json};
use std::fs;

const HEADER: &str = "export const meta = { name: 'job', description: 'Does a job', \
                      phases: [{ title: 'First', detail: 'Begins' }, { title: 'Last' }] }\n";

fn folder(body: &str) -> Folder {
    let folder = Folder::new();
    folder.write("job.js", format!("{HEADER}{body}"));
    folder
}

#[test]
fn a_killed_script_resumes_from_its_file_or_else_from_its_stored_text() {
    let body = "return [typeof args, (await pipeline(['a', 'hold b'], it => agent(it))).length]";
    let folder = folder(&format!("await agent('first')\n{body}"));
    let started = folder.start(&["run", "job.js", "--id", "j"]);
    until(|| folder.log("calls").len() == 3);
    drop(started);
    folder.write("b.go", "");
    assert_eq!(folder.line("resume j").json(), json!(["undefined", 2]));
    assert_eq!(folder.log("calls").iter().filter(|it| *it == "first").count(), 1);

    let calls = folder.log("calls").len();
    folder.write("job.js", format!("{HEADER}await agent('first')\nreturn 'edited'"));
    assert_eq!(folder.line("resume j").says("job.js has changed").json(), "edited");
    fs::remove_file(folder.path("job.js")).unwrap();
    assert_eq!(folder.line("resume j").says("is gone").json(), "edited");
    assert_eq!(folder.log("calls").len(), calls);
}

#[test]
fn a_stored_text_keeps_the_agents_that_were_beside_its_file() {
    let folder = Folder::new();
    let file = "other/.claude/workflows/job.js";
    for part in ["agents", "workflows"] {
        fs::create_dir_all(folder.path("other/.claude").join(part)).unwrap();
    }
    folder.write("other/.claude/agents/own.md", "---\nname: own\ndescription: Ours\n---\nHelp.");
    folder.write(file, format!("{HEADER}return agent('a', {{ agentType: 'own' }})"));
    assert_eq!(folder.run(&["run", file, "--id", "j"]).json(), "A");
    fs::remove_file(folder.path(file)).unwrap();
    assert_eq!(folder.line("resume j").says("is gone").json(), "A");
    assert_eq!(folder.log("calls"), ["a"]);
}

#[test]
fn a_script_waits_for_approval_with_no_process() {
    let folder = folder("console.log('not on stdout'); return approve('G3', args)");
    folder.line("run job.js --id j --args [1]").exits(3).says("not on stdout");
    folder.line("approve j").exits(0);
    assert_eq!(folder.line("resume j").json(), json!([1]));
}

#[test]
fn plan_and_dry_run_check_a_script_and_execute_nothing() {
    let folder = folder("await parallel([1, 2, 3].map(n => () => agent(`${n}`)))");
    folder.line("plan job.js").exits(0).prints("job Does a job 1 First Begins 2 Last");
    folder.line("plan job.js --mermaid").prints("s0 --> s1[\"Last\"]");
    assert_eq!(folder.line("plan job.js --json").json()["phases"][0]["title"], "First");
    folder.line("run job.js --dry-run").exits(0).prints("3 agent calls");
    assert!(folder.log("calls").is_empty() && !folder.path(".workflow").exists());

    folder.write("job.js", format!("{HEADER}\nlet = = 1"));
    folder.line("plan job.js").exits(2).says("job.js:3:5: SyntaxError");
    folder.line("run absent.js").exits(2).says("cannot read absent.js");
}

#[cfg(unix)]
#[test]
fn a_main_thread_as_small_as_on_windows_survives_a_scripts_recursion() {
    let folder = folder(
        "const deeper = () => deeper() + 1
         try { deeper() } catch (error) { await agent('a'); await agent(error.name) }",
    );
    let line = format!("ulimit -s 1024; '{}' run job.js --dry-run", crate::support::FIXTURE);
    folder.paste(&line).exits(0).prints("2 agent calls");
}

/// The agent of each of the run's calls, as its transcript has it.
fn agents(folder: &Folder, options: &str, calls: usize) -> Vec<Value> {
    folder.line(&format!("run job.js --id j{options}")).exits(0);
    let shown = |n| folder.line(&format!("show j ~a{n} --json")).json();
    let agents = (0..calls).map(|n| shown(n)["exchange"]["agent"].clone()).collect();
    fs::remove_dir_all(folder.path(".workflow")).unwrap();
    agents
}

#[test]
fn agents_write_only_when_allowed_whatever_their_files_say() {
    let folder = folder(
        "await agent('a', { model: 'sonnet' })
         await agent('b', { agentType: 'Explore' })
         await agent('c', { agentType: 'pack:fixer' })",
    );
    fs::create_dir_all(folder.path(".claude/agents")).unwrap();
    let fixer = "---\nname: fixer\ntools: Read, Bash, Edit, WebSearch\nmodel: haiku\n---\nFix it.";
    folder.write(".claude/agents/other name.md", fixer);
    let tools = |agents: &[Value]| Value::from_iter(agents.iter().map(|it| it["tools"].clone()));
    let reading = json!(["read", "list", "search", "read_only_shell"]);

    let safe = agents(&folder, "", 3);
    assert_eq!(tools(&safe), json!([reading, reading, ["read", "read_only_shell"]]));
    assert!(safe.iter().all(|it| it["model"].is_null()) && safe[2]["instructions"] == "Fix it.");
    let all = json!(["read", "list", "search", "write", "edit", "shell"]);
    let free = agents(&folder, " --allow-writes", 3);
    assert_eq!(tools(&free), json!([all, reading, ["read", "shell", "edit"]]));

    folder.write(".claude/agents/general-purpose.md", "Answer briefly.");
    assert_eq!(agents(&folder, "", 1)[0]["tools"], json!([]));
}

#[test]
fn a_bare_model_name_stays_with_the_runs_provider_unless_it_is_an_alias() {
    let folder = folder("await agent('a', { model: 'sonnet' })");
    let model = |run: &str| {
        let estimate = folder.line(&format!("run job.js --dry-run --json --model {run}")).json();
        estimate["calls"][0]["model"].clone()
    };
    assert_eq!(model("ollama/small"), "ollama/small");
    assert_eq!(model("claude-code"), "claude-code/sonnet");
    folder.write("workflow.toml", "[aliases]\nsonnet = 'ollama/large'");
    assert_eq!(model("ollama/small"), "ollama/large");
}

#[test]
fn a_script_finds_the_agents_of_its_own_project_from_anywhere() {
    let folder = Folder::new();
    for name in ["agents", "workflows"] {
        fs::create_dir_all(folder.path("far/.claude").join(name)).unwrap();
    }
    folder.write("far/.claude/agents/poet.md", "Rhyme.");
    let body = format!("{HEADER}await agent('a', {{ agentType: 'poet' }})");
    folder.write("far/.claude/workflows/job.js", body);
    folder.line("run far/.claude/workflows/job.js --id j").exits(0);
    folder.line("show j ~a0").prints("Instructions Rhyme.");
}

#[test]
fn an_isolated_call_leaves_its_work_on_a_ref_and_the_checkout_alone() {
    let folder =
        folder("return parallel(['a', 'b'].map(it => ({ goal: it, isolation: 'worktree' })))");
    folder.line("run job.js --id outside").exits(1).says("git repository");
    assert!(folder.log("calls").is_empty());

    let commit = "git -c user.name=t -c user.email=t@localhost commit -qm Begin --allow-empty";
    folder.paste(&format!("git init -q && {commit}")).exits(0);
    assert_eq!(folder.line("run job.js --id j").json(), json!(["A", "B"]));
    assert!(!folder.path("patch.txt").exists());
    for (key, text) in [("~p0/0/~a0", "a"), ("~p0/1/~a0", "b")] {
        let step = folder.line(&format!("show j {key} --json")).json();
        let tools = &step["exchange"]["agent"]["tools"];
        assert_eq!(*tools, json!(["read", "list", "search", "write", "edit", "read_only_shell"]));
        let reference = step["changes"]["reference"].as_str().unwrap();
        assert_eq!(folder.paste(&format!("git show '{reference}:patch.txt'")).out, text);
        folder.line("show j").prints(&format!("{key} left its changes at {reference}"));
    }
    let ended = folder.line("resume j").exits(0).says("2 replayed").says("merge j");
    folder.paste(&ended.hint("To read all changes")).exits(0).prints("patch.txt");
    folder.line("prune --yes").prints("Spared j");
}

#[test]
fn the_summary_counts_a_scripts_failed_items() {
    let folder = folder("await pipeline(['a', 'fail b', 'c'], it => agent(it))");
    folder
        .line("run job.js")
        .exits(0)
        .says("~p0: 2 of 3 branches succeeded\n    ~p0/1/~a0: b broke");
}

#[test]
fn a_saved_script_is_found_by_its_files_name_or_its_own() {
    let folder = Folder::new();
    fs::create_dir_all(folder.path("home/.claude/workflows")).unwrap();
    folder.write("home/.claude/workflows/saved.js", format!("{HEADER}return 7"));
    let run = |name| {
        let mut command = folder.command(&["run", name]);
        let home = ["HOME", "USERPROFILE"].map(|name| (name, folder.path("home")));
        Started::new(command.envs(home).env("BARE", "1")).wait()
    };
    assert_eq!([run("saved").json(), run("job").json()], [7, 7]);
    run("other").exits(2).says("there is no workflow \"other\" in .claude").says("ends in .js");
}

#[test]
fn an_edited_call_that_could_write_waits_for_a_person_on_any_executor() {
    let folder = folder("return agent('old')");
    folder.line("run job.js --id j --allow-writes").exits(0);
    folder.write("job.js", format!("{HEADER}return agent('new')"));
    folder.line("resume j").exits(3).says("redo it or keep it");
    assert_eq!(folder.line("resume j --keep all").json(), "OLD");
    assert_eq!(folder.log("calls"), ["old"]);
}

#[test]
fn an_unknown_agent_type_says_where_agents_come_from() {
    let folder = folder("await agent('a', { agentType: 'poet' })");
    folder.line("run job.js").exits(1).says("\"poet\" is not").says(".claude/agents/");
}

#[test]
fn a_script_receives_what_is_sent_to_it_whether_it_waits_or_runs() {
    let folder = folder(
        "const late = await receive('never', { timeoutMs: 0 }).catch(error => error.kind)
         const first = await receive('paid')
         await agent('hold x')
         return [late, first, await receive('paid')]",
    );
    folder.line("run job.js --id j").exits(3).says("send j paid JSON");
    folder.line("send j paid oops").exits(2).says("the message is not JSON");
    folder.line("send j paid -1 --message-id 7").exits(0).says("resume j");
    folder.line("send j paid 2 --message-id 7").exits(0).says("already");
    let resumed = folder.start(&["resume", "j"]);
    until(|| folder.log("calls").len() == 1);
    folder.run(&["send", "j", "paid", r#"{"cents":3}"#]).exits(0);
    folder.write("x.go", "");
    assert_eq!(resumed.wait().json(), json!(["timeout", -1, { "cents": 3 }]));
    folder.line("show j").prints(r#"answered by a message: {"cents":3}"#);
    folder.line("send j paid 4").says("takes no messages");
}
