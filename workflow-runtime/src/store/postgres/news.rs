//! The runs that commits have changed, as the server's notifications tell them.

use super::pool::Pool;
use crate::store::News;
use parking_lot::Mutex;
use postgres::fallible_iterator::FallibleIterator;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

/// Each notification on it has the number of a run.
pub(super) const CHANNEL: &str = "workflow_news";

const KEPT: usize = 1 << 16;
/// How long the connection outlasts the store.
const LINGER: Duration = Duration::from_millis(200);
/// Between tries to get a connection that can listen.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Feed {
    /// Whether a connection listens. Behind a pooler, or on a crowded server, none does.
    is_listening: bool,
    /// The cursor before the first of `runs`.
    first: u64,
    runs: VecDeque<u64>,
}

impl Feed {
    /// It listens, on a thread of its own, for as long as it is kept.
    pub fn start(pool: &Arc<Pool>) -> Arc<Mutex<Self>> {
        let feed = Arc::<Mutex<Self>>::default();
        let (weak, pool) = (Arc::downgrade(&feed), pool.clone());
        // Without the thread it has no news, and runners read their runs instead.
        let _ = std::thread::Builder::new().name("workflow-listen".into()).spawn(move || {
            while weak.strong_count() > 0 {
                listen(&pool, &weak);
                weak.upgrade().inspect(|feed| feed.lock().begin(false));
                let failed = Instant::now();
                while weak.strong_count() > 0 && failed.elapsed() < RETRY {
                    std::thread::sleep(LINGER);
                }
            }
        });
        feed
    }

    pub fn read(&self, after: Option<u64>) -> News {
        let skipped = after.and_then(|it| it.checked_sub(self.first)).filter(|_| self.is_listening);
        let runs = skipped.map(|it| self.runs.iter().skip(it as usize).copied().collect());
        News { cursor: Some(self.first + self.runs.len() as u64), runs }
    }

    /// Puts every cursor so far behind, as there may have been news that nobody heard.
    fn begin(&mut self, is_listening: bool) {
        let first = self.first + self.runs.len() as u64 + 1;
        *self = Self { is_listening, first, runs: VecDeque::new() };
    }
}

/// Ends when the connection or the feed does.
fn listen(pool: &Pool, feed: &Weak<Mutex<Feed>>) -> Option<()> {
    let mut client = pool.connect_listener()?;
    client.batch_execute(&format!("LISTEN {CHANNEL}")).ok()?;
    feed.upgrade()?.lock().begin(true);
    while !client.is_closed() {
        let notification = client.notifications().timeout_iter(LINGER).next().ok()?;
        let feed = feed.upgrade()?;
        let mut feed = feed.lock();
        feed.runs.extend(notification.and_then(|it| it.payload().parse::<u64>().ok()));
        if feed.runs.len() > KEPT {
            feed.runs.pop_front();
            feed.first += 1;
        }
    }
    None
}
