//! Reads and writes: lending a thread's memory to the wire.
//!
//! A piece's memory is lent for as long as its ticket is posted (invariant 6). A posted ticket goes
//! only when the wire says so, or after the wire has been dropped. One that is withdrawn is never
//! posted.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use rmi_io::raw::origin;
use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_runtime::raw::waiting::Wait;

use super::operations::gone;
use super::ticket::Ticket;
use super::{Engine, State};
use crate::waiting::check_deadline;
use crate::wire::{LinkId, Sink, TRANSFER_BYTES, TRANSFER_DEPTH, Transfer, Wire};
use crate::{Access, Error, ErrorKind, Peer, RemoteBuf, Result};

#[derive(Default)]
pub(super) struct Transfers {
    waiting: VecDeque<(Transfer, Ticket)>,
    /// With their lengths.
    posted: VecDeque<(Ticket, usize)>,
    posted_bytes: usize,
}

impl Transfers {
    pub(super) fn pump(&mut self, link: LinkId, wire: &mut dyn Wire) {
        while self.posted.len() < TRANSFER_DEPTH
            && self.posted_bytes < TRANSFER_BYTES
            && let Some((transfer, mut ticket)) = self.waiting.pop_front()
        {
            if !ticket.is_withdrawn() {
                ticket.mark_posted();
                self.posted_bytes += transfer.local.len();
                self.posted.push_back((ticket, transfer.local.len()));
                // SAFETY: the ticket was not withdrawn, so its thread is still in `Engine::lend`,
                // and stays there until the ticket leaves `posted`.
                unsafe { wire.post_transfer(link, transfer) };
            }
        }
    }

    pub(super) fn finish_oldest(&mut self, result: Result<()>) {
        if let Some((ticket, len)) = self.posted.pop_front() {
            self.posted_bytes -= len;
            ticket.finish(result);
        }
    }

    pub(super) fn fail_waiting(&mut self, why: &Error) {
        self.waiting
            .drain(..)
            .for_each(|(_, ticket)| ticket.finish(Err(why.clone())));
    }

    /// For a link that the wire has released.
    pub(super) fn fail_posted(&mut self, why: &Error) {
        self.posted
            .drain(..)
            .for_each(|(ticket, _)| ticket.finish(Err(why.clone())));
    }
}

/// The caller's memory.
enum Local<'a, 'b> {
    Into(&'a mut BufsMut<'b>),
    From(Bufs<'b>),
}

impl Local<'_, '_> {
    fn bufs(&self) -> Bufs<'_> {
        match self {
            Self::Into(into) => into.as_bufs(),
            Self::From(from) => *from,
        }
    }

    fn for_each_segment(&mut self, f: impl FnMut(*mut [u8])) {
        match self {
            Self::Into(into) => into.iter_mut().map(ptr::from_mut).for_each(f),
            Self::From(from) => from
                .iter()
                .map(|bytes| ptr::from_ref(bytes).cast_mut())
                .for_each(f),
        }
    }
}

impl Engine {
    pub(crate) fn read(
        &self,
        peer: &Peer,
        from: &RemoteBuf,
        offset: usize,
        mut into: BufsMut<'_>,
        wait: &Wait,
    ) -> Result<()> {
        if self.transfer(peer, (from, offset), &mut Local::Into(&mut into), wait)? {
            return Ok(());
        }
        let mut copy = self.bounce(into.len())?;
        let is_done = self.transfer(
            peer,
            (from, offset),
            &mut Local::Into(&mut copy.bufs_mut()),
            wait,
        )?;
        assert!(is_done, "every adapter knows an IoBuf");
        into.copy_from(copy.bufs());
        Ok(())
    }

