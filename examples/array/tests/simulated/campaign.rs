//! Random faults under the simulator's checker, and under whole blocks with snapshots. After each seed, the
//! references and the space are checked.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::block::{BlockDevice, ErrorKind, Fault, Operation, WriteOptions};
use rmi::sim::{Checker, Simulation, random};
use rmi_array::{Array, Layout, Order, Outcome};

use crate::rig::*;

/// Few enough that the checker's requests meet.
const CHECKED_BLOCKS: u64 = 8;
const PLACES: u64 = 96;

static SECTORS_CHECKED: AtomicU64 = AtomicU64::new(0);
static BLOCKS_WRITTEN: AtomicU64 = AtomicU64::new(0);

/// What one client has been told of the volume `blocks`. It outlasts the crashes.
#[derive(Default)]
struct Told {
    /// By place: the numbers that it may hold, which are the last that was acknowledged and those that failed since.
    places: Mutex<Vec<Vec<u64>>>,
    /// Each snapshot that was made, with those numbers as they were.
    snapshots: Mutex<Vec<(String, Vec<Vec<u64>>)>>,
    /// One such client runs at a time.
    is_busy: AtomicBool,
}

fn pick(count: usize) -> usize {
    random(0..count as u64) as usize
}

fn pause(most_millis: u64) {
    rmi::sleep(Duration::from_micros(random(0..1000 * most_millis)));
}

/// Fails if the read does.
fn compare(volume: &impl BlockDevice, places: &[Vec<u64>]) -> rmi::block::Result<()> {
    let mut found = vec![0; places.len() * BLOCK as usize];
    volume.read(0, (&mut found).into())?;
    for (place, (found, numbers)) in found.chunks(BLOCK as usize).zip(places).enumerate() {
        assert!(
            numbers.iter().any(|&it| found == blocks([it])),
            "place {place} has none of {numbers:?}"
        );
    }
    Ok(())
}

fn write_blocks(array: &Array, told: &Told) -> rmi::block::Result<()> {
    let volume = array.open("blocks")?;
    for _ in 0..10 {
        let first = random(0..PLACES);
        // Some are zeroes, some are common, and the rest are new.
        let number = |_| [0, random(1..20), random(20..u64::MAX), random(20..u64::MAX)][pick(4)];
        let numbers = Vec::from_iter((first..PLACES.min(first + random(1..24))).map(number));
        let note = |change: fn(&mut Vec<u64>, u64)| {
            told.places.lock().unwrap()[first as usize..]
                .iter_mut()
                .zip(&numbers)
                .for_each(|(place, it)| change(place, *it));
        };
        note(Vec::push);
        volume.write(
            first * BLOCK,
            (&blocks(numbers.clone())).into(),
            WriteOptions::new(),
        )?;
        note(|place, number| *place = vec![number]);
        BLOCKS_WRITTEN.fetch_add(numbers.len() as u64, SeqCst);

        let places = told.places.lock().unwrap().clone();
        match pick(12) {
            0 => {
                let name = format!("snapshot{}", random(0..u64::MAX));
                array.order(Order::Snapshot("blocks".into(), name.clone()))?;
                told.snapshots.lock().unwrap().push((name, places));
            }
            1 => {
                let latest = told.snapshots.lock().unwrap().pop();
                latest
                    .map(|(name, _)| array.order(Order::Delete(name)))
                    .transpose()?;
            }
            2 => compare(&volume, &places)?,
            _ => {}
        }
    }
    Ok(())
}

struct World {
    pool: Pool,
    parity: usize,
    checker: Checker,
    told: Arc<Told>,
    /// The node that the client of `blocks` is on.
    writer: usize,
    running: Arc<[AtomicU64]>,
}

impl World {
    fn start_clients(&mut self) {
        for node in [pick(self.pool.len()), pick(self.pool.len())] {
            let (checker, running) = (self.checker.clone(), Arc::clone(&self.running));
            running[node].fetch_add(1, SeqCst);
            self.pool[node].spawn(move |array| {
                array
                    .open("checked")
                    .iter()
                    .for_each(|volume| checker.drive(volume, 2, 12));
                running[node].fetch_sub(1, SeqCst);
            });
        }
        if !self.told.is_busy.swap(true, SeqCst) {
            self.writer = pick(self.pool.len());
            let told = Arc::clone(&self.told);
            self.pool[self.writer].spawn(move |array| {
                let outcome = write_blocks(&array, &told);
                assert!(
                    outcome
                        .as_ref()
                        .err()
                        .is_none_or(|it| it.kind() != ErrorKind::Corrupted),
                    "{outcome:?}"
                );
                told.is_busy.store(false, SeqCst);
            });
        }
    }

