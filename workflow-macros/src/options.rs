//! The options of `#[workflow(..)]` and `#[step(..)]`.

use crate::{function::Role, syntax::Errors};
use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::{Expr, LitInt, LitStr, Path, Token, meta::ParseNestedMeta, parse::Parse, parse::Parser};

pub struct Options {
    /// The path of the runtime crate.
    pub runtime: TokenStream,
    pub name: Option<String>,
    pub plan: Option<Ident>,
    pub pure: bool,
    pub once: Option<Expr>,
    pub version: u32,
}

impl Options {
    /// Keeps what parsed before a mistake, so that the function still expands.
    pub fn parse(role: Role, tokens: TokenStream, errors: &mut Errors) -> Self {
        let runtime = quote!(::workflow_runtime);
        let mut options =
            Self { runtime, name: None, plan: None, pure: false, once: None, version: 0 };
        let mut seen = Vec::new();
        let parser = syn::meta::parser(|meta| {
            let key = meta.path.to_token_stream().to_string();
            if seen.contains(&key) {
                return Err(meta.error(format!("`{key}` is given twice; remove one")));
            }
            options.set(role, &key, &meta)?;
            seen.push(key);
            if options.pure && options.once.is_some() {
                return Err(meta.error(
                    "a step is either `pure` (it has no effect) or `once` (it has one that must not repeat); remove one",
                ));
            }
            Ok(())
        });
        if let Err(error) = parser.parse2(tokens) {
            errors.push(error);
        }
        options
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
            (Role::Step, "pure") if meta.input.peek(Token![=]) => {
                return Err(meta.error("`pure` takes no value: write `#[step(pure)]`"));
            }
            (Role::Step, "pure") => self.pure = true,
            (Role::Step, "once") => self.once = Some(value(meta, "once = order.id")?),
            (Role::Step, "version") => {
                self.version = value::<LitInt>(meta, "version = 2")?.base10_parse()?;
            }
            _ => {
                let valid = match role {
                    Role::Workflow => "`name`, `plan` and `crate`",
                    Role::Step => "`pure`, `once`, `version`, `name` and `crate`",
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
