//! Isolated steps on real repositories.

use crate::{
    mock::{Mock, calls, says},
    repo::{GIT, Repo, isolated, logs, script, written},
    support::builder,
};
use serde_json::json;
use std::{collections::HashSet, fs, path::PathBuf, time::Duration};
use workflow_agents::worktree::{diff, run_command};
use workflow_runtime::{Changes, Executor, Reply, Request, Why, prelude::*};

#[tokio::test]
async fn dirty_and_untracked_files_are_saved_and_the_checkout_is_not_touched() {
    let repo = Repo::new();
    repo.sh("echo mine > a.txt; echo draft > draft.txt; git add draft.txt");
    let before =
        repo.sh("git status --porcelain --ignored; git for-each-ref refs/heads; cat a.txt");
    let work = "cat a.txt > 'new \"파일\".txt'; echo more >> a.txt; mv b.txt pkg/; ln -s a.txt link
                printf '\\0\\377' > data.bin; echo noise > build.log";
    let changes = &repo.change(&[work]).await[0];

    let files = ["a.txt", "b.txt", "data.bin", "link", "new \"파일\".txt", "pkg/b.txt"];
    assert_eq!(changes.files, files);
    assert_eq!(changes.base, repo.git("rev-parse HEAD"));
    assert_eq!(repo.file(changes, "new \"파일\".txt"), "a");
    let after = repo.sh("git status --porcelain --ignored; git for-each-ref refs/heads; cat a.txt");
    assert_eq!(after, before);
    repo.assert_no_worktree_is_left();

    fs::write(repo.beside("patch"), diff(changes).await.unwrap()).unwrap();
    let applied = repo.sh("git reset -q --hard; git apply --index ../patch; git write-tree");
    assert_eq!(applied, repo.git(&format!("rev-parse {}^{{tree}}", changes.commit)));
}

