//! The type that shares a workflow's name and holds `PLAN`, `workflow()` and `with(..)`.

use crate::function::Function;
use crate::syntax::{blame, find_token, is_mark, is_word, local};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{GenericParam, ext::IdentExt, spanned::Spanned};

/// What differs between a workflow that can be started and one that can only be called.
struct Starters {
    support: TokenStream,
    value: TokenStream,
    bounds: TokenStream,
    workflow: TokenStream,
    with: TokenStream,
}

pub fn expand(function: &Function, plan: &TokenStream) -> TokenStream {
    let Function { vis, sig, params, options, .. } = function;
    let runtime = &options.runtime;
    // As the macro's own token the name draws no lint, so no `allow` can clash with a `forbid`.
    let mut name = sig.ident.clone();
    name.set_span(name.span().resolved_at(Span::call_site()));
    let doc = format!("Starts and describes the workflow [`{}()`].", name.unraw());

    let Starters { support, value, bounds, workflow, with } = match obstacle(function) {
        None => startable(function),
        Some(obstacle) => only_callable(function, &obstacle),
    };
    let generics = &sig.generics;
    let declared = generics.where_clause.iter().flat_map(|clause| &clause.predicates);
    let bounds = quote!(where #(#declared,)* #bounds);
    quote! {
        #[doc = #doc]
        #vis enum #name {}

        const _: () = {
            #support
            impl #name {
                /// The workflow's sites, in source order.
                #vis const PLAN: #runtime::Plan = #plan;

                /// The workflow, for a runner or a program to register.
                #vis fn workflow #generics() -> #runtime::Workflow<#value> #bounds {
                    #workflow
                }

                /// The workflow with its arguments, for a runner to start.
                #vis fn with #generics(#(#params),*) -> #runtime::Invocation<#value> #bounds {
                    #with
                }
            }
        };
    }
}

fn startable(function: &Function) -> Starters {
    let Function { sig, params, options, .. } = function;
    let runtime = &options.runtime;
    let private = quote!(#runtime::__private);
    let value = function.value_ty();

    let types: Vec<_> = params.iter().map(|param| param.declared.ty.to_token_stream()).collect();
    // `for<..>` defers each check to the caller, so a workflow that is only called needs no serde.
    let data = types.iter().chain([&value]);
    let data = data.map(|ty| {
        let private = function.private(ty.span());
        quote_spanned!(blame(ty.span())=> for<'__w> #ty: #private::Data)
    });
    let type_params = sig.generics.type_params().map(|param| &param.ident);
    let bounds = quote!(#(#type_params: 'static,)* #(#data,)*);

    let generics = sig.generics.params.iter().filter_map(|param| match param {
        GenericParam::Type(param) => Some(&param.ident),
        GenericParam::Const(param) => Some(&param.ident),
        GenericParam::Lifetime(_) => None,
    });
    let generics = quote!(::<#(#generics),*>);
    let names: Vec<_> = params.iter().map(|param| &param.name).collect();
    let keys: Vec<_> = names.iter().map(|name| name.unraw().to_string()).collect();
    // Not the user's names, since a parameter may be named like the function.
    let taken: Vec<_> = (0..params.len()).map(|index| local(&format!("__arg{index}"))).collect();
    let (callee, args, ctx) = (&sig.ident, local("__args"), local("__ctx"));
    let ours = function.returns("ours");
    let package = quote!(::core::option_env!("CARGO_PKG_NAME").unwrap_or_default());
    let schemas = quote! {
        || #private::vec![#(#private::SchemaOf::<#types>(::core::marker::PhantomData).describe()),*]
    };
    let workflow = quote! {
        #private::workflow(&Self::PLAN, #package, #schemas, |#args: &mut #private::Args| {
            #(let #taken: #types = #args.take(#keys)?;)*
            ::core::result::Result::Ok(#private::body(move |#ctx| {
                #private::Box::pin(async move { #ours(#callee #generics(#ctx, #(#taken),*).await) })
            }))
        })
    };
    let with = quote! {
        #private::invoke(
            Self::workflow #generics(),
            #private::vec![#((#keys, #private::argument(&#names))),*],
        )
    };
    Starters { support: TokenStream::new(), value, bounds, workflow, with }
}

/// Starters with a bound that never holds, and whose error says why.
fn only_callable(function: &Function, obstacle: &str) -> Starters {
    let message = format!("`{}` cannot be started, because {obstacle}", function.sig.ident);
    let support = quote! {
        #[diagnostic::on_unimplemented(
            message = #message,
            label = "only another workflow can call this one",
            note = "a run's arguments and result are stored, so give them owned, named types: `String` for `&str`, `Vec<T>` for `&[T]`"
        )]
        pub trait __Startable {}
    };
    let value = function.value_ty();
    let value = if flaw(&value).is_some() { quote!(()) } else { value };
    let bounds = quote_spanned!(blame(function.sig.ident.span())=> for<'__w> Self: __Startable);
    let names = function.params.iter().map(|param| &param.name);
    let workflow = quote!(::core::unreachable!());
    let with = quote!(let _ = (#(#names,)*); #workflow);
    Starters { support, value, bounds, workflow, with }
}

/// Why no record could hold the workflow's arguments or result, if the signature shows it.
fn obstacle(function: &Function) -> Option<String> {
    let mut params = function.params.iter();
    params
        .find_map(|param| Some(format!("`{}` {}", param.name, flaw(&param.declared.ty)?)))
        .or_else(|| Some(format!("its result {}", flaw(&function.output)?)))
}

fn flaw(ty: impl ToTokens) -> Option<&'static str> {
    let token = find_token(ty, |t| is_mark(t, '&') || is_mark(t, '\'') || is_word(t, "impl"))?;
    Some(if is_word(&token, "impl") { "is an `impl Trait`" } else { "is borrowed" })
}
