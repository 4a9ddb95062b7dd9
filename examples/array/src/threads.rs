//! Two helpers for threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rmi::sync::queue::{self, Receiver, Sender, select};
use rmi::{Builder, CancelToken, ScopedJoinHandle};

use crate::failure::Result;

/// Calls `work` for each item, on the caller's thread and up to `width - 1` others. Returns an error if any call did.
pub fn in_parallel<T: Sync>(
    items: &[T],
    width: usize,
    work: impl Fn(&T) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let worker =
        || std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed))).try_for_each(&work);
    if items.len() <= 1 {
        return worker();
    }
    let token = CancelToken::current();
    rmi::scope(|s| {
        let spawn = |_| {
            Builder::new()
                .cancel_token(&token)
                .spawn_scoped(s, worker)
                .ok()
        };
        let helpers = Vec::from_iter((1..width.min(items.len())).filter_map(spawn));
        // A helper that could not start has taken no item.
        let outcome_of = |ended: std::thread::Result<_>| match ended {
            Ok(outcome) => outcome,
            Err(never_ran) if never_ran.is::<rmi::Error>() => Ok(()),
            Err(panic) => std::panic::resume_unwind(panic),
        };
        let join =
            |so_far: Result<()>, it: ScopedJoinHandle<'_, _>| so_far.and(outcome_of(it.join()));
        helpers.into_iter().fold(worker(), join)
    })
}

/// Asks one background thread to look for work.
pub struct Bell(Sender<()>, Receiver<()>);

impl Default for Bell {
    fn default() -> Self {
        let (sender, receiver) = queue::bounded(1);
        Self(sender, receiver)
    }
}

impl Bell {
    pub fn ring(&self) {
        if self.0.is_empty() {
            let _ = self.0.try_send(());
        }
    }

    /// Parks until it has been rung, `timeout` has passed, or the caller is cancelled.
    pub fn wait(&self, timeout: Duration) {
        select! {
            recv(self.1) -> _ => {}
            recv(CancelToken::current()) -> () => {}
            default(timeout) => {}
        }
    }
}
