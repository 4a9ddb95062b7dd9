//! The tcp transport: the poller does in software what an adapter would.
#![allow(unsafe_code)]

pub(super) mod connection;
pub(crate) mod frame;

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use connection::Connection;
use rmi_io::raw::Region;
use rmi_runtime::raw::hosting::has_other_work;
use rmi_runtime::raw::simulation::is_simulated;
use rmi_runtime::raw::waiting::now;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::sim::SimulatedWire;
use super::{
    Aiming, Endpoint, Fabric, LinkId, Opened, Sink, Socket, Transfer, Window, Windows, Wire,
    vacancy,
};
use crate::types::{Access, Error, ReceiveSlots, Result, Transport};

/// Invariant 8.
const LINKS_PER_TURN: usize = 16;
pub(super) const BYTES_PER_READ: usize = 256 << 10;
/// A reactor that has other work makes the system call only this often.
const BUSY_PERIOD: Duration = Duration::from_micros(20);
/// A link that receives this often in a row leaves the epoll set and is read in every poll, which
/// saves a system call and a wake-up on each message.
const STREAK: u32 = 16;
/// It goes back after this many polls without a message, and before a sleep.
const MOST_EMPTY_POLLS: u32 = 1024;
/// Meanwhile an idle reactor asks epoll about the others in one poll of this many.
const SCAN_PERIOD: u32 = 4;
const DOORBELL: u64 = u64::MAX;

pub(super) struct TcpFabric(pub(super) Arc<Windows>, pub(super) ReceiveSlots);

impl Fabric for TcpFabric {
    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn new_wire(&self, doorbell: Option<BorrowedFd<'_>>) -> Result<Box<dyn Wire>> {
        if is_simulated() {
            return Ok(Box::new(SimulatedWire::new(Arc::clone(&self.0), self.1)));
        }
        let failed =
            |errno| Error::unavailable(format!("could not make an epoll instance: {errno}"));
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        if let Some(doorbell) = doorbell {
            epoll::add(
                &epoll,
                doorbell,
                EventData::new_u64(DOORBELL),
                EventFlags::IN,
            )
            .map_err(failed)?;
        }
        Ok(Box::new(TcpWire {
            windows: Arc::clone(&self.0),
            slots: self.1,
            epoll,
            events: Vec::with_capacity(LINKS_PER_TURN),
            scratch: vec![0; BYTES_PER_READ].into(),
            links: Vec::new(),
            sockets: 0,
            dirty: Vec::new(),
            closed: Vec::new(),
            latest: 0,
            streak: 0,
            is_direct: false,
            empty_polls: 0,
            polls: 0,
            polled_at: now(),
        }))
    }

    unsafe fn expose(&self, _: *mut [u8], _: Access) -> Result<Option<Box<dyn Window>>> {
        Ok(None)
    }
}

struct TcpWire {
    slots: ReceiveSlots,
    windows: Arc<Windows>,
    /// Level-triggered.
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    scratch: Box<[u8]>,
    links: Vec<Option<Connection>>,
    sockets: usize,
    dirty: Vec<LinkId>,
    closed: Vec<LinkId>,
    /// The link that last received, and how often in a row.
    latest: LinkId,
    streak: u32,
    /// Whether that link is out of the epoll set.
    is_direct: bool,
    empty_polls: u32,
    polls: u32,
    polled_at: Instant,
}

// SAFETY: the events hold numbers, and never the pointer that their type allows.
unsafe impl Send for TcpWire {}

impl TcpWire {
    fn soil(&mut self, link: LinkId) -> &mut Connection {
        let connection = self.links[link].as_mut().expect("the link is open");
        if !std::mem::replace(&mut connection.is_dirty, true) {
            self.dirty.push(link);
        }
        connection
    }

    fn receive(&mut self, link: LinkId, sink: &mut dyn Sink) -> bool {
        let Some(Some(connection)) = self.links.get_mut(link) else {
            return false;
        };
        match connection.receive(link, &mut self.scratch, &self.windows, sink) {
            Ok(false) => return false,
            Ok(true) if connection.unsent() > 0 => _ = self.soil(link),
            Ok(true) => {}
            Err(why) => sink.broke(link, why),
        }
        if link == self.latest {
            (self.streak, self.empty_polls) = (self.streak.saturating_add(1), 0);
        } else if !self.is_direct {
            (self.latest, self.streak) = (link, 0);
        }
        true
    }

