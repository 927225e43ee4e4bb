//! Holds a property against mutations of a few examples.
//!
//! Under `cargo test` each property gets a fixed series of inputs. `.ci/fuzz` runs the same tests
//! for longer, and keeps the inputs that reach new code.

use fastrand::Rng;
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

/// What parsers tend to trip over, between bars.
const PIECES: &str = "\n|\r|\r\n| |\t|\0|\u{feff}|\u{a0}|\u{85}|\u{2028}|\u{202e}|\u{1b}[2J|é|İ|ß|😀|\
    \"|'|`|```|\\|\\u|\\ud83d|{|}|[|]|(|)|:|,|/|*|#|%|~|.|..|-|---|=|$|0|-1|1e999|1e-9|NaN|null|\
    18446744073709551615|18446744073709551616";

static REACHED_NEW_CODE: AtomicBool = AtomicBool::new(false);

/// Tries `cases` texts made from the examples.
pub fn text(cases: u32, examples: &[&str], mut property: impl FnMut(&str)) {
    let examples = examples.iter().map(ToString::to_string).collect();
    explore(
        cases,
        examples,
        |rng, text, donor| mutate_text(rng, text, donor),
        |text| property(text),
    );
}

/// Tries `cases` values made from the items of the list `examples`.
pub fn json(cases: u32, examples: Value, property: impl FnMut(&Value)) {
    explore(cases, examples.as_array().expect("a list").clone(), mutate_json, property);
}

fn explore<T: Clone + ToString>(
    cases: u32,
    mut corpus: Vec<T>,
    mutate: fn(&mut Rng, &mut T, &T),
    mut property: impl FnMut(&T),
) {
    let seconds = std::env::var("FUZZ_SECONDS").ok().map(|it| it.parse().expect("seconds"));
    let rng = &mut seconds.map_or(Rng::with_seed(0), |_| Rng::new());
    let (began, examples, mut case) = (Instant::now(), corpus.len(), 0);
    while seconds.map_or(case < cases as usize, |seconds| began.elapsed().as_secs() < seconds) {
        let mut input =
            corpus[if case < examples { case } else { rng.usize(..corpus.len()) }].clone();
        for _ in 0..if case < examples { 0 } else { rng.usize(1..=5) } {
            let donor = &corpus[rng.usize(..corpus.len())];
            mutate(rng, &mut input, donor);
        }
        REACHED_NEW_CODE.store(false, Relaxed);
        let held = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| property(&input)));
        assert!(held.is_ok(), "the input was {:?}", input.to_string());
        corpus.extend(REACHED_NEW_CODE.load(Relaxed).then_some(input));
        case += 1;
    }
    println!("{case} inputs, of which {} reached new code", corpus.len() - examples);
}

fn mutate_text(rng: &mut Rng, text: &mut String, donor: &str) {
    let mut stretch = |text: &str| {
        let (start, most) = (rng.usize(..=text.len()), 1 << rng.u8(..7));
        text.floor_char_boundary(start)..text.floor_char_boundary(start + rng.usize(..=most))
    };
    let (mut place, given) = (stretch(text), &donor[stretch(donor)]);
    let new = match rng.u8(..8) {
        0 => String::new(),
        1 => rng.char(..).into(),
        2 => text[place.clone()].repeat(rng.usize(2..200)),
        3..=5 => given.into(),
        _ => rng.choice(Vec::from_iter(PIECES.split('|'))).unwrap_or_default().into(),
    };
    if !new.is_empty() && rng.bool() {
        place.end = place.start;
    }
    text.replace_range(place, &new);
    text.truncate(text.floor_char_boundary(8192));
}

fn mutate_json(rng: &mut Rng, value: &mut Value, donor: &Value) {
    let mut donor = donor.clone();
    let (part, given) = (any_part(rng, value), any_part(rng, &mut donor).take());
    match (rng.u8(..4), part, given) {
        (0, Value::Object(fields), _) => fields.retain(|_, _| rng.u8(..4) > 0),
        (0, Value::Array(items), _) => items.retain(|_| rng.u8(..4) > 0),
        (1 | 2, Value::Object(fields), Value::Object(given)) => {
            fields.extend(rng.choice(Vec::from_iter(given)))
        }
        (1 | 2, Value::Array(items), given) => items.insert(rng.usize(..=items.len()), given),
        (0 | 1, Value::String(text), given) => mutate_text(rng, text, &given.to_string()),
        (3, part, _) if rng.bool() => {
            let odd = json!([null, true, false, 0, -1, 0.5, 1e308, u64::MAX, "", [], {}]);
            *part = odd[rng.usize(..11)].clone();
        }
        (_, part, given) => *part = given,
    }
}

fn any_part<'v>(rng: &mut Rng, value: &'v mut Value) -> &'v mut Value {
    let parts = value.as_array().map(Vec::len).or(value.as_object().map(|it| it.len()));
    let Some(index) = rng.choice(0..parts.unwrap_or(0)).filter(|_| rng.u8(..5) > 0) else {
        return value;
    };
    match value {
        Value::Object(fields) => any_part(rng, fields.values_mut().nth(index).expect("in range")),
        list => any_part(rng, &mut list[index]),
    }
}

/// Code that `.ci/fuzz` has compiled calls this on each edge, with that edge's own word.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_cov_trace_pc_guard(seen: &std::sync::atomic::AtomicU32) {
    if seen.load(Relaxed) == 0 {
        seen.store(1, Relaxed);
        REACHED_NEW_CODE.store(true, Relaxed);
    }
}

#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_cov_trace_pc_guard_init(_start: *mut u32, _end: *mut u32) {}
