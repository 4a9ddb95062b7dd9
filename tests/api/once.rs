use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rmi::sync::{LazyLock, Once, OnceLock, OnceState};

use crate::support::*;

#[test]
fn an_initialiser_may_park_while_its_neighbours_wait_for_it() {
    run(1, || {
        let runs = AtomicUsize::new(0);
        let slowly = || {
            rmi::sleep(SHORT);
            runs.fetch_add(1, SeqCst)
        };
        let (once, cell, lazy) = (Once::new(), OnceLock::new(), LazyLock::new(slowly));
        rmi::scope(|s| {
            s.spawn(|| assert_eq!(cell.wait(), &1));
            for _ in 0..3 {
                s.spawn(|| {
                    once.call_once(|| assert_eq!(slowly(), 0));
                    assert_eq!((*cell.get_or_init(slowly), *lazy), (1, 2));
                });
            }
            settle();
            assert_ne!(once.state(), OnceState::New);
        });
        assert_eq!((runs.load(SeqCst), once.state()), (3, OnceState::Done));
        assert_eq!(cell.set(9), Err(9));
    });
}

#[test]
fn a_panic_poisons_a_once_and_a_lazy_value_and_leaves_a_cell_empty() {
    run(1, || {
        let once = Once::new();
        assert_eq!(panic_of(|| once.call_once(|| panic!("first"))), "first");
        assert_eq!(once.state(), OnceState::Poisoned);
        assert_mentions(panic_of(|| once.call_once(|| ())), &["has panicked"]);
        once.call_once_force(|state| assert!(state.poisoned()));
        assert!(once.is_completed());

        let lazy = LazyLock::new(|| -> u8 { panic!("first") });
        assert_eq!(panic_of(|| *lazy), "first");
        assert_mentions(panic_of(|| *lazy), &["has panicked"]);

        let mut cell = OnceLock::new();
        panic_of(|| cell.get_or_init(|| panic!("first")));
        assert_eq!(cell.set(1), Ok(()));
        *cell.get_mut().unwrap() += 1;
        assert_eq!((cell.take(), cell.get()), (Some(2), None));
    });
}
