//! A model's call of a tool, as a step that the runtime records.

use super::{Body, Handler, Origin, Output, StepDir, Tool};
use crate::{Config, Sandbox, keys::Keys};
use serde_json::{Map, Value};
use std::{collections::BTreeMap, future::ready, sync::Arc, time::Duration};
use tracing::{Instrument, field::Empty, info_span};
use workflow_runtime::{Error, Request, Result, StepCtx, ToolCall, ext::ScriptedTool};

const CUT_OFF: &str = "Error: the call was cut off, and may have been carried out in whole, in \
    part or not at all. Check before you repeat it.";

/// The call of `tool`, which the model knows by `name`. The runtime knows a recorded call by that
/// name and the arguments, so neither may depend on what the tool is like now, if it is still there.
pub(crate) fn call<'a>(
    tool: Option<&'a Tool>,
    name: &str,
    arguments: &Value,
    dir: Arc<StepDir>,
) -> ToolCall<'a> {
    let is_blank = arguments.is_null() || arguments == "";
    let arguments = if is_blank { Map::new().into() } else { arguments.clone() };
    let tool = tool.ok_or_else(|| Error::msg(format_args!("there is no tool named `{name}`")));
    let (tool, once) = match tool.and_then(|tool| Ok((tool, tool.check(&arguments)?))) {
        Ok(checked) => checked,
        // Nobody is asked to approve a call that cannot be made.
        Err(mistake) => {
            let told = Output::from(format!("Error: {mistake}")).into_recorded();
            return ToolCall::new(name, arguments, move |_| ready(Ok(told.clone()))).read_only();
        }
    };
    let mut call = match &tool.body {
        Body::Workflow(workflow) => ToolCall::workflow(name, workflow.clone(), arguments),
        Body::Function(handler) => ToolCall::new(name, arguments.clone(), move |ctx| {
            let (arguments, dir) = (arguments.clone(), dir.clone());
            async move { tool.run(&**handler, arguments, ctx, &dir).await }
        }),
    };
    if let Some(key) = once {
        call = call.once(key);
    }
    if let Some(risk) = tool.approve {
        call = call.approve(risk);
    }
    if tool.idempotent {
        call = call.idempotent();
    }
    match tool.origin {
        Origin::Program => call = call.frees_permit(),
        Origin::BuiltIn if !tool.read_only => call = call.if_cut_off(CUT_OFF.into()),
        _ => {}
    }
    if tool.read_only { call.read_only() } else { call }
}

impl ScriptedTool for Tool {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn call(&self, arguments: Value, request: &Request) -> ToolCall<'_> {
        // A test has no provider, and so no key to mask and no server to wait for.
        let keys = Arc::new(Keys::gather(&Config::default(), &BTreeMap::new(), false));
        let dir = StepDir::new(request.cwd.as_deref(), keys, Duration::MAX, Sandbox::new());
        call(Some(self), &self.name, &arguments, dir.into())
    }
}

impl Tool {
    pub(crate) fn starts_programs(&self) -> bool {
        self.origin == Origin::BuiltIn && ["shell", super::READ_ONLY_SHELL].contains(&&*self.name)
    }

    /// Says what is wrong with the arguments, or else gives the call's `once` key, if it has one.
    fn check(&self, arguments: &Value) -> Result<Option<String>> {
        if !arguments.is_object() {
            return Err(Error::msg("the arguments are not a JSON object"));
        }
        let fits = match &self.body {
            Body::Function(_) => (self.fits)(arguments),
            Body::Workflow(workflow) => workflow.check(&arguments.to_string()).map_err(Error::msg),
        };
        let key = fits.and_then(|()| self.once.as_ref().map(|key| key(arguments)).transpose());
        key.map_err(|error| error.context("wrong arguments"))
    }

    /// Gives what the model is to be told, an ordinary failure included. An error ends the run, or
    /// leaves it to a person to say whether the call had its effect.
    async fn run(
        &self,
        handler: &Handler,
        arguments: Value,
        ctx: StepCtx,
        dir: &StepDir,
    ) -> Result<Value> {
        // Arguments, results and messages are content, which stays out of spans.
        let span = info_span!(
            "tool",
            otel.name = format!("execute_tool {}", self.name),
            otel.status_code = Empty,
            "error.type" = Empty,
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = self.name,
            "gen_ai.tool.type" = "function",
            workflow.run.id = ctx.run_id(),
        );
        let outcome = handler(arguments, &ctx, dir).instrument(span.clone()).await;
        if outcome.is_err() && !ctx.is_cancelled() {
            span.record("error.type", "tool_error").record("otel.status_code", "error");
        }
        let mut output = match outcome {
            Ok(output) => output,
            Err(error)
                if error.kind().is_run_fatal() || ctx.is_cancelled() || self.doubts(&error) =>
            {
                return Err(masked(error, &dir.keys));
            }
            Err(error) => format!("Error: {error}").into(),
        };
        dir.keys.mask(&mut output.text);
        Ok(output.into_recorded())
    }

    /// Whether the runtime must hear of an error. A `once` call that gave the model its error as a
    /// result would count as done, and a server that gives no answer may have acted.
    fn doubts(&self, error: &Error) -> bool {
        let is_unanswered = self.origin == Origin::Server && !error.is_not_performed();
        self.once.is_some() || is_unanswered && !self.read_only
    }
}

fn masked(error: Error, keys: &Keys) -> Error {
    let message = keys.redact(error.message().to_owned());
    if message == error.message() {
        return error;
    }
    let masked = Error::new(error.kind(), message);
    if error.is_not_performed() { masked.not_performed() } else { masked }
}
