//! Loops around the `try_` forms.

use rmi::poller::{self, Activity};
use rmi::sync::queue::{self, select};
use rmi::sync::{IVar, Mutex, RwLock, Semaphore, WaitGroup, oneshot, spsc};

use crate::support::*;

/// Spins until `is_over`, which needs `neighbour` to run on the same reactor.
fn spin<R: Send>(neighbour: impl FnOnce() -> R + Send, mut is_over: impl FnMut() -> bool) {
    rmi::scope(|s| {
        s.spawn(neighbour);
        while !is_over() {}
    });
}

#[test]
fn a_loop_around_any_try_form_lets_a_neighbour_run() {
    run(1, || {
        let (sender, receiver) = queue::bounded(1);
        spin(|| sender.send(1), || receiver.try_recv().is_ok());
        let select = || select! { recv(receiver) -> _ => true, default => false };
        spin(|| sender.send(1), select);
        sender.send(1).unwrap();
        spin(|| receiver.recv(), || sender.try_send(2).is_ok());

        let (mut sender, mut receiver) = spsc::bounded(1);
        spin(|| sender.send(1), || receiver.try_recv().is_ok());
        sender.send(1).unwrap();
        spin(|| receiver.recv(), || sender.try_send(2).is_ok());

        let (cell, (writer, reader)) = (IVar::new(), oneshot());
        spin(|| cell.write(()), || cell.try_read().is_some());
        spin(|| writer.write(()), || reader.try_read().is_ok());
        let permits = Semaphore::new(0);
        spin(
            || permits.add_permits(1),
            || permits.try_acquire().is_some(),
        );

        let table = rmi::sync::Rcu::new(0);
        rmi::scope(|s| {
            s.spawn(|| (table.read(), table.store(1), rmi::sleep(SHORT)).1);
            while *table.read() == 0 {
                rmi::yield_now();
            }
            while !table.try_synchronize() {}
        });

        let thread = rmi::spawn(|| ());
        while !thread.is_finished() {}
        let mut thread = rmi::spawn(|| ());
        while let Err(running) = thread.try_join() {
            thread = running;
        }
        let mut group = WaitGroup::new();
        let member = group.clone();
        rmi::spawn(move || drop(member));
        while let Err(waiting) = group.try_wait() {
            group = waiting;
        }

        let (mutex, lock) = (Mutex::new(()), RwLock::new(()));
        rmi::scope(|s| {
            s.spawn(|| (mutex.lock(), rmi::sleep(SHORT)).1);
            s.spawn(|| (lock.write(), rmi::sleep(SHORT * 3)).1);
            settle();
            while mutex.try_lock().is_none() {}
            while lock.try_read().is_none() {}
        });
    });
}

#[test]
fn a_loop_over_many_queues_lets_a_neighbour_run() {
    run(1, || {
        let queues = Vec::from_iter((0..1000).map(|_| queue::bounded(1)));
        let any = || queues.iter().any(|it| it.1.try_recv().is_ok());
        spin(|| queues[500].0.send(()), any);
    });
}

#[test]
fn one_failure_on_each_of_many_queues_never_switches() {
    run(1, || {
        let queues = Vec::from_iter((0..50_000).map(|_| queue::bounded::<()>(0)));
        let has_run = std::rc::Rc::new(std::cell::Cell::new(false));
        let flag = has_run.clone();
        rmi::spawn_local(move || flag.set(true));
        queues
            .iter()
            .for_each(|it| assert!(it.0.try_send(()).is_err()));
        assert!(!has_run.get());
    });
}

#[test]
fn a_poller_may_fail_any_number_of_tries() {
    run(1, || {
        let (sender, receiver) = queue::bounded::<()>(1);
        let (done, is_done) = queue::bounded(1);
        let _poller = poller::every_turn("spinner", move || {
            let failures = (0..200_000)
                .filter(|_| receiver.try_recv().is_err())
                .count();
            done.try_send(failures).unwrap();
            Activity::Done
        });
        assert_eq!(is_done.recv(), Ok(200_000));
        drop(sender);
    });
}
