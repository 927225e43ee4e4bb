//! Reading the files that people write.

pub(crate) use workflow_agents::files::{decode, from_toml};
use workflow_agents::git::Git;

/// Each path of a checkout that differs from its commit, and whether it is tracked.
pub(crate) fn uncommitted(git: &Git) -> workflow_runtime::Result<Vec<(bool, String)>> {
    let status = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=all"];
    let lines = git.fields(&status)?;
    let paths = lines.iter().filter_map(|line| Some((!line.starts_with('?'), line.get(3..)?)));
    Ok(paths.map(|(tracked, path)| (tracked, path.to_owned())).collect())
}
