//! Rust devices behind the targets, in a program that hosts SPDK itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmi::Handle;
use rmi::block::{
    BlockDevice, DeviceId, Durability, ErrorKind, FaultyDevice, Info, MemoryDevice, Result,
    WriteOptions, ZeroOptions,
};
use rmi::io::{Bufs, BufsMut};
use rmi::spdk::{self, Bdev, Registration, Spdk};
use rmi_testkit::allocations::Counting;
use serde_json::{Value, json};

use crate::iscsi::{IQN, Initiator};
use crate::nvme::Host;
use crate::served::assert_mentions;
use crate::{BLOCK, Call, Client, Exports, iscsi_node, lvol, namespace, passthru, raid};

pub fn with_spdk(test: impl FnOnce()) {
    with_reactors(|_| test());
}

pub fn with_reactors(test: impl FnOnce(&Handle)) {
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

pub fn try_call((method, params): Call) -> Result<Value, String> {
    spdk::rpc::call(method, &params).map_err(|error| error.to_string())
}

pub fn apply(calls: impl IntoIterator<Item = Call>) {
    calls.into_iter().for_each(|it| drop(try_call(it).unwrap()));
}

pub fn export(bdevs: &[&str]) -> Exports {
    let exports = Exports::new();
    apply(exports.calls(bdevs));
    exports
}

/// It notes the changes that it is asked for. Past its first 16 MiB it reads as zeroes.
pub struct Spy {
    info: Info,
    data: MemoryDevice,
    seen: Mutex<Vec<&'static str>>,
}

impl Spy {
    pub fn register(name: &str, blocks: u64, change: fn(Info) -> Info) -> Arc<Self> {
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

    pub fn take(&self) -> Vec<&'static str> {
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

pub fn faulty(name: &str) -> Arc<FaultyDevice<MemoryDevice>> {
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
                (
                    "vhost_create_blk_controller",
                    json!({ "ctrlr": "vm", "dev_name": bdev }),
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
