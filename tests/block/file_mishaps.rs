//! A file that another program truncates, deletes or renames under its device.

use std::fs;
use std::path::Path;

use rmi::block::{BlockDevice, ErrorKind, FileDevice, Result, WriteOptions, ZeroOptions};
use rmi::io::IoBuf;
use rmi_testkit::kernel::confined;

use crate::file_device::{Attached, with_path};
use crate::support::*;

const SIZE: u64 = 1 << 20;
const BLOCK: u64 = 4096;
const MIDDLE: u64 = SIZE / 2;

type Call = fn(&FileDevice) -> Result<()>;

const CHANGES: [Call; 7] = [
    |device| write(device, 0, false),
    |device| write(device, MIDDLE, false),
    |device| write(device, SIZE - BLOCK, false),
    |device| write(device, MIDDLE, true),
    |device| device.discard(MIDDLE, BLOCK),
    |device| device.write_zeroes(SIZE - BLOCK, BLOCK, ZeroOptions::new()),
    |device| device.flush(),
];

fn write(device: &FileDevice, offset: u64, fua: bool) -> Result<()> {
    let options = WriteOptions::new().with_fua(fua);
    device.write(offset, (&[7; BLOCK as usize]).into(), options)
}

fn read(device: &FileDevice) -> Result<()> {
    let mut block = IoBuf::new(BLOCK as usize);
    device.read(MIDDLE, block.bufs_mut())?;
    assert!(block.iter().all(|&byte| byte == 7), "the data is wrong");
    Ok(())
}

/// A new device that has already read and written.
fn used(path: &Path, direct: bool) -> FileDevice {
    drop(fs::remove_file(path));
    let options = FileDevice::options().create_if_missing(SIZE);
    let device = options.direct(direct).open(path).unwrap();
    write(&device, MIDDLE, false).and(read(&device)).unwrap();
    device
}

fn resize(path: &Path, size: u64) {
    let file = fs::File::options().write(true).open(path);
    file.unwrap().set_len(size).unwrap();
}

#[track_caller]
fn assert_offline(outcome: Result<()>, text: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Offline, "{error}");
    assert_mentions(error, &[text]);
}

/// With io_uring, cached and direct; with helper threads; and on an OS thread.
fn in_each_way(test: impl Fn(&Path, bool) + Sync) {
    with_path(|path| [false, true].into_iter().for_each(|it| test(path, it)));
    confined(&[libc::SYS_io_uring_setup], || {
        with_path(|path| test(path, false));
    });
    let (_limit, folder) = (time_limit(), tempfile::tempdir().unwrap());
    test(&folder.path().join("disk"), false);
}

#[test]
fn after_a_truncation_every_call_fails_and_none_brings_the_size_back() {
    in_each_way(|path, direct| {
        for first in CHANGES.into_iter().chain([read as Call]) {
            let device = used(path, direct);
            resize(path, BLOCK);
            assert_offline(first(&device), "truncated");
            assert_eq!(fs::metadata(path).unwrap().len(), BLOCK);
            resize(path, SIZE);
            for call in CHANGES.into_iter().chain([read as Call]) {
                assert_offline(call(&device), "truncated");
            }
        }
    });
}

#[test]
fn what_a_truncation_has_cut_off_is_not_reported_as_a_hole() {
    in_each_way(|path, direct| {
        let device = used(path, direct);
        resize(path, BLOCK);
        assert_offline(device.extent_at(MIDDLE, BLOCK).map(drop), "truncated");
    });
}

#[test]
fn a_truncation_is_noticed_although_the_size_has_come_back() {
    in_each_way(|path, direct| {
        for call in CHANGES.into_iter().chain([read as Call]) {
            let device = used(path, direct);
            // As `cp` does.
            let other = vec![9; SIZE as usize];
            fs::write(path, &other).unwrap();
            assert_offline(call(&device), "truncated");
            assert!(fs::read(path).unwrap() == other);
        }
    });
}

#[test]
fn the_loss_of_one_byte_is_noticed() {
    with_path(|path| {
        for call in CHANGES {
            let device = used(path, false);
            resize(path, SIZE - 1);
            assert_offline(call(&device), "truncated");
            assert_eq!(fs::metadata(path).unwrap().len(), SIZE - 1);
        }
    });
}

