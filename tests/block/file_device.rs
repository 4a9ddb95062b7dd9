//! The file device.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use rmi::block::{BlockDevice, ErrorKind, FileDevice, WriteOptions, ZeroOptions, conformance};
use rmi::io::IoBuf;
use rmi_testkit::kernel::confined;

use crate::support::*;

pub fn with_path(test: impl FnOnce(&Path) + Send) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    run(2, || test(&folder.path().join("disk")));
}

fn conforms(path: &Path) {
    let options = FileDevice::options().create_if_missing(10 << 20);
    for options in [
        options.clone(),
        options.clone().block_size(1),
        options.clone().direct(true),
        options.read_only(true),
    ] {
        conformance::check(&options.open(path).unwrap()).assert_passed();
    }
    let reopen = |device| (drop(device), FileDevice::open(path).unwrap()).1;
    conformance::check_durability(FileDevice::open(path).unwrap(), reopen).assert_passed();
}

#[test]
fn it_conforms_cached_direct_and_read_only() {
    with_path(conforms);
}

#[test]
fn it_conforms_without_io_uring_and_fallocate() {
    confined(&[libc::SYS_io_uring_setup, libc::SYS_fallocate], || {
        with_path(conforms)
    });
}

/// A loop device, which is detached on drop.
pub struct Attached(pub String);

impl Attached {
    pub fn to(path: impl AsRef<Path>, options: &[&str]) -> Self {
        let mut losetup = Command::new("losetup");
        losetup.args(["-f", "--show"]).args(options);
        let node = losetup.arg(path.as_ref()).output().unwrap().stdout;
        let node = String::from_utf8(node).unwrap().trim().to_owned();
        assert!(node.starts_with("/dev/loop"));
        Self(node)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        drop(Command::new("losetup").args(["-d", &self.0]).status());
    }
}

#[test]
#[ignore = "needs root and a loop device; scripts/test runs it"]
fn needs_loop_device_and_conforms_on_it() {
    with_path(|path| {
        std::fs::File::create(path)
            .unwrap()
            .set_len(10 << 20)
            .unwrap();
        let attached = Attached::to(path, &["-b", "4096"]);
        let raw = attached.0.clone();
        let options = FileDevice::options();
        for (options, block) in [
            (options.clone().direct(true), 4096),
            (options.block_size(512), 512),
        ] {
            let device = options.open(&raw).unwrap();
            assert_eq!(
                (device.info().size, device.info().block_size),
                (10 << 20, block)
            );
            assert_eq!(FileDevice::open(&raw).unwrap_err().kind(), ErrorKind::Busy);
            conformance::check(&device).assert_passed();
        }
    });
}

#[test]
#[ignore = "needs root and a loop device; scripts/test runs it"]
fn needs_loop_device_to_keep_writers_off_whatever_it_shows() {
    with_path(|path| {
        let assert_busy = |path: &Path, text: &str| {
            let error = FileDevice::open(path).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Busy);
            assert_mentions(error, &[text]);
        };
        let options = FileDevice::options().create_if_missing(2 << 20);
        let writer = options.open(path).unwrap();
        let front = Attached::to(path, &["--sizelimit", "1M"]);
        assert_busy(front.0.as_ref(), "has it open");
        drop(writer);

        // The name by which it was attached need not last.
        let link = path.with_extension("link");
        std::fs::hard_link(path, &link).unwrap();
        assert_busy(&link, &front.0);
        std::fs::remove_file(path).unwrap();
        assert_busy(&link, &format!("losetup -d {}", front.0));
        drop(options.read_only(true).open(&link).unwrap());

        let back = Attached::to(&link, &["--offset", "1M"]);
        drop(FileDevice::open(&back.0).unwrap());
        let stacked = Attached::to(&back.0, &[]);
        assert_busy(back.0.as_ref(), &stacked.0);
        let whole = Attached::to(&link, &[]);
        assert_busy(front.0.as_ref(), &whole.0);

        drop((whole, stacked, back, front));
        yield_until(|| FileDevice::open(&link).is_ok());
    });
}

#[test]
fn a_writer_has_the_file_to_itself_under_any_name() {
    with_path(|path| {
        let (link, reading) = (
            path.with_extension("link"),
            FileDevice::options().read_only(true),
        );
        let writer = FileDevice::options()
            .create_if_missing(4096)
            .open(path)
            .unwrap();
        std::fs::hard_link(path, &link).unwrap();
        for error in [
            FileDevice::open(&link).unwrap_err(),
            reading.open(path).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Busy);
            assert_mentions(error, &["disk", "has it open"]);
        }
        drop(writer);
        // A child that another test is starting may hold a copy of the descriptor for a moment.
        yield_until(|| reading.open(path).is_ok());
        let _readers = [reading.open(path).unwrap(), reading.open(&link).unwrap()];
        assert_eq!(FileDevice::open(path).unwrap_err().kind(), ErrorKind::Busy);
    });
}

