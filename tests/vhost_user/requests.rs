//! A guest that behaves.

use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use rmi::block::MemoryDevice;
use rmi::vhost_user::Server;
use rmi_testkit::eventually;
use vhost::vhost_user::VhostUserFrontend;

use crate::rig::*;

#[test]
fn data_passes_in_any_layout_and_is_split_to_the_devices_limit() {
    let (rig, spy) = (
        Rig::new(),
        Spy::new(|info| info.with_max_transfer(128 << 10)),
    );
    let (server, mut guest) = (rig.serve(&spy), rig.guest(1));
    let bytes = Vec::from_iter((0..320 << 10).map(|index| (index / 509) as u8));
    let parts = [
        (DATA + 1, 7),
        (2 * DATA, 0),
        (3 * DATA + 3, bytes.len() as u32 - 7),
    ];
    guest.put(parts[0].0, &bytes[..7]);
    guest.put(parts[2].0, &bytes[7..]);
    assert_eq!(guest.call(OUT, 512, &parts), OK);
    assert_eq!(
        spy.take_calls(),
        [
            "write 512 131072",
            "write 131584 131072",
            "write 262656 65536"
        ]
    );
    assert!(guest.read(512, bytes.len()) == Ok(bytes.clone()));

    let queue = &mut guest.queues[0];
    queue.describe(
        4 * DATA,
        &queue.chain(5, 0, IN, 512, &[(5 * DATA, 100), (6 * DATA, 412)]),
    );
    queue.describe(queue.table() + 5 * 16, &[(4 * DATA, 4 * 16, INDIRECT, 0)]);
    queue.offer(5, 1);
    assert_eq!(queue.answer(), Some((5, 513, OK)));
    assert_eq!(
        [guest.get(5 * DATA, 100), guest.get(6 * DATA, 412)].concat(),
        bytes[..512]
    );
    assert_eq!(server.stats().bytes_copied, 2 * bytes.len() as u64 + 512);
}

#[test]
fn flushes_discards_and_zeroes_reach_the_device() {
    let (rig, spy) = (Rig::new(), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(1));
    assert_eq!(guest.call(FLUSH, 0, &[]), OK);
    guest.put(
        DATA,
        &[
            range(4096, 512, 0),
            range(8192, 1024, 0),
            range(0, 512, 1),
            range(SIZE, 512, 0),
        ]
        .concat(),
    );
    assert_eq!(guest.call(DISCARD, 0, &[(DATA, 32)]), OK);
    assert_eq!(guest.call(WRITE_ZEROES, 0, &[(DATA + 16, 32)]), OK);
    let calls = [
        "flush",
        "discard 4096 512",
        "discard 8192 1024",
        "zeroes 8192 1024",
        "zeroes 0 512 may_discard",
    ];
    assert_eq!(spy.take_calls(), calls);

    assert_eq!(guest.call(DISCARD, 0, &[(DATA, 48)]), UNSUPP);
    assert_eq!(guest.call(WRITE_ZEROES, 0, &[(DATA, 64)]), IOERR);
    assert_eq!(guest.call(DISCARD, 0, &[(DATA, 17)]), IOERR);
    assert_eq!(guest.call(99, 0, &[]), UNSUPP);
    assert_eq!(spy.call_count(), 0);
}

#[test]
fn a_driver_that_knows_of_no_flush_has_every_write_made_durable() {
    let (rig, spy, mut guest) = (Rig::new(), spy(), Guest::new(1));
    let _server = rig.serve(&spy);
    guest.declined = HAS_FLUSH;
    guest.connect(&rig.path).unwrap();
    assert_eq!(
        [
            guest.write(0, &[1; 512]),
            guest.write(0, &vec![1; 257 << 10])
        ],
        [OK; 2]
    );
    assert_eq!(
        spy.take_calls(),
        [
            "write 0 512 fua",
            "write 0 262144",
            "write 262144 1024",
            "flush"
        ]
    );
}

