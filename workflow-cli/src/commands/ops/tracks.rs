//! `ops track`, `ops role` and `ops handoff`.

use super::Format;
use crate::exit::Outcome;
use crate::text::{self, line};
use clap::Subcommand;
use serde_json::json;
use workflow_harness::ops::{Notes, Ops, Switch, Track, TrackState};

#[derive(Subcommand)]
pub(super) enum Command {
    /// Open, move and inspect lines of work
    #[command(subcommand)]
    Track(Tracks),
    /// Show or change the master's role
    Role {
        #[command(subcommand)]
        change: Option<Roles>,
    },
    /// Update and commit a track's handoff. What is not given stays as the file has it
    Handoff {
        /// The track
        track: String,
        /// The goal, and how to tell that it is met
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        objective: Option<String>,
        /// Where to go on, and what to check first
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        next: Option<String>,
        /// What is undecided
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        questions: Option<String>,
        /// What a successor must not take for a fact
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        cautions: Option<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct Id {
    /// The track
    id: String,
}

#[derive(clap::Args)]
pub(super) struct Why {
    /// The track
    id: String,
    /// Why
    #[arg(long, value_name = "TEXT")]
    reason: String,
}

#[derive(Subcommand)]
pub(super) enum Tracks {
    /// List the tracks
    List,
    /// Show a track and its tasks
    Show(Id),
    /// Make a track, for a person to activate
    Propose {
        /// Its id
        id: String,
        /// What it is for
        title: String,
        /// A repository that its tasks may be in
        #[arg(long, value_name = "PATH", required = true)]
        repo: Vec<String>,
    },
    /// Let it dispatch
    Activate(Id),
    /// Say that it waits for something outside
    Block(Why),
    /// Set it aside, with a handoff
    Park {
        /// The track
        id: String,
        /// The condition to resume on
        #[arg(long, value_name = "TEXT")]
        until: String,
    },
    /// Begin closing it
    Finish(Id),
    /// Close it, once no lease is open and all its work is accepted
    Close(Id),
    /// End it undone
    Cancel(Why),
    /// Give up an unaccepted task
    Drop {
        #[command(flatten)]
        why: Why,
        /// The task
        task: String,
    },
}

#[derive(Subcommand)]
pub(super) enum Roles {
    /// Take another role
    Switch {
        /// The role
        name: String,
        /// What was finished or parked in the old role
        #[arg(long, value_name = "TEXT")]
        handoff: String,
        /// The track to take in hand, whose handoff `boot` prints
        #[arg(long, value_name = "ID")]
        track: Option<String>,
        /// Keep the old role to return to
        #[arg(long)]
        temporary: bool,
    },
    /// Leave a temporary role
    Return {
        /// What was finished or parked in it
        #[arg(long, value_name = "TEXT")]
        handoff: String,
    },
    /// Let only a person change the role
    Lock,
    /// Let the master change the role
    Unlock,
}

fn table(tracks: &[Track]) -> String {
    let row = |it: &Track| {
        let reason = it.reason.as_deref().unwrap_or_default();
        [it.id.clone(), it.state.to_string(), line(&it.title, 1000), line(reason, 1000)]
    };
    text::table(&Vec::from_iter(tracks.iter().map(row)))
}

impl Command {
    pub fn execute(self, ops: &Ops, format: &Format) -> Outcome {
        match self {
            Self::Track(it) => it.execute(ops, format),
            Self::Role { change } => {
                let role = match change {
                    None => ops.role(),
                    Some(Roles::Switch { name, handoff, track, temporary }) => {
                        ops.switch(Switch { to: Some(name), handoff, track, temporary })
                    }
                    Some(Roles::Return { handoff }) => {
                        ops.switch(Switch { handoff, ..Switch::default() })
                    }
                    Some(Roles::Lock) => ops.lock_role(true),
                    Some(Roles::Unlock) => ops.lock_role(false),
                }?;
                let mut parts = vec![role.name.clone()];
                parts.extend(role.locked_by.iter().map(|by| format!("locked by {by}")));
                parts.extend(role.track.iter().map(|id| format!("on {id}")));
                parts.extend(role.returns.last().map(|it| format!("to return to {}", it.0)));
                format.print(&role, || line(&parts.join(", "), 1000) + "\n")
            }
            Self::Handoff { track, objective, next, questions, cautions } => {
                let lacks = ops
                    .handoff(&track, &Notes { objective, next, questions, cautions, role: None })?;
                let path = format!("ops/handoffs/{track}.md");
                let report = json!({ "path": path, "live": lacks.is_empty(), "lacks": lacks });
                format.print(&report, || match lacks.is_empty() {
                    true => format!("{path} is live\n"),
                    false => format!("{path} is a draft; it lacks {}\n", lacks.join(" and ")),
                })
            }
        }
    }
}

impl Tracks {
    fn execute(self, ops: &Ops, format: &Format) -> Outcome {
        use TrackState::*;
        let track = match self {
            Self::List => {
                let tracks = ops.tracks()?;
                return format.print(&tracks, || table(&tracks));
            }
            Self::Show(Id { id }) => {
                let (track, work) = ops.track(&id)?;
                let lines = work.iter().map(|it| format!("  {}\n", line(&it.to_string(), 2000)));
                let report = json!({ "track": track, "work": work });
                return format.print(&report, || table(&[track]) + &String::from_iter(lines));
            }
            Self::Propose { id, title, repo } => ops.propose(&id, &title, &repo),
            Self::Activate(Id { id }) => ops.advance(&id, Active, None),
            Self::Block(Why { id, reason }) => ops.advance(&id, Blocked, Some(&reason)),
            Self::Park { id, until } => ops.advance(&id, Parked, Some(&until)),
            Self::Finish(Id { id }) => ops.advance(&id, Closing, None),
            Self::Close(Id { id }) => ops.advance(&id, Closed, None),
            Self::Cancel(Why { id, reason }) => ops.advance(&id, Cancelled, Some(&reason)),
            Self::Drop { why, task } => ops.drop_task(&why.id, &task, &why.reason),
        }?;
        format.print(&track, || table(std::slice::from_ref(&track)))
    }
}
