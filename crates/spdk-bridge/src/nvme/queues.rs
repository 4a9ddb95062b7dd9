//! A controller's I/O queues, which reactors share when there are too few for one each.
//!
//! 1. A queue's pair is used only under the queue's lock. A reactor never waits for that lock: it
//!    leaves its request in the queue's inbox, and whoever has the lock next submits it.
//! 2. A request lives on the stack of its thread, which is parked until the request is delivered.
//!    Only the holder of its one `Ticket` may touch it.
//! 3. A request is completed on the reactor that made it. Any other holder of the lock puts it in
//!    that reactor's mailbox. A reactor polls while it has requests out, so nobody wakes it.
//! 4. Once the controller has failed, a queue delivers nothing until its pair has been freed, which
//!    follows the controller's stop. So a buffer goes back only when the device cannot reach it,
//!    even if the driver has given the request up earlier.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;
use rmi_block::block::Result;
use rmi_runtime::poller::{self, Activity, Poller, Rest};
use rmi_runtime::raw::waiting::{Wait, assert_may_park};

use super::command::Command;
use super::health::{Failure, Health};
use crate::completion::{complete, submit};
use crate::host::here;
use crate::lock::Locked;
use crate::status::Status;
use crate::{Error, sys};

/// Invariant 8.
const MOST_PER_TURN: usize = 128;

struct Request {
    command: Command,
    reactor: usize,
    /// What [`complete`] takes.
    waiter: Cell<*mut c_void>,
    /// Set when it is submitted.
    pair: Cell<*const Pair>,
    status: Cell<Status>,
}

struct Ticket(NonNull<Request>);

// SAFETY: rule 2 gives the holder sole use of the request, and rule 3 keeps `waiter` on its reactor.
unsafe impl Send for Ticket {}

impl Ticket {
    fn request(&self) -> &Request {
        // SAFETY: the request lives until its ticket has been used up (rule 2).
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// The caller is the request's reactor.
    unsafe fn complete(self) {
        let (waiter, status) = (self.request().waiter.get(), self.request().status.get());
        // SAFETY: the waiter is from `submit` on this reactor, and this uses up the one ticket.
        unsafe { complete(waiter, status) };
    }
}

/// What a queue's lock guards. The driver's callbacks use it too, so it is never borrowed mutably.
struct Pair {
    controller: *mut sys::spdk_nvme_ctrlr,
    /// Null once it has been freed.
    raw: Cell<*mut sys::spdk_nvme_qpair>,
    inbox: Receiver<Ticket>,
    /// The driver had no room for this one. It goes before the inbox.
    refused: RefCell<Option<Ticket>>,
    /// How many requests the driver has.
    submitted: Cell<usize>,
    /// Not delivered yet.
    ended: RefCell<Vec<Ticket>>,
}

// SAFETY: the driver lets any thread use a queue pair, one at a time (rule 1).
unsafe impl Send for Pair {}

unsafe extern "C" fn on_done(request: *mut c_void, completion: *const sys::spdk_nvme_cpl) {
    // SAFETY: `Pair::submit` gave up its ticket for this argument. The driver calls back only from
    // calls on the pair, which are under its lock. The status is a completion's last 16 bits.
    let (ticket, pair, status) = unsafe {
        let ticket = Ticket(NonNull::new_unchecked(request.cast()));
        let pair = &*ticket.request().pair.get();
        (
            ticket,
            pair,
            completion.cast::<u16>().add(7).read_unaligned(),
        )
    };
    pair.submitted.update(|count| count - 1);
    let status = Status::nvme((status >> 9) as u8 & 7, (status >> 1) as u8);
    pair.end(ticket, status);
}

impl Pair {
    fn end(&self, ticket: Ticket, status: Status) {
        ticket.request().status.set(status);
        self.ended.borrow_mut().push(ticket);
    }

    /// Returns whether there was room.
    #[inline]
    fn submit(&self, ticket: Ticket, health: &Health) -> bool {
        if health.has_failed() || self.raw.get().is_null() {
            self.end(ticket, Status(-libc::ENXIO));
            return true;
        }
        let Command { words, data } = ticket.request().command;
        ticket.request().pair.set(self);
        self.submitted.update(|count| count + 1);
        // SAFETY: the pair is alive and locked, and so its controller is attached. A command is 16
        // words, and is copied. `Queues::request` has its caller lend the data.
        let refusal = unsafe {
            sys::spdk_nvme_ctrlr_cmd_io_raw(
                self.controller,
                self.raw.get(),
                &mut std::mem::transmute::<[u32; 16], sys::spdk_nvme_cmd>(words),
                data.iov_base,
                data.iov_len as u32,
                Some(on_done),
                ticket.0.as_ptr().cast(),
            )
        };
        if refusal == 0 {
            return true;
        }
        self.submitted.update(|count| count - 1);
        if refusal == -libc::ENOMEM {
            self.refused.replace(Some(ticket));
            return false;
        }
        if refusal == -libc::ENXIO {
            health.fail(Failure::Disconnected);
        }
        self.end(ticket, Status(-refusal.abs()));
        true
    }

