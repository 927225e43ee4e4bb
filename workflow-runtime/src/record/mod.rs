//! A run's append-only record: its format, and what a resume makes of it.

mod canonical;
mod entry;
mod extent;
mod hash;
mod journal;
mod load;
mod node;
mod pools;
mod replay;

pub(crate) use canonical::encode as canonical;
pub(crate) use entry::{Answer, Class, Entry, Finished, Place, Step};
pub(crate) use extent::Extent;
pub(crate) use hash::Hash;
pub(crate) use journal::{Batch, Journal};
pub(crate) use load::{History, Once, each_entry};
pub(crate) use replay::{Found, Recorded, Replay, Wanted};
