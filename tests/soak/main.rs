//! Everything at once, again and again, with an eye on what the process keeps. `scripts/soak` runs
//! it for longer.

mod footprint;
mod outside;
mod threads;

use std::time::{Duration, Instant};

use rmi::Runtime;
use rmi::scheduler::Dynamic;
use rustix::thread::{CpuSet, sched_getaffinity};

use footprint::Footprint;

const CHORES: [fn(); 8] = [
    threads::spawn_a_tree,
    threads::race_timeouts,
    threads::cancel_waiters,
    threads::panic_with_a_lock,
    outside::echo,
    outside::write_a_file,
    outside::serve_a_disk,
    outside::join_two_nodes,
];
const WORKERS: usize = 16;
const CHORES_EACH: usize = 4;

/// These many reactors, on two CPUs.
fn start(reactors: usize) -> Runtime {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    Runtime::builder()
        .cores(
            Vec::from_iter(cpus.take(2))
                .into_iter()
                .cycle()
                .take(reactors),
        )
        .idle_poll(Duration::from_micros(fastrand::u64(..100)))
        // Crowded reactors do stall. Any other report, such as of a deadlock, is a failure.
        .stall_limit(None)
        .on_report(|report| {
            eprintln!("the runtime reported: {report}");
            std::process::abort()
        })
        .build()
        .unwrap()
}

fn load(runtime: &Runtime) {
    let work = || (0..CHORES_EACH).for_each(|_| fastrand::choice(CHORES).unwrap()());
    let reactors = (0..runtime.handle().reactors()).cycle().take(WORKERS);
    let workers = Vec::from_iter(reactors.map(|it| runtime.handle().spawn_on(it, work)));
    workers.into_iter().for_each(|it| it.join().unwrap());
}

/// Loads a runtime that stays, for what a stop would free, and then one that comes and goes.
fn round(lasting: &Runtime) {
    let _limit = rmi_testkit::time_limit();
    load(lasting);
    let passing = start(lasting.handle().reactors());
    if fastrand::bool() {
        passing.handle().set_scheduler(Dynamic::new()).unwrap();
    }
    let waiters = [(); 4].map(|()| passing.spawn(outside::wait_for_the_shutdown));
    load(&passing);
    passing.shutdown(Duration::from_secs(50)).unwrap();
    waiters.into_iter().for_each(|it| it.join().unwrap());
}

#[test]
fn a_mixed_load_neither_hangs_nor_leaks() {
    let seconds = std::env::var("RMI_SOAK_SECONDS").map_or(8, |it| it.parse().unwrap());
    let (time, started) = (Duration::from_secs(seconds), Instant::now());
    let _limit = rmi_testkit::time_limit_of(time + Duration::from_secs(600));
    threads::hush_planted_panics();
    let lasting = [2, 8].map(start);
    let [_warming_up, early, _, late] = [1, 2, 3, 4].map(|quarter| {
        let (mut rounds, mut least) = (0, Footprint::MOST);
        while rounds < 10 || started.elapsed() < time * quarter / 4 {
            round(&lasting[rounds % 2]);
            (rounds, least) = (rounds + 1, least.least(Footprint::now()));
        }
        let (at, chores) = (
            started.elapsed().as_secs(),
            2 * rounds * WORKERS * CHORES_EACH,
        );
        println!("{at:5} s: {rounds} starts and stops, {chores} chores; {least:?}");
        least
    });
    late.assert_no_growth_since(early);
    for runtime in lasting {
        runtime.shutdown(Duration::from_secs(50)).unwrap();
    }
}
