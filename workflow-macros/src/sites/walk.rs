//! The walk over a body, which tracks where the context's name still means the context.

use super::{Level, checks, context_name, place_name};
use crate::plan::{Kind, Site};
use proc_macro2::{Ident, Literal, Span};
use quote::quote_spanned;
use std::mem;
use syn::ext::IdentExt;
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Pat, Stmt};

pub struct Walker<'a> {
    pub context: &'a Ident,
    pub level: &'a mut Level,
    /// Only `mentions` is wanted, so fan-outs are searched as plain closures.
    pub searching: bool,
    /// A binding of the same name hides the context.
    pub shadowed: bool,
    /// The expression about to be visited is, or begins a method chain that is, awaited.
    pub awaited: bool,
    /// Every use of the context so far.
    pub mentions: Vec<Span>,
    /// How many of them needed it mutably.
    pub borrows: usize,
    /// How many closures and async blocks have held such a use.
    pub captures: usize,
    /// The site whose expression ended last.
    pub latest: usize,
}

impl<'a> Walker<'a> {
    pub fn new(context: &'a Ident, level: &'a mut Level) -> Self {
        Self {
            context,
            level,
            searching: false,
            shadowed: false,
            awaited: false,
            mentions: Vec::new(),
            borrows: 0,
            captures: 0,
            latest: 0,
        }
    }

    pub fn is_context(&self, name: &Ident) -> bool {
        !self.shadowed && name.unraw() == self.context.unraw()
    }

    /// The context's token, if this argument hands it over.
    pub fn handed(&self, argument: &Expr) -> Option<Ident> {
        context_name(argument).filter(|name| self.is_context(name)).cloned()
    }

    /// The context's token, if it is this receiver.
    pub fn receiver(&self, receiver: &Expr) -> Option<Ident> {
        let name = place_name(receiver).filter(|name| self.is_context(name));
        name.cloned().or_else(|| self.handed(receiver))
    }

    /// Adds a site to the level and returns its number.
    pub fn open(&mut self, kind: Kind, label: String, span: Span) -> usize {
        self.level.sites.push(Site { kind, label, span, branches: Vec::new() });
        self.level.sites.len() - 1
    }

    /// The expression that marks the next construct and gives the context back.
    pub fn tag(&mut self, context: &Ident, letter: char, number: usize) -> Expr {
        let span = context.span();
        self.mentions.push(span);
        self.borrows += 1;
        let number = Literal::usize_unsuffixed(number);
        Expr::Verbatim(quote_spanned!(span=> #context.__at(#letter, #number)))
    }

    /// Walks a block, and hands the expression that it ends in to `tail`.
    pub fn statements(&mut self, stmts: &mut Vec<Stmt>, tail: fn(&mut Self, &mut Expr)) {
        let count = stmts.len();
        self.scoped(|walker| {
            for (index, mut stmt) in mem::take(stmts).into_iter().enumerate() {
                match &mut stmt {
                    Stmt::Item(_) => {}
                    Stmt::Local(local) => walker.local(local),
                    Stmt::Expr(Expr::Assign(assign), _)
                        if matches!(*assign.left, Expr::Infer(_)) =>
                    {
                        walker.discarded(&mut assign.right);
                    }
                    Stmt::Expr(expr, Some(_)) => walker.discarded(expr),
                    Stmt::Expr(expr, None) if index + 1 == count => tail(walker, expr),
                    Stmt::Expr(expr, None) => walker.visit_expr_mut(expr),
                    Stmt::Macro(_) => stmts.extend(walker.macro_statement(&mut stmt)),
                }
                stmts.push(stmt);
            }
        });
    }

    fn local(&mut self, local: &mut syn::Local) {
        if let Some(init) = &mut local.init {
            match local.pat {
                Pat::Wild(_) => self.discarded(&mut init.expr),
                _ => self.visit_expr_mut(&mut init.expr),
            }
            if let Some((_, otherwise)) = &mut init.diverge {
                self.visit_expr_mut(otherwise);
            }
        }
        self.visit_pat_mut(&mut local.pat);
    }

    /// Ends, afterwards, any shadowing that begins inside.
    fn scoped(&mut self, walk: impl FnOnce(&mut Self)) {
        let shadowed = self.shadowed;
        walk(self);
        self.shadowed = shadowed;
    }
}

impl VisitMut for Walker<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let awaited = mem::take(&mut self.awaited);
        match expr {
            Expr::Call(_) => self.call(expr),
            Expr::MethodCall(_) => self.method_call(expr, awaited),
            Expr::Macro(_) => self.macro_expression(expr),
            Expr::Await(syn::ExprAwait { base, .. }) => {
                self.awaited = true;
                self.visit_expr_mut(base);
            }
            Expr::Try(attempt) => self.result(&mut attempt.expr),
            Expr::Path(path) => match path.path.get_ident() {
                Some(name) if self.is_context(name) => self.mentions.push(name.span()),
                _ => checks::warn_if_unrecorded(expr),
            },
            Expr::Closure(_) | Expr::Async(_) => {
                let before = self.borrows;
                self.scoped(|walker| visit_mut::visit_expr_mut(walker, expr));
                self.captures += usize::from(self.borrows > before);
            }
            Expr::If(branch) => {
                self.scoped(|walker| {
                    walker.visit_expr_mut(&mut branch.cond);
                    walker.visit_block_mut(&mut branch.then_branch);
                });
                if let Some((_, otherwise)) = &mut branch.else_branch {
                    self.visit_expr_mut(otherwise);
                }
            }
            Expr::While(_) => self.scoped(|walker| visit_mut::visit_expr_mut(walker, expr)),
            Expr::ForLoop(each) => {
                self.visit_expr_mut(&mut each.expr);
                self.scoped(|walker| {
                    walker.visit_pat_mut(&mut each.pat);
                    walker.visit_block_mut(&mut each.body);
                });
            }
            Expr::Let(binding) => {
                self.visit_expr_mut(&mut binding.expr);
                self.visit_pat_mut(&mut binding.pat);
            }
            _ => visit_mut::visit_expr_mut(self, expr),
        }
    }

    fn visit_arm_mut(&mut self, arm: &mut syn::Arm) {
        self.scoped(|walker| visit_mut::visit_arm_mut(walker, arm));
    }

    fn visit_block_mut(&mut self, block: &mut syn::Block) {
        self.statements(&mut block.stmts, Self::visit_expr_mut);
    }

    fn visit_pat_ident_mut(&mut self, pat: &mut syn::PatIdent) {
        self.shadowed |= self.is_context(&pat.ident);
        visit_mut::visit_pat_ident_mut(self, pat);
    }

    // Neither can use a local.
    fn visit_attribute_mut(&mut self, _: &mut syn::Attribute) {}
    fn visit_type_mut(&mut self, _: &mut syn::Type) {}
}
