//! What an agent in flight is doing, for the panel.

use crate::text::{harmless, line, number};
use console::measure_text_width;
use workflow_runtime::Usd;

/// The bytes of an agent's text that are kept: enough for the lines that the panel shows.
const KEPT: usize = 4096;

#[derive(Default)]
pub(super) struct Activity {
    pub turn: u32,
    pub cost: Option<Usd>,
    /// The tool call or command that it is at.
    pub call: Option<String>,
    /// The end of what it is writing.
    pub text: String,
}

impl Activity {
    pub fn write(&mut self, more: &str) {
        self.call = None;
        self.text += &more[more.floor_char_boundary(more.len().saturating_sub(KEPT))..];
        if self.text.len() > 2 * KEPT {
            self.text.drain(..self.text.floor_char_boundary(self.text.len() - KEPT));
        }
    }

    /// `turn 3, $0.02, read {"path":"a"}`.
    pub fn status(&self) -> String {
        let turn = (self.turn > 0).then(|| format!("turn {}", number(self.turn.into())));
        let call = self.call.as_deref().map(|call| line(call, 200));
        let parts = [turn, self.cost.map(|cost| cost.to_string()), call];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }

    /// The last lines of its text, harmless and wrapped.
    pub fn last_lines(&self, most: usize, width: usize) -> Vec<String> {
        let mut lines = Vec::new();
        for paragraph in harmless(self.text.trim_end()).replace('\t', "  ").lines() {
            let (mut line, mut used) = (String::new(), 0);
            for c in paragraph.chars() {
                let wide = measure_text_width(c.encode_utf8(&mut [0; 4]));
                if used + wide > width {
                    lines.push(std::mem::take(&mut line));
                    used = 0;
                }
                line.push(c);
                used += wide;
            }
            lines.push(line);
        }
        lines.split_off(lines.len().saturating_sub(most))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_long_text_is_kept_and_shown() {
        let mut activity = Activity::default();
        (0..10_000).for_each(|_| activity.write("말말말 "));
        activity.write(&"é".repeat(100_000));
        activity.write("\n日本語です\r\n\u{1b}[2J\n");
        assert!(activity.text.len() <= 2 * KEPT);
        assert_eq!(activity.last_lines(4, 7), ["日本語", "です", r"\u{1b}[", "2J"]);
    }
}
