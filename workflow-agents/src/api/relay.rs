//! Passes an answer's text on to the run's readers as it arrives, without reasoning or keys.

use super::turn::{END_OF_THOUGHT, THINK, split_reasoning};
use crate::keys::Keys;
use std::sync::Arc;
use workflow_runtime::StepCtx;

pub(super) struct Relay {
    ctx: StepCtx,
    keys: Arc<Keys>,
    filter: Filter,
    /// The end of the text so far, if a key may begin there.
    held: String,
    has_sent: bool,
}

impl Relay {
    /// A model that `begins_in_thought` has a chat template that writes the opening tag for it.
    pub fn new(ctx: StepCtx, keys: Arc<Keys>, begins_in_thought: bool) -> Self {
        let phase = if begins_in_thought { Phase::Thought } else { Phase::Start };
        let filter = Filter { phase, passed: 0, searched: Some(0) };
        Self { ctx, keys, filter, held: String::new(), has_sent: false }
    }

    /// Takes the whole text so far. The runtime sends what is still held back at the end.
    pub fn update(&mut self, text: &str) {
        let (was_thought, new) = self.filter.advance(text);
        if was_thought {
            self.void();
        }
        if new.is_empty() {
            return;
        }
        self.held += new;
        self.keys.mask(&mut self.held);
        let safe = self.held.len() - self.keys.possible_start(&self.held);
        if safe > 0 {
            self.ctx.stream(&self.held[..safe]);
            self.held.drain(..safe);
            self.has_sent = true;
        }
    }

    /// What has been sent is not the answer.
    pub fn void(&mut self) {
        self.held.clear();
        if std::mem::take(&mut self.has_sent) {
            self.ctx.reset_stream();
        }
    }
}

/// Tells the answer from the reasoning in a growing text. It looks at each byte about once.
struct Filter {
    phase: Phase,
    /// The bytes that have been given out or skipped.
    passed: usize,
    /// The bytes that have no closing tag, until the first one is found.
    searched: Option<usize>,
}

#[derive(PartialEq)]
enum Phase {
    /// It may yet begin with the opening tag.
    Start,
    Thought,
    /// The white space after a thought.
    Gap,
    Answer,
}

impl Filter {
    /// Gives whether the text so far has turned out to be reasoning, and the new part of the answer.
    fn advance<'t>(&mut self, text: &'t str) -> (bool, &'t str) {
        if self.phase == Phase::Start {
            let start = text[self.passed..].trim_start();
            self.passed = text.len() - start.len();
            if start.starts_with(THINK) {
                self.phase = Phase::Thought;
            } else if !THINK.starts_with(start) {
                (self.phase, self.passed) = (Phase::Answer, 0);
            }
        }
        let mut was_thought = false;
        if let Some(searched) = self.searched {
            if text[searched..].contains(END_OF_THOUGHT) {
                self.searched = None;
                if let Some((_, Some(answer))) = split_reasoning(text) {
                    (self.phase, self.passed) = (Phase::Gap, text.len() - answer.len());
                    was_thought = true;
                }
            } else {
                let unsure = text.len().saturating_sub(END_OF_THOUGHT.len());
                self.searched = Some(text.floor_char_boundary(unsure));
            }
        }
        if self.phase == Phase::Gap {
            self.passed = text.len() - text[self.passed..].trim_start().len();
            if self.passed < text.len() {
                self.phase = Phase::Answer;
            }
        }
        if self.phase != Phase::Answer {
            return (was_thought, "");
        }
        (was_thought, &text[std::mem::replace(&mut self.passed, text.len())..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is given out of a text that arrives in pieces of this many bytes, with `|` for a reset.
    fn given(text: &str, piece: usize, phase: Phase) -> String {
        let (mut filter, mut given) =
            (Filter { phase, passed: 0, searched: Some(0) }, String::new());
        for end in (0..text.len() + piece).step_by(piece) {
            let (was_thought, new) = filter.advance(&text[..text.floor_char_boundary(end)]);
            given.extend([if was_thought && !given.is_empty() { "|" } else { "" }, new]);
        }
        given
    }

    #[test]
    fn only_the_answer_is_given_out_wherever_the_text_is_cut() {
        for piece in 1..12 {
            for (text, answer) in [
                (" <b>안녕</b>", " <b>안녕</b>"),
                ("\n<think>음, no.</think>\n\n Yes. </think>", "Yes. </think>"),
                ("<think>It never ends", ""),
                ("It ends with `</think>`.", "It ends with `</think>`."),
            ] {
                assert_eq!(given(text, piece, Phase::Start), answer);
            }
            let untagged = "I had better not.\n</think>\nYes.";
            assert!(given(untagged, piece, Phase::Start).ends_with("|Yes."));
            assert_eq!(given(untagged, piece, Phase::Thought), "Yes.");
        }
    }
}
