//! The constant that describes a workflow. Its texts depend on tokens only, never on their layout.

use crate::function::Function;
use crate::syntax::{is_mark, peel};
use proc_macro2::{Delimiter, Ident, Literal, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Attribute, Expr, ExprLit, Lit, Type, ext::IdentExt};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Agent,
    Parallel,
    Pipeline,
    Race,
    Gate,
    Call,
}

impl Kind {
    /// The letter in a key.
    pub fn letter(self) -> char {
        match self {
            Kind::Agent => 'a',
            Kind::Parallel => 'p',
            Kind::Pipeline => 'q',
            Kind::Race => 'r',
            Kind::Gate => 'g',
            Kind::Call => 'c',
        }
    }
}

pub struct Site {
    pub kind: Kind,
    pub label: String,
    pub span: Span,
    /// The levels inside a fan-out. A site's number is its position in its level.
    pub branches: Vec<Vec<Site>>,
}

pub fn constant(function: &Function, sites: &[Site]) -> TokenStream {
    let runtime = &function.options.runtime;
    let (name, doc) = (function.name(), doc(&function.attrs));
    let params = function.params.iter().map(|param| {
        let (name, ty) = (param.name.unraw().to_string(), type_text(&param.declared.ty));
        quote!(#runtime::Param { name: #name, ty: #ty })
    });
    let sites = level(runtime, sites);
    quote! {
        #runtime::Plan {
            name: #name,
            doc: #doc,
            file: ::core::file!(),
            params: &[#(#params),*],
            sites: #sites,
        }
    }
}

fn level(runtime: &TokenStream, sites: &[Site]) -> TokenStream {
    let sites = sites.iter().enumerate().map(|(number, Site { kind, label, span, branches })| {
        let kind = Ident::new(&format!("{kind:?}"), Span::call_site());
        let number = Literal::usize_unsuffixed(number);
        let line = quote_spanned!(*span=> ::core::line!());
        let branches = branches.iter().map(|branch| level(runtime, branch));
        quote! {
            #runtime::Site {
                kind: #runtime::SiteKind::#kind,
                number: #number,
                label: #label,
                line: #line,
                branches: &[#(#branches),*],
            }
        }
    });
    quote!(&[#(#sites),*])
}

fn doc(attrs: &[Attribute]) -> String {
    let docs = attrs.iter().filter(|attr| attr.path().is_ident("doc"));
    let lines = docs.filter_map(|attr| string(&attr.meta.require_name_value().ok()?.value));
    let lines: Vec<_> =
        lines.map(|line| line.strip_prefix(' ').unwrap_or(&line).to_owned()).collect();
    lines.join("\n").trim().to_owned()
}

/// The value of a string literal.
pub fn string(expr: &Expr) -> Option<String> {
    match peel(expr) {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}

/// What an expression is about: `found.bugs` for `&found.bugs`, `files` for `files.iter().take(3)`,
/// `finder` for `Agent::new("finder")`. Empty if it has no such name.
pub fn subject(expr: &Expr) -> String {
    match peel(expr) {
        Expr::Path(expr) => {
            let segments =
                expr.path.segments.iter().map(|segment| segment.ident.unraw().to_string());
            segments.collect::<Vec<_>>().join("::")
        }
        Expr::Field(expr) => format!("{}.{}", subject(&expr.base), expr.member.to_token_stream()),
        Expr::Call(call) => {
            call.args.first().and_then(string).unwrap_or_else(|| subject(&call.func))
        }
        Expr::MethodCall(syn::ExprMethodCall { receiver: inner, .. })
        | Expr::Reference(syn::ExprReference { expr: inner, .. })
        | Expr::Unary(syn::ExprUnary { expr: inner, .. })
        | Expr::Index(syn::ExprIndex { expr: inner, .. })
        | Expr::Try(syn::ExprTry { expr: inner, .. })
        | Expr::Await(syn::ExprAwait { base: inner, .. }) => subject(inner),
        _ => String::new(),
    }
}

/// A type as one would write it on one line.
pub fn type_text(ty: &Type) -> String {
    fn write(tokens: TokenStream, text: &mut String) {
        let mut tokens = tokens.into_iter().peekable();
        let mut commas = 0;
        while let Some(token) = tokens.next() {
            match &token {
                TokenTree::Group(group) => {
                    let (open, close) = match group.delimiter() {
                        Delimiter::Parenthesis => ("(", ")"),
                        Delimiter::Bracket if text.ends_with(char::is_alphanumeric) => (" [", "]"),
                        Delimiter::Bracket => ("[", "]"),
                        Delimiter::Brace => ("{", "}"),
                        Delimiter::None => ("", ""),
                    };
                    text.push_str(open);
                    write(group.stream(), text);
                    text.push_str(close);
                }
                TokenTree::Punct(punct) => match (punct.as_char(), tokens.peek()) {
                    (',', None) if commas == 0 => text.push(','),
                    (',', next) if next.is_none_or(|next| is_mark(next, '>')) => {}
                    (mark @ (',' | ';'), _) => {
                        commas += 1;
                        text.extend([mark, ' ']);
                    }
                    (mark @ ('+' | '='), _) => text.extend([' ', mark, ' ']),
                    ('-', _) => text.push_str(" -"),
                    ('>', _) if text.ends_with('-') => text.push_str("> "),
                    (mark, _) => text.push(mark),
                },
                word => {
                    if text.ends_with(char::is_alphanumeric) {
                        text.push(' ');
                    }
                    text.push_str(&word.to_string());
                }
            }
        }
    }
    let mut text = String::new();
    write(ty.to_token_stream(), &mut text);
    text
}
