use std::cell::{Cell, RefCell};

use rmi::PerReactor;

use crate::support::*;

#[test]
fn thread_locals_are_each_threads_own_and_are_dropped_before_the_join() {
    rmi::thread_local! {
        static NUMBER: Cell<u32> = const { Cell::new(0) };
        static HELD: RefCell<Vec<Counted>> = RefCell::default();
    }
    run(1, || {
        let drops = Drops::default();
        rmi::scope(|s| {
            let threads = [1, 2, 3].map(|n| {
                let drops = &drops;
                s.spawn(move || {
                    assert_eq!(NUMBER.replace(n), 0);
                    HELD.with_borrow_mut(|held| held.push(drops.value()));
                    (0..n - 1).for_each(|_| rmi::yield_now());
                    assert_eq!(NUMBER.get(), n);
                })
            });
            for (joined, thread) in threads.into_iter().enumerate() {
                thread.join().unwrap();
                assert!(drops.count() > joined);
            }
        });
    });
    NUMBER.set(4);
    assert_eq!(NUMBER.get(), 4);
}

#[test]
fn each_reactor_has_its_own_shard() {
    let shards = run(3, || {
        let shards = PerReactor::new(|index| RefCell::new(vec![index]));
        rmi::scope(|s| {
            for index in 0..3 {
                let shards = &shards;
                s.spawn_on(index, move || shards.get().borrow_mut().push(10 + index));
            }
        });
        assert_eq!(shards.on(2, |shard| shard.borrow().len()), 2);
        shards
    });
    assert!(shards.try_get().is_none());
    run(1, || assert!(shards.try_get().is_none()));
    let shards: Vec<_> = shards
        .into_vec()
        .into_iter()
        .map(RefCell::into_inner)
        .collect();
    assert_eq!(shards, [[0, 10], [1, 11], [2, 12]]);
}
