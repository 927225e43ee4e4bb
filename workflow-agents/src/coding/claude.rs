//! Claude Code in print mode. It is not started with `--bare`, which rules out a subscription.

use super::{
    access::{rule, tool_of},
    bill::{Bill, minus},
    call::{Call, Start},
    carried,
    events::{Lines, count, text},
};
use crate::{error::outage, process::Job, tools::READ_ONLY_SHELL};
use serde_json::{Value, json};
use std::collections::{BTreeSet, HashMap};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use workflow_runtime::{Error, ErrorKind, Reply, Result, StopReason, Usage, Usd};

pub(super) const MAX_OUTPUT: &str = "CLAUDE_CODE_MAX_OUTPUT_TOKENS";
const READING: &[&str] = &["Read", "Glob", "Grep"];
const WRITING: &[&str] = &["Read", "Glob", "Grep", "Edit", "Write", "NotebookEdit", "Bash"];
const ALIASES: &[&str] = &["default", "best", "fable", "opus", "opusplan", "sonnet", "haiku"];
/// Its names for the faults that every other call would meet too. It has retried a rate limit
/// already, so what is left of one is a plan's allowance.
const SHUT_OUT: &[&str] = &[
    "account_on_hold",
    "authentication_failed",
    "billing_error",
    "cloud_credential_error",
    "rate_limit",
];

pub(super) async fn run(call: &Call<'_>) -> Result<Reply> {
    let (mut lines, mut session) = (Lines::default(), Session::new(call));
    if let (Start::Resume(from), Some(projects)) =
        (&call.start, carried::projects(call.coder.program))
    {
        let id = from.conversation.session.clone();
        if let Some(totals) = spawn_blocking(move || carried::totals(projects, &id)).await? {
            let (usage, cost) = session.totals(&totals, "totalCostUSD");
            session.bill.carry_over(call.coder.model.unwrap_or_default(), usage, cost);
        }
    }
    if call.is_at_limit() {
        return Ok(Reply::default().stop(StopReason::MaxTurns));
    }
    call.reserve().await?;
    let refused = CancellationToken::new();
    let read = |bytes: &[u8]| {
        lines.push(bytes, call.keys, |event| session.hear(event));
        if session.bill.refusal().is_some() {
            refused.cancel();
        }
    };
    let stop = async { _ = refused.run_until_cancelled(call.cancelled()).await };
    let ended = job(call).await?.run(call.ctx, stop, read).await?;
    let result = session.result.take().inspect(|result| session.settle(result));
    match result {
        // One that is stopped may report the turn that it was told to abandon as if it were done.
        Some(result) if ended.code.is_some() => session.reply(&result),
        _ => {
            session.bill.cut_off();
            Err(session.bill.refusal().unwrap_or_else(|| call.failure(ended)))
        }
    }
}

/// Whether a name is one of the CLI's own. For any other model it makes a price up.
pub(crate) fn is_claude_model(model: &str) -> bool {
    plain_name(model).starts_with("claude-") || ALIASES.contains(&plain_name(model).as_str())
}

