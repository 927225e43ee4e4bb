//! Coding agents: programs that run their own tool loop in a directory.
//!
//! A [`Coder`] is what a model's name stands for, and a `call` is one start of its program.
//! `claude`, `codex` and `command` each know one program's arguments and output. The `recorder`
//! stores its `progress`, from which a step that was interrupted goes on. `bill` charges its model
//! calls, and `headroom` reserves them.

mod access;
mod bill;
mod call;
mod carried;
mod claude;
mod codex;
mod command;
mod confinement;
mod events;
mod headroom;
mod message;
mod program;
mod progress;
mod recorder;
mod rollout;

pub(crate) use access::{TOOL_NAMES, tool_of};
pub(crate) use claude::is_claude_model;
pub use program::Program;

use crate::{Config, api::Api, keys::Keys, process::end_earlier_workers};
use call::{Call, Start};
use futures_util::future::join;
use progress::{Conversation, Past};
use serde_json::json;
use std::sync::{LazyLock, atomic::Ordering::Relaxed};
use tokio::task::spawn_blocking;
use workflow_runtime::{ErrorKind, Quote, Reply, Request, Result, StepCtx, StopReason, Usage, Usd};

/// The names that need no configuration.
pub(crate) const BUILT_IN: [&str; 2] = ["claude-code", "codex"];

/// Variables with which only the CLIs sign in.
pub(crate) const KEY_VARIABLES: [&str; 3] =
    ["ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_API_KEY"];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Claude,
    Codex,
    Command,
}

/// The coding agent that `NAME` or `NAME/MODEL` stands for.
pub(crate) struct Coder<'a> {
    kind: Kind,
    full_name: &'a str,
    name: &'a str,
    model: Option<&'a str>,
    program: &'a Program,
    config: &'a Config,
    api: &'a Api,
}

impl<'a> Coder<'a> {
    pub fn named(full_name: &'a str, config: &'a Config, api: &'a Api) -> Option<Self> {
        static PLAIN: LazyLock<Program> = LazyLock::new(Program::default);
        let (name, model) = match full_name.split_once('/') {
            Some((_, model)) if model.trim().is_empty() => return None,
            Some((name, model)) => (name, Some(model)),
            None => (full_name, None),
        };
        let configured = config.commands.get(name);
        let kind = match name {
            "claude-code" => Kind::Claude,
            "codex" => Kind::Codex,
            _ => configured.map(|_| Kind::Command)?,
        };
        Some(Self {
            kind,
            full_name,
            name,
            model,
            program: configured.unwrap_or(&PLAIN),
            config,
            api,
        })
    }

    pub fn prepare(&self, request: &mut Request) -> Result<()> {
        request.agent.permissions = access::permissions(self, request)?;
        request.conversation.as_deref().map(|id| Conversation::read(id, self)).transpose()?;
        // Where a CLI is installed does not decide its answer.
        let command = self.program.command.as_ref().filter(|_| self.kind == Kind::Command);
        request.extra.insert("command".into(), json!([command, self.program.args]));
        if self.kind == Kind::Command {
            command::prepare(request);
        }
        Ok(())
    }

    pub fn quote(&self, request: &Request) -> Quote {
        let sample = self.cost(self.model.unwrap_or_default(), Usage::new(1000, 1000));
        let priced = match self.kind {
            // What an alias stands for is known only once the CLI has started: see `Bill::refusal`.
            Kind::Claude => {
                let is_alias = |model: &str| !model.contains("claude-");
                let has_limit = request.agent.max_usd.is_some();
                sample.is_some()
                    || self
                        .model
                        .is_none_or(|it| is_claude_model(it) && (is_alias(it) || has_limit))
            }
            Kind::Codex => sample.is_some(),
            // It reports no tokens, so only a price of zero can be true.
            Kind::Command => sample == Some(Usd::ZERO),
        };
        Quote { priced, max_tokens: None, max_usd: request.agent.max_usd }
    }

