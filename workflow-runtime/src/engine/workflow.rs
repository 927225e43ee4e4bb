//! A workflow as a value that a runner can start, and its input.

use super::{Ctx, workflow_tool::Describe};
use crate::types::{Error, ErrorKind, Hash, Plan, Result, RunError, json, shorten};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::{Value, value::RawValue};
use std::collections::BTreeMap;
use std::{fmt, marker::PhantomData, sync::Arc};

/// A workflow bound to its input. It gives its result as JSON.
pub(crate) type Main = Box<dyn for<'c> FnOnce(&'c mut Ctx) -> BoxFuture<'c, Result<String>> + Send>;

/// In place of a package's name.
const DYNAMIC: &str = "(dynamic)";

type Bind = dyn Fn(&str) -> Result<Main> + Send + Sync;

/// A workflow that can be started from JSON, as `review::workflow()` gives it.
/// [Register](crate::RunnerBuilder::register) it, and a runner can resume its runs by id.
pub struct Workflow<T = Value> {
    name: Arc<str>,
    /// The Cargo package that defines it.
    pub(crate) package: &'static str,
    plan: Option<&'static Plan>,
    /// For each of the plan's parameters, its schema if it has one.
    pub(super) params: fn() -> Vec<Option<Describe>>,
    source: Option<Arc<str>>,
    bind: Arc<Bind>,
    output: PhantomData<fn() -> T>,
}

impl Workflow {
    /// A workflow that is not a `#[workflow]` function, such as a script. It takes any JSON, and its
    /// steps are numbered as they run. Give it a `version` that changes whenever its code does.
    pub fn dynamic<F>(name: &str, version: &[u8], main: F) -> Self
    where
        F: for<'c> Fn(&'c mut Ctx, Value) -> BoxFuture<'c, Result<Value>> + Send + Sync + 'static,
    {
        let digest = Hash::of_bytes(version).digest();
        let code = Arc::new((name.to_owned(), main));
        Self::new(name, DYNAMIC, None, move |input| {
            let (code, input) = (code.clone(), parse(input)?);
            Ok(Box::new(move |ctx| {
                Box::pin(async move {
                    let mut ctx = ctx.__enter(&code.0, digest)?;
                    result_json(&code.1(&mut ctx, input).await?)
                })
            }))
        })
    }
}

impl<T> Workflow<T> {
    pub(crate) fn new(
        name: &str,
        package: &'static str,
        plan: Option<&'static Plan>,
        bind: impl Fn(&str) -> Result<Main> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            package,
            plan,
            params: Vec::new,
            source: None,
            bind: Arc::new(bind),
            output: PhantomData,
        }
    }

    /// The name that its runs are stored under.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The Cargo package that defines it, to which its runs belong.
    pub fn package(&self) -> &str {
        self.package
    }

    /// Its plan, unless it is [dynamic](Workflow::dynamic).
    pub fn plan(&self) -> Option<&'static Plan> {
        self.plan
    }

    /// Has each of its runs store this text, from which an
    /// [interpreter](crate::RunnerBuilder::interpreter) on any machine can make the workflow again.
    #[must_use]
    pub fn with_source(self, source: &str) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// The text that it was given [to store](Self::with_source).
    pub fn source(&self) -> Option<&str> {
        self.source.as_deref()
    }

    /// A call with this input: a JSON object that names the parameters. Wrong input is refused when
    /// the call is started, before anything is stored.
    pub fn with_json(&self, input: impl Into<String>) -> Invocation<T> {
        Invocation { workflow: self.clone(), input: Ok(input.into()) }
    }

    /// Runs it inside the run of `ctx`, as one workflow calls another, and gives its result as JSON.
    pub async fn call(&self, ctx: &mut Ctx, input: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.bind(&json::write(input)?)?(ctx).await?)?)
    }

    /// Says what is wrong with this input, if anything, without starting a run.
    pub fn check(&self, input: &str) -> Result<(), RunError> {
        self.bind(input).map(drop).map_err(Error::into_std)
    }

    /// The same workflow, with its result read as another type.
    pub fn output<U>(self) -> Workflow<U> {
        let Self { name, package, plan, params, source, bind, .. } = self;
        Workflow { name, package, plan, params, source, bind, output: PhantomData }
    }

    pub(crate) fn bind(&self, input: &str) -> Result<Main> {
        let fits = json::check_size(input.len()).map_err(Error::invalid);
        fits.and_then(|()| (self.bind)(input))
            .map_err(|error| error.context(format_args!("the input of {}", self.name)))
    }
}

