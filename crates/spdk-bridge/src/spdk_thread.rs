//! One `spdk_thread` as a poll group.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rmi_runtime::poller::{Activity, PollGroup, Poller, Rest};
use rmi_runtime::raw::hosting::wake_latency;
use rmi_sync::IVar;
use rmi_sync::oneshot::{Reader, oneshot};

use crate::crowding::{self, Turn};
use crate::host::{Host, IN_FLIGHT, close_here, here};
use crate::internal::text_of;
use crate::interrupts::Mode;
use crate::{export, sys};

/// SPDK's messages wake nobody, so without a scheduler's back-off a reactor naps only for this long.
const NAP: Duration = Duration::from_micros(200);

/// For a reactor's own thread that has no pollers. Reads and writes do not pass through it, and
/// our own messages wake it.
const LONG_NAP: Duration = Duration::from_millis(10);

/// An `spdk_thread` that has not been destroyed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Thread(pub(crate) NonNull<sys::spdk_thread>);

// SAFETY: any OS thread may send it a message, and only the reactor that has its group polls it.
unsafe impl Send for Thread {}
// SAFETY: a shared reference gives only the pointer, whose uses each have their own reason.
unsafe impl Sync for Thread {}

/// What we keep for each thread.
pub(crate) struct Note {
    pub(crate) id: u64,
    /// The reactor whose own thread it is.
    pub(crate) owner: Option<usize>,
    /// Set just after the group has started.
    group: OnceLock<PollGroup<ThreadPoller>>,
    has_new_mask: AtomicBool,
    pub(crate) has_exited: IVar<()>,
}

pub(crate) struct ThreadPoller {
    thread: Thread,
    note: Arc<Note>,
    host: &'static Host,
    /// `None` unless SPDK is in interrupt mode.
    mode: Option<Mode>,
    /// How many reactors share each CPU, if they are [crowded](crowding).
    crowd: Option<u32>,
    is_bound: bool,
    is_destroyed: bool,
}

impl Thread {
    pub(crate) fn as_ptr(self) -> *mut sys::spdk_thread {
        self.0.as_ptr()
    }

    fn note(&self) -> &Note {
        // SAFETY: `admit` has put the pointer there, and the poller keeps the note while the thread lives.
        unsafe { &**sys::spdk_thread_get_ctx(self.as_ptr()).cast::<*const Note>() }
    }

    /// Whether the caller's reactor polls this thread. Only that reactor can change a yes.
    #[inline]
    pub(crate) fn is_here(self) -> bool {
        let group = self.note().group.get();
        here().is_some() && group.and_then(PollGroup::reactor) == here()
    }

    /// What to [wake](Note::wake) after giving the thread work, if a scheduler may be leaving it
    /// alone. It outlasts the thread.
    #[inline]
    pub(crate) fn to_wake(self) -> Option<Arc<Note>> {
        wake_latency()?;
        // SAFETY: the pointer is from `Arc::as_ptr`, and the poller has a reference.
        unsafe {
            let note = *sys::spdk_thread_get_ctx(self.as_ptr()).cast::<*const Note>();
            Arc::increment_strong_count(note);
            Some(Arc::from_raw(note))
        }
    }

    pub(crate) fn note_new_mask(self) {
        self.note().has_new_mask.store(true, Relaxed);
    }

    /// The reactors of its mask, or all if that names none.
    ///
    /// # Safety
    /// Nothing else polls the thread.
    unsafe fn reactors(self, host: &Host) -> Vec<usize> {
        // SAFETY: only code on the thread changes its mask.
        let is_allowed = |&reactor: &usize| unsafe {
            let mask = sys::spdk_thread_get_cpumask(self.as_ptr());
            sys::spdk_cpuset_get_cpu(mask, host.lcores[reactor].id)
        };
        let allowed = Vec::from_iter((0..host.lcores.len()).filter(is_allowed));
        if allowed.is_empty() {
            (0..host.lcores.len()).collect()
        } else {
            allowed
        }
    }

    /// Starts the thread's group.
    ///
    /// # Safety
    /// The thread is new, and has room for a pointer as its context.
    pub(crate) unsafe fn admit(self, host: &'static Host) -> Result<(), rmi_runtime::Error> {
        // Nothing else makes a thread before every reactor has its own.
        let is_settling = |&reactor: &usize| {
            host.lcores
                .get(reactor)
                .is_some_and(|it| it.own.get().is_none())
        };
        let owner = rmi_runtime::current_reactor().filter(is_settling);
        // SAFETY: passed on from the caller.
        let (note, name, reactors) = unsafe {
            let note = Arc::new(Note {
                id: sys::spdk_thread_get_id(self.as_ptr()),
                owner,
                group: OnceLock::new(),
                has_new_mask: AtomicBool::new(false),
                has_exited: IVar::new(),
            });
            *sys::spdk_thread_get_ctx(self.as_ptr()).cast() = Arc::as_ptr(&note);
            let name = text_of(sys::spdk_thread_get_name(self.as_ptr()));
            (note, name, self.reactors(host))
        };
        let poller = ThreadPoller {
            thread: self,
            note: Arc::clone(&note),
            host,
            mode: host.has_interrupts.then_some(Mode::FIRST),
            crowd: crowding::reactors_to_a_cpu(host.runtime.cores()),
            is_bound: false,
            is_destroyed: false,
        };
        let mut builder = PollGroup::builder(name, poller)
            .runtime(&host.runtime)
            .reactors(reactors);
        if owner.is_some() {
            builder = builder.never_skipped();
        }
        // Locked first, so that whoever finds the note finds its group too.
        let mut threads = host.threads();
        drop(note.group.set(builder.start()?));
        threads.insert(note.id, note);
        Ok(())
    }
}

