//! SPDK's threads on our reactors.
//!
//! Each reactor polls the `spdk_thread`s that have been placed on it. One of them is its *own*: it
//! never moves, and is SPDK's current thread whenever `rmi` threads run, so that they can hold
//! channels. Reactor 0's own is SPDK's app thread.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_int};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use rmi_runtime::Handle;
use rmi_runtime::poller::{self, Activity, Poller, Rest};
use rmi_sync::IVar;

use crate::log::Mark;
use crate::{Error, sys};

/// A message wakes nobody, so a reactor that has SPDK's threads never sleeps for longer.
const NAP: Duration = Duration::from_micros(200);

/// An `spdk_thread` that has not been destroyed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Thread(pub(crate) NonNull<sys::spdk_thread>);

// SAFETY: any OS thread may send it a message, and only its host polls it.
unsafe impl Send for Thread {}
// SAFETY: the same.
unsafe impl Sync for Thread {}

/// What SPDK keeps for us in each thread. It starts as zeroes.
struct Note {
    /// One more than the reactor that polls the thread, or 0 while it is on its way.
    host: AtomicUsize,
    wants_to_move: AtomicBool,
}

impl Thread {
    pub(crate) fn as_ptr(self) -> *mut sys::spdk_thread {
        self.0.as_ptr()
    }

    fn note(&self) -> &Note {
        // SAFETY: the library was told the note's size, and aligns it for any word.
        unsafe { &*sys::spdk_thread_get_ctx(self.as_ptr()).cast() }
    }

    /// Whether the caller's reactor polls this thread. Only that reactor can change the answer.
    #[inline]
    pub(crate) fn is_here(self) -> bool {
        here().is_some_and(|reactor| self.note().host.load(Relaxed) == reactor + 1)
    }
}

pub(crate) struct Seat {
    lcore: u32,
    arrivals: SegQueue<Thread>,
    pub(crate) own: OnceLock<Thread>,
    pub(crate) must_exit: AtomicBool,
    pub(crate) has_exited: IVar<()>,
}

pub(crate) struct Host {
    pub(crate) runtime: Handle,
    pub(crate) seats: Box<[Seat]>,
    pub(crate) allowed_cpus: Vec<usize>,
    next_seat: AtomicUsize,
}

static HOST: OnceLock<Host> = OnceLock::new();

std::thread_local! {
    static HERE: Cell<Option<usize>> = const { Cell::new(None) };
    /// This reactor's calls that wait for SPDK.
    pub(crate) static IN_FLIGHT: Cell<usize> = const { Cell::new(0) };
}

/// The caller's reactor, if that hosts SPDK.
#[inline]
pub(crate) fn here() -> Option<usize> {
    HERE.get()
}

pub(crate) fn host() -> Result<&'static Host, Error> {
    HOST.get().ok_or(Error::NotRunning)
}

/// Starts SPDK's thread library, and each reactor's own thread. Parks.
pub(crate) fn start(
    runtime: &Handle,
    lcores: &[u32],
    allowed_cpus: Vec<usize>,
) -> Result<(), Error> {
    let seat = |&lcore| Seat {
        lcore,
        arrivals: SegQueue::new(),
        own: OnceLock::new(),
        must_exit: AtomicBool::new(false),
        has_exited: IVar::new(),
    };
    let (seats, next_seat) = (lcores.iter().map(seat).collect(), AtomicUsize::new(0));
    let host = HOST.get_or_init(|| Host {
        runtime: runtime.clone(),
        seats,
        allowed_cpus,
        next_seat,
    });
    let (mark, messages) = (Mark::now(), sys::SPDK_DEFAULT_MSG_MEMPOOL_SIZE as usize);
    let failed = || Error::start("start SPDK's threads", mark.explain("it needs more memory"));
    // SAFETY: the environment has been set up, and this runs once.
    if unsafe {
        sys::spdk_thread_lib_init_ext(
            Some(on_request),
            Some(is_supported),
            size_of::<Note>(),
            messages,
        )
    } != 0
    {
        return Err(failed());
    }
    // In order, since the first becomes the app thread.
    let settle =
        |reactor| runtime.scope(|s| s.spawn_on(reactor, move || host.settle(reactor)).join());
    (0..lcores.len()).try_for_each(|reactor| settle(reactor).ok().flatten().ok_or_else(failed))
}

extern "C" fn is_supported(_: sys::spdk_thread_op) -> bool {
    true
}

