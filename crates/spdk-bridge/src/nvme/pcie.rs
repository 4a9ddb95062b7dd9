//! Noticing that a PCIe controller has failed, and keeping it away from memory afterwards.
#![allow(unsafe_code)]

use std::path::Path;
use std::ptr::NonNull;
use std::thread;
use std::time::{Duration, Instant};

use super::health::Failure;
use crate::sys;

/// How long a failed controller gets to reset itself.
const RESET_LIMIT: Duration = Duration::from_secs(5);

/// The PCI command register, and two of its bits.
const COMMAND: u32 = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;

/// Bits of NVMe's registers CC and CSTS.
const ENABLED: u32 = 1;
const READY: u32 = 1;
const FATAL: u32 = 1 << 1;

/// Why a controller can no longer reach memory.
#[derive(PartialEq, Eq)]
pub(super) enum Stopped {
    /// It has been reset or disconnected, or is gone. Its commands are forgotten.
    ForGood,
    /// Its bus mastering is off, but it may still have commands. A new attachment would turn bus
    /// mastering on before its reset, so the controller must never be detached.
    CutOff,
}

/// An attached controller on PCIe.
pub(super) struct Pcie {
    controller: *mut sys::spdk_nvme_ctrlr,
    device: NonNull<sys::spdk_pci_device>,
}

impl Pcie {
    /// `None` for another transport.
    ///
    /// # Safety
    /// The controller stays attached while the result is in use, and this thread polls its admin queue.
    pub(super) unsafe fn of(controller: *mut sys::spdk_nvme_ctrlr) -> Option<Self> {
        // SAFETY: passed on from the caller.
        let device = NonNull::new(unsafe { sys::spdk_nvme_ctrlr_get_pci_device(controller) })?;
        Some(Self { controller, device })
    }

    /// CC and CSTS. A register that cannot be read has every bit set.
    fn registers(&self) -> (u32, u32) {
        // SAFETY: the controller is attached, and any bits are valid for `raw`.
        unsafe {
            (
                sys::spdk_nvme_ctrlr_get_regs_cc(self.controller).raw,
                sys::spdk_nvme_ctrlr_get_regs_csts(self.controller).raw,
            )
        }
    }

    fn command(&self) -> Option<u16> {
        let mut value = 0;
        // SAFETY: the device lives as long as its controller.
        let status =
            unsafe { sys::spdk_pci_device_cfg_read16(self.device.as_ptr(), &mut value, COMMAND) };
        (status == 0).then_some(value)
    }

    pub(super) fn failure(&self) -> Option<Failure> {
        // SAFETY: the device lives as long as its controller.
        let is_removed = unsafe { sys::spdk_pci_device_is_removed(self.device.as_ptr()) };
        match self.registers().1 {
            status if is_removed || status == u32::MAX => Some(Failure::Removed),
            status if status & (READY | FATAL) != READY => Some(Failure::Fatal),
            _ => None,
        }
    }

    /// Returns whether the controller confirms that it has been reset.
    ///
    /// # Safety
    /// Nothing uses its I/O queues, now or later, except to free them.
    unsafe fn reset(&self) -> bool {
        let deadline = Instant::now() + RESET_LIMIT;
        // SAFETY: passed on from the caller. The admin queue gives an error once the reset is over.
        unsafe {
            if sys::spdk_nvme_ctrlr_disconnect(self.controller) == 0 {
                while sys::spdk_nvme_ctrlr_process_admin_completions(self.controller) >= 0
                    && Instant::now() < deadline
                {
                    thread::sleep(Duration::from_millis(1));
                }
            }
        }
        let (configuration, status) = self.registers();
        // With its memory space off, what is read is not from the controller.
        let is_answering = self.command().is_some_and(|it| it & MEMORY_SPACE != 0);
        is_answering && configuration & ENABLED == 0 && status & (READY | FATAL) == 0
    }

    /// Turns bus mastering off, and reads that back. On PCIe the answer cannot overtake the device's
    /// earlier writes. `None` if the device does not confirm it.
    fn cut_off(&self) -> Option<Stopped> {
        let device = self.device.as_ptr();
        if let Some(command) = self.command().filter(|&it| it != u16::MAX) {
            // SAFETY: the device lives as long as its controller, and this only takes a right away.
            unsafe { sys::spdk_pci_device_cfg_write16(device, command & !BUS_MASTER, COMMAND) };
        }
        match self.command() {
            // Nothing answers on the link.
            Some(u16::MAX) => Some(Stopped::ForGood),
            Some(command) => (command & BUS_MASTER == 0).then_some(Stopped::CutOff),
            None => self.is_unlisted().then_some(Stopped::ForGood),
        }
    }

    fn address(&self) -> String {
        // SAFETY: the device lives as long as its controller.
        let it = unsafe { sys::spdk_pci_device_get_addr(self.device.as_ptr()) };
        format!(
            "{:04x}:{:02x}:{:02x}.{:x}",
            it.domain, it.bus, it.dev, it.func
        )
    }

    /// Whether the kernel has removed the device, which turns its bus mastering off.
    fn is_unlisted(&self) -> bool {
        let devices = Path::new("/sys/bus/pci/devices");
        devices.is_dir() && matches!(devices.join(self.address()).try_exists(), Ok(false))
    }

    /// Blocks until the controller is known to be unable to reach memory.
    ///
    /// # Safety
    /// Nothing uses its I/O queues, now or later, except to free them.
    pub(super) unsafe fn stop(&self) -> Stopped {
        // SAFETY: passed on from the caller.
        let is_reset = unsafe { self.reset() };
        let mut stopped = self.cut_off();
        if is_reset {
            return Stopped::ForGood;
        }
        if stopped.is_none() {
            tracing::error!(
                "the NVMe controller {} ignores a reset and keeps its bus mastering on; \
                 its requests wait until it obeys or is removed",
                self.address()
            );
        }
        loop {
            match stopped {
                Some(stopped) => return stopped,
                None => thread::sleep(Duration::from_millis(100)),
            }
            stopped = self.cut_off();
        }
    }
}
