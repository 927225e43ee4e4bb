//! A script's text, however it was saved.

use crate::{echo, kit};
use fastrand::Rng;
use workflow_js::Script;

const TRIVIA: [&str; 9] = [
    " ",
    "\t",
    "\n",
    "\u{a0}",
    "// export const meta = 1 /*\n",
    "/* export const meta = {} // é日本😀 */",
    "/** \n * } ` ' \n */",
    "/*/ */",
    "/**/",
];

const META: &str = "{ name: 'n}', /* } */ description: `export ${'{'}\n` + \"\\\"\", \
                    phases: [{ title: 'One', detail: '//' },], other: /}/ }";

fn trivia(rng: &mut Rng) -> String {
    (0..rng.usize(1..4)).map(|_| TRIVIA[rng.usize(..TRIVIA.len())]).collect()
}

/// Text that ends where a statement may begin.
fn opening(rng: &mut Rng) -> String {
    let shebang = if rng.bool() { "#!/usr/bin/env workflow\n" } else { "" };
    let words = ["export", "const", "meta", "=", META, ";", "log('export const é');"];
    let words: String = words.iter().map(|word| trivia(rng) + word).collect();
    format!("{shebang}{words}{}", trivia(rng))
}

fn save(rng: &mut Rng, text: &str) -> String {
    let mark = if rng.bool() { "\u{feff}" } else { "" };
    format!("{mark}{}", text.replace('\n', ["\n", "\r\n", "\r"][rng.usize(..3)]))
}

fn end_of(text: &str) -> String {
    let last = text.rsplit('\n').next().unwrap();
    format!("a b.js:{}:{}: ", text.split('\n').count(), last.chars().count() + 1)
}

#[tokio::test(start_paused = true)]
async fn comments_and_line_endings_change_nothing() {
    let kit = echo(kit());
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let text = opening(rng) + "return [meta.name, await agent(`a\nb`)] // no line end";
        let script = Script::parse("a b.js", &save(rng, &text)).unwrap();
        assert_eq!(script.version(), Script::parse("", &text).unwrap().version());
        let meta = script.meta();
        assert_eq!((&*meta.description, &*meta.phases[0].title), ("export {\n\"", "One"));
        let run = kit.run(script.workflow().with_json("null")).await;
        assert_eq!(run.output(), serde_json::json!(["n}", "<a\nb>"]), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn errors_give_the_files_own_line_and_column() {
    let kit = kit();
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let mut text = opening(rng);
        if seed % 4 == 0 {
            text = "export const meta = { name: '日本😀' }; ".into();
        }
        let place = end_of(&text);
        let error = Script::parse("a b.js", &save(rng, &format!("{text}]\nlog()"))).unwrap_err();
        assert!(error.message().starts_with(&place), "seed {seed}: {place} {error}");
        let script = Script::parse("a b.js", &save(rng, &format!("{text}missing"))).unwrap();
        let run = kit.run(script.workflow().with_json("null")).await;
        assert!(run.error().message().starts_with(&place), "seed {seed}: {place} {}", run.error());
    }
}

#[test]
fn a_wrong_header_says_what_is_expected() {
    for (text, expected) in [
        ("", "a.js:1:1: a script begins with `export const meta"),
        ("// hi\nimport fs from 'fs'", "a.js:2:1: a script begins with"),
        ("export const metadata = {}", "a.js:1:18: a script begins with"),
        ("export const meta = make()", "a.js:1:21: `meta` must be an object literal"),
        ("export const meta = { name: NAME }", "must be a plain literal"),
        ("export const meta = { description: '' }", "in `meta`: missing field `name`"),
        ("export const meta = { name: 'a' }\nif (1) {\n", "a.js:2:9: SyntaxError"),
    ] {
        let error = Script::parse("a.js", text).unwrap_err();
        assert!(error.message().contains(expected), "{text}\n{error}");
    }
    let deep = format!("export const meta = {{ name: 'a' }};\n{}", "[".repeat(100_000));
    assert!(Script::parse("a.js", &deep).unwrap_err().message().contains("stack"));
}
