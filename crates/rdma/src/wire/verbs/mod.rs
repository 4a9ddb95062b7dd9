//! The verbs transport: a reliable connection for each link, over libibverbs.
//!
//! A request id holds its link and its sequence number, because a failed completion has no valid
//! opcode.
#![allow(unsafe_code)]

mod batch;
mod binder;
mod context;
mod device;
mod events;
mod exposing;
mod fabric;
mod gid;
mod health;
mod pair;
mod qp;
mod queues;
mod sys;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use batch::{Batch, Request};
use events::Subscription;
use fabric::Ports;
pub(super) use fabric::open;
use pair::{Pair, Posted};
use queues::{Queues, RECEIVE};
use rmi_io::IoBuf;
use rmi_io::raw::{Region, origin};
use rustix::event::{Timespec, epoll};
use sys::{ibv_wc_status, ibv_wr_opcode};

use super::{
    Aiming, Endpoint, LinkId, Opened, PACKET_BYTES, Sink, Socket, Transfer, Wire, vacancy,
};
use crate::types::{Error, Result};

/// For each port (invariant 8).
const COMPLETIONS_PER_TURN: usize = 64;
const NO_LINK: u64 = u64::MAX;
const LONGEST_TRANSFER: usize = 1 << 20;

struct VerbsWire {
    /// Before `queues`, which they depend on.
    pairs: Vec<Option<Pair>>,
    /// By pool.
    queues: Vec<Option<Queues>>,
    /// By port.
    subscriptions: Vec<Subscription>,
    ports: Arc<Ports>,
    /// By pool and queue pair number, which is all that a receive tells.
    links: BTreeMap<(usize, u32), LinkId>,
    batch: Batch,
    failures: Vec<(LinkId, Error)>,
    /// Links whose sockets have ended. They break once the messages before that have been taken.
    hung_up: Vec<LinkId>,
    completions: Box<[sys::ibv_wc]>,
    epoll: OwnedFd,
}

// SAFETY: its pointers are to memory that it owns or has been lent, and to libibverbs' objects.
unsafe impl Send for VerbsWire {}

fn error_of(status: ibv_wc_status::Type) -> Error {
    // SAFETY: the call returns a constant string for any number.
    let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_string_lossy();
    match status {
        ibv_wc_status::IBV_WC_REM_ACCESS_ERR => Error::access_refused(),
        _ => Error::down(format!("the adapter said \"{text}\"")),
    }
}

impl VerbsWire {
    fn new(ports: &Arc<Ports>, doorbell: Option<BorrowedFd<'_>>) -> Result<Self> {
        let mut wire = Self {
            pairs: Vec::new(),
            queues: Vec::new(),
            subscriptions: ports
                .all
                .iter()
                .map(|it| it.adapter.events.subscribe())
                .collect(),
            ports: Arc::clone(ports),
            links: BTreeMap::new(),
            batch: Batch::default(),
            failures: Vec::new(),
            hung_up: Vec::new(),
            completions: vec![sys::ibv_wc::default(); COMPLETIONS_PER_TURN].into(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::unavailable)?,
        };
        doorbell.map_or(Ok(()), |fd| wire.watch(fd, NO_LINK))?;
        for port in 0..ports.all.len() {
            wire.add_pool(port).map_err(|error| {
                let each = (ports.receive_slots.per_pool * PACKET_BYTES).next_power_of_two();
                let bytes = ports.stocks.len() * ports.all.len() * each;
                error.within(format_args!(
                    "could not make the queues, whose slots take {bytes} bytes of locked memory in all"
                ))
            })?;
        }
        Ok(wire)
    }

    fn watch(&self, fd: BorrowedFd<'_>, link: u64) -> Result<()> {
        epoll::add(
            &self.epoll,
            fd,
            epoll::EventData::new_u64(link),
            epoll::EventFlags::IN,
        )
        .map_err(Error::unavailable)
    }

    fn add_pool(&mut self, port: usize) -> Result<usize> {
        let queues = Queues::new(
            &self.ports.all[port].adapter,
            port,
            self.ports.receive_slots.per_pool,
        )?;
        self.watch(queues.channel(), NO_LINK)?;
        let pool = vacancy(&mut self.queues);
        self.queues[pool] = Some(queues);
        Ok(pool)
    }

    /// A pool of `port` that has room for a link. One that has failed is replaced.
    fn choose_pool(&mut self, port: usize) -> Result<usize> {
        let slots = self.ports.receive_slots;
        let sound = || {
            let pools = self
                .queues
                .iter()
                .enumerate()
                .filter_map(|(pool, it)| Some((pool, it.as_ref()?)));
            pools.filter(|(_, it)| it.port == port && !it.has_failed)
        };
        match sound().find(|(_, it)| it.links < slots.links_per_pool()) {
            Some((pool, _)) => Ok(pool),
            None if slots.may_grow || sound().next().is_none() => self.add_pool(port),
            None => Err(slots.exhausted()),
        }
    }

    fn pair(&mut self, link: LinkId) -> &mut Pair {
        self.pairs[link].as_mut().expect("the link is open")
    }

