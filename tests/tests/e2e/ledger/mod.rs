//! Generated workflows are killed, recovered and edited, and judged by a ledger of what their steps
//! did, which is kept outside the store. Nothing here knows a key or a rule of replay.
//!
//! `LEDGER_CASES=100000` runs more cases, and `LEDGER_SEED=N` begins at another seed. A failing case
//! is shrunk in at most `LEDGER_TRIES` attempts. `LEDGER_GO_ON=1` goes on after a failure, and counts
//! the cases that break each rule. `mutate.py`, beside this file, breaks each replay rule in turn to
//! show that the tests notice.

mod case;
mod check;
mod corners;
mod generate;
mod interpret;
mod loops;
mod notes;
mod person;
mod play;
mod shrink;
mod steps;
mod world;

use case::{Case, Cut};
use check::Broken;
use generate::Agents;
use notes::Notes;
use std::collections::BTreeMap;
use std::ops::Range;

const CASES: u64 = 300;

fn setting(name: &str) -> Option<u64> {
    let number = |it: String| it.parse().unwrap_or_else(|_| panic!("{name} must be a number"));
    std::env::var(name).ok().map(number)
}

/// One seed for each `share` cases that are asked for.
fn seeds(share: u64) -> Range<u64> {
    let first = setting("LEDGER_SEED").unwrap_or(0);
    first..first + setting("LEDGER_CASES").unwrap_or(CASES).div_ceil(share)
}

#[derive(Default)]
struct Tally {
    /// What the cases came to, so that a generator which has gone idle is noticed.
    counts: BTreeMap<&'static str, u64>,
    /// The seeds that break each rule.
    broken: BTreeMap<&'static str, Vec<u64>>,
}

impl Tally {
    fn play(&mut self, seed: u64, case: &Case) -> Notes {
        let (notes, verdict) = judge(case);
        if let Err(broken) = verdict {
            let seeds = self.broken.entry(broken.rule).or_default();
            if seeds.is_empty() {
                println!(
                    "LEDGER_SEED={seed} breaks \"{}\": {}",
                    broken.rule,
                    explain(case, &broken)
                );
            }
            seeds.push(seed);
            assert!(setting("LEDGER_GO_ON").is_some(), "a rule is broken");
        }
        notes.counts().into_iter().for_each(|(name, n)| *self.counts.entry(name).or_default() += n);
        notes
    }

    /// Plays the case with the episode of this number left whole, and then cut short at each point.
    fn play_with_each_cut(&mut self, seed: u64, mut case: Case, episode: usize, cuts: &[Cut]) {
        case.episodes[episode].cut = None;
        let points = self.play(seed, &case).processes.get(episode).map_or(0, |it| it.points);
        for point in 0..points {
            for cut in cuts {
                case.episodes[episode].cut = Some((*cut, point));
                self.play(seed, &case);
            }
        }
    }

    fn expect(self, names: &[&str]) {
        println!("{:?}", self.counts);
        for (rule, seeds) in &self.broken {
            println!("{} break \"{rule}\": {:?}", seeds.len(), &seeds[..seeds.len().min(8)]);
        }
        assert!(self.broken.is_empty(), "rules are broken");
        let idle: Vec<_> = names.iter().filter(|name| self.counts[**name] == 0).collect();
        assert!(seeds(1).count() < CASES as usize || idle.is_empty(), "no case came to {idle:?}");
    }
}

fn judge(case: &Case) -> (Notes, Result<(), Broken>) {
    let notes = play::play(case);
    let verdict = check::check(case, &notes);
    (notes, verdict)
}

/// The smallest case that breaks the same rule, and all that happened in it.
fn explain(case: &Case, broken: &Broken) -> String {
    let fails = |case: &Case| judge(case).1.is_err_and(|it| it.rule == broken.rule);
    let case = shrink::shrink(case.clone(), setting("LEDGER_TRIES").unwrap_or(2000), fails);
    let (notes, verdict) = judge(&case);
    let detail = verdict.err().map(|it| it.detail);
    format!("{}\n\n{case}\n{notes}", detail.as_ref().unwrap_or(&broken.detail))
}

