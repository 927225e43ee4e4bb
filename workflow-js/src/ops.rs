//! What the prelude reports of a script. Everything happens at a *point*: the start, the end of a
//! call, the start of an item of a fan-out, or a join.

use crate::sandbox::Thrown;
use serde::Deserialize;
use workflow_runtime::{Effort, ErrorKind, Message, Risk};

pub(crate) type Point = u64;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Op {
    /// At a point, work whose end is the other point.
    Start(Point, Point, Work),
    /// At a point, a `parallel`, `pipeline` or child script: its join, how many items it has, and
    /// unless it is a child, its name. The items' points are numbered on from the join's.
    Split(Point, Point, u32, Option<String>),
    /// At a point, a `Promise.all` or the like, and its join.
    Gather(Point, Point),
    /// The script has been told that this work has ended.
    Heard(Point),
    /// The script has come to this join, from those points.
    Joined(Point, Vec<Point>),
    /// The timer that would end at this point is no longer wanted.
    Clear(Point),
    /// Of the fan-out with this join, the item with this index has ended at that point, by throwing
    /// or not.
    Item(Point, u32, Point, Option<Thrown>),
    Log(Point, String),
    Phase(Point, String),
    /// With the result as JSON.
    Returned(Point, #[serde(skip)] String),
    /// With the kind of the runtime's error, if it is one.
    Threw(Thrown, Option<ErrorKind>),
}

/// Values from the script stay JSON text here, so that a wrong one fails only its own call.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Work {
    Agent(Box<Call>),
    Sh(ShellLine),
    /// Milliseconds.
    Sleep(u64),
    Approve(Risk, String),
    /// A question and a schema.
    Ask(String, String),
    /// A name, and a timeout in milliseconds.
    Receive(String, Option<u64>),
    Emit(String),
    Patched(String),
    /// The name of a workflow of the host's, its input, and what to say if there is none.
    Workflow(String, String, String),
}

#[derive(Debug, Deserialize)]
pub(crate) struct Call {
    pub prompt: String,
    pub label: Option<String>,
    pub phase: Option<String>,
    pub schema: Option<String>,
    pub model: Option<String>,
    pub fallback: Vec<String>,
    pub effort: Option<Effort>,
    #[serde(rename = "type")]
    pub agent_type: Option<String>,
    pub isolated: bool,
    pub retries: u32,
    pub detailed: bool,
    /// The end of the call whose conversation it continues.
    pub continuing: Option<Point>,
    pub history: Vec<Message>,
    #[serde(default)]
    pub disallowed: Vec<String>,
    pub clamp: Option<Vec<String>>,
    /// Whether the script has asked for an approval that it does not wait for.
    #[serde(default)]
    pub gated: bool,
}

/// What an `sh()` call asks for; see [`Script::shell`](crate::Script::shell).
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ShellLine {
    /// The command line.
    pub line: String,
    /// Whether it says that it changes things.
    pub writes: bool,
    /// The key under which it is to happen once.
    pub once: Option<String>,
    /// Its directory, if that is not the run's.
    pub cwd: Option<String>,
    /// Its name in progress and reports.
    pub label: Option<String>,
    /// How long it may take.
    pub timeout_ms: u64,
}
