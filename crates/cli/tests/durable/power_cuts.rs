//! What an lvol store or a raid has on its medium when the power goes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use rmi::Handle;
use rmi::block::{
    BlockDevice, ErrorKind, Fault, FaultyDevice, Info, MemoryDevice, Operation, Result,
    WriteOptions, ZeroOptions,
};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::spdk::{self, Bdev, Registration};
use serde_json::{Value, json};

use crate::devices::{Spy, apply, export, faulty, try_call, with_reactors, with_spdk};
use crate::nvme::Host;
use crate::served::assert_mentions;
use crate::{BLOCK, Client, LEN, lvol, raid};

#[test]
fn an_lvols_new_clusters_are_found_on_the_medium_alone() {
    with_spdk(|| {
        let device = faulty("base");
        apply(lvol("store", "base"));
        let (mut cluster, mut copies) = (0, Vec::new());
        for (_, mut client) in export(&["store/thin"]).clients() {
            for fua in [true, false] {
                cluster += 1;
                client.write(0, cluster * 256, cluster as u8, fua).unwrap();
                if !fua {
                    client.flush(0).unwrap();
                }
                copies.push((cluster, medium(&device)));
            }
            client.write(0, 0, 9, false).unwrap();
            device.inject(Fault::error(ErrorKind::Io).on([Operation::Flush]).times(2));
            client.write(0, 0, 9, true).unwrap_err();
            client.flush(0).unwrap_err();
            client.flush(0).unwrap();
        }
        spdk::unregister("base").unwrap();

        for (cluster, bytes) in copies {
            recover(&bytes);
            let (volume, mut found) = (Bdev::open("store/thin").unwrap(), IoBuf::new(LEN));
            let offset = u64::from(cluster) << 20;
            volume.read(offset, found.bufs_mut()).unwrap();
            assert!(found.iter().all(|&it| it == cluster as u8), "{cluster}");
            drop(volume);
            spdk::unregister("copy").unwrap();
        }
    });
}

/// What a power cut would leave, if it took all that the cache holds.
fn medium(device: &FaultyDevice<MemoryDevice>) -> IoBuf {
    let mut bytes = IoBuf::new(16 << 20);
    device.get_ref().read(0, bytes.bufs_mut()).unwrap();
    bytes
}

/// Registers the bdev `copy`, in which SPDK finds the lvol store.
fn recover(bytes: &IoBuf) {
    let copy = MemoryDevice::new(16 << 20, BLOCK as u32).unwrap();
    copy.write(0, bytes.bufs(), WriteOptions::new()).unwrap();
    Registration::new("copy").register(copy).unwrap();
    apply([("bdev_wait_for_examine", Value::Null)]);
}

/// It can hold up the next write to an lvol store's metadata, which is in the first cluster, or the
/// next to its data.
struct SlowMap {
    device: FaultyDevice<MemoryDevice>,
    is_armed: AtomicBool,
    holds_a_copy: AtomicBool,
    is_holding: AtomicBool,
}

impl SlowMap {
    /// Registers the bdev `base`, with the volume `store/thin`.
    fn with_store() -> Arc<Self> {
        let memory = MemoryDevice::new(16 << 20, BLOCK as u32).unwrap();
        let base = Arc::new(Self {
            device: FaultyDevice::new(memory, 1),
            is_armed: AtomicBool::new(false),
            holds_a_copy: AtomicBool::new(false),
            is_holding: AtomicBool::new(false),
        });
        let registration = Registration::new("base");
        registration.register(Arc::clone(&base)).unwrap();
        apply(lvol("store", "base"));
        base
    }

