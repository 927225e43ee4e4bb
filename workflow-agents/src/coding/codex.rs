//! `codex exec`. It has no turn or dollar limit of its own, so it is watched and stopped.

use super::{
    bill::Bill,
    call::{ARGUMENT_BYTES, Call, Start},
    events::{Lines, count, text},
    rollout::Rollout,
};
use crate::error::outage;
use crate::process::{Ended, Job};
use crate::sandbox::Role;
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{collections::HashSet, time::Duration};
use workflow_runtime::{Error, ErrorKind, Reply, Result, StopReason, Usage};

const POLL: Duration = Duration::from_millis(50);

/// Failures come as text only. These mean that every other call would fail too.
const USED_UP: &[&str] = &["quota exceeded", "usage limit", "429 Too Many"];
const SIGNED_OUT: &[&str] = &["401 Unauthorized", "log in again", "sign in again"];
const DOWN: &[&str] = &["status 5", "high demand", "overloaded", "stream disconnected"];
const NO_MODEL: &[&str] = &["model_not_found", "does not exist or you do not have access"];

pub(super) async fn run(call: &Call<'_>) -> Result<Reply> {
    let (mut lines, thread) = (Lines::default(), Mutex::new(Thread::new(call)));
    // The calls that ended after the step's process did.
    thread.lock().catch_up();
    if call.is_at_limit() {
        return Ok(Reply::default().stop(StopReason::MaxTurns));
    }
    call.reserve().await?;
    let read = |bytes: &[u8]| lines.push(bytes, call.keys, |event| thread.lock().hear(&event));
    let limit = async {
        while !thread.lock().is_at_limit() {
            tokio::time::sleep(POLL).await;
        }
    };
    let stop = async {
        tokio::select! { () = call.cancelled() => {}, () = limit => {} }
    };
    let ended = job(call).await?.run(call.ctx, stop, read).await?;
    thread.into_inner().reply(ended)
}

async fn job(call: &Call<'_>) -> Result<Job> {
    let agent = &call.request.agent;
    // A continued session keeps the instructions that it began with.
    let inline = call.start.conversation().is_some() || agent.instructions.len() > ARGUMENT_BYTES;
    let mut job = call.job("codex", &call.message(inline)?).await?;
    let command = &mut job.command;
    command.arg("exec").args(&call.coder.program.args).args(["--json", "--skip-git-repo-check"]);
    let own_sandbox = match call.role() {
        // Its own would keep it from committing, and from installing anything.
        Some(Role::Agent) => "danger-full-access",
        _ if call.may_write() => "workspace-write",
        _ => "read-only",
    };
    command.args(["--sandbox", own_sandbox]);
    let instructions = Some(&agent.instructions).filter(|it| !it.is_empty() && !inline);
    for (key, value) in [
        ("approval_policy", json!("never")),
        ("model_reasoning_effort", json!(agent.effort)),
        ("developer_instructions", json!(instructions)),
    ] {
        // A JSON string is a TOML string, but for this one character.
        let setting = format!("--config={key}={value}").replace('\x7f', "\\u007f");
        command.args((!value.is_null()).then_some(setting));
    }
    match &call.start {
        Start::New => {}
        Start::Fork(earlier) => _ = command.args(["fork", &earlier.session]),
        Start::Resume(from) => _ = command.args(["resume", &from.conversation.session]),
    }
    command.args(call.coder.model.map(|model| format!("--model={model}")));
    if let Some(format) = &call.format {
        let schema = call.scratch.write("schema.json", format.schema.to_string().as_bytes())?;
        command.arg("--output-schema").arg(schema);
    }
    for (attachment, path) in call.request.attachments.iter().zip(&call.attachments) {
        if attachment.media_type.starts_with("image/") && !call.knows_task() {
            command.arg(format!("--image={}", path.display()));
        }
    }
    command.args(["--", "-"]);
    Ok(job)
}

