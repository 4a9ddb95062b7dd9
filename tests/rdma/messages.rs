//! `send` and `recv`, and their flow control.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::CancelToken;
use rmi::rdma::{ErrorKind, Outcome};
use rmi::sync::queue::select;

use crate::rig::*;

const TAG: u16 = 100;

#[test]
fn messages_of_every_size_up_to_the_limit_arrive_whole() {
    setup().run_pair(|_, peer, _| {
        // Around the inline size, and around one packet and two.
        for len in [
            0,
            1,
            163,
            164,
            165,
            8163,
            8164,
            8165,
            16_328,
            16_329,
            1 << 20,
        ] {
            let message = pattern(len, len as u8);
            peer.send(MIRROR, &message).unwrap();
            assert!(*peer.recv(MIRROR).unwrap() == message, "{len}");
            assert!(*peer.call(ECHO, &message).unwrap() == message, "{len}");
        }
        let error = peer
            .send(MIRROR, &pattern(peer.max_message() + 1, 0))
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.outcome()),
            (ErrorKind::InvalidInput, Outcome::NotSent)
        );
        assert_mentions(error, &["1048577", "max_message is 1048576"]);
    });
}

#[test]
fn one_threads_messages_stay_in_order_over_two_ports_from_any_kind_of_thread() {
    Setup {
        ports: 2,
        window: 2048,
        ..setup()
    }
    .run_pair(|_, peer, _| {
        eventually(|| peer.links().len() == 4);
        let sender = peer.clone();
        let send_all =
            move || (0..100u32).for_each(|index| sender.send(TAG, &index.to_le_bytes()).unwrap());
        for on_os_thread in [false, true] {
            let taken = Order::Take {
                tag: TAG,
                count: 100,
            }
            .start(peer);
            if on_os_thread {
                blocking(send_all.clone())
            } else {
                send_all()
            }
            assert_eq!(
                *taken.wait().unwrap(),
                *Vec::from_iter((0..100u32).flat_map(u32::to_le_bytes))
            );
        }
    });
}

#[test]
fn a_recv_gets_its_tags_messages_whichever_reactor_they_arrive_on() {
    setup().run_pair(|_, peer, _| {
        Order::Give {
            tag: TAG + 1,
            threads: 1,
            len: 9,
        }
        .give(peer);
        Order::Give {
            tag: TAG,
            threads: 8,
            len: 1,
        }
        .give(peer);
        let mut senders = Vec::from_iter((0..8).map(|_| peer.recv(TAG).unwrap()[0]));
        senders.sort_unstable();
        assert_eq!(senders, Vec::from_iter(0..8));
        assert_eq!(
            failure(peer.timeout(Duration::ZERO).recv(TAG)).0,
            ErrorKind::TimedOut
        );
        let waiting = peer.clone();
        assert_eq!(blocking(move || waiting.recv(TAG + 1)).unwrap().len(), 9);
    });
}

#[test]
fn an_inbox_takes_over_a_tag_for_all_peers_and_can_be_selected_on() {
    setup().run(|node| {
        let remote = Setup {
            nodes: 2,
            ..setup()
        }
        .remote();
        let peers = [0, 1].map(|index| node.connect(&remote.addresses[index]).unwrap());
        Order::Give {
            tag: TAG,
            threads: 1,
            len: 1,
        }
        .give(&peers[0]);
        let inbox = node.inbox(TAG);
        assert_eq!(*inbox.recv().unwrap().peer(), peers[0]);
        assert_mentions(peers[0].recv(TAG).unwrap_err(), &["inbox"]);
        assert_eq!(failure(inbox.recv_timeout(SHORT)).0, ErrorKind::TimedOut);

        drop(
            Order::Give {
                tag: TAG,
                threads: 1,
                len: 2,
            }
            .start(&peers[1]),
        );
        let other = node.inbox(TAG + 1);
        let message = select! {
            recv(other) -> message => panic!("{message:?}"),
            recv(inbox) -> message => message.unwrap(),
        };
        assert_eq!(
            (message.peer(), message.tag(), message.len()),
            (&peers[1], TAG, 2)
        );
    });
}

