//! `#[tool]`: an async function as a tool of workflow-agents.

use crate::syntax::blame;
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{
    Attribute, Error, Expr, FnArg, Ident, ItemFn, LitStr, Meta, Pat, Path, Result, Type,
    ext::IdentExt, parse::Parser, parse_quote, spanned::Spanned,
};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut function: ItemFn = match syn::parse2(item.clone()) {
        Ok(function) => function,
        Err(error) => return [item, error.into_compile_error()].into_iter().collect(),
    };
    let mut settings = Options {
        read_only: false,
        once: None,
        idempotent: false,
        approve: None,
        name: None,
        krate: parse_quote!(::workflow_agents),
    };
    let attributes = take_parameter_attributes(&mut function);
    let body = settings.parse(options).and_then(|()| body(&settings, &function, attributes));
    // `NAME::tool()` exists even after a mistake, so that its callers draw no second error.
    let body = body.unwrap_or_else(Error::into_compile_error);

    let (visibility, name, krate) = (&function.vis, &function.sig.ident, &settings.krate);
    let cfgs: Vec<_> = function.attrs.iter().filter(|it| it.path().is_ident("cfg")).collect();
    quote! {
        #function

        #(#cfgs)*
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        #visibility enum #name {}

        #(#cfgs)*
        impl #name {
            /// The function as a tool.
            #visibility fn tool() -> #krate::Tool {
                #body
            }
        }
    }
}

struct Options {
    read_only: bool,
    once: Option<Expr>,
    idempotent: bool,
    approve: Option<Expr>,
    name: Option<LitStr>,
    krate: Path,
}

impl Options {
    fn parse(&mut self, tokens: TokenStream) -> Result<()> {
        let parser = syn::meta::parser(|option| {
            let value = |example: &str| {
                let advice = |_| option.error(format_args!("give it a value, as in `{example}`"));
                option.value().map_err(advice)?.parse::<Expr>()
            };
            if option.path.is_ident("read_only") {
                self.read_only = true;
            } else if option.path.is_ident("once") {
                self.once = Some(value("once = order")?);
            } else if option.path.is_ident("idempotent") {
                self.idempotent = true;
            } else if option.path.is_ident("approve") {
                self.approve = Some(value("approve = Risk::G3")?);
            } else if option.path.is_ident("name") {
                self.name = Some(option.value()?.parse()?);
            } else if option.path.is_ident("crate") {
                self.krate = option.value()?.parse()?;
            } else {
                return Err(option.error("unknown option; `#[tool]` takes `read_only`, `once = key`, `idempotent`, `approve = Risk::G3`, `name = \"..\"` and `crate = path`"));
            }
            if self.read_only && (self.once.is_some() || self.idempotent) {
                return Err(option.error("a `read_only` tool has no effect, which `once` and `idempotent` are about; remove one"));
            }
            Ok(())
        });
        parser.parse2(tokens)
    }
}

/// Moves out what Rust does not allow on a parameter, for the field that the parameter becomes.
fn take_parameter_attributes(function: &mut ItemFn) -> Vec<Vec<Attribute>> {
    let is_ours = |it: &mut Attribute| {
        ["doc", "serde", "schemars"].iter().any(|name| it.path().is_ident(name))
    };
    let inputs = function.sig.inputs.iter_mut();
    inputs
        .map(|input| match input {
            FnArg::Typed(typed) => typed.attrs.extract_if(.., is_ours).collect(),
            FnArg::Receiver(_) => Vec::new(),
        })
        .collect()
}

