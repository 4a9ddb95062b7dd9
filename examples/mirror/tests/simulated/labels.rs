//! The format on the disk, as `docs/mirror.md` gives it.

use std::sync::Arc;

use rmi::block::{BlockDevice, Error, ErrorKind, MemoryDevice, WriteOptions};
use rmi::sim::{Simulation, random};
use rmi_mirror::{DATA_START, Replica, Shape, State};
use rmi_testkit::process::assert_mentions;
use rmi_testkit::time_limit;

use crate::pair::{REGION, SIZE, Side, assert_identical, wait_until, wait_until_mirrored};

const SLOTS: [u64; 2] = [0, 512 << 10];

/// Format 1, byte by byte. Every later release must open this.
fn label(change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let numbers = [7u64, 6, 5, 4, 8 << 20, 1 << 20].map(u64::to_le_bytes);
    let front: [&[u8]; 6] = [
        b"RMIMIROR\x01\0\0\0",
        b"\x03\0\0\0",
        &[0xab; 16],
        numbers.as_flattened(),
        b"\0\x02\0\0",
        b"vol",
    ];
    let mut label = front.concat();
    label.resize(4092, 0);
    label[128] = 0b1000_0101;
    change(&mut label);
    label.extend(crc32c::crc32c(&label).to_le_bytes());
    label
}

fn disk_with(labels: [&[u8]; 2]) -> Arc<MemoryDevice> {
    let disk = MemoryDevice::new(DATA_START + (8 << 20), 512).unwrap();
    for (slot, label) in SLOTS.into_iter().zip(labels) {
        disk.write(slot, label.into(), WriteOptions::new()).unwrap();
    }
    Arc::new(disk)
}

fn slots_of(disk: &MemoryDevice) -> [Vec<u8>; 2] {
    SLOTS.map(|slot| {
        let mut label = vec![0; 4096];
        disk.read(slot, (&mut label).into()).unwrap();
        label
    })
}

/// The disk must be left as it was.
fn refusal(labels: [&[u8]; 2]) -> Error {
    let disk = disk_with(labels);
    let error = Replica::open(Arc::clone(&disk)).err().unwrap();
    assert_eq!(slots_of(&disk), labels);
    error
}

#[test]
fn a_label_of_format_1_opens() {
    let (_limit, label) = (time_limit(), label(|_| ()));
    let status = Replica::open(disk_with([&label, &label])).unwrap().status();
    assert_eq!(status.shape, Shape::new("vol", 8 << 20, 512, None).unwrap());
    assert_eq!(
        (status.state, status.epoch, status.dirty),
        (State::Ahead, 7, 3 << 20)
    );
}

/// A pair that is in step, as format 1 stored it. Sector `n` is filled with `n`.
fn pair_of_format_1(has_room: [bool; 2]) -> [Side; 2] {
    let mut sides = [
        Side::new("east", "west", true),
        Side::new("west", "east", false),
    ];
    for ((side, state), has_room) in sides.iter_mut().zip([1, 4]).zip(has_room) {
        let label = label(|label| {
            (label[12], label[40], label[128]) = (state, 7, 0);
            label[64..80].copy_from_slice([SIZE, REGION].map(u64::to_le_bytes).as_flattened());
        });
        let room = if has_room { 8192 } else { 0 };
        side.disk = side.machine.add_disk(DATA_START + SIZE + room, 512);
        SLOTS.iter().for_each(|&slot| side.overwrite(slot, &label));
        let data = (0..SIZE + room).map(|offset| (offset / 512) as u8);
        side.overwrite(DATA_START, &Vec::from_iter(data));
    }
    sides
}

#[test]
fn a_pair_of_format_1_opens_whole_and_gets_checksums_even_across_power_cuts() {
    let _limit = time_limit();
    Simulation::new().seeds(0..20).check(|| {
        let sides = pair_of_format_1([true, true]);
        let data = sides[0].raw(DATA_START, SIZE);
        sides.iter().for_each(Side::start);
        rmi::sleep(std::time::Duration::from_micros(random(0..4000)));
        sides.iter().for_each(Side::crash);
        sides.iter().for_each(Side::start);
        wait_until_mirrored(&sides);
        for side in &sides {
            wait_until(|| side.status(), |it| it.checksummed == Some(SIZE));
            assert!(side.raw(DATA_START, SIZE) == data);
        }
        assert_eq!(sides[0].status().copied, 0);
        sides[0].corrupt(7 * 512);
        assert_eq!(sides[1].read(7 * 512).unwrap(), 7);
        assert_identical(&sides);
    });
}

#[test]
fn a_disk_of_format_1_with_no_room_for_checksums_serves_and_is_compared() {
    let _limit = time_limit();
    Simulation::new().seeds(0..3).check(|| {
        let sides = pair_of_format_1([false, true]);
        sides.iter().for_each(Side::start);
        wait_until_mirrored(&sides);
        assert_eq!(sides[0].status().checksummed, None);
        sides[0].write(0, 200).unwrap();
        assert_eq!([0, 512].map(|at| sides[1].read(at).unwrap()), [200, 1]);

        sides[0].corrupt(1024);
        let findings = sides[0].verify();
        assert_eq!(findings.differing, 512);
        assert_eq!(findings.unrepaired.first(), Some(&(1024..1536)));
        assert_eq!(sides[1].raw(DATA_START + 1024, 512), [2; 512]);
    });
}

