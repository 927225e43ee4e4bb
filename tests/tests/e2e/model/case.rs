//! A case: a program, and the episodes in which it is edited, started, crashed and decided.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Names a statement for as long as it lives, wherever edits move it. The root block is 0.
pub type Id = u32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Case {
    pub program: Vec<Statement>,
    /// Whether the root is numbered as it runs, like a script.
    pub script: bool,
    pub data: Data,
    pub cap: Option<Cap>,
    pub episodes: Vec<Episode>,
}

/// Where texts and lists of items live, which decides whether the runtime is told of an edit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Data {
    #[default]
    Code,
    Input,
    Elsewhere,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap {
    Agents(u64),
    Tokens(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub id: Id,
    pub shape: Shape,
    pub body: Vec<Statement>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    Step(Step),
    /// Runs its body if the last value is odd.
    If,
    Loop(Items),
    /// A call of another workflow.
    Child,
    /// A call of a plain function: numbered as it runs, and in no digest.
    Helper,
    Fan(Fan),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Step {
    pub kind: Kind,
    /// Few texts are in use, so that many requests are identical.
    pub text: u8,
    /// Whether it is an agent call rather than a `#[step]`, where its kind can be either.
    pub agent: bool,
    pub uses_item: bool,
    pub uses_last: bool,
    /// Whether it gives the same value whenever it gets the same request.
    pub steady: bool,
    /// Whether its error ends its branch.
    pub throws: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Kind {
    #[default]
    Pure,
    Read,
    Write,
    Once,
    NoCache,
    Approve,
    Ask,
    Now,
    Random,
    Sleep,
    Emit,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub enum Items {
    /// One letter for each item.
    Fixed(String),
    /// Chosen by the bits of the last value; after a fan-out, those of the branches that succeeded.
    #[default]
    Found,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fan {
    pub items: Items,
    pub pipeline: bool,
    pub keyed: bool,
    pub concurrency: Option<usize>,
    pub fail_fast: bool,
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
    Items(Id, String),
}

/// One process: it starts or resumes the run, and ends with it or before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    pub edits: Vec<Edit>,
    /// Seeds delays, outcomes and what people say.
    pub dice: u64,
    /// The percentage of executions that fail.
    pub failures: u64,
    pub cut: Option<Cut>,
    /// Whether commits take time, so that a crash loses the writes that nobody waited for.
    pub slow_store: bool,
    /// The limit on calls in flight, and on the depth of concurrent fan-outs.
    pub limit: Option<usize>,
    /// The percentage of open questions that are decided beforehand.
    pub decided: u64,
    /// Whether a person also decides while the run is live.
    pub attended: bool,
    pub order: Option<Order>,
    pub fork: bool,
    /// How much is added to the cap.
    pub raise: u64,
    /// Which stored result is damaged beforehand.
    pub damage: Option<usize>,
}

/// How an episode is cut short, after this many moments (commits, and steps' starts and ends).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    Crash(u32),
    Stop(u32),
    Drain(u32),
    /// The next commit fails, and later ones succeed.
    Fault(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Of the key with this number among those seen, or of the branch around it.
    Redo(usize),
    RedoAround(usize),
    Keep(usize),
    RedoAll,
    KeepAll,
    RetryFailed,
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

impl Shape {
    pub fn items(&mut self) -> Option<&mut Items> {
        match self {
            Self::Loop(items) | Self::Fan(Fan { items, .. }) => Some(items),
            _ => None,
        }
    }
}

impl Edit {
    /// Gives `None`, and changes nothing, if its target has been shrunk away.
    pub fn apply(&self, program: &mut Vec<Statement>) -> Option<()> {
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
                let (block, index) = locate(program, *id)?;
                let Shape::Step(step) = &mut block[index].shape else { return None };
                step.text = *text;
            }
            Self::Items(id, items) => {
                let (block, index) = locate(program, *id)?;
                *block[index].shape.items()? = Items::Fixed(items.clone());
            }
        }
        Some(())
    }
}

fn flags(f: &mut fmt::Formatter<'_>, flags: &[(bool, &str)]) -> fmt::Result {
    flags.iter().filter(|it| it.0).try_for_each(|it| write!(f, " {}", it.1))
}

fn options(f: &mut fmt::Formatter<'_>, name: &str, value: Option<impl fmt::Debug>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, " {name}{value:?}"))
}

/// The width is the indentation.
impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = f.width().unwrap_or(0);
        write!(f, "{:indent$}#{} ", "", self.id)?;
        match &self.shape {
            Shape::Step(step) => {
                write!(f, "{:?} t{}", step.kind, step.text)?;
                flags(f, &[(step.uses_item, "+item"), (step.uses_last, "+last")])?;
                flags(f, &[(step.agent, "agent"), (step.steady, "steady"), (step.throws, "?")])?;
            }
            Shape::Fan(fan) => {
                write!(
                    f,
                    "{} {:?}",
                    if fan.pipeline { "Pipeline" } else { "Parallel" },
                    fan.items
                )?;
                flags(f, &[(fan.keyed, "key"), (fan.fail_fast, "fail_fast")])?;
                options(f, "concurrency=", fan.concurrency)?;
            }
            shape => write!(f, "{shape:?}")?,
        }
        writeln!(f)?;
        self.body.iter().try_for_each(|it| write!(f, "{it:width$}", width = indent + 4))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} data={:?}", if self.script { "script" } else { "workflow" }, self.data)?;
        options(f, "cap=", self.cap)?;
        writeln!(f)?;
        self.program.iter().try_for_each(|it| write!(f, "{it:4}"))?;
        for (number, it) in self.episodes.iter().enumerate() {
            write!(f, "episode {number}: dice={}", it.dice)?;
            for (name, n) in
                [("failures=", it.failures), ("decided=", it.decided), ("raise=", it.raise)]
            {
                options(f, name, (n > 0).then_some(n))?;
            }
            flags(
                f,
                &[(it.slow_store, "slow_store"), (it.attended, "attended"), (it.fork, "fork")],
            )?;
            options(f, "limit=", it.limit)?;
            options(f, "damage=", it.damage)?;
            options(f, "", it.order)?;
            options(f, "", it.cut)?;
            writeln!(f)?;
            for edit in &it.edits {
                match edit {
                    Edit::Insert { block, at, statement } => {
                        write!(f, "    Insert into #{block} at {at}:\n{statement:8}")?;
                    }
                    edit => writeln!(f, "    {edit:?}")?,
                }
            }
        }
        Ok(())
    }
}
