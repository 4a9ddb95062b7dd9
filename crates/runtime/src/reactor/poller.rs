//! What a reactor needs of a poller.

use std::os::fd::BorrowedFd;
use std::time::Duration;

/// What one call of a poller did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activity {
    /// It found work.
    Busy,
    /// It found none.
    Idle,
    /// It has finished, and is to be dropped.
    Done,
}

/// How long an idle poller lets its reactor sleep. Other work may end the sleep earlier.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Rest<'a> {
    /// Not at all.
    Never,
    /// For as long as the [scheduler](crate::scheduler) allows: under `dynamic`, a back-off up to
    /// its wake latency, and under `static` not at all.
    Briefly,
    /// For at most this long.
    For(Duration),
    /// Until this descriptor is readable.
    UntilReadable(BorrowedFd<'a>),
    /// For as long as it likes: only this reactor's own threads give the poller work.
    UntilWoken,
}

/// A poller. Any `FnMut() -> Activity` is one.
pub trait Poller: 'static {
    /// Does a bounded amount of work, without parking. A poller that panics is dropped.
    fn poll(&mut self) -> Activity;

    /// Asked of an [`every_turn`](crate::poller::every_turn) poller just before its reactor would sleep, or would begin to
    /// skip its idle group. It must not spawn or wake anything. The default is [`Rest::Briefly`].
    fn rest(&mut self) -> Rest<'_> {
        Rest::Briefly
    }
}

impl<F: FnMut() -> Activity + 'static> Poller for F {
    fn poll(&mut self) -> Activity {
        self()
    }
}
