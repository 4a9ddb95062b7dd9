//! The OS thread that runs the scheduler and the governor. It starts at the first request, and ends when a shutdown begins.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use super::controller::Controller;
use crate::error::Error;
use crate::reactor::{Handle, spawn_unpinned};
use crate::sys::{clock, contain};
use crate::wait::{Latch, Wait, assert_may_park};

type Request = Box<dyn FnOnce(&mut Controller) + Send>;

pub(crate) struct ControlLoop {
    state: Mutex<State>,
    ended: Latch,
}

#[derive(Default)]
struct State {
    requests: Option<Sender<Request>>,
    os_thread: Option<JoinHandle<()>>,
    is_closed: bool,
}

/// Wakes the asker when it is dropped, answered or not.
struct Reply<T>(Arc<Latch<Option<T>>>);

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl Default for ControlLoop {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            ended: Latch::new(()),
        }
    }
}

impl ControlLoop {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `request` between periods, and parks until it has returned.
    #[track_caller]
    pub(super) fn ask<T: Send + 'static>(
        runtime: &Handle,
        request: impl FnOnce(&mut Controller) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let wait = Wait::new(&"the scheduler");
        assert_may_park(&wait);
        let requests = runtime.shared().control_loop.open(runtime)?;
        let answer = Arc::new(Latch::new(None));
        let reply = Reply(Arc::clone(&answer));
        drop(requests.send(Box::new(move |controller| {
            let value = request(controller);
            *reply.0.lock() = Some(value);
            drop(reply);
        })));
        drop(requests);
        answer.wait(&wait);
        answer.lock().take().ok_or(Error::ShutDown)
    }

    #[track_caller]
    fn open(&self, runtime: &Handle) -> Result<Sender<Request>, Error> {
        let mut state = self.state();
        let controller = state.os_thread.as_ref().map(|it| it.thread().id());
        assert!(
            controller != Some(thread::current().id()),
            "a scheduler, a governor or a report of theirs called the scheduling methods of its own \
             runtime, which would wait for itself"
        );
        if state.requests.is_none() && !state.is_closed {
            let ((requests, inbox), served) = (mpsc::channel(), runtime.clone());
            let os_thread = spawn_unpinned(runtime, "rmi-scheduler", move || serve(&served, inbox));
            let os_thread = os_thread.map_err(|error| Error::os("start the scheduler", error))?;
            (state.requests, state.os_thread) = (Some(requests), Some(os_thread));
        }
        state.requests.clone().ok_or(Error::ShutDown)
    }

    pub(crate) fn close(&self) {
        let mut state = self.state();
        (state.requests, state.is_closed) = (None, true);
    }

    /// Parks until a closed loop's governor has been stopped. Returns the OS thread to join.
    pub(crate) fn await_end(&self, wait: &Wait) -> Option<JoinHandle<()>> {
        let has_started = self.state().os_thread.is_some();
        (has_started && self.ended.wait(wait)).then(|| self.state().os_thread.take())?
    }
}

fn serve(runtime: &Handle, inbox: Receiver<Request>) {
    let mut controller = Controller::new(runtime.clone());
    loop {
        let request = match controller.due {
            Some(due) => inbox.recv_timeout(due.saturating_duration_since(clock::now())),
            None => inbox.recv().map_err(RecvTimeoutError::from),
        };
        // The user's destructors run in both.
        match request {
            Ok(request) => drop(contain(|| request(&mut controller))),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        if controller.due.is_some_and(|due| due <= clock::now()) {
            contain(|| controller.end_period());
        }
    }
    contain(move || drop(controller.dismiss_governor()));
    runtime.shared().control_loop.ended.set();
}
