//! No message is lost in silence, and one failure stays one failure.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::io::IoBuf;
use rmi::rdma::{Access, Error, ErrorKind, Event, Message, Outcome};

use crate::rig::*;

const TAG: u16 = 100;

fn number(message: Result<Message, Error>) -> u32 {
    u32::from_le_bytes(message.unwrap()[..4].try_into().unwrap())
}

#[test]
fn a_stream_and_a_call_come_through_a_reactor_that_is_held_past_the_timeout() {
    impatient().run_pair(|node, peer, _| {
        let (events, is_over) = (node.events(), AtomicBool::new(false));
        rmi::scope(|s| {
            let stream = s.spawn_on(1, || {
                let (mut count, called) = (0u32, peer.start_call(HOLD, b"across"));
                Order::HoldReactor(1).give(peer);
                while !is_over.load(SeqCst) {
                    peer.send(TAG, &count.to_le_bytes()).unwrap();
                    count += 1;
                    rmi::sleep(SHORT);
                }
                peer.flush(TAG).unwrap();
                (count, called)
            });
            eventually(|| peer.links().len() == 1);
            Order::FreeReactor.give(peer);
            eventually(|| peer.links().len() == 2);
            is_over.store(true, SeqCst);
            let (count, called) = stream.join().unwrap();
            let taken = Order::Take {
                tag: TAG,
                count: count as usize,
            }
            .give(peer);
            assert_eq!(taken, Vec::from_iter((0..count).flat_map(u32::to_le_bytes)));
            Order::Release.give(peer);
            assert_eq!(*called.wait().unwrap(), *b"across");
        });
        assert_eq!(Order::CountHeld.give(peer), [1]);
        assert_eq!(Vec::from_iter(events.try_iter()), [Event::Up(peer.clone())]);
    });
}

#[test]
fn both_sides_meet_a_gap_once_at_its_place_although_the_peer_is_up_again() {
    setup().run(|node| {
        let sender = setup().builder('b').build(&rmi::Handle::current()).unwrap();
        let (to, inbox) = (
            sender.connect(node.local_addrs()[0]).unwrap(),
            node.inbox(TAG + 1),
        );
        eventually(|| node.peers().len() == 1);
        let from = node.peers().remove(0);
        let send = |tag, number: u32| to.send(tag, &number.to_le_bytes());
        let bounce = || {
            let events = sender.events();
            from.disconnect();
            assert!(matches!(events.iter().nth(1), Some(Event::Down(_))));
            to.wait_until_up(LONG)
                .and(from.wait_until_up(LONG))
                .unwrap();
        };
        send(TAG, 1)
            .and(send(TAG + 1, 1))
            .and(to.flush(TAG))
            .unwrap();
        assert_eq!(number(inbox.recv()), 1);
        send(TAG + 1, 2).and(to.flush(TAG + 1)).unwrap();
        bounce();

        for tag in [TAG, TAG + 1] {
            let error = send(tag, 3).unwrap_err();
            assert_eq!(
                (error.kind(), error.outcome(), error.is_gap()),
                (ErrorKind::PeerDown, Outcome::NotSent, true)
            );
            assert_mentions(error, &["may have been lost"]);
            send(tag, 3).unwrap();
        }
        send(TAG + 2, 3).unwrap();
        assert_eq!((number(from.recv(TAG)), number(inbox.recv())), (1, 2));
        for error in [from.recv(TAG), inbox.recv()].map(Result::unwrap_err) {
            assert_eq!(
                (error.kind(), error.is_gap(), error.peer()),
                (ErrorKind::PeerDown, true, Some(&from))
            );
        }
        assert_eq!(
            [from.recv(TAG), inbox.recv(), from.recv(TAG + 2)].map(number),
            [3; 3]
        );

        // The last message of a stream has no send after it.
        send(TAG + 3, 4).unwrap();
        bounce();
        to.flush(TAG + 4).unwrap();
        assert!(to.flush(TAG + 3).unwrap_err().is_gap());
        to.flush(TAG + 3).unwrap();
    });
}

#[test]
fn an_inbox_tells_of_a_sender_that_was_killed_and_not_of_one_that_said_goodbye() {
    impatient().run_pair(|node, peer, remote| {
        let (inbox, events) = (node.inbox(TAG), node.events());
        let visitor = impatient().node();
        visitor
            .connect(node.local_addrs()[0])
            .unwrap()
            .send(TAG, &7u32.to_le_bytes())
            .unwrap();
        drop(visitor);
        events.iter().find(|event| matches!(event, Event::Down(_)));
        assert_eq!(number(inbox.recv()), 7);
        assert!(inbox.try_recv().unwrap().is_none());

        Order::Give {
            tag: TAG,
            threads: 1,
            len: 4,
        }
        .give(peer);
        inbox.recv().unwrap();
        remote.kill();
        assert_eq!(inbox.recv().unwrap_err().peer(), Some(peer));
        assert!(inbox.try_recv().unwrap().is_none());
    });
}

