//! A private folder for a program's input, which holds prompts and so must not outlive it.
//!
//! It is removed when it is dropped; by the reaper, if this process is killed; and by the next
//! attempt at the run, if the reaper is killed too.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};
use tempfile::TempDir;
use workflow_runtime::ext;
use workflow_runtime::{Error, Result, StepCtx};

const PREFIX: &str = "workflow-";

pub(crate) struct Scratch(TempDir);

impl Scratch {
    /// The file that becomes the program's standard input.
    pub const INPUT: &str = "input";

    pub fn new(ctx: &StepCtx) -> Result<Self> {
        let prefix = format!("{PREFIX}{}.{}-", ext::run_fingerprint(ctx), ext::epoch(ctx));
        let mut folder = tempfile::Builder::new();
        #[cfg(unix)]
        folder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        Ok(Self(folder.prefix(&prefix).tempdir()?))
    }

    /// It is absolute.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, content: &[u8]) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::write(&path, content).map_err(|error| Error::from(error).context(path.display()))?;
        Ok(path)
    }

    /// The attempt at a run that a folder of this name belongs to, if it is a scratch folder.
    pub fn attempt(name: &OsStr) -> Option<&str> {
        let (attempt, _) = name.to_str()?.strip_prefix(PREFIX)?.split_once('-')?;
        let (run, _epoch) = attempt.split_once('.')?;
        (run.len() == 32 && run.bytes().all(|it| it.is_ascii_hexdigit())).then_some(attempt)
    }

    /// Removes the folders of the attempts that `is_over`, each given as in a [`Mark`](super::Mark).
    pub(super) fn sweep(is_over: impl Fn(&str) -> bool) {
        for entry in fs::read_dir(env::temp_dir()).into_iter().flatten().flatten() {
            if Self::attempt(&entry.file_name()).is_some_and(&is_over) {
                // A sibling step may be removing it too.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}
