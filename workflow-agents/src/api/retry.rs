//! Repeats a request until it is answered or there is no point.

use super::{
    Conversation,
    attempt::{Answer, Attempt},
    breaker::{Patience, SHORT_TRIAL},
    fault::{Cause, Fault},
    lessons::Trial,
    prompt::{Prompt, Setup},
    protocol::{Query, merge},
    size::Size,
    thread::Thread,
};
use crate::Protocol;
use futures_util::FutureExt;
use serde_json::{Value, json};
use std::{pin::pin, time::Duration};
use workflow_runtime::{Error, ErrorKind, Quote, StopReason, Usd};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// A server that asks for a longer wait has no quota left in practice.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
/// A call that has a fallback waits no longer.
const SHORT_WAIT: Duration = Duration::from_secs(10);
/// They take about two minutes.
const DEFAULT_RETRIES: u32 = 8;
/// Retries of an overloaded model that has never answered, which take about eight seconds. No work
/// is lost by giving up on it, and the workflow may have another plan.
const FIRST_RETRIES: u32 = 4;
/// Retries of a request that was billed, or may have been, and of one to a server that has never
/// answered and whose address is probably wrong.
const FEW_RETRIES: u32 = 2;
/// Retries of a request that is turned away while others are answered.
const CROWDED_RETRIES: u32 = 100;

/// Words with which servers turn down an output schema.
const SCHEMA_WORDS: &[&str] =
    &["schema", "response_format", "output_config", "output format", "text.format", "grammar"];

/// Words with which they turn down a turn that was signed for another prompt or account.
const SIGNATURE_WORDS: &[&str] = &["signature", "invalid_encrypted_content"];

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub retries: Option<u32>,
    pub idle_timeout: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        // A reasoning model may send nothing while it thinks.
        Self { retries: None, idle_timeout: Duration::from_secs(600) }
    }
}

