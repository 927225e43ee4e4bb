//! A checked script, and how it is to run.

use crate::ShellLine;
use crate::role::{self, AgentTypes, Role};
use crate::sandbox::{Limits, Sandbox, Thrown, eval};
use crate::source::{Source, invalid};
use futures_util::future::BoxFuture;
use rquickjs::{Function, Promise};
use serde::{Deserialize, Serialize};
use std::{fmt, path::Path, sync::Arc};
use workflow_runtime::{Agent, Ctx, Error, ErrorKind, Result, RunError, Workflow};

type Shell = dyn Fn(&mut Ctx, ShellLine) -> BoxFuture<'_, Result<serde_json::Value>> + Send + Sync;

/// A script whose syntax and `meta` have been checked. Clones are cheap.
#[derive(Clone)]
pub struct Script {
    pub(crate) source: Arc<Source>,
    pub(crate) limits: Limits,
    pub(crate) agent_types: Arc<AgentTypes>,
    pub(crate) shell: Option<Arc<Shell>>,
    pub(crate) needs_an_answer: bool,
    meta: Arc<Meta>,
}

/// What a script says of itself in `export const meta`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Meta {
    /// The name that its runs are stored under.
    pub name: String,
    /// What it does.
    #[serde(default)]
    pub description: String,
    /// When it is of use.
    pub when_to_use: Option<String>,
    /// The parts of its work.
    #[serde(default, deserialize_with = "phases")]
    pub phases: Vec<Phase>,
}

/// A title may stand for its phase.
fn phases<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Phase>, D::Error> {
    let read = |phase| match phase {
        serde_json::Value::String(title) => Ok(Phase { title, detail: None, model: None }),
        phase => serde_json::from_value(phase).map_err(serde::de::Error::custom),
    };
    Vec::deserialize(deserializer)?.into_iter().map(read).collect()
}

/// A part of a script's work, as its [`Meta`] announces it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Phase {
    /// The title that the script gives to `phase()`.
    pub title: String,
    /// What happens in it.
    pub detail: Option<String>,
    /// The model that it says it uses.
    pub model: Option<String>,
}

impl Script {
    /// Reads and checks a file. None of the script's body runs.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, RunError> {
        Source::read(path.as_ref()).and_then(Self::check).map_err(Error::into_std)
    }

    /// Loads the script of this name from `.claude/workflows/`, here or else in the home directory.
    /// If there is none, the error has the kind [`NotFound`](ErrorKind::NotFound).
    pub fn find(name: &str) -> Result<Self, RunError> {
        let file = crate::library::by_name(None, name);
        Self::load(file.map_err(|missing| RunError::new(ErrorKind::NotFound, missing))?)
    }

    /// Checks a script's text, which errors will call `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, RunError> {
        Source::new(name, text).and_then(Self::check).map_err(Error::into_std)
    }

    /// What it says of itself.
    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// Its file as an absolute path, if it was [loaded](Self::load).
    pub fn path(&self) -> Option<&Path> {
        self.source.path.as_deref()
    }

    /// Its text.
    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// A hash of its text, whatever its line endings. A run
    /// [remembers](workflow_runtime::Runner::remembered) each text that it has run as
    /// `script/VERSION`.
    pub fn version(&self) -> String {
        self.source.version()
    }

    /// Sets what its own code may use.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Decides which agent answers each `agent()` call, and so with which tools and model. The
    /// default is [`Role::agent`]. An error is thrown in the script.
    #[must_use]
    pub fn agents(
        self,
        agent_types: impl Fn(&Role<'_>) -> Result<Agent> + Send + Sync + 'static,
    ) -> Self {
        Self { agent_types: Arc::new(agent_types), ..self }
    }

    /// Gives the script its `sh()`. `run` makes one step of each call, and gives what it returns.
    #[must_use]
    pub fn shell(
        self,
        run: impl Fn(&mut Ctx, ShellLine) -> BoxFuture<'_, Result<serde_json::Value>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { shell: Some(Arc::new(run)), ..self }
    }

    /// Fails the script if it has called agents and none has answered, whatever it returns.
    #[must_use]
    pub fn fail_without_an_answer(self) -> Self {
        Self { needs_an_answer: true, ..self }
    }

    /// The workflow to start, register or [call](Workflow::call). Its input is the script's `args`,
    /// where `null` stands for none.
    pub fn workflow(&self) -> Workflow {
        let script = self.clone();
        Workflow::dynamic(&self.meta.name, self.source.text.as_bytes(), move |ctx, args| {
            Box::pin(crate::drive::run(script.clone(), ctx, args))
        })
        .with_source(&self.source.text)
    }

    pub(crate) fn check(source: Source) -> Result<Self> {
        let limits = Limits::default();
        let sandbox = Sandbox::new(limits)?;
        let explain = |thrown: Thrown| invalid(thrown.explain([&source]));
        let compiled =
            sandbox.run(|ctx| eval::<Function<'_>>(ctx, &source.name, source.program()).map(drop));
        compiled.map_err(explain)?;

        let json = sandbox.run(|ctx| {
            let meta: Promise<'_> =
                eval::<Function<'_>>(ctx, "", source.meta_program())?.call(())?;
            let json = ctx.json_stringify(meta.finish::<rquickjs::Value<'_>>()?)?;
            json.map_or(Ok(String::new()), |json| json.to_string())
        });
        let json = json.map_err(|Thrown { text, .. }| {
            let text =
                format!("`meta` must be a plain literal, with no variables or calls: {text}");
            explain(Thrown { text, ..Thrown::default() })
        })?;
        let meta = serde_json::from_str(&json).and_then(serde_json::from_value::<Meta>);
        let meta =
            meta.map_err(|error| invalid(format_args!("{}: in `meta`: {error}", source.name)))?;
        if meta.name.trim().is_empty() {
            return Err(invalid(format_args!("{}: in `meta`: the name is blank", source.name)));
        }
        Ok(Self {
            source: source.into(),
            limits,
            agent_types: Arc::new(role::plain),
            shell: None,
            needs_an_answer: false,
            meta: meta.into(),
        })
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Script").field("file", &self.source.name).finish_non_exhaustive()
    }
}
