//! Starts each reactor on its own pinned OS thread.
//!
//! A reactor pins itself before it makes its lanes and its mailbox, so that they sit on its NUMA
//! node. The launcher then deals out the lanes' other ends.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use super::shared::Door;
use super::{Handle, RuntimeBuilder, Shared, hook};
use crate::park::Mailbox;
use crate::pool::seats::Spare;
use crate::reactor::Reactor;
use crate::sys::overflow::{self, SignalStack};
use crate::sys::{affinity, bell};
use crate::task::Task;
use crate::task_queue::{self, Producer};
use crate::{CancelToken, Error};

/// What a reactor offers the others: its door, and one lane for each of them.
type Offer = Result<(Door, Vec<Producer<Task>>), Error>;

/// What a reactor needs from the others.
type Outfit = (Handle, Vec<Option<Producer<Task>>>, Arc<Spare>);

pub(super) fn start(
    settings: RuntimeBuilder,
    cores: Vec<usize>,
    allowed_cpus: Vec<usize>,
) -> Result<Handle, Error> {
    let reactors = cores.len();
    let mut os_threads: Vec<JoinHandle<()>> = Vec::new();
    let (mut doors, mut lanes, mut outfitters) = (Vec::new(), Vec::new(), Vec::new());
    let started = cores.iter().enumerate().try_for_each(|(index, &core)| {
        let (offer, offered) = mpsc::channel();
        let (outfitter, outfit) = mpsc::channel();
        let os_thread = thread::Builder::new()
            .name(format!("rmi-reactor-{index}"))
            .spawn(move || reactor_main(index, core, reactors, &offer, &outfit))
            .map_err(|error| Error::os(format!("start reactor {index}"), error))?;
        os_threads.push(os_thread);
        outfitters.push(outfitter);
        let (door, producers) = offered.recv().expect("a reactor makes an offer")?;
        doors.push(door);
        lanes.push(producers);
        Ok(())
    });
    if let Err(error) = started {
        drop(outfitters);
        os_threads
            .into_iter()
            .for_each(|thread| drop(thread.join()));
        return Err(error);
    }

    let mut shared = Shared::new(settings, cores, allowed_cpus, doors);
    shared.os_threads = os_threads.into();
    let handle = Handle::new(shared);
    let spare = Arc::new(Spare::default());
    for (outfitter, outbound) in outfitters.into_iter().zip(task_queue::deal(lanes)) {
        let outfit = (handle.clone(), outbound, Arc::clone(&spare));
        assert!(outfitter.send(outfit).is_ok(), "a reactor waits for this");
    }
    Ok(handle)
}

fn reactor_main(
    index: usize,
    core: usize,
    reactors: usize,
    offer: &Sender<Offer>,
    outfit: &Receiver<Outfit>,
) {
    let (mailbox, signal_stack) = match prepare(index, core) {
        Ok(prepared) => prepared,
        Err(error) => return drop(offer.send(Err(error))),
    };
    let (inbound, producers, tasks) = task_queue::new(reactors - 1);
    let door = Door {
        mailbox: Arc::new(mailbox),
        tasks,
        token: CancelToken::new(),
    };
    drop(offer.send(Ok((door, producers))));
    let Ok((handle, outbound, spare)) = outfit.recv() else {
        return;
    };

    let reactor = Reactor::new(index, handle.clone(), inbound, outbound, spare);
    overflow::reporting(&signal_stack, || reactor.run());
    drop(reactor);

    let shared = handle.shared();
    if shared.life.count_exit() {
        shared.helpers.close();
        shared.life.exited.set();
    }
}

fn prepare(index: usize, core: usize) -> Result<(Mailbox, SignalStack), Error> {
    let failed = |action: &str, error| Error::os(format!("{action} reactor {index}"), error);
    affinity::pin_to(&[core]).map_err(|error| failed(&format!("give CPU {core} to"), error))?;
    bell::sharpen_timeouts();
    hook::install();
    // This registers the process, which is slow the first time.
    crate::sys::barrier::is_available();
    let mailbox = Mailbox::new().map_err(|error| failed("open an eventfd for", error))?;
    let stack = SignalStack::new().map_err(|error| failed("map a signal stack for", error))?;
    Ok((mailbox, stack))
}
