//! Rust devices behind the targets, in a program that hosts SPDK itself.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rmi::Handle;
use rmi::block::{
    BlockDevice, DeviceId, Durability, ErrorKind, Fault, FaultyDevice, Info, MemoryDevice,
    Operation, Result, WriteOptions, ZeroOptions,
};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::spdk::{self, Bdev, Registration, Spdk};
use rmi_testkit::allocations::Counting;
use serde_json::{Value, json};

use crate::iscsi::{IQN, Initiator};
use crate::nvme::Host;
use crate::served::assert_mentions;
use crate::{BLOCK, Call, Client, Exports, LEN, iscsi_node, lvol, namespace, passthru, raid};

fn with_spdk(test: impl FnOnce()) {
    with_reactors(|_| test());
}

fn with_reactors(test: impl FnOnce(&Handle)) {
    rmi_testkit::alone(|| {
        let spdk = Spdk::builder()
            .pci(false)
            .huge_pages(false)
            .start()
            .unwrap();
        test(spdk.handle());
        spdk.shutdown(Duration::from_secs(30)).unwrap();
    });
}

fn try_call((method, params): Call) -> Result<Value, String> {
    spdk::rpc::call(method, &params).map_err(|error| error.to_string())
}

fn apply(calls: impl IntoIterator<Item = Call>) {
    calls.into_iter().for_each(|it| drop(try_call(it).unwrap()));
}

fn export(bdevs: &[&str]) -> Exports {
    let exports = Exports::new();
    apply(exports.calls(bdevs));
    exports
}

/// It notes the changes that it is asked for. Past its first 16 MiB it reads as zeroes.
struct Spy {
    info: Info,
    data: MemoryDevice,
    seen: Mutex<Vec<&'static str>>,
}

impl Spy {
    fn register(name: &str, blocks: u64, change: fn(Info) -> Info) -> Arc<Self> {
        let size = blocks * BLOCK as u64;
        let spy = Arc::new(Self {
            info: change(Info::new(DeviceId::from_name(name), size, BLOCK as u32)),
            data: MemoryDevice::new(16 << 20, BLOCK as u32).unwrap(),
            seen: Mutex::default(),
        });
        Registration::new(name).register(Arc::clone(&spy)).unwrap();
        spy
    }

    fn note(&self, change: &'static str) -> Result<()> {
        self.seen.lock().unwrap().push(change);
        Ok(())
    }

