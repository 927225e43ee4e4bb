//! Entries as bytes: an optional block of the fields that format 2 added, the entry as format 1
//! lays it out, and a checksum.

use super::{Class, Entry, Finished, Links, Place, SessionEnd, Step, Withheld, Within};
use crate::types::{Spend, Tags};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The first byte of an entry that begins with [`Added`]. No variant of [`Entry`] has this number.
const ADDED: u8 = 0x7f;

#[derive(Serialize, Deserialize)]
struct Added {
    links: Links,
    arguments: u64,
    rare: Option<Box<Rare>>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Rare {
    takes: Vec<u64>,
    covered_by: Option<u64>,
    replaces: Option<u64>,
    kept_by: Option<String>,
    withheld: Option<Withheld>,
    error: Tags,
    within: Option<Arc<Within>>,
    session: Option<Box<SessionEnd>>,
}

impl Added {
    fn of(entry: &Entry) -> Option<Self> {
        let (step, mut rare) = match entry {
            Entry::Moved { links, .. } | Entry::Asked { links, .. } => {
                return Some(Self { links: (*links)?, arguments: 0, rare: None });
            }
            Entry::Started { step, .. } | Entry::Session { step } => (step, Rare::default()),
            Entry::Underway { step, .. } => (step, Rare::default()),
            Entry::Finished(it) => {
                let error = it.outcome.as_ref().err().map(|error| error.tags().clone());
                let rare = Rare {
                    replaces: it.replaces,
                    kept_by: it.kept_by.clone(),
                    withheld: it.withheld,
                    error: error.unwrap_or_default(),
                    session: it.session.clone(),
                    ..Rare::default()
                };
                (&it.step, rare)
            }
            _ => return None,
        };
        (rare.takes, rare.covered_by) = (step.takes.clone(), step.covered_by);
        rare.within.clone_from(&step.within);
        let rare = (rare != Rare::default()).then(|| Box::new(rare));
        Some(Self { links: step.links?, arguments: step.arguments, rare })
    }

    /// Gives the rest of the bytes too.
    fn split(body: &[u8]) -> Option<(Option<Self>, &[u8])> {
        let Some(rest) = body.strip_prefix(&[ADDED]) else { return Some((None, body)) };
        postcard::take_from_bytes(rest).ok().map(|(added, rest)| (Some(added), rest))
    }

    fn restore(self, entry: &mut Entry) {
        let rare = self.rare.map(|rare| *rare).unwrap_or_default();
        let step: &mut Step = match entry {
            Entry::Moved { links, .. } | Entry::Asked { links, .. } => {
                *links = Some(self.links);
                return;
            }
            Entry::Started { step, .. }
            | Entry::Session { step }
            | Entry::Underway { step, .. } => step,
            Entry::Finished(finished) => {
                let it: &mut Finished = Arc::make_mut(finished);
                (it.replaces, it.kept_by, it.withheld) =
                    (rare.replaces, rare.kept_by, rare.withheld);
                it.session = rare.session;
                if let Err(error) = &mut it.outcome {
                    *error = error.clone().with_tags(rare.error);
                }
                &mut it.step
            }
            _ => return,
        };
        (step.links, step.arguments) = (Some(self.links), self.arguments);
        (step.takes, step.covered_by, step.within) = (rare.takes, rare.covered_by, rare.within);
    }
}

/// The start of the entry of a step that simply completed. Nearly all of a large record is such
/// entries, and a resume needs no more of one until its step comes for it.
#[derive(Deserialize)]
pub(crate) struct Head<'a> {
    pub place: Place,
    pub class: Class,
    pub name: &'a str,
    _label: Option<&'a [u8]>,
    _phase: Option<&'a [u8]>,
    once: Option<&'a [u8]>,
    no_cache: bool,
    pub spend: Spend,
    approval: Option<u64>,
    outcome: Result<(), ()>,
    #[serde(skip)]
    pub links: Option<Links>,
    #[serde(skip)]
    pub arguments: u64,
}

impl<'a> Head<'a> {
    /// Also gives the bytes of the whole [`Finished`].
    pub fn read(body: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (added, entry) = Added::split(body)?;
        let finished = entry.strip_prefix(&[0])?;
        let mut head = Self::of(finished)?;
        if let Some(added) = &added {
            (head.links, head.arguments) = (Some(added.links), added.arguments);
        }
        let is_simple = matches!(head.class, Class::Pure | Class::Reading | Class::Writing)
            && head.outcome.is_ok()
            && added.is_none_or(|added| added.rare.is_none())
            && !(head.no_cache || head.once.is_some() || head.approval.is_some());
        is_simple.then_some((head, finished))
    }

    /// From the bytes that [`read`](Self::read) gave.
    pub fn of(finished: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(finished).ok()
    }
}

