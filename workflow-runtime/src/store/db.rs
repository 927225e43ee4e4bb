//! A store as async code uses it: writes of all steps and runs grouped into commits on one thread.

use super::*;
use crate::types::{Error, Result};
use parking_lot::{Condvar, Mutex};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{mem, thread, time::Duration};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::coop::unconstrained;

/// How long a write that nobody awaits may wait to share a commit with one that somebody does.
const LINGER: Duration = Duration::from_millis(20);

/// Bytes in one commit, unless a single write has more. Postgres refuses a message over 1 GB.
const MAX_COMMIT: usize = 64 << 20;

/// Reads in flight. Each takes a thread, and the store would only queue more of them.
const READS: usize = 16;

type Ack = Box<dyn FnOnce(Result<Written>) + Send>;

/// Writes reach the store in the order of their submission, whether or not anyone awaits them.
pub(crate) struct Db {
    pub store: Arc<dyn Store>,
    queue: Mutex<Queue>,
    ready: Condvar,
    reads: Semaphore,
    /// Writes that failed and must not be forgotten; see [`Db::insist`].
    unsent: Mutex<Vec<Write>>,
    /// Takes the place of `ready` in [`Db::simulate`].
    #[cfg(feature = "testing")]
    news: tokio::sync::Notify,
}

#[derive(Default)]
struct Queue {
    writes: Vec<Write>,
    acks: Vec<Ack>,
    urgent: bool,
    closing: bool,
    closed: bool,
}

