//! Makes a case from a seed.
//!
//! Each case draws its own few kinds of step and its own habits. With everything in every case,
//! the rare meetings that matter, such as two identical writers, would hardly ever happen.

use super::case::*;
use fastrand::Rng;

/// Depths and rooms of programs. Most are small, where a fault shows soonest.
const SIZES: [(u32, usize); 6] = [(1, 3), (1, 3), (2, 3), (2, 9), (2, 9), (3, 12)];

struct Generator {
    rng: Rng,
    last_id: Id,
    kinds: Vec<Kind>,
    texts: u8,
    /// The percentage of steps that use the last value.
    chained: u8,
    /// The percentage of writing steps that have an approval just before them.
    approved: u8,
    /// The tools that its agents choose from.
    tools: Vec<Tool>,
}

/// Whether agents call tools.
#[derive(Clone, Copy, PartialEq)]
pub enum Agents {
    OneShot,
    WithTools,
}

/// A case that is only ever gone on with.
pub fn unchanged(seed: u64, agents: Agents) -> Case {
    unchanged_of(seed, agents, &SIZES)
}

/// The same, with few enough points to try them all.
pub fn small(seed: u64, agents: Agents) -> Case {
    unchanged_of(seed, agents, &SIZES[..if agents == Agents::OneShot { 3 } else { 1 }])
}

fn unchanged_of(seed: u64, agents: Agents, sizes: &[(u32, usize)]) -> Case {
    let mut it = Generator::new(seed, agents);
    let case = it.case(sizes);
    let episodes = (0..it.rng.usize(2..=8)).map(|_| it.episode(90)).collect();
    Case { episodes, ..case }
}

/// A case that is also edited, forked, damaged and retried.
pub fn revised(seed: u64, agents: Agents) -> Case {
    use Start::*;
    let mut it = Generator::new(!seed, agents);
    let case = it.case(&SIZES);
    let (mut edited, edits, cuts) =
        (case.program.clone(), it.pick(&[0, 40, 80]), it.pick(&[0, 30, 70]));
    let mut episodes = vec![it.episode(cuts)];
    for _ in 0..it.rng.usize(1..=5) {
        let episode = it.episode(cuts);
        let edits = if it.chance(edits) { it.rng.usize(1..=3) } else { 0 };
        let other = it.pick(&[RetryFailed, RetryFailed, KeepChanged, KeepAll, Fork, ForkAside]);
        episodes.push(Episode {
            edits: (0..edits).map(|_| it.edit(&mut edited)).collect(),
            start: it.pick(&[episode.start, Resume, other]),
            damage: it.chance(3).then(|| it.rng.usize(..100)),
            ..episode
        });
    }
    let edits_in = it.pick(&[EditsIn::Code, EditsIn::Code, EditsIn::Input, EditsIn::Nothing]);
    Case { revised: true, edits_in, episodes, ..case }
}

