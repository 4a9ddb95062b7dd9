use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rmi::sync::queue::{self, RecvError, RecvTimeoutError, SendError, TryRecvError, TrySendError};
use rmi::sync::spsc;

use crate::support::*;

/// The tests that hold for both kinds of queue.
macro_rules! for_both {
    ($kind:ident, $bounded:path) => {
        #[allow(unused_mut, reason = "only spsc ends need it")]
        mod $kind {
            use super::*;

            #[test]
            fn messages_keep_their_order_wherever_the_ends_are() {
                run(2, || {
                    for capacity in [0, 1, 2, 3, 6, 14, 15, 64, 1000] {
                        for place in 0..3 {
                            let (mut sender, receiver) = $bounded(capacity);
                            let send = move || (0..3000).try_for_each(|n| sender.send(n));
                            let sending = match place {
                                2 => rmi::spawn_blocking(send),
                                reactor => rmi::spawn_on(reactor, send),
                            };
                            assert!(receiver.into_iter().eq(0..3000));
                            assert_eq!(sending.join().unwrap(), Ok(()));
                        }
                    }
                });
            }

            #[test]
            fn an_end_may_move_after_a_long_stay_beside_the_other() {
                const STAY: u32 = 20_000;
                run(2, || {
                    for _ in 0..10 {
                        let (mut sender, mut receiver) = $bounded(4);
                        rmi::spawn_on(0, move || {
                            (0..3 * STAY / 2).try_for_each(|n| sender.send(n))
                        });
                        assert!(receiver.iter().take(STAY as usize).eq(0..STAY));
                        let rest = move || receiver.iter().take(100).eq(STAY..STAY + 100);
                        assert!(rmi::spawn_on(1, rest).join().unwrap());
                    }
                });
            }

            #[test]
            fn dropping_an_end_wakes_the_other_and_returns_its_message() {
                run(1, || {
                    for capacity in [0, 1] {
                        let (mut sender, receiver) = $bounded(capacity);
                        (0..capacity).for_each(|_| sender.send(1).unwrap());
                        rmi::spawn(move || drop(receiver));
                        assert_eq!(sender.send(2), Err(SendError(2)));

                        let (sender, mut receiver) = $bounded(capacity);
                        rmi::spawn(move || drop(sender));
                        assert_eq!(receiver.recv(), Err::<u8, _>(RecvError));
                    }
                });
            }

            #[test]
            fn a_parked_send_is_not_counted_and_ends_only_when_there_is_room() {
                run(1, || {
                    for capacity in [1, 2, 6, 8, 14, 15, 16] {
                        let (mut sender, mut receiver) = $bounded(capacity);
                        let sent = &AtomicUsize::new(0);
                        let send = move || {
                            (0..).find(|&n| {
                                sent.store(n, Relaxed);
                                sender.send(n).is_err()
                            })
                        };
                        rmi::scope(|s| {
                            let sending = s.spawn(send);
                            for n in 0..40 {
                                settle();
                                assert_eq!(sent.load(Relaxed), n + capacity);
                                assert_eq!(receiver.len(), capacity);
                                assert_eq!(receiver.try_recv(), Ok(n));
                            }
                            settle();
                            drop(receiver);
                            assert_eq!(sending.join().unwrap(), Some(40 + capacity));
                        });
                    }
                });
            }

            #[test]
            fn the_message_of_a_parked_send_outlives_the_receiver() {
                run(1, || {
                    let (drops, (mut sender, receiver)) = (Drops::default(), $bounded(1));
                    sender.send(drops.value()).unwrap();
                    rmi::spawn(move || drop(receiver));
                    let unsent = sender.send(drops.value()).unwrap_err();
                    assert_eq!((drops.count(), sender.len()), (1, 0));
                    drop(sender);
                    assert_eq!(drops.count(), 1);
                    drop(unsent);
                    assert_eq!(drops.count(), 2);
                });
            }

            #[test]
            fn a_timed_wait_ends_no_earlier_than_asked_and_leaves_no_trace() {
                let test = || {
                    let (mut sender, mut receiver) = $bounded(0);
                    let started = Instant::now();
                    assert_eq!(sender.send_timeout(1, SHORT).unwrap_err().into_inner(), 1);
                    assert_eq!(receiver.recv_timeout(SHORT), Err(RecvTimeoutError::Timeout));
                    assert_eq!(sender.try_send(2), Err(TrySendError::Full(2)));
                    let (mut sender, mut receiver) = $bounded(1);
                    assert!(receiver.recv_deadline(started + 3 * SHORT).is_err());
                    sender.send_timeout(3, Duration::MAX).unwrap();
                    assert!(sender.send_timeout(4, SHORT).unwrap_err().is_timeout());
                    assert!(started.elapsed() >= 4 * SHORT);
                    assert!(receiver.try_iter().eq([3]));
                };
                run(1, test);
                let _limit = time_limit();
                test();
            }

            #[test]
            fn unread_messages_are_dropped_with_the_receiver() {
                run(1, || {
                    let (drops, (mut sender, receiver)) = (Drops::default(), $bounded(8));
                    (0..5).for_each(|_| sender.send(drops.value()).unwrap());
                    drop(receiver);
                    assert_eq!(drops.count(), 5);
                    assert!(sender.send(drops.value()).is_err());
                });
            }
        }
    };
}

