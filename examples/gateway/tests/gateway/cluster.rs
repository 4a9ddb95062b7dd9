//! Gateway processes on a Ceph cluster. This process is their host, through SPDK's NVMe bdev.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{fs, thread};

use rmi::spdk::{Bdev, rpc};
use rmi_testkit::eventually;
use rmi_testkit::process::{Place, Served, assert_mentions, free_port};
use serde_json::{Value, json};

use crate::rig::*;

const HOST: &str = "nqn.2016-06.io.spdk:host";
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");
const RPC: &str = "spdk-rpc -s \"$SOCKETS/0\"";
const PLAIN: &[u8; 16] = b"in plain sight! ";

/// Has the images `rbd/a`, `rbd/c` and, on the second OSD, `other/b`.
struct Cluster(Served, u16);

impl Cluster {
    fn start(place: &Place) -> Self {
        let port = free_port();
        let cluster = Self(
            place.serve_as("ceph.log", &format!("exec '{SCRIPTS}/ceph' ceph {port}")),
            port,
        );
        place.run("for image in rbd/a other/b rbd/c; do rbd -c ceph/ceph.conf create --size 17M $image; done");
        cluster
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // This closes its input.
        drop(self.0.child.wait());
    }
}

struct Gateway<'a> {
    place: &'a Place,
    id: u16,
    port: u16,
    process: Served,
}

impl<'a> Gateway<'a> {
    fn start(place: &'a Place, id: u16, port: u16, options: &str) -> Self {
        let serve = format!(
            "serve -r \"$SOCKETS/{id}\" --ceph-conf ceph/ceph.conf --listen 127.0.0.1:{port} --id {id}"
        );
        let script =
            format!("exec \"$RMI\" {serve} -- -u --no-huge --nap --log-level debug {options}");
        Self {
            place,
            id,
            port,
            process: place.serve_as(&format!("log{id}"), &script),
        }
    }

    /// The output of `gateway`, or its error.
    fn command(&self, arguments: &str) -> Result<String, String> {
        let output = self
            .place
            .try_run(&format!("\"$RMI\" -r \"$SOCKETS/{}\" {arguments}", self.id));
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        if output.status.success() {
            Ok(stdout)
        } else {
            Err(stderr)
        }
    }

    fn add(&self, image: &str, options: &str) -> Result<String, String> {
        let name = image.split_once('/').unwrap().1;
        self.command(&format!(
            "add {name} --image {image} --host {HOST} {options}"
        ))
    }

    fn connect(&self, volume: &str, host: &str) -> Result<Connection, rmi::spdk::Error> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!("host{}-", COUNT.fetch_add(1, SeqCst));
        let params = json!({
            "name": name, "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": self.port.to_string(),
            "subnqn": format!("nqn.2016-06.io.spdk:{volume}"), "hostnqn": host,
        });
        spdk();
        let [bdev]: [String; 1] = rpc::call("bdev_nvme_attach_controller", &params)?;
        Ok(Connection(Bdev::open(&bdev).unwrap(), name))
    }
}

struct Connection(Bdev, String);

impl Drop for Connection {
    fn drop(&mut self) {
        drop(rpc::call::<Value>(
            "bdev_nvme_detach_controller",
            &json!({ "name": self.1 }),
        ));
    }
}

