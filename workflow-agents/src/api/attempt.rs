//! One streamed request to a model.

use super::{
    Conversation,
    fault::{Cause, Fault},
    meter::{Meter, Reading},
    pieces::Pieces,
    prompt::{BYTES_PER_TOKEN, Prompt},
};
use futures_util::StreamExt;
use genai::{
    ModelIden, ServiceTarget,
    adapter::AdapterKind,
    chat::{
        self, ChatOptions, ChatStreamEvent, JsonSpec, MessageContent, ReasoningEffort, StreamEnd,
    },
};
use serde_json::{Map, Value, json};
use std::sync::Arc;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Dispatch, instrument::WithSubscriber};
use workflow_runtime::{Effort, StopReason, Usage};

/// Far above any output limit. Only a server that ignores the limit gets here.
const ANSWER_BYTES: u64 = 32 << 20;

/// What a model said in one turn.
pub(super) struct Answer {
    /// Text, tool calls and signed reasoning, as the next turn must repeat them.
    pub content: MessageContent,
    pub reasoning: Option<String>,
    /// Whether the next turn must repeat the reasoning too.
    pub wants_reasoning: bool,
    pub stop: StopReason,
    pub model: Option<String>,
    pub usage: Usage,
    /// Whether the usage is the provider's count, and not an estimate.
    pub counted: bool,
}

/// One request. It is charged when dropped, so a step that is stopped or times out still counts.
pub(super) struct Attempt<'a> {
    conversation: &'a Conversation<'a>,
    prompt: &'a Prompt,
    max_tokens: u32,
    meter: Arc<Meter>,
    complete: bool,
}

impl<'a> Attempt<'a> {
    pub fn new(conversation: &'a Conversation<'a>, prompt: &'a Prompt, max_tokens: u32) -> Self {
        let chat_completions = conversation.model.provider.protocol == AdapterKind::OpenAI;
        let reading =
            Reading { pieces: chat_completions.then(Pieces::default), ..Reading::default() };
        Self {
            conversation,
            prompt,
            max_tokens,
            meter: Arc::new(Meter(reading.into())),
            complete: false,
        }
    }

    pub async fn send(&mut self) -> Result<Answer, Fault> {
        let end =
            self.stream().await.map_err(|error| Fault::new(Cause::Final, error.to_string()))?;
        let (refusal, model, counted, wants_reasoning) = {
            let mut reading = self.meter.0.lock();
            (
                reading.refusal.take(),
                reading.model.take(),
                reading.usage.is_some(),
                reading.wants_reasoning,
            )
        };
        let (content, reasoning, stop) = if let Some(refusal) = refusal {
            (refusal.into(), None, StopReason::Refused)
        } else {
            let redact = |text| self.conversation.keys.redact(text);
            let end = end.map_err(|error| Fault::of(&error, &redact))?.unwrap_or_default();
            let stop = stop_reason(end.captured_stop_reason)?;
            let mut content = end.captured_content.unwrap_or_default();
            content
                .extend(self.meter.0.lock().pieces.take().into_iter().flat_map(Pieces::into_parts));
            (content, end.captured_reasoning_content, stop)
        };
        self.complete = true;
        Ok(Answer {
            content,
            reasoning,
            stop,
            model,
            usage: self.usage(),
            counted,
            wants_reasoning,
        })
    }

    /// Whether the provider began to answer, and so will bill the request.
    pub fn is_billed(&self) -> bool {
        self.complete || self.meter.0.lock().frames > 0
    }

    /// Reads the stream on a task of its own. All branches of a run share one task, which would
    /// otherwise parse every stream on one core, and read none while the workflow computes.
    fn stream(&self) -> AbortOnDropHandle<genai::Result<Option<StreamEnd>>> {
        let Conversation { model, connection, .. } = self.conversation;
        let target = ServiceTarget {
            endpoint: connection.endpoint.clone(),
            auth: connection.auth.clone(),
            // genai drops everything up to the first `::`, which fine-tuned models have in their names.
            model: ModelIden::new(model.provider.protocol, format!("::{}", model.name)),
        };
        let (client, meter) = (connection.client.clone(), self.meter.clone());
        let (request, options) = (self.prompt.chat(), self.options());
        let read = async move {
            let mut stream = client.exec_chat_stream(target, request, Some(&options)).await?.stream;
            while let Some(event) = stream.next().await {
                let more = match event? {
                    ChatStreamEvent::End(end) => return Ok(Some(end)),
                    ChatStreamEvent::Chunk(it) | ChatStreamEvent::ReasoningChunk(it) => {
                        it.content.len()
                    }
                    _ => 0,
                };
                let mut reading = meter.0.lock();
                reading.received += more as u64;
                if reading.received > ANSWER_BYTES {
                    let size = ANSWER_BYTES >> 20;
                    return Err(genai::Error::Internal(format!("the answer is over {size} MiB")));
                }
            }
            Ok(None)
        };
        // genai logs the bodies of errors, in which a server may repeat the key.
        AbortOnDropHandle::new(tokio::spawn(read.with_subscriber(Dispatch::none())))
    }

