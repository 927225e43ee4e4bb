//! Turns a conversation into the messages for one model.

use super::{
    attachment,
    protocol::{Body, Message, Part, Query},
    size::{PREAMBLE, Size},
    thread::{Entry, Round, Said, Thread},
};
use crate::Protocol;
use serde_json::Value;
use tokio_util::bytes::Bytes;

const BEFORE_SUMMARY: &str = "The conversation grew too long, so your notes on it stand here in \
    place of its earlier part. Go on from them, and do not repeat what they say is done.";

/// The messages of a thread as one model gets them.
pub(super) struct View<'a> {
    protocol: Protocol,
    /// The model whose turns go back as they arrived. All others are told in words, since they are
    /// signed for their own models.
    author: Option<&'a str>,
    /// The entries before this one are told in words all the same.
    words_until: usize,
    /// The first entry whose tools' images are shown.
    images_from: usize,
    /// The first entry that came of this prompt.
    live_from: usize,
    body: Body,
}

impl<'a> View<'a> {
    pub fn new(protocol: Protocol, author: Option<&'a str>, thread: &Thread<'_>) -> Self {
        let (live_from, body) = (thread.entries.len(), Body::default());
        Self { protocol, author, words_until: 0, images_from: 0, live_from, body }
    }

    /// The thread has changed otherwise than by growing.
    pub fn restart(&mut self, thread: &Thread<'_>) {
        *self = Self::new(self.protocol, self.author, thread);
    }

    /// The instructions have changed, which some protocols have among their messages.
    pub fn rewrite(&mut self) {
        self.body = Body::default();
    }

    /// The size of the next request, with its `setup`. The provider's latest count is much tighter than ours.
    pub fn size(&self, thread: &Thread<'_>, setup: Size) -> Size {
        let counted = thread.entries.iter().enumerate().rev().find_map(|(at, entry)| {
            let round = self.own(at, entry)?;
            Some((at, round, round.written.tokens?))
        });
        let Some((at, round, tokens)) = counted else {
            return setup + size_of(&thread.entries) + size_of(&thread.closing);
        };
        let has_audio = thread.entries.iter().any(|entry| entry.size.has_audio);
        let known = Size { likely: tokens, most: Some(tokens), has_audio };
        let size = known + round.size_of_results() + size_of(&thread.entries[at + 1..]);
        if at >= self.live_from {
            return size + Size::allowance(PREAMBLE);
        }
        // The agent may have been edited since that count.
        size + Size { likely: 0, ..setup + thread.fixed_size() }
    }

    /// Whether nothing has been left out, so that the provider's count holds for a later execution.
    pub fn is_whole(&self) -> bool {
        self.images_from == 0 && self.words_until == 0
    }

    /// Leaves out the images of the results so far. Says whether there were any.
    pub fn drop_images(&mut self, thread: &Thread<'_>) -> bool {
        let has_images = |entry: &Entry<'_>| matches!(&entry.said, Said::Round(it) if it.images().next().is_some());
        if !thread.entries[self.images_from..].iter().any(has_images) {
            return false;
        }
        (self.body, self.images_from) = (Body::default(), thread.entries.len());
        true
    }

    /// Tells the model's own turns so far in words too. Says whether there were any.
    pub fn drop_signed(&mut self, thread: &Thread<'_>) -> bool {
        if !thread.entries.iter().enumerate().any(|(at, entry)| self.own(at, entry).is_some()) {
            return false;
        }
        (self.body, self.words_until) = (Body::default(), thread.entries.len());
        true
    }

    /// The body of a request. `adjust` may change its fields, the messages apart.
    pub fn body(
        &mut self,
        thread: &Thread<'_>,
        query: &Query<'_>,
        adjust: Option<impl FnOnce(&mut Value)>,
    ) -> Bytes {
        let mut body = std::mem::take(&mut self.body);
        let kept = body.rewind(self.protocol, query);
        // The latest results are marked for the cache, and what follows them may yet grow.
        let is_answered =
            |(at, entry)| self.own(at, entry).is_some_and(|it| !it.results.is_empty());
        let settled =
            thread.entries.iter().enumerate().rposition(is_answered).unwrap_or(0).max(kept);
        let entries = || thread.entries.iter().chain(&thread.closing).enumerate();
        let new = self.messages(entries().take(settled).skip(kept));
        body.keep(self.protocol, query, &new, settled);
        let last = self.messages(entries().skip(settled));
        let bytes = body.finish(self.protocol, query, &last, adjust);
        self.body = body;
        bytes
    }

    /// The round in this entry, if it goes back as it arrived.
    fn own<'e>(&self, at: usize, entry: &'e Entry<'_>) -> Option<&'e Round> {
        let Said::Round(round) = &entry.said else { return None };
        let is_own =
            self.author == Some(&round.written.model) && round.written.protocol == self.protocol;
        (is_own && at >= self.words_until).then_some(round)
    }

    /// All that the user says in a row is one message, as some chat templates demand.
    fn messages<'e, 't: 'e>(
        &self,
        entries: impl Iterator<Item = (usize, &'e Entry<'t>)>,
    ) -> Vec<Message<'e>> {
        let mut messages = Vec::new();
        let say = |messages: &mut Vec<_>, part| match messages.last_mut() {
            Some(Message::User(parts)) => parts.push(part),
            _ => messages.push(Message::User(vec![part])),
        };
        for (at, entry) in entries {
            match &entry.said {
                Said::User(text, attachments) => {
                    for attachment in *attachments {
                        say(&mut messages, attachment::part(attachment));
                    }
                    let text = if attachments.is_empty() { unless_blank(text) } else { text };
                    say(&mut messages, Part::Text(text.into()));
                }
                Said::Assistant(text) => messages.push(Message::Assistant(unless_blank(text))),
                Said::Summary(text) => {
                    say(&mut messages, Part::Text(format!("{BEFORE_SUMMARY}\n\n{text}").into()));
                }
                Said::Round(round) => {
                    match self.own(at, entry) {
                        Some(round) => messages.push(Message::Round(round)),
                        None => say(&mut messages, Part::Text(round.in_words().into())),
                    }
                    // Every protocol takes an image from the user, but not all take one in a result.
                    for image in round.images().filter(|_| at >= self.images_from) {
                        say(&mut messages, Part::Text(format!("[{}]", image.name).into()));
                        say(&mut messages, Part::Media(image));
                    }
                }
            }
        }
        messages
    }
}

/// Providers refuse a blank message.
fn unless_blank(text: &str) -> &str {
    if text.trim_start().is_empty() { "(nothing)" } else { text }
}

/// The size of entries by their bytes. A round has room for the words around it already.
pub(super) fn size_of(entries: &[Entry<'_>]) -> Size {
    let preface = |entry: &Entry<'_>| match entry.said {
        Said::Summary(_) => Size::allowance(BEFORE_SUMMARY.len() as u64),
        _ => Size::allowance(0),
    };
    entries.iter().map(|entry| entry.size + preface(entry)).sum()
}
