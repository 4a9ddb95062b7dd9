//! Any `BlockDevice` as a bdev.

pub(crate) mod guests;
mod module;
mod queue;
mod request;
mod warm;

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

pub(crate) use module::{FAILED_FLUSHES, add_module, info_of, is_removal_under_way, module};
use rmi_block::block::{BlockDevice, Error, ErrorKind, Info, Result};
use rmi_runtime::Class;
use rmi_runtime::raw::hosting::{Party, Requests};
use serde::Serialize;
pub(crate) use warm::{dismiss_if_due, dismiss_warm_threads, has_warm_threads};

use crate::Bdev;
use crate::bdev::Descriptor;
use crate::host::host;

type Shard = dyn Fn(u64) -> usize + Send + Sync;

/// How to make a `BlockDevice` into a bdev, which SPDK's targets and modules can then use.
///
/// Each request has a thread to itself, with no thread-locals set. An error or a panic fails that request alone. A reset
/// or an abort cancels the requests' tokens. The bdev's UUID is the device's id. When the bdev is
/// removed, at the latest by the shutdown, the device is flushed and dropped on a thread.
///
/// Only [`register`](Self::register) parks.
///
/// ```
/// # use rmi_block::block::{BlockDevice, MemoryDevice};
/// # use rmi_spdk::{self as spdk, Bdev, Registration};
/// # let _limit = rmi_testkit::time_limit();
/// # let _spdk = spdk::Spdk::builder().pci(false).huge_pages(false).start()?;
/// Registration::new("disk").register(MemoryDevice::new(1 << 20, 512)?)?;
/// assert_eq!(Bdev::open("disk")?.info().size, 1 << 20);
/// spdk::unregister("disk")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Registration {
    name: String,
    class: Option<Class>,
    shard: Option<Box<Shard>>,
    bases: Vec<Arc<Descriptor>>,
    saved_as: Option<serde_json::Result<String>>,
}

impl Registration {
    /// For a bdev called `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            class: None,
            shard: None,
            bases: Vec::new(),
            saved_as: None,
        }
    }

    /// Runs the requests in `class`. Past its cap, SPDK holds them back and tries again. The
    /// default is a class of the bdev's own, with a cap of 1,024 or an eighth of the pool, and a
    /// reserve of 4. Two layers of a stack must not share a class, or the upper can fill it.
    pub fn class(mut self, class: &Class) -> Self {
        self.class = Some(class.clone());
        self
    }

    /// Runs each request on the reactor that `shard` gives for its offset, modulo their number. That
    /// of a flush means nothing. `shard` must not park. By default a request runs where it was
    /// submitted.
    pub fn shard(mut self, shard: impl Fn(u64) -> usize + Send + Sync + 'static) -> Self {
        self.shard = Some(Box::new(shard));
        self
    }

    /// Says that the device keeps its data on `base`. That is claimed, so nothing else can write to
    /// it until its handle is dropped, and its removal removes this bdev too.
    pub fn base(mut self, base: &Bdev) -> Self {
        self.bases.push(Arc::clone(&base.descriptor));
        self
    }

    /// Has `save_config` list the RPC call that makes this bdev again. A resize leaves it as it is.
    pub fn saved_as(mut self, method: &str, params: &impl Serialize) -> Self {
        let call = |params| serde_json::json!({ "method": method, "params": params }).to_string();
        self.saved_as = Some(serde_json::to_value(params).map(call));
        self
    }

    /// Makes the bdev. Parks until SPDK's modules have examined it.
    ///
    /// A device whose blocks divide 512 bytes is shown with blocks of that size.
    ///
    /// # Errors
    /// `InvalidInput` if the name or the id is taken, or the info is invalid. `Busy` if a base cannot
    /// be claimed.
    #[track_caller]
    pub fn register(self, device: impl BlockDevice) -> Result<()> {
        let runtime = &host()?.runtime;
        let invalid = |cause: &dyn fmt::Display| {
            let message = format!("could not register the bdev `{}`: {cause}", self.name);
            Error::new(ErrorKind::InvalidInput, message)
        };
        let name = CString::new(&*self.name)
            .ok()
            .filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| invalid(&"a name is not empty, and has no NUL"))?;
        let info = shown(device.info()).map_err(|error| invalid(&error))?;
        let saved_as = self.saved_as.transpose().map_err(|error| invalid(&error))?;
        let class = match self.class {
            Some(class) if class.runtime() != runtime => {
                return Err(invalid(&"its class is another runtime's"));
            }
            Some(class) => class,
            None => {
                let cap = (runtime.max_threads() / 8).clamp(1, 1024);
                let class = Class::builder(format!("bdev {}", self.name)).cap(cap);
                class.reserve(cap.min(4)).build(runtime)?
            }
        };
        let parts = module::Parts {
            name,
            info,
            device: Box::new(device),
            class,
            requests: Requests::new(
                runtime,
                Party::Disk,
                "bdev",
                &self.name,
                request::OPERATIONS,
            ),
            shard: self.shard,
            saved_as,
        };
        module::register(parts, &self.bases)
    }
}

/// The info as SPDK's users can take it.
fn shown(info: Info) -> Result<Info> {
    info.validate()?;
    let info = match info.block_size {
        block if block < 512 && 512 % block == 0 => info.with_block_size(512),
        _ => info,
    };
    info.validate().map(|()| info)
}

/// Removes a bdev that was made by a [`Registration`]. Parks until its users have let go, and its
/// device has been flushed and dropped.
///
/// # Errors
/// `Offline` if there is no such bdev, and the error of the flush.
#[track_caller]
pub fn unregister(name: &str) -> Result<()> {
    module::unregister(name)
}

/// Tells SPDK the new size of a registered device. Parks.
///
/// # Errors
/// `Offline` if there is no such bdev. `Busy` if it would shrink while it is open.
#[track_caller]
pub fn resize(name: &str) -> Result<()> {
    module::resize(name)
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
