//! What is sent to a model, and how many tokens that can be.

use super::{Conversation, attempt::Answer, schema::Format};
use crate::error::invalid;
use base64::{Engine, engine::general_purpose::STANDARD};
use genai::chat::{
    self, Binary, CacheControl, ChatMessage, ChatRequest, ContentPart, MessageContent, ToolResponse,
};
use serde_json::Value;
use std::{borrow::Cow, sync::Arc};
use workflow_runtime::{Attachment, Request, Result};

/// For estimates only. A bound counts every byte as a token, which no tokenizer exceeds.
pub(super) const BYTES_PER_TOKEN: u64 = 4;
/// Role markers and the like around one message, attachment or tool result.
const FRAMING: u64 = 32;
/// A chat template's own preamble.
const PREAMBLE: u64 = 128;
/// What a provider adds to explain tools or an output schema.
const EXPLANATION: u64 = 1_000;
/// Providers scale images down. The dearest, gpt-4o-mini, counts up to 48,169 tokens for one.
const IMAGE: Size = Size { likely: 1_500, most: Some(50_000), has_audio: false };

/// The input tokens of a request.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub likely: u64,
    /// Unknown with a PDF, audio or video, whose tokens do not follow from their bytes.
    pub most: Option<u64>,
    pub has_audio: bool,
}

impl Size {
    fn text(bytes: usize) -> Self {
        let bytes = bytes as u64;
        Self {
            likely: bytes.div_ceil(BYTES_PER_TOKEN),
            most: Some(bytes + FRAMING),
            has_audio: false,
        }
    }

    fn allowance(tokens: u64) -> Self {
        Self { likely: 0, most: Some(tokens), has_audio: false }
    }
}

impl std::ops::AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        self.likely = self.likely.saturating_add(other.likely);
        self.most = self.most.zip(other.most).map(|(a, b)| a.saturating_add(b));
        self.has_audio = self.has_audio || other.has_audio;
    }
}

/// The size of a prepared request's first turn.
pub(super) fn size(request: &Request) -> Size {
    let mut size = Size::allowance(PREAMBLE);
    size += Size::text(request.agent.instructions.len());
    size += Size::text(request.goal.len());
    for attachment in &request.attachments {
        size += Size::text(attachment.name.len() * 2);
        size += match Kind::of(attachment) {
            Some(Kind::Text(text)) => Size::text(text.len()),
            Some(Kind::Image) => IMAGE,
            Some(Kind::Pdf) => Size { most: None, ..IMAGE },
            _ => Size { most: None, has_audio: true, ..IMAGE },
        };
    }
    for definition in request.schema.as_deref().into_iter().chain(request.extra.get("tools")) {
        // It may be sent both rewritten and as text, and rendered with white space.
        let bytes = definition.to_string().len();
        size += Size::text(bytes);
        size += Size::allowance(EXPLANATION + 3 * bytes as u64);
    }
    if let Some(findings) = findings(request) {
        size += Size::text(findings.len());
    }
    for repair in &request.repairs {
        size += Size::text(repair.reply.text.len());
        size += Size::text(repair.message.len());
    }
    size
}

/// A conversation so far.
pub(super) struct Prompt {
    pub size: Size,
    instructions: String,
    messages: Vec<ChatMessage>,
    tools: Vec<chat::Tool>,
    schema: Option<Arc<Value>>,
    /// The schema in the form that the provider enforces.
    format: Option<Format>,
    shows_schema: bool,
}

