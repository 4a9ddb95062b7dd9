use std::time::Duration;

use crate::support::*;

#[test]
fn spawn_blocking_leaves_the_reactor_live_and_is_not_pinned_to_it() {
    let allowed = affinity();
    run(1, || {
        let (release, released) = std::sync::mpsc::channel();
        let call = rmi::spawn_blocking(move || {
            std::thread::sleep(Duration::from_millis(200));
            // Only a reactor that runs during this call can end it.
            released.recv().unwrap();
            let spawned = rmi::spawn(rmi::current_reactor).join().unwrap();
            (affinity(), rmi::current_reactor(), spawned)
        });
        rmi::sleep(SHORT);
        release.send(()).unwrap();
        assert_eq!(call.join().unwrap(), (allowed, None, Some(0)));
        let failure = rmi::spawn_blocking(|| panic!("helper")).join().unwrap_err();
        assert_eq!(message(&*failure), "helper");
    });
}

#[test]
fn blocking_calls_run_side_by_side_up_to_their_limit() {
    run_with(builder(1).max_blocking_threads(4), || {
        let all_four = std::sync::Arc::new(std::sync::Barrier::new(4));
        let calls = [(); 12].map(|()| {
            let all_four = all_four.clone();
            rmi::spawn_blocking(move || (all_four.wait(), std::thread::current().id()).1)
        });
        let helpers: std::collections::HashSet<_> = calls.map(|c| c.join().unwrap()).into();
        assert_eq!(helpers.len(), 4);
    });
}

#[test]
fn a_scoped_blocking_call_borrows_and_is_waited_for() {
    run(1, || {
        let mut place = Some(0);
        rmi::scope(|s| {
            s.spawn_blocking(|| {
                std::thread::sleep(SHORT);
                place = rmi::current_reactor();
            });
        });
        assert_eq!(place, None);
    });
}
