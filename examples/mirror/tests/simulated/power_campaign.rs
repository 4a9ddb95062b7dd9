//! Random faults under checked writes through both nodes.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::block::{BlockDevice, WriteOptions};
use rmi::sim::{Simulation, random};
use rmi_mirror::{Mirror, State};

use crate::pair::*;

const SECTORS: usize = SIZE as usize / 512;
/// Each of four clients has this many sectors to itself. All of them overwrite the rest.
const SHARE: usize = SECTORS / 5;

static FLUSHED_WRITES: AtomicU64 = AtomicU64::new(0);
static PROMOTIONS: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Model {
    /// A sector holds its version throughout, and versions only grow.
    versions: AtomicU64,
    /// For each sector, the version that has been promised to survive.
    durable: Mutex<Vec<u64>>,
    is_over: AtomicBool,
    finished: AtomicUsize,
}

fn pause(micros: Range<u64>) {
    rmi::sleep(Duration::from_micros(random(micros)));
}

fn versions(mirror: &Mirror, sectors: Range<usize>) -> Option<Vec<u64>> {
    let mut bytes = vec![0; 512 * sectors.len()];
    mirror
        .read(512 * sectors.start as u64, (&mut bytes).into())
        .ok()?;
    Some(
        bytes
            .chunks(512)
            .map(|it| u64::from_le_bytes(*it.first_chunk().unwrap()))
            .collect(),
    )
}

fn client(mirror: &Mirror, model: &Model, index: usize) {
    let own = index * SHARE..(index + 1) * SHARE;
    // What this client has been told. It dies with its machine, as does what it had not flushed.
    let mut told = model.durable.lock().unwrap().clone();
    while !model.is_over.load(SeqCst) {
        let is_own = random(0..4) > 0;
        let area = if is_own {
            own.clone()
        } else {
            4 * SHARE..4 * SHARE + 48
        };
        let start = random(area.start as u64..area.end as u64) as usize;
        let sectors = start..area.end.min(start + random(1..40) as usize);
        match random(0..8) {
            0 if mirror.flush().is_ok() => {
                model.durable.lock().unwrap()[own.clone()].copy_from_slice(&told[own.clone()]);
                FLUSHED_WRITES.fetch_add(1, SeqCst);
            }
            1 if is_own => {
                let found = versions(mirror, sectors.clone()).unwrap_or_default();
                for (sector, found) in sectors.zip(found) {
                    assert!(
                        found >= told[sector],
                        "sector {sector} has {found}, after {}",
                        told[sector]
                    );
                }
            }
            kind => {
                let version = model.versions.fetch_add(1, SeqCst) + 1;
                let bytes = version.to_le_bytes().repeat(64 * sectors.len());
                let options = WriteOptions::new().with_fua(kind == 2);
                if mirror
                    .write(512 * start as u64, (&bytes).into(), options)
                    .is_ok()
                    && is_own
                {
                    told[sectors.clone()].fill(version);
                    if options.fua {
                        model.durable.lock().unwrap()[sectors].fill(version);
                    }
                }
            }
        }
        // Bursts, with rests in which the map is swept.
        pause(if random(0..12) == 0 {
            0..1_500_000
        } else {
            0..400
        });
    }
    model.finished.fetch_add(1, SeqCst);
}

fn scenario() {
    let (sides, model) = (pair(), Arc::new(Model::default()));
    model.durable.lock().unwrap().resize(SECTORS, 0);
    let start_clients = |side: usize| {
        for (index, model) in (2 * side..2 * side + 2).zip(std::iter::repeat(Arc::clone(&model))) {
            sides[side].spawn(move |mirror| client(&mirror, &model, index));
        }
    };
    let restart = |side: usize| {
        sides[side].start();
        start_clients(side);
    };
    (0..2).for_each(start_clients);

    for _ in 0..4 {
        // Short pauses put the next fault inside the recovery from the last.
        pause([0..10_000, 0..60_000, 0..1_200_000][random(0..3) as usize].clone());
        let (one, down) = (
            random(0..2) as usize,
            [0..5_000, 0..800_000][random(0..2) as usize].clone(),
        );
        let (side, other) = (&sides[one], &sides[1 - one]);
        match random(0..7) {
            0..=3 => {
                side.crash();
                // The operator fails over, and forces that only if the dead owner was not ahead.
                let (dead, living) = (side.label(), other.status());
                let is_safe = matches!(dead.state, State::Owner | State::Alone)
                    && (living.state, living.epoch) == (State::Follower, dead.epoch);
                if random(0..3) > 0 && other.promote(is_safe).is_ok() {
                    PROMOTIONS.fetch_add(is_safe.into(), SeqCst);
                }
                pause(down);
                restart(one);
            }
            4 => {
                side.crash();
                pause(0..2_000);
                other.crash();
                restart(one);
                pause(down);
                restart(1 - one);
            }
            5 => {
                match random(0..2) {
                    0 => side.machine.partition(&other.machine),
                    _ => side.machine.mute(&other.machine),
                }
                pause(down);
                side.machine.heal(&other.machine);
            }
            _ => {
                wait_until_mirrored(&sides);
                drop(side.promote(false));
            }
        }
    }

    model.is_over.store(true, SeqCst);
    wait_until(|| model.finished.load(SeqCst), |&finished| finished == 4);
    rmi::sleep(TIMEOUT);
    wait_until_mirrored(&sides);
    let found = sides[random(0..2) as usize]
        .run(|mirror| versions(mirror, 0..SECTORS))
        .unwrap();
    for (sector, (found, durable)) in found
        .iter()
        .zip(&*model.durable.lock().unwrap())
        .enumerate()
    {
        assert!(
            found >= durable,
            "sector {sector} has {found}, but {durable} was flushed"
        );
    }
    assert_identical(&sides);
    // No power cut has left a block with the wrong checksum.
    let findings = sides[0].verify();
    assert_eq!(
        findings.repaired_on_owner + findings.repaired_on_follower,
        0
    );
    assert_eq!(findings.unrepaired, []);
}

#[test]
fn power_cuts_lose_no_flushed_write_and_end_with_identical_copies() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    let seeds = if cfg!(debug_assertions) { 20 } else { 1000 };
    let simulation = Simulation::new().seeds(0..seeds);
    simulation.check(scenario);
    if simulation.seeds_to_try() == (0..=seeds - 1) {
        assert!(FLUSHED_WRITES.load(SeqCst) > 5 * seeds && PROMOTIONS.load(SeqCst) > seeds / 5);
    }
}
