//! An asymmetric memory barrier: [`light`] and [`heavy`] order as two `SeqCst` fences do, and all
//! of the cost is on the heavy side, where `membarrier(2)` interrupts the process's other CPUs.
#![allow(unsafe_code)]

#[cfg(not(loom))]
mod imp {
    use std::sync::OnceLock;
    use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

    fn membarrier(command: libc::c_int) -> bool {
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }

    /// Whether the kernel allows [`heavy`]. Without it, nothing may rely on [`light`].
    pub(crate) fn is_available() -> bool {
        static AVAILABLE: OnceLock<bool> = OnceLock::new();
        *AVAILABLE.get_or_init(|| {
            membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
                && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
        })
    }

    #[inline(always)]
    pub(crate) fn light() {
        compiler_fence(SeqCst);
    }

    pub(crate) fn heavy() {
        while !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
            let error = std::io::Error::last_os_error();
            if error.raw_os_error() != Some(libc::ENOMEM) {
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
    use crate::model::AtomicUsize;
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