fn cut_short_many_times(agents: Agents, seeds: Range<u64>) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        tally.play(seed, &generate::unchanged(seed, agents));
    }
    tally
}

fn cut_short_at_each_point(agents: Agents, seeds: Range<u64>) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        let mut case = generate::small(seed, agents);
        case.episodes.truncate(2);
        let other = [Cut::Stop, Cut::Drain, Cut::Fault][seed as usize % 3];
        tally.play_with_each_cut(seed, case, 0, &[Cut::Crash, other]);
    }
    tally
}

fn revised(agents: Agents, seeds: Range<u64>) -> Tally {
    let mut tally = Tally::default();
    for seed in seeds {
        tally.play(seed, &generate::revised(seed, agents));
    }
    tally
}

#[test]
fn a_run_that_is_cut_short_many_times_does_what_an_uninterrupted_one_could() {
    let tally = cut_short_many_times(Agents::OneShot, seeds(1));
    tally.expect(&["failures replayed", "doubts", "effects cut off", "gates timed out"]);
}

#[test]
fn so_does_a_run_that_is_cut_short_at_each_point_in_turn() {
    cut_short_at_each_point(Agents::OneShot, seeds(25))
        .expect(&["failures replayed", "effects cut off"]);
}

#[test]
fn no_edit_fork_or_retry_repeats_an_effect_or_misplaces_an_answer() {
    revised(Agents::OneShot, seeds(1)).expect(&["answers given after an edit", "steps kept"]);
}

#[test]
fn tool_loops_that_are_cut_short_many_times_repeat_no_effect_and_no_turn() {
    let tally = cut_short_many_times(Agents::WithTools, seeds(4));
    tally.expect(&["calls approved", "steps inside tools", "agents gone on after an error"]);
}

#[test]
fn tool_loops_that_are_cut_short_at_each_point_in_turn_do_not_either() {
    cut_short_at_each_point(Agents::WithTools, seeds(100)).expect(&["tool effects cut off"]);
}

#[test]
fn tool_loops_go_on_through_edits_forks_and_retries() {
    revised(Agents::WithTools, seeds(3)).expect(&["agents gone on after an edit"]);
}

/// Cases that only a long run of the check comes to.
#[test]
fn rare_cases_hold() {
    // A race's loser is dropped while it queues for its slot.
    cut_short_at_each_point(Agents::OneShot, 3640..3641).expect(&[]);
    // An agent's time runs out before it comes to a call that was cut off.
    cut_short_at_each_point(Agents::WithTools, 455..456).expect(&[]);
    // An agent is retried beside a like one that has turns to go on from.
    revised(Agents::WithTools, 12304..12305).expect(&[]);
    // An agent's outcome is damaged, and a like one after it has turns to go on from.
    revised(Agents::WithTools, 20765..20766).expect(&[]);
    // A race is inserted before another, whose losers have acted.
    revised(Agents::OneShot, 14766..14767).expect(&[]);
    revised(Agents::OneShot, 98053..98054).expect(&[]);
    // An agent has turns to go on from, beside two like ones of which one has completed.
    cut_short_many_times(Agents::WithTools, 16474..16475).expect(&[]);
    // An agent without tools is given another's turns, and its outcome is damaged.
    revised(Agents::WithTools, 19799..19800).expect(&[]);
    // An effect is inserted before a waiting agent, and then moved or deleted.
    revised(Agents::WithTools, 12645..12646).expect(&[]);
    revised(Agents::WithTools, 19855..19856).expect(&[]);
    // An agent's outcome is damaged, and an effect follows it.
    revised(Agents::WithTools, 30960..30961).expect(&[]);
    // An agent with turns waits for a person, beside a like one that has none.
    revised(Agents::WithTools, 28204..28205).expect(&[]);
}
