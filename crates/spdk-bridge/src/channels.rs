//! A channel for each reactor, made on first use and released once its last request is over.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;
use rmi_block::block::{Error, ErrorKind, Result};
use rmi_runtime::raw::waiting::{Wait, assert_may_park, in_scheduler_context};

use crate::dispatch::send;
use crate::host::here;
use crate::lock::Locked;
use crate::log::Mark;
use crate::sys;

pub(crate) type Channel = *mut sys::spdk_io_channel;

struct Slot {
    channel: Cell<Channel>,
    users: Cell<usize>,
    is_closed: Cell<bool>,
}

pub(crate) struct Channels {
    slots: Box<[CachePadded<Slot>]>,
    unreleased: AtomicUsize,
    /// What the app thread does after the last release.
    then: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

// SAFETY: only its own reactor uses a slot (invariant 1), and dropping one leaves its channel alone.
unsafe impl Send for Channels {}
// SAFETY: reactors that share it each touch only their own slot, and the rest is atomic or locked.
unsafe impl Sync for Channels {}

impl Channels {
    pub(crate) fn new(reactors: usize) -> Arc<Self> {
        let slot = |_| Slot {
            channel: Cell::new(ptr::null_mut()),
            users: Cell::new(0),
            is_closed: Cell::new(false),
        };
        let slots = (0..reactors).map(slot).map(CachePadded::new).collect();
        Arc::new(Self {
            slots,
            unreleased: AtomicUsize::new(reactors),
            then: Mutex::new(None),
        })
    }

    /// Gives `call` the channel of the caller's reactor, which `open` makes. `call` may park, and
    /// must not panic. `None` once the channels are closed.
    #[inline(always)]
    pub(crate) fn with<R>(
        &self,
        wait: &Wait,
        open: impl FnOnce() -> Channel,
        call: impl FnOnce(Channel) -> Result<R>,
    ) -> Option<Result<R>> {
        assert_may_park(wait);
        let slot = Some(&self.slots[here()?]).filter(|slot| !slot.is_closed.get())?;
        if slot.channel.get().is_null() {
            let mark = Mark::now();
            slot.channel.set(in_scheduler_context(open));
            if slot.channel.get().is_null() {
                let cause = mark.explain("SPDK could not make an I/O channel");
                return Some(Err(Error::new(ErrorKind::Busy, cause)));
            }
        }
        slot.users.update(|users| users + 1);
        let outcome = call(slot.channel.get());
        slot.users.update(|users| users - 1);
        self.release_if_due(slot);
        Some(outcome)
    }

    /// Call it once. Never parks.
    pub(crate) fn close(self: &Arc<Self>, then: impl FnOnce() + Send + 'static) {
        *self.then.locked() = Some(Box::new(then));
        for reactor in 0..self.slots.len() {
            let this = Arc::clone(self);
            // SPDK's subsystems wait for their channels, so it is still running.
            drop(send(reactor, move || {
                this.slots[reactor].is_closed.set(true);
                this.release_if_due(&this.slots[reactor]);
            }));
        }
    }

    #[inline]
    fn release_if_due(&self, slot: &Slot) {
        if slot.is_closed.get() && slot.users.get() == 0 {
            self.release(slot);
        }
    }

    #[cold]
    fn release(&self, slot: &Slot) {
        if !slot.channel.get().is_null() {
            // SAFETY: the channel was made on this reactor's own thread, which is the current one.
            unsafe { sys::spdk_put_io_channel(slot.channel.replace(ptr::null_mut())) };
        }
        if self.unreleased.fetch_sub(1, AcqRel) == 1 {
            let then = self.then.locked().take();
            drop(then.map(|then| send(0, then)));
        }
    }
}
