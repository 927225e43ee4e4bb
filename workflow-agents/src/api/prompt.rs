//! What one model is sent: instructions, tools, a schema, and its `view` of the conversation.

use super::{
    Conversation,
    attachment::{self, Kind},
    protocol::Definition,
    schema::Format,
    size::{PREAMBLE, Size, json_bytes},
    thread::Thread,
    tool_schema::flattened,
    view::View,
};
use crate::{
    error::invalid,
    tools::{DEFINITIONS, WEB_SEARCH, wire_name},
};
use serde_json::{Value, value::RawValue};
use workflow_runtime::{Attachment, Request, Result};

/// What a provider adds to explain tools or an output schema.
const EXPLANATION: u64 = 1_000;
/// What it adds to explain its web search.
const SEARCH_EXPLANATION: u64 = 5_000;

/// A repair gets no tools, so it cannot do the task again.
pub(super) fn has_web_search(request: &Request) -> bool {
    request.extra.contains_key(WEB_SEARCH) && request.repairs.is_empty()
}

/// The size of all in a prepared request but its messages.
pub(super) fn size_of_setup(request: &Request) -> Size {
    let mut size = Size::allowance(PREAMBLE) + Size::text(request.agent.instructions.len());
    for definition in request.schema.as_deref().into_iter().chain(request.extra.get(DEFINITIONS)) {
        // It may be sent both rewritten and as text, and rendered with white space.
        let bytes = json_bytes(definition);
        size = size + Size::text(bytes) + Size::allowance(EXPLANATION + 3 * bytes as u64);
    }
    size + Size::allowance(if has_web_search(request) { SEARCH_EXPLANATION } else { 0 })
}

/// All of a request but its messages.
pub(super) struct Setup {
    pub size: Size,
    pub system: String,
    /// In the protocol's form.
    pub tools: Vec<Box<RawValue>>,
    pub web_search: bool,
    /// The schema in the form that the provider enforces.
    format: Option<Format>,
    /// The output limit, if the request is for a summary.
    pub summary_tokens: Option<u32>,
}

impl Setup {
    pub fn format(&self) -> Option<&Value> {
        self.format.as_ref().map(|format| &format.schema)
    }

    /// The model's final text as an answer to the original schema.
    pub fn restore(&self, text: String) -> String {
        self.format.as_ref().and_then(|format| format.restore(&text)).unwrap_or(text)
    }

    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty() || self.web_search
    }
}

/// The requests of one model about one [`Thread`].
pub(super) struct Prompt<'a> {
    pub setup: Setup,
    pub view: View<'a>,
}

impl<'a> Prompt<'a> {
    /// The agent's prompt. Once the thread has a closing, it offers no tools.
    pub fn new(conversation: &Conversation<'a>, thread: &Thread<'_>) -> Result<Self> {
        let Conversation { request, model, connection, protocol, .. } = *conversation;
        let is_text = |it: &Attachment| matches!(Kind::of(it), Some(Kind::Text(_)));
        if let Some(Attachment { name, media_type, .. }) =
            attachment::all(request).find(|it| !protocol.takes(it) && !is_text(it))
        {
            let model = &model.full_name;
            return Err(invalid(format_args!("{model} cannot be sent `{name}` ({media_type})")));
        }

        let is_open = thread.closing.is_empty();
        let definitions = request.extra.get(DEFINITIONS).and_then(Value::as_array);
        let tools = definitions.filter(|_| is_open).into_iter().flatten().map(|tool| Definition {
            name: wire_name(tool["name"].as_str().unwrap_or_default()),
            description: tool["description"].as_str().unwrap_or_default(),
            schema: flattened(&tool["parameters"]),
        });
        let tools = protocol.tools(&Vec::from_iter(tools));
        let web_search = is_open && has_web_search(request);
        // Some servers cannot call a tool while they enforce a schema. A repair enforces it.
        let enforced = request.schema.as_ref().filter(|_| tools.is_empty() && !web_search);
        let format = enforced.and_then(|schema| Format::new(schema, protocol));
        let shown = match &format {
            Some(_) if connection.shows_schema => None,
            Some(format) => Some(&format.schema),
            None => request.schema.as_deref(),
        };
        let (size, system) = (size_of_setup(request), system(&request.agent.instructions, shown));
        let setup = Setup { size, system, tools, web_search, format, summary_tokens: None };
        Ok(Self::with(setup, conversation, thread))
    }

    /// A prompt for a summary of at most this many tokens.
    pub fn for_summary(
        conversation: &Conversation<'a>,
        thread: &Thread<'_>,
        system: String,
        tokens: u32,
    ) -> Self {
        let setup = Setup {
            size: Size::allowance(PREAMBLE) + Size::text(system.len()),
            system,
            tools: Vec::new(),
            web_search: false,
            format: None,
            summary_tokens: Some(tokens),
        };
        Self::with(setup, conversation, thread)
    }

    fn with(setup: Setup, conversation: &Conversation<'a>, thread: &Thread<'_>) -> Self {
        // Some providers refuse calls in a request that defines no tools.
        let author = setup.has_tools().then_some(conversation.model.full_name.as_str());
        let view = View::new(conversation.protocol, author, thread);
        Self { setup, view }
    }

    /// The size of the next request.
    pub fn size(&self, thread: &Thread<'_>) -> Size {
        self.view.size(thread, self.setup.size)
    }

    /// Asks for the schema in words from now on. Says whether that changes anything.
    pub fn drop_format(&mut self, request: &Request) -> bool {
        self.setup.system = system(&request.agent.instructions, request.schema.as_deref());
        self.view.rewrite();
        self.setup.format.take().is_some()
    }
}

fn system(instructions: &str, schema: Option<&Value>) -> String {
    let mut system = instructions.trim().to_owned();
    if let Some(schema) = schema {
        system += if system.is_empty() { "" } else { "\n\n" };
        system += &format!("Your final answer must be only JSON that fits this schema:\n{schema}");
    }
    system
}