/// Why a model gave no answer.
pub(super) enum Failure {
    /// It is down, or will not serve this key. Another model may do.
    Outage(Error),
    /// The prompt does not fit its context.
    TooLong(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// The failed tries of one turn.
#[derive(Default)]
struct Tries {
    failed: u32,
    billed: u32,
    crowded: u32,
    /// How many answers the model had given at the latest.
    answers: u64,
    renewed_key: bool,
}

impl Conversation<'_> {
    /// Gets one answer, or none if the agent's dollar limit leaves no room for it.
    ///
    /// The run's budget has `reserved` a step's first request. Each one after a request that was
    /// billed is reserved here, so neither a tool loop nor a retry can pass a cap.
    pub(super) async fn turn(
        &self,
        prompt: &mut Prompt<'_>,
        thread: &Thread<'_>,
        mut reserved: bool,
    ) -> Result<Option<Answer>, Failure> {
        let Self { model, ctx, request, .. } = *self;
        let mut trial = model.learnt.begin(&request.agent);
        let mut tries = Tries { answers: model.throttle.answers(), ..Tries::default() };
        loop {
            let check = || model.breaker.check(self.patience()).map_err(|it| self.give_up(&it));
            let streak = check()?;
            let size = prompt.size(thread);
            let mut query = self.query(&prompt.setup, size, &trial);
            if query.max_tokens == 0 {
                self.explain_dollar_limit(size, &query)?;
                return Ok(None);
            }
            let mut admit = pin!(model.throttle.admit(size.likely));
            let ticket = match (&mut admit).now_or_never() {
                Some(ticket) => ticket,
                None => {
                    self.release(&mut reserved).await?;
                    admit.await
                }
            };
            let ticket = ticket.map_err(Failure::Outage)?;
            // A step's quote has the usual output limit, and one search.
            if !reserved || trial.lessons.reasons || query.searches > 0 {
                self.reserve(size, &mut query).await?;
            }
            let streak = if model.breaker.streak() == streak { streak } else { check()? };
            let (headers, issued) =
                self.connection.headers.get(self.keys).await.map_err(Failure::Outage)?;

            let adjusts = self.connection.adjusts() || model.provider.name == "openrouter";
            let adjust = adjusts.then_some(|fields: &mut Value| self.adjust(fields, &query));
            let body = prompt.view.body(thread, &query, adjust);
            let is_summary = prompt.setup.summary_tokens.is_some();
            let mut attempt = Attempt::new(self, &query, size.likely);
            if !is_summary {
                attempt.relay();
            }
            let sent = attempt.send(headers, body).await;
            reserved = !attempt.is_billed();
            let was_cut_short = attempt.was_cut_short();
            drop(attempt);
            let fault = match sent {
                Ok(answer) => {
                    ticket.answered(answer.usage.total());
                    model.breaker.answered();
                    if self.needs_room_to_reason(&answer, query.max_tokens, &trial) {
                        trial.lessons.reasons = true;
                        trial.news.push(
                            "reasoning used up the output limit, which is doubled from now on"
                                .into(),
                        );
                        ctx.reset_stream();
                        continue;
                    }
                    if !answer.counted && !std::mem::replace(&mut trial.lessons.is_uncounted, true)
                    {
                        trial.news.push("it reports no usage, so tokens are estimated".into());
                    }
                    for line in model.learnt.keep(&request.agent, trial) {
                        ctx.log(format_args!("{}: {line}", model.full_name));
                    }
                    return Ok(Some(answer));
                }
                Err(fault) => fault,
            };
            tries.billed += u32::from(!reserved);
            let is_mended = match fault.cause {
                cause
                    if (was_cut_short && fault.is_outage())
                        || matches!(cause, Cause::Silence | Cause::Broken) =>
                {
                    // The provider may have gone on, or have reasoned without a word.
                    ctx.forfeit();
                    false
                }
                // A lower output limit would only leave a long conversation no room to answer in.
                // Ollama's context is ours to choose, so a larger one is tried first.
                _ if fault.is_overflow()
                    && (is_summary || thread.has_past())
                    && size.likely > query.max_tokens.into()
                    && (self.protocol != Protocol::Ollama || trial.is_long) =>
                {
                    false
                }
                Cause::Rejected if tries.billed <= FEW_RETRIES => {
                    if fault.mentions(SIGNATURE_WORDS) && prompt.view.drop_signed(thread) {
                        let (model, said) = (&model.full_name, &fault.message);
                        ctx.log(format_args!("{model}: its turns are told in words, after {said}"));
                        continue;
                    }
                    trial.adapt(&fault, &query, thread, self.protocol, size)
                        || self.simplify(prompt, thread, &fault)
                }
                Cause::Key if !tries.renewed_key => {
                    tries.renewed_key = true;
                    self.connection.headers.expire(issued).await
                }
                _ => false,
            };
            if is_mended {
                continue;
            }

            let delay = self.judge(&fault, streak, &mut tries)?;
            if fault.is_busy() || fault.wait.is_some() {
                if ticket.turned_away(delay) {
                    ctx.backing_off(&model.full_name, delay);
                }
            } else {
                drop(ticket);
                ctx.log(format_args!("{}: {}; trying again", model.full_name, fault.message));
                self.release(&mut reserved).await?;
                tokio::time::sleep(delay).await;
            }
        }
    }

    /// Gives the reservation back before a wait. A crash would count it as spent, and a call that
    /// has its turn may need the room.
    async fn release(&self, reserved: &mut bool) -> Result<(), Error> {
        *reserved = false;
        let nothing = Quote { priced: true, max_tokens: Some(0), max_usd: Some(Usd::ZERO) };
        self.ctx.reserve_again(nothing, None).await
    }

    fn query<'q>(&'q self, setup: &'q Setup, size: Size, trial: &Trial) -> Query<'q> {
        let (model, agent) = (self.model, &self.request.agent);
        let reasons = trial.lessons.reasons;
        // An agent's own limit is meant for its answers, and may be far too low for a summary.
        let wanted = match setup.summary_tokens {
            Some(tokens) => tokens.min(model.usual_output(reasons || agent.effort.is_some())),
            None => model.wanted_output(agent, reasons),
        };
        let limit = wanted.min(trial.most_output(size));
        let left = agent.max_usd.map(|most| most - self.ctx.cost().unwrap_or_default());
        let (searches, max_tokens) = model.affordable(size, setup.web_search, limit, left);
        let input = size.most.filter(|_| trial.is_long).unwrap_or(size.generous());
        let refused = &trial.lessons.refused;
        Query {
            model: &model.name,
            system: &setup.system,
            tools: &setup.tools,
            searches,
            is_continued: !setup.tools.is_empty()
                || !self.request.history.is_empty() && setup.summary_tokens.is_none(),
            format: setup.format(),
            max_tokens,
            temperature: agent
                .temperature
                .filter(|_| !refused.iter().any(|it| it == "temperature")),
            thinking: agent.effort.and_then(|effort| trial.thinking(effort, self.protocol)),
            context: model.context_for(input.saturating_add(max_tokens.into())),
            refused: refused.clone(),
        }
    }

    /// Adds OpenRouter's own fields, and those of the provider's settings.
    fn adjust(&self, fields: &mut Value, query: &Query<'_>) {
        let Self { model, request, ctx, .. } = self;
        if model.provider.name == "openrouter" {
            if model.name.starts_with("anthropic/") && query.is_continued {
                merge(fields, json!({ "cache_control": { "type": "ephemeral" } }));
            }
            let is_limited = ctx.has_dollar_cap() || request.agent.max_usd.is_some();
            if let Some(price) = is_limited.then(|| model.tariff.dearest_route()).flatten() {
                let [prompt, completion] = [price.input, price.output].map(|it| format!("{it:.6}"));
                let most = json!({ "prompt": prompt, "completion": completion, "request": "0" });
                merge(fields, json!({ "provider": { "max_price": most } }));
            }
        }
        self.connection.adjust(fields);
    }

    /// Takes out of the prompt what a refusal may be about. Says whether there was anything.
    fn simplify(&self, prompt: &mut Prompt<'_>, thread: &Thread<'_>, fault: &Fault) -> bool {
        // Servers have no common words for an image that they cannot take.
        if !fault.is_overflow() && prompt.view.drop_images(thread) {
            let (model, said) = (&self.model.full_name, &fault.message);
            self.ctx.log(format_args!("{model}: a tool's images are left out, after {said}"));
            return true;
        }
        fault.mentions(SCHEMA_WORDS) && prompt.drop_format(self.request)
    }

    /// Whether a model that was given no effort reasoned anyway, until our default cut it off.
    fn needs_room_to_reason(&self, answer: &Answer, sent: u32, trial: &Trial) -> bool {
        let [usual, roomy] =
            [false, true].map(|it| self.model.wanted_output(&self.request.agent, it));
        answer.stop == StopReason::MaxTokens
            && answer.usage.reasoning > answer.usage.output
            && !trial.lessons.reasons
            && sent == usual
            && roomy > usual
    }

    fn patience(&self) -> Patience {
        match self.policy.retries {
            _ if self.has_fallback => Patience::Short,
            Some(retries) => Patience::Retries(retries.max(FIRST_RETRIES)),
            None if self.model.throttle.answers() == 0 => Patience::Retries(FIRST_RETRIES),
            None => Patience::Retries(DEFAULT_RETRIES),
        }
    }

    /// Gives the time to wait before the next try, if there is to be one.
    fn judge(&self, fault: &Fault, streak: u32, tries: &mut Tries) -> Result<Duration, Failure> {
        let Self { model, has_fallback, .. } = *self;
        let retries = self.policy.retries.unwrap_or(DEFAULT_RETRIES);
        let before = std::mem::replace(&mut tries.answers, model.throttle.answers());
        // A call that merely loses the race for a busy server's capacity has not failed.
        if fault.is_busy()
            && tries.answers > before
            && tries.crowded < CROWDED_RETRIES
            && retries > 0
        {
            tries.crowded += 1;
        } else {
            tries.failed += 1;
        }
        let lasts =
            matches!(fault.cause, Cause::Key | Cause::Quota | Cause::Missing | Cause::Silence)
                || fault.wait > Some(SHORT_WAIT);
        if fault.is_outage() {
            model.breaker.failed(streak, fault, lasts);
        }
        let hopeless = match fault.cause {
            Cause::Key | Cause::Quota | Cause::Missing => true,
            Cause::Dear | Cause::Rejected | Cause::Final => true,
            Cause::Unreachable if tries.answers == 0 => tries.failed > FEW_RETRIES,
            _ => tries.billed > FEW_RETRIES || fault.wait > Some(LONGEST_WAIT),
        };
        let is_down = fault.is_outage()
            && (model.breaker.is_open(self.patience())
                || has_fallback && tries.failed > SHORT_TRIAL);
        if !(hopeless || is_down || tries.failed > retries) {
            let shared = if fault.is_busy() { model.breaker.streak() } else { 0 };
            return Ok(delay(fault.wait, tries.failed.max(shared)));
        }
        let failure = self.give_up(fault);
        if let Failure::Outage(error) = &failure
            && error.kind().is_run_fatal()
            && !has_fallback
        {
            model.throttle.halt(error);
        }
        Err(failure)
    }

    fn give_up(&self, fault: &Fault) -> Failure {
        let (provider, origin) = (&self.model.provider, &self.connection.origin);
        let said = &fault.message;
        let (kind, message) = match fault.cause {
            Cause::Key => {
                let check = provider.key_source().unwrap_or("the key");
                (
                    ErrorKind::Quota,
                    format!("{origin} rejects the key ({said}); check {check}, then resume"),
                )
            }
            Cause::Quota | Cause::RateLimit => {
                let when = fault
                    .wait
                    .map_or("when there is more".into(), |wait| format!("in {} s", wait.as_secs()));
                (ErrorKind::Quota, format!("the quota is used up ({said}); resume {when}"))
            }
            Cause::Missing => {
                let advice = "name another; as a `fallback`, it leaves the answers so far valid";
                (ErrorKind::Unavailable, format!("{origin} has no such model ({said}); {advice}"))
            }
            Cause::Unreachable => {
                (ErrorKind::Unavailable, format!("cannot reach {origin}: {said}"))
            }
            Cause::Silence => (
                ErrorKind::Timeout,
                format!("{origin} sent nothing for {:?}", self.policy.idle_timeout),
            ),
            Cause::Dear => {
                let advice =
                    "under a dollar limit, set the model's price to the most that it may cost";
                (ErrorKind::Unavailable, format!("no route is cheap enough ({said}); {advice}"))
            }
            Cause::Rejected if fault.mentions(&["v1/responses"]) => (
                ErrorKind::Failed,
                format!("{said}; set the provider's `protocol` to \"responses\""),
            ),
            _ => (ErrorKind::Failed, said.clone()),
        };
        let error = Error::new(kind, message).context(&self.model.full_name);
        let error = match (&fault.cause, fault.wait) {
            (Cause::Key, _) => error.permanent(),
            (Cause::Quota | Cause::RateLimit, Some(wait)) => error.retry_after(wait),
            _ => error,
        };
        match fault {
            _ if fault.is_outage() => Failure::Outage(crate::error::outage(error)),
            _ if fault.is_overflow() => Failure::TooLong(error),
            _ => Failure::Other(error),
        }
    }
}

/// The server's wait or else a doubling one, with up to a quarter more so that clients drift apart.
fn delay(asked: Option<Duration>, failures: u32) -> Duration {
    let doubled = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
    asked.unwrap_or(doubled.min(LONGEST_DELAY)).mul_f64(1.0 + fastrand::f64() / 4.0)
}
