//! The error of steps and workflows, and the runner's standard-library twin of it.

use super::{Changes, json};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use std::{any::Any, fmt, sync::Arc, time::Duration};

/// The result of a step, a branch or a workflow.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form that code can match on.
// Records store the position of a variant, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A step, an executor or the workflow itself returned an error.
    Failed,
    /// A step or a branch panicked.
    Panicked,
    /// A step outlived its `.timeout`.
    Timeout,
    /// The model ran out of tokens or turns. [`Error::text`] has what it wrote.
    Truncated,
    /// The model declined to answer. [`Error::text`] has what it wrote.
    Refused,
    /// The answer did not fit the schema, even after repairs. [`Error::text`] has the last one.
    InvalidOutput,
    /// A person turned down a gate.
    Rejected,
    /// A `fail_fast` fan-out never started this branch.
    Skipped,
    /// An argument, an id or a use of the API is wrong.
    Invalid,
    /// The budget is used up. Ends the run.
    Budget,
    /// The provider's quota is used up, or it rejects the key. Ends the run.
    Quota,
    /// Something that the run cannot do without is missing, such as an executor. Ends the run.
    Unavailable,
    /// The store failed, or another owner has taken the run. Ends the run.
    Store,
    /// The run was stopped.
    Stopped,
    /// The run was drained or its runner shut down; it can be resumed.
    Interrupted,
    /// The run waits: for a person, a message or a shared budget.
    Waiting,
    /// No such run, workflow or question.
    NotFound,
    /// The run has another owner or other input, or the question is already decided.
    Conflict,
    /// The runner's queue of pending runs is full.
    QueueFull,
    /// This build cannot go on with the run: what is stored no longer fits its type, or two `once`
    /// steps have one name. Ends the run, which a build that can do so recovers.
    Halted,
}

impl ErrorKind {
    /// Whether this ends the whole run. Such an error latches: ignoring it starts no further step.
    pub fn is_run_fatal(self) -> bool {
        use ErrorKind::*;
        matches!(self, Budget | Quota | Unavailable | Store | Stopped | Interrupted | Halted)
    }
}

/// The error of a step, a branch or a workflow.
///
/// `?` converts any standard error or string into it. For that to compile it cannot be a
/// [`std::error::Error`] itself; [`Error::into_std`] gives one.
///
/// ```
/// use workflow_runtime::{ErrorKind, Result};
///
/// fn port(text: &str) -> Result<u16> {
///     Ok(text.parse()?)
/// }
/// assert_eq!(port("http").unwrap_err().kind(), ErrorKind::Failed);
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<Details>);

// Only plain data, so that a replayed failure equals the live one.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    key: Option<String>,
    text: Option<String>,
    not_performed: bool,
    changes: Option<Box<Changes>>,
    #[serde(skip)]
    tags: Tags,
}

/// The fields that an entry keeps apart from its error, whose own layout is fixed by position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Tags {
    permanent: bool,
    /// As JSON.
    data: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct RetryAfter {
    retry_after: Duration,
}

/// If its provider does not say.
const QUOTA_WAIT: Duration = Duration::from_secs(600);

