//! Reading the files that people write, for this crate and for `workflow-harness`.

use serde::de::DeserializeOwned;

/// Text with `\n` for line breaks, from UTF-8 or whatever a byte order mark announces.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) if !text.contains('\0') => Ok(with_newlines(&text)),
        _ => Err("it is not UTF-8 text; save it as UTF-8"),
    }
}

fn with_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Its error names the line, and never quotes it.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    // A carriage return within a string of several lines would reach the shell.
    let text = with_newlines(text);
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.as_bytes().get(..span.start));
        let line = before.unwrap_or_default().split(|byte| *byte == b'\n').count();
        let is_pasted = text.lines().nth(line - 1).is_some_and(|it| it.contains('\u{a0}'));
        let also = if is_pasted { "it has a no-break space; " } else { "" };
        format!("line {line}: {also}{}", error.message())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn any_line_ending_will_do_and_an_invisible_fault_is_named() {
        let read = from_toml::<BTreeMap<String, String>>;
        for end in ["\n", "\r\n", "\r"] {
            assert_eq!(read(&format!("a = '''b{end}c'''{end}")).unwrap()["a"], "b\nc");
        }
        assert!(read("\na\u{a0}= 'b'").unwrap_err().starts_with("line 2: it has a no-break space"));
    }
}
