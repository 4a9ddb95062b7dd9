//! The range lock, under every order that the seeds find.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use rmi::sim::{self, Simulation};
use rmi::sync::RangeLock;

use crate::support::*;

#[test]
fn no_two_holders_conflict_and_every_request_ends() {
    let _limit = time_limit();
    Simulation::new().reactors(3).check(|| {
        let lock = RangeLock::with_granule(1 << sim::random(0..6));
        let held = Mutex::new(Vec::<(Range<u64>, bool)>::new());
        let hold_one = || {
            let start = sim::random(0..200);
            let range = start..start + 1 + sim::random(0..1 << sim::random(0..9));
            let (writes, asked) = (sim::random(0..2) == 0, range.clone());
            let timeout = Duration::from_micros(sim::random(0..100));
            let _guard = match (sim::random(0..4), writes) {
                (0, true) => lock.try_write(asked)?,
                (0, false) => lock.try_read(asked)?,
                (1, true) => lock.try_write_for(asked, timeout)?,
                (1, false) => lock.try_read_until(asked, rmi::now() + timeout)?,
                (_, true) => lock.write(asked),
                (_, false) => lock.read(asked),
            };
            for (other, is_writer) in held.lock().unwrap().iter() {
                let overlaps = other.start < range.end && range.start < other.end;
                assert!(!overlaps || !writes && !is_writer, "{other:?} {range:?}");
            }
            let own = (range, writes);
            held.lock().unwrap().push(own.clone());
            rmi::sleep(Duration::from_micros(sim::random(0..50)));
            let mut held = held.lock().unwrap();
            let place = held.iter().position(|it| *it == own).unwrap();
            Some(held.swap_remove(place))
        };
        rmi::scope(|s| (0..8).for_each(|_| drop(s.spawn(|| (0..20).for_each(|_| _ = hold_one())))));
        assert!(lock.try_write(..).is_some());
    });
}

#[test]
fn overlapping_requests_go_in_order_and_others_pass_them() {
    let _limit = time_limit();
    sim::check(|| {
        let (lock, order) = (RangeLock::new(), Mutex::new(Vec::new()));
        let note = |name| order.lock().unwrap().push(name);
        rmi::scope(|s| {
            let _first = lock.read(0..10);
            s.spawn(|| drop((lock.write(5..1 << 30), note("writer"))));
            rmi::sleep(SHORT);
            s.spawn(|| drop((lock.read(1 << 20..=1 << 20), note("reader behind"))));
            rmi::sleep(SHORT);
            s.spawn(|| drop((lock.write(1 << 30..), note("beside"))));
            rmi::sleep(SHORT);
            assert!(lock.try_read(9..10).is_none() && lock.try_read(0..5).is_some());
            note("first");
        });
        let order = order.into_inner().unwrap();
        assert_eq!(order, ["beside", "first", "writer", "reader behind"]);
    });
}

#[test]
fn a_waiter_that_gives_up_lets_those_behind_it_go() {
    let _limit = time_limit();
    sim::check(|| {
        let lock = RangeLock::new();
        let _first = lock.read(0..10);
        rmi::scope(|s| {
            s.spawn(|| assert!(lock.try_write_for(.., 2 * SHORT).is_none()));
            rmi::sleep(SHORT);
            let began = rmi::now();
            drop(lock.read(0..10));
            assert!((SHORT / 2..2 * SHORT).contains(&(rmi::now() - began)));
        });
    });
}

#[test]
fn a_cycle_of_ranges_is_a_deadlock() {
    let _limit = time_limit();
    let failure = Simulation::new().run(0, || {
        let lock = RangeLock::new();
        rmi::scope(|s| {
            s.spawn(|| drop((lock.write(0..1), rmi::sleep(SHORT), lock.read(9..10))));
            s.spawn(|| drop((lock.write(5..10), rmi::sleep(SHORT), lock.write(..3))));
        });
    });
    let parts = [
        "deadlock",
        "RangeLock::read",
        "RangeLock::write",
        "taken by the next at tests/sim/ranges.rs",
    ];
    assert_mentions(failure.unwrap_err().cause, &parts);
}

#[test]
fn empty_ranges_conflict_with_nothing_and_the_last_position_can_be_locked() {
    let _limit = time_limit();
    let lock = RangeLock::new();
    let all = lock.write(..);
    assert!(lock.try_write(7..7).is_some() && lock.try_read(..0).is_some());
    assert!(lock.try_read(u64::MAX..).is_none());
    drop(all);
    let _last = lock.write(u64::MAX..=u64::MAX);
    assert!(lock.try_write(..u64::MAX).is_some());
    let (start, end) = (9, 3);
    let refusal = panic_of(|| lock.read(start..end));
    assert_mentions(refusal, &["9..3 ends before it starts"]);
}

#[test]
fn it_excludes_across_reactors_and_os_threads() {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    let _limit = time_limit();
    let (lock, cells) = (RangeLock::with_granule(1), [const { AtomicU64::new(0) }; 8]);
    let add = |first: usize| {
        for round in 0..2000 {
            let start = (first + round) % 5;
            let _guard = lock.write(start as u64..start as u64 + 4);
            for cell in &cells[start..start + 4] {
                cell.store(cell.load(Relaxed) + 1, Relaxed);
            }
        }
    };
    std::thread::scope(|outside| {
        outside.spawn(|| add(0));
        run(2, || {
            rmi::scope(|s| (0..4).for_each(|it| drop(s.spawn_on(it % 2, move || add(it)))))
        });
    });
    assert_eq!(
        cells.iter().map(|it| it.load(Relaxed)).sum::<u64>(),
        5 * 2000 * 4
    );
}
