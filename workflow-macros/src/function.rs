//! The function under `#[workflow]` or `#[step]`: parsed, checked, and repaired where it is wrong,
//! so that one mistake gives one error and callers still compile.

use crate::digest;
use crate::options::Options;
use crate::syntax::{self, Errors, is_word, last_name, local, peel_type};
use proc_macro2::{Ident, Literal, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use std::fmt;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::spanned::Spanned;
use syn::{
    Attribute, FnArg, Pat, PatIdent, PatType, ReturnType, Signature, Stmt, Type, parse_quote,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Workflow,
    Step,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Role::Workflow { "workflow" } else { "step" })
    }
}

pub struct Function {
    pub options: Options,
    pub errors: Errors,
    pub attrs: Vec<Attribute>,
    pub vis: syn::Visibility,
    pub sig: Signature,
    pub context: PatIdent,
    pub context_ty: Type,
    /// Without `self` and the context.
    pub params: Vec<Param>,
    /// The `Result<T>`.
    pub output: Type,
    pub body: Vec<Stmt>,
    pub digest: Literal,
}

pub struct Param {
    /// The name in the emitted signature: the user's, or a made-up one in place of a pattern.
    pub name: Ident,
    pub declared: PatType,
}

/// The item with its body still as tokens, which may be half typed.
struct Outline {
    attrs: Vec<Attribute>,
    vis: syn::Visibility,
    sig: Signature,
    body: TokenStream,
}

impl Parse for Outline {
    fn parse(input: ParseStream) -> syn::Result<Self> {
        let mut attrs = input.call(Attribute::parse_outer)?;
        let (vis, sig) = (input.parse()?, input.parse()?);
        let content;
        syn::braced!(content in input);
        for attr in content.call(Attribute::parse_inner)? {
            attrs.push(Attribute { style: syn::AttrStyle::Outer, ..attr });
        }
        Ok(Self { attrs, vis, sig, body: content.parse()? })
    }
}

