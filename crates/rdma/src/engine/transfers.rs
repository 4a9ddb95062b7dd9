//! Reads and writes: lending a thread's memory to the wire.
//!
//! A piece's memory is lent for as long as its ticket is posted (invariant 6). A posted ticket goes
//! only when the wire says so, or after the wire has been dropped. One that is withdrawn is never
//! posted.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rmi_io::raw::origin;
use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_runtime::raw::waiting::Wait;

use super::admission::Patience;
use super::link::Session;
use super::links::Links;
use super::operations::gone;
use super::ticket::Ticket;
use super::{Address, Engine, State};
use crate::shared::Peer;
use crate::types::{
    Access, Error, ErrorKind, Outcome, RemoteBuf, Result, Severity, check_deadline,
};
use crate::wire::{LinkId, Sink, TRANSFER_BYTES, TRANSFER_DEPTH, Transfer, Wire};

/// A transfer fails when its link has broken this often for no known cause, since it may be the cause.
const MOST_TRIES: usize = 16;

/// The far end of a transfer.
#[derive(Clone, Copy)]
pub(crate) struct Remote<'a> {
    pub(crate) peer: &'a Peer,
    pub(crate) memory: &'a RemoteBuf,
    pub(crate) offset: usize,
    /// For a write that would do no harm if it landed again after its end, and so may be repeated on any
    /// link. It is set if that has happened.
    pub(crate) was_repeated: Option<&'a AtomicBool>,
}

