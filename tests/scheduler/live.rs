//! Schedulers on real reactors.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rmi::Handle;
use rmi::poller::{Activity, PollGroup};
use rmi::scheduler::{Decisions, Dynamic, Metrics, Scheduler, Static};
use rmi::sync::queue;

use crate::groups::{Sleeper, ask, sleeper};
use crate::support::*;

/// A scheduler that is one function.
pub struct Planned<F>(pub F);

impl<F: FnMut(&Metrics, &mut Decisions) + Send + 'static> Scheduler for Planned<F> {
    fn name(&self) -> &str {
        "planned"
    }

    fn balance(&mut self, metrics: &Metrics) -> Decisions {
        let mut decisions = Decisions::new();
        (self.0)(metrics, &mut decisions);
        decisions
    }
}

pub fn plan(f: impl FnMut(&Metrics, &mut Decisions) + Send + 'static) {
    Handle::current().set_scheduler(Planned(f)).unwrap();
}

fn until(condition: impl Fn(&Metrics) -> bool) -> Metrics {
    loop {
        match Handle::current().metrics().unwrap() {
            metrics if condition(&metrics) => return metrics,
            _ => rmi::sleep(SHORT),
        }
    }
}

fn spin(time: Duration) {
    let began = Instant::now();
    while began.elapsed() < time {}
}

fn places(metrics: &Metrics) -> Vec<usize> {
    metrics.groups.iter().map(|it| it.reactor).collect()
}

fn sleeps_so_far() -> u64 {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let count = status
        .lines()
        .find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
    count.unwrap().trim().parse().unwrap()
}

#[test]
fn dynamic_gathers_and_spreads_and_static_brings_groups_home() {
    run(3, || {
        let (runtime, is_loaded) = (Handle::current(), Arc::new(AtomicBool::new(false)));
        let groups = [0, 1, 2].map(|_| {
            let is_loaded = Arc::clone(&is_loaded);
            let poll = move || match is_loaded.load(SeqCst) {
                true => (spin(Duration::from_micros(50)), Activity::Busy).1,
                false => Activity::Idle,
            };
            PollGroup::builder("work", poll).start().unwrap()
        });
        runtime.set_scheduler_period(SHORT).unwrap();
        runtime.set_scheduler(Dynamic::new()).unwrap();
        let is_gathered =
            |it: &Metrics| places(it) == [0; 3] && it.cores[1..].iter().all(|core| core.is_asleep);
        until(is_gathered);
        is_loaded.store(true, SeqCst);
        until(|it| (0..3).all(|at| places(it).contains(&at) && !it.cores[at].is_asleep));
        is_loaded.store(false, SeqCst);
        until(is_gathered);
        runtime.set_scheduler(Static).unwrap();
        yield_until(|| groups.each_ref().map(PollGroup::reactor) == [0, 1, 2].map(Some));
        let status = runtime.scheduler_status().unwrap();
        assert_eq!((&*status.scheduler, status.period), ("static", SHORT));
    });
}

#[test]
fn a_stuck_reactor_shows_as_busy_and_holds_nothing_up() {
    run(3, || {
        let (runtime, is_stuck) = (Handle::current(), &AtomicBool::new(true));
        runtime.set_scheduler_period(SHORT).unwrap();
        let group = sleeper();
        rmi::scope(|s| {
            s.spawn_on(1, || while is_stuck.load(SeqCst) {});
            let metrics =
                until(|it| it.cores[1].last.load() == 1.0 && it.cores[2].last.load() == 0.0);
            let stuck = &metrics.cores[1];
            assert_eq!(
                (stuck.last.busy, stuck.last_fixed),
                (metrics.period, metrics.period)
            );
            assert_eq!(
                stuck.total.busy + stuck.total.idle,
                metrics.cores[2].total.busy + metrics.cores[2].total.idle
            );
            let id = group.id();
            plan(move |_, decisions| _ = decisions.move_group(id, 2));
            yield_until(|| group.reactor() == Some(2));
            is_stuck.store(false, SeqCst);
        });
    });
}

#[test]
fn a_groups_time_is_counted_in_total_and_in_its_period() {
    run(1, || {
        let group = sleeper();
        Handle::current().set_scheduler_period(SHORT).unwrap();
        ask(&group, |_| spin(SHORT * 3));
        let metrics =
            until(|it| it.groups[0].last.busy.is_zero() && it.groups[0].total.busy >= SHORT * 3);
        let group = &metrics.groups[0];
        assert_eq!(
            (&*group.name, group.busy_polls, group.moves),
            ("sleeper", 1, 0)
        );
        assert!(group.polls > 1 && !group.total.idle.is_zero());
    });
}

