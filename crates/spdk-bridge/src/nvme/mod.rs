//! SPDK's NVMe driver, without the bdev layer.
//!
//! An *address* is a PCI address such as `0000:01:00.0`, or a transport id as SPDK's tools take it:
//! `trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:4420 subnqn:nqn.2016-06.io.spdk:disk`.

mod attachment;
mod identity;
mod namespace;
mod queues;

use std::fmt;
use std::sync::Arc;

use attachment::Attachment;
pub use identity::{Identity, NamespaceIdentity};
pub use namespace::Namespace;
use rmi_block::block::{Error, ErrorKind, Result};

/// The addresses of the controllers that could be connected to: with `None`, those on PCIe that are
/// bound to DPDK and not in use; or else those that a discovery service at `address` lists. Parks.
///
/// # Errors
/// `InvalidInput` for a bad address, and `Offline` if nothing answers there.
#[track_caller]
pub fn probe(address: Option<&str>) -> Result<Vec<String>> {
    attachment::probe(address.unwrap_or("trtype:PCIe"))
}

/// An attached controller, with a queue pair for each reactor. It is detached when it and its
/// namespaces have been dropped. The last drop parks until then, where it can.
///
/// ```no_run
/// # use rmi_block::block::BlockDevice;
/// # use rmi_io::IoBuf;
/// # use rmi_spdk::nvme::Controller;
/// let controller = Controller::connect("0000:01:00.0")?;
/// let disk = controller.namespace(controller.identity().namespaces[0].id)?;
/// disk.read(0, IoBuf::new(4096).bufs_mut())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Controller(Arc<Attachment>);

impl Controller {
    /// Attaches the controller at `address`. Parks.
    ///
    /// # Errors
    /// `InvalidInput` for a bad address, `Offline` if nothing answers there, and `Busy` while an
    /// earlier `Controller` for it, or one of its namespaces, is alive.
    #[track_caller]
    pub fn connect(address: &str) -> Result<Self> {
        Attachment::new(address).map(Self)
    }

    /// What the controller said of itself when it was attached. Never parks.
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// One of the namespaces that [`identity`](Self::identity) lists. Never parks.
    ///
    /// # Errors
    /// `Offline` if there is no such namespace, and `Unsupported` if its blocks have metadata.
    pub fn namespace(&self, id: u32) -> Result<Namespace> {
        let found = self
            .identity()
            .namespaces
            .iter()
            .position(|namespace| namespace.id == id);
        let missing = || {
            Error::new(
                ErrorKind::Offline,
                format!("the controller has no namespace {id}"),
            )
        };
        Namespace::new(Arc::clone(&self.0), found.ok_or_else(missing)?)
    }
}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Controller")
            .field(&self.identity().address)
            .finish()
    }
}
