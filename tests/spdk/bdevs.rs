//! Threads call SPDK.

use std::sync::Arc;

use rmi::block::{
    BlockDevice, Durability, ErrorKind, FaultyDevice, MemoryDevice, WriteOptions, conformance,
};
use rmi::io::IoBuf;
use rmi::poller::{self, Activity};
use rmi::spdk::{self, Bdev, Registration, Spdk};
use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[test]
fn malloc_aio_lvol_and_raid_conform_and_say_what_is_durable() {
    run_spdk(|| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for (name, size) in [("aio", 12), ("store", 32)] {
            let file = folder.path().join(name);
            let created = std::fs::File::create(&file).unwrap();
            created.set_len(size << 20).unwrap();
            rpc(
                "bdev_aio_create",
                json!({ "name": name, "filename": file, "block_size": 4096 }),
            );
        }
        for (name, size) in [("malloc", 12), ("left", 6), ("right", 6)] {
            malloc(name, size);
        }
        rpc(
            "bdev_lvol_create_lvstore",
            json!({ "bdev_name": "store", "lvs_name": "pool" }),
        );
        rpc(
            "bdev_lvol_create",
            json!({ "lvs_name": "pool", "lvol_name": "thin", "size_in_mib": 12, "thin_provision": true }),
        );
        rpc(
            "bdev_raid_create",
            json!({ "name": "raid", "raid_level": "0", "strip_size_kb": 64, "base_bdevs": ["left", "right"] }),
        );
        for (name, durability) in [
            ("malloc", Durability::Volatile),
            ("aio", Durability::OnFlush),
            ("pool/thin", Durability::OnFlush),
            ("raid", Durability::Volatile),
        ] {
            let bdev = Bdev::open(name).unwrap();
            assert_eq!(
                (bdev.info().size, bdev.info().durability),
                (12 << 20, durability),
                "{name}"
            );
            conformance::check(&bdev).assert_passed();
        }
        let aio = Bdev::open("aio").unwrap();
        aio.omit_from_saved_config().and(aio.flush()).unwrap();
        let saved = rpc("framework_get_config", json!({ "name": "bdev" }));
        let calls = saved.as_array().unwrap().iter();
        let files = calls.filter(|call| call["method"] == "bdev_aio_create");
        let names = Vec::from_iter(files.map(|call| &call["params"]["name"]));
        assert_eq!(names, ["store"]);
        conformance::check(&Bdev::open_read_only("left").unwrap()).assert_passed();
        assert_eq!(Bdev::open("left").unwrap_err().kind(), ErrorKind::Busy);
        assert_mentions(
            Bdev::open("nope").unwrap_err(),
            &["`nope`", "there is none"],
        );
        for (name, is_interleaved) in [("interleaved", true), ("separate", false)] {
            rpc(
                "bdev_malloc_create",
                json!({ "name": name, "num_blocks": 64, "block_size": 512, "md_size": 8, "md_interleave": is_interleaved }),
            );
            for refusal in [Bdev::open(name), Bdev::open_read_only(name)].map(Result::unwrap_err) {
                assert_eq!(refusal.kind(), ErrorKind::Unsupported);
                assert_mentions(refusal, &[&format!("8 bytes of {name} metadata")]);
            }
        }
    });
}

#[test]
fn an_lvol_and_what_is_stacked_on_it_keep_what_was_flushed_through_a_power_cut() {
    run_spdk(|| {
        let device = faulty("base");
        Registration::new("base")
            .register(Arc::clone(&device))
            .unwrap();
        rpc(
            "bdev_lvol_create_lvstore",
            json!({ "bdev_name": "base", "lvs_name": "pool" }),
        );
        rpc(
            "bdev_lvol_create",
            json!({ "lvs_name": "pool", "lvol_name": "thick", "size_in_mib": 12 }),
        );
        rpc(
            "bdev_passthru_create",
            json!({ "name": "top", "base_bdev_name": "pool/thick" }),
        );
        let crash = |bdev| (device.cut_power().unwrap(), device.restore_power(), bdev).2;
        conformance::check_durability(Bdev::open("top").unwrap(), crash).assert_passed();
    });
}

