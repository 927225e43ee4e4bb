//! Decides when a request to one model may leave. All calls to the model share one throttle.

use parking_lot::Mutex;
use std::{num::NonZeroU32, time::Duration};
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};
use workflow_runtime::{Error, Result};

const MINUTE: Duration = Duration::from_secs(60);
/// Trying more requests at once risks another pause, so it waits this many pauses (or a minute).
const CALM_PAUSES: u32 = 10;

pub(super) struct Throttle {
    /// The time that one request uses up, under a limit per minute.
    per_request: Duration,
    /// The time that one token uses up.
    per_token: Duration,
    /// Callers queue here, so that only the first one watches the state, and none is overtaken.
    line: tokio::sync::Mutex<()>,
    changed: Notify,
    state: Mutex<State>,
}

struct State {
    paused_until: Instant,
    next_request: Instant,
    next_token: Instant,
    in_flight: usize,
    /// How many requests the server takes at once, as learnt from its refusals.
    window: usize,
    widen_after: Instant,
    answers: u64,
    /// The latest fault that would meet every request, and when it came.
    halt: Option<(Instant, Error)>,
}

impl Throttle {
    pub fn new(requests: Option<NonZeroU32>, tokens: Option<NonZeroU32>) -> Self {
        let share = |limit: Option<NonZeroU32>| limit.map_or(Duration::ZERO, |n| MINUTE / n.get());
        let now = Instant::now();
        Self {
            per_request: share(requests),
            per_token: share(tokens),
            line: tokio::sync::Mutex::new(()),
            changed: Notify::new(),
            state: Mutex::new(State {
                paused_until: now,
                next_request: now,
                next_token: now,
                in_flight: 0,
                window: usize::MAX,
                widen_after: now,
                answers: 0,
                halt: None,
            }),
        }
    }

    /// Waits for the turn of a request with about this many tokens.
    pub async fn admit(&self, tokens: u64) -> Result<Ticket<'_>> {
        let arrived = Instant::now();
        let _first = self.line.lock().await;
        loop {
            let ready_at = {
                let mut state = self.state.lock();
                if let Some((_, error)) = state.halt.as_ref().filter(|(at, _)| *at > arrived) {
                    return Err(error.clone());
                }
                let now = Instant::now();
                let ready_at = state.paused_until.max(state.next_request).max(state.next_token);
                if ready_at <= now && state.in_flight < state.window {
                    state.in_flight += 1;
                    state.next_request = now + self.per_request;
                    state.next_token = now + self.time_of(tokens);
                    return Ok(Ticket { throttle: self, tokens });
                }
                (ready_at > now).then_some(ready_at)
            };
            match ready_at {
                Some(at) => drop(timeout_at(at, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    /// How many requests have been answered.
    pub fn answers(&self) -> u64 {
        self.state.lock().answers
    }

    /// Fails the calls that are waiting. Later ones try again: the fault may have been mended.
    pub fn halt(&self, error: &Error) {
        self.state.lock().halt = Some((Instant::now(), error.clone()));
        self.changed.notify_one();
    }

    fn time_of(&self, tokens: u64) -> Duration {
        self.per_token.saturating_mul(tokens.try_into().unwrap_or(u32::MAX))
    }
}

/// The right to have one request in flight.
pub(super) struct Ticket<'a> {
    throttle: &'a Throttle,
    tokens: u64,
}

impl Ticket<'_> {
    /// The request was answered, and used this many tokens.
    pub fn answered(self, tokens: u64) {
        let mut state = self.settle(tokens);
        state.answers += 1;
        if state.in_flight >= state.window && Instant::now() >= state.widen_after {
            state.window += 1;
        }
    }

    /// The server has too much to do: everyone pauses, and then sends no more at once than it
    /// is still working on. Says whether this begins a pause.
    pub fn turned_away(self, pause: Duration) -> bool {
        let mut state = self.settle(0);
        let now = Instant::now();
        let begins = state.paused_until <= now;
        state.paused_until = state.paused_until.max(now + pause);
        state.window = (state.in_flight - 1).clamp(1, state.window);
        state.widen_after = state.paused_until + (pause * CALM_PAUSES).min(MINUTE);
        begins
    }

    /// Replaces the estimate of the request's tokens.
    fn settle(&self, tokens: u64) -> parking_lot::MutexGuard<'_, State> {
        let throttle = self.throttle;
        let mut state = throttle.state.lock();
        if tokens > self.tokens {
            let from = state.next_token.max(Instant::now());
            state.next_token = from + throttle.time_of(tokens - self.tokens);
        } else {
            let sooner = state.next_token.checked_sub(throttle.time_of(self.tokens - tokens));
            state.next_token = sooner.unwrap_or(state.next_token);
        }
        state
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.throttle.state.lock().in_flight -= 1;
        self.throttle.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn requests_are_spaced_evenly() {
        let (throttle, start) = (Throttle::new(NonZeroU32::new(30), None), Instant::now());
        for request in 0..5 {
            throttle.admit(1).await.unwrap().answered(1);
            assert_eq!(start.elapsed(), 2 * request * SECOND);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_tokens_really_used_set_the_pace() {
        let (throttle, start) = (Throttle::new(None, NonZeroU32::new(6_000)), Instant::now());
        throttle.admit(100).await.unwrap().answered(1_000);
        throttle.admit(5_000).await.unwrap().answered(200);
        assert_eq!(start.elapsed(), 10 * SECOND);
        throttle.admit(1).await.unwrap();
        assert_eq!(start.elapsed(), 12 * SECOND);
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_pauses_everyone_and_narrows_the_window_for_a_while() {
        let (throttle, start) = (Throttle::new(None, None), Instant::now());
        let kept = throttle.admit(1).await.unwrap();
        assert!(throttle.admit(1).await.unwrap().turned_away(3 * SECOND));
        kept.answered(1);

        let only = throttle.admit(1).await.unwrap();
        assert_eq!(start.elapsed(), 3 * SECOND);
        assert!(throttle.admit(1).now_or_never().is_none());

        tokio::time::sleep(MINUTE).await;
        only.answered(1);
        let _both = [throttle.admit(1).await.unwrap(), throttle.admit(1).await.unwrap()];
        assert!(throttle.admit(1).now_or_never().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_halt_fails_those_waiting_but_not_later_calls() {
        let throttle = Throttle::new(NonZeroU32::new(1), None);
        drop(throttle.admit(1).await.unwrap());
        let halt = async {
            tokio::time::sleep(SECOND).await;
            throttle.halt(&Error::msg("no credit"));
        };
        let (first, second, ()) = tokio::join!(throttle.admit(1), throttle.admit(1), halt);
        assert!(first.is_err() && second.is_err());
        assert!(throttle.admit(1).await.is_ok());
    }
}
