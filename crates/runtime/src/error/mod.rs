//! Errors. Each says what was tried, what was found and what to do.

mod frame;
mod text;

use std::panic::Location;
use std::time::Duration;
use std::{fmt, io};

pub use frame::Frame;
pub use text::{cpu_list, printable};

/// What can go wrong in the runtime.
///
/// `Debug` prints the same message as `Display`, so that `main` can return this type.
#[derive(thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "each field is explained by its variant's message"
)]
pub enum Error {
    /// The list of cores was empty.
    #[error("no cores were given; name at least one of the allowed CPUs: {}", cpu_list(.allowed))]
    #[non_exhaustive]
    NoCores { allowed: Vec<usize> },

    /// A CPU does not exist, or the process may not run on it.
    #[error("CPU {core} is absent or not allowed; the allowed CPUs are {}", cpu_list(.allowed))]
    #[non_exhaustive]
    CoreNotAllowed { core: usize, allowed: Vec<usize> },

    /// A setting is out of range.
    #[error("{setting} is {found}, but must be {needed}")]
    #[non_exhaustive]
    InvalidSetting {
        setting: &'static str,
        found: usize,
        needed: String,
    },

    /// A metric's name, help, labels or bounds cannot be used.
    #[error("could not make the metric `{name}`: {problem}")]
    #[non_exhaustive]
    InvalidMetric { name: String, problem: String },

    /// Guarding the stacks takes more memory mappings than the kernel allows.
    #[error(
        "guarding the stacks with mprotect needs about {needed} memory mappings, but \
         vm.max_map_count is {limit}; raise it with `sysctl -w vm.max_map_count={needed}`, lower \
         max_threads, or use Linux 6.13 or later, whose guard regions need no mappings"
    )]
    #[non_exhaustive]
    MappingLimit { needed: usize, limit: usize },

    /// A system call failed.
    #[error("could not {action}: {source}")]
    #[non_exhaustive]
    Os { action: String, source: io::Error },

    /// The caller is not on a runtime, and named none.
    #[error(
        "this OS thread is not part of an rmi runtime; call this inside Runtime::block_on, or \
         use a Handle"
    )]
    NotInRuntime,

    /// A task that is not `Send` was spawned off a reactor, or for another one.
    #[error(
        "spawn_local starts a thread on the caller's own reactor; call it from a thread, and name \
         no other reactor or runtime"
    )]
    NotOnReactor,

    /// A reactor index is too large.
    #[error("there is no reactor {index}; this runtime has {reactors}, numbered from 0")]
    #[non_exhaustive]
    NoSuchReactor { index: usize, reactors: usize },

    /// A class was used with a runtime other than the one that it was built for.
    #[error("class `{class}` belongs to another runtime; build one for this runtime")]
    #[non_exhaustive]
    ForeignClass { class: String },

    /// Every stack of the pool is in use or reserved.
    #[error("the pool of {max_threads} threads is full; retry later, or raise max_threads")]
    #[non_exhaustive]
    PoolFull { max_threads: usize },

    /// A class already has as many threads as its cap allows.
    #[error("class `{class}` is at its cap of {cap} threads; retry later, or raise the cap")]
    #[non_exhaustive]
    ClassFull { class: String, cap: usize },

    /// Tasks cannot start, and the threads that could make room for them seem stuck. The runtime
    /// [reports](crate::RuntimeBuilder::on_report) this; no call returns it.
    #[error(
        "{limit} is exhausted: {waiting} task(s) on reactor {reactor} cannot start, and none of \
         its threads is ending. If they wait for those tasks, this is a deadlock: raise \
         {setting}, or give the tasks a Class with a reserve{}",
        thread_list(.threads)
    )]
    #[non_exhaustive]
    Exhausted {
        limit: String,
        setting: &'static str,
        reactor: usize,
        waiting: usize,
        threads: Vec<ThreadReport>,
    },

    /// A poller panicked. The runtime [reports](crate::RuntimeBuilder::on_report) this.
    #[error("poller `{poller}` panicked on reactor {reactor}, and was removed")]
    #[non_exhaustive]
    PollerPanicked { poller: String, reactor: usize },

    /// A thread or a poller has held its reactor past the
    /// [limit](crate::RuntimeBuilder::stall_limit). The runtime
    /// [reports](crate::RuntimeBuilder::on_report) this, at most ten times a minute.
    #[error(
        "stall: {culprit} has held reactor {reactor} for over {limit:?}, {}{}",
        if *.is_blocked {
            "blocked in the kernel; move a system call to spawn_blocking, and replace a std lock that \
             is held across a park with rmi::sync's"
        } else {
            "computing; have it call yield_now, or move the work to spawn_blocking"
        },
        .backtrace.iter().map(|frame| format!("\n    {frame}")).collect::<String>()
    )]
    #[non_exhaustive]
    Stalled {
        reactor: usize,
        culprit: String,
        limit: Duration,
        is_blocked: bool,
        backtrace: Vec<Frame>,
    },

    /// Threads wait for each other's locks or ends, and always will. The runtime
    /// [reports](crate::RuntimeBuilder::on_report) this.
    #[error("deadlock: {} thread(s) wait in a cycle{}", .cycle.len(), thread_list(.cycle))]
    #[non_exhaustive]
    Deadlock { cycle: Vec<ThreadReport> },

    /// `Rcu::synchronize` waits for a reader that does not leave. The runtime
    /// [reports](crate::RuntimeBuilder::on_report) this.
    #[error(
        "Rcu::synchronize at {waiter} has waited {waited:?} for the RcuGuard that was taken at \
         {taken_at}; if that guard has been leaked, or is the caller's own, it waits for ever"
    )]
    #[non_exhaustive]
    GuardHeld {
        taken_at: &'static Location<'static>,
        waiter: &'static Location<'static>,
        waited: Duration,
    },

    /// A simulation used something that it has no stand-in for.
    #[error("{what} cannot be used in a simulation")]
    #[non_exhaustive]
    NotSimulated { what: &'static str },

    /// A poll group has ended, or there never was one with this id.
    #[error("poll group {id} has ended, or does not exist")]
    #[non_exhaustive]
    NoSuchGroup { id: u64 },

    /// A poll group was sent to a reactor that it may not run on.
    #[error(
        "poll group `{group}` may not run on reactor {reactor}; choose one of {}, or change its mask",
        cpu_list(.allowed)
    )]
    #[non_exhaustive]
    OutsideMask {
        group: String,
        reactor: usize,
        allowed: Vec<usize>,
    },

    /// A scheduler panicked, or named a reactor that it cannot. A call returns this; or `static` has
    /// taken over, and the runtime [reports](crate::RuntimeBuilder::on_report) it.
    #[error("scheduler `{scheduler}` has been dropped, since {cause}")]
    #[non_exhaustive]
    SchedulerFailed { scheduler: String, cause: String },

    /// A governor could not start, and a call returns this; or it failed later, and has been stopped
    /// and [reported](crate::RuntimeBuilder::on_report).
    #[error("governor `{governor}` cannot set the CPUs' frequencies: {source}")]
    #[non_exhaustive]
    GovernorFailed { governor: String, source: io::Error },

    /// A [`CancelToken`](crate::CancelToken) was cancelled.
    #[error("the operation was cancelled")]
    Cancelled,

    /// The runtime takes no more work from outside.
    #[error("the runtime is shutting down, and takes no new work from outside")]
    ShutDown,

    /// Threads or tasks were left when the deadline of a shutdown passed.
    #[error(
        "shutdown passed its deadline with {} thread(s) and {unstarted} unstarted task(s) left, \
         which are leaked with their reactors; have them watch CancelToken::current(), or allow \
         more time{}",
        .threads.len(),
        thread_list(.threads)
    )]
    #[non_exhaustive]
    ShutdownTimedOut {
        threads: Vec<ThreadReport>,
        unstarted: usize,
    },
}

