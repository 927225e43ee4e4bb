//! Worktrees that build: `setup`, `copy`, submodules and git-lfs.

use super::*;

const INSTALL: &str =
    r#"setup = ['cat needs >> "$OUT/setup.log"; mkdir deps; cp needs deps; pwd > deps/home']"#;

#[test]
fn one_setup_serves_every_worktree_until_what_it_reads_changes() {
    let shop = Shop::strict();
    shop.commit("echo first > needs; echo .env.test > .gitignore; echo MODE=test > .env.test");
    shop.describe(&format!("{INSTALL}\ncopy = ['.env.test']"));
    let ready =
        r#"cmp needs deps/needs && test "$(cat deps/home)" = "$(pwd)" && test -s .env.test"#;
    let rest = format!("verify = [{}]\nwritable = ['src/**', 'needs']\nattempts = 1", json!(ready));
    let work = |n| task(&format!("t{n}"), "one", &format!("{ready} && echo > src/{n}"), &rest);
    let mut tasks = Vec::from_iter((0..16).map(work));
    tasks.push(format!("[integration]\nverify = [{}]", json!(format!("cd one; {ready}"))));
    shop.supervise(&tasks).exits(0);
    assert_eq!(shop.0.log("out/setup"), ["first"]);
    assert_eq!(shop.tasks()[3]["work"]["files"], json!(["src/3"]));

    shop.0.write("tasks.toml", task("t", "one", "echo second > needs", &rest));
    shop.line("supervise tasks.toml").exits(0);
    assert_eq!(shop.0.log("out/setup"), ["first", "first", "second"]);
    assert_eq!(shop.sh("find home/.local/state/workflow/worktrees -mindepth 1"), "");
}

#[test]
fn a_setup_serves_new_files_that_it_does_not_look_for_and_outlasts_a_gate() {
    let shop = Shop::strict();
    shop.commit("echo first > needs");
    shop.describe(INSTALL);
    let rest = "verify = ['test -d deps']\nwritable = ['new']\npublish.merge = 'main'";
    shop.supervise(&[task("t", "one", "echo > new", rest)]).exits(3);
    shop.commit("echo > notes");
    shop.approve().exits(0).says("verify the merge");
    assert_eq!(shop.0.log("out/setup"), ["first"]);
}

#[test]
fn a_base_that_cannot_be_set_up_costs_nothing_and_a_worker_that_breaks_it_is_told() {
    let shop = Shop::strict();
    shop.describe("setup = ['cat keep \"$OUT/registry\"']");
    let script = "case $WORKFLOW_ATTEMPT in 1) rm keep;; *) echo again > keep;; esac";
    shop.supervise(&[task("t", "one", script, "verify = ['true']\nwritable = ['keep']")])
        .exits(1)
        .says("the setup command");
    assert!(shop.0.log("out/calls").is_empty());
    shop.0.write("out/registry", "");
    shop.line("resume r").exits(0);
    assert!(shop.read("out/t2").contains("keep: No such file"));
    assert_eq!(shop.0.log("out/calls"), ["t1", "t2"]);
}

#[test]
fn only_what_is_in_the_checkout_can_be_copied() {
    for (copy, why) in [("../two/keep", "not a path within"), (".env.gone", "which is not in")] {
        let shop = Shop::strict();
        shop.describe(&format!("copy = ['{copy}']"));
        shop.supervise(&[task("t", "one", GOOD, VERIFY)]).exits(1).says(why);
    }
}

#[test]
fn a_worker_may_be_an_untracked_file_of_the_checkout() {
    let shop = Shop::strict();
    shop.0.write("one/my worker", format!("#!/bin/sh\n{GOOD}"));
    shop.sh("chmod +x one/my*; ln -s one link");
    let worker = "worker.command = ['link/my worker']\nwritable = ['src']";
    shop.supervise(&[format!("[[task]]\nid = 't'\nrepo = 'one'\ngoal = 'Do'\n{worker}\n{VERIFY}")])
        .exits(0);
}