/// Runs `f` while `disk` is written and read, and waits for some more of that afterwards.
fn while_serving(disk: &Bdev, f: impl FnOnce()) {
    let (rounds, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|s| {
        let worker = s.spawn(|| {
            while !is_done.load(SeqCst) {
                let bytes = rounds.load(SeqCst).to_le_bytes().repeat(2048);
                write(disk, 8 << 20, &bytes);
                assert!(read(disk, 8 << 20, bytes.len()) == bytes);
                rounds.fetch_add(1, SeqCst);
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(f));
        let goal = rounds.load(SeqCst) + 20;
        eventually(|| rounds.load(SeqCst) >= goal || worker.is_finished());
        is_done.store(true, SeqCst);
        outcome.unwrap();
    });
}

#[test]
#[ignore = "needs Ceph; scripts/test runs it"]
fn needs_ceph_for_volumes_that_come_go_and_outlive_their_gateway() {
    let (place, port, text) = (place(300), free_port(), PLAIN.repeat(1 << 16));
    let _cluster = Cluster::start(&place);
    let mut gateway = Gateway::start(&place, 0, port, "");
    let mut shown = gateway.add("rbd/a", "--key-file key --format").unwrap();
    assert!(
        gateway
            .connect("a", "nqn.2016-06.io.spdk:stranger")
            .is_err()
    );
    let a = gateway.connect("a", HOST).unwrap();
    write(&a.0, 3 << 20, &text);

    while_serving(&a.0, || {
        for (image, options, cause) in [
            ("rbd/a", "--key-file key", "already"),
            ("rbd/absent", "--key-file key", "could not open rbd/absent"),
            ("other/b", "--key-file key", "no gateway's header"),
            ("other/b", "--key-file key --host laptop", "not an NQN"),
            ("other/b", &format!("--key-file key --host {HOST}"), "twice"),
            (
                "other/b",
                "--key-file key --format --host nqn.bad",
                "formatted now",
            ),
            ("other/b", "--key-file other-key", "key is wrong"),
            (
                "other/b",
                "--key-file other-key --format",
                "a volume already",
            ),
            ("other/b", &format!("--key-file {KEY}"), "could not find"),
        ] {
            let message = gateway.add(image, options).unwrap_err();
            assert_mentions(&message, &[cause]);
            shown += &message;
        }
        for _ in 0..2 {
            gateway.add("other/b", "--key-file key").unwrap();
            gateway.command("remove b").unwrap();
        }
        assert!(gateway.connect("b", HOST).is_err() && gateway.command("remove b").is_err());
        gateway.add("other/b", "--key-file key").unwrap();
    });
    assert_one_unpinned_connection(&gateway);
    let listed = gateway.command("list").unwrap();
    shown += &place.run(&format!(
        "{RPC} save_config | tee saved.json; {RPC} bdev_get_bdevs; {RPC} accel_crypto_keys_get
         {RPC} keyring_get_keys; {RPC} bdev_rbd_get_clusters_info"
    ));
    drop(a);
    gateway.process.stop();
    shown += &(gateway.process.log() + &listed);
    assert!(
        !shown.to_lowercase().contains(&KEY[..16]),
        "the key is shown"
    );

    place.run("rbd -c ceph/ceph.conf export --no-progress rbd/a raw");
    let raw = fs::read(place.path("raw")).unwrap();
    assert!(
        !raw.windows(8)
            .any(|window| window == &PLAIN[..8] || window == [8, 9, 10, 11, 12, 13, 14, 15])
    );
    let blocks = std::collections::HashSet::<&[u8]>::from_iter(raw[4 << 20..5 << 20].chunks(16));
    assert_eq!(blocks.len(), 1 << 16, "equal plaintexts must not show");

    let mut gateway = Gateway::start(&place, 0, port, "-c saved.json");
    assert_eq!(gateway.command("list").unwrap(), listed);
    assert_one_unpinned_connection(&gateway);
    let mut second = Gateway::start(&place, 1, free_port(), "");
    second.add("rbd/a", "--key-file key").unwrap();
    for (turn, gateway) in [&gateway, &second, &gateway].into_iter().enumerate() {
        let a = gateway.connect("a", HOST).unwrap();
        assert!(read(&a.0, 3 << 20, 1 << 20) == text && read(&a.0, 0, 4096) == [turn as u8; 4096]);
        write(&a.0, 0, &[turn as u8 + 1; 4096]);
    }
    [&mut gateway, &mut second]
        .into_iter()
        .for_each(|it| it.process.stop());
}

fn assert_one_unpinned_connection(gateway: &Gateway<'_>) {
    let cpus_of = |status: &str| {
        status
            .lines()
            .find(|it| it.starts_with("Cpus_allowed_list"))
            .unwrap()
            .to_owned()
    };
    let allowed = cpus_of(&fs::read_to_string("/proc/self/status").unwrap());
    let tasks = fs::read_dir(format!("/proc/{}/task", gateway.process.child.id())).unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let is_cephs = |status: &String| {
        [
            "msgr-worker",
            "io_context_pool",
            "ms_dispatch",
            "safe_timer",
        ]
        .iter()
        .any(|it| status.contains(it))
    };
    let cephs = Vec::from_iter(statuses.filter(is_cephs));
    cephs
        .iter()
        .for_each(|status| assert_eq!(cpus_of(status), allowed, "{status}"));
    assert_eq!(
        cephs
            .iter()
            .filter(|status| status.contains("msgr-worker-0"))
            .count(),
        1
    );
}

#[test]
#[ignore = "needs Ceph; scripts/test runs it"]
fn needs_ceph_for_a_paused_osd_that_stalls_only_its_own_requests() {
    let place = place(300);
    let _cluster = Cluster::start(&place);
    let mut gateway = Gateway::start(&place, 0, free_port(), &format!("--cores {}", cpus()[0]));
    let [a, b] = [("rbd/a", "a"), ("other/b", "b")].map(|(image, name)| {
        gateway.add(image, "--key-file key --format").unwrap();
        gateway.connect(name, HOST).unwrap()
    });
    write(&b.0, 0, &PLAIN.repeat(1024));
    place.run("kill -STOP $(cat ceph/osd1.pid)");
    spdk().handle().scope(|s| {
        let stalled = Vec::from_iter((0..100).map(|_| s.spawn(|| read(&b.0, 0, 16 << 10))));
        while_serving(&a.0, || {
            assert_mentions(&gateway.command("list").unwrap(), &["other/b"])
        });
        let finished = stalled.iter().filter(|it| it.is_finished()).count();
        place.run("kill -CONT $(cat ceph/osd1.pid)");
        assert_eq!(finished, 0);
        stalled
            .into_iter()
            .for_each(|it| assert!(it.join().unwrap() == PLAIN.repeat(1024)));
    });
    drop((a, b));
    gateway.process.stop();
}

#[test]
#[ignore = "needs Ceph and the guest; scripts/test runs it"]
fn needs_ceph_needs_guest_for_the_kernels_multipath_to_survive_a_gateway() {
    let place = place(900);
    // It is made out here, where that is quick.
    let port = Cluster::start(&place).1;
    let inside = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/guest.sh");
    let output = place.run(&format!(
        "'{SCRIPTS}/guest' --memory 5G --time 800 bash -e '{inside}' \"$RMI\" '{SCRIPTS}' {port}"
    ));
    assert_mentions(
        &output,
        &[
            "2 paths",
            "killed the gateway in use",
            "err= 0",
            "the other gateway took over",
        ],
    );
}
