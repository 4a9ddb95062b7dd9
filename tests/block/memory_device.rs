//! The memory device.

use rmi::block::{BlockDevice, MemoryDevice, WriteOptions, ZeroOptions, conformance};

use crate::support::*;

#[test]
fn it_conforms_with_any_block_size() {
    run(2, || {
        for (size, block) in [
            (9 << 20, 512),
            (100_001, 1),
            (520 * 4000, 520),
            (16 << 16, 1 << 16),
        ] {
            conformance::check(&MemoryDevice::new(size, block).unwrap()).assert_passed();
        }
    });
}

#[test]
fn a_vast_one_is_sparse_and_is_zeroed_at_once() {
    let _limit = time_limit();
    let (disk, mut sector) = (MemoryDevice::new(1 << 60, 512).unwrap(), [1; 512]);
    let last = (1 << 60) - 512;
    for offset in [0, 512, 1 << 50, last] {
        disk.write(offset, (&sector).into(), WriteOptions::new())
            .unwrap();
    }
    disk.write_zeroes(512, last - 512, ZeroOptions::new())
        .unwrap();
    for (offset, byte) in [(0, 1), (512, 0), (1 << 50, 0), (last, 1)] {
        disk.read(offset, (&mut sector).into()).unwrap();
        assert_eq!(sector, [byte; 512]);
    }
}

#[test]
fn a_bad_geometry_is_refused() {
    let _limit = time_limit();
    for (size, block, text) in [
        (0, 512, "at least one block"),
        (1000, 512, "512-byte"),
        (512, 0, "is 0"),
    ] {
        assert_mentions(MemoryDevice::new(size, block).unwrap_err(), &[text]);
    }
}
