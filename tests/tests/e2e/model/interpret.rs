//! Runs a program as the macros' expansions would, and notes each step that it comes to.
//!
//! Keys and fingerprints are worked out here from their definitions, not read from the runtime.

use super::case::*;
use super::trace::{Outcome, Place, Visit};
use super::world::{self, Shared, TIMEOUT};
use futures_util::future::BoxFuture;
use serde_json::Value;
use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};
use workflow_runtime::prelude::*;
use workflow_runtime::{__private::Branch, Workflow};

/// What one path through the program knows.
#[derive(Clone, Default)]
struct Path {
    /// The statements and items around it.
    identity: u64,
    branches: String,
    item: String,
    /// The last value, which ends in a digit that decides conditions and lists.
    last: String,
    loose: u64,
    tight: u64,
    /// The approval that the next step with effects is to use.
    approval: Option<String>,
    level: Level,
}

#[derive(Clone, Default)]
struct Level {
    prefix: String,
    /// The numbers of the sites, or nothing in code that is numbered as it runs.
    sites: HashMap<Id, u32>,
    visits: HashMap<Id, u32>,
    site: String,
    taken: u32,
}

struct Interpreter {
    world: Shared,
    program: Vec<Statement>,
    script: bool,
    data: Data,
}

/// The workflow, its input, and a signature of all that the runtime is told at the start.
pub fn compile(world: &Shared, case: &Case, program: &[Statement]) -> (Workflow, String, u64) {
    let (world, program) = (world.clone(), program.to_vec());
    let it = Interpreter { world, program, script: case.script, data: case.data };
    let data: Vec<_> = all(&it.program).iter().map(|it| (it.id, data_of(&it.shape))).collect();
    let input = if it.data == Data::Input { hash(data) } else { 0 };
    let digest = it.digest(&it.program);
    let it = std::sync::Arc::new(it);
    let workflow = Workflow::dynamic("model", &digest.to_le_bytes(), move |ctx, _| {
        let it = it.clone();
        Box::pin(async move {
            it.world.lock().begin_pass();
            let level = Level::new(String::new(), &it.program, it.script);
            let mut path = Path { last: "3".into(), level, ..Path::default() };
            it.block(ctx, &mut path, &it.program).await.map(|()| Value::from(path.last))
        })
    });
    (workflow, format!("{{\"data\":{input}}}"), hash((digest, input)))
}

fn data_of(shape: &Shape) -> u64 {
    match shape {
        Shape::Step(step) => step.text.into(),
        Shape::Loop(items) | Shape::Fan(Fan { items, .. }) => hash(items),
        _ => 0,
    }
}

impl Level {
    fn new(prefix: String, block: &[Statement], dynamic: bool) -> Self {
        fn sites(block: &[Statement]) -> Vec<Id> {
            let of = |it: &Statement| match it.shape {
                Shape::If | Shape::Loop(_) => sites(&it.body),
                _ => vec![it.id],
            };
            block.iter().flat_map(of).collect()
        }
        let sites = sites(block).into_iter().filter(|_| !dynamic).zip(0..).collect();
        Self { prefix, sites, ..Self::default() }
    }

    fn tag(&mut self, ctx: &mut Ctx, id: Id, letter: char) {
        let Some(&number) = self.sites.get(&id) else { return };
        ctx.__at(letter, number);
        let visit = self.visits.entry(id).and_modify(|it| *it += 1).or_default();
        let visit = if *visit > 0 { format!(".{visit}") } else { String::new() };
        (self.site, self.taken) = (format!("{letter}{number}{visit}"), 0);
    }

    fn key(&mut self, ctx: &mut Ctx, id: Id, letter: char) -> String {
        self.tag(ctx, id, letter);
        let own = self.taken == 0 && self.site.starts_with(letter);
        let suffix = if own { String::new() } else { format!("~{letter}{}", self.taken) };
        self.taken += 1;
        format!("{}{}{suffix}", self.prefix, self.site)
    }
}

impl Path {
    fn bits(&self) -> u32 {
        self.last.chars().last().and_then(|it| it.to_digit(8)).unwrap_or(0)
    }

    /// Each item, with how many equal ones come before it.
    fn list(&self, items: &Items) -> Vec<(char, usize)> {
        let items: Vec<_> = match items {
            Items::Fixed(items) => items.chars().collect(),
            Items::Found => {
                (0..3).zip('a'..).filter(|it| self.bits() >> it.0 & 1 == 1).map(|it| it.1).collect()
            }
        };
        let twins = |index: usize| items[..index].iter().filter(|it| **it == items[index]).count();
        (0..items.len()).map(|index| (items[index], twins(index))).collect()
    }
}

