//! Repeats a request until it is answered or there is no point.

use super::{
    Conversation,
    attempt::{Answer, Attempt},
    fault::{Cause, Fault},
    prompt::Prompt,
};
use std::time::Duration;
use workflow_runtime::{Error, ErrorKind, Result};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// A server that asks for a longer wait has no quota left in practice.
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
/// Retries of a request that was billed, or may have been, and of one to a server that has never
/// answered and whose address is probably wrong.
const FEW_RETRIES: u32 = 2;
/// Retries of a request that is turned away while others are answered.
const CROWDED_RETRIES: u32 = 100;

#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub retries: u32,
    pub idle_timeout: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        // Over Chat Completions a reasoning model sends nothing while it thinks.
        Self { retries: 8, idle_timeout: Duration::from_secs(600) }
    }
}

impl Conversation<'_> {
    /// Gets one answer, or none if the agent's dollar limit leaves no room for it.
    ///
    /// The run's budget has `reserved` a step's first request. Each one after a request that was
    /// billed is reserved here, so neither a tool loop nor a retry can pass a cap.
    pub(super) async fn turn(
        &self,
        prompt: &mut Prompt,
        mut reserved: bool,
    ) -> Result<Option<Answer>> {
        let throttle = &self.model.throttle;
        let (mut failures, mut costly, mut crowded) = (0, 0, 0);
        let mut answers = throttle.answers();
        loop {
            let spent = self.ctx.cost().unwrap_or_default();
            let max_tokens = self.model.output_limit(&self.request.agent, prompt.size, spent);
            if max_tokens == 0 {
                return Ok(None);
            }
            if !reserved {
                let quote = self.model.bounds(prompt.size, max_tokens);
                self.ctx.reserve_again(quote, Some(&self.model.full_name)).await?;
            }
            let ticket = throttle.admit(prompt.size.likely).await?;
            let mut attempt = Attempt::new(self, prompt, max_tokens);
            let fault = match attempt.send().await {
                Ok(answer) => {
                    ticket.answered(answer.usage.total());
                    return Ok(Some(answer));
                }
                Err(fault) => fault,
            };
            reserved = !attempt.is_billed() && fault.cause != Cause::Silence;
            costly += u32::from(!reserved);
            drop(attempt);
            if !reserved && matches!(fault.cause, Cause::Silence | Cause::Broken) {
                // The provider may have gone on, or have reasoned without a word.
                self.ctx.forfeit();
            }
            if fault.cause == Cause::Schema && prompt.drop_format() {
                continue;
            }

            // A call that merely loses the race for a busy server's capacity has not failed.
            let busy = matches!(fault.cause, Cause::RateLimit | Cause::Overload);
            let before = std::mem::replace(&mut answers, throttle.answers());
            if busy && answers > before && crowded < CROWDED_RETRIES && self.policy.retries > 0 {
                crowded += 1;
            } else {
                failures += 1;
            }
            let hopeless = match fault.cause {
                Cause::Key | Cause::Quota | Cause::Dear | Cause::Schema | Cause::Final => true,
                Cause::Unreachable if answers == 0 => failures > FEW_RETRIES,
                _ => costly > FEW_RETRIES || fault.wait > Some(LONGEST_WAIT),
            };
            if hopeless || failures > self.policy.retries {
                let error = self.give_up(&fault);
                // A price limit is one run's own, and the throttle is shared.
                if error.kind().is_run_fatal() && !matches!(fault.cause, Cause::Dear) {
                    throttle.halt(&error);
                }
                return Err(error);
            }

            let delay = delay(fault.wait, failures);
            if busy || fault.wait.is_some() {
                if ticket.turned_away(delay) {
                    self.ctx.backing_off(&self.model.full_name, delay);
                }
            } else {
                drop(ticket);
                self.ctx
                    .log(format_args!("{}: {}; trying again", self.model.full_name, fault.message));
                tokio::time::sleep(delay).await;
            }
        }
    }

    fn give_up(&self, fault: &Fault) -> Error {
        let (provider, origin) = (&self.model.provider, &self.connection.origin);
        let said = &fault.message;
        let (kind, message) = match fault.cause {
            Cause::Key => {
                let check = provider.key_variable().unwrap_or("the key");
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
            Cause::Overload | Cause::Passing | Cause::Broken | Cause::Schema | Cause::Final => {
                (ErrorKind::Failed, said.clone())
            }
        };
        Error::new(kind, message).context(&self.model.full_name)
    }
}

/// The server's wait or else a doubling one, with up to a quarter more so that clients drift apart.
fn delay(asked: Option<Duration>, failures: u32) -> Duration {
    let doubled = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
    asked.unwrap_or(doubled.min(LONGEST_DELAY)).mul_f64(1.0 + fastrand::f64() / 4.0)
}
