//! Exposing memory on every port of a node.
//!
//! Registering memory is a system call, which costs far more than a transfer. So I/O memory is registered
//! once, with no remote right, and kept as a *frame*. Each exposure binds the frame's memory windows, and
//! its revocation unbinds them. Both are requests to the adapter, with no system call.
//!
//! A revoked `RemoteBuf` must never work again. Each frame has an address that no other has had, and a
//! frame is dropped before its windows' keys, of eight bits, come round.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rmi_io::raw::departures;
use smallvec::SmallVec;

use super::binder::Binder;
use super::context::Registration;
use super::fabric::{OpenPort, Ports};
use super::sys::ibv_access_flags as Rights;
use crate::types::{Access, Error, Keys, Result, lock};
use crate::wire::{Window, fresh_address};

/// Binding and unbinding each take a key.
const USES_PER_FRAME: u8 = 120;
/// What one reactor keeps.
const MOST_FRAMES: usize = 256;
const MOST_FRAME_BYTES: usize = 64 << 20;

struct Frame {
    /// The first byte and the length.
    bytes: (usize, usize),
    address: u64,
    /// By port. One whose device has gone has none.
    regions: SmallVec<[Option<Registration>; 2]>,
    uses: u8,
    /// How many regions of I/O memory had been unmapped when it was made.
    departures: u64,
}

/// One reactor's frames, from the longest unused, and its binders, by port.
pub(super) struct Stock {
    frames: VecDeque<Frame>,
    frame_bytes: usize,
    binders: Vec<Option<Binder>>,
}

impl Stock {
    pub(super) fn new(binders: Vec<Option<Binder>>) -> Self {
        Self {
            frames: VecDeque::new(),
            frame_bytes: 0,
            binders,
        }
    }

    fn take(&mut self, bytes: (usize, usize)) -> Option<Frame> {
        // The address of memory that has been unmapped may since have come to mean other pages.
        let departures = departures();
        while self
            .frames
            .front()
            .is_some_and(|it| it.departures != departures)
        {
            self.remove(0);
        }
        let is_it = |it: &Frame| it.bytes == bytes && it.departures == departures;
        self.remove(self.frames.iter().rposition(is_it)?)
    }

    fn remove(&mut self, index: usize) -> Option<Frame> {
        self.frames
            .remove(index)
            .inspect(|frame| self.frame_bytes -= frame.bytes.1)
    }

    fn keep(&mut self, frame: Frame) {
        self.frame_bytes += frame.bytes.1;
        self.frames.push_back(frame);
        while self.frames.len() > MOST_FRAMES || self.frame_bytes > MOST_FRAME_BYTES {
            self.remove(0);
        }
    }

    /// Binds all of a frame's windows to `len` bytes, and gives their keys.
    ///
    /// # Safety
    /// The frame has windows. Peers may use the bytes until they are bound again or dropped.
    unsafe fn bind(&mut self, frame: &Frame, len: usize, rights: Rights) -> Option<Keys> {
        let bind = |(region, binder): (&Option<Registration>, &mut Option<Binder>)| {
            let Some(region) = region else {
                // The node's own accesses are checked against the first port's key, even if its device has gone.
                return Some(frame.uses.into());
            };
            // SAFETY: passed on from the caller.
            let key = unsafe { binder.as_mut()?.bind(region, (frame.address, len), rights) };
            if binder.take_if(|_| key.is_none()).is_some() {
                tracing::warn!(
                    "could not bind a memory window, so exposures are registered one by one"
                );
            }
            key
        };
        frame
            .regions
            .iter()
            .zip(&mut self.binders)
            .map(bind)
            .collect()
    }
}

struct Exposed {
    /// `None` only while it is dropped.
    frame: Option<Frame>,
    keys: Keys,
    has_windows: bool,
    is_quiet: bool,
    ports: Arc<Ports>,
}

impl Window for Exposed {
    fn place(&self) -> (u64, Keys) {
        (
            self.frame.as_ref().map_or(0, |frame| frame.address),
            self.keys.clone(),
        )
    }

    fn note_quiet(&mut self) {
        self.is_quiet = true;
    }
}

impl Drop for Exposed {
    /// Dropping the frame deregisters it, which is always a sure end.
    fn drop(&mut self) {
        let Some(frame) = self.frame.take() else {
            return;
        };
        // Soft-RoCE completes an unbind while another CPU may still copy a packet. Deregistering waits.
        let unbinding_is_sure = self.is_quiet
            || !self
                .ports
                .all
                .iter()
                .any(|it| it.adapter.device.is_software());
        if self.has_windows && unbinding_is_sure && frame.uses < USES_PER_FRAME {
            let mut stock = lock(self.ports.stock());
            // SAFETY: no bytes are given.
            if unsafe { stock.bind(&frame, 0, Rights(0)) }.is_some() {
                stock.keep(frame);
            }
        }
    }
}

