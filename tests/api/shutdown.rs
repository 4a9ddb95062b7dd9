use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::poller::{self, Activity};
use rmi::sync::{IVar, LocalIVar, oneshot, queue};
use rmi::{Builder, CancelToken, Error, Handle};

use crate::support::*;

#[test]
fn shutdown_cancels_every_token_and_runs_what_was_submitted() {
    let _limit = time_limit();
    let runtime = builder(2).max_threads(4).build().unwrap();
    let (drops, token) = (Drops::default(), CancelToken::new());
    let until_cancelled = || CancelToken::current().wait();
    for n in 0..100 {
        let (value, token) = (drops.value(), token.child());
        runtime.spawn(move || {
            match n % 3 {
                0 => until_cancelled(),
                1 => token.run(until_cancelled),
                _ => rmi::spawn_blocking(until_cancelled).join().unwrap(),
            }
            rmi::spawn(move || drop(value));
        });
    }
    let given = Builder::new().runtime(runtime.handle());
    given
        .cancel_token(&token.child())
        .spawn(until_cancelled)
        .unwrap();
    runtime.shutdown(LONG).unwrap();
    assert_eq!(drops.count(), 100);
    assert!(!token.is_cancelled());
}

#[test]
fn a_runtime_that_has_stopped_refuses_work_and_drops_it() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let (handle, drops) = (runtime.handle().clone(), Drops::default());
    runtime.shutdown(Duration::ZERO).unwrap();
    runtime.shutdown(Duration::MAX).unwrap();
    drop(runtime);
    let value = drops.value();
    for thread in [
        handle.spawn(move || drop(value)),
        handle.spawn_blocking(|| ()),
    ] {
        let payload = thread.join().unwrap_err();
        assert!(matches!(payload.downcast_ref(), Some(Error::ShutDown)));
    }
    assert_eq!(drops.count(), 1);
    assert!(matches!(
        handle.try_spawn(|| ()).unwrap_err().error(),
        Error::ShutDown
    ));
    assert_mentions(panic_of(|| handle.block_on(|| ())), &["shutting down"]);
}

#[test]
fn a_task_that_races_with_shutdown_either_runs_or_fails() {
    let _limit = time_limit();
    for _ in 0..100 {
        let runtime = builder(2).build().unwrap();
        std::thread::scope(|s| {
            s.spawn(|| {
                while runtime
                    .spawn(|| rmi::spawn(|| ()).join().unwrap())
                    .join()
                    .is_ok()
                {}
            });
            s.spawn(|| runtime.shutdown(LONG).unwrap());
            runtime.shutdown(LONG).unwrap();
        });
    }
}

#[test]
fn a_thread_may_shut_down_or_drop_its_own_runtime() {
    let _limit = time_limit();
    let runtime = builder(2).build().unwrap();
    runtime.block_on(|| {
        Handle::current().shutdown(LONG).unwrap();
        assert!(CancelToken::current().is_cancelled());
    });
    runtime.shutdown(LONG).unwrap();

    for on_helper in [false, true] {
        let runtime = builder(2).build().unwrap();
        let handle = runtime.handle().clone();
        let dropper = match on_helper {
            true => handle.spawn_blocking(move || drop(runtime)),
            false => handle.spawn(move || drop(runtime)),
        };
        dropper.join().unwrap();
        handle.shutdown(LONG).unwrap();
    }
}

#[test]
fn what_is_left_at_the_deadline_is_named_and_never_unwound() {
    let _limit = time_limit();
    let runtime = builder(2).build().unwrap();
    let named = |name: &str, reactor| {
        Builder::new()
            .runtime(runtime.handle())
            .name(name.into())
            .reactor(reactor)
    };
    let (drops, (release, released)) = (Drops::default(), queue::bounded::<()>(0));
    let (value, stop) = (drops.value(), Arc::new(AtomicBool::new(false)));
    let catcher = named("catcher", 0).spawn(move || {
        let _held = value;
        std::panic::catch_unwind(|| released.recv()).is_ok()
    });
    runtime.handle().spawn_on(0, || ()).join().unwrap();
    let (stopped, (started, has_started)) = (stop.clone(), oneshot());
    let spinner = named("spinner", 1).spawn(move || {
        started.write(()).unwrap();
        while !stopped.load(SeqCst) {
            std::hint::spin_loop()
        }
    });
    has_started.read().unwrap();

    let left = runtime.shutdown(SHORT).unwrap_err();
    let parked = "parked in queue recv at tests/api/shutdown.rs";
    assert_mentions(
        left,
        &["'catcher' on reactor 0", parked, "'spinner' on reactor 1"],
    );
    let handle = runtime.handle().clone();
    drop(runtime);
    assert_eq!(drops.count(), 0);

    drop(release);
    stop.store(true, SeqCst);
    assert!(catcher.unwrap().join().unwrap() && spinner.unwrap().join().is_ok());
    handle.shutdown(LONG).unwrap();
}

