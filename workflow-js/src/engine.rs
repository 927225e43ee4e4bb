//! A running script: it is told what has ended, and says what it has done about it. All of this
//! blocks, for as long as the script computes.

use crate::lanes::confused;
use crate::library::{Library, Wanted};
use crate::ops::{Op, Point};
use crate::sandbox::{Sandbox, Thrown, eval};
use crate::source::Source;
use parking_lot::Mutex;
use rquickjs::{Array, Ctx, Exception, FromJs, Function, IntoJs, Object, Value};
use rquickjs::{convert::List, function::IntoArgs};
use std::sync::Arc;
use workflow_runtime::{Error, Result, Usage};

pub(crate) struct Engine {
    sandbox: Sandbox,
    library: Arc<Mutex<Library>>,
}

/// What a script is told.
pub(crate) enum News {
    /// With the prelude's `Setting` as JSON.
    Begin(String),
    Ended(Point, Result<serde_json::Value>, Usage),
    /// Nothing is left that could end.
    Stuck,
}

impl Engine {
    pub fn new(sandbox: Sandbox, main: Arc<Source>) -> Self {
        Self { sandbox, library: Arc::new(Mutex::new(Library::new(main))) }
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
        let json = self.sandbox.run(|ctx| call::<String>(ctx, "report", ()));
        let json = json.map_err(|thrown| self.explain(thrown));
        let ops = json.and_then(|json| serde_json::from_str(&json).map_err(|_| confused()));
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
        match news {
            News::Begin(setting) => {
                let runtime = self.sandbox.context.runtime();
                runtime.set_host_promise_rejection_tracker(Some(Box::new(track)));
                self.sandbox.run(|ctx| self.begin(ctx, setting))
            }
            News::Ended(point, result, usage) => {
                let (fulfilled, json) = match result {
                    Ok(value) => (true, value),
                    Err(error) => (false, serde_json::json!([error.message(), error.kind()])),
                };
                let tokens = ((usage.output + usage.reasoning) as f64, usage.total() as f64);
                let news = (point as f64, fulfilled, json.to_string(), tokens.0, tokens.1);
                self.sandbox.run(|ctx| call(ctx, "hear", news))
            }
            News::Stuck => self.sandbox.run(|ctx| call(ctx, "giveUp", ())),
        }
    }

    fn begin<'js>(&self, ctx: &Ctx<'js>, setting: String) -> rquickjs::Result<()> {
        let library = self.library.clone();
        let find = move |ctx: Ctx<'js>, from: usize, text: String, is_path: bool| {
            let wanted = if is_path { Wanted::Path(text) } else { Wanted::Name(text) };
            let found = library.lock().find(from, wanted);
            match found.map_err(|error| Exception::throw_message(&ctx, error.message()))? {
                Ok(index) => index.into_js(&ctx),
                Err(missing) => missing.into_js(&ctx),
            }
        };
        let library = self.library.clone();
        let compile = move |ctx: Ctx<'js>, index: usize| {
            let source = library.lock().sources.get(index).cloned();
            let source = source.ok_or_else(|| Exception::throw_range(&ctx, "no such script"))?;
            eval::<Value<'js>>(&ctx, &source.name, source.program())
        };
        let (find, compile) =
            (Function::new(ctx.clone(), find)?, Function::new(ctx.clone(), compile)?);
        let prelude: Function<'js> = eval(ctx, "<prelude>", include_str!("prelude.js"))?;
        let controls: Object<'js> = prelude.call((ctx.json_parse(setting)?, find, compile))?;
        ctx.store_userdata(controls).map_err(|_| rquickjs::Error::Unknown)?;
        call(ctx, "begin", ())
    }
}

/// Notes that a rejected promise has no handler, or now has one. It must not call a function: each
/// call from Rust moves the limit of the stack to below where it is made.
fn track<'js>(ctx: Ctx<'js>, promise: Value<'js>, reason: Value<'js>, handled: bool) {
    let note = || {
        let rejections: Array<'js> = control(&ctx, "rejections")?;
        rejections.set(rejections.len(), List((promise, reason, handled)))
    };
    if note().is_err() {
        drop(ctx.catch());
    }
}

/// One of the things that the prelude has returned.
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
