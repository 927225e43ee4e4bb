//! Calls: which of them are sites, and how one is tagged after its arguments are evaluated.

use super::{checks, walk::Walker};
use crate::plan::{self, Kind};
use crate::syntax::{self, last_name, local, peel};
use proc_macro2::{Ident, TokenStream};
use quote::quote;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Attribute, Expr, Token, parse_quote_spanned};

type Args = Punctuated<Expr, Token![,]>;

/// What a method of the context does.
pub enum Method {
    Site(Kind),
    /// Reads or reports, and needs no key.
    Plain,
    /// From an extension trait: a site if it is awaited.
    Unknown,
}

impl Method {
    pub fn named(name: &Ident) -> Self {
        match &*name.to_string() {
            "agent" => Method::Site(Kind::Agent),
            "approve" | "ask" | "receive" => Method::Site(Kind::Gate),
            "now" | "random" | "sleep" | "emit" => Method::Site(Kind::Call),
            "log" | "phase" | "budget" | "run_id" | "named_agent" | "get" => Method::Plain,
            _ => Method::Unknown,
        }
    }
}

impl Walker<'_> {
    pub fn call(&mut self, expr: &mut Expr) {
        let Expr::Call(call) = expr else { return };
        let label = plan::subject(&call.func);
        let name = if let Expr::Path(func) = peel(&call.func) {
            last_name(&func.path)
        } else {
            String::new()
        };
        let span = call.func.span();
        self.visit_expr_mut(&mut call.func);
        if self.hands_context(&call.args) {
            let site = self.open(Kind::Call, label, span);
            let early = self.arguments(&mut call.args, site);
            evaluate_first(expr, early);
        } else if let Err(error) = self.unshared_arguments(&name, &mut call.args) {
            *expr = syntax::error_expr(&error);
        }
    }

    pub fn method_call(&mut self, expr: &mut Expr, awaited: bool) {
        let Expr::MethodCall(call) = expr else { return };
        if let Some(context) = self.receiver(&call.receiver) {
            return self.context_method(expr, &context, awaited);
        }
        let name = call.method.to_string();
        let label = call.args.first().and_then(plan::string);
        let label = label.filter(|_| name == "label" && self.pending(&call.receiver).is_some());
        let sites = self.level.sites.len();
        self.awaited = awaited;
        self.visit_expr_mut(&mut call.receiver);
        if let Some(label) = label.filter(|_| self.level.sites.len() > sites) {
            self.level.sites[self.latest].label = label;
        }
        if self.hands_context(&call.args) {
            let site = self.open(Kind::Call, name, call.method.span());
            let mut early = self.arguments(&mut call.args, site);
            if !early.is_empty() && !stays(&call.receiver) {
                early.insert(0, lift(&mut call.receiver, "receiver"));
            }
            evaluate_first(expr, early);
        } else {
            // `join` on a value joins strings, paths or threads.
            let name = if name.starts_with("spawn") { &name } else { "" };
            if let Err(error) = self.unshared_arguments(name, &mut call.args) {
                *expr = syntax::error_expr(&error);
            }
        }
    }

    fn context_method(&mut self, expr: &mut Expr, context: &Ident, awaited: bool) {
        let Expr::MethodCall(call) = expr else { return };
        let kind = match Method::named(&call.method) {
            Method::Site(kind) => Some(kind),
            Method::Unknown if awaited => Some(Kind::Call),
            Method::Unknown | Method::Plain => None,
        };
        let site = kind.map(|kind| {
            let label = match call.args.first() {
                Some(agent) if kind == Kind::Agent => plan::subject(agent),
                _ => call.method.to_string(),
            };
            (kind, self.open(kind, label, call.method.span()))
        });
        let borrows = self.borrows;
        let last = self.last_mention(&mut call.args, None);
        // Rust lets `ctx.log(ctx.budget())` be, but not `ctx.log(step(ctx).await?)`.
        let early =
            lift_through(&mut call.args, last.filter(|_| site.is_some() || self.borrows > borrows));
        match site {
            Some((kind, number)) => {
                *call.receiver = self.tag(context, kind.letter(), number);
                self.latest = number;
            }
            None => self.mentions.push(context.span()),
        }
        evaluate_first(expr, early);
    }

    pub fn hands_context(&self, args: &Args) -> bool {
        args.iter().any(|argument| self.handed(argument).is_some())
    }

    /// Walks the arguments of a site, tags the context among them, and returns those to evaluate first.
    fn arguments(&mut self, args: &mut Args, site: usize) -> Vec<(Ident, Expr)> {
        let mut handed =
            args.iter().enumerate().filter_map(|(at, arg)| Some((at, self.handed(arg)?)));
        let Some((position, context)) = handed.next() else { return Vec::new() };
        let last = self.last_mention(args, Some(position));
        // Arguments before the context are evaluated before it anyway.
        let early = lift_through(args, last.filter(|&last| last > position));
        args[position] = self.tag(&context, Kind::Call.letter(), site);
        self.latest = site;
        early
    }

    /// Walks the arguments and returns the position of the last one that uses the context.
    fn last_mention(&mut self, args: &mut Args, skip: Option<usize>) -> Option<usize> {
        let mut last = None;
        for (position, argument) in args.iter_mut().enumerate().filter(|(at, _)| Some(*at) != skip)
        {
            let before = self.mentions.len();
            self.visit_expr_mut(argument);
            if self.mentions.len() > before {
                last = Some(position);
            }
        }
        last
    }

    /// Walks the arguments of a call that is no site, and fails if it runs steps side by side.
    pub fn unshared_arguments(&mut self, callee: &str, args: &mut Args) -> syn::Result<()> {
        let Some((allowed, message)) = checks::concurrency(callee) else {
            args.iter_mut().for_each(|argument| self.visit_expr_mut(argument));
            return Ok(());
        };
        let mut holders = Vec::new();
        for argument in args {
            let (pending, captures) = (self.pending(argument).is_some(), self.captures);
            self.visit_expr_mut(argument);
            if pending || self.captures > captures {
                holders.extend(self.mentions.last().copied());
            }
        }
        holders.get(allowed).map_or(Ok(()), |&span| Err(syn::Error::new(span, message)))
    }
}

