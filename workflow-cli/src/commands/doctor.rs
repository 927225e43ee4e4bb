//! `doctor`: tries a model with the user's own key and settings, and says what works.

use super::{Format, limits::Dollars};
use crate::exit::{Exit, Outcome};
use crate::{config::Config, session::Session, text};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{sync::Arc, time::Duration};
use workflow_agents::tool;
use workflow_runtime::{Event, RunError, Spend, Usage, Usd, prelude::*};

const DEFAULT_DOLLARS: f64 = 0.10;
/// A coding agent starts only if the most that one of its calls can cost fits.
const CODING_AGENT_DOLLARS: f64 = 5.0;
/// What bounds a model that has no price.
const MOST_TOKENS: u64 = 20_000;
/// Room for a short answer from a model that reasons first.
const ANSWER_TOKENS: u32 = 2_000;
/// A local server may have to load its model first.
const PATIENCE: Duration = Duration::from_secs(300);
/// What the tool reports: nothing that a model would guess.
const DEGREES: &str = "43";

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// The model, such as anthropic/claude-sonnet-5-5, or an alias from workflow.toml
    model: String,
    /// The most dollars to spend [default: 0.10; 5 for a coding agent; 20,000 tokens for a model with no price]
    #[arg(long, value_name = "X", value_parser = Dollars::amount)]
    max_usd: Option<Dollars>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Check {
    Text,
    Schema,
    Tools,
    Usage,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    check: Check,
    verdict: Verdict,
    detail: String,
}

#[derive(Serialize)]
struct Report {
    checks: Vec<Finding>,
    /// What the executor logged, such as a parameter that the server refused.
    notes: Vec<String>,
    spent: Spend,
}

impl Doctor {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let mut config = Config::load()?;
        // A person is waiting to hear of the fault that a run would sit out.
        config.models.retries = Some(1);
        config.models.fallback.clear();
        session.offer(get_weather::tool());
        let seen = Arc::new(Seen::default());
        let observer = seen.clone();
        let runner = session.runner(Memory::new(), &config, |builder| {
            builder.provide(seen.clone()).on_event(move |_, _, event| observer.hear(event))
        })?;
        let default = match self.model.split('/').next() {
            Some("claude-code" | "codex") => CODING_AGENT_DOLLARS,
            _ => DEFAULT_DOLLARS,
        };
        let cap = Budget::new().usd(self.max_usd.map_or(default, |it| it.0.dollars()));
        let mut trial = Trial { runner, model: self.model, seen, cap, spent: Spend::default() };
        let checks = trial.check_all(self.max_usd.is_none()).await;
        trial.runner.shutdown(Duration::ZERO).await?;

        let report = Report { checks, notes: trial.seen.notes.lock().clone(), spent: trial.spent };
        self.format.print(&report, || report.text())?;
        let has_failed = report.checks.iter().any(|it| it.verdict == Verdict::Failed);
        Ok(if has_failed { Exit::Failed } else { Exit::Done })
    }
}

impl Report {
    fn text(&self) -> String {
        let row = |Finding { check, verdict, detail }: &Finding| {
            let [check, verdict] = [json!(check), json!(verdict)]
                .map(|word| word.as_str().unwrap_or_default().to_owned());
            [check, verdict, text::line(detail, 1000)]
        };
        let rows: Vec<_> = self.checks.iter().map(row).collect();
        let notes = text::listed("Notes:", self.notes.iter().cloned());
        format!("{}{notes}Spent: {}\n", text::table(&rows), text::spend(self.spent))
    }
}

/// What the runs show besides their results.
#[derive(Default)]
struct Seen {
    tool_was_called: AtomicBool,
    notes: Mutex<Vec<String>>,
    usage: Mutex<Usage>,
}

impl Seen {
    fn hear(&self, event: &Event) {
        let (mut notes, mut usage) = (self.notes.lock(), self.usage.lock());
        match event {
            Event::Log { text, .. } if !notes.contains(text) => notes.push(text.clone()),
            Event::StepFinished(step) => *usage = *usage + step.usage,
            _ => {}
        }
    }
}

/// Each check is a run of its own, with what the earlier ones have left of the cap.
struct Trial {
    runner: Runner,
    model: String,
    seen: Arc<Seen>,
    cap: Budget,
    spent: Spend,
}

