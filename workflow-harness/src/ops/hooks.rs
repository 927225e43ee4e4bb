//! Holds a master to its role: what its agent's hooks are told, and what got past them.

use super::error::invalid;
use super::state::{Attempts, State};
use super::{Ops, Result, Standing, check_id, joined, word};
use crate::supervise::Capability::{self, Merge, Push, Write};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use workflow_agents::git::Git;

/// A master has its mark in this variable too, and git then names it wherever it moves a branch.
pub const REFLOG_MARKER: &str = "GIT_REFLOG_ACTION";

/// What Claude Code and Codex tell a `SessionStart` hook.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Hook {
    /// The agent's session.
    pub session_id: String,
    /// Where it keeps that.
    pub transcript_path: Option<String>,
    /// The model that it runs.
    pub model: Option<String>,
    /// `startup`, `resume`, `clear` or `compact`.
    pub source: Option<String>,
}

/// What a tool call plainly does, and where. No reading of a shell line finds all of it.
fn effects(tool: &str, input: &Value, mut here: PathBuf) -> Vec<(Capability, PathBuf)> {
    let text = |name: &str| input[name].as_str().unwrap_or_default();
    let mut files = Vec::new();
    match tool {
        "Write" | "Edit" | "MultiEdit" => files.push(text("file_path")),
        "NotebookEdit" => files.push(text("notebook_path")),
        "Bash" | "apply_patch" => {
            let heads = text("command").lines().filter_map(|it| it.strip_prefix("*** "));
            files.extend(heads.filter_map(|it| Some(it.split_once(": ")?.1.trim())));
        }
        _ => {}
    }
    let mut effects = Vec::from_iter(files.into_iter().map(|it| (Write, here.join(it))));
    for command in text("command").split([';', '&', '|', '(', ')', '\n']).filter(|_| tool == "Bash")
    {
        let mut words = shlex::Shlex::new(command).skip_while(|it| it.contains('='));
        let (program, mut at) = (words.next().unwrap_or_default(), here.clone());
        while let Some(word) = words.next() {
            match (program.as_str(), word.as_str()) {
                ("cd", to) => here.push(to),
                ("git", "-C") => at.extend(words.next()),
                ("git", "-c") => _ = words.next(),
                ("git", "push") => effects.push((Push, at.clone())),
                ("git", "merge" | "rebase") => effects.push((Merge, at.clone())),
                ("git", "commit" | "cherry-pick" | "revert" | "reset" | "am" | "apply" | "add") => {
                    effects.push((Write, at.clone()));
                }
                _ => {}
            }
            if !word.starts_with('-') {
                break;
            }
        }
    }
    effects
}

/// With links and `..` resolved, as far as it exists.
fn real(path: &Path) -> Option<PathBuf> {
    path.ancestors().find_map(|it| it.canonicalize().ok())
}

impl Ops {
    /// Answers the JSON that Claude Code or Codex gives a hook, with what the hook should print.
    /// `SessionStart` gets [`boot`](Self::boot). A master gets its role with each
    /// `UserPromptSubmit`, and at `PreToolUse` a refusal of what the role prohibits.
    pub fn hook(&self, event: &Value) -> Result<String> {
        let text = |name: &str| event[name].as_str().unwrap_or_default();
        if matches!(text("hook_event_name"), "SessionStart" | "") {
            let unreadable = |error| invalid(format!("the hook's JSON: {error}"));
            return self.report(Hook::deserialize(event).map_err(unreadable)?).and(self.boot());
        }
        let state = self.read()?;
        let Some(master) = state.master(&self.caller) else { return Ok(String::new()) };
        let (role, prohibited) = (&state.role.name, state.charter.prohibited(&state.role.name));
        if text("hook_event_name") == "UserPromptSubmit" {
            let line = format!(
                "Your role is {role}. Prohibited: {}\n",
                joined(prohibited.iter().map(word))
            );
            return Ok(if master.owes_recall { super::boot::RECALL.into() } else { line });
        }
        let unable = state.refusal(&self.caller);
        let effects = effects(text("tool_name"), &event["tool_input"], self.root.join(text("cwd")));
        let refusal = effects.into_iter().find_map(|(needed, path)| {
            let holds = |it: &&String| {
                let both = real(&path).zip(self.root.join(it).canonicalize().ok());
                both.is_some_and(|(path, repository)| path.starts_with(repository))
            };
            let (name, verb) = (state.charter.repositories.iter().find(holds)?, word(needed));
            let why = format!("the role {role} may not {verb} in {name}; ask the owner");
            unable.map(String::from).or(prohibited.contains(&needed).then_some(why))
        });
        let deny = |why| json!({ "hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": why });
        Ok(refusal
            .map(|why| json!({ "hookSpecificOutput": deny(why) }).to_string())
            .unwrap_or_default())
    }

    /// Records what the calling master's agent says of its session, which a resume needs.
    pub fn report(&self, hook: Hook) -> Result<()> {
        let mut edit = self.hold()?;
        let Some(place) = edit.place(&self.caller) else { return Ok(()) };
        let (master, source) = (&mut edit.masters[place], hook.source.unwrap_or_default());
        // An agent that the master starts itself inherits its mark, and fires the hook too.
        if source == "startup" && master.transcript.is_some() {
            return Ok(());
        }
        check_id(&hook.session_id)?;
        (master.session, master.transcript) = (hook.session_id, hook.transcript_path);
        master.model = hook.model.or(master.model.take());
        master.owes_recall = source == "compact" && master.standing == Standing::InCharge;
        if let Some(process) = &mut master.process
            && let Some(now) = process.renewed()?
        {
            *process = now;
        }
        edit.save()
    }

    /// The branches that a master has moved in the current role, if that may not write.
    pub(super) fn trespasses(&self, state: &State) -> Result<Attempts> {
        let (role, mut found) = (&state.role, Attempts::new());
        if state.masters.is_empty() || !state.charter.prohibited(&role.name).contains(&Write) {
            return Ok(found);
        }
        let log = [
            "log",
            "-g",
            "--branches",
            "--date=unix",
            "--format=%gd %h %gs",
            "--grep-reflog=^master:",
        ];
        for name in
            state.charter.repositories.iter().filter(|it| self.root.join(it).join(".git").exists())
        {
            found.extend(Git::at(self.root.join(name)).text(&log)?.lines().filter_map(|line| {
                let (branch, rest) = line.split_once("@{")?;
                let ((seconds, _), commit) = (rest.split_once("} ")?, rest.split(' ').nth(1)?);
                let time = UNIX_EPOCH + Duration::from_secs(seconds.parse::<u32>().ok()?.into());
                let time = humantime::format_rfc3339_seconds(time).to_string();
                let action = format!(
                    "write in the role {}, and moved {branch} of {name} to {commit}",
                    role.name
                );
                (time >= role.since).then(|| (action, ("the master".into(), time)))
            }));
        }
        Ok(found)
    }
}
