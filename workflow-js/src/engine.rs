//! A running script: it is told what has ended, and says what it has done about it. All of this
//! blocks, for as long as the script computes.
//!
//! Nothing that the engine calls may call back into it. Each call from Rust measures the limit of the
//! stack afresh from where it is made, which would let a script past the end of the real one.

use crate::lanes::confused;
use crate::library::{Library, Wanted};
use crate::ops::{Op, Point};
use crate::sandbox::{Sandbox, Thrown, drain, eval};
use crate::source::Source;
use parking_lot::Mutex;
use rquickjs::{Array, Ctx, FromJs, Function, IntoJs, Module, Object, Value};
use rquickjs::{convert::List, function::IntoArgs};
use serde_json::json;
use std::sync::Arc;
use workflow_runtime::{Error, Result, Usage};

macro_rules! modules {
    ($($name:literal),*) => {
        [$((concat!("<prelude>/", $name), include_str!(concat!("prelude/", $name)))),*]
    };
}

/// Each comes after those that it imports. The last one's exports are the host's controls.
const PRELUDE: [(&str, &str); 10] = modules![
    "state.js",
    "values.js",
    "failure.js",
    "chance.js",
    "approvals.js",
    "calls.js",
    "messages.js",
    "fanouts.js",
    "scripts.js",
    "main.js"
];

pub(crate) struct Engine {
    sandbox: Sandbox,
    library: Mutex<Library>,
}

/// What a script is told.
pub(crate) enum News {
    /// With what the prelude's `begin` takes, as JSON.
    Begin(String),
    Ended(Point, Result<serde_json::Value>, Usage),
    /// Nothing is left that could end.
    Stuck,
}

impl Engine {
    pub fn new(sandbox: Sandbox, main: Arc<Source>) -> Self {
        Self { sandbox, library: Mutex::new(Library::new(main)) }
    }

    /// The scripts that have been loaded, but for the first `known`.
    pub fn sources(&self, known: usize) -> Vec<Arc<Source>> {
        self.library.lock().sources.iter().skip(known).cloned().collect()
    }

    pub fn explain(&self, thrown: Thrown) -> Error {
        thrown.explain(self.sources(0).iter().map(|source| &**source))
    }

    /// Tells the script each piece of news in turn, and lets it run to a halt after each.
    pub fn tell(&self, news: Vec<News>) -> Result<Vec<Op>> {
        let told = news.into_iter().try_for_each(|news| self.hear(news));
        let ops = self.sandbox.run(report).map_err(|thrown| self.explain(thrown));
        let ops = ops.and_then(|ops| ops.ok_or_else(confused));
        let Err(thrown) = told else { return ops };
        // What a runaway script has logged may show why; the work that it has asked for is not done.
        let mut ops: Vec<Op> = ops.unwrap_or_default();
        ops.retain_mut(|op| match op {
            Op::Log(at, _) => {
                *at = 0;
                true
            }
            _ => false,
        });
        ops.drain(..ops.len().saturating_sub(100));
        ops.push(Op::Threw(thrown, None));
        Ok(ops)
    }

    fn hear(&self, news: News) -> Result<(), Thrown> {
        if matches!(news, News::Begin(_)) {
            let runtime = self.sandbox.context.runtime();
            runtime.set_host_promise_rejection_tracker(Some(Box::new(track)));
        }
        self.sandbox.run(|ctx| {
            match news {
                News::Begin(setting) => self.begin(ctx, setting),
                News::Ended(point, result, usage) => {
                    let fulfilled = result.is_ok();
                    let value = result.unwrap_or_else(
                        |error| json!({ "message": error.message(), "kind": error.kind() }),
                    );
                    let value = match value {
                        serde_json::Value::String(text) => text.into_js(ctx)?,
                        value => ctx.json_parse(value.to_string())?,
                    };
                    let (output, all) = (usage.output + usage.reasoning, usage.total());
                    call(ctx, "hear", (point as f64, fulfilled, value, output as f64, all as f64))
                }
                News::Stuck => call(ctx, "giveUp", ()),
            }?;
            loop {
                drain(ctx)?;
                let lookups: Array<'_> = control(ctx, "lookups")?;
                if lookups.is_empty() {
                    return Ok(());
                }
                self.look_up(ctx, lookups.get(0)?)?;
            }
        })
    }

    fn begin<'js>(&self, ctx: &Ctx<'js>, setting: String) -> rquickjs::Result<()> {
        let [imported @ .., (name, code)] = PRELUDE;
        for (name, code) in imported {
            Module::declare(ctx.clone(), name, code)?;
        }
        let (main, evaluated) = Module::declare(ctx.clone(), name, code)?.eval()?;
        evaluated.finish::<()>()?;
        ctx.store_userdata(main.namespace()?).map_err(|_| rquickjs::Error::Unknown)?;
        self.compile(ctx)?;
        call(ctx, "begin", (ctx.json_parse(setting)?,))
    }

    /// Finds the child that a script has asked for.
    fn look_up<'js>(&self, ctx: &Ctx<'js>, lookup: Object<'js>) -> rquickjs::Result<()> {
        let wanted = if lookup.get("isPath")? { Wanted::Path } else { Wanted::Name };
        let found = self.library.lock().find(lookup.get("from")?, wanted(lookup.get("text")?));
        self.compile(ctx)?;
        match found {
            Ok(Ok(index)) => call(ctx, "found", (true, index)),
            Ok(Err(missing)) => call(ctx, "found", (true, missing)),
            Err(error) => call(ctx, "found", (false, error.message())),
        }
    }

    /// Hands the prelude the scripts that it does not have yet.
    fn compile<'js>(&self, ctx: &Ctx<'js>) -> rquickjs::Result<()> {
        let programs: Array<'js> = control(ctx, "programs")?;
        self.sources(programs.len()).iter().try_for_each(|source| {
            programs.set(programs.len(), eval::<Value<'js>>(ctx, &source.name, source.program())?)
        })
    }
}

/// What the script has done since the last report, if that can be read.
fn report(ctx: &Ctx<'_>) -> rquickjs::Result<Option<Vec<Op>>> {
    let mut ops: Option<Vec<Op>> = serde_json::from_str(&call::<String>(ctx, "report", ())?).ok();
    for op in ops.iter_mut().flatten() {
        if let Op::Returned(_, json) = op {
            *json = control(ctx, "result")?;
        }
    }
    Ok(ops)
}

/// Notes that a rejected promise has no handler, or now has one.
fn track<'js>(ctx: Ctx<'js>, promise: Value<'js>, reason: Value<'js>, handled: bool) {
    let note = || {
        let rejections: Array<'js> = control(&ctx, "rejections")?;
        rejections.set(rejections.len(), List((promise, reason, handled)))
    };
    if note().is_err() {
        drop(ctx.catch());
    }
}

/// One of the things that the prelude exports.
fn control<'js, T: FromJs<'js>>(ctx: &Ctx<'js>, name: &str) -> rquickjs::Result<T> {
    let controls = ctx.userdata::<Object<'js>>().ok_or(rquickjs::Error::Unknown)?.clone();
    controls.get(name)
}

fn call<'js, T: FromJs<'js>>(
    ctx: &Ctx<'js>,
    name: &str,
    args: impl IntoArgs<'js>,
) -> rquickjs::Result<T> {
    control::<Function<'js>>(ctx, name)?.call(args)
}
