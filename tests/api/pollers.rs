use std::cell::Cell;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rmi::poller::{self, Activity, Poller, Rest};
use rmi::sync::{IVar, Mutex, oneshot, queue};

use crate::support::*;

/// Runs `f` once in scheduler context.
pub fn in_poller<T: 'static>(f: impl FnOnce() -> T + 'static) -> T {
    let (writer, reader) = oneshot();
    let mut once = Some((f, writer));
    let _poller = poller::every_turn("once", move || {
        let (f, writer) = once.take().unwrap();
        assert!(writer.write(f()).is_ok());
        Activity::Done
    });
    reader.read().unwrap()
}

#[test]
fn a_poller_runs_in_every_turn_until_its_handle_is_dropped() {
    run(1, || {
        let (calls, drops) = (Rc::new(Cell::new(0)), Drops::default());
        let (counted, owned) = (calls.clone(), drops.value());
        let handle = poller::every_turn("count", move || {
            let _ = &owned;
            counted.set(counted.get() + 1);
            Activity::Idle
        });
        (0..10).for_each(|_| rmi::yield_now());
        assert_eq!(calls.get(), 10);
        drop(handle);
        settle();
        assert_eq!((calls.get(), drops.count()), (10, 1));
    });
}

#[test]
fn a_timed_poller_wakes_a_sleeping_reactor_and_is_never_early() {
    run(1, || {
        let (sender, ticks) = queue::unbounded();
        let started = Instant::now();
        let _poller = poller::every(SHORT, "tick", move || {
            sender.try_send(started.elapsed()).unwrap();
            Activity::Busy
        });
        for (n, at) in (1..=5).zip(&ticks) {
            assert!(at >= SHORT * n);
        }
    });
}

#[test]
fn a_reactor_sleeps_on_a_pollers_descriptor() {
    struct Socket(UnixStream, queue::Sender<u8>, Rc<Cell<u32>>);
    impl Poller for Socket {
        fn poll(&mut self) -> Activity {
            self.2.set(self.2.get() + 1);
            let mut byte = [0];
            match self.0.read(&mut byte) {
                Ok(1) => self
                    .1
                    .try_send(byte[0])
                    .map_or(Activity::Done, |()| Activity::Busy),
                _ => Activity::Idle,
            }
        }

        fn rest(&mut self) -> Rest<'_> {
            Rest::UntilReadable(self.0.as_fd())
        }
    }
    run_with(builder(1).idle_poll(Duration::ZERO), || {
        let (mut theirs, ours) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let ((sender, bytes), polls) = (queue::unbounded(), Rc::new(Cell::new(0)));
        let _poller = poller::every_turn("socket", Socket(ours, sender, polls.clone()));
        let writing = std::thread::spawn(move || {
            std::thread::sleep(10 * SHORT);
            theirs.write_all(&[9]).map(|()| theirs)
        });
        assert_eq!(bytes.recv(), Ok(9));
        assert!(polls.get() < 10, "{} polls", polls.get());
        writing.join().unwrap().unwrap();
    });
}

#[test]
fn scheduler_context_may_do_whatever_does_not_wait() {
    run(1, || {
        let spawned = in_poller(|| {
            let (sender, receiver) = queue::bounded(1);
            let lock = Mutex::new(0);
            for _ in 0..1000 {
                sender.send(1).unwrap();
                *lock.lock() += receiver.recv().unwrap();
            }
            assert!(receiver.recv_timeout(Duration::ZERO).is_err());
            poller::every_turn("nested", || Activity::Done).detach();
            rmi::spawn(move || lock.into_inner())
        });
        assert_eq!(spawned.join().unwrap(), 1000);
    });
}

#[test]
fn parking_in_scheduler_context_panics_with_the_reason_and_the_place() {
    let attempts: [(&str, fn()); 7] = [
        ("sleep", || rmi::sleep(SHORT)),
        ("yield_now", || rmi::yield_now()),
        ("scope", || rmi::scope(|_| ())),
        ("join", || drop(rmi::spawn(|| ()).join())),
        ("IVar::read", || *IVar::new().read()),
        ("queue recv", || queue::never().recv().unwrap()),
        ("Mutex::lock", || {
            let lock = Mutex::new(());
            drop((lock.lock(), lock.lock()));
        }),
    ];
    run(1, || {
        for (reason, attempt) in attempts {
            let failure = in_poller(move || panic_of(attempt));
            let place = format!("{reason} at tests/api/pollers.rs");
            assert_mentions(failure, &[&place, "scheduler context"]);
        }
    });
}

#[test]
fn a_poller_that_panics_is_reported_and_removed() {
    let (builder, reports) = reporting(builder(1));
    run_with(builder, || {
        let handle = poller::every_turn("faulty", || -> Activity { panic!("in a poller") });
        assert_mentions(reports.recv().unwrap(), &["`faulty`", "reactor 0"]);
        assert!(!handle.is_active());
    });
}

#[test]
fn a_panic_hook_cannot_park() {
    let output = rmi_testkit::in_child_process(|| {
        std::panic::set_hook(Box::new(|_| rmi::sleep(SHORT)));
        run(1, || drop(rmi::spawn(|| panic!("first")).join()));
    });
    assert!(!output.status.success());
}

#[test]
fn a_refused_wait_leaves_a_semaphore_usable() {
    run(1, || {
        in_poller(|| {
            let semaphore = rmi::sync::Semaphore::new(2);
            panic_of(|| semaphore.acquire_many(3).forget());
            assert!(semaphore.try_acquire().is_some());
        });
    });
}
