//! `submit` and `worker`: three worker processes, real servers, and what can befall them.

use crate::rig::{Rig, block_on};
use crate::support::{goals, until};
use rustix::process::Signal;
use serde_json::json;
use std::{thread::sleep, time::Duration};
use workflow_runtime::{RunFilter, RunState};

const QUICK: [&str; 4] = ["a", "b", "c", "d"];
/// More than a worker has slots, and no more than two have.
const HELD: [&str; 6] = ["hold 1", "hold 2", "hold 3", "hold 4", "hold 5", "hold 6"];

fn rig() -> Rig {
    Rig::new(3, 4)
}

/// The workers that noted `what` in a log.
fn who(rig: &Rig, log: &str, what: &str) -> Vec<usize> {
    let lines = rig.folder.log(log);
    lines.iter().filter_map(|it| it.strip_prefix(what)?.strip_prefix('@')?.parse().ok()).collect()
}

/// A run whose quick steps are stored and whose other calls are all in flight, with its host. Its
/// cap has room for each agent once.
fn midway() -> (Rig, usize) {
    let (rig, args) = (rig(), goals(&[&QUICK[..], &HELD].concat()));
    let caps = ["--max-agents", "10", "--max-tokens", "9999"];
    let submit = [&["submit", "wide", "--id", "r", "--args", &args][..], &caps].concat();
    assert_eq!(rig.run(&submit).json(), "r");
    until(|| rig.folder.log("stored").len() == 4 && rig.folder.log("calls").len() == 10);
    let host = who(&rig, "hosts", "wide")[0];
    (rig, host)
}

fn held_by(rig: &Rig, worker: usize) -> Vec<&'static str> {
    HELD.into_iter().filter(|goal| who(rig, "calls", goal).contains(&worker)).collect()
}

/// Lets the run finish. Only the calls that were `lost` with their worker may have been repeated.
#[track_caller]
fn finishes(rig: &Rig, lost: &[&str]) -> u64 {
    rig.folder.write("go", "");
    let all = [&QUICK[..], &HELD].concat();
    assert_eq!(rig.result("r"), json!(Vec::from_iter(all.iter().map(|it| it.to_uppercase()))));
    for goal in all {
        assert_eq!(who(rig, "calls", goal).len(), 1 + usize::from(lost.contains(&goal)), "{goal}");
        assert_eq!(who(rig, "sent", goal).len(), 1, "{goal}");
    }
    let spent = rig.until("r", RunState::Completed).summary.spent;
    assert_eq!(spent.agents, 10);
    spent.tokens
}

