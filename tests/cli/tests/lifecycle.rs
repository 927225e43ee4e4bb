//! Running, resuming, interrupting and stopping.

use crate::support::*;
use serde_json::json;

/// A run with `a` done, `hold x` in flight and `b` still to start.
fn held(folder: &Folder) -> Started {
    let input = goals(&["a", "hold x", "b"]);
    let run = folder.start(&["run", "shout", "--args", &input, "--concurrency", "1"]);
    until(|| folder.log("calls") == ["a", "hold x"]);
    run
}

#[test]
fn stdout_has_only_the_result_and_a_resume_pays_nothing() {
    let folder = Folder::new();
    let run = folder.run(&["run", "shout", "--args", &goals(&["a", "日本"])]).exits(0);
    assert_eq!(run.out, "[\"A\",\"日本\"]\n");
    run.says("✓ p0/0/a0 crier").says("spent: $0.02, 30 tokens, 2 agent calls");

    let resumed = folder.line("resume shout:1").says("0 succeeded, 0 failed, 2 replayed");
    let resumed = resumed.says("saved by replay: 2 agent calls, 30 tokens, $0.02");
    assert_eq!(resumed.json(), json!(["A", "日本"]));
    assert_eq!(folder.log("calls").len(), 2);
}

#[test]
fn the_summary_says_8_of_10_and_how_to_retry() {
    let folder = Folder::new();
    let input = goals(&["0", "1", "fail p", "3", "4", "5", "6", "fail q", "8", "9"]);
    let run = folder.run(&["run", "shout", "--args", &input, "--quiet"]).exits(0);
    let run =
        run.says("p0: 8 of 10 branches succeeded\n    p0/2/a0: p broke\n    p0/7/a0: q broke");
    assert!(!run.err.contains('✓'));

    folder.write("p.go", "");
    folder.paste(&run.hint("resume")).says("9 of 10").says("ran again: 2 failed before");
    assert_eq!(folder.log("calls").len(), 12);
}

#[cfg(unix)]
#[test]
fn a_first_signal_keeps_the_steps_in_flight() {
    for signal in [rustix::process::Signal::INT, rustix::process::Signal::TERM] {
        let folder = Folder::new();
        let run = held(&folder);
        run.signal(signal);
        run.until_it_says("Finishing the steps in flight");
        folder.write("x.go", "");
        let ended = run.wait().exits(130).says("shout:1 interrupted").says("2 succeeded, 0 failed");
        assert_eq!((ended.out.as_str(), folder.log("calls").len()), ("", 2));

        assert_eq!(folder.paste(&ended.hint("resume")).json(), json!(["A", "HOLD X", "B"]));
        assert_eq!(folder.log("calls"), ["a", "b", "hold x"]);
    }
}

#[cfg(unix)]
#[test]
fn a_second_signal_cancels_them() {
    let folder = Folder::new();
    let run = held(&folder);
    run.signal(rustix::process::Signal::INT);
    run.until_it_says("Finishing");
    run.signal(rustix::process::Signal::INT);
    run.wait().exits(130).says("1 succeeded, 0 failed");
    assert_eq!(folder.state("shout:1"), "interrupted");

    folder.write("x.go", "");
    folder.line("resume shout:1").exits(0).says("ran again: 1 interrupted before");
    assert_eq!(folder.log("calls"), ["a", "b", "hold x", "hold x"]);
}

#[test]
fn a_killed_run_resumes_at_once_with_its_concurrency() {
    let folder = Folder::new();
    drop(held(&folder));
    let resumed = folder.start(&["resume", "shout:1"]);
    resumed.until_it_says("↺ p0/0/a0");
    until(|| folder.log("calls").len() >= 3);
    folder.line("show shout:1").prints("shout:1 running");
    assert_eq!(folder.log("calls"), ["a", "hold x", "hold x"], "b must wait its turn");
    folder.write("x.go", "");
    assert_eq!(resumed.wait().json(), json!(["A", "HOLD X", "B"]));
}

