//! `budget`: the budgets that runs share.

use super::{Format, limits::Dollars};
use crate::exit::Outcome;
use crate::output;
use crate::session::{IfMissing, Session};
use crate::text::{line, number, table};
use workflow_runtime::{Budget, ErrorKind, Period, SharedBudget};

#[derive(clap::Args)]
pub(crate) struct Budgets {
    /// Only this one. With a cap, it is made or changed
    name: Option<String>,
    /// The most dollars that its runs may spend in one period, or `none` to lift the cap
    #[arg(long, value_name = "X|none", value_parser = Dollars::parse, requires = "name")]
    max_usd: Option<Dollars>,
    /// The most tokens that they may use
    #[arg(long, value_name = "N", requires = "name")]
    max_tokens: Option<u64>,
    /// The most agent calls that they may start
    #[arg(long, value_name = "N", requires = "name")]
    max_agents: Option<u64>,
    /// How often it starts afresh, in UTC: hour, day, week or month [default: lifetime]
    #[arg(long, value_name = "PERIOD", requires = "name")]
    per: Option<Period>,
    #[command(flatten)]
    format: Format,
}

impl Budgets {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let usd = self.max_usd.map(|it| it.0);
        let caps = Budget { agents: self.max_agents, tokens: self.max_tokens, usd };
        if caps != Budget::new() {
            session.store(IfMissing::Create)?;
        }
        if let Some(name) = self.name {
            let change = session.reader()?.budget(name).caps(caps);
            let budget = self.per.into_iter().fold(change, |it, per| it.per(per)).await?;
            return self.format.print(&budget, || rows(std::slice::from_ref(&budget)));
        }
        let all = match session.reader() {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            reader => reader?.budgets().await?,
        };
        if all.is_empty() && !self.format.json {
            output::note("There are no shared budgets.");
        }
        self.format.print(&all, || rows(&all))
    }
}

fn rows(budgets: &[SharedBudget]) -> String {
    let head = ["NAME", "COST", "TOKENS", "AGENTS", "RESERVED", "PER", "RENEWS"].map(String::from);
    let of = |used: String, cap: Option<String>| {
        cap.map_or(used.clone(), |it| format!("{used} of {it}"))
    };
    let rows =
        budgets.iter().map(|SharedBudget { name, caps, per, renews, spent, reserved, .. }| {
            [
                line(name, 256),
                of(spent.usd.to_string(), caps.usd.map(|it| it.to_string())),
                of(number(spent.tokens), caps.tokens.map(number)),
                of(number(spent.agents), caps.agents.map(number)),
                reserved.usd.to_string(),
                per.to_string(),
                renews
                    .map(|at| humantime::format_rfc3339_seconds(at).to_string())
                    .unwrap_or_default(),
            ]
        });
    table(&Vec::from_iter((!budgets.is_empty()).then_some(head).into_iter().chain(rows)))
}