    fn wait_until_holding(&self) {
        while !self.is_holding.load(SeqCst) {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl BlockDevice for SlowMap {
    fn info(&self) -> Info {
        self.device.info()
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.device.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        if offset < 1 << 20 && self.is_armed.swap(false, SeqCst)
            || offset >= 1 << 20 && self.holds_a_copy.swap(false, SeqCst)
        {
            self.is_holding.store(true, SeqCst);
            // A correct target answers nothing meanwhile, so there is no event to wait for.
            rmi::sleep(Duration::from_millis(500));
        }
        self.device.write(offset, from, options)
    }

    fn flush(&self) -> Result<()> {
        self.device.flush()
    }
}

#[test]
fn a_write_to_a_cluster_that_another_is_allocating_is_durable_only_with_the_map() {
    with_spdk(|| {
        let base = SlowMap::with_store();
        let exports = export(&["store/thin"]);
        let (mut first, mut second) = (Host::connect(exports.nvme), Host::connect(exports.nvme));
        base.is_armed.store(true, SeqCst);
        let allocating = thread::spawn(move || first.write(0, 0, 1, false).unwrap());
        base.wait_until_holding();
        second.write(0, 2, 7, true).unwrap();
        let bytes = medium(&base.device);
        allocating.join().unwrap();
        drop(second);
        spdk::unregister("base").unwrap();

        recover(&bytes);
        let (volume, mut found) = (Bdev::open("store/thin").unwrap(), IoBuf::new(LEN));
        volume.read(LEN as u64, found.bufs_mut()).unwrap();
        assert!(found.iter().all(|&it| it == 7));
    });
}

/// Starts `first`, and then `second` on the given reactor while the map's write is held up. Returns
/// the first byte of each cluster after a flush and a power cut. Clusters 0 and 1 begin with 1.
fn after_overlapping(first: fn(&Bdev), reactor: usize, second: fn(&Bdev), rt: &Handle) -> [u8; 4] {
    let base = SlowMap::with_store();
    let volume = Arc::new(Bdev::open("store/thin").unwrap());
    (0..2).for_each(|cluster| fill(&volume, cluster, 1));
    base.is_armed.store(true, SeqCst);
    let start = |reactor, change: fn(&Bdev)| {
        let volume = Arc::clone(&volume);
        rt.spawn_on(reactor, move || change(&volume))
    };
    let first = start(0, first);
    base.wait_until_holding();
    start(reactor, second).join().unwrap();
    first.join().unwrap();
    volume.flush().unwrap();
    let bytes = medium(&base.device);
    drop(volume);
    spdk::unregister("base").unwrap();

    recover(&bytes);
    let (volume, mut found) = (Bdev::open("store/thin").unwrap(), IoBuf::new(LEN));
    [0, 1, 2, 3].map(|cluster| {
        volume.read(cluster << 20, found.bufs_mut()).unwrap();
        found[0]
    })
}

fn fill(volume: &Bdev, cluster: u64, byte: u8) {
    let mut data = IoBuf::new(LEN);
    data.fill(byte);
    let options = WriteOptions::new();
    volume.write(cluster << 20, data.bufs(), options).unwrap();
}

#[test]
fn clusters_that_two_reactors_allocate_at_once_both_stay_in_the_map() {
    with_reactors(|rt| {
        let found = after_overlapping(|it| fill(it, 2, 2), 1, |it| fill(it, 3, 3), rt);
        assert_eq!(found, [1, 1, 2, 3]);
    });
}

#[test]
fn a_cluster_that_is_allocated_during_a_discard_stays_in_the_map() {
    with_reactors(|rt| {
        let discard = |it: &Bdev| it.discard(0, 1 << 20).unwrap();
        let found = after_overlapping(discard, 0, |it| fill(it, 3, 3), rt);
        assert_eq!(found, [0, 1, 0, 3]);
    });
}

#[test]
fn a_snapshot_while_a_cluster_is_being_copied_leaves_the_store_whole() {
    with_reactors(|rt| {
        let base = SlowMap::with_store();
        let volume = Arc::new(Bdev::open("store/thin").unwrap());
        let snapshot = |name: &str| {
            let params = json!({ "lvol_name": "store/thin", "snapshot_name": name });
            apply([("bdev_lvol_snapshot", params)]);
        };
        fill(&volume, 0, 1);
        snapshot("first");
        // This gives the clone a page of its map, which the second snapshot takes away.
        fill(&volume, 1, 1);
        base.holds_a_copy.store(true, SeqCst);
        let writer = Arc::clone(&volume);
        let copying = rt.spawn_on(1, move || fill(&writer, 0, 2));
        base.wait_until_holding();
        snapshot("second");
        copying.join().unwrap();
        let deletion = || ("bdev_lvol_delete", json!({ "name": "store/first" }));
        let in_use = Bdev::open("store/first").unwrap();
        assert_mentions(&try_call(deletion()).unwrap_err(), &["is in use"]);
        drop(in_use);
        // A descriptor closes once each reactor has let go of its channel.
        while let Err(refusal) = try_call(deletion()) {
            assert_mentions(&refusal, &["is in use"]);
        }
        volume.flush().unwrap();
        let bytes = medium(&base.device);
        drop(volume);
        spdk::unregister("base").unwrap();

        recover(&bytes);
        let (volume, mut found) = (Bdev::open("store/thin").unwrap(), IoBuf::new(LEN));
        for (cluster, byte) in [(0, 2), (1, 1)] {
            volume.read(cluster << 20, found.bufs_mut()).unwrap();
            assert_eq!(found[0], byte);
        }
    });
}

#[test]
fn a_write_during_an_inflation_stays_in_the_map() {
    with_reactors(|rt| {
        let inflate = |_: &Bdev| apply([("bdev_lvol_inflate", json!({ "name": "store/thin" }))]);
        let found = after_overlapping(inflate, 1, |it| fill(it, 3, 3), rt);
        assert_eq!(found, [1, 1, 0, 3]);
    });
}

#[test]
fn a_rebuilt_member_has_its_data_on_the_medium_without_a_flush() {
    with_spdk(|| {
        let [_kept, rebuilt] = ["a", "b"].map(faulty);
        apply([
            raid("pair", "raid1", &["a", "b"]),
            ("bdev_raid_remove_base_bdev", json!({ "name": "b" })),
        ]);
        let pair = Bdev::open("pair").unwrap();
        fill(&pair, 15, 7);
        pair.flush().unwrap();
        let member = json!({ "raid_bdev": "pair", "base_bdev": "b" });
        apply([("bdev_raid_add_base_bdev", member)]);
        let state = || try_call(("bdev_raid_get_bdevs", json!({ "category": "all" }))).unwrap();
        // SPDK counts the member a moment before it lists the rebuild, so only the data shows that it has begun.
        let has_data = || {
            let mut sector = IoBuf::new(BLOCK);
            rebuilt.read(15 << 20, sector.bufs_mut()).unwrap();
            sector[0] == 7
        };
        while !has_data() || state()[0]["process"].is_object() {
            thread::sleep(Duration::from_millis(1));
        }
        assert_eq!(state()[0]["num_base_bdevs_operational"], 2);
        assert_eq!(medium(&rebuilt)[15 << 20], 7);
    });
}

/// If it came back, it would share its clusters with the volume that has them by then.
#[test]
fn a_deleted_lvol_does_not_come_back_after_a_power_cut() {
    with_spdk(|| {
        let device = faulty("base");
        apply(lvol("store", "base"));
        Bdev::open("store/thin").unwrap().flush().unwrap();
        apply([("bdev_lvol_delete", json!({ "name": "store/thin" }))]);
        let bytes = medium(&device);
        spdk::unregister("base").unwrap();

        recover(&bytes);
        let get = |method| try_call((method, Value::Null)).unwrap();
        assert_eq!(get("bdev_lvol_get_lvstores")[0]["name"], "store");
        assert_eq!(get("bdev_lvol_get_lvols"), json!([]));
    });
}

#[test]
fn a_clients_zeroes_are_not_taken_for_an_lvol_stores_own() {
    with_reactors(|reactors| {
        let base = Spy::register("base", 4096, |it| it);
        apply(lvol("store", "base"));
        let volume = Bdev::open("store/thin").unwrap();
        let data = IoBuf::new(LEN);
        volume.write(0, data.bufs(), WriteOptions::new()).unwrap();
        // The first reactor has the thread on which the store changes its metadata.
        let zero = move || volume.write_zeroes(0, LEN as u64, ZeroOptions::new());
        let on_first = reactors.spawn_on(0, move || {
            base.take();
            zero().unwrap();
            base.take()
        });
        assert_eq!(on_first.join().unwrap(), ["zeroes"]);
    });
}