for_both!(of_spsc, spsc::bounded);
for_both!(of_mpmc, queue::bounded);

#[test]
fn a_parked_spsc_receiver_takes_one_message_beyond_the_capacity() {
    run(1, || {
        let (mut sender, mut receiver) = spsc::bounded(1);
        let receiving = rmi::spawn(move || (receiver.recv(), receiver));
        settle();
        assert_eq!((sender.try_send(1), sender.len()), (Ok(()), 0));
        assert_eq!((sender.try_send(2), sender.len()), (Ok(()), 1));
        assert_eq!(sender.try_send(3), Err(TrySendError::Full(3)));
        let (first, mut receiver) = receiving.join().unwrap();
        assert_eq!(first, Ok(1));
        assert!(receiver.try_iter().eq([2]));
    });
}

#[test]
fn try_forms_meet_a_waiting_partner_at_capacity_0() {
    run(1, || {
        let (sender, receiver) = queue::bounded(0);
        rmi::scope(|s| {
            let received = s.spawn(|| receiver.recv());
            settle();
            assert_eq!(
                (sender.try_send(1), sender.try_send(2)),
                (Ok(()), Err(TrySendError::Full(2)))
            );
            assert_eq!(received.join().unwrap(), Ok(1));
            s.spawn(|| sender.send(3).unwrap());
            settle();
            assert_eq!(
                (receiver.try_recv(), receiver.try_recv()),
                (Ok(3), Err(TryRecvError::Empty))
            );
        });
    });
}

#[test]
fn a_message_may_hold_an_end_of_its_own_queue() {
    struct Loop(
        #[allow(dead_code)] queue::Sender<Loop>,
        #[allow(dead_code)] Counted,
    );
    run(1, || {
        let (drops, (sender, receiver)) = (Drops::default(), queue::unbounded());
        sender.send(Loop(sender.clone(), drops.value())).unwrap();
        drop(receiver);
        assert_eq!(drops.count(), 1);
    });
}

#[test]
fn unread_messages_that_panic_as_they_are_dropped_do_not_abort() {
    run(1, || {
        let (sender, receiver) = queue::bounded(2);
        (0..2).for_each(|_| sender.send(OnDrop(|| panic!("unread"))).unwrap());
        assert_mentions(panic_of(|| drop(receiver)), &["unread"]);
    });
}

#[test]
fn a_full_queue_that_another_core_has_drained_still_times_out_and_disconnects() {
    run(2, || {
        let (sender, receiver) = queue::bounded(16);
        let draining = rmi::spawn_on(1, move || {
            assert!(receiver.iter().take(20_000).eq(0..20_000));
            receiver
        });
        (0..20_016).for_each(|n| sender.send(n).unwrap());
        let receiver = draining.join().unwrap();
        assert!(sender.send_timeout(0, SHORT).unwrap_err().is_timeout());
        rmi::spawn_on(1, move || drop(receiver));
        assert_eq!(sender.send(7), Err(SendError(7)));
    });
}

#[test]
fn clones_share_their_queue() {
    let _limit = time_limit();
    let ((sender, receiver), (other, _)) = (queue::unbounded::<()>(), queue::unbounded());
    assert!(sender.same_channel(&sender.clone()) && !sender.same_channel(&other));
    assert!(receiver.same_channel(&receiver.clone()) && !receiver.same_channel(&queue::never()));
    assert_eq!((sender.capacity(), receiver.is_full()), (None, false));
}

#[test]
fn after_fires_once_and_tick_does_not_pile_up() {
    run(1, || {
        let started = Instant::now();
        let (once, ticks) = (queue::after(SHORT), queue::tick(SHORT));
        assert!(once.recv().unwrap() >= started + SHORT);
        assert_eq!(once.recv_timeout(5 * SHORT), Err(RecvTimeoutError::Timeout));
        let (late, taken_at) = (Instant::now(), ticks.recv().unwrap());
        assert!(taken_at < late && ticks.recv().unwrap() >= late + SHORT);
        assert!(queue::after(Duration::MAX).try_recv().is_err());
        assert_eq!(queue::at(started).try_recv(), Ok(started));
    });
}