impl Function {
    /// Fails with the tokens to emit when the item is no function at all.
    pub fn parse(role: Role, options: TokenStream, item: TokenStream) -> Result<Self, TokenStream> {
        let mut errors = Errors::default();
        let options = Options::parse(role, options, &mut errors);
        let Ok(Outline { attrs, vis, mut sig, body }) = syn::parse2(item.clone()) else {
            let message = format!("`#[{role}]` goes on an `async fn` that has a body");
            errors.push(syn::Error::new(Span::call_site(), message));
            return Err(quote!(#errors #item));
        };
        // rustc reports a syntax error better than we can, and an editor completes inside it.
        let mut body = syn::Block::parse_within
            .parse2(body.clone())
            .unwrap_or_else(|_| vec![Stmt::Expr(syn::Expr::Verbatim(body), None)]);
        let digest = options.digest.clone().unwrap_or_else(|| digest::of(&sig, &body));

        if sig.asyncness.take().is_none() {
            errors.at(sig.fn_token, format!("a {role} must be async: write `async fn`"));
        }
        let mut typed: Vec<_> = (sig.inputs.iter())
            .filter_map(
                |input| if let FnArg::Typed(typed) = input { Some(typed.clone()) } else { None },
            )
            .collect();
        let (context, context_ty) = take_context(role, &options, &sig, &mut typed, &mut errors);
        let params = typed.into_iter().enumerate().map(Param::new).collect();
        let output = output(role, &options, &sig, &mut body);
        Ok(Self {
            options,
            errors,
            attrs,
            vis,
            sig,
            context,
            context_ty,
            params,
            output,
            body,
            digest,
        })
    }

    /// The name in records.
    pub fn name(&self) -> String {
        self.options.name.clone().unwrap_or_else(|| self.sig.ident.unraw().to_string())
    }

    /// The `T` of `Result<T>`.
    pub fn value_ty(&self) -> TokenStream {
        if let Type::Path(ty) = peel_type(&self.output)
            && let Some(last) = ty.path.segments.last().filter(|last| last.ident == "Result")
            && let syn::PathArguments::AngleBracketed(generics) = &last.arguments
            && let Some(value) = generics.args.first()
        {
            return value.to_token_stream();
        }
        let (output, runtime) = (&self.output, &self.options.runtime);
        quote!(<#output as #runtime::__private::Fallible>::Ok)
    }

    /// The path of the runtime's support module, for code whose errors belong at `span`.
    pub fn private(&self, span: Span) -> TokenStream {
        let runtime = self.options.runtime.clone().into_iter().map(|mut token| {
            token.set_span(token.span().located_at(span));
            token
        });
        quote_spanned!(syntax::blame(span)=> #(#runtime)*::__private)
    }

    /// The path of a method of `Returns` for the result type, which gets the blame if it has none.
    pub fn returns(&self, method: &str) -> TokenStream {
        let span = syntax::blame(self.output.span());
        let (private, method) = (self.private(span), Ident::new(method, span));
        if syntax::has_impl(&self.output) {
            return quote!(#private::Returns::#method);
        }
        let (output, value) = (&self.output, self.value_ty());
        quote_spanned!(span=> <#output as #private::Returns<#value>>::#method)
    }

    /// Lets the body use anyhow's `bail!` and `ensure!`, and explains a misplaced `.context(..)`.
    pub fn adapt_to_anyhow(&mut self) {
        let private = self.private(Span::call_site());
        crate::exits::convert(&mut self.body, quote!(#private::Catcher));
        let adds_context = |token: &_| is_word(token, "context") || is_word(token, "with_context");
        if self.body.iter().any(|stmt| syntax::find_token(stmt, adds_context).is_some()) {
            self.body.insert(0, parse_quote!(use #private::ExplainContext as _;));
        }
    }

    /// Whether the signature shows that the function is in an `impl` block.
    pub fn is_associated(&self) -> bool {
        self.sig.receiver().is_some()
            || syntax::find_token(&self.sig, |token| is_word(token, "Self")).is_some()
    }

    /// The signature to emit, which is not `async` and has a plain name for each parameter.
    /// `first` is a generic parameter to put before the user's.
    pub fn signature(
        &self,
        first: Option<syn::GenericParam>,
        context_ty: impl ToTokens,
        output: TokenStream,
    ) -> TokenStream {
        let Signature { constness, safety, abi, fn_token, ident, .. } = &self.sig;
        let mut generics = self.sig.generics.clone();
        if let Some(first) = first {
            generics.params.insert(0, first);
        }
        let (receiver, context) = (self.sig.receiver().into_iter(), &self.context.ident);
        let (params, bounds) = (&self.params, &generics.where_clause);
        quote! {
            #constness #safety #abi #fn_token #ident #generics(
                #(#receiver,)* #context: #context_ty, #(#params),*
            ) -> #output #bounds
        }
    }

    /// Moves each argument into the async block and binds its pattern there, as `async fn` does.
    pub fn bind_params(&self) -> TokenStream {
        let bindings = self.params.iter().map(|Param { name, declared }| {
            let PatType { attrs, pat, .. } = declared;
            if matches!(&**pat, Pat::Ident(pat) if pat.ident == *name) {
                return quote!(#(#attrs)* let #pat = #name;);
            }
            // A pattern alone would capture only the parts that it binds.
            quote!(#(#attrs)* let mut #name = #name; #(#attrs)* let #pat = #name;)
        });
        bindings.collect()
    }
}

impl Param {
    fn new((index, declared): (usize, PatType)) -> Self {
        let name = match &*declared.pat {
            Pat::Ident(pat) if pat.by_ref.is_none() => pat.ident.clone(),
            _ => local(&format!("arg{index}")),
        };
        Self { name, declared }
    }
}

impl ToTokens for Param {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let (name, PatType { attrs, ty, .. }) = (&self.name, &self.declared);
        let conditions = attrs.iter().filter(|attr| attr.path().is_ident("cfg"));
        tokens.extend(quote!(#(#conditions)* #name: #ty));
    }
}

/// Removes the context from the parameters, or makes one up.
fn take_context(
    role: Role,
    options: &Options,
    sig: &Signature,
    params: &mut Vec<PatType>,
    errors: &mut Errors,
) -> (PatIdent, Type) {
    let runtime = &options.runtime;
    let (wanted, other, right_ty): (_, _, Type) = match role {
        Role::Workflow => ("&mut Ctx", "StepCtx", parse_quote!(&mut #runtime::Ctx)),
        Role::Step => ("&StepCtx", "Ctx", parse_quote!(&#runtime::StepCtx)),
    };
    let made_up = || syntax::plain_binding(Ident::new("ctx", Span::call_site()));
    let named = params.iter().position(|param| matches!(&*referent(&param.ty), "Ctx" | "StepCtx"));
    // The type may be imported under another name, but `&str` and `&mut Vec<T>` are not it.
    let renamed = params.first().is_some_and(|param| {
        let name = referent(&param.ty);
        matches!(peel_type(&param.ty), Type::Reference(_))
            && name.starts_with(char::is_uppercase)
            && !matches!(&*name, "String" | "Path" | "PathBuf")
    });
    let Some(position) = named.or(renamed.then_some(0)) else {
        let message = format!("a {role} takes its context first: add `ctx: {wanted}`");
        errors.push(syn::Error::new(sig.paren_token.span.join(), message));
        return (made_up(), right_ty);
    };
    let param = params.remove(position);
    let binding = syntax::context_binding(&param.pat).unwrap_or_else(|error| {
        errors.push(error);
        made_up()
    });
    if position > 0 {
        errors.at(&param, "the context comes first: move it before the other parameters");
    }
    let fits = matches!(peel_type(&param.ty), Type::Reference(reference)
        if reference.mutability.is_some() == (role == Role::Workflow));
    if fits && referent(&param.ty) != other {
        return (binding, *param.ty);
    }
    let reason = match role {
        Role::Workflow => "it runs one step at a time",
        Role::Step => "a step is a leaf; to call agents or other steps, make this a `#[workflow]`",
    };
    errors.at(&param.ty, format!("the context of a {role} is `{wanted}`: {reason}"));
    (binding, right_ty)
}

/// The name of a type without generic arguments, behind any reference.
fn referent(ty: &Type) -> String {
    match peel_type(ty) {
        Type::Reference(reference) => referent(&reference.elem),
        Type::Path(ty) if ty.path.segments.iter().all(|part| part.arguments.is_none()) => {
            last_name(&ty.path)
        }
        _ => String::new(),
    }
}

/// The return type. One that is plainly no `Result` is wrapped in one, and the body ends in an error.
fn output(role: Role, options: &Options, sig: &Signature, body: &mut Vec<Stmt>) -> Type {
    let (value, at) = match &sig.output {
        ReturnType::Type(_, ty) if may_be_result(ty) => return (**ty).clone(),
        ReturnType::Type(_, ty) => ((**ty).clone(), ty.to_token_stream()),
        ReturnType::Default => (parse_quote!(()), sig.ident.to_token_stream()),
    };
    let shown = crate::plan::type_text(&value);
    let message =
        format!("a {role} can fail, so it returns a `Result`: write `-> Result<{shown}>`");
    let error = syntax::error_expr(&syn::Error::new_spanned(at, message));
    let kept = Stmt::Expr(syntax::block(body.drain(..)), Some(Default::default()));
    *body = vec![kept, Stmt::Expr(error, None)];
    let runtime = &options.runtime;
    syn::parse_quote_spanned!(value.span()=> #runtime::Result<#value>)
}

/// An alias may stand for a `Result`, so only well-known types are ruled out.
fn may_be_result(ty: &Type) -> bool {
    match peel_type(ty) {
        Type::Path(ty) => {
            let name = last_name(&ty.path);
            !name.starts_with(char::is_lowercase) && !matches!(&*name, "String" | "Vec" | "Option")
        }
        other => matches!(other, Type::Macro(_)),
    }
}
