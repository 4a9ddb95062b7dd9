//! Blocking multi-producer, multi-consumer queues, with `crossbeam-channel`'s API and errors.
//! Nothing here parks unless it says so.
//!
//! ```
//! use rmi_sync::queue::{self, select};
//! use std::time::Duration;
//!
//! let (requests, inbox) = queue::bounded(64);
//! std::thread::spawn(move || requests.send("read"));
//! select! {
//!     recv(inbox) -> request => assert_eq!(request, Ok("read")),
//!     recv(queue::after(Duration::from_secs(30))) -> _ => panic!("no request"),
//! }
//! ```

mod buffered;
pub(crate) mod iter;
mod macros;
pub(crate) mod operation;
mod receiver;
mod rendezvous;
mod select;
mod sender;
mod timer;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use crossbeam_channel::{
    ReadyTimeoutError, RecvError, RecvTimeoutError, SelectTimeoutError, SendError,
    SendTimeoutError, TryReadyError, TryRecvError, TrySelectError, TrySendError,
};
use rmi_runtime::raw::waiting::deadline_after;

#[doc(inline)]
pub use crate::{__select as select, __select_biased as select_biased};
use buffered::Buffered;
pub use operation::Selectable;
use receiver::Source;
pub use receiver::{IntoIter, Iter, Receiver, TryIter};
use rendezvous::Rendezvous;
pub use select::{Select, SelectedOperation};
pub use sender::Sender;
use sender::Sink;
use timer::Timer;

// The two lines of a queue's monitor, which also index what it keeps for each side.
pub(crate) const SENDERS: usize = 0;
pub(crate) const RECEIVERS: usize = 1;

/// Makes a queue that holds up to `capacity` messages.
///
/// With capacity 0, a send and a receive wait for each other. One case differs from
/// `crossbeam-channel`: on a reactor, `try_recv` does not see a sender that is waiting in a
/// `select`, since it would have to switch to that sender for the message.
pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    if capacity > 0 {
        return buffered(Some(capacity));
    }
    let queue = Arc::new(Rendezvous::new());
    let sender = Sender(Sink::Rendezvous(Arc::clone(&queue)));
    (sender, Receiver(Source::Rendezvous(queue)))
}

/// Makes a queue that holds any number of messages.
pub fn unbounded<T>() -> (Sender<T>, Receiver<T>) {
    buffered(None)
}

fn buffered<T>(capacity: Option<usize>) -> (Sender<T>, Receiver<T>) {
    let queue = Arc::new(Buffered::new(capacity));
    let sender = Sender(Sink::Buffered(Arc::clone(&queue)));
    (sender, Receiver(Source::Buffered(queue)))
}

/// A receiver that gets one message, the time at which it was due, after `delay`.
pub fn after(delay: Duration) -> Receiver<Instant> {
    timer(deadline_after(delay), None)
}

/// Like [`after`], at `time`.
pub fn at(time: Instant) -> Receiver<Instant> {
    timer(Some(time), None)
}

/// A receiver that gets a message, the time at which it was due, every `period`. Messages that
/// nobody takes do not pile up.
pub fn tick(period: Duration) -> Receiver<Instant> {
    timer(deadline_after(period), Some(period))
}

fn timer(due: Option<Instant>, period: Option<Duration>) -> Receiver<Instant> {
    let timer = Arc::new(Timer::new(due, period));
    Receiver(Source::Timer(timer, std::convert::identity))
}

/// A receiver that never gets a message, and never disconnects.
pub const fn never<T>() -> Receiver<T> {
    Receiver(Source::Never)
}
