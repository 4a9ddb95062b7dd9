//! Exposing, reading and writing.

use std::io::{IoSlice, IoSliceMut};

use rmi::io::IoBuf;
use rmi::rdma::{Access, ErrorKind, Outcome, Peer, RemoteBuf};
use rmi_testkit::allocations::Counting;

use crate::rig::*;
use crate::support::panic_of;

#[global_allocator]
pub static ALLOCATOR: Counting = Counting;

#[test]
fn reads_and_writes_of_any_size_land_at_their_offsets() {
    const LEN: usize = (3 << 20) + 5;
    Setup {
        max_message: LEN,
        ports: 2,
        ..setup()
    }
    .run_pair(|node, peer, _| {
        eventually(|| peer.links().len() == 4);
        let (remote, mut expected) = (exposed_by(peer, LEN, Access::ReadWrite), pattern(LEN, 0));
        for (offset, len) in [
            (0, 0),
            (LEN, 0),
            (1, 1),
            (4095, 512),
            (70_000, 65_537),
            (3, LEN - 3),
            (LEN - 100, 100),
        ] {
            let mut buffer = IoBuf::new(len);
            peer.read(&remote, offset, &mut buffer).unwrap();
            assert!(*buffer == expected[offset..][..len], "{offset}, {len}");
            buffer.copy_from_slice(&pattern(len, len as u8));
            peer.write(&remote, offset, &buffer).unwrap();
            expected[offset..][..len].copy_from_slice(&buffer);
        }
        assert!(Order::Revoke.give(peer) == expected);
        assert_eq!(node.bounces(), 0);
    });
}

#[test]
fn a_read_and_a_write_allocate_nothing() {
    setup().run_pair(|_, peer, _| {
        let (remote, mut buffer) = (exposed_by(peer, 8192, Access::ReadWrite), IoBuf::new(8192));
        let mut allocations = || {
            let before = ALLOCATOR.on_this_thread();
            for _ in 0..10 {
                peer.read(&remote, 0, &mut buffer).unwrap();
                peer.timeout(LONG).write(&remote, 0, &buffer).unwrap();
            }
            ALLOCATOR.on_this_thread() - before
        };
        // Queues grow at first, and a keepalive or a refund may come in between.
        assert_eq!((0..5).map(|_| allocations()).min(), Some(0));
    });
}

#[test]
fn plain_and_scattered_memory_works_on_both_sides_and_each_copy_is_counted() {
    setup().run_pair(|node, peer, _| {
        let remote = exposed_by(peer, 100, Access::Read);
        let (mut front, mut back) = ([0; 30], IoBuf::new(70));
        peer.read(
            &remote,
            0,
            &mut [IoSliceMut::new(&mut front), IoSliceMut::new(&mut back)],
        )
        .unwrap();
        assert_eq!([&front[..], &back].concat(), pattern(100, 0));
        peer.read(&remote, 0, &mut back[10..]).unwrap();
        assert_eq!(node.bounces(), u64::from(is_verbs()));

        let parts = [
            IoSlice::new(b"static, "),
            IoSlice::new(&[]),
            IoSlice::new(&front),
        ];
        let read = node.with_readable(&parts, |remote| Order::Read(remote.to_bytes()).give(peer));
        assert_eq!(read.unwrap(), [&b"static, "[..], &front].concat());
        let mut parts = [IoSliceMut::new(&mut front), IoSliceMut::new(&mut back)];
        node.with_exposed(&mut parts, Access::Write, |remote| {
            Order::Fill(remote.to_bytes(), 9).give(peer)
        })
        .unwrap();
        assert_eq!([&front[..], &back].concat(), pattern(100, 9));
    });
}

/// What the peer's side says to a write that this side has no reason to refuse.
fn assert_refused_by(peer: &Peer, remote: &RemoteBuf, len: usize) {
    let links = peer.links().len();
    assert_eq!(
        failure(peer.write(remote, 0, &IoBuf::new(len))),
        (ErrorKind::AccessDenied, Outcome::Unknown)
    );
    // On verbs that has broken the link.
    eventually(|| peer.links().len() == links && peer.call(ECHO, b"").is_ok());
}