    #[inline]
    fn push(
        &mut self,
        link: LinkId,
        posted: Posted,
        mut work: sys::ibv_send_wr,
        element: sys::ibv_sge,
        inline_at: Option<usize>,
    ) {
        let pair = self.pair(link);
        work.wr_id =
            (link as u64) << 32 | u64::from(pair.oldest.wrapping_add(pair.posted.len() as u32));
        work.num_sge = 1;
        pair.posted.push_back(posted);
        self.batch.push(Request {
            link,
            work,
            element,
            inline_at,
        });
    }

    fn hang_up(&mut self, link: LinkId) {
        if let Some(socket) = self.pair(link).socket.take() {
            // A forked child may hold the descriptor for a while.
            let _ = epoll::delete(&self.epoll, &socket);
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        }
    }

    fn look_for_hang_ups(&mut self) {
        let mut room = [const { MaybeUninit::uninit() }; 64];
        let events = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        let events = events.map_or(&[][..], |(events, _)| events);
        for link in events
            .iter()
            .map(|event| event.data.u64())
            .filter(|&link| link != NO_LINK)
        {
            self.hang_up(link as LinkId);
            self.hung_up.push(link as LinkId);
        }
    }

    /// Copies a packet to memory that the link's adapter knows.
    fn stage(&mut self, link: LinkId, header: &[u8], body: &[u8]) -> Result<(IoBuf, u32)> {
        let mut copy =
            IoBuf::try_unzeroed(header.len() + body.len()).map_err(Error::unavailable)?;
        let (front, back) = copy.split_at_mut(header.len());
        front.copy_from_slice(header);
        back.copy_from_slice(body);
        let key = self
            .local_key(link, &copy, origin(copy.bufs()))
            .expect("every adapter knows an IoBuf");
        Ok((copy, key))
    }
}

/// A completion of a send queue. One that fits no request is of a pair that has been destroyed.
fn complete(pairs: &mut [Option<Pair>], completion: &sys::ibv_wc, sink: &mut dyn Sink) {
    let (link, sequence) = (
        (completion.wr_id() >> 32) as LinkId,
        completion.wr_id() as u32,
    );
    let Some(Some(pair)) = pairs.get_mut(link) else {
        return;
    };
    let failure = completion.error().map(|(status, _)| error_of(status));
    if pair.endpoint.queue_pair != completion.qp_num {
        return;
    }
    let posted = pair.posted.pop_front_if(|_| sequence == pair.oldest);
    pair.oldest = pair.oldest.wrapping_add(posted.is_some().into());
    match (posted, failure) {
        (Some(Posted::Packet(_)), None) => sink.sent(link),
        (Some(Posted::Transfer), None) => sink.transferred(link, Ok(())),
        (Some(Posted::Transfer), Some(why)) => {
            // First, so that its caller hears of this, and not of the break.
            sink.transferred(link, Err(why.clone()));
            sink.broke(link, why);
        }
        (_, failure) => {
            let out_of_turn = || Error::down("the adapter completed a request out of turn");
            sink.broke(link, failure.unwrap_or_else(out_of_turn));
        }
    }
}

impl Wire for VerbsWire {
    fn open(&mut self, path: u8, local: IpAddr) -> Result<Opened> {
        let located = self.ports.locate(path, local)?;
        let pool = self.choose_pool(located.port.into())?;
        let queues = self.queues[pool].as_mut().expect("the pool was just found");
        // SAFETY: a pool is dropped only when it has no links, and the wire drops its pairs first.
        let pair = unsafe { Pair::new(queues, pool, &self.ports.all[queues.port], located) }?;
        queues.links += 1;
        let (link, endpoint) = (vacancy(&mut self.pairs), pair.endpoint);
        self.links.insert((pool, endpoint.queue_pair), link);
        self.pairs[link] = Some(pair);
        Ok(Opened {
            link,
            endpoint,
            pool,
        })
    }

    fn aim(&mut self, link: LinkId, theirs: &Endpoint, timeout: Duration) -> Result<Aiming> {
        Ok(self.pair(link).aim(*theirs, timeout))
    }

    fn start(&mut self, link: LinkId, socket: Socket) -> Result<()> {
        self.watch(socket.as_fd(), link as u64)?;
        self.pair(link).socket = Some(socket);
        Ok(())
    }

    #[inline]
    fn local_key(&mut self, link: LinkId, bytes: &[u8], origin: Option<&Region>) -> Option<u32> {
        let port = usize::from(self.pair(link).endpoint.port);
        let domain = &self.ports.all[port].adapter.domain;
        origin
            .map_or_else(|| domain.find_key(bytes), |region| region.key(domain))
            .map(|key| key as u32)
    }

    fn longest_transfer(&self) -> usize {
        LONGEST_TRANSFER
    }

    fn needs_credits(&self) -> bool {
        true
    }

    fn forsake(&mut self, _: LinkId, _: usize) -> bool {
        false
    }

