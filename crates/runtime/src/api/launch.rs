//! Starts each reactor on its own pinned OS thread, or in a simulation.
//!
//! A reactor pins itself before it makes its lanes and its mailbox, so that they sit on its NUMA
//! node. The launcher then deals out the lanes' other ends.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use super::panic_hook::install_panic_hook;
use super::runtime::Runtime;
use crate::diagnostics::describe_overflow;
use crate::error::Error;
use crate::reactor::backlog::Backlog;
use crate::reactor::{Door, Handle, Pulse, Reactor, RuntimeBuilder, Shared, Spare, backlog};
use crate::simulation::with_world;
use crate::switch::Mailbox;
use crate::sys::overflow::SignalStack;
use crate::sys::{affinity, barrier, bell, overflow};
use crate::task::queue::Producer;
use crate::task::{Task, queue};
use crate::wait::{CancelToken, Lock};

/// What a reactor offers the others: its door, and one lane for each of them.
type Offer = Result<(Door, Vec<Producer<Task>>), Error>;

/// What a reactor needs from the others.
type Outfit = (Handle, Vec<Option<Producer<Task>>>, Arc<Spare>);

/// The whole life of one reactor, to be run on an OS thread that it may pin.
pub type ReactorBody = Box<dyn FnOnce() + Send>;

/// Gives each reactor an OS thread, and returns those that a shutdown must join. It gets the
/// reactors' CPUs, and every CPU that the process may use. A body that it drops ends the launch.
pub trait Launcher:
    FnOnce(&[usize], &[usize], Vec<ReactorBody>) -> Result<Vec<JoinHandle<()>>, Error>
{
}

impl<F> Launcher for F where
    F: FnOnce(&[usize], &[usize], Vec<ReactorBody>) -> Result<Vec<JoinHandle<()>>, Error>
{
}

/// [`RuntimeBuilder::build`], on OS threads that `launcher` provides. Each must be on no reactor.
///
/// Unless `settings` name the cores, there are at most `most_by_default` reactors.
pub fn build_with(
    settings: RuntimeBuilder,
    most_by_default: usize,
    launcher: impl Launcher,
) -> Result<Runtime, Error> {
    settings.build_with(most_by_default, launcher)
}

pub(super) fn on_std_threads(
    _: &[usize],
    _: &[usize],
    bodies: Vec<ReactorBody>,
) -> Result<Vec<JoinHandle<()>>, Error> {
    let start = |(index, body)| {
        let builder = thread::Builder::new().name(format!("rmi-reactor-{index}"));
        builder
            .spawn(body)
            .map_err(|error| Error::os(format!("start reactor {index}"), error))
    };
    bodies.into_iter().enumerate().map(start).collect()
}

pub(super) fn start(
    settings: RuntimeBuilder,
    cores: Vec<usize>,
    allowed_cpus: Vec<usize>,
    launcher: impl Launcher,
) -> Result<Handle, Error> {
    let reactors = cores.len();
    let (mut bodies, mut offers, mut outfitters) = (Vec::new(), Vec::new(), Vec::new());
    for (index, &core) in cores.iter().enumerate() {
        let (offer, offered) = mpsc::channel();
        let (outfitter, outfit) = mpsc::channel();
        let body = move || reactor_main(index, core, reactors, &offer, &outfit);
        bodies.push(Box::new(body) as ReactorBody);
        offers.push(offered);
        outfitters.push(outfitter);
    }
    let os_threads = launcher(&cores, &allowed_cpus, bodies)?;
    let offers = offers
        .iter()
        .map(|offered| offered.recv().unwrap_or(Err(Error::ShutDown)));
    let (doors, lanes) = match offers.collect() {
        Ok(offers) => offers,
        Err(error) => {
            drop(outfitters);
            os_threads
                .into_iter()
                .for_each(|thread| drop(thread.join()));
            return Err(error);
        }
    };

    let mut shared = Shared::new(settings, cores, allowed_cpus, doors);
    shared.os_threads = os_threads.into();
    let handle = Handle::new(shared);
    let spare = Arc::new(Spare::default());
    for (outfitter, outbound) in outfitters.into_iter().zip(queue::deal(lanes)) {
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
    let (door, backlog, producers) = open_door(mailbox, reactors);
    drop(offer.send(Ok((door, producers))));
    let Ok((handle, outbound, spare)) = outfit.recv() else {
        return;
    };

    let reactor = Reactor::new(index, handle.clone(), backlog, outbound, spare);
    overflow::reporting(&signal_stack, describe_overflow, || reactor.run());
    drop(reactor);

    handle.shared().note_exit();
}

fn open_door(mailbox: Mailbox, reactors: usize) -> (Door, Backlog, Vec<Producer<Task>>) {
    let (inbound, producers, tasks) = queue::new(reactors - 1);
    let (own, backlog) = backlog::new(inbound);
    let door = Door {
        backlog,
        was_given: Default::default(),
        mailbox: Arc::new(mailbox),
        tasks,
        token: CancelToken::new(),
        groups: Default::default(),
        inspections: Default::default(),
        latest_overdrawn: Default::default(),
        pulse: Pulse::new(),
        traffic: Arc::default(),
        probe: Lock::new(None),
    };
    (door, own, producers)
}

/// Gives the reactors to the caller's simulation.
pub(super) fn simulate(
    settings: RuntimeBuilder,
    cores: Vec<usize>,
    machine: usize,
) -> Result<Handle, Error> {
    let (mut doors, mut queues, mut lanes) = (Vec::new(), Vec::new(), Vec::new());
    for _ in &cores {
        let mailbox = Mailbox::new().map_err(|error| Error::os("make a mailbox", error))?;
        let (door, backlog, producers) = open_door(mailbox, cores.len());
        doors.push(door);
        queues.push(backlog);
        lanes.push(producers);
    }
    let (handle, spare) = (
        Handle::new(Shared::new(settings, cores, Vec::new(), doors)),
        Arc::default(),
    );
    for (index, (backlog, outbound)) in queues.into_iter().zip(queue::deal(lanes)).enumerate() {
        let reactor = Reactor::new(index, handle.clone(), backlog, outbound, Arc::clone(&spare));
        with_world(|world| world.add(reactor, machine));
    }
    Ok(handle)
}

fn prepare(index: usize, core: usize) -> Result<(Mailbox, SignalStack), Error> {
    let failed = |action: &str, error| Error::os(format!("{action} reactor {index}"), error);
    affinity::pin_to(&[core]).map_err(|error| failed(&format!("give CPU {core} to"), error))?;
    bell::sharpen_timeouts();
    install_panic_hook();
    // This registers the process, which is slow the first time.
    barrier::is_available();
    let mailbox = Mailbox::new().map_err(|error| failed("open an eventfd for", error))?;
    let stack = SignalStack::new().map_err(|error| failed("map a signal stack for", error))?;
    Ok((mailbox, stack))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_limit_holds_for_the_default_cores_and_not_for_named_ones() {
        let _limit = rmi_testkit::time_limit();
        let cores_of = |settings| {
            let runtime = build_with(settings, 1, on_std_threads).unwrap();
            runtime.handle().cores().to_vec()
        };
        let cores = cores_of(Runtime::builder());
        assert_eq!(cores.len(), 1);
        assert_eq!(cores_of(Runtime::builder().cores([cores[0]; 3])).len(), 3);
    }
}