async fn job(call: &Call<'_>) -> Result<Job> {
    let agent = &call.request.agent;
    // Without `client_composed`, a leading `/clear` is a command and `@path` sends that file.
    let message = json!({ "role": "user", "content": call.message(false)? });
    let input = json!({ "type": "user", "client_composed": true, "message": message });
    let mut job = call.job("claude", &format!("{input}\n")).await?;
    let command = &mut job.command;
    command.args(&call.coder.program.args);
    command.args(["--print", "--verbose", "--include-partial-messages"]);
    command.args(["--input-format=stream-json", "--output-format=stream-json"]);

    let mut rules = match () {
        () if call.is_repair() => Vec::new(),
        () if !agent.tools.is_empty() => agent.tools.iter().map(|tool| rule(tool)).collect(),
        () if call.may_write() => WRITING.to_vec(),
        () => READING.to_vec(),
    };
    if !call.attachments.is_empty() && !call.is_repair() {
        rules.push("Read");
        command.arg("--add-dir").arg(call.scratch.path());
    }
    let (served, own): (Vec<_>, BTreeSet<_>) = (
        rules.iter().filter(|rule| rule.starts_with("mcp__")).collect(),
        rules.iter().filter(|rule| !rule.starts_with("mcp__")).map(|rule| tool_of(rule)).collect(),
    );
    command.arg(format!("--tools={}", Vec::from_iter(own).join(",")));
    command.args(served.is_empty().then_some("--strict-mcp-config"));
    // Whatever no rule allows is denied. Reading in the directory needs none, and a bare rule for a
    // file tool would open the whole disk to it. Nor do the commands that it knows to only read.
    command.arg("--permission-mode=dontAsk");
    for rule in rules.iter().filter(|rule| !READING.contains(rule) && **rule != READ_ONLY_SHELL) {
        let edits = ["Edit", "Write", "MultiEdit", "NotebookEdit"].contains(rule);
        command.arg(format!("--allowedTools={}", if edits { "Edit(./**)" } else { rule }));
    }
    if !call.may_write() {
        // A hook is any command, and may have come with the changes under review.
        command.arg(r#"--settings={"disableAllHooks":true}"#);
    }

    if !agent.instructions.is_empty() {
        let instructions = call.scratch.write("instructions", agent.instructions.as_bytes())?;
        command.arg("--append-system-prompt-file").arg(instructions);
    }
    let effort = agent.effort.map(|effort| text(&json!(effort)).to_owned());
    for (option, value) in [
        ("model", call.coder.model.map(str::to_owned)),
        ("effort", effort),
        ("max-turns", call.turns_left().map(|turns| turns.to_string())),
        ("max-budget-usd", call.dollars_left().map(|left| left.dollars().to_string())),
        ("json-schema", call.format.as_ref().map(|format| format.schema.to_string())),
        ("resume", call.start.conversation().map(|it| it.session.clone())),
    ] {
        command.args(value.map(|value| format!("--{option}={value}")));
    }
    command.args(matches!(call.start, Start::Fork(_)).then_some("--fork-session"));
    // With a snapshot it would keep the instructions that the session began with.
    command.args(call.start.conversation().map(|_| "--system-prompt-snapshot=off"));
    command.envs(call.claude_output().map(|most| (MAX_OUTPUT, most.to_string())));
    Ok(job)
}

/// What the events of one run have said so far.
struct Session<'a> {
    call: &'a Call<'a>,
    bill: Bill<'a>,
    /// The model of each message, and what it has been charged. Several events repeat its counts.
    messages: HashMap<String, (String, Usage)>,
    /// The last message that has called a tool, and so counts as a turn.
    turn: Option<String>,
    /// The model that the CLI set out to use, and the last that answered.
    chosen: String,
    answered: Option<String>,
    /// The CLI's name for the last fault.
    fault: String,
    last_text: String,
    /// The last try at structured output, which the CLI may have rejected.
    last_output: Option<String>,
    result: Option<Value>,
}

impl<'a> Session<'a> {
    fn new(call: &'a Call<'a>) -> Self {
        Self {
            call,
            bill: Bill::new(call),
            messages: HashMap::new(),
            turn: None,
            chosen: String::new(),
            answered: None,
            fault: String::new(),
            last_text: String::new(),
            last_output: None,
            result: None,
        }
    }

    fn hear(&mut self, event: Value) {
        let message = &event["message"];
        let blocks = message["content"].as_array().into_iter().flatten();
        match text(&event["type"]) {
            "system" if event["subtype"] == "init" => {
                self.chosen = text(&event["model"]).into();
                self.bill.expect(&self.chosen);
                self.call.begin(text(&event["session_id"]));
            }
            "stream_event" => self.follow(&event),
            "assistant" if message["model"] == "<synthetic>" => {
                self.fault = text(&event["error"]).into();
            }
            "assistant" => {
                self.meter_message(message);
                if event["parent_tool_use_id"].is_null() {
                    self.answered = message["model"].as_str().map(str::to_owned);
                    blocks.for_each(|block| self.note(block, text(&message["id"])));
                }
            }
            "user" => {
                blocks.filter(|it| it["type"] == "tool_result").for_each(|it| self.note(it, ""));
            }
            "result" => self.result = Some(event),
            _ => {}
        }
    }