#[test]
fn a_power_cut_amid_an_lvols_own_writes_takes_nothing_that_was_flushed() {
    const CLUSTER: u64 = 128 << 10;
    run_spdk(|| {
        for seed in 0..8 {
            let memory = MemoryDevice::new(8 << 20, 4096).unwrap();
            let device = Arc::new(FaultyDevice::new(memory, seed));
            let register = || Registration::new("base").register(Arc::clone(&device));
            register().unwrap();
            rpc(
                "bdev_lvol_create_lvstore",
                json!({ "bdev_name": "base", "lvs_name": "pool", "cluster_sz": CLUSTER }),
            );
            let create = |name| {
                rpc(
                    "bdev_lvol_create",
                    json!({ "lvs_name": "pool", "lvol_name": name, "size_in_mib": 1, "thin_provision": true }),
                );
                Bdev::open(&format!("pool/{name}")).unwrap()
            };
            let (clone, other) = (create("clone"), create("other"));
            (0..4).for_each(|index| write(&clone, index * CLUSTER, 7).unwrap());
            (0..2).for_each(|index| write(&other, index * CLUSTER, 8).unwrap());
            clone.flush().unwrap();

            rpc(
                "bdev_lvol_snapshot",
                json!({ "lvol_name": "pool/clone", "snapshot_name": "old" }),
            );
            // The clusters that the clone is copied into include one that the other gives up.
            other.discard(CLUSTER, CLUSTER).unwrap();
            (0..4).for_each(|index| write(&clone, index * CLUSTER + 4096, 9).unwrap());
            device.cut_power().unwrap();
            drop((clone, other));
            spdk::unregister("base").unwrap_err();

            device.restore_power();
            register().unwrap();
            let [clone, other] = ["pool/clone", "pool/other"].map(|it| Bdev::open(it).unwrap());
            write(&other, CLUSTER, 1).unwrap();
            let found = [0, 1, 2, 3].map(|index| read(&clone, index * CLUSTER).unwrap());
            assert_eq!((found, read(&other, 0).unwrap()), ([7; 4], 8), "{seed}");
            drop((clone, other));
            spdk::unregister("base").unwrap();
        }
    });
}

#[test]
#[ignore = "needs an SPDK with raid5f; scripts/test runs it"]
fn needs_raid5f_to_be_written_in_whole_stripes() {
    run_spdk(|| {
        let raid = |name: &str, members, strip_kib: u32| {
            let members = Vec::from_iter((0..members).map(|index| format!("{name}{index}")));
            members.iter().for_each(|member| malloc(member, 4));
            rpc(
                "bdev_raid_create",
                json!({ "name": name, "raid_level": "raid5f", "strip_size_kb": strip_kib, "base_bdevs": members }),
            );
        };
        raid("even", 3, 4);
        raid("odd", 4, 4);
        raid("wide", 3, 512);
        rpc(
            "bdev_passthru_create",
            json!({ "name": "top", "base_bdev_name": "odd" }),
        );
        for (name, stripe) in [("even", 8192), ("top", 12288)] {
            let bdev = Bdev::open(name).unwrap();
            assert_eq!(bdev.info().block_size, stripe);
            conformance::check(&bdev).assert_passed();
            let refusal = write(&bdev, 0, 1).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
        }
        let refusal = Bdev::open("wide").unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert_mentions(refusal, &["units of 1048576 bytes"]);
        let reader = Bdev::open_read_only("wide").unwrap();
        assert_eq!(reader.info().block_size, 512);
        conformance::check(&reader).assert_passed();
    });
}

