//! `tracing` spans for runs, fan-outs and executed steps, named as OpenTelemetry's conventions for
//! generative AI ask. With no subscriber, each costs one atomic load.
//!
//! Labels and error messages often quote a prompt or an answer, so they count as content.

use crate::engine::Run;
use crate::engine::{Reply, Request};
use crate::record::{Finished, Step};
use crate::types::{Error, ErrorKind, RunState, Summary, Why};
use serde::Serialize;
use serde_json::json;
use tracing::{Span, field::Empty, info_span};

/// One attempt at a run.
pub(crate) fn run(run: &Run, workflow: &str) -> Span {
    info_span!(
        "run",
        otel.name = format!("invoke_workflow {workflow}"),
        otel.status_code = Empty,
        otel.status_description = Empty,
        "error.type" = Empty,
        gen_ai.operation.name = "invoke_workflow",
        gen_ai.workflow.name = workflow,
        workflow.run.id = run.id,
        workflow.runtime.id = run.runtime_id.as_str(),
        workflow.run.state = Empty,
        workflow.steps.succeeded = Empty,
        workflow.steps.failed = Empty,
        workflow.steps.replayed = Empty,
        workflow.run.spent_usd = Empty,
    )
}

pub(crate) fn run_ended(span: &Span, run: &Run, state: RunState, summary: &Summary) {
    span.record("workflow.run.state", state.as_str())
        .record("workflow.steps.succeeded", int(summary.succeeded))
        .record("workflow.steps.failed", int(summary.failed))
        .record("workflow.steps.replayed", int(summary.replayed))
        .record("workflow.run.spent_usd", summary.spent.usd.dollars());
    summary.error.iter().for_each(|error| failed(span, run, error));
}

pub(crate) fn fan_out(run: &Run, letter: char, key: &str, width: usize) -> Span {
    if run.dry.is_some() {
        return Span::none();
    }
    info_span!(
        "fan_out",
        otel.name = match letter {
            'q' => "pipeline",
            'r' => "race",
            _ => "parallel",
        },
        workflow.run.id = run.id,
        workflow.key = key,
        workflow.branches.total = int(width as u64),
        workflow.branches.failed = Empty,
    )
}

pub(crate) fn fan_out_ended(span: &Span, failures: usize) {
    span.record("workflow.branches.failed", int(failures as u64));
}

/// One execution of a step, from when it has its permit until its outcome is stored. An agent call
/// brings the model that it asks for.
pub(crate) fn step(run: &Run, step: &Step, why: Why, agent: Option<Option<&str>>) -> Span {
    let (name, operation) = (&*step.name, agent.map(|_| "invoke_agent"));
    let (provider, model) = match agent.flatten().and_then(|model| model.split_once('/')) {
        Some((provider, model)) => (Some(provider), Some(model)),
        None => (None, agent.flatten()),
    };
    info_span!(
        "step",
        otel.name = format!("{} {name}", operation.unwrap_or("step")),
        otel.status_code = Empty,
        otel.status_description = Empty,
        "error.type" = Empty,
        workflow.run.id = run.id,
        workflow.key = &*step.place.key,
        workflow.phase = step.phase.as_deref(),
        workflow.step.why = word(why),
        workflow.step.label = step.label.as_deref().filter(|_| run.services.trace_content),
        workflow.step.attempts = Empty,
        workflow.step.cost_usd = Empty,
        gen_ai.operation.name = operation,
        gen_ai.agent.name = agent.map(|_| name),
        gen_ai.provider.name = provider.map(|it| if it == "gemini" { "gcp.gemini" } else { it }),
        gen_ai.request.model = model,
        gen_ai.response.model = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.cache_write.input_tokens = Empty,
        gen_ai.usage.cache_creation.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
        gen_ai.usage.reasoning.output_tokens = Empty,
        gen_ai.system_instructions = Empty,
        gen_ai.input.messages = Empty,
        gen_ai.output.messages = Empty,
    )
}

/// What an agent was asked and what it last said.
pub(crate) fn exchange(span: &Span, run: &Run, request: &Request, reply: Option<&Reply>) {
    span.record("gen_ai.response.model", reply.and_then(|reply| reply.model.as_deref()));
    if span.is_disabled() || !run.services.trace_content {
        return;
    }
    let parts = |text: &str| json!([{"type": "text", "content": text}]);
    let input = json!([{"role": "user", "parts": parts(&request.goal)}]);
    let output = reply.map(
        |it| json!([{"role": "assistant", "parts": parts(&it.text), "finish_reason": it.stop}]),
    );
    span.record("gen_ai.system_instructions", parts(&request.agent.instructions).to_string())
        .record("gen_ai.input.messages", input.to_string())
        .record("gen_ai.output.messages", output.map(|output| output.to_string()));
}

pub(crate) fn step_ended(span: &Span, run: &Run, finished: &Finished) {
    if span.is_disabled() {
        return;
    }
    let usage = finished.usage;
    if usage.total() > 0 {
        // Our classes do not overlap. The conventions count cached and reasoning tokens twice.
        let output = usage.output.saturating_add(usage.reasoning);
        span.record("gen_ai.usage.input_tokens", int(usage.total().saturating_sub(output)))
            .record("gen_ai.usage.cache_read.input_tokens", int(usage.cache_read))
            .record("gen_ai.usage.cache_write.input_tokens", int(usage.cache_write))
            // Its earlier name, which many collectors still read.
            .record("gen_ai.usage.cache_creation.input_tokens", int(usage.cache_write))
            .record("gen_ai.usage.output_tokens", int(output))
            .record("gen_ai.usage.reasoning.output_tokens", int(usage.reasoning));
    }
    span.record("workflow.step.attempts", Some(i64::from(finished.attempts)).filter(|n| *n > 0))
        .record("workflow.step.cost_usd", finished.cost.map(|cost| cost.dollars()));
    if let Err(error) = &finished.outcome {
        failed(span, run, error);
    }
}

fn failed(span: &Span, run: &Run, error: &Error) {
    if span.is_disabled() || matches!(error.kind(), ErrorKind::Stopped | ErrorKind::Interrupted) {
        return;
    }
    let message = run.services.trace_content.then(|| error.message());
    span.record("error.type", word(error.kind()))
        .record("otel.status_code", "error")
        .record("otel.status_description", message);
}

/// A variant as JSON spells it.
fn word(variant: impl Serialize) -> Option<String> {
    json!(variant).as_str().map(Into::into)
}

/// OpenTelemetry has no unsigned numbers, and would export one as text.
fn int(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