    /// Takes a piece of a message that is being written.
    fn follow(&mut self, event: &Value) {
        let (piece, id) = (&event["event"], text(&event["api_message_id"]));
        let recorder = &self.call.recorder;
        match text(&piece["type"]) {
            "message_start" => {
                self.meter_message(&piece["message"]);
                recorder.record();
            }
            "content_block_delta" if event["parent_tool_use_id"].is_null() => {
                recorder.text(text(&piece["delta"]["text"]));
            }
            "message_delta" => {
                self.meter(id, &piece["usage"]);
                // The last message's cost goes with the answer.
                if self.turn.as_deref() == Some(id) {
                    recorder.record();
                }
            }
            _ => {}
        }
    }

    fn note(&mut self, block: &Value, message: &str) {
        let recorder = &self.call.recorder;
        match text(&block["type"]) {
            "text" => {
                self.last_text = text(&block["text"]).into();
                recorder.line("assistant", None, &self.last_text);
            }
            "thinking" => recorder.line("reasoning", None, text(&block["thinking"])),
            "tool_use" if block["name"] == "StructuredOutput" => {
                let input = self.last_output.insert(block["input"].to_string());
                recorder.line("call", block["name"].as_str(), input);
            }
            // It starts a tool at once, before the rest of the message has come.
            "tool_use" => {
                if self.turn.replace(message.into()).as_deref() != Some(message) {
                    recorder.update(|progress| progress.turns += 1);
                    recorder.begin_turn();
                }
                recorder.call(text(&block["name"]), &block["input"].to_string());
            }
            "tool_result" => {
                let parts = block["content"].as_array().into_iter().flatten();
                let said: String = parts.map(|part| text(&part["text"])).collect();
                recorder.line("tool", None, block["content"].as_str().unwrap_or(&said));
                recorder.record();
            }
            _ => {}
        }
    }

    fn meter_message(&mut self, message: &Value) {
        let (id, model) = (text(&message["id"]), text(&message["model"]));
        self.messages.entry(id.into()).or_insert_with(|| {
            self.call.calls_model(model, usage(&message["usage"]).total());
            (model.into(), Usage::default())
        });
        self.call.was_heard();
        self.meter(id, &message["usage"]);
    }

    fn meter(&mut self, id: &str, counts: &Value) {
        let Some((model, charged)) = self.messages.get_mut(id) else { return };
        let new = minus(usage(counts), *charged);
        *charged = *charged + new;
        self.bill.add(model, new);
        self.bill.compare(model, *charged);
    }

    fn settle(&mut self, result: &Value) {
        let (usage, cost) = self.totals(result, "total_cost_usd");
        self.bill.settle(&self.chosen, usage, cost);
    }

    /// Goes by `modelUsage`, since `usage` misses the last call of a run that hits a limit.
    fn totals(&self, record: &Value, cost_field: &str) -> (Usage, Option<Usd>) {
        let models = || record["modelUsage"].as_object().into_iter().flatten().map(|(_, it)| it);
        let usage = models().fold(Usage::default(), |sum, counts| {
            let reasoning = count(&counts["thinkingTokens"]);
            sum + Usage {
                input: count(&counts["inputTokens"]),
                cache_read: count(&counts["cacheReadInputTokens"]),
                cache_write: count(&counts["cacheCreationInputTokens"]),
                output: count(&counts["outputTokens"]).saturating_sub(reasoning),
                reasoning,
            }
        });
        let cost = record[cost_field].as_f64().map(Usd::new);
        // A guess is better than nothing where a cap has been told that there will be a figure.
        let is_guess = record["hasUnknownModelCost"] == true
            || models().any(|counts| counts["costBasis"] == "unknown");
        (usage, cost.filter(|_| !is_guess || self.call.coder.model.is_none_or(is_claude_model)))
    }

