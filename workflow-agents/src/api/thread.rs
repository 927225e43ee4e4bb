//! A conversation so far, for any model: the history, the goal, and the turns since.
//!
//! A live turn, a replayed one and one from an earlier step all change it in the same way. That is
//! why a [`Summary`] can say what it replaces by a mere count.

use super::{
    attachment,
    protocol::Part,
    size::{PREAMBLE, Size, json_bytes},
    turn::{Call, Record, Summary, Written, split_reasoning},
};
use crate::{keys::Keys, tools::Output};
use serde::Deserialize;
use serde_json::Value;
use std::{borrow::Cow, fmt::Write};
use workflow_runtime::{Attachment, Message, Request, Role};

/// The role of a summary in a transcript.
pub(super) const SUMMARY: &str = "summary";

#[derive(Default)]
pub(super) struct Thread<'a> {
    pub entries: Vec<Entry<'a>>,
    /// Where the latest message of the user is. No summary replaces it.
    pub goal: usize,
    /// What follows the entries in this execution alone: a repair, or the request to conclude.
    pub closing: Vec<Entry<'a>>,
    /// See [`Summary::read`].
    pub read: usize,
    /// The turns since the goal, those that a summary has replaced included.
    pub turns: u32,
}

pub(super) struct Entry<'a> {
    pub said: Said<'a>,
    pub size: Size,
}

pub(super) enum Said<'a> {
    User(Cow<'a, str>, &'a [Attachment]),
    /// An answer of which only the text is known.
    Assistant(&'a str),
    Round(Round),
    Summary(String),
}

/// A turn with the result of each of its calls. They are one entry, so nothing can part them.
pub(super) struct Round {
    pub written: Written,
    pub calls: Vec<Call>,
    pub results: Vec<Output>,
}

impl Round {
    pub fn answered(&self) -> impl Iterator<Item = (&Call, &str)> {
        self.calls.iter().zip(self.results.iter().map(|result| result.text.as_str()))
    }

    pub fn images(&self) -> impl Iterator<Item = &Attachment> {
        self.results.iter().flat_map(|result| &result.images)
    }

    /// What the results add to the turn.
    pub fn size_of_results(&self) -> Size {
        let texts = self.results.iter().map(|it| Size::text(it.text.len()));
        let framed = texts.map(|text| text + Size::allowance(PREAMBLE));
        framed.chain(self.images().map(Size::attachment)).sum()
    }

    /// The round as prose, for a model that cannot be sent its items.
    pub fn in_words(&self) -> String {
        let (text, mut words) = (self.text(), String::new());
        if !text.is_empty() {
            words = format!("You said: {text}\n\n");
        }
        for (Call { name, arguments, .. }, result) in self.answered() {
            _ = write!(
                words,
                "You called the tool {name} with {arguments}. It gave:\n{result}\n\n"
            );
        }
        words.truncate(words.trim_end().len());
        words
    }

    fn text(&self) -> String {
        let text = self.written.protocol.text(&self.written.items);
        let answer = split_reasoning(&text).map(|(_, answer)| answer.unwrap_or_default());
        answer.unwrap_or(&text).trim().to_owned()
    }
}

impl<'a> Entry<'a> {
    pub fn new(said: Said<'a>) -> Self {
        let size = match &said {
            Said::User(text, attachments) => {
                Size::text(text.len()) + attachments.iter().map(Size::attachment).sum()
            }
            Said::Assistant(text) => Size::text(text.len()),
            Said::Summary(text) => Size::text(text.len()),
            Said::Round(round) => {
                // Signatures and encrypted reasoning have many more bytes than tokens.
                let calls = round.calls.iter().map(|it| it.name.len() + json_bytes(&it.arguments));
                let likely = Size::text(round.text().len() + calls.sum::<usize>()).likely;
                let items = Size::text(json_bytes(&round.written.items));
                Size { likely, ..items } + round.size_of_results()
            }
        };
        Self { said, size }
    }

    pub fn note(text: impl Into<Cow<'a, str>>) -> Self {
        Self::new(Said::User(text.into(), &[]))
    }

    /// Its estimated tokens.
    pub fn weight(&self) -> u64 {
        self.size.likely.max(1)
    }

    /// The entry as prose, for a summary to be made of.
    pub fn in_words(&self) -> String {
        match &self.said {
            Said::User(text, attachments) => {
                let files = attachments.iter().map(|it| match attachment::part(it) {
                    Part::Text(text) => text.into_owned() + "\n",
                    Part::Media(media) => format!("[{}]\n", media.name),
                });
                format!("The user said: {}{text}", String::from_iter(files))
            }
            Said::Assistant(text) => format!("You said: {text}"),
            Said::Round(round) => round.in_words(),
            Said::Summary(text) => text.clone(),
        }
    }
}

impl<'a> Thread<'a> {
    /// The conversation before the step's first turn, or before a repair.
    pub fn new(request: &'a Request) -> Self {
        let mut thread = Self::default();
        // A repair has only the transcript of the work that led to the faulty answer.
        let lines = request.repairs.first().map_or(&[][..], |it| &it.reply.transcript);
        let summary = lines.iter().rposition(|line| line["role"] == SUMMARY);
        if summary.is_none() {
            for message in &request.history {
                thread.add_earlier(message);
            }
        }
        thread.add_goal(&request.goal, &request.attachments);
        thread.entries.extend(lines[summary.unwrap_or(0)..].iter().filter_map(finding));
        for repair in &request.repairs {
            thread.closing.push(Entry::new(Said::Assistant(&repair.reply.text)));
            thread.closing.push(Entry::note(repair.message.as_str()));
        }
        thread
    }

