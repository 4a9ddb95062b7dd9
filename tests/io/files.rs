//! Files. Each case runs with io_uring if the machine allows it, and again with it forbidden.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rmi::CancelToken;
use rmi::fs::{File, TryLockError, uses_io_uring};
use rmi::io::{IoBuf, is_cancellation};
use rmi_testkit::kernel::confined;

use crate::support::*;

fn with_path(case: fn(&Path)) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    case(&folder.path().join("file"));
}

macro_rules! on_both_engines {
    ($($case:ident),+ $(,)?) => {
        mod as_allowed {$(
            #[test]
            fn $case() {
                super::run(2, || super::with_path(super::$case));
            }
        )+}

        mod without_io_uring {$(
            #[test]
            fn $case() {
                super::confined(&[libc::SYS_io_uring_setup], || {
                    super::run(2, || {
                        assert!(!super::uses_io_uring());
                        super::with_path(super::$case);
                    });
                });
            }
        )+}
    };
}

on_both_engines!(
    the_cursor_behaves_as_stds,
    threads_that_share_a_cursor_never_overwrite_each_other,
    positional_and_vectored_calls_move_the_right_bytes,
    thousands_of_threads_have_calls_in_flight,
    direct_io_works_and_explains_its_alignment,
    holes_and_zeroes_keep_the_size,
    errors_are_stds,
    a_batch_ends_when_a_call_starts_and_not_only_when_it_ends,
    calls_on_paths_and_locks_are_stds,
    an_eventfd_is_a_file_without_positions,
    a_waiting_read_of_an_eventfd_lets_a_write_pass,
    a_read_that_waits_parks_only_its_thread,
    a_timeout_or_a_cancellation_aborts_a_waiting_call,
    a_cancelled_thread_can_still_save_its_data,
);

fn the_cursor_behaves_as_stds(path: &Path) {
    let mut file = File::create_new(path).unwrap();
    file.write_all(b"hello world").unwrap();
    file.seek(SeekFrom::End(-5)).unwrap();
    file.try_clone().unwrap().write_all(b"WO").unwrap();
    let mut rest = String::new();
    file.read_to_string(&mut rest).unwrap();
    assert_eq!(rest, "rld");
    file.write_all_at(b"H", 0).unwrap();
    assert_eq!(file.into_std().stream_position().unwrap(), 11);

    let mut appender = File::options().append(true).open(path).unwrap();
    appender.write_all(b"!").unwrap();
    assert_eq!(appender.stream_position().unwrap(), 12);
    assert_eq!(std::fs::read(path).unwrap(), b"Hello WOrld!");
    assert_eq!(File::create(path).unwrap().metadata().unwrap().len(), 0);
}

fn threads_that_share_a_cursor_never_overwrite_each_other(path: &Path) {
    let file = &File::create_new(path).unwrap();
    rmi::scope(|s| {
        for mark in 0..100 {
            s.spawn(move || (&*file).write_all(&[mark; 3]).unwrap());
        }
    });
    let mut marks = std::fs::read(path).unwrap();
    marks.sort_unstable();
    assert_eq!(marks, Vec::from_iter((0..100).flat_map(|mark| [mark; 3])));
}

fn positional_and_vectored_calls_move_the_right_bytes(path: &Path) {
    let (file, far) = (File::create_new(path).unwrap(), 5 << 30);
    let parts = [IoSlice::new(b"ab"), IoSlice::new(b""), IoSlice::new(b"cde")];
    assert_eq!(file.write_vectored_at(&parts, far).unwrap(), 5);
    let (mut front, mut back) = ([9; 3], [9; 9]);
    let mut parts = [IoSliceMut::new(&mut front), IoSliceMut::new(&mut back)];
    assert_eq!(file.read_vectored_at(&mut parts, far - 1).unwrap(), 6);
    assert_eq!((&front, &back[..4]), (b"\0ab", &b"cde\x09"[..]));
    assert_eq!(file.read_at(&mut back, far + 5).unwrap(), 0);
    assert_eq!(file.read_vectored_at(&mut [], 0).unwrap(), 0);
    assert_eq!(
        file.read_exact_at(&mut back, far).unwrap_err().kind(),
        ErrorKind::UnexpectedEof
    );

    // More segments than one system call takes.
    let (bytes, mut copy) = (
        Vec::from_iter((0..9000).map(|index| index as u8)),
        vec![0; 9000],
    );
    file.write_bufs_at(
        (&Vec::from_iter(bytes.chunks(3).map(IoSlice::new))).into(),
        7,
    )
    .unwrap();
    file.read_bufs_at(
        (&mut Vec::from_iter(copy.chunks_mut(2).map(IoSliceMut::new))).into(),
        7,
    )
    .unwrap();
    assert_eq!(copy, bytes);
}

