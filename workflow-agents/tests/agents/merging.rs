//! Merging a step's changes, and pruning them.

use crate::repo::Repo;
use workflow_agents::worktree::{ConflictWith, Merge, merge, merge_into, prune, unmerged};
use workflow_runtime::{Changes, prelude::*};

#[workflow]
async fn land(ctx: &mut Ctx, all: Vec<Changes>, branch: Option<String>) -> Result<Vec<Merge>> {
    let merges = parallel!(ctx, &all, async |ctx, changes| match &branch {
        Some(branch) => merge_into(ctx, changes, branch).await,
        None => merge(ctx, changes).await,
    });
    merges.await?.all()
}

async fn merged(repo: &Repo, all: &[Changes], branch: Option<&str>) -> Vec<Merge> {
    repo.runner().run(land::with(all.to_vec(), branch.map(Into::into))).await.unwrap()
}

fn conflicts(merge: &Merge) -> Vec<(&str, ConflictWith)> {
    merge.conflicts.iter().map(|it| (it.path.as_str(), it.with)).collect()
}

#[tokio::test]
async fn merges_at_once_all_land_and_merging_again_does_nothing() {
    let repo = Repo::new();
    let scripts: Vec<_> = (0..8).map(|number| format!("echo {number} > pkg/{number}")).collect();
    let mut scripts: Vec<_> = scripts.iter().map(String::as_str).collect();
    scripts.extend(["true", "rm b.txt; mkdir b.txt; echo inside > b.txt/file"]);
    let all = repo.change(&scripts).await;
    repo.sh("echo staged > a.txt; git add a.txt; echo unstaged > a.txt; echo mine > notes");
    let status = repo.git("status --porcelain");

    let merges = merged(&repo, &all, None).await;
    assert!(merges.iter().all(|it| it.is_merged() && it.branch.as_deref() == Some("main")));
    assert_eq!(merges[3].files, ["pkg/3"]);
    assert_eq!(repo.sh("cat pkg/? b.txt/file | tr -d '\\n'"), "01234567inside");
    assert_eq!(repo.git("status --porcelain"), status);
    assert_eq!(repo.sh("cat a.txt; git show :a.txt"), "unstaged\nstaged");

    let head = repo.git("rev-parse HEAD");
    let again = merged(&repo, &all, None).await;
    assert!(again.iter().all(|it| it.is_merged() && it.files.is_empty() && it.head == head));
}

#[tokio::test]
async fn a_merge_onto_what_the_user_has_not_committed_is_a_conflict() {
    for (step, user, path) in [
        ("echo new > a.txt", "echo mine > a.txt", "a.txt"),
        ("echo new > a.txt", "echo mine > a.txt; git add a.txt", "a.txt"),
        ("echo new > a.txt", "rm a.txt", "a.txt"),
        ("rm a.txt", "echo mine > a.txt", "a.txt"),
        ("echo new > 'n e w'", "echo mine > 'n e w'", "n e w"),
        ("echo new > x.log; git add -f x.log", "echo mine > x.log", "x.log"),
        ("mkdir d; echo new > d/f", "echo mine > d", "d/f"),
        ("echo new > d", "mkdir d; echo mine > d/f", "d"),
        ("rm -r pkg; echo new > pkg", "echo mine > pkg/f.log", "pkg"),
    ] {
        let repo = Repo::new();
        let changes = repo.change(&[&format!("echo too > b.txt; {step}")]).await;
        repo.sh(user);
        let state = "git rev-parse HEAD; git status --porcelain --ignored; git diff HEAD
                     find . -name .git -prune -o -type f -exec cksum {} + | sort";
        let before = repo.sh(state);
        let merge = merged(&repo, &changes, None).await.remove(0);
        assert_eq!(conflicts(&merge), [(path, ConflictWith::Uncommitted)], "{step} / {user}");
        assert_eq!(repo.sh(state), before);
    }
}

#[tokio::test]
async fn a_conflict_with_a_commit_leaves_no_merge_in_progress() {
    let repo = Repo::new();
    let changes = repo.change(&["echo theirs > a.txt; echo fine > b.txt"]).await;
    repo.sh("echo ours > a.txt");
    let head = repo.commit();
    let merge = merged(&repo, &changes, None).await.remove(0);
    assert_eq!(conflicts(&merge), [("a.txt", ConflictWith::Commit)]);
    assert_eq!((merge.head, repo.git("status --porcelain")), (head, String::new()));
    assert!(!repo.path.join(".git/MERGE_HEAD").exists());
}

#[tokio::test]
async fn a_merge_into_another_branch_touches_no_file() {
    let repo = Repo::new();
    let all = repo.change(&["echo 1 > a.txt", "echo 2 > b.txt"]).await;
    assert!(merged(&repo, &all, Some("result")).await.iter().all(Merge::is_merged));
    assert_eq!(repo.sh("git show result:a.txt result:b.txt; cat a.txt b.txt"), "1\n2\na\nb");

    // A branch that is checked out must not move away from under its files.
    repo.git("worktree add -q -b open ../open");
    merged(&repo, &all, Some("open")).await;
    assert_eq!(repo.sh("cd ../open; git status --porcelain; cat a.txt b.txt"), "1\n2");

    for branch in ["--force", "a..b", ""] {
        let error = repo.runner().run(land::with(all.clone(), Some(branch.into()))).await;
        assert!(error.unwrap_err().message().contains("cannot be the name of a branch"));
    }
}

#[tokio::test]
async fn a_merge_does_not_carry_one_branch_into_another() {
    let repo = Repo::new();
    repo.sh("git checkout -q -b feature; echo private > private");
    repo.commit();
    let all = repo.change(&["echo 1 > a.txt"]).await;
    repo.git("checkout -q main");
    let error = repo.runner().run(land::with(all, None)).await.unwrap_err();
    assert!(error.message().starts_with("main does not contain"), "{error}");
    assert!(!repo.path.join("private").exists());
}

#[tokio::test]
async fn refs_are_pruned_only_once_all_of_a_runs_work_is_merged() {
    let repo = Repo::new();
    let runner = repo.runner();
    let steps = repo.steps(&["echo 1 > a.txt", "echo 2 > b.txt"]);
    let all = runner.run(steps).id("pr/7: é").await.unwrap();
    let all: Vec<_> = all.into_iter().map(Result::unwrap).collect();
    runner.fork("pr/7: é").id("fork").await.unwrap();
    let other = runner.run(repo.steps(&["echo 3 > c.txt"])).id("pr 7").await.unwrap().remove(0);

    merged(&repo, &all[..1], None).await;
    let left = prune(&runner, "pr/7: é").await.unwrap();
    assert_eq!(
        Vec::from_iter(left.iter().map(|it| &it.location)),
        [all[1].reference.as_ref().unwrap()]
    );
    assert_eq!(unmerged(&runner, "pr/7: é").await.unwrap(), left);
    assert_eq!(prune(&runner, "fork").await.unwrap(), []);
    assert_eq!(repo.refs().len(), 3);

    merged(&repo, &all[1..], Some("kept")).await;
    assert_eq!(prune(&runner, "pr/7: é").await.unwrap(), []);
    assert_eq!(repo.refs(), [other.unwrap().reference.unwrap()]);
}