/// Dropping it commits what is queued and ends the thread.
pub(crate) struct Writer(Arc<Db>, Option<thread::JoinHandle<()>>);

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.queue.lock().closing = true;
        self.0.ready.notify_one();
        // An ack may drop the last handle to the runner, and a thread cannot join itself.
        if let Some(thread) = self.1.take().filter(|it| it.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

impl Db {
    pub fn open(store: Arc<dyn Store>) -> Result<(Arc<Self>, Writer)> {
        let blocks = store.blocks();
        let queue = Mutex::new(Queue { closed: !blocks, ..Queue::default() });
        let db = Arc::new(Self {
            store,
            queue,
            ready: Condvar::new(),
            reads: Semaphore::new(READS),
            unsent: Mutex::default(),
            #[cfg(feature = "testing")]
            news: tokio::sync::Notify::new(),
        });
        let thread = blocks.then(|| {
            let db = db.clone();
            thread::Builder::new().name("workflow-store".into()).spawn(move || db.serve())
        });
        Ok((db.clone(), Writer(db, thread.transpose()?)))
    }

    /// Queues a write; `ack` gets its outcome once it is durable.
    pub fn submit(
        &self,
        write: Write,
        urgent: bool,
        ack: impl FnOnce(Result<Written>) + Send + 'static,
    ) {
        let mut queue = self.queue.lock();
        if queue.closed {
            drop(queue);
            return ack(self.commit(&[write]).map(|mut written| written.remove(0)));
        }
        let news = queue.writes.is_empty() || (urgent && !queue.urgent);
        queue.writes.push(write);
        queue.acks.push(Box::new(ack));
        queue.urgent |= urgent;
        drop(queue);
        if news {
            self.ready.notify_one();
            #[cfg(feature = "testing")]
            self.news.notify_one();
        }
    }

    /// Queues a write now, and gives what `then` makes of its outcome. `then` is called even if
    /// the future is dropped.
    pub fn write_then<
        T: Send + 'static,
        F: FnOnce(Result<Written>) -> Result<T> + Send + 'static,
    >(
        &self,
        write: Write,
        then: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (sender, receiver) = oneshot::channel();
        self.submit(write, true, |written| drop(sender.send(then(written))));
        async {
            unconstrained(receiver).await.unwrap_or_else(|_| Err(broken("its writer is gone")))
        }
    }

    pub async fn write(&self, write: Write) -> Result<Written> {
        self.write_then(write, |written| written).await
    }

    /// Queues a write that is sent again until the store takes it. A run whose release was lost
    /// would otherwise look owned for as long as this process lives.
    pub fn insist(self: &Arc<Self>, write: Write) {
        let db = self.clone();
        self.submit(write.clone(), true, move |written| {
            if written.is_err() {
                db.unsent.lock().push(write);
            }
        });
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.lock().is_empty()
    }

    pub fn resend(self: &Arc<Self>) {
        let unsent = mem::take(&mut *self.unsent.lock());
        unsent.into_iter().for_each(|write| self.insist(write));
    }

    /// Waits until every write submitted so far is durable.
    pub async fn flush(self: &Arc<Self>) -> Result<()> {
        self.resend();
        // No run has the number 0, so this only marks a place in the queue.
        self.write(Write::Change(Lease { run: 0, epoch: 0 }, Vec::new())).await.map(drop)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&dyn Store) -> StoreResult<T> + Send + 'static,
    ) -> Result<T> {
        if !self.store.blocks() {
            return read(&*self.store).map_err(RunError::into_inner);
        }
        let (store, _permit) = (self.store.clone(), unconstrained(self.reads.acquire()).await);
        let task = tokio::task::spawn_blocking(move || read(&*store));
        task.await.map_err(broken)?.map_err(RunError::into_inner)
    }

    fn serve(&self) {
        let (mut writes, mut acks) = (Vec::new(), Vec::new());
        loop {
            let mut queue = self.queue.lock();
            self.ready.wait_while(&mut queue, |queue| queue.writes.is_empty() && !queue.closing);
            self.ready.wait_while_for(&mut queue, |queue| !queue.urgent && !queue.closing, LINGER);
            if queue.writes.is_empty() {
                queue.closed = true;
                return;
            }
            mem::swap(&mut writes, &mut queue.writes);
            mem::swap(&mut acks, &mut queue.acks);
            queue.urgent = false;
            drop(queue);

            self.deliver(&mut writes, &mut acks);
        }
    }

    /// Queues writes as the thread does, but commits them in a task, so that a test on a paused
    /// clock can crash between a write and its commit.
    #[cfg(feature = "testing")]
    pub fn simulate(self: Arc<Self>, latency: Duration) {
        self.queue.lock().closed = false;
        // Like a writer that ends, a task that is dropped leaves nothing waiting in the queue.
        struct Task(Arc<Db>);
        impl Task {
            fn commit(&self) {
                let fresh = Queue { closed: self.0.queue.lock().closed, ..Queue::default() };
                let mut queue = mem::replace(&mut *self.0.queue.lock(), fresh);
                if !queue.writes.is_empty() {
                    self.0.deliver(&mut queue.writes, &mut queue.acks);
                }
            }
        }
        impl Drop for Task {
            fn drop(&mut self) {
                self.0.queue.lock().closed = true;
                self.commit();
            }
        }
        let task = Task(self);
        tokio::spawn(async move {
            loop {
                task.0.news.notified().await;
                if !task.0.queue.lock().urgent {
                    let _ = tokio::time::timeout(LINGER, task.0.news.notified()).await;
                }
                tokio::time::sleep(latency).await;
                task.commit();
            }
        });
    }

    fn deliver(&self, writes: &mut Vec<Write>, acks: &mut Vec<Ack>) {
        let (mut rest, mut acks) = (&writes[..], acks.drain(..));
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |write: &&Write| {
                bytes += size(write);
                bytes <= MAX_COMMIT
            };
            let batch;
            (batch, rest) = rest.split_at(rest.iter().take_while(fits).count().max(1));
            let acks = acks.by_ref().take(batch.len());
            match self.commit(batch) {
                Ok(all) => acks.zip(all).for_each(|(ack, written)| ack(Ok(written))),
                Err(error) => acks.for_each(|ack| ack(Err(error.clone()))),
            }
        }
        writes.clear();
    }

    fn commit(&self, writes: &[Write]) -> Result<Vec<Written>> {
        match catch_unwind(AssertUnwindSafe(|| self.store.commit(writes))) {
            Ok(Ok(written)) if written.len() == writes.len() => Ok(written),
            Ok(Ok(_)) => Err(broken("it did not answer every write")),
            Ok(Err(error)) => Err(Error::new(ErrorKind::Store, error)),
            Err(panic) => Err(broken(Error::panicked(panic))),
        }
    }
}

fn size(write: &Write) -> usize {
    let size = |change: &Change| match change {
        Change::Append(_, bytes) | Change::Put(_, bytes) => bytes.len(),
        Change::Ask { body: text, .. } | Change::State(_, text) => text.len(),
        Change::Close(_) => 0,
    };
    match write {
        Write::Create { changes, .. } | Write::Claim(_, changes) | Write::Change(_, changes) => {
            changes.iter().map(size).sum()
        }
        Write::Leave { bytes, .. } => bytes.len(),
        Write::Decide { decision, .. } => decision.len(),
        Write::Halt(..) | Write::Delete(_) => 0,
    }
}

fn broken(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Store, format_args!("the store failed: {cause}"))
}
