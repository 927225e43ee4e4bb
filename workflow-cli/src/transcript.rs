//! The lines of an agent's transcript, as `StepCtx::transcribe` makes them.

use crate::text::line;
use serde_json::Value;

/// The characters of a call that are kept for a status.
const BRIEF: usize = 200;

/// A line's role and text, if it is of that form. An executor's transcript may be any JSON.
pub(crate) fn parts(line: &Value) -> Option<(&str, &str)> {
    line["role"].as_str().zip(line["text"].as_str())
}

/// A "call" line as one harmless line: the tool and its arguments.
pub(crate) fn call(call: &Value) -> String {
    let words = [&call["name"], &call["text"]].into_iter().filter_map(Value::as_str);
    line(&Vec::from_iter(words.map(|it| line(it, BRIEF))).join(" "), BRIEF)
}

/// Brings the call that an agent is at up to date with the lines of a turn.
pub(crate) fn follow_call(current: &mut Option<String>, lines: &[Value]) {
    for line in lines {
        match parts(line) {
            Some(("call", _)) => *current = Some(call(line)),
            Some(("tool" | "assistant", _)) => *current = None,
            _ => {}
        }
    }
}

/// The transcript for a person to read. It is not harmless yet.
pub(crate) fn text(lines: &[Value]) -> String {
    let entry = |it: &Value| match parts(it) {
        Some((role, text)) => {
            let name = it["name"].as_str().map(|name| format!(" {}", line(name, BRIEF)));
            // Set in, so that no text can pass for another line of the transcript.
            let text = text.trim_end().replace('\n', "\n  ");
            format!("{}{}: {text}\n", line(role, BRIEF), name.unwrap_or_default())
        }
        None => format!("{it:#}\n"),
    };
    lines.iter().map(entry).collect()
}