#[test]
fn the_guest_sees_the_size_the_blocks_and_the_serial_number() {
    let rig = Rig::new();
    let server = Server::builder(MemoryDevice::new(1 << 30, 4096).unwrap()).serial("disk one");
    let (_server, mut guest) = (rig.try_start(server).unwrap(), rig.guest(1));
    let config = guest.config();
    assert_eq!(
        (&config[..8], &config[20..24]),
        (&(1u64 << 21).to_le_bytes()[..], &4096u32.to_le_bytes()[..])
    );
    guest.put(DATA, &[0xEE; 21]);
    assert_eq!(guest.call(GET_ID, 0, &[(DATA, 21)]), OK);
    assert_eq!(
        guest.get(DATA, 21),
        [&b"disk one"[..], &[0; 12], &[0xEE]].concat()
    );
    assert_eq!(guest.read(512, 4096), Err(IOERR));
    assert_eq!(
        std::fs::metadata(&rig.path).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[test]
fn a_read_only_disk_refuses_changes_and_is_shared() {
    let (rig, spy) = (Rig::new(), spy());
    let _server = rig
        .try_start(Server::builder(Arc::clone(&spy)).read_only(true))
        .unwrap();
    for guest in &mut [rig.guest(1), rig.guest(1)] {
        assert_ne!(guest.features & HAS_RO, 0);
        assert_eq!(guest.write(0, &range(0, 512, 0).repeat(32)), IOERR);
        assert_eq!(
            [DISCARD, WRITE_ZEROES].map(|kind| guest.call(kind, 0, &[(DATA, 16)])),
            [IOERR; 2]
        );
        assert_eq!(guest.read(0, 512), Ok(vec![0; 512]));
    }
    assert_eq!(spy.take_calls(), ["read 0 512"; 2]);
}

#[test]
fn a_writable_disk_has_one_vm_at_a_time() {
    let rig = Rig::new();
    let (_server, mut first) = (rig.serve(&spy()), rig.guest(1));
    assert!(Guest::new(1).connect(&rig.path).is_err());
    first.assert_served();
    drop(first);
    rig.guest(1).assert_served();
}

#[test]
fn a_devices_fault_fails_one_request_and_shows_no_stale_data() {
    let rig = Rig::new();
    let (server, mut guest) = (rig.serve(&spy()), rig.guest(1));
    guest.assert_served();
    assert_eq!(guest.read(LAZY, 4096), Ok(vec![0; 4096]));
    assert_eq!(
        [guest.read(PANICS, 512), guest.read(SIZE, 512)],
        [Err(IOERR), Err(IOERR)]
    );
    guest.assert_served();
    assert_eq!(server.stats().failures, 1);
}

#[test]
fn slow_requests_overlap_on_every_queue_of_many_reactors() {
    let (rig, spy) = (Rig::on(builder(12)), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(14));
    for queue in &mut guest.queues {
        (0..20).for_each(|index| queue.submit(3 * index, IN, SLOW, &[(DATA, 512)]));
    }
    eventually(|| spy.call_count() == 14 * 20);
    spy.gate.write(()).unwrap();
    for queue in &mut guest.queues {
        assert!((0..20).all(|_| queue.answer().unwrap().2 == OK));
    }
}

#[test]
fn no_kick_or_interrupt_is_lost_while_the_reactor_falls_asleep() {
    for declined in [0, HAS_EVENT_INDEX] {
        let (rig, mut guest) = (
            Rig::on(builder(1).idle_poll(std::time::Duration::ZERO)),
            Guest::new(1),
        );
        let _server = rig.serve(&Arc::new(MemoryDevice::new(1 << 20, 512).unwrap()));
        guest.declined = declined;
        guest.connect(&rig.path).unwrap();
        for _ in 0..5000 {
            assert_eq!(guest.call(FLUSH, 0, &[]), OK);
        }
    }
}

#[test]
fn a_queue_goes_on_when_its_memory_is_taken_away_and_given_back() {
    let rig = Rig::new();
    let (_server, mut guest) = (rig.serve(&spy()), rig.guest(1));
    guest.assert_served();
    let region = guest.region();
    guest
        .vmm
        .as_mut()
        .unwrap()
        .remove_mem_region(&region)
        .unwrap();
    guest.queues[0].submit(0, FLUSH, 0, &[]);
    guest.vmm.as_mut().unwrap().add_mem_region(&region).unwrap();
    assert_eq!(guest.queues[0].answer(), Some((0, 1, OK)));
}

#[test]
fn what_a_guest_could_not_use_is_refused_at_the_start() {
    let rig = Rig::new();
    let memory = |size, block| Server::builder(MemoryDevice::new(size, block).unwrap());
    for (server, text) in [
        (memory(1000, 1), "make it 1024"),
        (memory(520 * 512, 520), "power of two"),
        (memory(512, 1).serial("x".repeat(21)), "1 to 20"),
        (memory(512, 1).serial("é"), "ASCII"),
        (memory(512, 1).max_connections(0), "at least 1"),
    ] {
        let error = rig.try_start(server).unwrap_err().to_string();
        assert!(error.contains(text) && !rig.path.exists(), "{error}");
    }
}

#[test]
fn the_memory_and_file_devices_need_no_copy_where_nothing_looks_at_the_data() {
    use rmi::block::{BlockDevice, FileDevice, MemoryDevice};
    const SIZE: u64 = 4 << 20;
    let (rig, folder) = (
        Rig::new(),
        tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
    );
    let file = |name: &str, direct| -> Box<dyn BlockDevice> {
        let options = FileDevice::options().create_if_missing(SIZE).direct(direct);
        Box::new(options.open(folder.path().join(name)).unwrap())
    };
    let memory = Box::new(MemoryDevice::new(SIZE, 512).unwrap());
    let has_ring = rig.runtime.block_on(rmi::fs::uses_io_uring);
    for (device, is_copied) in [
        (file("cached", false), !has_ring),
        (file("direct", true), true),
        (memory, false),
    ] {
        let (server, mut guest) = (rig.serve(&Arc::new(device)), rig.guest(1));
        // It crosses the memory device's chunks at other places than its buffers end.
        let (offset, bytes) = (
            DATA + 4096,
            Vec::from_iter((0..200 << 10).map(|_| fastrand::u8(..))),
        );
        let parts = [
            (DATA + 1, 7),
            (2 * DATA, 0),
            (3 * DATA + 3, bytes.len() as u32 - 7),
        ];
        guest.put(parts[0].0, &bytes[..7]);
        guest.put(parts[2].0, &bytes[7..]);
        assert_eq!(guest.call(OUT, offset, &parts), OK);
        let expected = [&[0; 128 << 10][..], &bytes].concat();
        let parts = [
            (4 * DATA, 70_001),
            (5 * DATA, expected.len() as u32 - 70_001),
        ];
        guest.put(4 * DATA, &vec![0xEE; 2 * DATA as usize]);
        assert_eq!(guest.call(IN, offset - (128 << 10), &parts), OK);
        assert!(parts.map(|(at, len)| guest.get(at, len as usize)).concat() == expected);
        assert_eq!(guest.get(4 * DATA + 70_001, 1), [0xEE]);
        let stats = server.stats();
        assert_eq!(
            (stats.bytes_read, stats.bytes_copied > 0),
            (expected.len() as u64, is_copied)
        );
        assert_eq!(guest.read(SIZE - 4096, 8192), Err(IOERR));
        server.shutdown(LONG).unwrap();
    }
}

#[test]
fn a_file_without_a_copy_still_records_a_guests_image_header_and_notices_a_truncation() {
    use rmi::block::FileDevice;
    let (rig, folder) = (
        Rig::new(),
        tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
    );
    let path = folder.path().join("disk");
    let open = || {
        Arc::new(
            FileDevice::options()
                .create_if_missing(4 << 20)
                .open(&path)
                .unwrap(),
        )
    };
    let (server, mut guest) = (rig.serve(&open()), rig.guest(1));
    assert_eq!(
        guest.write(0, &[&b"QFI\xfb\0\0\0\x03"[..], &[0; 504]].concat()),
        OK
    );
    server.shutdown(LONG).unwrap();

    let (_server, mut guest) = (rig.serve(&open()), rig.guest(1));
    std::fs::write(&path, vec![9; 4 << 20]).unwrap();
    assert_eq!(guest.read(DATA, 512), Err(IOERR));
    assert_eq!(guest.write(DATA, &[1; 512]), IOERR);
}
