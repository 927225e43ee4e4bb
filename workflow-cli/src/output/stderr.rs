//! Stderr may be a pipe that nobody reads. A command that handles signals itself must not be held up
//! by that, so from then on a thread does its writing.

use parking_lot::{Condvar, Mutex};
use std::io::{self, Write};
use std::{mem, thread, time::Duration};

/// How long a write is waited for, which keeps it in order with those to stdout.
const PATIENCE: Duration = Duration::from_millis(500);
/// The bytes that are kept for a reader who has fallen behind. Beyond them, the oldest are dropped.
const BACKLOG: usize = 4 << 20;

struct State {
    has_thread: bool,
    queued: String,
    /// Whether the thread has text that it has not written yet.
    is_busy: bool,
}

static STATE: Mutex<State> =
    Mutex::new(State { has_thread: false, queued: String::new(), is_busy: false });
static CHANGED: Condvar = Condvar::new();

pub(super) fn write(text: &str) {
    let mut state = STATE.lock();
    if !state.has_thread {
        drop(state);
        return drop(io::stderr().write_all(text.as_bytes()));
    }
    if state.queued.len() > BACKLOG {
        state.queued = "[more was not read in time]\n".into();
    }
    state.queued += text;
    if !mem::replace(&mut state.is_busy, true) {
        CHANGED.notify_all();
        CHANGED.wait_while_for(&mut state, |state| state.is_busy, PATIENCE);
    }
}

pub(crate) fn never_block() -> io::Result<()> {
    let mut state = STATE.lock();
    if !state.has_thread {
        thread::Builder::new().name("workflow-stderr".into()).spawn(serve)?;
        state.has_thread = true;
    }
    Ok(())
}

/// Waits until all is written, and gives whether it is.
pub(crate) fn flush() -> bool {
    !CHANGED.wait_while_for(&mut STATE.lock(), |state| state.is_busy, PATIENCE).timed_out()
}

fn serve() {
    loop {
        let mut state = STATE.lock();
        if state.queued.is_empty() {
            state.is_busy = false;
            CHANGED.notify_all();
            CHANGED.wait_while(&mut state, |state| !state.is_busy);
        }
        let text = mem::take(&mut state.queued);
        drop(state);
        let _ = io::stderr().write_all(text.as_bytes());
    }
}
