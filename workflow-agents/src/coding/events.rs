//! Reads JSON lines, and keeps a transcript of them, both in bounded memory.

use crate::{keys::Keys, process::Excerpt};
use serde_json::{Value, json};

/// A longer line is skipped. A tool's result can hold an image, but no answer comes near this.
const LINE_BYTES: usize = 64 << 20;
/// How much of each end of one text a transcript keeps.
const END_BYTES: usize = 16 << 10;
const TRANSCRIPT_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Lines(Vec<u8>);

impl Lines {
    /// Gives `each` the lines that these bytes complete. What is not JSON is not an event.
    pub fn push(&mut self, bytes: &[u8], keys: &Keys, mut each: impl FnMut(Value)) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.0.len() <= LINE_BYTES {
                self.0.extend(piece);
            }
            if piece.ends_with(b"\n") {
                let line = keys.redact(String::from_utf8_lossy(&self.0).into_owned());
                serde_json::from_str(&line).into_iter().for_each(&mut each);
                self.0.clear();
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Transcript {
    entries: Vec<Value>,
    bytes: usize,
}

impl Transcript {
    /// `role` is `assistant`, `reasoning`, `call` or `tool`.
    pub fn add(&mut self, role: &str, name: Option<&str>, text: &str) {
        if self.bytes > TRANSCRIPT_BYTES {
            return;
        }
        let mut excerpt = Excerpt::new(END_BYTES);
        excerpt.push(text.as_bytes());
        let text = excerpt.text();
        self.bytes += text.len() + 64;
        self.entries.push(json!({ "role": role, "name": name, "text": text }));
        if self.bytes > TRANSCRIPT_BYTES {
            self.entries.push(json!({ "role": "note", "text": "The rest is left out." }));
        }
    }

    pub fn finish(self) -> Option<Value> {
        (!self.entries.is_empty()).then_some(Value::Array(self.entries))
    }
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}
