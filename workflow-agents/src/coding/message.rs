//! What a coding agent is told when its program starts.

use super::call::{Call, Start};
use std::{
    fmt::Write,
    hash::{DefaultHasher, Hash, Hasher},
};
use workflow_runtime::{Request, Result};

/// Claude Code writes its session a moment after it acts, so a kill can lose its last calls.
const DOUBTFUL_CALLS: usize = 5;

const GOING_ON: &str = "You were interrupted, and can now go on. Whatever you had running has been \
    stopped, and may be half done. Do not repeat what is finished.";
const STARTING_AGAIN: &str = "You were interrupted in an earlier session on this task, and that \
    session is gone. Start from the work that it left in your working directory: look at what is \
    done, and do not repeat it.";

/// Tells whether a task was edited. If the hash function changes, the task is only stated again.
pub(super) fn digest(request: &Request) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&request.agent.instructions, &request.goal).hash(&mut hasher);
    hasher.finish()
}

impl Call<'_> {
    /// Whether the session that it starts in has the task as it now is.
    pub fn knows_task(&self) -> bool {
        match &self.start {
            Start::New => false,
            Start::Fork(_) => self.is_repair(),
            Start::Resume(from) => self.is_repair() || from.task == Some(digest(self.request)),
        }
    }

    /// The message to send, after the agent's instructions if the program has no place for those.
    pub fn message(&self, with_instructions: bool) -> Result<String> {
        let Request { agent, goal, attachments, schema, repairs, .. } = self.request;
        let knows_task = self.knows_task();
        let mut parts = Vec::new();
        if !knows_task && with_instructions && !agent.instructions.is_empty() {
            parts.push(agent.instructions.clone());
        }
        if self.past.was_interrupted && !self.is_repair() {
            parts.push(self.interruption()?);
        }
        parts.extend(self.request.notice.clone());
        if !knows_task {
            // The conversation that it continues cannot have been held in this worktree.
            let has_moved = self.request.isolated && self.request.conversation.is_some();
            parts.extend(self.request.cwd.as_ref().filter(|_| has_moved).map(|cwd| {
                format!("Your working directory is now {}. Use no earlier one.", cwd.display())
            }));
            parts.extend(self.past.was_interrupted.then(|| "This is your task:".into()));
            parts.push(goal.clone());
        }
        // They are in another folder at each start.
        if !(knows_task && self.is_repair()) {
            parts.extend(attachments.iter().zip(&self.attachments).map(|(attachment, path)| {
                format!("The attachment {:?} is at {}", attachment.name, path.display())
            }));
        }
        if let Some(repair) = repairs.last() {
            if !knows_task {
                parts.push(format!("You have done that, and answered:\n{}", repair.reply.text));
            }
            parts.push(repair.message.clone());
        }
        if let Some(schema) = schema.as_ref().filter(|_| self.format.is_none()) {
            parts.push(format!(
                "Answer with nothing but JSON that fits this JSON Schema:\n{schema}"
            ));
        }
        Ok(parts.join("\n\n"))
    }

    fn interruption(&self) -> Result<String> {
        let calls = &self.past.calls;
        let (words, left_out) = match self.start {
            Start::Resume(_) => (GOING_ON, calls.len().saturating_sub(DOUBTFUL_CALLS)),
            Start::New | Start::Fork(_) => (STARTING_AGAIN, 0),
        };
        let mut text = words.to_owned();
        if !calls.is_empty() {
            text += " These are the last tool calls that you began:";
        }
        for call in calls.iter().skip(left_out) {
            write!(text, "\n- {call}")?;
        }
        Ok(text)
    }
}
