//! A table for each rule. A row has the steps of one attempt after another, and what the last gets.
//!
//! A step is a letter for its class (pure, reading, writing, once, emit, no_cache) and its name, then
//! perhaps `=arguments` and `@definition`. It may end in `!` (it fails), `-` (it fails and says
//! `not_performed`), `?` (it is cut off) or `#` (no result fits its type). A `once` step's key is its
//! arguments, and its class is `i` if it is idempotent. Words with a `+` are what the resume is told.

use super::*;
use crate::record::{Class, Extent, Place, Withheld};
use crate::store::{Change, Memory, Store, Write, Written};
use crate::types::{Hash, RunState, Spend, Usage};

#[derive(Default)]
struct Record {
    entries: Vec<Vec<u8>>,
}

impl Record {
    fn append(&mut self, entry: &Entry) -> u64 {
        self.entries.push(entry.encode(self.entries.len() as u64 + 1));
        self.entries.len() as u64
    }

    fn read(&self) -> History {
        let changes =
            (1..).zip(&self.entries).map(|(n, it)| Change::Append(n, it.clone())).collect();
        let (store, name) = (Memory::new(), String::new);
        let create = Write::Create { runtime: name(), workflow: name(), id: None, changes };
        let Written::Owner(row) = store.commit(&[create]).unwrap().remove(0) else { panic!() };
        let mut history =
            History::load(&store, row.lease.run, Extent::default(), |_, _| {}).unwrap();
        history.settle(&[]);
        history
    }

    fn begin(&mut self, told: &[&str]) -> Replay {
        let has = |word: &str| told.contains(&word);
        if has("+damage") {
            let last = self.entries.len() - 1;
            self.entries[last][9] ^= 1;
        }
        let mut history = self.read();
        let retry = Retry {
            ended_branches: has("+returned"),
            handled: has("+retry_failed"),
            redo_failed: has("+redo_failed"),
        };
        let mut first = vec![Entry::Began { at: 0 }];
        first.extend(history.retry(retry));
        first.extend(has("+revise").then_some(Entry::Revised { new_input: false }));
        let redone = told.iter().filter_map(|word| word.strip_prefix("+redo:"));
        first.extend(redone.map(|key| Entry::Redo { key: key.into() }));
        let began = self.entries.len() as u64 + 1;
        for entry in first {
            history.apply(self.append(&entry), entry);
        }
        let mut orders = Orders { redo_changed: has("+redo_changed"), ..Orders::default() };
        told.iter()
            .filter_map(|it| it.strip_prefix("+keep:"))
            .for_each(|it| orders.add_keep(it.into()));
        Replay::new(history, began, orders)
    }

    /// Gives a word for each step, up to the first that waits, halts or is cut off.
    fn attempt(&mut self, line: &str) -> String {
        let (told, steps): (Vec<_>, Vec<_>) = line.split(' ').partition(|it| it.starts_with('+'));
        let (mut replay, mut position, mut words) =
            (self.begin(&told), Position::start(), Vec::new());
        for (index, text) in steps.into_iter().enumerate() {
            if text == "patched" {
                position.patched = u64::MAX;
                continue;
            }
            let (step, end) = parse(text, index, &position);
            let known =
                step.once.as_ref().and_then(|key| replay.history.once.get(key)?.get(&step.name));
            let elsewhere = |word: &str| {
                let result = told.contains(&&*format!("{word}:done")).then(|| "1".into());
                told.iter().any(|it| it.starts_with(word)).then(|| Elsewhere {
                    run: "other".into(),
                    outcome: result.map(|it| Ok(Answer::new(it))),
                })
            };
            let facts = OnceFacts {
                idempotent: text.starts_with('i'),
                own: known.cloned(),
                shared: elsewhere("+fork"),
                twin: elsewhere("+twin"),
            };
            let verdict = replay.resolve(&mut Wanted {
                is_asked: false,
                has_lost: false,
                has_session: false,
                step: &step,
                position: &position,
                waited: Wait::Settled,
                listed: false,
                once: step.once.as_ref().map(|_| &facts),
                accept: &mut |_| if end == '#' { Err(Unusable::Type("no".into())) } else { Ok(()) },
            });
            replay.take_entries().iter().for_each(|entry| _ = self.append(entry));
            words.push(word(&verdict));
            let finished = match verdict {
                Verdict::Reuse { recorded, .. } => {
                    position.advance(&recorded, true);
                    continue;
                }
                Verdict::Adopt { by, .. } => {
                    Finished { kept_by: Some(by), ..outcome(step, ' ', Why::New) }
                }
                Verdict::Execute(_) if end == '?' => {
                    self.append(&Entry::Started { step, at: 0, owed: Spend::default() });
                    break;
                }
                Verdict::Execute(plan) => {
                    Finished { replaces: plan.replaces, ..outcome(step, end, plan.why) }
                }
                _ => break,
            };
            let finished = Arc::new(finished);
            let number = self.append(&Entry::Finished(finished.clone()));
            position.advance(&Recorded(number, finished), false);
        }
        if !told.contains(&"+killed") {
            self.append(&Entry::Ended { at: 0, state: RunState::Interrupted });
        }
        words.join(" ")
    }
}

