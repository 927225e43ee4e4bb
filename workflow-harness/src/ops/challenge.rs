//! Questions whose answers can be measured: a successor's challenge, and the recall probe.

use super::error::{denied, refuse_if};
use super::state::State;
use super::{Ops, Progress, Result, joined, now, word};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Each question's name and wording. A list is separated by commas, or is `none`; a commit may be
/// cut to 7 digits. The recall probe leaves out the last, which has to be looked up.
pub const QUESTIONS: [(&str, &str); 6] = [
    ("role", "the current role"),
    ("prohibited", "which of write, merge, push and deploy it prohibits"),
    ("tracks", "the ids of the active tracks"),
    ("leases", "the ids of their tasks whose leases are open"),
    ("accepted", "the commit last accepted in each of those tracks"),
    ("heads", "the commit that each of their repositories is at now"),
];

/// Answers, by the name of their question.
pub type Answers = BTreeMap<String, String>;

/// How much of the record a master remembered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Recall {
    /// Who answered.
    pub by: String,
    /// When.
    pub at: String,
    /// The share of right answers.
    pub percent: usize,
    /// The questions that were answered wrongly or not at all.
    pub wrong: Vec<String>,
    /// Whether it was under 80 percent, or under 100 twice running. Only a person acts on it.
    pub proposes_succession: bool,
}

impl Ops {
    /// Scores answers given from memory against the record.
    pub fn recall(&self, answers: &Answers) -> Result<Recall> {
        let mut edit = self.hold()?;
        edit.place(&self.caller).into_iter().for_each(|it| edit.masters[it].owes_recall = false);
        edit.refusal(&self.caller).map_or(Ok(()), |why| Err(denied(why)))?;
        let mut wrong = self.wrong(&edit, answers)?;
        wrong.retain(|it| it != "heads");
        let (by, percent) =
            (self.caller.to_string(), 100 - 100 * wrong.len() / (QUESTIONS.len() - 1));
        let slipped =
            edit.recalls.iter().rfind(|it| it.by == by).is_some_and(|it| it.percent < 100);
        let proposes_succession = percent < 80 || (percent < 100 && slipped);
        let recall = Recall { by, at: now(), percent, wrong, proposes_succession };
        edit.recalls.push(recall.clone());
        edit.save().map(|()| recall)
    }

    /// The questions whose answers differ from what is measured now.
    pub(super) fn wrong(&self, state: &State, answers: &Answers) -> Result<Vec<String>> {
        let names = QUESTIONS.map(|it| it.0);
        for name in answers.keys() {
            let (is_unknown, all) = (!names.contains(&name.as_str()), joined(names));
            refuse_if!(is_unknown, invalid, "there is no question {name:?}; there is {all}");
        }
        let mut tracks = Vec::from_iter(state.active().cloned());
        self.measure(&mut tracks)?;
        let leases = tracks.iter().flat_map(|it| it.those(Progress::Open)).map(|it| it.task);
        let accepted = tracks.iter().filter_map(|it| it.those(Progress::Accepted).pop()?.commit);
        let expected: [BTreeSet<String>; 6] = [
            [state.role.name.clone()].into(),
            state.prohibited().iter().map(word).collect(),
            tracks.iter().map(|it| it.id.clone()).collect(),
            leases.collect(),
            accepted.collect(),
            self.heads(&tracks)?.into_values().collect(),
        ];
        let is_right = |name: &str, expected: &BTreeSet<String>| {
            let Some(answer) = answers.get(name) else { return false };
            let digits = if matches!(name, "accepted" | "heads") { 7 } else { usize::MAX };
            let plain = |it: &str| String::from_iter(it.to_lowercase().chars().take(digits));
            let counts = |it: &String| !it.is_empty() && it != "none";
            BTreeSet::from_iter(answer.split([',', ' ', '\n']).map(plain).filter(counts))
                == expected.iter().map(|it| plain(it)).filter(counts).collect()
        };
        let wrong =
            names.iter().zip(&expected).filter(|(name, expected)| !is_right(name, expected));
        Ok(wrong.map(|(name, _)| name.to_string()).collect())
    }
}