impl Interpreter {
    fn digest(&self, block: &[Statement]) -> u64 {
        let of = |it: &Statement| match it.shape {
            Shape::Child | Shape::Helper => hash(it.id),
            _ => hash((
                it.id,
                self.digest(&it.body),
                (self.data == Data::Code).then(|| data_of(&it.shape)),
            )),
        };
        hash(block.iter().map(of).collect::<Vec<_>>())
    }

    fn block<'a>(
        &'a self,
        ctx: &'a mut Ctx,
        path: &'a mut Path,
        block: &'a [Statement],
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            for statement in block {
                self.statement(ctx, path, statement).await?;
            }
            Ok(())
        })
    }

    async fn statement(&self, ctx: &mut Ctx, path: &mut Path, statement: &Statement) -> Result<()> {
        let Statement { id, shape, body } = statement;
        match shape {
            Shape::Step(step) => self.step(ctx, path, *id, *step).await,
            Shape::Fan(fan) => self.fan(ctx, path, statement, fan).await,
            Shape::If if path.bits() & 1 == 0 => Ok(()),
            Shape::If => self.block(ctx, path, body).await,
            Shape::Helper => {
                path.level.tag(ctx, *id, 'c');
                self.block(ctx, path, body).await
            }
            Shape::Loop(items) => {
                let outer = (path.identity, path.item.clone());
                for item in path.list(items) {
                    (path.identity, path.item) = (hash((outer.0, id, item)), item.0.into());
                    self.block(ctx, path, body).await?;
                }
                (path.identity, path.item) = outer;
                Ok(())
            }
            Shape::Child => {
                let level = Level::new(path.level.key(ctx, *id, 'c') + "/", body, false);
                let outer = std::mem::replace(&mut path.level, level);
                let digest = hash((id, self.digest(body))).into();
                let mut ctx = ctx.__enter(&format!("child{id}"), digest)?;
                let result = self.block(&mut ctx, path, body).await;
                path.level = outer;
                result
            }
        }
    }

    async fn fan(&self, ctx: &mut Ctx, path: &mut Path, it: &Statement, fan: &Fan) -> Result<()> {
        let letter = if fan.pipeline { 'q' } else { 'p' };
        let key = path.level.key(ctx, it.id, letter);
        let mut items = path.list(&fan.items);
        items.retain(|(_, twins)| !fan.keyed || *twins == 0);
        let (width, dynamic) = (items.len(), !path.level.sites.contains_key(&it.id));
        let branches = items.iter().enumerate().map(|(index, item)| {
            let name = if fan.keyed { item.0.to_string() } else { index.to_string() };
            let place = (&name, (!fan.keyed).then_some(width));
            let path = Path {
                identity: hash((path.identity, it.id, item)),
                branches: format!("{}{name}/", path.branches),
                item: item.0.into(),
                last: path.last.clone(),
                loose: hash((path.loose, place)),
                tight: hash((path.tight, place)),
                approval: None,
                level: Level::new(format!("{key}/{name}/"), &it.body, dynamic),
            };
            (name, path)
        });
        let branches: Vec<_> = branches.collect();

        let ends = std::sync::Mutex::new(Vec::new());
        let mut fan_out = ctx.__fan_out(letter, branches, |branch: Branch<(String, Path)>| async {
            let (mut ctx, (name, mut path)) = branch.split();
            let result = self.block(&mut ctx, &mut path, &it.body).await;
            ends.lock().unwrap().push((name, path.loose, path.tight));
            result.map(|()| path.last)
        });
        if fan.keyed {
            fan_out = fan_out.key(|(name, _)| name.clone());
        }
        if let Some(limit) = fan.concurrency {
            fan_out = fan_out.concurrency(limit);
        }
        let outcomes = if fan.fail_fast { fan_out.fail_fast() } else { fan_out }.await?;

        let mut ends = ends.into_inner().unwrap();
        ends.sort();
        path.loose = hash((path.loose, ends.iter().map(|it| it.1).collect::<Vec<_>>()));
        path.tight = hash((path.tight, ends, width, fan.keyed.then_some(items)));
        let values: Vec<_> = outcomes.iter().map(|it| it.as_ref().ok()).collect();
        let bits: u32 = (0..3).zip(&values).map(|(n, it)| u32::from(it.is_some()) << n).sum();
        (path.last, path.approval) = (format!("j{:x}:{bits}", hash(values) as u32), None);
        Ok(())
    }

    async fn step(&self, ctx: &mut Ctx, path: &mut Path, id: Id, step: Step) -> Result<()> {
        use Kind::*;
        let agent =
            step.kind == Write || (step.agent && matches!(step.kind, Pure | Read | NoCache));
        let letter = match step.kind {
            Approve | Ask => 'g',
            _ if agent => 'a',
            _ => 'c',
        };
        let name = format!("t{}{}", step.text, if step.uses_item { &path.item } else { "" });
        let text = if step.uses_last { format!("{name} {}", path.last) } else { name.clone() };
        let nap = Duration::from_millis(30 + u64::from(step.text));
        let request = match step.kind {
            Now | Random => format!("{:?}", step.kind),
            Sleep => format!("Sleep {nap:?}"),
            // A `no_cache` step here asks what a pure one does, and must still not get its answer.
            NoCache => format!("Pure/{letter} {text}"),
            kind => format!("{kind:?}/{letter} {text}"),
        };
        let key = path.level.key(ctx, id, letter);
        let acts = matches!(step.kind, Read | Write | Once);
        let number = self.world.lock().begin(Visit {
            step,
            agent,
            request: request.clone(),
            once: (step.kind == Once).then(|| name.clone()),
            nap,
            approval: path.approval.take_if(|_| acts),
            place: Place {
                key,
                identity: hash((path.identity, id)),
                branches: path.branches.clone(),
                loose: path.loose,
                tight: path.tight,
            },
            ..Visit::default()
        });

        let last = path.last.clone();
        let result = match step.kind {
            _ if agent => call_agent(ctx, step.kind, &text).await,
            Pure => world::think(ctx, &text).timeout(TIMEOUT).await.map(world::Said::text),
            NoCache => {
                world::think(ctx, &text).timeout(TIMEOUT).no_cache().await.map(world::Said::text)
            }
            Read | Write => world::read(ctx, &text).timeout(TIMEOUT).await.map(world::Said::text),
            Once => world::send(ctx, &name, &text).timeout(TIMEOUT).await,
            Approve => ctx.approve(Risk::G3, &text).await.map(|it| it.by().to_owned()),
            Ask => ctx.ask::<String>(&text).await,
            Now => {
                ctx.now().await.map(|it| format!("{:?}", it.duration_since(UNIX_EPOCH).unwrap()))
            }
            Random => ctx.random().await.map(|it| self.world.lock().name_random(it)),
            Sleep => ctx.sleep(nap).await.map(|()| last.clone()),
            Emit => ctx.emit(&text).await.map(|()| last.clone()),
        };
        if let Some(fatal) = result.as_ref().err().filter(|it| it.kind().is_run_fatal()) {
            self.world.lock().refused(number);
            // Ignoring the error must not let another step start.
            return if step.throws { Err(fatal.clone()) } else { Ok(()) };
        }

        let outcome = match &result {
            Ok(_) if matches!(step.kind, Sleep | Emit) => Outcome::Value(String::new()),
            Ok(value) => Outcome::Value(value.clone()),
            Err(error) if error.kind() == ErrorKind::Rejected && !acts => {
                Outcome::Value(error.message().to_owned())
            }
            Err(error) => Outcome::Failure(error.kind()),
        };
        let unseen = self.world.lock().end(number, outcome.clone());
        path.loose = hash((path.loose, (step.kind != Once).then_some(&request), &outcome));
        path.tight = hash((path.tight, &request, &outcome, unseen));
        if step.kind == Approve {
            path.approval = result.as_ref().ok().cloned();
        }
        path.last = result.clone().unwrap_or("failed".into());
        if step.throws { result.map(drop) } else { Ok(()) }
    }
}

async fn call_agent(ctx: &mut Ctx, kind: Kind, goal: &str) -> Result<String> {
    let agent = match kind {
        Kind::Read => Agent::new("reader").permissions(Permissions::Read),
        Kind::Write => Agent::new("writer").permissions(Permissions::Write),
        _ => Agent::new("thinker"),
    };
    let call = ctx.agent(&agent, goal).timeout(TIMEOUT);
    if kind == Kind::NoCache { call.no_cache() } else { call }.await
}
