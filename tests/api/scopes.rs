use std::cell::Cell;
use std::time::Duration;

use rmi::Handle;
use rmi::sync::Mutex;

use crate::support::*;

#[test]
fn block_on_borrows_and_passes_on_a_panic() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let mut total = 0;
    runtime.block_on(|| total += 5);
    assert_eq!(total, 5);
    assert_eq!(panic_of(|| runtime.block_on(|| panic!("inner"))), "inner");
    assert_eq!(runtime.block_on(|| Handle::current().block_on(|| 3)), 3);
}

#[test]
fn a_scope_waits_for_unstarted_and_nested_threads_even_while_it_panics() {
    run_with(builder(2).max_threads(3), || {
        let finished = Mutex::new(0);
        let failure = panic_of(|| {
            rmi::scope(|s| {
                for _ in 0..20 {
                    s.spawn(|| {
                        rmi::sleep(Duration::from_millis(1));
                        s.spawn(|| *finished.lock() += 1);
                    });
                }
                panic!("the scope's own");
            })
        });
        assert_eq!(
            (failure.as_str(), *finished.lock()),
            ("the scope's own", 20)
        );
    });
}

#[test]
fn a_scope_panics_only_for_failures_that_nobody_joined() {
    run(2, || {
        rmi::scope(|s| assert!(s.spawn(|| panic!("seen")).join().is_err()));
        let unseen = || rmi::scope(|s| drop(s.spawn(|| panic!("unseen"))));
        assert_eq!(panic_of(unseen), "a scoped thread panicked");
    });
}

#[test]
fn a_scope_drops_unjoined_results_before_it_returns() {
    run(2, || {
        let (drops, count) = (Drops::default(), Cell::new(0));
        rmi::scope(|s| {
            s.spawn_on(1, || (OnDrop(|| rmi::sleep(SHORT)), drops.value()));
            s.spawn_local(|| count.set(1));
            std::mem::forget(s.spawn(|| ()));
        });
        assert_eq!((drops.count(), count.get()), (1, 1));
    });
}
