//! Random scripts that mix every way of waiting.

use fastrand::Rng;

/// `ask` logs each call as `ask TYPE PROMPT` and each answer as `heard ANSWER`. A prompt begins with
/// a name that no other call has, unless it is `same`.
const HELPERS: &str = "
const heard = [], started = []
const ask = (agentType, prompt) => {
    log('ask', agentType, prompt)
    const answer = agent(prompt, { agentType }).then(it => {
        if (it !== null) { heard.push(it); log('heard', it) }
        return it
    })
    started.push(answer)
    return answer
}
const pause = ms => new Promise(resolve => setTimeout(resolve, ms))
const limiter = free => {
    const queue = []
    return async work => {
        if (free-- <= 0) await new Promise(resolve => queue.push(resolve))
        try { return await work() } finally { free++; queue.shift()?.() }
    }
}
";

/// Each is an async function of a name `n` and a value `v`, with `X` and `Y` for smaller ones.
const SHAPES: [&str; 13] = [
    "Y(n, await X(n, v))",
    "{ const first = await X(n, v); return first === null ? null : Y(n, first) }",
    "parallel([0, 1, 2].map(i => () => X(n + i, v)))",
    "pipeline([0, 1, 2], i => X(n + i, v), (it, i) => it && Y(n + i, it))",
    "Promise.all([0, 1].map(i => X(n + i, v).then(it => Y(n + i, it))))",
    "(await Promise.allSettled([X(n, v), Y(n, v)])).map(it => it.value)",
    "{ const a = X(n, v), b = Y(n, v); return [await a, await b] }",
    "Promise.race([X(n, v), Y(n, v)])",
    "Promise.race([X(n, v), pause(600).then(() => 'late')])",
    "{ await pause(100); emit(n); return X(n, Math.random()) }",
    "{ let next = 0; const out = []
       await Promise.all([0, 1].map(async () => {
           while (next < 4) { const i = next++; out[i] = await X(n + i, v) } }))
       return out }",
    "{ const running = new Set(), out = []
       for (const i of [0, 1, 2, 3]) {
           const it = X(n + i, v).then(value => { out[i] = value; running.delete(it) })
           running.add(it)
           if (running.size > 1) await Promise.race(running)
       }
       await Promise.all(running); return out }",
    "{ const limit = limiter(2); return Promise.all([0, 1, 2, 3].map(i => limit(() => X(n + i, v)))) }",
];

/// The parts of a script, which an edit can insert, delete or reorder.
pub fn parts(rng: &mut Rng, types: &[&str]) -> Vec<String> {
    (0..rng.usize(2..4)).map(|_| function(rng, types, 2)).collect()
}

pub fn function(rng: &mut Rng, types: &[&str], depth: u32) -> String {
    if depth == 0 || rng.u8(..5) == 0 {
        let (kind, site) = (types[rng.usize(..types.len())], rng.u32(..));
        return match rng.u8(..3) {
            0 if kind != "writer" => format!("(async () => ask('{kind}', 'same'))"),
            0 | 1 => format!("(async n => ask('{kind}', `{site}-${{n}}`))"),
            _ => format!("(async (n, v) => ask('{kind}', `{site}-${{n}} ${{JSON.stringify(v)}}`))"),
        };
    }
    let shape = SHAPES[rng.usize(..SHAPES.len())];
    let [x, y] = [(); 2].map(|()| function(rng, types, depth - 1));
    format!("((X, Y) => async (n, v) => {shape})({x}, {y})")
}

/// A script that, if it is `thorough`, also waits for the calls that lost a race.
pub fn body(parts: &[String], thorough: bool) -> String {
    let parts: String =
        parts.iter().map(|it| format!("values.push(await ({it})('', 0))\n")).collect();
    let end = "for (let count; count !== started.length; ) {
        count = started.length; await Promise.all(started); await pause(2000)
    }";
    format!(
        "{HELPERS}const values = []\n{parts}{}\nreturn {{ values, heard }}",
        if thorough { end } else { "" }
    )
}
