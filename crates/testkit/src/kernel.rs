//! Makes the kernel look older or stricter to the calling OS thread and those that it starts.
//! That cannot be undone, so it is for child processes.
#![allow(unsafe_code)]

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};

// Offsets in `seccomp_data`, on little-endian machines.
const CALL: u32 = 0;
const THIRD_ARGUMENT: u32 = 32;

fn instruction(code: u32, k: u32, jf: u8) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt: 0, jf, k }
}

fn load(offset: u32) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0)
}

fn unless_equal_skip(value: libc::c_long, skipped: u8) -> sock_filter {
    instruction(BPF_JMP | BPF_JEQ | BPF_K, value as u32, skipped)
}

fn answer(action: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, action, 0)
}

fn install(filter: &[sock_filter]) {
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_ptr().cast_mut(),
    };
    // SAFETY: the program points to `len` instructions, which the kernel only reads.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        let mode = libc::SECCOMP_MODE_FILTER;
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &program), 0);
    }
}

/// As before Linux 6.13.
pub fn without_guard_regions() {
    const MADV_GUARD_INSTALL: libc::c_long = 102;
    // It has neither them nor seccomp.
    if std::env::var_os("RMI_TEST_EMULATOR").is_some() {
        return;
    }
    install(&[
        load(CALL),
        unless_equal_skip(libc::SYS_madvise, 3),
        load(THIRD_ARGUMENT),
        unless_equal_skip(MADV_GUARD_INSTALL, 1),
        answer(libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32),
        answer(libc::SECCOMP_RET_ALLOW),
    ]);
}

/// Makes one system call fail with `ENOSYS`.
pub fn without(call: libc::c_long) {
    install(&[
        load(CALL),
        unless_equal_skip(call, 1),
        answer(libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        answer(libc::SECCOMP_RET_ALLOW),
    ]);
}

/// Runs `f` on an OS thread for which `calls` fail, as they do for all that it starts. The caller
/// is left as it was.
pub fn confined<T: Send>(calls: &[libc::c_long], f: impl FnOnce() -> T + Send) -> T {
    let name = std::thread::current().name().unwrap_or("?").to_owned();
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .name(name)
            .spawn_scoped(scope, || {
                calls.iter().copied().for_each(without);
                f()
            });
        thread.unwrap().join()
    });
    outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

/// The pages of a file that are not yet on its disk. It needs Linux 6.5.
pub fn unsynced_pages(file: &std::fs::File) -> u64 {
    const SYS_CACHESTAT: libc::c_long = 451;
    let (whole_file, mut pages) = ([0u64; 2], [0u64; 5]);
    let fd = std::os::fd::AsRawFd::as_raw_fd(file);
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
    let status = unsafe { libc::syscall(SYS_CACHESTAT, fd, &whole_file, &mut pages, 0) };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    let [_cached, dirty, being_written, ..] = pages;
    dirty + being_written
}

/// Runs `f` and exits with its status. Any system call meanwhile kills the process, except for
/// reading the clock, which is one only on machines without a usable cycle counter.
pub fn exit_after_no_system_calls(f: impl FnOnce() -> i32) -> ! {
    install(&[
        load(CALL),
        unless_equal_skip(libc::SYS_exit_group, 1),
        answer(libc::SECCOMP_RET_ALLOW),
        unless_equal_skip(libc::SYS_clock_gettime, 1),
        answer(libc::SECCOMP_RET_ALLOW),
        answer(libc::SECCOMP_RET_KILL_PROCESS),
    ]);
    let status = f();
    // SAFETY: the call takes no pointers.
    unsafe { libc::_exit(status) }
}
