//! Makes a case from a seed.
//!
//! Each case draws its own few kinds of step and its own habits. With everything in every case,
//! the rare meetings that matter, such as two identical writers, would hardly ever happen.

use super::case::*;
use fastrand::Rng;

struct Generator {
    rng: Rng,
    last_id: Id,
    kinds: Vec<Kind>,
    texts: u8,
    /// The percentage of steps that use the last value.
    chained: u8,
}

pub fn generate(seed: u64) -> Case {
    use Kind::*;
    let mut rng = Rng::with_seed(hash(seed));
    let kinds = [
        Pure, Pure, Pure, Pure, Read, Read, Write, Write, Write, Once, Once, NoCache, Approve, Ask,
        Now, Random, Sleep, Emit,
    ];
    let kinds = (0..rng.usize(1..=6)).map(|_| kinds[rng.usize(..kinds.len())]).collect();
    let (texts, chained) = ([1, 2, 4, 50][rng.usize(..4)], [0, 20, 50][rng.usize(..3)]);
    let mut it = Generator { rng, last_id: 0, kinds, texts, chained };

    // Most cases are small, where a fault shows soonest.
    let (depth, room) = it.pick(&[(1, 3), (2, 3), (2, 9), (2, 9), (3, 12)]);
    let program = it.block(depth, room);
    let cap = it.chance(15).then(|| match it.chance(50) {
        true => Cap::Agents(it.rng.u64(..12)),
        false => Cap::Tokens(it.rng.u64(..100)),
    });
    let (mut edited, edits) = (program.clone(), it.pick(&[0, 30, 70]));
    let (failures, cuts) = (it.pick(&[0, 15, 40]), it.pick(&[0, 40, 80]));
    let episodes = (0..it.rng.usize(2..=6)).map(|number| {
        let episode = it.episode(failures, cuts);
        if number == 0 {
            return Episode { order: None, fork: false, damage: None, ..episode };
        }
        let edits = if it.chance(edits) { it.rng.usize(1..=3) } else { 0 };
        Episode { edits: (0..edits).map(|_| it.edit(&mut edited)).collect(), ..episode }
    });
    let episodes = episodes.collect();
    let data = it.pick(&[Data::Code, Data::Input, Data::Elsewhere]);
    Case { program, script: it.chance(20), data, cap, episodes }
}

impl Generator {
    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    /// `room` bounds the product of the widths around a step.
    fn block(&mut self, depth: u32, room: usize) -> Vec<Statement> {
        (0..self.rng.u32(1..=depth + 2)).map(|_| self.statement(depth, room)).collect()
    }

    fn statement(&mut self, depth: u32, room: usize) -> Statement {
        self.last_id += 1;
        let id = self.last_id;
        let mut shape = match if depth == 0 { 0 } else { self.rng.u8(..20) } {
            0..11 => return Statement { id, shape: Shape::Step(self.step()), body: Vec::new() },
            11..16 if room > 1 => Shape::Fan(Fan {
                items: self.items(),
                pipeline: self.chance(50),
                keyed: self.chance(35),
                concurrency: self.chance(40).then(|| self.rng.usize(1..=2)),
                fail_fast: self.chance(20),
            }),
            16 if room > 1 => Shape::Loop(self.items()),
            17 => Shape::Child,
            18 => Shape::Helper,
            _ => self.pick(&[|| Shape::If, || Shape::Child, || Shape::Helper])(),
        };
        let room = if shape.items().is_some() { room / 3 } else { room };
        Statement { id, shape, body: self.block(depth - 1, room) }
    }

    fn step(&mut self) -> Step {
        let kind = self.kinds[self.rng.usize(..self.kinds.len())];
        Step {
            kind,
            text: self.rng.u8(..self.texts),
            agent: self.chance(70),
            uses_item: self.chance(60),
            uses_last: self.chance(self.chained),
            steady: matches!(kind, Kind::Read | Kind::Write | Kind::NoCache) && self.chance(40),
            throws: self.chance(50),
        }
    }

    fn items(&mut self) -> Items {
        let fixed = ["", "a", "ab", "ab", "abc", "abc", "aa", "aba"];
        if self.chance(35) { Items::Found } else { Items::Fixed(self.pick(&fixed).into()) }
    }

    fn edit(&mut self, program: &mut Vec<Statement>) -> Edit {
        let targets = all(program);
        let target = self.rng.choice(&targets).map(|it| (it.id, it.shape.clone()));
        let edit = match (self.rng.u8(..10), target) {
            (0..2, Some((id, _))) => Edit::Delete(id),
            (2..4, Some((id, _))) => Edit::Move(id, self.rng.usize(..4)),
            (4..7, Some((id, Shape::Step(_)))) => Edit::Reword(id, self.rng.u8(..=self.texts)),
            (4.., Some((id, Shape::Loop(items) | Shape::Fan(Fan { items, .. })))) => {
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
                let blocks = targets.iter().filter(|it| !matches!(it.shape, Shape::Step(_)));
                let block = self.pick(&blocks.map(|it| it.id).chain([0]).collect::<Vec<_>>());
                Edit::Insert { block, at: self.rng.usize(..4), statement: self.statement(1, 3) }
            }
        };
        edit.apply(program);
        edit
    }

    fn episode(&mut self, failures: u64, cuts: u8) -> Episode {
        use {Cut::*, Order::*};
        let (latest, key) = (self.pick(&[8, 25, 80]), self.rng.usize(..100));
        let at = self.rng.u32(..latest);
        let cut = self.pick(&[Crash(at), Crash(at), Crash(at), Stop(at), Drain(at), Fault(at)]);
        let order =
            self.pick(&[Redo(key), RedoAround(key), Keep(key), RedoAll, KeepAll, RetryFailed]);
        Episode {
            edits: Vec::new(),
            dice: self.rng.u64(..10_000),
            failures: self.pick(&[failures, failures, 0]),
            cut: self.chance(cuts).then_some(cut),
            slow_store: self.chance(60),
            limit: self.chance(40).then(|| self.rng.usize(1..=3)),
            decided: self.pick(&[0, 50, 100, 100]),
            attended: self.chance(30),
            order: self.chance(25).then_some(order),
            fork: self.chance(8),
            raise: self.pick(&[0, 0, 3, 30]),
            damage: self.chance(3).then_some(key),
        }
    }
}