#[test]
fn a_full_window_parks_its_senders_and_starves_no_other_tag_or_reply() {
    Setup {
        window: 4096,
        ..setup()
    }
    .run_pair(|_, peer, _| {
        let message = pattern(1024 - 256, 0);
        (0..4).for_each(|_| peer.send(TAG, &message).unwrap());
        assert_eq!(
            failure(peer.timeout(SHORT).send(TAG, b"late")),
            (ErrorKind::TimedOut, Outcome::NotSent)
        );
        assert_eq!(
            failure(peer.no_wait().send(TAG, b"full")),
            (ErrorKind::Busy, Outcome::NotSent)
        );
        let token = CancelToken::new();
        rmi::scope(|s| {
            let cancelled = s.spawn_on(0, || {
                token.run(|| [peer.send(TAG, b"gone"), peer.recv(TAG).map(drop)])
            });
            let parked = s.spawn_on(0, || peer.send(TAG, b"last"));
            peer.send(MIRROR, b"past").unwrap();
            assert_eq!(*peer.recv(MIRROR).unwrap(), *b"past");
            assert_eq!(*peer.no_wait().call(ECHO, b"past").unwrap(), *b"past");
            token.cancel();
            assert_eq!(
                cancelled.join().unwrap().map(failure),
                [(ErrorKind::Cancelled, Outcome::NotSent); 2]
            );
            assert!(!parked.is_finished());
            assert_eq!(
                Order::Take { tag: TAG, count: 5 }.give(peer)[16..],
                *b"last"
            );
        });
    });
}

#[test]
fn a_long_message_does_not_hold_up_a_short_one() {
    Setup {
        max_message: 4 << 20,
        ..setup()
    }
    .run_pair(|_, peer, remote| {
        remote.freeze();
        rmi::scope(|s| {
            let long = s.spawn_on(0, || peer.send(TAG, &vec![0; 4 << 20]).unwrap());
            crate::support::settle();
            let short = peer.start_call(ECHO, b"short");
            remote.thaw();
            short.wait().unwrap();
            assert!(!long.is_finished());
        });
    });
}

fn receiver_not_ready_errors() -> u64 {
    let read = |device| {
        std::fs::read_to_string(format!(
            "/sys/class/infiniband/{device}/ports/1/hw_counters/send_rnr_err"
        ))
    };
    let devices = ["rxe_a0", "rxe_b0"].into_iter().filter(|_| is_verbs());
    devices
        .map(|device| read(device).unwrap().trim().parse::<u64>().unwrap())
        .sum()
}

#[test]
fn with_16_slots_512_senders_wait_for_a_paused_receiver_and_then_both_sides_send() {
    const WINDOW: usize = 32 << 10;
    const LEN: usize = 1024 - 256;
    Setup {
        slots: Some(16),
        window: WINDOW,
        ..setup()
    }
    .run_pair(|_, peer, _| {
        let (sent, errors) = (AtomicUsize::new(0), receiver_not_ready_errors());
        let send = || {
            (
                peer.send(TAG, &pattern(LEN, 0)).unwrap(),
                sent.fetch_add(1, SeqCst),
            )
        };
        rmi::scope(|s| {
            (0..512).for_each(|index| drop(s.spawn_on(index % 2, send)));
            let windows_full = 2 * WINDOW / 1024;
            eventually(|| sent.load(SeqCst) >= windows_full);
            rmi::sleep(Duration::from_secs(1));
            assert_eq!(sent.load(SeqCst), windows_full);

            let taken = Order::Take {
                tag: TAG,
                count: 512,
            }
            .start(peer);
            let given = Order::Give {
                tag: TAG,
                threads: 512,
                len: LEN,
            }
            .start(peer);
            (0..512).for_each(|_| assert_eq!(peer.recv(TAG).unwrap().len(), LEN));
            assert_eq!(taken.wait().unwrap().len(), 4 * 512);
            given.wait().unwrap();
        });
        assert_eq!(receiver_not_ready_errors(), errors);
    });
}

#[test]
fn a_reactor_with_idle_links_sleeps_and_a_message_wakes_it() {
    setup().run_pair(|_, peer, _| {
        let stat = std::fs::canonicalize("/proc/thread-self/stat").unwrap();
        let peer = peer.clone();
        let watcher = rmi::spawn_blocking({
            let peer = peer.clone();
            move || {
                rmi_testkit::eventually(|| {
                    std::fs::read_to_string(&stat).unwrap().contains(") S ")
                });
                peer.send(MIRROR, b"wake").unwrap();
            }
        });
        assert_eq!(*peer.recv(MIRROR).unwrap(), *b"wake");
        watcher.join().unwrap();
    });
}

#[test]
fn links_that_break_under_traffic_lose_no_receive_slot() {
    Setup {
        slots: Some(16),
        reactors: 1,
        ..setup()
    }
    .run_pair(|node, peer, remote| {
        let (errors, long) = (receiver_not_ready_errors(), pattern(1 << 20, 0));
        for _ in 0..20 {
            rmi::scope(|s| {
                s.spawn(|| while peer.call(ECHO, &long[..100_000]).is_ok() {});
                rmi::sleep(3 * SHORT);
                peer.disconnect();
            });
            eventually(|| node.connect(&remote.addresses[0]).is_ok());
        }
        assert!(*peer.call(ECHO, &long).unwrap() == long);
        assert_eq!(receiver_not_ready_errors(), errors);
    });
}
