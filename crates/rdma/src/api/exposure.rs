//! Lending memory to peers.
#![allow(unsafe_code)]

use std::{fmt, ptr};

use rmi_io::{Bufs, BufsMut, IoBuf};
use smallvec::{SmallVec, smallvec};

use super::Node;
use crate::shared::{Peer, Shared};
use crate::types::{Access, Error, RemoteBuf, Result, Segment};
use crate::wire::{OpenWindow, RemoteAddress, Window, fresh_address};

/// Who is to reach some memory of a node.
#[derive(Clone, Copy)]
pub(super) struct Reach<'a> {
    node: &'a Shared,
    needs_adapters: bool,
}

impl<'a> Reach<'a> {
    pub(super) fn everyone(node: &'a Shared) -> Self {
        Self {
            node,
            needs_adapters: true,
        }
    }

    pub(super) fn of(peer: &'a Peer) -> Self {
        Self {
            node: &peer.member().node,
            needs_adapters: !peer.member().is_local,
        }
    }
}

/// One segment's windows. The node's own is closed first, since the adapters' lets the address be used again.
type Opening = (OpenWindow, Option<Box<dyn Window>>);

/// Peers can reach the memory until this is dropped, and no access lands after that.
struct Windows {
    remote: RemoteBuf,
    open: SmallVec<[Opening; 1]>,
}

impl Windows {
    /// # Safety
    /// Until the result is dropped the segments stay valid, and nothing else writes them. If
    /// `access` allows writing, nothing else reads them either.
    unsafe fn open(
        reach: Reach<'_>,
        segments: impl Iterator<Item = *mut [u8]>,
        access: Access,
    ) -> Result<Self> {
        let Reach {
            node,
            needs_adapters,
        } = reach;
        let remote = RemoteBuf {
            incarnation: node.profile.incarnation,
            access,
            segments: SmallVec::new(),
        };
        let mut windows = Self {
            remote,
            open: SmallVec::new(),
        };
        for bytes in segments.filter(|bytes| !bytes.is_empty()) {
            // SAFETY: passed on from the caller.
            let on_adapters = needs_adapters.then(|| unsafe { node.fabric.expose(bytes, access) });
            let on_adapters = on_adapters.transpose()?.flatten();
            let (address, keys) = on_adapters
                .as_deref()
                .map(Window::place)
                .unwrap_or_else(|| {
                    let address = fresh_address(bytes);
                    (address, smallvec![(address >> 21) as u32])
                });
            let place = RemoteAddress {
                key: keys[0],
                address,
            };
            // SAFETY: passed on from the caller.
            windows.open.push((
                unsafe { node.windows.open(bytes, place, access) },
                on_adapters,
            ));
            windows.remote.segments.push(Segment {
                address,
                len: bytes.len(),
                keys,
            });
        }
        Ok(windows)
    }

    fn set_quiet(&mut self, is_quiet: bool) {
        let on_adapters = self.open.iter_mut().filter_map(|it| it.1.as_mut());
        on_adapters
            .filter(|_| is_quiet)
            .for_each(|window| window.note_quiet());
    }

    fn during<R>(mut self, f: impl FnOnce(&RemoteBuf) -> (R, bool)) -> R {
        let (result, is_quiet) = f(&self.remote);
        self.set_quiet(is_quiet);
        result
    }
}

/// Lets `bytes` be read while `f` runs. That also says whether they are *quiet*: whoever it has told of them
/// has finished with them.
pub(super) fn lend<R>(
    reach: Reach<'_>,
    bytes: Bufs<'_>,
    f: impl FnOnce(&RemoteBuf) -> (R, bool),
) -> Result<R> {
    let segments = bytes.iter().map(|bytes| ptr::from_ref(bytes).cast_mut());
    // SAFETY: the bytes are borrowed, and only read. The windows are dropped before the borrow
    // ends, on a panic too, and a parked stack is never freed (invariant 5).
    Ok(unsafe { Windows::open(reach, segments, Access::Read) }?.during(f))
}

/// Like [`lend`], with any `access`.
pub(super) fn lend_mut<R>(
    reach: Reach<'_>,
    mut bytes: BufsMut<'_>,
    access: Access,
    f: impl FnOnce(&RemoteBuf) -> (R, bool),
) -> Result<R> {
    // SAFETY: the bytes are borrowed mutably until the windows are dropped, which revokes them
    // before this returns or unwinds (invariant 6).
    Ok(unsafe { Windows::open(reach, bytes.iter_mut().map(ptr::from_mut), access) }?.during(f))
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
    pub(super) fn new(
        reach: Reach<'_>,
        mut buffer: IoBuf,
        access: Access,
    ) -> Result<Self, ExposeError> {
        // SAFETY: the exposure owns the buffer, whose bytes do not move, and lends it to nobody.
        match unsafe { Windows::open(reach, [ptr::from_mut(&mut *buffer)].into_iter(), access) } {
            Ok(windows) => Ok(Self { windows, buffer }),
            Err(error) => Err(ExposeError(error, buffer)),
        }
    }

    /// See [`lend`].
    pub(super) fn set_quiet(&mut self, is_quiet: bool) {
        self.windows.set_quiet(is_quiet);
    }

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
    /// Never parks. On verbs it binds a memory window for each port, and makes system calls only for a
    /// buffer that it has not exposed lately.
    ///
    /// # Errors
    /// `Unavailable`, if the adapter refuses the memory.
    pub fn expose(&self, buffer: IoBuf, access: Access) -> Result<Exposure, ExposeError> {
        Exposure::new(Reach::everyone(&self.shared), buffer, access)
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
        lend(Reach::everyone(&self.shared), bytes.into(), |remote| {
            (f(remote), false)
        })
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
        lend_mut(
            Reach::everyone(&self.shared),
            bytes.into(),
            access,
            |remote| (f(remote), false),
        )
    }
}
