//! Mistakes that the type system would miss, or explain badly.

use super::calls::{Method, bind, take_attrs};
use super::walk::Walker;
use crate::syntax::{self, blame, is_mark, local, peel};
use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Expr, Stmt};

/// An expression that takes the context and is not awaited.
pub enum Pending {
    /// It is an agent call, a gate, a fan-out or the like, named by these tokens.
    Surely(TokenStream),
    /// It is a step, a workflow or a synchronous helper: only its type can tell.
    Perhaps(Span),
}

impl Walker<'_> {
    /// Looks through builder methods for the site that a chain begins with.
    pub fn pending(&self, expr: &Expr) -> Option<Pending> {
        match peel(expr) {
            Expr::Call(call) => {
                self.hands_context(&call.args).then(|| Pending::Perhaps(call.func.span()))
            }
            Expr::Macro(expr) => {
                self.fan_out(&expr.mac).map(|_| Pending::Surely(expr.mac.path.to_token_stream()))
            }
            Expr::MethodCall(call) if self.receiver(&call.receiver).is_some() => {
                match Method::named(&call.method) {
                    Method::Site(_) => Some(Pending::Surely(call.method.to_token_stream())),
                    Method::Unknown => Some(Pending::Perhaps(call.method.span())),
                    Method::Plain => None,
                }
            }
            Expr::MethodCall(call) if self.hands_context(&call.args) => {
                Some(Pending::Perhaps(call.method.span()))
            }
            Expr::MethodCall(call) => self.pending(&call.receiver),
            _ => None,
        }
    }

    /// Walks an expression that should be a `Result`, where rustc would suggest `Ok(..)` for `.await`.
    pub fn result(&mut self, expr: &mut Expr) {
        match (self.pending(expr), peel(expr)) {
            // A chain may end in `collect` or `into`, whose type the check would hide.
            (Some(Pending::Perhaps(_)), Expr::MethodCall(_)) => self.visit_expr_mut(expr),
            _ => self.discarded(expr),
        }
    }

    /// Walks an expression whose value is thrown away, so that it must not be a future.
    pub fn discarded(&mut self, expr: &mut Expr) {
        let pending = self.pending(expr);
        self.visit_expr_mut(expr);
        match pending {
            Some(Pending::Surely(name)) => *expr = syntax::error_expr(&never_awaited(name)),
            Some(Pending::Perhaps(span)) => {
                let (context, probe, value) = (self.context, local("probe"), local("value"));
                let (attrs, at) = (take_attrs(expr), blame(span));
                let [probed, checked] = [&probe, &value].map(|name| syntax::blamed(name, span));
                // The value passes through, so an unused `Result` still draws its warning.
                let check = quote_spanned!(at=> #probed.of(&#checked).verdict().require(#checked));
                let pair = quote!((#context.__probe(), #expr));
                *expr = bind(attrs, pair, quote!((#probe, #value)), Expr::Verbatim(check));
            }
            None => {}
        }
    }
}

pub fn never_awaited(name: impl ToTokens) -> syn::Error {
    syn::Error::new_spanned(name, "this is never awaited, so it would never run: add `.await`")
}

/// For a function or macro that runs futures side by side: how many of its arguments may hold the
/// context, and what to tell someone who passes more.
pub fn concurrency(name: &str) -> Option<(usize, String)> {
    const OVER_ITEMS: &str = "parallel!(ctx, items, async |ctx, item| ..)";
    const BRANCHES: &str = "parallel!(ctx, async |ctx| .., async |ctx| ..)";
    let (allowed, instead) = match name {
        "join" | "try_join" | "join3" | "try_join3" => (1, BRANCHES),
        "join_all" | "try_join_all" => (0, OVER_ITEMS),
        "spawn" | "spawn_local" | "spawn_blocking" => (0, BRANCHES),
        _ => return None,
    };
    let message = format!(
        "a context runs one step at a time, so `{name}` cannot share it; to give each branch its own, write `{instead}`"
    );
    Some((allowed, message))
}

/// Warns if the expression is the path of a function that reads the clock or a random source.
pub fn warn_if_unrecorded(expr: &mut Expr) {
    let Expr::Path(path) = expr else { return };
    let mut names = path.path.segments.iter().rev().map(|segment| &segment.ident);
    if let Some(warning) = names.next().and_then(|name| warning(names.next(), name)) {
        *expr = syntax::block([warning, Stmt::Expr(syntax::take(expr), None)]);
    }
}

/// The same warnings for the raw tokens of a foreign macro.
pub fn warnings_in(tokens: TokenStream) -> Vec<Stmt> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut warnings = Vec::new();
    for at in 0..tokens.len() {
        match &tokens[at..] {
            [TokenTree::Group(group), ..] => warnings.extend(warnings_in(group.stream())),
            [TokenTree::Ident(owner), colon, _, TokenTree::Ident(name), ..]
                if is_mark(colon, ':') =>
            {
                warnings.extend(warning(Some(owner), name));
            }
            _ => {}
        }
    }
    warnings
}

/// Stable Rust gives a macro no way to warn but the use of something deprecated.
fn warning(owner: Option<&Ident>, name: &Ident) -> Option<Stmt> {
    const CLOCK: (&str, &str) = ("CLOCK", "ctx.now().await?");
    const RANDOM: (&str, &str) = ("RANDOM", "ctx.random().await?");
    let owner = owner.map(Ident::to_string).unwrap_or_default();
    let (source, instead) = match (&*owner, &*name.to_string()) {
        (
            "SystemTime" | "Instant" | "Utc" | "Local" | "Timestamp" | "Zoned" | "UtcDateTime",
            "now",
        )
        | ("OffsetDateTime", "now_utc" | "now_local") => CLOCK,
        ("Uuid", "new_v4" | "now_v7")
        | ("Ulid" | "RandomState", "new")
        | (
            "rand",
            "random" | "random_range" | "random_bool" | "random_ratio" | "random_iter" | "rng"
            | "fill",
        )
        | ("getrandom", "fill" | "getrandom" | "u32" | "u64")
        | (_, "thread_rng" | "OsRng" | "from_entropy" | "from_os_rng") => RANDOM,
        ("fastrand", name) if name.starts_with(char::is_lowercase) && name != "seed" => RANDOM,
        _ => return None,
    };
    let note = format!(
        "a resumed run would read a different value here; use `{instead}`, or read it inside a `#[step]`"
    );
    let declared = Ident::new(&format!("UNRECORDED_{source}"), Span::call_site());
    let used = Ident::new(&declared.to_string(), name.span());
    let warning = quote!({ #[deprecated(note = #note)] const #declared: () = (); let () = #used; });
    Some(Stmt::Expr(Expr::Verbatim(warning), Some(Default::default())))
}
