//! What a TCP socket still has to deliver.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

/// The bytes that the peer has not acknowledged, or 0 if the kernel does not say.
pub(crate) fn unsent_bytes(socket: impl AsFd) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}
