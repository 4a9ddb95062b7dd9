//! SPDK's threads on our reactors.
//!
//! Each `spdk_thread` is a poll group. Each reactor has one of its *own*: it never moves, and is
//! SPDK's current thread whenever `rmi` threads run, so that they can hold channels. Reactor 0's own
//! is SPDK's app thread.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CString, c_int};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rmi_runtime::Handle;

use crate::lock::Locked;
use crate::log::Mark;
use crate::spdk_thread::{Note, Thread};
use crate::{Error, pools, sys};

pub(crate) struct Lcore {
    pub(crate) id: u32,
    pub(crate) own: OnceLock<Own>,
}

pub(crate) struct Own {
    pub(crate) thread: Thread,
    pub(crate) note: Arc<Note>,
    /// The kernel's id of the reactor's OS thread.
    pub(crate) tid: i32,
}

pub(crate) struct Host {
    pub(crate) runtime: Handle,
    pub(crate) lcores: Box<[Lcore]>,
    pub(crate) allowed_cpus: Vec<usize>,
    pub(crate) has_interrupts: bool,
    /// By SPDK's id.
    threads: Mutex<BTreeMap<u64, Arc<Note>>>,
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

/// The caller's reactor takes no more calls toward SPDK.
pub(crate) fn close_here() {
    HERE.set(None);
}

pub(crate) fn host() -> Result<&'static Host, Error> {
    HOST.get().ok_or(Error::NotRunning)
}

/// Starts SPDK's thread library, and each reactor's own thread. Parks.
pub(crate) fn start(
    runtime: &Handle,
    lcores: &[u32],
    allowed_cpus: Vec<usize>,
    has_interrupts: bool,
) -> Result<(), Error> {
    let lcore = |&id| Lcore {
        id,
        own: OnceLock::new(),
    };
    let host = HOST.get_or_init(|| Host {
        runtime: runtime.clone(),
        lcores: lcores.iter().map(lcore).collect(),
        allowed_cpus,
        has_interrupts,
        threads: Mutex::default(),
    });
    let (mark, messages) = (Mark::now(), pools::messages(lcores.len()));
    let failed = || Error::start("start SPDK's threads", mark.explain(pools::memory_advice()));
    // SAFETY: the environment has been set up, and this runs once.
    if unsafe {
        if has_interrupts {
            sys::spdk_interrupt_mode_enable();
        }
        sys::spdk_thread_lib_init_ext(
            Some(on_request),
            Some(is_supported),
            size_of::<*const Note>(),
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
        // SAFETY: SPDK has just made the thread.
        (Ok(host), Some(thread), sys::SPDK_THREAD_OP_NEW) => match unsafe { thread.admit(host) } {
            Ok(()) => 0,
            Err(_) => -libc::ESHUTDOWN,
        },
        (_, Some(thread), sys::SPDK_THREAD_OP_RESCHED) => {
            thread.note_new_mask();
            0
        }
        _ => -libc::ENOTSUP,
    }
}

impl Host {
    fn settle(&'static self, reactor: usize) -> Option<()> {
        let name = if reactor == 0 {
            "app_thread".to_owned()
        } else {
            format!("rmi_{reactor}")
        };
        let (name, lcore) = (CString::new(name).ok()?, &self.lcores[reactor]);
        let mut mask = sys::spdk_cpuset::default();
        // SAFETY: SPDK copies the name and the mask. The thread is placed here, and nothing polls it
        // before this returns.
        let own = unsafe {
            sys::spdk_cpuset_set_cpu(&mut mask, lcore.id, true);
            let own = Thread(NonNull::new(sys::spdk_thread_create(name.as_ptr(), &mask))?);
            sys::spdk_thread_bind(own.as_ptr(), true);
            sys::spdk_set_thread(own.as_ptr());
            own
        };
        // SAFETY: the thread is alive.
        let id = unsafe { sys::spdk_thread_get_id(own.as_ptr()) };
        let tid = rustix::thread::gettid().as_raw_pid();
        let note = self.threads().get(&id)?.clone();
        lcore.own.get_or_init(|| Own {
            thread: own,
            note,
            tid,
        });
        HERE.set(Some(reactor));
        Some(())
    }

    pub(crate) fn threads(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Note>>> {
        self.threads.locked()
    }

    /// Parks until every thread has exited. The reactors' own ones follow the others, and the app
    /// thread is last, since the others may send it messages.
    pub(crate) fn end_threads(&self) {
        let turn_of = |note: &Note| note.owner.map_or(0, |reactor| 1 + u8::from(reactor == 0));
        loop {
            let mut leaving = Vec::from_iter(self.threads().values().cloned());
            let Some(turn) = leaving.iter().map(|note| turn_of(note)).min() else {
                return;
            };
            leaving.retain(|note| turn_of(note) == turn);
            leaving.iter().for_each(|note| note.ask_to_exit());
            leaving.iter().for_each(|note| *note.has_exited.read());
        }
    }
}