fn body(
    options: &Options,
    function: &ItemFn,
    attributes: Vec<Vec<Attribute>>,
) -> Result<TokenStream> {
    let (signature, krate) = (&function.sig, &options.krate);
    let ident = &signature.ident;
    if signature.asyncness.is_none() {
        return Err(Error::new_spanned(signature.fn_token, "a tool must be an `async fn`"));
    }
    if signature.generics.type_params().next().is_some() {
        return Err(Error::new_spanned(
            &signature.generics,
            "a tool cannot be generic: its schema comes from its types",
        ));
    }
    let docs = function.attrs.iter().filter_map(|attribute| match &attribute.meta {
        Meta::NameValue(doc) if doc.path.is_ident("doc") => Some(&doc.value),
        _ => None,
    });
    let docs: Vec<_> = docs.collect();
    if docs.is_empty() {
        return Err(Error::new_spanned(
            ident,
            "a tool needs a doc comment: it tells the model what the tool does",
        ));
    }

    let [arguments, ctx, dir] =
        ["arguments", "_ctx", "_dir"].map(|name| Ident::new(name, Span::mixed_site()));
    let (mut fields, mut passed, mut bound) = (Vec::new(), Vec::new(), Vec::new());
    for (input, attributes) in signature.inputs.iter().zip(attributes) {
        let FnArg::Typed(input) = input else {
            return Err(Error::new_spanned(
                input,
                "a tool cannot take `self`; get shared state with `ctx.get::<T>()` from a `ctx: &StepCtx` parameter",
            ));
        };
        let borrowed = match &*input.ty {
            Type::Reference(reference) => Some(&*reference.elem),
            _ => None,
        };
        match (borrowed, &*input.pat) {
            (Some(ty), _) if is_named(ty, "StepCtx") => passed.push(ctx.to_token_stream()),
            (Some(ty), _) if is_named(ty, "StepDir") => passed.push(dir.to_token_stream()),
            (Some(ty), _) if is_named(ty, "Ctx") => {
                return Err(Error::new_spanned(
                    &input.ty,
                    "a tool runs inside a step and cannot start others; take `&StepCtx`",
                ));
            }
            (Some(ty), Pat::Ident(pattern)) => {
                let name = &pattern.ident;
                fields.push(quote!(#(#attributes)* #name: <#ty as ::std::borrow::ToOwned>::Owned));
                passed.push(quote!(&#arguments.#name));
                bound.push(quote!(let #name: &#ty = &#arguments.#name; let _ = #name;));
            }
            (None, Pat::Ident(pattern)) => {
                let (name, ty) = (&pattern.ident, &input.ty);
                fields.push(quote!(#(#attributes)* #name: #ty));
                passed.push(quote!(#arguments.#name));
                bound.push(quote!(let #name = #arguments.#name; let _ = &#name;));
            }
            (_, pattern) => {
                return Err(Error::new_spanned(
                    pattern,
                    "give this parameter a plain name: the model passes arguments by name",
                ));
            }
        }
    }

    let name = options.name.as_ref().map_or_else(|| ident.unraw().to_string(), LitStr::value);
    let private = quote!(#krate::__private).to_string();
    let (serde, schemars) = (format!("{private}::serde"), format!("{private}::schemars"));
    let read_only = options.read_only.then(|| quote!(.read_only()));
    let idempotent = options.idempotent.then(|| quote!(.idempotent()));
    let approve = options.approve.as_ref().map(|risk| quote!(.approve(#risk)));
    let once = options.once.as_ref().map(|key| {
        let key = quote_spanned!(blame(key.span())=> ::std::string::ToString::to_string(&(#key)));
        quote!(.once(|#arguments: __ToolArguments| { let _ = &#arguments; #(#bound)* #key }))
    });
    let call = quote_spanned!(signature.output.span()=> ::std::boxed::Box::pin(async move {
        #ident(#(#passed),*).await
    }));
    Ok(quote! {
        #[derive(#krate::__private::serde::Deserialize, #krate::__private::schemars::JsonSchema)]
        #[serde(crate = #serde, deny_unknown_fields)]
        #[schemars(crate = #schemars)]
        struct __ToolArguments { #(#fields),* }

        #krate::Tool::new(
            #name,
            [#(#docs),*].map(<::core::primitive::str>::trim).join("\n"),
            |#[allow(unused_variables)] #arguments: __ToolArguments, #ctx, #dir| #call,
        )
        #read_only #once #idempotent #approve
    })
}

fn is_named(ty: &Type, name: &str) -> bool {
    matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mistake_draws_one_error_and_keeps_the_function() {
        for (options, item, advice) in [
            ("", "/** A. */ fn f() {}", "must be an `async fn`"),
            ("", "async fn f() {}", "needs a doc comment"),
            ("", "/** A. */ async fn f<T>(t: T) {}", "cannot be generic"),
            ("", "/** A. */ async fn f(&self) {}", "cannot take `self`"),
            ("", "/** A. */ async fn f(ctx: &mut Ctx) {}", "take `&StepCtx`"),
            ("", "/** A. */ async fn f((a, b): (u8, u8)) {}", "a plain name"),
            ("once", "/** A. */ async fn f() {}", "as in `once = order`"),
            ("approve", "/** A. */ async fn f() {}", "as in `approve = Risk::G3`"),
            ("once = 1, read_only", "/** A. */ async fn f() {}", "remove one"),
            ("pure", "/** A. */ async fn f() {}", "takes `read_only`"),
        ] {
            let expanded = expand(options.parse().unwrap(), item.parse().unwrap()).to_string();
            assert_eq!(expanded.matches("compile_error").count(), 1, "{expanded}");
            assert!(expanded.contains(advice), "{expanded}");
            assert!(expanded.contains("fn f") && expanded.contains("fn tool"), "{expanded}");
        }
    }
}
