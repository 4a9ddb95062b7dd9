//! Lending memory to peers.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, ptr};

use rmi_io::{Bufs, BufsMut, IoBuf};
use smallvec::SmallVec;

use super::{Access, RemoteBuf, Segment};
use crate::wire::Window;
use crate::{Error, Node, Result};

/// Peers can reach the memory until this is dropped, and no access lands after that.
struct Windows {
    remote: RemoteBuf,
    _open: SmallVec<[Box<dyn Window>; 1]>,
}

/// The address by which peers know `bytes`. No two exposures share one, because an adapter reuses a
/// key after as few as 256 others. It keeps the offset in a huge page, as adapters require.
fn fresh_address(bytes: *mut [u8]) -> u64 {
    const PAGE: u64 = 2 << 20;
    static NEXT: AtomicU64 = AtomicU64::new(PAGE);
    let offset = bytes.addr() as u64 % PAGE;
    NEXT.fetch_add(
        (offset + bytes.len() as u64).next_multiple_of(PAGE),
        Relaxed,
    ) % (1 << 62)
        + offset
}

impl Windows {
    /// # Safety
    /// Until the result is dropped the segments stay valid, and nothing else writes them. If
    /// `access` allows writing, nothing else reads them either.
    unsafe fn open(
        node: &Node,
        segments: impl Iterator<Item = *mut [u8]>,
        access: Access,
    ) -> Result<Self> {
        let incarnation = node.shared.profile.incarnation;
        let mut remote = RemoteBuf {
            incarnation,
            access,
            segments: SmallVec::new(),
        };
        let mut open = SmallVec::new();
        for bytes in segments {
            let address = fresh_address(bytes);
            // SAFETY: passed on from the caller.
            let window = unsafe { node.shared.fabric.expose(bytes, address, access) }?;
            remote.segments.push(Segment {
                address,
                len: bytes.len(),
                keys: window.keys(),
            });
            open.push(window);
        }
        Ok(Self {
            remote,
            _open: open,
        })
    }
}

/// A buffer that peers can reach, from [`Node::expose`]. Its bytes cannot be seen meanwhile:
///
/// ```compile_fail,E0382
/// # fn f(node: rmi_rdma::Node, buffer: rmi_io::IoBuf) {
/// let exposure = node.expose(buffer, rmi_rdma::Access::Write);
/// let first = buffer[0];
/// # }
/// ```
///
/// Dropping it revokes it too. No method parks.
///
/// ```
/// # use rmi_rdma::{Access, Node}; use rmi_io::IoBuf;
/// # let runtime = rmi_runtime::Runtime::new()?;
/// # let node = Node::builder().listen("127.0.0.1:0").build(runtime.handle())?;
/// # let other = Node::builder().build(runtime.handle())?;
/// # let peer = other.connect(node.local_addrs()[0])?;
/// let exposure = node.expose(IoBuf::new(4), Access::Write)?;
/// peer.write(exposure.remote(), 1, b"ok")?; // On another node.
/// assert_eq!(*exposure.revoke(), *b"\0ok\0");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Exposure {
    /// First, so that it is dropped before the buffer.
    windows: Windows,
    buffer: IoBuf,
}

impl Exposure {
    /// What peers need to reach the buffer.
    pub fn remote(&self) -> &RemoteBuf {
        &self.windows.remote
    }

    /// Ends the exposure. Once this returns no access can land, and later ones are refused.
    pub fn revoke(self) -> IoBuf {
        drop(self.windows);
        self.buffer
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposure").field(self.remote()).finish()
    }
}

/// A failure of [`Node::expose`], which hands the buffer back. No method parks.
#[derive(Debug)]
pub struct ExposeError(Error, IoBuf);

impl ExposeError {
    /// The cause, and the buffer.
    pub fn into_parts(self) -> (Error, IoBuf) {
        (self.0, self.1)
    }
}

impl From<ExposeError> for Error {
    fn from(error: ExposeError) -> Self {
        error.0
    }
}

impl fmt::Display for ExposeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for ExposeError {}

impl Node {
    /// Lets peers reach `buffer`, under a key of its own, until the result is revoked or dropped.
    /// Never parks, but on verbs it makes a system call for each port.
    ///
    /// # Errors
    /// `Unavailable`, if the adapter refuses the memory.
    pub fn expose(&self, mut buffer: IoBuf, access: Access) -> Result<Exposure, ExposeError> {
        let bytes = Some(ptr::from_mut(&mut *buffer)).filter(|bytes| !bytes.is_empty());
        // SAFETY: the exposure owns the buffer, whose bytes do not move, and lends it to nobody.
        match unsafe { Windows::open(self, bytes.into_iter(), access) } {
            Ok(windows) => Ok(Exposure { windows, buffer }),
            Err(error) => Err(ExposeError(error, buffer)),
        }
    }

    /// Lets peers read `bytes` while `f` runs. Any memory will do. Parks only if `f` does.
    ///
    /// # Errors
    /// As for [`expose`](Self::expose). Then `f` is not called.
    pub fn with_readable<'b, R>(
        &self,
        bytes: impl Into<Bufs<'b>>,
        f: impl FnOnce(&RemoteBuf) -> R,
    ) -> Result<R> {
        let segments = bytes
            .into()
            .iter()
            .map(|bytes| ptr::from_ref(bytes).cast_mut());
        // SAFETY: the bytes are borrowed, and only read. The windows are dropped before the borrow
        // ends, on a panic too, and a parked stack is never freed (invariant 5).
        let windows = unsafe { Windows::open(self, segments, Access::Read) }?;
        Ok(f(&windows.remote))
    }

    /// Lets peers reach `bytes` with `access` while `f` runs. Parks only if `f` does, and `f`
    /// cannot see them:
    ///
    /// ```compile_fail,E0502
    /// # fn f(node: rmi_rdma::Node, mut bytes: Vec<u8>) {
    /// node.with_exposed(&mut bytes, rmi_rdma::Access::Write, |_| bytes[0]);
    /// # }
    /// ```
    ///
    /// # Errors
    /// As for [`expose`](Self::expose). Then `f` is not called.
    pub fn with_exposed<'b, R>(
        &self,
        bytes: impl Into<BufsMut<'b>>,
        access: Access,
        f: impl FnOnce(&RemoteBuf) -> R,
    ) -> Result<R> {
        let mut bytes = bytes.into();
        // SAFETY: the bytes are borrowed mutably until the windows are dropped, which revokes them
        // before this returns or unwinds (invariant 6).
        let windows = unsafe { Windows::open(self, bytes.iter_mut().map(ptr::from_mut), access) }?;
        Ok(f(&windows.remote))
    }
}
