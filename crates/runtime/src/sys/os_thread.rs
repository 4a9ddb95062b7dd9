//! Looking at another OS thread of this process, and interrupting it.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::sync::OnceLock;
use std::time::Duration;
use std::{mem, ptr};

use super::snapshot::Registers;

/// Ignored by default, and so harmless if it goes astray.
const SIGNAL: c_int = libc::SIGURG;

/// Says whether it was expecting the signal.
type Handler = fn(&Registers) -> bool;

/// Ours, and the one that it has replaced.
static HANDLERS: OnceLock<(Handler, libc::sigaction)> = OnceLock::new();

/// It stays safe to use after the OS thread has ended.
pub(crate) struct OsThread {
    id: libc::pid_t,
    clock: libc::clockid_t,
    stat_path: String,
}

impl OsThread {
    pub(crate) fn current() -> Self {
        let mut clock = 0;
        // SAFETY: the calling thread is alive.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        let id = rustix::thread::gettid().as_raw_pid();
        let stat_path = format!("/proc/self/task/{id}/stat");
        Self {
            id,
            clock,
            stat_path,
        }
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        let mut time = libc::timespec::default();
        // SAFETY: the kernel writes one `timespec`, or refuses the clock.
        unsafe { libc::clock_gettime(self.clock, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    /// Whether it waits in the kernel, for something other than a CPU. Does not allocate.
    pub(crate) fn is_blocked(&self) -> bool {
        let mut stat = [0; 64];
        let len = File::open(&self.stat_path).and_then(|mut file| file.read(&mut stat));
        let after_name = stat[..len.unwrap_or(0)].rsplit(|&byte| byte == b')').next();
        matches!(after_name, Some([_, b'S' | b'D', ..]))
    }

    /// Has it run `handler` as a signal handler. Every call passes the same one.
    pub(crate) fn interrupt(&self, handler: Handler) {
        HANDLERS.get_or_init(|| (handler, install()));
        let process = rustix::process::getpid().as_raw_pid();
        // SAFETY: the call takes no pointers, and the signal reaches no other process.
        unsafe { libc::syscall(libc::SYS_tgkill, process, self.id, SIGNAL) };
    }
}

fn install() -> libc::sigaction {
    // SAFETY: all-zero is a valid `sigaction`, and `on_signal` has the form that `SA_SIGINFO` needs.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, libc::sigaction) = mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(SIGNAL, &action, &mut previous);
        previous
    }
}

unsafe extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, registers: *mut c_void) {
    let Some((handler, previous)) = HANDLERS.get() else {
        return;
    };
    // SAFETY: the kernel passes a valid `siginfo_t` and context, and `errno` is this OS thread's.
    unsafe {
        let errno = ptr::read(libc::__errno_location());
        let is_ours =
            (*info).si_code == libc::SI_TKILL && handler(&Registers::of_signal(registers.cast()));
        ptr::write(libc::__errno_location(), errno);
        if !is_ours {
            super::overflow::call_handler(previous, signal, info, registers);
        }
    }
}
