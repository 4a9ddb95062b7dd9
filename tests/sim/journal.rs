//! The journal through crashes, and its group commit in virtual time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::block::{Fault, FaultyDevice, Journal, MemoryDevice, Operation};
use rmi::sim::{self, Disk, Machine, Simulation};

use crate::support::*;

const AREA: Range<u64> = 0..40 * 4096;

/// What the service has been told. It outlasts the crashes.
#[derive(Default)]
struct Told {
    /// Each record that was acknowledged or replayed, by number.
    durable: BTreeMap<u64, u64>,
    /// Bounds on the first record: from the trims that have returned, and those that have begun.
    trimmed: u64,
    trimming: u64,
    /// The contents that were made so far, and how many of them before the last replay.
    made: u64,
    settled: u64,
}

fn content(tag: u64) -> Vec<u8> {
    tag.to_le_bytes()
        .repeat([1, 5, 70, 600, 2000][tag as usize % 5])
}

fn check_replay(journal: &Journal<Disk>, told: &Mutex<Told>) -> rmi::block::Result<()> {
    let (found, records) = (
        journal.replay().collect::<Result<Vec<_>, _>>()?,
        journal.records(),
    );
    let mut told = told.lock().unwrap();
    assert!(
        (told.trimmed..=told.trimming).contains(&records.start),
        "the trim was not kept"
    );
    assert!(
        told.durable.keys().all(|&it| it < records.end),
        "a record was lost"
    );
    assert!(found.iter().map(|it| it.number).eq(records.clone()));
    for record in found {
        let tag = u64::from_le_bytes(record.bytes[..8].try_into().unwrap());
        assert!(record.bytes == content(tag));
        let is_twin = |(&number, &known): (&u64, &u64)| known == tag && number != record.number;
        assert!(
            !told.durable.iter().any(is_twin),
            "an old record came back with a new number"
        );
        match told.durable.insert(record.number, tag) {
            Some(known) => assert_eq!(tag, known, "a record was replaced"),
            None => assert!(tag > told.settled, "a dropped record came back"),
        }
    }
    (told.trimmed, told.trimming, told.settled) = (records.start, records.start, told.made);
    Ok(())
}

fn append_for_ever(journal: &Journal<Disk>, told: &Mutex<Told>) -> rmi::block::Result<()> {
    loop {
        let tag = {
            let mut told = told.lock().unwrap();
            told.made += 1;
            told.made
        };
        let number = journal.append(&content(tag))?;
        assert_eq!(told.lock().unwrap().durable.insert(number, tag), None);
    }
}

fn trim_for_ever(journal: &Journal<Disk>, told: &Mutex<Told>) -> rmi::block::Result<()> {
    loop {
        journal.wait_until_half_full()?;
        let records = journal.records();
        let first_kept = sim::random(records.start..records.end + 1);
        told.lock().unwrap().trimming = first_kept;
        journal.trim(first_kept)?;
        told.lock().unwrap().trimmed = first_kept;
    }
}

/// Runs until the disk fails.
fn serve(disk: Disk, told: &Mutex<Told>) {
    let opened = Journal::open(disk, AREA).and_then(|it| check_replay(&it, told).map(|()| it));
    match opened {
        Ok(journal) => rmi::scope(|s| {
            (0..3).for_each(|_| drop(s.spawn(|| append_for_ever(&journal, told))));
            s.spawn(|| trim_for_ever(&journal, told));
        }),
        Err(error) => assert_mentions(error, &["injected"]),
    }
}

/// A service on a disk with `flaw` goes through crashes and failed requests.
fn crash_again_and_again(flaw: Option<Fault>) {
    let (machine, told) = (Machine::new("store"), Arc::new(Mutex::new(Told::default())));
    let disk = machine.add_disk(AREA.end, 512);
    Journal::create(disk.clone(), AREA).unwrap();
    for _ in 0..8 {
        flaw.iter().for_each(|it| disk.inject(it.clone()));
        if sim::random(0..3) == 0 {
            let fault = Fault::lost_cache().after(sim::random(0..20));
            disk.inject(fault.times(1));
        }
        let (own_disk, own_told) = (disk.clone(), Arc::clone(&told));
        machine.start(2, move || serve(own_disk, &own_told));
        rmi::sleep(Duration::from_micros(sim::random(0..15_000)));
        machine.crash();
        disk.clear_faults();
    }
    check_replay(&Journal::open(disk, AREA).unwrap(), &told).unwrap();
}

#[test]
fn through_crashes_nothing_durable_is_lost_and_nothing_dropped_comes_back() {
    let _limit = time_limit();
    sim::check(|| crash_again_and_again(None));
}

#[test]
fn that_check_catches_a_disk_that_ignores_flushes() {
    let _limit = time_limit();
    let flaw = || Some(Fault::ignored().on([Operation::Flush]));
    let failure = Simulation::new().try_check(move || crash_again_and_again(flaw()));
    let cause = failure.unwrap_err().cause;
    assert!(
        ["lost", "not kept", "damaged"]
            .iter()
            .any(|it| cause.contains(it)),
        "{cause}"
    );
}

/// The records of each flush, and the time of each append.
fn group_commit(writers: u32) -> (f64, Duration) {
    const EACH: u32 = 30;
    let disk = Arc::new(FaultyDevice::new(
        MemoryDevice::new(4 << 20, 512).unwrap(),
        0,
    ));
    let journal = Journal::create(Arc::clone(&disk), 0..4 << 20).unwrap();
    disk.inject(Fault::delay(Duration::from_millis(1)).on([Operation::Flush]));
    let (began, write) = (rmi::now(), || {
        (0..EACH).for_each(|_| _ = journal.append(&[1; 64]).unwrap())
    });
    rmi::scope(|s| (0..writers).for_each(|_| drop(s.spawn(write))));
    (
        f64::from(writers * EACH) / disk.strikes() as f64,
        (rmi::now() - began) / EACH,
    )
}

#[test]
fn with_64_writers_a_flush_carries_at_least_40_records_and_one_writer_is_not_delayed() {
    let _limit = time_limit();
    Simulation::new().seeds(0..10).check(|| {
        let ((records, _), (_, alone)) = (group_commit(64), group_commit(1));
        assert!(records >= 40.0, "{records}");
        assert!(alone < Duration::from_micros(1100), "{alone:?}");
    });
}
