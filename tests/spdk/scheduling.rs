//! SPDK's threads under the schedulers, and the RPC methods for that.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::Handle;
use rmi::block::{BlockDevice, WriteOptions};
use rmi::io::IoBuf;
use rmi::poller::{Activity, PollGroup};
use rmi::scheduler::{CpuFreq, Decisions, Metrics, Scheduler};
use rmi::spdk::nvme::Controller;
use rmi::spdk::{self, Registration, SpdkBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;
use crate::sysfs;

fn refusal(method: &str, params: Value) -> spdk::Error {
    spdk::rpc::call::<Value>(method, &params).unwrap_err()
}

/// By reactor.
fn lcores() -> Vec<u64> {
    let reactors = get("framework_get_reactors");
    let reactors = reactors["reactors"].as_array().unwrap().iter();
    reactors.map(|it| it["lcore"].as_u64().unwrap()).collect()
}

/// The id and the reactor of each thread whose name begins so.
fn threads(prefix: &str) -> Vec<(u64, usize)> {
    let (reactors, mut found) = (get("framework_get_reactors"), Vec::new());
    for (reactor, it) in reactors["reactors"].as_array().unwrap().iter().enumerate() {
        let threads = it["lw_threads"].as_array().unwrap().iter();
        let named = threads.filter(|it| it["name"].as_str().unwrap().starts_with(prefix));
        found.extend(named.map(|it| (it["id"].as_u64().unwrap(), reactor)));
    }
    found.sort_unstable();
    found
}

fn reactors_of(prefix: &str) -> Vec<usize> {
    threads(prefix).into_iter().map(|it| it.1).collect()
}

/// Writes stamped blocks to its own part of `disk` and reads them back. Returns how many.
fn verify(disk: &dyn BlockDevice, part: u64, is_over: &AtomicBool) -> u64 {
    let (mut written, mut read, mut count) = (IoBuf::new(16 << 10), IoBuf::new(16 << 10), 0);
    while !is_over.load(SeqCst) {
        count += 1;
        let (offset, stamp) = (
            (part * 8 + count % 8) << 14,
            (count << 8 | part).to_le_bytes(),
        );
        written
            .chunks_mut(8)
            .for_each(|it| it.copy_from_slice(&stamp));
        disk.write(offset, written.bufs(), WriteOptions::new())
            .unwrap();
        disk.read(offset, read.bufs_mut()).unwrap();
        assert!(read[..] == written[..], "part {part}, write {count}");
    }
    count
}

fn move_under_verified_io(moves: u64) {
    malloc("theirs", 8);
    Registration::new("ours").register(faulty("ours")).unwrap();
    let port = export_over_tcp("theirs")["trsvcid"]
        .as_str()
        .unwrap()
        .to_owned();
    rpc(
        "nvmf_subsystem_add_ns",
        json!({ "nqn": NQN, "namespace": { "bdev_name": "ours" } }),
    );
    let controller = Controller::connect(&format!(
        "trtype:TCP traddr:127.0.0.1 trsvcid:{port} subnqn:{NQN}"
    ))
    .unwrap();
    let disks = &[1, 2].map(|id| controller.namespace(id).unwrap());
    let (lcores, mut groups, is_over) = (
        lcores(),
        threads("nvmf_tgt_poll_group"),
        &AtomicBool::new(false),
    );
    let moves_so_far = || {
        Handle::current()
            .metrics()
            .unwrap()
            .groups
            .iter()
            .map(|it| it.moves)
            .sum::<u64>()
    };
    rmi::scope(|s| {
        let start = |part: usize| {
            s.spawn_on(part / 2 % 2, move || {
                verify(&disks[part % 2], part as u64, is_over)
            })
        };
        let workers = Vec::from_iter((0..16).map(start));
        for done in 1..=moves {
            let (id, reactor) = &mut groups[done as usize % 2];
            *reactor = 1 - *reactor;
            rpc(
                "thread_set_cpumask",
                json!({ "id": id, "cpumask": format!("[{}]", lcores[*reactor]) }),
            );
            while moves_so_far() < done {}
        }
        is_over.store(true, SeqCst);
        for worker in workers {
            assert!(worker.join().unwrap() >= moves / 20);
        }
    });
    assert_eq!(
        (moves_so_far(), threads("nvmf_tgt_poll_group")),
        (moves, groups)
    );
}

#[test]
fn a_thousand_forced_moves_under_verified_io_lose_nothing() {
    run_spdk(|| move_under_verified_io(1000));
}

#[test]
fn threads_move_in_interrupt_mode_too() {
    run_with_spdk(
        |builder| builder.interrupt_mode(true),
        || move_under_verified_io(100),
    );
}

#[test]
fn in_interrupt_mode_reactors_sleep_beside_modules_that_only_poll() {
    run_with_spdk(
        |builder| builder.interrupt_mode(true),
        || {
            malloc("disk", 1);
            export_over_tcp("disk");
            let slept = || {
                Handle::current()
                    .stats()
                    .reactors
                    .iter()
                    .map(|it| it.sleep_seconds)
                    .fold(f64::MAX, f64::min)
            };
            let before = slept();
            // Long enough for each thread to try its interrupts again.
            while slept() < before + 1.5 {
                rmi::sleep(SHORT * 10);
            }
            assert_eq!(
                read(&spdk::Bdev::open_read_only("disk").unwrap(), 0).unwrap(),
                0
            );
        },
    );
}

#[test]
fn dynamic_gathers_spdks_threads_and_ours_but_not_a_reactors_own() {
    run_with_spdk(
        |builder| builder.cpufreq(false),
        || {
            let native = PollGroup::builder("native", || Activity::Idle)
                .start()
                .unwrap();
            native.move_to(1).unwrap();
            let before = threads("");
            rpc(
                "framework_set_scheduler",
                json!({ "name": "dynamic", "period": 10_000, "core_limit": 90 }),
            );
            while reactors_of("n") != [0; 3]
                || get("framework_get_reactors")["reactors"][1]["in_interrupt"] != true
            {
                rmi::sleep(SHORT);
            }
            assert_eq!(
                (reactors_of("app_thread"), reactors_of("rmi_1")),
                (vec![0], vec![1])
            );
            // A sleeping core still serves its threads.
            malloc("disk", 1);
            let on_the_sleeper = rmi::spawn_on(1, || read(&spdk::Bdev::open("disk").unwrap(), 0));
            assert_eq!(on_the_sleeper.join().unwrap().unwrap(), 0);

            rpc(
                "framework_set_scheduler",
                json!({ "name": "dynamic", "wake_latency": 300 }),
            );
            let params = json!({ "name": "dynamic", "period": 10_000, "load_limit": 20, "core_limit": 90, "core_busy": 95, "wake_latency": 300 });
            let saved = rpc("framework_get_config", json!({ "name": "scheduler" }));
            assert_eq!(
                saved,
                json!([{ "method": "framework_set_scheduler", "params": params }])
            );
            rpc("framework_set_scheduler", json!({ "name": "static" }));
            assert_eq!(threads(""), before);
            let (id, _) = threads("native")[0];
            rpc(
                "framework_set_scheduler",
                json!({ "name": "static", "mappings": format!("{id}:{}", lcores()[0]) }),
            );
            yield_until(|| native.reactor() == Some(0));
            rpc(
                "thread_set_cpumask",
                json!({ "id": id, "cpumask": format!("{:#x}", 1u128 << lcores()[1]) }),
            );
            yield_until(|| native.reactor() == Some(1));
        },
    );
}

#[test]
fn bad_parameters_are_named_and_change_nothing() {
    run_spdk(|| {
        let (before, other) = (get("framework_get_scheduler"), format!("[{}]", lcores()[1]));
        for (params, text) in [
            (
                json!({ "name": "gscheduler", "period": 5000 }),
                "static, dynamic",
            ),
            (
                json!({ "name": "dynamic", "period": 5000, "load_limit": 101 }),
                "load_limit is 101",
            ),
            (
                json!({ "name": "dynamic", "lod_limit": 10 }),
                "unknown field `lod_limit`",
            ),
            (
                json!({ "name": "dynamic", "core_busy": 300 }),
                "core_busy: invalid value",
            ),
            (
                json!({ "name": "dynamic", "core_limit": 10 }),
                "at most core_limit",
            ),
            (json!({ "name": "dynamic", "period": 5 }), "at least 1000"),
            (
                json!({ "name": "static", "core_limit": 5 }),
                "unknown field `core_limit`",
            ),
            (
                json!({ "name": "static", "mappings": "1=0" }),
                "THREAD:LCORE",
            ),
            (
                json!({ "name": "static", "mappings": "1:127" }),
                "not in the cpumask",
            ),
        ] {
            assert_mentions(
                refusal("framework_set_scheduler", params),
                &[text, "-32602"],
            );
        }
        assert_eq!(get("framework_get_scheduler"), before);
        for (id, cpumask, text) in [
            (99, "0x1", "no thread 99"),
            (1, "zebra", "`zebra`"),
            (1, "[127]", "none of the reactors"),
            (1, &other, "`app_thread` stays"),
        ] {
            assert_mentions(
                refusal(
                    "thread_set_cpumask",
                    json!({ "id": id, "cpumask": cpumask }),
                ),
                &[text, "-32602"],
            );
        }
        assert_mentions(
            refusal("log_set_level", json!({ "level": "loud" })),
            &["`loud`", "NOTICE"],
        );
    });
}

#[derive(Deserialize)]
struct Herd {
    to: usize,
}

impl Scheduler for Herd {
    fn name(&self) -> &str {
        "herd"
    }

    fn balance(&mut self, metrics: &Metrics) -> Decisions {
        let mut decisions = Decisions::new();
        for group in metrics
            .groups
            .iter()
            .filter(|it| it.reactors.contains(&self.to))
        {
            decisions
                .move_group(group.id, self.to)
                .set_speed(self.to, 50);
        }
        decisions
    }
}

#[test]
fn a_users_scheduler_and_governor_show_on_the_socket() {
    let with_herd = |builder: SpdkBuilder| builder.scheduler("herd", |herd: Herd| Ok(herd));
    run_with_spdk(with_herd, || {
        let (root, runtime) = (tempfile::tempdir().unwrap(), Handle::current());
        assert_eq!(get("framework_get_governor"), json!({}));
        for &cpu in std::collections::BTreeSet::from_iter(runtime.cores()) {
            sysfs::add_policy(root.path(), &[cpu], Some("1000000 2000000"));
        }
        runtime.set_governor(CpuFreq::at(root.path())).unwrap();
        assert_mentions(
            refusal("framework_set_scheduler", json!({ "name": "herd" })),
            &["missing field `to`"],
        );
        rpc(
            "framework_set_scheduler",
            json!({ "name": "herd", "to": 1 }),
        );
        assert_eq!(reactors_of("nvmf"), [1, 1]);
        let status = get("framework_get_scheduler");
        assert_eq!(
            [&status["scheduler_name"], &status["governor_name"]],
            ["herd", "cpufreq"]
        );
        let core = json!({ "lcore_id": lcores()[1], "available_frequencies": [3_000_000, 2_000_000, 1_000_000], "current_frequency": 2_345_678 });
        assert_eq!(get("framework_get_governor")["cores"][1], core);
        assert_eq!(
            get("framework_get_reactors")["reactors"][1]["core_freq"],
            2345
        );
        runtime.remove_governor().unwrap();
    });
}
