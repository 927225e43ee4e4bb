//! `workflow-repo.toml`, in which a repository says how it is built and checked.

use crate::files::{decode, from_toml};
use crate::{error::invalid, git::Git};
use serde::de::DeserializeOwned;
use workflow_runtime::Result;

/// The name of a repository's descriptor, at its root.
pub const DESCRIPTOR: &str = "workflow-repo.toml";
const MOST_BYTES: u64 = 1 << 20;

/// Reads the descriptor in a commit, if that has one. It blocks.
///
/// # Errors
///
/// `Invalid` if it is over 1 MiB, or is not TOML of this shape.
pub fn read_descriptor<T: DeserializeOwned>(git: &Git, commit: &str) -> Result<Option<T>> {
    let name = format!("{commit}:{DESCRIPTOR}");
    let Some(object) = git.look_up(&["rev-parse", "--quiet", "--verify", &name])? else {
        return Ok(None);
    };
    if git.text(&["cat-file", "-s", &object])?.parse::<u64>()? > MOST_BYTES {
        return Err(invalid("it is larger than 1 MiB"));
    }
    let text = decode(&git.bytes(&["cat-file", "blob", &object])?).map_err(invalid)?;
    from_toml(&text).map(Some).map_err(invalid)
}
