//! Writing to stdout and stderr, either of which may be closed.

mod stderr;

pub(crate) use stderr::{flush, never_block};

use crate::exit::{Exit, Failure, Outcome};
use crate::text::is_harmful;
use serde::Serialize;
use std::fmt::{self, Write as _};
use std::io::{self, IsTerminal, Write};

/// Writes to stderr. A run must not fail because nobody watches it.
pub(crate) fn progress(text: &str) {
    stderr::write(text);
}

pub(crate) fn note(line: impl fmt::Display) {
    progress(&format!("{line}\n"));
}

/// Writes to stdout. A reader that leaves early, like `head`, has what it wanted.
pub(crate) fn print(text: &str) -> Outcome {
    print_part(text).map(|_| Exit::Done)
}

/// Like [`print`], and gives whether the reader is there for more.
pub(crate) fn print_part(text: &str) -> Outcome<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::failed(format_args!("cannot write to stdout: {error}")))
        }
        written => Ok(written.is_ok()),
    }
}

pub(crate) fn json(value: &impl Serialize) -> Outcome {
    json_text(&serde_json::to_string(value).map_err(Failure::failed)?)
}

/// Prints JSON: on one line, or indented on a terminal.
pub(crate) fn json_text(json: &str) -> Outcome {
    let indented = io::stdout().is_terminal().then(|| indent(json)).flatten();
    print(&json_line(indented.as_deref().unwrap_or(json)))
}

/// The same JSON with nothing in it that a terminal acts on, and a line break after it.
pub(crate) fn json_line(json: &str) -> String {
    let (mut safe, mut copied) = (String::with_capacity(json.len() + 1), 0);
    // JSON has escaped the ASCII controls already. The others can stand only in strings.
    for (at, c) in json.char_indices().filter(|&(_, c)| c > '~' && is_harmful(c)) {
        let _ = write!(safe, "{}\\u{:04x}", &json[copied..at], c as u32);
        copied = at + c.len_utf8();
    }
    safe + &json[copied..] + "\n"
}

/// Indents JSON and keeps the order of its fields.
pub(crate) fn indent(json: &str) -> Option<String> {
    let mut indented = serde_json::Serializer::pretty(Vec::new());
    serde_transcode::transcode(&mut serde_json::Deserializer::from_str(json), &mut indented)
        .ok()?;
    String::from_utf8(indented.into_inner()).ok()
}

pub(crate) fn clap_error(error: &clap::Error) -> Exit {
    let _ = error.print();
    if error.use_stderr() { Exit::Usage } else { Exit::Done }
}
