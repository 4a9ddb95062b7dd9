//! A running queue: a poller that watches the ring, and workers that serve it.
//!
//! A worker takes requests until there are none. While more wait, another worker is always about to
//! start, and it gets its turn when the first parks. So a device that never parks is served with no
//! switch, and one that does has a thread for each request.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_runtime::poller::{self, Activity, Poller, Rest};
use rmi_runtime::raw::waiting::{LocalEvent, Wait, now, spend};
use rmi_runtime::{CancelToken, JoinHandle};
use rmi_sync::OwnedSemaphorePermit;
use virtio_queue::Queue;
use vm_memory::GuestMemoryMmap;

use super::chain::{Chain, Fault};
use super::inflight::QueueRecord;
use super::offer::Offer;
use super::request::{Target, status_of};
use super::ring::Ring;
use crate::engine::{Disk, Engine, never_ran};

/// Requests of one queue that run at once. The rest wait in the ring.
const MOST_WORKERS: usize = 256;
/// A worker then ends, so that one guest cannot keep all of the server's threads.
const MOST_PER_WORKER: usize = 64;
/// The guest hears of answers at the end of a turn, or after this many, so that it can refill the ring meanwhile.
const MOST_UNTOLD: usize = 16;
/// After a worker has found no stack.
const RETRY_AFTER: Duration = Duration::from_millis(20);

/// The event descriptors of a queue.
#[derive(Clone, Default)]
pub(super) struct Events {
    /// The guest has added requests. It never blocks.
    pub(super) kick: Option<Arc<File>>,
    /// We have answered some.
    pub(super) call: Option<Arc<File>>,
    /// We have given the queue up.
    pub(super) error: Option<Arc<File>>,
}

pub(super) struct Setup {
    pub(super) name: String,
    pub(super) offer: Arc<Offer>,
    pub(super) memory: GuestMemoryMmap,
    pub(super) queue: Queue,
    pub(super) record: Option<QueueRecord>,
    pub(super) events: Events,
    pub(super) writes_through: bool,
}

/// The session's hold on a running queue.
pub(super) struct Started {
    stop: CancelToken,
    thread: JoinHandle<u16>,
}

impl Started {
    /// Waits until the queue is being polled. It keeps `held` until its last request has ended.
    pub(super) fn new(
        engine: &Arc<Engine>,
        reactor: usize,
        setup: Setup,
        held: OwnedSemaphorePermit,
    ) -> io::Result<Self> {
        let (stop, theirs) = (engine.stop.child(), Arc::clone(engine));
        let (running, is_running) = rmi_sync::oneshot();
        let thread = engine
            .connection_thread(&stop)
            .name(setup.name.clone())
            .reactor(reactor)
            .spawn(move || {
                let (_, _held) = (running.write(()), held);
                run(&theirs, setup)
            })?;
        if is_running.read().is_err() {
            return Err(thread
                .join()
                .map_or_else(never_ran, |_| io::ErrorKind::Other.into()));
        }
        Ok(Self { stop, thread })
    }

    /// Waits for the requests that have been taken, and returns the position of the next.
    pub(super) fn stop(self) -> io::Result<u16> {
        self.stop.cancel();
        self.thread
            .join()
            .map_err(|_| io::Error::other("a queue has panicked"))
    }
}

struct Active {
    name: String,
    target: Target,
    /// Never borrowed across a park.
    ring: RefCell<Ring>,
    events: Events,
    /// With the one that is about to start.
    workers: Cell<usize>,
    is_one_starting: Cell<bool>,
    retry_at: Cell<Option<Instant>>,
    untold: Cell<usize>,
    /// It takes no more requests.
    is_closed: Cell<bool>,
    is_stopping: Cell<bool>,
    drained: LocalEvent,
}

fn run(engine: &Arc<Engine>, setup: Setup) -> u16 {
    let Setup {
        name,
        offer,
        memory,
        queue,
        record,
        events,
        writes_through,
    } = setup;
    let disk = Disk::new(engine, offer.export.clone(), offer.info);
    let queue = Rc::new(Active {
        name,
        ring: RefCell::new(Ring::new(queue, record, &memory)),
        target: Target {
            disk,
            memory,
            serial: offer.serial,
            writes_through,
        },
        events,
        workers: Cell::new(0),
        is_one_starting: Cell::new(false),
        retry_at: Cell::new(None),
        untold: Cell::new(0),
        is_closed: Cell::new(false),
        is_stopping: Cell::new(false),
        drained: LocalEvent::default(),
    });
    // A dead server may have answered without saying so.
    signal(queue.events.call.as_deref());
    let poller = poller::every_turn(
        &queue.name,
        Polled {
            queue: Rc::clone(&queue),
            wants_kicks: true,
        },
    );
    CancelToken::current().wait();
    queue.is_closed.set(true);
    queue.is_stopping.set(true);
    if queue.workers.get() > 0 {
        queue
            .drained
            .wait(&Wait::new(&"the requests of a vhost-user queue"));
    }
    drop(poller);
    queue.tell_guest();
    let mut ring = queue.ring.borrow_mut();
    ring.want_kicks(&queue.target.memory);
    ring.position()
}

