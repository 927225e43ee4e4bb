//! Output of any length, in bounded memory.

use std::collections::VecDeque;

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
            self.head.extend(format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        self.head.extend(self.tail);
        String::from_utf8_lossy(&self.head).trim_end().to_owned()
    }
}