#[test]
fn only_memory_that_is_unfit_for_dma_is_bounced() {
    run_spdk(|| {
        malloc("disk", 16);
        let (bdev, mut pooled) = (Bdev::open("disk").unwrap(), IoBuf::new(8 << 20));
        pooled.fill(7);
        bdev.write(0, pooled.bufs(), WriteOptions::new()).unwrap();
        bdev.read(0, (&mut pooled[512..1024]).into()).unwrap();
        assert_eq!(bdev.bounces(), 0);
        let mut plain = vec![0; 512];
        bdev.read(0, (&mut plain).into()).unwrap();
        bdev.read(0, (&mut pooled[1..513]).into()).unwrap();
        assert_eq!((bdev.bounces(), plain), (2, vec![7; 512]));
    });
}

#[test]
fn the_error_and_delay_bdevs_fail_and_hold_only_their_requests() {
    run_spdk(|| {
        malloc("disk", 4);
        rpc("bdev_error_create", json!({ "base_name": "disk" }));
        let latency = 20_000;
        let delay = json!({ "name": "slow", "base_bdev_name": "EE_disk", "avg_read_latency": latency,
            "p99_read_latency": latency, "avg_write_latency": 0, "p99_write_latency": 0 });
        rpc("bdev_delay_create", delay);
        let bdev = Bdev::open("slow").unwrap();
        let inject = |io, error| {
            rpc(
                "bdev_error_inject_error",
                json!({ "name": "EE_disk", "io_type": io, "error_type": error, "num": 1 }),
            )
        };
        inject("write", "failure");
        assert_eq!(write(&bdev, 0, 1).unwrap_err().kind(), ErrorKind::Io);
        // With nothing else in flight.
        inject("write", "nomem");
        write(&bdev, 0, 2).unwrap();

        let started = std::time::Instant::now();
        assert_eq!(read(&bdev, 0).unwrap(), 2);
        assert!(started.elapsed().as_micros() >= latency);

        // The error bdev keeps this one until a reset.
        inject("write", "pending");
        let below = Bdev::open_read_only("EE_disk").unwrap();
        rmi::scope(|s| {
            let stuck = s.spawn_local(|| write(&bdev, 0, 3));
            let stuck = stuck.join_timeout(SHORT).unwrap_err();
            write(&bdev, 4096, 4).and(below.reset()).unwrap();
            assert!(stuck.join().unwrap().is_err());
        });
    });
}

#[test]
fn more_threads_than_spdk_has_requests_all_finish() {
    rmi_testkit::alone(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let small = json!({ "method": "bdev_set_options", "params": { "bdev_io_pool_size": 255, "bdev_io_cache_size": 8 } });
        std::fs::write(
            &file,
            json!({ "subsystems": [{ "subsystem": "bdev", "config": [small] }] }).to_string(),
        )
        .unwrap();
        let spdk = spdk_builder().config_file(file.path()).start().unwrap();
        malloc("disk", 8);
        let delay = json!({ "name": "slow", "base_bdev_name": "disk", "avg_read_latency": 2000,
            "p99_read_latency": 2000, "avg_write_latency": 2000, "p99_write_latency": 2000 });
        rpc("bdev_delay_create", delay);
        let bdev = &Bdev::open("slow").unwrap();
        spdk.handle().scope(|s| {
            for index in 0..1000 {
                s.spawn(move || {
                    write(bdev, index * 4096, index as u8).unwrap();
                    assert_eq!(read(bdev, index * 4096).unwrap(), index as u8);
                });
            }
        });
    });
}

