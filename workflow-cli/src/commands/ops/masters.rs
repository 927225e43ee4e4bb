//! `ops start`, `recover`, `succeed`, `verify`, `recall` and `lineage`.

use super::super::launch::tag;
use super::Format;
use crate::exit::{Exit, Outcome};
use crate::text::{self, harmless};
use clap::Subcommand;
use serde_json::json;
use workflow_harness::ops::{Master, Ops, QUESTIONS, Recovered, Standing};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Start the first master
    Start,
    /// Find a missing master, or replace one that is proven gone. Exits with 3 if a person must act
    Recover {
        /// Vouch that a process which cannot be identified is not the master
        #[arg(long)]
        gone: bool,
    },
    /// Freeze the master and start a successor, which takes over once it passes `verify`
    Succeed {
        /// Why
        #[arg(long, value_name = "TEXT", default_value = "a person asked for it")]
        reason: String,
        /// End the successor instead, and let the master act again
        #[arg(long, conflicts_with = "reason")]
        abort: bool,
    },
    /// As the successor, print the challenge or answer it
    Verify(Answers),
    /// Print questions to answer from memory, or score the answers
    Recall(Answers),
    /// Print the record of successions
    Lineage {
        /// Append a correction
        #[arg(long, value_name = "TEXT")]
        note: Option<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct Answers {
    /// An answer
    #[arg(value_name = "NAME=VALUE", value_parser = tag)]
    answers: Vec<(String, String)>,
}

fn ask(questions: &[(&str, &str)], format: &Format) -> Outcome {
    let rows =
        Vec::from_iter(questions.iter().map(|(name, text)| [format!("{name}="), text.to_string()]));
    let how = "Run this again with each NAME=VALUE. Separate a list with commas, or write none.\n";
    format.print(&questions, || text::table(&rows) + how)
}

fn introduce(ops: &Ops, master: &Master, format: &Format) -> Outcome {
    let standing = match master.standing {
        Standing::Candidate => "has started, and takes over once it passes `ops verify`",
        _ => "is in charge",
    };
    let attach = ops.attach(master).unwrap_or_default();
    let text = || harmless(&format!("generation {} {standing}\n{attach}\n", master.generation));
    format.print(&json!({ "master": master, "attach": attach }), text)
}

impl Command {
    pub fn execute(self, ops: &Ops, format: &Format) -> Outcome {
        match self {
            Self::Start => introduce(ops, &ops.start()?, format),
            Self::Recover { gone } => {
                let recovery = ops.recover(gone)?;
                let outcome =
                    json!(recovery.outcome).as_str().unwrap_or_default().replace('_', " ");
                let lines = recovery.findings.iter().chain([&outcome]).chain(&recovery.attach);
                format
                    .print(&recovery, || lines.map(|it| text::line(it, 2000) + "\n").collect())?;
                let waits =
                    matches!(recovery.outcome, Recovered::Reconstructed | Recovered::HumanRequired);
                Ok(if waits { Exit::Waiting } else { Exit::Done })
            }
            Self::Succeed { abort: true, .. } => Ok(ops.abort_succession().map(|()| Exit::Done)?),
            Self::Succeed { reason, .. } => introduce(ops, &ops.succeed(&reason)?, format),
            Self::Verify(it) if it.answers.is_empty() => ask(&QUESTIONS, format),
            Self::Verify(it) => {
                introduce(ops, &ops.verify(&it.answers.into_iter().collect())?, format)
            }
            Self::Recall(it) if it.answers.is_empty() => {
                ask(&QUESTIONS[..QUESTIONS.len() - 1], format)
            }
            Self::Recall(it) => {
                let recall = ops.recall(&it.answers.into_iter().collect())?;
                let mut text = format!("{}% recalled\n", recall.percent);
                text.extend(recall.wrong.iter().map(|name| format!("wrong: {name}\n")));
                if recall.proposes_succession {
                    text +=
                        "Ask the owner whether to hand over to a new master, with `ops succeed`.\n";
                }
                format.print(&recall, || text)
            }
            Self::Lineage { note } => {
                note.iter().try_for_each(|note| ops.annotate(note))?;
                let lineage = ops.lineage()?;
                format.print(&lineage, || harmless(&lineage))
            }
        }
    }
}
