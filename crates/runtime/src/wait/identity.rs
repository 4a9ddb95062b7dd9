//! A thread's name and id, and `unpark`.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::caller::spend;
use super::monitor::Monitor;
use super::terms::Wait;
use crate::sys::clock;

/// Tells a thread from every other that this process has had.
///
/// Each run of a simulation numbers its threads from 1, so an id prints and hashes the same in a replay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ThreadId {
    unique: u64,
    shown: u64,
}

impl ThreadId {
    fn next(shown: Option<u64>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let unique = NEXT.fetch_add(1, Relaxed);
        let shown = shown.unwrap_or(unique);
        Self { unique, shown }
    }
}

impl std::hash::Hash for ThreadId {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.shown.hash(state);
    }
}

impl std::fmt::Debug for ThreadId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ThreadId").field(&self.shown).finish()
    }
}

/// A thread's name and id. No method parks.
#[derive(Clone)]
pub struct Thread(Arc<Identity>);

struct Identity {
    id: ThreadId,
    name: Option<String>,
    is_unparked: Monitor<bool>,
}

impl Thread {
    pub(crate) fn new(name: Option<String>) -> Self {
        Self::with_id(ThreadId::next(clock::next_number_of_run()), name)
    }

    /// A simulation's OS thread serves many runs, so it takes none of their numbers.
    pub(crate) fn of_os_thread() -> Self {
        let name = std::thread::current().name().map(str::to_owned);
        Self::with_id(ThreadId::next(clock::is_virtual().then_some(0)), name)
    }

    fn with_id(id: ThreadId, name: Option<String>) -> Self {
        Self(Arc::new(Identity {
            id,
            name,
            is_unparked: Monitor::new(false),
        }))
    }

    /// The thread's id.
    pub fn id(&self) -> ThreadId {
        self.0.id
    }

    /// The name given to [`Builder::name`](crate::Builder::name).
    pub fn name(&self) -> Option<&str> {
        self.0.name.as_deref()
    }

    /// Ends the thread's present or next [`park`](crate::park). Never parks.
    pub fn unpark(&self) {
        let mut is_unparked = self.0.is_unparked.lock();
        *is_unparked = true;
        is_unparked.wake_one(0, 0);
    }

    /// Waits for an [`unpark`](Self::unpark), and uses it up. Only one caller waits at a time.
    pub(crate) fn wait(&self, wait: &Wait) {
        spend(1);
        let mut is_unparked = self.0.is_unparked.lock();
        if !*is_unparked {
            is_unparked.wait(0, 0, wait);
            is_unparked = self.0.is_unparked.lock();
        }
        *is_unparked = false;
    }
}

impl fmt::Debug for Thread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Thread")
            .field("id", &self.id())
            .field("name", &self.name())
            .finish()
    }
}