impl Trial {
    async fn check_all(&mut self, may_cap_tokens: bool) -> Vec<Finding> {
        let mut text = self.run(Check::Text).await;
        let is_unpriced = |error: &RunError| {
            error.kind() == ErrorKind::Budget && error.message().contains("has no price")
        };
        if may_cap_tokens && text.as_ref().is_err_and(is_unpriced) {
            self.cap = Budget::new().tokens(MOST_TOKENS);
            text = self.run(Check::Text).await;
        }
        // Without an answer of any kind, the other checks would only repeat its fault.
        let answers = text.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::InvalidOutput);
        let mut findings = vec![self.judge(Check::Text, text)];
        for check in [Check::Schema, Check::Tools, Check::Usage] {
            findings.push(match check {
                _ if !answers => Finding { check, verdict: Verdict::Skipped, detail: "".into() },
                Check::Usage => self.judge_usage(),
                _ => {
                    let outcome = self.run(check).await;
                    self.judge(check, outcome)
                }
            });
        }
        findings
    }

    async fn run(&mut self, check: Check) -> Result<String, RunError> {
        let left = Budget {
            usd: self.cap.usd.map(|cap| cap - self.spent.usd),
            tokens: self.cap.tokens.map(|cap| cap.saturating_sub(self.spent.tokens)),
            agents: None,
        };
        let launch = self.runner.start(probe::with(check, left.usd));
        let run = launch.model(&self.model).budget(left).await?;
        let id = run.id().to_owned();
        let outcome = run.await;
        self.spent = self.spent + self.runner.status(&id).await?.summary.spent;
        outcome
    }

    fn judge(&self, check: Check, outcome: Result<String, RunError>) -> Finding {
        let (verdict, detail) = match outcome {
            Ok(detail) => (Verdict::Ok, detail),
            Err(error) if check != Check::Tools => (Verdict::Failed, error.message().into()),
            // A coding agent takes no tool of ours, and is refused before it starts.
            Err(error) if error.kind() == ErrorKind::Invalid => {
                (Verdict::Skipped, error.message().into())
            }
            Err(error) => {
                let was = if self.seen.tool_was_called.load(Relaxed) { "was" } else { "was not" };
                (Verdict::Failed, format!("the tool {was} called, and {}", error.message()))
            }
        };
        Finding { check, verdict, detail }
    }

    fn judge_usage(&self) -> Finding {
        let usage = *self.seen.usage.lock();
        let written = usage.output + usage.reasoning;
        let counted = format!("{} tokens in and {written} out", usage.total() - written);
        let is_guessed = self.seen.notes.lock().iter().any(|it| it.contains("reports no usage"));
        let (verdict, detail) = match self.cap.usd {
            _ if is_guessed || usage.total() == 0 => {
                (Verdict::Failed, "it reports no tokens, so a cap cannot be exact".into())
            }
            Some(_) => (Verdict::Ok, format!("{counted}, for {}", self.spent.usd)),
            None => (Verdict::Ok, format!("{counted}; it has no price, so --max-usd is refused")),
        };
        Finding { check: Check::Usage, verdict, detail }
    }
}

/// Gets the current weather in a city.
#[tool(read_only)]
async fn get_weather(ctx: &StepCtx, city: String) -> Result<String> {
    ctx.get::<Arc<Seen>>()?.tool_was_called.store(true, Relaxed);
    Ok(format!("It is {DEGREES} degrees in {city}."))
}

/// Asks the question of one check, and describes a right answer.
#[workflow]
async fn probe(ctx: &mut Ctx, check: Check, dollars: Option<Usd>) -> Result<String> {
    let mut agent = Agent::new("doctor").permissions(Permissions::Read);
    agent = agent.max_tokens(ANSWER_TOKENS).max_turns(3).max_repairs(1);
    // It lowers the output limit of a dear model to what the cap pays for.
    agent.max_usd = dollars;
    let (goal, expected) = match check {
        Check::Tools => {
            agent = agent.tools(["get_weather"]);
            ("What is the weather in Paris? Call the get_weather function.", DEGREES)
        }
        _ => ("What is the capital of France? Answer briefly.", "paris"),
    };
    let call = ctx.agent(&agent, goal).timeout(PATIENCE).detailed();
    let (said, attempts, model, drifted) = if check == Check::Schema {
        let fields = json!({ "capital": { "type": "string" } });
        let schema = json!({ "type": "object", "properties": fields, "required": ["capital"] });
        let answer = call.schema(schema).await?;
        (answer.value.to_string(), answer.attempts, answer.model, answer.drifted)
    } else {
        let answer = call.await?;
        (answer.value, answer.attempts, answer.model, answer.drifted)
    };
    let model = model.as_deref().unwrap_or("the model");
    if drifted {
        return Err(Error::msg(format_args!("{model} answered in its place")));
    }
    if !said.to_lowercase().contains(expected) {
        let message = format_args!("the answer lacks {expected:?}: {}", text::line(&said, 200));
        return Err(Error::new(ErrorKind::InvalidOutput, message));
    }
    Ok(match check {
        Check::Tools => "it called the tool and used the result".into(),
        Check::Schema if attempts > 1 => "the answer fit after a repair".into(),
        Check::Schema => "the answer fit at once".into(),
        _ => format!("{model} answered"),
    })
}
