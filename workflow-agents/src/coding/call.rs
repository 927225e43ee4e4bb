//! One start of a coding agent's program: where it starts from, and how it is run.

use super::{
    Coder, Kind, message,
    progress::{Conversation, Past, Progress},
    recorder::Recorder,
};
use crate::{
    Protocol, Sandbox,
    api::Format,
    error::{invalid, unavailable},
    keys::Keys,
    process::{Ended, Job, Mark, Scratch},
};
use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};
use tokio::sync::watch;
use workflow_runtime::{Error, Permissions, Quote, Request, Result, StepCtx, Usd};

/// Systems limit the size of a program's arguments: Windows to 32 KiB in all.
pub(super) const ARGUMENT_BYTES: usize = 16 << 10;

/// The session that a program works in.
pub(super) enum Start {
    New,
    /// A copy of an earlier step's, or for a repair of that of the answer to be repaired.
    Fork(Conversation),
    /// Its own, in which it was interrupted.
    Resume(Progress),
}

impl Start {
    /// The best first. The others are for when the CLI no longer has that session.
    pub fn choices(
        coder: &Coder<'_>,
        request: &Request,
        past: &Past,
        ctx: &StepCtx,
    ) -> Result<Vec<Self>> {
        let is_own = |latest: &Progress| {
            latest.conversation.agent == coder.name && latest.run == ctx.run_id()
        };
        let mut choices = Vec::from_iter(past.latest.clone().filter(is_own).map(Self::Resume));
        let earlier = match request.repairs.last() {
            // An edit may have changed the agent since it gave that answer.
            Some(repair) => {
                repair.reply.conversation.as_ref().and_then(|it| Conversation::read(it, coder).ok())
            }
            None => {
                request.conversation.as_ref().map(|it| Conversation::read(it, coder)).transpose()?
            }
        };
        // A repair can be told the answer that it is about, but not a whole conversation.
        let can_do_without = earlier.is_none() || !request.repairs.is_empty();
        choices.extend(earlier.map(Self::Fork));
        choices.extend(can_do_without.then_some(Self::New));
        Ok(choices)
    }

    /// The session that the CLI is to load.
    pub fn conversation(&self) -> Option<&Conversation> {
        match self {
            Self::New => None,
            Self::Fork(conversation) | Self::Resume(Progress { conversation, .. }) => {
                Some(conversation)
            }
        }
    }
}

pub(super) struct Call<'a> {
    pub coder: &'a Coder<'a>,
    pub request: &'a Request,
    pub ctx: &'a StepCtx,
    pub keys: &'a Keys,
    pub past: &'a Past,
    pub start: Start,
    pub recorder: Recorder<'a>,
    task: u64,
    /// Whether the CLI has said that it has a session.
    has_begun: AtomicBool,
    /// What is to be reserved for the model call that has begun, and whether there was no room.
    pub wanted: watch::Sender<Quote>,
    pub is_out_of_budget: AtomicBool,
    /// The schema in a form that the CLI can enforce.
    pub format: Option<Format>,
    /// Where each attachment has been put.
    pub attachments: Vec<PathBuf>,
    pub scratch: Scratch,
}

