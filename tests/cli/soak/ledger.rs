//! What really happened, kept outside the store: a file for each run, with lines `VERB NAME VALUE`.

use std::collections::{HashMap, HashSet};
use std::{fs, io::Write, path::PathBuf};
use workflow_runtime::prelude::*;
use workflow_runtime::{RunInfo, Usd};

pub fn path(run: &str) -> PathBuf {
    ["ledger", run].iter().collect()
}

/// One write, which a kill cannot tear.
pub fn write(run: &str, line: &str) {
    let file = fs::File::options().create(true).append(true).open(path(run));
    file.and_then(|mut it| it.write_all(format!("{line}\n").as_bytes())).expect("a ledger");
}

/// Notes a deed, and gives a value that no other deed has.
pub fn act(run: &str, verb: &str, name: &str) -> String {
    let value = fastrand::u64(..).to_string();
    write(run, &format!("{verb} {name} {value}"));
    value
}

/// The receipt of an effect, if it has happened.
pub fn receipt(run: &str, name: &str) -> Option<String> {
    let (text, start) = (fs::read_to_string(path(run)).ok()?, format!("sent {name} "));
    text.lines().find_map(|line| line.strip_prefix(&start)).map(Into::into)
}

/// Holds a completed run against its ledger, and gives how many values it saw.
pub fn check(run: &RunInfo, output: &[String]) -> Result<u64> {
    let text = fs::read_to_string(path(&run.id))?;
    let (mut seen, mut made, mut sent) = (HashMap::new(), HashSet::new(), HashSet::new());
    let mut billed = Usd::ZERO;
    for line in text.lines() {
        let wrong = |what: &str| Err(format!("{}: {what}: {line}", run.id).into());
        let [verb, name, value] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        match verb {
            "saw" if *seen.entry(name).or_insert(value) != value => return wrong("a new value"),
            "saw" if name.starts_with("random") || made.contains(&(name, value)) => {}
            "saw" => return wrong("a value that this step never gave"),
            _ if seen.contains_key(name) => return wrong("seen, and then done again"),
            "sent" if !sent.insert(name) => return wrong("sent twice"),
            "billed" => billed = billed + Usd::new(crate::work::PRICE),
            _ => _ = made.insert((name, value)),
        }
    }
    if run.budget.usd.is_some_and(|cap| billed > cap.min(run.summary.spent.usd)) {
        return Err(format!("{}: {billed} is over its cap or its count", run.id).into());
    }
    if output.is_empty() || !output.iter().all(|value| seen.values().any(|it| it == value)) {
        return Err(format!("{}: it never saw its output {output:?}", run.id).into());
    }
    Ok(seen.len() as u64)
}
