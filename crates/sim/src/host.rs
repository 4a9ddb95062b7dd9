//! The OS thread that a caller's simulations run on.
//!
//! A leaked thread may have lent out one of that OS thread's locals, so once there is such a thread
//! the OS thread never exits (invariant 5). It is used for one run after another, or a campaign with
//! crashes would leak one for each seed.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use rmi_runtime::raw::simulation::has_leaked;

type Job = Box<dyn FnOnce() + Send>;

std::thread_local!(static HOST: RefCell<Option<Sender<Job>>> = const { RefCell::new(None) });

fn start() -> io::Result<Sender<Job>> {
    let (host, jobs) = mpsc::channel::<Job>();
    let builder = thread::Builder::new().name("rmi-simulation".to_owned());
    builder.stack_size(8 << 20).spawn(move || {
        jobs.into_iter().for_each(|job| job());
        while has_leaked() {
            thread::park();
        }
    })?;
    Ok(host)
}

/// Blocks.
pub(crate) fn run<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (host, (reply, replies)) = (HOST.take().map_or_else(start, Ok)?, mpsc::channel());
    // A thread that was leaked while it unwound leaves its OS thread panicking.
    let job = move || {
        drop(reply.send((
            panic::catch_unwind(AssertUnwindSafe(f)),
            thread::panicking(),
        )))
    };
    drop(host.send(Box::new(job)));
    let (outcome, is_spoiled) = replies.recv().map_err(io::Error::other)?;
    HOST.set(Some(host).filter(|_| !is_spoiled));
    Ok(outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)))
}
