//! How many tokens an input can be.

use super::attachment::Kind;
use serde::Serialize;
use std::{io, ops::Add};
use workflow_runtime::Attachment;

/// For estimates only. A bound counts every byte as a token, which no tokenizer exceeds.
pub(super) const BYTES_PER_TOKEN: u64 = 4;
/// Role markers and the like around one message, attachment or tool result.
const FRAMING: u64 = 32;
/// A chat template's own preamble.
pub(super) const PREAMBLE: u64 = 128;
/// Providers scale images down. The dearest model counts up to 48,169 tokens for one.
const IMAGE: Size = Size { likely: 1_500, most: Some(50_000), has_audio: false };

/// The input tokens of a request, or of a part of one.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub likely: u64,
    /// Unknown with a PDF, audio or video, whose tokens do not follow from their bytes.
    pub most: Option<u64>,
    pub has_audio: bool,
}

impl Size {
    pub fn text(bytes: usize) -> Self {
        let bytes = bytes as u64;
        Self {
            likely: bytes.div_ceil(BYTES_PER_TOKEN),
            most: Some(bytes + FRAMING),
            has_audio: false,
        }
    }

    pub fn allowance(tokens: u64) -> Self {
        Self { likely: 0, most: Some(tokens), has_audio: false }
    }

    pub fn attachment(attachment: &Attachment) -> Self {
        Self::text(attachment.name.len() * 2)
            + match Kind::of(attachment) {
                Some(Kind::Text(text)) => Self::text(text.len()),
                Some(Kind::Image) => IMAGE,
                Some(Kind::Pdf) => Self { most: None, ..IMAGE },
                _ => Self { most: None, has_audio: true, ..IMAGE },
            }
    }

    /// An estimate that is rarely too low, yet far below the bound.
    pub fn generous(self) -> u64 {
        let guess = self.likely.saturating_add(self.likely / 2).saturating_add(PREAMBLE);
        self.most.map_or(guess, |most| guess.min(most))
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            likely: self.likely.saturating_add(other.likely),
            most: self.most.zip(other.most).map(|(a, b)| a.saturating_add(b)),
            has_audio: self.has_audio || other.has_audio,
        }
    }
}

impl std::iter::Sum for Size {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::allowance(0), Add::add)
    }
}

/// The length of a value's JSON.
pub(super) fn json_bytes(value: &impl Serialize) -> usize {
    struct Count(usize);

    impl io::Write for Count {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    serde_json::to_writer(&mut count, value).expect("a value is valid JSON");
    count.0
}