impl Generator {
    fn new(seed: u64, agents: Agents) -> Self {
        use Kind::*;
        let mut rng = Rng::with_seed(hash(seed));
        let kinds = [
            Pure, Pure, Pure, Pure, Read, Read, NoCache, Write, Write, Write, Write, Write, Once,
            Once, Idempotent, Approve, Ask, Ask, Emit, Now, Random, Sleep,
        ];
        let mut kinds: Vec<_> =
            (0..rng.usize(1..=6)).map(|_| kinds[rng.usize(..kinds.len())]).collect();
        let (texts, chained) = ([1, 2, 4, 50][rng.usize(..4)], [0, 20, 50][rng.usize(..3)]);
        let approved = [0, 0, 0, 0, 50][rng.usize(..5)];
        let mut tools = Vec::new();
        if agents == Agents::WithTools {
            kinds.truncate(3);
            kinds.extend([Write, [Write, Write, Read][rng.usize(..3)]]);
            tools.extend((0..rng.usize(1..=4)).map(|_| Tool::ALL[rng.usize(..Tool::ALL.len())]));
        }
        Self { rng, last_id: 0, kinds, texts, chained, approved, tools }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn case(&mut self, sizes: &[(u32, usize)]) -> Case {
        // An agent with tools is as much work as a block.
        let (depth, room) = self
            .pick(&sizes[..if self.tools.is_empty() { sizes.len() } else { sizes.len().min(3) }]);
        let (agents, tokens) = (Cap::Agents(self.rng.u64(..12)), Cap::Tokens(self.rng.u64(..100)));
        Case {
            program: self.block(depth, room),
            script: self.chance(20),
            dice: self.rng.u64(..10_000),
            failures: self.pick(&[0, 15, 30, 50]),
            cap: self.chance(12).then(|| self.pick(&[agents, tokens])),
            ..Case::default()
        }
    }

    /// `room` bounds the product of the widths around a step.
    fn block(&mut self, depth: u32, room: usize) -> Vec<Statement> {
        let mut block = Vec::new();
        for _ in 0..self.rng.u32(1..=depth + 2) {
            let statement = self.statement(depth, room);
            if matches!(statement.shape, Shape::Step(it) if it.kind.writes())
                && self.chance(self.approved)
            {
                self.last_id += 1;
                let shape = Shape::Step(self.step(Kind::Approve));
                block.push(Statement { id: self.last_id, shape, body: Vec::new() });
            }
            block.push(statement);
        }
        block
    }

    fn statement(&mut self, depth: u32, room: usize) -> Statement {
        self.last_id += 1;
        let id = self.last_id;
        let mut shape = match if depth == 0 { 0 } else { self.rng.u8(..40) } {
            0..17 => {
                let kind = self.kinds[self.rng.usize(..self.kinds.len())];
                let mut step = self.step(kind);
                let body = self.give_tools(&mut step, depth);
                return Statement { id, shape: Shape::Step(step), body };
            }
            17..24 if room > 1 => Shape::Fan(Fan {
                items: self.items(),
                keyed: self.chance(35),
                concurrency: self.chance(40).then(|| self.rng.usize(1..=2)),
                fail_fast: self.chance(25),
                throws: self.chance(40),
            }),
            24 if room > 1 => Shape::Loop(self.items()),
            25 | 26 if room > 1 => Shape::Open(self.items()),
            27 if room > 1 => Shape::Race(self.items()),
            28 | 29 => Shape::Join,
            30 => Shape::Child,
            31 => Shape::Helper,
            32 => Shape::Patched,
            33 | 34 => Shape::If,
            35 => Shape::Compensate,
            36 | 37 => Shape::Retry,
            _ => Shape::Fallback,
        };
        let room = if shape.items().is_some() { room / 3 } else { room };
        Statement { id, shape, body: self.block(depth - 1, room) }
    }

    fn step(&mut self, kind: Kind) -> Step {
        Step {
            kind,
            text: self.rng.u8(..self.texts),
            definition: 0,
            agent: kind.works() && !kind.is_once() && self.chance(50),
            uses_item: self.chance(65),
            uses_last: self.chance(self.chained),
            retries: if kind.works() { self.pick(&[0, 0, 0, 0, 1, 2]) } else { 0 },
            deadline: kind.is_gate() && self.chance(50),
            throws: self.chance(65),
            ..Step::default()
        }
    }

    /// Gives the statements of its workflow, if that is one of them.
    fn give_tools(&mut self, step: &mut Step, depth: u32) -> Vec<Statement> {
        if self.tools.is_empty()
            || !matches!(step.kind, Kind::Read | Kind::Write)
            || self.chance(25)
        {
            return Vec::new();
        }
        (step.agent, step.turns, step.deadline) = (true, self.rng.u8(1..=3), self.chance(15));
        if step.kind == Kind::Write {
            step.tools = self.tools.iter().fold(0, |tools, tool| tools | tool.bit());
        }
        if depth == 0 && !self.chance(15) {
            step.tools &= !Tool::Workflow.bit();
        }
        if !step.has_tools() || self.chance(30) {
            step.tools |= Tool::Read.bit();
        }
        if step.tools & Tool::Workflow.bit() == 0 {
            return Vec::new();
        }
        let depth = u32::from(depth > 0 && self.chance(15));
        self.block(depth, 2)
    }

    fn items(&mut self) -> Items {
        let fixed = ["", "a", "ab", "ab", "abc", "abc", "aa", "aba"];
        if self.chance(30) { Items::Found } else { Items::Fixed(self.pick(&fixed).into()) }
    }

    fn edit(&mut self, program: &mut Vec<Statement>) -> Edit {
        let targets = all(program);
        let mut target = self.rng.choice(&targets).map(|it| (it.id, it.shape.clone()));
        let items = target.as_mut().and_then(|it| it.1.items().cloned());
        let edit = match (self.rng.u8(..11), target, items) {
            (0..2, Some((id, _)), _) => Edit::Delete(id),
            (2..4, Some((id, _)), _) => Edit::Move(id, self.rng.usize(..4)),
            (4..6, Some((id, Shape::Step(_))), _) => Edit::Reword(id, self.rng.u8(..=self.texts)),
            (6..8, Some((id, Shape::Step(step))), _) if step.agent => Edit::Redefine(id),
            (4.., Some((id, _)), Some(items)) => {
                let mut items = if let Items::Fixed(items) = items { items } else { "ab".into() };
                let at = self.rng.usize(..=items.len());
                match self.rng.u8(..4) {
                    0 => items = items.chars().rev().collect(),
                    1 if at < items.len() => drop(items.remove(at)),
                    _ => items.insert(at, self.rng.char('a'..='e')),
                }
                Edit::Items(id, items)
            }
            _ => {
                let blocks = targets
                    .iter()
                    .filter(|it| !matches!(it.shape, Shape::Step(_)) || !it.body.is_empty());
                let block = self.pick(&blocks.map(|it| it.id).chain([0]).collect::<Vec<_>>());
                Edit::Insert { block, at: self.rng.usize(..4), statement: self.statement(1, 3) }
            }
        };
        edit.apply(program);
        edit
    }

    fn episode(&mut self, cuts: u8) -> Episode {
        use Cut::*;
        let (cut, latest) =
            (self.pick(&[Crash, Crash, Crash, Stop, Drain, Fault]), self.pick(&[10, 20, 50]));
        let latest = if self.tools.is_empty() { latest } else { latest * 2 };
        Episode {
            start: self.pick(&[Start::Resume, Start::SameId, Start::Recover]),
            cut: self.chance(cuts).then(|| (cut, self.rng.u32(..latest))),
            latency: self.chance(60).then(|| self.rng.u64(..7)),
            pause: self.pick(&[0, 0, 20, 100]),
            limit: self.chance(30).then(|| self.rng.usize(1..=3)),
            decided: self.pick(&[0, 50, 100, 100]),
            attended: self.chance(40),
            raise: self.pick(&[0, 0, 3, 30]),
            ..Episode::default()
        }
    }
}
