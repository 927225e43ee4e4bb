//! `show --follow`: what a run's agents write, read from the store as it arrives there.

use super::closing::paint;
use crate::exit::{Failure, Outcome};
use crate::text::{harmless, line};
use crate::tree::agent_around;
use crate::{output, transcript};
use console::style;
use foldhash::HashMap;
use futures_util::StreamExt;
use serde_json::{Value, json};
use std::{collections::VecDeque, mem, sync::Arc};
use workflow_runtime::{Event, Key, Runner};

/// The most events that are printed in one write.
const BATCH: usize = 256;

/// Prints until the run has no owner, or nobody reads. Gives false if it has come to the end and
/// met nothing under `key`.
pub(super) async fn follow(
    runner: &Runner,
    id: &str,
    key: Option<&str>,
    after: u64,
    as_json: bool,
) -> Outcome<bool> {
    let (mut batches, mut voices) =
        (runner.events(id, after).ready_chunks(BATCH), Voices::default());
    let mut is_found = false;
    while let Some(batch) = batches.next().await {
        let mut text = String::new();
        for event in batch {
            let (cursor, event) = event?;
            match key.zip(key_of(&event)) {
                Some((wanted, key)) if !Key::new(key).is_under(wanted) => continue,
                under => is_found |= under.is_some(),
            }
            if as_json {
                let json = serde_json::to_value(&event).map_err(Failure::failed)?;
                text += &output::json_line(&json!({ "cursor": cursor, "data": json }).to_string());
                continue;
            }
            // An executor need not stream, and then its answer is only in the outcome.
            if let Event::StepFinished(report) = &event
                && report.attempts > 0
                && !voices.is_speaking(&report.step.key)
                && let Some(answer) = runner.step_output(id, cursor).await?
            {
                let answer = answer.as_str().map_or_else(|| answer.to_string(), Into::into);
                voices.voice(&report.step.key).say(&answer);
            }
            voices.hear(event);
        }
        if !output::print_part(&(text + &voices.take()))? {
            return Ok(true);
        }
    }
    voices.cut_off();
    output::print(&voices.take())?;
    output::note(format_args!(
        "{} {}",
        line(id, 256),
        paint(runner.status(id).await?.state).for_stderr()
    ));
    Ok(is_found)
}

fn key_of(event: &Event) -> Option<&str> {
    match event {
        Event::StepStarted { step, .. } | Event::ToolStarted { step, .. } => Some(&step.key),
        Event::StepFinished(report) | Event::ToolFinished(report) => Some(&report.step.key),
        Event::Asked(question) => Some(&question.key),
        Event::Log { key, .. }
        | Event::FanOut { key, .. }
        | Event::Turn { key, .. }
        | Event::Continued { key, .. }
        | Event::Delta { key, .. }
        | Event::Reset { key }
        | Event::Emitted { key, .. }
        | Event::Decided { key, .. }
        | Event::Moved { key, .. } => Some(key),
        _ => None,
    }
}

/// Agents that write at the same time are printed one after the other: the first as it writes, and
/// the next once that one has come to a pause.
#[derive(Default)]
struct Voices {
    labels: HashMap<Arc<str>, Arc<str>>,
    voices: HashMap<Arc<str>, Voice>,
    /// Their keys, in the order that they are printed.
    queue: VecDeque<Arc<str>>,
    /// Whose heading was printed last.
    last: Option<Arc<str>>,
}

#[derive(Default)]
struct Voice {
    label: Option<Arc<str>>,
    /// The text that it is in the middle of, and how much of that has gone to `unprinted`.
    text: String,
    taken: usize,
    unprinted: String,
}

impl Voices {
    fn hear(&mut self, event: Event) {
        match event {
            Event::Began { .. } => self.cut_off(),
            Event::StepStarted { step, .. } => _ = self.labels.insert(step.key, step.label),
            Event::Delta { key, text } => self.voice(&key).say(&text),
            Event::Reset { key } => self.voices.get_mut(&key).into_iter().for_each(Voice::cut_off),
            Event::Turn { key, transcript, .. } => self.voice(&key).end_turn(&transcript),
            Event::Asked(question) => {
                let key = agent_around(&question.key).unwrap_or(&question.key).into();
                self.voice(&key).note(&format!(
                    "? {} {}",
                    question.key,
                    crate::text::waits(&question.kind)
                ));
            }
            Event::ToolFinished(call) => {
                if let Some((agent, error)) = agent_around(&call.step.key).zip(call.error) {
                    self.voice(&agent.into()).note(&format!("✗ {}: {error}", call.step.key));
                }
            }
            Event::StepFinished(report) => {
                match &report.error {
                    Some(error) => self.voice(&report.step.key).note(&format!("✗ {error}")),
                    None => {
                        self.voices.get_mut(&report.step.key).into_iter().for_each(Voice::pause)
                    }
                }
                self.labels.remove(&report.step.key);
            }
            _ => {}
        }
    }

    fn is_speaking(&self, key: &str) -> bool {
        self.voices.get(key).is_some_and(|voice| !voice.text.is_empty())
    }

