//! Threads call SPDK.

use rmi::block::{BlockDevice, Durability, ErrorKind, WriteOptions, conformance};
use rmi::io::IoBuf;
use rmi::poller::{self, Activity};
use rmi::spdk::{Bdev, Spdk};
use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[test]
fn malloc_aio_lvol_and_raid_conform_and_say_what_is_durable() {
    run_spdk(|| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let file = folder.path().join("disk");
        std::fs::File::create(&file)
            .unwrap()
            .set_len(12 << 20)
            .unwrap();
        for (name, size) in [("malloc", 12), ("store", 32), ("left", 6), ("right", 6)] {
            malloc(name, size);
        }
        rpc(
            "bdev_aio_create",
            json!({ "name": "aio", "filename": file, "block_size": 4096 }),
        );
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
            ("pool/thin", Durability::Unflushable),
            ("raid", Durability::OnFlush),
        ] {
            let bdev = Bdev::open(name).unwrap();
            assert_eq!(
                (bdev.info().size, bdev.info().durability),
                (12 << 20, durability),
                "{name}"
            );
            conformance::check(&bdev).assert_passed();
        }
        conformance::check(&Bdev::open_read_only("left").unwrap()).assert_passed();
        assert_eq!(Bdev::open("left").unwrap_err().kind(), ErrorKind::Busy);
        assert_mentions(
            Bdev::open("nope").unwrap_err(),
            &["`nope`", "there is none"],
        );
        rpc(
            "bdev_malloc_create",
            json!({ "name": "dif", "num_blocks": 64, "block_size": 512, "md_size": 8, "md_interleave": true }),
        );
        assert_eq!(
            Bdev::open("dif").unwrap_err().kind(),
            ErrorKind::Unsupported
        );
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
