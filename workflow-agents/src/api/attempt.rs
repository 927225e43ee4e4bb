//! One streamed request to a model, and its bill.

use super::{
    Conversation,
    fault::{Cause, Fault},
    protocol::{Query, Reading},
    relay::Relay,
    size::BYTES_PER_TOKEN,
    span,
    stream::Stream,
    turn::{THINK, Turn},
};
use parking_lot::Mutex;
use reqwest::{Method, Request, header::HeaderMap};
use std::{mem, sync::Arc, sync::atomic::Ordering::Relaxed};
use tokio_util::{bytes::Bytes, task::AbortOnDropHandle};
use tracing::Span;
use workflow_runtime::{StopReason, Usage};

/// A turn, with what the provider said of it.
pub(super) struct Answer {
    pub turn: Turn,
    pub stop: StopReason,
    /// Whether the model wants its turn back, to go on with it.
    pub is_paused: bool,
    pub model: Option<String>,
    pub usage: Usage,
    /// Whether the usage is the provider's count, and not an estimate.
    pub counted: bool,
    /// Whether the model searched the web, so that the usage counts its input several times.
    pub has_searched: bool,
}

/// One request. It is charged when dropped, so a step that is stopped or times out still counts.
pub(super) struct Attempt<'a> {
    conversation: &'a Conversation<'a>,
    query: &'a Query<'a>,
    /// An estimate of the input's tokens.
    input: u64,
    reading: Arc<Mutex<Reading>>,
    /// Whether the provider may have worked on it without sending a frame.
    may_have_run: bool,
    complete: bool,
    span: Span,
}

impl<'a> Attempt<'a> {
    pub fn new(conversation: &'a Conversation<'a>, query: &'a Query<'a>, input: u64) -> Self {
        let (reading, span) = (Arc::default(), span::begin(conversation, query));
        Self { conversation, query, input, reading, may_have_run: false, complete: false, span }
    }

    /// Has the run's readers get the text as it arrives.
    pub fn relay(&self) {
        let Conversation { ctx, keys, model, .. } = *self.conversation;
        let relay = Relay::new(ctx.clone(), keys.clone(), model.begins_in_thought.load(Relaxed));
        self.reading.lock().relay = Some(relay);
    }

    pub async fn send(&mut self, headers: HeaderMap, body: Bytes) -> Result<Answer, Fault> {
        let answer = self.stream(headers, body).await.and_then(|()| self.answer());
        span::ended(&self.span, &answer);
        answer.map_err(|fault| {
            if let Some(relay) = &mut self.reading.lock().relay {
                relay.void();
            }
            self.may_have_run =
                matches!(fault.cause, Cause::Broken | Cause::Silence | Cause::Malformed);
            fault.masked(|text| self.conversation.keys.redact(text))
        })
    }

    pub fn is_billed(&self) -> bool {
        self.may_have_run || self.reading.lock().frames > 0
    }

    /// Whether an answer began and did not end, so that its usage is only an estimate.
    pub fn was_cut_short(&self) -> bool {
        !self.complete && self.reading.lock().received > 0
    }

    /// Reads the stream on a task of its own. All branches of a run share one task, which would
    /// otherwise parse every stream on one core, and read none while the workflow computes.
    async fn stream(&self, headers: HeaderMap, body: Bytes) -> Result<(), Fault> {
        let Conversation { connection, protocol, policy, .. } = *self.conversation;
        let mut request = Request::new(Method::POST, connection.url(protocol, self.query.model));
        *request.headers_mut() = headers;
        *request.body_mut() = Some(body.into());
        let stream = Stream {
            client: connection.client.clone(),
            protocol,
            reader: protocol.reader(self.query.max_tokens),
            idle_timeout: policy.idle_timeout,
        };
        let reading = self.reading.clone();
        let task = tokio::spawn(async move { stream.read(request, &reading).await });
        let read = AbortOnDropHandle::new(task).await;
        read.map_err(|error| Fault::new(Cause::Final, error.to_string()))?
    }

    fn answer(&mut self) -> Result<Answer, Fault> {
        let mut reading = self.reading.lock();
        let ended_early = || Fault::new(Cause::Broken, "the stream ended before the answer did");
        let stop = reading.stop.take().ok_or_else(ended_early)?;
        self.complete = true;
        let (stop, mut turn) = (stop?, mem::take(&mut reading.turn));
        let Conversation { model, keys, .. } = self.conversation;
        let (whole, has_tag) = (turn.text.len(), turn.text.trim_start().starts_with(THINK));
        if !turn.separate_reasoning() && stop == StopReason::Completed && turn.calls.is_empty() {
            return Err(Fault::new(Cause::Malformed, "the model stopped inside `<think>`"));
        }
        if whole > 0 && stop == StopReason::Completed {
            model.begins_in_thought.store(!has_tag && turn.text.len() < whole, Relaxed);
        }
        turn.mask(keys);
        Ok(Answer {
            turn,
            stop,
            is_paused: reading.is_paused,
            model: reading.model.take().map(|name| keys.redact(name)),
            usage: self.usage(&reading),
            counted: reading.usage.is_some(),
            has_searched: reading.bill.searches > 0,
        })
    }

    /// What the provider reported, with an estimate of whatever it did not get to report.
    fn usage(&self, reading: &Reading) -> Usage {
        let written = reading.received.div_ceil(BYTES_PER_TOKEN).max(reading.frames);
        let written = written.min(self.query.max_tokens.into());
        match reading.usage {
            Some(usage) if self.complete => usage,
            Some(usage) => {
                Usage { output: usage.output.max(written.saturating_sub(usage.reasoning)), ..usage }
            }
            None => Usage::new(self.input, written),
        }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        // The reading task may still be running on another thread.
        self.reading.lock().relay = None;
        if self.is_billed() {
            let reading = self.reading.lock();
            let usage = self.usage(&reading);
            let cost = self.conversation.model.tariff.cost(usage, reading.bill);
            span::charged(&self.span, usage);
            self.conversation.ctx.charge(usage, cost);
        }
    }
}
