//! SPDK's NVMe driver, without the bdev layer.
//!
//! An *address* is a PCI address such as `0000:01:00.0`, or a transport id as SPDK's tools take it:
//! `trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:4420 subnqn:nqn.2016-06.io.spdk:disk`.

mod address;
mod admin;
mod attachment;
mod bdevs;
mod claim;
mod command;
mod health;
mod identity;
mod limits;
mod namespace;
mod pcie;
mod queues;
mod tracked;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use attachment::Attachment;
pub(crate) use attachment::wait_for_detachments;
pub(crate) use bdevs::{check_attach, give_bdevs_a_timeout};
pub use identity::{Identity, NamespaceIdentity};
pub use namespace::Namespace;
use rmi_block::block::{Error, ErrorKind, Result};

/// How long a command may go unanswered by default, as in Linux.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// The addresses of the controllers that could be connected to: with `None`, those on PCIe that are
/// bound to DPDK and not in use; or else those that a discovery service at `address` lists. Parks.
///
/// # Errors
/// `InvalidInput` for a bad address, and `Offline` if nothing answers there.
#[track_caller]
pub fn probe(address: Option<&str>) -> Result<Vec<String>> {
    address::probe(address.unwrap_or("trtype:PCIe"))
}

/// How to attach a controller. No method parks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// The controller has failed once a command has had no answer for this long. It is 30 seconds
    /// by default, and may be from 100 milliseconds to 30 minutes.
    pub timeout: Duration,
}

impl ConnectOptions {
    /// The defaults.
    pub const fn new() -> Self {
        Self {
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Sets [`timeout`](Self::timeout).
    #[must_use]
    pub const fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout }
    }
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// An attached controller. Each reactor has an I/O queue of its own, or shares one if the controller
/// has too few. It is detached when it and its namespaces have been dropped. The last drop parks until
/// then, where it can.
///
/// If it reports a fatal error, loses its connection, or leaves a command unanswered for the
/// [timeout](ConnectOptions::timeout), it is stopped, which takes at most 5 seconds more. Every
/// request then fails with `Offline`, and the device can no longer reach their buffers.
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
    /// earlier `Controller` for it or one of its namespaces is alive, or an NVMe bdev has its PCI
    /// device.
    #[track_caller]
    pub fn connect(address: &str) -> Result<Self> {
        Self::connect_with(address, ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with options.
    ///
    /// # Errors
    /// Also `InvalidInput` for a timeout that is out of range.
    #[track_caller]
    pub fn connect_with(address: &str, options: ConnectOptions) -> Result<Self> {
        // The driver's arithmetic overflows not far above the longest.
        let (allowed, timeout) = (
            Duration::from_millis(100)..=Duration::from_secs(30 * 60),
            options.timeout,
        );
        if !allowed.contains(&timeout) {
            let message =
                format!("the timeout is {timeout:?}, but must be from 100 ms to 30 minutes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Attachment::new(address, timeout).map(Self)
    }

    /// How many I/O queues the reactors have among them. Never parks.
    pub fn io_queues(&self) -> usize {
        self.0.attached.queues.count()
    }

    /// What the controller said of itself when it was attached. Never parks.
    pub fn identity(&self) -> &Identity {
        &self.0.attached.identity
    }

    /// One of the namespaces that [`identity`](Self::identity) lists. Never parks.
    ///
    /// # Errors
    /// `Offline` if there is no such namespace any more, and `Unsupported` if its blocks have metadata.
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
