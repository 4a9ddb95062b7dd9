//! Which CPUs an OS thread runs on.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::thread::JoinHandle;

/// The kernel's largest configuration. `libc::cpu_set_t` and rustix's `CpuSet` stop at 1,024.
const MAX_CPUS: usize = 8192;
const WORD_BITS: usize = usize::BITS as usize;
type Mask = [usize; MAX_CPUS / WORD_BITS];

/// The CPUs that the calling OS thread may run on, in ascending order.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes at most the given size.
    if unsafe { libc::sched_getaffinity(0, size_of::<Mask>(), mask.as_mut_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let is_set = |cpu: &usize| (mask[cpu / WORD_BITS] >> (cpu % WORD_BITS)) & 1 == 1;
    Ok((0..MAX_CPUS).filter(is_set).collect())
}

/// Confines the calling OS thread to `cpus`.
pub fn pin_to(cpus: &[usize]) -> io::Result<()> {
    // SAFETY: the calling thread is alive.
    unsafe { set(libc::pthread_self(), cpus) }
}

/// Confines another OS thread to `cpus`. If that has ended, glibc confines the caller instead.
pub(crate) fn pin_other(thread: &JoinHandle<()>, cpus: &[usize]) -> io::Result<()> {
    // SAFETY: the handle keeps the thread from being joined or detached.
    unsafe { set(thread.as_pthread_t() as libc::pthread_t, cpus) }
}

/// # Safety
/// `thread` is a valid thread id.
unsafe fn set(thread: libc::pthread_t, cpus: &[usize]) -> io::Result<()> {
    let mut mask: Mask = [0; _];
    for &cpu in cpus.iter().filter(|&&cpu| cpu < MAX_CPUS) {
        mask[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
    }
    // SAFETY: the mask has the given size, and the caller vouches for the id.
    match unsafe { libc::pthread_setaffinity_np(thread, size_of::<Mask>(), mask.as_ptr().cast()) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}