#[test]
fn more_flushes_of_an_lvol_than_spdk_has_requests_finish_and_then_fail_as_its_file_is_removed() {
    rmi_testkit::alone(|| {
        let small = json!({ "method": "bdev_set_options", "params": { "bdev_io_pool_size": 255, "bdev_io_cache_size": 8 } });
        let config = config_file(json!([{ "subsystem": "bdev", "config": [small] }]));
        let spdk = spdk_builder().config_file(config.path()).start().unwrap();
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        file.as_file().set_len(16 << 20).unwrap();
        rpc(
            "bdev_aio_create",
            json!({ "name": "aio", "filename": file.path(), "block_size": 4096 }),
        );
        rpc(
            "bdev_lvol_create_lvstore",
            json!({ "bdev_name": "aio", "lvs_name": "pool" }),
        );
        rpc(
            "bdev_lvol_create",
            json!({ "lvs_name": "pool", "lvol_name": "disk", "size_in_mib": 4 }),
        );
        let bdev = Bdev::open("pool/disk").unwrap();
        spdk.handle().scope(|s| {
            // A reactor's first channel takes its cache out of the pool.
            (0..2).for_each(|it| s.spawn_on(it, || bdev.flush()).join().unwrap().unwrap());
            (0..400).for_each(|_| drop(s.spawn(|| bdev.flush().unwrap())));
        });
        spdk.handle().scope(|s| {
            let work = || std::iter::repeat_with(|| bdev.flush()).find_map(Result::err);
            let callers = Vec::from_iter((0..16).map(|index| s.spawn_on(index % 2, work)));
            rpc("bdev_aio_delete", json!({ "name": "aio" }));
            for caller in callers {
                caller.join().unwrap().unwrap();
            }
        });
        assert_eq!(bdev.flush().unwrap_err().kind(), ErrorKind::Offline);
        drop(bdev);
        spdk.shutdown(LONG).unwrap();
    });
}

#[test]
fn a_deletion_under_io_fails_the_callers_and_frees_the_name() {
    run_spdk(|| {
        for _ in 0..5 {
            malloc("disk", 4);
            let [busy, idle] = [(); 2].map(|()| Bdev::open("disk").unwrap());
            rmi::scope(|s| {
                let work = || {
                    std::iter::repeat_with(|| read(&busy, 0))
                        .find_map(Result::err)
                        .unwrap()
                };
                let callers = Vec::from_iter((0..16).map(|index| s.spawn_on(index % 2, work)));
                rmi::sleep(SHORT);
                rpc("bdev_malloc_delete", json!({ "name": "disk" }));
                for caller in callers {
                    let error = caller.join().unwrap();
                    assert_eq!(error.kind(), ErrorKind::Offline);
                    assert_mentions(error, &["`disk` has been removed"]);
                }
            });
            assert_eq!(idle.flush().unwrap_err().kind(), ErrorKind::Offline);
        }
    });
}

#[test]
fn a_handle_follows_a_resize() {
    run_spdk(|| {
        rpc(
            "bdev_null_create",
            json!({ "name": "disk", "num_blocks": 256, "block_size": 4096 }),
        );
        let bdev = Bdev::open("disk").unwrap();
        assert_eq!(
            read(&bdev, 1 << 20).unwrap_err().kind(),
            ErrorKind::OutOfRange
        );
        rpc("bdev_null_resize", json!({ "name": "disk", "new_size": 2 }));
        yield_until(|| bdev.info().size == 2 << 20);
        read(&bdev, 1 << 20).unwrap();
    });
}

#[test]
fn an_os_thread_and_another_runtime_are_forwarded_and_a_poller_is_refused() {
    rmi_testkit::alone(|| {
        let spdk: Spdk = spdk_builder().start().unwrap();
        malloc("disk", 1);
        let bdev = Bdev::open("disk").unwrap();
        write(&bdev, 0, 9).unwrap();
        assert_eq!(run(1, || read(&bdev, 0)).unwrap(), 9);
        let (sender, refusals) = rmi::sync::queue::unbounded();
        let poll = move || (sender.send(panic_of(|| read(&bdev, 0))), Activity::Done).1;
        spdk.block_on(|| poller::every_turn("reader", poll).detach());
        assert_mentions(
            refusals.recv().unwrap(),
            &["Bdev::read", "scheduler context"],
        );
        spdk.shutdown(LONG).unwrap();
    });
}
