//! Which code gets which key. A change here strands the results that users have stored.

use crate::plan::Site;
use crate::sites::Level;
use quote::{format_ident, quote};
use syn::parse::Parser;

fn number(body: &str) -> (Level, String) {
    let mut body = syn::Block::parse_within.parse_str(body).unwrap();
    let mut level = Level::default();
    level.number(&format_ident!("ctx"), &mut body);
    (level, quote!(#(#body)*).to_string().replace(' ', ""))
}

fn list(sites: &[Site]) -> String {
    let sites = sites.iter().enumerate().map(|(number, site)| {
        let branches: String =
            site.branches.iter().map(|level| format!("[{}]", list(level))).collect();
        format!("{}{number}:{}{branches}", site.kind.letter(), site.label)
    });
    sites.collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_sites(body: &str, expected: &str) {
    assert_eq!(list(&number(body).0.sites), expected);
}

#[track_caller]
fn assert_tagged(body: &str, expected: &str) {
    assert_eq!(number(body).1, expected.replace(' ', ""));
}

#[test]
fn one_counter_serves_all_kinds() {
    assert_sites(
        r#"ctx.agent(&finder, "a").await?;
        if fast { read(ctx).await?; } else { self.scan(&mut *ctx).await?; }
        for _ in 0..3 { ctx.approve(risk, action).await?; }
        ctx.ask::<u8>("?").label("age").await?;
        steps::save(1, &mut ctx).await?;
        ctx.now().await?;
        ctx.extension().timeout(t).await"#,
        "a0:finder c1:read c2:scan g3:approve g4:age c5:steps::save c6:now c7:extension",
    );
}

#[test]
fn reading_and_reporting_are_not_sites() {
    assert_sites(
        r#"ctx.log("a"); ctx.phase("b"); show(&ctx); show(&*ctx); let n = ctx.extension();
        ctx.get::<Db>()?.query().await?; fn inner(ctx: &mut Ctx) { step(ctx) }"#,
        "",
    );
}

#[test]
fn stages_share_a_level_and_tuple_branches_do_not() {
    assert_sites(
        "pipeline!(ctx, list(ctx).await?,
            async |ctx, x| read(ctx, x).await,
            async |c, x| parallel!(c, &x.bugs, async |ctx, b| ctx.agent(&judge, b).await).await,
        ).await?;
        rt::parallel!(ctx, async |ctx| a(ctx).await, async |ctx| b(ctx).await).await",
        "q0:list[c0:read p1:x.bugs[a0:judge]] c1:list p2:[c0:a][c0:b]",
    );
}

#[test]
fn a_shadowed_name_is_not_the_context() {
    assert_sites(
        "{ let ctx = before(ctx).await?; no(ctx); }
        let f = |ctx| no(ctx);
        for ctx in items(ctx).await? { no(ctx); }
        if let Some(ctx) = x && no(ctx) { no(ctx); } else { otherwise(ctx).await?; }
        while let Some((_, ctx)) = x { no(ctx); }
        match x { A { ctx } if no(ctx) => no(ctx), _ => arm(ctx).await? }
        let Some(ctx) = x else { return diverge(ctx).await };
        no(ctx)",
        "c0:before c1:items c2:otherwise c3:arm c4:diverge",
    );
}

#[test]
fn arguments_move_only_when_they_use_the_context() {
    assert_tagged("f(ctx, a(), |x| x).await", "f(ctx.__at('c', 0), a(), |x| x).await");
    assert_tagged("f(ctx.budget(), ctx).await", "f(ctx.budget(), ctx.__at('c', 0)).await");
    assert_tagged(
        "let v = f(ctx, a(), &b, g(ctx).await?, c());",
        "let v = match (a(), g(ctx.__at('c', 1)).await?,) {
            (mut arg1, mut arg3,) => f(ctx.__at('c', 0), arg1, &b, arg3, c()), };"
            .replace('\n', "")
            .as_str(),
    );
}

#[test]
fn foreign_macros_have_their_own_counter() {
    assert_tagged(
        "println!(\"{}\", a(ctx).await?); let v = vec![b(ctx).await?]; c(ctx).await",
        "ctx.__at('m', 0); println!(\"{}\", a(ctx).await?); \
         let v = { ctx.__at('m', 1); vec![b(ctx).await?] }; c(ctx.__at('c', 0)).await",
    );
    let shared = "println!(\"{}{}\", ctx.run_id(), show(&ctx).await);";
    assert_tagged(shared, shared);
}
