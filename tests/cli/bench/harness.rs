//! Many tasks under `supervise`, and many tracks under `ops`.

use crate::Bench;
use std::{fs, process::Command, time::Instant};
use workflow_harness::ops::{Caller, Flavor, Ops, TrackState};
use workflow_runtime::{Result, Sqlite};

fn repository(bench: &Bench, name: &str, files: usize) -> Result<()> {
    let root = bench.folder.path().join(name);
    fs::create_dir_all(root.join("src"))?;
    (0..files)
        .try_for_each(|file| fs::write(root.join(format!("src/{file}")), file.to_string()))?;
    let commit = "git -c user.name=bench -c user.email=bench@localhost commit -qm Begin";
    sh(bench, &format!("cd {name}; git init -q; git add -A; {commit}"))
}

fn sh(bench: &Bench, script: &str) -> Result<()> {
    let status = Command::new("sh").args(["-ec", script]).current_dir(&bench.folder).status()?;
    status.success().then_some(()).ok_or_else(|| format!("{script}: {status}").into())
}

fn tasks(bench: &Bench, count: usize, repository: impl Fn(usize) -> String) -> Result<()> {
    let task = |n| {
        format!(
            "[[task]]\nid = 't{n}'\nrepo = '{}'\ngoal = 'Add {n}'\nwritable = ['src']\n\
             worker = {{ command = ['touch', 'src/new-{n}'] }}\nverify = ['true']\n",
            repository(n)
        )
    };
    bench.write("tasks.toml", String::from_iter((0..count).map(task)))
}

pub fn supervise(bench: &Bench) -> Result<()> {
    const RUN: &str = "supervise tasks.toml --id s";
    repository(bench, "large", 5000)?;
    tasks(bench, 1, |_| "large".into())?;
    bench.time_fresh("one task in a repository of 5,000 files", RUN)?;
    bench.measure("its two checkouts, with git alone", || {
        let (began, checkout) = (Instant::now(), "git -C large worktree add -q --detach ../copy");
        let remove = "git -C large worktree remove --force ../copy";
        sh(bench, &format!("for _ in 1 2; do {checkout}; {remove}; done")).map(|()| began.elapsed())
    })?;

    let lines = format!("verify = {:?}", Vec::from_iter((0..200).map(|n| format!(": {n}"))));
    let file = fs::read_to_string(bench.folder.path().join("tasks.toml"))?;
    bench.write("tasks.toml", file.replace("verify = ['true']", &lines))?;
    bench.time_fresh("that task with 200 commands", RUN)?;
    bench.time_fresh("the same with no sandbox", &format!("{RUN} --no-sandbox"))?;

    (0..50).try_for_each(|n| repository(bench, &format!("r{n}"), 10))?;
    tasks(bench, 10_000, |n| format!("r{}", n % 50))?;
    bench.measure("checking 10,000 tasks", || bench.run("supervise tasks.toml --dry-run"))?;
    tasks(bench, 100, |n| format!("r{}", n % 50))?;
    bench.time_fresh("100 tasks in 50 repositories", RUN)?;
    tasks(bench, 100, |_| "r0".into())?;
    bench.time_fresh("100 tasks in one", RUN)?;
    bench.measure("resuming them", || bench.run(RUN))?;
    bench.time("show s")
}

/// 1,000 active tracks with live handoffs, and a master that only waits.
pub fn ops(bench: &Bench) -> Result<()> {
    let root = bench.folder.path();
    repository(bench, "api", 10)?;
    fs::create_dir_all(root.join("ops/handoffs"))?;
    let idle = "start = ['sh', '-c', 'while [ -d ops ]; do sleep 1; done']";
    let settings = "repositories = ['api']\nboot_bytes = 100_000\n[master]\nterminal = 'process'";
    bench.write("ops/charter.md", format!("+++\n{settings}\n{idle}\n+++\n"))?;
    let store = Sqlite::open(root.join(Sqlite::DEFAULT_PATH))?;
    let ops = Ops::new(root, store, Default::default(), Caller::Person("bench".into()))?;
    ops.init(Flavor::ClaudeCode)?;
    let text = "A line of a handoff. ".repeat(20);
    for id in (0..1000).map(|n| format!("t{n}")) {
        ops.propose(&id, "Paginate the orders", &["api".into()])?;
        ops.advance(&id, TrackState::Active, None)?;
        let handoff = format!("## Objective\n{text}\n## Recovery Notes\n{text}");
        bench.write(&format!("ops/handoffs/{id}.md"), handoff)?;
    }
    let run = |line: &str| bench.run(&format!("ops {line} --by bench"));
    run("start")?;
    bench.measure("ops succeed, which updates every handoff", || {
        run("succeed").and_then(|took| run("succeed --abort").map(|_| took))
    })?;
    let lines = ["boot", "track list", "handoff t7 --next Test", "doctor"];
    lines.into_iter().try_for_each(|line| bench.measure(&format!("ops {line}"), || run(line)))
}