    fn post_packet(&mut self, link: LinkId, header: &[u8], body: &[u8]) {
        let mut work = sys::ibv_send_wr {
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            ..Default::default()
        };
        let mut element = sys::ibv_sge {
            length: (header.len() + body.len()) as u32,
            ..Default::default()
        };
        if element.length as usize <= self.pair(link).most_inline {
            let start = self.batch.keep_inline(header, body);
            work.send_flags = sys::ibv_send_flags::IBV_SEND_INLINE.0;
            return self.push(link, Posted::Packet(None), work, element, Some(start));
        }
        match self.stage(link, header, body) {
            Ok((copy, key)) => {
                (element.addr, element.lkey) = (copy.as_ptr().expose_provenance() as u64, key);
                self.push(link, Posted::Packet(Some(copy)), work, element, None);
            }
            Err(why) => self.failures.push((link, why)),
        }
    }

    #[inline]
    unsafe fn post_transfer(
        &mut self,
        link: LinkId,
        Transfer {
            is_read,
            local,
            local_key,
            address,
            key,
        }: Transfer,
    ) {
        let opcode = if is_read {
            ibv_wr_opcode::IBV_WR_RDMA_READ
        } else {
            ibv_wr_opcode::IBV_WR_RDMA_WRITE
        };
        let mut work = sys::ibv_send_wr {
            opcode,
            ..Default::default()
        };
        (work.wr.rdma.remote_addr, work.wr.rdma.rkey) = (address, key);
        // That saves the adapter a round trip to memory.
        if !is_read && local.len() <= self.pair(link).most_inline {
            work.send_flags = sys::ibv_send_flags::IBV_SEND_INLINE.0;
        }
        let element = sys::ibv_sge {
            addr: local.expose_provenance() as u64,
            length: local.len() as u32,
            lkey: local_key,
        };
        self.push(link, Posted::Transfer, work, element, None);
    }

    #[inline]
    fn flush(&mut self, sink: &mut dyn Sink) {
        for (link, why) in self.failures.drain(..) {
            // They would follow a packet that is missing.
            self.batch.forget(link);
            sink.broke(link, why);
        }
        self.batch.post(&mut self.pairs, sink);
    }

    #[inline]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let (mut has_worked, mut is_drained) = (false, true);
        for (pool, queues) in self.queues.iter_mut().enumerate() {
            let Some(queues) = queues else { continue };
            let polled = match queues.poll(&mut self.completions) {
                Ok([]) => continue,
                polled => polled,
            };
            has_worked |= polled.is_ok();
            is_drained &= !polled
                .as_ref()
                .is_ok_and(|it| it.len() == COMPLETIONS_PER_TURN);
            for completion in polled.iter().copied().flatten() {
                if completion.wr_id() & RECEIVE == 0 {
                    complete(&mut self.pairs, completion, sink);
                    continue;
                }
                let slot = (completion.wr_id() & !RECEIVE) as usize;
                match (
                    self.links.get(&(pool, completion.qp_num)),
                    completion.error(),
                ) {
                    (Some(&link), None) => {
                        // SAFETY: this is the slot's completion, and it is posted again only below.
                        sink.received(link, unsafe { queues.packet(slot, completion.len()) })
                    }
                    (Some(&link), Some((status, _))) => sink.broke(link, error_of(status)),
                    (None, _) => {}
                }
                queues.free_slot(slot);
            }
            if let Err(why) = polled.and_then(|_| queues.post_free_slots()) {
                queues.has_failed = true;
                self.links
                    .range((pool, 0)..=(pool, u32::MAX))
                    .for_each(|(_, &link)| sink.broke(link, why.clone()));
            }
        }
        while let Some(link) = self.hung_up.pop_if(|_| is_drained) {
            sink.broke(link, Error::hung_up("it closed the connection"));
        }
        has_worked
    }

    /// Requests that have not been flushed yet are still posted, and so complete with an error.
    fn close(&mut self, link: LinkId) {
        self.pair(link).close();
        self.hang_up(link);
        self.hung_up.retain(|&other| other != link);
    }

    fn is_aiming(&self) -> bool {
        self.pairs.iter().flatten().any(Pair::is_aiming)
    }

    fn is_sent_final(&self) -> bool {
        true
    }

    fn tick(&mut self, sink: &mut dyn Sink) {
        self.look_for_hang_ups();
        self.hear_adapters(sink);
        for link in 0..self.pairs.len() {
            if let Some(pair) = self.pairs[link].take_if(Pair::tick) {
                self.links.remove(&(pair.pool, pair.endpoint.queue_pair));
                self.queues[pair.pool]
                    .iter_mut()
                    .for_each(|it| it.links -= 1);
                self.batch.forget(link);
                drop(pair);
                sink.released(link);
            }
        }
        for queues in &mut self.queues {
            queues.take_if(|it| it.has_failed && it.links == 0);
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.look_for_hang_ups();
        let is_flushed =
            self.batch.is_empty() && self.failures.is_empty() && self.hung_up.is_empty();
        self.queues
            .iter_mut()
            .flatten()
            .fold(is_flushed, |may_sleep, queues| {
                queues.prepare_to_sleep() && may_sleep
            })
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