#[test]
fn keys_bounds_and_rights_are_checked_here_and_enforced_there() {
    setup().run_pair(|_, peer, _| {
        let forged = |remote: &RemoteBuf, index: usize, bits: u8| {
            let mut bytes = remote.to_bytes();
            bytes[index] ^= bits;
            RemoteBuf::from_bytes(&bytes).unwrap()
        };
        let readable = exposed_by(peer, 64, Access::Read);
        let writable = exposed_by(peer, 64, Access::Write);
        let text = serde_json::to_string(&readable).unwrap();
        let back: RemoteBuf = serde_json::from_str(&text).unwrap();
        assert_eq!(back.to_bytes(), readable.to_bytes());
        let refused_here = [
            peer.write(&readable, 0, &[0]),
            peer.read(&writable, 0, &mut [0]),
            peer.write(&writable, 60, &[0; 5]),
            peer.write(&writable, usize::MAX, &[0; 5]),
            peer.write(&forged(&writable, 3, 1), 0, &[0]),
        ];
        assert_eq!(
            refused_here.map(failure),
            [(ErrorKind::AccessDenied, Outcome::NotSent); 5]
        );
        assert_refused_by(peer, &forged(&readable, 1, 2), 1);
        assert_refused_by(peer, &forged(&writable, 19, 1), 65);
        assert_refused_by(peer, &forged(&writable, 27, 0x40), 1);
        let refusal = peer.read(&forged(&writable, 1, 1), 0, &mut IoBuf::new(1));
        assert_eq!(failure(refusal).0, ErrorKind::AccessDenied);
        eventually(|| peer.call(ECHO, b"").is_ok());
        assert_eq!(
            [0, 1].map(|_| Order::Revoke.give(peer)),
            [0, 1].map(|_| pattern(64, 0))
        );
        assert_mentions(
            RemoteBuf::from_bytes(&readable.to_bytes()[..30]).unwrap_err(),
            &["30 bytes"],
        );
    });
}

#[test]
fn an_old_key_is_refused_after_its_buffer_has_been_exposed_again() {
    setup().run(|node| {
        let other = setup().builder('b').build(&rmi::Handle::current()).unwrap();
        other.serve(ECHO, |_| Ok(Vec::new())).unwrap();
        let peer = node.connect(other.local_addrs()[0]).unwrap();
        let exposure = other
            .expose(IoBuf::from(&b"kept"[..]), Access::Write)
            .unwrap();
        let old = exposure.remote().clone();
        let exposure = other.expose(exposure.revoke(), Access::Write).unwrap();
        assert_refused_by(&peer, &old, 4);

        // As if the adapter had given the new exposure the old one's key.
        let new = exposure.remote().to_bytes();
        assert_refused_by(
            &peer,
            &RemoteBuf::from_bytes(&[&old.to_bytes()[..27], &new[27..]].concat()).unwrap(),
            4,
        );
        assert_eq!(*exposure.revoke(), *b"kept");

        let (mut bytes, mut escaped) = (*b"kept", None);
        let keep = |remote: &RemoteBuf| panic!("{:?}", escaped.insert(remote.clone()));
        assert_mentions(
            panic_of(|| other.with_exposed(&mut bytes, Access::Write, keep)),
            &["RemoteBuf"],
        );
        assert_refused_by(&peer, &escaped.unwrap(), 4);
        assert_eq!(bytes, *b"kept");
    });
}

#[test]
fn no_write_lands_after_a_revoke_that_races_with_it() {
    impatient().run_pair(|node, peer, _| {
        for round in 0..5 {
            let exposure = node.expose(IoBuf::new(1 << 20), Access::Write).unwrap();
            let fills =
                [1, 2].map(|seed| Order::Fill(exposure.remote().to_bytes(), seed).start(peer));
            rmi::sleep(SHORT * round / if is_verbs() { 1 } else { 20 });
            let mut buffer = exposure.revoke();
            buffer.fill(0xEE);
            fills.into_iter().for_each(|fill| drop(fill.wait()));
            eventually(|| peer.call(ECHO, b"").is_ok());
            assert!(*buffer == *vec![0xEE; 1 << 20]);
        }
    });
}

#[test]
fn a_read_past_its_deadline_keeps_the_buffer_until_nothing_can_land_in_it() {
    setup().run_pair(|_, peer, remote| {
        let (memory, mut buffer) = (exposed_by(peer, 8192, Access::Read), IoBuf::new(8192));
        let silence = remote.silence();
        let late = peer.timeout(100 * SHORT).read(&memory, 0, &mut buffer);
        assert_eq!(failure(late), (ErrorKind::TimedOut, Outcome::Unknown));
        buffer.fill(0xEE);
        drop(silence);
        let mut second = IoBuf::new(8192);
        eventually(|| peer.read(&memory, 0, &mut second).is_ok());
        assert_eq!(
            (&*buffer, &*second),
            (&[0xEE; 8192][..], &*pattern(8192, 0))
        );
    });
}
