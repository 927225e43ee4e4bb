//! Small cases that generated ones reach too rarely to guard in a short run. Those that were
//! shrunk from a failure keep the ids and dice that decide their luck.

use super::Tally;
use super::case::{Kind::*, *};

fn step(id: Id, kind: Kind, text: u8) -> Statement {
    block(id, Shape::Step(Step { kind, text, ..Step::default() }), [])
}

fn with(mut statement: Statement, change: fn(&mut Step)) -> Statement {
    if let Shape::Step(step) = &mut statement.shape {
        change(step);
    }
    statement
}

fn agent(id: Id, kind: Kind, text: u8) -> Statement {
    with(step(id, kind, text), |it| it.agent = true)
}

/// A writing agent that calls tools in one turn.
fn with_tools(id: Id, text: u8, tools: &[Tool], nested: impl Into<Vec<Statement>>) -> Statement {
    let tools = tools.iter().map(|tool| tool.bit()).sum();
    let step = Step { kind: Write, text, agent: true, tools, turns: 1, ..Step::default() };
    block(id, Shape::Step(step), nested)
}

fn per_item(id: Id, kind: Kind, text: u8) -> Statement {
    with(step(id, kind, text), |it| it.uses_item = true)
}

fn block(id: Id, shape: Shape, body: impl Into<Vec<Statement>>) -> Statement {
    Statement { id, shape, body: body.into() }
}

fn items(items: &str) -> Items {
    Items::Fixed(items.into())
}

fn fan(list: &str) -> Shape {
    Shape::Fan(Fan { items: items(list), ..Fan::default() })
}

fn case(dice: u64, program: impl Into<Vec<Statement>>, episodes: impl Into<Vec<Episode>>) -> Case {
    Case { dice, program: program.into(), episodes: episodes.into(), ..Case::default() }
}

fn plain() -> Episode {
    Episode::default()
}

fn edited(edit: Edit) -> Episode {
    Episode { edits: vec![edit], ..plain() }
}

/// Cuts the case's episode with this number short at each point in turn.
fn check(case: Case, episode: usize, cut: Cut) {
    let mut tally = Tally::default();
    tally.play_with_each_cut(0, case, episode, &[cut]);
    tally.expect(&[]);
}

#[test]
fn a_no_cache_step_leaves_the_failures_of_its_twin_alone() {
    let tries = block(4, Shape::Retry, [with(agent(5, Pure, 0), |it| it.throws = true)]);
    check(
        Case { failures: 50, ..case(6128, [agent(3, NoCache, 0), tries], [plain()]) },
        0,
        Cut::Crash,
    );
}

#[test]
fn a_refusal_does_not_clear_the_doubt_that_an_earlier_try_has_left() {
    check(Case { failures: 50, ..case(6881, [step(5, Idempotent, 1)], [plain()]) }, 0, Cut::Stop);
}

#[test]
fn a_step_that_was_cut_off_and_has_completed_puts_no_other_in_doubt() {
    let both = block(2, fan("a"), [step(3, Idempotent, 2), step(4, Idempotent, 0)]);
    check(case(7602, [both], [plain()]), 0, Cut::Stop);
}

#[test]
fn a_branch_that_has_no_turn_yet_leaves_its_twins_answer_alone() {
    let inner = block(10, Shape::Open(items("ab")), [step(12, Pure, 3)]);
    let race = block(9, Shape::Race(items("ab")), [inner, step(15, Pure, 3)]);
    let episodes = [Episode { latency: Some(0), ..plain() }, Episode { limit: Some(1), ..plain() }];
    check(case(4718, [race], episodes), 0, Cut::Drain);
}

#[test]
fn a_loser_that_never_executes_does_not_keep_the_run_from_waiting() {
    let race =
        block(1, Shape::Race(items("ab")), [step(3, Idempotent, 31), per_item(6, Idempotent, 4)]);
    let slow = Episode { latency: Some(6), ..plain() };
    check(case(498, [race, step(10, Ask, 18)], [slow.clone(), slow]), 0, Cut::Crash);
}

