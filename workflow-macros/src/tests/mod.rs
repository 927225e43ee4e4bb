//! Tests of the tokens that the macros emit. `ui-tests` compiles and runs them.

mod digests;
mod keys;
mod snapshots;

use proc_macro2::TokenStream;

fn tokens(source: &str) -> TokenStream {
    source.parse().unwrap()
}