    fn crash(&self, node: usize) {
        self.checker
            .crash_client(&self.pool[node].machine, 2 * TIMEOUT);
        self.pool[node].crash();
        self.running[node].store(0, SeqCst);
        if node == self.writer {
            self.told.is_busy.store(false, SeqCst);
        }
    }

    /// Up to as many nodes as there is parity, with the owner more often than not.
    fn victims(&self, owner: usize) -> Vec<usize> {
        let mut victims = vec![if pick(2) == 0 {
            owner
        } else {
            pick(self.pool.len())
        }];
        victims.extend((1..self.parity).map(|_| pick(self.pool.len())));
        victims.dedup();
        victims
    }

    fn perhaps_promote(&self, other_than: &[usize]) {
        let others = Vec::from_iter((0..self.pool.len()).filter(|it| !other_than.contains(it)));
        if pick(3) > 0 {
            self.pool[others[pick(others.len())]].spawn(|array| drop(array.promote()));
        }
    }

    fn strike(&mut self, owner: usize) {
        let (pool, victims) = (&self.pool, self.victims(owner));
        let (members, meanwhile) = (
            || victims.iter().map(|&it| &pool[it]),
            [5, 200, 1500][pick(3)],
        );
        match pick(12) {
            0 | 1 => {
                let backups =
                    Vec::from_iter(members().map(|it| (pick(4) == 0).then(|| it.image())));
                pause(20);
                victims.iter().for_each(|&it| self.crash(it));
                self.perhaps_promote(&victims);
                pause(meanwhile);
                for (member, backup) in members().zip(backups) {
                    match backup {
                        Some(image) => member.overwrite(0, &image),
                        None if pick(3) == 0 => member.replace_disk(),
                        None => {}
                    }
                    member.start();
                }
            }
            2 | 3 => {
                // All lose power, and again during the recovery. Some come back late.
                for late in [&victims[..], &[]].into_iter().skip(pick(2)) {
                    (0..pool.len()).for_each(|it| self.crash(it));
                    (0..pool.len())
                        .filter(|it| !late.contains(it))
                        .for_each(|it| pool[it].start());
                    self.perhaps_promote(late);
                    pause(meanwhile);
                }
            }
            4 => {
                victims.iter().for_each(|&it| pool.isolate(it, true));
                self.perhaps_promote(&victims);
                pause(meanwhile);
                victims.iter().for_each(|&it| pool.isolate(it, false));
            }
            5 => {
                members().for_each(|it| it.machine.pause());
                self.perhaps_promote(&victims);
                pause(meanwhile);
                members().for_each(|it| it.machine.resume());
            }
            6 => {
                let (one, other) = (
                    &pool[victims[0]].machine,
                    &pool[(victims[0] + 1) % pool.len()].machine,
                );
                (0..3).for_each(|_| _ = one.reset_connection(other));
                one.mute(other);
                (0..2).for_each(|_| self.perhaps_promote(&[]));
                pause(meanwhile);
                one.heal(other);
            }
            7 => {
                let slots = 512 << 10..pool[0].shape.disk_bytes();
                let faults = [
                    Fault::rot(),
                    Fault::ignored().on([Operation::Write]),
                    Fault::error(ErrorKind::Io).on([Operation::Read]),
                ];
                members().for_each(|it| {
                    it.disk.inject(
                        faults[pick(3)]
                            .clone()
                            .within(slots.clone())
                            .probability(0.3),
                    )
                });
                pause(100);
                members().for_each(|it| it.disk.clear_faults());
                self.wait_for_clients();
                pool[0].scrub();
            }
            8 => {
                let full = if pick(2) == 0 {
                    Vec::from_iter(members())
                } else {
                    Vec::from_iter(pool.iter())
                };
                full.iter().for_each(|it| it.disk.set_space(Some(0)));
                pause(meanwhile);
                full.iter().for_each(|it| it.disk.set_space(None));
            }
            9 | 10 => {
                // These miss a frame, and before they can catch up, as many others are lost for good.
                let is_full = pick(2) == 0;
                match is_full {
                    true => members().for_each(|it| it.disk.set_space(Some(0))),
                    false => victims.iter().for_each(|&it| self.crash(it)),
                }
                self.perhaps_promote(&victims);
                pause(meanwhile);
                (0..pool.len()).for_each(|it| self.crash(it));
                members().for_each(|it| it.disk.set_space(None));
                let others = Vec::from_iter(
                    pool.iter()
                        .enumerate()
                        .filter(|it| !victims.contains(&it.0)),
                );
                others
                    .iter()
                    .cycle()
                    .skip(pick(others.len()))
                    .take(self.parity)
                    .for_each(|it| it.1.replace_disk());
                pool.iter().for_each(Member::start);
            }
            _ => {
                members().for_each(|it| {
                    it.disk.inject(
                        Fault::error(ErrorKind::Io)
                            .on([Operation::Write])
                            .after(random(0..8))
                            .times(1),
                    )
                });
                pause(meanwhile);
                victims.iter().for_each(|&it| self.crash(it));
                members().for_each(|it| (it.disk.clear_faults(), it.start()).1);
            }
        }
    }

