//! What an agent step stores for people to read, beside its outcome and its turns.

use super::{Reply, Request};
use crate::record::text::Piece;
use crate::types::Agent;
use serde::Serialize;
use serde_json::{Value, json};
use std::borrow::Cow;

#[derive(Serialize)]
struct Transcript<'a> {
    agent: &'a Agent,
    goal: Goal<'a>,
    attachments: Vec<Value>,
    cwd: Option<Cow<'a, str>>,
    schema: Option<&'a Value>,
    repairs: Vec<Value>,
    reply: Option<&'a Reply>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Goal<'a> {
    Whole(&'a str),
    Pieces(Vec<Piece>),
}

/// As JSON. [`Runner::transcript`](crate::Runner::transcript) adds what is stored elsewhere.
pub(super) fn transcript(
    request: &Request,
    pieces: Option<Vec<Piece>>,
    reply: Option<&Reply>,
) -> Vec<u8> {
    let Request { agent, goal, attachments, cwd, schema, repairs, .. } = request;
    let attachments = attachments
        .iter()
        .map(|it| json!({"name": it.name, "media_type": it.media_type, "size": it.bytes.len()}));
    let repairs = repairs.iter().map(|it| {
        json!({"reply": Reply { transcript: Vec::new(), ..it.reply.clone() }, "message": it.message})
    });
    let own = if pieces.is_some() { 0 } else { goal.len() };
    let transcript = Transcript {
        agent,
        goal: pieces.map_or(Goal::Whole(goal), Goal::Pieces),
        attachments: attachments.collect(),
        cwd: cwd.as_deref().map(|cwd| cwd.to_string_lossy()),
        schema: schema.as_deref(),
        repairs: repairs.collect(),
        reply,
    };
    let texts = agent.instructions.len() + own + reply.map_or(0, |it| it.text.len());
    let mut json = Vec::with_capacity(texts + 512);
    serde_json::to_writer(&mut json, &transcript).expect("a transcript is plain data");
    json
}
