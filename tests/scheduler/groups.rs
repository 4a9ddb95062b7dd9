//! Poll groups.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use rmi::poller::{Activity, PollGroup, Poller, Rest};
use rmi::sync::{oneshot, queue};
use rmi::{Error, Handle};

use crate::support::*;

/// Works only when it is told to, so a lost wake is a hang.
#[derive(Default)]
pub struct Sleeper {
    pub seen: Vec<(usize, usize)>,
    pub polls: Arc<AtomicUsize>,
    pub is_done: bool,
}

impl Poller for Sleeper {
    fn poll(&mut self) -> Activity {
        self.polls.fetch_add(1, SeqCst);
        if self.is_done {
            Activity::Done
        } else {
            Activity::Idle
        }
    }

    fn rest(&mut self) -> Rest<'_> {
        Rest::UntilWoken
    }
}

pub fn sleeper() -> PollGroup<Sleeper> {
    PollGroup::builder("sleeper", Sleeper::default())
        .start()
        .unwrap()
}

pub fn ask<P, T: Send + 'static>(
    group: &PollGroup<P>,
    f: impl FnOnce(&mut P) -> T + Send + 'static,
) -> T {
    let (writer, reader) = oneshot();
    group
        .send(move |state| drop(writer.write(f(state))))
        .unwrap();
    reader.read().unwrap()
}

#[test]
fn a_thousand_moves_lose_no_message_and_keep_each_senders_order() {
    run_with(builder(4).idle_poll(Duration::ZERO), || {
        let (group, is_over) = (&sleeper(), &AtomicBool::new(false));
        let sent: Vec<usize> = rmi::scope(|s| {
            let send = |sender| {
                let numbers = (0..).take_while(|_| !is_over.load(SeqCst));
                let send_one = |number| {
                    group
                        .send(move |it| it.seen.push((sender, number)))
                        .unwrap();
                    if number % 8 == 0 {
                        ask(group, |_| ());
                    }
                };
                numbers.map(send_one).count()
            };
            let senders = [
                s.spawn_on(1, move || send(0)),
                s.spawn_on(2, move || send(1)),
                s.spawn_blocking(move || send(2)),
            ];
            while group.reactor() != Some(0) {
                rmi::yield_now();
            }
            for step in 1..=1000 {
                group.move_to(step % 4).unwrap();
                while ask(group, |_| rmi::current_reactor()) != Some(step % 4) {}
            }
            is_over.store(true, SeqCst);
            senders.into_iter().map(|it| it.join().unwrap()).collect()
        });
        let seen = ask(group, |it| std::mem::take(&mut it.seen));
        for (sender, count) in sent.into_iter().enumerate() {
            assert!(
                seen.iter()
                    .filter(|it| it.0 == sender)
                    .map(|it| it.1)
                    .eq(0..count)
            );
        }
        assert_eq!(Handle::current().metrics().unwrap().groups[0].moves, 1000);
    });
}

#[test]
fn groups_start_in_turn_and_stay_within_their_masks() {
    run(4, || {
        let start = |_| {
            PollGroup::builder("g", Sleeper::default())
                .reactors([3, 1, 3])
                .start()
                .unwrap()
        };
        let groups = [0, 1, 2].map(start);
        assert_eq!(
            groups
                .each_ref()
                .map(|it| ask(it, |_| rmi::current_reactor())),
            [1, 3, 1].map(Some)
        );
        assert_mentions(
            groups[0].move_to(2).unwrap_err(),
            &["`g` may not run on reactor 2", "1,3"],
        );
        assert_mentions(groups[0].move_to(4).unwrap_err(), &["no reactor 4"]);
        assert_mentions(groups[0].set_reactors([]).unwrap_err(), &["at least 1"]);
        assert_mentions(groups[0].set_reactors(0..).unwrap_err(), &["no reactor 4"]);
        groups[0].set_reactors([2]).unwrap();
        yield_until(|| groups[0].reactor() == Some(2));
        assert_mentions(
            Handle::current().move_group(99, 0).unwrap_err(),
            &["group 99"],
        );
    });
    let outside = PollGroup::builder("g", Sleeper::default()).start();
    assert!(matches!(outside, Err(Error::NotInRuntime)));
}