impl Error {
    pub(crate) fn os(action: impl Into<String>, source: io::Error) -> Self {
        let action = action.into();
        Self::Os { action, source }
    }

    pub(crate) fn invalid(setting: &'static str, found: usize, needed: impl Into<String>) -> Self {
        Self::InvalidSetting {
            setting,
            found,
            needed: needed.into(),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Error> for io::Error {
    /// Keeps the error as the payload. The kind is never `Interrupted`, which callers retry.
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Os { source, .. } | Error::GovernorFailed { source, .. }
                if source.kind() != io::ErrorKind::Interrupted =>
            {
                source.kind()
            }
            Error::NoCores { .. }
            | Error::CoreNotAllowed { .. }
            | Error::InvalidSetting { .. }
            | Error::InvalidMetric { .. }
            | Error::NoSuchReactor { .. }
            | Error::OutsideMask { .. }
            | Error::ForeignClass { .. } => io::ErrorKind::InvalidInput,
            Error::PoolFull { .. } | Error::ClassFull { .. } => io::ErrorKind::WouldBlock,
            Error::ShutdownTimedOut { .. } => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

/// A thread that an [`Error`] names. It displays as one line: its name, its reactor, where it was
/// spawned, and what it waits for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadReport(pub(crate) String);

impl fmt::Display for ThreadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Writes one line for each kind of thread, with a count for repeats.
fn thread_list(threads: &[ThreadReport]) -> String {
    const MOST_LINES: usize = 32;
    let mut kinds = threads.chunk_by(|a, b| a == b);
    let mut text = String::new();
    for kind in kinds.by_ref().take(MOST_LINES) {
        text += &match kind.len() {
            1 => format!("\n  {}", kind[0]),
            count => format!("\n  {count} x {}", kind[0]),
        };
    }
    match kinds.map(<[_]>::len).sum::<usize>() {
        0 => text,
        rest => format!("{text}\n  and {rest} more"),
    }
}

/// Why [`try_spawn`](crate::try_spawn) did not take a closure, and the closure itself.
pub struct TrySpawnError<F> {
    pub(crate) closure: F,
    pub(crate) error: Error,
}

impl<F> TrySpawnError<F> {
    /// The reason, such as [`Error::PoolFull`].
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The closure, which has not run.
    pub fn into_inner(self) -> F {
        self.closure
    }
}

impl<F> From<TrySpawnError<F>> for Error {
    fn from(refused: TrySpawnError<F>) -> Self {
        refused.error
    }
}

impl<F> From<TrySpawnError<F>> for io::Error {
    fn from(refused: TrySpawnError<F>) -> Self {
        refused.error.into()
    }
}

impl<F> fmt::Debug for TrySpawnError<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<F> fmt::Display for TrySpawnError<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<F> std::error::Error for TrySpawnError<F> {}
