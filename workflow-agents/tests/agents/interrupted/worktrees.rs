//! The worktrees that are kept for steps to go on in.

use super::*;
use serde_json::json;
use workflow_agents::worktree;
use workflow_runtime::RunFilter;

fn input(job: &Job) -> String {
    json!({ "job": job }).to_string()
}

#[tokio::test]
async fn a_lost_worktree_is_made_from_the_saved_work_and_the_agent_is_told() {
    for is_saved in [true, false] {
        let (work, look) = (format!("{WORK}; fail 429"), format!("{LOOK}; turn true; fail 429"));
        let (repo, runner) = fake(&[&work, "fail 429", &look, "answer done"]);
        rate_limited(&repo, &runner, coder()).await;
        fs::remove_dir_all(noted(&repo, "cwd-1")).unwrap();
        if !is_saved {
            repo.git(&format!("update-ref -d {}", repo.refs()[0]));
        }
        for _ in 0..2 {
            assert_eq!(runner.resume("r").await.unwrap_err().kind(), ErrorKind::Quota);
        }
        let changes: Changes = runner.resume("r").output().await.unwrap();

        // It is told until a model has had a turn.
        let words = if is_saved { "the work that was saved" } else { "none of your edits" };
        let told = [2, 3, 4].map(|start| noted(&repo, &format!("said-{start}")).contains(words));
        assert_eq!(told, [true, true, false]);
        assert!(logs(&runner, "r").await.contains("does not have its earlier worktree"));
        assert_eq!(noted(&repo, "status"), if is_saved { "M  b.txt\nA  new.txt" } else { "" });
        assert_eq!(changes.files.len(), if is_saved { 3 } else { 0 });
        assert_eq!(repo.refs().len(), usize::from(is_saved));
        repo.assert_no_worktree_is_left();
    }
}

#[tokio::test]
async fn finished_work_outlives_a_kill_before_its_result_is_stored() {
    for after in ["write-tree", "update-ref", "diff", "worktree remove"] {
        let again = "turn 'echo last > last.txt'; answer done";
        let (repo, runner) = fake(&[&format!("{WORK}; answer done"), again]);
        let git = format!(
            "#!/bin/sh\n{} \"$@\"; code=$?\n\
             case \" $* \" in *' {after}'*) kill -9 $PPID;; esac; exit $code",
            repo.sh("command -v git")
        );
        fs::create_dir(repo.beside("bin")).unwrap();
        fs::write(repo.beside("git"), git).unwrap();
        repo.sh("install ../git ../bin");
        let path = format!("{}:{}", repo.beside("bin").display(), std::env::var("PATH").unwrap());
        assert_eq!(victim(&repo).env("PATH", path).status().unwrap().code(), None, "{after}");

        let changes: Changes = runner.resume("r").output().await.unwrap();
        assert_eq!(changes.files, ["a.txt", "b.txt", "last.txt", "new.txt"], "{after}");
        assert_eq!(repo.refs(), [changes.reference.unwrap()], "{after}");
        repo.assert_no_worktree_is_left();
    }
}

