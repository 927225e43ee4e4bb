//! The most that a request can cost, and how a request is made to fit a limit.

use super::{
    Conversation, Model,
    price::LARGEST_WINDOW,
    prompt::{has_web_search, size_of_setup},
    protocol::Query,
    size::Size,
    thread::Thread,
    view::size_of,
};
use crate::{Protocol, error::invalid, keys::Keys, tools::WEB_SEARCH};
use workflow_runtime::{Error, ErrorKind, Quote, Request, Result, Usd};

/// The most web searches of one request, where the provider takes a limit.
const SEARCHES: u64 = 5;

impl Model {
    /// One that cannot be reached yet, as for want of a key, is taken to speak its usual protocol.
    pub fn has_web_search(&self, keys: &Keys, vendor_env: bool) -> bool {
        let connection = self.provider.connect(keys, vendor_env);
        let is_openai = self.provider.name == "openai";
        connection.map_or(is_openai || self.can_search(self.provider.protocol()), |it| {
            self.can_search(it.protocol(false))
        })
    }

    fn can_search(&self, protocol: Protocol) -> bool {
        match protocol {
            Protocol::Responses | Protocol::Messages | Protocol::Gemini => true,
            Protocol::ChatCompletions => self.provider.name == "openrouter",
            Protocol::Ollama => false,
        }
    }

    /// What the first request of a step can cost, if it makes as few searches as it may.
    pub fn quote(&self, request: &Request) -> Quote {
        let thread = Thread::new(request);
        let mut size = size_of_setup(request) + size_of(&thread.entries) + size_of(&thread.closing);
        // A history that is larger than the context is never sent whole.
        if thread.has_past()
            && let Some(window) = self.window().filter(|it| size.likely > *it)
        {
            size.most = Some(window);
        }
        // A search that has no bound is refused under any limit, in words that say so.
        let can_search = has_web_search(request) && self.provider.protocol().limits_searches();
        let wanted = self.wanted_output(&request.agent, false);
        let (searches, output) = self.affordable(size, can_search, wanted, request.agent.max_usd);
        self.bounds(size, searches.min(1), output)
    }

    /// What one request can cost. A provider refuses what overflows the model's context, which so
    /// bounds any input that its bytes do not: media, and what a search finds. The model reads all
    /// again after each search.
    fn bounds(&self, input: Size, searches: u64, output: u32) -> Quote {
        let window = || self.window().unwrap_or(LARGEST_WINDOW);
        let again = if searches > 0 { window().saturating_mul(searches) } else { 0 };
        let tokens = input.most.unwrap_or_else(window).saturating_add(again);
        self.tariff.quote(tokens, input.has_audio, output, searches)
    }

    /// The searches and the output limit that the dollars `left` of an agent's own limit pay for.
    /// The searches go first, down to one.
    pub(super) fn affordable(
        &self,
        input: Size,
        web_search: bool,
        limit: u32,
        left: Option<Usd>,
    ) -> (u64, u32) {
        let most = if web_search { SEARCHES } else { 0 };
        let Some(left) = left else { return (most, limit) };
        let fits = |searches, output| self.bounds(input, searches, output).max_usd <= Some(left);
        let searches = (2..=most).rfind(|&searches| fits(searches, limit)).unwrap_or(most.min(1));
        let bits = (0..u32::BITS).rev().map(|bit| 1 << bit);
        let output = bits.fold(0, |output, bit| {
            if output | bit <= limit && fits(searches, output | bit) {
                output | bit
            } else {
                output
            }
        });
        (searches, output)
    }
}

impl Conversation<'_> {
    /// Refuses a web search that the provider lacks, or that could pass a limit.
    pub(super) fn check_web_search(&self) -> Result<()> {
        let Self { model, protocol, request, ctx, .. } = *self;
        if !has_web_search(request) {
            return Ok(());
        }
        let name = &model.full_name;
        if !model.can_search(protocol) {
            return Err(invalid(format_args!(
                "{name} has no web search of its own: use a model of openai, anthropic, gemini or \
                 openrouter, or give the agent a search tool in place of `{WEB_SEARCH}`"
            )));
        }
        let (kind, limit) = match request.agent.max_usd {
            _ if protocol.limits_searches() => return Ok(()),
            Some(_) => (ErrorKind::Invalid, "the agent's dollar limit"),
            None if ctx.has_dollar_cap() => (ErrorKind::Budget, "the dollar cap"),
            None if ctx.has_token_cap() => (ErrorKind::Budget, "the token cap"),
            None => return Ok(()),
        };
        let message = format_args!(
            "{limit} cannot be kept, because {name} takes no limit on its web searches; use a \
             model of openai, anthropic or openrouter, give the agent a search tool in place of \
             `{WEB_SEARCH}`, or do without {limit}"
        );
        Err(Error::new(kind, message))
    }

    /// Reserves the run's budget for a request, which makes fewer searches if that lets it fit.
    pub(super) async fn reserve(&self, input: Size, query: &mut Query<'_>) -> Result<()> {
        loop {
            let quote = self.model.bounds(input, query.searches, query.max_tokens);
            match self.ctx.reserve_again(quote, Some(&self.model.full_name)).await {
                Err(error) if error.kind() == ErrorKind::Budget && query.searches > 1 => {
                    query.searches -= 1;
                }
                reserved => return reserved,
            }
        }
    }

    /// The agent's dollar limit has no room for a request. Fails if that is because of a whole
    /// context in its bound, which nobody would guess from what the step has spent.
    pub(super) fn explain_dollar_limit(&self, input: Size, query: &Query<'_>) -> Result<()> {
        let cause = match input.most {
            _ if query.searches > 0 => "a web search",
            None => "a PDF, audio or video",
            Some(_) => return Ok(()),
        };
        let most = self.model.bounds(input, query.searches, 1).max_usd.unwrap_or_default();
        let message = format_args!(
            "the agent's dollar limit has no room for a request that could cost {most}, as {cause} \
             can fill the context of {}; raise `max_usd`, or use a model with a smaller context",
            self.model.full_name
        );
        Err(Error::new(ErrorKind::Truncated, message).permanent())
    }
}