#[test]
fn the_effect_of_a_loser_holds_up_no_later_one() {
    let race = block(1, Shape::Race(items("aa")), [agent(2, Pure, 0), agent(3, Write, 0)]);
    check(case(7009, [race, agent(5, Write, 1)], [plain()]), 0, Cut::Crash);
}

#[test]
fn branches_that_share_a_once_step_keep_their_own_effects() {
    let both = block(5, fan("ab"), [step(6, Once, 0), step(7, Write, 0)]);
    let drained = Episode { cut: Some((Cut::Drain, 8)), ..plain() };
    check(case(5131, [both], [drained, plain()]), 1, Cut::Stop);
}

#[test]
fn so_do_branches_that_share_it_in_a_fan_out_of_their_own() {
    let both = block(1, fan("ab"), [block(2, fan("a"), [step(3, Once, 27)]), step(5, Write, 6)]);
    let first = Episode { latency: Some(5), cut: Some((Cut::Crash, 14)), ..plain() };
    check(case(7668, [both], [first, Episode { latency: Some(4), ..plain() }]), 1, Cut::Crash);
}

#[test]
fn an_effect_rests_on_what_came_before_a_shared_once_step() {
    let fails = block(4, Shape::Fan(Fan::default()), [per_item(5, Idempotent, 0)]);
    let shares = block(21, fan("a"), [step(23, Idempotent, 0), per_item(24, Idempotent, 0)]);
    let case = case(8018, [step(2, Idempotent, 0), fails, shares], [plain(), plain()]);
    check(Case { revised: true, failures: 50, ..case }, 1, Cut::Crash);
}

#[test]
fn a_once_step_rests_on_the_branch_that_executed_it() {
    let all = block(1, fan("aba"), [step(3, Pure, 0), step(6, Once, 0)]);
    check(
        Case { revised: true, failures: 15, ..case(8031, [all], [plain(), plain()]) },
        1,
        Cut::Crash,
    );
}

#[test]
fn a_new_approval_covers_the_try_after_a_rejected_doubt() {
    let gate = with(step(3, Approve, 22), |it| (it.deadline, it.throws) = (true, true));
    let tries =
        block(1, Shape::Retry, [gate, with(step(2, Idempotent, 46), |it| it.throws = true)]);
    let late = Episode { pause: 100, ..plain() };
    check(Case { failures: 15, ..case(2084, [tries], [plain(), late]) }, 1, Cut::Crash);
}

#[test]
fn a_gate_that_waits_keeps_its_question_when_one_before_it_is_deleted() {
    let decided = Episode { decided: 100, ..plain() };
    let episodes = [plain(), decided, edited(Edit::Delete(5))];
    check(
        Case { revised: true, ..case(7291, [step(5, Ask, 1), step(6, Ask, 0)], episodes) },
        2,
        Cut::Crash,
    );
}

#[test]
fn a_loser_leaves_the_outcome_of_a_later_twin_alone() {
    let race =
        block(5, Shape::Race(items("ab")), [with(per_item(6, Write, 0), |it| it.retries = 2)]);
    let later = block(7, Shape::Open(items("abc")), [per_item(9, Write, 0)]);
    check(Case { failures: 30, ..case(3783, [race, later], [plain()]) }, 0, Cut::Crash);
}

#[test]
fn a_step_that_is_kept_does_not_execute() {
    let program = [
        block(4, Shape::Join, []),
        step(6, Pure, 48),
        block(8, fan("ab"), [per_item(9, Write, 29)]),
    ];
    let insert = edited(Edit::Insert { block: 4, at: 0, statement: step(15, Once, 12) });
    let case = case(4130, program, [plain(), insert, edited(Edit::Items(8, "ba".into()))]);
    check(Case { revised: true, ..case }, 2, Cut::Crash);
}

#[test]
fn an_effect_waits_until_the_order_that_it_depends_on_is_stored() {
    let both = block(5, Shape::Open(items("aa")), [step(7, Pure, 0)]);
    let program = [both, with(step(9, Write, 0), |it| it.uses_last = true)];
    check(case(7937, program, [Episode { latency: Some(4), ..plain() }]), 0, Cut::Fault);
}

