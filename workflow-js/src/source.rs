//! A script's text: reading it, turning it into a function, and finding places in it again.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs::File, io::Read};
use workflow_runtime::{Error, ErrorKind, Result};

const MOST_BYTES: usize = 16 << 20;

/// Shares the script's first line, so that every line keeps its number. The body is a scope of its
/// own, in which a script may declare an `args` too.
const OPENING: &str =
    "'use strict'; (own => { const { args, workflow } = own; own = undefined; return async () => {";

#[derive(Debug)]
pub(crate) struct Source {
    /// What errors call it.
    pub name: String,
    /// Its file, as an absolute path.
    pub path: Option<PathBuf>,
    /// Without a byte order mark, and with one kind of line ending.
    pub text: String,
    /// Where the word `export` is.
    export: usize,
    /// Where the value of `meta` begins.
    literal: usize,
}

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || -> std::io::Result<_> {
            // Opening a pipe would wait for ever.
            if !path.metadata()?.is_file() {
                return Err(std::io::Error::other("it is not a file"));
            }
            let mut bytes = Vec::new();
            File::open(path)?.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Ok((bytes, std::path::absolute(path)?))
        };
        let name = path.display().to_string();
        let (bytes, path) =
            read().map_err(|error| invalid(format!("cannot read {name}: {error}")))?;
        match encoding_rs::UTF_8.decode(&bytes) {
            _ if bytes.len() > MOST_BYTES => Err(too_large(&name)),
            (text, _, false) => Ok(Self { path: Some(path), ..Self::new(&name, &text)? }),
            _ => Err(invalid(format_args!("{name} is not UTF-8 text; save it as UTF-8"))),
        }
    }

    pub fn new(name: &str, text: &str) -> Result<Self> {
        if text.len() > MOST_BYTES {
            return Err(too_large(name));
        }
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let refuse = |rest: &str, problem: &str| {
            let before = &text[..text.len() - rest.len()];
            let line = before.split('\n').count();
            let column = before.rsplit('\n').take(1).flat_map(str::chars).count() + 1;
            Err(invalid(format_args!("{name}:{line}:{column}: {problem}")))
        };
        if let Some(nul) = text.find('\0') {
            return refuse(&text[nul..], "this is a NUL byte; save the file as UTF-8 text");
        }

        let shebang =
            if text.starts_with("#!") { text.find('\n').unwrap_or(text.len()) } else { 0 };
        let mut rest = skip_trivia(&text[shebang..]);
        let export = text.len() - rest.len();
        for word in ["export", "const", "meta", "="] {
            let next = rest.strip_prefix(word).map(skip_trivia);
            let is_apart = |next: &&str| word.len() < 5 || next.len() + word.len() < rest.len();
            match next.filter(is_apart) {
                Some(next) => rest = next,
                None => {
                    let expected =
                        "a script begins with `export const meta = { name, description }`";
                    return refuse(rest, expected);
                }
            }
        }
        if !rest.starts_with('{') {
            return refuse(rest, "`meta` must be an object literal");
        }
        let literal = text.len() - rest.len();
        Ok(Self { name: name.into(), path: None, text, export, literal })
    }

    /// Code for a function that takes the script's own globals and gives its body.
    pub fn program(&self) -> String {
        let (head, body) = (&self.text[..self.export], &self.text[self.export + "export".len()..]);
        let (slashes, head) = head.strip_prefix("#!").map_or(("", head), |head| ("//", head));
        format!("{OPENING}{slashes}{head}      {body}\n}}}})")
    }

    /// Code for a function that gives `meta` and never comes to the rest, so that it is the engine
    /// that finds where the literal ends.
    pub fn meta_program(&self) -> String {
        format!("'use strict'; (async () => {{ return {}\n}})", &self.text[self.literal..])
    }

    pub fn version(&self) -> String {
        blake3::hash(self.text.as_bytes()).to_hex()[..32].into()
    }

    /// The first place in this script that a stack trace names: where in the trace, and as text.
    pub fn locate(&self, stack: &str) -> Option<(usize, String)> {
        stack.match_indices(&self.name).find_map(|(at, name)| {
            stack[..at].strip_suffix(['(', ' '])?;
            let mut numbers = stack[at + name.len()..].strip_prefix(':')?.split([':', ')', '\n']);
            let mut number = || numbers.next()?.parse::<usize>().ok();
            let (line, bytes) = (number()?.max(1), number()?.saturating_sub(1));
            let bytes = if line == 1 { bytes.checked_sub(OPENING.len())? } else { bytes };
            // Something left open is noticed only in the line that closes the function.
            let lines = self.text.trim_end().split('\n');
            let (index, text) = lines.enumerate().take(line).last()?;
            let bytes = if index + 1 < line { text.len() } else { bytes };
            let column = text.char_indices().take_while(|(offset, _)| *offset < bytes).count();
            Some((at, format!("{name}:{}:{}", index + 1, column + 1)))
        })
    }
}

fn too_large(name: &str) -> Error {
    invalid(format_args!("{name} is larger than {} MiB", MOST_BYTES >> 20))
}

/// The text from its first character that is neither space nor comment.
fn skip_trivia(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let after_comment = match text.get(..2) {
            Some("//") => Some(text.split_once(['\n', '\u{2028}', '\u{2029}']).unwrap_or_default()),
            Some("/*") => text[2..].split_once("*/"),
            _ => None,
        };
        match after_comment {
            Some((_, rest)) => text = rest,
            None => return text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_script_reads_the_same_from_windows_or_is_refused_by_name() {
        let examples = [
            "#!/bin/x\n/* é */ export // }\nconst meta = { name: 'n}', description: `a\n${'{'}` };\nreturn 1",
            "export const meta={name:\"a\",phases:[{title:'b'}]}\nif (/}/) { await agent(`${1}`) }",
        ];
        workflow_fuzz::text(400, &examples, |text| {
            let text = text.replace('\r', "");
            let read = |text: &str| crate::Script::parse("a.js", text).map(|it| it.version());
            let clean = read(&text);
            assert_eq!(clean, read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))));
            assert!(
                clean.as_ref().err().is_none_or(|it| it.message().starts_with("a.js:")),
                "{clean:?}"
            );
            if let Ok(source) = Source::new("a.js", &text) {
                // Every line keeps its number.
                assert_eq!(source.program().lines().count(), source.text.split('\n').count() + 1);
            }
        });
    }
}
