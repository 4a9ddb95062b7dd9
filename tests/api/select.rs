use std::sync::Arc;
use std::time::Duration;

use rmi::CancelToken;
use rmi::sync::queue::{self, RecvError, Select, TryRecvError, select, select_biased};
use rmi::sync::{IVar, oneshot};

use crate::support::*;

#[test]
fn select_waits_for_each_kind_of_source() {
    run(2, || {
        for expected in 0..6 {
            let (sender, receiver) = queue::bounded(0);
            let (cell, token) = (Arc::new(IVar::new()), CancelToken::new());
            let ((writer, reader), (finish, finished)) = (oneshot(), oneshot());
            let thread = rmi::spawn(|| finished.read().unwrap_or(0));
            let (cell_too, token_too) = (cell.clone(), token.clone());
            let trigger = rmi::spawn_on(1, move || {
                let (mut writer, mut finish) = (Some(writer), Some(finish));
                rmi::sleep(Duration::from_millis(1));
                match expected {
                    0 => sender.send(0).unwrap(),
                    1 => cell_too.write(1).unwrap(),
                    2 => token_too.cancel(),
                    3 => writer.take().unwrap().write(3).unwrap(),
                    4 => finish.take().unwrap().write(4).unwrap(),
                    _ => {}
                }
                (sender, writer, finish)
            });
            let got = select! {
                recv(receiver) -> message => message.unwrap(),
                recv(cell) -> value => *value,
                recv(&token) -> () => 2,
                recv(reader) -> value => { value.unwrap() }
                recv(thread) -> _ => thread.join().unwrap(),
                recv(queue::never::<()>()) -> _ => unreachable!(),
                recv(queue::after(if expected == 5 { SHORT } else { LONG })) -> _ => 5
            };
            assert_eq!(got, expected);
            trigger.join().unwrap();
        }
    });
}

#[test]
fn a_message_is_evaluated_only_for_the_chosen_arm() {
    run(1, || {
        let ((full, _waiting), (open, receiver)) = (queue::bounded::<String>(0), queue::bounded(1));
        let text = String::from("moved once");
        select! {
            send(full, text) -> _ => unreachable!(),
            send(open, text) -> sent => sent.unwrap(),
        }
        assert_eq!(receiver.recv().unwrap(), "moved once");
    });
}

#[test]
fn default_arms_and_control_flow_work() {
    run(1, || {
        let (sender, receiver) = queue::unbounded::<u32>();
        assert!(select! { recv(receiver) -> _ => false, default => true });
        assert!(select! { default(SHORT) => { true } recv(receiver) -> _ => false, });
        (1..=4).for_each(|n| sender.send(n).unwrap());
        drop(sender);
        let mut sum = 0;
        loop {
            select! {
                recv(receiver) -> message => match message {
                    Ok(2) => continue,
                    Ok(n) => sum += n,
                    Err(RecvError) => break,
                },
            }
        }
        assert_eq!(sum, 8);
    });
}

#[test]
fn select_is_fair_unless_it_is_biased() {
    run(1, || {
        let ready = IVar::new();
        ready.write(()).unwrap();
        let (never, mut counts) = (queue::never::<()>(), [0; 3]);
        for _ in 0..3000 {
            select! {
                recv(ready) -> _ => counts[0] += 1,
                recv(ready) -> _ => counts[1] += 1,
                recv(never) -> _ => unreachable!(),
            }
            select_biased! {
                recv(ready) -> _ => counts[2] += 1,
                recv(ready) -> _ => unreachable!(),
            }
        }
        assert!(
            counts[0] > 1300 && counts[1] > 1300 && counts[2] == 3000,
            "{counts:?}"
        );
    });
}

#[test]
fn two_selects_meet_at_capacity_0_but_one_never_meets_itself() {
    run(2, || {
        let (sender, receiver) = queue::bounded(0);
        let either = |timeout| {
            select! {
                send(sender, 1) -> _ => Some(0),
                recv(receiver) -> message => message.ok(),
                default(timeout) => None,
            }
        };
        assert_eq!(either(SHORT), None);
        rmi::scope(|s| {
            let received = || (0..2000).map(|_| either(LONG).unwrap()).sum::<u32>();
            let other = s.spawn_on(1, received);
            assert_eq!(received() + other.join().unwrap(), 2000);
        });
    });
}

