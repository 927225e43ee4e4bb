//! Where runs are kept: the [`Store`] trait, SQLite, Postgres and memory.
//!
//! A store holds rows and bytes and decides races. What the bytes mean, and grouping writes into
//! commits, is the runtime's business, so a new store needs neither.

#[cfg(feature = "testing")]
pub mod conformance;
pub(crate) mod db;
mod memory;
pub(crate) mod pages;
#[cfg(feature = "postgres")]
mod postgres;
pub(crate) mod seal;
#[cfg(feature = "sqlite")]
mod sqlite;

pub use memory::Memory;
#[cfg(feature = "postgres")]
pub use postgres::Postgres;
#[cfg(feature = "sqlite")]
pub use sqlite::Sqlite;

use crate::types::{ErrorKind, RunError, RunState};
use std::{fmt, sync::Arc};

/// The result of a store call. Errors have the kind [`ErrorKind::Store`]; see [`fault`].
pub type StoreResult<T> = Result<T, RunError>;

/// The ids of [messages](Store::send) are above this, and those of other questions below.
pub const MESSAGE_IDS: u64 = 1 << 31;

/// An error for a store to return.
pub fn fault(message: impl fmt::Display) -> RunError {
    RunError::new(ErrorKind::Store, message)
}

/// Durable state shared by runners, in one process or many.
///
/// Methods may block: the runtime calls them off its async threads, with one `commit` at a time
/// for each runner. Check an implementation with `conformance::check` (feature `testing`).
///
/// # Ownership
///
/// A run in the state `Pending` or `Running` is owned by the store value that created or claimed
/// it. Once that value is gone, or its process is dead, the run reads as `Interrupted` and can be
/// claimed. Each claim raises the run's epoch, which voids every earlier [`Lease`].
pub trait Store: Send + Sync + 'static {
    /// Applies the writes in order, all or none, and returns when they are durable. It gives one
    /// [`Written`] for each; a refused write does not affect the others.
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>>;

    /// The runs that match, newest first.
    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>>;

    /// At most `limit` entries of a run's record whose number is above `after`, in order.
    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>>;

    /// The number of a run's last entry, or 0. Unless a store knows better, they are all read.
    fn last_entry(&self, run: u64) -> StoreResult<u64> {
        pages::each_entry(self, run, 0, |_, _| {})
    }

    /// What was last [put](Change::Put) under `name`.
    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>>;

    /// The questions that match, by run and then by id.
    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>>;

    /// Keeps a message for a run, whoever owns that, and returns when it is durable. It is a question
    /// that is decided from the start, with an empty decision: it counts among the run's decisions,
    /// and its id is [`MESSAGE_IDS`] plus their new number.
    ///
    /// Gives false if the run is gone or has had a message with this key. Unless a
    /// store says how, it takes no messages.
    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        let _ = (run, key, body);
        Err(fault("this store takes no messages: it does not implement `Store::send`"))
    }

    /// Which runs have been made, claimed, halted, decided, sent to or deleted, by anyone, since
    /// the call that gave the cursor `after`. A runner asks about a hundred times a second, so
    /// this must be quick. If the store cannot tell, the runner reads all its runs now and then.
    fn news(&self, after: Option<u64>) -> StoreResult<News> {
        let _ = after;
        Ok(News::default())
    }

    /// Whether calls can block. If not, the runtime makes them in place, which also lets tests
    /// run on a paused clock.
    fn blocks(&self) -> bool {
        true
    }

    /// For a store whose owners live by a lease: `None` while this one's may have run out, and
    /// after that a new number. The runtime then checks that it still has a run before it starts
    /// another step. It is called for every step, and must not block.
    fn tenure(&self) -> Option<u64> {
        Some(0)
    }

    /// The file that holds it, which a sandbox keeps from agents with all that begin with its name.
    fn file(&self) -> Option<&std::path::Path> {
        None
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        S::commit(self, writes)
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        S::runs(self, query)
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        S::entries(self, run, after, limit)
    }

    fn last_entry(&self, run: u64) -> StoreResult<u64> {
        S::last_entry(self, run)
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        S::blob(self, run, name)
    }

    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>> {
        S::questions(self, query)
    }

    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        S::send(self, run, key, body)
    }

    fn news(&self, after: Option<u64>) -> StoreResult<News> {
        S::news(self, after)
    }

    fn blocks(&self) -> bool {
        S::blocks(self)
    }

    fn tenure(&self) -> Option<u64> {
        S::tenure(self)
    }

    fn file(&self) -> Option<&std::path::Path> {
        S::file(self)
    }
}