    fn voice(&mut self, key: &Arc<str>) -> &mut Voice {
        self.voices.entry(key.clone()).or_insert_with(|| {
            self.queue.push_back(key.clone());
            Voice { label: self.labels.get(key).cloned(), ..Voice::default() }
        })
    }

    fn cut_off(&mut self) {
        self.voices.values_mut().for_each(Voice::cut_off);
    }

    /// What can be printed now.
    fn take(&mut self) -> String {
        let mut text = String::new();
        while let Some(key) = self.queue.front()
            && let Some(voice) = self.voices.get_mut(key)
        {
            if !voice.unprinted.is_empty() && self.last.replace(key.clone()).as_ref() != Some(key) {
                let label = line(voice.label.as_deref().unwrap_or_default(), 80);
                let heading = format!("{} {label}", line(key, 999));
                text += &format!("{}\n", style(heading.trim_end()).bold());
            }
            text += &mem::take(&mut voice.unprinted);
            if !voice.text.is_empty() {
                break;
            }
            self.voices.remove(key);
            self.queue.pop_front();
        }
        text
    }
}

impl Voice {
    fn say(&mut self, more: &str) {
        self.text += more;
        // The line feed of a Windows line break may come with the next piece.
        self.take_up_to(self.text.len() - usize::from(self.text.ends_with('\r')));
    }

    /// Behind a bar, so that no text can pass for a heading or a note.
    fn take_up_to(&mut self, end: usize) {
        let mut begins_line = self.taken == 0 || self.text[..self.taken].ends_with('\n');
        for part in harmless(&self.text[self.taken..end]).split_inclusive('\n') {
            self.unprinted.extend([if begins_line { "│ " } else { "" }, part]);
            begins_line = true;
        }
        self.taken = end;
    }

    fn pause(&mut self) {
        self.take_up_to(self.text.len());
        if !self.text.is_empty() && !self.text.ends_with('\n') {
            self.unprinted.push('\n');
        }
        (self.text, self.taken) = (String::new(), 0);
    }

    fn note(&mut self, note: &str) {
        self.pause();
        self.unprinted.extend([&line(note, 400), "\n"]);
    }

    /// What is printed cannot be taken back.
    fn cut_off(&mut self) {
        if !self.text.is_empty() {
            self.note("! cut off; this is not its answer");
        }
    }

    /// A turn has all its text, of which the last pieces, or all, were never streamed.
    fn end_turn(&mut self, lines: &[Value]) {
        let mut streamed = self.text.clone();
        for line in lines {
            match transcript::parts(line) {
                Some(("assistant", text)) => match streamed.find(text) {
                    Some(at) => _ = streamed.drain(..at + text.len()),
                    None => {
                        let rest = text.strip_prefix(mem::take(&mut streamed).trim_start());
                        if rest.is_none_or(|rest| rest.len() == text.len()) {
                            self.pause();
                        }
                        self.say(rest.unwrap_or(text));
                    }
                },
                Some(("call", _)) => self.note(&format!("> {}", transcript::call(line))),
                _ => {}
            }
        }
        self.pause();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delta(key: &str, text: &str) -> Event {
        Event::Delta { key: key.into(), text: text.into() }
    }

    fn turn(key: &str, lines: Value) -> Event {
        let (usage, transcript) = (Default::default(), serde_json::from_value(lines).unwrap());
        Event::Turn { key: key.into(), turn: 1, usage, cost: None, directory: None, transcript }
    }

    fn printed(voices: &mut Voices, events: impl IntoIterator<Item = Event>) -> String {
        events.into_iter().for_each(|event| voices.hear(event));
        console::strip_ansi_codes(&voices.take()).into()
    }

    #[test]
    fn agents_that_write_together_are_printed_apart() {
        let voices = &mut Voices::default();
        let pieces = [delta("a", "Let me\r"), delta("b", "Sure"), delta("a", "\nlo")];
        assert_eq!(printed(voices, pieces), "a\n│ Let me\n│ lo");
        let lines = json!([
            { "role": "assistant", "text": "Let me\r\nlook." },
            { "role": "call", "name": "read", "text": "{}" },
        ]);
        let events = [turn("a", lines), Event::Reset { key: "a".into() }];
        assert_eq!(printed(voices, events), "ok.\n> read {}\nb\n│ Sure");
        let events = [Event::Reset { key: "b".into() }, delta("b", "No")];
        assert_eq!(printed(voices, events), "\n! cut off; this is not its answer\n│ No");
    }

    #[test]
    fn fuzz_text_stays_behind_its_bar_wherever_it_is_cut() {
        workflow_fuzz::text(500, &["a\r\n\n> b\u{1b}[2J\r\u{9b}é"], |text| {
            let (mut whole, mut pieces) = (Voice::default(), Voice::default());
            whole.say(text);
            text.chars().for_each(|c| pieces.say(c.encode_utf8(&mut [0; 4])));
            whole.pause();
            pieces.pause();
            assert_eq!(whole.unprinted, pieces.unprinted);
            assert_eq!(harmless(&whole.unprinted), whole.unprinted);
            assert!(whole.unprinted.lines().all(|line| line.starts_with("│ ")));
        });
    }
}