fn thousands_of_threads_have_calls_in_flight(path: &Path) {
    let file = &File::create_new(path).unwrap();
    let all_started = &rmi::sync::Barrier::new(6000);
    rmi::scope(|s| {
        for number in 0..6000u64 {
            s.spawn_local(move || {
                all_started.wait();
                file.write_all_at(&number.to_le_bytes(), number * 8)
                    .unwrap();
                let mut bytes = [0; 8];
                file.read_exact_at(&mut bytes, number * 8).unwrap();
                assert_eq!(u64::from_le_bytes(bytes), number);
            });
        }
    });
    file.sync_all().unwrap();
    assert_eq!(file.metadata().unwrap().len(), 48_000);
}

fn direct_io_works_and_explains_its_alignment(path: &Path) {
    let mut file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .direct(true)
        .open(path)
        .unwrap();
    let (block, mut copy) = (IoBuf::from(&[7; 4096][..]), IoBuf::new(8192));
    file.write_all(&block).and(file.write_all(&block)).unwrap();
    file.read_exact_at(&mut copy, 0).unwrap();
    assert!(*copy == [7; 8192]);
    let error = file.write_at(&block[..100], 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_mentions(error, &["100 bytes at offset 1", "IoBuf"]);
}

fn holes_and_zeroes_keep_the_size(path: &Path) {
    let file = File::create_new(path).unwrap();
    file.allocate(0, 1 << 20).unwrap();
    file.write_all_at(&vec![1; 1 << 20], 0).unwrap();
    file.zero_range(10, 90).unwrap();
    file.punch_hole(4096, 9 << 20).unwrap();
    file.sync_data().unwrap();
    assert!(file.metadata().unwrap().blocks() < 64);
    let expected = [
        vec![1; 10],
        vec![0; 90],
        vec![1; 3996],
        vec![0; (1 << 20) - 4096],
    ];
    assert!(std::fs::read(path).unwrap() == expected.concat());
    file.set_len(3).unwrap();
    assert_eq!(std::fs::read(path).unwrap(), [1; 3]);
}

fn errors_are_stds(path: &Path) {
    assert_eq!(File::open(path).unwrap_err().kind(), ErrorKind::NotFound);
    let writer = File::create_new(path).unwrap();
    assert_eq!(
        File::create_new(path).unwrap_err().kind(),
        ErrorKind::AlreadyExists
    );
    let reader = File::open(path).unwrap();
    assert_eq!(
        reader.write_at(b"x", 0).unwrap_err().raw_os_error(),
        Some(libc::EBADF)
    );
    assert_eq!(
        writer.write_at(b"x", u64::MAX).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    let folder = File::open(path.parent().unwrap()).unwrap();
    assert_eq!(
        folder.read_at(&mut [0], 0).unwrap_err().kind(),
        ErrorKind::IsADirectory
    );
    folder.sync_all().unwrap();
    let mut full = File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(full.write(b"x").unwrap_err().kind(), ErrorKind::StorageFull);
    writer.try_lock().unwrap();
    assert!(matches!(
        reader.try_lock_shared(),
        Err(TryLockError::WouldBlock)
    ));
}

fn calls_on_paths_and_locks_are_stds(folder: &Path) {
    let (old, new) = (folder.join("old"), folder.join("new"));
    rmi::fs::create_dir_all(folder)
        .and(rmi::fs::write(&old, "text"))
        .unwrap();
    rmi::fs::rename(&old, &new).unwrap();
    assert_eq!(rmi::fs::read_to_string(&new).unwrap(), "text");
    let (holder, waiter) = (File::open(&new).unwrap(), File::open(&new).unwrap());
    holder.lock().unwrap();
    let waiting = rmi::spawn_local(move || waiter.lock_shared());
    let waiting = waiting.join_timeout(SHORT).unwrap_err();
    holder.unlock().and(waiting.join().unwrap()).unwrap();
    rmi::fs::remove_file(&new).unwrap();
    assert_eq!(
        rmi::fs::metadata(&new).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

fn an_eventfd_is_a_file_without_positions(_: &Path) {
    let flags = rustix::event::EventfdFlags::CLOEXEC;
    let (mut counter, mut count) = (
        File::from(rustix::event::eventfd(1, flags).unwrap()),
        [0; 8],
    );
    counter
        .write_all(&2u64.to_ne_bytes())
        .and(counter.read_exact(&mut count))
        .unwrap();
    assert_eq!(u64::from_ne_bytes(count), 3);
}

fn a_waiting_read_of_an_eventfd_lets_a_write_pass(_: &Path) {
    let flags = rustix::event::EventfdFlags::CLOEXEC;
    let mut counter = File::from(rustix::event::eventfd(0, flags).unwrap());
    let mut reader = counter.try_clone().unwrap();
    reader.set_read_timeout(Some(LONG)).unwrap();
    let read = rmi::spawn_local(move || reader.read(&mut [0; 8]));
    let read = read.join_timeout(SHORT).unwrap_err();
    counter.write_all(&1u64.to_ne_bytes()).unwrap();
    assert_eq!(read.join().unwrap().unwrap(), 8);
}

fn pipe() -> (File, File) {
    let (reader, writer) = std::io::pipe().unwrap();
    (OwnedFd::from(reader).into(), OwnedFd::from(writer).into())
}

fn a_read_that_waits_parks_only_its_thread(_: &Path) {
    let (mut reader, mut writer) = pipe();
    let read = rmi::spawn_local(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).map(|_| bytes)
    });
    rmi::sleep(SHORT);
    writer.write_all(&vec![3; 200_000]).unwrap();
    drop(writer);
    assert!(read.join().unwrap().unwrap() == vec![3; 200_000]);
}

fn a_timeout_or_a_cancellation_aborts_a_waiting_call(_: &Path) {
    let ((mut reader, mut writer), mut lent) = (pipe(), [0; 4]);
    reader.set_read_timeout(Some(SHORT)).unwrap();
    assert_eq!(
        reader.read(&mut lent).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    reader.set_read_timeout(None).unwrap();
    let token = CancelToken::new();
    rmi::scope(|s| {
        s.spawn(|| (rmi::sleep(SHORT), token.cancel()));
        assert!(is_cancellation(
            &token.run(|| reader.read(&mut lent)).unwrap_err()
        ));
    });

    // Neither read is still in the kernel, to take these bytes.
    writer.write_all(b"late").unwrap();
    let mut late = [0; 4];
    reader.read_exact(&mut late).unwrap();
    assert_eq!((&late, lent), (b"late", [0; 4]));
    writer.set_write_timeout(Some(SHORT)).unwrap();
    assert_eq!(
        writer.write_all(&vec![0; 4 << 20]).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
}

fn a_cancelled_thread_can_still_save_its_data(path: &Path) {
    let token = CancelToken::new();
    token.cancel();
    token.run(|| {
        let file = File::create_new(path).unwrap();
        file.write_all_at(b"state", 0)
            .and(file.sync_data())
            .unwrap();
        assert!(is_cancellation(&file.read_at(&mut [0], 0).unwrap_err()));
    });
    assert_eq!(std::fs::read(path).unwrap(), b"state");
}

#[test]
fn files_work_on_an_os_thread() {
    let _limit = time_limit();
    with_path(the_cursor_behaves_as_stds);
    with_path(positional_and_vectored_calls_move_the_right_bytes);
}

#[test]
fn a_simulation_has_no_ring() {
    let _limit = time_limit();
    rmi::sim::check(|| assert!(!uses_io_uring()));
}

#[test]
fn a_ring_that_cannot_be_entered_is_not_used() {
    confined(&[libc::SYS_io_uring_enter], || {
        run(1, || {
            with_path(the_cursor_behaves_as_stds);
            assert!(!uses_io_uring());
        });
    });
}

#[test]
#[ignore = "needs io_uring; scripts/test runs it"]
fn needs_io_uring_and_then_makes_no_other_file_call() {
    use libc::{SYS_fallocate, SYS_fdatasync, SYS_fsync, SYS_preadv, SYS_preadv2, SYS_pwritev};
    let calls = [
        SYS_preadv,
        SYS_preadv2,
        SYS_pwritev,
        SYS_fsync,
        SYS_fdatasync,
        SYS_fallocate,
    ];
    confined(&calls, || {
        run(1, || {
            assert!(uses_io_uring());
            with_path(thousands_of_threads_have_calls_in_flight);
            with_path(holes_and_zeroes_keep_the_size);
        });
    });
}

fn a_batch_ends_when_a_call_starts_and_not_only_when_it_ends(_: &Path) {
    let (mut reader, mut writer) = pipe();
    let before = rmi_io::raw::file_batch();
    let reading = rmi::spawn_local(move || reader.read(&mut [0]).unwrap());
    yield_until(|| rmi_io::raw::file_batch() != before);
    writer.write_all(b"x").unwrap();
    assert_eq!(reading.join().unwrap(), 1);
}
