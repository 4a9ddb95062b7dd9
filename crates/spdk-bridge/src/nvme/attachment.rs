//! Finding, attaching and detaching controllers.
//!
//! SPDK's calls for that block, and the target may be on our own reactors. So each controller has
//! an OS thread that makes them, and polls its admin queue in between.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{ptr, thread};

use rmi_block::block::{Error, ErrorKind, Result};
use rmi_io::raw::off_reactor;
use rmi_sync::oneshot::{Reader, oneshot};

use super::identity::{Identity, NamespaceIdentity, address_of, identify};
use super::namespace::Facts;
use super::queues::Queues;
use crate::handles::Listing;
use crate::host::host;
use crate::lock::Locked;
use crate::log::Mark;
use crate::{framework, sys};

/// Often enough for any keep-alive.
const ADMIN_PERIOD: Duration = Duration::from_millis(100);

pub(super) struct Attachment {
    pub(super) identity: Identity,
    /// In the order of the identity's.
    pub(super) namespaces: Vec<Facts>,
    pub(super) are_replaced: Arc<[AtomicBool]>,
    pub(super) queues: Arc<Queues>,
    /// Dropping the first detaches, and the second is dropped after that.
    keeper: Option<(mpsc::Sender<()>, Reader<()>)>,
    _listing: Listing,
}

/// The addresses that are attached. SPDK would give a second caller the same controller, whose
/// namespaces one admin thread would then read while the other rebuilds them.
static CLAIMED: Mutex<Vec<Arc<sys::spdk_nvme_transport_id>>> = Mutex::new(Vec::new());

struct Claim(Arc<sys::spdk_nvme_transport_id>);

impl Claim {
    fn new(address: &str) -> Result<Self> {
        let id = Arc::from(parse(address)?);
        let mut claimed = CLAIMED.locked();
        // SAFETY: SPDK only reads the ids, whose strings end.
        let is_same =
            |other: &Arc<_>| unsafe { sys::spdk_nvme_transport_id_compare(&*id, &**other) == 0 };
        if claimed.iter().any(is_same) {
            let message = format!(
                "`{address}` is attached already; share that controller, or first drop it and its namespaces"
            );
            return Err(Error::new(ErrorKind::Busy, message));
        }
        claimed.push(Arc::clone(&id));
        Ok(Self(id))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claimed = CLAIMED.locked();
        claimed.retain(|id| !Arc::ptr_eq(id, &self.0));
    }
}

