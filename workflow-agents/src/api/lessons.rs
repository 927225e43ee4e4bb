//! Learns what a model takes from what it refuses. Its name would not tell: a deployment or a
//! gateway may give it any, and new models come out all the time.
//!
//! A call changes its own request until that is answered. Only then do other calls learn from it,
//! so a wrong guess about one refusal harms nobody else.

use super::{
    fault::Fault,
    protocol::{Query, Thinking},
    size::Size,
    thread::Thread,
};
use crate::Protocol;
use parking_lot::Mutex;
use regex::Regex;
use std::sync::LazyLock;
use workflow_runtime::{Agent, Effort};

/// An output limit is not lowered below this. The prompt is then what does not fit.
const FEWEST_TOKENS: u32 = 256;

/// Words with which servers turn down an output limit.
const LIMIT_WORDS: &[&str] = &[
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "maxoutputtokens",
    "max_new_tokens",
    "output tokens",
    "in the completion",
    "for the completion",
    "in the output",
];

/// Finds the limit in such a message.
static BOUND: LazyLock<Regex> = LazyLock::new(|| {
    let before =
        r"context length (?:is|of)|max_model_len[a-z_=]*|at most|equal to|<=|\d >|\[1,|\) to";
    Regex::new(&format!(r"(?:{before}) ?[`(]?(\d+)")).expect("the pattern is valid")
});

/// How the requests to a model must differ from the usual.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Lessons {
    /// Optional fields to leave out.
    pub refused: Vec<String>,
    /// How many of the ways to ask for the agent's effort are refused.
    efforts: usize,
    /// The highest output limit.
    output: Option<u32>,
    /// The most input and output together.
    context: Option<u32>,
    /// Whether it reasons unasked, so long that it needs the limit of a model with an effort.
    pub reasons: bool,
    /// Whether a person has been told that it reports no usage.
    pub is_uncounted: bool,
}

/// What one call has changed, on top of what was known.
pub(super) struct Trial {
    pub lessons: Lessons,
    /// A lower output limit for this prompt alone.
    ceiling: Option<u32>,
    /// Whether the input is more than was guessed.
    pub is_long: bool,
    /// A line for each lesson.
    pub news: Vec<String>,
}

/// A refusal may be of one value, or of a temperature along with an effort. So lessons are kept
/// apart by those two.
#[derive(Default)]
pub(super) struct Learnt(Mutex<Vec<(Sampling, Lessons)>>);

type Sampling = (Option<Effort>, Option<u64>);

fn sampling(agent: &Agent) -> Sampling {
    (agent.effort, agent.temperature.map(f64::to_bits))
}

impl Learnt {
    pub fn begin(&self, agent: &Agent) -> Trial {
        let all = self.0.lock();
        let known = all.iter().find(|(of, _)| *of == sampling(agent));
        let lessons = known.map(|(_, lessons)| lessons.clone()).unwrap_or_default();
        Trial { lessons, ceiling: None, is_long: false, news: Vec::new() }
    }

    /// Keeps the lessons of a request that was answered. Gives those lines that are news.
    pub fn keep(&self, agent: &Agent, trial: Trial) -> Vec<String> {
        if trial.news.is_empty() {
            return Vec::new();
        }
        let (mut all, learnt) = (self.0.lock(), (sampling(agent), trial.lessons));
        if all.contains(&learnt) {
            return Vec::new();
        }
        all.retain(|(of, _)| *of != learnt.0);
        all.push(learnt);
        trial.news
    }
}

impl Trial {
    /// The best way left to ask for an effort: by its level, by a lower one down to `high`, or by a
    /// budget where the protocol has one.
    pub fn thinking(&self, effort: Effort, protocol: Protocol) -> Option<Thinking> {
        let (levels, budget): (&[_], _) = match effort {
            Effort::Low => (&[Effort::Low], 1_024),
            Effort::Medium => (&[Effort::Medium], 8_000),
            Effort::High => (&[Effort::High], 24_000),
            Effort::XHigh => (&[Effort::XHigh, Effort::High], 24_000),
            Effort::Max => (&[Effort::Max, Effort::XHigh, Effort::High], 24_000),
        };
        let has_budget = !matches!(protocol, Protocol::Responses | Protocol::ChatCompletions);
        let levels = levels.iter().copied().map(Thinking::Level);
        levels.chain(has_budget.then_some(Thinking::Budget(budget))).nth(self.lessons.efforts)
    }

    /// The highest output limit that the model should take with this input.
    pub fn most_output(&self, input: Size) -> u32 {
        let input = input.generous().try_into().unwrap_or(u32::MAX);
        // The guess of the input is high, so a long prompt may well leave some room.
        let room = self.lessons.context.map(|all| all.saturating_sub(input).max(all / 8));
        [self.lessons.output, room, self.ceiling].into_iter().flatten().min().unwrap_or(u32::MAX)
    }