#[test]
fn a_writer_whose_entry_is_damaged_waits_although_it_has_moved() {
    let damaged = Episode { damage: Some(0), ..edited(Edit::Move(1, 1)) };
    let case = case(0, [step(1, Write, 23), step(2, Write, 42)], [plain(), damaged]);
    check(Case { revised: true, ..case }, 1, Cut::Crash);
}

#[test]
fn a_patch_in_a_branch_releases_no_effect_after_the_join() {
    let patched = block(8, fan(""), [block(9, Shape::Patched, [step(10, Write, 13)])]);
    let program = [patched, with(step(11, Write, 27), |it| it.uses_last = true)];
    let case = case(0, program, [plain(), edited(Edit::Items(8, "a".into()))]);
    check(Case { revised: true, ..case }, 1, Cut::Crash);
}

#[test]
fn a_new_emit_waits_for_an_effect_that_the_run_has_not_come_to() {
    let insert = edited(Edit::Insert { block: 0, at: 0, statement: step(3, Emit, 0) });
    let case = case(0, [step(1, Write, 0), step(2, Ask, 0)], [plain(), insert]);
    check(Case { revised: true, ..case }, 1, Cut::Crash);
}

#[test]
fn new_instructions_apply_only_ahead_of_the_effects() {
    let program = [agent(1, Pure, 0), step(2, Write, 0), step(3, Ask, 0)];
    let case = case(0, program, [plain(), edited(Edit::Redefine(1))]);
    check(Case { revised: true, ..case }, 1, Cut::Crash);
}

#[test]
fn a_fork_comes_to_a_once_step_that_its_original_has_not() {
    let fork = Episode { start: Start::Fork, ..plain() };
    let case = case(9045, [step(19, Ask, 0), step(37, Once, 1)], [plain(), fork]);
    check(Case { revised: true, ..case }, 1, Cut::Crash);
}

#[test]
fn leave_for_a_new_effect_is_none_to_repeat_the_one_behind_it() {
    let insert = Edit::Insert { block: 0, at: 0, statement: step(3, Write, 0) };
    let case = case(0, [agent(8, Write, 1)], [plain(), edited(Edit::Redefine(8)), edited(insert)]);
    check(Case { revised: true, ..case }, 2, Cut::Crash);
}

#[test]
fn keeping_a_result_for_a_new_step_does_not_repeat_its_own() {
    let insert = Edit::Insert { block: 0, at: 0, statement: agent(7, Write, 18) };
    let both = Episode { edits: vec![Edit::Redefine(2), insert], ..plain() };
    check(Case { revised: true, ..case(0, [agent(2, Write, 24)], [plain(), both]) }, 1, Cut::Crash);
}

#[test]
fn keeping_all_gives_no_step_the_value_of_an_emit() {
    let program =
        [block(2, Shape::Join, [step(3, Emit, 3)]), with(step(4, Write, 0), |it| it.throws = true)];
    let keep = Episode { start: Start::KeepAll, ..edited(Edit::Move(2, 1)) };
    check(
        Case { revised: true, failures: 50, ..case(3189, program, [plain(), keep]) },
        1,
        Cut::Crash,
    );
}

#[test]
fn a_step_that_is_inserted_before_a_damaged_one_does_not_clear_it() {
    let insert = edited(Edit::Insert { block: 0, at: 0, statement: step(9, Once, 35) });
    let case = case(6061, [step(5, Write, 18)], [plain(), Episode { damage: Some(0), ..insert }]);
    check(Case { revised: true, edits_in: EditsIn::Code, ..case }, 1, Cut::Crash);
}

#[test]
fn a_failure_stands_when_an_edit_moves_it_behind_its_effect() {
    let program = [block(1, fan("a"), [step(4, Pure, 0)]), step(5, Write, 1)];
    let case = case(9088, program, [plain(), edited(Edit::Move(1, 1))]);
    check(Case { revised: true, failures: 15, edits_in: EditsIn::Code, ..case }, 1, Cut::Crash);
}