fn parse(address: &str) -> Result<Box<sys::spdk_nvme_transport_id>> {
    let is_pci = !address.to_ascii_lowercase().contains("trtype");
    let text = if is_pci {
        format!("trtype:PCIe traddr:{address}")
    } else {
        address.to_owned()
    };
    let mut id = Box::<sys::spdk_nvme_transport_id>::default();
    let mut pci = sys::spdk_pci_addr::default();
    // SAFETY: SPDK reads the text, and writes strings that end within the id.
    let is_valid = CString::new(text).is_ok_and(|text| unsafe {
        sys::spdk_nvme_transport_id_parse(&mut *id, text.as_ptr()) == 0
            && (!is_pci
                || address.matches('.').count() == 1
                    && sys::spdk_pci_addr_parse(&mut pci, id.traddr.as_ptr()) == 0)
    });
    if !is_valid {
        let message = format!(
            "`{address}` is no NVMe address; write 0000:01:00.0, or `trtype:TCP traddr:HOST trsvcid:PORT subnqn:NAME`"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    if id.trtype != sys::SPDK_NVME_TRANSPORT_PCIE && id.adrfam == 0 {
        let is_v6 = id.traddr.contains(&(b':' as _));
        id.adrfam = if is_v6 {
            sys::SPDK_NVMF_ADRFAM_IPV6
        } else {
            sys::SPDK_NVMF_ADRFAM_IPV4
        };
    }
    Ok(id)
}

#[track_caller]
pub(super) fn probe(address: &str) -> Result<Vec<String>> {
    unsafe extern "C" fn note(
        found: *mut c_void,
        id: *const sys::spdk_nvme_transport_id,
        _: *mut sys::spdk_nvme_ctrlr_opts,
    ) -> bool {
        // SAFETY: `probe` passes its vector, and SPDK an id.
        unsafe { (*found.cast::<Vec<String>>()).push(address_of(id)) };
        false
    }
    framework::check_running()?;
    let (mut id, mark, mut found) = (parse(address)?, Mark::now(), Vec::<String>::new());
    if id.trtype != sys::SPDK_NVME_TRANSPORT_PCIE && id.subnqn[0] == 0 {
        let discovery = sys::SPDK_NVMF_DISCOVERY_NQN.iter();
        id.subnqn
            .iter_mut()
            .zip(discovery)
            .for_each(|(to, &from)| *to = from as _);
    }
    let status = off_reactor(|| {
        // SAFETY: the id and the vector outlive the call, which attaches nothing.
        Ok(unsafe { sys::spdk_nvme_probe(&*id, (&raw mut found).cast(), Some(note), None, None) })
    })?;
    let failed = || {
        Error::new(
            ErrorKind::Offline,
            mark.explain(format!("could not probe `{address}`")),
        )
    };
    (status == 0).then_some(found).ok_or_else(failed)
}

fn note_changes(first: &Identity, now: &Identity, are_replaced: &[AtomicBool]) {
    let nature = |it: &NamespaceIdentity| (it.id, it.block_size, it.metadata_size, it.uuid.clone());
    for (namespace, is_replaced) in first.namespaces.iter().zip(are_replaced) {
        is_replaced.fetch_or(
            now.namespaces
                .iter()
                .all(|it| nature(it) != nature(namespace)),
            Relaxed,
        );
    }
}

impl Attachment {
    #[track_caller]
    pub(super) fn new(address: &str) -> Result<Arc<Self>> {
        framework::check_running()?;
        let (claim, runtime, mark) = (Claim::new(address)?, &host()?.runtime, Mark::now());
        let ((report, outcome), (alive, gone), (wanted, unwanted)) =
            (oneshot(), oneshot(), mpsc::channel::<()>());
        // SAFETY: this thread alone attaches and detaches. It frees the queue pairs once the
        // attachment has been dropped, and so no request is in flight.
        let keep = move || unsafe {
            drop(rmi_runtime::raw::pin_to(
                host().map_or(&[], |host| &host.allowed_cpus),
            ));
            let controller = sys::spdk_nvme_connect(&*claim.0, ptr::null(), 0);
            if controller.is_null() {
                // Before the caller hears of the failure, since it may try again at once.
                return drop(claim);
            }
            if let Some(queues) = Queues::new(controller, runtime.reactors()) {
                let identity = identify(controller);
                let namespaces = Vec::from_iter(
                    identity
                        .namespaces
                        .iter()
                        .map(|it| Facts::of(controller, it.id)),
                );
                let are_replaced: Arc<[AtomicBool]> =
                    namespaces.iter().map(|_| false.into()).collect();
                let shared = (Arc::clone(&are_replaced), Arc::clone(&queues));
                drop(report.write((identity.clone(), namespaces, shared)));
                while unwanted.recv_timeout(ADMIN_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    if sys::spdk_nvme_ctrlr_process_admin_completions(controller) > 0 {
                        note_changes(&identity, &identify(controller), &are_replaced);
                    }
                }
                queues.free();
            }
            sys::spdk_nvme_detach(controller);
            drop((claim, alive));
        };
        thread::Builder::new()
            .name("rmi-nvme-admin".to_owned())
            .spawn(keep)?;
        let failed = |_| {
            Error::new(
                ErrorKind::Offline,
                mark.explain(format!("could not attach `{address}`")),
            )
        };
        let (identity, namespaces, (are_replaced, queues)) = outcome.read().map_err(failed)?;
        let _listing = Listing::new("the NVMe controller", address);
        Ok(Arc::new(Self {
            identity,
            namespaces,
            are_replaced,
            queues,
            keeper: Some((wanted, gone)),
            _listing,
        }))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some((wanted, gone)) = self.keeper.take() {
            drop(wanted);
            if rmi_runtime::raw::may_park() {
                let _ = gone.read();
            }
        }
    }
}
