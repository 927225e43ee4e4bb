//! A conversation and a schema in, text out. It blocks, and knows nothing of workflows.

use super::{
    network::{CONTEXT, Memory, Network},
    vocabulary::{END, Vocabulary},
};
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use std::{collections::VecDeque, path::Path};

/// Prompts are read in pieces of this many tokens, so that a long one can be cancelled.
const PIECE: usize = 64;
/// How many system prompts stay read. Each takes 80 kB a token.
const REMEMBERED: usize = 4;

pub struct Prompt {
    pub system: String,
    /// Turns of the user and the assistant, alternating. The user has the first and the last.
    pub turns: Vec<String>,
    pub schema: Option<Value>,
    pub max_tokens: usize,
    pub temperature: f32,
}

impl Prompt {
    /// A bound that needs no tokenizer: a token has at least a byte, and a turn adds a few more.
    pub fn most_tokens(&self) -> usize {
        let turns = self.turns.iter().map(String::as_str).chain([&*self.system, ""]);
        let input: usize = turns.map(|text| text.len() + 16).sum();
        input.saturating_add(self.max_tokens).min(CONTEXT)
    }
}

pub struct Answer {
    pub text: String,
    /// Whether the model ended its turn before it ran out of tokens.
    pub finished: bool,
}

/// Tokens dealt with since the last report.
pub enum Progress {
    Read(usize),
    Remembered(usize),
    Written(usize),
}

pub struct Engine {
    network: Network,
    vocabulary: Vocabulary,
    /// Recent system prompts, already read: in a fan-out, most of every prompt is the same.
    systems: VecDeque<(Vec<u32>, Memory)>,
}

impl Engine {
    pub fn load(weights: &Path, tokenizer: &Path) -> Result<Self> {
        let cannot_load = |path: &Path| format!("cannot load {}", path.display());
        Ok(Self {
            network: Network::load(weights).with_context(|| cannot_load(weights))?,
            vocabulary: Vocabulary::load(tokenizer).with_context(|| cannot_load(tokenizer))?,
            systems: VecDeque::new(),
        })
    }

    /// Answers `prompt`, and gives up as soon as `report` returns an error.
    pub fn answer(
        &mut self,
        prompt: &Prompt,
        report: impl Fn(Progress) -> Result<()>,
    ) -> Result<Answer> {
        let Self { network, vocabulary, systems } = self;
        let read = |tokens: &[u32], memory: &mut Memory| {
            tokens.chunks(PIECE).try_fold(Vec::new(), |_, piece| {
                report(Progress::Read(piece.len()))?;
                anyhow::Ok(network.read(piece, memory)?)
            })
        };

        let system = vocabulary.turn("system", &prompt.system);
        let turns = prompt.turns.iter().zip(["user", "assistant"].iter().cycle());
        let mut chat: Vec<_> = turns.flat_map(|(text, role)| vocabulary.turn(role, text)).collect();
        chat.extend(vocabulary.open_turn("assistant", ""));
        let length = system.len() + chat.len();
        ensure!(length < CONTEXT, "the prompt has {length} tokens; this model reads {CONTEXT}");
        let limit = prompt.max_tokens.min(CONTEXT - length);
        let mut matcher = prompt.schema.as_ref().map(|s| vocabulary.matcher(s)).transpose()?;

        let mut memory = Memory::default();
        if let Some((_, known)) = systems.iter().find(|(tokens, _)| *tokens == system) {
            memory = known.clone();
            report(Progress::Remembered(system.len()))?;
        } else {
            read(&system, &mut memory)?;
            systems.push_front((system, memory.clone()));
            systems.truncate(REMEMBERED);
        }
        let mut scores = read(&chat, &mut memory)?;

        let mut written = Vec::new();
        loop {
            // What the schema dictates, such as a field's name, needs no choice.
            let mut next = matcher.as_mut().map(|m| m.consume_ff_tokens()).unwrap_or_default();
            if next.is_empty() {
                let allowed = matcher.as_mut().map(|m| m.compute_mask()).transpose()?;
                let allowed = |token| allowed.as_ref().is_none_or(|set| set.is_allowed(token));
                let token = choose(&scores, allowed, prompt.temperature)?;
                matcher.as_mut().map(|m| m.consume_token(token)).transpose()?;
                next.push(token);
            }
            if let Some(error) = matcher.as_ref().and_then(|m| m.get_error()) {
                bail!("cannot follow the schema: {error}");
            }
            let room = limit - written.len();
            let ended = next == [END] || matcher.as_ref().is_some_and(|m| m.is_stopped());
            let finished = ended && next.len() <= room;
            next.truncate(room);
            report(Progress::Written(next.len()))?;
            written.extend(&next);
            if finished || written.len() == limit {
                return Ok(Answer { text: vocabulary.text(&written), finished });
            }
            scores = network.read(&next, &mut memory)?;
        }
    }
}

/// The best token after Gumbel noise is added, which is the same as sampling at `temperature`.
fn choose(scores: &[f32], allowed: impl Fn(u32) -> bool, temperature: f32) -> Result<u32> {
    let noise =
        || if temperature > 0.0 { -temperature * (-fastrand::f32().ln()).ln() } else { 0.0 };
    let candidates = (0..).zip(scores).filter(|(token, _)| allowed(*token));
    let best = candidates.map(|(token, s)| (token, s + noise())).max_by(|a, b| a.1.total_cmp(&b.1));
    Ok(best.context("the schema allows no token here")?.0)
}
