//! A person's review, and merges into a branch that moves.

use super::*;

const MERGE: &str = "verify = ['sh test']\npublish.merge = 'main'";

fn shop() -> Shop {
    let shop = Shop::strict();
    shop.commit("echo true > test");
    shop
}

fn approve_all(shop: &Shop) -> Ended {
    shop.line("approve r --all").exits(0);
    shop.line("resume r")
}

fn assert_all_is_pruned(shop: &Shop) {
    shop.line("prune --yes").exits(0);
    assert_eq!(shop.sh("git -C one for-each-ref refs/workflow"), "");
}

#[test]
fn what_is_merged_has_passed_on_the_branch_as_it_then_is() {
    let shop = shop();
    let script = "if [ -e src/rule ]; then echo fine > src/b; else echo bad > src/b; fi";
    shop.supervise(&[task("t", "one", script, MERGE)]).exits(3);
    shop.commit("echo > src/rule; echo '! grep -r bad src' > test");
    let before = shop.sh("git -C one rev-parse main");
    shop.approve().exits(3);
    assert_eq!(shop.sh("git -C one rev-parse main"), before);
    assert!(
        shop.read("out/t2").contains("together with what is new on main, `sh test` exited with 1")
    );
    shop.approve().exits(0);
    assert_eq!(
        shop.sh("cd one; sh test; cat src/b; git rev-parse main^"),
        format!("fine\n{before}")
    );
    assert_all_is_pruned(&shop);
}

#[test]
fn a_branch_that_moves_during_the_check_is_checked_again() {
    let shop = shop();
    shop.supervise(&[task("t", "one", GOOD, MERGE)]).exits(3);
    shop.commit(
        r#"echo 'ls src >> "$OUT/saw.log"; until [ -e "$OUT/go" ]; do sleep 0.05; done' > test"#,
    );
    shop.line("approve r").exits(0);
    let run = shop.start("resume r");
    until(|| !shop.0.log("out/saw").is_empty());
    shop.commit("echo > src/late");
    shop.0.write("out/go", "");
    run.wait().exits(0);
    assert_eq!(shop.0.log("out/saw"), ["a", "a", "late"]);
    assert_eq!(
        shop.sh("cd one; cat src/a; git log -1 --format='%s by %an'"),
        "good\nMerge: Do t by Kim"
    );
    assert_all_is_pruned(&shop);
}

#[test]
fn a_conflict_goes_back_to_the_worker() {
    let shop = shop();
    // Its first answer to the conflict leaves the markers in.
    let script = "case $WORKFLOW_ATTEMPT in 1) echo $WORKFLOW_TASK >> src/a;; 2) echo > src/other;; \
                  *) sed -i '/^[<=>]/d' src/a; rm src/other;; esac";
    shop.supervise(&["x", "y"].map(|id| task(id, "one", script, MERGE))).exits(3);
    approve_all(&shop).exits(3);
    shop.approve().exits(0);
    assert_eq!(shop.sh("sort one/src/a; git -C one log --format=%s | grep -c Do"), "a\nx\ny\n2");
    let briefs = ["x2", "y2", "x3", "y3"].map(|name| shop.read(&format!("out/{name}"))).concat();
    assert!(
        briefs.contains("conflicts with newer work in src/a")
            && briefs.contains("markers are left")
    );
    assert_all_is_pruned(&shop);
}

#[test]
fn requested_changes_reach_the_worker_and_what_builds_on_its_work() {
    let shop = shop();
    let script = "if grep -q 'kim asks for changes: rename' \"$OUT/a2\"; then mv src/old src/new; else echo 1 > src/old; fi";
    shop.supervise(&[
        task("a", "one", script, &format!("{MERGE}\nattempts = 1")),
        task("b", "one", "echo b > src/b", &format!("{MERGE}\nafter = ['a']")),
        "[integration]\nverify = ['echo $(ls one/src) >> \"$OUT/whole.log\"']".into(),
    ])
    .exits(3);
    shop.line("diff r a").exits(0).prints("+++ b/src/old");
    shop.line("request-changes r rename").exits(2).says("name one of");
    shop.line("request-changes r a").exits(2).says("say what is to change");
    shop.line("request-changes r a rename --by kim").exits(0);
    // The other gate is still open, and holds nothing up.
    let diff = shop.line("resume r").exits(3).hint("diff r p4/a");
    shop.0.paste(&diff).exits(0).prints("+++ b/src/new");
    approve_all(&shop).exits(3);
    shop.approve().exits(0);
    assert_eq!(shop.sh("ls one/src; git -C one log --format=%s -- src/old"), "a\nb\nnew");
    assert_eq!(shop.0.log("out/calls"), ["a1", "a2", "b1"]);
    assert!(shop.0.log("out/whole").contains(&"a b new".into()));
    assert_all_is_pruned(&shop);
}

#[test]
fn a_rejection_holds_up_only_related_tasks() {
    let shop = shop();
    let work = |id, rest| task(id, "one", "echo > src/$WORKFLOW_TASK", &format!("{MERGE}\n{rest}"));
    let waiting = shop.supervise(&[
        work("no", ""),
        work("named", ""),
        work("after", "after = ['no']"),
        work("yes", ""),
        work("half", ""),
        task("fails", "one", "true", "after = ['half']\nattempts = 1"),
    ]);
    let reject = waiting.exits(3).hint("reject r p1/no");
    shop.0.paste(&format!("{reject} --by kim --reason ugly")).exits(0);
    shop.line("reject r named").exits(0);
    approve_all(&shop).exits(1).says("after is not published: no is not");
    assert_eq!(shop.sh("ls one/src"), "a\nyes");
    let tasks = shop.tasks();
    assert_eq!([&tasks[0]["acceptance"], &tasks[0]["note"]], ["rejected", "rejected by kim: ugly"]);
    shop.line("resume r").exits(1);
    assert_eq!(shop.0.log("out/calls").len(), 6);
}

