//! `ops memory` and `ops search`.

use super::Format;
use crate::{exit::Outcome, file, text::line};
use clap::Subcommand;
use std::path::PathBuf;
use workflow_harness::ops::{Hit, Ops, Pointer, Promotion, Replaces};

#[derive(Subcommand)]
pub(super) enum Command {
    /// List or change the pointers to lasting knowledge
    Memory {
        #[command(subcommand)]
        change: Option<Change>,
    },
    /// Search the masters' and the runs' transcripts
    Search {
        /// The text, in any case
        text: String,
        /// The most places to list
        #[arg(long, value_name = "N", default_value_t = 20)]
        limit: usize,
    },
}

#[derive(Subcommand)]
pub(super) enum Change {
    /// Point to a committed file
    Point {
        /// The pointer's id
        key: String,
        /// The file, from the workspace's root
        path: String,
        /// What is there, in up to 200 characters
        summary: String,
    },
    /// Remove a pointer
    Forget {
        /// The pointer's id
        key: String,
    },
    /// Commit a file's text as ops/knowledge/ID.md, unless that would be a copy
    Promote {
        /// Its id
        id: String,
        /// The file
        file: PathBuf,
        /// The incident, run or commit that bears it out
        #[arg(long, value_name = "TEXT")]
        evidence: String,
        /// Point to it with this summary
        #[arg(long, value_name = "TEXT")]
        summary: Option<String>,
        /// Replace the text under this id
        #[arg(long)]
        update: bool,
        /// Take the place of other knowledge
        #[arg(long, value_name = "ID", conflicts_with = "update")]
        supersedes: Option<String>,
    },
}

impl Command {
    pub fn execute(self, ops: &Ops, format: &Format) -> Outcome {
        match self {
            Self::Memory { change } => {
                match change {
                    None => {}
                    Some(Change::Point { key, path, summary }) => {
                        ops.point(Pointer { key, path, summary })?
                    }
                    Some(Change::Forget { key }) => ops.forget(&key)?,
                    Some(Change::Promote { id, file, evidence, summary, update, supersedes }) => {
                        let itself = if update { Replaces::Itself } else { Replaces::Nothing };
                        let (text, replaces) =
                            (file::read(&file, 1)?, supersedes.map_or(itself, Replaces::Other));
                        ops.promote(Promotion { id, text, evidence, summary, replaces })?;
                    }
                }
                let pointers = ops.pointers()?;
                format.print(&pointers, || {
                    pointers.iter().map(|it| line(&it.to_string(), 2000) + "\n").collect()
                })
            }
            Self::Search { text, limit } => {
                let hits = ops.search(&text, limit)?;
                let describe =
                    |it: &Hit| format!("{}: {}\n", line(&it.source, 2000), line(&it.excerpt, 2000));
                format.print(&hits, || hits.iter().map(describe).collect())
            }
        }
    }
}