/// Format 2, byte by byte. Every later release must open this.
#[test]
fn a_copy_of_format_2_opens() {
    let _limit = time_limit();
    let shape = Shape::new("vol", 8 << 20, 512, None).unwrap();
    let mut pages = [label(|label| label[8] = 2), vec![0; 4096], vec![0; 4096]];
    let numbers = [30, 20, u64::MAX, 4 << 20].map(u64::to_le_bytes);
    pages[1][..32].copy_from_slice(numbers.as_flattened());
    let mut checksum = 0;
    for page in &mut pages {
        checksum = crc32c::crc32c_append(checksum, &page[..4092]);
        page[4092..].copy_from_slice(&checksum.to_le_bytes());
    }
    let seal_start = DATA_START + (8 << 20) + (64 << 10);
    assert_eq!(shape.disk_size(), seal_start + 4096);
    let disk = Arc::new(MemoryDevice::new(shape.disk_size(), 512).unwrap());
    let write = |offset, bytes: &[u8]| disk.write(offset, bytes.into(), WriteOptions::new());
    write(SLOTS[0], &pages.concat()).unwrap();
    let refusal = Replica::open(Arc::clone(&disk)).err().unwrap();
    assert_mentions(&refusal.to_string(), &["truncated"]);

    write(seal_start, &[&b"RMIMSEAL"[..], &[0; 504]].concat()).unwrap();
    let status = Replica::open(disk).unwrap().status();
    assert_eq!(
        (status.shape, status.state, status.dirty, status.checksummed),
        (shape, State::Ahead, 3 << 20, Some(4 << 20))
    );
}

#[test]
fn one_damaged_label_is_restored_and_two_are_refused() {
    let (_limit, good) = (time_limit(), label(|_| ()));
    for byte in [0, 8, 12, 40, 90, 128, 4091, 4095] {
        let mut bad = good.clone();
        bad[byte] ^= 0x10;
        for labels in [[&bad[..], &good], [&good, &bad]] {
            let disk = disk_with(labels);
            assert_eq!(Replica::open(Arc::clone(&disk)).unwrap().status().epoch, 7);
            assert_eq!(slots_of(&disk), [good.clone(), good.clone()]);
        }
        let expected = if byte < 8 {
            "no mirror's label"
        } else {
            "damaged"
        };
        assert_mentions(&refusal([&bad, &bad]).to_string(), &[expected]);
    }
}

#[test]
fn impossible_fields_are_refused_even_with_a_good_checksum() {
    let _limit = time_limit();
    for (byte, value) in [(8, 0), (12, 9), (71, 0xff), (74, 0), (81, 0), (84, b'\n')] {
        let bad = label(|label| label[byte] = value);
        assert_eq!(
            refusal([&bad, &bad]).kind(),
            ErrorKind::Corrupted,
            "byte {byte}"
        );
    }
}

#[test]
fn a_newer_label_is_refused_even_beside_an_old_one() {
    let (_limit, old, new) = (time_limit(), label(|_| ()), label(|label| label[8] = 3));
    for labels in [[&new[..], &new], [&old, &new], [&new, &old]] {
        assert_mentions(&refusal(labels).to_string(), &["format 3", "newer"]);
    }
}

#[test]
fn a_disk_that_is_in_use_is_not_labelled() {
    let (_limit, data) = (time_limit(), [1; 4096]);
    let (disk, shape) = (
        disk_with([&[0; 4096], &data]),
        Shape::new("vol", 1 << 20, 512, None).unwrap(),
    );
    let error = Replica::create(Arc::clone(&disk), shape, true)
        .err()
        .unwrap();
    assert_mentions(&error.to_string(), &["in use"]);
    assert_eq!(slots_of(&disk), [[0; 4096], data]);
}

#[test]
fn a_node_that_is_given_its_own_address_as_its_peers_does_not_start() {
    let _limit = time_limit();
    Simulation::new().seeds(0..1).check(|| {
        let node = rmi::rdma::Node::builder()
            .key("a key of sixteen bytes")
            .listen("0.0.0.0:7000");
        let shape = Shape::new("demo", 8 << 20, 512, None).unwrap();
        let disk = MemoryDevice::new(shape.disk_size(), 512).unwrap();
        let (replica, node) = (
            Replica::create(disk, shape, true).unwrap(),
            node.build(&rmi::Handle::current()).unwrap(),
        );
        let refusal =
            rmi_mirror::Mirror::start(replica, node, rmi_mirror::Settings::new("main:7000")).err();
        assert_mentions(&refusal.unwrap().to_string(), &["own address"]);
    });
}