unsafe extern "C" fn on_request(
    thread: *mut sys::spdk_thread,
    request: sys::spdk_thread_op,
) -> c_int {
    match (host(), NonNull::new(thread).map(Thread), request) {
        (Ok(host), Some(thread), sys::SPDK_THREAD_OP_NEW) => host.place(thread),
        (_, Some(thread), sys::SPDK_THREAD_OP_RESCHED) => {
            thread.note().wants_to_move.store(true, Relaxed)
        }
        _ => return -libc::ENOTSUP,
    }
    0
}

impl Host {
    fn settle(&'static self, reactor: usize) -> Option<()> {
        let name = if reactor == 0 {
            "app_thread".to_owned()
        } else {
            format!("rmi_{reactor}")
        };
        let (name, seat) = (CString::new(name).ok()?, &self.seats[reactor]);
        let mut mask = sys::spdk_cpuset::default();
        // SAFETY: SPDK copies the name and the mask. The thread is placed here, and nothing polls it
        // before this returns.
        let own = unsafe {
            sys::spdk_cpuset_set_cpu(&mut mask, seat.lcore, true);
            let own = Thread(NonNull::new(sys::spdk_thread_create(name.as_ptr(), &mask))?);
            sys::spdk_thread_bind(own.as_ptr(), true);
            sys::spdk_set_thread(own.as_ptr());
            own
        };
        seat.own.get_or_init(|| own);
        HERE.set(Some(reactor));
        poller::every_turn(
            "spdk threads",
            Guests {
                host: self,
                reactor,
                threads: Vec::new(),
            },
        )
        .detach();
        Some(())
    }

    /// Takes the reactors in its mask in turn, or any if it names none.
    fn place(&self, thread: Thread) {
        // SAFETY: nothing polls the thread, so nothing changes its mask.
        let is_allowed = |seat: &&Seat| unsafe {
            sys::spdk_cpuset_get_cpu(sys::spdk_thread_get_cpumask(thread.as_ptr()), seat.lcore)
        };
        let first = self.next_seat.fetch_add(1, Relaxed) % self.seats.len();
        let mut in_turn = self.seats[first..].iter().chain(&self.seats[..first]);
        in_turn
            .find(is_allowed)
            .unwrap_or(&self.seats[first])
            .arrivals
            .push(thread);
    }
}

struct Guests {
    host: &'static Host,
    reactor: usize,
    threads: Vec<Thread>,
}

impl Guests {
    /// Asks the threads to exit, and the reactor's own one last.
    #[cold]
    fn evict(&self, seat: &Seat) -> Activity {
        let own = seat.own.get().copied();
        for &thread in self
            .threads
            .iter()
            .filter(|&&it| Some(it) != own || self.threads.len() == 1)
        {
            // SAFETY: this reactor hosts the thread, and is not polling it.
            unsafe {
                sys::spdk_set_thread(thread.as_ptr());
                sys::spdk_thread_exit(thread.as_ptr());
                sys::spdk_set_thread(own.map_or(ptr::null_mut(), Thread::as_ptr));
            }
        }
        HERE.set(None);
        if !self.threads.is_empty() {
            return Activity::Busy;
        }
        let _ = seat.has_exited.write(());
        Activity::Done
    }
}

impl Poller for Guests {
    #[inline]
    fn poll(&mut self) -> Activity {
        let (host, mut has_worked) = (self.host, false);
        let seat = &host.seats[self.reactor];
        while !seat.arrivals.is_empty()
            && let Some(thread) = seat.arrivals.pop()
        {
            thread.note().host.store(self.reactor + 1, Relaxed);
            self.threads.push(thread);
        }
        // Each poll ends by reading the clock, which serves the next.
        let mut now = 0;
        // SAFETY: this reactor hosts these threads, and forgets one that it destroys or sends away.
        self.threads.retain(|&thread| unsafe {
            has_worked |= sys::spdk_thread_poll(thread.as_ptr(), 0, now) > 0;
            now = sys::spdk_thread_get_last_tsc(thread.as_ptr());
            if sys::spdk_thread_is_exited(thread.as_ptr()) {
                sys::spdk_thread_destroy(thread.as_ptr());
                return false;
            }
            let note = thread.note();
            if !note.wants_to_move.load(Relaxed) || sys::spdk_thread_is_bound(thread.as_ptr()) {
                return true;
            }
            note.wants_to_move.store(false, Relaxed);
            note.host.store(0, Release);
            host.place(thread);
            false
        });
        match (seat.must_exit.load(Acquire), has_worked) {
            (true, _) => self.evict(seat),
            (false, true) => Activity::Busy,
            (false, false) => Activity::Idle,
        }
    }

    fn rest(&mut self) -> Rest<'_> {
        if IN_FLIGHT.get() > 0 {
            Rest::Never
        } else {
            Rest::For(NAP)
        }
    }
}
