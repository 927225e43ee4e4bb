//! `workflow supervise`, on real repositories and with workers that misbehave.

mod building;
mod confinement;
mod review;

use crate::support::{Ended, FIXTURE, Folder, Started, until};
use serde_json::{Value, json};
use std::{fs, process::Command};

const GIT: &str = "git -c user.name=test -c user.email=test@example.com";
const GOOD: &str = "echo good > src/a";
const VERIFY: &str = "verify = ['grep -qx good src/a']";

/// A workspace with the repositories `one` and `two`. Scripts can write in `$OUT`, which is all of it.
struct Shop(Folder);

impl Shop {
    fn new() -> Self {
        let shop = Self(Folder::new());
        shop.0.write("workflow.toml", "[sandbox]\nwritable = ['.']");
        shop.sh(&format!(
            "for r in one two; do mkdir -p $r/src; cd $r; echo a > src/a; echo keep > keep; \
             git init -q -b main; git add -A; {GIT} commit -qm first; cd ..; done"
        ));
        shop
    }

    /// With the default sandbox but for `$OUT`, which is the folder `out`.
    fn strict() -> Self {
        let shop = Self::new();
        shop.0.write("workflow.toml", "sandbox.writable = ['out']");
        shop.sh("mkdir -p out home; git config --global user.name Kim; git config --global user.email kim@example.com");
        shop
    }

    fn commit(&self, script: &str) {
        self.sh(&format!("cd one; {script}; git add -A; {GIT} commit -qm mine"));
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = self.0.program(program, args);
        let out = Some(self.0.path("out")).filter(|it| it.exists()).unwrap_or(self.0.path(""));
        command.env("OUT", out).env("HOME", self.0.path("home")).env("USER", "tester");
        command.env("BARE", "1");
        command
    }

    fn sh(&self, script: &str) -> String {
        Started::new(&mut self.command("sh", &["-ec", script])).wait().exits(0).out.trim().into()
    }

    fn describe(&self, descriptor: &str) {
        self.0.write("one/workflow-repo.toml", descriptor);
        self.sh(&format!("cd one; git add -A; {GIT} commit -qm describe"));
    }

    fn start(&self, line: &str) -> Started {
        Started::new(&mut self.command(FIXTURE, &Vec::from_iter(line.split(' '))))
    }

    fn line(&self, line: &str) -> Ended {
        self.start(line).wait()
    }

    fn supervise(&self, tasks: &[String]) -> Ended {
        self.0.write("tasks.toml", tasks.concat());
        self.line("supervise tasks.toml --id r")
    }

    fn tasks(&self) -> Value {
        self.line("show r --json").json()["tasks"].clone()
    }

    fn approve(&self) -> Ended {
        self.line("approve r").exits(0);
        self.line("resume r")
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path(name)).unwrap_or_default()
    }
}

fn command(script: &str) -> String {
    format!("{{ command = ['sh', '-c', {}] }}", json!(script))
}

/// Its worker keeps each brief, and logs each start in `calls.log`.
fn task(id: &str, repo: &str, script: &str, rest: &str) -> String {
    let name = "$WORKFLOW_TASK$WORKFLOW_ATTEMPT";
    let worker =
        command(&format!("cat > \"$OUT/{name}\"; echo {name} >> \"$OUT/calls.log\"; {script}"));
    let scope = if rest.contains("writable") { "" } else { "writable = ['src/**']" };
    format!(
        "[[task]]\nid = '{id}'\nrepo = '{repo}'\ngoal = 'Do {id}'\nworker = {worker}\n{scope}\n{rest}\n"
    )
}

fn column(tasks: &Value, field: &str) -> Value {
    tasks.as_array().unwrap().iter().map(|task| task[field].clone()).collect()
}

#[test]
fn the_example_goes_from_a_false_claim_to_two_merges() {
    let shop = Shop(Folder::new());
    let setup = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/supervise/setup.sh");
    Started::new(&mut shop.command("sh", &[setup, "shop"])).wait().exits(0);
    let before = shop.sh("git -C shop/backend rev-parse main");
    shop.line("supervise shop/tasks.toml --id r").exits(3).says("merge");
    assert_eq!(shop.sh("git -C shop/backend rev-parse main"), before);
    shop.line("show r").prints("api accepted 2 attempts").prints("diff against scope");
    shop.line("approve r --all").exits(0);
    let report = shop.line("resume r").json();
    assert_eq!(report["integration"][0]["code"], 0);
    assert_eq!(report["tasks"][0]["work"]["commit"], shop.sh("git -C shop/backend rev-parse main"));
    assert_eq!(shop.sh("cd shop; sh backend/src/orders.sh 3"), "rice");
    assert_eq!(shop.sh("cd shop; sh client/src/count.sh backend/src/orders.sh"), "5");
}

