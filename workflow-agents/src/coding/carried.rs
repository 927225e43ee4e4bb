//! Reads the totals that Claude Code will start from when it resumes a session.
//!
//! It adds them to the session's file as it exits, so they include calls that the step did not live
//! to see, and lack all calls of a start that ended in SIGKILL.

use super::Program;
use serde_json::Value;
use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::PathBuf,
};

/// Where the program keeps its sessions, in a folder for each working directory.
pub(super) fn projects(program: &Program) -> Option<PathBuf> {
    Some(program.home("CLAUDE_CONFIG_DIR", ".claude")?.join("projects"))
}

/// The session's last `cost-state` record. This blocks.
pub(super) fn totals(projects: PathBuf, session: &str) -> Option<Value> {
    let mut folders = fs::read_dir(projects).ok()?.flatten();
    let file =
        folders.find_map(|it| File::open(it.path().join(format!("{session}.jsonl"))).ok())?;
    let lines = BufReader::new(file).lines().map_while(Result::ok);
    let records = lines.filter(|line| line.contains(r#""cost-state""#));
    let records = records.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    records.filter(|record| record["type"] == "cost-state").last()
}
