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
            None => {
                let Some(smaller) = with_earlier_cut(&case).find(|it| fails(it)) else { break };
                case = smaller;
            }
        }
    }
    case
}

/// A smaller program has fewer points, so the same moment comes under a lower number.
fn with_earlier_cut(case: &Case) -> impl Iterator<Item = Case> {
    let cuts = case.episodes.iter().enumerate().filter_map(|(n, it)| Some((n, it.cut?)));
    cuts.flat_map(move |(n, (cut, point))| {
        removals(&case.program).into_iter().flat_map(move |program| {
            (0..point).rev().take(12).map(move |point| {
                let mut case = Case { program: program.clone(), ..case.clone() };
                case.episodes[n].cut = Some((cut, point));
                case
            })
        })
    })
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
        let resets: [fn(&mut Episode); 9] = [
            |it| it.cut = None,
            |it| it.start = Start::Resume,
            |it| it.damage = None,
            |it| it.limit = None,
            |it| it.pause = 0,
            |it| it.decided = 0,
            |it| it.raise = 0,
            |it| it.attended = false,
            |it| it.latency = None,
        ];
        resets.iter().for_each(|reset| add(&|case| reset(&mut case.episodes[n])));
    }
    simpler(&case.program).iter().for_each(|program| add(&|case| case.program = program.clone()));
    add(&|case| case.cap = None);
    add(&|case| case.failures = 0);
    add(&|case| case.script = false);
    add(&|case| case.edits_in = EditsIn::Code);
    cases
}

fn changed(
    program: &[Statement],
    id: Id,
    change: impl Fn(&mut Vec<Statement>, usize),
) -> Vec<Statement> {
    let mut program = program.to_vec();
    locate(&mut program, id).into_iter().for_each(|(block, at)| change(block, at));
    program
}

fn removals(program: &[Statement]) -> Vec<Vec<Statement>> {
    let without = |it: &Statement| changed(program, it.id, |block, at| drop(block.remove(at)));
    all(program).into_iter().map(without).collect()
}

fn simpler(program: &[Statement]) -> Vec<Vec<Statement>> {
    let mut programs = removals(program);
    for Statement { id, shape, body } in all(program) {
        if !body.is_empty() {
            programs.push(changed(program, *id, |it, at| drop(it.splice(at..=at, body.clone()))));
        }
        for shape in plainer(shape) {
            programs.push(changed(program, *id, |block, at| block[at].shape = shape.clone()));
        }
    }
    programs
}

fn plainer(shape: &Shape) -> Vec<Shape> {
    let mut shapes = match shape.clone() {
        Shape::Step(it) => [
            Step { uses_item: false, ..it },
            Step { uses_last: false, ..it },
            Step { retries: 0, ..it },
            Step { deadline: false, ..it },
            Step { throws: false, ..it },
            Step { agent: false, tools: 0, ..it },
            Step { kind: Kind::Pure, tools: 0, ..it },
            Step { turns: it.turns.saturating_sub(1), ..it },
        ]
        .into_iter()
        .chain(it.tools().into_iter().map(|tool| Step { tools: it.tools & !tool.bit(), ..it }))
        .map(Shape::Step)
        .collect(),
        Shape::Fan(it) => [
            Fan { keyed: false, ..it.clone() },
            Fan { fail_fast: false, ..it.clone() },
            Fan { throws: false, ..it.clone() },
            Fan { concurrency: None, ..it },
        ]
        .map(Shape::Fan)
        .to_vec(),
        Shape::Open(items) | Shape::Race(items) => {
            vec![Shape::Fan(Fan { items, ..Fan::default() })]
        }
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
