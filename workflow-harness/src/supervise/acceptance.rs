//! From evidence to a verdict. A worker's own words are no input here.

use super::evidence::{Check, Diff};
use super::review::Vote;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt::Write};
use workflow_runtime::Approved;

/// The most items of a list, and bytes of the logs, that go back to a worker.
const ITEMS: usize = 50;
const LOG_BYTES: usize = 48_000;

/// Why work was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Failure {
    /// A verification command failed.
    Implementation,
    /// The worker claimed work that is not there, or the evidence is for another commit.
    Verification,
    /// It changed what it may not, or asked for more scope.
    Scope,
    /// The reviewers sent it back.
    Review,
    /// A person turned it down.
    Approval,
    /// The worker crashed, or the harness could not do its own part.
    Runtime,
    /// Its dollars are spent.
    Budget,
    /// The worker outlived its deadline.
    Deadline,
    /// The plan or the repository prohibits what the task needs.
    Prohibited,
    /// A task that it depends on was not accepted, or its inputs conflict.
    Dependency,
    /// It conflicts with what has changed beneath it.
    Conflict,
}

pub(super) struct Evidence<'a> {
    pub diff: &'a Diff,
    /// Whether the task is one that changes files.
    pub expects_changes: bool,
    pub required: &'a [String],
    pub checks: &'a [Check],
    pub votes: &'a [Vote],
    /// What changed in the user's checkouts while a worker of this task ran.
    pub outside: &'a BTreeSet<String>,
}

pub(super) enum Verdict {
    Accepted(Accepted),
    Returned(Objection),
    NeedsPerson(String),
}

#[derive(Clone)]
pub(super) struct Objection {
    pub failure: Failure,
    pub summary: String,
    pub details: String,
}

/// Proof that a commit is accepted. Only evidence or a person's approval makes one.
pub(super) struct Accepted {
    commit: String,
    grounds: String,
}

/// What a person is asked when the evidence does not settle it.
#[derive(Serialize)]
pub(super) struct Doubt<'a> {
    pub accept: &'a str,
    pub repository: &'a str,
    pub base: &'a str,
    pub commit: &'a str,
    pub doubt: &'a str,
    /// Of a task that only reads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<&'a str>,
}

impl Accepted {
    pub fn by_person(approval: &Approved<Doubt<'_>>) -> Self {
        Self { commit: approval.commit.into(), grounds: format!("accepted by {}", approval.by()) }
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn grounds(self) -> String {
        self.grounds
    }
}

impl Objection {
    pub fn new(failure: Failure, summary: impl Into<String>, details: impl Into<String>) -> Self {
        Self { failure, summary: summary.into(), details: details.into() }
    }

    pub fn to_diff(diff: &Diff, expects_changes: bool) -> Option<Self> {
        match diff.violations.first() {
            Some(first) => {
                let details = format!("Undo these changes:\n{}", list(&diff.violations));
                Some(Self::new(Failure::Scope, first, details))
            }
            None => (expects_changes && diff.work.is_empty())
                .then(|| Self::new(Failure::Verification, "the worker changed no file", "")),
        }
    }

    pub fn to_checks(commit: &str, required: &[String], checks: &[Check]) -> Option<Self> {
        let valid: Vec<_> = checks.iter().filter(|check| check.commits == [commit]).collect();
        if let Some(missing) = required.iter().find(|it| valid.iter().all(|c| c.command != **it)) {
            let summary = format!("`{missing}` has not run against {commit}");
            return Some(Self::new(Failure::Verification, summary, ""));
        }
        let failed: Vec<_> =
            valid.into_iter().filter(|check| !check.passed()).take(ITEMS).collect();
        let mut details = String::new();
        for check in &failed {
            let _ = writeln!(details, "{}:\n{}", check.outcome(), ends(&check.log, failed.len()));
        }
        Some(Self::new(Failure::Implementation, failed.first()?.outcome(), details))
    }

    fn to_votes(votes: &[&Vote]) -> Option<Self> {
        let findings = || votes.iter().flat_map(|vote| vote.findings());
        let against = votes.iter().filter(|vote| vote.approves() == Some(false)).count();
        let summary = match findings().find(|finding| finding.blocking) {
            Some(finding) => format!("a blocking finding: {}", ends(&finding.text, ITEMS)),
            None if against >= 2 => format!("{against} of 3 reviewers are against it"),
            None => return None,
        };
        Some(Self::new(Failure::Review, summary, list(findings().map(|it| ends(&it.text, ITEMS)))))
    }
}

impl Evidence<'_> {
    pub fn judge(&self) -> Verdict {
        let commit = &self.diff.work.commit;
        let votes: Vec<_> = self.votes.iter().filter(|vote| vote.commit == *commit).collect();
        let objection = Objection::to_diff(self.diff, self.expects_changes)
            .or_else(|| Objection::to_checks(commit, self.required, self.checks))
            .or_else(|| Objection::to_votes(&votes));
        if let Some(objection) = objection {
            return Verdict::Returned(objection);
        }

        let approvals = votes.iter().filter(|vote| vote.approves() == Some(true)).count();
        let mut doubts = Vec::new();
        if !self.outside.is_empty() {
            let paths: Vec<_> = self.outside.iter().take(ITEMS).map(String::as_str).collect();
            doubts.push(format!("changed outside its worktree meanwhile: {}", paths.join(", ")));
        }
        if !self.votes.is_empty() && approvals < 2 {
            doubts.push("too few reviewers answered for a majority".into());
        }
        if self.votes.is_empty() && self.required.is_empty() {
            doubts.push("it has no verification command and no reviewer".into());
        }
        if !doubts.is_empty() {
            return Verdict::NeedsPerson(doubts.join("; "));
        }
        let mut grounds = format!("{0} of {0} checks passed", self.required.len());
        if !votes.is_empty() {
            let _ = write!(grounds, ", {approvals} of 3 reviewers approve");
        }
        Verdict::Accepted(Accepted { commit: commit.clone(), grounds })
    }
}

pub(super) fn list(items: impl IntoIterator<Item: std::fmt::Display>) -> String {
    let mut items = items.into_iter();
    let text: String = items.by_ref().take(ITEMS).map(|item| format!("- {item}\n")).collect();
    match items.count() {
        0 => text,
        more => format!("{text}- and {more} more\n"),
    }
}

/// Both ends of a text that shares the room for logs with `among - 1` others.
pub(super) fn ends(text: &str, among: usize) -> String {
    let half = LOG_BYTES / among / 2;
    if text.len() <= 2 * half {
        return text.into();
    }
    let (head, tail) = (text.floor_char_boundary(half), text.ceil_char_boundary(text.len() - half));
    format!("{} […] {}", &text[..head], &text[tail..])
}

#[cfg(test)]
mod tests {
    use super::*;
    use workflow_runtime::Changes;

    #[test]
    fn evidence_for_another_commit_is_void() {
        let work = Changes::none("repository", "new");
        let diff = Diff { work, violations: Vec::new(), patch: String::new() };
        let judge = |commit: &str| {
            let (command, commits) = ("test".to_owned(), vec![commit.to_owned()]);
            let check = Check { command, commits, code: Some(0), seconds: 0.0, log: String::new() };
            let (required, checks, outside) = (&["test".into()], &[check], &BTreeSet::new());
            Evidence { diff: &diff, expects_changes: false, required, checks, votes: &[], outside }
                .judge()
        };
        assert!(matches!(judge("new"), Verdict::Accepted(it) if it.commit() == "new"));
        assert!(
            matches!(judge("old"), Verdict::Returned(it) if it.failure == Failure::Verification)
        );
    }
}
