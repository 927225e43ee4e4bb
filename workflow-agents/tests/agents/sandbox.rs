//! What the sandbox keeps from programs and from the file tools, outside any worktree.

use crate::{
    mock::{Mock, calls, says},
    repo::{Repo, logs, script},
    support::{Job, agent, builder, one, use_tools},
};
use serde_json::json;
use std::{fs, net::TcpListener, os::unix::net::UnixListener};
use workflow_agents::{Models, Program, Sandbox};

/// Gives the lines that have succeeded.
async fn allowed(repo: &Repo, sandbox: Sandbox, writes: bool, lines: &[&str]) -> Vec<String> {
    let home = repo.beside("home");
    fs::create_dir_all(&home).unwrap();
    let bash = Program::new("bash", ["-s"]).env("HOME", home.to_str().unwrap());
    let bash = if writes { bash } else { bash.read_only() };
    let goal = lines.iter().map(|it| format!("({it}) >/dev/null 2>&1 && echo '{it}'\n"));
    let goal = String::from_iter(goal) + "echo .";
    let runner = builder(Models::new().command("bash", bash)).provide(sandbox).build().unwrap();
    let job = Job { goal, cwd: Some(repo.path.clone()), ..Job::by(script().model("bash")) };
    let said = runner.run(one::with(job)).await.unwrap().value;
    said.as_str().unwrap().lines().filter(|it| *it != ".").map(Into::into).collect()
}

