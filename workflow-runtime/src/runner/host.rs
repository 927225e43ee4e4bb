//! The ways into a run: as its one driver in this runner, or as a guest of that.

use super::driver::{Driver, Next, dropped};
use super::live::{Held, Live, Status};
use super::{Shared, conflict, lives::Role, order::Order, recover::Recovery};
use crate::record::Details;
use crate::store::{Halt, RunRow};
use crate::types::{Result, RunError, RunState, RuntimeId};
use futures_util::future::BoxFuture;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

enum Entered {
    Driver(Driver, Next),
    Guest(Arc<Live>),
}

impl Shared {
    pub(super) async fn run(
        self: &Arc<Self>,
        runtime: RuntimeId,
        order: Order,
    ) -> Result<Arc<str>> {
        let live = match self.enter(&runtime, &order).await? {
            Entered::Driver(mut driver, opened) => {
                let live = Held::new(&driver.live);
                driver.stays = true;
                driver.drive(Some(opened)).await;
                live
            }
            Entered::Guest(live) => Held::new(&live),
        };
        match live.settled().await {
            Status::Ended(result) => result,
            _ => Err(live.waiting()),
        }
    }

    pub(super) async fn start(self: &Arc<Self>, runtime: RuntimeId, order: Order) -> Result<Held> {
        match self.enter(&runtime, &order).await? {
            Entered::Driver(driver, opened) => {
                let live = Held::new(&self.in_background(&driver.live));
                tokio::spawn(driver.drive(Some(opened)));
                Ok(live)
            }
            Entered::Guest(live) => Ok(Held::new(&self.in_background(&live))),
        }
    }

    pub(super) async fn carry_on(self: &Arc<Self>, runtime: &RuntimeId, id: &str) -> Result<()> {
        let live = match self.lives.enter(runtime, Some(id))? {
            Role::Driver(live, _) => {
                self.clone().wake(live.clone()).await;
                live
            }
            Role::Guest(live) => live,
        };
        match live.settled().await {
            Status::Ended(result) => result.map(drop),
            _ => Err(live.waiting()),
        }
    }

    /// Takes a stored run in hand, for the caller to [wake](Self::wake).
    pub(super) fn adopt(
        self: &Arc<Self>,
        row: &RunRow,
        recovery: Recovery,
    ) -> Result<Option<Arc<Live>>> {
        let runtime = row.runtime.parse().map_err(RunError::into_inner)?;
        if self.lives.get(&runtime, &row.id).is_some() {
            return Ok(None);
        }
        let Role::Driver(live, _) = self.lives.enter(&runtime, Some(&row.id))? else {
            return Ok(None);
        };
        live.state.lock().recovery = Some(recovery);
        Ok(Some(self.in_background(&live)))
    }

    /// Drives a run that has just been unparked.
    pub(super) fn wake(self: Arc<Self>, live: Arc<Live>) -> BoxFuture<'static, ()> {
        Box::pin(Driver::new(self, live, dropped()).drive(None))
    }

    fn in_background(self: &Arc<Self>, live: &Arc<Live>) -> Arc<Live> {
        live.state.lock().background =
            Some((Arc::downgrade(self), tokio::runtime::Handle::current()));
        live.clone()
    }

    async fn enter(self: &Arc<Self>, runtime: &RuntimeId, order: &Order) -> Result<Entered> {
        loop {
            let live = match self.lives.enter(runtime, order.id.as_deref())? {
                Role::Driver(live, parked) => {
                    let otherwise = if parked { Status::Parked } else { Status::Abandoned };
                    let mut driver = Driver::new(self.clone(), live, otherwise);
                    return Ok(match driver.open(order).await? {
                        Some(opened) => Entered::Driver(driver, opened),
                        None => Entered::Guest(driver.live.clone()),
                    });
                }
                Role::Guest(live) => live,
            };
            let came_first = matches!(*live.status.borrow(), Status::Opening);
            let status = live.until(|status| !matches!(status, Status::Opening)).await;
            if matches!(status, Status::Parked | Status::Abandoned) {
                continue;
            }
            let row = self.row(runtime, live.id()).await?;
            // Its end is stored, and the caller may have seen it. Joining would lose their resume.
            if !(came_first || row.state.is_owned() || row.state == RunState::Waiting) {
                live.until(|status| !matches!(status, Status::Owned)).await;
                continue;
            }
            let details = Details::of(&row)?;
            order.check_same(self, &row, &details).await?;
            if order.steers(&details) {
                return Err(conflict(format_args!("run {} is running; stop it first", row.id)));
            }
            if let Some(parent) = order.parent.clone() {
                tokio::spawn(stop_with(parent, live.clone()));
            }
            return Ok(Entered::Guest(live));
        }
    }
}

/// Stops a run with the parent of a guest. The driver watches only its own.
async fn stop_with(parent: CancellationToken, live: Arc<Live>) {
    let ended = live.until(|status| matches!(status, Status::Ended(_)));
    if parent.run_until_cancelled(ended).await.is_none() {
        live.control.halt(Halt::Stop);
        live.wake(&live.state.lock());
    }
}

#[cfg(test)]
mod tests {
    use crate::{Event, prelude::*, testing::Script};
    use std::time::Duration;

    #[workflow]
    async fn ask(ctx: &mut Ctx) -> Result<String> {
        ctx.agent(&Agent::new("agent"), "Well?").await
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn a_resume_on_the_heels_of_a_failure_is_not_lost() -> Result<()> {
        let script = Script::new();
        script.any().times(1).fail("overloaded");
        script.any().text("Yes.");
        let (tell, mut ended) = tokio::sync::mpsc::unbounded_channel();
        let builder = Runner::builder().store(Memory::new()).executor(script);
        // Holds the run's task between storing its end and letting go of it.
        let builder = builder.on_event(move |_, _, event| {
            if matches!(event, Event::Ended { .. }) && tell.send(()).is_ok() {
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        let runner = builder.build()?;
        runner.start(ask::with()).id("run").await?;
        ended.recv().await;
        drop(ended);
        assert_eq!(runner.resume("run").workflow(ask::workflow()).await?, "Yes.");
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn a_new_cap_for_a_live_run_is_refused_and_not_ignored() -> Result<()> {
        let script = Script::new();
        script.any().delay(Duration::from_secs(1)).text("Yes.");
        let runner = Runner::builder().store(Memory::new()).executor(script).build()?;
        let start =
            |agents| runner.start(ask::with()).id("run").budget(Budget::new().agents(agents));
        start(9).await?;
        assert_eq!(start(1).await.unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(start(9).await?.await?, "Yes.");
        Ok(())
    }
}
