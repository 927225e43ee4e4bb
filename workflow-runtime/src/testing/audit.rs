//! Holds each attempt at a run against the attempts before it.

use super::attempt::describe;
use super::{Attempt, lines};
use crate::engine::workflow::difference;
use crate::types::{Event, Key, QuestionKind, Result, StepReport, Why};
use serde_json::Value;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

/// What the attempts so far have done, by key.
#[derive(Default)]
pub(super) struct Audit {
    stored: BTreeMap<Arc<str>, StepReport>,
    /// The tool calls that have outcomes.
    called: HashSet<Arc<str>>,
    emitted: HashSet<Arc<str>>,
    asked: HashMap<String, QuestionKind>,
    doubted: HashSet<String>,
}

impl Audit {
    /// Says how `attempt` strays from the earlier ones. Once the workflow has `returned`, nothing
    /// new may happen at all. `tried` is that of [`Crashes`](super::crashes::Crashes).
    pub fn add<T>(
        &mut self,
        attempt: &Attempt<T>,
        returned: bool,
        tried: &HashMap<Arc<str>, bool>,
    ) -> Result<(), String> {
        self.check_questions(attempt)?;
        let mut strays = attempt.executed();
        strays.retain(|it| match it.why {
            Why::NoCache => false,
            _ if returned || self.stored.contains_key(&it.step.key) => true,
            Why::New | Why::Interrupted => false,
            _ => !(tried.contains_key(&it.step.key) || self.doubted.contains(&*it.step.key)),
        });
        if !strays.is_empty() {
            let steps = lines(strays.into_iter().map(describe));
            return Err(format!("a resume executed steps that it should have replayed:{steps}"));
        }
        let mut again = attempt.called();
        again.retain(|it| self.called.contains(&it.step.key));
        if !again.is_empty() {
            return Err(format!(
                "a resume made tool calls again that had ended:{}\nAn executor must go through \
                 the turns of `next_turn` before it asks its model, and make the same calls for each.",
                lines(again.into_iter().map(describe))
            ));
        }
        let ended = attempt.called().into_iter().map(|it| it.step.key.clone());
        self.called.extend(ended.filter(|key| tried.get(key) != Some(&false)));
        for event in attempt.events() {
            if let Event::Emitted { key, value } = event
                && (!self.emitted.insert(key.clone()) || returned)
            {
                return Err(format!("a resume emitted a new value at {key}: {value}"));
            }
        }
        let is_stored =
            |it: &&StepReport| it.why != Why::NoCache && tried.get(&it.step.key) != Some(&false);
        let stored = attempt.executed().into_iter().filter(is_stored);
        self.stored.extend(stored.map(|it| (it.step.key.clone(), it.clone())));
        Ok(())
    }

    fn check_questions<T>(&mut self, attempt: &Attempt<T>) -> Result<(), String> {
        for question in attempt.questions() {
            let (key, now) = (&question.key, &question.kind);
            match now {
                QuestionKind::InDoubt { .. } => _ = self.doubted.insert(key.clone()),
                _ if now.is_gate() => {
                    let before = self.asked.entry(key.clone()).or_insert_with(|| now.clone());
                    if before != now {
                        let both = lines([&*before, now]);
                        return Err(format!("a resume asked at {key} something else:{both}"));
                    }
                }
                _ => return Err(format!("a resume took another path, and asked at {key}: {now}")),
            }
        }
        Ok(())
    }

    /// An attempt that was not crashed must have come to every step that has an outcome.
    pub fn check_nothing_is_lost<T>(&self, attempt: &Attempt<T>) -> Result<(), String> {
        let reports = attempt.replayed().into_iter().chain(attempt.executed());
        let reached: HashSet<&str> = reports.map(|it| &*it.step.key).collect();
        // A branch that is numbered as it runs may be that of a script, and have lost a race.
        let is_lost = |key: &str| {
            // The outcome of a call stands for the steps of its workflow.
            let is_in_call = Key::new(key).segments().any(|it| self.called.contains(it.key));
            let is_race =
                |it: &str| it.rsplit(['/', '~']).next().is_some_and(|it| it.starts_with('r'));
            let may_have_lost = key.contains("~p") || Key::new(key).fan_outs().any(is_race);
            !(reached.contains(key) || may_have_lost || is_in_call)
        };
        let lost: Vec<_> = self.stored.values().filter(|it| is_lost(&it.step.key)).collect();
        if lost.is_empty() {
            return Ok(());
        }
        let steps =
            lines(lost.into_iter().map(|it| format!("{} at {}", it.step.label, it.step.key)));
        Err(format!("a resume took another path, and left out steps that had executed:{steps}"))
    }
}

/// Compares what the workflow first returned, as JSON, with how its run ended on a resume.
pub(super) fn check_same_result<T>(
    first: &Result<String>,
    last: &Attempt<T>,
) -> Result<(), String> {
    match (first, &last.result) {
        (Ok(first), Ok(again)) => {
            let first: Value = serde_json::from_str(first).map_err(|error| error.to_string())?;
            if first == *again {
                return Ok(());
            }
            let difference = difference(&first.to_string(), &again.to_string());
            Err(format!(
                "a resume gave another output: {}",
                difference.map_err(|it| it.to_string())?
            ))
        }
        (Err(first), Err(again))
            if (first.kind(), first.message()) == (again.kind(), again.message()) =>
        {
            Ok(())
        }
        (Ok(_), _) => Err(format!("the run completed, but on a resume {}", last.ending())),
        (Err(first), _) => {
            Err(format!("the run failed with {first:?}, but on a resume {}", last.ending()))
        }
    }
}
