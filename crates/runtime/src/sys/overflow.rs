//! Turns a fault in a stack's guard into an abort that names the thread.
#![allow(unsafe_code)]

use std::io;
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use super::memory::Mapping;

const SIGNAL_STACK_BYTES: usize = 64 << 10;

/// Describes the overflow that a fault at an address stands for, if it is one. It runs in a signal
/// handler, so it neither allocates nor locks.
pub(crate) type Describe = fn(usize, &mut dyn io::Write) -> bool;

/// Ours, and the action that it has replaced.
static HANDLERS: OnceLock<(Describe, libc::sigaction)> = OnceLock::new();

/// Runs `f` with overflows on this OS thread reported. Every call passes the same `describe`.
pub(crate) fn reporting<R>(
    signal_stack: &SignalStack,
    describe: Describe,
    f: impl FnOnce() -> R,
) -> R {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| install(describe));
    let addresses = signal_stack.0.addresses();
    let ours = libc::stack_t {
        ss_sp: ptr::with_exposed_provenance_mut(addresses.start),
        ss_flags: 0,
        ss_size: addresses.len(),
    };
    let mut before = ours;
    // SAFETY: the memory is borrowed until the former stack is back, and `f` cannot skip that.
    unsafe {
        libc::sigaltstack(&ours, &mut before);
        let result = super::abort_on_unwind(f);
        libc::sigaltstack(&before, ptr::null_mut());
        result
    }
}

/// Where the handler runs, since the faulting stack is full.
pub(crate) struct SignalStack(Mapping);

impl SignalStack {
    pub(crate) fn new() -> io::Result<Self> {
        Mapping::new(SIGNAL_STACK_BYTES).map(Self)
    }
}

fn install(describe: Describe) {
    // SAFETY: all-zero is a valid `sigaction`, and `on_fault` has the form that `SA_SIGINFO` needs.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGSEGV, ptr::null(), &mut action);
        HANDLERS.get_or_init(|| (describe, action));
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &action, ptr::null_mut());
    }
}

type InfoHandler = unsafe extern "C" fn(libc::c_int, *mut libc::siginfo_t, *mut libc::c_void);
type PlainHandler = unsafe extern "C" fn(libc::c_int);

unsafe extern "C" fn on_fault(
    signal: libc::c_int,
    info: *mut libc::siginfo_t,
    registers: *mut libc::c_void,
) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() }.addr();
    let Some((describe, previous)) = HANDLERS.get() else {
        std::process::abort()
    };
    let mut text = io::Cursor::new([0; 1024]);
    if describe(address, &mut text) {
        let _ = rustix::io::write(
            rustix::stdio::stderr(),
            &text.get_ref()[..text.position() as usize],
        );
        std::process::abort();
    }
    // SAFETY: the arguments are the kernel's.
    unsafe {
        if let libc::SIG_DFL | libc::SIG_IGN = previous.sa_sigaction {
            libc::sigaction(signal, previous, ptr::null_mut());
            libc::raise(signal);
        }
        call_handler(previous, signal, info, registers);
    }
}

/// Calls the function of an action that has been replaced, if it has one.
///
/// # Safety
/// The kernel gave the action, and the other arguments to a handler that is running.
pub(super) unsafe fn call_handler(
    action: &libc::sigaction,
    signal: libc::c_int,
    info: *mut libc::siginfo_t,
    registers: *mut libc::c_void,
) {
    // SAFETY: the function is called in the form that its flags declare.
    unsafe {
        match action.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {}
            handler if action.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, InfoHandler>(handler)(signal, info, registers);
            }
            handler => mem::transmute::<usize, PlainHandler>(handler)(signal),
        }
    }
}