impl<T> Clone for Workflow<T> {
    fn clone(&self) -> Self {
        Self {
            name: self.name.clone(),
            source: self.source.clone(),
            bind: self.bind.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Debug for Workflow<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workflow").field(&self.name).finish()
    }
}

/// A workflow with its input, as `review::with(files)` gives it. Hand it to a
/// [`Runner`](crate::Runner).
#[must_use = "give this to `runner.run` or `runner.start`"]
pub struct Invocation<T> {
    pub(crate) workflow: Workflow<T>,
    pub(crate) input: Result<String>,
}

impl<T> Clone for Invocation<T> {
    fn clone(&self) -> Self {
        Self { workflow: self.workflow.clone(), input: self.input.clone() }
    }
}

/// The fields of an input, for a workflow to take its parameters from.
pub struct Args(BTreeMap<String, Box<RawValue>>);

impl Args {
    pub(crate) fn parse(input: &str, plan: &Plan) -> Result<Self> {
        let names: Vec<_> = plan.params.iter().map(|param| param.name).collect();
        let expected = match names.as_slice() {
            [] => "it takes no parameters".into(),
            names => format!("it takes {}", names.join(", ")),
        };
        let fields: Option<BTreeMap<String, _>> = serde_json::from_str(input).map_err(|error| {
            Error::invalid(format_args!("it must be a JSON object ({expected}): {error}"))
        })?;
        let fields = fields.unwrap_or_default();
        match fields.keys().find(|name| !names.contains(&name.as_str())) {
            Some(name) => Err(Error::invalid(format_args!("unknown field `{name}`; {expected}"))),
            None => Ok(Self(fields)),
        }
    }

    /// The parameter of this name. An `Option` may be left out.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let field = self.0.remove(name);
        let json =
            &mut serde_json::Deserializer::from_str(field.as_deref().map_or("null", RawValue::get));
        serde_path_to_error::deserialize(json).map_err(|error| {
            if field.is_none() {
                return Error::invalid(format_args!("missing field `{name}`"));
            }
            let path = error.path().to_string();
            let path = path.trim_start_matches('.');
            let dot = if path.is_empty() || path.starts_with('[') { "" } else { "." };
            // The position is within the field's own text, which would mislead.
            let cause = error.inner().to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            Error::invalid(format_args!("field `{name}{dot}{path}`: {}", shorten(cause, 300)))
        })
    }
}

pub(crate) fn result_json(result: &impl serde::Serialize) -> Result<String> {
    json::write(result).map_err(|error| {
        Error::new(ErrorKind::Store, error).context("the workflow's result cannot be stored")
    })
}

fn parse(input: &str) -> Result<Value> {
    serde_json::from_str(input)
        .map_err(|error| Error::invalid(format_args!("it is not JSON: {error}")))
}

/// An input without what makes no difference: layout, order and parameters that are `null`.
fn essence(input: &str) -> Result<Value> {
    let mut value = parse(input)?;
    if let Value::Object(fields) = &mut value {
        fields.retain(|_, field| !field.is_null());
        if fields.is_empty() {
            return Ok(Value::Null);
        }
    }
    Ok(value)
}

pub(crate) fn input_hash(input: &str) -> Result<String> {
    Ok(Hash::of(&essence(input)?)?.short_hex())
}

/// Says where two inputs first differ.
pub(crate) fn difference(before: &str, now: &str) -> Result<String> {
    let (before, now) = (essence(before)?, essence(now)?);
    let (mut path, mut sides) = (String::new(), [Some(&before), Some(&now)]);
    loop {
        match sides {
            [Some(Value::Object(before)), Some(Value::Object(now))] => {
                let mut names = before.keys().chain(now.keys());
                let Some(name) = names.find(|it| before.get(*it) != now.get(*it)) else { break };
                path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
                sides = [before.get(name), now.get(name)];
            }
            [Some(Value::Array(before)), Some(Value::Array(now))] => {
                let index = before.iter().zip(now).take_while(|(a, b)| a == b).count();
                path = format!("{path}[{index}]");
                sides = [before.get(index), now.get(index)];
            }
            _ => break,
        }
    }
    let [before, now] =
        sides.map(|it| it.map_or("absent".into(), |it| shorten(&it.to_string(), 200)));
    let path = if path.is_empty() { "it".into() } else { format!("`{path}`") };
    Ok(format!("{path} was {before} and is now {now}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_inputs_have_one_hash_only_if_they_mean_the_same() {
        let first = serde_json::json!({"a": [1, "1", [], {"b": null}], "é": {"c": [true, -1.5]}});
        workflow_fuzz::json(2000, Value::from([first.clone()]), |second| {
            let (one, other) = (first.to_string(), format!("{second:#}"));
            let is_same = essence(&one) == essence(&other);
            assert_eq!(input_hash(&one) == input_hash(&other), is_same);
            assert!(is_same || difference(&one, &other).unwrap().contains(" and is now "));
        });
    }
}
