//! Planted bugs, replay, time and limits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi::poller::{self, Activity};
use rmi::sim::{self, Simulation};
use rmi::sync::{Mutex, queue};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

fn lost_update() {
    let balance = Mutex::new(0);
    let deposit = || {
        let seen = *balance.lock();
        *balance.lock() = seen + 1;
    };
    rmi::scope(|s| drop([s.spawn(deposit), s.spawn(deposit)]));
    assert_eq!(balance.into_inner(), 2, "a deposit was lost");
}

#[test]
fn a_lost_update_is_found_and_fails_with_its_seed_only() {
    let (_limit, simulation) = (time_limit(), Simulation::new());
    let failure = simulation.try_check(lost_update).unwrap_err();
    assert_mentions(
        &failure,
        &[
            "a deposit was lost",
            file!(),
            &format!("RMI_SEED={}", failure.seed),
        ],
    );
    assert_eq!(
        simulation.run(failure.seed, lost_update).unwrap_err().cause,
        failure.cause
    );
    assert!((0..100).any(|seed| simulation.run(seed, lost_update).is_ok()));
}

#[test]
fn a_lock_order_deadlock_is_found_beside_a_ticker() {
    let _limit = time_limit();
    let transfer = || {
        let accounts = [(); 2].map(Mutex::new);
        rmi::spawn(|| while !rmi::CancelToken::current().wait_timeout(SHORT) {});
        rmi::scope(|s| {
            s.spawn(|| drop((accounts[0].lock(), accounts[1].lock())));
            s.spawn(|| drop((accounts[1].lock(), accounts[0].lock())));
        });
    };
    let failure = Simulation::new().try_check(transfer).unwrap_err();
    assert_mentions(
        &failure.cause,
        &[
            "deadlock: 2 thread(s)",
            &format!("Mutex::lock at {}", file!()),
        ],
    );
    assert_mentions(
        &failure.dump,
        &["machine `main`: 4 thread(s)", "parked in scope", "RawMutex"],
    );
}

#[test]
fn the_variable_replays_one_seed() {
    let _limit = time_limit();
    let draw = || assert_eq!(sim::random(0..1 << 40), 0, "drawn");
    if std::env::var_os("RMI_SEED").is_some() {
        return sim::check(draw);
    }
    let replay = |seed: &str| {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "bugs::the_variable_replays_one_seed"])
            .env("RMI_SEED", seed);
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let cause = Simulation::new().run(123_456, draw).unwrap_err().cause;
    assert_mentions(replay("123456"), &["seed 123456 failed", &cause]);
    assert_mentions(replay("soon"), &["must be a whole number"]);
}

/// Everything that a run could do differently.
fn history() -> Vec<(u32, Option<usize>, Duration)> {
    let (began, log) = (rmi::now(), Arc::new(std::sync::Mutex::new(Vec::new())));
    let runtime = rmi::Runtime::builder().cores(0..3).build().unwrap();
    let (sender, receiver) = queue::bounded(1);
    for worker in 0..12 {
        let (log, receiver, token) = (Arc::clone(&log), receiver.clone(), rmi::CancelToken::new());
        let work = move || {
            let note = |what| {
                log.lock()
                    .unwrap()
                    .push((what, rmi::current_reactor(), rmi::now() - began))
            };
            receiver
                .iter()
                .for_each(|job| note(rmi::spawn_blocking(move || job).join().unwrap()));
            rmi::CancelToken::current().wait();
            note(worker);
        };
        rmi::Builder::new()
            .runtime(runtime.handle())
            .cancel_token(&token)
            .spawn(work)
            .unwrap();
    }
    (100..150).for_each(|job| sender.send(job).unwrap());
    drop(sender);
    rmi::sleep(SHORT);
    runtime.shutdown(LONG).unwrap();
    log.lock().unwrap().clone()
}

#[test]
fn a_seed_repeats_exactly_and_seeds_differ() {
    let _limit = time_limit();
    let run = |seed| Simulation::new().run(seed, history).unwrap();
    let histories = Vec::from_iter((0..20).map(run));
    assert!(
        (0..20)
            .rev()
            .all(|seed| run(seed) == histories[seed as usize])
    );
    assert_eq!(
        (histories[0].len(), BTreeSet::from_iter(&histories).len()),
        (62, 20)
    );
}

#[test]
fn time_is_virtual_even_beside_a_poller_that_never_rests() {
    let (_limit, began) = (time_limit(), Instant::now());
    let passed = Simulation::new().run(0, || {
        let (began, (_sender, silent)) = (rmi::now(), queue::bounded::<()>(0));
        poller::every_turn("spin", || Activity::Idle).detach();
        assert!((0..3600).all(|_| silent.recv_timeout(Duration::from_secs(1)).is_err()));
        rmi::now() - began
    });
    assert!(
        (HOUR..HOUR + Duration::from_secs(1)).contains(&passed.unwrap()) && began.elapsed() < HOUR
    );
}

#[test]
fn a_run_that_cannot_end_says_why() {
    let _limit = time_limit();
    let cause =
        |simulation: Simulation, main: fn()| simulation.run(0, main).unwrap_err().to_string();
    let wait = || _ = queue::never::<()>().recv();
    assert_mentions(
        cause(Simulation::new(), wait),
        &["every thread waits", "'main'", file!()],
    );
    assert_mentions(
        cause(Simulation::new().time_limit(HOUR), || {
            loop {
                rmi::sleep(HOUR)
            }
        }),
        &["3600s of virtual time"],
    );
    assert_mentions(
        cause(Simulation::new().step_limit(1000), || {
            loop {
                rmi::yield_now()
            }
        }),
        &["1000 steps"],
    );
    assert_mentions(cause(Simulation::new().reactors(0), || ()), &["at least 1"]);
}

#[test]
fn any_panic_fails_a_run_unless_that_is_allowed() {
    let _limit = time_limit();
    let main = || assert!(rmi::spawn(|| panic!("planted")).join().is_err());
    assert_mentions(Simulation::new().run(0, main).unwrap_err(), &["planted"]);
    let lenient = Simulation::new().allow_panics(true);
    lenient.run(0, main).unwrap();
    assert_mentions(
        lenient.run(0, || panic!("in main")).unwrap_err(),
        &["in main"],
    );
}

#[test]
fn what_is_not_simulated_is_refused() {
    let _limit = time_limit();
    assert_mentions(
        panic_of(|| sim::Machine::new("a")),
        &["only inside a simulation"],
    );
    let machine = Simulation::new().run(0, || {
        assert_mentions(
            rmi::net::UnixDatagram::bind("socket").unwrap_err(),
            &["simulation"],
        );
        assert_mentions(
            rmi::Handle::current().metrics().unwrap_err(),
            &["simulation"],
        );
        let file = rmi::fs::File::from(tempfile::tempfile().unwrap());
        file.write_all_at(b"real", 0).unwrap();
        sim::Machine::new("a")
    });
    assert_mentions(
        panic_of(|| machine.unwrap().crash()),
        &["outside its simulation"],
    );
}

#[test]
fn a_thread_local_that_a_leaked_thread_borrows_is_never_dropped() {
    std::thread_local!(static LENT: std::cell::OnceCell<Counted> = const { std::cell::OnceCell::new() });
    let (_limit, drops) = (time_limit(), Drops::default());
    let value = drops.value();
    let lend = || LENT.with(|lent| (lent.set(value).is_ok(), rmi::thread::park()).1);
    std::thread::spawn(|| Simulation::new().run(0, lend).unwrap_err())
        .join()
        .unwrap();
    std::thread::sleep(SHORT * 10);
    assert_eq!(drops.count(), 0);
}
