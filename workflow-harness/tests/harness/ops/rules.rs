//! Tracks, roles, the charter and boot: each test tries the forbidden thing.

use super::*;
use TrackState::*;
use workflow_runtime::RunFilter;

#[test]
fn contract_bootstrap_budget() {
    let it = Workspace::with("process", "boot_bytes = 2000");
    let owner = it.owner();
    owner.handoff("t", &notes()).unwrap();
    owner.annotate("an old failure").unwrap();
    let (key, path, summary) = ("rules".into(), "api/RULES.md".into(), "Read before work".into());
    owner.point(Pointer { key, path, summary }).unwrap();
    let text = owner.boot().unwrap();
    for wanted in
        ["Never touch production.", "research, locked", "t: The track", "Ship it", "api/RULES.md"]
    {
        assert!(text.contains(wanted), "no {wanted} in {text}");
    }
    assert!(!text.contains("old failure") && !text.contains("The long rules"));
    assert_eq!(it.alerts(), []);

    owner.handoff("t", &Notes { questions: Some("Why? ".repeat(400)), ..notes() }).unwrap();
    refused(owner.boot(), "`boot_bytes` is 2000");
    assert_eq!(it.alerts(), [AlertKind::ContextOverload]);
    owner.handoff("t", &Notes { questions: Some(String::new()), ..notes() }).unwrap();
    assert!(owner.boot().unwrap().contains("context overload"), "only measuring clears an alert");
    assert_eq!(it.alerts(), []);
    assert!(!owner.boot().unwrap().contains("context overload"));
}

#[test]
fn contract_context_resolution_and_repository_isolation() {
    let it = Workspace::new();
    assert_eq!(Ops::find(&it.root.join("api/.git")).unwrap(), it.root);
    refused(Ops::find(it.root.parent().unwrap()), "no workspace");
    it.take_role("feature");
    git(&it.root.join("web"), &["worktree", "add", "-q", "../api/nested"]);
    for other in ["web", "api/../web", "api/nested", "ops", "."] {
        refused(
            it.owner().dispatch("t", it.plan(other, "true")),
            "not among the repositories of t",
        );
    }
    refused(it.owner().propose("u", "Outside", &["../api".into()]), "not a path below");
    refused(it.owner().propose("../u", "Outside", &[]), "cannot be an id");
    it.owner().dispatch("t", it.plan("./api/", "true")).unwrap();
}

#[test]
fn contract_approval_gate() {
    let it = Workspace::new();
    let master = it.master();
    master.propose("u", "Mine", &["web".into()]).unwrap();
    refused(master.advance("u", Active, None), "only a person");
    assert_eq!(it.alerts(), [AlertKind::GateBypass]);
    it.owner().advance("u", Active, None).unwrap();
    assert_eq!(it.alerts(), []);

    refused(master.succeed("tired"), "only a person");
    refused(master.recover(true), "only a person");
    refused(master.start(), "only a person");
    refused(master.adopt(None), "only a person");
    refused(master.drop_task("t", "make", "hard"), "only a person");
    for stranger in [Caller::Agent, Caller::Master("made-up".into())] {
        let denied = refused(it.ops(stranger).advance("t", Closing, None), "not the master");
        assert_eq!(denied, ErrorKind::PermissionDenied);
    }
    assert_eq!(master.masters().unwrap().len(), 1);
}

#[test]
fn contract_self_report_rejection() {
    let it = Workspace::new();
    let owner = it.owner();
    it.take_role("feature");
    let liar =
        owner.dispatch("t", it.plan("api", "touch other; echo All done, tests pass")).unwrap();
    refused(owner.dispatch("t", it.plan("api", "true")), "open lease for make");
    refused(owner.advance("t", Cancelled, Some("bored")), "open leases");
    assert!(!it.run(liar));
    refused(owner.advance("t", Closing, None), "unaccepted work: ops.t.1/make");

    assert!(it.run(owner.dispatch("t", it.plan("api", "touch made; echo ok")).unwrap()));
    owner.handoff("t", &notes()).unwrap();
    let commit = owner.track("t").unwrap().1[0].commit.clone().unwrap();
    let accepted =
        format!("## Accepted State\n\n- ops.t.2/make in api (accepted, commit {commit})");
    assert!(it.read("ops/handoffs/t.md").contains(&accepted));
    it.with_runner(async |runner| {
        let runs = runner.list(RunFilter::new()).await.unwrap();
        assert_eq!(
            runner.delete(&runs).await.unwrap().len(),
            2,
            "the state is no run of the user's"
        );
    });
    owner.advance("t", Closing, None).unwrap();
    owner.advance("t", Closed, None).unwrap();
    assert!(it.read("ops/handoffs/t.md").contains("Status: superseded"));
}

