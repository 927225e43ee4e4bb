//! Runs a program as the macros' expansions would, and notes each step that it comes to.

use super::case::*;
use super::loops::NESTED;
use super::notes::{Outcome, Place, Visit};
use super::steps::{self, VISIT};
use super::world::Shared;
use futures_util::future::BoxFuture;
use serde_json::Value;
use std::sync::Arc;
use workflow_runtime::ext::{OpenFanOut, Trail};
use workflow_runtime::prelude::*;
use workflow_runtime::{__private::Branch, Workflow};

const TRIES: usize = 3;

/// What one path through the program knows.
#[derive(Clone, Default)]
struct Path {
    place: Place,
    /// The items around it.
    item: String,
    /// The last value, which ends in a digit that decides conditions and lists.
    last: String,
    history: u64,
    approved: bool,
    /// The sites of its level in source order, or none in code that is numbered as it runs.
    sites: Arc<[Id]>,
}

/// An item, and how many equal ones come before it.
type Item = (char, usize);

#[derive(Clone)]
struct Interpreter {
    world: Shared,
    edits_in: EditsIn,
    is_script: bool,
}

/// The workflow and its input.
pub fn compile(world: &Shared, case: &Case, program: &[Statement]) -> (Workflow, String) {
    let it = Interpreter { world: world.clone(), edits_in: case.edits_in, is_script: case.script };
    let input = if case.edits_in == EditsIn::Input { hash(program) } else { 0 };
    let sites = if case.script { Arc::default() } else { sites(program).into() };
    let program = Arc::<[Statement]>::from(program);
    let workflow =
        Workflow::dynamic("ledger", &it.digest(&program).to_le_bytes(), move |ctx, _| {
            let (it, program) = (it.clone(), program.clone());
            let mut path = Path { last: "3".into(), sites: Arc::clone(&sites), ..Path::default() };
            Box::pin(async move {
                it.world.lock().begin_pass();
                let result = it.block(ctx, &mut path, &program).await.map(|()| path.last);
                it.world.lock().end_pass(outcome(&result));
                result.map(Value::from)
            })
        });
    (workflow, format!("{{\"data\":{input}}}"))
}

pub fn outcome(result: &Result<String>) -> Outcome {
    result.clone().map_err(|error| match error.data::<String>() {
        Some(data) => (error.kind(), format!("{} with {data}", error.message())),
        None => (error.kind(), error.message().into()),
    })
}

fn sites(block: &[Statement]) -> Vec<Id> {
    use Shape::*;
    let of = |it: &Statement| match it.shape {
        If | Fallback | Compensate | Retry | Loop(_) => sites(&it.body),
        Patched => [vec![it.id], sites(&it.body)].concat(),
        _ => vec![it.id],
    };
    block.iter().flat_map(of).collect()
}

impl Path {
    fn bits(&self) -> u32 {
        self.last.chars().last().and_then(|it| it.to_digit(10)).unwrap_or(0)
    }

    fn list(&self, items: &Items) -> Vec<Item> {
        let items: Vec<_> = match items {
            Items::Fixed(items) => items.chars().collect(),
            Items::Found => {
                (0..3).zip('a'..).filter(|it| self.bits() >> it.0 & 1 == 1).map(|it| it.1).collect()
            }
        };
        let twins = |index: usize| items[..index].iter().filter(|it| **it == items[index]).count();
        (0..items.len()).map(|index| (items[index], twins(index))).collect()
    }

    fn tag(&self, ctx: &mut Ctx, id: Id, letter: char) {
        if let Some(number) = self.sites.iter().position(|it| *it == id) {
            ctx.__at(letter, number as u32);
        }
    }

    fn enter(&mut self, id: Id, (item, twins): Item) {
        let name = format!("s{id}[{item}{}]/", "'".repeat(twins));
        self.place.name += &name;
        self.place.site += &name;
        self.item.push(item);
    }

    /// The start of a branch of the statement `id`, which runs `body`.
    fn branch(&self, id: Id, position: impl std::fmt::Display, body: &[Statement]) -> Self {
        let sites = if self.sites.contains(&id) { sites(body).into() } else { Arc::default() };
        let mut path = Self { sites, approved: false, ..self.clone() };
        path.place.branch = format!("{}{}s{id}:{position}/", self.place.branch, self.place.name);
        path
    }
}

