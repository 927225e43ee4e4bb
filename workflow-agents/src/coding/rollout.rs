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
    pub fn new(program: &Program) -> Self {
        let home = program.variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        let home =
            program.variable("CODEX_HOME").map(PathBuf::from).or(home.map(|it| it.join(".codex")));
        Self { sessions: home.map(|it| it.join("sessions")), file: None, lines: Lines::default() }
    }

    pub fn is_found(&self) -> bool {
        self.file.is_some()
    }

    /// The records that have been added since the last call.
    pub fn read(&mut self, thread: &str, keys: &Keys) -> Vec<Value> {
        if self.file.is_none() && !thread.is_empty() {
            let name = format!("{thread}.jsonl");
            self.file = self.sessions.as_ref().and_then(|it| File::open(find(it, &name, 3)?).ok());
        }
        let (mut bytes, mut records) = (Vec::new(), Vec::new());
        let _ = self.file.as_mut().map(|file| file.read_to_end(&mut bytes));
        self.lines.push(&bytes, keys, |record| records.push(record));
        records
    }
}

/// Sessions are filed by year, month and day. Midnight may just have passed.
fn find(directory: &Path, ending: &str, levels: u32) -> Option<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(directory).ok()?.flatten().map(|it| it.path()).collect();
    if levels == 0 {
        return paths.into_iter().find(|path| path.to_string_lossy().ends_with(ending));
    }
    paths.sort();
    paths.iter().rev().take(2).find_map(|path| find(path, ending, levels - 1))
}
