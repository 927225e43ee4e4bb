//! A master's runs go on without it.

use super::*;
use workflow_harness::supervise::{Plan, supervise};

const DISPATCH: &str = "workflow ops dispatch t tasks.toml";

#[test]
#[ignore = "needs tmux"]
fn a_dispatch_outlives_a_succession() {
    let it = Workspace::started("tmux", "feature");
    it.slow_worker();
    it.tell(1, DISPATCH);
    let worktree = it.worker_begins();
    it.start("succeed");
    let answers = "role=feature prohibited=push,deploy tracks=t leases=make accepted=none";
    it.ask(2, &format!("workflow ops verify {answers} heads=$(git -C api rev-parse HEAD)"))
        .exits(0);
    assert!(is_gone(&it.masters()[0]));
    it.worker_goes_on(&worktree);

    it.owner("approve ops.t.1").exits(0);
    it.ask(2, "workflow resume ops.t.1").exits(0).prints(r#""published":["merge into main"]"#);
    // The resume has settled the track, so the run is no longer needed to close it.
    it.folder.line("prune --yes").exits(0);
    assert!(it.folder.ids("").is_empty());
    it.ask(2, "workflow ops track finish t").exits(0);
}

#[test]
#[ignore = "needs tmux"]
fn a_dispatch_outlives_a_lost_terminal() {
    let it = Workspace::started("tmux", "feature");
    it.slow_worker();
    it.tell(1, DISPATCH);
    let (worktree, master) = (it.worker_begins(), it.masters().remove(0));
    signal(master.handle.as_ref().unwrap().daemon.as_ref().unwrap(), Signal::KILL);
    until(|| is_gone(&master));
    it.worker_goes_on(&worktree);
}

#[test]
fn a_resume_outlives_its_master() {
    let it = Workspace::started("process", "feature");
    it.slow_worker();
    // A dispatch that is stored, and has no process yet.
    let store = workflow_runtime::Sqlite::open(it.folder.path(".workflow/runs.db")).unwrap();
    let owner = Caller::Person("ada".into());
    let ops = Ops::new(it.folder.path(""), store, Default::default(), owner).unwrap();
    let tasks = std::fs::read_to_string(it.folder.path("tasks.toml")).unwrap();
    let plan = Plan::from_toml(&tasks, &it.folder.path("")).unwrap();
    let (id, plan) = ops.dispatch("t", plan).unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let store = workflow_runtime::Sqlite::open(it.folder.path(".workflow/runs.db")).unwrap();
        let runner = workflow_runtime::Runner::builder().store(store).build().unwrap();
        runner.run(supervise::with(plan)).id(id).cwd(it.folder.path("")).enqueue().await.unwrap();
    });

    it.tell(1, "workflow resume ops.t.1");
    let (worktree, master) = (it.worker_begins(), it.masters().remove(0));
    let group = Pid::from_raw(master.process.as_ref().unwrap().pid as i32).unwrap();
    rustix::process::kill_process_group(group, Signal::KILL).unwrap();
    until(|| is_gone(&master));
    it.worker_goes_on(&worktree);
}

#[test]
fn a_dispatch_with_detach_is_recorded_once_and_waits_at_its_gate() {
    let it = Workspace::started("process", "feature");
    it.ask(1, &format!("{DISPATCH} --detach")).exits(0).prints(r#""ops.t.1""#);
    until(|| it.folder.state("ops.t.1") == "waiting");
    it.owner("approve ops.t.1").exits(0);
    until(|| it.folder.state("ops.t.1") == "completed");
    it.ask(1, "workflow ops track finish t").exits(0);
}
