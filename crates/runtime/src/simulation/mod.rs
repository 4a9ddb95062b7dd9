//! The core of the simulator: real reactors that take turns on one OS thread, in virtual time.
//! `rmi::sim` is its face.

mod world;

use std::any::{Any, TypeId};
use std::rc::Rc;
use std::time::Instant;

pub use world::has_leaked;
pub(crate) use world::{World, with_world};

use crate::switch::Running;
use crate::sys::clock;

/// Whether the caller is in a simulation. Never parks.
#[inline]
pub fn is_simulated() -> bool {
    clock::is_virtual()
}

/// The machine of the calling thread or poller. A simulation begins on machine 0.
pub fn machine() -> usize {
    with_world(|world| world.machine.get()).unwrap_or(0)
}

/// Stops a machine's runtimes for good, and leaks them (invariant 5). It is not the caller's.
pub fn halt(machine: usize) {
    with_world(|world| world.halt(machine));
}

/// Gives a machine's reactors no turns, or gives them turns again.
pub fn set_paused(machine: usize, is_paused: bool) {
    with_world(|world| {
        let mut paused = world.paused.borrow_mut();
        paused.retain(|&it| it != machine);
        paused.extend(is_paused.then_some(machine));
    });
}

/// Has the reactor of this key poll its pollers at `time`. It stands for a readable descriptor.
pub fn poll_at(reactor: usize, time: Instant) {
    with_world(|world| world.poll_at(reactor, time));
}

/// The simulation's one value of a type.
pub fn local<T: Default + Any>() -> Option<Rc<T>> {
    with_world(|world| {
        let known = world.locals.borrow().get(&TypeId::of::<T>()).cloned();
        // Making one may ask for another.
        let value = known.unwrap_or_else(|| Rc::new(T::default()));
        world
            .locals
            .borrow_mut()
            .insert(TypeId::of::<T>(), Rc::clone(&value));
        value.downcast().ok()
    })?
}

/// Runs `f`, in which the calling thread switches only if it has to wait. A crash cannot then leave
/// it holding a lock that outlives its machine.
pub fn without_preemption<R>(f: impl FnOnce() -> R) -> R {
    struct Restore(Option<(Running, bool)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0
                .inspect(|&(thread, was)| _ = thread.set_unpreemptible(was));
        }
    }
    let _restore = Restore(Running::thread().map(|it| (it, it.set_unpreemptible(true))));
    f()
}