    fn wait_for_clients(&self) {
        let is_busy =
            || self.told.is_busy.load(SeqCst) || self.running.iter().any(|it| it.load(SeqCst) > 0);
        let deadline = rmi::now() + Duration::from_secs(200);
        while is_busy() {
            assert!(
                rmi::now() < deadline,
                "a client hangs: {:#?}",
                self.pool[0].status()
            );
            rmi::sleep(TIMEOUT / 10);
        }
    }

    fn verify(&self) {
        self.wait_for_clients();
        self.pool.wait_until_healthy();
        let (checker, told, member) = (
            self.checker.clone(),
            Arc::clone(&self.told),
            &self.pool[pick(self.pool.len())],
        );
        member.run(move |array| {
            checker.verify(&array.open("checked").unwrap());
            let mut volumes = told.snapshots.lock().unwrap().clone();
            volumes.push(("blocks".into(), told.places.lock().unwrap().clone()));
            volumes
                .iter()
                .for_each(|(name, places)| compare(&array.open(name).unwrap(), places).unwrap());
        });
        SECTORS_CHECKED.fetch_add(self.checker.sectors_checked(), SeqCst);
        member.audit();
        // Every shard is there, so a scrub has nothing to do.
        let before = member.status();
        let after = member.scrub();
        assert!(
            after.damaged_segments == 0
                && (after.epoch != before.epoch || after.repaired == before.repaired),
            "{after:#?}"
        );

        let Outcome::Volumes(all) = member.order(Order::List).unwrap() else {
            panic!("that is no list")
        };
        all.into_iter()
            .for_each(|it| drop(member.order(Order::Delete(it.name)).unwrap()));
        let (space, segment) = (member.settled_space(), 3 * self.parity as u64 * (64 << 10));
        assert!(
            (space.used, member.audit()) == (0, 0) && space.raw_used <= 3 * segment,
            "{space:?}"
        );
    }
}

fn scenario() {
    let (layout, nodes) = [(Layout::TwoPlusOne, 4), (Layout::FourPlusTwo, 6)]
        .get(pick(10))
        .copied()
        .unwrap_or((Layout::TwoPlusOne, 3));
    let mut world = World {
        pool: Pool::new(layout, nodes),
        parity: layout.parity(),
        checker: Checker::new(0..CHECKED_BLOCKS * BLOCK),
        told: Arc::default(),
        writer: 0,
        running: (0..nodes).map(|_| AtomicU64::new(0)).collect(),
    };
    world.pool[0].create("checked", CHECKED_BLOCKS);
    world.pool[1].create("blocks", PLACES);
    world
        .told
        .places
        .lock()
        .unwrap()
        .resize(PLACES as usize, vec![0]);
    for _ in 0..4 {
        let owner = world.pool.wait_until_healthy().owner;
        world.start_clients();
        pause(25);
        world.strike(owner);
        // What a crashed node had sent to the owner may land for a while, and the model of `blocks` does not allow for that.
        rmi::sleep(2 * TIMEOUT);
    }
    world.verify();
}

#[test]
fn no_fault_within_the_parity_loses_a_write_serves_old_data_or_leaks_space() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    let seeds = if cfg!(debug_assertions) { 5 } else { 500 };
    let simulation = Simulation::new().seeds(0..seeds);
    simulation.check(scenario);
    if simulation.seeds_to_try() == (0..=seeds - 1) {
        assert!(
            SECTORS_CHECKED.load(SeqCst) > 100 * seeds && BLOCKS_WRITTEN.load(SeqCst) > 200 * seeds
        );
    }
}
