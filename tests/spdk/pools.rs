//! SPDK's shared pools, on as many reactors as a server has, crowded onto our CPUs.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::path::Path;
use std::sync::Mutex;
use std::{fs, ptr};

use rmi::block::{self, BlockDevice, Info, WriteOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::spdk::{self, Bdev, Done, Registration, Spdk, SpdkBuilder, sys};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

struct Over(Bdev);

impl BlockDevice for Over {
    fn info(&self) -> Info {
        let info = self.0.info();
        info.with_id(info.id.derive("over"))
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> block::Result<()> {
        self.0.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> block::Result<()> {
        self.0.write(offset, from, options)
    }

    fn flush(&self) -> block::Result<()> {
        self.0.flush()
    }
}

fn on(reactors: usize) -> SpdkBuilder {
    spdk_builder().runtime(builder(reactors))
}

fn saved(subsystem: &str, method: &str) -> Value {
    let calls = rpc("framework_get_config", json!({ "name": subsystem }));
    let mut calls = calls.as_array().unwrap().iter();
    calls.find(|it| it["method"] == method).unwrap()["params"].clone()
}

fn start_with(builder: SpdkBuilder, calls: &[(&str, Value)]) -> Result<Spdk, spdk::Error> {
    let calls = calls
        .iter()
        .map(|(method, params)| json!({ "method": method, "params": params }));
    let file = config_file(json!([{ "subsystem": "bdev", "config": Vec::from_iter(calls) }]));
    builder.config_file(file.path()).start()
}

/// Has every SPDK thread hold a channel at once, as iSCSI's do once each has a connection. Returns
/// how many threads there are.
fn check_a_channel_on_every_thread() -> usize {
    /// The addresses of each thread and of its channel.
    static HELD: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
    static DESCRIPTOR: Mutex<usize> = Mutex::new(0);
    extern "C" fn on_event(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {}
    unsafe extern "C" fn get(_: *mut c_void) {
        // SAFETY: the descriptor is open until `close`.
        let held = unsafe {
            let channel = sys::spdk_bdev_get_io_channel(*DESCRIPTOR.lock().unwrap() as _);
            (sys::spdk_get_thread() as usize, channel as usize)
        };
        HELD.lock().unwrap().push(held);
    }
    unsafe extern "C" fn put(_: *mut c_void) {
        for &(thread, channel) in HELD.lock().unwrap().iter() {
            // SAFETY: a channel is put once, on the thread that got it.
            unsafe {
                if thread == sys::spdk_get_thread() as usize && channel != 0 {
                    sys::spdk_put_io_channel(channel as _);
                }
            }
        }
    }
    unsafe extern "C" fn put_all(done: *mut c_void) {
        // SAFETY: this is an SPDK thread, and the argument is passed on.
        unsafe { sys::spdk_for_each_thread(Some(put), done, Some(close)) };
    }
    unsafe extern "C" fn close(done: *mut c_void) {
        // SAFETY: this is the thread that opened it, and the argument is the `Done`.
        unsafe {
            sys::spdk_bdev_close(*DESCRIPTOR.lock().unwrap() as _);
            Done::from_raw(done).finish(());
        }
    }
    rpc(
        "bdev_null_create",
        json!({ "name": "null", "num_blocks": 2048, "block_size": 512 }),
    );
    // SAFETY: this is the app thread, and the last callback takes the `Done`.
    spdk::call(|done: Done<()>| unsafe {
        let (name, mut descriptor) = (c"null".as_ptr(), ptr::null_mut());
        let status = sys::spdk_bdev_open_ext(
            name,
            false,
            Some(on_event),
            ptr::null_mut(),
            &mut descriptor,
        );
        assert_eq!(status, 0);
        *DESCRIPTOR.lock().unwrap() = descriptor as usize;
        sys::spdk_for_each_thread(Some(get), done.into_raw(), Some(put_all));
    })
    .unwrap();
    let held = HELD.lock().unwrap();
    assert!(held.iter().all(|&(_, channel)| channel != 0), "{held:?}");
    held.len()
}

/// `RMI_TEST_REACTORS=128` runs it on that many.
#[test]
fn forty_reactors_each_read_an_exported_device_with_the_defaults() {
    let reactors = std::env::var("RMI_TEST_REACTORS").map_or(40, |it| it.parse().unwrap());
    let log = rmi_testkit::alone(|| {
        let files = Rlimit {
            current: Some(256),
            ..getrlimit(Resource::Nofile)
        };
        setrlimit(Resource::Nofile, files).unwrap();
        // The namespace comes back as a bdev of this process, so it needs an id of its own.
        let builder = on(reactors).rpc_guard("nvmf_subsystem_add_ns", |params| {
            params["namespace"]["nguid"] = "F".repeat(32).into();
            Ok(())
        });
        let spdk = builder.start().unwrap();
        malloc("base", 128);
        let base = Bdev::open("base").unwrap();
        write(&base, 0, 7).unwrap();
        Registration::new("top")
            .base(&base)
            .register(Over(base))
            .unwrap();
        let mut far = export_over_tcp("top");
        (far["name"], far["subnqn"]) = ("far".into(), NQN.into());
        far["fabrics_connect_timeout_us"] = (LONG.as_micros() as u64).into();
        rpc("bdev_nvme_attach_controller", far);
        let bdevs = ["top", "farn1"].map(|name| Bdev::open_read_only(name).unwrap());
        spdk.handle().scope(|s| {
            let reads = || {
                bdevs
                    .iter()
                    .for_each(|it| assert_eq!(read(it, 0).unwrap(), 7))
            };
            (0..reactors).for_each(|reactor| s.spawn_on(reactor, reads).join().unwrap());
        });
        assert!(check_a_channel_on_every_thread() >= 2 * reactors);

        let (buffers, caches) = (
            saved("iobuf", "iobuf_set_options"),
            saved("bdev", "bdev_set_options"),
        );
        assert!(buffers["large_pool_count"].as_u64().unwrap() > 96 * reactors as u64);
        assert_eq!(caches["iobuf_large_cache_size"], 16);
        assert!(
            saved("iscsi", "iscsi_set_options")["pdu_pool_size"]
                .as_u64()
                .unwrap()
                > 36_864
        );
        drop(bdevs);
        rpc("bdev_nvme_detach_controller", json!({ "name": "far" }));
        spdk.shutdown(LONG).unwrap();
    });
    assert!(!log.contains("Failed to populate"), "{log}");
}

#[test]
fn the_defaults_that_spdk_tgt_saves_work_on_more_reactors_and_in_little_memory() {
    rmi_testkit::alone(|| {
        let calls = [
            (
                "iobuf_set_options",
                json!({ "small_pool_count": 8192, "large_pool_count": 1024 }),
            ),
            (
                "accel_set_options",
                json!({ "small_cache_size": 128, "large_cache_size": 16 }),
            ),
            (
                "bdev_set_options",
                json!({ "bdev_io_pool_size": 65535, "iobuf_large_cache_size": 16 }),
            ),
            (
                "iscsi_set_options",
                json!({ "pdu_pool_size": 36864, "max_sessions": 100 }),
            ),
            (
                "nvmf_create_transport",
                json!({ "trtype": "TCP", "num_shared_buffers": 511, "buf_cache_size": u32::MAX }),
            ),
        ];
        let spdk = start_with(on(24).memory(1 << 30), &calls).unwrap();
        check_a_channel_on_every_thread();
        assert_eq!(saved("iscsi", "iscsi_set_options")["max_sessions"], 100);
        spdk.shutdown(LONG).unwrap();
    });
}

#[test]
fn chosen_sizes_are_kept_and_a_transport_leaves_the_channels_their_buffers() {
    let log = rmi_testkit::alone(|| {
        let calls = [
            ("iobuf_set_options", json!({ "large_pool_count": 600 })),
            (
                "bdev_set_options",
                json!({ "iobuf_small_cache_size": 500, "bdev_io_cache_size": 2000 }),
            ),
            (
                "nvmf_create_transport",
                json!({ "trtype": "TCP", "buf_cache_size": 4000 }),
            ),
        ];
        let spdk = start_with(on(12), &calls).unwrap();
        check_a_channel_on_every_thread();
        let caches = saved("bdev", "bdev_set_options");
        assert_eq!(saved("iobuf", "iobuf_set_options")["large_pool_count"], 600);
        assert_eq!(caches["iobuf_small_cache_size"], 500);
        assert_eq!(caches["bdev_io_cache_size"], 2000);
        spdk.shutdown(LONG).unwrap();
    });
    assert_mentions(
        log,
        &[
            "`buf_cache_size` asks for 4000",
            "of `iobuf_set_options` to",
        ],
    );
}

#[test]
fn choices_that_cannot_work_say_what_to_change() {
    rmi_testkit::alone(|| {
        let calls = [("iobuf_set_options", json!({ "large_pool_count": 100 }))];
        assert_mentions(
            start_with(on(12), &calls).unwrap_err(),
            &[
                "`large_pool_count` of `iobuf_set_options` is 100",
                "12 reactors need at least 200",
            ],
        );
    });
}

#[test]
fn a_pool_of_pdus_that_the_caches_would_empty_is_refused() {
    rmi_testkit::alone(|| {
        let calls = [("iscsi_set_options", json!({ "pdu_pool_size": 16 }))];
        let error = start_with(on(2), &calls).unwrap_err();
        assert_mentions(error, &["`pdu_pool_size` is 16", "at least 768"]);
    });
}

#[test]
fn too_little_memory_says_how_much_is_needed() {
    rmi_testkit::alone(|| {
        let error = on(12).memory(256 << 20).start().unwrap_err();
        assert_mentions(error, &["DPDK has 256 MiB", "12 reactors take about 904"]);
    });
}

#[test]
fn what_a_smaller_machine_saved_loads_and_so_does_what_this_one_saved() {
    let file = |runner: u32, run: usize| {
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("saved-{runner}-{run}.json"))
    };
    // Each run is a process that loads what the one before it saved.
    let run = || {
        let file = |run| file(std::os::unix::process::parent_id(), run);
        let run = (1..).find(|&run| !file(run).exists()).unwrap();
        let spdk = match run {
            1 => start_with(
                on(4),
                &[("nvmf_create_transport", json!({ "trtype": "TCP" }))],
            ),
            _ => on(16).config_file(file(run - 1)).start(),
        };
        let sections = ["iobuf", "accel", "bdev", "iscsi", "nvmf"].map(|name| {
            json!({ "subsystem": name, "config": rpc("framework_get_config", json!({ "name": name })) })
        });
        fs::write(file(run), json!({ "subsystems": sections }).to_string()).unwrap();
        check_a_channel_on_every_thread();
        spdk.unwrap().shutdown(LONG).unwrap();
    };
    let files = [1, 2, 3].map(|run| file(std::process::id(), run));
    files.iter().for_each(|it| drop(fs::remove_file(it)));
    let saved = files.each_ref().map(|file| {
        rmi_testkit::alone(run);
        fs::read_to_string(file).unwrap()
    });
    files.iter().for_each(|it| drop(fs::remove_file(it)));
    assert_ne!(saved[0], saved[1]);
    assert_eq!(saved[1], saved[2]);
}