    /// Changes what the refusal is about. Says whether there was anything to change.
    pub fn adapt(
        &mut self,
        fault: &Fault,
        sent: &Query<'_>,
        thread: &Thread<'_>,
        protocol: Protocol,
        input: Size,
    ) -> bool {
        let change = if let Some(field) = self.refused_field(fault, sent, thread, protocol) {
            let change = match field.as_str() {
                "max_tokens" => "`max_completion_tokens` is sent for `max_tokens`".into(),
                _ => format!("`{field}` is left out"),
            };
            self.lessons.refused.push(field);
            change
        } else if sent.thinking.is_some() && fault.mentions(&["effort", "think", "reasoning"]) {
            self.lessons.efforts += 1;
            "the effort is asked for in a plainer way, or not at all".into()
        } else if fault.mentions(LIMIT_WORDS) && sent.max_tokens > FEWEST_TOKENS {
            self.lower_limit(fault, sent.max_tokens, input);
            "the output limit is lowered".into()
        } else {
            // Ollama's context is ours to choose.
            let overflows = protocol == Protocol::Ollama && fault.mentions(&["context"]);
            return overflows && !std::mem::replace(&mut self.is_long, true);
        };
        self.news.push(format!("{change} from now on, after {}", fault.message));
        true
    }

    fn refused_field(
        &self,
        fault: &Fault,
        sent: &Query<'_>,
        thread: &Thread<'_>,
        protocol: Protocol,
    ) -> Option<String> {
        let mut fields = Vec::new();
        if sent.temperature.is_some() && fault.mentions(&["temperature"]) {
            fields.push("temperature");
        }
        if protocol == Protocol::Responses && fault.mentions(&["encrypted"]) {
            fields.push("encrypted_content");
        }
        if protocol == Protocol::ChatCompletions {
            if fault.mentions(&["stream_options"]) {
                fields.push("stream_options");
            }
            if fault.mentions(&["max_completion_tokens"]) && fault.mentions(&["instead"]) {
                fields.push("max_tokens");
            }
            // Some servers refuse a field that they have written themselves.
            for round in thread.rounds().filter(|it| it.written.protocol == protocol) {
                let names = round.written.items.iter().filter_map(|it| it.as_object()).flatten();
                fields.extend(names.map(|(name, _)| name.as_str()).filter(|name| {
                    !["role", "content", "tool_calls"].contains(name) && fault.names(name)
                }));
            }
        }
        let is_new = |field: &&str| !self.lessons.refused.iter().any(|known| known == field);
        fields.into_iter().find(is_new).map(str::to_owned)
    }

    fn lower_limit(&mut self, fault: &Fault, sent: u32, input: Size) {
        let named = BOUND.captures(&fault.message).and_then(|found| found[1].parse::<u32>().ok());
        let named = named.filter(|&tokens| tokens >= FEWEST_TOKENS);
        if fault.mentions(&["context", "max_model_len", "`inputs`"]) {
            self.lessons.context = named.or(self.lessons.context);
        } else {
            let named = named.map(|tokens| tokens - u32::from(fault.mentions(&["exclusive"])));
            self.lessons.output = named.filter(|&tokens| tokens < sent).or(Some(sent / 2));
        }
        if self.most_output(input) >= sent {
            self.ceiling = Some(sent / 2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::fault::Cause;

    #[test]
    fn the_limit_is_read_from_each_servers_words() {
        for (said, limit) in [
            (
                "max_tokens: 16000 > 8192, which is the maximum allowed number of output tokens",
                8192,
            ),
            (
                "max_tokens is too large: 16000. This model supports at most 4096 completion tokens",
                4096,
            ),
            ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
            ("`max_tokens` must be less than or equal to `8192`", 8192),
            (
                "maxOutputTokens: the supported range is from 1 (inclusive) to 8193 (exclusive)",
                8192,
            ),
            (
                "This model's maximum context length is 8192 tokens. However, you requested 16000 output tokens",
                7192,
            ),
            ("max_tokens=16000 cannot be greater than max_model_len=max_total_tokens=8192", 7192),
            (
                "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 900 `inputs` tokens",
                3096,
            ),
            ("input length and `max_tokens` exceed context limit: 190000 + 16000 > 200000", 8000),
            ("max_tokens is too large", 8000),
        ] {
            let input = Size { likely: 1000, most: Some(1000), has_audio: false };
            let mut trial = Learnt::default().begin(&Agent::new("a"));
            let fault = Fault::of_response(400, said, &Default::default());
            assert!(fault.cause == Cause::Rejected && fault.mentions(LIMIT_WORDS), "{said}");
            trial.lower_limit(&fault, 16_000, input);
            assert_eq!(trial.most_output(input), limit, "{said}");
        }
    }
}