#[test]
fn a_transfer_past_its_deadline_fails_alone_even_on_the_only_link() {
    Setup {
        reactors: 1,
        ..setup()
    }
    .run_pair(|node, peer, remote| {
        let (events, memory) = (node.events(), exposed_by(peer, 8192, Access::ReadWrite));
        let held = peer.start_call(HOLD, b"held");
        eventually(|| Order::CountHeld.give(peer) == [1]);
        let silence = remote.silence();
        rmi::scope(|s| {
            let sends =
                s.spawn(|| (0..50u32).for_each(|it| peer.send(TAG, &it.to_le_bytes()).unwrap()));
            let called = s.spawn(|| peer.call(ECHO, b"through"));
            let written = s.spawn(|| peer.write(&memory, 4096, &IoBuf::new(4096)));
            let read = s.spawn(|| {
                let mut buffer = IoBuf::new(4096);
                peer.read(&memory, 0, &mut buffer).map(|()| buffer)
            });
            let late = peer
                .timeout(30 * SHORT)
                .read(&memory, 0, &mut IoBuf::new(8192));
            assert_eq!(failure(late), (ErrorKind::TimedOut, Outcome::Unknown));
            drop(silence);
            sends.join().unwrap();
            written.join().unwrap().unwrap();
            assert_eq!(*called.join().unwrap().unwrap(), *b"through");
            assert!(*read.join().unwrap().unwrap() == *pattern(4096, 0));
        });
        Order::Release.give(peer);
        assert_eq!(*held.wait().unwrap(), *b"held");
        let taken = Order::Take {
            tag: TAG,
            count: 50,
        }
        .give(peer);
        assert_eq!(taken, Vec::from_iter((0..50).flat_map(u32::to_le_bytes)));
        assert!(Order::Revoke.give(peer)[4096..] == [0; 4096]);
        assert_eq!(events.try_iter().count(), 1);
    });
}

#[test]
fn a_peer_that_is_forgotten_and_named_again_starts_a_new_conversation() {
    setup().run(|node| {
        let sender = setup().builder('b').build(&rmi::Handle::current()).unwrap();
        let (inbox, first) = (
            node.inbox(TAG),
            sender.connect(node.local_addrs()[0]).unwrap(),
        );
        first
            .send(TAG, &1u32.to_le_bytes())
            .and(first.flush(TAG))
            .unwrap();
        first.disconnect();
        let second = sender.peer(node.local_addrs()[0]).unwrap();
        second.timeout(LONG).send(TAG, &2u32.to_le_bytes()).unwrap();
        assert_eq!(number(inbox.recv()), 1);
        assert!(inbox.recv().unwrap_err().is_gap());
        assert_eq!(number(inbox.recv()), 2);
    });
}

#[test]
fn an_inbox_tells_of_a_crash_before_the_first_message_that_it_gets_from_the_peer() {
    impatient().run(|node| {
        let at = |address: &str| Setup {
            listen: vec![address.to_owned()],
            ..impatient()
        };
        let (inbox, events, mut remote) =
            (node.inbox(TAG), node.events(), at("127.0.5.5:0").remote());
        let peer = remote.connect(node);
        remote.kill();
        let _again = at(&remote.addresses[0]).remote();
        events
            .iter()
            .find(|event| matches!(event, Event::Restarted(_)));
        peer.wait_until_up(LONG).unwrap();
        assert!(inbox.is_empty());
        Order::Give {
            tag: TAG,
            threads: 1,
            len: 4,
        }
        .give(&peer);
        assert!(inbox.recv().unwrap_err().is_gap() && inbox.recv().is_ok());
    });
}

#[test]
fn bulk_data_comes_through_a_caller_whose_reactor_is_held_for_several_timeouts() {
    const BACK: rmi::rdma::Service<(), (), ()> = rmi::rdma::Service::new(20, "back");
    let brief = Setup {
        timeout: if is_verbs() { 300 } else { 100 } * SHORT,
        ..setup()
    };
    brief.run(|node| {
        let (held, runtime) = (
            rmi::CancelToken::new(),
            blocking(|| crate::support::builder(2).build().unwrap()),
        );
        let (begun, is_held) = (rmi::CancelToken::new(), held.clone());
        let began = begun.clone();
        let back = move |(), call: &mut rmi::rdma::Context<'_>| {
            began.cancel();
            is_held.wait();
            call.reply_with(IoBuf::from(&pattern(20_000, 0)[..]));
            Ok(())
        };
        node.provide(BACK, back).unwrap();
        let caller = brief.builder('b').build(runtime.handle()).unwrap();
        let (peer, pause) = (
            caller.connect(node.local_addrs()[0]).unwrap(),
            brief.timeout * 5 / 2,
        );
        let answer = runtime.handle().spawn_on(1, move || {
            let started = BACK.with(&()).room(20_000).start(&peer);
            begun.wait();
            held.cancel();
            std::thread::sleep(pause);
            started.wait()
        });
        assert!(*answer.join().unwrap().unwrap().data == *pattern(20_000, 0));
    });
}
