//! The format of what a run stores: the entries of its record, its details and its questions.

mod account;
mod batch;
mod claim;
mod codec;
mod details;
mod entry;
mod events;
mod extent;
mod question;
mod race;
mod session;
pub(crate) mod text;

pub(crate) use account::{Account, Share};
pub(crate) use batch::Batch;
pub(crate) use claim::{Claim, ClaimState};
pub(crate) use codec::Head;
pub(crate) use details::Details;
pub(crate) use entry::{Answer, Class, Entry, Finished, Link, Links, Place, Step, Withheld};
pub(crate) use extent::Extent;
pub(crate) use question::{Body, Decided, POLICY, Sent, parse, stored};
pub(crate) use race::{RACE, Raced};
pub(crate) use session::{CallNumber, SessionEnd, Turn, Within, Worked};