/// What [`Store::news`] gives.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// For the next call.
    pub cursor: Option<u64>,
    /// The runs' numbers, or `None` if any run may have changed.
    pub runs: Option<Vec<u64>>,
}

/// A run as of one epoch: the owner's right to write, or what a claimant last saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The run's number.
    pub run: u64,
    /// The epoch.
    pub epoch: u64,
}

/// One request to change the store.
#[derive(Clone, Debug)]
pub enum Write {
    /// Makes a run at epoch 1 and applies the changes to it. Refused if the runtime has this id.
    Create {
        /// The agent runtime that it belongs to.
        runtime: String,
        /// The workflow's name.
        workflow: String,
        /// Without one, it is `WORKFLOW:N` for the next unused N of this runtime and workflow.
        id: Option<String>,
        /// Its first changes. Until they say otherwise it is `Pending`, with empty details.
        changes: Vec<Change>,
    },
    /// Takes the run at the next epoch as `Pending`, clears its halt and applies the changes.
    /// Refused if the epoch has moved, the run has a living owner, or the record has reached the
    /// first entry that this would add: an owner that was taken for dead has written since.
    Claim(Lease, Vec<Change>),
    /// The owner's changes. Refused if the epoch has moved or the run has been released.
    Change(Lease, Vec<Change>),
    /// Asks the owner to halt; `Stop` outranks `Drain`. Refused if the epoch has moved.
    Halt(Lease, Halt),
    /// Decides a question and counts the decision on its run. Refused if the question is unknown,
    /// decided or closed.
    Decide {
        /// The run's number.
        run: u64,
        /// The question's id.
        id: u64,
        /// The decision.
        decision: String,
    },
    /// Like [`Change::Put`], for a worker that does not own the run. Refused if the run is gone.
    Leave {
        /// The run's number.
        run: u64,
        /// The name.
        name: String,
        /// The bytes.
        bytes: Vec<u8>,
    },
    /// Removes a run with all that it holds; its number is never used again. Refused if the
    /// epoch has moved or the run has a living owner.
    Delete(Lease),
}

#[cfg(any(feature = "sqlite", feature = "postgres"))]
impl Write {
    /// Whether it only marks a place in the queue, as a runner that merely reads also sends.
    fn is_empty(&self) -> bool {
        matches!(self, Self::Change(_, changes) if changes.is_empty())
    }

    /// The run that it is [news](Store::news) of, if it does not take that run.
    fn news(&self) -> Option<u64> {
        match self {
            Self::Halt(lease, _) | Self::Delete(lease) => Some(lease.run),
            Self::Decide { run, .. } => Some(*run),
            _ => None,
        }
    }
}

/// A change that only a run's owner can make.
#[derive(Clone, Debug)]
pub enum Change {
    /// Adds an entry to the record, under a number from 1 to `u32::MAX` above all earlier ones.
    Append(u64, Vec<u8>),
    /// Keeps bytes under a name, in place of any that were there.
    Put(String, Vec<u8>),
    /// Opens a question.
    Ask {
        /// Its id, new in this run.
        id: u64,
        /// The key of the step that asks.
        key: String,
        /// What is asked.
        body: String,
    },
    /// Closes the question with this id, decided or not.
    Close(u64),
    /// Sets the state and the details. Any state but `Pending` and `Running` releases the run.
    State(RunState, String),
}

