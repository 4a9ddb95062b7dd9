//! The watchdog's reports of cycles. A process with a deadlock can only exit, so each has its own.

use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::sync::{Barrier, Mutex, RwLock, RwLockUpgradableReadGuard, queue};
use rmi::{Builder, Handle, JoinHandle};

use crate::support::*;

/// Longer than two searches.
const QUIET: Duration = Duration::from_millis(1300);

static A: Mutex<()> = Mutex::new(());
static B: Mutex<()> = Mutex::new(());
static TABLE: RwLock<()> = RwLock::new(());
static BOTH: Barrier = Barrier::new(2);

#[track_caller]
fn start(name: &str, body: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    Builder::new().name(name.to_owned()).spawn(body).unwrap()
}

/// `plant` runs on a thread, beside one that keeps running.
fn assert_reported(plant: fn(), parts: &[&str]) {
    rmi_testkit::alone(|| {
        let (builder, reports) = reporting(builder(2));
        let runtime = builder.build().unwrap();
        runtime.spawn(|| {
            loop {
                rmi::sleep(SHORT)
            }
        });
        runtime.spawn(plant);
        assert_mentions(reports.recv().unwrap(), parts);
        assert_mentions(runtime.handle().dump().unwrap(), &["DEADLOCK"]);
        assert_eq!(reports.recv_timeout(QUIET).ok(), None);
        std::process::exit(0);
    });
}

#[test]
fn two_locks_in_opposite_orders() {
    let plant = || {
        start("ab", || drop((A.lock(), BOTH.wait(), B.lock())));
        start("ba", || drop((B.lock(), BOTH.wait(), A.lock())));
        start("bystander", || drop((rmi::sleep(SHORT * 10), A.lock())));
    };
    let here = file!();
    assert_reported(
        plant,
        &[
            "2 thread(s)",
            "'ab'",
            "'ba'",
            &format!("Mutex::lock at {here}"),
            &format!("taken by the next at {here}"),
        ],
    );
}

#[test]
fn a_lock_taken_twice() {
    assert_reported(
        || drop((A.lock(), A.lock())),
        &["1 thread(s)", "taken by itself"],
    );
}

#[test]
fn a_join_and_a_scope_while_holding_what_the_child_needs() {
    let plant = || {
        let _held = TABLE.write();
        let child = start("child", || {
            rmi::scope(|s| drop(s.spawn_blocking(|| drop(TABLE.read()))))
        });
        child.join().unwrap();
    };
    assert_reported(
        plant,
        &[
            "3 thread(s)",
            "parked in join",
            "parked in scope",
            "RwLock::read",
            "the next to end",
        ],
    );
}

#[test]
fn a_second_read_behind_a_writer() {
    let plant = || {
        let _first = TABLE.read();
        start("writer", || drop(TABLE.write()));
        while TABLE.try_read().is_some() {
            rmi::yield_now();
        }
        drop(TABLE.read());
    };
    assert_reported(plant, &["RwLock::read"]);
}

#[test]
fn a_crowd_of_readers_that_all_want_to_write() {
    static ALL: Barrier = Barrier::new(2000);
    let plant = || {
        (0..2000).for_each(|_| {
            drop(start("greedy", || {
                drop((TABLE.read(), ALL.wait(), TABLE.write()))
            }))
        })
    };
    rmi_testkit::alone(|| {
        let (builder, reports) = reporting(builder(2));
        let runtime = builder.build().unwrap();
        runtime.spawn(plant);
        assert_mentions(reports.recv().unwrap(), &["'greedy'", "RwLock::write"]);
        assert!(runtime.handle().dump().unwrap().deadlocks.len() <= 2000);
        std::process::exit(0);
    });
}

#[test]
fn an_os_thread_in_the_cycle() {
    let plant = || {
        let runtime = Handle::current();
        std::thread::spawn(move || drop((A.lock(), runtime.block_on(|| drop(A.lock())))));
    };
    assert_reported(plant, &["2 thread(s)", "an OS thread: parked in block_on"]);
}

#[test]
fn waits_that_something_can_still_end_are_not_reported() {
    let (builder, reports) = reporting(builder(2));
    run_with(builder, || {
        let (locks, table) = (&[(); 7].map(Mutex::new), &RwLock::new(()));
        let (pair, is_over) = (&Barrier::new(2), &AtomicBool::new(false));
        let (sender, from_outside) = queue::bounded(0);
        std::thread::spawn(move || (std::thread::sleep(QUIET), sender.send(())));
        rmi::scope(|s| {
            // A cycle with a deadline in it.
            s.spawn(|| drop((locks[0].lock(), pair.wait(), locks[1].try_lock_for(QUIET))));
            s.spawn(|| drop((locks[1].lock(), pair.wait(), locks[0].lock())));
            // A holder that an OS thread will wake, and an upgrade behind a reader that sleeps.
            s.spawn(|| drop((locks[2].lock(), table.read(), from_outside.recv())));
            s.spawn(|| drop((rmi::sleep(SHORT), locks[2].lock())));
            s.spawn(|| {
                drop((
                    rmi::sleep(SHORT),
                    RwLockUpgradableReadGuard::upgrade(table.upgradable_read()),
                ))
            });
            // Locks that change hands all the time.
            for _ in 0..8 {
                s.spawn(|| {
                    while !is_over.load(SeqCst) {
                        drop((
                            locks[3].lock(),
                            rmi::yield_now(),
                            locks[4].lock(),
                            rmi::yield_now(),
                        ))
                    }
                });
            }
            // A guard that was dropped in scheduler context.
            s.spawn(move || {
                let (guard, done) = (locks[6].lock(), rmi::sync::LocalIVar::new());
                done.read_with(|| drop((guard, done.write(()))));
                s.spawn_local(move || drop((locks[6].lock(), rmi::sleep(QUIET))));
                settle();
                drop(locks[6].lock());
            });
            // A guard that a neighbour has dropped.
            s.spawn(move || {
                let guard = Rc::new(locks[5].lock());
                let pass_on = move || {
                    drop(guard);
                    drop((locks[5].lock(), rmi::sleep(QUIET)));
                };
                s.spawn_local(pass_on);
                settle();
                drop(locks[5].lock());
            });
            rmi::sleep(QUIET);
            is_over.store(true, SeqCst);
        });
    });
    assert_eq!(reports.try_recv().ok(), None);
}
