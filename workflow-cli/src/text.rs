//! Text for people: numbers, times, tables, and other people's text made harmless.

use console::{Alignment, measure_text_width, pad_str};
use std::time::{Duration, SystemTime};
use workflow_runtime::{Spend, Usd};

/// Whether a terminal would act on it, or reorder the text around it.
pub(crate) fn is_harmful(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: impl Iterator<Item = char>, keep: &[char]) -> String {
    let mut safe = String::new();
    for c in text {
        if is_harmful(c) && !keep.contains(&c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// The text with every control character spelled out, apart from line breaks and tabs.
pub(crate) fn harmless(text: &str) -> String {
    escape(text.replace("\r\n", "\n").chars(), &['\n', '\t'])
}

/// The text as one harmless line, cut after `most` characters.
pub(crate) fn line(text: &str, most: usize) -> String {
    let mut chars = text.chars();
    let line = escape(chars.by_ref().take(most), &[]);
    if chars.next().is_some() { line + "…" } else { line }
}

/// Harmless lines, set in so that none can pass for the program's own.
pub(crate) fn block(text: &str, indent: &str) -> String {
    harmless(text).lines().flat_map(|line| [indent, line, "\n"]).collect()
}

/// `1,234,567`.
pub(crate) fn number(n: u64) -> String {
    match n {
        ..1000 => n.to_string(),
        _ => format!("{},{:03}", number(n / 1000), n % 1000),
    }
}

/// `1 step`, `2 steps`.
pub(crate) fn count(n: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(n), if n == 1 { "" } else { "s" })
}

pub(crate) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d{:02}h", s / 86400, s / 3600 % 24),
    }
}

pub(crate) fn ago(time: SystemTime) -> String {
    match time.elapsed().unwrap_or_default().as_secs() {
        s @ ..60 => format!("{s}s ago"),
        s @ 60..3600 => format!("{}m ago", s / 60),
        s @ 3600..86400 => format!("{}h ago", s / 3600),
        s => format!("{}d ago", s / 86400),
    }
}

/// What is said of a step whose outcome an edit or a person has kept.
pub(crate) fn kept(by: Option<&str>) -> String {
    by.map_or("kept".into(), |by| format!("Kept by {}", line(by, 100)))
}

/// Tokens and dollars, each only if there are any.
pub(crate) fn bill(tokens: u64, usd: Usd) -> Vec<String> {
    let tokens = (tokens > 0).then(|| count(tokens, "token"));
    tokens.into_iter().chain((usd > Usd::ZERO).then(|| usd.to_string())).collect()
}

pub(crate) fn spend(spend: Spend) -> String {
    [vec![count(spend.agents, "agent call")], bill(spend.tokens, spend.usd)].concat().join(", ")
}

/// A title and the first few lines under it, or nothing if there are none.
pub(crate) fn listed(title: &str, lines: impl ExactSizeIterator<Item = String>) -> String {
    const MOST: usize = 10;
    let more = lines.len().saturating_sub(MOST) as u64;
    let mut text: String = lines.take(MOST).map(|it| format!("  {}\n", line(&it, 300))).collect();
    if more > 0 {
        text += &format!("  and {} more\n", number(more));
    }
    if text.is_empty() { text } else { format!("{title}:\n{text}") }
}

/// Columns that line up, as far as cells of a reasonable width allow.
pub(crate) fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| {
        let widths = rows.iter().map(|row: &[String; N]| measure_text_width(&row[column]));
        widths.filter(|width| *width <= 60).max().unwrap_or(0)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let mut text = String::new();
    for row in rows {
        for (cell, width) in row.iter().zip(widths).filter(|(cell, w)| *w > 0 || !cell.is_empty()) {
            text += &pad_str(cell, width, Alignment::Left, None);
            text += "  ";
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

pub(crate) fn waits(kind: &workflow_runtime::QuestionKind) -> &'static str {
    match kind {
        workflow_runtime::QuestionKind::Message { .. } => "waits for a message",
        _ => "waits for a person",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_no_text_leaves_its_line_or_its_block() {
        workflow_fuzz::text(2000, &["a\r\n\tb\u{9b}2J\u{1b}]0;é\u{7}"], |text| {
            assert!(!line(text, 9).contains(is_harmful) && line(text, 9).chars().count() < 100);
            assert_eq!(harmless(&harmless(text)), harmless(text));
            let block = block(text, "> ").replace('\t', " ");
            assert!(block.lines().all(|it| it.starts_with("> ") && !it.contains(is_harmful)));
        });
    }

    #[test]
    fn no_character_that_a_terminal_acts_on_gets_through() {
        let all: String = ('\0'..='\u{2100}').collect();
        assert!(!line(&all, usize::MAX).contains(is_harmful));
        assert!(!harmless(&all).contains(|c| is_harmful(c) && c != '\n' && c != '\t'));
        assert_eq!(line("a\u{1b}[2J\r\n日本\u{202e}", 99), r"a\u{1b}[2J\r\n日本\u{202e}");
        assert_eq!(line("日本語", 2), "日本…");
    }

    #[test]
    fn numbers_and_times_read_easily() {
        assert_eq!([0, 999, 1000, 1_002_003].map(number), ["0", "999", "1,000", "1,002,003"]);
        let times = [12, 1500, 61_000, 3_720_000].map(|ms| duration(Duration::from_millis(ms)));
        assert_eq!(times, ["12ms", "1.5s", "1m01s", "1h02m"]);
    }

    #[test]
    fn wide_characters_line_up() {
        let rows = [["日本", "", "a"], ["x", "", "b"]].map(|row| row.map(String::from));
        assert_eq!(table(&rows), "日本  a\nx     b\n");
    }
}
