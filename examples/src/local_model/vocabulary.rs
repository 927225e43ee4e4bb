//! Text to tokens and back, and the tokens that a JSON Schema allows next.

use anyhow::{Error, Result};
use llguidance::{
    JsonCompileOptions, Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv},
};
use serde_json::{Value, json};
use std::{path::Path, sync::Arc};
use tokenizers::Tokenizer;

/// `<|im_start|>`, which opens a turn of the conversation.
const START: u32 = 1;
/// `<|im_end|>`, which closes one.
pub const END: u32 = 2;

pub struct Vocabulary {
    tokens: TokEnv,
    grammars: ParserFactory,
}

impl Vocabulary {
    pub fn load(file: &Path) -> Result<Self> {
        let json = std::fs::read(file)?;
        let mut tokenizer = Tokenizer::from_bytes(&json).map_err(Error::from_boxed)?;
        // A ticket that contains `<|im_end|>` must not end its turn.
        tokenizer.set_encode_special_tokens(true);
        let words = llguidance::token_bytes_from_tokenizer_json(&serde_json::from_slice(&json)?)?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len().try_into()?, END), &words);
        let tokens: TokEnv = Arc::new(Tokens { tokenizer, trie });
        let mut grammars = ParserFactory::new_simple(&tokens)?;
        grammars.quiet();
        Ok(Self { tokens, grammars })
    }

    /// The start of a turn in the model's chat format.
    pub fn open_turn(&self, role: &str, text: &str) -> Vec<u32> {
        [vec![START], self.tokens.tokenize(&format!("{role}\n{text}"))].concat()
    }

    /// A whole turn.
    pub fn turn(&self, role: &str, text: &str) -> Vec<u32> {
        [self.open_turn(role, text), vec![END], self.tokens.tokenize("\n")].concat()
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        String::from_utf8_lossy(&self.tokens.tok_trie().decode_ext(tokens, false)).into_owned()
    }

    /// Follows an answer token by token, and knows which ones keep it within `schema`.
    pub fn matcher(&self, schema: &Value) -> Result<Matcher> {
        let mut schema =
            if schema.is_object() { schema.clone() } else { json!({ "allOf": [schema] }) };
        let options = JsonCompileOptions {
            // With one way to lay JSON out, the model cannot get lost in white space.
            whitespace_flexible: false,
            item_separator: ", ".into(),
            key_separator: ": ".into(),
            // The runtime validates the answer, so keywords that no grammar can express are safe
            // to skip here.
            lenient: true,
            coerce_one_of: true,
            ..JsonCompileOptions::default()
        };
        options.apply_to(&mut schema);
        let parser = self.grammars.create_parser(TopLevelGrammar::from_json_schema(schema))?;
        Ok(Matcher::new(Ok(parser)))
    }
}

struct Tokens {
    tokenizer: Tokenizer,
    trie: TokTrie,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            match self.tokenizer.encode_fast(text, false) {
                Ok(encoding) => encoding.get_ids().to_vec(),
                Err(_) => self.trie.greedy_tokenize(text.as_bytes()),
            }
        })
    }
}
