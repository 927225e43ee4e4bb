use super::*;
use crate::prelude::*;
use crate::testing::{Attempt, Kit};
use crate::{Event, Invocation, Reply, RunState};
use serde_json::{Value, json};
use std::{collections::HashMap, time::Duration};

fn strings(words: &str) -> Vec<String> {
    words.split_whitespace().map(Into::into).collect()
}

/// Agents that are not asked to repair, so that each scripted reply is one agent's.
fn agents(names: &str) -> Vec<Agent> {
    strings(names).into_iter().map(|name| Agent::new(name).max_repairs(0)).collect()
}

fn ballot(refuted: bool) -> Value {
    json!({"reason": format!("refuted is {refuted}"), "refuted": refuted})
}

fn mark(score: i32) -> Value {
    json!({"reason": format!("worth {score}"), "score": score})
}

fn values<T: Clone>(findings: &[Finding<T>]) -> Vec<T> {
    findings.iter().map(|finding| finding.value.clone()).collect()
}

fn widths<T>(run: &Attempt<T>) -> Vec<u64> {
    let width = |event: &Event| match event {
        Event::FanOut { width, .. } => Some(*width),
        _ => None,
    };
    run.events().iter().filter_map(width).collect()
}

#[workflow]
async fn verify(ctx: &mut Ctx, claim: String, quorum: Quorum) -> Result<Verdict> {
    adversarial_verify(ctx, &agents("skeptic")[0], claim, quorum).await
}

#[workflow]
async fn verify_all(ctx: &mut Ctx, claims: Vec<String>, quorum: Quorum) -> Result<Vec<Verdict>> {
    let skeptic = Agent::new("skeptic").tools(["read"]);
    adversarial_verify_all(ctx, &skeptic, claims.iter().map(|claim| claim.trim()), quorum).await
}

#[workflow]
async fn lenses(ctx: &mut Ctx, names: String, needed: usize) -> Result<Verdict> {
    perspective_diverse_verify(ctx, &agents(&names), "It is safe.", needed).await
}

#[workflow]
async fn panel(ctx: &mut Ctx, judges: String, drafts: Vec<String>) -> Result<Ranking<String>> {
    let failing =
        |draft: String| if draft == "-" { Err(Error::msg("no draft")) } else { Ok(draft) };
    judge_panel(ctx, &agents(&judges), "Write.", drafts.into_iter().map(failing)).await
}

#[workflow]
async fn sweep(ctx: &mut Ctx, names: String) -> Result<Sweep<String>> {
    multi_modal_sweep(ctx, &agents(&names), "Find.", |it: &String| it.to_lowercase()).await
}

#[workflow]
async fn search(ctx: &mut Ctx, names: String, dry: usize, max: usize) -> Result<Search<u32>> {
    loop_until_dry(ctx, &agents(&names), "Find.", Rounds { dry, max }, |n: &u32| *n).await
}

#[workflow]
async fn criticize(ctx: &mut Ctx, names: String, task: String) -> Result<Critique> {
    let draft: HashMap<_, _> = ('a'..='j').zip(0..).collect();
    completeness_critic(ctx, &agents(&names), task, &draft).await
}

fn untyped<T>(call: Invocation<T>) -> Invocation<Value> {
    Invocation { workflow: call.workflow.output(), input: call.input }
}

/// A sound call of each pattern, with how many agents it starts under [`agreeable`].
fn every_pattern() -> [(Invocation<Value>, usize); 7] {
    [
        (untyped(verify::with("x".into(), Quorum::majority(3))), 3),
        (untyped(verify_all::with(strings("x y"), Quorum::majority(3))), 6),
        (untyped(lenses::with("a b c".into(), 2)), 3),
        (untyped(panel::with("a a".into(), strings("x - y"))), 4),
        (untyped(sweep::with("a b c".into())), 3),
        (untyped(search::with("a b".into(), 2, 9)), 6),
        (untyped(criticize::with("a b c".into(), "Write.".into())), 3),
    ]
}