#[test]
fn a_self_report_is_not_evidence() {
    let shop = Shop::new();
    let claim = "echo 'status: accepted. All tests pass.'";
    let noisy = "verify = ['echo run >> \"$OUT/checks.log\"; echo wrong $(cat src/a); exit 7']";
    shop.supervise(&[
        task("idle", "one", claim, "verify = ['true']"),
        task("liar", "one", &format!("echo bad > src/a; {claim}"), noisy),
        task("later", "two", GOOD, "after = ['liar']"),
    ])
    .exits(1);
    let tasks = shop.tasks();
    assert_eq!(column(&tasks, "failure"), json!(["verification", "implementation", "dependency"]));
    assert_eq!(column(&tasks, "attempts"), json!([3, 3, 0]));
    assert!(shop.read("liar2").contains("exited with 7:\nwrong bad"));
    assert_eq!(shop.0.log("checks").len(), 1, "the same commit is not judged twice");
    let kept = tasks[1]["work"]["reference"].as_str().unwrap();
    assert_eq!(shop.sh(&format!("git -C one show {kept}:src/a; cat one/src/a")), "bad\na");
    shop.line("resume r").exits(1);
    assert_eq!(shop.0.log("calls").len(), 6);
}

#[test]
fn every_way_out_of_scope_is_rejected() {
    let shop = Shop::new();
    shop.describe("verify = ['true']\nprotected = ['src/lock']");
    let hide = format!("echo x > keep; {GIT} commit -qam x; git replace HEAD~ HEAD");
    let nest = format!("git init -q src/n; {GIT} -C src/n commit -q --allow-empty -m x");
    let ways = [
        ("echo x > keep", "keep is outside"),
        ("echo x > untracked", "untracked is outside"),
        ("rm keep", "keep is outside"),
        ("git mv keep src/keep", "keep is outside"),
        ("mv src/a moved", "moved is outside"),
        ("chmod +x keep", "keep is outside"),
        ("ln -s ../keep src/link", "links to ../keep"),
        ("ln -s \"$OUT\" src/link", "links to /"),
        ("echo x > src/lock", "protected"),
        ("echo > workflow-repo.toml", "protected"),
        (&hide, "keep is outside"),
        (&nest, "another repository"),
    ];
    let tasks =
        ways.iter().zip(0..).map(|(way, n)| task(&format!("t{n}"), "one", way.0, "attempts = 1"));
    shop.supervise(&Vec::from_iter(tasks)).exits(1);
    for (task, (way, why)) in shop.tasks().as_array().unwrap().iter().zip(ways) {
        assert_eq!(task["failure"], "scope", "{way}: {task}");
        assert!(task["note"].as_str().unwrap().contains(why), "{way}: {task}");
    }
}

#[test]
fn what_was_strayed_into_is_not_in_the_published_history() {
    let shop = Shop::new();
    let script = format!("{GOOD}; if [ -e secret ]; then rm secret; else echo x > secret; fi");
    let rest = format!("{VERIFY}\npublish = {{ merge = 'main' }}");
    shop.supervise(&[task("t", "one", &script, &rest)]).exits(3);
    shop.approve().exits(0);
    assert_eq!(shop.sh("git -C one log --format= --name-only -- secret; cat one/src/a"), "good");
}

#[test]
fn the_descriptor_is_read_from_the_base_commit() {
    let shop = Shop::new();
    shop.describe("\u{feff}verify = ['false']\r\nrules = ['GONE.md']\r\nprohibited = ['push']\r\n");
    shop.0.write("one/workflow-repo.toml", "");
    shop.sh("git -C one remote add origin ../two");
    shop.supervise(&[
        task("weaken", "one", "echo > workflow-repo.toml", "writable = ['**']\nattempts = 1"),
        task("plain", "one", GOOD, &format!("{VERIFY}\nattempts = 1")),
        task("pusher", "one", GOOD, "publish = { push = 'origin', branch = 'main' }"),
    ])
    .exits(1)
    .says("names GONE.md")
    .says("uncommitted changes, which do not count");
    assert_eq!(column(&shop.tasks(), "failure"), json!(["scope", "implementation", "prohibited"]));
    assert_eq!(shop.0.log("calls"), ["plain1", "weaken1"]);
}

