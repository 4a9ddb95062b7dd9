//! loom explores the real primitives, between a reactor's thread and OS threads. A lost wake shows
//! as a deadlock. `scripts/test` runs these.

use std::sync::Arc;
use std::time::Duration;

use loom::sync::atomic::AtomicUsize;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread;
use rmi_runtime::raw::waiting::deadline_after;
use rmi_runtime::raw::waiting::model::{explore, on_reactor};

use crate::queue::{self, select};
use crate::rwlock::{READ, UPGRADABLE, WRITE};
use crate::{IVar, RawMutex, RawRwLock, Semaphore, spsc};

/// Under loom, every timeout races with everything.
const TIMEOUT: Duration = Duration::from_secs(3600);

#[test]
fn an_ivar_wakes_its_reader_whether_or_not_that_timed_out_before() {
    check(4, || {
        let cell = Arc::new(IVar::new());
        let writer = Arc::clone(&cell);
        let writing = thread::spawn(move || writer.write(Box::new(7)));
        on_reactor(move || {
            assert!(cell.read_timeout(TIMEOUT).is_none_or(|n| **n == 7));
            assert_eq!(**cell.read(), 7);
        });
        assert_eq!(writing.join().unwrap(), Ok(()));
    });
}

#[test]
fn of_two_writes_to_an_ivar_one_wins() {
    check(4, || {
        let cell = Arc::new(IVar::new());
        let write = |n: u32| {
            let cell = Arc::clone(&cell);
            move || (cell.write(n).is_ok(), *cell.read())
        };
        let other = thread::spawn(write(1));
        let ((has_won, seen), other) = (write(2)(), other.join().unwrap());
        assert_eq!((seen == 2, other), (has_won, (!has_won, seen)));
    });
}

macro_rules! queue_tests {
    ($kind:ident, $bounded:path, $capacities:expr) => {
        #[allow(unused_mut)]
        mod $kind {
            use super::*;

            #[test]
            fn messages_and_the_disconnection_arrive_in_order() {
                for capacity in $capacities {
                    check(3, move || {
                        let (mut sender, receiver) = $bounded(capacity);
                        let sending =
                            thread::spawn(move || (0..2).try_for_each(|n| sender.send(n)));
                        assert!(on_reactor(move || receiver.into_iter().eq(0..2)));
                        assert_eq!(sending.join().unwrap(), Ok(()));
                    });
                }
            }

            #[test]
            fn messages_go_round_a_queue_of_two_in_order() {
                check(1, || {
                    let (mut sender, receiver) = $bounded(2);
                    let sending = thread::spawn(move || (0..5).try_for_each(|n| sender.send(n)));
                    assert!(on_reactor(move || receiver.into_iter().eq(0..5)));
                    assert_eq!(sending.join().unwrap(), Ok(()));
                });
            }

            /// At capacity 1, five messages go round an `spsc` ring and its spare slots.
            #[test]
            fn a_send_that_races_with_the_receivers_drop_keeps_its_message_whole() {
                for (taken, preemptions) in [(0, 2), (1, 2), (4, 1)] {
                    check(preemptions, move || {
                        let (mut sender, receiver) = $bounded(1);
                        let messages = Vec::from_iter((0..taken + 3).map(Arc::new));
                        let copies = messages.clone();
                        let sending = thread::spawn(move || {
                            let mut outcomes = copies.into_iter().map(|it| sender.send(it));
                            outcomes.find_map(Result::err).map(|unsent| *unsent.0)
                        });
                        let take =
                            move || receiver.into_iter().take(taken).map(|n| *n).eq(0..taken);
                        assert!(on_reactor(take));
                        let unsent = sending.join().unwrap().unwrap();
                        assert!((taken..=taken + 1).contains(&unsent));
                        assert!(messages.iter().all(|it| Arc::strong_count(it) == 1));
                    });
                }
            }

            #[test]
            fn a_message_that_races_with_timeouts_is_delivered_or_returned() {
                for capacity in $capacities {
                    check(2, move || {
                        let (mut sender, mut receiver) = $bounded(capacity);
                        let sending = thread::spawn(move || {
                            let sent = (0..2).filter(|&n| sender.send_timeout(n, TIMEOUT).is_ok());
                            sent.collect::<Vec<_>>()
                        });
                        let received: Vec<_> = on_reactor(move || {
                            let first = receiver.recv_timeout(TIMEOUT).ok();
                            first.into_iter().chain(receiver).collect()
                        });
                        assert_eq!(received, sending.join().unwrap());
                    });
                }
            }

            /// Both ends start on one reactor, which earns it the bias that skips the fences.
            #[test]
            fn an_end_that_leaves_its_reactor_loses_no_wake() {
                for does_sender_leave in [true, false] {
                    check(3, move || {
                        let (leaver, _sender) = on_reactor(move || {
                            let (mut sender, mut receiver) = $bounded(1);
                            assert!(receiver.recv_timeout(TIMEOUT).is_err());
                            sender.send(0).unwrap();
                            let send = move || (sender.send(1).unwrap(), sender).1;
                            let mut recv = move || assert!(receiver.iter().take(2).eq(0..2));
                            if does_sender_leave {
                                let leaver = thread::spawn(|| drop(send()));
                                recv();
                                (leaver, None)
                            } else {
                                // Dropping it now would wake the receiver, and hide a lost wake.
                                (thread::spawn(recv), Some(send()))
                            }
                        });
                        leaver.join().unwrap();
                    });
                }
            }

            #[test]
            fn a_parked_receiver_is_woken_by_the_send_alone() {
                check(4, || {
                    let (mut sender, mut receiver) = $bounded(1);
                    let sending = thread::spawn(move || (sender.send(7), sender));
                    assert_eq!(on_reactor(move || receiver.recv()), Ok(7));
                    assert_eq!(sending.join().unwrap().0, Ok(()));
                });
            }
        }
    };
}

