//! Holds a master to its role: what its agent's hooks are told, and what got past them.

use super::error::invalid;
use super::state::{Attempts, State};
use super::{MASTER_MARK, Ops, Result, Role, Standing, check_id, joined, word};
use crate::supervise::Capability::{self, Merge, Push, Write};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use workflow_agents::git::Git;

/// A master has its mark in this variable too, and git then names it wherever it moves a branch.
pub const REFLOG_MARKER: &str = "GIT_REFLOG_ACTION";
const WRITES: [&str; 7] = ["add", "am", "apply", "cherry-pick", "commit", "reset", "revert"];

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
    let files = match tool {
        "Write" | "Edit" | "MultiEdit" => vec![text("file_path")],
        "NotebookEdit" => vec![text("notebook_path")],
        // A patch names its files in lines such as `*** Add File: PATH`.
        "Bash" | "apply_patch" => {
            let heads = text("command").lines().filter_map(|it| it.strip_prefix("*** "));
            heads.filter_map(|it| Some(it.split_once(": ")?.1.trim())).collect()
        }
        _ => Vec::new(),
    };
    let mut effects = Vec::from_iter(files.into_iter().map(|it| (Write, here.join(it))));
    let line = if tool == "Bash" { text("command") } else { "" };
    for command in line.split([';', '&', '|', '(', ')', '\n']) {
        let mut words = shlex::Shlex::new(command).skip_while(|it| it.contains('='));
        let (program, mut at) = (words.next().unwrap_or_default(), here.clone());
        while let Some(word) = words.next() {
            match (program.as_str(), word.as_str()) {
                ("cd", to) => here.push(to),
                ("git", "-C") => at.extend(words.next()),
                ("git", "-c") => _ = words.next(),
                ("git", "push") => effects.push((Push, at.clone())),
                ("git", "merge" | "rebase") => effects.push((Merge, at.clone())),
                ("git", verb) if WRITES.contains(&verb) => effects.push((Write, at.clone())),
                _ => {}
            }
            if !word.starts_with('-') {
                break;
            }
        }
    }
    effects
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
        let (role, prohibited) = (&state.role.name, state.prohibited());
        if text("hook_event_name") == "UserPromptSubmit" {
            let list = joined(prohibited.iter().map(word));
            let line = format!("Your role is {role}. Prohibited: {list}\n");
            return Ok(if master.owes_recall { super::boot::RECALL.into() } else { line });
        }
        let (input, here) = (&event["tool_input"], self.root.join(text("cwd")));
        for (needed, path) in effects(text("tool_name"), input, here) {
            let why = format!("the role {role} may not {} in a repository", word(needed));
            let barred = prohibited.contains(&needed).then_some(why.as_str());
            if let Some(why) = state.refusal(&self.caller).or(barred)
                && self.is_guarded(&state, &path)
            {
                let deny = json!({ "hookEventName": "PreToolUse", "permissionDecision": "deny",
                    "permissionDecisionReason": why });
                return Ok(json!({ "hookSpecificOutput": deny }).to_string());
            }
        }
        Ok(String::new())
    }

    /// Whether a path is in a repository, or is the root itself: Codex gives a hook that in place
    /// of a command's own directory.
    fn is_guarded(&self, state: &State, path: &Path) -> bool {
        let real = path.ancestors().find_map(|it| it.canonicalize().ok()).unwrap_or_default();
        let holds = |name| self.root.join(name).canonicalize().is_ok_and(|it| real.starts_with(it));
        state.charter.repositories.iter().any(holds) || (real == self.root && path.exists())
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
        let (Role { name: role, since, .. }, mut found) = (&state.role, Attempts::new());
        let log = ["log", "-g", "--branches", "--date=unix", "--format=%gd %h %gs"];
        let only_reads = !state.masters.is_empty() && state.prohibited().contains(&Write);
        let is_watched = |name: &&String| only_reads && self.root.join(name).join(".git").exists();
        for name in state.charter.repositories.iter().filter(is_watched) {
            found.extend(Git::at(self.root.join(name)).text(&log)?.lines().filter_map(|line| {
                let (branch, rest) = line.split_once("@{")?;
                let ((seconds, rest), who) = (rest.split_once("} ")?, "the master".into());
                let commit = rest.split_once(' ').filter(|it| it.1.starts_with(MASTER_MARK))?.0;
                let time = UNIX_EPOCH + Duration::from_secs(seconds.parse::<u32>().ok()?.into());
                let time = humantime::format_rfc3339_seconds(time).to_string();
                let what = format!("write as {role}, and moved {branch} of {name} to {commit}");
                (time >= *since).then_some((what, (who, time)))
            }));
        }
        Ok(found)
    }
}
