//! Rewrites syntax so that all the ways in which rustfmt may write it become one. The result is only
//! hashed, and need not be valid Rust.

use super::{Commas, hash};
use crate::syntax::{self, is_mark};
use proc_macro2::{Group, Literal, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::parse::discouraged::Speculative;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::visit_mut::{self, VisitMut};
use syn::{Attribute, Block, Expr, Item, Pat, Stmt, Token, Type, UseTree, parse_quote};

pub struct Canonical;

impl VisitMut for Canonical {
    fn visit_attributes_mut(&mut self, attrs: &mut Vec<Attribute>) {
        for attr in std::mem::take(attrs) {
            let derives = Punctuated::<syn::Path, Token![,]>::parse_terminated;
            if attr.path().is_ident("derive")
                && let Ok(derives) = attr.parse_args_with(derives)
            {
                attrs.extend(derives.iter().map(|path| parse_quote!(#[derive(#path)])));
            } else if !attr.path().is_ident("doc") {
                attrs.push(attr);
            }
        }
    }

    fn visit_block_mut(&mut self, block: &mut Block) {
        let mut imports = Vec::new();
        block.stmts.retain_mut(|stmt| match stmt {
            Stmt::Item(Item::Use(item)) => {
                self.visit_attributes_mut(&mut item.attrs);
                let syn::ItemUse { attrs, leading_colon, tree, .. } = item;
                list_imports(quote!(#(#attrs)* use #leading_colon), tree, &mut imports);
                false
            }
            Stmt::Expr(Expr::Verbatim(tokens), _) => !tokens.is_empty(),
            _ => true,
        });
        for stmt in &mut block.stmts {
            if let Stmt::Expr(expr, semi) = stmt {
                match expr {
                    Expr::Return(_) | Expr::Break(_) | Expr::Continue(_) => {
                        *semi = Some(Default::default())
                    }
                    Expr::ForLoop(_) | Expr::While(_) | Expr::Loop(_) => *semi = None,
                    _ => {}
                }
            }
        }
        visit_mut::visit_block_mut(self, block);
        imports.sort_unstable();
        imports.dedup();
        let imports = imports.into_iter().map(Literal::u128_unsuffixed);
        block
            .stmts
            .splice(..0, imports.map(|import| Stmt::Item(Item::Verbatim(quote!(use #import;)))));
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        while let Expr::Paren(outer) = expr
            && matches!(*outer.expr, Expr::Paren(_))
        {
            *expr = syntax::take(&mut outer.expr);
        }
        if let Expr::Closure(closure) = expr {
            closure.inputs.pop_punct();
            brace_once(&mut closure.body);
        }
        visit_mut::visit_expr_mut(self, expr);
        // The hash skips trailing commas, but this one makes the tuple.
        if matches!(expr, Expr::Tuple(tuple) if tuple.elems.len() == 1) {
            *expr = Expr::Verbatim(quote!((@#expr)));
        }
    }

    fn visit_type_mut(&mut self, ty: &mut Type) {
        visit_mut::visit_type_mut(self, ty);
        if matches!(ty, Type::Tuple(tuple) if tuple.elems.len() == 1) {
            *ty = Type::Verbatim(quote!((@#ty)));
        }
    }

    fn visit_pat_mut(&mut self, pat: &mut Pat) {
        visit_mut::visit_pat_mut(self, pat);
        match pat {
            Pat::Or(cases) => cases.leading_vert = None,
            Pat::Tuple(tuple) if tuple.elems.len() == 1 => *pat = Pat::Verbatim(quote!((@#pat))),
            _ => {}
        }
    }

    fn visit_arm_mut(&mut self, arm: &mut syn::Arm) {
        arm.comma = None;
        brace_once(&mut arm.body);
        visit_mut::visit_arm_mut(self, arm);
    }

    fn visit_field_value_mut(&mut self, field: &mut syn::FieldValue) {
        field.colon_token = Some(Default::default());
        visit_mut::visit_field_value_mut(self, field);
    }

    fn visit_where_clause_mut(&mut self, clause: &mut syn::WhereClause) {
        clause.predicates.pop_punct();
        visit_mut::visit_where_clause_mut(self, clause);
    }

    fn visit_abi_mut(&mut self, abi: &mut syn::Abi) {
        abi.name.get_or_insert_with(|| parse_quote!("C"));
    }

    fn visit_macro_mut(&mut self, mac: &mut syn::Macro) {
        mac.delimiter = syn::MacroDelimiter::Paren(Default::default());
        mac.tokens = if mac.path.is_ident("macro_rules") {
            rules(mac.tokens.clone())
        } else {
            arguments.parse2(mac.tokens.clone()).unwrap_or_else(|_| opaque(mac.tokens.clone()))
        };
    }
}

/// Gives the body of a closure or an arm exactly one pair of braces.
fn brace_once(body: &mut Expr) {
    while let Expr::Block(outer) = body
        && outer.label.is_none()
        && outer.attrs.is_empty()
    {
        let [Stmt::Expr(inner, None)] = &mut outer.block.stmts[..] else { return };
        *body = syntax::take(inner);
    }
    *body = syntax::block([Stmt::Expr(syntax::take(body), None)]);
}

/// Hashes each name that a `use` imports, with its full path.
fn list_imports(prefix: TokenStream, tree: &UseTree, imports: &mut Vec<u128>) {
    let (name, alias) = match tree {
        UseTree::Path(syn::UsePath { ident, tree, .. }) => {
            return list_imports(quote!(#prefix #ident), tree, imports);
        }
        UseTree::Group(group) => {
            return group.items.iter().for_each(|tree| list_imports(prefix.clone(), tree, imports));
        }
        UseTree::Glob(_) => return imports.push(hash(quote!(#prefix *), Commas::Loose)),
        UseTree::Name(leaf) => (&leaf.ident, None),
        UseTree::Rename(leaf) => {
            (&leaf.ident, Some(&leaf.rename).filter(|alias| **alias != leaf.ident))
        }
    };
    let name = Some(name).filter(|name| *name != "self");
    imports.push(hash(quote!(#prefix #name as #alias), Commas::Loose));
}

/// rustfmt formats a macro's arguments when each is an expression, a type, a pattern or an item.
fn arguments(input: ParseStream) -> syn::Result<TokenStream> {
    fn attempt<T: ToTokens>(
        input: ParseStream,
        parse: fn(ParseStream) -> syn::Result<T>,
        visit: fn(&mut Canonical, &mut T),
    ) -> Option<TokenStream> {
        let fork = input.fork();
        let mut node = parse(&fork).ok()?;
        (fork.is_empty() || fork.peek(Token![,]) || fork.peek(Token![;])).then(|| {
            input.advance_to(&fork);
            visit(&mut Canonical, &mut node);
            node.into_token_stream()
        })
    }
    let mut tokens = TokenStream::new();
    while !input.is_empty() {
        let argument = attempt(input, |input| input.parse(), Canonical::visit_expr_mut)
            .or_else(|| attempt(input, |input| input.parse(), Canonical::visit_type_mut))
            .or_else(|| {
                attempt(input, Pat::parse_multi_with_leading_vert, Canonical::visit_pat_mut)
            })
            .or_else(|| attempt(input, |input| input.parse(), Canonical::visit_item_mut));
        tokens.extend(argument.ok_or_else(|| input.error("not an argument"))?);
        tokens.extend(input.parse::<Option<TokenTree>>()?);
    }
    Ok(tokens)
}

/// rustfmt also formats the right-hand sides of a `macro_rules!`, taking `$name` for a name.
fn rules(tokens: TokenStream) -> TokenStream {
    let groups = tokens.into_iter().filter_map(|token| match token {
        TokenTree::Group(group) => Some(group.stream()),
        _ => None,
    });
    let sides = groups.enumerate().map(|(index, side)| {
        match Block::parse_within.parse2(without_dollars(side.clone())) {
            Ok(stmts) if index % 2 == 1 => {
                let mut body = syntax::block(stmts);
                Canonical.visit_expr_mut(&mut body);
                body.into_token_stream()
            }
            _ => opaque(side),
        }
    });
    sides.collect()
}

fn without_dollars(tokens: TokenStream) -> TokenStream {
    let mut output = Vec::new();
    for token in tokens {
        let token = match token {
            TokenTree::Group(group) => {
                Group::new(group.delimiter(), without_dollars(group.stream())).into()
            }
            TokenTree::Ident(name) if output.pop_if(|last| is_mark(last, '$')).is_some() => {
                format_ident!("__dollar_{}", name).into()
            }
            token => token,
        };
        output.push(token);
    }
    output.into_iter().collect()
}

fn opaque(tokens: TokenStream) -> TokenStream {
    let digest = Literal::u128_unsuffixed(hash(tokens, Commas::Exact));
    quote!(@#digest)
}