#[test]
fn no_refusal_changes_a_file_or_leaves_one() {
    with_path(|path| {
        let options = FileDevice::options;
        assert_mentions(
            FileDevice::open(path).unwrap_err(),
            &["disk", "No such file"],
        );
        assert_mentions(
            options().create_if_missing(1000).open(path).unwrap_err(),
            &["1000", "512-byte"],
        );
        assert!(options().create_if_missing(u64::MAX).open(path).is_err());
        assert!(!path.exists());
        std::fs::write(path, "").unwrap();
        assert_mentions(FileDevice::open(path).unwrap_err(), &["empty"]);
        std::fs::write(path, [7; 1000]).unwrap();
        assert_mentions(
            options().create_if_missing(512).open(path).unwrap_err(),
            &["exists with 1000 bytes"],
        );
        assert_mentions(FileDevice::open(path).unwrap_err(), &["1000", "512-byte"]);
        assert_mentions(
            options().direct(true).block_size(1).open(path).unwrap_err(),
            &["direct I/O"],
        );
        assert_mentions(
            FileDevice::open(path.parent().unwrap()).unwrap_err(),
            &["neither"],
        );
        assert_eq!(std::fs::read(path).unwrap(), [7; 1000]);
    });
}

#[test]
fn a_new_file_is_for_its_owner_alone() {
    with_path(|path| {
        let options = FileDevice::options().create_if_missing(4096);
        drop(options.open(path).unwrap());
        assert_eq!(std::fs::metadata(path).unwrap().mode() & 0o777, 0o600);
    });
}

#[test]
fn the_id_follows_the_file_and_not_its_name() {
    with_path(|path| {
        let id = |path: &Path| {
            FileDevice::options()
                .read_only(true)
                .open(path)
                .unwrap()
                .info()
                .id
        };
        let (moved, copy) = (path.with_extension("moved"), path.with_extension("copy"));
        std::fs::write(path, [0; 512]).unwrap();
        let first = id(path);
        std::fs::rename(path, &moved)
            .and(std::fs::copy(&moved, &copy))
            .unwrap();
        assert_eq!(id(&moved), first);
        assert_ne!(id(&copy), first);
    });
}

#[test]
fn only_unaligned_memory_is_bounced() {
    with_path(|path| {
        let device = FileDevice::options()
            .create_if_missing(1 << 20)
            .direct(true)
            .open(path)
            .unwrap();
        let mut buffer = IoBuf::new(8192);
        device.write(0, buffer.bufs(), WriteOptions::new()).unwrap();
        device.read(0, buffer.bufs_mut()).unwrap();
        assert_eq!(device.bounces(), 0);
        device.read(0, (&mut buffer[1..4097]).into()).unwrap();
        assert_eq!(device.bounces(), 1);
    });
}

#[test]
fn space_is_freed_only_where_that_is_allowed() {
    with_path(|path| {
        let device = FileDevice::options()
            .create_if_missing(4 << 20)
            .open(path)
            .unwrap();
        let mebibytes = || (std::fs::metadata(path).unwrap().blocks() + 1024) / 2048;
        device
            .write_zeroes(0, 4 << 20, ZeroOptions::new().with_fua(true))
            .unwrap();
        assert_eq!(mebibytes(), 4);
        device.discard(0, 1 << 20).unwrap();
        device
            .write_zeroes(1 << 20, 1 << 20, ZeroOptions::new().with_may_discard(true))
            .unwrap();
        assert_eq!(mebibytes(), 2);
    });
}

#[test]
fn after_a_failed_sync_no_flush_claims_success() {
    let _limit = time_limit();
    let folder = tempfile::tempdir().unwrap();
    let device = FileDevice::options()
        .create_if_missing(4096)
        .open(folder.path().join("disk"))
        .unwrap();
    device.flush().unwrap();
    assert!(confined(&[libc::SYS_fdatasync], || device.flush()).is_err());
    assert_mentions(
        device.flush().unwrap_err(),
        &["writes may be lost", "open the file again"],
    );
    device.read(0, (&mut [0; 512]).into()).unwrap();
}