#[test]
fn the_diff_of_a_push_has_the_commits_beneath_the_work_that_would_go_with_it() {
    let shop = shop();
    shop.sh("git init -q --bare remote; cd one; git remote add origin ../remote; git push -q origin main");
    shop.commit("echo > draft");
    let push = format!("{VERIFY}\npublish = {{ push = 'origin', branch = 'next' }}");
    let diff = shop.supervise(&[task("t", "one", GOOD, &push)]).exits(3).hint("diff r p1/t");
    let patch = shop.0.paste(&diff).exits(0).out;
    let files = Vec::from_iter(patch.lines().filter_map(|line| line.strip_prefix("+++ b/")));
    assert_eq!(files, ["draft", "src/a"]);
}

#[test]
fn merge_takes_only_accepted_work_that_passes_with_what_is_there() {
    let shop = shop();
    let alone = "verify = ['test $(ls src | wc -l) -lt 4']\nattempts = 1";
    let work = |id| task(id, "one", "echo > src/$WORKFLOW_TASK", alone);
    let bad = task("bad", "one", "echo > src/bad", "verify = ['false']\nattempts = 1");
    shop.supervise(&[work("x"), work("y"), work("z"), bad]).exits(1);
    shop.0.write("patch", shop.line("diff r").exits(0).out);
    shop.sh("git -C one apply --check ../patch");
    Started::new(shop.command(FIXTURE, &["merge", "r"]).env("WORKFLOW_AGENT_STEP", "a0"))
        .wait()
        .exits(2);
    shop.line("merge r").exits(1).says("z is not merged: together with").says("it is not accepted");
    shop.line("merge r x").exits(0);
    shop.line("merge r nobody").exits(2);
    assert_eq!(shop.sh("ls one/src"), "a\nx\ny");
}

#[test]
fn a_reading_tasks_answer_reaches_the_report_and_its_dependents() {
    let shop = shop();
    shop.commit("git checkout -qb side; echo 'It is in the cache' > src/finding");
    shop.sh("git -C one checkout -q main");
    let look =
        task("look", "one", "cat src/finding", "writable = []\nverify = ['true']\nbase = 'side'");
    let report =
        shop.supervise(&[look, task("fix", "two", GOOD, &format!("{VERIFY}\nafter = ['look']"))]);
    assert_eq!(report.json()["tasks"][0]["answer"], "It is in the cache");
    assert!(shop.read("out/fix1").contains("# The answer of look\n\nIt is in the cache"));
}

/// The real `gh`, whose proxy is a stand-in for GitHub on loopback.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs gh"]
async fn a_pull_request_is_opened_once() {
    let created = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let (seen, pull) =
        (created.clone(), json!({ "id": "p", "url": "http://github.localhost/o/r/pull/1" }));
    let github = axum::Router::new().fallback(async move |body: String| {
        let request: Value = serde_json::from_str(&body).unwrap_or_default();
        let (query, mut seen) = (request["query"].as_str().unwrap_or_default(), seen.lock().unwrap());
        let data = if query.contains("createPullRequest") {
            seen.push(request["variables"]["input"].clone());
            json!({ "createPullRequest": { "pullRequest": pull } })
        } else if query.contains("pullRequests(") {
            json!({ "repository": { "pullRequests": { "nodes": vec![&pull; seen.len()] } } })
        } else {
            let main = json!({ "name": "main" });
            let repo = json!({ "id": "r", "name": "r", "owner": { "login": "o" }, "defaultBranchRef": main });
            json!({ "repository": repo })
        };
        ([("content-type", "application/json")], json!({ "data": data }).to_string())
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, github).into_future());

    let shop = shop();
    shop.sh(
        "git init -q --bare remote; cd one; git remote add origin http://github.localhost/o/r.git
             git remote set-url --push origin ../remote",
    );
    let publish = "publish = { pull_request = 'main', push = 'origin', branch = 'next' }";
    let run = |line: &str| {
        let mut command = shop.command(FIXTURE, &Vec::from_iter(line.split(' ')));
        command.envs([("HTTP_PROXY", &proxy), ("HTTPS_PROXY", &proxy)]);
        command.envs([
            ("GH_TOKEN", "dummy"),
            ("GH_NO_UPDATE_NOTIFIER", "1"),
            ("GH_TELEMETRY", "0"),
        ]);
        tokio::task::block_in_place(|| Started::new(&mut command).wait())
    };
    shop.0.write("tasks.toml", task("t", "one", GOOD, &format!("{VERIFY}\n{publish}")));
    run("supervise tasks.toml --id r --delegate-g2").exits(0).says("o/r/pull/1");
    shop.sh("git -C remote branch -D next");
    run("supervise tasks.toml --id again --delegate-g2").exits(0).says("o/r/pull/1");
    assert_eq!(shop.sh("git -C remote show next:src/a"), "good");
    let created = created.lock().unwrap();
    let asked = ["title", "baseRefName", "headRefName"].map(|field| created[0][field].clone());
    assert_eq!((created.len(), json!(asked)), (1, json!(["Do t", "main", "next"])));
}