/// What one run has said so far, in its events and in its session file.
struct Thread<'a> {
    call: &'a Call<'a>,
    bill: Bill<'a>,
    rollout: Rollout,
    id: String,
    model: Option<String>,
    rerouted: Option<String>,
    /// The model calls in the session file, and whether the last of them called a tool and so
    /// leads to another.
    answers: u32,
    goes_on: bool,
    calls_tool: bool,
    /// The tokens of the last of them, with which the next prompt begins.
    context: u64,
    /// The commands and edits that have started and not ended.
    running: HashSet<String>,
    answer: String,
    /// The totals of the session, or why the turn failed.
    outcome: Option<Result<Usage, String>>,
}

impl<'a> Thread<'a> {
    fn new(call: &'a Call<'a>) -> Self {
        let id = call.recorder.conversation().session;
        Self {
            call,
            bill: Bill::new(call),
            rollout: Rollout::new(call.coder.program, &id),
            id,
            model: call.coder.model.map(str::to_owned),
            rerouted: None,
            answers: 0,
            goes_on: false,
            calls_tool: false,
            context: 0,
            running: HashSet::new(),
            answer: String::new(),
            outcome: None,
        }
    }

    /// Good runs have `error` events too, so only `turn.*` says how it went.
    fn hear(&mut self, event: &Value) {
        match text(&event["type"]) {
            "thread.started" => {
                self.id = text(&event["thread_id"]).into();
                self.bill.note_risk(self.model.as_deref().unwrap_or_default());
                self.call.begin(&self.id);
            }
            "item.started" if event["item"]["type"] != "todo_list" => self.start(&event["item"]),
            "item.completed" => self.note(&event["item"]),
            "turn.completed" => self.outcome = Some(Ok(usage(&event["usage"]))),
            "turn.failed" => self.outcome = Some(Err(text(&event["error"]["message"]).into())),
            _ => {}
        }
    }

    fn start(&mut self, item: &Value) {
        let kind = text(&item["type"]);
        if !["agent_message", "reasoning", "error"].contains(&kind)
            && self.running.insert(text(&item["id"]).into())
        {
            self.catch_up();
            // Without the session file, commands and edits stand in for turns.
            if !self.rollout.is_found() {
                self.call.recorder.begin_turn();
            }
            match kind {
                "command_execution" => self.call.recorder.call("shell", text(&item["command"])),
                other => self.call.recorder.call(other, &item.to_string()),
            }
        }
    }

    fn note(&mut self, item: &Value) {
        let recorder = &self.call.recorder;
        match text(&item["type"]) {
            // It gives each message only when that is complete.
            "agent_message" => {
                self.answer = text(&item["text"]).into();
                recorder.text(&self.answer);
                recorder.line("assistant", None, &self.answer);
            }
            "reasoning" => recorder.line("reasoning", None, text(&item["text"])),
            // It ends with the turn, after the answer.
            "todo_list" => recorder.line("note", Some("todo_list"), &item["items"].to_string()),
            "error" => {
                let route = text(&item["message"]).strip_prefix("model rerouted: ");
                let to = route.and_then(|it| it.split_once(" -> ")?.1.split(' ').next());
                self.rerouted = to.map(str::to_owned).or(self.rerouted.take());
            }
            _ => {
                self.start(item);
                self.running.remove(text(&item["id"]));
                recorder.update(|progress| progress.turns += u32::from(!self.rollout.is_found()));
                let result = item["aggregated_output"].as_str().or(item["status"].as_str());
                recorder.line("tool", None, result.unwrap_or_default());
                recorder.record();
            }
        }
    }

