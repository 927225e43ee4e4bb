//! The arguments of `parallel!`, `pipeline!` and `race!`, and the mistakes in their shape.

use crate::plan::Kind;
use crate::syntax::{self, peel};
use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::parse::Parser;
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Pat, PatIdent, ReturnType, Stmt, Token, Type};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Parallel,
    Pipeline,
    Race,
}

impl Form {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "parallel" => Some(Form::Parallel),
            "pipeline" => Some(Form::Pipeline),
            "race" => Some(Form::Race),
            _ => None,
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Form::Parallel => Kind::Parallel,
            Form::Pipeline => Kind::Pipeline,
            Form::Race => Kind::Race,
        }
    }

    fn usage(self) -> &'static str {
        match self {
            Form::Parallel => "`parallel!(ctx, items, async |ctx, item| ..)`",
            Form::Race => "`race!(ctx, items, async |ctx, item| ..)`",
            Form::Pipeline => {
                "`pipeline!(ctx, items, async |ctx, item| .., async |ctx, previous| ..)`"
            }
        }
    }
}

pub struct FanOut {
    pub context: Expr,
    /// `None` for a tuple of branches.
    pub items: Option<Expr>,
    /// The stages or branches as written.
    pub closures: Vec<Expr>,
    pub stages: Vec<Stage>,
}

pub struct Stage {
    pub span: Span,
    pub context: PatIdent,
    pub context_ty: Option<Type>,
    /// The parameters after the context.
    pub inputs: Vec<Pat>,
    pub output: Option<Type>,
    pub body: Vec<Stmt>,
}

/// Where a closure stands, which decides its parameters.
#[derive(Clone, Copy)]
enum Place {
    TupleBranch,
    ItemBranch,
    FirstStage,
    LaterStage,
}

impl FanOut {
    pub fn parse(form: Form, input: TokenStream) -> syn::Result<Self> {
        let mut args = Punctuated::<Expr, Token![,]>::parse_terminated.parse2(input)?.into_iter();
        let missing = |what, span| Error::new(span, format!("{what}: write {}", form.usage()));
        let (Some(context), Some(second)) = (args.next(), args.next()) else {
            return Err(missing("arguments are missing", Span::call_site()));
        };
        let is_closure = |expr: &Expr| matches!(peel(expr), Expr::Closure(_));
        let mut closures: Vec<_> = args.collect();
        let items = match peel(&second) {
            Expr::Closure(first) if form == Form::Pipeline || first.inputs.len() > 1 => {
                return Err(missing("the context and the items come first", Span::call_site()));
            }
            Expr::Closure(_) => {
                closures.insert(0, second);
                None
            }
            Expr::Tuple(tuple)
                if form != Form::Pipeline
                    && closures.is_empty()
                    && tuple.elems.iter().any(is_closure) =>
            {
                closures.extend(tuple.elems.iter().cloned());
                None
            }
            _ => Some(second),
        };
        if closures.is_empty() {
            return Err(missing("nothing is done with the items", Span::call_site()));
        }
        if let (Form::Parallel | Form::Race, Some(_), Some(extra)) = (form, &items, closures.get(1))
        {
            let message = match form {
                Form::Race => "`race!` takes items and one closure, or closures and no items",
                _ => {
                    "`parallel!` runs one closure over the items; for several stages use `pipeline!`"
                }
            };
            return Err(Error::new_spanned(extra, message));
        }
        let stages = closures.iter().enumerate().map(|(index, closure)| {
            let place = match (form, &items, index) {
                (_, None, _) => Place::TupleBranch,
                (Form::Parallel | Form::Race, ..) => Place::ItemBranch,
                (Form::Pipeline, _, 0) => Place::FirstStage,
                (Form::Pipeline, ..) => Place::LaterStage,
            };
            Stage::parse(place, closure)
        });
        let stages = stages.collect::<syn::Result<_>>()?;
        Ok(Self { context, items, closures, stages })
    }
}

impl Stage {
    fn parse(place: Place, expr: &Expr) -> syn::Result<Self> {
        let (what, arity, head) = match place {
            Place::TupleBranch => ("a branch without items", 1..=1, "`async |ctx| ..`"),
            Place::ItemBranch => ("a branch", 2..=2, "`async |ctx, item| ..`"),
            Place::FirstStage => ("the first stage", 2..=2, "`async |ctx, item| ..`"),
            Place::LaterStage => (
                "a later stage",
                2..=3,
                "`async |ctx, previous| ..` or `async |ctx, previous, item| ..`",
            ),
        };
        let Expr::Closure(closure) = peel(expr) else {
            return Err(Error::new_spanned(
                expr,
                format!("{what} is a closure written in place: {head}"),
            ));
        };
        let syn::ExprClosure { inputs_begin, inputs, inputs_end, .. } = closure;
        let params = quote!(#inputs_begin #inputs #inputs_end);
        let Some(asyncness) = closure.asyncness else {
            return Err(Error::new_spanned(
                params,
                format!("put `async` before the parameters: {head}"),
            ));
        };
        if !arity.contains(&inputs.len()) {
            return Err(Error::new_spanned(
                params,
                format!("wrong number of parameters; {what} is {head}"),
            ));
        }
        let (context, context_ty) = match &inputs[0] {
            Pat::Type(typed) => (&*typed.pat, Some((*typed.ty).clone())),
            pat => (pat, None),
        };
        Ok(Self {
            span: asyncness.span,
            context: syntax::context_binding(context)?,
            context_ty,
            inputs: inputs.iter().skip(1).cloned().collect(),
            output: match &closure.output {
                ReturnType::Type(_, ty) => Some((**ty).clone()),
                ReturnType::Default => None,
            },
            // The braces go, or rustc would call them unnecessary in the expansion.
            body: match &*closure.body {
                Expr::Block(body) if body.label.is_none() && body.attrs.is_empty() => {
                    body.block.stmts.clone()
                }
                body => vec![Stmt::Expr(body.clone(), None)],
            },
        })
    }
}
