//! The format on the disk, as `docs/mirror.md` gives it.

use std::sync::Arc;

use rmi::block::{BlockDevice, Error, ErrorKind, MemoryDevice, WriteOptions};
use rmi_mirror::{DATA_START, Replica, Shape, State};
use rmi_testkit::process::assert_mentions;
use rmi_testkit::time_limit;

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
    let (_limit, old, new) = (time_limit(), label(|_| ()), label(|label| label[8] = 2));
    for labels in [[&new[..], &new], [&old, &new], [&new, &old]] {
        assert_mentions(&refusal(labels).to_string(), &["format 2", "newer"]);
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