#[test]
fn a_sleeping_core_gets_tasks_only_while_the_awake_one_has_no_room() {
    run(2, || {
        plan(|_, decisions| _ = decisions.sleep(1));
        rmi::spawn_on(1, || ()).join().unwrap();
        let fan_out = || {
            let tasks = Vec::from_iter((0..4).map(|_| rmi::spawn(rmi::current_reactor)));
            tasks
                .into_iter()
                .any(|task| task.join().unwrap() == Some(1))
        };
        // Without the sleep, nearly every round would use it. The kernel can make any round look long.
        let rounds_there = (0..100)
            .filter(|_| (rmi::sleep(SHORT / 10), fan_out()).1)
            .count();
        assert!(rounds_there < 50, "{rounds_there}");
        while !(spin(SHORT), fan_out()).1 {}
    });
}

#[test]
fn under_dynamic_a_polling_core_rests_and_still_polls() {
    run_with(builder(1).always_poll(true), || {
        let (is_due, (done, is_done)) = (Arc::new(AtomicBool::new(false)), queue::bounded(1));
        let watched = Arc::clone(&is_due);
        let _poller = rmi::poller::every_turn("watch", move || match watched.swap(false, SeqCst) {
            true => (done.try_send(()), Activity::Busy).1,
            false => Activity::Idle,
        });
        let sleeps_in_a_pause = || {
            let before = sleeps_so_far();
            rmi::sleep(SHORT);
            sleeps_so_far() - before
        };
        Handle::current().set_scheduler(Dynamic::new()).unwrap();
        while sleeps_in_a_pause() < 5 {}
        std::thread::spawn(move || (std::thread::sleep(SHORT * 5), is_due.store(true, SeqCst)));
        is_done.recv().unwrap();
        Handle::current()
            .set_scheduler(Dynamic::new().wake_latency(Duration::ZERO))
            .unwrap();
        while sleeps_in_a_pause() > 0 {}
    });
}

#[test]
fn an_idle_group_is_skipped_beside_a_busy_one_but_takes_its_messages() {
    run(1, || {
        let start = |group: rmi::poller::PollGroupBuilder<Sleeper>| group.start().unwrap();
        let skipped = sleeper();
        let kept = start(PollGroup::builder("kept", Sleeper::default()).never_skipped());
        let polls_in = |turns: usize| {
            let polls = [&skipped, &kept].map(|group| ask(group, |it| Arc::clone(&it.polls)));
            let before = polls.each_ref().map(|it| it.load(SeqCst));
            (0..turns).for_each(|_| rmi::yield_now());
            [0, 1].map(|it| polls[it].load(SeqCst) - before[it])
        };
        assert_eq!(polls_in(1000), [1000; 2]);
        plan(|_, decisions| _ = decisions.rest(LONG));
        let [of_skipped, of_kept] = polls_in(300_000);
        assert!(
            of_kept == 300_000 && (1..60_000).contains(&of_skipped),
            "{of_skipped}"
        );
        assert_eq!(ask(&skipped, |_| 7), 7);
    });
}

#[test]
fn a_faulty_scheduler_is_reported_and_replaced() {
    let (builder, reports) = reporting(builder(2));
    run_with(builder, || {
        let (runtime, group) = (Handle::current(), sleeper());
        group.set_reactors([0]).unwrap();
        let (id, own) = (group.id(), runtime.clone());
        runtime.set_scheduler(Dynamic::new()).unwrap();
        let refusal = |f: Box<dyn Fn(&mut Decisions) + Send>| {
            runtime
                .set_scheduler(Planned(move |_: &Metrics, it: &mut Decisions| f(it)))
                .unwrap_err()
        };
        assert_mentions(
            refusal(Box::new(move |_| drop(own.metrics()))),
            &["panicked"],
        );
        assert_mentions(refusal(Box::new(|it| _ = it.sleep(2))), &["no reactor 2"]);
        assert_mentions(
            refusal(Box::new(move |it| _ = it.move_group(id, 1))),
            &["`sleeper` to reactor 1, outside its mask"],
        );
        assert_eq!(runtime.scheduler_status().unwrap().scheduler, "dynamic");
        let mut is_first = true;
        plan(move |_, _| assert!(std::mem::take(&mut is_first), "planted"));
        runtime.set_scheduler_period(SHORT).unwrap();
        assert_mentions(
            reports.recv().unwrap(),
            &["`planned` has been dropped", "panicked"],
        );
        assert_mentions(
            runtime
                .set_scheduler(Dynamic::new().load_limit(200))
                .unwrap_err(),
            &["load_limit is 200"],
        );
        assert_mentions(
            runtime.set_scheduler_period(Duration::ZERO).unwrap_err(),
            &["at least 1000"],
        );
        runtime.set_scheduler_period(Duration::MAX).unwrap();
        assert_eq!(runtime.scheduler_status().unwrap().scheduler, "static");
    });
}

#[test]
fn the_schedulers_thread_is_not_pinned_and_ends_with_the_runtime() {
    let (allowed, drops) = (affinity(), Drops::default());
    let (held, (report, reports)) = (drops.value(), queue::unbounded());
    let runtime = run(1, || {
        plan(move |_, _| report.send((&held, affinity()).1).unwrap());
        Handle::current()
    });
    assert_eq!((reports.recv().unwrap(), drops.count()), (allowed, 1));
    assert!(matches!(runtime.metrics(), Err(rmi::Error::ShutDown)));
}