#[test]
fn a_reader_too_never_gives_zeroes_for_lost_data() {
    with_path(|path| {
        drop(used(path, false));
        let reader = FileDevice::options().read_only(true).open(path).unwrap();
        read(&reader).unwrap();
        resize(path, 0);
        resize(path, SIZE);
        assert_offline(read(&reader), "truncated");
    });
}

#[test]
fn no_read_is_wrong_when_a_truncation_races_with_a_deep_queue() {
    with_path(|path| {
        for _ in 0..20 {
            let device = &used(path, false);
            let started = &rmi::sync::Barrier::new(17);
            let work = move |index: u64| {
                started.wait();
                loop {
                    let outcome = match index % 4 {
                        0 => write(device, SIZE - BLOCK, false),
                        _ => read(device),
                    };
                    if outcome.is_err() {
                        return assert_offline(outcome, "truncated");
                    }
                }
            };
            rmi::scope(|s| {
                (0..16).for_each(|index| drop(s.spawn(move || work(index))));
                started.wait();
                s.spawn_blocking(|| [0, SIZE].map(|size| resize(path, size)));
            });
        }
    });
}

#[test]
fn after_a_deletion_changes_fail_and_the_data_can_be_read() {
    let delete: fn(&Path) = |path| fs::remove_file(path).unwrap();
    let replace: fn(&Path) = |path| {
        let other = path.with_extension("other");
        fs::write(&other, "").and(fs::rename(other, path)).unwrap();
    };
    in_each_way(|path, direct| {
        for (mishap, first) in [delete, replace].into_iter().cycle().zip(CHANGES) {
            let device = used(path, direct);
            mishap(path);
            assert_offline(first(&device), "deleted");
            for call in CHANGES {
                assert_offline(call(&device), "deleted");
            }
            device.read(BLOCK, (&mut [0; 4096]).into()).unwrap();
        }
    });
}

#[test]
#[ignore = "needs root and a loop device; scripts/test runs it"]
fn needs_loop_device_to_notice_the_loss_of_the_file_behind_it() {
    with_path(|path| {
        let attach = |direct| {
            fs::write(path, vec![7; 2 * SIZE as usize]).unwrap();
            let attached = Attached::to(path, &["--offset", "1M"]);
            let device = FileDevice::options().direct(direct).open(&attached.0);
            let device = device.unwrap();
            write(&device, MIDDLE, true).and(read(&device)).unwrap();
            (device, attached)
        };
        for direct in [false, true] {
            for first in [CHANGES[2], CHANGES[6], read] {
                let (device, attached) = attach(direct);
                resize(path, SIZE + BLOCK);
                assert_offline(first(&device), "truncated");
                drop(device);
                assert_mentions(FileDevice::open(&attached.0).unwrap_err(), &["truncated"]);
                fs::remove_file(path).unwrap();
            }
            let (device, _attached) = attach(direct);
            fs::remove_file(path).unwrap();
            for call in CHANGES {
                assert_offline(call(&device), "deleted");
            }
            read(&device).unwrap();
        }
    });
}

#[test]
fn a_flush_knows_how_nfs_keeps_a_deleted_file() {
    with_path(|path| {
        let device = used(path, false);
        fs::rename(path, path.with_file_name(".nfs00000000000a1b2c00000001")).unwrap();
        assert_offline(device.flush(), "deleted");
        read(&device).unwrap();
    });
}

#[test]
fn a_file_that_is_renamed_or_extended_or_never_had_a_name_goes_on_working() {
    let assert_works = |device: &FileDevice| {
        CHANGES.into_iter().for_each(|call| call(device).unwrap());
        device.discard(0, SIZE).unwrap();
        write(device, MIDDLE, true).and(read(device)).unwrap();
    };
    in_each_way(|path, direct| {
        let (device, moved) = (used(path, direct), path.with_extension("moved"));
        fs::rename(path, &moved).unwrap();
        resize(&moved, 2 * SIZE);
        assert_works(&device);

        let nameless = tempfile::tempfile().unwrap();
        nameless.set_len(SIZE).unwrap();
        let fd = std::os::fd::AsRawFd::as_raw_fd(&nameless);
        assert_works(&FileDevice::open(format!("/proc/self/fd/{fd}")).unwrap());
    });
}
