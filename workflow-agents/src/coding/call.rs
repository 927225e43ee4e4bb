//! One start of a coding agent's program: what it is told, and how it is run.

use super::{Coder, Kind, invalid};
use crate::{
    api::Format,
    keys::Keys,
    models::unavailable,
    process::{Ended, Job},
};
use genai::adapter::AdapterKind;
use serde::{Deserialize, Serialize};
use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
};
use tempfile::TempDir;
use workflow_runtime::{Error, Permissions, Request, Result, StepCtx, Usage, Usd};

/// What a conversation's id holds. Both CLIs report totals that include the session they continue,
/// so those go along with it, to be subtracted.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Conversation {
    pub agent: String,
    pub session: String,
    pub usage: Usage,
    pub cost: Usd,
}

impl Conversation {
    pub fn read(id: &str, coder: &Coder<'_>) -> Result<Self> {
        let read = serde_json::from_str::<Self>(id).ok().filter(|it| it.agent == coder.name);
        read.ok_or_else(|| {
            invalid(format_args!("{} cannot continue another agent's conversation", coder.name))
        })
    }

    pub fn id(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.session.is_empty())
    }
}

pub(super) struct Call<'a> {
    pub coder: &'a Coder<'a>,
    pub request: &'a Request,
    pub ctx: &'a StepCtx,
    pub keys: &'a Keys,
    /// The conversation to go on from: for a repair, that of the answer to be repaired.
    pub earlier: Option<Conversation>,
    /// The schema in a form that the CLI can enforce.
    pub format: Option<Format>,
    /// Where each attachment has been put.
    pub attachments: Vec<PathBuf>,
    scratch: TempDir,
}

impl<'a> Call<'a> {
    pub fn new(
        coder: &'a Coder<'a>,
        request: &'a Request,
        ctx: &'a StepCtx,
        keys: &'a Keys,
    ) -> Result<Self> {
        let repaired = request.repairs.last().map(|repair| &repair.reply.conversation);
        let earlier = repaired.unwrap_or(&request.conversation).as_deref();
        let earlier = earlier.map(|id| Conversation::read(id, coder)).transpose()?;
        let protocol = match coder.kind {
            Kind::Claude => Some(AdapterKind::Anthropic),
            Kind::Codex => Some(AdapterKind::OpenAI),
            Kind::Command => None,
        };
        let schema = request.schema.as_ref().zip(protocol);
        let format = schema.and_then(|(schema, protocol)| Format::new(schema, protocol));

        let mut scratch = tempfile::Builder::new();
        #[cfg(unix)]
        scratch.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let scratch = scratch.prefix("workflow-").tempdir()?;
        let mut call =
            Self { coder, request, ctx, keys, earlier, format, attachments: Vec::new(), scratch };
        for (index, attachment) in request.attachments.iter().enumerate() {
            let name = attachment.name.replace(|c: char| !c.is_alphanumeric() && c != '.', "_");
            let name = &name[name.ceil_char_boundary(name.len().saturating_sub(100))..];
            call.attachments.push(call.file(&format!("{index}-{name}"), &attachment.bytes)?);
        }
        Ok(call)
    }

    pub fn is_repair(&self) -> bool {
        !self.request.repairs.is_empty()
    }

    /// Whether it continues a conversation that cannot have been held in this worktree.
    fn has_moved(&self) -> bool {
        self.request.isolated && self.request.conversation.is_some()
    }

    /// A repair may not, so that it cannot do the task again.
    pub fn may_write(&self) -> bool {
        self.request.agent.permissions == Permissions::Write && !self.is_repair()
    }

    /// What is left of the agent's dollar limit.
    pub fn dollars_left(&self) -> Option<Usd> {
        self.request.agent.max_usd.map(|most| most - self.ctx.cost().unwrap_or_default())
    }

    /// The message to send, after the agent's instructions if the program has no place for those.
    pub fn message(&self, with_instructions: bool) -> Result<String> {
        let Request { agent, goal, attachments, schema, repairs, .. } = self.request;
        let mut text = String::new();
        if !(self.is_repair() && self.earlier.is_some()) {
            if with_instructions && !agent.instructions.is_empty() {
                write!(text, "{}\n\n", agent.instructions)?;
            }
            if let Some(cwd) = self.request.cwd.as_ref().filter(|_| self.has_moved()) {
                write!(
                    text,
                    "Your working directory is now {}. Use no earlier one.\n\n",
                    cwd.display()
                )?;
            }
            text.push_str(goal);
            for (attachment, path) in attachments.iter().zip(&self.attachments) {
                write!(text, "\n\nThe attachment {:?} is at {}", attachment.name, path.display())?;
            }
            if let Some(repair) = repairs.last() {
                write!(text, "\n\nYou have done that, and answered:\n{}\n\n", repair.reply.text)?;
            }
        }
        text.extend(repairs.last().map(|repair| repair.message.as_str()));
        if let Some(schema) = schema.as_ref().filter(|_| self.format.is_none()) {
            write!(text, "\n\nAnswer with nothing but JSON that fits this JSON Schema:\n{schema}")?;
        }
        Ok(text)
    }

    /// A final text as an answer to the original schema.
    pub fn restore(&self, text: String) -> String {
        self.format.as_ref().and_then(|format| format.restore(&text)).unwrap_or(text)
    }

    /// Writes a file that lasts as long as the call.
    pub fn file(&self, name: &str, content: &[u8]) -> Result<PathBuf> {
        let path = self.scratch.path().join(name);
        fs::write(&path, content).map_err(|error| Error::from(error).context(path.display()))?;
        Ok(path)
    }

    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    /// The program, in its directory and environment, and still without any arguments.
    pub fn job(&self, usual_name: &str, input: &str) -> Result<Job> {
        let (name, program) = (self.coder.name, self.coder.program);
        let command = program.command.as_deref().unwrap_or(usual_name);
        let found = which::which_in(command, program.variable("PATH"), std::env::current_dir()?);
        let found = found.map_err(|_| {
            unavailable(format_args!(
                "{name} needs the program `{command}`, which was not found: install it, or set \
                 `commands.{name}.command`"
            ))
        })?;
        let directory = self.request.cwd.as_deref().unwrap_or(Path::new("."));
        if !directory.is_dir() {
            return Err(invalid(format_args!("there is no directory {}", directory.display())));
        }

        let input = self.file("input", input.as_bytes())?;
        let mut job = Job::new(&std::path::absolute(found)?, Some(&std::path::absolute(input)?))?;
        if program.clear_env {
            job.command.env_clear();
        }
        job.command.envs(&program.env).current_dir(directory);
        Ok(job)
    }

    /// The error of a program that gave no answer.
    pub fn failure(&self, Ended { code, stderr }: Ended) -> Error {
        let (name, stderr) = (self.coder.name, self.keys.redact(stderr));
        match code {
            None => Error::msg(format_args!("{name} was stopped")),
            Some(code) if stderr.is_empty() => {
                Error::msg(format_args!("{name} ended with exit status {code} and no answer"))
            }
            Some(code) => {
                Error::msg(format_args!("{name} ended with exit status {code}: {stderr}"))
            }
        }
    }
}
