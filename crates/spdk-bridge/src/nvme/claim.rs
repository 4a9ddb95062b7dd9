//! One user at a time for each controller.
//!
//! SPDK itself lets one driver at a time have a PCI device, which settles any race. But it tells the
//! second that there is no such device, so the checks here give the reason.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rmi_block::block::{Error, ErrorKind, Result};

use super::address::parse;
use crate::lock::Locked;
use crate::sys;

struct Entry {
    id: sys::spdk_nvme_transport_id,
    is_cut_off: AtomicBool,
}

/// The addresses that a `Controller` has. SPDK would give a second one the same fabrics controller,
/// whose namespaces one admin thread would then read while the other rebuilds them.
static CLAIMED: Mutex<Vec<Arc<Entry>>> = Mutex::new(Vec::new());

/// Keeps an address for one `Controller`, until it is dropped.
pub(super) struct Claim(Arc<Entry>);

fn busy(address: &str, why: &str) -> Error {
    Error::new(ErrorKind::Busy, format!("`{address}` {why}"))
}

/// `if_attached` is the reason to give when an ordinary `Controller` has the address.
fn check_unclaimed(
    claimed: &[Arc<Entry>],
    (address, id): (&str, &sys::spdk_nvme_transport_id),
    if_attached: &str,
) -> Result<()> {
    // SAFETY: SPDK only reads the ids, whose strings end.
    let is_same =
        |it: &&Arc<Entry>| unsafe { sys::spdk_nvme_transport_id_compare(id, &it.id) == 0 };
    match claimed.iter().find(is_same) {
        None => Ok(()),
        Some(entry) if entry.is_cut_off.load(Relaxed) => Err(busy(
            address,
            "failed and ignored a reset, so it has been cut off from memory; \
             stop this program, reset or replace the device, and start again",
        )),
        Some(_) => Err(busy(address, if_attached)),
    }
}

/// Fails if a `Controller` has the PCI device at `address`.
pub(super) fn check_free_for_a_bdev(address: &str) -> Result<()> {
    // SPDK reports an address that it cannot parse.
    let Ok(id) = parse(&format!("trtype:PCIe traddr:{address}")) else {
        return Ok(());
    };
    let why = "is attached as an `nvme::Controller`; drop that and its namespaces first";
    check_unclaimed(&CLAIMED.locked(), (address, &id), why)
}

impl Claim {
    pub(super) fn new(address: &str) -> Result<Self> {
        let (id, mut claimed) = (*parse(address)?, CLAIMED.locked());
        let why = "is attached already; share that controller, or first drop it and its namespaces";
        check_unclaimed(&claimed, (address, &id), why)?;
        let is_cut_off = AtomicBool::new(false);
        let entry = Arc::new(Entry { id, is_cut_off });
        claimed.push(Arc::clone(&entry));
        Ok(Self(entry))
    }

    pub(super) fn id(&self) -> &sys::spdk_nvme_transport_id {
        &self.0.id
    }

    /// Fails if the address is that of a PCI device that something else in SPDK has attached. It
    /// may block.
    pub(super) fn check_no_bdev_has(&self, address: &str) -> Result<()> {
        type Search = (sys::spdk_pci_addr, bool);
        unsafe extern "C" fn visit(search: *mut c_void, device: *mut sys::spdk_pci_device) {
            // SAFETY: the caller passes its search, and SPDK a device of its list, which is locked.
            unsafe {
                let (wanted, is_attached) = &mut *search.cast::<Search>();
                *is_attached |= sys::spdk_pci_addr_compare(wanted, &raw const (*device).addr) == 0
                    && (*device).internal.attached;
            }
        }
        let (id, mut search) = (self.id(), Search::default());
        // SAFETY: the id's strings end, and the search outlives the visits.
        unsafe {
            if id.trtype == sys::SPDK_NVME_TRANSPORT_PCIE
                && sys::spdk_pci_addr_parse(&mut search.0, id.traddr.as_ptr()) == 0
            {
                sys::spdk_pci_for_each_device((&raw mut search).cast(), Some(visit));
            }
        }
        let why = "is attached as an NVMe bdev; open that with `Bdev::open`, \
                   or first call `bdev_nvme_detach_controller`";
        if search.1 {
            Err(busy(address, why))
        } else {
            Ok(())
        }
    }

    /// Keeps the address from everyone, for the rest of the process.
    pub(super) fn keep_for_ever(&self) {
        self.0.is_cut_off.store(true, Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.0.is_cut_off.load(Relaxed) {
            CLAIMED.locked().retain(|it| !Arc::ptr_eq(it, &self.0));
        }
    }
}