queue_tests!(of_spsc, spsc::bounded, [1, 2]);
queue_tests!(of_mpmc, queue::bounded, [0, 1]);

#[test]
fn a_select_that_sends_meets_a_select_that_receives() {
    for capacity in [0, 1] {
        check(3, move || {
            let [(s0, r0), (s1, r1)] = [(); 2].map(|()| queue::bounded(capacity));
            let sending = thread::spawn(move || {
                select! {
                    send(s0, 7) -> sent => sent.unwrap(),
                    send(s1, 7) -> sent => sent.unwrap(),
                }
                (s0, s1)
            });
            let received = on_reactor(move || {
                select! {
                    recv(r1) -> message => message,
                    recv(r0) -> message => message,
                }
            });
            assert_eq!(received, Ok(7));
            sending.join().unwrap();
        });
    }
}

#[test]
fn a_select_never_takes_its_default_while_some_queue_has_a_message() {
    check(3, || {
        let [(s0, r0), (s1, r1)] = [(); 2].map(|()| queue::bounded(1));
        s1.send(()).unwrap();
        let rival = r1.clone();
        let moving = thread::spawn(move || (s0.send(()).is_ok(), rival.try_recv().is_ok(), s0));
        queue::select_biased! {
            recv(r0) -> _ => {}
            recv(r1) -> _ => {}
            default => unreachable!(),
        }
        assert!(moving.join().unwrap().0);
    });
}

#[test]
fn a_select_and_a_receiver_share_two_messages() {
    for capacity in [0, 1] {
        check(1, move || {
            let ((sender, receiver), (_idle, other)) =
                (queue::bounded(capacity), queue::bounded(1));
            let rival = receiver.clone();
            let receiving = thread::spawn(move || rival.recv());
            let selecting = thread::spawn(move || {
                select! {
                    recv(receiver) -> message => message,
                    recv(other) -> message => message,
                }
            });
            sender.send(1).unwrap();
            select! { send(sender, 2) -> sent => sent.unwrap() }
            let [a, b] = [receiving, selecting].map(|t| t.join().unwrap().unwrap());
            assert_eq!(a + b, 3);
        });
    }
}

