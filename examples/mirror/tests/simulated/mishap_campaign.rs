//! Random mishaps, and random commands without `--force`. A read fails, or has the latest write.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use rmi::block::{ErrorKind, Fault, Operation};
use rmi::sim::{Simulation, random};
use rmi_mirror::{Mirror, State};

use crate::pair::*;

const PLACES: [u64; 3] = [0, 512, 3 * REGION];

static REFUSALS: AtomicU64 = AtomicU64::new(0);
static READS: AtomicU64 = AtomicU64::new(0);

struct World {
    sides: [Side; 2],
    is_up: [bool; 2],
    backups: [Vec<Vec<u8>>; 2],
    version: u8,
    /// For each place, the last write that was acknowledged. Later ones may have landed too.
    latest: [u8; 3],
}

fn pick(count: usize) -> usize {
    random(0..count as u64) as usize
}

impl World {
    fn write(&mut self, side: usize) {
        let place = pick(3);
        self.version += 1;
        if self.sides[side].write(PLACES[place], self.version).is_ok() {
            self.latest[place] = self.version;
        }
    }

    fn read(&self, side: usize, place: usize) -> bool {
        let found = self.sides[side].read(PLACES[place]);
        let valid = self.latest[place]..=self.version;
        let is_valid = found.as_ref().ok().is_none_or(|it| valid.contains(it));
        assert!(is_valid, "read {found:?}, and not {valid:?}");
        [&REFUSALS, &READS][usize::from(found.is_ok())].fetch_add(1, SeqCst);
        found.is_ok()
    }

    fn set_up(&mut self, side: usize, is_up: bool) {
        match (std::mem::replace(&mut self.is_up[side], is_up), is_up) {
            (false, true) => {
                self.sides[side].disk.clear_faults();
                self.sides[side].start();
            }
            (true, false) => [Side::stop, Side::crash][pick(2)](&self.sides[side]),
            _ => {}
        }
    }

    fn do_anything(&mut self) {
        let side = pick(2);
        let (one, other) = (&self.sides[side], &self.sides[1 - side]);
        match pick(10) {
            _ if !self.is_up[side] => self.set_up(side, true),
            0 => self.set_up(side, false),
            1 => one.machine.partition(&other.machine),
            2 => one.machine.heal(&other.machine),
            3 => drop(one.promote(false)),
            4 => drop(one.run(Mirror::discard_changes)),
            5 | 6 => self.write(side),
            7 => rmi::sleep(Duration::from_millis(random(0..1500))),
            _ => drop(self.read(side, pick(3))),
        }
    }

    /// Harms one of two copies that are in step.
    fn harm(&mut self, side: usize) {
        if pick(3) == 0 {
            return match pick(2) {
                0 => self.sides[side].corrupt(PLACES[pick(3)]),
                _ => (self.sides[side].disk)
                    .inject(Fault::error(ErrorKind::Io).on([Operation::Flush]).times(1)),
            };
        }
        self.set_up(side, false);
        // What the other copy writes from here on, no backup has.
        if pick(2) == 0 {
            self.set_up(1 - side, false);
        }
        let backups = &self.backups[side];
        match pick(4) {
            0 => self.sides[side].create_anew(pick(2) == 0),
            _ => self.sides[side].overwrite(0, &backups[pick(backups.len())]),
        }
    }

    fn settle(&mut self) {
        self.sides[0].machine.heal(&self.sides[1].machine);
        (0..2).for_each(|side| self.set_up(side, false));
        (0..2).for_each(|side| self.set_up(side, true));
        rmi::sleep(4 * TIMEOUT);
    }

    /// Follows the manual, knowing which copy was harmed.
    fn recover(&mut self, harmed: usize) {
        self.settle();
        if self.sides[harmed].status().peer.contains("another volume") {
            self.set_up(harmed, false);
            self.sides[harmed].create_anew(false);
            self.settle();
        }
        if !self.sides.iter().any(|it| it.status().state.is_owner()) {
            self.sides[1 - harmed].promote(true).unwrap();
            rmi::sleep(2 * TIMEOUT);
        }
        if self.sides[harmed].status().state == State::Diverged {
            self.sides[harmed].run(Mirror::discard_changes).unwrap();
        }
        wait_until_mirrored(&self.sides);
        assert_eq!(self.sides[0].verify().unrepaired, []);
        assert!((0..3).all(|place| self.read(pick(2), place)));
        assert_identical(&self.sides);
    }
}

fn scenario() {
    let mut world = World {
        sides: pair(),
        is_up: [true; 2],
        backups: Default::default(),
        version: 1,
        latest: [1; 3],
    };
    PLACES
        .map(|at| world.sides[0].write(at, 1))
        .into_iter()
        .for_each(Result::unwrap);
    for _ in 0..3 {
        for side in 0..2 {
            world.write(side);
            world.backups[side].push(world.sides[side].image());
        }
        (0..pick(3)).for_each(|_| world.write(pick(2)));
        let harmed = pick(2);
        world.harm(harmed);
        (0..12).for_each(|_| world.do_anything());
        world.recover(harmed);
    }
}

#[test]
fn no_command_without_force_loses_a_flushed_write_or_serves_old_data() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    let seeds = if cfg!(debug_assertions) { 10 } else { 1000 };
    let simulation = Simulation::new().seeds(0..seeds);
    simulation.check(scenario);
    if simulation.seeds_to_try() == (0..=seeds - 1) {
        assert!(READS.load(SeqCst) > 9 * seeds && REFUSALS.load(SeqCst) > seeds / 2);
    }
}
