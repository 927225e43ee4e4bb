//! Commands for people to paste.

use crate::args::{self, Place};
use crate::text::{block, line, number};
use crate::tree::call_numbers;
use workflow_runtime::{Question, QuestionKind, RuntimeId, Why};

/// Questions that are printed in full at a time.
const LISTED: usize = 10;

#[derive(Clone)]
pub(crate) struct Hints {
    program: String,
    /// The options that lead back to the same runs.
    place: Vec<String>,
}

pub(crate) fn quote(word: &str) -> String {
    // In PowerShell and cmd a backslash is part of a path, and a quoted program is not run.
    let is_plain = |c: char| c.is_alphanumeric() || r"\/:._-".contains(c);
    if cfg!(windows) && !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    // Only a NUL cannot be quoted, and no argument, id or key has one.
    shlex::try_quote(word).map_or_else(|_| word.into(), Into::into)
}

impl Hints {
    pub fn new(command: Option<String>, Place { store, runtime, no_sandbox }: &Place) -> Self {
        let mut place = Vec::new();
        place.extend(crate::store::option(store).map(|store| format!("--store={}", quote(&store))));
        if *runtime != RuntimeId::default() {
            place.push(format!("--runtime={}", quote(runtime.as_str())));
        }
        place.extend(no_sandbox.then(|| "--no-sandbox".into()));
        Self { program: command.unwrap_or_else(|| quote(&args::program())), place }
    }

    /// `options` is shell text; the operands are quoted.
    pub fn command(&self, name: &str, operands: &[&str], options: &str) -> String {
        let dashed = operands.iter().any(|operand| operand.starts_with('-'));
        let operands: Vec<_> = operands.iter().map(|operand| quote(operand)).collect();
        let (operands, place) = (operands.join(" "), self.place.join(" "));
        let words = match dashed {
            true => [&self.program, name, options, &place, "--", &operands],
            false => [&self.program, name, &operands, options, &place, ""],
        };
        line(&words.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>().join(" "), 9999)
    }

    /// The first few of a run's questions, each with the commands that settle it.
    pub fn questions(&self, questions: &[Question]) -> String {
        let Some(next) = questions.get(LISTED) else { return self.in_full(questions) };
        let (more, all) = (questions.len() - LISTED, self.command("questions", &[&next.run], ""));
        format!("{}and {} more: {all}\n", self.each(&questions[..LISTED]), number(more as u64))
    }

    /// All of them, and the command that approves exactly the actions among them.
    pub fn in_full(&self, questions: &[Question]) -> String {
        let mut text = self.each(questions);
        let approvals =
            questions.iter().filter(|it| matches!(it.kind, QuestionKind::Approval { .. }));
        if let Some((1.., last)) = approvals.enumerate().last() {
            let all =
                self.command("approve", &[&last.run], &format!("--all --question {}", last.id));
            text += &format!("To approve all of these actions: {all}\n");
        }
        text
    }

    fn each(&self, questions: &[Question]) -> String {
        let mut text = String::new();
        for question in questions {
            text += &describe(question);
            self.settle(question).iter().for_each(|command| text += &format!("    {command}\n"));
        }
        text
    }

    fn settle(&self, question: &Question) -> Vec<String> {
        let Question { run, id, key, kind, .. } = question;
        // The number keeps a pasted command from deciding whatever is asked at that key later.
        let decide = |name, answer: &[&str]| {
            self.command(
                name,
                &[&[run.as_str(), key], answer].concat(),
                &format!("--question {id}"),
            )
        };
        let resume = |option| self.command("resume", &[run], &format!("{option} {}", quote(key)));
        #[cfg(feature = "harness")]
        if workflow_harness::supervise::Submission::of(question).is_some() {
            let (diff, back) =
                (self.command("diff", &[run, key], ""), decide("request-changes", &["TEXT"]));
            return vec![diff, decide("approve", &[]), back, decide("reject", &[])];
        }
        match kind {
            QuestionKind::Approval { .. } => vec![decide("approve", &[]), decide("reject", &[])],
            QuestionKind::Answer { .. } => vec![decide("answer", &["JSON"]), decide("reject", &[])],
            QuestionKind::Message { name } => vec![self.command("send", &[run, name, "JSON"], "")],
            QuestionKind::Rerun { why: Why::ItemChanged | Why::OtherEffect, .. } => {
                vec![resume("--redo")]
            }
            QuestionKind::Rerun { .. } => vec![resume("--redo"), resume("--keep")],
            QuestionKind::InDoubt { .. } => {
                vec![decide("answer", &["JSON"]), decide("reject", &[]), resume("--redo")]
            }
        }
    }
}

/// A question in full, since a decision is bound to exactly what was shown.
pub(crate) fn describe(question: &Question) -> String {
    let mut asked = question.kind.to_string();
    match &question.kind {
        QuestionKind::Answer { schema, .. } => {
            let mut schema = schema.clone();
            if let Some(fields) = schema.as_object_mut() {
                fields.retain(|name, _| name != "$schema" && name != "title");
            }
            asked += &format!("\nThe answer is JSON that fits {schema}");
        }
        _ if question.may_repeat => {
            asked += "\nIt was approved before and may have been carried out. A yes may repeat it.";
        }
        QuestionKind::InDoubt { .. } if call_numbers(&question.key).is_some() => {
            asked += "\nIf it did, answer with the result for the agent as JSON (null for none).\n\
                 If not, reject it and the agent is told so, or redo this one call.";
        }
        QuestionKind::InDoubt { .. } => {
            asked += "\nIf it did, answer with its result as JSON (null for none).\n\
                 If not, reject it and the workflow gets the error, or redo it.";
        }
        _ => {}
    }
    if let Some(deadline) = question.deadline {
        let is_message = matches!(question.kind, QuestionKind::Message { .. });
        let verb = if is_message { "Send it" } else { "Decide" };
        asked += &format!("\n{verb} by {}.", humantime::format_rfc3339_seconds(deadline));
    }
    format!("? {}: {}", line(&question.key, 999), block(&asked, "  ").trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_printed_command_has_the_words_that_it_was_given() {
        let hints = Hints { program: "workflow".into(), place: Vec::new() };
        workflow_fuzz::text(2000, &["review:7", "-it's $(a) \"b\" \\ !"], |id| {
            // Those are spelled out, and no id that people type has them.
            if !id.contains(crate::text::is_harmful) && id.len() <= 256 {
                let words = shlex::split(&hints.command("show", &[id], "")).unwrap();
                assert_eq!(words.last().unwrap(), id);
                assert_eq!(words.len(), if id.starts_with('-') { 4 } else { 3 });
            }
        });
    }
}
