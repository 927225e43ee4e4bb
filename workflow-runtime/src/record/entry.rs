//! The entries of a record. Postcard stores fields and variants by position, so a released
//! format can only gain variants at the end.

use super::Hash;
use crate::{Changes, Error, RunState, Spend, Usage, Usd, Why};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Where a construct stood, what it asked, and what had led to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Place {
    pub key: Arc<str>,
    pub request: Hash,
    /// The fingerprint of its path so far.
    pub after: Hash,
}

/// Which replay rule applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Class {
    Pure,
    Reading,
    Writing,
    Once,
    Gate,
    /// `now`, `random` and `sleep`.
    Value,
    Emit,
    /// A fan-out, a workflow's code or the input: nothing to replay, but evidence of an edit.
    Mark,
}

impl Class {
    /// Whether it is work that progress and summaries count.
    pub fn is_step(self) -> bool {
        matches!(self, Self::Pure | Self::Reading | Self::Writing | Self::Once)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub place: Place,
    pub class: Class,
    /// The agent's or the `#[step]`'s name.
    pub name: Arc<str>,
    pub label: Option<Arc<str>>,
    pub phase: Option<Arc<str>>,
    pub once: Option<Arc<str>>,
    pub no_cache: bool,
}

/// A step's result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub json: String,
    pub changes: Option<Box<Changes>>,
    pub conversation: Option<String>,
    pub drifted: bool,
}

impl Answer {
    pub fn new(json: String) -> Self {
        Self { json, ..Self::default() }
    }
}

/// Its first fields are those of [`Plain`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Finished {
    pub step: Step,
    /// What the budget was charged: for a call that was cut off, its whole reservation.
    pub spend: Spend,
    /// The entry of the approval that this execution used up.
    pub approval: Option<u64>,
    pub outcome: Result<Answer, Error>,
    pub why: Why,
    pub started: u64,
    pub micros: u64,
    pub usage: Usage,
    pub cost: Option<Usd>,
    pub attempts: u32,
    pub model: Option<String>,
    /// The fingerprint after it, which spares a replay in the same place from hashing the outcome.
    /// `None` where that depends on the entry's number.
    pub leads_to: Option<Hash>,
}

/// The start of an entry for a pure or reading step that simply completed. Nearly all of a large
/// record is such entries, and a resume needs no more of one until its step comes for it.
#[derive(Deserialize)]
pub(super) struct Plain<'a> {
    pub place: Place,
    pub class: Class,
    _name: &'a [u8],
    _label: Option<&'a [u8]>,
    _phase: Option<&'a [u8]>,
    once: Option<&'a [u8]>,
    no_cache: bool,
    pub spend: Spend,
    approval: Option<u64>,
    outcome: Result<(), ()>,
}