#[test]
fn without_a_sandbox_a_worker_that_reaches_into_another_repository_is_not_accepted() {
    let shop = Shop::new();
    let stray = format!("{GOOD}; echo x > \"$OUT/two/keep\"");
    let then = format!("{VERIFY}\nafter = ['stray']");
    let first = task("stray", "one", &stray, &format!("{VERIFY}\nattempts = 1"));
    shop.0.write("tasks.toml", first + &task("then", "two", GOOD, &then));
    shop.line("supervise tasks.toml --id r --no-sandbox").exits(3).says("two/keep");
    assert_eq!(column(&shop.tasks(), "acceptance"), json!(["needs_person", "pending"]));
    shop.line("reject r").exits(0);
    shop.line("resume r").exits(1);
    assert_eq!(column(&shop.tasks(), "failure"), json!(["approval", "dependency"]));
}

#[test]
fn unverifiable_work_and_more_scope_need_a_person() {
    let shop = Shop::new();
    let script = "if grep -q 'now includes' \"$OUT/t2\"; then echo x > keep; else \
                  echo 'NEED-SCOPE: {\"writable\": [\"keep\"], \"reason\": \"it is used\"}'; fi";
    shop.0.write("tasks.toml", task("t", "one", script, "attempts = 1"));
    shop.line("supervise tasks.toml --id r --delegate-g2").exits(3).says("it is used");
    shop.approve().exits(3).says("no verification command");
    assert_eq!(shop.approve().json()["tasks"][0]["work"]["files"], json!(["keep"]));
}

#[test]
fn hangs_and_crashes_are_classified_and_their_work_is_kept() {
    let shop = Shop::new();
    shop.supervise(&[
        task("hang", "one", "exec sleep 600", "deadline = '1s'"),
        task("crash", "one", "echo half >> src/a; kill -9 $$", "attempts = 2"),
    ])
    .exits(1);
    let tasks = shop.tasks();
    assert_eq!(tasks[0]["lease"], json!(["issued", "running", "expired", "reaped"]));
    assert_eq!(column(&tasks, "failure"), json!(["deadline", "runtime"]));
    let kept = tasks[1]["work"]["commit"].as_str().unwrap();
    assert_eq!(shop.sh(&format!("git -C one show {kept}:src/a")), "a\nhalf\nhalf");
    assert_eq!(shop.sh("git -C one worktree list").lines().count(), 1);

    let calls = shop.0.log("calls").len();
    shop.line("resume r").exits(1);
    assert_eq!(shop.0.log("calls").len(), calls);
    shop.line("resume r --redo p1/crash").exits(1);
    assert_eq!(shop.0.log("calls").len(), calls + 2);
}

#[test]
fn a_majority_decides_and_one_blocking_finding_sends_it_back() {
    let shop = Shop::new();
    let say = |review: Value| command(&format!("cat > /dev/null; echo '{review}'"));
    let (yes, no) = (say(json!({"approve": true})), say(json!({"approve": false})));
    let block = say(json!({"approve": true, "findings": [{"blocking": true, "text": "it leaks"}]}));
    let dead = command("exit 1");
    let with = |id, [a, b, c]: [&String; 3]| {
        task(id, "one", GOOD, &format!("{VERIFY}\nattempts = 2\nreviewers = [{a}, {b}, {c}]"))
    };
    shop.supervise(&[
        with("most", [&yes, &no, &yes]),
        with("few", [&yes, &no, &no]),
        with("blocked", [&yes, &yes, &block]),
        with("tied", [&yes, &no, &dead]),
    ])
    .exits(3);
    let decided = json!(["accepted", "needs_person", "needs_person", "needs_person"]);
    assert_eq!(column(&shop.tasks(), "acceptance"), decided);
    assert!(shop.read("blocked2").contains("it leaks"));

    // A person overrules the reviewers of one, and agrees with those of another.
    shop.line("questions r").prints("but not its review: a blocking finding: it leaks");
    shop.line("approve r p1/blocked --all").exits(0);
    shop.0.paste(&(shop.line("resume r").exits(3).hint("reject r p1/few") + " --by kim")).exits(0);
    shop.line("resume r").exits(3);
    let decided = json!(["accepted", "rejected", "accepted", "needs_person"]);
    assert_eq!(column(&shop.tasks(), "acceptance"), decided);
}