impl Interpreter {
    fn digest(&self, block: &[Statement]) -> u64 {
        if self.edits_in == EditsIn::Code { hash(block) } else { 0 }
    }

    fn block<'a>(
        &'a self,
        ctx: &'a mut Ctx,
        path: &'a mut Path,
        block: &'a [Statement],
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            for statement in block {
                let outer = (path.place.clone(), path.item.clone(), path.sites.clone());
                let result = self.statement(ctx, path, statement).await;
                (path.place, path.item, path.sites) = outer;
                result?;
            }
            Ok(())
        })
    }

    /// Handlers catch every error, as careless code does, even one that ends the run.
    async fn statement(&self, ctx: &mut Ctx, path: &mut Path, statement: &Statement) -> Result<()> {
        let Statement { id, shape, body } = statement;
        let (first, rest) = body.split_at(body.len().min(1));
        match shape {
            Shape::Step(step) => self.step(ctx, path, *id, *step, body).await,
            Shape::If if path.bits() & 1 == 1 => self.block(ctx, path, first).await,
            Shape::If => self.block(ctx, path, rest).await,
            Shape::Fallback | Shape::Compensate => {
                let Err(error) = self.block(ctx, path, first).await else { return Ok(()) };
                self.block(ctx, path, rest).await?;
                if *shape == Shape::Compensate { Err(error) } else { Ok(()) }
            }
            Shape::Retry => {
                let (outer, last, mut result) =
                    (path.place.name.clone(), path.last.clone(), Ok(()));
                for number in 0..TRIES {
                    (path.place.name, path.last) =
                        (format!("{outer}s{id}.{number}/"), last.clone());
                    result = self.block(ctx, path, body).await;
                    if result.is_ok() {
                        break;
                    }
                }
                result
            }
            Shape::Loop(items) => {
                let outer = (path.place.clone(), path.item.clone());
                for item in path.list(items) {
                    (path.place, path.item) = outer.clone();
                    path.enter(*id, item);
                    self.block(ctx, path, body).await?;
                }
                Ok(())
            }
            Shape::Patched => {
                path.tag(ctx, *id, 'c');
                path.place.patched = true;
                let is_patched = ctx.patched(&format!("patch{id}")).await?;
                self.block(ctx, path, if is_patched { body } else { &[] }).await
            }
            Shape::Helper => {
                path.tag(ctx, *id, 'c');
                path.sites = Arc::default();
                self.block(ctx, path, body).await
            }
            Shape::Child => {
                path.tag(ctx, *id, 'c');
                self.child(ctx, path, *id, body).await
            }
            Shape::Fan(fan) => {
                let mut items = path.list(&fan.items);
                items.retain(|(_, twins)| !fan.keyed || *twins == 0);
                let branch = |(index, item): (usize, Item)| {
                    let position = if fan.keyed { "key".into() } else { index.to_string() };
                    let mut path = path.branch(*id, format!("{position}={}", item.0), body);
                    path.enter(*id, item);
                    (item.0, path, &body[..])
                };
                let branches = items.into_iter().enumerate().map(branch).collect();
                self.fan(ctx, path, *id, fan, branches).await
            }
            Shape::Join => {
                let branches = body.chunks(1).enumerate();
                let branches = branches.map(|(index, it)| {
                    (' ', path.branch(*id, format!("{index}={}", it[0].id), it), it)
                });
                let fan = Fan { throws: true, ..Fan::default() };
                self.fan(ctx, path, *id, &fan, branches.collect()).await
            }
            Shape::Race(items) if !self.is_script => self.race(ctx, path, *id, items, body).await,
            Shape::Open(items) | Shape::Race(items) => self.open(ctx, path, statement, items).await,
        }
    }

    async fn child(
        &self,
        ctx: &mut Ctx,
        path: &mut Path,
        id: Id,
        body: &[Statement],
    ) -> Result<()> {
        let mut ctx = ctx.__enter(&format!("child{id}"), self.digest(body).into())?;
        path.sites = sites(body).into();
        self.block(&mut ctx, path, body).await
    }

    async fn fan(
        &self,
        ctx: &mut Ctx,
        path: &mut Path,
        id: Id,
        fan: &Fan,
        branches: Vec<(char, Path, &[Statement])>,
    ) -> Result<()> {
        path.tag(ctx, id, 'p');
        let mut fan_out = ctx.__fan_out('p', branches, |branch: Branch<(_, Path, _)>| async {
            let (mut ctx, (_, mut path, body)) = branch.split();
            self.block(&mut ctx, &mut path, body).await.map(|()| path.last)
        });
        if fan.keyed {
            fan_out = fan_out.key(|branch| branch.0);
        }
        if let Some(limit) = fan.concurrency {
            fan_out = fan_out.concurrency(limit);
        }
        let outcomes = if fan.fail_fast { fan_out.fail_fast() } else { fan_out }.await?;
        let skipped = |it: &(usize, &Error)| it.1.kind() == ErrorKind::Skipped;
        let failures = outcomes.failures();
        if !failures.is_empty() && failures.iter().all(skipped) && !path.place.raced {
            self.world.lock().fault("branches are skipped only after a failure", format!("s{id}"));
        }
        (path.last, path.approved) = (self.join(&outcomes), false);
        if fan.throws { outcomes.all().map(drop) } else { Ok(()) }
    }

    async fn race(
        &self,
        ctx: &mut Ctx,
        path: &mut Path,
        id: Id,
        items: &Items,
        body: &[Statement],
    ) -> Result<()> {
        let branch = |(index, item): (usize, Item)| {
            let mut path = path.branch(id, format!("{index}={}", item.0), body);
            path.enter(id, item);
            path.place.raced = true;
            (item.0, path)
        };
        let branches = Vec::from_iter(path.list(items).into_iter().enumerate().map(branch));
        path.tag(ctx, id, 'r');
        let race = ctx.__fan_out('r', branches, |branch: Branch<(char, Path)>| async {
            let (mut ctx, (_, mut path)) = branch.split();
            self.block(&mut ctx, &mut path, body).await.map(|()| path.item + &path.last)
        });
        let result = race.__hash(|_, branch| branch.0.into()).__race().await;
        if let Some(error) = result.as_ref().err().filter(|it| it.kind().is_run_fatal()) {
            return Err(error.clone());
        }
        // The message of a lost race quotes those of its branches, panics too.
        (path.last, path.approved) = (self.join(&[result.map_err(|_| "lost".into())]), false);
        Ok(())
    }

    /// A value that depends on all of `results`, whose bits say which succeeded.
    fn join(&self, results: &[Result<String>]) -> String {
        for error in results.iter().filter_map(|it| it.as_ref().err()) {
            // A step's own panic has a token.
            if error.kind() == ErrorKind::Panicked && !error.message().contains('#') {
                self.world.lock().fault("the runtime does not panic", error);
            }
        }
        let results: Vec<_> = results.iter().map(|it| it.as_ref().map_err(Error::kind)).collect();
        let bits: u32 = (0..3).zip(&results).map(|(n, it)| u32::from(it.is_ok()) << n).sum();
        format!("j{:x}:{bits}", hash(results) as u32)
    }

    /// As in a script, each statement of each line of work is a branch of its own.
    async fn open(
        &self,
        ctx: &mut Ctx,
        path: &mut Path,
        it: &Statement,
        items: &Items,
    ) -> Result<()> {
        let race = matches!(it.shape, Shape::Race(_));
        path.tag(ctx, it.id, 'c');
        let (mut fan, start) = OpenFanOut::open(ctx)?;
        let items = if it.body.is_empty() { Vec::new() } else { path.list(items) };
        for (index, item) in (0..).zip(&items) {
            let mut path = path.branch(it.id, format!("{index}={}", item.0), &[]);
            path.enter(it.id, *item);
            path.place.raced |= race;
            self.add(&mut fan, start.branch(index), path, &it.body, 0);
        }
        let (mut results, mut trails) = (Vec::new(), Vec::new());
        let wanted = if race { items.len().min(1) } else { items.len() };
        while results.len() < wanted {
            for ended in fan.next().await? {
                let next = ended.id as usize + 1;
                match ended.result {
                    _ if results.len() == wanted => {}
                    Ok(path) if next < it.body.len() => {
                        self.add(&mut fan, ended.trail, path, &it.body, next);
                    }
                    result => {
                        results.push(result.map(|path| path.item + &path.last));
                        trails.push(ended.trail);
                    }
                }
            }
        }
        let end = start.join(&trails);
        if race {
            fan.cancel(&end).await
        } else {
            fan.close(&end).await
        }
        (path.last, path.approved) = (self.join(&results), false);
        Ok(())
    }

    fn add(
        &self,
        fan: &mut OpenFanOut<'_, Path>,
        trail: Trail,
        mut path: Path,
        body: &[Statement],
        index: usize,
    ) {
        let (it, statement) = (self.clone(), body[index].clone());
        let identity = match statement.shape {
            Shape::Step(step) => hash((step.kind, step.definition, texts(&path, step).1)),
            _ => hash((statement.id, &path.item, &path.last)),
        };
        fan.add(trail, index as u64, &identity.to_le_bytes(), move |mut ctx| {
            Box::pin(async move {
                path.sites = Arc::default();
                match statement.shape {
                    Shape::Step(_) => it.block(&mut ctx, &mut path, &[statement]).await?,
                    _ => it.child(&mut ctx, &mut path, statement.id, &[statement]).await?,
                }
                Ok(path)
            })
        });
    }

    /// The workflow that the agent at `path` has as a tool. Its steps are named after the call, since
    /// an edit may move the agent.
    fn nested(&self, path: &Path, id: Id, body: &[Statement]) -> Workflow {
        let (it, outer, body) = (self.clone(), path.place.clone(), Arc::<[Statement]>::from(body));
        Workflow::dynamic(
            &format!("tool{id}"),
            &self.digest(&body).to_le_bytes(),
            move |ctx, call| {
                let (it, body, call) =
                    (it.clone(), body.clone(), call.as_str().unwrap_or_default().to_owned());
                let name = format!("{}/", call.trim_matches(['#', ';']));
                let branch = format!("{}{name}", outer.branch);
                let place = Place {
                    site: name.clone(),
                    name,
                    branch,
                    nested: true,
                    patched: false,
                    ..outer
                };
                let mut path =
                    Path { place, last: "3".into(), sites: sites(&body).into(), ..Path::default() };
                Box::pin(async move {
                    let result = it.block(ctx, &mut path, &body).await.map(|()| path.last);
                    it.world.lock().notes.returns.push((call, outcome(&result)));
                    result.map(Value::from)
                })
            },
        )
    }

    async fn step(
        &self,
        ctx: &mut Ctx,
        path: &mut Path,
        id: Id,
        step: Step,
        body: &[Statement],
    ) -> Result<()> {
        let letter = match step.kind {
            _ if step.agent => 'a',
            Kind::Approve | Kind::Ask => 'g',
            _ => 'c',
        };
        path.tag(ctx, id, letter);
        path.place.name += &format!("s{id}");
        path.place.site += &format!("s{id}");
        let (once, text) = texts(path, step);
        let visit = Visit {
            place: path.place.clone(),
            step,
            text: text.clone(),
            once: step.kind.is_once().then(|| once.clone()),
            history: path.history,
            approved: step.kind.writes() && std::mem::take(&mut path.approved),
            ..Visit::default()
        };
        let Some(number) = self.world.lock().begin_visit(visit) else {
            return std::future::pending().await;
        };
        let call = steps::call(ctx, &self.world, step, (&path.place.name, &once, &text));
        let call = VISIT.scope(number, call);
        let result = match step.has_tools() {
            true => NESTED.scope(self.nested(path, id, body), call).await,
            false => call.await,
        };
        self.world.lock().end_visit(number, outcome(&result));

        path.approved |= step.kind == Kind::Approve && result.is_ok();
        match &result {
            Ok(value) if value.is_empty() => {}
            Ok(value) => (path.last, path.history) = (value.clone(), hash((path.history, value))),
            Err(_) => path.last = "failed".into(),
        }
        if step.throws { result.map(drop) } else { Ok(()) }
    }
}

/// A step's `once` key, and its goal or arguments.
fn texts(path: &Path, step: Step) -> (String, String) {
    let name = format!("t{}{}", step.text, if step.uses_item { &path.item } else { "" });
    let text = match step.kind {
        // The executor is the same, so the goal must tell it from an agent that has none.
        _ if step.has_tools() && step.uses_last => format!("{name} {} by tools", path.last),
        _ if step.has_tools() => format!("{name} by tools"),
        Kind::Now | Kind::Random | Kind::Sleep => String::new(),
        _ if step.uses_last => format!("{name} {}", path.last),
        _ => name.clone(),
    };
    (format!("{:?} {name}", step.kind), text)
}