    /// Submits what waits, and collects what has ended.
    #[inline]
    fn poll(&self, health: &Health) {
        for _ in 0..MOST_PER_TURN {
            let next = self.refused.take().or_else(|| self.inbox.try_recv().ok());
            if !next.is_some_and(|ticket| self.submit(ticket, health)) {
                break;
            }
        }
        if self.submitted.get() == 0 || health.has_failed() {
            return;
        }
        // SAFETY: the pair is locked, and has not been freed, since that ends all its requests.
        let is_broken = unsafe {
            sys::spdk_nvme_qpair_process_completions(self.raw.get(), MOST_PER_TURN as u32) < 0
                || !sys::spdk_nvme_qpair_is_connected(self.raw.get())
        };
        if is_broken {
            health.fail(Failure::Disconnected);
        }
    }

    /// # Safety
    /// The device has none of the pair's requests, or can no longer reach their memory once the pair
    /// has been disconnected.
    unsafe fn free(&self) {
        // SAFETY: passed on from the caller. The driver passes over a null pair.
        unsafe { sys::spdk_nvme_ctrlr_free_io_qpair(self.raw.replace(ptr::null_mut())) };
    }
}

struct Queue {
    pair: Mutex<Pair>,
    inbox: Sender<Ticket>,
    /// By a reactor, since the admin thread last looked.
    was_polled: AtomicBool,
}

/// What only one reactor uses.
struct Local {
    in_flight: Cell<usize>,
    /// Its poller takes this, on the first request.
    mailbox: Cell<Option<Receiver<Ticket>>>,
}

// SAFETY: each reactor indexes `Queues::locals` with its own number only.
unsafe impl Sync for Local {}

pub(super) struct Queues {
    queues: Box<[CachePadded<Queue>]>,
    locals: Box<[CachePadded<Local>]>,
    mailboxes: Box<[Sender<Ticket>]>,
    health: Arc<Health>,
    /// No request will be made any more.
    is_retired: AtomicBool,
}

impl Queues {
    /// # Safety
    /// The pairs are the controller's, and nothing else uses them. The controller is not detached
    /// before [`close`](Self::close). There is a pair unless no request is ever made.
    pub(super) unsafe fn new(
        controller: *mut sys::spdk_nvme_ctrlr,
        pairs: Vec<*mut sys::spdk_nvme_qpair>,
        reactors: usize,
        health: Arc<Health>,
    ) -> Arc<Self> {
        let queue = |raw| {
            let (sender, inbox) = mpsc::channel();
            let pair = Mutex::new(Pair {
                controller,
                raw: Cell::new(raw),
                inbox,
                refused: RefCell::default(),
                submitted: Cell::new(0),
                ended: RefCell::default(),
            });
            CachePadded::new(Queue {
                pair,
                inbox: sender,
                was_polled: AtomicBool::new(false),
            })
        };
        let local = |_| {
            let (sender, mailbox) = mpsc::channel();
            let local = Local {
                in_flight: Cell::new(0),
                mailbox: Cell::new(Some(mailbox)),
            };
            (sender, CachePadded::new(local))
        };
        let (mailboxes, locals): (Vec<_>, Vec<_>) = (0..reactors).map(local).unzip();
        Arc::new(Self {
            queues: pairs.into_iter().map(queue).collect(),
            locals: locals.into(),
            mailboxes: mailboxes.into(),
            health,
            is_retired: AtomicBool::new(false),
        })
    }

    pub(super) fn count(&self) -> usize {
        self.queues.len()
    }

    /// Neighbouring reactors share a queue, since their CPUs are likely to share a cache.
    fn queue_of(&self, reactor: usize) -> usize {
        reactor * self.queues.len() / self.locals.len()
    }

