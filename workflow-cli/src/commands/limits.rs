//! The limits that a run is given.

use serde::Deserialize;
use std::num::NonZeroUsize;
use workflow_runtime::{Budget, Usd};

/// Options of the launching commands, and the `[run]` table of `workflow.toml`.
#[derive(Clone, Copy, Default, Deserialize, clap::Args)]
#[serde(deny_unknown_fields, expecting = "a table of limits")]
#[command(next_help_heading = "Limits, which a resume keeps")]
pub(crate) struct Limits {
    /// The most agent calls in flight [default: 16]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<NonZeroUsize>,
    /// The most dollars that the run may spend, or `none` to lift the cap
    #[arg(long, value_name = "X|none", value_parser = Dollars::parse)]
    max_usd: Option<Dollars>,
    /// The most tokens that the run may use
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// The most agent calls that the run may start [default: 1000, if nothing else is capped]
    #[arg(long, value_name = "N")]
    max_agents: Option<u64>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(super) struct Dollars(pub Usd);

impl Limits {
    pub(super) fn or(self, other: Self) -> Self {
        Self {
            concurrency: self.concurrency.or(other.concurrency),
            max_usd: self.max_usd.or(other.max_usd),
            max_tokens: self.max_tokens.or(other.max_tokens),
            max_agents: self.max_agents.or(other.max_agents),
        }
    }

    /// As options of a command.
    #[cfg(feature = "mcp")]
    pub(super) fn options(self) -> impl Iterator<Item = String> {
        let Budget { agents, tokens, usd } = self.budget();
        let options = [
            self.concurrency.map(|calls| format!("--concurrency={calls}")),
            agents.map(|agents| format!("--max-agents={agents}")),
            tokens.map(|tokens| format!("--max-tokens={tokens}")),
            usd.map(|usd| format!("--max-usd={}", usd.dollars())),
        ];
        options.into_iter().flatten()
    }

    pub fn budget(self) -> Budget {
        Budget {
            agents: self.max_agents,
            tokens: self.max_tokens,
            usd: self.max_usd.map(|it| it.0),
        }
    }
}

impl Dollars {
    const EXPECTED: &str = "write an amount of dollars, such as 2.50";

    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "none" => Ok(Self(Usd::new(f64::INFINITY))),
            _ => Self::amount(text),
        }
    }

    pub fn amount(text: &str) -> Result<Self, &'static str> {
        text.parse::<f64>().map_err(|_| Self::EXPECTED)?.try_into()
    }
}

impl TryFrom<f64> for Dollars {
    type Error = &'static str;

    fn try_from(dollars: f64) -> Result<Self, Self::Error> {
        let valid = dollars.is_finite() && dollars >= 0.0;
        valid.then(|| Self(Usd::new(dollars))).ok_or(Self::EXPECTED)
    }
}