#[tokio::test]
async fn each_kind_of_step_reaches_what_it_needs_and_no_more() {
    let repo = Repo::new();
    repo.sh("echo A=1 > .env; echo A= > .env.example; touch workflow.toml; mkdir -p ../home/.aws ../home/.npm
             touch ../home/.aws/credentials ../home/.npm/mine ../home/notes");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let _socket = UnixListener::bind(repo.beside("home/.aws/agent")).unwrap();
    let network = format!("exec 3<>/dev/tcp/127.0.0.1/{}", server.local_addr().unwrap().port());
    let always = ["cat a.txt .env.example ~/notes", "git log", "touch /tmp/own"];
    let writing = ["touch new", "touch ~/.npm/poison", &network, "git add new"];
    let never = [
        "cat .env",
        "rm .env",
        "cat ~/.aws/credentials",
        "test -e ~/.aws/agent",
        "test -e ~/.npm/mine",
        "echo > ~/notes",
        "touch ../beside",
        "echo > workflow.toml",
        "mv workflow.toml old",
        "git config core.editor evil",
        "touch .git/hooks/pre-commit",
        "mv .git .old",
        "touch /usr/bin/workflow-sandbox-test",
    ];
    let all = [&always[..], &writing, &never].concat();
    assert_eq!(allowed(&repo, Sandbox::new(), false, &all).await, always);
    assert_eq!(allowed(&repo, Sandbox::new(), true, &all).await, [&always[..], &writing].concat());
    assert!(!repo.beside("home/.npm/poison").exists());

    let wider = Sandbox::new().network(true).readable(repo.path.join(".env"));
    let opened = ["cat .env", &network, "echo > ~/notes"];
    assert_eq!(
        allowed(&repo, wider.writable(repo.beside("home/notes")), false, &opened).await,
        opened
    );
    assert_eq!(allowed(&repo, Sandbox::new().network(false), true, &[&network]).await, [""; 0]);
}

#[tokio::test]
async fn the_secrets_of_other_projects_are_hidden_and_their_code_is_not() {
    let repo = Repo::new();
    let places = [
        "../other",
        "../.old/app",
        "../home/code/team/shop/apps/web",
        ".devcontainer",
        "a/b/c/d/e",
    ];
    for place in places {
        repo.sh(&format!("mkdir -p {place}; echo A=1 > {place}/.env; touch {place}/lib.rs"));
    }
    repo.sh("mkdir .ci; touch .ci/.env; git add -f .ci/.env");
    let mut readable = Vec::from(places.map(|it| format!("cat {it}/lib.rs")));
    readable.push("cat .ci/.env".into());
    let all = [&places.map(|it| format!("cat {it}/.env")), &readable[..]].concat();
    let all = Vec::from_iter(all.iter().map(String::as_str));
    for writes in [false, true] {
        assert_eq!(allowed(&repo, Sandbox::new(), writes, &all).await, readable);
    }
}

#[tokio::test]
async fn a_secret_cannot_be_moved_into_view() {
    let repo = Repo::new();
    repo.sh("mkdir -p apps/web apps/api; echo A=1 > apps/web/.env; touch apps/web/page; git add apps/web/page");
    let fine = ["git mv apps/web/page apps/api", "mv apps/api apps/server"];
    let all = [&["mv apps/web .web", "mv apps .apps"], &fine[..]].concat();
    assert_eq!(allowed(&repo, Sandbox::new(), true, &all).await, fine);
}

#[tokio::test]
async fn a_secret_may_be_deleted_between_two_commands() {
    let repo = Repo::new();
    repo.sh("mkdir keys; touch .env keys/test.pem");
    let path = repo.path.clone();
    let mock = Mock::new(move |seen| {
        if seen.number == 1 {
            fs::remove_file(path.join(".env")).unwrap();
            fs::remove_dir_all(path.join("keys")).unwrap();
        }
        let list = [("shell", json!({ "command": "ls -A" }))];
        if seen.number < 2 { calls(&list) } else { says("done") }
    })
    .await;
    let job = Job { cwd: Some(repo.path.clone()), ..Job::by(agent().tools(["shell"])) };
    builder(mock.models()).build().unwrap().run(one::with(job)).await.unwrap();
    let listed = mock.seen()[2].results().last().unwrap().to_string();
    assert!(listed.contains("a.txt") && !listed.contains("keys"), "{listed}");
    assert!(!repo.path.join(".env").exists());
}

#[tokio::test]
async fn a_project_may_be_in_shared_memory() {
    let (folder, repo) = (tempfile::tempdir_in("/dev/shm").unwrap(), Repo::new());
    fs::write(folder.path().join("note"), "found").unwrap();
    let goal = "cat note; touch /dev/shm/own".into();
    let job = Job { goal, cwd: Some(folder.path().into()), ..Job::by(script()) };
    assert_eq!(repo.runner().run(one::with(job)).await.unwrap().value, "found");
}

#[tokio::test]
async fn settings_that_a_step_creates_have_no_effect() {
    let repo = Repo::new();
    let lines = ["echo x > workflow.toml", "mkdir .claude; echo x > .claude/settings.json"];
    allowed(&repo, Sandbox::new(), true, &lines).await;
    let found = repo.sh("git ls-files --others");
    assert_eq!(found, ".claude/settings.json.refused\nworkflow.toml.refused");

    let changes = repo.runner().run(repo.steps(&[&lines.join("; ")])).await.unwrap().remove(0);
    assert_eq!(changes.unwrap().files.join("\n"), found);
}

#[tokio::test]
async fn the_file_tools_keep_to_the_same_policy() {
    let repo = Repo::new();
    repo.sh("echo KEY=hidden-words > pkg/.env; ln -s pkg/.env link; echo .env >> .gitignore");
    let job =
        Job { cwd: Some(repo.path.clone()), ..Job::by(agent().tools(["read", "search", "write"])) };
    let calls = vec![
        ("read", json!({ "path": "pkg/.env" })),
        ("read", json!({ "path": "link" })),
        ("search", json!({ "pattern": "KEY", "path": "pkg/.env" })),
        ("write", json!({ "path": "pkg/.env", "content": "" })),
        ("write", json!({ "path": "workflow.toml", "content": "" })),
        ("write", json!({ "path": ".claude/settings.json", "content": "" })),
    ];
    for result in use_tools(|models| models, job, calls).await {
        assert!(result.contains("tools may not"), "{result}");
    }
}

#[tokio::test]
async fn git_works_in_a_worktree_and_nothing_that_it_is_told_there_runs_outside() {
    let repo = Repo::new();
    let script = r#"set -e; git config user.name t; git config user.email t@t
        git checkout -qb topic; echo 1 > a.txt; git stash -q; git stash pop -q; git commit -qam one
        echo kept > forced.log; git add -f forced.log; git commit -q --amend -m two; git rebase -q main
        git init -q inner; cd inner; echo '* filter=evil' > .gitattributes; git add -A
        git -c user.name=t -c user.email=t@t commit -qm inner; cd ..; git add inner 2>&1; git commit -qm three
        git -C inner config filter.evil.clean "touch '$OUT/escaped'"; touch inner/.gitattributes"#;
    let runner = builder(repo.models()).build().unwrap();
    let changes = runner.run(repo.steps(&[script])).await.unwrap().remove(0).unwrap();
    assert_eq!(changes.files, ["a.txt", "forced.log", "inner"]);
    assert_eq!(repo.git(&format!("log --format=%s {}", changes.commit)), "three\ntwo\nwork");
    assert_eq!(repo.git("branch --format='%(refname:short)'"), "main");
    assert!(!repo.beside("escaped").exists());
}

#[tokio::test]
#[ignore = "needs git-lfs"]
async fn the_large_files_of_each_commit_come_back() {
    let repo = Repo::new();
    repo.sh("git lfs install --local; git lfs track '*.bin'; git add .gitattributes");
    repo.git("commit -qm large");
    let script = "set -e; git config user.name t; git config user.email t@t
        for text in draft final; do echo $text > a.bin; git add a.bin; git commit -qm $text; done";
    let commit = repo.runner().run(repo.steps(&[script])).await.unwrap().remove(0).unwrap().commit;
    assert!(repo.git(&format!("cat-file -p {commit}^:a.bin")).starts_with("version "));
    let read = |commit: &str| repo.git(&format!("cat-file --filters {commit}:a.bin"));
    assert_eq!([read(&format!("{commit}^")), read(&commit)], ["draft", "final"]);
}

#[tokio::test]
async fn output_that_git_ignores_is_kept_and_named() {
    let repo = Repo::new();
    let runner = repo.runner();
    runner.run(repo.steps(&["echo found > report.log"])).id("r").await.unwrap();
    assert!(logs(&runner, "r").await.contains("is left: git ignores its output, report.log"));
    assert_eq!(repo.sh("cat ../trees/*/*/report.log"), "found");
}

#[tokio::test]
async fn a_folder_at_a_worktrees_path_is_left_alone() {
    let repo = Repo::new();
    let (runner, steps) = (repo.runner(), [r#"pwd >> "$OUT/places"; test -e "$OUT/mended""#]);
    runner.run(repo.steps(&steps)).id("r").await.unwrap();
    // The last number is that of the attempt at the run, which is one of these.
    let first = repo.sh("cat ../places");
    let taken = Vec::from_iter(
        (2..200).map(|epoch| format!("{}{epoch}", first.strip_suffix('1').unwrap())),
    );
    for path in &taken {
        fs::create_dir_all(path).unwrap();
        fs::write(format!("{path}/draft"), "mine").unwrap();
    }
    repo.sh("touch ../mended");
    runner.resume("r").await.unwrap();
    assert!(taken.contains(&repo.sh("tail -1 ../places").strip_suffix("-2").unwrap().to_owned()));
    assert!(
        taken.iter().all(|path| fs::read_to_string(format!("{path}/draft")).unwrap() == "mine")
    );
}
