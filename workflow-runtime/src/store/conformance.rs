//! Checks that a [`Store`] keeps its contract.
//!
//! ```
//! use workflow_runtime::{Memory, store::conformance};
//!
//! conformance::check(|| {
//!     let data = Memory::new();
//!     move || data.clone()
//! });
//! ```

use super::*;
use std::thread;

type Open<'a> = &'a dyn Fn() -> Box<dyn Store>;

/// Panics, naming the rule, if the store breaks one.
///
/// `empty` is called once for each rule, and makes a new, empty place for data. The function that
/// it returns opens a store on that data each time it is called, as another process would.
pub fn check<S: Store, O: Fn() -> S>(empty: impl Fn() -> O) {
    macro_rules! rules {
        ($($rule:ident,)*) => { [$((stringify!($rule), $rule as fn(Open<'_>))),*] };
    }
    let rules = rules![
        ids_are_unique_within_a_runtime,
        made_up_ids_count_up_and_skip_taken_ones,
        entries_and_blobs_come_back_as_they_went_in,
        writes_in_one_commit_see_each_other,
        a_run_has_one_owner,
        a_released_or_former_owner_is_refused,
        one_of_many_claims_wins,
        halts_belong_to_an_epoch,
        a_question_is_decided_once,
        a_message_is_kept_once_and_in_order,
        anyone_can_leave_bytes_with_a_run_that_exists,
        queries_narrow,
        deleting_removes_one_run_whole,
    ];
    for (name, rule) in rules {
        let open = empty();
        let run = std::panic::AssertUnwindSafe(|| rule(&|| Box::new(open())));
        if let Err(panic) = std::panic::catch_unwind(run) {
            panic!("the store breaks the rule `{name}`: {}", crate::types::Error::panicked(panic));
        }
    }
}

fn write(store: &dyn Store, write: Write) -> Written {
    store.commit(&[write]).unwrap().remove(0)
}

fn create(runtime: &str, id: Option<&str>) -> Write {
    let (runtime, workflow, id) = (runtime.into(), "w".into(), id.map(Into::into));
    Write::Create { runtime, workflow, id, changes: vec![state(RunState::Running)] }
}

fn state(state: RunState) -> Change {
    Change::State(state, format!("now {state}"))
}

fn ask(id: u64, key: &str) -> Change {
    Change::Ask { id, key: key.into(), body: format!("question {id}") }
}

fn owner(written: Written) -> RunRow {
    match written {
        Written::Owner(row) => *row,
        other => panic!("expected to own the run, got {other:?}"),
    }
}

fn new_run(store: &dyn Store, id: &str) -> Lease {
    owner(write(store, create("a", Some(id)))).lease
}

fn change(store: &dyn Store, lease: Lease, changes: impl Into<Vec<Change>>) {
    assert_eq!(write(store, Write::Change(lease, changes.into())), Written::Done);
}

fn row(store: &dyn Store, lease: Lease) -> RunRow {
    let query = RunQuery { numbers: Some(vec![lease.run]), ..RunQuery::default() };
    store.runs(&query).unwrap().remove(0)
}

fn ids_are_unique_within_a_runtime(open: Open<'_>) {
    let (store, id) = (open(), "it's \"1\"; -- 日本 %_");
    let first = owner(write(&*store, create("a", Some(id))));
    assert_eq!((&*first.id, first.lease.epoch, first.state), (id, 1, RunState::Running));
    assert_eq!(write(&*open(), create("a", Some(id))), Written::Refused);
    assert!(owner(write(&*store, create("b", Some(id)))).lease.run > first.lease.run);
    assert_eq!(row(&*open(), first.lease), first);
}

fn made_up_ids_count_up_and_skip_taken_ones(open: Open<'_>) {
    new_run(&*open(), "w:2");
    let next = |runtime| owner(write(&*open(), create(runtime, None)));
    assert_eq!([next("a").id, next("a").id, next("b").id], ["w:1", "w:3", "w:1"]);
    let deleted = next("a").lease;
    assert_eq!(write(&*open(), Write::Delete(deleted)), Written::Done);
    let after = next("a");
    assert_eq!((&*after.id, after.lease.run > deleted.run), ("w:5", true));
}

fn entries_and_blobs_come_back_as_they_went_in(open: Open<'_>) {
    let store = open();
    let (lease, other) = (new_run(&*store, "1"), new_run(&*store, "2"));
    let large = (0..2 << 20).map(|n| n as u8).collect::<Vec<_>>();
    let entries = [(1, vec![]), (2, vec![0, 255]), (7, large.clone()), (u32::MAX.into(), vec![1])];
    change(&*store, other, [Change::Append(1, vec![9]), Change::Put("x".into(), vec![9])]);
    change(&*store, lease, entries.clone().map(|(number, bytes)| Change::Append(number, bytes)));
    change(&*store, lease, [vec![1], large.clone()].map(|bytes| Change::Put("x".into(), bytes)));

    let reader = open();
    assert!(reader.entries(lease.run, 0, 100).unwrap() == entries);
    assert!(reader.entries(lease.run, 1, 2).unwrap() == entries[1..3]);
    assert_eq!(reader.entries(lease.run, u64::MAX, 100).unwrap(), []);
    assert_eq!(reader.entries(other.run + 1, 0, 100).unwrap(), []);
    let last = [lease.run, other.run + 1].map(|run| reader.last_entry(run).unwrap());
    assert_eq!(last, [entries[entries.len() - 1].0, 0]);
    assert!(reader.blob(lease.run, "x").unwrap() == Some(large));
    assert_eq!(reader.blob(lease.run, "y").unwrap(), None);
}

fn writes_in_one_commit_see_each_other(open: Open<'_>) {
    let store = open();
    let lease = new_run(&*store, "1");
    let append = |lease, number| Write::Change(lease, vec![Change::Append(number, vec![])]);
    let written = store.commit(&[
        append(lease, 1),
        Write::Change(lease, vec![state(RunState::Failed)]),
        append(lease, 2),
        Write::Claim(lease, vec![]),
        append(Lease { epoch: 2, ..lease }, 3),
        append(lease, 4),
        create("a", Some("2")),
        create("a", Some("2")),
    ]);
    let applied: Vec<_> = written.unwrap().iter().map(|it| *it != Written::Refused).collect();
    assert_eq!(applied, [true, true, false, true, true, false, true, false]);
    assert_eq!(store.entries(lease.run, 0, 9).unwrap(), [(1, vec![]), (3, vec![])]);
}

fn a_run_has_one_owner(open: Open<'_>) {
    let (first, second) = (open(), open());
    let lease = new_run(&*first, "1");
    for store in [&first, &second] {
        assert_eq!(write(&**store, Write::Claim(lease, vec![])), Written::Refused);
        assert_eq!(write(&**store, Write::Delete(lease)), Written::Refused);
    }
    change(&*first, lease, [Change::Append(1, vec![])]);
    drop(first);
    assert_eq!(row(&*second, lease).state, RunState::Interrupted);
    let unaware = Write::Claim(lease, vec![Change::Append(1, vec![])]);
    assert_eq!(write(&*second, unaware), Written::Refused);
    let taken = owner(write(&*second, Write::Claim(lease, vec![])));
    assert_eq!(
        (taken.lease.epoch, taken.state, &*taken.details),
        (2, RunState::Pending, "now running")
    );
}

fn a_released_or_former_owner_is_refused(open: Open<'_>) {
    let (first, second) = (open(), open());
    let lease = new_run(&*first, "1");
    change(&*first, lease, [state(RunState::Waiting)]);
    let late = || write(&*first, Write::Change(lease, vec![Change::Append(1, vec![])]));
    assert_eq!(late(), Written::Refused);
    let taken = owner(write(&*second, Write::Claim(lease, vec![]))).lease;
    assert_eq!(late(), Written::Refused);
    change(&*second, taken, [state(RunState::Failed)]);
    assert_eq!(write(&*first, Write::Claim(lease, vec![])), Written::Refused);
    assert_eq!(second.entries(lease.run, 0, 9).unwrap(), []);
}

/// How many of four stores get the write through, all at once.
fn race(open: Open<'_>, contested: &Write) -> usize {
    let stores = [(); 4].map(|()| open());
    thread::scope(|scope| {
        let racers =
            stores.each_ref().map(|store| scope.spawn(|| write(&**store, contested.clone())));
        racers
            .map(|racer| racer.join().unwrap())
            .iter()
            .filter(|it| **it != Written::Refused)
            .count()
    })
}

fn one_of_many_claims_wins(open: Open<'_>) {
    let lease = new_run(&*open(), "1");
    assert_eq!(race(open, &Write::Claim(lease, vec![])), 1);
    assert_eq!(race(open, &create("a", Some("2"))), 1);
}

fn halts_belong_to_an_epoch(open: Open<'_>) {
    let (store, other) = (open(), open());
    let lease = new_run(&*store, "1");
    for (asked, stands) in
        [(Halt::Drain, Halt::Drain), (Halt::Stop, Halt::Stop), (Halt::Drain, Halt::Stop)]
    {
        assert_eq!(write(&*other, Write::Halt(lease, asked)), Written::Done);
        assert_eq!(row(&*store, lease).halt, Some(stands));
    }
    change(&*store, lease, [state(RunState::Stopped)]);
    assert_eq!(owner(write(&*store, Write::Claim(lease, vec![]))).halt, None);
    assert_eq!(write(&*other, Write::Halt(lease, Halt::Stop)), Written::Refused);
}

fn a_question_is_decided_once(open: Open<'_>) {
    let store = open();
    let lease = new_run(&*store, "1");
    change(&*store, lease, [ask(1, "g0"), ask(2, "g1"), ask(3, "g2"), Change::Close(3)]);
    let decide = |id| Write::Decide { run: lease.run, id, decision: format!("yes to {id}") };
    assert_eq!([2, 1, 3, 4].map(|id| race(open, &decide(id))), [1, 1, 0, 0]);
    assert_eq!(row(&*store, lease).decisions, 2);

    let later = store.questions(&QuestionQuery { decided_after: Some(1), ..Default::default() });
    let (key, body, decision) = ("g0".into(), "question 1".into(), Some("yes to 1".into()));
    assert_eq!(
        later.unwrap(),
        [QuestionRow { run: lease.run, id: 1, key, body, decision, closed: false }]
    );
}

fn a_message_is_kept_once_and_in_order(open: Open<'_>) {
    let store = open();
    let (lease, other) = (new_run(&*store, "1"), new_run(&*store, "2"));
    // A store need not take any.
    let Ok(first) = store.send(other.run, "m0", "to another") else { return };
    assert!(first && !store.send(other.run + 99, "m0", "to nobody").unwrap());
    let senders = [(); 4].map(|()| open());
    let send = |store: &dyn Store| {
        (0..8).filter(|n| store.send(lease.run, &format!("m{n}"), "hello").unwrap()).count()
    };
    let kept: usize = thread::scope(|scope| {
        let senders = senders.each_ref().map(|store| scope.spawn(|| send(&**store)));
        senders.map(|sender| sender.join().unwrap()).iter().sum()
    });
    assert_eq!((kept, row(&*store, lease).decisions), (8, 8));

    change(&*store, lease, [Change::Close(MESSAGE_IDS + 7)]);
    assert_eq!(send(&*store), 0);
    let (run, decided_after) = (Some(lease.run), Some(6));
    let later =
        store.questions(&QuestionQuery { run, decided_after, open: true, ..Default::default() });
    let (id, key, body, decision) = (MESSAGE_IDS + 8, "m7".into(), "hello".into(), Some("".into()));
    assert_eq!(
        later.unwrap(),
        [QuestionRow { run: lease.run, id, key, body, decision, closed: false }]
    );
}

fn queries_narrow(open: Open<'_>) {
    let store = open();
    new_run(&*open(), "orphan");
    let (done, live) = (new_run(&*store, "done"), new_run(&*store, "live"));
    let other = owner(write(&*store, create("b", Some("other")))).lease;
    change(
        &*store,
        done,
        [ask(1, "g0"), ask(2, "g1"), Change::Close(2), state(RunState::Completed)],
    );
    change(&*store, other, [ask(3, "g0")]);

    let any = RunQuery::default;
    let runs = |query| {
        store.runs(&query).unwrap().into_iter().map(|it| it.id).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(runs(any()), "other live done orphan");
    assert_eq!(runs(RunQuery { runtime: Some("a".into()), limit: Some(2), ..any() }), "live done");
    assert_eq!(runs(RunQuery { runtime: Some("b".into()), id: Some("live".into()), ..any() }), "");
    assert_eq!(runs(RunQuery { workflow: Some("x".into()), ..any() }), "");
    assert_eq!(
        runs(RunQuery { numbers: Some(vec![done.run, live.run, done.run]), ..any() }),
        "live done"
    );
    let ended = Some(vec![RunState::Interrupted, RunState::Completed]);
    assert_eq!(runs(RunQuery { states: ended.clone(), ..any() }), "done orphan");
    assert_eq!(runs(RunQuery { states: ended, limit: Some(1), ..any() }), "done");

    let any = QuestionQuery::default;
    let asked = |query| store.questions(&query).unwrap().iter().map(|it| it.id).collect::<Vec<_>>();
    assert_eq!(asked(any()), [1, 2, 3]);
    assert_eq!(asked(QuestionQuery { runtime: Some("b".into()), ..any() }), [3]);
    assert_eq!(asked(QuestionQuery { run: Some(done.run), open: true, ..any() }), [1]);
    assert_eq!(asked(QuestionQuery { key: Some("g0".into()), ..any() }), [1, 3]);
}

fn anyone_can_leave_bytes_with_a_run_that_exists(open: Open<'_>) {
    let (store, other) = (open(), open());
    let lease = new_run(&*store, "1");
    let leave = |byte| {
        let left = Write::Leave { run: lease.run, name: "x".into(), bytes: vec![byte] };
        (write(&*other, left), store.blob(lease.run, "x").unwrap())
    };
    let before = row(&*store, lease);
    assert_eq!(leave(1), (Written::Done, Some(vec![1])));
    assert_eq!(row(&*store, lease), before);
    change(&*store, lease, [Change::Put("x".into(), vec![]), state(RunState::Interrupted)]);
    assert_eq!(other.blob(lease.run, "x").unwrap(), Some(vec![]));
    assert_eq!(leave(2), (Written::Done, Some(vec![2])));
    assert_eq!(write(&*store, Write::Delete(lease)), Written::Done);
    assert_eq!(leave(3), (Written::Refused, None));
}

fn deleting_removes_one_run_whole(open: Open<'_>) {
    let store = open();
    let leases = ["1", "2"].map(|id| new_run(&*store, id));
    for lease in leases {
        let (entry, blob) = (Change::Append(1, vec![]), Change::Put("x".into(), vec![]));
        change(&*store, lease, [entry, blob, ask(1, "g0"), state(RunState::Completed)]);
    }
    assert_eq!(write(&*store, Write::Delete(leases[0])), Written::Done);
    let held = |Lease { run, .. }| {
        let questions = store.questions(&QuestionQuery { run: Some(run), ..Default::default() });
        let blobs = store.blob(run, "x").unwrap().iter().count();
        [store.entries(run, 0, 9).unwrap().len(), blobs, questions.unwrap().len()]
    };
    assert_eq!(leases.map(held), [[0; 3], [1; 3]]);
    new_run(&*store, "1");
}
