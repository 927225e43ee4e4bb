//! A tool's result: as it is recorded, and as a model is shown it.

use crate::excerpt::shorten;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use std::borrow::Cow;
use workflow_runtime::Attachment;

/// The most of one result that a model is shown. Every later turn pays for it again.
pub(super) const RESULT_BYTES: usize = 64 * 1024;
/// Room for the note of how much was left out, so that a result is not shortened twice.
const NOTE_BYTES: usize = 64;
/// The field by which a recorded result with images is known.
const IMAGES: &str = "$images";

/// What a tool gives a model.
pub(crate) struct Output {
    /// It has `[NAME]` where each image stood.
    pub text: String,
    pub images: Vec<Attachment>,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, images: Vec::new() }
    }
}

impl Output {
    /// Reads a recorded result. That of a workflow, or a person's word on a call, may be any JSON.
    pub fn of(value: Value) -> Self {
        let image = |image: &Value| {
            let [name, media_type, data] = ["name", "type", "data"].map(|it| image[it].as_str());
            let media_type = media_type.filter(|it| it.starts_with("image/"));
            Some(Attachment::new(name?, media_type?, BASE64_STANDARD.decode(data?).ok()?))
        };
        let output = match (value["text"].as_str(), value[IMAGES].as_array()) {
            (Some(text), Some(images)) => {
                Self { text: text.into(), images: images.iter().filter_map(image).collect() }
            }
            _ => Self::plain(value),
        };
        output.bounded()
    }

    /// A string reaches the model as it is, and any other value as JSON.
    pub(super) fn plain(value: Value) -> Self {
        Self::from(match value {
            Value::String(text) => text,
            Value::Null => String::new(),
            other => other.to_string(),
        })
    }

    pub(super) fn into_recorded(self) -> Value {
        let Self { text, images } = self.bounded();
        if images.is_empty() {
            return text.into();
        }
        let image = |Attachment { name, media_type, bytes }: &Attachment| json!({ "name": name, "type": media_type, "data": BASE64_STANDARD.encode(bytes) });
        json!({ "text": text, IMAGES: Value::from_iter(images.iter().map(image)) })
    }

    fn bounded(mut self) -> Self {
        if self.text.is_empty() {
            self.text = "(no output)".into();
        } else if self.text.len() > RESULT_BYTES + NOTE_BYTES
            && let Cow::Owned(ends) = shorten(&self.text, RESULT_BYTES / 2)
        {
            self.text = ends;
        }
        self
    }
}
