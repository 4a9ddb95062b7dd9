//! A way to reach a runtime from anywhere.

use std::sync::Arc;
use std::{fmt, panic};

use super::current::with_reactor;
use super::helpers::served_runtime;
use super::shared::Shared;
use crate::error::Error;

/// A cheap reference to a [`Runtime`](crate::Runtime), for OS threads and other runtimes.
///
/// It does not keep the runtime running. Once a shutdown has begun, a task from outside is
/// dropped unrun, and joining it gives an `Err` whose payload is [`Error::ShutDown`].
///
/// No method parks unless it says so.
///
/// ```
/// # use rmi_runtime as rmi;
/// let runtime = rmi::Runtime::new()?;
/// let handle = runtime.handle().clone();
/// let os_thread = std::thread::spawn(move || handle.spawn_on(0, rmi::current_reactor).join());
/// assert_eq!(os_thread.join().unwrap().unwrap(), Some(0));
/// # Ok::<(), rmi::Error>(())
/// ```
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

impl Handle {
    pub(crate) fn new(shared: Shared) -> Self {
        Self(Arc::new(shared))
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0
    }

    /// The runtime of the calling thread, poller or [`spawn_blocking`](crate::spawn_blocking)
    /// call.
    ///
    /// # Panics
    /// If the caller is on no runtime.
    #[track_caller]
    pub fn current() -> Self {
        match Self::try_current() {
            Some(handle) => handle,
            None => panic!("{}", Error::NotInRuntime),
        }
    }

    /// Like [`current`](Self::current), with `None` for a caller on no runtime.
    pub fn try_current() -> Option<Self> {
        with_reactor(|reactor| Some(reactor?.handle.clone())).or_else(served_runtime)
    }

    /// The id of [`try_current`](Self::try_current), without touching its reference count.
    #[inline]
    pub(crate) fn current_id() -> Option<u64> {
        with_reactor(|reactor| Some(reactor?.shared().id))
            .or_else(|| Some(served_runtime()?.shared().id))
    }

    /// The number of reactors.
    pub fn reactors(&self) -> usize {
        self.0.cores.len()
    }

    /// The CPU of each reactor.
    pub fn cores(&self) -> &[usize] {
        &self.0.cores
    }

    /// The size of the pool of threads.
    pub fn max_threads(&self) -> usize {
        self.0.settings.max_threads
    }
}

/// Handles are equal if they refer to the same runtime.
impl PartialEq for Handle {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Handle {}

impl panic::UnwindSafe for Handle {}
impl panic::RefUnwindSafe for Handle {}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("cores", &self.cores())
            .finish_non_exhaustive()
    }
}
