use rmi::sync::queue;
use rmi::{Builder, CancelToken, Error};

use crate::support::*;

#[test]
fn cancelling_wakes_threads_and_os_threads_and_reaches_only_descendants() {
    run(2, || {
        let parent = CancelToken::new();
        let (sibling, grandchild) = (parent.child(), parent.child().child());
        sibling.cancel();
        assert!(!parent.wait_timeout(SHORT) && grandchild.check().is_ok());
        let (on_reactor, on_helper) = (grandchild.clone(), grandchild.clone());
        let waiters = [
            rmi::spawn_on(1, move || on_reactor.wait_timeout(LONG)),
            rmi::spawn_blocking(move || on_helper.wait_timeout(LONG)),
        ];
        parent.cancel();
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [true; 2]);
        assert!(matches!(parent.child().check(), Err(Error::Cancelled)));
    });
}

#[test]
fn scoped_threads_and_blocking_calls_inherit_the_token_and_plain_spawns_do_not() {
    run(1, || {
        let is_cancelled = || CancelToken::current().is_cancelled();
        let token = CancelToken::new();
        token.cancel();
        token.run(|| {
            assert!(rmi::scope(|s| s.spawn(is_cancelled).join().unwrap()));
            assert!(rmi::spawn_blocking(is_cancelled).join().unwrap());
            assert!(!rmi::spawn(is_cancelled).join().unwrap());
        });
        assert!(!is_cancelled());
        let given = Builder::new().cancel_token(&token).spawn(is_cancelled);
        let next_on_that_stack = rmi::spawn(is_cancelled);
        assert!(given.unwrap().join().unwrap() && !next_on_that_stack.join().unwrap());
    });
}

#[test]
fn a_thread_that_cancels_its_own_token_reaches_no_neighbour() {
    run(1, || {
        CancelToken::current().cancel();
        assert!(CancelToken::current().is_cancelled());
        let neighbour = rmi::spawn(|| CancelToken::current().is_cancelled());
        assert!(!neighbour.join().unwrap());
    });
}

#[test]
fn mirrored_calls_ignore_cancellation() {
    run(1, || {
        CancelToken::current().cancel();
        let (_sender, receiver) = queue::bounded::<()>(1);
        assert!(receiver.recv_timeout(SHORT).unwrap_err().is_timeout());
        let error = std::io::Error::from(CancelToken::current().check().unwrap_err());
        assert_ne!(error.kind(), std::io::ErrorKind::Interrupted);
    });
}

#[test]
fn a_long_chain_of_tokens_is_cancelled_and_dropped_on_a_small_stack() {
    run(1, || {
        let root = CancelToken::new();
        let last = (0..100_000).fold(root.clone(), |token, _| token.child());
        root.cancel();
        assert!(last.is_cancelled());
    });
}

#[test]
fn a_token_is_shared_even_if_nobody_had_asked_for_it_yet() {
    let until_cancelled = || CancelToken::current().wait();
    run(1, || {
        rmi::scope(|s| {
            s.spawn(until_cancelled);
            settle();
            CancelToken::current().cancel();
        });
    });
    run(1, || {
        let call = rmi::spawn_blocking(until_cancelled);
        CancelToken::current().cancel();
        call.join().unwrap();
    });
}

#[test]
fn a_shutdown_does_not_cancel_the_token_of_a_caller_outside() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    rmi::scope(|s| {
        let inside = Builder::new().runtime(runtime.handle());
        inside
            .spawn_scoped(s, || CancelToken::current().wait())
            .unwrap();
        runtime.shutdown(LONG).unwrap();
    });
    assert!(!CancelToken::current().is_cancelled());
}
