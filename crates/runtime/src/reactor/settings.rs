//! A runtime's settings, and their checks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;

/// Unwinding a panic and taking a signal each need several KiB.
const LEAST_STACK: usize = 16 << 10;

/// Half of the smallest address space that 64-bit Linux commonly gives a process.
const MOST_POOL_BYTES: usize = 1 << 46;

/// Lanes grow as the square of this.
pub(crate) const MOST_REACTORS: usize = 1024;

const MOST_STACK: usize = 16 << 30;

#[inline]
pub(crate) fn check_stack_size(bytes: usize) -> Result<(), Error> {
    match bytes {
        ..=MOST_STACK => Ok(()),
        _ => Err(Error::invalid("stack_size", bytes, "at most 16 GiB")),
    }
}

pub(crate) type Reporter = dyn Fn(&Error) + Send + Sync;

/// The settings of a [`Runtime`](crate::Runtime). No method parks, but [`build`](Self::build) blocks.
#[derive(Clone)]
#[must_use]
pub struct RuntimeBuilder {
    pub(crate) cores: Option<Vec<usize>>,
    pub(crate) max_threads: usize,
    pub(crate) stack_size: usize,
    pub(crate) idle_poll: Duration,
    /// The user has not chosen `idle_poll`.
    pub(crate) may_poll_longer: bool,
    pub(crate) always_poll: bool,
    pub(crate) max_blocking_threads: usize,
    pub(crate) stall_limit: Option<Duration>,
    pub(crate) finds_deadlocks: bool,
    pub(crate) reporter: Option<Arc<Reporter>>,
}

impl Default for RuntimeBuilder {
    fn default() -> Self {
        Self {
            cores: None,
            max_threads: 16_384,
            stack_size: 128 << 10,
            idle_poll: Duration::from_micros(50),
            may_poll_longer: true,
            always_poll: false,
            max_blocking_threads: 512,
            stall_limit: Some(Duration::from_millis(100)),
            finds_deadlocks: true,
            reporter: None,
        }
    }
}

impl RuntimeBuilder {
    /// Runs reactor `i` on the `i`th CPU of `cores`. The default is every CPU that the caller may
    /// use. A CPU that is named twice gets two reactors, which suits tests and nothing else.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = Some(cores.into_iter().take(MOST_REACTORS + 1).collect());
        self
    }

    /// Limits the threads of all reactors together; further tasks wait. The default is 16,384.
    ///
    /// A task starts beyond the limit only if a thread joins it, and the pool is stuck without it.
    pub fn max_threads(mut self, threads: usize) -> Self {
        self.max_threads = threads;
        self
    }

    /// Sets the size of each pooled stack, which takes memory only where it has been touched. The
    /// default is 128 KiB, and the least is 16 KiB.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.stack_size = bytes;
        self
    }

    /// Sets how long an idle reactor polls before it sleeps. The default is 50 µs, and up to 10 ms
    /// while wakes come late, as under a hypervisor that is short of CPUs.
    pub fn idle_poll(mut self, time: Duration) -> Self {
        (self.idle_poll, self.may_poll_longer) = (time, false);
        self
    }

    /// Keeps idle reactors from ever sleeping, for the lowest latency at the cost of their cores.
    /// A [scheduler](crate::scheduler) that lets cores rest overrides this.
    pub fn always_poll(mut self, always: bool) -> Self {
        self.always_poll = always;
        self
    }

    /// Limits the OS threads behind [`spawn_blocking`](crate::spawn_blocking); further calls
    /// wait their turn. The default is 512.
    pub fn max_blocking_threads(mut self, threads: usize) -> Self {
        self.max_blocking_threads = threads;
        self
    }

    /// Has a thread or a poller that holds its reactor for this long [reported](Self::on_report),
    /// with its backtrace. The default is 100 ms, the least is 1 ms, and `None` turns that off.
    pub fn stall_limit(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.stall_limit = limit.into();
        self
    }

    /// Whether cycles of locks and joins are [reported](Self::on_report). By default they are.
    pub fn find_deadlocks(mut self, find: bool) -> Self {
        self.finds_deadlocks = find;
        self
    }

    pub(crate) fn has_watchdog(&self) -> bool {
        self.stall_limit.is_some() || self.finds_deadlocks
    }

    /// Sends `report` the problems that no call can return, such as [`Error::Exhausted`]. It may
    /// run in scheduler context, and so must not park.
    ///
    /// By default they are `tracing` errors, or go to stderr if no subscriber wants them.
    pub fn on_report(mut self, report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.reporter = Some(Arc::new(report));
        self
    }

    pub(crate) fn check(&self, reactors: usize) -> Result<(), Error> {
        if reactors > MOST_REACTORS {
            let needed = format!("at most {MOST_REACTORS}");
            return Err(Error::invalid("the number of cores", reactors, needed));
        }
        if self.stack_size < LEAST_STACK {
            let needed = format!("at least {LEAST_STACK} bytes");
            return Err(Error::invalid("stack_size", self.stack_size, needed));
        }
        check_stack_size(self.stack_size)?;
        let most = MOST_POOL_BYTES / (self.stack_size + LEAST_STACK);
        let most = most.min(i32::MAX as usize);
        if !(1..=most).contains(&self.max_threads) {
            let needed = format!("from 1 to {most}, so that the stacks fit the address space");
            return Err(Error::invalid("max_threads", self.max_threads, needed));
        }
        if let Some(limit) = self.stall_limit.filter(|&it| it < Duration::from_millis(1)) {
            return Err(Error::invalid(
                "stall_limit in µs",
                limit.as_micros() as usize,
                "at least 1000",
            ));
        }
        if self.max_blocking_threads == 0 {
            return Err(Error::invalid("max_blocking_threads", 0, "at least 1"));
        }
        Ok(())
    }
}

impl fmt::Debug for RuntimeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuntimeBuilder")
            .field("cores", &self.cores)
            .field("max_threads", &self.max_threads)
            .field("stack_size", &self.stack_size)
            .field("idle_poll", &self.idle_poll)
            .field("always_poll", &self.always_poll)
            .field("max_blocking_threads", &self.max_blocking_threads)
            .field("stall_limit", &self.stall_limit)
            .field("find_deadlocks", &self.finds_deadlocks)
            .finish_non_exhaustive()
    }
}
