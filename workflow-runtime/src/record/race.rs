//! How a race has ended, as the result of a step of its own.

use serde::{Deserialize, Serialize};

/// The name of that step.
pub(crate) const RACE: &str = "race";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Raced {
    /// The race's key at the time. An edit moves the winner's steps, and leaves the losers' there.
    pub key: String,
    /// The name of the branch that won, unless all failed.
    pub winner: Option<String>,
    /// The hash of its item, or 0.
    pub item: u32,
    /// Whether a loser has used up the approval that came before the race.
    pub used_grant: bool,
}
