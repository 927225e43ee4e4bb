use serde_json::{Value, json};
use std::{fs, process::Command};

/// Gets `good` and `edited` right at once, `slow` once it has seen its tests fail, and `bad` never.
const CONFIG: &str = r#"
sandbox.writable = ["calls"]

[commands.worker]
command = "sh"
args = ["-c", '''
    goal=$(cat); echo >> "$CALLS"
    case "${PWD##*/}: $goal" in
        good:* | "it's edited":* | slow:*"tests fail"*) echo 2 > version ;;
        ready:*) ;;
        *) echo 3 > version ;;
    esac
''']
"#;

#[test]
fn only_the_packages_that_pass_are_merged() {
    let folder = tempfile::tempdir().unwrap();
    let run = |program: &str, args: &[&str]| {
        let mut command = Command::new(program);
        command.args(args).current_dir(&folder).env("GIT_CONFIG_GLOBAL", "/dev/null");
        command.env("XDG_STATE_HOME", folder.path()).env("CALLS", folder.path().join("calls"));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let migrate = |args: &[&str]| run(env!("CARGO_BIN_EXE_migrate"), args);
    let packages = ["good", "slow", "bad", "it's edited", "ready"];
    let version = |package| folder.path().join("shop").join(package).join("version");
    for package in packages {
        fs::create_dir_all(version(package).parent().unwrap()).unwrap();
        fs::write(version(package), if package == "ready" { "2\n" } else { "1\n" }).unwrap();
    }
    let commit = "git -c user.name=Test -c user.email=test@example.com commit -m Begin";
    run("sh", &["-c", &format!("cd shop && git init && git add . && {commit}")]);
    fs::write(version("it's edited"), "mine\n").unwrap();
    fs::write(folder.path().join("calls"), "").unwrap();
    fs::write(folder.path().join("workflow.toml"), CONFIG).unwrap();

    let (task, test) = ("Move to version 2.", "grep 2 version");
    let args = json!({ "repository": "shop", "packages": packages, "task": task, "test": test });
    let report = migrate(&["run", "migrate", "--model", "worker", "--args", &args.to_string()]);
    let outcomes: Vec<(String, Value)> = serde_json::from_str(&report).unwrap();
    let kinds: Vec<_> = outcomes.iter().map(|(_, it)| it["outcome"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["merged", "merged", "tests_failed", "conflict", "unchanged"]);
    let versions = packages.map(|package| fs::read_to_string(version(package)).unwrap());
    assert_eq!(versions, ["2\n", "2\n", "1\n", "mine\n", "2\n"]);

    assert_eq!(migrate(&["resume", "migrate:1"]), report);
    assert_eq!(fs::read(folder.path().join("calls")).unwrap().len(), 7);

    assert!(migrate(&["prune", "--yes"]).contains("Spared migrate:1"));
    for (_, outcome) in &outcomes[2..4] {
        run("git", &["-C", "shop", "update-ref", "-d", outcome["reference"].as_str().unwrap()]);
    }
    assert!(migrate(&["prune", "--yes"]).contains("Deleted 1 run"));
    assert_eq!(run("git", &["-C", "shop", "for-each-ref", "refs/workflow"]), "");
}