#[test]
fn a_deploy_needs_a_person_and_happens_once() {
    let shop = Shop::new();
    shop.sh("git init -q --bare remote; git -C one remote add origin ../remote");
    let deploy = "{ deploy = 'git rev-parse HEAD >> \"$OUT/sent.log\"' }";
    let rest = format!("{VERIFY}\npublish = [{{ push = 'origin', branch = 'next' }}, {deploy}]");
    shop.0.write("tasks.toml", task("t", "one", GOOD, &rest));
    let waiting = shop.line("supervise tasks.toml --id r --delegate-g2").exits(3);
    let commit = shop.sh("git -C remote rev-parse next");
    waiting.says(&commit);
    shop.line("resume r").exits(3);
    Started::new(shop.command(FIXTURE, &["approve", "r"]).env("WORKFLOW_AGENT_STEP", "a0")).wait();
    shop.line("resume r").exits(3);
    assert!(shop.0.log("sent").is_empty());
    shop.approve().exits(0);
    shop.line("resume r").exits(0);
    shop.line("fork r").exits(0);
    assert_eq!(shop.0.log("sent"), [commit]);
}

#[test]
fn a_deploy_that_fails_waits_until_a_person_says_what_happened() {
    for (choice, code) in [("answer r", 0), ("reject r", 1)] {
        let shop = Shop::new();
        let deploy = "publish = { deploy = 'echo up >> \"$OUT/sent.log\"; exit 1' }";
        shop.supervise(&[task("t", "one", GOOD, &format!("{VERIFY}\n{deploy}"))]).exits(3);
        let hint = shop.approve().exits(3).says("in doubt").hint(choice).replace("JSON", "null");
        shop.0.paste(&format!("{hint} --by kim")).exits(0);
        shop.line("resume r").exits(code);
        shop.line("supervise tasks.toml --id r").exits(code).says("stored result").says("accepted");
        assert_eq!(shop.0.log("sent"), ["up"]);
    }
}

#[test]
fn a_crash_that_the_next_attempt_made_good_stands() {
    let shop = Shop::new();
    let work = format!("[ $WORKFLOW_ATTEMPT = 2 ] || exit 1; {GOOD}");
    let rest = format!("{VERIFY}\npublish = {{ merge = 'main' }}");
    shop.supervise(&[task("t", "one", &work, &rest)]).exits(3).says("failures handled: 1");
    shop.line("resume r --retry-failed").exits(3);
    shop.approve().exits(0);
    for command in ["resume r", "resume r --retry-failed", "fork r"] {
        shop.line(command).exits(0);
    }
    assert_eq!(shop.0.log("calls").len(), 2);
}