    pub async fn execute(&self, request: &Request, ctx: &StepCtx, keys: &Keys) -> Result<Reply> {
        let mut past = Past::read(ctx).await?;
        if past.was_interrupted {
            let step = ctx.idempotency_key();
            spawn_blocking(move || end_earlier_workers(&step, None)).await??;
        }
        let mut choices = Start::choices(self, request, &past, ctx)?.into_iter().peekable();
        let reply = loop {
            let start = choices.next().unwrap_or(Start::New);
            let is_own = matches!(start, Start::Resume(_));
            let continues = matches!(start, Start::Fork(_)) && request.repairs.is_empty();
            if past.was_interrupted && request.repairs.is_empty() && !is_own {
                let name = self.name;
                ctx.log(format_args!(
                    "the interrupted session is gone, so {name} starts from the work that it left"
                ));
            }
            let call = Call::new(self, request, ctx, keys, &past, start)?;
            let outcome = self.run(&call).await;
            if call.is_out_of_budget.load(Relaxed) && !is_answer(&outcome) && !ctx.is_cancelled() {
                ctx.log(format_args!("{} is stopped until the budget has room", self.name));
                ctx.forfeit();
                ctx.reset_stream();
                let (progress, calls) = (call.recorder.progress(), call.recorder.take_calls());
                drop(call);
                past.add(Some(progress), calls);
                choices = Start::choices(self, request, &past, ctx)?.into_iter().peekable();
                continue;
            }
            // However a CLI words it, that is how it says that it cannot load a session.
            let is_gone = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Failed)
                && !(call.has_begun() || ctx.is_cancelled());
            match outcome {
                Err(error) if is_gone && continues => {
                    return Err(error.context(
                        "the conversation that it continues cannot be loaded; if its session is \
                         gone, `--redo` the step that began it",
                    ));
                }
                _ if is_gone && choices.peek().is_some() => {}
                outcome => break outcome?,
            }
        };
        if let Some(answered) = reply.model.as_ref().filter(|_| reply.drifted) {
            ctx.log(format_args!("{} was asked for, but {answered} answered", self.full_name));
        }
        Ok(reply)
    }

    /// Starts the program once, and records what it does meanwhile.
    async fn run(&self, call: &Call<'_>) -> Result<Reply> {
        let work = async {
            let outcome = match self.kind {
                Kind::Claude => claude::run(call).await,
                Kind::Codex => codex::run(call).await,
                Kind::Command => command::run(call).await,
            };
            if !is_answer(&outcome) {
                call.recorder.record();
            }
            call.recorder.close();
            outcome
        };
        let (outcome, stored) = join(work, call.recorder.store()).await;
        if is_answer(&outcome) { outcome } else { stored.and(outcome) }
    }

    /// What tokens cost at the price that is set for this agent, if there is one.
    fn given_cost(&self, usage: Usage) -> Option<Usd> {
        [self.full_name, self.name]
            .iter()
            .find_map(|name| Api::given_cost(name, usage, self.config))
    }

    /// The same, or else at the vendor's price for `model`.
    fn cost(&self, model: &str, usage: Usage) -> Option<Usd> {
        self.given_cost(usage).or_else(|| {
            let vendor = match self.kind {
                Kind::Claude => "anthropic",
                Kind::Codex => "openai",
                Kind::Command => return None,
            };
            let cost = |model: &str| {
                self.api.model(&format!("{vendor}/{model}"), self.config).ok()?.cost(usage)
            };
            // A cloud's spelling of a Claude model is not in Anthropic's list.
            cost(model).or_else(|| {
                (self.kind == Kind::Claude).then(|| cost(&claude::plain_name(model)))?
            })
        })
    }
}

fn is_answer(outcome: &Result<Reply>) -> bool {
    outcome.as_ref().is_ok_and(|it| it.stop == StopReason::Completed)
}
