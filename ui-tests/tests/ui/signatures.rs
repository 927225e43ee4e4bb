//! The shapes that a workflow's signature may have.

use crate::{key, run};
use std::fmt::Display;
use workflow_runtime::{Plan, prelude::*};

#[tokio::test]
async fn mutual_recursion_through_a_fan_out() {
    #[workflow]
    async fn leaves(ctx: &mut Ctx, depth: u8) -> Result<u32> {
        if depth == 0 { Ok(1) } else { children(ctx, &[depth - 1; 2]).await }
    }

    #[workflow]
    async fn children(ctx: &mut Ctx, depths: &[u8]) -> Result<u32> {
        let counts = parallel!(ctx, depths, async |ctx, depth| leaves(ctx, *depth).await).await?;
        Ok(counts.all()?.into_iter().sum())
    }
    assert_eq!(run(leaves::with(3)).await, 8);
}

#[tokio::test]
async fn a_called_workflow_needs_no_serde() {
    struct Opaque(u8);

    #[workflow]
    async fn wrap(ctx: &mut Ctx, inner: Opaque) -> Result<Opaque> {
        Ok(Opaque(inner.0 + 1))
    }

    #[workflow]
    async fn pick<'a>(
        _: &mut Ctx,
        text: &'a str,
        log: &mut String,
        note: impl Display + Send,
    ) -> Result<&'a str> {
        *log = note.to_string();
        Ok(&text[1..])
    }

    #[workflow]
    async fn hide(ctx: &mut Ctx) -> Result<impl Display> {
        Ok(7)
    }

    #[workflow]
    async fn caller(ctx: &mut Ctx) -> Result<String> {
        let (mut log, Opaque(n)) = (String::new(), wrap(ctx, Opaque(1)).await?);
        let rest = pick(ctx, "abc", &mut log, n).await?;
        Ok(format!("{rest} {log} {}", hide(ctx).await?))
    }
    assert_eq!(run(caller::with()).await, "bc 2 7");
}

#[tokio::test]
async fn generics_patterns_and_aliases() {
    type Rows<T> = Result<Vec<T>>;

    #[workflow]
    async fn fill<T, const N: usize>(ctx: &mut Ctx, (item, _): (T, u8), mut rows: Vec<T>) -> Rows<T>
    where
        T: Clone + Send,
    {
        rows.extend(vec![item; N]);
        Ok(rows)
    }
    assert_eq!(run(fill::with::<_, 2>(('b', 0), vec!['a'])).await, ['a', 'b', 'b']);
}

#[tokio::test]
async fn methods() {
    struct Team(&'static str);

    impl Team {
        #[workflow(plan = GREET)]
        async fn greet(&self, ctx: &mut Ctx, names: &[&str]) -> Result<Vec<String>> {
            let greetings = parallel!(ctx, names, async |ctx, name| self.one(ctx, name).await);
            greetings.await?.all()
        }

        #[workflow]
        async fn one(&self, ctx: &mut Ctx, name: &str) -> Result<String> {
            Ok(format!("{} {name} {}", self.0, key(ctx).await?))
        }

        #[workflow]
        async fn form(ctx: &mut Ctx) -> Result<Self> {
            Ok(Self("hello"))
        }
    }

    #[workflow]
    async fn meet(ctx: &mut Ctx) -> Result<Vec<String>> {
        Team::form(ctx).await?.greet(ctx, &["you"]).await
    }
    const PLAN: Plan = Team::GREET;
    assert_eq!(PLAN.name, "greet");
    assert_eq!(run(meet::with()).await, ["hello you c1/p0/0/c0/m0~c0"]);
}

mod hygiene {
    #![no_implicit_prelude]
    #![allow(dead_code)]

    struct Result;
    struct Box;
    struct Ok;
    struct Some;
    struct None;

    #[::workflow_runtime::step]
    async fn r#try(
        step: &::workflow_runtime::StepCtx,
        value: u8,
    ) -> ::workflow_runtime::Result<u8> {
        ::core::result::Result::Ok(value)
    }

    #[::workflow_runtime::workflow]
    pub async fn level(
        r#ctx: &mut ::workflow_runtime::Ctx,
        level: u8,
        r#type: u8,
        value: u8,
    ) -> ::workflow_runtime::Result<::std::vec::Vec<u8>> {
        let (branch, item, own, typer, items) = (level, r#type, value, 1, 1);
        ::workflow_runtime::pipeline!(
            ctx,
            [1],
            async |ctx, n| r#try(ctx, n + branch + item).await,
            async |ctx, n| r#try(ctx, n + own + typer + items + value).await,
        )
        .await?
        .all()
    }
}

#[tokio::test]
async fn generated_names_clash_with_none_of_the_users() {
    assert_eq!(run(hygiene::level::with(2, 4, 8)).await, [25]);
    assert_eq!(hygiene::level::PLAN.params[1].name, "type");
}
