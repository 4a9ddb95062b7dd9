//! Volumes on a Ceph cluster, served on loopback.

use std::io::Read;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::{fs, thread};

use rmi::block::DeviceId;
use rmi::spdk::{Bdev, rpc};
use rmi_testkit::eventually;
use rmi_testkit::process::{Sandbox, assert_mentions, free_port};
use serde_json::{Value, json};

use crate::formatting;
use crate::processes::*;
use crate::rig::*;

const PLAIN: &[u8; 16] = b"in plain sight! ";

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
fn needs_ceph_for_volumes_and_their_images() {
    let place = place(400);
    let _cluster = Cluster::start(&place);
    volumes_come_go_and_outlive_their_gateway(&place);
    formatting::a_paused_format_blocks_no_other_and_cannot_overwrite_it(&place);
    formatting::data_anywhere_in_an_image_or_its_parent_stops_a_format(&place);
    a_paused_osd_stalls_only_its_own_requests(&place);
}

/// Otherwise an image would be checked and formatted there, and its namesake here would be served.
fn another_cluster_is_refused(place: &Sandbox, gateway: &Gateway<'_>) {
    let (address, id) = (format!("v2:127.0.0.1:{}", free_port()), DeviceId::random());
    place.run(&format!(
        r#"mkdir second; cp ceph/ceph.conf good.conf
           sed "s/^fsid.*/fsid = {id}/; s/v2:.*/{address}/; /^mon_data =/s,=.*,= $PWD/second/mon," \
             good.conf >ceph/ceph.conf
           monmaptool --create --fsid {id} --addv a '[{address}]' second/map
           ceph-mon -c ceph/ceph.conf --mkfs --id a --monmap second/map --keyring ceph/keyrings"#
    ));
    let _monitor = place.serve_as(
        "second/log",
        "echo; exec ceph-mon -c ceph/ceph.conf --foreground --id a --keyring second/mon/keyring",
    );
    let message = gateway.add("rbd/c", "--key-file key --format").unwrap_err();
    assert_mentions(&message, &[&id.to_string(), "restart the gateway"]);
    place.run("cp good.conf ceph/ceph.conf");
}

#[test]
fn a_gateway_that_dies_in_a_call_is_not_called_absent() {
    let place = place(60);
    let listener = UnixListener::bind(place.run("printf %s \"$SOCKETS/0\"")).unwrap();
    thread::spawn(move || listener.accept().unwrap().0.read(&mut [0; 4096]));
    let output = place.try_run("\"$RMI\" -r \"$SOCKETS/0\" remove a");
    assert_eq!(output.status.code(), Some(1));
    let message = String::from_utf8_lossy(&output.stderr);
    assert_mentions(&message, &["may have taken effect"]);
}

fn volumes_come_go_and_outlive_their_gateway(place: &Sandbox) {
    let (address, text) = (loopback(free_port()), PLAIN.repeat(1 << 16));
    let mut gateway = Gateway::start(place, 0, address, "", "");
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
    another_cluster_is_refused(place, &gateway);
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

    let mut gateway = Gateway::start(place, 0, address, "", "-c saved.json");
    assert_eq!(gateway.command("list").unwrap(), listed);
    assert_one_unpinned_connection(&gateway);
    let mut second = Gateway::start(place, 1, loopback(free_port()), "", "");
    second.add("rbd/a", "--key-file key").unwrap();
    for (turn, gateway) in [&gateway, &second, &gateway].into_iter().enumerate() {
        let a = gateway.connect("a", HOST).unwrap();
        assert!(read(&a.0, 3 << 20, 1 << 20) == text && read(&a.0, 0, 4096) == [turn as u8; 4096]);
        assert_no_compare_and_write(&a.0);
        write(&a.0, 0, &[turn as u8 + 1; 4096]);
    }
    formatting::of_two_gateways_one_formats(place, [&gateway, &second]);
    formatting::an_image_that_cannot_be_shared_is_refused_with_the_cure(place, &second);
    [&mut gateway, &mut second]
        .into_iter()
        .for_each(|it| it.process.stop());
}

/// It would not be atomic against the other gateway. The guest checks reservations too.
fn assert_no_compare_and_write(disk: &Bdev) {
    let [shown]: [Value; 1] = rpc::call("bdev_get_bdevs", &json!({ "name": disk.name() })).unwrap();
    assert_eq!(shown["supported_io_types"]["compare_and_write"], false);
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
    let cephs = Vec::from_iter(threads_of(gateway).filter(is_cephs));
    cephs
        .iter()
        .for_each(|status| assert_eq!(cpus_of(status), allowed, "{status}"));
    assert_eq!(connections_of(gateway), 1);
}

/// The status of each.
fn threads_of(gateway: &Gateway<'_>) -> impl Iterator<Item = String> {
    let tasks = fs::read_dir(format!("/proc/{}/task", gateway.process.child.id())).unwrap();
    tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok())
}

fn connections_of(gateway: &Gateway<'_>) -> usize {
    threads_of(gateway)
        .filter(|status| status.contains("msgr-worker-0"))
        .count()
}

fn a_paused_osd_stalls_only_its_own_requests(place: &Sandbox) {
    let cores = format!("--cores {}", cpus()[0]);
    let mut gateway = Gateway::start(place, 0, loopback(free_port()), "", &cores);
    let [a, b] = [("rbd/a", "a"), ("other/b", "b")].map(|(image, name)| {
        gateway.add(image, "--key-file key").unwrap();
        gateway.connect(name, HOST).unwrap()
    });
    write(&b.0, 0, &PLAIN.repeat(1024));
    place.run(&format!(
        "{RBD} create --size 17M other/late; kill -STOP $(cat ceph/osd1.pid)"
    ));
    spdk().handle().scope(|s| {
        let stalled = Vec::from_iter((0..100).map(|_| s.spawn(|| read(&b.0, 0, 16 << 10))));
        while_serving(&a.0, || {
            assert_mentions(&gateway.command("list").unwrap(), &["other/b"])
        });
        // Nor does the adding of a volume there hold the reactor up.
        let adding = s.spawn_blocking(|| gateway.add("other/late", "--key-file key --format"));
        while_serving(&a.0, || eventually(|| connections_of(&gateway) == 2));
        let finished = stalled.iter().filter(|it| it.is_finished()).count();
        place.run("kill -CONT $(cat ceph/osd1.pid)");
        assert_eq!(finished, 0);
        adding.join().unwrap().unwrap();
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
            "no reservations and no compare-and-write",
            "killed the gateway in use",
            "err= 0",
            "the other gateway took over",
        ],
    );
}