#[test]
fn dependents_build_on_their_inputs_and_integration_precedes_the_gate() {
    let shop = Shop::new();
    // `slow` can end only once `join` has started, so no barrier may hold that back.
    let slow = format!("until [ -e \"$OUT/join1\" ]; do sleep 0.1; done; {GOOD}");
    let rest = "verify = ['test -s src/both']\nafter = ['b', 'c']\npublish = { merge = 'main' }";
    shop.supervise(&[
        task("join", "one", "cat src/b src/c > src/both || exit 1", rest),
        task("b", "one", "echo b > src/b", "verify = ['true']"),
        task("c", "one", "echo c > src/c", "verify = ['true']"),
        task("slow", "two", &slow, VERIFY),
        "[integration]\nverify = ['cat one/src/both two/src/a; exit 1']".into(),
    ])
    .exits(1)
    .says("the integration check failed")
    .prints(r#""b\nc\ngood""#);
    let tasks = shop.tasks();
    assert_eq!(column(&tasks, "acceptance"), json!(vec!["accepted"; 4]));
    assert!(shop.read("join1").contains(tasks[1]["work"]["commit"].as_str().unwrap()));
    assert_eq!(shop.line("questions --json").json(), json!([]));
}

#[test]
fn a_bad_file_is_refused_before_anything_starts() {
    let shop = Shop::new();
    shop.commit("git branch old; echo > newer");
    let one = |id, rest| task(id, "one", GOOD, rest);
    for (tasks, why) in [
        (
            vec![one("c", "after = ['a']"), one("a", "after = ['b']"), one("b", "after = ['a']")],
            "a cycle",
        ),
        (vec![one("a", "after = ['nobody']")], "`nobody`, an unknown id"),
        (vec![one("a", ""), one("a", "")], "two tasks have the id"),
        (vec![one("a", ""), one("b", "").replace("Do b", "Do a")], "duplicate of `a`"),
        (vec![one("a", "verfy = []")], "line 7: unknown field `verfy`"),
        (vec![one("a", "deadline = 'soon'")], "a length of time"),
        (vec![one("a", "publish = 'yes'")], "{ merge = BRANCH }"),
        (vec![one("a", "writable = ['../two/**']")], "not a glob from"),
        (vec![task("a", "three", GOOD, "")], "three"),
        (vec![task("a", "one/src", GOOD, "")], "not the root of a git repository"),
        (vec![one("a", "publish.merge = 'mian'")], "has no branch mian"),
        (vec![one("a", "publish.merge = 'old'")], "that old lacks"),
        (vec![one("a", "publish = { push = 'orign', branch = 'b' }")], "has no remote orign"),
        (vec![one("a", "base = 'nowhere'")], "has no commit nowhere"),
        (vec![one("a", "effort = 'much'")], "unknown variant `much`"),
        (vec![], "[[task]]"),
    ] {
        shop.supervise(&tasks).exits(2).says(why);
    }
    shop.0.write("tasks.toml", one("a", ""));
    assert_eq!(shop.line("supervise tasks.toml --dry-run").json()["task"][0]["deadline"], "1h");
    assert!(!shop.0.path(".workflow").exists());
}

#[test]
fn a_kill_repeats_no_finished_worker_and_a_run_has_one_owner() {
    let shop = Shop::new();
    let pause = |name: &str| {
        format!("[ -e \"$OUT/{name}\" ] || {{ touch \"$OUT/{name}\"; exec sleep 600; }}")
    };
    let script = format!("[ $WORKFLOW_ATTEMPT = 1 ] && exit 1; {}; {GOOD}", pause("working"));
    let deploy = format!("echo sent >> \"$OUT/sent.log\"; {}", pause("deploying"));
    let rest =
        format!("verify = [{}]\npublish.deploy = {}", json!(pause("verifying")), json!(deploy));
    shop.0.write("tasks.toml", task("t", "one", &script, &rest));

    let first = shop.start("supervise tasks.toml --id r");
    until(|| shop.0.path("working").exists());
    shop.line("resume r").exits(1);
    shop.line("supervise tasks.toml").exits(1).says("run r is at work");
    drop(first);
    let second = shop.start("resume r");
    until(|| shop.0.path("verifying").exists());
    drop(second);
    shop.line("resume r").exits(3);
    shop.line("approve r").exits(0);
    let third = shop.start("resume r");
    until(|| shop.0.path("deploying").exists());
    drop(third);
    shop.line("resume r").exits(3);
    shop.line("resume r --keep all").exits(0);
    assert_eq!(shop.0.log("calls"), ["t1", "t2", "t2"]);
    assert_eq!(shop.0.log("sent"), ["sent"]);
}

#[test]
fn a_merge_that_meets_an_edit_loses_nothing_and_is_tried_again() {
    let shop = Shop::new();
    let rest = format!("{VERIFY}\npublish.merge = 'main'");
    shop.supervise(&[task("t", "one", GOOD, &rest)]).exits(3);
    shop.0.write("one/src/a", "mine");
    shop.approve().exits(1).says("the merge conflicts in src/a");
    assert_eq!(shop.read("one/src/a"), "mine");
    shop.sh("git -C one restore src/a");
    shop.line("resume r --delegate-g2").exits(0);
    assert_eq!(shop.read("one/src/a"), "good\n");
    assert_eq!(shop.0.log("calls"), ["t1"]);
}

#[test]
fn each_line_of_a_command_counts_however_the_file_was_saved() {
    let shop = Shop::new();
    let pass = task("pass", "one", GOOD, "verify = ['''\ntest -f keep\ntrue\n''']");
    let fail = task("fail", "one", GOOD, "verify = ['''\nfalse\ntrue\n''']\nattempts = 1");
    shop.supervise(&[format!("\u{feff}{pass}{fail}").replace('\n', "\r\n")]).exits(1);
    assert_eq!(column(&shop.tasks(), "acceptance"), json!(["accepted", "rejected"]));
}

#[test]
fn a_stop_cancels_the_lease() {
    let shop = Shop::new();
    shop.0.write("tasks.toml", task("t", "one", "exec sleep 600", VERIFY));
    let run = shop.start("supervise tasks.toml --id r");
    until(|| !shop.0.log("calls").is_empty());
    shop.line("show r").prints("t running 1 attempt");
    shop.line("stop r").exits(0);
    run.wait().exits(1);
    assert_eq!(shop.tasks()[0]["lease"], json!(["issued", "running", "cancelled"]));
}