impl Prompt {
    pub fn new(conversation: &Conversation<'_>) -> Self {
        let Conversation { request, model, connection, .. } = conversation;
        let mut parts: Vec<_> = request.attachments.iter().map(attachment_part).collect();
        parts.push(request.goal.as_str().into());
        parts.extend(findings(request).map(ContentPart::Text));
        let mut messages = vec![ChatMessage::user(MessageContent::from_parts(parts))];
        for repair in &request.repairs {
            // Providers refuse a blank message.
            let said = Some(repair.reply.text.trim()).filter(|text| !text.is_empty());
            messages.push(ChatMessage::assistant(said.unwrap_or("(nothing)")));
            messages.push(ChatMessage::user(repair.message.as_str()));
        }

        // A repair gets no tools, so it cannot do the task again.
        let tools = conversation.tools.iter().filter(|_| request.repairs.is_empty());
        let tools: Vec<_> = tools
            .map(|tool| {
                chat::Tool::new(&*tool.wire_name())
                    .with_description(&tool.description)
                    .with_schema(tool.schema.clone())
            })
            .collect();
        // Some servers cannot call a tool while they enforce a schema. A repair enforces it.
        let enforced = request.schema.as_ref().filter(|_| tools.is_empty());
        Self {
            size: size(request),
            instructions: request.agent.instructions.clone(),
            format: enforced.and_then(|schema| Format::new(schema, model.provider.protocol)),
            schema: request.schema.clone(),
            shows_schema: connection.shows_schema,
            messages,
            tools,
        }
    }

    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty()
    }

    pub fn format(&self) -> Option<&Value> {
        self.format.as_ref().map(|format| &format.schema)
    }

    /// Asks for the schema in words from now on. Says whether that changes anything.
    pub fn drop_format(&mut self) -> bool {
        self.format.take().is_some()
    }

    /// The model's final text as an answer to the original schema.
    pub fn restore(&self, text: String) -> String {
        self.format.as_ref().and_then(|format| format.restore(&text)).unwrap_or(text)
    }

    /// Adds a turn of tool calls and their results.
    pub fn extend(&mut self, answer: Answer, results: Vec<ToolResponse>) {
        let mut content = answer.content;
        for part in content.iter_mut() {
            // Arguments that did not parse would get the whole next request refused.
            if let ContentPart::ToolCall(call) = part
                && !call.fn_arguments.is_object()
            {
                call.fn_arguments = Value::Object(Default::default());
            }
        }
        let parts = content
            .into_iter()
            .filter(|part| part.as_text().is_none_or(|text| !text.trim().is_empty()));
        let mut said =
            ChatMessage::assistant(MessageContent::from_parts(parts.collect::<Vec<_>>()));
        if answer.wants_reasoning {
            said = said.with_reasoning_content(answer.reasoning);
        }

        // The provider's count of the conversation so far is much tighter than ours.
        if answer.counted {
            let known = answer.usage.total();
            (self.size.likely, self.size.most) = (known, Some(known.saturating_add(PREAMBLE)));
        } else {
            self.size += Size::text(said.size());
        }
        for result in &results {
            self.size += Size::text(result.size());
            self.size += Size::allowance(PREAMBLE);
        }
        self.messages
            .extend([said, ChatMessage::tool(MessageContent::from_tool_responses(results))]);
    }

    pub fn chat(&self) -> ChatRequest {
        let mut system = Cow::from(self.instructions.trim());
        let schema = match self.format() {
            Some(_) if self.shows_schema => None,
            enforced => enforced.or(self.schema.as_deref()),
        };
        if let Some(schema) = schema {
            let asked = format!(
                "{system}\n\nYour final answer must be only JSON that fits this schema:\n{schema}"
            );
            system = asked.trim_start().to_owned().into();
        }

        // A cache write costs extra, so only what is sent again is marked: the instructions,
        // which a fan-out shares, and the conversation of a tool loop.
        let mut messages = Vec::with_capacity(self.messages.len() + 1);
        if !system.is_empty() {
            messages.push(
                ChatMessage::system(system.into_owned()).with_options(CacheControl::Ephemeral),
            );
        }
        messages.extend_from_slice(&self.messages);
        if let Some(last) = messages.last_mut().filter(|_| self.has_tools()) {
            last.options = Some(CacheControl::Ephemeral.into());
        }
        let mut chat = ChatRequest::new(messages);
        chat.tools = self.has_tools().then(|| self.tools.clone());
        chat
    }
}

/// What the tools returned before a repair, since the corrected answer may need it.
fn findings(request: &Request) -> Option<String> {
    let mut results = String::new();
    for entry in &request.repairs.first()?.reply.transcript {
        let text = |field: &str| entry[field].as_str().unwrap_or_default();
        match text("role") {
            "call" => results.extend(["\n\n", text("name"), " ", text("text")]),
            "tool" => results.extend(["\n", text("text")]),
            _ => {}
        }
    }
    (!results.is_empty()).then(|| format!("You have already called these tools:{results}"))
}

enum Kind<'a> {
    Text(Cow<'a, str>),
    Image,
    Pdf,
    /// Audio, or video, which may have audio in it.
    Recording,
}

impl<'a> Kind<'a> {
    fn of(attachment: &'a Attachment) -> Option<Self> {
        match attachment.media_type.split_once('/').unwrap_or_default() {
            ("image", subtype) if !subtype.starts_with("svg") => Some(Self::Image),
            ("application", "pdf") => Some(Self::Pdf),
            // Content comes first: by its extension, TypeScript is a video format.
            (family, _) => {
                let (text, _, malformed) = encoding_rs::UTF_8.decode(&attachment.bytes);
                let text = (!malformed && !text.contains('\0')).then_some(Self::Text(text));
                text.or(matches!(family, "audio" | "video").then_some(Self::Recording))
            }
        }
    }
}

fn attachment_part(attachment: &Attachment) -> ContentPart {
    let Attachment { name, media_type, bytes } = attachment;
    match Kind::of(attachment) {
        Some(Kind::Text(text)) => format!("<file name={name:?}>\n{text}\n</file>").into(),
        _ => Binary::from_base64(media_type, STANDARD.encode(bytes), Some(name.clone())).into(),
    }
}

/// Refuses attachments that no model can read.
pub(crate) fn check_attachments(attachments: &[Attachment]) -> Result<()> {
    match attachments.iter().find(|attachment| Kind::of(attachment).is_none()) {
        None => Ok(()),
        Some(Attachment { name, media_type, .. }) => Err(invalid(format_args!(
            "cannot attach `{name}` ({media_type}): it is not an image, a PDF, audio, video or Unicode text"
        ))),
    }
}
