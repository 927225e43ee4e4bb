//! Reads JSON lines in bounded memory.

use crate::keys::Keys;
use serde_json::Value;

/// A longer line is skipped. A tool's result can hold an image, but no answer comes near this.
const LINE_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Lines(Vec<u8>);

impl Lines {
    /// Gives `each` the lines that these bytes complete. What is not JSON is not an event.
    pub fn push(&mut self, bytes: &[u8], keys: &Keys, mut each: impl FnMut(Value)) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.0.len() <= LINE_BYTES {
                self.0.extend(piece);
            }
            if piece.ends_with(b"\n") {
                let line = keys.redact(String::from_utf8_lossy(&self.0).into_owned());
                serde_json::from_str(&line).into_iter().for_each(&mut each);
                self.0.clear();
            }
        }
    }
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::excerpt::Excerpt;

    #[test]
    fn fuzz_it_makes_no_difference_where_a_pipe_cuts_the_output() {
        let given = [("openai".into(), "sk-0123456789".into())].into();
        let keys = Keys::gather(&Default::default(), &given, false);
        workflow_fuzz::text(1000, &["{\"a\":\"é sk-0123456789\"}\r\nnoise\n[1]\n{"], |output| {
            let read = |size| {
                let (mut lines, mut events, mut ends) = (Lines::default(), vec![], Excerpt::new(9));
                for piece in output.as_bytes().chunks(size) {
                    lines.push(piece, &keys, |event| events.push(event));
                    ends.push(piece);
                }
                (Value::from(events).to_string(), ends.text())
            };
            assert_eq!(read(1 + output.len() % 7), read(usize::MAX));
            assert!(!read(5).0.contains("sk-0123456789"));
        });
    }
}
