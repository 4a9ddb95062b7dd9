//! An asymmetric memory barrier: [`light`] and [`heavy`] order as two `SeqCst` fences do, and all
//! of the cost is on the heavy side, where `membarrier(2)` interrupts the process's other CPUs.

#[cfg(not(loom))]
mod imp {
    use std::sync::OnceLock;
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

    use rustix::io::Errno;
    use rustix::thread::{MembarrierCommand, membarrier};

    /// Whether the kernel allows [`heavy`]. Without it, nothing may rely on [`light`].
    pub(crate) fn is_available() -> bool {
        static AVAILABLE: OnceLock<bool> = OnceLock::new();
        *AVAILABLE.get_or_init(|| {
            membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
                && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
        })
    }

    #[inline(always)]
    pub(crate) fn light() {
        compiler_fence(SeqCst);
    }

    pub(crate) fn heavy() {
        while let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
            if error != Errno::NOMEM {
                eprintln!("rmi: membarrier worked at start-up and now fails ({error}); aborting");
                std::process::abort();
            }
            std::thread::yield_now();
        }
    }
}

/// The two sides meet on one atomic, so that neither pairs with an ordinary fence.
#[cfg(loom)]
mod imp {
    use crate::sys::model::AtomicUsize;
    use std::sync::atomic::Ordering::AcqRel;

    loom::lazy_static! {
        static ref MEETING: AtomicUsize = AtomicUsize::new(0);
    }

    pub(crate) fn is_available() -> bool {
        true
    }

    pub(crate) fn light() {
        MEETING.fetch_add(1, AcqRel);
    }

    pub(crate) fn heavy() {
        MEETING.fetch_add(1, AcqRel);
    }
}

pub(crate) use imp::{heavy, is_available, light};
