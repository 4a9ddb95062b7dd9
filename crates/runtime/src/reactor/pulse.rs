//! How others tell that a reactor is stuck, and find out where.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, compiler_fence};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use super::current::with_reactor;
use crate::switch::{Parker, Running};
use crate::sys::os_thread::OsThread;
use crate::sys::snapshot::{Registers, Snapshot, own_stack};
use crate::sys::{StaticRef, abort_on_unwind};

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
    os_stack: Range<usize>,
    /// Made before the first question.
    snapshot: OnceLock<Snapshot>,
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
            os_stack: own_stack(),
            snapshot: OnceLock::new(),
        }
    }

    /// Interrupts a reactor that has been running or blocked with its count at `beats`. One in an
    /// uninterruptible wait answers only after that. Blocks.
    pub(crate) fn holder(
        &self,
        beats: u64,
        timeout: Duration,
        unwind: fn(&Snapshot) -> Vec<usize>,
    ) -> Option<Holder> {
        let _asking = self
            .one_at_a_time
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        self.name.iter().for_each(|byte| byte.store(0, Relaxed));
        let snapshot = self.snapshot.get_or_init(Snapshot::new);
        self.thread.set(None);
        self.beats.store(beats, Relaxed);
        self.is_asked.store(true, Release);
        self.os_thread.interrupt(answer);
        (0..timeout.as_millis()).find(|_| {
            std::thread::sleep(Duration::from_millis(1));
            !self.is_asked.load(Acquire)
        })?;
        let name = Vec::from_iter(
            self.name
                .iter()
                .map(|it| it.load(Relaxed))
                .take_while(|&it| it != 0),
        );
        let has_moved_on = self.beats.load(Relaxed) != beats;
        Some(Holder {
            has_moved_on,
            thread: self.thread.get(),
            poller: (!name.is_empty()).then(|| String::from_utf8_lossy(&name).into_owned()),
            addresses: if has_moved_on {
                Vec::new()
            } else {
                unwind(snapshot)
            },
        })
    }
}

/// The signal handler, which says whether the signal was for it. It neither allocates nor locks.
fn answer(registers: &Registers) -> bool {
    with_reactor(|reactor| {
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
            let stack = thread.map(|thread| thread.parker().fiber.stack());
            let stack = stack.filter(|stack| stack.contains(&registers.stack_pointer()));
            if let Some(snapshot) = pulse.snapshot.get() {
                // SAFETY: it is this OS thread's own stack, or else the one that was interrupted,
                // which stays mapped while its thread lives (invariant 5).
                unsafe { snapshot.fill(registers, stack.unwrap_or(pulse.os_stack.clone())) };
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
        let result = abort_on_unwind(f);
        self.0.store(ptr::null_mut(), Relaxed);
        compiler_fence(SeqCst);
        result
    }
}
