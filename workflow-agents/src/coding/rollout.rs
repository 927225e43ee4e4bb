//! Follows the file in which Codex keeps a session. Its events name neither the model nor any usage
//! until a turn has succeeded, which is too late for a limit, and never for a failed or killed turn.

use super::{Program, events::Lines};
use crate::keys::Keys;
use serde_json::Value;
use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
};

pub(super) struct Rollout {
    sessions: Option<PathBuf>,
    file: Option<File>,
    lines: Lines,
}

impl Rollout {
    /// A session that is resumed goes on in its file, however old that is.
    pub fn new(program: &Program, resumed: &str) -> Self {
        let sessions = program.home("CODEX_HOME", ".codex").map(|it| it.join("sessions"));
        let mut rollout = Self { sessions, file: None, lines: Lines::default() };
        rollout.open(resumed, usize::MAX);
        rollout
    }

    pub fn is_found(&self) -> bool {
        self.file.is_some()
    }

    /// The records that have been added since the last call.
    pub fn read(&mut self, thread: &str, keys: &Keys) -> Vec<Value> {
        // Midnight may just have passed.
        self.open(thread, 2);
        let (mut bytes, mut records) = (Vec::new(), Vec::new());
        let _ = self.file.as_mut().map(|file| file.read_to_end(&mut bytes));
        self.lines.push(&bytes, keys, |record| records.push(record));
        records
    }

    fn open(&mut self, thread: &str, newest: usize) {
        if self.file.is_none() && !thread.is_empty() {
            let name = format!("{thread}.jsonl");
            let path = self.sessions.as_ref().and_then(|it| find(it, &name, 3, newest));
            self.file = path.and_then(|path| File::open(path).ok());
        }
    }
}

/// Sessions are filed by year, month and day. This looks in the `newest` few of each.
fn find(directory: &Path, ending: &str, levels: u32, newest: usize) -> Option<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory).ok()?.flatten().map(|it| it.path()).collect();
    if levels == 0 {
        return paths.into_iter().find(|path| path.to_string_lossy().ends_with(ending));
    }
    paths.sort();
    paths.iter().rev().take(newest).find_map(|path| find(path, ending, levels - 1, newest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_that_is_resumed_is_found_after_weeks() {
        let home = tempfile::tempdir().unwrap();
        for day in ["2030/01/05", "2030/02/01", "2030/03/01", "2030/03/02"] {
            fs::create_dir_all(home.path().join("sessions").join(day)).unwrap();
        }
        fs::write(home.path().join("sessions/2030/01/05/rollout-old.jsonl"), "").unwrap();
        let program = Program::default().env("CODEX_HOME", home.path().to_str().unwrap());
        assert!(Rollout::new(&program, "old").is_found());
    }
}
