//! Stores a long goal as references to the earlier goals that it repeats.
//!
//! A workflow that pastes a growing history into each goal would otherwise store that history once
//! for every call. Text is cut where its content says, so an insertion changes only the chunks
//! around it.

use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, hash_map::Entry};
use std::{hash::BuildHasher, ops::Range};

/// A shorter text is stored whole.
const LONG: usize = 2048;
const CHUNK: Range<usize> = 64..2048;
/// The index starts afresh at this many chunks, which is about 150 MB of text in 20 MB.
const MOST_CHUNKS: usize = 450_000;

/// Part of a stored text.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Piece {
    Own(String),
    /// The number of a step's entry, and a start and a length in its text.
    Earlier(u64, usize, usize),
}

/// The hash and the length of each chunk of a text.
pub(crate) struct Chunks(Vec<(u64, usize)>);

/// Where each chunk was stored last. The latest text has most in common with the next.
#[derive(Default)]
pub(crate) struct Index(HashMap<(u64, usize), (u64, usize)>);

impl Chunks {
    pub fn of(text: &str) -> Option<Self> {
        if text.len() < LONG {
            return None;
        }
        let (mut chunks, mut start, mut rolling) = (Vec::new(), 0, 0_u64);
        let hash = |chunk: &str| (FixedState::default().hash_one(chunk), chunk.len());
        for (at, byte) in text.bytes().enumerate() {
            // The top byte depends on the last 32 bytes, and is 0 at one place in 256.
            let mixed = (u64::from(byte) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            rolling = (rolling << 2).wrapping_add(mixed ^ (mixed >> 29));
            let length = at - start;
            let is_end = length >= CHUNK.end || (rolling >> 56 == 0 && length >= CHUNK.start);
            if is_end && text.is_char_boundary(at) {
                chunks.push(hash(&text[start..at]));
                start = at;
            }
        }
        chunks.push(hash(&text[start..]));
        Some(Self(chunks))
    }

    fn starts(&self) -> impl Iterator<Item = (usize, (u64, usize))> {
        self.0.iter().scan(0, |end, chunk| Some((std::mem::replace(end, *end + chunk.1), *chunk)))
    }
}

impl Index {
    /// The step with this entry number has stored the text of these chunks.
    pub fn add(&mut self, entry: u64, chunks: &Chunks) {
        if self.0.len() > MOST_CHUNKS {
            self.0.clear();
        }
        self.0.extend(chunks.starts().map(|(start, chunk)| (chunk, (entry, start))));
    }

    /// Gives `None` if the text repeats nothing.
    pub fn pieces(&self, text: &str, chunks: &Chunks) -> Option<Vec<Piece>> {
        chunks.0.iter().find(|chunk| self.0.contains_key(chunk))?;
        let mut pieces = Vec::new();
        for (start, chunk @ (_, length)) in chunks.starts() {
            match (self.0.get(&chunk), pieces.last_mut()) {
                (Some(&next), Some(Piece::Earlier(entry, from, so_far)))
                    if next == (*entry, *from + *so_far) =>
                {
                    *so_far += length;
                }
                (Some(&(entry, from)), _) => pieces.push(Piece::Earlier(entry, from, length)),
                (None, Some(Piece::Own(own))) => *own += &text[start..start + length],
                (None, _) => pieces.push(Piece::Own(text[start..start + length].into())),
            }
        }
        Some(pieces)
    }
}

/// Puts together the text of the step at `entry`. `read` gives the pieces of any step's text.
pub(crate) fn assemble<E>(
    entry: u64,
    mut read: impl FnMut(u64) -> Result<Vec<Piece>, E>,
) -> Result<String, E> {
    let (mut text, mut known) = (String::new(), HashMap::new());
    let mut wanted = vec![(entry, 0..usize::MAX)];
    while let Some((entry, range)) = wanted.pop() {
        let pieces: &Vec<(usize, Piece)> = match known.entry(entry) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut end = 0_usize;
                let with_end = |piece: Piece| {
                    end = end.saturating_add(piece.len());
                    (end, piece)
                };
                place.insert(read(entry)?.into_iter().map(with_end).collect())
            }
        };
        let next = pieces.partition_point(|(end, _)| *end <= range.start);
        let Some((end, piece)) = pieces.get(next).filter(|_| !range.is_empty()) else { continue };
        let start = end - piece.len();
        let part = range.start - start..range.end.min(*end) - start;
        wanted.push((entry, *end..range.end));
        match piece {
            Piece::Own(own) => text += own.get(part).unwrap_or_default(),
            Piece::Earlier(earlier, from, _) if *earlier < entry => {
                wanted.push((
                    *earlier,
                    from.saturating_add(part.start)..from.saturating_add(part.end),
                ));
            }
            Piece::Earlier(..) => {}
        }
    }
    Ok(text)
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Own(text) => text.len(),
            Self::Earlier(.., length) => *length,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_texts_read_back_and_take_linear_room() {
        let (mut index, mut stored, mut histories) =
            (Index::default(), vec![], vec![String::new(); 3]);
        let mut texts = Vec::new();
        for round in 0..150_usize {
            let history = &mut histories[round % 3];
            history
                .extend((0..400).map(|n| format!("말 {} é ", (round * 400 + n) * 7919 % 100_003)));
            let text = format!("Round {round} of 150.\n{history}\nWhat next, after {round}?");
            let chunks = Chunks::of(&text).unwrap();
            let pieces = index.pieces(&text, &chunks).unwrap_or(vec![Piece::Own(text.clone())]);
            stored.push(serde_json::to_string(&pieces).unwrap());
            index.add(round as u64, &chunks);
            texts.push(text);
        }
        for (entry, text) in texts.iter().enumerate() {
            let read = assemble(entry as u64, |it| serde_json::from_str(&stored[it as usize]));
            assert!(read.unwrap() == *text, "text {entry}");
        }
        let [said, kept] =
            [&histories, &stored].map(|all| all.iter().map(String::len).sum::<usize>());
        assert!(kept < said * 3 / 2, "{kept} bytes for {said}");
    }
}
