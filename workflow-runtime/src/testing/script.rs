//! An executor whose replies a test writes down beforehand.

use super::{folders::Folders, lines, turns::Turn};
use crate::engine::Isolation;
use crate::engine::agent::ScriptedTool;
use crate::engine::{Executor, Reply, Request, StepCtx, StopReason};
use crate::types::shorten;
use crate::types::{Error, ErrorKind, Quote, Result};
use crate::types::{StepReport, Usage, Usd};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use serde_json::Value;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::{fmt, fs, path::PathBuf, time::Duration};

type Respond = Arc<dyn Fn(&Request, &[Result<Value>]) -> Result<Reply> + Send + Sync>;

/// Scripted replies. A call gets the first rule that matches it and is not used up.
///
/// A call that no rule matches ends its run, whatever the workflow does with the error, and under a
/// [`Kit`](super::Kit) it fails the test. A script is an [`Executor`], so it also serves an ordinary
/// runner. Clones share their rules and their list of calls.
///
/// ```
/// use workflow_runtime::testing::Script;
///
/// let script = Script::new();
/// script.price(0.01);
/// script.agent("sorter").goal("refund").json(true);
/// script.agent("sorter").json(false);
/// script.agent("writer").times(1).fail("overloaded");
/// script.agent("writer").text("Thank you.");
/// ```
#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<State>>, Arc<OnceLock<Box<dyn Isolation>>>);

#[derive(Default)]
pub(super) struct State {
    lines: Vec<Line>,
    pub tools: BTreeMap<String, Arc<dyn ScriptedTool>>,
    price: Option<Usd>,
    requests: Vec<Request>,
    /// The key of each call that a rule has served in this attempt, and the place of that rule.
    served: Vec<(String, usize)>,
    /// The same for the calls that have recorded turns and have not replied, by session. Each keeps
    /// its rule, however often it waits or is cut off.
    pub begun: HashMap<String, (String, usize)>,
    /// Unscripted calls, and panics of the test's own closures.
    faults: Vec<String>,
}

#[derive(Clone)]
pub(super) struct Line {
    pub terms: Terms,
    respond: Respond,
    used: usize,
}

#[derive(Clone, Default)]
pub(super) struct Terms {
    agent: Option<String>,
    goal: Vec<String>,
    times: Option<usize>,
    delay: Duration,
    usage: Usage,
    cost: Option<Usd>,
    files: Vec<(PathBuf, String)>,
    pub turns: Vec<Turn>,
}

/// A rule of a [`Script`] that has no reply yet. The method that gives it one adds it to the script.
///
/// Those methods panic if an earlier rule would take every call that this one matches.
#[must_use = "a rule needs a reply, such as `.text(..)` or `.json(..)`"]
pub struct Rule<'s> {
    script: &'s Script,
    pub(super) terms: Terms,
}

