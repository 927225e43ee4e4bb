//! Whole expansions. Review a change with `cargo insta review`.

use super::tokens;
use crate::fan_out::{self, Form};
use crate::{step, workflow};
use insta::assert_snapshot;
use proc_macro2::TokenStream;
use quote::quote;

fn pretty(items: TokenStream) -> String {
    prettyplease::unparse(&syn::parse2(items).unwrap())
}

fn fan_out(form: Form, input: &str) -> String {
    let expansion = fan_out::expand(form, tokens(input));
    pretty(quote!(fn expansion() { #expansion }))
}

#[test]
fn workflow_with_a_plan() {
    let item = r#"
        /// Reviews files.
        pub async fn review(ctx: &mut Ctx, files: Vec<String>) -> Result<String> {
            ctx.phase("Review");
            let found = pipeline!(
                ctx,
                &files,
                async |ctx, file| read(ctx, file).await,
                async |ctx, source| ctx.agent(&finder, source).await,
            ).await?;
            summarize(ctx, found.all()?, ctx.budget()).await
        }"#;
    assert_snapshot!(pretty(workflow::expand(quote!(), tokens(item))));
}

#[test]
fn workflow_that_borrows() {
    let item =
        "async fn walk<T: Send>(cx: &mut Ctx, path: &str, (a, _): (T, u8)) -> Result<T> { Ok(a) }";
    assert_snapshot!(pretty(workflow::expand(quote!(crate = rt), tokens(item))));
}

#[test]
fn workflow_method() {
    let item = "async fn run(&self, ctx: &mut Ctx) -> Result<()> { note(ctx); Ok(()) }";
    assert_snapshot!(pretty(workflow::expand(quote!(plan = RUN, name = "team"), tokens(item))));
}

#[test]
fn generic_step_that_runs_once() {
    let item = "async fn send<M: Mail>(&self, ctx: &StepCtx, mail: &M) -> Result<u64> { mail.send().await }";
    assert_snapshot!(pretty(step::expand(quote!(once = mail.id(), version = 2), tokens(item))));
}

#[test]
fn pipeline_that_reuses_its_item() {
    let input = "ctx, files,
        async |ctx, file| read(ctx, file).await,
        async |_, text: String, file| -> Result<usize> { Ok(text.len() + file.len()) }";
    assert_snapshot!(fan_out(Form::Pipeline, input));
}

#[test]
fn tuple_of_branches() {
    let branches = "async |ctx| count(ctx).await, async |ctx| ctx.now().await";
    let expansion = fan_out(Form::Parallel, &format!("ctx, {branches}"));
    assert_eq!(expansion, fan_out(Form::Parallel, &format!("ctx, ({branches})")));
    assert_snapshot!(expansion);
}

#[test]
fn race_over_items() {
    assert_snapshot!(fan_out(Form::Race, "ctx, &shops, async |ctx, shop| ask(ctx, shop).await"));
}

#[test]
fn race_of_closures() {
    let input = "ctx, async |ctx| ctx.receive(name).await, async |ctx| ctx.sleep(day).await";
    assert_snapshot!(fan_out(Form::Race, input));
}

#[test]
fn half_typed_body_keeps_its_tokens_and_its_companion() {
    let item = "async fn draft(ctx: &mut Ctx) -> Result<()> { let x = ctx. ; }";
    let expansion = workflow::expand(quote!(), tokens(item)).to_string();
    assert!(expansion.contains("let x = ctx . ;"), "{expansion}");
    assert!(expansion.contains("enum draft"), "{expansion}");
    assert!(!expansion.contains("compile_error"), "{expansion}");
}

#[test]
fn types_read_as_written() {
    for text in [
        "Vec<String>",
        "&'a mut [u8]",
        "(u8,)",
        "[(u8, String); 3]",
        "std::collections::HashMap<String, Vec<u8>>",
        "Box<dyn Fn(u8) -> u8 + Send>",
        "impl Iterator<Item = u8>",
    ] {
        assert_eq!(crate::plan::type_text(&syn::parse_str(text).unwrap()), text);
    }
    let wrapped = syn::parse_str("Map<\n  (u8, u8,),\n  u8,\n>").unwrap();
    assert_eq!(crate::plan::type_text(&wrapped), "Map<(u8, u8), u8>");
}