#[derive(Default)]
pub(super) struct Transfers {
    waiting: VecDeque<(Transfer, Ticket)>,
    /// With their lengths. One has no ticket if the wire has let go of its memory.
    posted: VecDeque<(Option<Ticket>, usize)>,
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
                self.posted.push_back((Some(ticket), transfer.local.len()));
                // SAFETY: the ticket was not withdrawn, so its thread is still in `Engine::lend`,
                // and stays there until the ticket leaves `posted`.
                unsafe { wire.post_transfer(link, transfer) };
            }
        }
    }

    pub(super) fn finish_oldest(&mut self, result: Result<()>) {
        if let Some((ticket, len)) = self.posted.pop_front() {
            self.posted_bytes -= len;
            ticket
                .into_iter()
                .zip([result])
                .for_each(|(ticket, result)| ticket.finish(result));
        }
    }

    /// Asks the wire to let go of the memory of those that have been withdrawn, and says whether it has.
    fn forsake_withdrawn(&mut self, link: LinkId, wire: &mut dyn Wire) -> bool {
        self.waiting.retain(|(_, ticket)| !ticket.is_withdrawn());
        let mut posted = self.posted.iter_mut().enumerate();
        posted.all(|(index, (ticket, _))| {
            !ticket.as_ref().is_some_and(Ticket::is_withdrawn)
                || wire.forsake(link, index) && ticket.take().is_some()
        })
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
            .filter_map(|(ticket, _)| ticket)
            .for_each(|ticket| ticket.finish(Err(why.clone())));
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
    pub(crate) fn read(&self, from: Remote<'_>, mut into: BufsMut<'_>, wait: &Wait) -> Result<()> {
        if self.transfer(from, &mut Local::Into(&mut into), wait)? {
            return Ok(());
        }
        let mut copy = self.bounce(into.len())?;
        self.transfer_known(from, &mut Local::Into(&mut copy.bufs_mut()), wait)?;
        into.copy_from(copy.bufs());
        Ok(())
    }

    pub(crate) fn write(&self, to: Remote<'_>, from: Bufs<'_>, wait: &Wait) -> Result<()> {
        if self.transfer(to, &mut Local::From(from), wait)? {
            return Ok(());
        }
        let mut copy = self.bounce(from.len())?;
        from.copy_to_slice(&mut copy);
        self.transfer_known(to, &mut Local::From(copy.bufs()), wait)
    }

    fn transfer_known(
        &self,
        remote: Remote<'_>,
        local: &mut Local<'_, '_>,
        wait: &Wait,
    ) -> Result<()> {
        let is_done = self.transfer(remote, local, wait)?;
        assert!(is_done, "every adapter knows an IoBuf");
        Ok(())
    }

    #[cold]
    fn bounce(&self, len: usize) -> Result<IoBuf> {
        self.node.bounces.fetch_add(1, Relaxed);
        IoBuf::try_unzeroed(len).map_err(Error::unavailable)
    }

    /// Returns false if the adapter does not know the local memory.
    ///
    /// A transfer whose link breaks is made again. A write waits for the link of the same slot, since the
    /// peer closes the old one first, and so nothing of the first try can land after the second.
    #[inline]
    fn transfer(&self, remote: Remote<'_>, local: &mut Local<'_, '_>, wait: &Wait) -> Result<bool> {
        let wanted = if let Local::Into(_) = local {
            Access::Read
        } else {
            Access::Write
        };
        let (member, mut only_slot) = (remote.peer.member(), None);
        let (mut was_sent, mut tries) = (false, 0);
        loop {
            let mut attempt = || {
                check_deadline(wait)?;
                let patience = Patience {
                    wait,
                    may_queue: true,
                    is_bounded: &|links| {
                        only_slot.is_none() && links.channels.has_been_linked(member.id, None)
                    },
                };
                let (link, slot, theirs) = self.route(member, patience, |links: &mut Links| {
                    let fits = |it: &Session| only_slot.is_none_or(|slot| slot == it.claim.slot);
                    let (
                        link,
                        Session {
                            claim, their_port, ..
                        },
                    ) = links.choose(member.id, fits)?;
                    Some(Ok((
                        link,
                        claim.slot,
                        (claim.terms.their_incarnation, *their_port),
                    )))
                })?;
                remote
                    .memory
                    .check(theirs, wanted, remote.offset, local.bufs().len())?;
                let mut keys = smallvec::SmallVec::<[u32; 32]>::new();
                let are_known = self.with(|State { wire, .. }| {
                    let bufs = local.bufs();
                    let key_of = |bytes| wire.local_key(link.link, bytes, origin(bufs));
                    Ok(bufs
                        .iter()
                        .map(key_of)
                        .all(|key| key.map(|key| keys.push(key)).is_some()))
                })?;
                Ok(are_known.then(|| {
                    (
                        slot,
                        self.lend(link, theirs.1, remote, (local, &keys), wait),
                    )
                }))
            };
            let (slot, error) = match attempt() {
                Ok(None) if only_slot.is_some() => return Err(gone().sent_if(true)),
                Ok(None) => return Ok(false),
                Ok(Some((_, Ok(())))) => return Ok(true),
                Ok(Some((slot, Err(error)))) => (slot, error),
                Err(error) => return Err(Error::sent_if(error, was_sent)),
            };
            if error.outcome() == Outcome::Unknown {
                (was_sent, tries) = (true, tries + usize::from(!error.is_passing()));
                remote.was_repeated.inspect(|it| it.store(true, Relaxed));
                only_slot =
                    (wanted == Access::Write && remote.was_repeated.is_none()).then_some(slot);
            }
            // A link that has been silent will not be made again soon.
            let is_hopeless = tries >= MOST_TRIES
                || only_slot.is_some() && error.severity() >= Severity::LastLink;
            if error.kind() != ErrorKind::PeerDown || is_hopeless {
                return Err(error.sent_if(was_sent));
            }
        }
    }

    /// Cuts the transfer wherever a local or a remote segment ends, and waits for the pieces.
    #[inline]
    fn lend(
        &self,
        link: Address,
        their_port: usize,
        Remote {
            memory: remote,
            mut offset,
            ..
        }: Remote<'_>,
        (local, keys): (&mut Local<'_, '_>, &[u32]),
        wait: &Wait,
    ) -> Result<()> {
        let (is_read, mut segments, mut keys) = (
            matches!(local, Local::Into(_)),
            &remote.segments[..],
            keys.iter(),
        );
        // Only breaking its link stops an adapter. The link's channel goes on, and so do other transfers.
        let abort = || {
            drop(self.with(|State { wire, links, .. }| {
                let transfers = &mut links.touch(link).ok_or_else(gone)?.transfers;
                if !transfers.forsake_withdrawn(link.link, &mut **wire) {
                    links.broke(
                        link.link,
                        Error::passing("a read or a write on it passed its deadline"),
                    );
                }
                Ok(())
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
            link.transfers.pump(link.address.link, &mut **wire);
            Ok(())
        })
    }
}
