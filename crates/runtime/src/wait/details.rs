//! A thread's name, class and token. Most threads have none, and so start without taking a lock.
#![allow(unsafe_code)]

use std::mem::{self, offset_of};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use super::identity::Thread;
use super::latch::Latch;
use super::lock::Lock;
use super::token::{CancelToken, Cancellation};
use crate::switch::Running;

#[derive(Clone, Default)]
pub(crate) struct Details {
    pub(crate) named: Option<Thread>,
    /// The id of the class, or 0.
    pub(crate) class: u64,
    pub(crate) is_on_reserve: bool,
    pub(crate) token: Option<CancelToken>,
}

/// Anyone reads the details, under the lock. Only the parker's owner changes them.
pub(super) struct DetailsSlot {
    /// Whether they may have been changed.
    is_used: AtomicBool,
    /// The event of the token in `details`, or null. The owner looks at it without the lock.
    cancellation: AtomicPtr<Cancellation>,
    /// The address and the length of the name, for the debugger.
    name: [AtomicUsize; 2],
    details: Lock<Details>,
}

impl DetailsSlot {
    pub(super) const NAME_OFFSET: usize = offset_of!(Self, name);

    pub(super) fn new() -> Self {
        Self {
            is_used: AtomicBool::new(false),
            cancellation: AtomicPtr::default(),
            name: Default::default(),
            details: Lock::new(Details::default()),
        }
    }

    pub(super) fn read(&self) -> Details {
        self.details.lock().clone()
    }

    /// For the parker's owner, or for whoever has a parker with none.
    #[inline(always)]
    pub(super) fn clear(&self) {
        if self.is_used.load(Relaxed) {
            self.clear_used();
        }
    }

    #[inline(never)]
    fn clear_used(&self) {
        self.name[1].store(0, Relaxed);
        let details = self.change(mem::take);
        self.is_used.store(false, Relaxed);
        drop(details);
    }

    /// `change` drops no token, and so `cancellation` never dangles.
    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut Details) -> R) -> R {
        self.is_used.store(true, Relaxed);
        let mut details = self.details.lock();
        let result = change(&mut details);
        let event = details
            .token
            .as_ref()
            .map_or(ptr::null(), |it| it.cancellation());
        self.cancellation.store(event.cast_mut(), Relaxed);
        result
    }
}

impl Running {
    #[inline(always)]
    fn details(self) -> &'static DetailsSlot {
        &self.parker().label.details
    }

    pub(crate) fn set_details(self, details: Details) {
        let slot = self.details();
        if let Some(name) = details.named.as_ref().and_then(Thread::name) {
            slot.name[0].store(name.as_ptr().addr(), Relaxed);
            slot.name[1].store(name.len(), Relaxed);
        }
        slot.change(|it| mem::replace(it, details));
    }

    pub(crate) fn replace_token(self, token: Option<CancelToken>) -> Option<CancelToken> {
        self.details()
            .change(|it| mem::replace(&mut it.token, token))
    }

    #[inline]
    pub(crate) fn token(self) -> Option<CancelToken> {
        self.is_cancelled()?;
        self.details().details.lock().token.clone()
    }

    /// Whether the caller's token is cancelled, if it has one.
    #[inline(always)]
    pub(crate) fn is_cancelled(self) -> Option<bool> {
        // SAFETY: the token in the details keeps the event alive, and only the caller replaces that
        // (rule P2).
        unsafe { self.details().cancellation.load(Relaxed).as_ref() }.map(Latch::is_set)
    }
}
