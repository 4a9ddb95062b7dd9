//! How much one deallocation may cover. A controller may skip the excess and report success.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::time::Duration;
use std::{ptr, thread};

use super::health::{Failure, Health};
use crate::sys;

const IDENTIFY_LEN: usize = 4096;

/// Identify's CNS for a controller's data in one command set. With no CSI that is the NVM set.
const CONTROLLER_IN_COMMAND_SET: u32 = 6;

/// An older controller reads only the low bits of CNS, and would answer another question.
const VERSION_1_2: u32 = 0x0001_0200;

/// Whether the command succeeded, once it has ended.
type Outcome = Cell<Option<bool>>;

unsafe extern "C" fn on_done(outcome: *mut c_void, completion: *const sys::spdk_nvme_cpl) {
    // SAFETY: the outcome is freed only after this call. The status is a completion's last 16 bits.
    unsafe {
        let status = completion.cast::<u16>().add(7).read_unaligned();
        (*outcome.cast::<Outcome>()).set(Some(status & 0x0FFE == 0));
    }
}

/// The most blocks in a deallocation of one range, if the controller states a limit. Blocks.
///
/// # Safety
/// The controller is attached, this is its admin thread, and a timeout fails `health`.
pub(super) unsafe fn longest_deallocation(
    controller: *mut sys::spdk_nvme_ctrlr,
    health: &Health,
) -> Option<u64> {
    // SAFETY: passed on from the caller. Any bits are valid for `raw`.
    if unsafe { sys::spdk_nvme_ctrlr_get_regs_vs(controller).raw } < VERSION_1_2 {
        return None;
    }
    // SAFETY: SPDK's environment has been set up.
    let data = unsafe { sys::spdk_dma_zmalloc(IDENTIFY_LEN, IDENTIFY_LEN, ptr::null_mut()) };
    if data.is_null() {
        return None;
    }
    let (mut words, outcome) = ([0; 16], Box::into_raw(Box::new(Outcome::new(None))));
    (words[0], words[10]) = (sys::SPDK_NVME_OPC_IDENTIFY, CONTROLLER_IN_COMMAND_SET);
    // SAFETY: passed on from the caller. A command is 16 words, and is copied. The data and the
    // outcome are freed only once the command has been refused or has ended.
    unsafe {
        let mut command = std::mem::transmute::<[u32; 16], sys::spdk_nvme_cmd>(words);
        let (len, argument) = (IDENTIFY_LEN as u32, outcome.cast());
        if sys::spdk_nvme_ctrlr_cmd_admin_raw(
            controller,
            &mut command,
            data,
            len,
            Some(on_done),
            argument,
        ) != 0
        {
            (*outcome).set(Some(false));
        }
        while (*outcome).get().is_none() {
            if sys::spdk_nvme_ctrlr_process_admin_completions(controller) < 0 {
                health.fail(Failure::Disconnected);
            }
            if health.has_failed() {
                // The device may still write the data, so it is never freed.
                return None;
            }
            thread::sleep(Duration::from_micros(100));
        }
        let has_succeeded = Box::from_raw(outcome).get() == Some(true);
        // DMRSL is for each range, and DMSL for all of them together. 0 is no limit.
        let dmrsl = u32::from_le(data.byte_add(4).cast::<u32>().read());
        let dmsl = u64::from_le(data.byte_add(8).cast::<u64>().read());
        sys::spdk_dma_free(data);
        let limits = [dmrsl.into(), dmsl].into_iter();
        limits.filter(|&limit| has_succeeded && limit != 0).min()
    }
}
