//! Carries out one piece of a script's work on the runtime.

use crate::ops::{Call, Work};
use crate::{Script, role::Role, source::invalid};
use serde_json::{Value, json};
use std::{borrow::Cow, mem, sync::Arc, time::Duration};
use std::{collections::HashSet, path::PathBuf};
use workflow_runtime::ext;
use workflow_runtime::{Ctx, Detailed, Error, ErrorKind, Permissions, Result};

/// What a script's work needs besides the runtime.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub script: Script,
    /// The files of the scripts that are loaded.
    pub scripts: Vec<PathBuf>,
    /// The web addresses in their texts and in the input.
    pub links: HashSet<String>,
}

/// What a script's promise is fulfilled with.
pub(crate) enum Answer {
    Value(Value),
    /// That of a `detailed` call, which later calls may continue.
    Detailed(Value, Arc<Conversation>),
    /// The script sees only `null`.
    Failed(Error),
    /// The call may write, so the script must make it again once its approvals are given.
    Gated,
}

/// A call that has been answered.
pub(crate) enum Conversation {
    Text(Detailed<String>),
    Json(Detailed<Value>),
}

impl Answer {
    fn of<T: Default + Into<Value>>(
        mut answer: Detailed<T>,
        keep: fn(Detailed<T>) -> Conversation,
    ) -> Self {
        let mut details = json!({
            "value": null,
            "model": answer.model,
            "tokens": answer.usage.total(),
            "cost": answer.cost,
        });
        details["value"] = mem::take(&mut answer.value).into();
        Self::Detailed(details, Arc::new(keep(answer)))
    }
}

impl Work {
    /// What tells it from other work that an edit might put at its key.
    pub fn identity(&self) -> Cow<'_, str> {
        match self {
            Self::Agent(call) => call.prompt.as_str().into(),
            Self::Sh(it) => it.line.as_str().into(),
            Self::Sleep(millis) => millis.to_string().into(),
            Self::Approve(_, text)
            | Self::Ask(text, _)
            | Self::Receive(text, _)
            | Self::Emit(text)
            | Self::Patched(text) => text.into(),
            Self::Workflow(name, input, _) => format!("{name} {input}").into(),
        }
    }

    /// An error rejects the script's promise. `earlier` is what an agent call continues.
    pub async fn perform(
        self,
        ctx: &mut Ctx,
        host: &Host,
        earlier: Option<&Conversation>,
    ) -> Result<Answer> {
        let value = match self {
            Self::Agent(call) => return call.perform(ctx, host, earlier).await,
            Self::Sh(line) => match &host.script.shell {
                Some(shell) => shell(ctx, line).await,
                None => Err(invalid("this program gives its scripts no `sh`")),
            },
            Self::Sleep(millis) => ctx.sleep(Duration::from_millis(millis)).await.map(Value::from),
            Self::Approve(risk, action) => {
                Ok(ctx.approve(risk, parse("the action", &action)?).await?.into_inner())
            }
            Self::Ask(question, schema) => {
                ctx.ask::<Value>(question).schema(parse("the schema", &schema)?).await
            }
            Self::Receive(name, None) => ctx.receive(name).await,
            Self::Receive(name, Some(millis)) => {
                ctx.receive(name).timeout(Duration::from_millis(millis)).await
            }
            Self::Emit(value) => ctx.emit(&parse("the value", &value)?).await.map(Value::from),
            Self::Patched(name) => ctx.patched(&name).await.map(Value::from),
            Self::Workflow(name, input, missing) => {
                let workflow = ctx.named_workflow(&name);
                let workflow = workflow.ok_or_else(|| Error::new(ErrorKind::NotFound, missing))?;
                Box::pin(workflow.call(ctx, &parse("the input", &input)?)).await
            }
        };
        value.map(Answer::Value)
    }
}

impl Call {
    async fn perform(
        self,
        ctx: &mut Ctx,
        host: &Host,
        earlier: Option<&Conversation>,
    ) -> Result<Answer> {
        let mut agent = (host.script.agent_types)(&Role::new(ctx, &self, host))?;
        // Without permissions, only its executor knows what its tools do.
        let is_unknown = agent.permissions == Permissions::None && !agent.tools.is_empty();
        if self.gated && (agent.permissions == Permissions::Write || is_unknown) {
            return Ok(Answer::Gated);
        }
        agent.effort = self.effort.or(agent.effort);
        if !self.fallback.is_empty() {
            agent.fallback = self.fallback;
        }
        let schema = self.schema.map(|schema| parse("the schema", &schema)).transpose()?;

        let mut call = ctx.agent(&agent, self.prompt).retries(self.retries).history(self.history);
        call = match earlier {
            Some(Conversation::Text(earlier)) => call.continuing(earlier),
            Some(Conversation::Json(earlier)) => call.continuing(earlier),
            None => call,
        };
        call = self.label.into_iter().fold(call, |call, label| call.label(label));
        call = self.phase.into_iter().fold(call, |call, phase| call.phase(phase));
        if self.isolated {
            call = call.isolate();
        }
        // Such a call has tools only in case it needs them.
        if self.agent_type.is_none() {
            call = ext::pure_if_no_tool_is_called(call);
        }
        let answer = match (schema, self.detailed) {
            (Some(schema), false) => call.schema(schema).await.map(Answer::Value),
            (None, false) => call.await.map(|text| Answer::Value(text.into())),
            (Some(schema), true) => {
                call.schema(schema).detailed().await.map(|it| Answer::of(it, Conversation::Json))
            }
            (None, true) => call.detailed().await.map(|it| Answer::of(it, Conversation::Text)),
        };
        answer.or_else(|error| {
            use ErrorKind::{Failed, Panicked, Refused, Timeout, Truncated};
            let failed = matches!(error.kind(), Failed | Panicked | Refused | Timeout | Truncated);
            if failed { Ok(Answer::Failed(error)) } else { Err(error) }
        })
    }
}

pub(crate) fn parse(what: &str, json: &str) -> Result<Value> {
    // The text is the engine's own JSON, so only its depth can be wrong.
    serde_json::from_str(json).map_err(|_| invalid(format!("{what} is nested too deeply")))
}
