//! The simulator's transport: the tcp transport's frames and windows, on a simulated network.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rmi_io::raw::Region;

use super::tcp::connection::Connection;
use super::tcp::{BYTES_PER_READ, frame};
use super::{Aiming, Endpoint, LinkId, Opened, Sink, Socket, Transfer, Windows, Wire, vacancy};
use crate::types::{ReceiveSlots, Result};

// One for the whole simulation, since a crash leaks whatever a wire has.
std::thread_local!(static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BYTES_PER_READ].into()));

pub(super) struct SimulatedWire {
    slots: ReceiveSlots,
    windows: Arc<Windows>,
    links: Vec<Option<Connection>>,
    closed: Vec<LinkId>,
}

impl SimulatedWire {
    pub(super) fn new(windows: Arc<Windows>, slots: ReceiveSlots) -> Self {
        Self {
            slots,
            windows,
            links: Vec::new(),
            closed: Vec::new(),
        }
    }

    fn connection(&mut self, link: LinkId) -> &mut Connection {
        self.links[link].as_mut().expect("the link is open")
    }

    fn open_links(
        links: &mut [Option<Connection>],
    ) -> impl Iterator<Item = (LinkId, &mut Connection)> {
        links
            .iter_mut()
            .enumerate()
            .filter_map(|(link, it)| Some((link, it.as_mut()?)))
    }
}

impl Wire for SimulatedWire {
    fn open(&mut self, _: u8, _: IpAddr) -> Result<Opened> {
        let link = vacancy(&mut self.links);
        self.links[link] = Some(Connection::default());
        Ok(Opened::socket(link, self.slots))
    }

    fn aim(&mut self, _: LinkId, _: &Endpoint, _: Duration) -> Result<Aiming> {
        Ok(Aiming::default())
    }

    fn start(&mut self, link: LinkId, socket: Socket) -> Result<()> {
        if let Socket::Simulated(stream) = &socket {
            stream.watch_from_this_reactor();
        }
        self.connection(link).socket = Some(socket);
        Ok(())
    }

    fn local_key(&mut self, _: LinkId, _: &[u8], _: Option<&Region>) -> Option<u32> {
        Some(0)
    }

    fn longest_transfer(&self) -> usize {
        frame::LONGEST_TRANSFER
    }

    /// As on verbs, so that simulations try them.
    fn needs_credits(&self) -> bool {
        true
    }

    fn forsake(&mut self, link: LinkId, index: usize) -> bool {
        self.connection(link).forsake(index)
    }

    fn post_packet(&mut self, link: LinkId, header: &[u8], body: &[u8]) {
        self.connection(link).post_packet(header, body);
    }

    unsafe fn post_transfer(&mut self, link: LinkId, transfer: Transfer) {
        // SAFETY: passed on from the caller. Closing the link forgets its transfers.
        unsafe { self.connection(link).post_transfer(transfer) };
    }

    fn flush(&mut self, sink: &mut dyn Sink) {
        for (link, connection) in Self::open_links(&mut self.links).filter(|it| it.1.unsent() > 0) {
            connection.flush(link, sink);
        }
        for link in self.closed.drain(..) {
            self.links[link] = None;
            sink.released(link);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut has_worked = false;
        for (link, connection) in Self::open_links(&mut self.links) {
            let received = SCRATCH
                .with_borrow_mut(|scratch| connection.receive(link, scratch, &self.windows, sink));
            has_worked |= received
                .map_err(|why| sink.broke(link, why))
                .unwrap_or(true);
        }
        has_worked
    }

    fn close(&mut self, link: LinkId) {
        self.links[link] = Some(Connection::default());
        self.closed.push(link);
    }

    fn is_sent_final(&self) -> bool {
        false
    }

    fn tick(&mut self, _: &mut dyn Sink) {}

    fn prepare_to_sleep(&mut self) -> bool {
        self.closed.is_empty()
            && Self::open_links(&mut self.links)
                .all(|it| it.1.socket.is_none() || it.1.unsent() == 0)
    }

    fn events(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