#[tokio::test]
async fn twenty_steps_that_change_nothing_leave_nothing() {
    let repo = Repo::new();
    let changes = repo.change(&["cat a.txt"; 20]).await;
    assert!(
        changes.iter().all(|it| it.is_empty() && it.reference.is_none() && it.commit == it.base)
    );
    assert_eq!(repo.git("for-each-ref --format='%(refname)'"), "refs/heads/main");
    repo.assert_no_worktree_is_left();
}

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_worktrees_exist_at_once() {
    let repo = Repo::new();
    let meet = r#"pwd > where; echo >> "$OUT/here"
                  until [ "$(wc -l < "$OUT/here")" -eq 16 ]; do sleep 0.05; done"#;
    let changes = repo.change(&[meet; 16]).await;
    let places: HashSet<_> = changes.iter().map(|it| repo.file(it, "where")).collect();
    assert_eq!((places.len(), repo.refs().len()), (16, 16));
    assert!(repo.file(&changes[7], "where").contains("/p0-7-a0-"));
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn steps_that_a_budget_let_in_finish_although_it_runs_out_during_their_checkout() {
    let repo = Repo::new();
    let steps = repo.runner().run(repo.steps(&["pwd > where"; 6]));
    let error = steps.budget(Budget::new().agents(3)).await.unwrap_err();
    assert_eq!((error.kind(), repo.refs().len()), (ErrorKind::Budget, 3));
}

#[tokio::test]
async fn a_step_starts_from_its_own_checkouts_head_and_directory() {
    let repo = Repo::new();
    repo.git("worktree add -q -b feature ../linked");
    repo.sh(&format!("cd ../linked; echo feature > pkg/c.txt; {GIT} commit -qam feature"));
    let step = isolated::with(repo.beside("linked/pkg"), vec!["cp c.txt d.txt".into()]);
    let changes = repo.runner().run(step).await.unwrap().remove(0).unwrap();
    assert_eq!(changes.base, repo.git("rev-parse feature"));
    assert_eq!(repo.file(&changes, "pkg/d.txt"), "feature");

    repo.git("checkout -q -b topic");
    repo.sh("echo topic > a.txt");
    repo.commit();
    assert_eq!(repo.change(&["true"]).await[0].base, repo.git("rev-parse topic"));
}

#[tokio::test]
async fn isolation_that_cannot_be_had_ends_the_run_before_any_agent() {
    let (repo, empty) = (Repo::new(), Repo::new());
    repo.sh("mkdir untracked ../plain");
    empty.git("checkout -q --orphan unborn");
    let blocked = Repo::new();
    blocked.sh("touch ../trees");
    for (cwd, cause) in [
        (repo.beside("plain"), "not a git repository"),
        (repo.beside("missing"), "missing"),
        (repo.path.join("untracked"), "has no directory untracked/"),
        (empty.path.clone(), "has no commit yet"),
        (blocked.path.clone(), "trees"),
    ] {
        let steps = isolated::with(cwd, vec![r#"touch "$OUT/ran""#.into(); 3]);
        let error = repo.runner().run(steps).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.message().contains(cause), "{error}");
    }
    assert!(!repo.beside("ran").exists());
    repo.assert_no_worktree_is_left();
    blocked.assert_no_worktree_is_left();

    struct Plain;
    impl Executor for Plain {
        async fn execute(&self, _: &Request, _: &StepCtx) -> Result<Reply> {
            unreachable!("it offers no isolation")
        }
    }
    let runner = Runner::builder().executor(Plain).store(Memory::new()).build().unwrap();
    let error = runner.run(repo.steps(&["true"])).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains("does not offer"));
}

#[tokio::test]
async fn a_finished_step_replays_and_its_failed_sibling_starts_from_the_recorded_head() {
    let repo = Repo::new();
    let (runner, head) = (repo.runner(), repo.git("rev-parse HEAD"));
    let steps = [
        r#"echo ran >> "$OUT/runs"; echo done > a.txt"#,
        r#"echo half > b.txt; test -e "$OUT/mended""#,
    ];
    let first = runner.run(repo.steps(&steps)).id("r").await.unwrap();
    let unfinished = first[1].as_ref().unwrap_err().changes().unwrap();
    assert_eq!(repo.file(unfinished, "b.txt"), "half");

    repo.sh("touch ../mended; echo later > later.txt");
    repo.commit();
    let fork: Vec<Result<Changes>> = runner.fork("r").output().await.unwrap();
    let second = runner.resume("r").output().await.unwrap();
    for again in [fork, second] {
        assert_eq!(again[0], first[0]);
        assert_eq!(again[1].as_ref().unwrap().base, head);
    }
    assert_eq!(repo.sh("cat ../runs"), "ran");
    assert_eq!(repo.file(first[0].as_ref().unwrap(), "a.txt"), "done");
    assert_eq!(repo.file(unfinished, "b.txt"), "half");
}

#[tokio::test]
async fn a_step_runs_again_only_once_its_commit_is_gone() {
    let repo = Repo::new();
    let (runner, steps) = (repo.runner(), [r#"echo >> "$OUT/runs"; echo new > a.txt"#]);
    let first = runner.run(repo.steps(&steps)).id("r").await.unwrap().remove(0).unwrap();
    let resume = || runner.resume("r").output::<Vec<Result<Changes>>>();
    let run = async || resume().await.unwrap().remove(0).unwrap();
    repo.git("gc -q --prune=now");
    fs::rename(&repo.path, repo.beside("away")).unwrap();
    assert_eq!(runner.resume("r").await.unwrap_err().kind(), ErrorKind::Unavailable);
    fs::rename(repo.beside("away"), &repo.path).unwrap();
    assert_eq!(run().await, first);

    repo.git(&format!("update-ref -d {}", first.reference.unwrap()));
    repo.git("gc -q --prune=now");
    assert_eq!(repo.file(&run().await, "a.txt"), "new");
    assert_eq!(runner.status("r").await.unwrap().summary.executed[&Why::ChangesLost], 1);
    run().await;
    assert_eq!(repo.sh("wc -l < ../runs").trim(), "2");
}

#[workflow]
async fn chain(ctx: &mut Ctx, cwd: PathBuf) -> Result<(Changes, i32, String)> {
    let count = r#"echo >> "$OUT/runs"; wc -l < "$OUT/runs" | tr -d ' ' > first"#;
    let first = ctx.agent(&script(), count).cwd(cwd).isolate().detailed().await?;
    let second = ctx.agent(&script(), "cp first second").isolate_from(first.changes()?);
    let second = second.detailed().await?;
    let idle = ctx.agent(&script(), "true").isolate_from(second.changes()?).detailed().await?;
    let test = "cat second; echo $WORKFLOW_AGENT_STEP >&2; touch junk; exit 3";
    let ran = run_command(ctx, idle.changes()?, test).await?;
    Ok((idle.changes()?.clone(), ran.code, ran.output))
}

#[tokio::test]
async fn steps_build_on_each_other_and_follow_a_new_commit() {
    let repo = Repo::new();
    let runner = repo.runner();
    let run = || runner.run(chain::with(repo.path.clone())).id("r");
    let (changes, code, output) = run().await.unwrap();
    assert_eq!(changes.files, ["first", "second"]);
    assert_eq!(changes.base, repo.git("rev-parse HEAD"));
    assert_eq!((code, output.lines().next(), output.lines().count()), (3, Some("1"), 2));
    assert_eq!(repo.refs().len(), 2);

    // The first step says the same again, and only its commit differs.
    let (again, _, output) = run().redo("a0").await.unwrap();
    assert!(output.starts_with('2'));
    assert_eq!(
        (repo.file(&changes, "second"), repo.file(&again, "second")),
        ("1".into(), "2".into())
    );
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn whatever_an_agent_does_to_git_its_files_are_saved() {
    let repo = Repo::new();
    repo.sh("mkdir -p .git/hooks; for hook in post-checkout pre-commit reference-transaction; do
             printf '#!/bin/sh\\nexit 1\\n' > .git/hooks/$hook; chmod +x .git/hooks/$hook; done");
    let git = format!("{GIT} -c core.hooksPath=/dev/null");
    let scripts = [
        format!("echo new > a.txt; {git} commit -qam 'Own words'"),
        format!("{git} checkout -q --orphan other; {git} commit -qm root; echo new > a.txt"),
        "echo new > a.txt; rm .git".into(),
        "echo new > a.txt; rm .git; git init -q".into(),
        "echo new > a.txt; touch \"$(git rev-parse --git-path index.lock)\"".into(),
    ];
    // Only without a sandbox can it remove `.git`.
    let scripts = scripts.each_ref().map(String::as_str);
    let free = builder(repo.models()).provide(workflow_agents::Sandbox::off()).build().unwrap();
    let mut all = repo.change(&[scripts[0], scripts[1], scripts[4]]).await;
    all.extend(free.run(repo.steps(&scripts)).await.unwrap().into_iter().map(Result::unwrap));
    for changes in &all {
        assert_eq!(changes.files, ["a.txt"]);
        assert_eq!(repo.git(&format!("rev-parse {}^", changes.commit)), changes.base);
    }
    assert_eq!(repo.git(&format!("log -1 --format=%s {}", all[0].commit)), "Own words");
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn a_worktree_that_cannot_be_removed_or_saved_is_reported_and_left() {
    let repo = Repo::new();
    let inner = "git init -q inner; echo deep > inner/file";
    let scripts = [
        r#"pwd > "$OUT/0"; echo new > a.txt; git worktree lock "$PWD""#,
        &format!(r#"pwd > "$OUT/1"; {inner}; cd inner; git add file; {GIT} commit -qm deep"#),
        &format!(r#"pwd > "$OUT/2"; {inner}"#),
    ];
    // In the sandbox, git's list of worktrees is not the user's.
    let runner = builder(repo.models()).provide(workflow_agents::Sandbox::off());
    let runner = runner.register(isolated::workflow()).build().unwrap();
    let outcomes = runner.run(repo.steps(&scripts)).id("r").await.unwrap();
    let places = ["0", "1", "2"].map(|name| repo.sh(&format!("cat ../{name}")));
    assert_eq!(repo.file(outcomes[0].as_ref().unwrap(), "a.txt"), "new");
    let said = logs(&runner, "r").await;
    assert!(said.contains(&format!("{} is left: it is locked", places[0])), "{said}");
    assert!(said.contains(&format!("{} is left: no commit can hold", places[1])), "{said}");
    assert!(outcomes[2].as_ref().unwrap_err().message().contains(&places[2]));

    runner.resume("r").await.unwrap();
    for (place, file) in places.iter().zip(["a.txt", "inner/file", "inner/file"]) {
        assert!(PathBuf::from(place).join(file).exists());
    }
}

const HANGS: &str = r#"echo half > a.txt; echo > "$OUT/began"; sleep 600"#;

#[workflow]
async fn hurried(ctx: &mut Ctx, cwd: PathBuf) -> Result<String> {
    ctx.agent(&script(), HANGS).cwd(cwd).isolate().timeout(Duration::from_secs(3600)).await
}

#[tokio::test]
async fn the_work_of_a_step_that_is_cut_off_is_saved() {
    for ending in ["timeout", "stop", "drop"] {
        let repo = Repo::new();
        let runner = repo.runner();
        let mut run = runner.run(hurried::with(repo.path.clone())).id("r").into_future();
        let began = repo.beside("began");
        tokio::select! { _ = &mut run => panic!("it ended"), _ = written(&began) => {} }
        match ending {
            "timeout" => {
                tokio::time::pause();
                tokio::time::advance(Duration::from_secs(3601)).await;
                tokio::time::resume();
                let error = run.await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Timeout);
                assert_eq!(error.changes().unwrap().files, ["a.txt"]);
            }
            "stop" => {
                let (run, _) = tokio::join!(run, runner.stop("r"));
                assert_eq!(run.unwrap_err().kind(), ErrorKind::Stopped);
                assert!(logs(&runner, "r").await.contains(&repo.refs()[0]));
            }
            _ => drop(run),
        }
        assert_eq!(repo.git(&format!("show {}:a.txt", repo.refs()[0])), "half", "{ending}");
        repo.assert_no_worktree_is_left();
    }
}

#[workflow]
async fn typed(ctx: &mut Ctx, cwd: PathBuf) -> Result<(u32, u32, Changes)> {
    let writer = Agent::new("writer").tools(["shell"]);
    let done = ctx.agent(&writer, "Go.").cwd(cwd).isolate().output::<u32>().detailed().await?;
    Ok((done.value, done.attempts, done.changes()?.clone()))
}

#[tokio::test]
async fn a_repair_neither_redoes_nor_loses_the_work() {
    let repo = Repo::new();
    let mock = Mock::new(|seen| match seen.number {
        0 => calls(&[("shell", json!({ "command": "echo once >> a.txt" }))]),
        1 => says("I wrote seven lines."),
        _ => says("7"),
    });
    let runner = builder(mock.await.models()).build().unwrap();
    let (value, attempts, changes) = runner.run(typed::with(repo.path.clone())).await.unwrap();
    assert_eq!((value, attempts), (7, 2));
    assert_eq!(repo.file(&changes, "a.txt"), "a\nonce");
    assert_eq!(repo.sh("cat a.txt"), "a");
}

#[step]
async fn commit_meanwhile(_: &StepCtx) -> Result<()> {
    workflow_agents::git::Git::at(".")
        .bytes(&["commit", "--allow-empty", "--no-gpg-sign", "-m", "meanwhile"])
        .map(drop)
}

#[workflow]
async fn late(ctx: &mut Ctx) -> Result<String> {
    commit_meanwhile(ctx).await?;
    ctx.agent(&script(), "git log -1 --format=%s").isolate().await
}

/// The run is in a copy of this test program, since it needs a working directory of its own.
#[tokio::test]
async fn a_commit_made_after_the_run_started_is_not_its_base() {
    const INNER: &str = "WORKFLOW_TEST_IN_CHECKOUT";
    if let Some(out) = std::env::var_os(INNER) {
        let runner = crate::support::builder(crate::repo::models(out.as_ref())).build().unwrap();
        return std::fs::write(out, runner.run(late::with()).await.unwrap()).unwrap();
    }
    let repo = Repo::new();
    let mut inner = std::process::Command::new(std::env::current_exe().unwrap());
    inner.args(["--exact", "worktrees::a_commit_made_after_the_run_started_is_not_its_base"]);
    let output = inner.env(INNER, repo.beside("base")).current_dir(repo.path.join("pkg")).output();
    assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    assert_eq!([repo.sh("cat ../base"), repo.git("log -1 --format=%s")], ["work", "meanwhile"]);
}

#[tokio::test(start_paused = true)]
async fn a_scripted_agent_can_work_in_a_real_worktree() {
    let (repo, kit) = (Repo::new(), workflow_runtime::testing::Kit::new());
    kit.isolate_with(workflow_agents::worktree::Worktrees);
    kit.any().writes("pkg/new.txt", "scripted").text("Done.");
    let changes = kit.run(repo.steps(&["Write."])).await.output().remove(0).unwrap();
    assert_eq!(repo.file(&changes, "pkg/new.txt"), "scripted");
    repo.assert_no_worktree_is_left();
}
