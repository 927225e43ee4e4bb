//! `show`, `list`, `plan`, `--dry-run`, help and completions.

use crate::support::*;
use serde_json::{Value, json};

/// Each step's key, state and origin.
fn steps(folder: &Folder, id: &str) -> Vec<String> {
    let report = folder.run(&["show", id, "--json"]).json();
    let rows = report["steps"].as_array().unwrap().iter();
    let rows = rows.filter(|row| row["kind"] == "step" || row["kind"] == "gate");
    let words = |row: &Value| {
        ["key", "state", "origin"].map(|it| row[it].as_str().unwrap_or("-").to_owned())
    };
    rows.map(|row| words(row).join(" ")).collect()
}

#[test]
fn show_says_what_was_replayed_and_why_the_rest_ran() {
    let folder = Folder::new();
    folder.run(&["run", "shout", "--id", "s", "--args", &goals(&["a", "fail x"])]).exits(0);
    folder.line("show s").prints("failed: x broke").prints("1 of 2 branches");
    folder.write("x.go", "");
    folder.line("resume s").exits(0);
    let shown = folder.line("show s").prints("15 tokens $0.01 replayed");
    shown.prints("$0.01 ran again: failed before").prints("30 tokens $0.02");
    folder.line("resume s").exits(0);
    assert_eq!(steps(&folder, "s"), ["p0/0/a0 done replayed", "p0/1/a0 done replayed"]);
}

#[test]
fn show_follows_answers_that_moved_and_drops_steps_that_went() {
    let folder = Folder::new();
    folder.run(&["run", "shout", "--id", "s", "--args", &goals(&["a", "b", "c"])]).exits(0);
    for order in [&["c", "a"][..], &["b"], &["a", "b", "c"]] {
        folder.run(&["resume", "s", "--args", &goals(order)]).exits(0);
        let expected = (0..order.len()).map(|index| format!("p0/{index}/a0 done replayed"));
        assert_eq!(steps(&folder, "s"), Vec::from_iter(expected));
        for (index, goal) in order.iter().enumerate() {
            let step = folder.line(&format!("show s p0/{index}/a0 --json")).json();
            assert_eq!(step["exchange"]["goal"], *goal);
            assert_eq!(step["output"], goal.to_uppercase());
        }
    }
}