    /// Has epoll watch what the link now needs watched.
    fn watch(&mut self, link: LinkId) -> Result<()> {
        let Some(Some(Connection {
            socket: Some(socket),
            interest,
            waits_for_room,
            ..
        })) = self.links.get_mut(link)
        else {
            return Ok(());
        };
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, !self.is_direct || link != self.latest);
        wanted.set(EventFlags::OUT, *waits_for_room);
        let data = EventData::new_u64(link as u64);
        match std::mem::replace(interest, wanted.bits()) {
            before if before == wanted.bits() => Ok(()),
            0 => epoll::add(&self.epoll, socket, data, wanted),
            _ if wanted.is_empty() => epoll::delete(&self.epoll, socket),
            _ => epoll::modify(&self.epoll, socket, data, wanted),
        }
        .map_err(|errno| Error::unavailable(format!("could not watch a socket: {errno}")))
    }

    /// The next flush tells epoll.
    fn set_direct(&mut self, is_direct: bool) {
        (self.is_direct, self.streak, self.empty_polls) = (is_direct, 0, 0);
        if let Some(Some(_)) = self.links.get(self.latest) {
            self.soil(self.latest);
        }
    }

    fn scan(&mut self, sink: &mut dyn Sink) -> bool {
        let mut events = std::mem::take(&mut self.events);
        // It can fail only by a signal, and is then as good as empty.
        let _ = epoll::wait(
            &self.epoll,
            rustix::buffer::spare_capacity(&mut events),
            Some(&Timespec::default()),
        );
        let mut has_worked = false;
        for epoll::Event { flags, data, .. } in events
            .drain(..)
            .filter(|event| event.data.u64() != DOORBELL)
        {
            let link = data.u64() as LinkId;
            if { flags }.contains(EventFlags::OUT) {
                self.soil(link);
                has_worked = true;
            }
            has_worked |= flags != EventFlags::OUT && self.receive(link, sink);
        }
        self.events = events;
        has_worked
    }
}

impl Wire for TcpWire {
    fn open(&mut self, _: u8, _: IpAddr) -> Result<Opened> {
        let link = vacancy(&mut self.links);
        self.links[link] = Some(Connection::default());
        Ok(Opened::socket(link, self.slots))
    }

    fn aim(&mut self, _: LinkId, _: &Endpoint, _: Duration) -> Result<Aiming> {
        Ok(Aiming::default())
    }

    fn start(&mut self, link: LinkId, socket: Socket) -> Result<()> {
        self.soil(link).socket = Some(socket);
        self.sockets += 1;
        Ok(())
    }

    fn local_key(&mut self, _: LinkId, _: &[u8], _: Option<&Region>) -> Option<u32> {
        Some(0)
    }

    fn longest_transfer(&self) -> usize {
        frame::LONGEST_TRANSFER
    }

    fn needs_credits(&self) -> bool {
        false
    }

    fn forsake(&mut self, link: LinkId, index: usize) -> bool {
        self.soil(link).forsake(index)
    }

    fn post_packet(&mut self, link: LinkId, header: &[u8], body: &[u8]) {
        self.soil(link).post_packet(header, body);
    }

    unsafe fn post_transfer(&mut self, link: LinkId, transfer: Transfer) {
        // SAFETY: passed on from the caller. Closing the link forgets its transfers.
        unsafe { self.soil(link).post_transfer(transfer) };
    }

    fn flush(&mut self, sink: &mut dyn Sink) {
        while let Some(link) = self.dirty.pop() {
            let Some(connection) = &mut self.links[link] else {
                continue;
            };
            connection.is_dirty = false;
            if connection.unsent() > 0 {
                connection.flush(link, sink);
            }
            connection.waits_for_room = connection.unsent() > 0;
            if let Err(why) = self.watch(link) {
                sink.broke(link, why);
            }
        }
        for link in self.closed.drain(..) {
            self.links[link] = None;
            sink.released(link);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.sockets == 0 {
            return false;
        }
        let is_busy = has_other_work();
        if is_busy {
            let now = now();
            if now - self.polled_at < BUSY_PERIOD {
                return false;
            }
            self.polled_at = now;
        }
        if !self.is_direct {
            let has_worked = self.scan(sink);
            if self.streak >= STREAK {
                self.set_direct(true);
            }
            return has_worked;
        }
        (self.polls, self.empty_polls) = (self.polls.wrapping_add(1), self.empty_polls + 1);
        let has_worked = self.receive(self.latest, sink);
        if self.empty_polls > MOST_EMPTY_POLLS {
            self.set_direct(false);
        }
        let is_full = matches!(&self.links[self.latest], Some(direct) if direct.waits_for_room);
        let is_scan_due =
            (self.sockets > 1 || is_full) && (is_busy || self.polls.is_multiple_of(SCAN_PERIOD));
        has_worked | (is_scan_due && self.scan(sink))
    }

    fn close(&mut self, link: LinkId) {
        let connection = self.links[link].replace(Connection::default());
        if let Some(socket) = connection.and_then(|connection| connection.socket) {
            // A forked child may hold the descriptor for a while, and so keep it in the set.
            let _ = epoll::delete(&self.epoll, &socket);
            self.sockets -= 1;
        }
        if link == self.latest {
            (self.is_direct, self.streak) = (false, 0);
        }
        self.closed.push(link);
    }

    /// Closing a socket with unread input resets the connection, and drops what is unsent.
    fn is_sent_final(&self) -> bool {
        false
    }

    fn tick(&mut self, _: &mut dyn Sink) {
        self.links
            .iter_mut()
            .flatten()
            .for_each(Connection::shrink_if_idle);
    }

    fn prepare_to_sleep(&mut self) -> bool {
        if self.is_direct {
            self.set_direct(false);
        }
        self.streak = 0;
        self.dirty.is_empty() && self.closed.is_empty()
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