    pub(crate) fn write(
        &self,
        peer: &Peer,
        to: &RemoteBuf,
        offset: usize,
        from: Bufs<'_>,
        wait: &Wait,
    ) -> Result<()> {
        if self.transfer(peer, (to, offset), &mut Local::From(from), wait)? {
            return Ok(());
        }
        let mut copy = self.bounce(from.len())?;
        from.copy_to_slice(&mut copy);
        let is_done = self.transfer(peer, (to, offset), &mut Local::From(copy.bufs()), wait)?;
        assert!(is_done, "every adapter knows an IoBuf");
        Ok(())
    }

    #[cold]
    fn bounce(&self, len: usize) -> Result<IoBuf> {
        self.node.bounces.fetch_add(1, Relaxed);
        IoBuf::try_unzeroed(len).map_err(Error::unavailable)
    }

    /// Returns false, having done nothing, if the adapter does not know the local memory.
    #[inline]
    fn transfer(
        &self,
        peer: &Peer,
        remote: (&RemoteBuf, usize),
        local: &mut Local<'_, '_>,
        wait: &Wait,
    ) -> Result<bool> {
        loop {
            check_deadline(wait)?;
            let (link, theirs) = self.route(peer, None, wait, |session| {
                (session.claim.terms.their_incarnation, session.their_port)
            })?;
            let wanted = if let Local::Into(_) = local {
                Access::Read
            } else {
                Access::Write
            };
            remote
                .0
                .check(theirs, wanted, remote.1, local.bufs().len())?;
            let mut keys = smallvec::SmallVec::<[u32; 32]>::new();
            let are_known = self.with(|State { wire, .. }| {
                let bufs = local.bufs();
                Ok(bufs.iter().all(|bytes| {
                    wire.local_key(link.link, bytes, origin(bufs))
                        .map(|key| keys.push(key))
                        .is_some()
                }))
            })?;
            if !are_known {
                return Ok(false);
            }
            match self.lend(link, theirs.1, remote, (local, &keys), wait) {
                Err(error) if error.is_worth_rerouting() => {}
                result => return result.map(|()| true),
            }
        }
    }

    /// Cuts the transfer wherever a local or a remote segment ends, and waits for the pieces.
    #[inline]
    fn lend(
        &self,
        link: super::Address,
        their_port: usize,
        (remote, mut offset): (&RemoteBuf, usize),
        (local, keys): (&mut Local<'_, '_>, &[u32]),
        wait: &Wait,
    ) -> Result<()> {
        let (is_read, mut segments, mut keys) = (
            matches!(local, Local::Into(_)),
            &remote.segments[..],
            keys.iter(),
        );
        let abort = || {
            let why = Error::new(
                ErrorKind::PeerDown,
                "a read or a write on it passed its deadline",
            );
            drop(self.with(|State { links, .. }| {
                Ok(links
                    .touch(link)
                    .is_some()
                    .then(|| links.broke(link.link, why)))
            }));
            true
        };
        self.complete(wait, abort, |completion, State { wire, links, .. }| {
            let link = links.touch(link).ok_or_else(gone)?;
            let longest = wire.longest_transfer();
            local.for_each_segment(|mut bytes| {
                let local_key = *keys.next().expect("each segment has a key");
                while !bytes.is_empty() {
                    while offset >= segments[0].len {
                        (offset, segments) = (offset - segments[0].len, &segments[1..]);
                    }
                    let len = bytes.len().min(segments[0].len - offset).min(longest);
                    let transfer = Transfer {
                        is_read,
                        local: ptr::slice_from_raw_parts_mut(bytes.cast(), len),
                        local_key,
                        address: segments[0].address + offset as u64,
                        key: segments[0].keys[their_port],
                    };
                    link.transfers
                        .waiting
                        .push_back((transfer, completion.ticket()));
                    bytes = ptr::slice_from_raw_parts_mut(
                        bytes.cast::<u8>().wrapping_add(len),
                        bytes.len() - len,
                    );
                    offset += len;
                }
            });
            link.pump(&mut **wire);
            Ok(())
        })
    }
}
