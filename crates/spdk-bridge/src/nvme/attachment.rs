//! What a `Controller` and its namespaces share, and the start of its admin thread.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use rmi_block::block::{Error, ErrorKind, Result};
use rmi_runtime::now;
use rmi_sync::oneshot::{Reader, oneshot};
use rmi_sync::queue::{RecvTimeoutError, TryRecvError};

use super::admin::{Admin, Attached};
use super::claim::Claim;
use super::health::Health;
use crate::framework;
use crate::handles::Listing;
use crate::host::host;
use crate::lock::Locked;
use crate::log::Mark;

pub(super) struct Attachment {
    pub(super) attached: Attached,
    pub(super) address: String,
    /// Dropping the first detaches, and the second is dropped after that.
    admin_thread: Option<(mpsc::Sender<()>, Reader<()>)>,
    _listing: Listing,
}

impl Attachment {
    #[track_caller]
    pub(super) fn new(address: &str, timeout: Duration) -> Result<Arc<Self>> {
        framework::check_running()?;
        let (claim, host, mark) = (Claim::new(address)?, host()?, Mark::now());
        let ((report, outcome), (alive, gone), (handle, handles)) =
            (oneshot(), oneshot(), mpsc::channel::<()>());
        let (name, health) = (address.to_owned(), Health::new(address));
        let failed = move |why: &str| {
            let message = mark.explain(format!("could not attach `{name}`{why}"));
            Error::new(ErrorKind::Offline, message)
        };
        let name = address.to_owned();
        let administer = move || {
            drop(rmi_runtime::raw::hosting::pin_to(&host.allowed_cpus));
            let admin = claim.check_no_bdev_has(&name).and_then(|()| {
                Admin::attach(&claim, health, host.runtime.reactors(), timeout)
                    // A bdev may have come first in the meantime.
                    .ok_or_else(|| claim.check_no_bdev_has(&name).err().unwrap_or(failed("")))
            });
            match admin {
                Ok(admin) => {
                    let attached = admin.attached().map_err(|why| failed(&format!(": {why}")));
                    drop(report.write(attached));
                    // SAFETY: a request borrows the attachment, which has the sender.
                    unsafe { admin.run(&handles, &claim) };
                }
                Err(error) => drop(report.write(Err(error))),
            }
            // The claim lasts as long as the handles do, even if the controller has failed.
            let _ = handles.recv();
            drop((claim, alive));
        };
        thread::Builder::new()
            .name("rmi-nvme-admin".to_owned())
            .spawn(administer)?;
        let panicked = |_| Error::new(ErrorKind::Io, "the NVMe admin thread has panicked");
        let attached = match outcome.read().map_err(panicked)? {
            Ok(attached) => attached,
            Err(error) => {
                // The caller may try again at once, so the claim must have been dropped.
                drop(handle);
                let _ = gone.read();
                return Err(error);
            }
        };
        Ok(Arc::new(Self {
            attached,
            admin_thread: Some((handle, gone)),
            address: address.to_owned(),
            _listing: Listing::new("the NVMe controller", address),
        }))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.attached.queues.retire();
        if let Some((handle, gone)) = self.admin_thread.take() {
            drop(handle);
            if rmi_runtime::raw::waiting::may_park() {
                let _ = gone.read();
            } else {
                let mut detaching = DETACHING.locked();
                detaching.retain(|gone| gone.try_read() == Err(TryRecvError::Empty));
                detaching.push(gone);
            }
        }
    }
}

/// The ends of the admin threads whose last handle was dropped where it could not wait for them.
static DETACHING: Mutex<Vec<Reader<()>>> = Mutex::new(Vec::new());

/// Parks until every dropped controller is detached, and returns false if `timeout` ends first.
pub(crate) fn wait_for_detachments(timeout: Duration) -> bool {
    let began = now();
    let detaching = std::mem::take(&mut *DETACHING.locked());
    detaching.iter().all(|gone| {
        gone.read_timeout(timeout.saturating_sub(now() - began)) != Err(RecvTimeoutError::Timeout)
    })
}
