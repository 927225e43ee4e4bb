//! Real processes on SQLite: killed at random, or out of disk.
#![cfg(unix)]

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

pub const VICTIM: &str = env!("CARGO_BIN_EXE_victim");

/// What the victim has printed over all its lives.
#[derive(Default)]
pub struct Witness {
    pub seen: HashMap<String, String>,
    effects: Vec<String>,
}

impl Witness {
    pub fn hear(&mut self, line: &str) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["ran", step] => {
                assert!(!self.seen.contains_key(step), "{step} was seen, and ran again")
            }
            ["sent", step] => {
                assert!(!self.effects.iter().any(|it| it == step), "{step} was sent twice");
                self.effects.push(step.into());
            }
            ["saw", step, value] => {
                assert_eq!(self.seen.entry(step.into()).or_insert(value.into()), value, "{step}");
            }
            _ => panic!("the victim said {line:?}"),
        }
    }
}

#[test]
fn every_result_that_the_workflow_saw_survives_kill_9() {
    let (mut rng, mut kills) = (fastrand::Rng::with_seed(9), 0);
    while kills < 200 {
        let (folder, mut witness) = (tempfile::tempdir().unwrap(), Witness::default());
        loop {
            let mut victim = Command::new(VICTIM);
            let mut victim =
                victim.arg(folder.path().join("runs.db")).stdout(Stdio::piped()).spawn().unwrap();
            let mut lines =
                BufReader::new(victim.stdout.take().unwrap()).lines().map(Result::unwrap);
            // Killed while it starts, while it replays, or some way into new work.
            let patience = if rng.u8(..4) == 0 { 0 } else { rng.usize(..witness.seen.len() + 40) };
            lines.by_ref().take(patience).for_each(|line| witness.hear(&line));
            std::thread::sleep(std::time::Duration::from_micros(
                rng.u64(..if patience == 0 { 8000 } else { 500 }),
            ));
            victim.kill().unwrap();
            lines.for_each(|line| witness.hear(&line));
            match victim.wait().unwrap().code() {
                None => kills += 1,
                Some(0) => break assert_eq!(witness.seen.len(), 120),
                Some(code) => panic!("the victim exited with {code}"),
            }
        }
    }
}

#[test]
fn a_full_disk_is_one_clear_error_and_loses_nothing() {
    let (folder, mut witness) = (tempfile::tempdir().unwrap(), Witness::default());
    for limit in ["400", "unlimited"] {
        // With the signal ignored, a write past the limit fails as on a full disk.
        let script = format!("trap '' XFSZ; ulimit -f {limit}; exec \"$0\" \"$1\"");
        let output = Command::new("sh")
            .args(["-c", &script, VICTIM])
            .arg(folder.path().join("runs.db"))
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap().lines().for_each(|line| witness.hear(line));
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.success(), limit == "unlimited", "{errors}");
        if limit != "unlimited" {
            assert!(
                errors.lines().count() == 1 && errors.contains("runs.db: the disk is full"),
                "{errors}"
            );
            assert!((1..120).contains(&witness.seen.len()));
        }
    }
    assert_eq!(witness.seen.len(), 120);
}
