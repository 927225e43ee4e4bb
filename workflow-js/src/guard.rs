//! Stops a runaway script. QuickJS lets a script catch its own lack of memory, and some built-ins
//! swallow even an interrupt, so the engine's limits alone do not end one.

#![allow(unsafe_code)]

use crate::Limits;
use parking_lot::Mutex;
use rquickjs::allocator::{Allocator, RustAllocator};
use rquickjs::{Context, Runtime, qjs};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Half of what a thread has by default.
const STACK: usize = 1 << 20;

/// What a script may take beyond its limit until it is interrupted. The engine does not fail
/// cleanly everywhere, so it is better not refused small amounts.
const SLACK: usize = 16 << 20;

/// Decides when running code is interrupted.
pub(crate) struct Guard {
    limits: Limits,
    abandoned: AtomicBool,
    exhausted: AtomicBool,
    interrupted: AtomicBool,
    /// When the present stretch of computing began, and the [`processor_time`] by then.
    armed: Mutex<Option<(Instant, Option<Duration>)>>,
}

impl Guard {
    /// A context that `make` builds on a guarded runtime.
    pub fn new(
        limits: Limits,
        make: impl FnOnce(&Runtime) -> rquickjs::Result<Context>,
    ) -> rquickjs::Result<(Arc<Self>, Context)> {
        let (abandoned, exhausted, interrupted, armed) = Default::default();
        let guard = Arc::new(Self { limits, abandoned, exhausted, interrupted, armed });
        let runtime = Runtime::new_with_alloc(Metered { guard: guard.clone(), used: 0 })?;
        // Only cycles need the collector, which would otherwise run many times as a fan-out starts.
        runtime.set_gc_threshold(limits.memory / 16);
        let context = make(&runtime)?;
        // SAFETY: the context is alive.
        let raw = context
            .with(|ctx| AtomicPtr::new(unsafe { qjs::JS_GetRuntime(ctx.as_raw().as_ptr()) }));
        let watched = guard.clone();
        runtime.set_interrupt_handler(Some(Box::new(move || {
            let over = watched.verdict().is_some();
            if over && watched.interrupted.swap(true, Relaxed) {
                // The first interrupt was swallowed. With no stack, nothing can be called again.
                // SAFETY: the runtime owns this handler, and calls it on the thread that runs it.
                unsafe { qjs::JS_SetMaxStackSize(raw.load(Relaxed), 1) };
            }
            over
        })));
        Ok((guard, context))
    }

    /// Starts the clock for a stretch of computing.
    pub fn arm(&self, runtime: &Runtime) {
        *self.armed.lock() = Some((Instant::now(), processor_time()));
        self.interrupted.store(false, Relaxed);
        runtime.set_max_stack_size(STACK);
    }

    /// Ends whatever runs now or later, because nobody waits for it.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    /// Why the script may not go on, if it may not.
    pub fn verdict(&self) -> Option<String> {
        let Limits { memory, busy } = self.limits;
        // The wall clock is cheaper to read, but it also counts the time that the process was suspended.
        let is_over = |(began, used): (Instant, Option<Duration>)| {
            let has_computed =
                |(before, now): (Duration, Duration)| now.saturating_sub(before) > busy;
            began.elapsed() > busy && used.zip(processor_time()).is_none_or(has_computed)
        };
        if self.exhausted.load(Relaxed) {
            Some(format!("the script needs more than its {} MiB of memory", memory >> 20))
        } else if self.armed.lock().is_some_and(is_over) {
            Some(format!("the script computed for over {busy:?} without waiting"))
        } else {
            self.abandoned.load(Relaxed).then(|| "the run has ended".into())
        }
    }
}

/// What all threads of the process have used, where that is known.
fn processor_time() -> Option<Duration> {
    #[cfg(unix)]
    return rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().ok();
    #[cfg(not(unix))]
    None
}

struct Metered {
    guard: Arc<Guard>,
    used: usize,
}

impl Metered {
    /// Counts the block that `allocate` gives in place of `old` bytes, unless `new` is too much.
    fn take(&mut self, old: usize, new: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let (wanted, limit) = ((self.used - old).saturating_add(new), self.guard.limits.memory);
        if wanted > limit {
            self.guard.exhausted.store(true, Relaxed);
        }
        let block = if wanted > limit.saturating_add(SLACK) { null_mut() } else { allocate() };
        if !block.is_null() {
            // SAFETY: `RustAllocator` has just made the block.
            self.used = self.used - old + unsafe { RustAllocator::usable_size(block) };
        }
        block
    }
}

// SAFETY: every block is `RustAllocator`'s, unchanged, and a refusal is a null pointer.
unsafe impl Allocator for Metered {
    fn alloc(&mut self, size: usize) -> *mut u8 {
        self.take(0, size, || RustAllocator.alloc(size))
    }

    fn calloc(&mut self, count: usize, size: usize) -> *mut u8 {
        self.take(0, count.saturating_mul(size), || RustAllocator.calloc(count, size))
    }

    unsafe fn dealloc(&mut self, block: *mut u8) {
        // SAFETY: the caller passes a block of this allocator's, as in the two below.
        unsafe {
            self.used -= RustAllocator::usable_size(block);
            RustAllocator.dealloc(block);
        }
    }

    unsafe fn realloc(&mut self, block: *mut u8, size: usize) -> *mut u8 {
        if block.is_null() {
            return self.alloc(size);
        }
        unsafe { self.take(Self::usable_size(block), size, || RustAllocator.realloc(block, size)) }
    }

    unsafe fn usable_size(block: *mut u8) -> usize {
        unsafe { RustAllocator::usable_size(block) }
    }
}