    /// Parks until the command has ended.
    ///
    /// # Safety
    /// The command's data is fit for the device, and may be used as the command says.
    #[inline]
    pub(super) unsafe fn request(
        self: &Arc<Self>,
        reason: &'static &'static str,
        command: Command,
    ) -> Result<()> {
        let (reactor, wait) = (here().ok_or(Error::NotRunning)?, Wait::new(reason));
        assert_may_park(&wait);
        self.health.check()?;
        let (local, index) = (&self.locals[reactor], self.queue_of(reactor));
        if let Some(mailbox) = local.mailbox.take() {
            let polled = Polled {
                queues: Arc::clone(self),
                reactor,
                index,
                mailbox,
            };
            poller::every_turn("nvme queue pair", polled).detach();
        }
        let request = Request {
            command,
            reactor,
            waiter: Cell::new(ptr::null_mut()),
            pair: Cell::new(ptr::null()),
            status: Cell::new(Status::OK),
        };
        local.in_flight.update(|count| count + 1);
        let status = submit(&wait, |waiter| {
            request.waiter.set(waiter);
            let (queue, ticket) = (&self.queues[index], Ticket(NonNull::from(&request)));
            match queue.pair.try_lock() {
                Ok(pair) if pair.refused.borrow().is_none() => {
                    _ = pair.submit(ticket, &self.health)
                }
                // The receiver lives as long as the sender.
                _ => _ = queue.inbox.send(ticket),
            }
            0
        });
        local.in_flight.update(|count| count - 1);
        status
            .check()
            .or_else(|error| self.health.check().and(Err(error)))
    }

    /// Polls a queue, and delivers what has ended (rules 3 and 4). Returns whether anything had.
    #[inline]
    fn serve(&self, pair: &Pair) -> bool {
        pair.poll(&self.health);
        let mut ended = pair.ended.borrow_mut();
        if ended.is_empty() || self.health.has_failed() && !pair.raw.get().is_null() {
            return false;
        }
        for ticket in ended.drain(..) {
            match ticket.request().reactor {
                // SAFETY: this is the request's reactor.
                reactor if here() == Some(reactor) => unsafe { ticket.complete() },
                // The reactor's poller has the receiver, and stays while a request is out.
                reactor => _ = self.mailboxes[reactor].send(ticket),
            }
        }
        true
    }

    /// For the admin thread: polls the queues that no reactor has polled since the last call. So a
    /// reactor that is stuck in a thread does not make the controller seem to be silent.
    pub(super) fn serve_neglected(&self) {
        for queue in &self.queues {
            if !queue.was_polled.swap(false, Relaxed)
                && let Ok(pair) = queue.pair.try_lock()
            {
                self.serve(&pair);
            }
        }
    }

    /// For the admin thread: frees the pairs, which fails their requests. If the controller has
    /// failed, or does so meanwhile, this calls `stop` first, and returns its result. Blocks.
    ///
    /// # Safety
    /// Either the controller has failed, or no request is in flight or will be made. After `stop`,
    /// the device cannot reach the memory of a pair that has been disconnected.
    pub(super) unsafe fn close<R>(&self, stop: impl FnOnce() -> R) -> Option<R> {
        let pairs: Vec<MutexGuard<'_, Pair>> =
            self.queues.iter().map(|it| it.pair.locked()).collect();
        for pair in pairs.iter().take_while(|_| !self.health.has_failed()) {
            // SAFETY: the controller had not failed, so no request is in flight.
            unsafe { pair.free() };
        }
        let outcome = self.health.has_failed().then(stop);
        // All at once, since each RDMA connection may wait a second for its peer.
        for pair in pairs.iter().filter(|pair| !pair.raw.get().is_null()) {
            // SAFETY: the pair is alive and locked.
            unsafe { sys::spdk_nvme_ctrlr_disconnect_io_qpair(pair.raw.get()) };
        }
        for pair in &pairs {
            // SAFETY: a pair that is left belongs to a controller that has been stopped.
            unsafe { pair.free() };
        }
        outcome
    }

    /// Ends the pollers. No request is in flight, or will be made.
    pub(super) fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }
}

struct Polled {
    queues: Arc<Queues>,
    reactor: usize,
    /// Of the reactor's queue.
    index: usize,
    mailbox: Receiver<Ticket>,
}

impl Poller for Polled {
    #[inline]
    fn poll(&mut self) -> Activity {
        let queues = &*self.queues;
        if queues.locals[self.reactor].in_flight.get() == 0 {
            return if queues.is_retired.load(Relaxed) {
                Activity::Done
            } else {
                Activity::Idle
            };
        }
        let queue = &queues.queues[self.index];
        let mut has_worked = queue.pair.try_lock().is_ok_and(|pair| {
            queue.was_polled.store(true, Relaxed);
            queues.serve(&pair)
        });
        for ticket in self.mailbox.try_iter().take(MOST_PER_TURN) {
            // SAFETY: a reactor's mailbox gets only its own requests, and its poller never moves.
            unsafe { ticket.complete() };
            has_worked = true;
        }
        if has_worked {
            Activity::Busy
        } else {
            Activity::Idle
        }
    }

    fn rest(&mut self) -> Rest<'_> {
        match self.queues.locals[self.reactor].in_flight.get() {
            0 => Rest::UntilWoken,
            _ => Rest::Never,
        }
    }
}
