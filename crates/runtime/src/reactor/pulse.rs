//! How others tell that a reactor is stuck, and find out where.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, compiler_fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::context;
use crate::park::{Parker, StaticRef};
use crate::sched::Running;
use crate::sys::os_thread::OsThread;
use crate::sys::unwind::{self, MOST_FRAMES};

const LONGEST_NAME: usize = 128;

/// What holds a reactor.
#[derive(Default)]
pub(crate) struct Holder {
    /// Its stall had ended when the signal came, and the rest is empty.
    pub(crate) has_moved_on: bool,
    pub(crate) thread: Option<&'static Parker>,
    pub(crate) poller: Option<String>,
    pub(crate) addresses: Vec<usize>,
}

/// The signal handler leaves its answer here.
pub(crate) struct Pulse {
    pub(crate) os_thread: OsThread,
    one_at_a_time: Mutex<()>,
    is_asked: AtomicBool,
    /// The count that the reactor is stuck at, and then the one that the handler found.
    beats: AtomicU64,
    thread: StaticRef<Parker>,
    name: [AtomicU8; LONGEST_NAME],
    addresses: [AtomicUsize; MOST_FRAMES],
}

impl Pulse {
    /// For the calling OS thread.
    pub(crate) fn new() -> Self {
        Self {
            os_thread: OsThread::current(),
            one_at_a_time: Mutex::new(()),
            is_asked: AtomicBool::new(false),
            beats: AtomicU64::new(0),
            thread: StaticRef::none(),
            name: [const { AtomicU8::new(0) }; _],
            addresses: [const { AtomicUsize::new(0) }; _],
        }
    }

    /// Interrupts a reactor that has been running or blocked with its count at `beats`. It is then
    /// not in the middle of resuming a thread. One in an uninterruptible wait answers only after that.
    /// Blocks.
    pub(crate) fn holder(&self, beats: u64, patience: Duration) -> Option<Holder> {
        let _asking = self
            .one_at_a_time
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        self.name.iter().for_each(|byte| byte.store(0, Relaxed));
        self.addresses
            .iter()
            .for_each(|address| address.store(0, Relaxed));
        self.thread.set(None);
        self.beats.store(beats, Relaxed);
        self.is_asked.store(true, Release);
        self.os_thread.interrupt(answer);
        (0..patience.as_millis()).find(|_| {
            std::thread::sleep(Duration::from_millis(1));
            !self.is_asked.load(Acquire)
        })?;
        let name = Vec::from_iter(
            self.name
                .iter()
                .map(|it| it.load(Relaxed))
                .take_while(|&it| it != 0),
        );
        let addresses = self.addresses.iter().map(|it| it.load(Relaxed));
        Some(Holder {
            has_moved_on: self.beats.load(Relaxed) != beats,
            thread: self.thread.get(),
            poller: (!name.is_empty()).then(|| String::from_utf8_lossy(&name).into_owned()),
            addresses: addresses.take_while(|&it| it != 0).collect(),
        })
    }
}

/// The signal handler, which says whether the signal was for it. It neither allocates nor locks.
fn answer() -> bool {
    context::with_reactor(|reactor| {
        let Some(reactor) = reactor else {
            return false;
        };
        let (door, thread) = (&reactor.shared().doors[reactor.index], Running::thread());
        let (pulse, beats) = (&door.pulse, door.mailbox.beats());
        if !pulse.is_asked.load(Acquire) {
            return false;
        }
        if pulse.beats.swap(beats, Relaxed) == beats {
            pulse.thread.set(thread.map(Running::parker));
            // SAFETY: this interrupts the call of `Polling::during` that has borrowed the name, if any.
            if let Some(name) = unsafe { reactor.polling.0.load(Relaxed).as_ref() } {
                pulse
                    .name
                    .iter()
                    .zip(name.bytes())
                    .for_each(|(to, byte)| to.store(byte, Relaxed));
            }
            // The instructions of a switch have no unwind information.
            if !thread.is_some_and(Running::may_be_leaving) {
                let stack = thread.map(|thread| thread.parker().fiber.stack());
                unwind::walk(stack, |depth, address| {
                    pulse.addresses[depth].store(address, Relaxed)
                });
            }
        }
        pulse.is_asked.store(false, Release);
        true
    })
}

/// The name of the poller that a reactor is in.
#[derive(Default)]
pub(super) struct Polling(AtomicPtr<Arc<str>>);

impl Polling {
    /// `f` does not unwind.
    #[inline(always)]
    pub(super) fn during<R>(&self, name: &Arc<str>, f: impl FnOnce() -> R) -> R {
        self.0.store(ptr::from_ref(name).cast_mut(), Release);
        let result = crate::sys::abort_on_unwind(f);
        self.0.store(ptr::null_mut(), Relaxed);
        compiler_fence(SeqCst);
        result
    }
}
