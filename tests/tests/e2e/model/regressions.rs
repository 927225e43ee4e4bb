//! Small cases for corners that generated ones reach too rarely to guard in a short run.

use super::case::*;
use super::{explain, play::Player, reference::Reference, trace::Visit};
use workflow_runtime::Decision;

fn step(id: Id, kind: Kind, text: u8) -> Statement {
    let step = Step { kind, text, uses_item: true, ..Step::default() };
    Statement { id, shape: Shape::Step(step), body: Vec::new() }
}

fn with(mut statement: Statement, change: fn(&mut Step)) -> Statement {
    if let Shape::Step(step) = &mut statement.shape {
        change(step);
    }
    statement
}

fn fan(id: Id, items: &str, fan: Fan, body: Vec<Statement>) -> Statement {
    let items = if items.is_empty() { Items::Found } else { Items::Fixed(items.into()) };
    Statement { id, shape: Shape::Fan(Fan { items, ..fan }), body }
}

fn plain() -> Episode {
    Episode::default()
}

fn failing() -> Episode {
    Episode { failures: 40, ..plain() }
}

fn edit(edit: Edit) -> Episode {
    Episode { edits: vec![edit], ..plain() }
}

/// Plays the episodes under many throws of the dice.
fn check(program: Vec<Statement>, episodes: Vec<Episode>) {
    check_also(program, episodes, |_| true);
}

/// The same, where this program is owed more than the reference can demand of every program.
fn check_also(program: Vec<Statement>, episodes: Vec<Episode>, holds: fn(&Reference) -> bool) {
    let mut case = Case { program, episodes, ..Case::default() };
    for seed in 0..60 {
        case.episodes.iter_mut().enumerate().for_each(|(n, it)| it.dice = hash((seed, n)) % 10_000);
        let mut player = Player::default();
        if let Err(broken) = player.play(&case) {
            panic!("{}", explain(case, &broken));
        }
        assert!(holds(&player.reference), "{case}\n{}", player.log);
    }
}

fn completed(seen: &Reference) -> impl Iterator<Item = &Visit> {
    seen.earlier().filter(|it| it.executed.is_some() && it.value().is_some())
}

#[test]
fn a_wake_replays_the_failure_of_a_once_step() {
    check(vec![step(1, Kind::Once, 0), step(2, Kind::Ask, 0)], vec![failing()]);
}

#[test]
fn a_wake_does_not_bring_back_a_failure_that_was_being_retried() {
    check(vec![step(1, Kind::Once, 0)], vec![failing(), plain()]);
}

#[test]
fn a_wake_starts_the_branches_that_fail_fast_had_started() {
    let options = Fan { fail_fast: true, concurrency: Some(1), ..Fan::default() };
    let body = vec![with(step(2, Kind::Once, 0), |it| it.throws = true)];
    check(vec![fan(1, "ab", options, body)], vec![failing(), plain()]);
}

#[test]
fn a_shifted_list_takes_nothing_from_a_branch_that_has_not_changed() {
    let inner = fan(4, "", Fan::default(), vec![step(5, Kind::Pure, 1)]);
    let options = Fan { concurrency: Some(1), ..Fan::default() };
    check(vec![fan(1, "ab", options, vec![step(2, Kind::Pure, 0), inner])], vec![failing()]);
}

#[test]
fn redoing_a_writer_leaves_its_identical_sibling_alone() {
    let writers = fan(2, "aaa", Fan::default(), vec![step(3, Kind::Write, 0)]);
    let some = Episode { decided: 50, ..plain() };
    check_also(vec![step(1, Kind::Read, 0), writers], vec![failing(), plain(), some], |seen| {
        completed(seen).all(|visit| {
            let key = &visit.place.key;
            let redos =
                seen.rulings.iter().filter(|it| it.key == *key && it.decision == Decision::Redo);
            completed(seen).filter(|it| it.place.key == *key).count() <= 1 + redos.count()
        })
    });
}

