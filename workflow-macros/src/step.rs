//! The expansion of `#[step]`.

use crate::function::{Function, Role};
use crate::syntax::{self, blame, local, peel_type};
use crate::{plan::Kind, sites::Level};
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{GenericParam, ReceiverKind, Type, parse_quote, spanned::Spanned};

pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut function = match Function::parse(Role::Step, options, item) {
        Ok(function) => function,
        Err(fallback) => return fallback,
    };
    refuse_mutable_arguments(&mut function);
    refuse_orchestration(&mut function);
    function.sig.generics.params.insert(0, parse_quote!('__ctx));

    let Function { options, errors, attrs, vis, sig, context, output, body, digest, .. } =
        &function;
    let (runtime, version, pure) = (&options.runtime, options.version, options.pure);
    let span = blame(sig.ident.span());
    let private = function.private(span);
    let value = function.value_ty();
    let signature = function.signature(
        quote!(&'__ctx mut #runtime::Ctx),
        quote_spanned!(span=> #runtime::Step<'__ctx, #value, impl #private::Body<#value>>),
    );

    let once = match &options.once {
        Some(key) => quote_spanned! {blame(key.span())=>
            ::core::option::Option::Some(::std::string::ToString::to_string(&(#key)))
        },
        None => quote!(::core::option::Option::None),
    };
    let (name, outer, step) = (function.name(), &context.ident, local("step"));
    let arguments = arguments(&function);
    let returns = syntax::returns(output);
    let ours = function.returns("ours");
    let params = function.bind_params();
    // The type as the user wrote it, which keeps their import in use.
    let mut inner_ty = peel_type(&function.context_ty).clone();
    if let Type::Reference(reference) = &mut inner_ty {
        reference.lifetime = None;
    }
    let context = syntax::bind_context(context, Some(&inner_ty), quote!(&#step));
    let block = quote_spanned! {span=>
        #private::step(
            #outer,
            #private::StepInfo { name: #name, digest: #digest, version: #version, pure: #pure },
            #private::Arguments::new() #arguments,
            #once,
            #private::stored::<#value>(),
            #ours,
            move |#step: #runtime::StepCtx| async move {
                #returns
                #params
                #context
                #(#body)*
            },
        )
    };
    quote! {
        #errors
        #(#attrs)*
        #vis #signature { #block }
    }
}

/// Adds every input to the request: the arguments, and the types that tell instantiations apart.
fn arguments(function: &Function) -> TokenStream {
    let mut calls = TokenStream::new();
    if let Some(receiver) = function.sig.receiver() {
        let this = receiver.self_token;
        calls.extend(quote_spanned!(this.span=> .add(&#this)));
    }
    if function.is_associated() {
        calls.extend(quote!(.add(&::core::any::type_name::<Self>())));
    }
    for param in &function.params {
        let name = &param.name;
        calls.extend(quote_spanned!(blame(name.span())=> .add(&#name)));
        if syntax::has_impl(&param.declared.ty) {
            calls.extend(quote!(.add(&::core::any::type_name_of_val(&#name))));
        }
    }
    for param in &function.sig.generics.params {
        match param {
            GenericParam::Type(syn::TypeParam { ident, .. }) => {
                calls.extend(quote!(.add(&::core::any::type_name::<#ident>())));
            }
            GenericParam::Const(syn::ConstParam { ident, .. }) => {
                calls.extend(quote!(.add(&#ident)))
            }
            GenericParam::Lifetime(_) => {}
        }
    }
    calls
}

fn refuse_mutable_arguments(function: &mut Function) {
    const MESSAGE: &str = "a replayed step does not run, so a change made through `&mut` would be lost; return the new value instead";
    let is_mutable = |ty| matches!(peel_type(ty), Type::Reference(ty) if ty.mutability.is_some());
    if let Some(receiver) = function.sig.receiver()
        && match &receiver.kind {
            ReceiverKind::Reference(_, _, mutability) => mutability.is_some(),
            ReceiverKind::Typed(_, ty) => is_mutable(ty),
            _ => false,
        }
    {
        function.errors.at(receiver, MESSAGE);
    }
    for param in function.params.iter().filter(|param| is_mutable(&param.declared.ty)) {
        function.errors.at(&param.declared.ty, MESSAGE);
    }
}

/// Agents, gates and fan-outs belong in workflows. A plain call may be handed a `StepCtx`.
fn refuse_orchestration(function: &mut Function) {
    let mut level = Level::default();
    level.number(&function.context.ident, &mut function.body.clone());
    if let Some(site) = level.sites.iter().find(|site| site.kind != Kind::Call) {
        let message = "a step is a leaf, so it cannot call agents, wait at gates or fan out; make this a `#[workflow]` that takes `ctx: &mut Ctx`";
        let error = syntax::error_expr(&syn::Error::new(site.span, message));
        function.body = vec![syn::Stmt::Expr(error, None)];
    }
}