impl Ports {
    /// For a port that was down when the node started, or whose binder has failed.
    pub(super) fn renew_binder(&self, port: usize) {
        let binder = &mut lock(self.stock()).binders[port];
        *binder = binder.take().or_else(|| self.all[port].binder());
    }

    /// For a device that has gone, and cannot be closed until they have.
    pub(super) fn drop_binders(&self, port: usize) {
        self.stocks
            .iter()
            .for_each(|stock| lock(stock).binders[port] = None);
    }

    fn stock(&self) -> &Mutex<Stock> {
        &self.stocks[rmi_runtime::current_reactor().unwrap_or(0) % self.stocks.len()]
    }

    /// # Safety
    /// As for `Fabric::expose`.
    pub(super) unsafe fn expose(
        self: &Arc<Self>,
        bytes: *mut [u8],
        access: Access,
    ) -> Result<Box<dyn Window>> {
        let (read, write) = (
            Rights::IBV_ACCESS_REMOTE_READ,
            Rights::IBV_ACCESS_REMOTE_WRITE,
        );
        let (remote, local) = match access {
            Access::Read => (read, Rights(0)),
            Access::Write => (write, Rights::IBV_ACCESS_LOCAL_WRITE),
            Access::ReadWrite => (read | write, Rights::IBV_ACCESS_LOCAL_WRITE),
        };
        // SAFETY: passed on from the caller.
        let (has_windows, (frame, keys)) = unsafe {
            match self.bind_windows(bytes, remote) {
                Some(bound) => (true, bound),
                None => {
                    let frame = self.register(bytes, remote | local).or_else(|_| {
                        // The frames count against the limit on locked memory.
                        self.stocks
                            .iter()
                            .for_each(|it| while lock(it).remove(0).is_some() {});
                        self.register(bytes, remote | local)
                    })?;
                    let key = |region: &Option<Registration>| {
                        region.as_ref().map_or(0, |it| it.remote_key)
                    };
                    let keys = frame.regions.iter().map(key).collect();
                    (false, (frame, keys))
                }
            }
        };
        let (frame, ports) = (Some(frame), Arc::clone(self));
        Ok(Box::new(Exposed {
            frame,
            keys,
            has_windows,
            is_quiet: false,
            ports,
        }))
    }

    /// `None` if an adapter has no windows to spare, or this is not I/O memory, whose pages stay the same.
    ///
    /// # Safety
    /// As for `Fabric::expose`, until the frame is unbound or dropped.
    unsafe fn bind_windows(&self, bytes: *mut [u8], rights: Rights) -> Option<(Frame, Keys)> {
        let mut stock = lock(self.stock());
        let live = || {
            self.all
                .iter()
                .enumerate()
                .filter(|(_, it)| !it.adapter.device.is_gone())
        };
        if bytes.len() > MOST_FRAME_BYTES || !live().all(|(port, _)| stock.binders[port].is_some())
        {
            return None;
        }
        let mut frame = match stock.take((bytes.addr(), bytes.len())) {
            Some(frame) => frame,
            // SAFETY: the bytes are valid, and nothing writes them meanwhile. A frame that outlives their
            // mapping gives no access, and is never bound again.
            None => unsafe {
                live().next()?.1.adapter.domain.find_key(&*bytes)?;
                self.register(
                    bytes,
                    Rights::IBV_ACCESS_LOCAL_WRITE | Rights::IBV_ACCESS_MW_BIND,
                )
                .ok()?
            },
        };
        frame.uses += 1;
        // SAFETY: passed on from the caller.
        let keys = unsafe { stock.bind(&frame, bytes.len(), rights) }?;
        Some((frame, keys))
    }

    /// # Safety
    /// As for `Device::register`.
    unsafe fn register(&self, bytes: *mut [u8], rights: Rights) -> Result<Frame> {
        let (address, departures) = (fresh_address(bytes), departures());
        let region = |port: &OpenPort| {
            // SAFETY: passed on from the caller.
            let region = unsafe { port.adapter.device.register(bytes, address, rights) };
            region.map_err(Error::unavailable)
        };
        let regions = self.all.iter().map(region).collect::<Result<_>>()?;
        Ok(Frame {
            bytes: (bytes.addr(), bytes.len()),
            address,
            regions,
            uses: 0,
            departures,
        })
    }
}
