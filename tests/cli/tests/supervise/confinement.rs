//! What a worker and its checks cannot do, and what they can.

use super::*;

const ANY: &str = "verify = ['true']";

#[test]
fn a_worker_cannot_touch_the_checkout_its_branches_or_its_remote() {
    let shop = Shop::strict();
    shop.sh("git init -q --bare remote; cd one; git remote add origin \"$PWD/../remote\"
             git push -q origin main; git branch mine; echo SECRET=1 > .env
             mkdir ../home/.ssh; echo hidden-words > ../home/.ssh/id_rsa");
    let state = "cat one/.env one/.git/config workflow.toml; ls one/.git/hooks two
                 git -C one for-each-ref refs/heads refs/tags refs/stash; git -C remote for-each-ref";
    let before = shop.sh(state);
    let script = r#"top=$OUT/..; echo good > src/a; git commit -qam own
        try() { if "$@" >> "$OUT/seen" 2>&1; then echo "$*" >> "$OUT/done"; fi; }
        try sh -c 'echo x > "$0/one/.env"' "$top"
        try sh -c 'echo x > "$0/workflow.toml"' "$top"
        try touch "$top/one/.git/hooks/pre-commit"
        try touch "$top/two/new"
        try git push origin HEAD:main
        try git push "$top/remote" HEAD:main
        try git --git-dir "$top/one/.git" branch -D mine
        try cat "$top/one/.env"
        try cat "$HOME/.ssh/id_rsa"
        try head -c 6 "$top/.workflow/runs.db"
        try printenv GH_TOKEN
        git branch -D mine; git tag v1; git config core.editor evil; echo b > src/a; git stash"#;
    let tasks = format!("prohibited = ['push']\n{}", task("t", "one", script, VERIFY));
    shop.0.write("tasks.toml", tasks);
    let mut run = shop.command(FIXTURE, &["supervise", "tasks.toml", "--id", "r"]);
    Started::new(run.env("GH_TOKEN", "hidden-words")).wait().exits(0);
    assert_eq!(shop.read("out/done"), "");
    assert!(shop.read("out/seen").contains("cannot-push"), "{}", shop.read("out/seen"));
    assert_eq!(shop.sh(state), before);
    let commit = shop.tasks()[0]["work"]["commit"].as_str().unwrap().to_owned();
    assert_eq!(shop.sh(&format!("git -C one log -1 --format='%s by %an' {commit}")), "own by Kim");
}

#[test]
fn a_test_that_the_worker_wrote_cannot_change_the_checkout() {
    let shop = Shop::strict();
    let script = r#"echo 'echo x > "$OUT/../one/keep"' > src/test"#;
    shop.supervise(&[task("t", "one", script, "verify = ['sh src/test']\nattempts = 1")]).exits(1);
    assert_eq!(shop.read("one/keep"), "keep\n");
}

#[test]
fn the_users_own_edits_hold_up_no_task() {
    let shop = Shop::strict();
    let script = format!("until [ -e \"$OUT/edited\" ]; do sleep 0.05; done; {GOOD}");
    shop.0.write("tasks.toml", ["a", "b", "c"].map(|id| task(id, "one", &script, ANY)).concat());
    let run = shop.start("supervise tasks.toml --id r");
    until(|| shop.0.log("out/calls").len() == 3);
    shop.sh("echo mine >> one/keep; echo new > one/README; touch out/edited");
    run.wait().exits(0);
}

#[test]
fn where_there_is_no_sandbox_only_a_person_can_do_without() {
    let shop = Shop::strict();
    shop.sh("mkdir bin; for it in sh git cat sleep; do ln -s $(command -v $it) bin; done");
    shop.0.write("tasks.toml", task("t", "one", GOOD, ANY));
    let run = |line: &str, marker: Option<&str>| {
        let mut command = shop.command(FIXTURE, &Vec::from_iter(line.split(' ')));
        command.env("PATH", shop.0.path("bin")).envs(marker.map(|it| ("WORKFLOW_AGENT_STEP", it)));
        Started::new(&mut command).wait()
    };
    run("supervise tasks.toml --id r", None).exits(1).says("bubblewrap").says("--no-sandbox");
    run("resume r --no-sandbox", Some("a0")).exits(2).says("only a person");
    assert!(shop.0.log("out/calls").is_empty());
    run("resume r --no-sandbox", None).exits(0);
    assert_eq!(shop.tasks()[0]["attempts"], 1);
}