impl Script {
    /// A script with no rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins a rule for calls to the agent of this name.
    pub fn agent(&self, name: impl Into<String>) -> Rule<'_> {
        Rule { script: self, terms: Terms { agent: Some(name.into()), ..Terms::default() } }
    }

    /// Begins a rule for calls to any agent whose goal contains `text`.
    pub fn goal(&self, text: impl Into<String>) -> Rule<'_> {
        self.any().goal(text)
    }

    /// Begins a rule for all calls.
    pub fn any(&self) -> Rule<'_> {
        Rule { script: self, terms: Terms::default() }
    }

    /// Sets what a call costs unless its rule has a [cost](Rule::cost). A call with neither has no
    /// price, and is refused under a dollar cap.
    pub fn price(&self, dollars: f64) {
        self.0.lock().price = Some(Usd::new(dollars));
    }

    /// Gives [isolated](crate::AgentCall::isolate) calls real copies of a repository, such as
    /// `Worktrees` of `workflow-agents`. Otherwise each gets an empty folder, and its changes are
    /// made up from the files that it [writes](Rule::writes) there. It panics if it is called twice.
    #[track_caller]
    pub fn isolate_with(&self, isolation: impl Isolation + 'static) {
        assert!(self.1.set(Box::new(isolation)).is_ok(), "the script has its isolation already");
    }

    /// Removes the rules, so that others can take their place before a resume.
    pub fn clear(&self) {
        let mut state = self.0.lock();
        state.lines.clear();
        state.served.clear();
        state.begun.clear();
    }

    /// Every call so far, repairs included, in the order that they began. Each has the
    /// [`history`](Request::history) that a model would be sent.
    pub fn requests(&self) -> Vec<Request> {
        self.0.lock().requests.clone()
    }

    /// The goals of the calls to one agent, in the same order.
    pub fn goals(&self, agent: &str) -> Vec<String> {
        let state = self.0.lock();
        let calls = state.requests.iter().filter(|request| request.agent.name == agent);
        calls.map(|request| request.goal.clone()).collect()
    }

    /// Asserts that every call had a rule, that every rule was used, and that one with
    /// [`times`](Rule::times) was used up.
    #[track_caller]
    pub fn assert_used(&self) {
        if let Some(fault) = self.take_fault() {
            panic!("{fault}");
        }
        let state = self.0.lock();
        let left = state.lines.iter().filter(|line| line.used < line.terms.times.unwrap_or(1));
        let left: Vec<_> = left.collect();
        assert!(left.is_empty(), "the script has rules left over:{}", lines(left));
    }

    /// The first thing that has gone wrong with the script since the last look.
    pub(super) fn take_fault(&self) -> Option<String> {
        std::mem::take(&mut self.0.lock().faults).into_iter().next()
    }

    /// The same rules, unused, in a script of their own.
    pub(super) fn afresh(&self) -> Self {
        let state = self.0.lock();
        let lines = state.lines.iter().map(|line| Line { used: 0, ..line.clone() }).collect();
        let (price, tools) = (state.price, state.tools.clone());
        Self(
            Arc::new(Mutex::new(State { lines, price, tools, ..State::default() })),
            self.1.clone(),
        )
    }

    /// Ends an attempt. If it crashed, with these steps `stored`, its other calls are taken back, so
    /// that a rule with [`times`](Rule::times) serves them again.
    pub(super) fn settle_calls(&self, stored: Option<Vec<&StepReport>>) {
        let mut state = self.0.lock();
        let mut lost = std::mem::take(&mut state.served);
        let Some(stored) = stored else { return };
        for report in stored {
            let own = lost.extract_if(.., |(key, _)| **key == *report.step.key);
            own.take(report.attempts as usize).for_each(drop);
        }
        let begun: HashSet<_> = state.begun.values().cloned().collect();
        lost.retain(|call| !begun.contains(call));
        lost.into_iter().for_each(|(_, index)| state.lines[index].used -= 1);
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    /// The rule for a call, and its place. `session` is that of the turns which it goes on from.
    pub(super) fn pick(
        &self,
        request: &Request,
        key: &str,
        session: Option<&str>,
    ) -> Result<(usize, Line)> {
        let mut state = self.0.lock();
        let (price, begun) = (state.price, session.and_then(|it| Some(state.begun.get(it)?.1)));
        match begun {
            Some(index) => state.served.retain(|call| (&*call.0, call.1) != (key, index)),
            None => state.requests.push(request.clone()),
        }
        if let Some(index) =
            begun.or_else(|| state.lines.iter().position(|line| line.serves(request)))
        {
            state.served.push((key.into(), index));
            let line = &mut state.lines[index];
            line.used += usize::from(begun.is_none());
            let mut line = line.clone();
            line.terms.cost = line.terms.cost.or(price);
            return Ok((index, line));
        }
        let (name, goal) = (&request.agent.name, shorten(&request.goal, 500));
        let repair = request.repairs.last().map(|it| format!("\nit is a repair: {}", it.message));
        let reply = if request.schema.is_some() { "json" } else { "text" };
        let message = format!(
            "no reply is scripted for the call to `{name}` at {key}\n\
             its goal: {goal:?}{}\n\
             the script's rules:{}\n\
             to answer it, add `.agent({name:?}).{reply}(..)`",
            repair.unwrap_or_default(),
            lines(&state.lines),
        );
        Err(state.fault(message))
    }
}

impl State {
    /// The error is run-fatal, so that no workflow can go on as if nothing had happened.
    pub fn fault(&mut self, message: String) -> Error {
        self.faults.push(message.clone());
        Error::new(ErrorKind::Unavailable, message)
    }
}

impl Executor for Script {
    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        let (Line { terms, respond, .. }, results) = self.take_turns(request, ctx).await?;
        terms.write_files(request).map_err(|error| {
            self.0.lock().fault(format!("the reply scripted for {terms} cannot write: {error}"))
        })?;
        catch_unwind(AssertUnwindSafe(|| respond(request, &results))).unwrap_or_else(|panic| {
            let message = format!("the reply scripted for {terms} {}", Error::panicked(panic));
            Err(self.0.lock().fault(message))
        })
    }

    async fn prepare(&self, request: &mut Request) -> Result<()> {
        self.imply_permissions(request);
        Ok(())
    }

    fn takes_history(&self, _: &Request) -> bool {
        true
    }

    fn quote(&self, request: &Request) -> Quote {
        let state = self.0.lock();
        // Other calls may use up a rule before this one begins, so any that is in line counts.
        let serving = state.lines.iter().filter(|line| line.serves(request));
        let mut quote = Quote { priced: true, max_tokens: Some(0), max_usd: Some(Usd::ZERO) };
        for Line { terms, .. } in serving {
            let cost = terms.cost.or(state.price);
            quote.priced &= cost.is_some();
            quote.max_usd = quote.max_usd.max(cost);
            quote.max_tokens = quote.max_tokens.max(Some(terms.usage.total()));
            if terms.times.is_none() {
                break;
            }
        }
        quote
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(self.1.get().map_or(&Folders, |given| &**given))
    }
}