/// Runs `attempt` as 0 on a reactor, and as 1 and 2 on OS threads. Each that says true has added
/// one to the count, without a read-modify-write.
fn count_under<L: Send + Sync + 'static>(lock: L, attempt: fn(&L, usize, &dyn Fn()) -> bool) {
    let shared = Arc::new((lock, AtomicUsize::new(0)));
    let [first, others @ ..] = [0, 1, 2].map(|who| {
        let shared = Arc::clone(&shared);
        move || {
            let add = || shared.1.store(shared.1.load(Relaxed) + 1, Relaxed);
            usize::from(attempt(&shared.0, who, &add))
        }
    });
    let others = others.map(thread::spawn);
    let added = on_reactor(first) + others.map(|t| t.join().unwrap()).iter().sum::<usize>();
    assert_eq!(shared.1.load(Relaxed), added);
}

#[test]
fn a_mutex_excludes_and_wakes_across_timeouts_and_hand_overs() {
    check(2, || {
        count_under(RawMutex::new(), |lock, who, add| {
            let is_locked = lock.acquire(deadline_after(TIMEOUT).filter(|_| who == 1));
            if is_locked {
                add();
                lock.release(who == 2);
            }
            is_locked
        });
    });
}

#[test]
fn a_mutex_is_handed_to_a_waiter_that_has_lost() {
    check(3, || {
        let lock = Arc::new((RawMutex::new(), AtomicUsize::new(0)));
        let add = |times: u32| {
            let lock = Arc::clone(&lock);
            move || {
                for _ in 0..times {
                    assert!(lock.0.acquire(None));
                    lock.1.store(lock.1.load(Relaxed) + 1, Relaxed);
                    lock.0.release(false);
                }
            }
        };
        let waiter = thread::spawn(add(1));
        add(3)();
        waiter.join().unwrap();
        assert_eq!(lock.1.load(Relaxed), 4);
    });
}

/// The first unlock earns the bias, and the later ones have no fence.
#[test]
fn a_biased_unlock_wakes_a_waiter_that_joins_meanwhile() {
    check(4, || {
        let lock = Arc::new((RawMutex::new(), AtomicUsize::new(0)));
        let add = move || {
            assert!(lock.0.acquire(None));
            let count = lock.1.load(Relaxed) + 1;
            lock.1.store(count, Relaxed);
            lock.0.release(false);
            count
        };
        let most = on_reactor(move || {
            add();
            let waiter = thread::spawn(add.clone());
            (add(), waiter)
        });
        assert_eq!(most.0.max(most.1.join().unwrap()), 3);
    });
}

#[test]
fn a_reader_writer_lock_excludes_and_wakes_across_a_timeout() {
    check(2, || {
        count_under(RawRwLock::new(), |lock, who, add| {
            let request = if who == 2 { READ } else { WRITE };
            let is_locked = lock.acquire(request, deadline_after(TIMEOUT).filter(|_| who == 1));
            if is_locked {
                add();
                lock.release(request, 0);
            }
            is_locked
        });
    });
}

#[test]
fn a_reader_passes_an_upgradable_one_that_waits_and_neither_is_left_behind() {
    check(2, || {
        let lock = Arc::new(RawRwLock::new());
        assert!(lock.acquire(UPGRADABLE, None));
        let [second, reader] = [UPGRADABLE, READ].map(|request| {
            let lock = Arc::clone(&lock);
            thread::spawn(move || {
                assert!(lock.acquire(request, None));
                lock.release(request, 0);
            })
        });
        reader.join().unwrap();
        lock.release(UPGRADABLE, 0);
        second.join().unwrap();
    });
}

#[test]
fn a_large_request_that_times_out_lets_those_behind_it_in() {
    check(2, || {
        count_under(Semaphore::new(1), |semaphore, who, add| match who {
            1 => semaphore.acquire_many_timeout(2, TIMEOUT).is_some(),
            _ => (semaphore.acquire(), add(), true).2,
        });
    });
}

fn check(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(300));
    explore(preemptions, test);
}
