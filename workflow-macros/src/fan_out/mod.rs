//! The expansion of `parallel!`, `pipeline!` and `race!`.
//!
//! It names no path into the runtime, only methods, so it works under any name of that crate. It
//! builds no async closure either, because rustc cannot prove those `Send` when they borrow.

mod parse;

pub use parse::{FanOut, Form, Stage};

use crate::exits;
use crate::sites::{self, Level};
use crate::syntax::{self, blame, blamed, local};
use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Pat, spanned::Spanned};

pub fn expand(form: Form, input: TokenStream) -> TokenStream {
    try_expand(form, input).unwrap_or_else(|error| syntax::error_expr(&error).into_token_stream())
}

fn try_expand(form: Form, input: TokenStream) -> syn::Result<TokenStream> {
    let mut fan_out = FanOut::parse(form, input)?;
    // A tagged context is no plain name, and whoever tagged it has made this check.
    if let Some(outer) = sites::context_name(&fan_out.context) {
        sites::refuse_outer_context(outer, &fan_out)?;
    }
    Level::of_branches(&mut fan_out);

    let FanOut { context, items, stages, .. } = &fan_out;
    let context = quote!((#context));
    let Some(items) = items else {
        let branches = stages.chunks(1).map(branch);
        if form == Form::Race {
            return Ok(quote!(#context.__racers() #(.branch(#branches))*));
        }
        let names: Vec<_> =
            (0..stages.len()).map(|index| local(&format!("branch{index}"))).collect();
        let nested = names.iter().fold(quote!(()), |before, name| quote!((#before, #name)));
        return Ok(
            quote!(#context.__tuple() #(.branch(#branches))* .finish(|#nested| (#(#names,)*))),
        );
    };
    let (letter, branch) = (form.kind().letter(), branch(stages));
    let list = blamed(&local("items"), items.span());
    let method = Ident::new("__fan_out", blame(items.span()));
    let fan_out = quote!(#context.#method(#letter, #list, #branch));
    let [probe, item] = ["probe", "item"].map(local);
    let hash = quote!(|#probe, #item| #probe.of(#item).digest(#item));
    let race = (form == Form::Race).then(|| quote!(.__race()));
    // The items come first, since they may use the context.
    Ok(quote!(match (#items,) { (#list,) => #fan_out.__hash(#hash) #race }))
}

/// The closure that takes one item through the stages.
fn branch(stages: &[Stage]) -> TokenStream {
    let [branch, typer, own, item, value] = ["branch", "typer", "own", "item", "value"].map(local);
    let wants_item = |index: usize| {
        let pat = stages[index].inputs.get(usize::from(index > 0));
        pat.filter(|pat| !matches!(pat, Pat::Wild(_)))
    };
    let last_use = (0..stages.len()).rev().find_map(|index| Some((index, wants_item(index)?)));

    let steps = stages.iter().enumerate().map(|(index, stage)| {
        let mut inputs = Vec::new();
        let mut prepare = TokenStream::new();
        if index > 0 {
            inputs.push((&stage.inputs[0], value.clone()));
        }
        match (wants_item(index), last_use) {
            (Some(pat), Some((last, cause))) if index < last => {
                let (copy, span) = (local("copy"), blame(cause.span()));
                let item = blamed(&item, span);
                prepare = quote_spanned!(span=> let #copy = ::core::clone::Clone::clone(&#item););
                inputs.push((pat, copy));
            }
            (Some(pat), _) => inputs.push((pat, item.clone())),
            (None, _) => {}
        }
        let run = run(stage, &typer, &own, &inputs);
        if index + 1 < stages.len() { quote!(#prepare let #value = #run?;) } else { run }
    });
    let span = blame(stages[0].span);
    quote_spanned! {span=>
        |#branch| async {
            let #typer = #branch.typer();
            let (mut #own, #item) = #branch.split();
            #(#steps)*
        }
    }
}

/// One stage, in an async block of its own so that `return` and `?` leave only the stage.
fn run(stage: &Stage, typer: &Ident, own: &Ident, inputs: &[(&Pat, Ident)]) -> TokenStream {
    let Stage { context, context_ty, output, body, .. } = stage;
    let span = blame(stage.span);
    let value = blamed(&local("value"), span);
    let mut body = body.clone();
    exits::convert(&mut body, quote!(#typer.catcher()));
    let declared = output.as_ref().map(syntax::returns);
    let returns = quote_spanned! {span=>
        if let ::core::option::Option::Some(#value) = #typer.result() {
            return #value;
        }
        #declared
    };
    let context = syntax::bind_context(context, context_ty.as_ref(), quote!(&mut #own));
    let inputs = inputs.iter().map(|(pat, value)| {
        let value = blamed(value, pat.span());
        quote!(let #pat = #value;)
    });
    quote_spanned!(span=> #typer.stage(async { #returns #context #(#inputs)* #(#body)* }).await)
}
