//! Files that are images in some format, and raw disks that only look so.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rmi::block::{BlockDevice, ErrorKind, FileDevice, WriteOptions, ZeroOptions};

use crate::file_device::with_path;
use crate::support::*;

const SIZE: u64 = 1 << 20;
const QCOW2: &[u8] = b"QFI\xfb\0\0\0\x03";

fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    let file = fs::File::options().write(true).open(path);
    file.unwrap().write_all_at(bytes, offset).unwrap();
}

fn open(path: &Path) -> FileDevice {
    let options = FileDevice::options().create_if_missing(SIZE);
    options.block_size(1).open(path).unwrap()
}

fn write(device: &FileDevice, offset: u64, bytes: &[u8]) {
    let options = WriteOptions::new();
    device.write(offset, bytes.into(), options).unwrap();
}

#[track_caller]
fn assert_refused(path: &Path, name: &str) {
    for read_only in [false, true] {
        let options = FileDevice::options().read_only(read_only);
        let error = options.open(path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_mentions(error, &[name, "`raw`"]);
    }
}

#[test]
fn a_known_format_is_refused_each_time_that_it_is_not_called_raw() {
    with_path(|path| {
        for (offset, magic, name) in [
            (0, QCOW2, "qcow2"),
            (64, b"\x7f\x10\xda\xbe", "VDI"),
            (SIZE - 512, b"conectix", "VHD"),
            (0, b"RMIMIROR", "mirror"),
        ] {
            fs::write(path, vec![0; SIZE as usize]).unwrap();
            overwrite(path, offset, magic);
            assert_refused(path, name);
            let device = FileDevice::options().raw(true).block_size(1).open(path);
            write(&device.unwrap(), offset, magic);
            assert_refused(path, name);
        }
    });
}

#[test]
fn a_header_that_came_through_the_device_does_not_lock_its_user_out() {
    with_path(|path| {
        // Each step leaves other bytes in a sector that looks like an image's.
        let steps: [fn(&FileDevice); 7] = [
            |device| (0..8).for_each(|at| write(device, at, &QCOW2[at as usize..][..1])),
            |device| write(device, 500, &[1; 100]),
            |device| write(device, SIZE - 600, &[&[0; 88], &b"conectix-"[..]].concat()),
            |device| device.discard(510, 4096).unwrap(),
            |device| write(device, 0, b"QED-"),
            |device| device.write_zeroes(3, 1, ZeroOptions::new()).unwrap(),
            |device| write(device, 0, &b"conectix".repeat(SIZE as usize / 8)),
        ];
        for step in steps {
            step(&open(path));
            drop(FileDevice::options().read_only(true).open(path).unwrap());
        }
        let direct = FileDevice::options().direct(true).open(path).unwrap();
        write(&direct, 0, &QCOW2.repeat(512));
        drop(direct);
        let moved = path.with_extension("moved");
        fs::rename(path, &moved).unwrap();
        drop(open(&moved));
    });
}

#[test]
fn the_disk_opens_if_a_crash_loses_its_latest_header() {
    with_path(|path| {
        let device = open(path);
        write(&device, 0, QCOW2);
        write(&device, 8, b"later");
        drop(device);
        overwrite(path, 8, &[0; 5]);
        drop(open(path));
    });
}

#[test]
fn an_image_that_takes_the_place_of_a_raw_disk_is_refused() {
    with_path(|path| {
        write(&open(path), 0, QCOW2);
        // The same header, in a file that keeps the inode and its attributes.
        fs::write(path, [QCOW2, &[0; 4088]].concat()).unwrap();
        assert_refused(path, "qcow2");

        fs::remove_file(path).unwrap();
        write(&open(path), 0, QCOW2);
        overwrite(path, 24, b"another");
        assert_refused(path, "qcow2");
    });
}
