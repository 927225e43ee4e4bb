//! Lasting knowledge, each piece in one file, and the short list of pointers to it.

use super::charter::inside;
use super::error::{conflict, invalid, missing};
use super::state::State;
use super::{Ops, Result, check_id, one_line};
use serde::Serialize;
use std::{collections::BTreeSet, fmt};
use workflow_agents::git::Git;

pub(super) const FILE: &str = "memory.md";
const MOST_SUMMARY: usize = 200;
/// How the stub of a superseded document begins.
const SUPERSEDED: &str = "Superseded by ";
const EVIDENCE: &str = "\n\nEvidence: ";

/// A line of memory: where to read, and never the text itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pointer {
    /// Its id.
    pub key: String,
    /// The canonical file, from the workspace's root, perhaps with a `#section`.
    pub path: String,
    /// Up to 200 characters.
    pub summary: String,
}

/// Knowledge to keep.
#[derive(Clone, Debug, Default)]
pub struct Promotion {
    /// Its id, which names its file.
    pub id: String,
    /// Its text.
    pub text: String,
    /// The incident, run or commit that bears it out.
    pub evidence: String,
    /// With this, memory gets a pointer to it.
    pub summary: Option<String>,
    /// What it takes the place of.
    pub replaces: Replaces,
}

/// What promoted knowledge takes the place of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Replaces {
    /// Nothing: it is new.
    #[default]
    Nothing,
    /// The text under its own id.
    Itself,
    /// The document with this id, which becomes a stub.
    Other(String),
}

impl Pointer {
    fn parse(line: &str) -> Option<Self> {
        let line = line.trim().strip_prefix(['-', '*', '+'])?.trim_start().strip_prefix('[')?;
        let (key, rest) = line.split_once("](")?;
        let (path, summary) = rest.split_once("):")?;
        Some(Self {
            key: key.trim().into(),
            path: path.trim().into(),
            summary: summary.trim().into(),
        })
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]({}): {}", self.key, self.path, self.summary)
    }
}

fn path(id: &str) -> String {
    format!("knowledge/{id}.md")
}

/// A document's runs of three words, whatever their case, spacing or punctuation.
pub(super) fn phrases(text: &str) -> BTreeSet<String> {
    let text = text.rsplit_once(EVIDENCE).map_or(text, |it| it.0).to_lowercase();
    let words =
        Vec::from_iter(text.split(|c: char| !c.is_alphanumeric()).filter(|it| !it.is_empty()));
    words.windows(words.len().clamp(1, 3)).map(|it| it.join(" ")).collect()
}

impl Ops {
    /// Memory, as its file has it.
    pub fn pointers(&self) -> Result<Vec<Pointer>> {
        let text = self.knowledge.read(FILE)?.unwrap_or_default();
        let lines =
            text.lines().zip(1..).filter(|(it, _)| !it.trim().is_empty() && !it.starts_with('#'));
        let expected =
            |n: u64| invalid(format!("ops/{FILE}: line {n} is not `- [KEY](PATH): SUMMARY`"));
        lines.map(|(line, number)| Pointer::parse(line).ok_or_else(|| expected(number))).collect()
    }

    /// Adds a pointer to a committed file, or replaces the one with its key.
    pub fn point(&self, pointer: Pointer) -> Result<()> {
        let edit = self.edit()?;
        let pointer = Pointer { summary: one_line("a summary", &pointer.summary)?, ..pointer };
        self.check_target(&edit, &pointer)?;
        let pointers = with(&edit, self.pointers()?, pointer)?;
        self.remember(&pointers, &[], "Update memory")
    }

    /// Removes a pointer. Its file stays.
    pub fn forget(&self, key: &str) -> Result<()> {
        let _edit = self.edit()?;
        let (gone, kept): (Vec<_>, _) = self.pointers()?.into_iter().partition(|it| it.key == key);
        if gone.is_empty() {
            return Err(missing(format_args!("there is no pointer {key:?}")));
        }
        self.remember(&kept, &[], &format!("Forget {key}"))
    }