/// Whether evaluating this later changes nothing. Left in place it keeps its reborrow, its
/// coercion, or the signature that a closure infers from the callee.
fn stays(expr: &Expr) -> bool {
    match peel(expr) {
        Expr::Closure(_) | Expr::Lit(_) | Expr::Path(_) => true,
        Expr::Field(field) => stays(&field.base),
        Expr::Index(index) => stays(&index.expr) && stays(&index.index),
        Expr::Reference(reference) => stays(&reference.expr),
        Expr::Unary(unary) => stays(&unary.expr),
        _ => false,
    }
}

/// Swaps the arguments up to `last` for locals, so that they are still evaluated in order.
fn lift_through(args: &mut Args, last: Option<usize>) -> Vec<(Ident, Expr)> {
    let args = args.iter_mut().take(last.map_or(0, |last| last + 1)).enumerate();
    let moved = args.filter(|(_, argument)| !stays(argument));
    moved.map(|(position, argument)| lift(argument, &format!("arg{position}"))).collect()
}

fn lift(expr: &mut Expr, name: &str) -> (Ident, Expr) {
    let name = syntax::blamed(&local(name), expr.span());
    let value = std::mem::replace(expr, Expr::Verbatim(quote!(#name)));
    (name, value)
}

fn evaluate_first(expr: &mut Expr, early: Vec<(Ident, Expr)>) {
    if !early.is_empty() {
        let (names, values): (Vec<_>, Vec<_>) = early.into_iter().unzip();
        let attrs = take_attrs(expr);
        *expr = bind(attrs, quote!((#(#values,)*)), quote!((#(mut #names,)*)), syntax::take(expr));
    }
}

/// Takes the attributes of a call, tagged or not. A `cfg` must cover all that replaces it.
pub fn take_attrs(expr: &mut Expr) -> Vec<Attribute> {
    match expr {
        Expr::Call(syn::ExprCall { attrs, .. })
        | Expr::MethodCall(syn::ExprMethodCall { attrs, .. })
        | Expr::Match(syn::ExprMatch { attrs, .. }) => std::mem::take(attrs),
        _ => Vec::new(),
    }
}

/// A `match` with one arm, which unlike `let` keeps the temporaries of `value` alive.
pub fn bind(attrs: Vec<Attribute>, value: TokenStream, pat: TokenStream, body: Expr) -> Expr {
    let span = syntax::blame(body.span());
    let mut outer: syn::ExprMatch = parse_quote_spanned!(span=> match () { #pat => (), });
    (outer.attrs, *outer.expr, *outer.arms[0].body) = (attrs, Expr::Verbatim(value), body);
    Expr::Match(outer)
}