#[test]
fn keeping_all_does_not_repeat_the_writer_behind_an_inserted_one() {
    let insert = Edit::Insert { block: 0, at: 0, statement: step(2, Kind::Write, 1) };
    let keep = Episode { order: Some(Order::KeepAll), ..edit(insert) };
    check(vec![step(1, Kind::Write, 0)], vec![plain(), keep]);
}

#[test]
fn a_writer_whose_entry_is_damaged_waits_although_it_has_moved() {
    let damaged = Episode { damage: Some(0), ..edit(Edit::Move(1, 1)) };
    check(vec![step(1, Kind::Write, 0), step(2, Kind::Now, 0)], vec![plain(), damaged]);
}

#[test]
fn a_failed_commit_does_not_hide_an_edit() {
    let program = vec![step(1, Kind::NoCache, 0), step(2, Kind::Pure, 1), step(3, Kind::Pure, 2)];
    check(program, vec![plain(), Episode { cut: Some(Cut::Fault(1)), ..edit(Edit::Move(2, 2)) }]);
}

#[test]
fn a_step_that_is_no_longer_no_cache_was_not_interrupted() {
    let insert = Edit::Insert { block: 0, at: 0, statement: step(2, Kind::Pure, 0) };
    check(vec![step(1, Kind::NoCache, 0)], vec![plain(), edit(insert)]);
}

#[test]
fn a_once_step_can_be_named_for_a_redo_after_a_twin_has_replayed_it() {
    let body =
        vec![step(2, Kind::Read, 0), with(step(3, Kind::Once, 0), |it| it.uses_item = false)];
    let redo = |key| Episode { order: Some(Order::Redo(key)), ..plain() };
    let program = vec![fan(1, "ab", Fan::default(), body)];
    (0..3).for_each(|key| check(program.clone(), vec![plain(), plain(), redo(key)]));
}

#[test]
fn a_writer_that_a_new_outcome_has_renumbered_is_not_repeated() {
    let sometimes = Statement { id: 3, shape: Shape::If, body: vec![step(4, Kind::Pure, 1)] };
    let body = vec![step(2, Kind::Pure, 0), sometimes, step(5, Kind::Write, 0)];
    check(vec![Statement { id: 1, shape: Shape::Helper, body }], vec![failing(), plain()]);
}

#[test]
fn identical_steps_keep_their_samples_behind_an_inserted_one() {
    let insert = Edit::Insert { block: 0, at: 0, statement: step(3, Kind::Pure, 1) };
    check(vec![step(1, Kind::Pure, 0), step(2, Kind::Pure, 0)], vec![plain(), edit(insert)]);
}

#[test]
fn a_list_that_has_lost_its_head_is_not_paid_for_again() {
    let options = Fan { concurrency: Some(1), ..Fan::default() };
    let program =
        vec![step(1, Kind::NoCache, 0), fan(2, "", options, vec![step(3, Kind::Pure, 1)])];
    check_also(program, vec![plain()], |seen| {
        let pure = || completed(seen).filter(|it| it.kind() == Kind::Pure);
        pure().all(|visit| pure().filter(|it| it.request == visit.request).count() == 1)
    });
}

#[test]
fn an_approval_covers_one_execution() {
    let program =
        vec![step(1, Kind::NoCache, 0), step(2, Kind::Approve, 0), step(3, Kind::Read, 0)];
    check(program, vec![Episode { attended: true, ..plain() }]);
}

#[test]
fn an_old_redo_does_not_cover_a_writer_whose_entry_is_damaged() {
    let insert = Edit::Insert { block: 0, at: 0, statement: step(2, Kind::Now, 0) };
    let redone = Episode { order: Some(Order::RedoAll), ..edit(insert) };
    let damaged = Episode { damage: Some(0), ..edit(Edit::Delete(2)) };
    check(vec![step(1, Kind::Write, 0)], vec![plain(), redone, damaged]);
}