fn until_taken_over(rig: &Rig) {
    until(|| rig.folder.log("hosts").len() > 1);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_killed_workers_calls_go_to_the_others() {
    let (rig, host) = midway();
    let victim = (0..3).find(|&it| it != host && !held_by(&rig, it).is_empty()).unwrap();
    let lost = held_by(&rig, victim);
    rig.workers[victim].signal(Signal::KILL);
    // A lost call may have cost all that was reserved for it.
    assert_eq!(finishes(&rig, &lost), 15 * (10 + lost.len() as u64));
    assert_eq!(rig.folder.log("hosts").len(), 1);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_killed_hosts_successor_reattaches_and_pays_once() {
    let (rig, host) = midway();
    let lost = held_by(&rig, host);
    rig.workers[host].signal(Signal::KILL);
    until_taken_over(&rig);
    until(|| rig.folder.log("calls").len() == 10 + lost.len());
    assert_eq!(finishes(&rig, &lost), 15 * (10 + lost.len() as u64));
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_dead_workers_agents_go_on_from_their_last_turns_on_another() {
    let mut rig = Rig::new(0, 0);
    rig.add_worker(4, &["--shared-files"]);
    let args = goals(&["use look late", "use pay late", "use guarded"]);
    rig.run(&["submit", "clerks", "--id", "r", "--args", &args]).exits(0);
    until(|| who(&rig, "turns", "late").len() == 2 && rig.run(&["show", "r"]).out.contains("G3"));
    rig.workers[0].signal(Signal::KILL);
    rig.add_worker(4, &["--shared-files"]);
    rig.folder.write("go", "");
    until(|| who(&rig, "tools", "late").len() == 2);
    rig.run(&["approve", "r", "--by", "ann"]).exits(0);
    assert_eq!(rig.result("r"), json!(["USE LOOK LATE", "USE PAY LATE", "USE GUARDED"]));
    let turns = ["guarded@0", "late@0", "late@0", "late@1", "late@1", "look@0", "pay@0"];
    assert_eq!(rig.folder.log("turns"), turns);
    assert_eq!(rig.folder.log("tools"), ["guarded@1", "late@1", "late@1", "look@0", "pay@0"]);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_handled_failure_stands_under_the_next_host_and_a_remote_call_is_retried() {
    let rig = rig();
    rig.run(&["submit", "fallback", "--id", "r"]).exits(0);
    until(|| !who(&rig, "calls", "hold on").is_empty());
    rig.workers[who(&rig, "hosts", "fallback")[0]].signal(Signal::KILL);
    // From now on the call that failed would succeed.
    rig.folder.write("go", "");
    assert_eq!(rig.result("r"), "debit FLAKY");
    assert_eq!(rig.folder.log("hosts").len(), 2);
    assert_eq!(["fail", "flaky"].map(|goal| who(&rig, "calls", goal).len()), [1, 3]);
    assert_eq!(["card", "debit"].map(|means| who(&rig, "sent", means).len()), [0, 1]);
    let summary = rig.until("r", RunState::Completed).summary;
    // The two tries that were retried count as handled too.
    assert_eq!((summary.failed, summary.handled), (0, 3));
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_host_paused_past_its_lease_is_fenced_and_cancels_nothing() {
    let (mut rig, host) = midway();
    let lost = held_by(&rig, host);
    rig.workers[host].signal(Signal::STOP);
    until_taken_over(&rig);
    until(|| rig.folder.log("calls").len() == 10 + lost.len());
    rig.workers[host].signal(Signal::CONT);
    rig.workers[host].until_it_says("another owner has taken over");
    finishes(&rig, &lost);
    rig.workers[host].signal(Signal::TERM);
    rig.workers.remove(host).wait().exits(0);
    finishes(&rig, &lost);
    assert!(
        rig.folder
            .log("sent")
            .iter()
            .all(|it| { !it.starts_with("hold") || !it.ends_with(&format!("@{host}")) })
    );
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_crash_of_postgres_repeats_nothing() {
    let (rig, _) = midway();
    rig.postgres.control("stop", "");
    // The answers come while there is nowhere to put them.
    rig.folder.write("go", "");
    sleep(Duration::from_secs(2));
    rig.postgres.control("start", "");
    assert_eq!(finishes(&rig, &[]), 150);
    let kept = "SELECT sum(length(bytes)) FROM workflow.blobs WHERE name ~ '/(order|report)$'";
    // No prompt or answer is kept twice.
    assert_eq!(rig.postgres.sql(kept), "0");
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_worker_that_is_told_to_leave_hands_over_and_loses_nothing() {
    let (mut rig, host) = midway();
    let leaving = rig.workers.remove(host);
    leaving.signal(Signal::TERM);
    leaving.until_it_says("Finishing the calls in flight");
    assert_eq!(finishes(&rig, &[]), 150);
    leaving.wait().exits(0);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn an_outage_of_temporal_repeats_nothing() {
    let (mut rig, _) = midway();
    rig.server = None;
    rig.run(&["show", "r"]).exits(0);
    // Long enough for it to take every worker for dead when it is back.
    sleep(Duration::from_secs(15));
    rig.start_temporal();
    rig.run(&["submit", "wide", "--id", "s", "--args", &goals(&["z"])]).exits(0);
    assert_eq!(rig.result("s"), json!(["Z"]));
    assert_eq!(finishes(&rig, &[]), 150);
    assert_eq!(rig.folder.log("cancelled"), [""; 0]);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_worker_leaves_without_temporal_and_keeps_the_answers() {
    let (mut rig, host) = midway();
    rig.server = None;
    let leaving = rig.workers.remove(host);
    leaving.signal(Signal::TERM);
    leaving.until_it_says("Finishing the calls in flight");
    rig.folder.write("go", "");
    leaving.wait().exits(0);
    let summary = rig.until("r", RunState::Interrupted).summary;
    assert_eq!((summary.succeeded, summary.failed, summary.spent.tokens), (14, 0, 150));
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn workers_leave_on_the_first_signal_when_both_servers_are_gone() {
    let (mut rig, _) = midway();
    rig.server = None;
    rig.postgres.control("stop", "");
    rig.workers.iter().for_each(|worker| worker.signal(Signal::TERM));
    for worker in rig.workers.drain(..) {
        worker.wait().exits(1).says("the store does not answer");
    }
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn stop_reaches_remote_calls_even_if_the_host_is_dead() {
    let (rig, _) = midway();
    rig.run(&["stop", "r"]).exits(0).prints("r is stopped");
    until(|| rig.folder.log("cancelled").len() == 6);

    rig.run(&["submit", "wide", "--id", "s", "--args", &goals(&HELD)]).exits(0);
    until(|| rig.folder.log("calls").len() == 16);
    let hosts = std::fs::read_to_string(rig.folder.path("hosts.log")).unwrap();
    let host: usize = hosts.trim().rsplit('@').next().unwrap().parse().unwrap();
    let others =
        |log| HELD.iter().flat_map(|it| who(&rig, log, it)).filter(|it| *it != host).count();
    rig.workers[host].signal(Signal::KILL);
    rig.run(&["stop", "s"]).exits(0).prints("s is stopped");
    until(|| others("cancelled") == others("calls"));
    // Temporal then looks for another host, which must leave the run as it is.
    until(|| rig.temporal("activity count -q ExecutionStatus='Running'").out.contains(" 0"));
    assert_eq!(rig.until("s", RunState::Stopped).state, RunState::Stopped);
    assert_eq!(rig.folder.log("hosts").len(), 2);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_waiting_run_holds_no_worker_until_a_decision_or_a_deadline() {
    let mut rig = rig();
    let tenant = "agent:shop:acme";
    rig.run(&["submit", "gated", "--id", "r", "--runtime", tenant]).exits(0);
    rig.reader = rig.reader.scope(tenant.parse().unwrap());
    rig.until("r", RunState::Waiting);
    until(|| rig.temporal("activity count -q ExecutionStatus='Running'").out.contains(" 0"));
    rig.workers.clear();
    rig.run(&["approve", "r", "--runtime", tenant, "--by", "ann"]).exits(0).says("A worker will");
    rig.add_worker(1, &[]);
    assert_eq!(rig.result("r"), json!([tenant, true]));
    assert_eq!([rig.folder.log("calls").len(), rig.folder.log("sent").len()], [1, 1]);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn messages_wait_for_a_worker_and_wake_one() {
    let mut rig = Rig::new(0, 0);
    rig.run(&["submit", "inbox", "--id", "r"]).exits(0);
    rig.run(&["send", "r", "note", "\"early\""]).exits(0);
    rig.add_worker(1, &[]);
    rig.until("r", RunState::Waiting);
    rig.run(&["send", "r", "note", "\"late\""]).exits(0);
    assert_eq!(rig.result("r"), json!(["EARLY", "late"]));
    assert_eq!(rig.folder.log("calls").len(), 1);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_sleep_and_a_used_up_budget_hold_no_worker() {
    let rig = Rig::new(1, 1);
    rig.run(&["budget", "acme", "--max-tokens", "20"]).exits(0);
    rig.run(&["submit", "sleeper", "--id", "r", "--charge-to", "acme"]).exits(0);
    rig.until("r", RunState::Waiting);
    // The sleep ends by itself, and the second call does not fit.
    until(|| rig.run(&["show", "r"]).out.contains("is used up"));
    assert_eq!(rig.folder.log("calls").len(), 1);
    rig.run(&["budget", "acme", "--max-tokens", "30"]).exits(0);
    assert_eq!(rig.result("r"), json!(["EVENING", "MORNING"]));
    assert_eq!(rig.folder.log("calls").len(), 2);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_run_waits_for_workers_and_with_shared_files_its_readers_spread() {
    let mut rig = Rig::new(0, 0);
    rig.run(&["submit", "readers", "--id", "r", "--args", &goals(&HELD[..2])]).exits(0);
    rig.run(&["list", "--state", "pending"]).prints("readers");
    rig.run(&["submit", "readers", "--id", "s", "--args", &goals(&["unwanted"])]).exits(0);
    rig.run(&["stop", "s"]).exits(0).prints("s is stopped");
    (0..2).for_each(|_| rig.add_worker(1, &["--shared-files"]));
    until(|| rig.folder.log("calls").len() == 2);
    assert_eq!([0, 1].map(|worker| held_by(&rig, worker).len()), [1, 1]);
    rig.folder.write("go", "");
    assert_eq!(rig.result("r"), json!(["HOLD 1", "HOLD 2"]));
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn calls_on_workers_behave_as_at_home() {
    let rig = rig();
    rig.run(&["submit", "assorted", "--id", "r"]).exits(0);
    assert_eq!(rig.result("r"), json!([true, 7, true]));
    assert_eq!(who(&rig, "calls", "files"), who(&rig, "hosts", "assorted").repeat(12));
    assert_eq!(who(&rig, "cancelled", "hold on").len(), 1);

    // The cap holds between the turns of one call: the fourth would pass it.
    let turns = goals(&["turns 9"]);
    rig.run(&["submit", "wide", "--id", "t", "--args", &turns, "--max-tokens", "50"]).exits(0);
    let summary = rig.until("t", RunState::Failed).summary;
    assert_eq!((summary.spent.tokens, rig.folder.log("turns").len()), (45, 2));

    // A failure that is stored is a new attempt the next time, and no call to reattach to.
    let submit = ["submit", "wide", "--id", "f", "--args", &goals(&["fail", "e"])];
    rig.run(&submit).exits(0);
    rig.until("f", RunState::Failed);
    rig.folder.write("go", "");
    rig.run(&submit).exits(0).says("nothing was submitted");
    rig.run(&[&submit[..], &["--keep", "all"]].concat()).exits(2);
    rig.run(&[&submit[..], &["--retry-failed"]].concat()).exits(0);
    assert_eq!(rig.result("f"), json!(["FAIL", "E"]));
    assert_eq!([who(&rig, "calls", "fail").len(), who(&rig, "calls", "e").len()], [2, 1]);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_script_needs_no_file_on_its_workers() {
    let mut rig = Rig::new(0, 0);
    let script = "export const meta = { name: 'wide' }
                  const said = await parallel(['a', 'b'].map(it => () => agent(it)))
                  return [typeof args, await approve('G3', said)]";
    rig.folder.write("job.js", script);
    rig.run(&["submit", "job.js", "--id", "r"]).exits(0);
    rig.folder.write("job.js", "export const meta = { name: 'tick' }; return args");
    rig.run(&["submit", "job.js", "--id", "tick", "--args", "7", "--cron", "@every 2s"]).exits(0);
    std::fs::remove_file(rig.folder.path("job.js")).unwrap();
    rig.run(&["submit", "supervise"]).exits(2);

    rig.add_worker(2, &[]);
    rig.until("r", RunState::Waiting);
    rig.run(&["approve", "r", "--by", "ann"]).exits(0);
    assert_eq!(rig.result("r"), json!(["undefined", ["A", "B"]]));
    assert_eq!(rig.folder.log("calls").len(), 2);
    let ticks = || block_on(rig.reader.list(RunFilter::new().workflow("tick"))).unwrap();
    until(|| !ticks().is_empty());
    assert_eq!(rig.result(&ticks()[0].id), 7);
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_longer_heartbeat_timeout_spares_the_heartbeats() {
    let (rig, args) = (Rig::new(1, 4), goals(&["hold 1"]));
    let submit = |id, timeout| {
        rig.run(&["submit", "wide", "--id", id, "--args", &args, "--heartbeat-timeout", timeout])
    };
    submit("hasty", "1s").exits(2).says("15 seconds to an hour");
    let described = |id: &str| {
        let listed = rig.temporal("activity list --output jsonl").exits(0).out;
        let mut words = listed.split('"');
        let activity = words.find(|it| it.starts_with(&format!("agent:default/{id}/")))?;
        Some(rig.temporal(&format!("activity describe --activity-id {activity} --output json")).out)
    };
    submit("slow", "1h").exits(0);
    until(|| rig.folder.log("hosts").len() == 1);
    submit("usual", "15s").exits(0);
    until(|| described("usual").is_some_and(|it| it.contains("lastHeartbeatTime")));
    let slow = described("slow").unwrap();
    assert!(slow.contains("3600s") && !slow.contains("lastHeartbeatTime"), "{slow}");
}

#[test]
#[ignore = "needs Postgres and Temporal"]
fn a_schedule_starts_a_new_run_each_time() {
    let rig = rig();
    let submit = |cron| {
        let args = goals(&["a"]);
        rig.run(&[
            "submit",
            "wide",
            "--id",
            "tick",
            "--args",
            &args,
            "--max-agents",
            "3",
            "--cron",
            cron,
        ])
    };
    submit("at teatime").exits(1).says("cannot create the schedule");
    assert_eq!(submit("@every 2s").json(), "agent:default/tick");
    submit("@every 2s").exits(1).says("already");
    let done = || block_on(rig.reader.list(RunFilter::new().state(RunState::Completed))).unwrap();
    until(|| done().len() >= 2);
    rig.temporal("schedule delete --schedule-id agent:default/tick").exits(0);
    for run in done() {
        assert!(run.id.starts_with("tick-20"), "{}", run.id);
        assert_eq!((run.budget.agents, run.summary.succeeded), (Some(3), 2));
    }
}