#[test]
fn show_tells_running_from_interrupted_and_waiting() {
    let folder = Folder::new();
    let run = folder.start(&["run", "mail", "--id", "m", "--args", r#"{"to": ["a", "hold x"]}"#]);
    run.until_it_says("p0/0/g1 waits");
    let expected = ["p0/0/a0 done executed", "p0/0/g1 waiting -", "p0/1/a0 running executed"];
    until(|| steps(&folder, "m") == expected);
    drop(run);
    assert_eq!(steps(&folder, "m")[2], "p0/1/a0 interrupted executed");
    folder.line("show m p0/0/g1").prints("approve m p0/0/g1");
}

#[test]
fn show_opens_a_step_and_folds_a_large_tree() {
    let folder = Folder::new();
    let mut all: Vec<_> = (0..300).map(|n| format!("goal {n}")).collect();
    all[250] = "fail x".into();
    folder
        .run(&["run", "shout", "--id", "s", "--args", &json!({"goals": all}).to_string()])
        .exits(0);
    let folded = folder.line("show s").prints("✗ p0/250/a0").prints("… 289 more");
    assert!(folded.out.lines().count() < 30 && folded.out.find("p0/2/") < folded.out.find("p0/9/"));
    assert_eq!(folder.line("show s p0 --all").out.lines().count(), 301);

    let step = folder.line("show s s/agent:default/p0/12/a0");
    step.prints("Instructions Repeat this in capitals. Goal goal 12 Answer GOAL 12");
    folder.line("show s p0/300").exits(2).says("no step \"p0/300\"");
}

#[test]
fn nobody_elses_text_acts_on_the_terminal() {
    let (folder, evil) = (Folder::new(), "\u{1b}]0;x\u{7}\r\u{9b}2J\u{202e}");
    let input = json!({"to": [evil, format!("fail {evil}")]}).to_string();
    let tag = format!("by={evil}");
    let run = folder.run(&["run", "mail", "--id", "m", "--args", &input, "--tag", &tag]).exits(3);
    let shouted = folder.run(&["run", "shout", "--args", &goals(&[evil])]);
    assert_eq!(serde_json::from_str::<Value>(&shouted.out).unwrap(), json!([evil.to_uppercase()]));

    let lines =
        ["show m", "show m --json", "show m p0/0/a0", "show m p0/1/a0", "questions", "list"];
    let more = ["resume m --dry-run", "approve m", "resume m"];
    let others = lines.into_iter().chain(more).map(|line| folder.line(line));
    for Ended { out, err, .. } in others.chain([run, shouted]) {
        let text = out + &err;
        assert!(!text.contains(['\u{1b}', '\u{7}', '\r', '\u{9b}', '\u{202e}']), "{text:?}");
    }
}

#[test]
fn list_filters() {
    let folder = Folder::new();
    folder.line("run build --tag team=red").exits(0);
    folder.line("run quiz --tag team=red").exits(3);
    folder.line("run build").exits(0);
    folder.line("run build --runtime agent:other").exits(0);
    assert_eq!(folder.ids(""), ["build:2", "quiz:1", "build:1"]);
    assert_eq!(folder.ids("--state waiting,failed"), ["quiz:1"]);
    assert_eq!(folder.ids("--workflow build --tag team=red"), ["build:1"]);
    assert_eq!(folder.ids("--runtime agent:other"), ["build:1"]);
    folder.line("list -n 1").prints("build:2 build completed 2 0 30 $0.02").says("newest 1");
}

#[test]
fn a_dry_run_walks_to_the_end_and_does_nothing() {
    let folder = Folder::new();
    let walked = folder.line("run survey --dry-run --json").json();
    assert_eq!((&walked["complete"], &walked["error"]), (&json!(true), &Value::Null));
    let calls =
        json!({"agent": "judge", "model": null, "count": 2, "max_tokens": 30, "max_usd": 0.02});
    assert_eq!(walked["calls"], json!([calls]));
    let text = folder.line("run survey --dry-run").prints("2 agent calls and run 2 other steps");
    text.prints("total 2 30 $0.02").prints(r#"g2: approve this G3 action? "publish""#);
    assert!(folder.is_empty());
}

#[test]
fn plan_draws_a_tree_and_a_chart() {
    let folder = Folder::new();
    folder.line("plan survey").prints("q1 pipeline").prints("q1/*/a1 agent judge line");
    let chart = folder.line("plan survey --mermaid").prints("flowchart TD").prints("c0 --> q1");
    chart.prints("q1_n_a0 --> q1_n_a1 end");
    assert_eq!(folder.line("plan shout --json").json()["params"][0]["name"], "goals");
}

#[test]
fn help_describes_a_workflow_and_completions_know_the_commands() {
    let folder = Folder::new();
    folder.line("--help").exits(0).prints("shout Shouts each goal. mail");
    let help = folder.line("run shout --help").exits(0);
    help.prints("A goal that fails is left out.").prints("goals: Vec<String>");
    folder.line("completions bash").exits(0).prints("--retry-failed");
}

#[test]
fn a_slow_plain_step_is_seen_while_it_runs() {
    let folder = Folder::new();
    let run = folder.start(&["run", "dawdle", "--id", "d"]);
    until(|| folder.line("show d").out.contains("▸ c0  linger"));
    drop(run);
    folder.line("show d").prints("! c0 linger interrupted");
    folder.write("linger.go", "");
    folder.line("resume d").exits(0).says("1 succeeded");
    folder.line("resume d").exits(0).says("1 replayed");
    assert_eq!(folder.line("show d --json").json()["steps"][0]["state"], "done");
}

#[test]
fn the_version_is_the_programs_own() {
    let folder = Folder::new();
    folder.line("--version").exits(0).prints("fixture 1.2.3");
    folder.line_with("SHORTHAND", "--version").exits(0).prints("fixture 1.2.3");
}
