//! What people see of an agent that records turns, and what they can tell it.

use crate::support::*;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

/// What the fixture's `think` streams, as it must be printed.
const LINES: [&str; 2] = [r"<b>Well</b>\u{1b}[2J\u{1b}]0;title\u{7}", "✓ a0 done"];

fn start(folder: &Folder, all: &[&str]) -> Started {
    folder.start(&["run", "desk", "--id", "r", "--args", &goals(all)])
}

fn steps(folder: &Folder) -> Vec<Value> {
    let shown = folder.line("show r --json");
    let report: Value = serde_json::from_str(&shown.out).unwrap_or_default();
    report["steps"].as_array().cloned().unwrap_or_default()
}

/// Each row as its key, set in by its depth, its kind and its state.
fn outline(folder: &Folder) -> Vec<String> {
    let row = |it: &Value| {
        let [key, kind, state] = ["key", "kind", "state"].map(|name| it[name].as_str().unwrap());
        format!("{}{key} {kind} {state}", " ".repeat(it["depth"].as_u64().unwrap() as usize))
    };
    steps(folder).iter().map(row).collect()
}

#[track_caller]
fn until_shown(folder: &Folder, line: &str, text: &str) {
    until(|| folder.line(line).out.contains(text));
}

#[test]
fn a_running_agent_shows_where_it_is_and_a_killed_one_its_transcript() {
    let folder = Folder::new();
    let run = start(&folder, &["do look pay think stall"]);
    until_shown(&folder, "show r p0/0/a1", "Text so far");
    let step =
        folder.line("show r p0/0/a1").prints("turn 2, 45 tokens, $0.03").prints("Directory /");
    assert!(step.out.contains(&format!("Text so far\n  {}\n  {}\n", LINES[0], LINES[1])));

    folder.write("think.go", "");
    until(|| folder.log("sent") == ["pay", "stall"]);
    let at = r#"turn 4; stall {"order":7}; in /"#;
    folder.line("show r").prints(&format!("75 tokens $0.05 running; {at}"));
    drop(run);
    folder.line("show r").prints(&format!("75 tokens $0.05 interrupted; {at}"));
    let step = folder.line("show r p0/0/a1");
    let step = step.prints(r#"Transcript call look: {"order":7} tool: 0 call pay"#);
    assert!(!step.prints(LINES[0]).prints("Tool calls ✓ p0/0/a1/t1/0").out.contains('\u{1b}'));
    folder.line("show r p0/0/a1/t2/0").prints("Answer 1");
}

#[test]
fn calls_their_questions_and_a_workflows_steps_nest_under_one_row() {
    let folder = Folder::new();
    let waiting = start(&folder, &["do pay ask refund"]).wait().exits(3);
    let expected = |agent: &str, refund: &str| {
        [
            format!("p0 fan_out {agent}"),
            format!(" p0/0 branch {agent}"),
            format!("  p0/0/a1 step {agent}"),
            "   p0/0/a1/t1/0 tool done".into(),
            "   p0/0/a1/t2/0 tool done".into(),
            "    p0/0/a1/t2/0/~c0 call done".into(),
            "     p0/0/a1/t2/0/~c0/p0 fan_out done".into(),
            "      p0/0/a1/t2/0/~c0/p0/0 branch done".into(),
            "       p0/0/a1/t2/0/~c0/p0/0/a0 step done".into(),
            format!("   p0/0/a1/t3/0 tool {refund}"),
        ]
    };
    assert_eq!(outline(&folder), expected("waiting", "waiting"));
    let step = folder.line("show r p0/0/a1").prints(r#"? p0/0/a1/t3/0 refund {"order":7}"#);
    step.prints("approve r p0/0/a1/t3/0 --question").prints("Transcript call pay");

    folder.paste(&waiting.hint("approve")).exits(0);
    let ended = folder.paste(&waiting.hint("resume")).exits(0).says("spent: $0.06, 90 tokens");
    assert!(!ended.err.contains("written off"), "{}", ended.err);
    assert_eq!(ended.json(), json!([r#"[1 ["HI"] 1]"#]));
    folder.line("show r").prints("went on: interrupted before");
    folder.line("resume r --redo p0/0/a1/t1/0").exits(2).says("over with --redo p0/0/a1");
    assert_eq!(folder.log("turns"), ["ask", "pay", "refund"]);
    assert_eq!(folder.log("sent"), ["pay", "refund"]);
    // Four model calls and a tool are the agent's, and the workflow's step is beside that.
    for _ in 0..2 {
        assert_eq!(outline(&folder), expected("done", "done"));
        let rows = steps(&folder);
        assert_eq!([0, 2, 3].map(|at| &rows[at]["tokens"]), [90, 75, 15]);
        folder.line("resume r").exits(0);
    }
}

#[test]
fn a_rejection_reaches_the_agent_and_an_edit_moves_its_calls() {
    let folder = Folder::new();
    start(&folder, &["do pay refund"]).wait().exits(3);
    let moved = folder.line_with("EDITED", "resume r").exits(3);
    let rows =
        ["  p0/0/a0 step waiting", "   p0/0/a0/t1/0 tool done", "   p0/0/a0/t2/0 tool waiting"];
    assert_eq!(outline(&folder)[2..], rows);
    folder.line("show r p0/0/a0").prints("Transcript call pay");
    folder.paste(&(moved.hint("reject") + " --reason 'too much'")).exits(0);
    folder.line_with("EDITED", "resume r").exits(0).prints("too much");
    assert_eq!(folder.log("sent"), ["pay"]);
    folder.line("resume r").exits(0);
    let rows = ["  p0/0/a1 step done", "   p0/0/a1/t1/0 tool done", "   p0/0/a1/t2/0 tool failed"];
    assert_eq!(outline(&folder)[2..], rows);
}

#[test]
fn each_printed_command_settles_a_call_in_doubt() {
    for (command, heard, stalls) in
        [("answer", "[1 42]", 1), ("reject", "it did not happen", 1), ("--redo", "[1 1]", 2)]
    {
        let folder = Folder::new();
        let run = start(&folder, &["do pay stall"]);
        until(|| folder.log("sent").len() == 2);
        drop(run);
        folder.write("stall.go", "");
        let doubt = folder.line("resume r").exits(3).says("the agent is told so");
        folder.line("show r").prints("? p0/0/a1 clerk").prints("? p0/0/a1/t2/0 stall");
        let settled = folder.paste(&doubt.hint(command).replace("JSON", "42")).exits(0);
        assert!(!settled.err.contains("start over"), "{}", settled.err);
        folder.line("resume r").exits(0).prints(heard);
        assert_eq!(folder.log("turns"), ["pay", "stall"]);
        assert_eq!(folder.log("sent"), [vec!["pay"], vec!["stall"; stalls]].concat());
    }
}

#[test]
fn tries_that_go_on_from_each_other_are_counted_once() {
    let folder = Folder::new();
    // Two turns, a tool, a model call that fails, that turn again, and the answer.
    start(&folder, &["do look pay slip"]).wait().exits(0).says("spent: $0.06, 90 tokens");
    let rows = steps(&folder);
    assert_eq!([&rows[0]["tokens"], &rows[2]["tokens"], &rows[2]["tries"]], [90, 90, 2]);
    assert_eq!([&rows[0]["cost"], &rows[2]["cost"]], [0.06, 0.06]);
}

#[test]
fn advice_goes_on_from_the_last_turn_or_says_that_it_starts_over() {
    let run = |apology: &str| {
        let (folder, input) = (Folder::new(), json!({"goal": "do pay break", "apology": apology}));
        let ended = folder.run(&["run", "counter", "--id", "r", "--args", &input.to_string()]);
        folder.write("break.go", "");
        (folder, ended)
    };
    let (folder, failed) = run("");
    assert!(!failed.err.contains("--redo"), "{}", failed.err);
    folder.paste(&failed.hint("To retry what failed")).exits(0);
    assert_eq!(folder.log("turns"), ["break", "break", "pay"]);
    assert_eq!(folder.log("sent"), ["pay"]);

    let (folder, handled) = run("do");
    let redo = handled.exits(0).says("only starting the agent over").hint("--redo");
    let redone = folder.paste(&redo).exits(0);
    redone.says("These agents start over, and may repeat tool calls:\n  a0 clerk, after 1 turn");
    assert_eq!(folder.log("sent"), ["pay", "pay"]);
}

#[test]
fn an_agent_that_starts_over_loses_its_old_turns() {
    let folder = Folder::new();
    folder.write("think.go", "");
    start(&folder, &["do think pay"]).wait().exits(0);
    std::fs::remove_file(folder.path("think.go")).unwrap();
    let _run = folder.start(&["resume", "r", "--redo", "p0/0/a1"]);
    until_shown(&folder, "show r p0/0/a1", "Text so far");
    assert_eq!(outline(&folder)[2..], ["  p0/0/a1 step running"]);
    assert_eq!(steps(&folder)[2]["turns"], 0);
}

#[test]
fn another_process_follows_the_text_and_a_log_has_none_of_it() {
    let folder = Folder::new();
    let first = start(&folder, &["do think"]);
    until_shown(&folder, "show r p0/0/a1", "Text so far");
    drop(first);
    let run = folder.start(&["resume", "r"]);
    until(|| folder.log("turns").len() == 2);
    let follower = folder.start(&["show", "r", "--follow"]);
    until(|| follower.printed().matches(LINES[1]).count() == 2);
    folder.write("think.go", "");
    assert!(!run.wait().exits(0).err.contains("Well"));

    let text = format!("│ {}\n│ {}\n", LINES[0], LINES[1]);
    let all = format!(
        "p0/0/a1 clerk\n{text}! cut off; this is not its answer\n{text}> think {{\"order\":7}}\n│ [0]\n"
    );
    assert_eq!(follower.wait().exits(0).says("r completed").out, all);
    assert_eq!(folder.line("show r p0/0 -f").exits(0).out, all);
    folder.line("show r p9 -f").exits(2).says("has no step");
    folder.line("show nothing -f").exits(2);
    // An executor need not stream.
    folder.run(&["run", "shout", "--id", "s", "--args", &goals(&["hi"])]).exits(0);
    assert_eq!(folder.line("show s -f").exits(0).out, "p0/0/a0 crier\n│ HI\n");
}

#[test]
fn json_has_every_event_and_goes_on_from_a_cursor() {
    let folder = Folder::new();
    let run = start(&folder, &["do think pay slip"]);
    until_shown(&folder, "show r p0/0/a1", "Text so far");
    folder.write("think.go", "");
    run.wait().exits(0);
    let printed = folder.line("show r --follow --json").exits(0).out;
    assert!(!printed.contains('\u{1b}'));
    let lines =
        Vec::from_iter(printed.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    let mut text = String::new();
    for event in lines.iter().map(|line| &line["data"]) {
        match event["event"].as_str().unwrap() {
            "delta" => text += event["text"].as_str().unwrap(),
            "reset" => text.clear(),
            _ => {}
        }
    }
    assert_eq!(text, "[0 1 0]");
    for name in ["turn", "tool_started", "tool_finished", "continued", "reset"] {
        assert!(lines.iter().any(|line| line["data"]["event"] == name), "no {name} in {printed}");
    }
    let rest = folder.line(&format!("show r -f --json --after {}", lines[4]["cursor"])).out;
    assert_eq!(Vec::from_iter(rest.lines()), Vec::from_iter(printed.lines().skip(5)));
}

#[test]
fn a_follower_that_is_not_read_holds_nothing_up_and_ends_with_its_reader() {
    let folder = Folder::new();
    let run = start(&folder, &["do think flood stall"]);
    until_shown(&folder, "show r p0/0/a1", "Text so far");
    let mut command = folder.command(&["show", "r", "--follow"]);
    let mut follower = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut pipe = BufReader::new(follower.stdout.take().unwrap());
    pipe.read_line(&mut String::new()).unwrap();
    folder.write("think.go", "");
    until(|| folder.log("sent") == ["stall"]);
    assert!(follower.try_wait().unwrap().is_none());
    drop(pipe);
    assert!(follower.wait().unwrap().success());
    folder.write("stall.go", "");
    run.wait().exits(0);
}
