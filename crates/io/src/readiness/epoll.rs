//! One reactor's epoll instance.
//!
//! Events are edge-triggered, and a thread parks only straight after an attempt has failed, with no
//! turn in between. So an edge that nobody waits for can be dropped, and a descriptor stays
//! registered between waits at no cost. Closing it removes it from the kernel's set, on whichever
//! OS thread that happens; its slot here is replaced when its number is next used.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::rc::{Rc, Weak};
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, EPOLLERR, EPOLLET, EPOLLHUP};
use rmi_runtime::poller::{Activity, Rest};
use rmi_runtime::raw::hosting::has_other_work;
use rmi_runtime::raw::waiting::{Latched, Monitor, Wait, now, wait_any, watched_token};
use rustix::event::{Timespec, epoll};

use crate::deadline::Direction;
use crate::driver::Driver;

/// Invariant 8.
const EVENTS_PER_TURN: usize = 256;

/// A reactor that has other work makes the system call only this often.
const BUSY_PERIOD: Duration = Duration::from_micros(20);

/// After this long with no wait begun and no event, as when only a listener waits, it is made only
/// every `QUIET_PERIOD`, so that it does not slow the other pollers of a reactor that never sleeps.
const QUIET_AFTER: Duration = Duration::from_millis(10);
const QUIET_PERIOD: Duration = Duration::from_micros(200);

/// After this many events in a row that nobody here waited for, they are no longer asked for.
const MOST_UNWANTED: u8 = 16;

/// By direction.
const EVENTS: [i32; 2] = [libc::EPOLLIN | libc::EPOLLRDHUP, libc::EPOLLOUT];

pub(super) struct Epoll {
    fd: OwnedFd,
    /// By descriptor.
    slots: RefCell<Vec<Option<Rc<Slot>>>>,
    events: RefCell<Vec<epoll::Event>>,
    waiters: Cell<usize>,
    polled_at: Cell<Instant>,
    /// `None` after a wait, an event or a sleep.
    quiet_since: Cell<Option<Instant>>,
}

struct Slot {
    fd: RawFd,
    source: u64,
    /// The events that the kernel has been asked for.
    interest: Cell<i32>,
    unwanted: [Cell<u8>; 2],
    /// A line for each direction.
    lines: Monitor<(), 2>,
}

impl Slot {
    /// The source's id tells its events from those of a closed descriptor whose duplicate lives on.
    fn tag(&self) -> u64 {
        self.source << 32 | self.fd as u64
    }
}

std::thread_local!(static HOME: RefCell<Weak<Epoll>> = const { RefCell::new(Weak::new()) });

impl Epoll {
    /// Parks until an event in `direction`, the deadline or a cancellation.
    pub(super) fn wait(
        &self,
        fd: RawFd,
        source: u64,
        direction: Direction,
        wait: &Wait,
    ) -> io::Result<()> {
        let (slot, line) = (self.slot(fd, source), direction as usize);
        self.set_interest(&slot, slot.interest.get() | EVENTS[line])?;
        slot.unwanted[line].set(0);
        self.quiet_since.set(None);
        let token = watched_token();
        self.waiters.set(self.waiters.get() + 1);
        wait_any(2, wait, |enrolment| {
            enrolment.join(&mut slot.lines.lock(), line, None, 0);
            token.as_ref().is_none_or(|token| token.enrol(enrolment, 1))
        });
        self.waiters.set(self.waiters.get() - 1);
        Ok(())
    }

    fn slot(&self, fd: RawFd, source: u64) -> Rc<Slot> {
        let (mut slots, index) = (self.slots.borrow_mut(), fd as usize);
        if slots.len() <= index {
            slots.resize(index + 1, None);
        }
        slots[index].take_if(|slot| slot.source != source);
        Rc::clone(slots[index].get_or_insert_with(|| {
            Rc::new(Slot {
                fd,
                source,
                interest: Cell::new(0),
                unwanted: Default::default(),
                lines: Monitor::new(()),
            })
        }))
    }

    fn set_interest(&self, slot: &Slot, interest: i32) -> io::Result<()> {
        let control = |operation| {
            let events = (interest | EPOLLET) as u32;
            let mut event = libc::epoll_event {
                events,
                u64: slot.tag(),
            };
            // SAFETY: the kernel only reads the event. If the descriptor has been closed, this
            // fails or changes our own set, and does nothing to whoever has its number now.
            match unsafe { libc::epoll_ctl(self.fd.as_raw_fd(), operation, slot.fd, &mut event) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        match (slot.interest.get(), interest) {
            (before, after) if before == after => {}
            (_, 0) => control(EPOLL_CTL_DEL)?,
            // It is in the set already if it was another source before.
            (0, _) => control(EPOLL_CTL_ADD).or_else(|error| match error.kind() {
                io::ErrorKind::AlreadyExists => control(EPOLL_CTL_MOD),
                _ => Err(error),
            })?,
            _ => control(EPOLL_CTL_MOD)?,
        }
        slot.interest.set(interest);
        Ok(())
    }

    /// Says whether that woke anybody.
    fn deliver(&self, slot: &Slot, events: i32) -> bool {
        let mut has_woken = false;
        for line in (0..2).filter(|&line| events & (EVENTS[line] | EPOLLERR | EPOLLHUP) != 0) {
            let unwanted = &slot.unwanted[line];
            if slot.lines.lock().wake_all(line) > 0 {
                has_woken = true;
            } else if unwanted.replace(unwanted.get().saturating_add(1)) == MOST_UNWANTED {
                // That fails only if the descriptor has been closed.
                let _ = self.set_interest(slot, slot.interest.get() & !EVENTS[line]);
            }
        }
        has_woken
    }
}

impl Driver for Epoll {
    const NAME: &str = "rmi sockets";
    const HOME: &LocalKey<RefCell<Weak<Self>>> = &HOME;

    fn new() -> io::Result<Self> {
        Ok(Self {
            fd: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            slots: RefCell::default(),
            events: RefCell::new(Vec::with_capacity(EVENTS_PER_TURN)),
            waiters: Cell::new(0),
            polled_at: Cell::new(now()),
            quiet_since: Cell::new(None),
        })
    }

    #[inline]
    fn poll(&self) -> Activity {
        if self.waiters.get() == 0 {
            return Activity::Idle;
        }
        let now = now();
        let quiet_since = self.quiet_since.get().unwrap_or(now);
        self.quiet_since.set(Some(quiet_since));
        let waited = now - self.polled_at.get();
        if has_other_work() && waited < BUSY_PERIOD
            || now - quiet_since > QUIET_AFTER && waited < QUIET_PERIOD
        {
            return Activity::Idle;
        }
        self.polled_at.set(now);
        let (mut events, slots) = (self.events.borrow_mut(), self.slots.borrow());
        let room = rustix::buffer::spare_capacity(&mut events);
        // It can fail only by a signal, and is then as good as empty.
        let _ = epoll::wait(&self.fd, room, Some(&Timespec::default()));
        let mut activity = Activity::Idle;
        for epoll::Event { flags, data, .. } in events.drain(..) {
            if let Some(Some(slot)) = slots.get(data.u64() as u32 as usize)
                && slot.tag() == data.u64()
                && self.deliver(slot, flags.bits() as i32)
            {
                activity = Activity::Busy;
                self.quiet_since.set(None);
            }
        }
        activity
    }

    fn rest(&self) -> Rest<'_> {
        self.quiet_since.set(None);
        match self.waiters.get() {
            0 => Rest::UntilWoken,
            _ => Rest::UntilReadable(self.fd.as_fd()),
        }
    }
}
