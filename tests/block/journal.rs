//! The journal, and what it makes of a damaged disk. `tests/sim/journal.rs` has the crashes.

use std::ops::Range;
use std::sync::Arc;

use rmi::CancelToken;
use rmi::block::{
    BlockDevice, ErrorKind, Fault, FaultyDevice, FileDevice, Journal, MemoryDevice, Operation,
    WriteOptions,
};

use crate::support::*;

const PAGE: u64 = 4096;
/// 30 pages of ring, with other data on both sides.
const AREA: Range<u64> = 4 * PAGE..36 * PAGE;
const RING: u64 = AREA.start + 2 * PAGE;

type Disk = Arc<FaultyDevice<MemoryDevice>>;

fn disk() -> Disk {
    Arc::new(FaultyDevice::new(
        MemoryDevice::new(40 * PAGE, 512).unwrap(),
        0,
    ))
}

fn bytes_of(disk: &Disk, range: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    disk.read(range.start, (&mut bytes).into()).unwrap();
    bytes
}

fn put(disk: &Disk, offset: u64, bytes: &[u8]) {
    disk.write(offset, bytes.into(), WriteOptions::new().with_fua(true))
        .unwrap();
}

fn flip(disk: &Disk, offset: u64) {
    let sector = offset / 512 * 512;
    let mut bytes = bytes_of(disk, sector..sector + 512);
    bytes[(offset - sector) as usize] ^= 4;
    put(disk, sector, &bytes);
}

/// Record `n` has 100 bytes of `n`, and a page to itself.
fn with_records(count: u8) -> (Disk, Journal<Disk>) {
    let disk = disk();
    let journal = Journal::create(Arc::clone(&disk), AREA).unwrap();
    (0..count).for_each(|n| assert_eq!(journal.append(&[n; 100]).unwrap(), u64::from(n)));
    (disk, journal)
}

fn open(disk: &Disk) -> rmi::block::Result<Journal<Disk>> {
    Journal::open(Arc::clone(disk), AREA)
}

fn contents(journal: &Journal<impl BlockDevice>) -> Vec<(u64, Vec<u8>)> {
    journal
        .replay()
        .map(Result::unwrap)
        .map(|it| (it.number, it.bytes))
        .collect()
}

#[track_caller]
fn assert_holds(disk: &Disk, records: Range<u8>) {
    let expected = Vec::from_iter(records.map(|n| (n.into(), vec![n; 100])));
    assert_eq!(contents(&open(disk).unwrap()), expected);
}

#[track_caller]
fn assert_refused(disk: &Disk, kind: ErrorKind, words: &str) {
    let before = bytes_of(disk, AREA);
    let error = open(disk).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(error, &[words]);
    assert!(bytes_of(disk, AREA) == before);
}

#[test]
fn records_of_any_length_come_back_lap_after_lap_on_any_block_size() {
    let _limit = time_limit();
    for block in [1, 512, 520, 4096, 8192] {
        let size = 40 * 4096u64.next_multiple_of(block);
        let disk = Arc::new(MemoryDevice::new(size, block as u32).unwrap());
        let mut journal = Journal::create(Arc::clone(&disk), 0..size).unwrap();
        let lengths = [0, 1, 4035, 4036, 4037, 9000, journal.longest_record()];
        let record = |n: u64| (n, vec![n as u8; lengths[n as usize % lengths.len()]]);
        for n in 0..60 {
            assert_eq!(journal.append(&record(n).1).unwrap(), n);
            let first = n.saturating_sub(2);
            journal.trim(first).unwrap();
            if n % 4 == 0 {
                drop(journal);
                journal = Journal::open(Arc::clone(&disk), 0..size).unwrap();
            }
            assert!(contents(&journal) == Vec::from_iter((first..=n).map(record)));
        }
    }
}

