//! The options of `#[workflow(..)]` and `#[step(..)]`.

use crate::{function::Role, syntax::Errors};
use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::{Expr, LitInt, LitStr, Path, Token, meta::ParseNestedMeta, parse::Parse, parse::Parser};

#[derive(Default)]
pub struct Options {
    /// The path of the runtime crate.
    pub runtime: TokenStream,
    pub name: Option<String>,
    pub plan: Option<Ident>,
    pub pure: bool,
    pub read_only: bool,
    pub once: Option<Expr>,
    pub idempotent: bool,
    pub across_runs: bool,
    pub retries: u32,
    pub version: u32,
    /// Stands in for that of the function's tokens. The steps of our own crates keep the one that they
    /// were released with, so that an upgrade does not look like an edit to the runs that have them.
    pub digest: Option<proc_macro2::Literal>,
}

impl Options {
    /// Keeps what parsed before a mistake, so that the function still expands.
    pub fn parse(role: Role, tokens: TokenStream, errors: &mut Errors) -> Self {
        let mut options = Self { runtime: quote!(::workflow_runtime), ..Self::default() };
        let mut seen: Vec<Path> = Vec::new();
        let parser = syn::meta::parser(|meta| {
            let key = meta.path.to_token_stream().to_string();
            if seen.iter().any(|path| path.is_ident(&key)) {
                return Err(meta.error(format!("`{key}` is given twice; remove one")));
            }
            options.set(role, &key, &meta)?;
            seen.push(meta.path.clone());
            options.conflict().map_or(Ok(()), |message| Err(meta.error(message)))
        });
        if let Err(error) = parser.parse2(tokens).and_then(|()| options.require_once(&seen)) {
            errors.push(error);
        }
        options
    }

    /// What is wrong, if the options make two claims about the step's effect.
    fn conflict(&self) -> Option<&'static str> {
        match (self.pure, self.read_only, self.once.is_some()) {
            (true, _, true) => Some(
                "a step is either `pure` (it has no effect) or `once` (it has one that must not repeat); remove one",
            ),
            (_, true, true) => Some(
                "a step is either `read_only` (it has no effect) or `once` (it has one that must not repeat); remove one",
            ),
            (true, true, _) => Some(
                "a step is either `pure` (its result depends only on its arguments) or `read_only` (it also reads the world outside); remove one",
            ),
            _ => None,
        }
    }

    /// Fails at the first option that only qualifies `once`, if there is no `once`.
    fn require_once(&self, seen: &[Path]) -> syn::Result<()> {
        let qualifies = |path: &&Path| path.is_ident("idempotent") || path.is_ident("across_runs");
        let Some(path) = seen.iter().find(qualifies).filter(|_| self.once.is_none()) else {
            return Ok(());
        };
        let key = path.to_token_stream();
        let message = if self.pure || self.read_only {
            format!(
                "`{key}` describes the effect of a `once` step, and this step has no effect; remove `{key}`"
            )
        } else {
            format!(
                "`{key}` is for a `once` step: add the key of its effect, as in `#[step(once = order.id, {key})]`"
            )
        };
        Err(syn::Error::new_spanned(path, message))
    }

    fn set(&mut self, role: Role, key: &str, meta: &ParseNestedMeta) -> syn::Result<()> {
        match (role, key) {
            (_, "crate") => {
                self.runtime =
                    value::<Path>(meta, "crate = path::to::runtime")?.into_token_stream();
            }
            (_, "name") => {
                let name: LitStr = value(meta, "name = \"review\"")?;
                if name.value().trim().is_empty() {
                    return Err(syn::Error::new(name.span(), "the name cannot be blank"));
                }
                self.name = Some(name.value());
            }
            (Role::Workflow, "plan") => self.plan = Some(value(meta, "plan = REVIEW_PLAN")?),
            (Role::Step, "pure") => self.pure = flag(meta, "pure")?,
            (Role::Step, "read_only") => self.read_only = flag(meta, "read_only")?,
            (Role::Step, "once") => self.once = Some(value(meta, "once = order.id")?),
            (Role::Step, "idempotent") => {
                self.idempotent = flag(meta, "once = order.id, idempotent")?
            }
            (Role::Step, "across_runs") => {
                self.across_runs = flag(meta, "once = order.id, across_runs")?
            }
            (Role::Step, "retries") => self.retries = number(meta, "retries = 3")?,
            (Role::Step, "version") => self.version = number(meta, "version = 2")?,
            (Role::Step, "__digest") => self.digest = Some(meta.value()?.parse()?),
            _ => {
                let valid = match role {
                    Role::Workflow => "`name`, `plan` and `crate`",
                    Role::Step => {
                        "`pure`, `read_only`, `once`, `idempotent`, `across_runs`, `retries`, `version`, `name` and `crate`"
                    }
                };
                return Err(
                    meta.error(format!("unknown option `{key}`; `#[{role}]` takes {valid}"))
                );
            }
        }
        Ok(())
    }
}

fn value<T: Parse>(meta: &ParseNestedMeta, example: &str) -> syn::Result<T> {
    let message = format!("expected a value, as in `{example}`");
    let input = meta.value().map_err(|_| syn::Error::new_spanned(&meta.path, &message))?;
    input.parse().map_err(|error| syn::Error::new(error.span(), message))
}

fn number(meta: &ParseNestedMeta, example: &str) -> syn::Result<u32> {
    let number = value::<LitInt>(meta, example).and_then(|literal| literal.base10_parse());
    let message = format!("expected a whole number, as in `{example}`");
    number.map_err(|error| syn::Error::new(error.span(), message))
}

fn flag(meta: &ParseNestedMeta, example: &str) -> syn::Result<bool> {
    if !meta.input.peek(Token![=]) && !meta.input.peek(syn::token::Paren) {
        return Ok(true);
    }
    let key = meta.path.to_token_stream();
    Err(meta.error(format!("`{key}` takes no value: write `#[step({example})]`")))
}
