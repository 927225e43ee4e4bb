//! Plain data that every other layer shares. Nothing here stores, waits or decides.

mod agent;
mod budget;
pub(crate) mod canonical;
mod changes;
pub(crate) mod clock;
mod error;
mod event;
mod hash;
mod info;
pub(crate) mod json;
pub(crate) mod key;
pub(crate) mod made_up;
mod money;
mod plan;
mod question;
mod runtime_id;
mod schema;

pub use agent::{Agent, Effort, Permissions};
pub use budget::{Budget, Period, Quote, SharedBudget};
pub use changes::Changes;
pub use error::{Error, ErrorKind, Result, RunError};
pub(crate) use error::{Tags, shorten};
pub use event::{Event, StepInfo, StepReport, Why};
pub(crate) use hash::Hash;
pub use info::{Failure, FanOutSummary, Preview, RetriedBy, RunInfo, RunState, Summary};
pub use key::{Key, Segment};
pub use money::{Spend, Usage, Usd};
pub use plan::{Param, Plan, Site, SiteKind};
pub use question::{Decision, Question, QuestionKind, Risk};
pub use runtime_id::RuntimeId;
pub(crate) use schema::Schema;
