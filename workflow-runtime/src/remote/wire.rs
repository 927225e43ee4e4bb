//! What a run's owner and a worker leave for each other in the store.

use super::Ticket;
use crate::engine::{Attachment, Repair, Reply, Request};
use crate::record::Step;
use crate::store::db::Db;
use crate::types::{Error, ErrorKind, Quote, Result, Spend, Usage, Usd};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{collections::VecDeque, mem, time::Duration};

/// The owner's request. Once the call is over or unwanted, the owner empties it.
pub(super) const ORDER: &str = "order";
/// The worker's [`Report`].
pub(super) const REPORT: &str = "report";
/// With a number from 0 up: the [`Action`]s that the worker has left before its report.
pub(super) const ACTIONS: &str = "actions/";
/// The owner's [`Grant`].
pub(super) const GRANT: &str = "grant";
/// A count that the worker raises for as long as it executes the call.
pub(super) const HEARTBEAT: &str = "pulse";
/// Present once the owner wants the call given up. The order is too large to read again and again.
pub(super) const RECALL: &str = "recall";

/// How often each side looks for the other's news while a call is going.
pub(super) const POLL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub step: Step,
    pub request: Request,
    /// What is left of the step's limit. Time in a queue does not count.
    pub timeout: Option<Duration>,
    #[serde(default)]
    pub recorded: Recorded,
}

/// The work that the step has recorded, for a worker to go on from.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Recorded {
    /// How many turns come before these.
    pub index: u32,
    pub turns: VecDeque<String>,
    /// Each with how many turns come before it, and its index among the last one's calls.
    pub calls: Vec<((u32, u32), Result<Value>)>,
    pub cost: Option<Usd>,
}

/// That a worker has begun, and in the end its last actions and its outcome.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    /// False only in the report that stands for none.
    pub begun: bool,
    #[serde(rename = "deeds")]
    pub actions: Vec<Action>,
    pub outcome: Option<Outcome>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Action {
    Log(String),
    Charge(Usage, Option<Usd>),
    Forfeit,
    AtRisk(Option<Spend>),
    /// The worker waits for a [`Grant`].
    Reserve(Quote, Option<String>),
    /// It waits for one too, but its executor goes on meanwhile.
    TopUp(Quote, String),
    /// With how many turns come before it, its transcript, and whether a person would count it.
    Turn(u32, String, Vec<Value>, bool),
    /// A call of the latest turn: its index, name, arguments and outcome.
    Call(u32, String, Value, Result<Value>),
    /// Whether the text so far is void, and more text.
    Text(bool, String),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    pub reply: Result<Reply>,
    pub transcript: Vec<Value>,
    pub took: Duration,
    /// Whether the executor was stopped short, so that its charges may not be all.
    pub cut_off: bool,
}

/// The answer to the last of this many lists of [`ACTIONS`].
pub(super) type Grant = (usize, Result<()>);

impl Order {
    /// JSON, but for the attachments, whose bytes it would make four times as long.
    pub(super) fn encode(mut self) -> Result<Vec<u8>> {
        let attachments = mem::take(&mut self.request.attachments);
        let repairs = self.request.repairs.iter().map(|it| (&it.reply, &it.message));
        let json = serde_json::to_string(&(&self, Vec::from_iter(repairs)))?;
        Ok(postcard::to_extend(&(json, attachments), Vec::new())?)
    }

    /// Gives `None` if it has been withdrawn.
    pub async fn read(db: &Db, ticket: &Ticket) -> Result<Option<Self>> {
        let missing = || Error::new(ErrorKind::NotFound, "the worker's store lacks the call");
        let bytes = blob(db, ticket, ORDER).await?.ok_or_else(missing)?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let (json, attachments): (&str, Vec<Attachment>) = postcard::from_bytes(&bytes)?;
        let (mut order, repairs): (Self, Vec<_>) = serde_json::from_str(json)?;
        let repairs = repairs.into_iter().map(|(reply, message)| Repair { reply, message });
        (order.request.attachments, order.request.repairs) = (attachments, repairs.collect());
        Ok(Some(order))
    }
}

pub(super) async fn read<T: DeserializeOwned>(
    db: &Db,
    ticket: &Ticket,
    part: &str,
) -> Result<Option<T>> {
    let bytes = blob(db, ticket, part).await?.filter(|bytes| !bytes.is_empty());
    Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
}

async fn blob(db: &Db, ticket: &Ticket, part: &str) -> Result<Option<Vec<u8>>> {
    let (run, name) = (ticket.run, ticket.blob(part));
    db.read(move |store| store.blob(run, &name)).await
}