    fn options(&self) -> ChatOptions {
        let Conversation { model, request, policy, .. } = self.conversation;
        let chat_completions = model.provider.protocol == AdapterKind::OpenAI;
        let effort = request.agent.effort.map(|effort| match effort {
            Effort::Low => ReasoningEffort::Low,
            Effort::Medium => ReasoningEffort::Medium,
            Effort::High => ReasoningEffort::High,
            Effort::XHigh => ReasoningEffort::XHigh,
            Effort::Max => ReasoningEffort::Max,
        });
        // Given no effort, genai takes one from the end of a name such as `qwen3-max` and asks
        // for another model. These values make it send the name whole, and no effort.
        let unsaid =
            if chat_completions { ReasoningEffort::Budget(0) } else { ReasoningEffort::Zero };
        let effort =
            effort.or_else(|| ReasoningEffort::from_model_name(&model.name).0.map(|_| unsaid));
        ChatOptions {
            max_tokens: Some(self.max_tokens),
            temperature: request.agent.temperature,
            reasoning_effort: effort,
            response_format: self
                .prompt
                .format()
                .map(|schema| JsonSpec::new("answer", schema.clone()).into()),
            extra_body: (model.provider.name == "openrouter").then(|| self.routing()),
            stream_header_timeout: Some(policy.idle_timeout),
            stream_read_timeout: Some(policy.idle_timeout),
            capture_usage: Some(true),
            capture_content: Some(true),
            capture_tool_calls: Some(!chat_completions),
            // A tool loop must hand signed reasoning back. For Gemini this would ask for summaries
            // of thoughts instead, which models that do not think refuse.
            capture_reasoning_content: Some(model.provider.protocol != AdapterKind::Gemini),
            raw_frame_sink: Some(self.meter.clone()),
            ..ChatOptions::default()
        }
    }

    /// OpenRouter's own fields.
    fn routing(&self) -> Value {
        let Conversation { model, request, ctx, .. } = self.conversation;
        let mut fields = Map::new();
        if model.name.starts_with("anthropic/") && self.prompt.has_tools() {
            fields.insert("cache_control".into(), json!({ "type": "ephemeral" }));
        }
        let is_limited = ctx.has_dollar_cap() || request.agent.max_usd.is_some();
        if let Some(price) = is_limited.then(|| model.tariff.dearest_route()).flatten() {
            let [prompt, completion] = [price.input, price.output].map(|rate| format!("{rate:.6}"));
            let most = json!({ "prompt": prompt, "completion": completion, "request": "0" });
            fields.insert("provider".into(), json!({ "max_price": most }));
        }
        fields.into()
    }

    /// What the provider reported, with an estimate of whatever it did not get to report.
    fn usage(&self) -> Usage {
        let reading = self.meter.0.lock();
        let written = reading.received.div_ceil(BYTES_PER_TOKEN).max(reading.frames);
        let written = written.min(self.max_tokens.into());
        match reading.usage {
            Some(usage) if self.complete => usage,
            Some(usage) => {
                Usage { output: usage.output.max(written.saturating_sub(usage.reasoning)), ..usage }
            }
            None => Usage::new(self.prompt.size.likely, written),
        }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if self.is_billed() {
            let usage = self.usage();
            let cost = self.conversation.model.tariff.cost(usage, self.meter.0.lock().bill);
            self.conversation.ctx.charge(usage, cost);
        }
    }
}

fn stop_reason(reason: Option<chat::StopReason>) -> Result<StopReason, Fault> {
    use chat::StopReason::*;
    let Some(reason) = reason else {
        return Err(Fault::new(Cause::Broken, "the stream ended before the answer did"));
    };
    let stopped =
        |cause| Err(Fault::new(cause, format!("the model stopped with `{}`", reason.raw())));
    match &reason {
        Completed(_) | ToolCall(_) | StopSequence(_) => Ok(StopReason::Completed),
        MaxTokens(_) => Ok(StopReason::MaxTokens),
        ContentFilter(_) => Ok(StopReason::Refused),
        Other(other) => match other.as_str() {
            "eos" | "eos_token" => Ok(StopReason::Completed),
            "error" | "pause_turn" | "schema_enforcement_failed" | "MALFORMED_FUNCTION_CALL" => {
                stopped(Cause::Passing)
            }
            _ => stopped(Cause::Final),
        },
    }
}
