//! What a run may spend, alone or with others.

use super::{ErrorKind, RunError, Spend, Usd};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr, time::SystemTime};

/// Caps on what one run spends over all its attempts. With none set, it may start 1,000 agents.
/// With no cap on agents, it ends when 1,000 calls in a row have failed at no cost.
///
/// ```
/// use workflow_runtime::Budget;
///
/// let budget = Budget::new().usd(2.50).agents(200);
/// assert_eq!(budget.tokens, None);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    /// Agent steps started.
    pub agents: Option<u64>,
    /// Tokens of all classes.
    pub tokens: Option<u64>,
    /// Money.
    pub usd: Option<Usd>,
}

impl Budget {
    /// A budget with no cap set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Caps the agent steps started.
    #[must_use]
    pub fn agents(self, agents: u64) -> Self {
        Self { agents: Some(agents), ..self }
    }

    /// Caps the tokens of all classes.
    #[must_use]
    pub fn tokens(self, tokens: u64) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Caps the money. Models with no price are then refused. `f64::INFINITY` lifts the cap that
    /// a resumed run had.
    #[must_use]
    pub fn usd(self, dollars: f64) -> Self {
        Self { usd: Some(Usd::new(dollars)), ..self }
    }

    /// What is left of each cap.
    pub(crate) fn less(self, spent: Spend) -> Self {
        Self {
            agents: self.agents.map(|cap| cap.saturating_sub(spent.agents)),
            tokens: self.tokens.map(|cap| cap.saturating_sub(spent.tokens)),
            usd: self.usd.map(|cap| cap - spent.usd),
        }
    }

    /// The lower of each two caps.
    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            agents: self.agents.into_iter().chain(other.agents).min(),
            tokens: self.tokens.into_iter().chain(other.tokens).min(),
            usd: self.usd.into_iter().chain(other.usd).min(),
        }
    }

    /// Cap by cap, so that raising one does not lift the others. Infinite dollars are no cap.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            agents: self.agents.or(other.agents),
            tokens: self.tokens.or(other.tokens),
            usd: self.usd.or(other.usd).filter(|usd| *usd != Usd::new(f64::INFINITY)),
        }
    }
}

/// Caps that runs share; see [`Runner::budget`](crate::Runner::budget).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct SharedBudget {
    /// What [`charge_to`](crate::Launch::charge_to) calls it.
    pub name: String,
    /// What all its runs together may spend in one period.
    pub caps: Budget,
    /// How often it starts afresh.
    pub per: Period,
    /// When it next does.
    pub renews: Option<SystemTime>,
    /// What has been spent in this period, with the reservations of calls that were cut off.
    pub spent: Spend,
    /// What is set aside for the calls in flight.
    pub reserved: Spend,
}

/// How often a [`SharedBudget`] starts afresh. Periods follow the calendar in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    /// On the hour.
    Hour,
    /// At midnight.
    Day,
    /// As Monday begins.
    Week,
    /// As the first of the month begins.
    Month,
    /// It never does.
    #[default]
    Lifetime,
}

impl Period {
    const NAMES: [(Self, &str); 5] = [
        (Self::Hour, "hour"),
        (Self::Day, "day"),
        (Self::Week, "week"),
        (Self::Month, "month"),
        (Self::Lifetime, "lifetime"),
    ];

    /// The end of the one that `now` is in. Both are in microseconds since 1970.
    pub(crate) fn end(self, now: u64) -> Option<u64> {
        const HOUR: u64 = 3_600_000_000;
        let today = now / (24 * HOUR);
        let day = match self {
            Self::Lifetime => return None,
            Self::Hour => return Some((now / HOUR + 1) * HOUR),
            Self::Day => today + 1,
            // 1970 began on a Thursday.
            Self::Week => today + 7 - (today + 3) % 7,
            Self::Month => {
                let is_leap =
                    |year: u32| year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 });
                let months = |year| {
                    [31, 28 + u64::from(is_leap(year)), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
                };
                let mut ends = (1970..).flat_map(months).scan(0, |end, days| {
                    *end += days;
                    Some(*end)
                });
                ends.find(|end| *end > today)?
            }
        };
        Some(day * 24 * HOUR)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Period {
    type Err = RunError;

    fn from_str(name: &str) -> Result<Self, RunError> {
        Self::NAMES.iter().find(|it| it.1 == name).map(|it| it.0).ok_or_else(|| {
            let known = Self::NAMES.map(|it| it.1).join(", ");
            RunError::new(ErrorKind::Invalid, format_args!("{name:?} is not one of {known}"))
        })
    }
}

/// What one [`Executor::execute`](crate::Executor::execute) can cost. A budget reserves the bounds before the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    /// Whether the executor will report the call's cost. Under a dollar cap it must.
    pub priced: bool,
    /// The most tokens that the call can use, if there is a bound.
    pub max_tokens: Option<u64>,
    /// The most that the call can cost, if there is a bound.
    pub max_usd: Option<Usd>,
}

#[cfg(test)]
mod tests {
    use super::Period::*;

    #[test]
    fn periods_end_as_the_calendar_says() {
        // From Monday 2028-02-28 at 12:30, and from the last second of 2100-02-28.
        for (period, now, end) in [
            (Hour, 1_835_353_800, 1_835_355_600),
            (Day, 1_835_353_800, 1_835_395_200),
            (Week, 1_835_353_800, 1_835_913_600),
            (Month, 1_835_353_800, 1_835_481_600),
            (Month, 1_835_481_600, 1_838_160_000),
            (Month, 4_107_542_399, 4_107_542_400),
        ] {
            assert_eq!(period.end(now * 1_000_000), Some(end * 1_000_000), "{period}");
        }
        assert_eq!(Lifetime.end(0), None);
    }
}
