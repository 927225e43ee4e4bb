//! Reads the `select!` of tokio and of futures, which share a syntax.

use syn::parse::ParseStream;
use syn::{Expr, Macro, Pat, Token};

pub const MESSAGE: &str = "`select!` cannot race a step, because a resumed run could pick another winner; write `race!(ctx, async |ctx| .., async |ctx| ..)`, or to limit a step's time, `.timeout(..)` on the step";

/// The futures that the macro races, if it is such a `select!`. Its handlers run after the race, so
/// they are left out.
pub fn futures(mac: &Macro) -> Option<Vec<Expr>> {
    let is_select = matches!(&*crate::syntax::last_name(&mac.path), "select" | "select_biased");
    is_select.then(|| mac.parse_body_with(branches).ok())?
}

fn branches(input: ParseStream) -> syn::Result<Vec<Expr>> {
    // `biased;`
    if input.peek2(Token![;]) {
        input.parse::<syn::Ident>()?;
        input.parse::<Token![;]>()?;
    }
    let mut futures = Vec::new();
    while !input.is_empty() {
        if input.peek2(Token![=>]) {
            // `else`, `default` or `complete`
            input.parse::<proc_macro2::TokenTree>()?;
        } else {
            Pat::parse_multi_with_leading_vert(input)?;
            input.parse::<Token![=]>()?;
            futures.push(input.parse()?);
            if input.parse::<Option<Token![,]>>()?.is_some() {
                input.parse::<Token![if]>()?;
                input.parse::<Expr>()?;
            }
        }
        input.parse::<Token![=>]>()?;
        // As in a `match`, a block ends the handler even if `(` comes next.
        Expr::parse_with_earlier_boundary_rule(input)?;
        input.parse::<Option<Token![,]>>()?;
    }
    Ok(futures)
}

#[cfg(test)]
mod tests {
    use quote::ToTokens;

    fn futures(text: &str) -> Option<Vec<String>> {
        let futures = super::futures(&syn::parse_str(text).unwrap())?;
        Some(futures.iter().map(|future| future.to_token_stream().to_string()).collect())
    }

    #[test]
    fn finds_the_futures_and_not_the_handlers() {
        let tokio =
            "tokio::select! { biased; Ok(1 | 2) = a, if x == y => {} () = b => n = c, else => d }";
        assert_eq!(futures(tokio).unwrap(), ["a", "b"]);
        assert_eq!(futures("select_biased! { _ = a => b, complete => c, }").unwrap(), ["a"]);
        assert_eq!(futures("select!(name from users)"), None);
    }
}