    /// One message, and nothing else.
    pub fn of(text: String) -> Self {
        Self { entries: vec![Entry::note(text)], ..Self::default() }
    }

    pub fn add_round(&mut self, round: Round) {
        self.entries.push(Entry::new(Said::Round(round)));
        self.turns += 1;
    }

    pub fn add_summary(&mut self, Summary { text, keep, read }: Summary) {
        if let Some(at) = self.entries.iter().position(|it| matches!(it.said, Said::Summary(_))) {
            self.entries.remove(at);
            self.goal -= usize::from(at < self.goal);
        }
        let cut = self.entries.len().saturating_sub(keep);
        let goal = self.entries.drain(..cut).nth(self.goal);
        self.goal = if goal.is_some() { 0 } else { self.goal - cut + 1 };
        self.entries.splice(..0, goal.into_iter().chain([Entry::new(Said::Summary(text))]));
        self.read = read;
        for entry in &mut self.entries {
            if let Said::Round(round) = &mut entry.said {
                round.written.tokens = None;
            }
        }
    }

    /// A workflow that is a tool has its result recorded as it is, like any step.
    pub fn mask_results(&mut self, keys: &Keys) {
        for entry in &mut self.entries {
            if let Said::Round(round) = &mut entry.said {
                round.results.iter_mut().for_each(|result| keys.mask(&mut result.text));
            }
        }
    }

    pub fn rounds(&self) -> impl Iterator<Item = &Round> {
        self.entries.iter().filter_map(|entry| match &entry.said {
            Said::Round(round) => Some(round),
            _ => None,
        })
    }

    pub fn summary(&self) -> Option<&str> {
        self.entries.iter().find_map(|entry| match &entry.said {
            Said::Summary(text) => Some(text.as_str()),
            _ => None,
        })
    }

    /// The entries that a summary can replace, with their places.
    pub fn past(&self) -> impl Iterator<Item = (usize, &Entry<'a>)> {
        let entries = self.entries.iter().enumerate();
        entries.filter(|(at, it)| *at != self.goal && !matches!(it.said, Said::Summary(_)))
    }

    pub fn ends_with(&self, note: &str) -> bool {
        matches!(self.entries.last(), Some(Entry { said: Said::User(text, _), .. }) if text == note)
    }

    pub fn has_past(&self) -> bool {
        self.past().next().is_some()
    }

    /// The size of what no summary replaces.
    pub fn fixed_size(&self) -> Size {
        self.entries.get(self.goal).into_iter().chain(&self.closing).map(|it| it.size).sum()
    }

    /// The estimated tokens of all the rest.
    pub fn weight(&self) -> u64 {
        let others = self.entries.iter().enumerate().filter(|(at, _)| *at != self.goal);
        others.map(|(_, entry)| entry.weight()).sum()
    }

    fn add_goal(&mut self, text: &'a str, attachments: &'a [Attachment]) {
        (self.goal, self.read, self.turns) = (self.entries.len(), 0, 0);
        self.entries.push(Entry::new(Said::User(text.into(), attachments)));
    }

    fn add_earlier(&mut self, message: &'a Message) {
        if message.role == Role::User {
            return self.add_goal(&message.content, &message.attachments);
        }
        // Several providers refuse a conversation that the model begins.
        if self.entries.is_empty() {
            self.add_goal("(The conversation begins.)", &[]);
        }
        let mut values = message.turns.iter();
        while let Some(value) = values.next() {
            match Record::deserialize(value) {
                Ok(Record::Turn(written)) => {
                    let calls = written.protocol.calls(&written.items);
                    let result = |_| Output::of(values.next().cloned().unwrap_or_default());
                    let results = calls.iter().map(result).collect();
                    self.add_round(Round { written, calls, results });
                }
                Ok(Record::Summary(summary)) => self.add_summary(summary),
                Ok(Record::Note(text)) => self.entries.push(Entry::note(text)),
                // Another executor has recorded it. Its answer must do.
                Err(_) => {}
            }
        }
        self.entries.push(Entry::new(Said::Assistant(&message.content)));
        // Providers take a file only from the user.
        if !message.attachments.is_empty() {
            let note = "Those files came with your message.".into();
            self.entries.push(Entry::new(Said::User(note, &message.attachments)));
        }
    }
}

/// What a line of a transcript tells of the work so far.
fn finding(line: &Value) -> Option<Entry<'_>> {
    let [role, name, text] = ["role", "name", "text"].map(|it| line[it].as_str().unwrap_or(""));
    match role {
        SUMMARY => Some(Entry::new(Said::Summary(text.into()))),
        "call" => Some(Entry::note(format!("You called the tool {name} with {text}."))),
        "tool" => Some(Entry::note(format!("A call gave:\n{}", Output::of(text.into()).text))),
        _ => None,
    }
}