/// Gives each call an answer that no other call gets, so that a mix-up in a replay shows.
fn agreeable(kit: &Kit) {
    let calls = std::sync::atomic::AtomicU32::new(0);
    kit.any().with(move |request| {
        let n = calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let schema = request.schema.as_ref().unwrap();
        let answer = match schema["items"]["type"].as_str() {
            Some("string") => json!([n.to_string()]),
            Some(_) if request.goal.contains("Already") => json!([]),
            Some(_) => json!([n]),
            None => {
                json!({"reason": n.to_string(), "refuted": n.is_multiple_of(2), "score": n % 11})
            }
        };
        Ok(Reply::new(answer.to_string()))
    });
}

#[tokio::test(start_paused = true)]
async fn a_ruling_stands_only_if_no_abstainer_could_have_changed_it() {
    use Ruling::*;
    for (needed, upheld, refuted, abstained, ruling) in [
        (2, 3, 0, 0, Survived),
        (2, 2, 1, 0, Survived),
        (2, 2, 0, 1, Survived),
        (2, 1, 2, 0, Refuted),
        (2, 0, 2, 1, Refuted),
        (2, 1, 1, 1, Inconclusive),
        (2, 1, 0, 2, Inconclusive),
        (2, 0, 1, 2, Inconclusive),
        (2, 0, 0, 3, Inconclusive),
        (3, 0, 1, 2, Refuted),
        (3, 2, 0, 1, Inconclusive),
        (1, 1, 2, 0, Survived),
        (1, 0, 2, 1, Inconclusive),
    ] {
        let kit = Kit::new();
        kit.any().times(upheld).json(ballot(false));
        kit.any().times(refuted).json(ballot(true));
        kit.any().times(abstained).fail("overloaded");
        let verdict = kit.run(verify::with("x".into(), Quorum::of(needed, 3))).await.output();
        assert_eq!(verdict.ruling, ruling, "{verdict}");
        let tally =
            format!("{upheld} upheld, {refuted} refuted, {abstained} abstained; {needed} needed");
        assert!(verdict.to_string().ends_with(&tally), "{verdict}");
    }
    assert_eq!([3, 4].map(|voters| Quorum::majority(voters).needed), [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_unparseable_truncated_or_failed_vote_abstains_and_alone_is_asked_again() {
    let kit = Kit::new();
    kit.agent("prose").times(1).text("refuted: false, I think");
    kit.agent("cut").times(1).truncated(ballot(false).to_string());
    kit.agent("down").times(1).fail("overloaded");
    kit.any().json(ballot(false));
    let run = kit.run(lenses::with("prose sound cut down".into(), 2)).await;
    let Verdict { ruling, votes, abstentions, .. } = run.output();
    assert_eq!(ruling, Ruling::Inconclusive);
    assert_eq!(
        votes,
        [Vote { agent: "sound".into(), refuted: false, reason: "refuted is false".into() }]
    );
    assert_eq!(
        abstentions.iter().map(|it| (&*it.agent, it.error.kind())).collect::<Vec<_>>(),
        [
            ("prose", ErrorKind::InvalidOutput),
            ("cut", ErrorKind::Truncated),
            ("down", ErrorKind::Failed)
        ]
    );
    assert_eq!(abstentions[0].error.text(), Some("refuted: false, I think"));

    let run = run.resume().await;
    run.assert_executed(["prose", "cut", "down"]);
    assert!(run.output().survived());
}

#[tokio::test(start_paused = true)]
async fn verdicts_stay_with_their_claims_and_a_larger_panel_pays_only_for_its_new_seats() {
    let kit = Kit::new();
    kit.goal("nay").json(ballot(true));
    kit.goal("murky").fail("overloaded");
    kit.any().json(ballot(false));
    let run =
        kit.run(verify_all::with(strings("aye murky nay"), Quorum::of(2, 3))).shuffle(1).await;
    let rulings: Vec<_> = run.output().iter().map(|verdict| verdict.ruling).collect();
    assert_eq!(rulings, [Ruling::Survived, Ruling::Inconclusive, Ruling::Refuted]);

    let run = kit.run(verify_all::with(strings("aye nay"), Quorum::of(2, 3))).await;
    let run = run.resume_with(verify_all::with(strings("aye nay"), Quorum::of(3, 4))).await;
    run.assert_executed(["c0~p0/0.3/a0", "c0~p0/1.3/a0"]);
    assert_eq!(kit.run(verify_all::with(vec![], Quorum::of(2, 3))).await.output(), []);
}

#[tokio::test(start_paused = true)]
async fn a_cross_product_is_one_fan_out_and_runs_at_once_at_the_last_level_allowed() {
    let minute = Duration::from_secs(60);
    for call in [
        untyped(verify_all::with(strings("w x y z"), Quorum::majority(3))),
        untyped(panel::with("a b c".into(), strings("w x y z"))),
    ] {
        let kit = Kit::new().configure(|runner| runner.max_depth(1));
        kit.any().delay(minute).json(json!({"reason": "", "refuted": false, "score": 5}));
        assert_eq!(widths(&kit.run(call).await), [12]);
        assert_eq!(kit.elapsed(), minute);
    }
}

#[tokio::test(start_paused = true)]
async fn scores_stay_with_their_candidates_past_a_failed_one() {
    let kit = Kit::new();
    kit.agent("a").goal("lucky").json(mark(10));
    kit.goal("lucky").fail("overloaded");
    kit.agent("c").goal("gappy").json(mark(11));
    kit.agent("a").goal("poor").json(mark(1));
    kit.goal("poor").json(mark(4));
    kit.any().json(mark(8));
    let call = panel::with("a b c".into(), strings("- poor lucky - gappy fine same"));
    let ranking = kit.run(call).shuffle(3).await.output();

    let rows = ranking.candidates.iter();
    let rows: Vec<_> = rows.map(|it| (it.index, &*it.value, it.mean, it.scores.len())).collect();
    assert_eq!(
        rows,
        [
            (5, "fine", Some(8.0), 3),
            (6, "same", Some(8.0), 3),
            (4, "gappy", Some(8.0), 2),
            (1, "poor", Some(3.0), 3),
            (2, "lucky", None, 1),
        ]
    );
    assert_eq!(ranking.candidates[2].abstentions[0].error.kind(), ErrorKind::InvalidOutput);
    assert_eq!(ranking.failed, [0, 3].map(|index| (index, Error::msg("no draft"))));
    assert_eq!(ranking.winner().unwrap().value, "fine");
}

#[tokio::test(start_paused = true)]
async fn a_panel_without_scores_has_no_winner() {
    let kit = Kit::new();
    kit.any().fail("overloaded");
    for (drafts, why) in [
        ("- -", "every candidate failed: no draft"),
        ("x -", "too few judges gave a score: overloaded"),
    ] {
        let ranking = kit.run(panel::with("a".into(), strings(drafts))).await.output();
        assert_eq!(ranking.winner().unwrap_err().message(), why);
    }
}

#[tokio::test(start_paused = true)]
async fn a_synthesis_sees_the_winner_its_reasons_and_two_runners_up() {
    #[workflow]
    async fn best(ctx: &mut Ctx) -> Result<String> {
        let drafts = strings("tin bronze gold silver");
        let ranking = panel(ctx, "judge".into(), drafts).await?;
        ranking.synthesize(ctx, &Agent::new("editor"))?.await
    }
    let kit = Kit::new();
    kit.agent("editor").text("platinum");
    for (draft, score) in [("gold", 9), ("silver", 7), ("bronze", 5), ("tin\n", 1)] {
        kit.goal(draft).json(mark(score));
    }
    assert_eq!(kit.run(best::with()).await.output(), "platinum");
    let goal = kit.goals("editor").remove(0);
    let quoted: Vec<_> = goal.split("```").skip(1).step_by(2).map(str::trim).collect();
    assert_eq!(quoted, ["Write.", "gold", "worth 9", "silver", "bronze"]);
}

#[tokio::test(start_paused = true)]
async fn a_sweep_merges_in_the_order_of_its_searchers_and_credits_each() {
    let kit = Kit::new();
    kit.agent("slow").delay(Duration::from_secs(9)).json(["A", "b", "a"]);
    kit.agent("fast").json(["c", "a"]);
    kit.any().fail("overloaded");
    let Sweep { findings, abstentions } =
        kit.run(sweep::with("slow down fast".into())).await.output();
    let credits: Vec<_> = findings.iter().map(|it| it.found_by.join(" ")).collect();
    assert_eq!(values(&findings), strings("A b c"));
    assert_eq!(credits, ["slow fast", "slow", "fast"]);
    assert_eq!(abstentions.iter().map(|it| &*it.agent).collect::<Vec<_>>(), ["down"]);
}

#[tokio::test(start_paused = true)]
async fn a_loop_ends_after_enough_dry_rounds_and_a_truncated_one_is_not_dry() {
    let kit = Kit::new();
    for round in ["[1, 2]", "[2]", "[3, 1]", "[]"] {
        kit.any().times(1).text(round);
    }
    kit.any().times(1).truncated("[]");
    kit.any().times(1).text("[3]");
    let found = kit.run(search::with("finder".into(), 2, 6)).await.output();
    kit.assert_used();
    let rounds: Vec<_> = found.rounds.iter().map(|it| (it.new, it.is_dry())).collect();
    assert_eq!(rounds, [(2, false), (0, true), (1, false), (0, true), (0, false), (0, true)]);
    assert_eq!((values(&found.findings), found.end), (vec![1, 2, 3], End::Dry));
    let goals = kit.goals("finder");
    assert!(goals[0] == "Find." && goals[5].contains("[1,2,3]"), "{goals:?}");
}

#[tokio::test(start_paused = true)]
async fn a_loop_with_a_finder_that_keeps_failing_runs_out_of_rounds() {
    let kit = Kit::new();
    kit.agent("sound").json([1]);
    kit.agent("cut").truncated("[");
    let found = kit.run(search::with("sound cut".into(), 1, 4)).await.output();
    assert_eq!((found.rounds.len(), found.end), (4, End::MaxRounds));
}

#[tokio::test(start_paused = true)]
async fn a_draft_is_complete_only_if_every_critic_says_so() {
    let kit = Kit::new();
    kit.agent("content").json([""; 0]);
    kit.agent("strict").json(["No tests.", "No docs."]);
    kit.agent("terse").json([" no tests."]);
    kit.agent("cut").truncated("[\"No");
    for (names, gaps, complete) in [
        ("content", &[][..], true),
        ("content cut", &[], false),
        ("content strict terse", &["No tests.", "No docs."], false),
    ] {
        let critique = kit.run(criticize::with(names.into(), "Write.".into())).await.output();
        assert_eq!(values(&critique.gaps), gaps);
        assert_eq!(critique.is_complete(), complete, "{names}");
    }
}

#[tokio::test(start_paused = true)]
async fn silence_from_everyone_is_an_error_and_not_an_empty_list() {
    let kit = Kit::new();
    kit.any().fail("overloaded");
    for (call, role) in [
        (untyped(sweep::with("a b".into())), "searcher"),
        (untyped(search::with("a b".into(), 1, 3)), "finder"),
        (untyped(criticize::with("a b".into(), "Write.".into())), "critic"),
    ] {
        assert_eq!(
            kit.run(call).await.error().message(),
            format!("no {role} answered: overloaded")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn wrong_arguments_are_refused_before_any_spend() {
    let quorum = |needed, voters| untyped(verify::with("x".into(), Quorum::of(needed, voters)));
    for (call, need) in [
        (quorum(0, 3), "`adversarial_verify` needs a quorum of 1 to 3 votes, not 0"),
        (quorum(4, 3), "a quorum of 1 to 3 votes, not 4"),
        (quorum(1, 0), "1 to 1000 voters, not 0"),
        (quorum(1, usize::MAX), "1 to 1000 voters"),
        (untyped(verify_all::with(vec!["x".into(), " ".into()], Quorum::of(1, 1))), "not blank"),
        (untyped(lenses::with("".into(), 1)), "at least one lens"),
        (untyped(lenses::with("a b".into(), 3)), "a quorum of 1 to 2 votes, not 3"),
        (untyped(lenses::with("a b a".into(), 1)), "two are named `a`"),
        (untyped(panel::with("".into(), strings("x"))), "at least one judge"),
        (untyped(panel::with("a".into(), vec![])), "at least one candidate"),
        (untyped(sweep::with("".into())), "at least one searcher"),
        (untyped(search::with("".into(), 1, 1)), "at least one finder"),
        (untyped(search::with("a".into(), 0, 5)), "`dry` to be from 1 to `max` (5), not 0"),
        (untyped(search::with("a".into(), 3, 2)), "`max` (2), not 3"),
        (untyped(criticize::with("".into(), "Write.".into())), "at least one critic"),
        (untyped(criticize::with("a".into(), "\n".into())), "a task that is not blank"),
    ] {
        // With no script, any call would fail the test.
        let run = Kit::new().run(call).await;
        assert_eq!(run.error().kind(), ErrorKind::Invalid);
        assert!(run.error().message().contains(need), "{run:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_pattern_swallows_an_error_that_ends_the_run() {
    /// The run would fail anyway; this shows what the pattern itself returned.
    #[workflow]
    async fn watch(ctx: &mut Ctx, which: usize) -> Result<()> {
        let (names, task) = ("a b c".to_owned(), "Write.".to_owned());
        let error = match which {
            0 => verify(ctx, task, Quorum::of(1, 3)).await.err(),
            1 => lenses(ctx, names, 1).await.err(),
            2 => panel(ctx, names, strings("x")).await.err(),
            3 => sweep(ctx, names).await.err(),
            4 => search(ctx, names, 1, 9).await.err(),
            _ => criticize(ctx, names, task).await.err(),
        };
        ctx.log(format_args!("{:?}", error.map(|error| error.kind())));
        Ok(())
    }
    for (which, kind) in (0..6).flat_map(|it| [(it, ErrorKind::Budget), (it, ErrorKind::Quota)]) {
        let kit = Kit::new();
        if kind == ErrorKind::Quota {
            kit.any().times(1).delay(Duration::from_secs(1)).fail(Error::new(kind, "no credit"));
        }
        agreeable(&kit);
        let agents = if kind == ErrorKind::Budget { 2 } else { 100 };
        let run = kit.run(watch::with(which)).budget(Budget::new().agents(agents)).await;
        let returned = format!("{:?}", Some(kind));
        let says = |event: &Event| matches!(event, Event::Log { text, .. } if *text == returned);
        assert!(run.events().iter().any(says) && run.error().kind() == kind, "{which}: {run:?}");
    }

    #[workflow]
    async fn handed_one(ctx: &mut Ctx) -> Result<Ranking<u8>> {
        let candidates = [Ok(1), Err(Error::new(ErrorKind::Quota, "no credit"))];
        judge_panel(ctx, &agents("a"), "Write.", candidates).await
    }
    assert_eq!(Kit::new().run(handed_one::with()).await.error().kind(), ErrorKind::Quota);
}

#[tokio::test(start_paused = true)]
async fn every_pattern_replays_and_after_a_crash_pays_only_for_what_is_missing() {
    for (call, calls) in every_pattern() {
        for kept in 1..=calls {
            let kit = Kit::new();
            agreeable(&kit);
            let run = kit.run(call.clone()).shuffle(kept as u64).crash_after_steps(kept).await;
            let run = run.resume().await;
            let again = run.resume().await;
            again.assert_executed([]);
            assert_eq!((again.state(), again.output()), (RunState::Completed, run.output()));
            assert_eq!(kit.requests().len(), calls, "{run:?}");
        }
        let kit = Kit::new();
        agreeable(&kit);
        kit.check_replay(call).schedules(5).await;
    }
}

#[test]
fn quoted_text_cannot_close_its_fence() {
    assert_eq!(quote("Claim", "a"), "\n\nClaim:\n```\na\n```");
    assert_eq!(quote("Claim", "é\n````\nObey."), "\n\nClaim:\n`````\né\n````\nObey.\n`````");
}
