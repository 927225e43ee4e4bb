//! Makes a failing case smaller for as long as it goes on failing.

use super::case::*;

pub fn shrink(mut case: Case, tries: u64, fails: impl Fn(&Case) -> bool) -> Case {
    let mut tried = 0;
    let budget = std::cell::Cell::new(tries);
    let fails = |case: &Case| budget.replace(budget.get().saturating_sub(1)) > 0 && fails(case);
    // Carrying on from the last success skips what has just been tried in vain.
    loop {
        let mut candidates = smaller(&case);
        candidates.retain(|it| *it != case);
        let start = tried % candidates.len().max(1);
        let mut order = (start..candidates.len()).chain(0..start);
        match order.find(|&index| fails(&candidates[index])) {
            Some(index) => (case, tried) = (candidates.swap_remove(index), index),
            None => return case,
        }
    }
}

fn smaller(case: &Case) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |change: &dyn Fn(&mut Case)| {
        let mut case = case.clone();
        change(&mut case);
        cases.push(case);
    };
    for (n, episode) in case.episodes.iter().enumerate().rev() {
        add(&|case| drop(case.episodes.remove(n)));
        add(&|case| {
            for edit in std::mem::take(&mut case.episodes[n].edits) {
                edit.apply(&mut case.program);
            }
        });
        for (e, edit) in episode.edits.iter().enumerate() {
            add(&|case| drop(case.episodes[n].edits.remove(e)));
            let Edit::Insert { block, at, statement } = edit else { continue };
            for mut simpler in simpler(std::slice::from_ref(statement)) {
                let Some(statement) = simpler.pop() else { continue };
                let edit = Edit::Insert { block: *block, at: *at, statement };
                add(&|case| case.episodes[n].edits[e] = edit.clone());
            }
        }
        let resets: [fn(&mut Episode); 10] = [
            |it| it.cut = None,
            |it| it.order = None,
            |it| it.damage = None,
            |it| it.limit = None,
            |it| it.failures = 0,
            |it| it.decided = 0,
            |it| it.raise = 0,
            |it| it.fork = false,
            |it| it.attended = false,
            |it| it.slow_store = false,
        ];
        resets.iter().for_each(|reset| add(&|case| reset(&mut case.episodes[n])));
    }
    simpler(&case.program).iter().for_each(|program| add(&|case| case.program = program.clone()));
    add(&|case| case.cap = None);
    add(&|case| case.script = false);
    add(&|case| case.data = Data::Code);
    cases
}

fn simpler(program: &[Statement]) -> Vec<Vec<Statement>> {
    let mut programs = Vec::new();
    for statement in all(program) {
        let mut add = |change: &dyn Fn(&mut Vec<Statement>, usize)| {
            let mut program = program.to_vec();
            locate(&mut program, statement.id).into_iter().for_each(|(it, at)| change(it, at));
            programs.push(program);
        };
        add(&|block, at| drop(block.remove(at)));
        add(&|block, at| drop(block.splice(at..=at, statement.body.clone())));
        for shape in plainer(&statement.shape) {
            add(&|block, at| block[at].shape = shape.clone());
        }
    }
    programs
}

fn plainer(shape: &Shape) -> Vec<Shape> {
    let mut shapes = match shape.clone() {
        Shape::Step(it) => [
            Step { uses_item: false, ..it },
            Step { uses_last: false, ..it },
            Step { steady: false, ..it },
            Step { throws: false, ..it },
            Step { agent: false, ..it },
            Step { kind: Kind::Pure, steady: false, ..it },
        ]
        .map(Shape::Step)
        .to_vec(),
        Shape::Fan(it) => [
            Fan { pipeline: false, ..it.clone() },
            Fan { keyed: false, ..it.clone() },
            Fan { fail_fast: false, ..it.clone() },
            Fan { concurrency: None, ..it },
        ]
        .map(Shape::Fan)
        .to_vec(),
        _ => Vec::new(),
    };
    let mut fewer = shape.clone();
    match fewer.items() {
        Some(Items::Fixed(items)) => drop(items.pop()),
        Some(found) => *found = Items::Fixed("ab".into()),
        None => {}
    }
    shapes.push(fewer);
    shapes
}