impl Entry {
    /// The entry with a checksum, so that damage is a miss and never a wrong answer.
    pub fn encode(&self, number: u64) -> Vec<u8> {
        let payload = match self {
            Self::Finished(it) => it.outcome.as_ref().map_or(0, |answer| answer.json.len()),
            _ => 0,
        };
        let bytes = Vec::with_capacity(200 + payload);
        let bytes = match Added::of(self) {
            Some(added) => postcard::to_extend(&(ADDED, added, self), bytes),
            None => postcard::to_extend(self, bytes),
        };
        let mut bytes = bytes.expect("entries are plain data");
        bytes.extend(checksum(number, &bytes).to_le_bytes());
        bytes
    }

    pub fn decode(number: u64, bytes: &[u8]) -> Option<Self> {
        Self::read(Self::intact(number, bytes)?)
    }

    /// The bytes before the checksum, if it holds.
    pub fn intact(number: u64, bytes: &[u8]) -> Option<&[u8]> {
        let (body, sum) = bytes.split_last_chunk()?;
        (checksum(number, body) == u32::from_le_bytes(*sum)).then_some(body)
    }

    /// From the bytes that [`intact`](Self::intact) gave.
    pub fn read(body: &[u8]) -> Option<Self> {
        let (added, rest) = Added::split(body)?;
        let mut entry = postcard::from_bytes(rest).ok()?;
        if let Some(added) = added {
            added.restore(&mut entry);
        }
        Some(entry)
    }
}

/// It covers the number, by which other entries point at this one.
fn checksum(number: u64, body: &[u8]) -> u32 {
    let mut sum = crc32fast::Hasher::new_with_initial(number as u32);
    sum.update(body);
    sum.finalize()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Answer;
    use crate::types::{ErrorKind, Event, Hash, RunState, Why};
    use serde::de::DeserializeOwned;

    fn variants<T: DeserializeOwned>() -> String {
        let refusal = serde_json::from_str::<T>(r#""""#).err().unwrap().to_string();
        refusal.split('`').skip(3).step_by(2).collect::<Vec<_>>().join(" ")
    }

    /// A new variant goes last, here and in a new fixture.
    #[test]
    fn stored_variants_keep_their_positions() {
        assert_eq!(
            variants::<Entry>(),
            "Finished Began Diverged Forked Mark FanOut Tripped Started Owed Moved Retired Replaced \
             Redo Asked Log Phase Ended Remembered Replayed Turns Sent Reattached Underway \
             Join Retry Revised Kept Admitted Passed Waived Session Turn Delta Reset Continued \
             Woke"
        );
        assert_eq!(variants::<Class>(), "Pure Reading Writing Once Gate Value Emit Mark");
        assert_eq!(
            variants::<Why>(),
            "new failed_before interrupted request_changed earlier_changed no_cache unreadable redo \
             changes_lost effect_not_reached item_changed other_run other_effect"
        );
        assert_eq!(
            variants::<RunState>(),
            "pending running waiting interrupted stopped failed completed"
        );
        assert_eq!(
            variants::<ErrorKind>(),
            "failed panicked timeout truncated refused invalid_output rejected skipped invalid budget \
             quota unavailable store stopped interrupted waiting not_found conflict queue_full halted"
        );
    }

    /// Even with a checksum that holds, as after an unlucky fault.
    #[test]
    fn fuzz_both_readers_of_an_entry_agree() {
        let place =
            Place { key: "a0".into(), request: Hash::default(), fingerprint: Hash::default() };
        let step = (&place, Class::Pure, "name", Some("label"), None::<()>, None::<()>, false);
        let outcome = Ok::<_, ()>(Answer::new("1".into()));
        let bytes = postcard::to_extend(&(0_u8, step, [0_u8; 4], outcome, [0_u8; 16]), Vec::new());
        let example = String::from_utf8(bytes.unwrap()).unwrap();
        assert!(Head::read(example.as_bytes()).is_some());
        workflow_fuzz::text(
            5000,
            &[
                &example,
                &format!("\x7f\x05\0\0\x09\0{example}"),
                "\u{1}\u{2}\u{3}\u{7}\u{12}\u{13}",
            ],
            |text| {
                let body = Vec::from_iter(text.chars().map(|c| c as u8));
                let bytes = [&body[..], &checksum(7, &body).to_le_bytes()].concat();
                assert!(Entry::decode(8, &bytes).is_none());
                let Some(entry) = Entry::decode(7, &bytes) else { return };
                assert_eq!(Entry::decode(9, &entry.encode(9)).unwrap().encode(7), entry.encode(7));
                if let Some((plain, _)) = Head::read(&body) {
                    let Entry::Finished(it) = &entry else { panic!("{entry:?}") };
                    assert_eq!((&plain.place, plain.spend), (&it.step.place, it.spend));
                    assert!(it.outcome.is_ok() && it.step.once.is_none() && it.approval.is_none());
                }
                Event::of("run", 7, entry);
            },
        );
    }
}
