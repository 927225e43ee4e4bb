//! Puts a run's questions to the person at the terminal, one at a time, while the run goes on.

use super::{Progress, keyboard::Keyboard};
use crate::{hint, text};
use serde_json::Value;
use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};
use workflow_runtime::{Decision, Question, QuestionKind, Runner, Why};

/// How often the store is asked for new questions, and for decisions made elsewhere.
const POLL: Duration = Duration::from_millis(500);

pub(crate) struct Prompt {
    person: String,
    asking: Option<Asking>,
    /// Questions that were put off.
    skipped: HashSet<u64>,
    polled: Option<Instant>,
    /// Whether something has been decided that an ended attempt may not have heard.
    news: bool,
}

struct Asking {
    question: Question,
    keyboard: Keyboard,
    typed: Vec<u8>,
}

impl Prompt {
    pub fn new(person: String) -> Self {
        Self { person, asking: None, skipped: HashSet::new(), polled: None, news: false }
    }

    /// The line to type on, while something is asked.
    pub fn line(&self) -> Option<String> {
        let Asking { question, typed, .. } = self.asking.as_ref()?;
        let choices = match question.kind {
            QuestionKind::Approval { .. } => "yes, no [REASON]",
            QuestionKind::Answer { .. } => "your answer",
            QuestionKind::Message { .. } => "its value",
            QuestionKind::Rerun { why: Why::ItemChanged | Why::OtherEffect, .. } => "redo",
            QuestionKind::Rerun { .. } => "redo, keep",
            QuestionKind::InDoubt { .. } => "its result, reject [REASON], redo",
        };
        let typed = text::line(&String::from_utf8_lossy(typed), usize::MAX);
        Some(format!("{} ({choices}, or Enter for later): {typed}", text::line(&question.key, 60)))
    }

    /// Takes in what was typed and moves on to the next question. Gives true if the run is
    /// `waiting` and should be resumed.
    pub async fn tend(&mut self, runner: &Runner, id: &str, to: &Progress, waiting: bool) -> bool {
        if to.terminal.is_none() {
            return false;
        }
        if let Some((question, reply)) = self.entered() {
            self.settle(runner, &question, reply.trim(), to).await;
        }
        let idle = waiting && self.asking.is_none();
        if waiting && std::mem::take(&mut self.news) {
            return true;
        }
        if idle || self.polled.is_none_or(|polled| polled.elapsed() >= POLL) {
            self.polled = Some(Instant::now());
            self.choose(runner.questions(id).await.unwrap_or_default(), to);
        }
        waiting && std::mem::take(&mut self.news)
    }

    fn choose(&mut self, mut open: Vec<Question>, to: &Progress) {
        let now = SystemTime::now();
        for late in open.extract_if(.., |it| it.deadline.is_some_and(|deadline| deadline <= now)) {
            self.news |= self.skipped.insert(late.id);
        }
        if let Some(gone) = self.asking.take_if(|asking| !open.contains(&asking.question)) {
            to.say(&format!("  {} no longer waits", text::line(&gone.question.key, 200)));
            self.news = true;
        }
        if self.asking.is_none()
            && let Some(question) = open.into_iter().find(|it| !self.skipped.contains(&it.id))
            && let Some(keyboard) = Keyboard::take()
        {
            to.say(&hint::describe(&question));
            self.asking = Some(Asking { question, keyboard, typed: Vec::new() });
        }
    }

    /// The question and the reply, once Enter is pressed.
    fn entered(&mut self) -> Option<(Question, String)> {
        let asking = self.asking.as_mut()?;
        let Some(keys) = asking.keyboard.read() else {
            self.asking = None;
            return None;
        };
        for key in keys {
            match key {
                b'\n' | b'\r' => {
                    let Asking { question, typed, .. } = self.asking.take()?;
                    return Some((question, String::from_utf8_lossy(&typed).into_owned()));
                }
                // Backspace takes all the bytes of a character.
                0x08 | 0x7f => while asking.typed.pop().is_some_and(|byte| byte & 0xc0 == 0x80) {},
                // Ctrl-U.
                0x15 => asking.typed.clear(),
                key => asking.typed.push(key),
            }
        }
        None
    }

    async fn settle(&mut self, runner: &Runner, question: &Question, reply: &str, to: &Progress) {
        self.polled = None;
        if reply.is_empty() {
            self.skipped.insert(question.id);
            return;
        }
        let mut outcome = Err("that is not one of the choices".to_owned());
        for decision in readings(&question.kind, reply) {
            outcome =
                runner.decide(question, decision, &self.person).await.map_err(|e| e.to_string());
            if outcome.is_ok() {
                break;
            }
        }
        self.news |= outcome.is_ok();
        let said = outcome.map_or_else(|error| error, |()| format!("{}: {reply}", self.person));
        to.say(&format!("  {}", text::line(&said, 1000)));
    }
}

/// What a reply may mean, likeliest first. The question's schema chooses among answers.
fn readings(kind: &QuestionKind, reply: &str) -> Vec<Decision> {
    let (word, rest) = reply.split_once(' ').unwrap_or((reply, ""));
    let json = serde_json::from_str(reply).ok().map(Decision::Answer);
    match (kind, word.to_lowercase().as_str(), rest) {
        (QuestionKind::Approval { .. }, "y" | "yes", "") => vec![Decision::Approve],
        (QuestionKind::Approval { .. }, "n" | "no", why) => {
            vec![Decision::Reject(why.trim().into())]
        }
        (QuestionKind::Answer { .. } | QuestionKind::Message { .. }, ..) => {
            json.into_iter().chain([Decision::Answer(Value::from(reply))]).collect()
        }
        (QuestionKind::Rerun { .. } | QuestionKind::InDoubt { .. }, "redo", "") => {
            vec![Decision::Redo]
        }
        (QuestionKind::Rerun { .. }, "keep", "") => vec![Decision::Keep],
        (QuestionKind::InDoubt { .. }, "reject", why) => vec![Decision::Reject(why.trim().into())],
        (QuestionKind::InDoubt { .. }, ..) => json.into_iter().collect(),
        _ => Vec::new(),
    }
}