#[test]
fn memory_lent_to_a_device_outlives_a_shutdown_that_gives_up() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let device_may_finish = Arc::new(IVar::new());
    let may_finish = device_may_finish.clone();
    let reader = runtime.spawn(move || {
        let (buffer, done) = (Rc::new(Cell::new(0)), Rc::new(LocalIVar::new()));
        let (lent, completion) = (Rc::downgrade(&buffer), done.clone());
        let device = move || match may_finish.try_read() {
            Some(()) => {
                lent.upgrade().expect("the buffer is alive").set(42);
                completion
                    .write(())
                    .map_or(Activity::Idle, |()| Activity::Done)
            }
            None => Activity::Idle,
        };
        done.read_with(|| poller::every(SHORT, "device", device).detach());
        buffer.get()
    });
    yield_until(|| {
        runtime
            .shutdown(SHORT)
            .unwrap_err()
            .to_string()
            .contains("LocalIVar::read")
    });
    device_may_finish.write(()).unwrap();
    assert_eq!(reader.join().unwrap(), 42);
    runtime.shutdown(LONG).unwrap();
}

#[test]
fn pollers_are_dropped_last_and_may_still_spawn() {
    let drops = Drops::default();
    run(2, || {
        let mut value = Some(drops.value());
        let cleans_up = OnDrop(move || {
            let value = value.take();
            rmi::spawn_on(1, move || (rmi::sleep(SHORT), drop(value)));
        });
        let poll = move || {
            let _ = &cleans_up;
            Activity::Idle
        };
        poller::every_turn("owner", poll).detach();
    });
    assert_eq!(drops.count(), 1);
}

#[test]
fn starting_and_stopping_leaves_no_descriptor_mapping_or_os_thread() {
    rmi_testkit::alone(|| {
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        let cycle = || {
            run(3, || {
                let threads = [(); 400].map(|()| rmi::spawn(rmi::yield_now));
                threads
                    .into_iter()
                    .for_each(|thread| thread.join().unwrap());
                rmi::spawn_blocking(|| ()).join().unwrap();
            });
        };
        let pages = || -> usize {
            let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
            sizes.split(' ').next().unwrap().parse().unwrap()
        };
        let before = (entries("/proc/self/fd"), entries("/proc/self/task"));
        (0..20).for_each(|_| cycle());
        let warm = pages();
        (0..100).for_each(|_| cycle());
        yield_until(|| (entries("/proc/self/fd"), entries("/proc/self/task")) == before);
        // Leaked stacks would be 1.4M pages. The allocator may add an arena or two.
        assert!(pages() < warm + 200_000, "{warm} pages grew to {}", pages());
    });
}

#[test]
fn a_pollers_destructor_may_spawn_on_its_own_sleepy_reactor() {
    let drops = Drops::default();
    run_with(builder(1).idle_poll(Duration::ZERO), || {
        let mut value = Some(drops.value());
        let cleans_up = OnDrop(move || {
            let value = value.take();
            rmi::spawn_local(move || drop(value));
        });
        let poll = move || {
            let _ = &cleans_up;
            Activity::Idle
        };
        poller::every(LONG, "owner", poll).detach();
    });
    assert_eq!(drops.count(), 1);
}

#[test]
fn no_reactor_exits_under_a_thread_that_a_late_poller_has_spawned() {
    for reactors in [1, 2] {
        let drops = Drops::default();
        run(reactors, || {
            let mut value = Some(drops.value());
            let adds_a_poller = OnDrop(move || {
                let mut value = value.take();
                let spawn_once = move || {
                    let value = value.take();
                    rmi::spawn_local(move || (rmi::sleep(SHORT), drop(value)));
                    Activity::Done
                };
                poller::every_turn("late", spawn_once).detach();
            });
            let poll = move || {
                let _ = &adds_a_poller;
                Activity::Idle
            };
            poller::every_turn("owner", poll).detach();
        });
        assert_eq!(drops.count(), 1);
    }
}

#[test]
fn a_request_that_a_poller_spawns_during_shutdown_keeps_every_poller() {
    let (is_polling, (requests, device)) = (Arc::new(IVar::new()), queue::unbounded());
    let served = Drops::default();
    run(2, || {
        let serve = move || {
            device.try_iter().for_each(drop::<oneshot::Writer<()>>);
            Activity::Idle
        };
        poller::every_turn("device", serve).detach();
        let (has_begun, mut value) = (is_polling.clone(), Some(served.value()));
        let receive = move || {
            let Some(value) = value.take() else {
                return Activity::Idle;
            };
            has_begun.write(()).unwrap();
            // Long enough for the other reactor to find that no task is left.
            std::thread::sleep(20 * SHORT);
            let (requests, (done, is_done)) = (requests.clone(), oneshot());
            rmi::spawn_local(move || {
                requests.send(done).unwrap();
                assert!(is_done.read().is_err());
                std::mem::forget(value);
            });
            Activity::Busy
        };
        rmi::spawn_on(1, || poller::every_turn("network", receive).detach());
        is_polling.read();
    });
    assert_eq!(served.count(), 0, "the request panicked or never ran");
}

#[test]
fn a_shutdown_with_no_time_to_spare_succeeds_once_all_is_joined() {
    let _limit = time_limit();
    let is_clean = |_: &u32| {
        let runtime = builder(1).build().unwrap();
        runtime.block_on(|| ());
        runtime.shutdown(Duration::ZERO).is_ok()
    };
    // The kernel may keep a reactor off its core for longer than the grace, once in a while.
    assert!((0..300).filter(is_clean).count() >= 298);
}