#[test]
#[ignore = "needs npm"]
fn npm_test_passes_in_a_fresh_worktree() {
    let shop = Shop::strict();
    shop.commit(
        r#"mkdir dep; echo '{"name": "dep", "version": "1.0.0"}' > dep/package.json
        echo 'module.exports = 2' > dep/index.js; npm pack --silent ./dep; rm -r dep
        echo node_modules > .gitignore
        echo '{"name": "one", "scripts": {"test": "node src/test.js"}}' > package.json
        npm install --silent --offline ./dep-1.0.0.tgz"#,
    );
    shop.describe("setup = ['npm ci --offline']\nverify = ['npm test']");
    let script = r#"echo 'require("assert").equal(require("dep"), 2)' > src/test.js; npm test"#;
    shop.supervise(&[task("t", "one", script, "attempts = 1")]).exits(0);
}

#[test]
#[ignore = "needs Python"]
fn an_editable_install_does_not_lead_a_check_to_the_checkout() {
    let shop = Shop::strict();
    shop.commit("echo 'OK = True' > src/pkg.py; printf '.venv\n__pycache__' > .gitignore");
    // What `pip install -e` writes.
    shop.sh(r#"python3 -m venv --without-pip venv; echo "$PWD/one/src" > "$(echo venv/lib/*/site-packages)/pkg.pth""#);
    let check = r#""$OUT/../venv/bin/python" -c 'import pkg; assert pkg.OK'"#;
    let rest = format!("verify = [{}]\nattempts = 1", json!(check));
    let own = check.replace("pkg.OK", "pkg.NEW");
    shop.supervise(&[
        task("breaks", "one", "echo 'OK = False' > src/pkg.py", &rest),
        task("keeps", "one", &format!("echo 'OK = 1; NEW = 1' > src/pkg.py; {own}"), &rest),
    ])
    .exits(1);
    assert_eq!(column(&shop.tasks(), "failure"), json!(["implementation", null]));
}

#[test]
#[ignore = "needs git-lfs"]
fn a_pushed_branch_with_a_large_file_can_be_cloned() {
    let shop = Shop::strict();
    shop.commit("git lfs install; git lfs track '*.bin'; echo old > src/old.bin");
    shop.sh(r#"git init -q --bare remote; git -C one remote add origin "file://$PWD/remote""#);
    let rest =
        "verify = ['grep -qx oldnew src/new.bin']\npublish = { push = 'origin', branch = 'next' }";
    let script = "echo $(cat src/old.bin)new > src/new.bin; git add -A; git commit -qm large";
    shop.0.write("tasks.toml", task("t", "one", script, rest));
    shop.line("supervise tasks.toml --id r --delegate-g2").exits(0);
    let cloned = shop.sh(r#"git clone -q -b next "file://$PWD/remote" copy; cat copy/src/*.bin"#);
    assert_eq!(cloned, "oldnew\nold");
    assert!(shop.sh("git -C copy show HEAD:src/new.bin").starts_with("version "));
}

#[test]
fn submodules_are_there_and_a_merged_task_of_two_attempts_is_pruned() {
    let shop = Shop::strict();
    shop.commit("git -c protocol.file.allow=always submodule -q add ../two lib");
    let script = "git submodule update --init; cat lib/keep >> src/b";
    let rest = "verify = ['cat lib/keep lib/keep | cmp - src/b']\npublish.merge = 'main'";
    shop.0.write("tasks.toml", task("t", "one", script, rest));
    shop.line("supervise tasks.toml --id r --delegate-g2").exits(0);
    assert_eq!(shop.tasks()[0]["attempts"], 2);
    assert_eq!(shop.sh("git -C one worktree list").lines().count(), 1);
    assert_eq!(shop.sh("git -C one log -1 --format='%s by %an'"), "Do t by Kim");
    shop.line("prune --yes").exits(0);
    assert_eq!(shop.sh("git -C one for-each-ref refs/workflow"), "");
}
