//! Ctrl-C and its kin.

use crate::output;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static WAS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// While this exists, a request to end the process is reported here instead.
#[cfg(unix)]
pub(crate) struct Signals([tokio::signal::unix::Signal; 2]);
#[cfg(windows)]
pub(crate) struct Signals(tokio::signal::windows::CtrlC);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        output::never_block()?;
        #[cfg(unix)]
        {
            use tokio::signal::unix::{SignalKind, signal};
            Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
        }
        #[cfg(windows)]
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub async fn next(&mut self) {
        #[cfg(unix)]
        {
            let [interrupt, terminate] = &mut self.0;
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        }
        #[cfg(windows)]
        self.0.recv().await;
        WAS_SIGNALLED.store(true, Relaxed);
    }
}

/// Lets a slow reader of stderr have the rest, unless the process has been asked to end.
pub(crate) fn before_exit() {
    while !output::flush() {
        if WAS_SIGNALLED.load(Relaxed) {
            return;
        }
    }
}