#[test]
fn it_works_in_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = || {
        FileDevice::options()
            .create_if_missing(1 << 20)
            .open(folder.path().join("log"))
    };
    run(1, || {
        Journal::create(file().unwrap(), 0..1 << 20)
            .unwrap()
            .append(b"kept")
            .unwrap();
        let journal = Journal::open(file().unwrap(), 0..1 << 20).unwrap();
        assert_eq!(contents(&journal), [(0, b"kept".to_vec())]);
    });
}

#[test]
fn a_trim_inside_a_batch_is_exact_and_numbers_go_on_after_an_empty_journal() {
    let _limit = time_limit();
    let (disk, journal) = with_records(0);
    (0..9).for_each(|n| assert_eq!(journal.submit(&[n; 100]).unwrap(), Some(n.into())));
    assert_eq!(journal.trim(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    journal.wait_until_durable(8).unwrap();
    assert_eq!((journal.records(), journal.used()), (0..9, PAGE));
    journal.trim(4).unwrap();
    journal.trim(2).unwrap();
    drop(journal);
    assert_holds(&disk, 4..9);
    open(&disk).unwrap().trim(9).unwrap();
    let journal = open(&disk).unwrap();
    assert_eq!((journal.used(), journal.append(b"").unwrap()), (0, 9));
    for outside in [0..AREA.start, AREA.end..40 * PAGE] {
        assert!(bytes_of(&disk, outside).iter().all(|&it| it == 0));
    }
}

#[test]
fn a_bad_last_batch_is_a_torn_tail_and_any_other_is_damage() {
    let _limit = time_limit();
    for place in [0, 20, 40, 55, 57, 159] {
        let (disk, _) = with_records(5);
        flip(&disk, RING + 4 * PAGE + place);
        assert_holds(&disk, 0..4);
        for record in [0, 3] {
            let (disk, _) = with_records(5);
            flip(&disk, RING + record * PAGE + place);
            assert_refused(
                &disk,
                ErrorKind::Corrupted,
                &format!("record {record} was durable"),
            );
        }
    }
    let (disk, _) = with_records(20);
    put(&disk, RING + PAGE, &[0; 18 * PAGE as usize]);
    assert_refused(&disk, ErrorKind::Corrupted, "record 1 was durable");
}

#[test]
fn after_a_trim_or_an_opening_the_last_batch_is_no_tail() {
    let _limit = time_limit();
    for reopens in [false, true] {
        let (disk, journal) = with_records(3);
        if !reopens {
            journal.trim(0).unwrap();
        }
        drop(journal);
        if reopens {
            drop(open(&disk).unwrap());
        }
        flip(&disk, RING + 2 * PAGE + 99);
        assert_refused(&disk, ErrorKind::Corrupted, "record 2 was durable");
    }
}

#[test]
fn a_dropped_tail_does_not_come_back_if_its_bytes_do() {
    let _limit = time_limit();
    let (disk, _) = with_records(3);
    flip(&disk, RING + 2 * PAGE + 99);
    assert_holds(&disk, 0..2);
    flip(&disk, RING + 2 * PAGE + 99);
    assert_holds(&disk, 0..2);
}

#[test]
fn records_of_an_earlier_lap_or_journal_are_not_replayed() {
    let _limit = time_limit();
    let (disk, journal) = with_records(20);
    journal.trim(20).unwrap();
    (20..33).for_each(|n| _ = journal.append(&[n; 100]).unwrap());
    drop(journal);
    assert_holds(&disk, 20..33);

    let (disk, _) = with_records(9);
    let refusal = Journal::create(Arc::clone(&disk), AREA).unwrap_err();
    assert_mentions(refusal, &["already"]);
    assert_holds(&disk, 0..9);
    let old_header = bytes_of(&disk, AREA.start..AREA.start + PAGE);
    Journal::replace(Arc::clone(&disk), AREA)
        .unwrap()
        .append(&[0; 100])
        .unwrap();
    put(&disk, AREA.start, &old_header);
    assert_holds(&disk, 0..1);
}

#[test]
fn one_whole_header_is_enough_and_the_other_is_mended() {
    let _limit = time_limit();
    let (disk, journal) = with_records(4);
    journal.trim(1).unwrap();
    drop(journal);
    for copy in [0, 1, 0] {
        flip(&disk, AREA.start + copy * PAGE + 30);
        assert_holds(&disk, 1..4);
    }
    let old_headers = bytes_of(&disk, AREA.start..RING);
    open(&disk).unwrap().append(b"later").unwrap();
    put(&disk, AREA.start, &old_headers);
    assert_refused(&disk, ErrorKind::Corrupted, "older than its records");
    (0..2).for_each(|copy| flip(&disk, AREA.start + copy * PAGE + 30));
    assert_refused(&disk, ErrorKind::Corrupted, "neither copy");
}

#[test]
fn damage_after_the_opening_ends_a_replay_with_an_error() {
    let _limit = time_limit();
    let (disk, journal) = with_records(3);
    flip(&disk, RING + PAGE + 99);
    let outcomes = journal
        .replay()
        .map(|it| it.map(|it| it.number).map_err(|it| it.kind()));
    assert_eq!(Vec::from_iter(outcomes), [Ok(0), Err(ErrorKind::Corrupted)]);
}

#[test]
fn a_replay_passes_over_what_is_trimmed_under_it() {
    let _limit = time_limit();
    let (_, journal) = with_records(20);
    let mut replay = journal.replay().map(|it| it.unwrap().number);
    assert_eq!(replay.next(), Some(0));
    journal.trim(18).unwrap();
    (0..20).for_each(|_| _ = journal.append(b"over them").unwrap());
    assert_eq!(Vec::from_iter(replay), [18, 19]);
}

/// Written from the tables in `docs/journal.md`, so that it pins the format.
fn stored(version: u32) -> Disk {
    let sealed = |mut bytes: Vec<u8>, len: usize| {
        bytes.resize(len - 4, 0);
        [&bytes[..], &crc32c::crc32c(&bytes).to_le_bytes()].concat()
    };
    let longs = |all: &[u64]| Vec::from_iter(all.iter().flat_map(|it| it.to_le_bytes()));
    let words = |all: &[u32]| Vec::from_iter(all.iter().flat_map(|it| it.to_le_bytes()));
    let (disk, id) = (disk(), vec![9; 16]);
    let counts = longs(&[30, 5, 2, 61, 6, 7, 61]);
    let header = [
        b"RMIJOURN".to_vec(),
        words(&[version, 4096]),
        id.clone(),
        counts,
    ];
    (0..2).for_each(|copy| {
        put(
            &disk,
            AREA.start + copy * PAGE,
            &sealed(header.concat(), 512),
        )
    });
    let body = [6, 7, 8]
        .map(|n| [words(&[100]), vec![n; 100]].concat())
        .concat();
    let batch = [
        id,
        longs(&[2, 61, 6]),
        words(&[3, 312, crc32c::crc32c(&body)]),
    ];
    put(
        &disk,
        RING + PAGE,
        &[sealed(batch.concat(), 56), body, vec![0; 144]].concat(),
    );
    disk
}

#[test]
fn format_1_opens_and_a_later_one_is_refused() {
    let _limit = time_limit();
    assert_holds(&stored(1), 7..9);
    assert_refused(&stored(2), ErrorKind::Unsupported, "format 2");
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    let _limit = time_limit();
    assert_refused(&disk(), ErrorKind::InvalidInput, "no journal");
    for (range, words) in [
        (0..31 * PAGE, "at least 131072"),
        (512..39 * PAGE, "multiple of 4096"),
        (0..41 * PAGE, "past the end"),
    ] {
        assert_mentions(Journal::create(disk(), range).unwrap_err(), &[words]);
    }
    let (disk, journal) = with_records(1);
    let too_long = vec![0; journal.longest_record() + 1];
    assert_mentions(journal.append(&too_long).unwrap_err(), &["limit of 12288"]);
    assert_mentions(
        journal.wait_until_durable(1).unwrap_err(),
        &["not been submitted"],
    );
    drop(journal);
    let larger = Journal::open(Arc::clone(&disk), AREA.start..40 * PAGE);
    assert_mentions(larger.unwrap_err(), &["ring of 30 pages"]);
    assert_holds(&disk, 0..1);
}

#[test]
fn a_failed_flush_stops_the_journal_until_it_is_opened_again() {
    let _limit = time_limit();
    let (disk, journal) = with_records(2);
    disk.inject(
        Fault::error(ErrorKind::NoSpace)
            .on([Operation::Flush])
            .times(1),
    );
    assert_eq!(
        journal.append(&[2; 100]).unwrap_err().kind(),
        ErrorKind::NoSpace
    );
    assert_mentions(journal.append(b"more").unwrap_err(), &["opened again"]);
    assert!(journal.trim(1).is_err() && journal.wait_until_durable(1).is_ok());
    drop(journal);
    // The opening finds the record in the cache, and makes it durable before it counts on it.
    drop(open(&disk).unwrap());
    disk.cut_power().unwrap();
    disk.restore_power();
    assert_holds(&disk, 0..3);
}

#[test]
fn a_full_journal_parks_an_append_until_a_trim_or_its_cancellation() {
    run(1, || {
        let ((disk, journal), token) = (with_records(24), CancelToken::new());
        journal.wait_until_half_full().unwrap();
        assert_eq!(journal.submit(b"never").unwrap(), None);
        rmi::scope(|s| {
            let room = s.spawn(|| journal.wait_for_room());
            let cancelled = s.spawn(|| token.run(|| journal.append(b"never")));
            let patient = s.spawn(|| journal.append(&[24; 100]));
            rmi::sleep(SHORT);
            token.cancel();
            assert_eq!(
                cancelled.join().unwrap().unwrap_err().kind(),
                ErrorKind::Cancelled
            );
            assert!(!patient.is_finished() && !room.is_finished());
            journal.trim(20).unwrap();
            assert_eq!(patient.join().unwrap().unwrap(), 24);
        });
        // A cancelled caller may be writing for others, so its write is not interrupted.
        disk.inject(Fault::delay(SHORT).on([Operation::Write]).times(1));
        token.run(|| journal.append(&[25; 100])).unwrap();
        assert!(token.run(|| journal.wait_until_half_full()).is_err());
        drop(journal);
        assert_holds(&disk, 20..26);
    });
}

#[test]
fn submitted_records_are_written_as_their_batches_fill() {
    let _limit = time_limit();
    let (disk, journal) = with_records(0);
    let count = (0..=255)
        .take_while(|&n| journal.submit(&[n; 1000]).unwrap().is_some())
        .count();
    assert!((70..110).contains(&count) && journal.records() == (0..count as u64));
    drop(journal);
    let expected = (0..count).map(|n| (n as u64, vec![n as u8; 1000]));
    assert!(contents(&open(&disk).unwrap()) == Vec::from_iter(expected));
}

#[test]
fn a_range_has_one_journal_at_a_time_and_a_close_keeps_and_seals_every_record() {
    let _limit = time_limit();
    let disk = Arc::new(MemoryDevice::new(1 << 20, 512).unwrap());
    let (own, first, second) = (|| Arc::clone(&disk), 0..512 << 10, 512 << 10..1 << 20);
    let journal = Journal::create(own(), first.clone()).unwrap();
    assert_eq!(
        Journal::open(own(), first.clone()).unwrap_err().kind(),
        ErrorKind::Busy
    );
    assert_eq!(
        Journal::replace(own(), 256 << 10..1 << 20)
            .unwrap_err()
            .kind(),
        ErrorKind::Busy
    );
    Journal::create(own(), second).unwrap().close().unwrap();
    assert_eq!(journal.submit(b"last").unwrap(), Some(0));
    journal.close().unwrap();
    disk.write(2 * 4096, (&[0; 512]).into(), WriteOptions::new())
        .unwrap();
    assert_mentions(
        Journal::open(own(), first).unwrap_err(),
        &["record 0 was durable"],
    );
}