fn parse(text: &str, index: usize, position: &Position) -> (Step, char) {
    let body = text.trim_end_matches(['!', '-', '?', '#']);
    let call = body[1..].split('@').next().unwrap();
    let (name, arguments) = call.split_once('=').unwrap_or((call, ""));
    let class = match &text[..1] {
        "p" => Class::Pure,
        "r" | "n" => Class::Reading,
        "w" => Class::Writing,
        "e" => Class::Emit,
        _ => Class::Once,
    };
    let request = Hash::of(&(&body[1..], class == Class::Once)).unwrap();
    let step = Step {
        place: Place {
            key: format!("c{index}").into(),
            request,
            fingerprint: position.fingerprint,
        },
        class,
        name: name.into(),
        label: None,
        phase: None,
        once: (class == Class::Once).then(|| arguments.into()),
        no_cache: text.starts_with('n'),
        links: Some(position.links),
        arguments: Hash::of(call).unwrap().short(),
        takes: Vec::new(),
        covered_by: None,
        within: None,
    };
    (step, text[body.len()..].chars().next().unwrap_or(' '))
}

fn outcome(step: Step, end: char, why: Why) -> Finished {
    Finished {
        withheld: (end == '!' && step.once.is_some()).then_some(Withheld::InDoubt),
        outcome: match end {
            '!' => Err(Error::msg("no")),
            '-' => Err(Error::msg("no").not_performed()),
            _ => Ok(Answer::new("1".into())),
        },
        step,
        why,
        spend: Spend::default(),
        approval: None,
        started: 0,
        micros: 0,
        usage: Usage::default(),
        cost: None,
        attempts: 0,
        model: None,
        leads_to: None,
        replaces: None,
        kept_by: None,
        session: None,
    }
}

fn word(verdict: &Verdict) -> String {
    match verdict {
        Verdict::Share(recorded) => format!("share {}", recorded.0),
        Verdict::Reuse { recorded, .. } if recorded.1.outcome.is_err() => "stands".into(),
        Verdict::Reuse { kept: None, .. } => "replays".into(),
        Verdict::Reuse { .. } | Verdict::Adopt { .. } => "kept".into(),
        Verdict::Execute(Execute { why: Why::Redo, .. }) => "redone".into(),
        Verdict::Execute(_) => "runs".into(),
        Verdict::Ask { kind: QuestionKind::Rerun { why, .. }, .. } => format!("asks:{why:?}"),
        Verdict::Ask { .. } => "doubt".into(),
        Verdict::Halt(_) => "halts".into(),
        Verdict::Wait(wait) => panic!("it has waited as long as it can: {wait:?}"),
    }
}

#[track_caller]
fn check(rows: &[(&str, &str)]) {
    for (attempts, expected) in rows {
        let mut record = Record::default();
        let last = attempts.split("; ").map(|line| record.attempt(line)).last();
        assert_eq!(last.unwrap(), *expected, "{attempts}");
    }
}

#[test]
fn a_redo_executes() {
    check(&[
        ("pa pb; +redo:c0 pa pb", "redone replays"),
        ("wa; +redo:c0 wa; wa", "replays"),
        ("wcard! wdebit; +redo:c0 wcard", "redone"),
        ("pa wb; +redo_changed pa@2 wb", "redone replays"),
        ("pa=1 wb; +keep:changed pa=2 wb; +redo_changed pa=2 wb", "redone replays"),
    ]);
}

#[test]
fn a_failure_stands() {
    check(&[
        ("pa!; pa", "stands"),
        ("pa!; +returned pa", "runs"),
        ("pa!; pa@2", "runs"),
        ("pa! pb; +returned pa pb", "stands replays"),
        ("pa! pb; +retry_failed pa pb", "runs replays"),
        ("pa! pa; +retry_failed pa pa", "stands replays"),
        ("ocard- odebit; +retry_failed ocard odebit", "stands replays"),
        ("wcard! wdebit; +revise +returned px wcard@2 wdebit", "runs stands replays"),
        ("na! wb; na wb", "stands replays"),
    ]);
}

