//! Google's Gemini API, which Vertex AI speaks too.

use super::*;
use serde_json::json;
use std::collections::BTreeSet;

pub(super) fn write(said: &Message<'_>, json: &mut Json<'_>) {
    let content = |role: &str, parts: Value| object([("role", role.into()), ("parts", parts)]);
    match said {
        Message::User(parts) => json.item(content("user", parts.iter().map(part).collect())),
        Message::Assistant(text) => json.item(content("model", json!([{ "text": text }]))),
        Message::Round(round) => {
            // A stream often ends with this part, which a request may not have.
            let empty = json!({ "text": "" });
            let parts = round.written.items.iter().filter(|part| **part != empty);
            json.item(content("model", parts.cloned().collect()));
            let results = round.answered().map(|(call, result)| {
                let response = object([
                    ("id", Some(call.id.as_str()).filter(|id| !id.is_empty()).into()),
                    ("name", call.name.as_str().into()),
                    ("response", json!({ "output": result })),
                ]);
                object([("functionResponse", response)])
            });
            json.item(content("user", results.collect()));
        }
    }
}

pub(super) fn settings(query: &Query<'_>, json: &mut Json<'_>) {
    let search = (query.searches > 0).then(|| json!({ "googleSearch": {} }));
    // It takes both kinds of tool only if its own calls go back to it with the turn.
    let both = (search.is_some() && !query.tools.is_empty())
        .then(|| json!({ "includeServerSideToolInvocations": true }));
    let thinking = query.thinking.map(|thinking| match thinking {
        Thinking::Level(Effort::Max) => json!({ "thinkingLevel": "XHIGH" }),
        Thinking::Level(effort) => json!({ "thinkingLevel": level(effort).to_uppercase() }),
        Thinking::Budget(tokens) => json!({ "thinkingBudget": tokens }),
    });
    let settings = object([
        ("maxOutputTokens", query.max_tokens.into()),
        ("temperature", query.temperature.into()),
        ("thinkingConfig", thinking.into()),
        ("responseMimeType", query.format.map(|_| "application/json").into()),
        ("responseJsonSchema", query.format.cloned().into()),
    ]);
    let system = (!query.system.is_empty()).then(|| json!({ "parts": [{ "text": query.system }] }));
    json.field("systemInstruction", system)
        .field("generationConfig", settings)
        .field("toolConfig", both)
        .tools(query.tools, search);
}

pub(super) fn tools(tools: &[Definition<'_>]) -> Value {
    let functions = tools.iter().map(|Definition { name, description, schema }| {
        json!({ "name": name, "description": description, "parametersJsonSchema": schema })
    });
    object([("functionDeclarations", functions.collect())])
}

pub(super) fn call(part: &Value) -> Option<Call> {
    part.get("functionCall").map(|call| Call {
        id: text(&call["id"]).into(),
        name: text(&call["name"]).into(),
        arguments: call["args"].clone(),
    })
}

fn part(part: &Part<'_>) -> Value {
    match part {
        Part::Text(text) => json!({ "text": text }),
        Part::Media(media) => {
            let kind = media.media_type.as_str().into();
            object([("inlineData", object([("mimeType", kind), ("data", base64(media))]))])
        }
    }
}

/// Whether a part is only a piece of the text or of a thought. One with a signature stays apart.
fn is_plain(part: &Value) -> bool {
    let is_known = |name: &String| name == "text" || name == "thought";
    part["text"].is_string() && part.as_object().is_some_and(|it| it.keys().all(is_known))
}

#[derive(Default)]
pub(super) struct Chunks {
    /// Each distinct query is billed as a search.
    queries: BTreeSet<String>,
}

impl Reader for Chunks {
    fn read(&mut self, frame: &str, reading: &mut Reading) -> Result<(), Fault> {
        let mut chunk = parse(frame)?;
        reading.name(chunk["modelVersion"].as_str());
        count(&chunk["usageMetadata"], reading);
        if let Some(reason) = chunk["promptFeedback"]["blockReason"].as_str() {
            reading.turn.text = reason.to_owned();
            reading.stop = Some(Ok(StopReason::Refused));
        }
        if let Value::Array(parts) = take(&mut chunk, "/candidates/0/content/parts") {
            for part in parts {
                self.add(part, reading);
            }
        }
        let candidate = &chunk["candidates"][0];
        let grounding = &candidate["groundingMetadata"];
        self.searched(&grounding["webSearchQueries"], reading);
        reading.found(list(&grounding["groundingChunks"]).map(|it| &it["web"]["uri"]));
        if let Some(reason) = candidate["finishReason"].as_str() {
            reading.stop = Some(stop(reason));
        }
        Ok(())
    }
}

impl Chunks {
    fn add(&mut self, part: Value, reading: &mut Reading) {
        match part["thought"].as_bool() {
            Some(true) => reading.think(text(&part["text"])),
            _ => reading.write(text(&part["text"])),
        }
        if let Some(call) = part.get("functionCall") {
            reading.received += call.to_string().len() as u64;
        }
        self.searched(&part["toolCall"]["args"]["queries"], reading);
        // Joined, the pieces take less room in the record, and a key that spans two can be masked.
        let goes_on = |last: &&mut Value| is_plain(last) && last["thought"] == part["thought"];
        match reading.turn.items.last_mut().filter(goes_on) {
            Some(Value::Object(last)) if is_plain(&part) => {
                append(last, "text", text(&part["text"]))
            }
            _ => reading.turn.items.push(part),
        }
    }

    fn searched(&mut self, queries: &Value, reading: &mut Reading) {
        for query in list(queries).map(text) {
            if !query.trim().is_empty() && self.queries.insert(query.to_owned()) {
                reading.bill.searches += 1;
                reading.turn.asides.push(Aside::Search(json!({ "query": query })));
            }
        }
    }
}

/// The input includes the cache, and the output excludes thoughts.
fn count(usage: &Value, reading: &mut Reading) {
    let cache_read = number(&usage["cachedContentTokenCount"]);
    let prompt = number(&usage["promptTokenCount"]).saturating_sub(cache_read);
    reading.count(Usage {
        input: prompt.saturating_add(number(&usage["toolUsePromptTokenCount"])),
        cache_read,
        cache_write: 0,
        output: number(&usage["candidatesTokenCount"]),
        reasoning: number(&usage["thoughtsTokenCount"]),
    });
    if let Some(audio) = list(&usage["promptTokensDetails"]).find(|it| it["modality"] == "AUDIO") {
        reading.bill.audio = number(&audio["tokenCount"]);
    }
}

fn stop(reason: &str) -> Result<StopReason, Fault> {
    match reason {
        "STOP" => Ok(StopReason::Completed),
        "MAX_TOKENS" | "CONTINUATION" => Ok(StopReason::MaxTokens),
        "SAFETY"
        | "RECITATION"
        | "LANGUAGE"
        | "BLOCKLIST"
        | "PROHIBITED_CONTENT"
        | "SPII"
        | "ESCALATION"
        | "MODEL_ARMOR"
        | "IMAGE_SAFETY"
        | "IMAGE_PROHIBITED_CONTENT"
        | "IMAGE_RECITATION" => Ok(StopReason::Refused),
        "MALFORMED_FUNCTION_CALL" | "MALFORMED_RESPONSE" | "UNEXPECTED_TOOL_CALL" => {
            stopped(Cause::Malformed, reason)
        }
        "PUP_LIMITED_DISABLED" => stopped(Cause::Key, reason),
        _ => stopped(Cause::Final, reason),
    }
}