#[test]
fn another_process_can_stop_a_run_but_not_take_it() {
    let folder = Folder::new();
    let run = held(&folder);
    folder.line("resume shout:1").exits(1).says("running elsewhere");
    folder.line_with("BARE", "stop shout:1").exits(0).prints("shout:1 is stopped");
    assert_eq!(folder.state("shout:1"), "stopped");
    run.wait().exits(1).says("shout:1 stopped");
    assert_eq!(folder.log("calls"), ["a", "hold x"]);
}

#[test]
fn closed_pipes_cost_nothing() {
    let folder = Folder::new();
    let input = goals(&["a", "b"]);
    for args in [&["run", "shout", "--args", &input][..], &["list"], &["show", "shout:1"], &["-h"]]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = folder.command(args);
        let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(0), "{args:?}");
    }
    assert_eq!(folder.state("shout:1"), "completed");
}

#[cfg(target_os = "linux")]
#[test]
fn a_result_that_cannot_be_written_is_an_error_and_is_kept() {
    let folder = Folder::new();
    let line = format!("'{FIXTURE}' run shout --args '{}' > /dev/full", goals(&["a"]));
    folder.paste(&line).exits(1).says("cannot write to stdout");
    assert_eq!(folder.line("resume shout:1").json(), json!(["A"]));
    assert_eq!(folder.log("calls"), ["a"]);
}

#[test]
fn a_budget_holds_across_resumes_until_it_is_raised() {
    let folder = Folder::new();
    let input = goals(&["a", "b", "c", "d"]);
    folder.run(&["run", "shout", "--args", &input, "--max-usd", "0.02"]).exits(1);
    let again = folder.line("resume shout:1").exits(1).says("spent: $0.02 of $0.02");
    assert_eq!(folder.log("calls").len(), 2);
    assert_eq!(folder.paste(&again.hint("--max-usd 0.04")).json(), json!(["A", "B", "C", "D"]));
}

#[test]
fn only_the_cap_that_was_hit_is_offered_a_raise() {
    for (caps, raise) in [
        ("--max-usd 5 --max-agents 1", "shout:1 --max-agents 2\n"),
        ("--max-tokens 20 --max-agents 9", "shout:1 --max-tokens 40\n"),
    ] {
        let line = format!("run shout --args {} {caps}", goals(&["a", "b"]));
        Folder::new().line(&line).exits(1).says(raise);
    }
}

#[test]
fn printed_commands_lead_back_to_the_same_run() {
    for id in ["-x", "it's $HOME; `ls` \"é\" *"] {
        let folder = Folder::new();
        let (id, input) = (format!("--id={id}"), goals(&["fail x"]));
        let place = ["--store", "my store/a b.db", "--runtime", "agent:shop:o'neil"];
        let run = folder.run(&[&["run", "shout", &id, "--args", &input], &place[..]].concat());
        folder.write("x.go", "");
        assert_eq!(folder.paste(&run.hint("resume")).json(), json!(["FAIL X"]));
        assert_eq!(folder.run(&["list", "--json", place[0], place[1]]).json(), json!([]));
    }
}

#[test]
fn a_shorthand_leaves_the_commands_in_reach() {
    let folder = Folder::new();
    folder.line_with("SHORTHAND", &format!("--args {}", goals(&["a"]))).exits(0);
    assert_eq!(folder.line_with("SHORTHAND", "resume shout:1").json(), json!(["A"]));
    folder.line_with("SHORTHAND", "--runtime agent:default list").prints("shout:1");
    folder.line_with("SHORTHAND", "--help").exits(0).prints("Commands:");
}

#[test]
fn a_fork_pays_only_for_what_it_redoes() {
    let folder = Folder::new();
    folder.run(&["run", "shout", "--id", "one", "--args", &goals(&["a", "b"])]).exits(0);
    let redo = "fork one --id two --redo one/agent:default/p0/1";
    folder.line(&format!("{redo} --dry-run")).prints("p0/1/a0 crier redo was asked for");
    assert_eq!(folder.ids(""), ["one"]);
    folder.line(redo).exits(0).says("spent: $0.01");
    assert_eq!(folder.log("calls"), ["a", "b", "b"]);
    folder.line("show two").prints("forked from one");
    folder.line("show two p0/0/a0").prints("Goal a");
    folder.line("fork one --id two").exits(1).says("already");
}
