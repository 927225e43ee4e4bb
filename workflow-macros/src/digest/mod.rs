//! The hash of a function's parameters, result type and body.
//!
//! Records hold it, so it must stay the same across releases and compilers, and under anything that
//! rustfmt or a comment does. It must change whenever the meaning might.

mod canonical;

use crate::syntax::is_mark;
use proc_macro2::{Delimiter, Literal, Spacing, TokenStream, TokenTree};
use quote::quote;
use syn::{Signature, Stmt, visit_mut::VisitMut};

pub fn of(sig: &Signature, body: &[Stmt]) -> Literal {
    let (mut sig, mut body) = (sig.clone(), crate::syntax::block(body.iter().cloned()));
    canonical::Canonical.visit_signature_mut(&mut sig);
    canonical::Canonical.visit_expr_mut(&mut body);
    // Swapping two parameters, or parsing into another type, changes the work as the body does.
    let Signature { inputs, output, .. } = &sig;
    let digest = hash(quote!((#inputs) #output #body), Commas::Loose);
    format!("{digest:#034x}_u128").parse().unwrap_or_else(|_| Literal::u128_suffixed(digest))
}

#[derive(Clone, Copy, PartialEq)]
enum Commas {
    /// One that ends a list is layout.
    Loose,
    /// In tokens that did not parse, any may carry meaning.
    Exact,
}

fn hash(tokens: TokenStream, commas: Commas) -> u128 {
    let mut hasher = Fnv(0x6c62_272e_07bb_0142_62b8_2175_6295_c58d);
    hasher.tokens(tokens, commas);
    hasher.0
}

/// FNV-1a, 128 bits.
struct Fnv(u128);

impl Fnv {
    fn word(&mut self, kind: u8, text: &str) {
        // No UTF-8 text has the byte that ends a word.
        for byte in [kind].into_iter().chain(text.bytes()).chain([0xff]) {
            self.0 = (self.0 ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b);
        }
    }

    fn tokens(&mut self, tokens: TokenStream, commas: Commas) {
        let mut tokens = tokens.into_iter().peekable();
        while let Some(token) = tokens.next() {
            match token {
                TokenTree::Group(group) => {
                    let open = match group.delimiter() {
                        Delimiter::Parenthesis | Delimiter::None => "(",
                        Delimiter::Bracket => "[",
                        Delimiter::Brace => "{",
                    };
                    self.word(b'g', open);
                    self.tokens(group.stream(), commas);
                    self.word(b'g', "");
                }
                TokenTree::Ident(ident) => self.word(b'i', &ident.to_string()),
                TokenTree::Literal(literal) => match syn::Lit::new(literal.clone()) {
                    // Its value, since a continued line may be indented any way.
                    syn::Lit::Str(text) => self.word(b's', &text.value()),
                    _ => self.word(b'l', &literal.to_string()),
                },
                TokenTree::Punct(punct) => {
                    let (mark, next) = (punct.as_char(), tokens.peek());
                    if mark == ','
                        && commas == Commas::Loose
                        && next.is_none_or(|next| is_mark(next, '>'))
                    {
                        continue;
                    }
                    // Only in `a && b` and `a || b` would a space give other valid code.
                    let doubled = matches!(mark, '&' | '|')
                        && punct.spacing() == Spacing::Joint
                        && next.is_some_and(|next| is_mark(next, mark));
                    self.word(if doubled { b'd' } else { b'p' }, mark.encode_utf8(&mut [0; 4]));
                }
            }
        }
    }
}
