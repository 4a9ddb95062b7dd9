//! In interrupt mode, whether a thread is polled or waits for its descriptor.
//!
//! A poller that has no interrupt, such as iSCSI's or a malloc bdev's, keeps its thread's descriptor
//! readable for good. So a thread that never pauses is polled, which real load is better off with too.
//! Polling shows whether it is idle, and then it goes back to interrupts.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use crate::spdk_thread::Thread;
use crate::{log, sys};

const MOST_EVENTS_IN_A_ROW: u32 = 200;
const IDLE_SECONDS: u64 = 1;

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Interrupted {
        events_in_a_row: u32,
    },
    /// In SPDK's ticks.
    Polled {
        busy_at: u64,
    },
}

unsafe extern "C" fn switch(has_interrupts: *mut c_void) {
    // SAFETY: a message runs on its thread, inside a poll, which looks again after the change.
    log::muted(|| unsafe { sys::spdk_thread_set_interrupt_mode(!has_interrupts.is_null()) });
}

impl Mode {
    pub(crate) const FIRST: Self = Self::Interrupted { events_in_a_row: 0 };

    /// Follows each poll. Says whether the thread must be polled again, to take a change of mode.
    ///
    /// # Safety
    /// The caller has polled the thread, which has not exited.
    pub(crate) unsafe fn follow(&mut self, thread: Thread, has_worked: bool) -> bool {
        // SAFETY: passed on from the caller.
        let (now, second) = unsafe {
            (
                sys::spdk_thread_get_last_tsc(thread.as_ptr()),
                sys::spdk_get_ticks_hz(),
            )
        };
        let before = std::mem::discriminant(self);
        *self = match (*self, has_worked) {
            (Self::Interrupted { .. }, false) => Self::FIRST,
            (Self::Interrupted { events_in_a_row }, true)
                if events_in_a_row < MOST_EVENTS_IN_A_ROW =>
            {
                Self::Interrupted {
                    events_in_a_row: events_in_a_row + 1,
                }
            }
            (_, true) => Self::Polled { busy_at: now },
            (Self::Polled { busy_at }, false)
                if now.saturating_sub(busy_at) > IDLE_SECONDS * second =>
            {
                Self::FIRST
            }
            (polled, false) => polled,
        };
        let has_changed = std::mem::discriminant(self) != before;
        if has_changed {
            let has_interrupts =
                ptr::without_provenance_mut(matches!(self, Self::Interrupted { .. }).into());
            // SAFETY: passed on from the caller.
            unsafe { sys::spdk_thread_send_msg(thread.as_ptr(), Some(switch), has_interrupts) };
        }
        has_changed
    }
}