    /// An API error or a refusal also has the subtype `success`, with its message as the result.
    fn reply(self, result: &Value) -> Result<Reply> {
        let (subtype, said) = (text(&result["subtype"]), text(&result["result"]));
        let stop = match (subtype, text(&result["stop_reason"])) {
            ("error_max_turns" | "error_max_budget_usd", _) => StopReason::MaxTurns,
            (_, "refusal") => StopReason::Refused,
            (_, "max_tokens" | "model_context_window_exceeded") => StopReason::MaxTokens,
            ("success", _) if result["is_error"] == false => StopReason::Completed,
            // The runtime checks the last try against the real schema, and has it repaired.
            ("error_max_structured_output_retries", _) => StopReason::Completed,
            _ if self.fault == "max_output_tokens" => StopReason::MaxTokens,
            _ if result["terminal_reason"] == "prompt_too_long" => StopReason::MaxTokens,
            _ => return Err(self.error(result)),
        };
        let answer = match &result["structured_output"] {
            _ if stop != StopReason::Completed && !self.last_text.is_empty() => self.last_text,
            Value::Null if subtype == "success" => said.to_owned(),
            Value::Null => self.last_output.unwrap_or_default(),
            output => output.to_string(),
        };

        let mut reply = Reply::new(self.call.restore(answer)).stop(stop);
        let asked = self.call.coder.model.filter(|it| it.starts_with("claude-"));
        let asked = plain_name(asked.unwrap_or(&self.chosen));
        reply.drifted = self.answered.as_ref().is_some_and(|it| plain_name(it) != asked);
        let mut conversation = self.call.recorder.conversation();
        conversation.session = text(&result["session_id"]).into();
        (reply.model, reply.conversation) = (self.answered, conversation.id());
        Ok(reply)
    }

    fn error(&self, result: &Value) -> Error {
        let errors = result["errors"].as_array().into_iter().flatten().chain([&result["result"]]);
        let errors: Vec<_> = errors.filter_map(Value::as_str).collect();
        let said =
            if errors.is_empty() { text(&result["subtype"]).into() } else { errors.join("; ") };
        let kind = match (&*self.fault, count(&result["api_error_status"])) {
            ("model_not_found", _) => ErrorKind::Unavailable,
            (fault, _) if SHUT_OUT.contains(&fault) => ErrorKind::Quota,
            (_, 401..=403 | 429) => ErrorKind::Quota,
            _ => ErrorKind::Failed,
        };
        let error = Error::new(kind, format_args!("{}: {said}", self.call.coder.name));
        let is_used_up = self.fault == "rate_limit" || count(&result["api_error_status"]) == 429;
        if self.fault == "server_error" || count(&result["api_error_status"]) >= 500 {
            return outage(error);
        }
        // No wait mends a login.
        if kind == ErrorKind::Quota && !is_used_up { error.permanent() } else { error }
    }
}

fn usage(counts: &Value) -> Usage {
    Usage {
        cache_read: count(&counts["cache_read_input_tokens"]),
        cache_write: count(&counts["cache_creation_input_tokens"]),
        ..Usage::new(count(&counts["input_tokens"]), count(&counts["output_tokens"]))
    }
}

/// A model's name without its region, date, revision or context size.
pub(super) fn plain_name(model: &str) -> String {
    let model = &model[model.find("claude-").unwrap_or(0)..];
    let parts = model.split(['[', '@']).next().unwrap_or(model).split('-');
    let is_revision = |part: &&str| {
        let digits = part.bytes().filter(u8::is_ascii_digit).count();
        digits == 8 || *part == "latest" || (part.starts_with('v') && digits > 0)
    };
    Vec::from_iter(parts.take_while(|part| !is_revision(part))).join("-")
}

#[cfg(test)]
mod tests {
    use super::plain_name;

    #[test]
    fn spellings_of_one_model_are_no_drift() {
        for name in [
            "claude-sonnet-4-5-20250929",
            "claude-sonnet-4-5[1m]",
            "claude-sonnet-4-5@20250929",
            "us.anthropic.claude-sonnet-4-5-v1:0",
        ] {
            assert_eq!(plain_name(name), "claude-sonnet-4-5");
        }
        assert_eq!(plain_name("claude-sonnet-4-20250514"), "claude-sonnet-4");
    }
}