/// An error in a format that names its fields.
#[derive(Serialize, Deserialize)]
struct Named<D> {
    #[serde(flatten)]
    details: D,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    permanent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    data: Option<String>,
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Tags { permanent, data } = self.0.tags.clone();
        // Without them it must stay a struct: a step's request may hold an error.
        if serializer.is_human_readable() && (permanent || data.is_some()) {
            return Named { details: &*self.0, permanent, data }.serialize(serializer);
        }
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return Arc::deserialize(deserializer).map(Self);
        }
        let Named { details, permanent, data } = Named::deserialize(deserializer)?;
        Ok(Self(Arc::new(Details { tags: Tags { permanent, data }, ..details })))
    }
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.to_string(),
            key: None,
            text: None,
            not_performed: false,
            changes: None,
            tags: Tags::default(),
        }))
    }

    /// An ordinary failure.
    pub fn msg(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// States that the step's effect certainly did not happen. A `once` step then fails with this
    /// error rather than wait for a person, and the step's approval is not used up.
    #[must_use]
    pub fn not_performed(self) -> Self {
        self.edit(|details| details.not_performed = true)
    }

    /// States that trying again is of no use, so `retries` does not.
    #[must_use]
    pub fn permanent(self) -> Self {
        self.edit(|details| details.tags.permanent = true)
    }

    /// Attaches a value for the workflow to read with [`data`](Self::data), live or replayed. If
    /// the value cannot be stored, the message says so instead.
    ///
    /// ```
    /// use workflow_runtime::prelude::*;
    ///
    /// #[derive(Debug, PartialEq, Serialize, Deserialize)]
    /// enum Declined { Expired, NoFunds }
    ///
    /// let error = Error::msg("the card was declined").with_data(&Declined::Expired);
    /// assert_eq!(error.data(), Some(Declined::Expired));
    /// ```
    #[must_use]
    pub fn with_data(self, value: &(impl Serialize + ?Sized)) -> Self {
        self.edit(|details| match json::write(value) {
            Ok(json) => details.tags.data = Some(json),
            Err(cause) => details.message += &format!(" (its data cannot be stored: {cause})"),
        })
    }

    /// States when a [`Quota`](ErrorKind::Quota) will be there again, for a run that
    /// [waits for it](crate::Launch::wait_for_quota). It takes the place of other data.
    #[must_use]
    pub fn retry_after(self, wait: Duration) -> Self {
        self.with_data(&RetryAfter { retry_after: wait })
    }

    /// What [`with_data`](Self::with_data) attached, if it reads as a `T`.
    pub fn data<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(self.0.tags.data.as_deref()?).ok()
    }

    /// Puts `context` in front of the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{context}: {}", details.message))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The message, with those of its causes.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Whether it is marked [`not_performed`](Self::not_performed).
    pub fn is_not_performed(&self) -> bool {
        self.0.not_performed
    }

    /// The key of the step or branch that failed.
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    /// What the model wrote, if its answer was truncated, refused or invalid.
    pub fn text(&self) -> Option<&str> {
        self.0.text.as_deref()
    }

    /// What an isolated agent had changed by the time that it failed.
    pub fn changes(&self) -> Option<&Changes> {
        self.0.changes.as_deref()
    }

    /// The same error as a [`std::error::Error`].
    pub fn into_std(self) -> RunError {
        RunError(self)
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn panicked(payload: Box<dyn Any + Send>) -> Self {
        let message = payload.downcast_ref::<String>().map(String::as_str);
        let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Self::new(ErrorKind::Panicked, format_args!("panicked: {message}"))
    }

    pub(crate) fn perhaps_performed(self) -> Self {
        self.edit(|details| details.not_performed = false)
    }

    /// Whether `retries` may try its step again.
    pub(crate) fn is_transient(&self) -> bool {
        use ErrorKind::{Invalid, Rejected, Skipped};
        let is_final =
            self.kind().is_run_fatal() || matches!(self.kind(), Invalid | Rejected | Skipped);
        !(is_final || self.0.tags.permanent)
    }

    /// How long to wait before trying a used-up quota again. No wait mends a rejected key.
    pub(crate) fn quota_wait(&self) -> Option<Duration> {
        let wait = self.data().map_or(QUOTA_WAIT, |it: RetryAfter| it.retry_after);
        (self.kind() == ErrorKind::Quota && !self.0.tags.permanent)
            .then(|| wait.max(Duration::from_secs(1)))
    }

    /// Whether it is no outcome of its step, which was only cut off or is no longer wanted.
    pub(crate) fn is_interruption(&self) -> bool {
        self.kind().is_run_fatal() || self.kind() == ErrorKind::Skipped
    }

    pub(crate) fn followed_by(self, remark: impl fmt::Display) -> Self {
        self.edit(|details| details.message = format!("{}; {remark}", details.message))
    }

    pub(crate) fn tags(&self) -> &Tags {
        &self.0.tags
    }

    pub(crate) fn with_tags(self, tags: Tags) -> Self {
        self.edit(|details| details.tags = tags)
    }

    pub(crate) fn with_text(self, text: String) -> Self {
        self.edit(|details| details.text = Some(text))
    }

    pub(crate) fn with_changes(self, changes: Changes) -> Self {
        self.edit(|details| details.changes = Some(changes.into()))
    }

    /// Small enough for a summary, which every list of runs reads.
    pub(crate) fn brief(&self) -> Self {
        self.clone().edit(|details| {
            (details.text, details.changes, details.tags.data) = (None, None, None);
            details.message = shorten(&details.message, 1000);
        })
    }

    /// Names the place of failure, unless a place further in is already named.
    pub(crate) fn at(self, key: &str) -> Self {
        if self.0.key.is_some() {
            self
        } else {
            self.edit(|details| details.key = Some(key.into()))
        }
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

pub(crate) fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Error {
    fn from(error: E) -> Self {
        let error = error.into();
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            let cause = cause.to_string();
            // Many errors already quote their cause.
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::msg(message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.kind())?;
        if let Some(key) = self.key() {
            write!(f, " at {key}")?;
        }
        write!(f, ": {self}")
    }
}

/// The error of a runner or a store: an [`Error`] that is also a [`std::error::Error`].
#[derive(Clone, PartialEq, Eq)]
pub struct RunError(Error);

impl RunError {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Error::new(kind, message))
    }

    /// The error inside, with its kind. (`?` makes an ordinary failure of it, so that one run's
    /// end does not end another.)
    pub fn into_inner(self) -> Error {
        self.0
    }
}

impl std::ops::Deref for RunError {
    type Target = Error;

    fn deref(&self) -> &Error {
        &self.0
    }
}

impl fmt::Display for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.key() {
            Some(key) => write!(f, "{} (at {key})", self.0),
            None => self.0.fmt(f),
        }
    }
}

impl fmt::Debug for RunError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for RunError {}