    /// Commits knowledge, unless its id or nearly all of its text is there already.
    pub fn promote(
        &self,
        Promotion { id, text, evidence, summary, replaces }: Promotion,
    ) -> Result<()> {
        check_id(&id)?;
        let edit = self.edit()?;
        let (evidence, own, new) =
            (one_line("the evidence", &evidence)?, path(&id), phrases(&text));
        if new.is_empty() {
            return Err(invalid("the text is empty"));
        }
        let replaced = match &replaces {
            Replaces::Nothing => None,
            Replaces::Itself => Some(self.document(&id)?),
            Replaces::Other(old) => Some(self.document(old)?),
        };
        let paths = self.knowledge.list("knowledge")?;
        let taken = paths.iter().find(|it| it.to_lowercase() == own.to_lowercase());
        if let Some(taken) = taken.filter(|it| replaces != Replaces::Itself || **it != own) {
            return Err(conflict(format_args!(
                "ops/{taken} exists; update it, or supersede it under a new id"
            )));
        }
        for (other, text) in self.documents()?.iter().filter(|it| Some(&it.0) != replaced.as_ref())
        {
            let old = phrases(text);
            if old.intersection(&new).count() * 10 >= new.len() * 8 {
                return Err(conflict(format_args!(
                    "ops/{other} says this already; update or supersede that"
                )));
            }
        }

        let mut pointers = self.pointers()?;
        let old = replaced.filter(|it| *it != own);
        if let Some(old) = &old {
            // Their summaries are of the old text.
            pointers.retain(|it| it.path.split('#').next() != Some(&format!("ops/{old}")));
        }
        if let Some(summary) = summary {
            let summary = one_line("a summary", &summary)?;
            pointers = with(
                &edit,
                pointers,
                Pointer { key: id.clone(), path: format!("ops/{own}"), summary },
            )?;
        }
        self.knowledge
            .write(&own, &format!("{}{EVIDENCE}{evidence}\n", text.trim().replace("\r\n", "\n")))?;
        if let Some(old) = &old {
            // What people wrote there since the last commit would be lost under the stub.
            self.knowledge.commit(&[old], "Keep knowledge that is about to be superseded")?;
            self.knowledge.write(old, &format!("{SUPERSEDED}[{id}]({id}.md).\n"))?;
        }
        let changed = Vec::from_iter(old.iter().chain([&own]).map(String::as_str));
        self.remember(&pointers, &changed, &format!("Promote {id}"))
    }

    fn remember(&self, pointers: &[Pointer], also: &[&str], message: &str) -> Result<()> {
        let lines = String::from_iter(pointers.iter().map(|it| format!("- {it}\n")));
        self.knowledge.write(FILE, &format!("# Memory\n\n{lines}"))?;
        self.knowledge.commit(&[also, &[FILE]].concat(), message).map(drop)
    }

    /// The path of a document that is in force.
    pub(super) fn document(&self, id: &str) -> Result<String> {
        check_id(id)?;
        let text = self.knowledge.read(&path(id))?.filter(|it| !it.starts_with(SUPERSEDED));
        text.map(|_| path(id)).ok_or_else(|| missing(format!("no knowledge {id:?} is in force")))
    }

    /// The documents that are in force, with their paths.
    pub(super) fn documents(&self) -> Result<Vec<(String, String)>> {
        let mut documents = Vec::new();
        for path in self.knowledge.list("knowledge")? {
            let text = self.knowledge.read(&path)?.filter(|it| !it.starts_with(SUPERSEDED));
            documents.extend(text.map(|text| (path, text)));
        }
        Ok(documents)
    }

    /// Checks that a pointer leads to promoted knowledge, or to a file in a repository's commit.
    pub(super) fn check_target(&self, state: &State, pointer: &Pointer) -> Result<()> {
        let file = inside(pointer.path.split('#').next().unwrap_or_default())?;
        if let Some(id) = file.strip_prefix("ops/knowledge/").and_then(|it| it.strip_suffix(".md"))
        {
            return self.document(id).map(drop);
        }
        for repository in &state.charter.repositories {
            if let Some(rest) = file.strip_prefix(&format!("{repository}/")) {
                let look = ["rev-parse", "--quiet", "--verify", &format!("HEAD:{rest}")];
                if Git::at(self.root.join(repository)).look_up(&look)?.is_some() {
                    return Ok(());
                }
            }
        }
        Err(missing(format_args!(
            "{file} is neither promoted knowledge nor committed in a repository"
        )))
    }
}

fn with(state: &State, mut pointers: Vec<Pointer>, new: Pointer) -> Result<Vec<Pointer>> {
    if Pointer::parse(&format!("- {new}")).as_ref() != Some(&new)
        || new.path.contains(char::is_control)
    {
        return Err(invalid(format_args!("{:?} cannot stand in a pointer", new.path)));
    }
    pointers.retain(|it| it.key != new.key);
    pointers.push(new);
    check(state, &pointers).map(|()| pointers)
}

/// Checks that memory is still a short list of short pointers.
pub(super) fn check(state: &State, pointers: &[Pointer]) -> Result<()> {
    let (most, mut keys, mut paths) = (state.charter.pointers, BTreeSet::new(), BTreeSet::new());
    if pointers.len() > most {
        return Err(conflict(format_args!("memory holds at most {most} pointers; forget one")));
    }
    for Pointer { key, path, summary } in pointers {
        check_id(key)?;
        if summary.chars().count() > MOST_SUMMARY {
            return Err(invalid(format!(
                "the summary of {key} is over {MOST_SUMMARY} characters; promote the text"
            )));
        }
        if !keys.insert(key) || !paths.insert(path) {
            return Err(conflict(format_args!(
                "two pointers have the key {key} or the path {path}"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_pointer_reads_back_as_it_is_written() {
        workflow_fuzz::text(2000, &["- [key](a/b.md#c): see [d](e): f", " * [k](p):"], |line| {
            if let Some(pointer) = Pointer::parse(line) {
                assert_eq!(Pointer::parse(&format!("- {pointer}")), Some(pointer));
            }
        });
    }
}