#[test]
fn only_an_os_threads_try_recv_waits_for_a_sender_in_a_select() {
    run(1, || {
        let (sender, receiver) = queue::bounded(0);
        rmi::spawn(move || select! { send(sender, 1) -> sent => sent.unwrap() });
        settle();
        assert_eq!(receiver.try_recv(), Err(TryRecvError::Empty));
        assert_eq!(
            rmi::spawn_blocking(move || receiver.try_recv())
                .join()
                .unwrap(),
            Ok(1)
        );
    });
}

#[test]
fn an_abandoned_operation_loses_no_message_and_no_slot() {
    run(1, || {
        for capacity in [0, 1] {
            let (sender, receiver) = queue::bounded(capacity);
            rmi::scope(|s| {
                s.spawn(|| sender.send(1).unwrap());
                let mut receive = Select::new();
                receive.recv(&receiver);
                drop(receive.select());
                assert_eq!(receiver.recv(), Ok(1));

                let received = s.spawn(|| receiver.recv());
                panic_of(|| select! { send(sender, [2][capacity + 1]) -> _ => () });
                sender.send(3).unwrap();
                assert_eq!(received.join().unwrap(), Ok(3));
            });
        }
    });
}

#[test]
fn a_watcher_does_not_use_up_a_receivers_wake() {
    run(1, || {
        for capacity in [0, 1] {
            let (sender, receiver) = queue::bounded(capacity);
            rmi::scope(|s| {
                let watcher = s.spawn(|| {
                    let mut select = Select::new();
                    select.recv(&receiver);
                    select.ready()
                });
                settle();
                let received = s.spawn(|| receiver.recv());
                settle();
                sender.send(1).unwrap();
                assert_eq!(received.join().unwrap(), Ok(1));
                s.spawn(|| select! { send(sender, 2) -> sent => sent.unwrap() });
                assert_eq!((watcher.join().unwrap(), receiver.recv()), (0, Ok(2)));
            });
        }
    });
}

#[test]
fn a_long_list_keeps_its_indexes_as_it_shrinks() {
    run(2, || {
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..40).map(|_| queue::bounded(0)).unzip();
        rmi::spawn_on(1, move || {
            for (n, sender) in senders.into_iter().enumerate().rev() {
                sender.send(n).unwrap();
            }
        });
        let mut select = Select::new();
        for receiver in &receivers {
            select.recv(receiver);
        }
        for expected in (0..40).rev() {
            let operation = select.select();
            assert_eq!(operation.index(), expected);
            assert_eq!(operation.recv(&receivers[expected]), Ok(expected));
            select.remove(expected);
        }
        assert!(select.try_select().is_err() && select.ready_timeout(SHORT).is_err());
        assert_mentions(panic_of(|| select.select()), &["no operation"]);
    });
}

#[test]
fn an_abandoned_timer_or_last_message_is_left_to_others() {
    run(1, || {
        let (timer, mut select) = (queue::after(SHORT), Select::new());
        select.recv(&timer);
        drop(select.select());
        assert!(timer.try_recv().is_ok());

        let ((sender, receiver), mut select) = (queue::bounded(1), Select::new());
        sender.send(1).unwrap();
        drop(sender);
        select.recv(&receiver);
        let reserved = select.select();
        rmi::scope(|s| {
            let workers = [(); 2].map(|()| s.spawn(|| receiver.iter().sum::<u32>()));
            settle();
            drop(reserved);
            assert_eq!(workers.map(|worker| worker.join().unwrap()), [1, 0]);
        });
    });
}

#[test]
fn a_source_is_the_same_behind_any_pointer() {
    run(1, || {
        let (sender, receiver) = queue::bounded(1);
        let shared = Arc::new(receiver);
        let (borrowed, mut select) = (&*shared, Select::new());
        select.recv(&shared);
        sender.send(1).unwrap();
        assert_eq!(select.select().recv(&borrowed), Ok(1));
    });
}

#[test]
fn a_ticket_for_a_cell_is_refused_by_the_queue_inside_it() {
    let _limit = time_limit();
    let (sender, receiver) = queue::unbounded::<u8>();
    sender.send(1).unwrap();
    let cell = IVar::new();
    cell.write(receiver).unwrap();
    let mut select = Select::new();
    select.recv(&cell);
    let refusal = panic_of(|| select.select().recv(cell.read()));
    assert_mentions(refusal, &["not the operation that was selected"]);
    assert_eq!(cell.read().try_recv(), Ok(1));
}
