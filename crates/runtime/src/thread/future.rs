//! Blocking on a `Future`.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use crate::wait::{Thread, Wait, spend};

/// An identity of its own, so that wakes do not mix with the caller's unparks.
struct Signal(Thread);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls `future` on the caller, parking while it is pending, and returns its output.
///
/// A future that needs its own runtime's context, as tokio's sockets and timers do, must be
/// spawned on that runtime. Its handle can then be waited for here.
///
/// ```
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| {
///     let sum = async { rmi::spawn(|| 40).await.unwrap() + 2 };
///     assert_eq!(rmi::block_on_future(sum), 42);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// # Panics
/// In scheduler context, if the future is pending.
#[track_caller]
pub fn block_on_future<F: IntoFuture>(future: F) -> F::Output {
    spend(1);
    let signal = Thread::new(None);
    let waker = Waker::from(Arc::new(Signal(signal.clone())));
    let mut future = pin!(future.into_future());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        signal.wait(&Wait::new(&"block_on_future"));
    }
}