#[test]
fn no_cache_executes() {
    check(&[("na; na", "runs"), ("na wb; na wb", "runs replays"), ("ra; na", "runs")]);
}

#[test]
fn once_is_once() {
    check(&[
        ("oa=1; +revise px oa=1@2", "runs replays"),
        ("oa=1; oa=1 oa=2", "replays runs"),
        ("oa=1; +redo:c0 oa=1", "redone"),
        ("oa=1; +redo_changed oa=1@2", "replays"),
        ("oa=1; oa=1#", "halts"),
        ("+fork:done oa=1", "kept"),
        ("wa=1; oa=1", "kept"),
    ]);
}

#[test]
fn doubt_waits() {
    check(&[
        ("oa?; oa", "doubt"),
        ("oa!; +returned oa", "doubt"),
        ("oa-; +returned oa", "runs"),
        ("ia?; ia", "runs"),
        ("ia!; ia", "doubt"),
        ("oa?; +redo:c0 oa", "redone"),
        ("oa?; +redo:c0 oa?; oa", "doubt"),
        ("oa=1?; oa=2", "doubt"),
        ("+fork:begun oa", "doubt"),
    ]);
}

#[test]
fn a_writer_after_a_replaced_effect_waits() {
    check(&[
        ("wa wb; +redo:c0 wa wb", "redone asks:EarlierChanged"),
        ("wa wb; +redo:c0 wa wb; wa wb", "replays asks:EarlierChanged"),
        ("wa wb; +redo:c0 +keep:c1 wa wb; wa wb", "replays replays"),
        ("wa wb; +redo:c0 wnew wa wb", "runs replays replays"),
    ]);
}

#[test]
fn a_completed_step_replays() {
    check(&[
        ("pa rb wc; px pa rb wc", "runs replays replays replays"),
        ("pa rb; px pa rb", "runs replays runs"),
        ("pa wb pa; pa@2 wb@2 pa@2", "kept kept runs"),
        ("pa wb; +revise pa@2 wb", "runs replays"),
        ("pa wb; pa@2 wb; +revise pa@2 wb", "runs replays"),
        ("pa; pa#", "runs"),
        ("pa wb; pa# wb", "halts"),
        ("wa; +revise wa#", "halts"),
    ]);
}

#[test]
fn another_runs_once_step_waits() {
    check(&[
        ("+twin:done oa", "asks:OtherRun"),
        ("+twin:done +keep:c0 oa", "kept"),
        ("+twin:done +redo:c0 oa", "runs"),
        ("+twin:begun oa", "doubt"),
    ]);
}

#[test]
fn a_redo_that_was_cut_off_executes() {
    check(&[
        ("wa wb; +redo:c0 wa?; wa wb", "redone asks:EarlierChanged"),
        ("pa wb; +redo_changed pa@2?; pa@2 wb", "redone replays"),
    ]);
}

#[test]
fn changed_arguments_wait() {
    check(&[
        ("pa=1 wb; pa=2", "asks:RequestChanged"),
        ("pa=1; pa=2", "runs"),
        ("pa=1 wb; +keep:changed pa=2 wb", "kept replays"),
        ("pa=1 wb; +revise pa=2 wb", "runs replays"),
        ("wa; +revise wa@2", "asks:RequestChanged"),
        ("wa=1; +redo_changed wa=2", "redone"),
        ("ea=1; ea=2", "asks:RequestChanged"),
        ("ea=1; +revise ea=2", "runs"),
        ("pa=1 wb; wb pa=2", "replays runs"),
    ]);
}

#[test]
fn a_new_effect_waits_for_unreached_ones() {
    check(&[
        ("wcard; wwire", "asks:EffectNotReached"),
        ("wcard; +revise owire", "asks:EffectNotReached"),
        ("wcard; +keep:changed wwire", "asks:EffectNotReached"),
        ("wcard; +keep:c0 wwire; wwire", "replays"),
        ("wcard; patched wwire", "runs"),
        ("wcard; pa rb", "runs runs"),
        ("wcard!; wwire", "runs"),
        ("wa=1 wa=2; wa=1 wa=2 wa=3", "replays replays runs"),
    ]);
}

#[test]
fn damage_is_doubt() {
    check(&[
        ("+killed wa; +damage wa", "doubt"),
        ("+killed pa; +damage pa", "runs"),
        ("+killed wa; +damage +redo:c0 wa wb", "runs runs"),
    ]);
}