    fn catch_up(&mut self) {
        for record in self.rollout.read(&self.id, self.call.keys) {
            let payload = &record["payload"];
            match text(&record["type"]) {
                "turn_context" => self.model = payload["model"].as_str().map(str::to_owned),
                "response_item" if text(&payload["type"]).ends_with("_call") => {
                    let is_first = !std::mem::replace(&mut self.calls_tool, true);
                    let is_new = self.answers >= self.call.recorder.progress().answers;
                    if is_first && is_new {
                        self.call.recorder.begin_turn();
                    }
                }
                // It calls its model as soon as it has the results of its tools.
                "response_item" if text(&payload["type"]).ends_with("_call_output") => {
                    let model = self.rerouted.as_deref().or(self.model.as_deref());
                    self.call.calls_model(model.unwrap_or_default(), self.context);
                }
                "token_usage_record" => self.meter(payload),
                _ => {}
            }
        }
    }

    fn meter(&mut self, record: &Value) {
        let (recorder, usage) = (&self.call.recorder, usage(&record["usage"]));
        (self.answers, self.context) = (self.answers + 1, usage.total());
        self.goes_on = std::mem::take(&mut self.calls_tool);
        let model = self.rerouted.as_deref().or(record["model"].as_str());
        let model = model.or(self.model.as_deref()).unwrap_or_default();
        self.bill.compare(model, usage);
        if self.answers > recorder.progress().answers {
            self.bill.add(model, usage);
            recorder.update(|progress| {
                progress.answers = self.answers;
                progress.turns += u32::from(self.goes_on);
            });
            if self.call.has_begun() {
                self.call.was_heard();
            }
            if self.goes_on {
                recorder.record();
            }
        }
    }

    fn is_at_limit(&mut self) -> bool {
        self.catch_up();
        match self.rollout.is_found() {
            _ if self.outcome.is_some() => false,
            _ if self.bill.refusal().is_some() => true,
            true => self.goes_on && self.call.is_at_limit(),
            false => self.call.is_at_limit(),
        }
    }

    fn reply(mut self, ended: Ended) -> Result<Reply> {
        self.catch_up();
        let model = self.rerouted.clone().or(self.model);
        if let Some(Ok(usage)) = self.outcome {
            self.bill.settle(model.as_deref().unwrap_or_default(), usage, None);
        }
        if let Some(refusal) = self.bill.refusal() {
            self.bill.cut_off();
            return Err(refusal);
        }
        let stop = match self.outcome {
            Some(Ok(_)) => StopReason::Completed,
            _ if ended.code.is_none() && !self.call.ctx.is_cancelled() => StopReason::MaxTurns,
            Some(Err(said)) => {
                let says = |words: &str| said.to_lowercase().contains(&words.to_lowercase());
                if says("context window") || says("max_output_tokens") {
                    StopReason::MaxTokens
                } else if says("content_filter") {
                    StopReason::Refused
                } else {
                    let any = |all: &[&str]| all.iter().any(|words| says(words));
                    let error =
                        |kind| Error::new(kind, format_args!("{}: {said}", self.call.coder.name));
                    return Err(match () {
                        () if any(SIGNED_OUT) => error(ErrorKind::Quota).permanent(),
                        () if any(USED_UP) => error(ErrorKind::Quota),
                        () if any(NO_MODEL) => error(ErrorKind::Unavailable),
                        () if any(DOWN) => outage(error(ErrorKind::Failed)),
                        () => error(ErrorKind::Failed),
                    });
                }
            }
            None => return Err(self.call.failure(ended)),
        };
        let mut reply = Reply::new(self.call.restore(self.answer)).stop(stop);
        (reply.model, reply.drifted) = (model, self.rerouted.is_some());
        reply.conversation =
            self.call.recorder.conversation().id().filter(|_| stop == StopReason::Completed);
        Ok(reply)
    }
}

/// Its input and output counts include their parts.
fn usage(counts: &Value) -> Usage {
    let cache_read = count(&counts["cached_input_tokens"]);
    let cache_write = count(&counts["cache_write_input_tokens"]);
    let reasoning = count(&counts["reasoning_output_tokens"]);
    Usage {
        input: count(&counts["input_tokens"])
            .saturating_sub(cache_read)
            .saturating_sub(cache_write),
        output: count(&counts["output_tokens"]).saturating_sub(reasoning),
        cache_read,
        cache_write,
        reasoning,
    }
}