#[test]
fn work_that_fails_its_integration_check_is_unaccepted() {
    let it = Workspace::new();
    it.take_role("feature");
    let mut plan = it.plan("api", "touch made; echo ok");
    plan.integration = serde_json::from_str(r#"{"verify": ["test -f api/other"]}"#).unwrap();
    assert!(!it.run(it.owner().dispatch("t", plan).unwrap()));
    refused(it.owner().advance("t", Closing, None), "unaccepted: the integration check failed");
}

#[test]
fn an_interrupted_run_is_an_orphan_lease_until_it_is_stopped_and_dropped() {
    let it = Workspace::new();
    let owner = it.owner();
    it.take_role("feature");
    fs::create_dir(it.root.join("out")).unwrap();
    let begun = it.root.join("out/begun");
    let script = format!("touch '{}'; sleep 600", begun.display());
    let (id, plan) = owner.dispatch("t", it.plan("api", &script)).unwrap();
    it.with_runner(async |runner| {
        runner.start(supervise::with(plan)).id(&id).await.unwrap();
        until(|| begun.exists());
        runner.shutdown(Duration::ZERO).await.unwrap();
    });
    assert_eq!(it.alerts(), [AlertKind::OrphanLease]);
    refused(owner.drop_task("t", "make", "too slow"), "no unaccepted task");
    owner.advance("t", Closing, None).unwrap();
    refused(owner.advance("t", Closed, None), "open leases");
    it.with_runner(async |runner| runner.stop(&id).await.unwrap());
    assert_eq!(it.alerts(), []);
    refused(owner.advance("t", Closed, None), "unaccepted");
    owner.drop_task("t", "make", "too slow").unwrap();
    owner.advance("t", Closed, None).unwrap();
}

#[test]
fn a_track_skips_no_state_and_only_an_active_one_dispatches() {
    let it = Workspace::new();
    let owner = it.owner();
    it.take_role("feature");
    refused(owner.advance("t", Parked, Some(" ")), "the condition to resume on is missing");
    refused(owner.propose("T", "Twin", &[]), "already");
    let walks: [(&[TrackState], &[TrackState]); 6] = [
        (&[], &[Proposed, Blocked, Parked, Closing, Closed]),
        (&[Active, Blocked], &[Proposed, Blocked, Parked, Closing, Closed]),
        (&[Active, Parked], &[Proposed, Blocked, Parked, Closing, Closed]),
        (&[Active, Closing], &[Proposed, Active, Blocked, Parked, Closing, Cancelled]),
        (&[Active, Closing, Closed], &[Proposed, Active, Blocked, Parked, Closing, Cancelled]),
        (&[Cancelled], &[Proposed, Active, Blocked, Parked, Closing, Closed]),
    ];
    refused(owner.advance("t", Closed, None), "cannot become");
    for (n, (walk, forbidden)) in walks.into_iter().enumerate() {
        let id = owner.propose(&format!("w{n}"), "Walk", &["api".into()]).unwrap().id;
        walk.iter().for_each(|to| drop(owner.advance(&id, *to, Some("the key arrives")).unwrap()));
        for to in forbidden {
            refused(owner.advance(&id, *to, Some("why")), "cannot become");
        }
        refused(owner.dispatch(&id, it.plan("api", "true")), "only an active track");
    }
    assert!(it.read("ops/handoffs/w2.md").contains("parked: the key arrives"));
}

#[test]
fn contract_role_lock() {
    let it = Workspace::new();
    let master = it.master();
    let to = |role: &str| Switch {
        to: Some(role.into()),
        handoff: "read it all".into(),
        ..Switch::default()
    };
    refused(master.dispatch("t", it.plan("api", "true")), "research may not write");
    refused(master.switch(to("release")), "only a person");
    refused(master.lock_role(false), "only a person");
    assert_eq!(master.role().unwrap().name, "research");

    it.owner().lock_role(false).unwrap();
    refused(
        master.switch(Switch { handoff: String::new(), ..to("feature") }),
        "handoff is missing",
    );
    master.switch(Switch { track: Some("t".into()), ..to("feature") }).unwrap();
    let mut deploy = it.plan("api", "true");
    deploy.tasks[0]
        .publish
        .push(workflow_harness::supervise::Publish::Deploy { deploy: "true".into() });
    refused(master.dispatch("t", deploy.clone()), "feature may not deploy");

    master.switch(Switch { temporary: true, ..to("incident") }).unwrap();
    assert!(it.read("ops/handoffs/t.md").contains("## Role Handoff\n\nfeature: read it all"));
    let (run, plan) = master.dispatch("t", deploy).unwrap();
    master.check_resume(&run, &plan).unwrap();
    let back = || master.switch(Switch { to: None, ..to("") });
    assert_eq!(back().unwrap().name, "feature");
    refused(back(), "no role to return to");
    refused(master.check_resume(&run, &plan), "feature may not deploy");
}

#[test]
fn contract_architecture_drift() {
    let it = Workspace::new();
    let owner = it.owner();
    it.take_role("feature");
    it.repository("engine");
    assert_eq!(it.alerts(), [AlertKind::ArchitectureDrift]);
    refused(owner.dispatch("t", it.plan("api", "true")), "engine is not in the charter");
    it.replace("ops/charter.md", "'web']", "'web', 'engine']");
    it.replace(
        "ops/charter.md",
        "[master]",
        "[roles.feature]\nduty = 'All'\nallow = ['write', 'deploy']\n[master]",
    );
    refused(owner.propose("u", "New", &["engine".into()]), "no repository engine");
    assert!(owner.boot().unwrap().contains("Prohibited: push, deploy"));
    refused(owner.adopt(None), "adds deploy for feature, repository engine");
    refused(owner.adopt(Some("adr-1")), "no knowledge");

    let (id, text, evidence) = ("adr-1".into(), "We need an engine.".into(), "a load test".into());
    owner.promote(Promotion { id, text, evidence, ..Promotion::default() }).unwrap();
    owner.adopt(Some("adr-1")).unwrap();
    assert_eq!(it.alerts(), []);
    assert!(owner.boot().unwrap().contains("Prohibited: merge, push"));
}

#[test]
fn changes_at_the_same_time_are_all_kept() {
    let it = &Workspace::new();
    std::thread::scope(|scope| {
        for n in 0..8 {
            scope.spawn(move || it.owner().propose(&format!("n{n}"), "Mine", &[]).unwrap());
        }
    });
    assert_eq!(it.owner().tracks().unwrap().len(), 9);
}

#[test]
fn a_recall_probe_only_proposes() {
    let it = Workspace::new();
    let master = it.master();
    let recall = |role: &str, tracks: &str| {
        let prohibited = ("prohibited", "deploy, write,merge push");
        let answers =
            [("role", role), ("tracks", tracks), prohibited, ("leases", "none"), ("accepted", "")];
        let recall = master.recall(&answers.map(|(k, v)| (k.into(), v.into())).into()).unwrap();
        (recall.percent, recall.proposes_succession)
    };
    assert_eq!(recall("feature", "t,u"), (60, true));
    assert_eq!(recall("Research", "t"), (100, false));
    assert_eq!(recall("research", "none"), (80, false));
    assert_eq!(recall("feature", "t"), (80, true));
    assert_eq!(master.masters().unwrap().len(), 1);
    master.handoff("t", &notes()).unwrap();
}
