//! A model test of replay: generated workflows are edited, failed, crashed, forked and decided on
//! a paused clock, and a reference checks every promise against what their steps did.
//!
//! `MODEL_CASES=100000` runs more cases, and `MODEL_SEED=N` begins at another seed. A failing case
//! is shrunk in at most `MODEL_TRIES` attempts. `mutate.py`, beside this file, breaks each replay
//! rule in turn to check that the test notices.

mod case;
mod generate;
mod interpret;
mod play;
mod reference;
mod regressions;
mod shrink;
mod trace;
mod world;

use case::Case;
use play::Player;
use std::collections::BTreeMap;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|it| it.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// The smallest case that breaks the same rule, and all that happened in it.
fn explain(case: Case, broken: &str) -> String {
    let rule = |broken: &str| broken.split(' ').take(3).collect::<String>();
    let fails =
        |case: &Case| Player::default().play(case).is_err_and(|it| rule(&it) == rule(broken));
    let (case, mut player) =
        (shrink::shrink(case, setting("MODEL_TRIES").unwrap_or(1000), fails), Player::default());
    let broken = player.play(&case).expect_err("a case always goes the same way");
    format!("{broken}\n\n{case}\n{}", player.log)
}

#[test]
fn generated_workflows_keep_every_promise() {
    let (first, cases) =
        (setting("MODEL_SEED").unwrap_or(0), setting("MODEL_CASES").unwrap_or(400));
    let mut exercised = BTreeMap::<_, u64>::new();
    for seed in first..first + cases {
        let (case, mut player) = (generate::generate(seed), Player::default());
        if let Err(broken) = player.play(&case) {
            panic!("MODEL_SEED={seed} breaks rule {}", explain(case, &broken));
        }
        for (rule, count) in player.reference.exercised {
            *exercised.entry(rule).or_default() += count;
        }
    }
    println!("{exercised:#?}");
    let common =
        ["answer moved", "failure replayed", "once", "own answer", "wake", "writer redone"];
    let idle: Vec<_> = common.iter().filter(|rule| !exercised.contains_key(*rule)).collect();
    assert!(cases < 400 || idle.is_empty(), "no case came to {idle:?}");
}