#[test]
fn an_agent_does_not_take_the_answer_of_its_twin_in_its_own_tool() {
    let twin = with(with_tools(7, 0, &[Tool::Approved], []), |it| it.turns = 0);
    let outer = with_tools(6, 0, &[Tool::Workflow], [twin, step(8, Ask, 0)]);
    check(case(5624, [outer], [plain()]), 0, Cut::Drain);
}

#[test]
fn a_failed_write_parts_no_turn_from_its_session() {
    check(case(2455, [with_tools(3, 1, &[Tool::Plain], [])], [plain()]), 0, Cut::Fault);
}

#[test]
fn a_race_ends_although_its_loser_waits_in_a_tool() {
    let race = block(1, Shape::Race(items("ab")), [with_tools(4, 41, &[Tool::ApprovedOnce], [])]);
    check(Case { failures: 50, ..case(6811, [race], [plain()]) }, 0, Cut::Crash);
}

#[test]
fn an_effect_in_the_tool_of_a_loser_holds_up_no_later_one() {
    let loser = with_tools(6, 0, &[Tool::Workflow], [step(7, Write, 0), step(10, Approve, 1)]);
    let program =
        [block(1, Shape::Race(items("ab")), [loser]), step(23, Approve, 1), step(20, Write, 0)];
    check(case(5131, program, [plain()]), 0, Cut::Drain);
}

/// An agent that writes, and soon waits for a person.
fn waiting_writer(id: Id) -> Statement {
    with(with_tools(id, 0, &[Tool::Plain, Tool::Approved], []), |it| {
        (it.uses_item, it.turns) = (true, 2);
    })
}

/// Makes the edit after a crash at each point, and expects agents to go on all the same. It gives how
/// often a person had to keep a step.
fn check_edit(dice: u64, program: impl Into<Vec<Statement>>, edit: Edit) -> u64 {
    let case = Case { revised: true, ..case(dice, program, [plain(), edited(edit)]) };
    let mut tally = Tally::default();
    tally.play_with_each_cut(0, case, 0, &[Cut::Crash]);
    let kept = tally.counts["steps kept"];
    tally.expect(&["agents gone on after an edit", "tool effects"]);
    kept
}

#[test]
fn agents_keep_their_turns_when_their_list_shifts() {
    let agent = with(with_tools(2, 25, &[Tool::Plain, Tool::ApprovedOnce], []), |it| {
        (it.uses_item, it.retries) = (true, 1);
    });
    let episodes = [plain(), edited(Edit::Items(1, "dab".into()))];
    let case = case(8677, [block(1, fan("ab"), [agent])], episodes);
    check(Case { revised: true, failures: 50, ..case }, 1, Cut::Crash);
}

#[test]
fn an_agent_that_goes_on_waits_for_a_skipped_effect_and_does_not_then_start_over() {
    check_edit(1, [step(1, Write, 1), waiting_writer(2)], Edit::Delete(1));
}

#[test]
fn an_agent_that_has_written_goes_on_under_new_instructions() {
    assert_eq!(check_edit(1, [waiting_writer(2)], Edit::Redefine(2)), 0);
}

#[test]
fn an_agent_that_has_only_read_starts_over_under_new_instructions() {
    let reader = with(with_tools(2, 0, &[Tool::Read], []), |it| it.kind = Read);
    let case = case(1, [reader], [plain(), edited(Edit::Redefine(2))]);
    check(Case { revised: true, ..case }, 0, Cut::Crash);
}

#[test]
fn an_approval_stays_with_its_call_although_another_has_the_same_once_key() {
    let agent = with(with_tools(7, 0, &[Tool::Plain, Tool::ApprovedOnce], []), |it| it.turns = 2);
    let both = block(1, fan("ab"), [block(6, Shape::Join, [agent])]);
    let mut tally = Tally::default();
    tally.play(0, &case(2585, [both], [plain(), plain()]));
    tally.expect(&["calls approved"]);
}