impl<'a> Plain<'a> {
    /// Also gives the bytes of the whole [`Finished`].
    pub fn read(body: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let finished = body.strip_prefix(&[0])?;
        let it: Self = postcard::from_bytes(finished).ok()?;
        let plain = matches!(it.class, Class::Pure | Class::Reading)
            && it.outcome.is_ok()
            && !(it.no_cache || it.once.is_some() || it.approval.is_some());
        plain.then_some((it, finished))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// It is first for [`Plain::read`].
    Finished(Arc<Finished>),
    /// An attempt begins.
    Began {
        at: u64,
    },
    /// This attempt's code or input is not that of the earlier ones, whose answers are now free
    /// to move.
    Diverged,
    /// All that came before was copied from another run.
    Forked,
    /// A workflow's code, or the run's input.
    Mark(Place),
    FanOut {
        place: Place,
        width: u64,
        phase: Option<Arc<str>>,
    },
    /// A `fail_fast` fan-out started this many branches and no more; 0 once it has run clean.
    Tripped {
        place: Place,
        admitted: u64,
    },
    /// An agent call or a `once` step is about to act. If it never finishes, it cost `owed`.
    Started {
        step: Step,
        at: u64,
        owed: Spend,
    },
    /// A new `owed` for a step in flight.
    Owed {
        key: Arc<str>,
        owed: Spend,
    },
    /// The entry with this number now stands at `to`.
    Moved {
        entry: u64,
        to: Place,
    },
    /// The entry with this number is not to be replayed again.
    Retired {
        entry: u64,
    },
    /// Another request has taken the place of the writing step with this entry number.
    Replaced {
        entry: u64,
    },
    /// A person wants the steps at or under this key run again.
    Redo {
        key: String,
    },
    /// The entry's number is the question's id.
    Asked {
        key: Arc<str>,
        body: String,
    },
    /// `after` tells a line that is replayed from a new one.
    Log {
        key: Arc<str>,
        text: String,
        after: Option<Hash>,
    },
    Phase {
        title: Arc<str>,
        after: Hash,
    },
    Ended {
        at: u64,
        state: RunState,
    },
    /// A value that holds for the rest of the run, and for its forks.
    Remembered {
        name: String,
        value: String,
    },
    /// The earlier entries that this attempt has used, as the first and the length of each stretch.
    Replayed {
        stretches: Vec<(u64, u64)>,
    },
    /// Branches of an open fan-out, by token: those that it handed over next, in order, and those
    /// that lost their turn.
    Turns {
        taken: Vec<u64>,
        dropped: Vec<u64>,
    },
    /// The call in flight at this key is going to a worker, and so can outlive the attempt.
    Sent {
        key: Arc<str>,
    },
    /// This attempt takes up the call that an earlier one left with a worker, and what it owed.
    Reattached {
        key: Arc<str>,
    },
    /// A plain step is taking a while. It is for those who watch, and means nothing to a resume.
    Underway {
        step: Step,
        at: u64,
    },
}

impl Entry {
    /// The entry with a checksum, so that damage is a miss and never a wrong answer.
    pub fn encode(&self, number: u64) -> Vec<u8> {
        let payload = match self {
            Self::Finished(it) => it.outcome.as_ref().map_or(0, |answer| answer.json.len()),
            _ => 0,
        };
        let bytes = postcard::to_extend(self, Vec::with_capacity(160 + payload));
        let mut bytes = bytes.expect("entries are plain data");
        bytes.extend(checksum(number, &bytes).to_le_bytes());
        bytes
    }

    pub fn decode(number: u64, bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(Self::intact(number, bytes)?).ok()
    }

    /// The bytes before the checksum, if it holds.
    pub(super) fn intact(number: u64, bytes: &[u8]) -> Option<&[u8]> {
        let (body, sum) = bytes.split_last_chunk()?;
        (checksum(number, body) == u32::from_le_bytes(*sum)).then_some(body)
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
             Redo Asked Log Phase Ended Remembered Replayed Turns Sent Reattached Underway"
        );
        assert_eq!(variants::<Class>(), "Pure Reading Writing Once Gate Value Emit Mark");
        assert_eq!(
            variants::<Why>(),
            "new failed_before interrupted request_changed earlier_changed no_cache unreadable redo \
             changes_lost"
        );
        assert_eq!(
            variants::<RunState>(),
            "pending running waiting interrupted stopped failed completed"
        );
        assert_eq!(
            variants::<crate::ErrorKind>(),
            "failed panicked timeout truncated refused invalid_output rejected skipped invalid budget \
             quota unavailable store stopped interrupted waiting not_found conflict queue_full"
        );
    }

    /// Even with a checksum that holds, as after an unlucky fault.
    #[test]
    fn fuzz_both_readers_of_an_entry_agree() {
        let place = Place { key: "a0".into(), request: Hash::default(), after: Hash::default() };
        let step = (&place, Class::Pure, "name", Some("label"), None::<()>, None::<()>, false);
        let outcome = Ok::<_, ()>(Answer::new("1".into()));
        let bytes = postcard::to_extend(&(0_u8, step, [0_u8; 4], outcome, [0_u8; 16]), Vec::new());
        let example = String::from_utf8(bytes.unwrap()).unwrap();
        assert!(Plain::read(example.as_bytes()).is_some());
        workflow_fuzz::text(5000, &[&example, "\u{1}\u{2}\u{3}\u{7}\u{12}\u{13}"], |text| {
            let body = Vec::from_iter(text.chars().map(|c| c as u8));
            let bytes = [&body[..], &checksum(7, &body).to_le_bytes()].concat();
            assert!(Entry::decode(8, &bytes).is_none());
            let Some(entry) = Entry::decode(7, &bytes) else { return };
            assert_eq!(Entry::decode(9, &entry.encode(9)).unwrap().encode(7), entry.encode(7));
            if let Some((plain, _)) = Plain::read(&body) {
                let Entry::Finished(it) = &entry else { panic!("{entry:?}") };
                assert_eq!((&plain.place, plain.spend), (&it.step.place, it.spend));
                assert!(it.outcome.is_ok() && it.step.once.is_none() && it.approval.is_none());
            }
            crate::Event::of("run", 7, entry);
        });
    }
}
