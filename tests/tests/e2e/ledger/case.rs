//! A case: a program, and the episodes in which it is started, cut short, decided and edited.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Names a statement for as long as it lives, wherever edits move it. The root block is 0.
pub type Id = u32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Case {
    pub program: Vec<Statement>,
    /// Whether its episodes may edit, fork or damage the run, or resume it once it has returned.
    pub revised: bool,
    /// Whether the root is numbered as it runs, like a script.
    pub script: bool,
    pub edits_in: EditsIn,
    /// Seeds delays, outcomes and what people say.
    pub dice: u64,
    /// The percentage of executions that fail.
    pub failures: u64,
    pub cap: Option<Cap>,
    pub episodes: Vec<Episode>,
}

/// How the runtime is told of an edit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum EditsIn {
    #[default]
    Code,
    Input,
    /// It is not told, as when a function that the workflow calls has changed.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap {
    Agents(u64),
    Tokens(u64),
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Statement {
    pub id: Id,
    pub shape: Shape,
    pub body: Vec<Statement>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Shape {
    /// Its statements are the workflow that an agent has as a tool.
    Step(Step),
    /// Runs its first statement if the last value is odd, and otherwise the rest.
    If,
    /// Runs its first statement, and the rest if that fails.
    Fallback,
    /// The same, and then fails after all.
    Compensate,
    /// Runs its body until that succeeds, at most three times.
    Retry,
    Loop(Items),
    /// Runs its body if `ctx.patched` says so.
    Patched,
    /// A call of another workflow.
    Child,
    /// A call of a plain function, which is numbered as it runs.
    Helper,
    Fan(Fan),
    /// Runs each of its statements in a branch of its own.
    Join,
    /// An open fan-out with a line of work for each item. What follows depends on the order in
    /// which the lines end.
    Open(Items),
    /// The same, but the first line to end wins and the others are cancelled.
    Race(Items),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Step {
    pub kind: Kind,
    /// Few texts are in use, so that many requests are identical.
    pub text: u8,
    /// An agent's instructions.
    pub definition: u8,
    /// Whether it is an agent call rather than a `#[step]`, where its kind can be either.
    pub agent: bool,
    pub uses_item: bool,
    pub uses_last: bool,
    pub retries: u32,
    /// The tools of an agent, as a bit for each of [`Tool::ALL`].
    pub tools: u16,
    /// The most turns in which it calls them.
    pub turns: u8,
    /// Whether a gate has a timeout, or an agent with tools a tight one. Other steps always have one.
    pub deadline: bool,
    /// Whether its error is passed on with `?`.
    pub throws: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    #[default]
    Pure,
    Read,
    NoCache,
    Write,
    Once,
    Idempotent,
    Approve,
    Ask,
    Emit,
    Now,
    Random,
    Sleep,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tool {
    Read,
    Plain,
    Idempotent,
    Once,
    IdempotentOnce,
    Approved,
    ApprovedOnce,
    /// Like the built-in file tools: if it is cut off, the model is told so.
    Local,
    Workflow,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub enum Items {
    /// One letter for each item.
    Fixed(String),
    /// Chosen by the bits of the last value; after a fan-out, those of the branches that succeeded.
    #[default]
    Found,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Fan {
    pub items: Items,
    pub keyed: bool,
    pub concurrency: Option<usize>,
    pub fail_fast: bool,
    /// Whether a branch's error is passed on, as by `.all()?`.
    pub throws: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Insert {
        block: Id,
        at: usize,
        statement: Statement,
    },
    Delete(Id),
    /// To another place in its block.
    Move(Id, usize),
    Reword(Id, u8),
    Redefine(Id),
    Items(Id, String),
}

/// One process: it starts or goes on with the run, and ends with it or before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    pub edits: Vec<Edit>,
    pub start: Start,
    /// How it is cut short, and at which point. Points lie before and after each commit and effect.
    pub cut: Option<(Cut, u32)>,
    /// The milliseconds that a commit takes. With any, a crash loses writes that nobody waited for.
    pub latency: Option<u64>,
    /// The milliseconds that pass before it begins.
    pub pause: u64,
    /// The limit on calls in flight, and on the depth of concurrent fan-outs.
    pub limit: Option<usize>,
    /// The percentage of open questions that are decided beforehand.
    pub decided: u64,
    /// Whether a person also decides while the run is live.
    pub attended: bool,
    /// How much is added to the cap.
    pub raise: u64,
    /// Which stored result is damaged beforehand.
    pub damage: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Start {
    #[default]
    Resume,
    SameId,
    Recover,
    RetryFailed,
    KeepChanged,
    KeepAll,
    /// Later episodes go on with the fork.
    Fork,
    /// Later episodes go on with the original.
    ForkAside,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Crash,
    Stop,
    Drain,
    /// The next commit fails, and later ones succeed.
    Fault,
}

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Every statement, in source order.
pub fn all(block: &[Statement]) -> Vec<&Statement> {
    block.iter().flat_map(|it| [it].into_iter().chain(all(&it.body))).collect()
}

/// The block that holds the statement `id`, and its place there.
pub fn locate(block: &mut Vec<Statement>, id: Id) -> Option<(&mut Vec<Statement>, usize)> {
    match block.iter().position(|it| it.id == id) {
        Some(index) => Some((block, index)),
        None => block.iter_mut().find_map(|it| locate(&mut it.body, id)),
    }
}

impl Kind {
    pub fn is_once(self) -> bool {
        matches!(self, Self::Once | Self::Idempotent)
    }

    pub fn writes(self) -> bool {
        self == Self::Write || self.is_once()
    }

    pub fn is_gate(self) -> bool {
        matches!(self, Self::Approve | Self::Ask)
    }

    /// Whether the world outside may see it.
    pub fn is_effect(self) -> bool {
        self.writes() || self.is_gate() || self == Self::Emit
    }

    /// Whether it has a body that executes.
    pub fn works(self) -> bool {
        self.writes() || matches!(self, Self::Pure | Self::Read | Self::NoCache)
    }
}

impl Step {
    pub fn has_tools(self) -> bool {
        self.tools != 0
    }

    pub fn tools(self) -> Vec<Tool> {
        Tool::ALL.into_iter().filter(|tool| self.tools & tool.bit() != 0).collect()
    }
}

impl Tool {
    pub const ALL: [Self; 9] = {
        use Tool::*;
        [Read, Plain, Idempotent, Once, IdempotentOnce, Approved, ApprovedOnce, Local, Workflow]
    };

    pub fn bit(self) -> u16 {
        1 << self as u16
    }

    pub fn is_once(self) -> bool {
        matches!(self, Self::Once | Self::IdempotentOnce | Self::ApprovedOnce)
    }

    pub fn is_idempotent(self) -> bool {
        matches!(self, Self::Idempotent | Self::IdempotentOnce)
    }

    pub fn is_approved(self) -> bool {
        matches!(self, Self::Approved | Self::ApprovedOnce)
    }
}

impl Start {
    pub fn is_fork(self) -> bool {
        matches!(self, Self::Fork | Self::ForkAside)
    }
}

impl Shape {
    pub fn items(&mut self) -> Option<&mut Items> {
        match self {
            Self::Loop(items) | Self::Open(items) | Self::Race(items) => Some(items),
            Self::Fan(fan) => Some(&mut fan.items),
            _ => None,
        }
    }
}

impl Edit {
    /// Gives `None`, and changes nothing, if its target has been shrunk away.
    pub fn apply(&self, program: &mut Vec<Statement>) -> Option<()> {
        fn shape(program: &mut Vec<Statement>, id: Id) -> Option<&mut Shape> {
            locate(program, id).map(|(block, index)| &mut block[index].shape)
        }
        match self {
            Self::Insert { block, at, statement } => {
                let block = match block {
                    0 => program,
                    id => locate(program, *id).map(|(block, index)| &mut block[index].body)?,
                };
                block.insert(block.len().min(*at), statement.clone());
            }
            Self::Delete(id) => drop(locate(program, *id).map(|(it, index)| it.remove(index))?),
            Self::Move(id, to) => {
                let (block, index) = locate(program, *id)?;
                let statement = block.remove(index);
                block.insert(block.len().min(*to), statement);
            }
            Self::Reword(id, text) => {
                let Shape::Step(step) = shape(program, *id)? else { return None };
                step.text = *text;
            }
            Self::Redefine(id) => {
                let Shape::Step(step) = shape(program, *id)? else { return None };
                step.definition += 1;
            }
            Self::Items(id, items) => *shape(program, *id)?.items()? = Items::Fixed(items.clone()),
        }
        Some(())
    }
}

fn flags(f: &mut fmt::Formatter<'_>, flags: &[(bool, &str)]) -> fmt::Result {
    flags.iter().filter(|it| it.0).try_for_each(|it| write!(f, " {}", it.1))
}

fn option(f: &mut fmt::Formatter<'_>, name: &str, value: Option<impl fmt::Debug>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {name}={value:?}"))
}

fn numbers(f: &mut fmt::Formatter<'_>, numbers: &[(&str, u64)]) -> fmt::Result {
    numbers.iter().try_for_each(|(name, n)| option(f, name, (*n > 0).then_some(n)))
}

/// The width is the indentation.
impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = f.width().unwrap_or(0);
        write!(f, "{:indent$}s{} ", "", self.id)?;
        match &self.shape {
            Shape::Step(it) => {
                write!(f, "{:?} t{}", it.kind, it.text)?;
                flags(f, &[(it.uses_item, "+item"), (it.uses_last, "+last"), (it.agent, "agent")])?;
                numbers(
                    f,
                    &[("retries", it.retries.into()), ("definition", it.definition.into())],
                )?;
                option(f, "tools", it.has_tools().then(|| (it.tools(), it.turns)))?;
                flags(f, &[(it.deadline, "deadline"), (it.throws, "?")])?;
            }
            Shape::Fan(it) => {
                write!(f, "Fan({:?})", it.items)?;
                option(f, "concurrency", it.concurrency)?;
                flags(f, &[(it.keyed, "key"), (it.fail_fast, "fail_fast"), (it.throws, "?")])?;
            }
            shape => write!(f, "{shape:?}")?,
        }
        writeln!(f)?;
        self.body.iter().try_for_each(|it| write!(f, "{it:width$}", width = indent + 4))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.script { "script" } else { "workflow" })?;
        numbers(f, &[("dice", self.dice), ("failures", self.failures)])?;
        option(f, "edits_in", self.revised.then_some(self.edits_in))?;
        option(f, "cap", self.cap)?;
        writeln!(f)?;
        self.program.iter().try_for_each(|it| write!(f, "{it:4}"))?;
        for (number, it) in self.episodes.iter().enumerate() {
            write!(f, "process {number}: {:?}", it.start)?;
            numbers(f, &[("pause", it.pause), ("decided", it.decided), ("raise", it.raise)])?;
            flags(f, &[(it.attended, "attended")])?;
            option(f, "latency", it.latency)?;
            option(f, "limit", it.limit)?;
            option(f, "damage", it.damage)?;
            option(f, "cut", it.cut)?;
            writeln!(f)?;
            for edit in &it.edits {
                match edit {
                    Edit::Insert { block, at, statement } => {
                        write!(f, "    Insert into s{block} at {at}:\n{statement:8}")?;
                    }
                    edit => writeln!(f, "    {edit:?}")?,
                }
            }
        }
        Ok(())
    }
}
