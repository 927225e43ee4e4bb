//! Output of any length, in bounded memory.

use std::{borrow::Cow, collections::VecDeque};

/// Both ends of an output: its first error is near the start, and its verdict at the end.
pub(crate) struct Excerpt {
    end_bytes: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: usize,
}

impl Excerpt {
    pub fn new(end_bytes: usize) -> Self {
        Self { end_bytes, head: Vec::new(), tail: VecDeque::new(), left_out: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(self.end_bytes - self.head.len()));
        self.head.extend(head);
        self.tail.extend(tail);
        let extra = self.tail.len().saturating_sub(self.end_bytes);
        self.tail.drain(..extra);
        self.left_out += extra;
    }

    pub fn text(mut self) -> String {
        if self.left_out > 0 {
            self.head.extend(gap(self.left_out).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).trim_end().to_owned()
    }
}

/// The same of a text that is already in memory.
pub(crate) fn shorten(text: &str, end_bytes: usize) -> Cow<'_, str> {
    if text.len() <= 2 * end_bytes {
        return text.into();
    }
    let head = text.floor_char_boundary(end_bytes);
    let tail = text.ceil_char_boundary(text.len() - end_bytes);
    [&text[..head], &gap(tail - head), &text[tail..]].concat().into()
}

fn gap(bytes: usize) -> String {
    format!("\n[{bytes} bytes left out]\n")
}
