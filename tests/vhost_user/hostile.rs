//! A guest or a VMM that breaks the rules.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rmi::block::MemoryDevice;
use rmi::vhost_user::Server;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};

use crate::rig::*;
use crate::steady::{Checksumming, assert_changing_buffers_pass};

#[test]
fn a_buffer_outside_the_guests_memory_fails_its_request() {
    let (rig, spy) = (Rig::new(), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(1));
    for address in [MEMORY, MEMORY - 511, 1 << 62] {
        assert_eq!(
            [OUT, IN].map(|kind| guest.call(kind, 0, &[(address, 512)])),
            [IOERR; 2]
        );
    }
    assert_eq!(guest.call(OUT, u64::MAX, &[(DATA, 512)]), IOERR);
    assert_eq!(
        guest.call(IN, 0, &[(DATA, u32::MAX - 511), (DATA, 1024)]),
        IOERR
    );
    assert!(spy.take_calls().iter().all(|call| call == "read 0 512"));
    guest.assert_served();
}

#[test]
fn a_chain_that_cannot_be_answered_stops_its_queue_and_no_other() {
    let rig = Rig::new();
    let _server = rig.serve(&spy());
    let (status, table) = ((DATA, 1, WRITABLE, 0), 2 << 16);
    let cases: [(&[Descriptor], u16, u16); 9] = [
        (&[(DATA, 16, NEXT, 1), (DATA, 16, NEXT, 0)], 0, 1),
        (&[(DATA, 16, NEXT, QUEUE_SIZE)], 0, 1),
        (&[(DATA, 16, 0, 0)], 0, 1),
        (&[(DATA, 16, NEXT, 1), (MEMORY, 1, WRITABLE, 0)], 0, 1),
        (&[(table, 16, INDIRECT, 0)], 0, 1),
        (&[(MEMORY, 16, INDIRECT, 0)], 0, 1),
        (&[(u64::MAX, 16, NEXT, 1), status], 0, 1),
        (&[status], QUEUE_SIZE, 1),
        (&[status], 0, QUEUE_SIZE + 1),
    ];
    for (descriptors, head, advance) in cases {
        let mut guest = rig.guest(2);
        let queue = &mut guest.queues[1];
        queue.describe(queue.table(), descriptors);
        queue.offer(head, advance);
        assert_eq!(queue.answer(), None, "{descriptors:?}");
        guest.assert_served();
    }
}

/// An address and a length.
type Buffer = (u64, u32);
/// Which descriptor, which of its fields, and the new value.
type Damage = (usize, u8, u64);

/// A request, and some changes to the fields of its descriptors.
fn damaged_request() -> impl Strategy<Value = (u32, u64, Vec<Buffer>, Vec<Damage>, bool)> {
    let kind = prop::sample::select(&[IN, OUT, FLUSH, GET_ID, DISCARD, WRITE_ZEROES, 99][..]);
    let edges = [
        0,
        1,
        2,
        3,
        4,
        5,
        6,
        7,
        16,
        17,
        511,
        512,
        1 << 16,
        MEMORY - 8,
        MEMORY,
        u32::MAX.into(),
        u64::MAX - 8,
    ];
    let odd = prop_oneof![4 => prop::sample::select(edges.to_vec()), 1 => any::<u64>()];
    let buffer = (DATA..MEMORY, prop::sample::select(&[0, 16, 512, 4096][..]));
    let changes = prop::collection::vec((0..6usize, 0..4u8, odd), 0..4);
    (
        kind,
        0..2u64 << 20,
        prop::collection::vec(buffer, 0..4),
        changes,
        any::<bool>(),
    )
}

#[test]
fn damaged_chains_harm_no_other_vm_and_never_reach_the_device_out_of_range() {
    let rig = Rig::new();
    let device = Arc::new(MemoryDevice::new(1 << 20, 512).unwrap());
    let server = rig
        .try_start(Server::builder(device).max_connections(3))
        .unwrap();
    let neighbour = std::cell::RefCell::new(rig.guest(1));
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(16, |seed| seed.parse().unwrap());
    let config = Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(
        &damaged_request(),
        |(kind, offset, buffers, changes, is_indirect)| {
            let mut guest = rig.guest(1);
            let queue = &mut guest.queues[0];
            let mut chain = queue.chain(0, 0, kind, offset, &buffers);
            for (index, field, value) in changes {
                let index = index % chain.len();
                match field {
                    0 => chain[index].0 = value,
                    1 => chain[index].1 = value as u32,
                    2 => chain[index].2 = value as u16,
                    _ => chain[index].3 = value as u16,
                }
            }
            let indirect = [(queue.table() + 0x8000, 16 * chain.len() as u32, INDIRECT, 0)];
            queue.describe(indirect[0].0, &chain);
            queue.describe(queue.table(), if is_indirect { &indirect } else { &chain });
            queue.offer(0, 1);
            prop_assert!(queue.answer().is_none_or(|(head, ..)| head == 0));
            drop(guest);
            neighbour.borrow_mut().assert_served();
            prop_assert_eq!(server.stats().failures, 0);
            Ok(())
        },
    );
    outcome.unwrap();
    server.shutdown(LONG).unwrap();
}

#[test]
fn memory_that_its_file_does_not_hold_ends_that_connection() {
    let rig = Rig::new();
    let (_server, guest) = (rig.serve(&spy()), rig.guest(1));
    let region = VhostUserMemoryRegionInfo {
        memory_size: 2 * MEMORY,
        ..guest.region()
    };
    assert!(
        guest
            .vmm
            .as_ref()
            .unwrap()
            .set_mem_table(&[region])
            .is_err()
    );
    rig.guest(1).assert_served();
}

#[test]
fn a_device_sees_steady_bytes_while_the_guest_changes_its_buffer() {
    let rig = Rig::new();
    let _server = rig.serve(&Arc::new(Checksumming));
    assert_changing_buffers_pass(&mut rig.guest(1));
}

#[test]
fn a_request_above_32_mib_is_refused_before_it_reaches_the_device() {
    let (rig, spy) = (Rig::new(), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(1));
    assert_eq!(guest.call(IN, 0, &[(DATA, 11 << 20); 3]), IOERR);
    assert_eq!(spy.call_count(), 0);
    assert_eq!(guest.call(IN, 0, &[(DATA, 8 << 20); 4]), OK);
}

#[test]
fn a_status_outside_the_guests_memory_stops_its_queue_after_the_answers_around_it() {
    let (rig, spy) = (Rig::new(), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(2));
    let queue = &mut guest.queues[1];
    for index in 0..16 {
        let mut chain = queue.chain(2 * index, 2 * index, FLUSH, 0, &[]);
        if index == 1 {
            chain[1].0 = MEMORY;
        }
        queue.describe(queue.table() + 32 * u64::from(index), &chain);
        queue.offer(2 * index, 1);
    }
    assert_eq!(queue.answer(), Some((0, 1, OK)));
    assert!(std::iter::from_fn(|| queue.answer()).all(|answer| answer.0 != 2));
    guest.assert_served();
}
