//! A digest ignores layout, and nothing else.

use super::tokens;
use std::io::Write;
use std::process::{Command, Stdio};

const UNFORMATTED: &str = include_str!("unformatted.txt");

fn digest(function: &str) -> String {
    let function: syn::ItemFn = syn::parse2(tokens(function)).unwrap();
    crate::digest::of(&function.sig, &function.block.stmts).to_string()
}

fn of_body(body: &str) -> String {
    digest(&format!("fn f() {{ {body} }}"))
}

#[test]
fn stays_the_same_across_releases() {
    assert_eq!(digest(UNFORMATTED), "0x11a8bbb7c264fd5976e62e82f1fb64aa_u128");
}

#[test]
fn ignores_layout() {
    for (one, other) in [
        ("f(a, b)", "f(\r\n a, // first\r\n /* second */ b,\r\n)"),
        ("f(a)", "f(a,)"),
        ("f(|x| x + 1)", "f(|x,| { { x + 1 } })"),
        (
            "match x { | A | B => return 1, C => f() }",
            "match x { A | B => { return 1; } C => { f() }, }",
        ),
        ("((a)) + b", "(a) + b"),
        ("use b::{d, c}; use a;", "use a; use b::c; use b::{d};"),
        ("vec!(|x| { x }; 2)", "vec![|x| x; 2]"),
        ("S { a }", "S { a: a, }"),
        ("/// Why.\n let a = 1;;", "let a = 1;"),
        ("\"a \\\n  b\"", "\"a \\\n        b\""),
    ] {
        assert_eq!(of_body(one), of_body(other), "{one}");
    }
}

#[test]
fn follows_meaning() {
    for (one, other) in [
        ("(a,)", "(a)"),
        ("let (a,) = b;", "let (a) = b;"),
        ("f::<(u8,)>()", "f::<(u8)>()"),
        ("json!({ \"a\": (x,) })", "json!({ \"a\": (x) })"),
        ("a && b", "a & &b"),
        ("(a + b) * c", "a + b * c"),
        ("f(|| { g() })", "f(|| { g(); })"),
        ("\"a b\"", "\"a  b\""),
        ("\"1\"", "1"),
        ("f(ab, c)", "f(a, bc)"),
        ("a(); b();", "b(); a();"),
        ("use a::b;", "use c::b;"),
        ("use a::b as c;", "use a::b::c;"),
    ] {
        assert_ne!(of_body(one), of_body(other), "{one}");
    }
    assert_ne!(digest("fn f(a: u8, b: u8) { a - b }"), digest("fn f(b: u8, a: u8) { a - b }"));
    assert_ne!(digest("fn f() -> u8 { parse() }"), digest("fn f() -> f32 { parse() }"));
}

#[test]
#[ignore = "needs rustfmt"]
fn survives_rustfmt() {
    let styles = [
        "style_edition=2021",
        "style_edition=2024,newline_style=Windows,hard_tabs=true",
        "use_small_heuristics=Max,match_block_trailing_comma=true,match_arm_leading_pipes=Always",
        "use_small_heuristics=Off,use_field_init_shorthand=true,fn_params_layout=Vertical",
    ];
    for style in styles {
        for width in [30, 45, 60, 80, 100, 200] {
            let config = format!("max_width={width},{style}");
            let mut rustfmt = Command::new("rustfmt")
                .args(["--edition", "2024", "--config", &config])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            rustfmt.stdin.take().unwrap().write_all(UNFORMATTED.as_bytes()).unwrap();
            let formatted = String::from_utf8(rustfmt.wait_with_output().unwrap().stdout).unwrap();
            assert_ne!(formatted, UNFORMATTED, "{config}");
            assert_eq!(digest(&formatted), digest(UNFORMATTED), "{config}\n{formatted}");
        }
    }
}
