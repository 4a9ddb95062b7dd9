//! What SPDK's NVMe bdevs need from us: a timeout, and to keep off a `Controller`'s device.
#![allow(unsafe_code)]

use std::time::Duration;

use super::DEFAULT_TIMEOUT;
use super::claim::check_free_for_a_bdev;
use crate::rpc::{Call, Fault, Reply};
use crate::sys;

/// With SPDK's `timeout_us` of 0, requests to a silent controller never end. Every file that
/// `spdk_tgt` has saved says 0, though nobody chose that, so 0 means our default. The caller is the
/// app thread. SPDK refuses once a controller has been attached.
pub(crate) fn give_bdevs_a_timeout() {
    let mut options = sys::spdk_bdev_nvme_opts::default();
    // SAFETY: SPDK writes within the size.
    unsafe { sys::spdk_bdev_nvme_get_opts(&mut options, size_of_val(&options)) };
    // A keep-alive must find a frozen target first, which takes up to one and a half times its
    // timeout. When an I/O command times out, SPDK blocks the reactor to ask for the target's status.
    let keep_alive = Duration::from_millis(options.keep_alive_timeout_ms.into());
    let (timeout, wanted) = (
        Duration::from_micros(options.timeout_us),
        DEFAULT_TIMEOUT.max(2 * keep_alive),
    );
    if timeout == wanted || ![Duration::ZERO, DEFAULT_TIMEOUT].contains(&timeout) {
        return;
    }
    options.timeout_us = wanted.as_micros() as u64;
    if timeout.is_zero() && options.action_on_timeout == sys::SPDK_BDEV_NVME_TIMEOUT_ACTION_NONE {
        options.action_on_timeout = sys::SPDK_BDEV_NVME_TIMEOUT_ACTION_RESET;
    }
    // SAFETY: SPDK copies the options.
    unsafe { sys::spdk_bdev_nvme_set_opts(&options) };
}

/// The hook of `bdev_nvme_attach_controller`, which refuses the PCI device of a `Controller`.
pub(crate) fn check_attach(call: Call) -> Reply {
    let text = |key: &str| call.params[key].as_str().unwrap_or_default();
    if text("trtype").eq_ignore_ascii_case("PCIe") {
        check_free_for_a_bdev(text("traddr"))
            .map_err(|error| Fault::new(-libc::EBUSY, error.to_string()))?;
    }
    call.proceed()
}
