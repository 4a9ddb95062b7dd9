//! A server's own thread, and its end.

use std::any::Any;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rmi_block::block::Durability;
use rmi_runtime::{CancelToken, Error, JoinHandle};
use rmi_sync::{WaitGroup, oneshot};

use super::{Engine, could_not};

/// Dropping it stops the server in the background, with errors going to the log.
pub(crate) struct Running {
    pub(crate) engine: Arc<Engine>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Running {
    /// Parks until `serve` runs. That must return once the engine's `stop` is cancelled, and give a
    /// clone of the group to whatever the shutdown must wait for.
    #[track_caller]
    pub(crate) fn start(
        engine: Arc<Engine>,
        name: String,
        serve: impl FnOnce(&WaitGroup) + Send + 'static,
    ) -> io::Result<Self> {
        let ((running, is_running), theirs) = (oneshot(), Arc::clone(&engine));
        let thread = engine
            .connection_thread(&engine.stop)
            .name(name)
            .spawn(move || {
                let _ = running.write(());
                let clients = WaitGroup::new();
                serve(&clients);
                finish(&theirs, clients)
            })?;
        // A thread gets its stack only when it is about to run, and may then find none.
        if is_running.read().is_err() {
            let cause = thread
                .join()
                .map_or_else(never_ran, |_| Error::Cancelled.into());
            return Err(could_not(
                format_args!("start the {} server", engine.protocol),
                cause,
            ));
        }
        Ok(Self {
            engine,
            thread: Some(thread),
        })
    }

    #[track_caller]
    pub(crate) fn shutdown(mut self, timeout: Duration) -> io::Result<()> {
        *self.engine.grace.lock() = Some(timeout);
        self.engine.stop.cancel();
        let outcome = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|_| Err(io::Error::other("a device panicked while it was flushed")))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.engine.stop.cancel();
    }
}

/// The error that a thread's join fails with if the thread could not be started.
pub(crate) fn never_ran(payload: Box<dyn Any + Send>) -> io::Error {
    match payload.downcast::<Error>() {
        Ok(error) => (*error).into(),
        Err(payload) => std::panic::resume_unwind(payload),
    }
}

fn finish(engine: &Engine, clients: WaitGroup) -> io::Result<()> {
    let grace = *engine.grace.lock();
    let drained = clients
        .wait_timeout(grace.unwrap_or(Duration::MAX))
        .map_err(|_| {
            engine.abort.cancel();
            let protocol = engine.protocol;
            let message = format!("{protocol} still had requests at the shutdown's deadline");
            io::Error::new(io::ErrorKind::TimedOut, message)
        });
    // This thread's own token has been cancelled.
    let outcome = CancelToken::new().run(|| flush_all(engine)).and(drained);
    let outcome = outcome.and(engine.failure.lock().take().map_or(Ok(()), Err));
    if let (Err(error), None) = (&outcome, grace) {
        tracing::error!("{error}");
    }
    outcome
}

/// Tries every device, and returns the first error.
fn flush_all(engine: &Engine) -> io::Result<()> {
    let mut outcome = Ok(());
    for export in &engine.exports {
        let info = export.info();
        if !info.read_only
            && info.durability != Durability::Unflushable
            && let Err(error) = export.device.flush()
        {
            let what = format!("flush {export}");
            outcome = outcome.and(Err(could_not(what, error.into())));
        }
    }
    outcome
}
