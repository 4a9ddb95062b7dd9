//! Races that need real cores: every way to send against every way to receive.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::sync::queue::{self, Receiver, Sender, select};

use crate::support::*;

const MESSAGES: usize = 1500;
const STYLES: usize = 4;

fn send(style: usize, queues: &[Sender<(usize, usize)>; 2], message: (usize, usize)) {
    let (queue, brief) = (
        &queues[style % 2],
        Duration::from_micros(message.1 as u64 % 40),
    );
    match style {
        0 => queue.send(message).unwrap(),
        1 => while queue.send_timeout(message, brief).is_err() {},
        2 => select! {
            send(queues[0], message) -> sent => sent.unwrap(),
            send(queues[1], message) -> sent => sent.unwrap(),
        },
        _ => {
            if queue.try_send(message).is_err() {
                queue.send(message).unwrap();
            }
        }
    }
}

/// `Err` once the queue is disconnected.
fn receive<T>(style: usize, queues: &[Receiver<T>; 2], brief: Duration) -> Result<Option<T>, ()> {
    match style {
        0 | 1 => queues[style].recv().map(Some).map_err(drop),
        2 => select! {
            recv(queues[0]) -> message => message.map(Some).map_err(drop),
            recv(queues[1]) -> message => message.map(Some).map_err(drop),
            default(brief) => Ok(None),
        },
        _ => match queues[1].recv_timeout(brief) {
            Err(error) if error.is_disconnected() => Err(()),
            received => Ok(received.ok()),
        },
    }
}

fn every_message_arrives_once(capacity: Option<usize>) {
    let make = || capacity.map_or_else(queue::unbounded, queue::bounded);
    let [(s0, r0), (s1, r1)] = [make(), make()];
    let (senders, receivers) = ([s0, s1], [r0, r1]);
    let arrivals: Vec<AtomicUsize> = (0..3 * STYLES * MESSAGES).map(|_| 0.into()).collect();
    let runtime = builder(2).build().unwrap();
    std::thread::scope(|os| {
        runtime.handle().scope(|s| {
            for id in 0..3 * STYLES {
                let (senders, receivers, arrivals) = (senders.clone(), &receivers, &arrivals);
                let style = id % STYLES;
                let produce = move || (0..MESSAGES).for_each(|n| send(style, &senders, (id, n)));
                let consume = move || {
                    for round in 0.. {
                        match receive(style, receivers, Duration::from_micros(round % 200)) {
                            Ok(Some((from, n))) => {
                                arrivals[from * MESSAGES + n].fetch_add(1, SeqCst)
                            }
                            Ok(None) => continue,
                            Err(()) => break,
                        };
                    }
                };
                match id / STYLES {
                    2 => drop((os.spawn(produce), os.spawn(consume))),
                    reactor => drop((s.spawn_on(reactor, produce), s.spawn_on(reactor, consume))),
                }
            }
            drop(senders);
        });
    });
    assert!(arrivals.iter().all(|count| count.load(SeqCst) == 1));
}

#[test]
fn every_message_arrives_once_at_any_capacity() {
    let _limit = time_limit();
    for capacity in [Some(0), Some(1), Some(16), None] {
        every_message_arrives_once(capacity);
    }
}

#[test]
fn queues_work_where_membarrier_is_forbidden() {
    rmi_testkit::alone(|| {
        rmi_testkit::kernel::without(libc::SYS_membarrier);
        every_message_arrives_once(Some(4));
    });
}

#[test]
fn a_queue_that_one_reactor_hammers_survives_visits_from_an_os_thread() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    for _ in 0..200 {
        let (sender, receiver) = queue::unbounded();
        let (visitor, (warm, is_warm)) = (sender.clone(), queue::bounded(1));
        let owner = runtime.spawn(move || {
            let (mut visits, mut rounds) = (0, 0);
            while visits < 3 {
                sender.send(0).unwrap();
                visits += receiver.try_iter().sum::<u32>();
                rounds += 1;
                if rounds % 2000 == 0 {
                    let _ = warm.try_send(());
                }
            }
            visits
        });
        is_warm
            .iter()
            .take(3)
            .for_each(|()| visitor.send(1).unwrap());
        assert_eq!(owner.join().unwrap(), 3);
    }
}
