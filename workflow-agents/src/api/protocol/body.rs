//! The JSON of a conversation's requests. Each request repeats the messages of the one before, so
//! those come first, and stay in one buffer from turn to turn.

use super::*;
use std::sync::Arc;
use tokio_util::bytes::Bytes;

/// Room for the whole of a short request.
const FIRST_BYTES: usize = 512;

#[derive(Default)]
pub(in crate::api) struct Body {
    /// The HTTP client shares it while it sends a request.
    json: Option<Arc<Vec<u8>>>,
    /// The bytes that the next request begins with too, and the caller's count of what they hold.
    kept_bytes: usize,
    kept: usize,
    /// The fields that were left out of those.
    refused: Vec<String>,
}

impl Body {
    /// Begins a request. Gives the count that the messages in it were [kept](Self::keep) with.
    pub fn rewind(&mut self, protocol: Protocol, query: &Query<'_>) -> usize {
        if self.refused != query.refused {
            *self = Self { refused: query.refused.clone(), ..Self::default() };
        }
        let kept_bytes = self.kept_bytes;
        let mut json = self.json();
        json.0.truncate(kept_bytes);
        if kept_bytes == 0 {
            json.0.extend(match protocol {
                Protocol::Responses => &br#"{"input":["#[..],
                Protocol::Gemini => br#"{"contents":["#,
                _ => br#"{"messages":["#,
            });
            let is_a_message = matches!(protocol, Protocol::ChatCompletions | Protocol::Ollama);
            if is_a_message && !query.system.is_empty() {
                json.item(message("system", query.system));
            }
        }
        self.kept
    }

    /// Adds messages that all later requests have too.
    pub fn keep(
        &mut self,
        protocol: Protocol,
        query: &Query<'_>,
        messages: &[Message<'_>],
        count: usize,
    ) {
        let mut json = self.json();
        for message in messages {
            write(protocol, message, false, query, &mut json);
        }
        (self.kept_bytes, self.kept) = (json.0.len(), count);
    }

    /// Adds the last messages, and the other fields, which `adjust` may change.
    pub fn finish(
        &mut self,
        protocol: Protocol,
        query: &Query<'_>,
        messages: &[Message<'_>],
        adjust: Option<impl FnOnce(&mut Value)>,
    ) -> Bytes {
        let mut json = self.json();
        let last_of_user = messages.iter().rposition(|message| match message {
            Message::User(_) => true,
            Message::Assistant(_) => false,
            Message::Round(round) => !round.results.is_empty(),
        });
        for (at, message) in messages.iter().enumerate() {
            let is_marked = query.is_continued && Some(at) == last_of_user;
            write(protocol, message, is_marked, query, &mut json);
        }
        json.0.push(b']');
        match adjust {
            None => settings(protocol, query, &mut json),
            Some(adjust) => {
                let mut alone = vec![b'{'];
                settings(protocol, query, &mut Json(&mut alone));
                alone.push(b'}');
                // A schema may be nested too deep to be parsed, but then so is it for the server.
                let mut fields = serde_json::from_slice(&alone).unwrap_or_default();
                adjust(&mut fields);
                for (name, value) in fields.as_object().into_iter().flatten() {
                    json.field(name, value);
                }
            }
        }
        json.0.push(b'}');
        Bytes::from_owner(Shared(self.json.clone().unwrap_or_default()))
    }

    fn json(&mut self) -> Json<'_> {
        Json(Arc::make_mut(self.json.get_or_insert_with(|| Vec::with_capacity(FIRST_BYTES).into())))
    }
}

struct Shared(Arc<Vec<u8>>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn write(
    protocol: Protocol,
    message: &Message<'_>,
    is_marked: bool,
    query: &Query<'_>,
    json: &mut Json<'_>,
) {
    match protocol {
        Protocol::Responses => responses::write(message, json),
        Protocol::ChatCompletions => chat::write(message, query, json),
        Protocol::Messages => messages::write(message, is_marked, json),
        Protocol::Gemini => gemini::write(message, json),
        Protocol::Ollama => ollama::write(message, json),
    }
}

fn settings(protocol: Protocol, query: &Query<'_>, json: &mut Json<'_>) {
    match protocol {
        Protocol::Responses => responses::settings(query, json),
        Protocol::ChatCompletions => chat::settings(query, json),
        Protocol::Messages => messages::settings(query, json),
        Protocol::Gemini => gemini::settings(query, json),
        Protocol::Ollama => ollama::settings(query, json),
    }
}

/// The end of a list or an object that is being written.
pub(super) struct Json<'a>(&'a mut Vec<u8>);

impl Json<'_> {
    pub fn item(&mut self, value: impl Serialize) {
        if !matches!(self.0.last(), Some(b'[' | b'{' | b':')) {
            self.0.push(b',');
        }
        serde_json::to_writer(&mut *self.0, &value).expect("a request is plain data");
    }

    /// Adds a field, unless it is null.
    pub fn field(&mut self, name: &str, value: impl Serialize) -> &mut Self {
        let before = self.0.len();
        self.item(name);
        self.0.push(b':');
        self.item(value);
        if self.0.ends_with(b":null") {
            self.0.truncate(before);
        }
        self
    }

    /// Adds the list of our tools and the provider's own, unless it is empty, which servers refuse.
    pub fn tools(&mut self, ours: &[Box<RawValue>], own: Option<Value>) {
        if !ours.is_empty() || own.is_some() {
            self.field("tools", ours).0.pop();
            if let Some(tool) = own {
                self.item(tool);
            }
            self.0.push(b']');
        }
    }
}
