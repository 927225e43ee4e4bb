//! A run works in its own directory, and follows it when it moves.

use crate::support::{Folder, Started};
use serde_json::json;
use std::fs;

fn with_directories(names: &[&str]) -> Folder {
    let folder = Folder::new();
    names.iter().for_each(|name| fs::create_dir_all(folder.path(name)).unwrap());
    folder
}

fn sh(folder: &Folder, script: &str) -> String {
    Started::new(&mut folder.program("sh", &["-ec", script])).wait().exits(0).out
}

const REPOSITORY: &str = "git init -q -b main old
    git -C old -c user.name=t -c user.email=t@localhost commit -q --allow-empty -m Start";

#[test]
fn a_resume_works_in_the_runs_directory_and_reads_what_was_typed_where_it_was_typed() {
    let folder = with_directories(&["app", "other"]);
    folder.line_in("app", r#"run shout --id s --args {"goals":["a"]} --store ../runs.db"#).exits(0);
    folder.write("workflow.toml", "not a setting");
    folder.write("more.json", r#"{"goals":["a","b"]}"#);
    let resumed = folder.line("resume s --store runs.db --args @more.json");
    folder.paste(&resumed.hint("show")).exits(0).prints("s completed");
    assert_eq!(resumed.json(), json!(["A", "B"]));
    folder.line(r#"fork s --id f --store runs.db --args {"goals":["a","b","c"]}"#).exits(0);
    let again = r#"run shout --id f --store ../runs.db --args {"goals":["a","b","c"]} --redo p0/2"#;
    folder.line_in("other", again).exits(0);
    assert_eq!(folder.log("app/calls"), ["a", "b", "c", "c"]);
    assert!(folder.log("calls").is_empty() && !folder.path("app/runs.db").exists());

    folder.write("app/workflow.toml", "\nnor this");
    folder.line_in("other", "resume s --store ../runs.db").exits(2).says("workflow.toml, line 2");
}

#[test]
fn a_moved_script_is_refused_until_cwd_and_then_read_from_its_new_place() {
    let folder = with_directories(&["old"]);
    let script = |result| {
        format!(
            "export const meta = {{ name: 'm' }}; await approve('G3', await agent('a')); return {result};"
        )
    };
    folder.write("old/m.js", script(1));
    folder.line_in("old", "run m.js --id m").exits(3);
    fs::rename(folder.path("old"), folder.path("new")).unwrap();
    folder.write("new/m.js", script(2));
    folder.line_in("new", "approve m --by kim").exits(0);
    for command in ["resume m", "fork m", "run m.js --id m"] {
        folder.line_in("new", command).exits(2).says("is gone").says("--cwd");
    }
    folder.line_in("new", "show m").prints("resume m --cwd DIR");
    folder.line_in("new", "resume m --cwd nowhere").exits(2).says("cannot work in nowhere");
    assert_eq!(folder.line("resume m --store new/.workflow/runs.db --cwd new").json(), 2);
    assert_eq!(folder.line_in("new", "resume m").json(), 2);
    assert_eq!(folder.log("new/calls"), ["a"]);

    fs::rename(folder.path("new"), folder.path("newer")).unwrap();
    assert_eq!(folder.line_in("newer", "run m.js --id m").json(), 2);
}

#[test]
fn a_run_is_taken_up_only_by_its_package() {
    let folder = Folder::new();
    folder.line("run order --id o").exits(3);
    folder.line("resume o --package other").exits(2).says("--package workflow-cli-tests");
    folder.line("resume o --package workflow-cli-tests").exits(3);
}

#[test]
fn isolated_work_follows_a_moved_or_copied_repository() {
    for relocate in ["mv old new", "cp -R old new"] {
        let folder = Folder::new();
        sh(&folder, REPOSITORY);
        folder.line_in("old", "run refit --id r").exits(3);
        sh(&folder, relocate);
        folder.line_in("new", "check --cwd .").exits(0).prints("2 steps would be replayed and 0");
        folder.line_in("new", "resume r --cwd .").exits(3);
        // The run remembers the move, and another.
        sh(&folder, "mv new newer");
        folder.line_in("newer", "resume r --cwd .").exits(3);
        folder.line_in("newer", "answer r g2 true --by kim").exits(0);
        assert_eq!(folder.line_in("newer", "resume r").json(), true);
        assert_eq!(folder.log("newer/calls"), ["one", "three", "two"]);
        assert_eq!(sh(&folder, "git -C newer show main:patch.txt"), "three");
        assert!(!folder.path("old/patch.txt").exists());

        folder.line_in("newer", "prune --yes").exits(0);
        assert_eq!(sh(&folder, "git -C newer for-each-ref refs/workflow"), "");
    }
}

#[test]
fn supervised_work_follows_a_moved_workspace() {
    let folder = with_directories(&["old"]);
    sh(&folder, &REPOSITORY.replace("old", "old/api"));
    let log = folder.path("worked.log");
    folder.write("worked.log", "");
    folder.write("old/workflow.toml", format!("sandbox.writable = [{log:?}]"));
    let task = |id: &str, more: &str| {
        let work = format!("echo {id} >>'{}'; echo {id} >{id}", log.display());
        format!(
            "[[task]]\nid = '{id}'\nrepo = 'api'\ngoal = '{id}'\nwritable = ['{id}']\n\
             verify = ['test -f {id}']\nworker.command = ['sh', '-c', {work:?}]\n{more}\n"
        )
    };
    let second = task("b", "after = ['a']\npublish = [{ merge = 'main' }]");
    let integration = "[integration]\nverify = ['test -f api/a -a -f api/b']";
    folder.write("old/tasks.toml", task("a", "") + &second + integration);
    // It ends between the two tasks.
    folder.line_in("old", "supervise tasks.toml --id s --max-agents 1").exits(1).says("budget");
    sh(&folder, "mv old new");
    folder.line_in("new", "check --cwd .").prints("s would go on").prints("a2 worker new");
    folder.line_in("new", "resume s --cwd . --max-agents 9").exits(3);
    folder.line_in("new", "check").exits(0).prints("s would go on");
    folder.line_in("new", "approve s --by kim").exits(0);
    folder.line_in("new", "resume s").exits(0);
    assert_eq!(folder.log("worked"), ["a", "b"]);
    assert_eq!(sh(&folder, "cat new/api/a new/api/b"), "a\nb\n");
}