/// That fails only if the VMM has gone, or has an event waiting already.
fn signal(event: Option<&File>) {
    let _ = event.map(|mut event| event.write(&1u64.to_ne_bytes()));
}

impl Active {
    #[inline]
    fn may_add_worker(&self) -> bool {
        !self.is_closed.get() && !self.is_one_starting.get() && self.workers.get() < MOST_WORKERS
    }

    /// Says whether it has.
    #[inline]
    fn add_worker_if_needed(self: &Rc<Self>) -> bool {
        let is_needed = self.may_add_worker()
            && self.retry_at.get().is_none_or(|at| at <= now())
            && self.ring.borrow_mut().has_requests(&self.target.memory);
        if is_needed {
            self.retry_at.set(None);
            self.is_one_starting.set(true);
            self.workers.update(|workers| workers + 1);
            let worker = Worker {
                queue: Rc::clone(self),
                has_started: false,
            };
            drop(
                self.target
                    .disk
                    .request_thread()
                    .spawn_local(move || worker.run()),
            );
        }
        is_needed
    }

    #[inline]
    fn take(&self) -> Option<Chain> {
        if self.is_closed.get() {
            return None;
        }
        let taken = self.ring.borrow_mut().take(&self.target.memory);
        taken.inspect_err(|fault| self.give_up(fault)).ok()?
    }

    #[inline]
    fn serve(&self, chain: &mut Chain) {
        let room = chain.writable.len();
        let outcome = self.target.perform(chain);
        // The guest would see a failed disk. Left as it is, the request is done by the next server.
        if outcome.is_err() && self.target.disk.abort.is_cancelled() {
            return self.is_closed.set(true);
        }
        let written = if outcome.is_ok() {
            room - chain.writable.len()
        } else {
            0
        };
        let answered = self.ring.borrow_mut().answer(
            &self.target.memory,
            chain,
            status_of(outcome),
            written as u32,
        );
        answered.unwrap_or_else(|fault| self.give_up(fault));
        self.untold.update(|untold| untold + 1);
        if self.untold.get() >= MOST_UNTOLD {
            self.tell_guest();
        }
    }

    #[inline]
    fn tell_guest(&self) {
        if self.untold.replace(0) == 0 {
            return;
        }
        let published = self.ring.borrow_mut().publish(&self.target.memory);
        published.unwrap_or_else(|fault| self.give_up(fault));
        if self.ring.borrow_mut().wants_interrupt(&self.target.memory) {
            signal(self.events.call.as_deref());
        }
    }

    #[cold]
    fn give_up(&self, fault: Fault) {
        self.is_closed.set(true);
        signal(self.events.error.as_deref());
        let (name, warnings) = (&self.name, &self.target.disk.engine.warnings);
        warnings.warn(format_args!(
            "stopped {name} until its guest resets the disk: {fault}"
        ));
    }

    /// Empties the kick's descriptor, so that it can wake the reactor again.
    fn clear_kicks(&self) {
        match self
            .events
            .kick
            .as_deref()
            .map(|mut kick| kick.read(&mut [0; 64]))
        {
            None | Some(Ok(1..)) => {}
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            Some(_) => self.give_up("its kick cannot be read"),
        }
    }
}

/// Counts as a worker until it is dropped, even if its thread never starts.
struct Worker {
    queue: Rc<Active>,
    has_started: bool,
}

impl Worker {
    fn run(mut self) {
        /// A request takes about as long as this many operations on a queue.
        const COST: u32 = 2;
        self.has_started = true;
        let queue = &self.queue;
        queue.is_one_starting.set(false);
        for mut chain in std::iter::from_fn(|| queue.take()).take(MOST_PER_WORKER) {
            queue.add_worker_if_needed();
            queue.serve(&mut chain);
            spend(COST);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let queue = &self.queue;
        if !self.has_started {
            queue.is_one_starting.set(false);
            queue.retry_at.set(Some(now() + RETRY_AFTER));
        }
        queue.workers.update(|workers| workers - 1);
        if queue.workers.get() == 0 && queue.is_stopping.get() {
            queue.drained.set();
        }
    }
}

struct Polled {
    queue: Rc<Active>,
    wants_kicks: bool,
}

impl Poller for Polled {
    #[inline]
    fn poll(&mut self) -> Activity {
        let queue = &self.queue;
        queue.tell_guest();
        if std::mem::take(&mut self.wants_kicks) && !queue.is_closed.get() {
            queue.clear_kicks();
            queue.ring.borrow_mut().decline_kicks(&queue.target.memory);
        }
        match queue.add_worker_if_needed() {
            true => Activity::Busy,
            false => Activity::Idle,
        }
    }

    fn rest(&mut self) -> Rest<'_> {
        let queue = &self.queue;
        if !queue.may_add_worker() {
            return Rest::UntilWoken;
        }
        self.wants_kicks = true;
        let has_requests = queue.ring.borrow_mut().want_kicks(&queue.target.memory);
        match &queue.events.kick {
            _ if has_requests => queue
                .retry_at
                .get()
                .map_or(Rest::Never, |_| Rest::For(RETRY_AFTER)),
            Some(kick) => Rest::UntilReadable(kick.as_fd()),
            // The VMM has asked to be polled.
            None => Rest::Briefly,
        }
    }
}