impl Change {
    /// The number of the first entry that these add, or `u64::MAX`.
    fn first_entry(changes: &[Self]) -> u64 {
        let number = |change: &Self| match change {
            Self::Append(number, _) => Some(*number),
            _ => None,
        };
        changes.iter().find_map(number).unwrap_or(u64::MAX)
    }
}

/// What became of a [`Write`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Written {
    /// It was applied.
    Done,
    /// A `Create` or `Claim` was applied, and this is the run after it.
    Owner(Box<RunRow>),
    /// It changed nothing.
    Refused,
}

/// A request that a run end early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Halt {
    /// Start no more steps, and keep those in flight.
    Drain,
    /// Cancel the steps in flight too.
    Stop,
}

#[cfg(any(feature = "sqlite", feature = "postgres"))]
impl Halt {
    /// From the number that SQL stores keep: 0 for none, and then in order.
    fn from_rank(rank: u8) -> Option<Self> {
        (rank > 0).then_some(if rank == 1 { Self::Drain } else { Self::Stop })
    }
}

/// The format that SQL stores are written in. Format 1 has the same tables, but its entries lack
/// fields, and a release that knows only that format must not read the newer ones. So an older store
/// is read as it is, and its number is raised before the first write.
#[cfg(any(feature = "sqlite", feature = "postgres"))]
const FORMAT: i32 = 2;

#[cfg(any(feature = "sqlite", feature = "postgres"))]
fn check_format(found: i32) -> Result<(), String> {
    if (1..=FORMAT).contains(&found) {
        return Ok(());
    }
    Err(format!("it has format {found} and this program reads 1 to {FORMAT}; use a newer release"))
}

/// A stored run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunRow {
    /// Its number, which rises with each new run, and its epoch.
    pub lease: Lease,
    /// The agent runtime that it belongs to.
    pub runtime: String,
    /// Its id within that runtime.
    pub id: String,
    /// The workflow's name.
    pub workflow: String,
    /// Its state; `Interrupted` if its owner is gone.
    pub state: RunState,
    /// The halt asked of the owner at this epoch.
    pub halt: Option<Halt>,
    /// How many of its questions have been decided, and messages sent to it.
    pub decisions: u64,
    /// When it was made, in milliseconds since 1970.
    pub created: u64,
    /// When its state was last set, likewise.
    pub updated: u64,
    /// The runtime's notes on it.
    pub details: String,
}

/// Which runs to read. Each field that is set narrows the choice.
#[derive(Clone, Debug, Default)]
pub struct RunQuery {
    /// Runs with one of these numbers.
    pub numbers: Option<Vec<u64>>,
    /// Runs of this agent runtime.
    pub runtime: Option<String>,
    /// Runs with this id.
    pub id: Option<String>,
    /// Runs of this workflow.
    pub workflow: Option<String>,
    /// Runs in one of these states.
    pub states: Option<Vec<RunState>>,
    /// At most this many.
    pub limit: Option<usize>,
}

/// A stored question.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuestionRow {
    /// The run's number.
    pub run: u64,
    /// Its id in that run.
    pub id: u64,
    /// The key of the step that asks.
    pub key: String,
    /// What is asked.
    pub body: String,
    /// The decision, once there is one.
    pub decision: Option<String>,
    /// Whether the owner has closed it.
    pub closed: bool,
}

/// Which questions to read. Each field that is set narrows the choice.
#[derive(Clone, Debug, Default)]
pub struct QuestionQuery {
    /// Those of this agent runtime's runs.
    pub runtime: Option<String>,
    /// Those of this run.
    pub run: Option<u64>,
    /// Those asked at this key.
    pub key: Option<String>,
    /// Only those that are not closed.
    pub open: bool,
    /// Those decided after their run had this many decisions.
    pub decided_after: Option<u64>,
    /// With `run`: the ids among which they are. It spares a search, and a store may ignore it.
    pub ids: Option<std::ops::Range<u64>>,
}

fn now_ms() -> u64 {
    crate::types::clock::micros(std::time::SystemTime::now()) / 1000
}
