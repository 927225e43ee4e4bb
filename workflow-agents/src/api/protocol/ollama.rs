//! Ollama's own API. Its Chat Completions cannot set the context, and cuts a long prompt unasked.

use super::{chat::joined, *};
use serde_json::json;

pub(super) fn write(said: &Message<'_>, json: &mut Json<'_>) {
    match said {
        Message::User(parts) => {
            let images = Vec::from_iter(parts.iter().filter_map(|part| match part {
                Part::Media(image) => Some(base64(image)),
                Part::Text(_) => None,
            }));
            json.item(object([
                ("role", "user".into()),
                ("content", joined(parts).into()),
                ("images", Some(images).filter(|it| !it.is_empty()).into()),
            ]));
        }
        Message::Assistant(text) => json.item(message("assistant", text)),
        Message::Round(round) => {
            for item in &round.written.items {
                json.item(item);
            }
            for (call, result) in round.answered() {
                json.item(object([
                    ("role", "tool".into()),
                    ("content", result.into()),
                    ("tool_name", call.name.as_str().into()),
                    ("tool_call_id", Some(call.id.as_str()).filter(|id| !id.is_empty()).into()),
                ]));
            }
        }
    }
}

pub(super) fn settings(query: &Query<'_>, json: &mut Json<'_>) {
    let think = query.thinking.map(|thinking| match thinking {
        Thinking::Level(effort) => json!(level(effort)),
        Thinking::Budget(_) => json!(true),
    });
    let options = object([
        ("num_ctx", query.context.into()),
        ("num_predict", query.max_tokens.into()),
        ("temperature", query.temperature.into()),
    ]);
    json.field("model", query.model)
        .field("stream", true)
        // Else it drops the front of the prompt: before it answers, and as the context fills.
        .field("truncate", false)
        .field("shift", false)
        .field("options", options)
        .field("think", think)
        .field("format", query.format)
        .tools(query.tools, None);
}

#[derive(Default)]
pub(super) struct Lines {
    message: Map<String, Value>,
}

impl Reader for Lines {
    fn read(&mut self, frame: &str, reading: &mut Reading) -> Result<(), Fault> {
        let mut line = parse(frame)?;
        reading.name(line["model"].as_str());
        reading.write(text(&line["message"]["content"]));
        reading.think(text(&line["message"]["thinking"]));
        for call in list(&line["message"]["tool_calls"]) {
            reading.received += call.to_string().len() as u64;
        }
        if let Value::Object(fields) = take(&mut line, "/message") {
            for (name, value) in fields {
                match name.as_str() {
                    "content" | "thinking" => append(&mut self.message, &name, text(&value)),
                    _ => merge(self.message.entry(name).or_insert(Value::Null), value),
                }
            }
        }
        if line["done"] == true {
            reading
                .count(Usage::new(number(&line["prompt_eval_count"]), number(&line["eval_count"])));
            reading.stop = Some(match text(&line["done_reason"]) {
                "stop" => Ok(StopReason::Completed),
                "length" => Ok(StopReason::MaxTokens),
                reason => stopped(Cause::Final, reason),
            });
            reading.is_over = true;
        }
        Ok(())
    }

    fn finish(&mut self, reading: &mut Reading) {
        reading.turn.items.push(std::mem::take(&mut self.message).into());
    }
}