#[tokio::test]
async fn a_fork_starts_from_its_parents_work_and_leaves_its_session_and_files_alone() {
    let hang = r#"hang() { echo > "$OUT/hangs"; sleep 600; }"#;
    let (repo, runner) = fake(&[
        &format!("{hang}; {WORK}; turn hang"),
        "turn 'echo fork > fork.txt'; answer done",
        &format!("{LOOK}; answer done"),
    ]);
    kill(&repo, &runner).await;
    let fork: Changes = runner.fork("r").budget(Budget::new()).output().await.unwrap();
    assert_eq!(fork.files, ["a.txt", "b.txt", "fork.txt", "new.txt"]);
    let said = noted(&repo, "said-2");
    assert!(
        said.contains("that session is gone") && said.contains(&noted(&repo, "cwd-2")),
        "{said}"
    );
    assert!(!noted(&repo, "args-2").contains("--resume"));

    let parent: Changes = runner.resume("r").output().await.unwrap();
    assert_eq!((parent.files.len(), noted(&repo, "status")), (3, AS_IT_WAS.into()));
    assert!(noted(&repo, "args-3").contains("--resume=s1"));
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn a_worktree_that_nothing_can_go_on_in_is_saved_and_removed() {
    for ending in ["prune", "delete", "redo", "new goal"] {
        let (repo, runner) = fake(&[&format!("{WORK}; fail 429"), &format!("{LOOK}; answer done")]);
        rate_limited(&repo, &runner, coder()).await;
        assert!(Path::new(&noted(&repo, "cwd-1")).join("out.log").exists());
        let unmerged = worktree::unmerged(&runner, "r").await.unwrap();
        assert_eq!(unmerged.len(), 1);

        let (resume, job) = (runner.resume("r"), job(&repo.path, coder()));
        match ending {
            "prune" => assert_eq!(worktree::prune(&runner, "r").await.unwrap(), unmerged),
            "delete" => {
                let runs = runner.list(RunFilter::new()).await.unwrap();
                assert_eq!(runner.delete(&runs).await.unwrap().len(), 1);
            }
            _ => {
                let resume = match ending {
                    "redo" => resume.redo("a0"),
                    _ => resume.input_json(input(&Job { goal: "other".into(), ..job })),
                };
                resume.await.unwrap();
                assert_eq!(noted(&repo, "status"), "", "{ending}");
                assert!(!noted(&repo, "said-2").contains("interrupted"), "{ending}");
            }
        }
        repo.assert_no_worktree_is_left();
        assert_eq!(repo.git(&format!("show {}:new.txt", unmerged[0].location)), "new", "{ending}");
    }
}

#[workflow]
async fn handled(ctx: &mut Ctx, job: Job, is_final: bool) -> Result<()> {
    work(ctx, job).await.unwrap_err();
    if is_final {
        ctx.emit("given up").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_completed_run_keeps_only_the_worktrees_of_failures_that_can_be_retried() {
    for is_final in [false, true] {
        let (repo, runner) = fake(&[&format!("{WORK}; fail 500")]);
        runner.run(handled::with(job(&repo.path, coder()), is_final)).await.unwrap();
        assert_eq!(Path::new(&noted(&repo, "cwd-1")).exists(), !is_final);
        assert_eq!(repo.git(&format!("show {}:new.txt", repo.refs()[0])), "new");
    }
}

#[tokio::test]
async fn an_edit_that_is_taken_back_finds_the_worktree_as_it_was() {
    let (repo, runner) =
        fake(&[&format!("{WORK}; fail 429"), "fail 429", &format!("{LOOK}; answer done")]);
    rate_limited(&repo, &runner, coder()).await;
    let job = job(&repo.path, coder());
    let edited = input(&Job { goal: "other".into(), ..job.clone() });
    runner.resume("r").input_json(edited).await.unwrap_err();
    runner.resume("r").input_json(input(&job)).await.unwrap();
    assert_eq!(noted(&repo, "status"), AS_IT_WAS);
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn an_answer_whose_edits_are_lost_is_not_merely_repaired() {
    let work = format!("{WORK}; answer seven");
    let (repo, runner) = fake(&[&work, "fail 429", "turn 'echo again > new.txt'; answer 7"]);
    let run = || runner.run(one::with(job(&repo.path, coder()).output::<u8>())).id("r");
    assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Quota);
    fs::remove_dir_all(noted(&repo, "cwd-1")).unwrap();
    repo.git(&format!("update-ref -d {}", repo.refs()[0]));
    assert_eq!(run().await.unwrap().value, 7);
    let (args, said) = (noted(&repo, "args-3"), noted(&repo, "said-3"));
    assert!(args.contains("--resume=s1") && args.contains("Bash"), "{args}");
    assert!(said.contains("none of your edits"), "{said}");
}

#[tokio::test]
async fn a_worktree_follows_its_repository() {
    let (repo, runner) = fake(&[&format!("{WORK}; fail 429"), &format!("{LOOK}; answer done")]);
    rate_limited(&repo, &runner, coder()).await;
    let moved = repo.beside("moved");
    fs::rename(&repo.path, &moved).unwrap();
    workflow_agents::git::Moves::new([&repo.path], &moved).install();
    let changes: Changes = runner.resume("r").output().await.unwrap();
    assert_eq!((changes.files.len(), noted(&repo, "status")), (3, AS_IT_WAS.into()));
    fs::rename(&moved, &repo.path).unwrap();
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn a_killed_agents_commits_outlast_its_deleted_worktree() {
    let hang = r#"hang() { echo > "$OUT/hangs"; sleep 600; }"#;
    let (repo, runner) = fake(&[&format!("{hang}; {WORK}; turn hang"), "answer done"]);
    kill(&repo, &runner).await;
    fs::remove_dir_all(noted(&repo, "cwd-1")).unwrap();
    let changes: Changes = runner.resume("r").output().await.unwrap();
    assert_eq!(changes.files, ["a.txt"]);
    assert!(noted(&repo, "said-2").contains("the work that was saved"));
    repo.assert_no_worktree_is_left();
}