impl Line {
    fn serves(&self, request: &Request) -> bool {
        let Terms { agent, goal, times, .. } = &self.terms;
        times.is_none_or(|times| self.used < times)
            && agent.as_ref().is_none_or(|name| *name == request.agent.name)
            && goal.iter().all(|text| request.goal.contains(text))
    }
}

impl Terms {
    /// Takes the time and the money of one model call. The runtime has reserved for the first.
    pub async fn think(&self, request: &Request, ctx: &StepCtx, is_later: bool) -> Result<()> {
        if is_later {
            let (priced, max_tokens) = (self.cost.is_some(), Some(self.usage.total()));
            let quote = Quote { priced, max_tokens, max_usd: self.cost };
            ctx.reserve_again(quote, request.agent.model.as_deref()).await?;
        }
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        ctx.charge(self.usage, self.cost);
        Ok(())
    }

    fn write_files(&self, request: &Request) -> Result<()> {
        for (path, content) in &self.files {
            let directory = request.cwd.as_ref().filter(|_| request.isolated);
            let path = directory.ok_or("the call is not isolated")?.join(path);
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(path, content)?;
        }
        Ok(())
    }

    /// Whether this takes every call that `later` matches, for ever.
    fn hides(&self, later: &Self) -> bool {
        self.times.is_none()
            && (self.agent.is_none() || self.agent == later.agent)
            && self.goal.iter().all(|text| later.goal.iter().any(|later| later.contains(text)))
    }
}

impl Rule<'_> {
    /// Matches only goals that contain `text`. Each use narrows the rule further.
    pub fn goal(mut self, text: impl Into<String>) -> Self {
        self.terms.goal.push(text.into());
        self
    }

    /// Serves this many calls, and leaves the rest to later rules. A repair is a call.
    pub fn times(mut self, calls: usize) -> Self {
        self.terms.times = Some(calls);
        self
    }

    /// Takes this long to reply.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.terms.delay = delay;
        self
    }

    /// Charges this for each call, even one that fails.
    pub fn cost(mut self, dollars: f64) -> Self {
        self.terms.cost = Some(Usd::new(dollars));
        self
    }

    /// Charges these tokens for each call.
    pub fn usage(mut self, usage: Usage) -> Self {
        self.terms.usage = usage;
        self
    }

    /// Writes a file in the call's directory before it replies. A call that is not
    /// [isolated](crate::AgentCall::isolate) then fails the test, and writes nothing.
    pub fn writes(mut self, path: impl Into<PathBuf>, content: impl Into<String>) -> Self {
        self.terms.files.push((path.into(), content.into()));
        self
    }

    /// Replies with this text.
    #[track_caller]
    pub fn text(self, text: impl Into<String>) {
        self.always(Ok(Reply::new(text)));
    }

    /// Replies with this value as JSON.
    #[track_caller]
    pub fn json(self, value: impl Serialize) {
        self.text(serde_json::to_string(&value).expect("a scripted reply must serialize as JSON"));
    }

    /// Replies with this text, cut off at the token limit.
    #[track_caller]
    pub fn truncated(self, text: impl Into<String>) {
        self.always(Ok(Reply::new(text).stop(StopReason::MaxTokens)));
    }

    /// Fails the call. A string is an ordinary failure; an [`Error`] keeps its kind.
    #[track_caller]
    pub fn fail(self, error: impl Into<Error>) {
        self.always(Err(error.into()));
    }

    /// Replies with what `respond` makes of the request. If it panics, so does the test.
    #[track_caller]
    pub fn with(self, respond: impl Fn(&Request) -> Result<Reply> + Send + Sync + 'static) {
        self.with_results(move |request, _| respond(request));
    }

    /// The same, given also what the agent's tool [calls](Self::calls) have come to, in their order.
    /// An error is what a model would hear of, such as a rejection.
    #[track_caller]
    pub fn with_results(
        self,
        respond: impl Fn(&Request, &[Result<Value>]) -> Result<Reply> + Send + Sync + 'static,
    ) {
        let Self { script, terms } = self;
        let mut state = script.0.lock();
        if let Some(Line { terms: earlier, .. }) =
            state.lines.iter().find(|line| line.terms.hides(&terms))
        {
            panic!(
                "the rule for {terms} can never be used, because the rule for {earlier} comes \
                 first; write the narrower rule first, limit the other with `.times(n)`, or \
                 `.clear()` the script"
            );
        }
        state.lines.push(Line { terms, respond: Arc::new(respond), used: 0 });
    }

    #[track_caller]
    fn always(self, reply: Result<Reply>) {
        self.with(move |_| reply.clone());
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.agent {
            Some(name) => write!(f, "`{name}`")?,
            None => f.write_str("any agent")?,
        }
        if !self.goal.is_empty() {
            let texts: Vec<_> = self.goal.iter().map(|text| format!("{text:?}")).collect();
            write!(f, " with {} in its goal", texts.join(" and "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = self.terms.times.map(|times| format!(" of {times}")).unwrap_or_default();
        write!(f, "{} (calls: {}{limit})", self.terms, self.used)
    }
}

impl fmt::Debug for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.lock().lines.iter().map(Line::to_string)).finish()
    }
}