impl<'a> Call<'a> {
    pub fn new(
        coder: &'a Coder<'a>,
        request: &'a Request,
        ctx: &'a StepCtx,
        keys: &'a Keys,
        past: &'a Past,
        start: Start,
    ) -> Result<Self> {
        let protocol = match coder.kind {
            Kind::Claude => Some(Protocol::Messages),
            Kind::Codex => Some(Protocol::Responses),
            Kind::Command => None,
        };
        let schema = request.schema.as_ref().zip(protocol);
        let format = schema.and_then(|(schema, protocol)| Format::new(schema, protocol));
        // Claude Code takes a schema only as an argument. A longer one is asked for in words.
        let fits = |it: &Format| it.schema.to_string().len() <= ARGUMENT_BYTES;
        let format = format.filter(|it| coder.kind != Kind::Claude || fits(it));

        let scratch = Scratch::new(ctx)?;
        let mut attachments = Vec::new();
        for (index, attachment) in request.attachments.iter().enumerate() {
            let name = attachment.name.replace(|c: char| !c.is_alphanumeric() && c != '.', "_");
            let name = &name[name.ceil_char_boundary(name.len().saturating_sub(100))..];
            attachments.push(scratch.write(&format!("{index}-{name}"), &attachment.bytes)?);
        }

        let progress = match &start {
            Start::Resume(progress) => progress.clone(),
            start => Progress {
                conversation: Conversation {
                    agent: coder.name.into(),
                    session: String::new(),
                    ..start.conversation().cloned().unwrap_or_default()
                },
                run: ctx.run_id().into(),
                turns: past.turns(),
                // Without the size of the prompt, a start could reserve too little again and again.
                model: past.latest.as_ref().and_then(|it| it.model.clone()),
                prompt: past.latest.as_ref().map_or(0, |it| it.prompt),
                ..Progress::default()
            },
        };
        Ok(Self {
            coder,
            request,
            ctx,
            keys,
            past,
            start,
            recorder: Recorder::new(ctx, keys, progress),
            task: message::digest(request),
            has_begun: AtomicBool::new(false),
            wanted: watch::Sender::default(),
            is_out_of_budget: AtomicBool::new(false),
            format,
            attachments,
            scratch,
        })
    }

    /// Records the session that the CLI says it works in.
    pub fn begin(&self, session: &str) {
        if !self.has_begun.swap(true, Relaxed) && matches!(self.start, Start::Resume(_)) {
            self.ctx.log(format_args!("{} goes on in its session {session}", self.coder.name));
        }
        self.recorder.update(|progress| progress.conversation.session = session.into());
        self.recorder.record();
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    /// Notes that a model has seen the message, so that the session has it.
    pub fn was_heard(&self) {
        self.recorder.update(|progress| progress.task = Some(self.task));
    }

    /// Completes when the program must stop, whatever it is doing.
    pub async fn cancelled(&self) {
        tokio::select! {
            biased;
            () = self.ctx.cancelled() => {}
            () = self.recorder.failed.cancelled() => {}
            () = self.run_out_of_budget() => {}
        }
    }

    pub fn is_repair(&self) -> bool {
        !self.request.repairs.is_empty()
    }

    /// A repair may not, so that it cannot do the task again.
    pub fn may_write(&self) -> bool {
        self.request.agent.permissions == Permissions::Write && !self.is_repair()
    }

    /// What is left of the agent's dollar limit.
    pub fn dollars_left(&self) -> Option<Usd> {
        self.request.agent.max_usd.map(|most| most - self.ctx.cost().unwrap_or_default())
    }

    /// What is left of the agent's turn limit.
    pub fn turns_left(&self) -> Option<u32> {
        self.request.agent.max_turns.map(|most| most.saturating_sub(self.recorder.progress().turns))
    }

    pub fn is_at_limit(&self) -> bool {
        self.dollars_left() == Some(Usd::ZERO) || self.turns_left() == Some(0)
    }

    /// A final text as an answer to the original schema.
    pub fn restore(&self, text: String) -> String {
        self.format.as_ref().and_then(|format| format.restore(&text)).unwrap_or(text)
    }

    /// The program, in its directory and environment, and still without any arguments.
    pub async fn job(&self, usual_name: &str, input: &str) -> Result<Job> {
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

        self.scratch.write(Scratch::INPUT, input.as_bytes())?;
        let found = std::path::absolute(found)?;
        let sandbox = match self.role() {
            Some(role) => {
                Sandbox::of(self.ctx).enter(self.ctx, self.access(role, &found, directory)?).await?
            }
            None => None,
        };
        let mut job = Job::new(&found, Some(&self.scratch), sandbox)?;
        if program.clear_env {
            job.command.env_clear();
        }
        job.command.envs(&program.env).current_dir(directory);
        // On a pool of workers, only this tells whose process it is.
        let mark = Mark::new(&self.ctx.idempotency_key(), 0);
        job.command.env(mark.name, mark.value);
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
