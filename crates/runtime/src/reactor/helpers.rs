//! The OS threads behind `spawn_blocking`, started on demand.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::handle::Handle;
use crate::error::Error;
use crate::switch::Running;
use crate::sys::affinity;
use crate::task::Task;

/// A helper that has had nothing to do for this long exits.
const LINGER: Duration = Duration::from_secs(10);

std::thread_local!(static SERVED: RefCell<Option<Handle>> = const { RefCell::new(None) });

/// The runtime that the calling OS thread is a helper of.
pub(crate) fn served_runtime() -> Option<Handle> {
    SERVED.try_with(|served| served.borrow().clone()).ok()?
}

/// Starts an OS thread that may use every CPU that the runtime's builder could (invariant 9).
pub fn spawn_unpinned(
    runtime: &Handle,
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    if runtime.shared().is_simulated {
        return Err(Error::NotSimulated {
            what: "an OS thread",
        }
        .into());
    }
    let (unpinning, unpinned) = mpsc::channel::<()>();
    let builder = thread::Builder::new().name(name.to_owned());
    let os_thread = builder.spawn(move || {
        // It must not end before `pin_other` has returned.
        let _ = unpinned.recv();
        body();
    })?;
    // Left to itself, it would first have to win this reactor's core.
    let cpus = &runtime.shared().allowed_cpus;
    drop(affinity::pin_other(&os_thread, cpus));
    drop(unpinning);
    Ok(os_thread)
}

#[derive(Default)]
pub(crate) struct Helpers {
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    alive: usize,
    idle: usize,
    is_closed: bool,
    os_threads: Vec<JoinHandle<()>>,
}

impl Helpers {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a task that has been counted as submitted to `runtime`, whose helpers these are.
    pub(crate) fn submit(&self, runtime: &Handle, task: Task) {
        let shared = runtime.shared();
        let mut state = self.state();
        if state.tasks.len() >= state.idle && state.alive < shared.settings.max_blocking_threads {
            let served = runtime.clone();
            match spawn_unpinned(runtime, "rmi-helper", move || serve(served)) {
                Ok(os_thread) => {
                    state.alive += 1;
                    state.os_threads.retain(|thread| !thread.is_finished());
                    state.os_threads.push(os_thread);
                }
                Err(error) if state.alive == 0 => {
                    drop(state);
                    let error = Error::os("start a thread for spawn_blocking", error);
                    shared.report(&error);
                    task.fail(error);
                    return shared.finish_outside();
                }
                Err(_) => {}
            }
        }
        state.tasks.push_back(task);
        drop(state);
        self.has_work.notify_one();
    }

    fn next_task(&self) -> Option<Task> {
        let mut state = self.state();
        state.idle += 1;
        let is_idle = |state: &mut State| state.tasks.is_empty() && !state.is_closed;
        let waited = self.has_work.wait_timeout_while(state, LINGER, is_idle);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.idle -= 1;
        let task = state.tasks.pop_front();
        state.alive -= usize::from(task.is_none());
        task
    }

    /// Lets the helpers exit. No task is left.
    pub(crate) fn close(&self) {
        self.state().is_closed = true;
        self.has_work.notify_all();
    }

    pub(crate) fn take_os_threads(&self) -> Vec<JoinHandle<()>> {
        std::mem::take(&mut self.state().os_threads)
    }
}

fn serve(runtime: Handle) {
    let shared = runtime.shared();
    let me = Running::caller().expect("a helper is an OS thread");
    me.parker().label.set_reactor(None);
    me.parker().label.set_runtime(shared.id);
    SERVED.set(Some(runtime.clone()));
    while let Some(task) = shared.helpers.next_task() {
        task.run_on_terms(me).0.publish();
        me.finish_task();
        shared.finish_outside();
    }
    SERVED.set(None);
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_reactor_keeps_its_pin_however_soon_its_helper_ends() {
        let _limit = rmi_testkit::time_limit();
        let core = affinity::allowed_cpus().unwrap()[0];
        let runtime = crate::Runtime::builder().cores([core]).stall_limit(None);
        runtime.build().unwrap().block_on(|| {
            for _ in 0..500 {
                let helper = spawn_unpinned(&Handle::current(), "brief", || ());
                helper.unwrap().join().unwrap();
                assert_eq!(affinity::allowed_cpus().unwrap(), [core]);
            }
        });
    }
}
