use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::sync::{IVar, Rcu, Semaphore};

use crate::support::*;

#[test]
fn a_parked_reader_holds_back_its_own_version_and_no_other() {
    run(2, || {
        let (drops, is_reading, release) = (Drops::default(), IVar::new(), IVar::new());
        let rcu = Rcu::new((0, drops.value()));
        rmi::scope(|s| {
            s.spawn_on(1, || {
                let version = rcu.read();
                is_reading.write(()).unwrap();
                release.read();
                assert_eq!(version.0, 0);
            });
            is_reading.read();
            (1..=100).for_each(|n| rcu.store((n, drops.value())));
            assert_eq!(drops.count(), 99);
            assert!(!rcu.try_synchronize() && !rcu.synchronize_timeout(SHORT));
            release.write(()).unwrap();
            rcu.synchronize();
            assert_eq!(drops.count(), 100);
        });
        assert_eq!(rcu.into_inner().0, 100);
        assert_eq!(drops.count(), 101);
    });
}

#[test]
fn a_reactor_that_has_read_and_gone_to_sleep_holds_back_nothing() {
    run(2, || {
        let drops = Drops::default();
        let rcu = Rcu::new(drops.value());
        rmi::scope(|s| drop(s.spawn_on(1, || drop(rcu.read()))));
        rmi::sleep(SHORT);
        rcu.store(drops.value());
        assert_eq!(drops.count(), 1);
    });
}

#[test]
fn a_thousand_parked_readers_each_keep_their_version() {
    run(1, || {
        let (rcu, started, release) = (Rcu::new(Box::new(0)), Semaphore::new(0), IVar::new());
        rmi::scope(|s| {
            for n in 0..1000 {
                let (rcu, started, release) = (&rcu, &started, &release);
                s.spawn(move || {
                    let version = rcu.read();
                    started.add_permits(1);
                    release.read();
                    assert_eq!(**version, n);
                });
                started.acquire().forget();
                rcu.store(Box::new(n + 1));
            }
            release.write(()).unwrap();
        });
        assert!(rcu.try_synchronize());
    });
}

#[test]
fn readers_see_whole_versions_in_order_and_no_update_is_lost() {
    struct Version(u32, AtomicBool);
    impl Drop for Version {
        fn drop(&mut self) {
            self.1.store(false, SeqCst);
        }
    }
    let _limit = time_limit();
    let rcu = Rcu::new(Version(0, true.into()));
    let read = || {
        let mut last = 0;
        while last < 4000 {
            let version = rcu.read();
            rmi::yield_now();
            assert!(version.1.load(SeqCst) && version.0 >= last);
            last = version.0;
        }
    };
    let write = || (0..2000).for_each(|_| rcu.update(|old| Version(old.0 + 1, true.into())));
    builder(2).build().unwrap().handle().scope(|s| {
        for reactor in 0..2 {
            s.spawn_on(reactor, read);
            s.spawn_on(reactor, write);
        }
        read();
    });
}

#[test]
fn synchronize_waits_for_a_destructor_that_another_writer_runs() {
    run(1, || {
        let drops = Drops::default();
        let rcu = Rcu::new(Some((OnDrop(|| rmi::sleep(SHORT)), drops.value())));
        rmi::scope(|s| {
            s.spawn(|| rcu.store(None));
            settle();
            rcu.synchronize();
            assert_eq!(drops.count(), 1);
        });
    });
}

#[test]
fn a_forgotten_guard_that_holds_up_synchronize_is_named_in_a_report() {
    static TABLE: rmi::sync::LazyLock<Rcu<u32>> = rmi::sync::LazyLock::new(|| Rcu::new(0));
    let _limit = time_limit();
    let (builder, reports) = reporting(builder(1));
    let runtime = builder.build().unwrap();
    let (line, ()) = runtime.block_on(|| (line!(), std::mem::forget(TABLE.read())));
    TABLE.store(1);
    runtime.spawn(|| TABLE.synchronize());
    let taken = format!("taken at tests/api/rcu.rs:{line}:");
    assert_mentions(
        reports.recv().unwrap(),
        &["Rcu::synchronize at tests/", &taken],
    );
    runtime.shutdown(SHORT).unwrap_err();
}

#[test]
fn a_forgotten_guard_holds_back_nothing_once_its_rcu_has_gone() {
    let _limit = time_limit();
    let value = std::sync::Arc::new(());
    let endings: [fn(Rcu<_>); 2] = [drop, |rcu| drop(rcu.into_inner())];
    for end in endings {
        let gone = Rcu::new(value.clone());
        std::mem::forget(gone.read());
        gone.store(value.clone());
        std::mem::forget(gone.read());
        end(gone);
        assert_eq!(std::sync::Arc::strong_count(&value), 1);
        let later = Rcu::new(value.clone());
        (0..4).for_each(|_| later.store(value.clone()));
        assert!(later.try_synchronize());
    }
}