impl Note {
    pub(crate) fn group_id(&self) -> Option<u64> {
        self.group.get().map(PollGroup::id)
    }

    pub(crate) fn wake(&self) {
        self.group.get().into_iter().for_each(PollGroup::wake);
    }

    /// Runs `f` between polls, with the thread as SPDK's current one. The reader gets an error if the
    /// thread exits first. `f` must not panic.
    pub(crate) fn visit<T: Send + 'static>(
        &self,
        f: impl FnOnce(Thread) -> T + Send + 'static,
    ) -> Reader<T> {
        let (writer, reader) = oneshot();
        let message = move |poller: &mut ThreadPoller| {
            if !poller.is_destroyed {
                // SAFETY: this reactor has the thread, and is not polling it.
                let value = unsafe {
                    let own = sys::spdk_get_thread();
                    sys::spdk_set_thread(poller.thread.as_ptr());
                    let value = f(poller.thread);
                    sys::spdk_set_thread(own);
                    value
                };
                poller.check_mask();
                drop(writer.write(value));
            }
        };
        drop(self.group.get().map(|group| group.send(message)));
        reader
    }

    pub(crate) fn ask_to_exit(&self) {
        let is_own = self.owner.is_some();
        drop(self.visit(move |thread| {
            if is_own {
                close_here();
            }
            // SAFETY: it is the current thread.
            unsafe { sys::spdk_thread_exit(thread.as_ptr()) }
        }));
    }
}

impl ThreadPoller {
    /// A reactor's own thread is the one that dismisses them.
    #[inline]
    fn keeps_warm_threads(&self) -> bool {
        self.note.owner.is_some() && export::has_warm_threads()
    }

    #[inline]
    fn check_mask(&mut self) {
        // SAFETY: the callers have not destroyed the thread.
        let is_bound = unsafe { sys::spdk_thread_is_bound(self.thread.as_ptr()) };
        if is_bound != self.is_bound || self.note.has_new_mask.load(Relaxed) {
            self.follow_mask(is_bound);
        }
    }

    /// A bound thread stays where it is, whatever its mask.
    #[cold]
    fn follow_mask(&mut self, is_bound: bool) {
        let Some(group) = self.note.group.get() else {
            return;
        };
        self.note.has_new_mask.store(false, Relaxed);
        self.is_bound = is_bound;
        drop(match is_bound || self.note.owner.is_some() {
            true => group.set_reactors(group.reactor()),
            // SAFETY: this is its poller.
            false => group.set_reactors(unsafe { self.thread.reactors(self.host) }),
        });
    }

    #[cold]
    fn destroy(&mut self) -> Activity {
        self.is_destroyed = true;
        if self.keeps_warm_threads() {
            export::dismiss_warm_threads();
        }
        // SAFETY: the thread has exited, and a poller that is done is not called again.
        unsafe { sys::spdk_thread_destroy(self.thread.as_ptr()) };
        self.host.threads().remove(&self.note.id);
        let _ = self.note.has_exited.write(());
        Activity::Done
    }
}

impl Poller for ThreadPoller {
    #[inline]
    fn poll(&mut self) -> Activity {
        let _turn = self.crowd.and_then(|_| Turn::take());
        let thread = self.thread.as_ptr();
        // SAFETY: one reactor at a time has the group, and the thread has not been destroyed.
        let (has_worked, is_exited) = unsafe {
            (
                sys::spdk_thread_poll(thread, 0, 0) > 0,
                sys::spdk_thread_is_exited(thread),
            )
        };
        if is_exited {
            return self.destroy();
        }
        self.check_mask();
        if self.keeps_warm_threads() {
            // SAFETY: the thread has not exited, and the poll has just read the clock.
            export::dismiss_if_due(unsafe { sys::spdk_thread_get_last_tsc(thread) });
        }
        // SAFETY: the thread has not exited.
        let is_switching = self
            .mode
            .as_mut()
            .is_some_and(|it| unsafe { it.follow(self.thread, has_worked) });
        if has_worked || is_switching {
            Activity::Busy
        } else {
            Activity::Idle
        }
    }

    fn rest(&mut self) -> Rest<'_> {
        let (thread, owner) = (self.thread.as_ptr(), self.note.owner);
        if self.is_destroyed || owner.is_some() && IN_FLIGHT.get() > 0 {
            return Rest::Never;
        } else if self.keeps_warm_threads() {
            export::dismiss_warm_threads();
            return Rest::Never;
        }
        // SAFETY: this reactor has the group, and the thread has not been destroyed. In interrupt mode,
        // the descriptor lives as long as the thread.
        unsafe {
            match wake_latency() {
                _ if matches!(self.mode, Some(Mode::Interrupted { .. })) => {
                    let fd = sys::spdk_thread_get_interrupt_fd(thread);
                    Rest::UntilReadable(BorrowedFd::borrow_raw(fd))
                }
                None => Rest::For(NAP * self.crowd.unwrap_or(1)),
                Some(latency) if owner > Some(0) && sys::spdk_thread_is_idle(thread) => {
                    Rest::For(LONG_NAP.max(latency))
                }
                Some(_) => Rest::Briefly,
            }
        }
    }
}
