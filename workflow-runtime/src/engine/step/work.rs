//! What a construct brings to its [phases](super::phases).

use super::{ActiveStep, OnceOptions};
use crate::engine::{gate::Approval, run::StandIn};
use crate::record::{Class, Entry, Finished};
use crate::types::{Hash, Result};
use futures_util::future::BoxFuture;
use std::{sync::Arc, time::Duration};

/// A construct before it has a key.
pub(crate) struct Spec {
    pub class: Class,
    pub name: Arc<str>,
    /// An error here fails the step when it is to execute.
    pub request: Result<Hash>,
    /// See [`Step::arguments`](crate::record::Step::arguments). Unless it is set, the whole request counts as arguments.
    pub arguments: Option<Hash>,
    pub label: Option<Arc<str>>,
    pub phase: Option<Arc<str>>,
    pub once: Option<Box<OnceOptions>>,
    /// The approvals among its arguments.
    pub approvals: Vec<Arc<Approval>>,
    pub no_cache: bool,
    pub retries: u32,
    pub timeout: Option<Duration>,
}

impl Spec {
    pub fn new(class: Class, name: &str, request: Result<Hash>) -> Self {
        Self {
            class,
            name: name.into(),
            request,
            arguments: None,
            label: None,
            phase: None,
            once: None,
            approvals: Vec::new(),
            no_cache: false,
            retries: 0,
            timeout: None,
        }
    }
}

/// What differs between a `#[step]`, an agent call, a gate and a value.
pub(crate) trait Work: Send {
    /// Keeps the value of this JSON if it fits the construct's type, and otherwise says why not.
    fn accept(&mut self, json: &str) -> Result<(), String>;

    /// Does the work, and keeps its value. `None` sends the step back to be resolved again. An error
    /// ends the run, and nothing is stored.
    fn perform<'a>(
        &'a mut self,
        step: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>>;

    /// How a dry run can make up its result.
    fn stand_in(&self) -> Option<StandIn<'_>> {
        None
    }
}

/// An outcome that is yet to be stored.
pub(crate) struct Performed {
    /// Not shared yet. By value, it would be in the state of each waiting step four times over.
    pub finished: Arc<Finished>,
    pub transcript: Option<Vec<u8>>,
    /// Entries to store just before it.
    pub first: Vec<Entry>,
    /// Called once it is stored, and otherwise dropped.
    pub then: Option<Box<dyn FnOnce() + Send>>,
}

impl From<Finished> for Performed {
    fn from(finished: Finished) -> Self {
        Self { finished: Arc::new(finished), transcript: None, first: Vec::new(), then: None }
    }
}