#[test]
fn all_of_a_groups_pollers_move_with_it() {
    run(2, || {
        let (report, reports) = queue::bounded(1);
        let from = |kind: &'static str| {
            let report = report.clone();
            move || {
                report
                    .try_send((kind, rmi::current_reactor()))
                    .map_or(Activity::Idle, |()| Activity::Busy)
            }
        };
        let (timed, other) = (from("timed"), from("other"));
        let mut is_its_turn = false;
        let group = PollGroup::builder("g", Sleeper::default())
            .every(Duration::from_micros(100), move |_| timed())
            .every_turn(move || {
                is_its_turn = !is_its_turn;
                if is_its_turn { other() } else { Activity::Idle }
            });
        let group = group.start().unwrap();
        for reactor in [1, 0] {
            group.move_to(reactor).unwrap();
            for kind in ["timed", "other"] {
                reports
                    .iter()
                    .find(|&it| it == (kind, Some(reactor)))
                    .unwrap();
            }
        }
    });
}

#[test]
fn a_wake_has_a_resting_group_polled() {
    run_with(builder(2).idle_poll(Duration::ZERO), || {
        let group = PollGroup::builder("g", Sleeper::default())
            .reactors([1])
            .start()
            .unwrap();
        let polls = ask(&group, |it| Arc::clone(&it.polls));
        for _ in 0..200 {
            let before = polls.load(SeqCst);
            group.wake();
            yield_until(|| polls.load(SeqCst) > before);
        }
    });
}

#[test]
fn every_accepted_message_runs_however_the_group_ends() {
    let (builder, reports) = reporting(builder(2));
    let (ran, accepted) = (Arc::new(AtomicUsize::new(0)), AtomicUsize::new(0));
    let count = |group: &PollGroup<Sleeper>| {
        let ran = Arc::clone(&ran);
        let sent = group.send(move |_| _ = ran.fetch_add(1, SeqCst));
        sent.inspect(|()| _ = accepted.fetch_add(1, SeqCst))
    };
    let left = run_with(builder, || {
        let ends: [fn(&mut Sleeper); 2] = [|it| it.is_done = true, |_| panic!("planted")];
        for end in ends {
            let group = sleeper();
            group.send(end).unwrap();
            while count(&group).is_ok() {
                rmi::yield_now();
            }
            group.stop();
        }
        let [stopped, left] = [sleeper(), sleeper()];
        (0..1000).for_each(|_| count(&stopped).unwrap());
        stopped.stop();
        assert_eq!(ran.load(SeqCst), accepted.load(SeqCst));
        assert_eq!(Handle::current().metrics().unwrap().groups.len(), 1);
        (0..100_000).for_each(|_| count(&left).unwrap());
        left
    });
    assert_eq!(ran.load(SeqCst), accepted.load(SeqCst));
    assert_mentions(count(&left).unwrap_err(), &["has ended"]);
    assert_mentions(reports.try_recv().unwrap(), &["`sleeper` panicked"]);
}

#[test]
fn a_shutdown_drops_groups_that_are_moving_or_starting() {
    let _limit = time_limit();
    for _ in 0..50 {
        let (runtime, drops, mut started) = (builder(3).build().unwrap(), Drops::default(), 0);
        let (handle, is_stopping) = (runtime.handle(), AtomicBool::new(false));
        std::thread::scope(|s| {
            s.spawn(|| {
                for step in 0.. {
                    let held = drops.value();
                    started += 1;
                    let poll = move || (&held, Activity::Idle).1;
                    let Ok(group) = PollGroup::builder("g", poll).runtime(handle).start() else {
                        return;
                    };
                    // The shutdown may end the group first, and nothing else may.
                    if let Err(error) = group.move_to(step % 3) {
                        assert!(
                            is_stopping.load(SeqCst) && error.to_string().contains("has ended")
                        );
                    }
                    group.detach();
                }
            });
            std::thread::sleep(Duration::from_millis(1));
            is_stopping.store(true, SeqCst);
            runtime.shutdown(LONG).unwrap();
        });
        assert_eq!(drops.count(), started);
    }
}