    fn take(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

impl BlockDevice for Spy {
    fn info(&self) -> Info {
        self.info
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        if offset < self.data.info().size {
            return self.data.read(offset, into);
        }
        into.iter_mut().for_each(|bytes| bytes.fill(0));
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.data.write(offset, from, options)?;
        self.note(if options.fua { "FUA write" } else { "write" })
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.data.write_zeroes(offset, len, options)?;
        self.note(if options.fua { "FUA zeroes" } else { "zeroes" })
    }

    fn flush(&self) -> Result<()> {
        self.note("flush")
    }
}

#[test]
fn a_device_gets_fua_itself_and_one_flush_after_the_write_when_it_is_below_a_module() {
    with_spdk(|| {
        let [top, below] = ["top", "below"].map(|name| Spy::register(name, 256, |it| it));
        let small = Spy::register("small", 256, |it| it.with_max_transfer(BLOCK));
        let [left, right] = ["left", "right"].map(|name| Spy::register(name, 256, |it| it));
        apply([
            passthru("over", "below"),
            raid("raid", "raid0", &["left", "right"]),
        ]);
        let exports = export(&["top", "over", "small", "raid"]);
        for (protocol, mut client) in exports.clients() {
            for disk in 0..4 {
                client.write(disk, 0, 1, true).unwrap();
                client.write(disk, 0, 1, false).unwrap();
            }
            assert_eq!(top.take(), ["FUA write", "write"], "{protocol}");
            assert_eq!(small.take(), ["FUA write", "FUA write", "write", "write"]);
            for spy in [&below, &left, &right] {
                assert_eq!(spy.take(), ["write", "flush", "write"], "{protocol}");
            }
        }
        let mut host = Host::connect(exports.nvme);
        for (disk, fua) in [(0, true), (0, false), (1, true), (1, false)] {
            host.write_zeroes(disk, 0, fua).unwrap();
        }
        assert_eq!(top.take(), ["FUA zeroes", "zeroes"]);
        assert_eq!(below.take(), ["zeroes", "flush", "zeroes"]);
        host.copy(0, 0, 2, true).unwrap();
        host.compare_and_write(0, 0, [0, 1], true);
        assert_eq!(top.take(), ["FUA write"; 2]);

        const NOT_CHANGEABLE: u16 = 0x10E;
        assert_eq!(host.set_write_cache(false), Err(NOT_CHANGEABLE));
        host.set_write_cache(true).unwrap();
    });
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_plain_write_makes_the_target_allocate_nothing() {
    with_spdk(|| {
        let params = json!({ "name": "memory", "num_blocks": 64, "block_size": BLOCK });
        apply([("bdev_malloc_create", params), passthru("over", "memory")]);
        for (protocol, mut client) in export(&["over"]).clients() {
            let by_others = || {
                let own = ALLOCATOR.on_this_thread();
                ALLOCATOR.in_process() - own
            };
            let mut allocations = |fua| {
                let before = by_others();
                (0..100).for_each(|_| client.write(0, 0, 1, fua).unwrap());
                by_others() - before
            };
            assert!(allocations(true) >= 100, "{protocol}");
            assert_eq!(allocations(false), 0, "{protocol}");
        }
    });
}

#[test]
fn iscsi_disks_with_more_blocks_than_32_bits_count_are_durable_too() {
    with_spdk(|| {
        let round = Spy::register("round", 1 << 32, |it| it);
        let halves = ["a", "b"].map(|name| Spy::register(name, 1 << 31, |it| it));
        let first = Spy::register("c", 1 << 32, |it| it);
        let last = Spy::register("d", 256, |it| it);
        apply([
            raid("even", "concat", &["a", "b"]),
            raid("odd", "concat", &["c", "d"]),
        ]);
        let mut initiator = Initiator::connect(export(&["round", "even", "odd"]).iscsi);
        for disk in 0..3 {
            initiator.write(disk, 0, 1, false).unwrap();
            initiator.flush(disk).unwrap();
        }
        assert_eq!(round.take(), ["FUA write"]);
        // The raid splits a write into its two strips.
        assert_eq!(halves[0].take(), ["write", "write", "flush"]);
        assert_eq!(first.take(), ["write", "write", "flush"]);
        assert_eq!(last.take(), ["flush"]);
    });
}

fn faulty(name: &str) -> Arc<FaultyDevice<MemoryDevice>> {
    let memory = MemoryDevice::new(16 << 20, BLOCK as u32).unwrap();
    let device = Arc::new(FaultyDevice::new(
        memory.with_id(DeviceId::from_name(name)),
        1,
    ));
    let registration = Registration::new(name);
    registration.register(Arc::clone(&device)).unwrap();
    device
}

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
        let is_whole = |it: &Value| it["num_base_bdevs_operational"] == 2;
        while !is_whole(&state()[0]) || state()[0]["process"].is_object() {
            thread::sleep(Duration::from_millis(1));
        }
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

#[test]
fn a_bdev_over_a_null_bdev_is_volatile_and_is_exported() {
    with_spdk(|| {
        let params = json!({ "name": "null", "num_blocks": 64, "block_size": BLOCK });
        apply([("bdev_null_create", params), passthru("over", "null")]);
        let bdev = Bdev::open("over").unwrap();
        assert_eq!(bdev.info().durability, Durability::Volatile);
        bdev.flush().unwrap();
        drop(bdev);
        let exports = export(&["over"]);
        for (protocol, mut client) in exports.clients() {
            assert_eq!(client.write(0, 0, 1, true), Ok(()), "{protocol}");
        }
        Host::connect(exports.nvme).flush(0).unwrap();
    });
}

#[test]
fn a_bdev_that_cannot_flush_is_not_exported_and_the_listings_tell_the_truth() {
    with_spdk(|| {
        let unflushable = |it: Info| it.with_durability(Durability::Unflushable);
        for name in ["leaky", "below", "spare"] {
            Spy::register(name, 4096, unflushable);
        }
        Spy::register("frozen", 256, |it| {
            it.with_durability(Durability::Unflushable)
                .with_read_only(true)
        });
        let _disks = ["a", "b", "base"].map(faulty);
        apply(lvol("store", "base"));
        apply(lvol("local", "spare"));
        apply([
            passthru("over", "below"),
            raid("pair", "raid1", &["a", "b"]),
            ("bdev_raid_remove_base_bdev", json!({ "name": "b" })),
            (
                "bdev_null_create",
                json!({ "name": "null", "num_blocks": 64, "block_size": BLOCK }),
            ),
        ]);
        let exports = export(&["frozen", "null", "pair", "store/thin"]);
        for (bdev, culprit) in [
            ("leaky", "`leaky`"),
            ("over", "`below`"),
            ("local/thin", "`spare`"),
        ] {
            for call in [
                namespace(bdev),
                iscsi_node("other", &[bdev]),
                (
                    "iscsi_target_node_add_lun",
                    json!({ "name": IQN, "bdev_name": bdev }),
                ),
                (
                    "bdev_raid_add_base_bdev",
                    json!({ "raid_bdev": "pair", "base_bdev": bdev }),
                ),
            ] {
                let refusal = try_call(call).unwrap_err();
                assert_mentions(&refusal, &["refusing", culprit, "cannot flush"]);
            }
        }
        let mut host = Host::connect(exports.nvme);
        (1..4).for_each(|disk| host.write(disk, 0, 1, true).unwrap());

        let get = |method, params| try_call((method, params)).unwrap();
        let bdevs = get("bdev_get_bdevs", json!({}));
        assert_eq!(bdevs.as_array().unwrap().len(), 12, "{bdevs}");
        let volume = &get("bdev_get_bdevs", json!({ "name": "store/thin" }))[0];
        assert_eq!(volume["supported_io_types"]["flush"], true);
        let saved = get("framework_get_config", json!({ "name": "nvmf" })).to_string();
        assert_mentions(&saved, &["\"pair\"", volume["name"].as_str().unwrap()]);
        let saved = get("framework_get_config", json!({ "name": "bdev" })).to_string();
        assert_mentions(&saved, &["bdev_raid_create", "bdev_passthru_create"]);
    });
}

#[test]
#[ignore = "needs an SPDK with raid5f; scripts/test runs it"]
fn needs_raid5f_to_flush_the_members_that_it_has_at_the_time() {
    with_spdk(|| {
        let members = ["a", "b", "c"].map(|name| Spy::register(name, 256, |it| it));
        apply([raid("raid", "raid5f", &["a", "b", "c"])]);
        let exports = export(&["raid"]);
        let check = |present: &[Arc<Spy>]| {
            for (_, mut client) in exports.clients() {
                client.write(0, 0, 1, true).unwrap();
                client.write(0, 0, 1, false).unwrap();
                client.flush(0).unwrap();
                for member in present {
                    assert_eq!(member.take(), ["write", "flush", "write", "flush"]);
                }
            }
        };
        check(&members);
        assert_eq!(Bdev::open("c").unwrap_err().kind(), ErrorKind::Busy);

        apply([("bdev_raid_remove_base_bdev", json!({ "name": "c" }))]);
        check(&members[..2]);
        assert_eq!(members[2].take(), [""; 0]);
        // Nothing has kept it open for writing.
        let freed = Bdev::open("c").unwrap();
        let registration = Registration::new("user").base(&freed);
        let device = MemoryDevice::new(1 << 20, 512).unwrap();
        registration.register(device).unwrap();
    });
}
