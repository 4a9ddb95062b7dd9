//! `rmi target` on files, with strace to see its syncs and to make them fail.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::iscsi::Initiator;
use crate::nvme::{Host, NQN};
use crate::served::*;
use crate::{BLOCK, Call, Client, Exports, lvol, namespace, passthru, raid};

/// An exported bdev, and the files that it keeps its data in.
type Disk = (&'static str, &'static [&'static str]);

/// strace writes a call's line before the call returns, and leaves the target as our own child.
const STRACE: &str = "strace -D -f -y -qq --seccomp-bpf -e signal=none -e trace=fsync,fdatasync";

struct Target {
    server: Served,
    exports: Exports,
}

fn place() -> ServeSandbox {
    ServeSandbox::with_limit(Duration::from_secs(120))
}

/// The calls that make a bdev of each name, on a file of the same name.
fn on_files(place: &ServeSandbox, method: &'static str, names: &[&str]) -> Vec<Call> {
    let create = |name: &&str| {
        let file = File::create(place.path(name)).unwrap();
        file.set_len(16 << 20).unwrap();
        let params = json!({ "name": name, "filename": name, "block_size": BLOCK });
        (method, params)
    };
    names.iter().map(create).collect()
}

fn start(
    place: &ServeSandbox,
    name: &str,
    tracer: &str,
    mut calls: Vec<Call>,
    bdevs: &[&str],
) -> Target {
    let exports = Exports::new();
    calls.push(("bdev_wait_for_examine", Value::Null));
    calls.extend(exports.calls(bdevs));
    let entry = |(method, params): Call| json!({ "method": method, "params": params });
    let config = Value::from_iter(calls.into_iter().map(entry));
    let config = json!({ "subsystems": [{ "subsystem": "bdev", "config": config }] });
    fs::write(place.path(&format!("{name}.json")), config.to_string()).unwrap();
    let script = format!(
        "exec {tracer} \"$RMI\" target -c {name}.json -r \"$SOCKETS/{name}\" -u --no-huge --nap"
    );
    let server = place.serve_as(&format!("{name}.log"), &script);
    Target { server, exports }
}

fn start_traced(place: &ServeSandbox, calls: Vec<Call>, disks: &[Disk]) -> Target {
    let bdevs = Vec::from_iter(disks.iter().map(|disk| disk.0));
    start(place, "near", &format!("{STRACE} -o trace"), calls, &bdevs)
}

/// The files that were synced between the start of `action` and its end.
fn synced_by(place: &ServeSandbox, action: impl FnOnce()) -> BTreeSet<String> {
    let trace = || fs::read_to_string(place.path("trace")).unwrap();
    let before = trace().len();
    action();
    let name = |line: &str| Some(line.split_once('>')?.0.rsplit_once('/')?.1.to_owned());
    trace()[before..].lines().filter_map(name).collect()
}

fn set_of(files: &[&str]) -> BTreeSet<String> {
    files.iter().map(|&file| file.to_owned()).collect()
}

/// Each command syncs all of its disk's files if it must, and otherwise none.
fn check(place: &ServeSandbox, exports: &Exports, disks: &[Disk]) {
    let expect = |disk: &Disk, what: &str, is_due: bool, action: &mut dyn FnMut()| {
        let files = set_of(if is_due { disk.1 } else { &[] });
        assert_eq!(synced_by(place, action), files, "{what} of {}", disk.0);
    };
    for (protocol, mut client) in exports.clients() {
        for (id, disk) in disks.iter().enumerate() {
            for (byte, fua) in [(1, true), (2, true), (3, false), (4, false)] {
                let what = format!("a write by {protocol}, FUA {fua},");
                expect(disk, &what, fua, &mut || {
                    client.write(id, 0, byte, fua).unwrap()
                });
            }
            expect(disk, protocol, true, &mut || client.flush(id).unwrap());
        }
    }
    let (mut host, mut initiator) = (
        Host::connect(exports.nvme),
        Initiator::connect(exports.iscsi),
    );
    for (id, disk) in disks.iter().enumerate() {
        assert!(initiator.has_write_cache(id), "{}", disk.0);
        for fua in [true, false] {
            expect(disk, "Write Zeroes", fua, &mut || {
                host.write_zeroes(id, 2, fua).unwrap()
            });
            expect(disk, "Copy", fua, &mut || host.copy(id, 0, 4, fua).unwrap());
            expect(disk, "Compare and Write", fua, &mut || {
                host.compare_and_write(id, 2, [0, 9], fua)
            });
        }
    }
}

#[test]
#[ignore = "needs strace; scripts/test runs it"]
fn needs_strace_to_see_each_kind_of_bdev_synced_for_a_flush_or_fua_and_for_nothing_else() {
    let place = place();
    let disks: Vec<Disk> = vec![
        ("a", &["a"]),
        ("store/thin", &["b"]),
        ("raid0", &["c", "d"]),
        ("raid1", &["e", "f"]),
        ("concat", &["g", "h"]),
        ("passthru", &["i"]),
        ("jp1", &["j"]),
        ("delay", &["k"]),
        ("EE_l", &["l"]),
        ("mp1", &["m"]),
        ("tower", &["n", "o"]),
        ("memory", &[]),
    ];
    let files = Vec::from_iter(disks.iter().flat_map(|disk| disk.1).copied());
    let mut calls = on_files(&place, "bdev_aio_create", &files);
    calls.extend(lvol("store", "b"));
    calls.extend(lvol("left", "n"));
    calls.extend(lvol("right", "o"));
    calls.extend([
        raid("raid0", "raid0", &["c", "d"]),
        raid("raid1", "raid1", &["e", "f"]),
        raid("concat", "concat", &["g", "h"]),
        passthru("passthru", "i"),
        (
            "bdev_split_create",
            json!({ "base_bdev": "j", "split_count": 2 }),
        ),
        (
            "bdev_delay_create",
            json!({ "name": "delay", "base_bdev_name": "k", "avg_read_latency": 0,
                "p99_read_latency": 0, "avg_write_latency": 100, "p99_write_latency": 100 }),
        ),
        ("bdev_error_create", json!({ "base_name": "l" })),
        raid("pair", "raid1", &["left/thin", "right/thin"]),
        passthru("tower", "pair"),
        (
            "bdev_malloc_create",
            json!({ "name": "memory", "num_blocks": 64, "block_size": BLOCK }),
        ),
    ]);
    fs::write(place.path("m"), crate::gpt::disk(4096)).unwrap();
    let mut target = start_traced(&place, calls, &disks);
    check(&place, &target.exports, &disks);
    let mut host = Host::connect(target.exports.nvme);
    host.write(1, 256, 1, false).unwrap();
    let fill = || (2..8).for_each(|cluster| host.write(1, cluster * 256, 1, false).unwrap());
    assert_eq!(synced_by(&place, fill), set_of(&[]), "a thin volume fills");
    drop(host);
    target.server.stop();
}

#[test]
#[ignore = "needs strace, io_uring and SPDK's uring module; scripts/test runs it"]
fn needs_strace_and_needs_uring_bdevs_to_see_them_synced_even_if_none_is_examined() {
    let place = place();
    let disks: &[Disk] = &[
        ("a", &["a"]),
        ("store/thin", &["b"]),
        ("raid0", &["c", "d"]),
        ("ep0", &["e"]),
    ];
    let mut calls = vec![("bdev_set_options", json!({ "bdev_auto_examine": false }))];
    calls.extend(on_files(
        &place,
        "bdev_uring_create",
        &["a", "b", "c", "d", "e"],
    ));
    calls.extend(lvol("store", "b"));
    calls.push(raid("raid0", "raid0", &["c", "d"]));
    calls.push((
        "bdev_split_create",
        json!({ "base_bdev": "e", "split_count": 2 }),
    ));
    let mut target = start_traced(&place, calls, disks);
    check(&place, &target.exports, disks);
    let synced = synced_by(&place, || target.server.stop());
    assert_eq!(synced, set_of(&["a", "b", "c", "d", "e"]), "at the stop");
}

#[test]
#[ignore = "needs strace; scripts/test runs it"]
fn needs_strace_to_see_an_nvme_bdev_pass_them_on_to_another_target() {
    let place = place();
    let calls = on_files(&place, "bdev_aio_create", &["a"]);
    let mut far = start_traced(&place, calls, &[("a", &["a"])]);
    let mut attach = far.exports.address();
    (attach["name"], attach["subnqn"]) = (json!("far"), json!(NQN));
    let calls = vec![("bdev_nvme_attach_controller", attach)];
    let mut near = start(&place, "relay", "", calls, &["farn1"]);
    check(&place, &near.exports, &[("farn1", &["a"])]);
    near.server.stop();
    far.server.stop();
}

#[test]
#[ignore = "needs strace; scripts/test runs it"]
fn needs_strace_to_fail_one_sync_and_see_that_nothing_is_acknowledged_from_then_on() {
    let place = place();
    let mut calls = on_files(&place, "bdev_aio_create", &["a", "b", "c", "d"]);
    calls.extend(lvol("store", "b"));
    calls.push(raid("raid0", "raid0", &["c", "d"]));
    // strace counts for each thread, and each file has one. An lvol store begins with several.
    let tracer = format!("{STRACE} -o trace -P a -P b -P d -e inject=fdatasync:error=EIO:when=40");
    let mut target = start(
        &place,
        "near",
        &tracer,
        calls,
        &["a", "store/thin", "raid0"],
    );
    let mut host = Host::connect(target.exports.nvme);
    for disk in 0..3 {
        host.write(disk, 0, 1, true).unwrap();
        assert!((1..40).any(|_| host.write(disk, 0, 2, true).is_err()));
        host.write_zeroes(disk, 0, true).unwrap_err();
    }
    for (_, mut client) in target.exports.clients() {
        for disk in 0..3 {
            client.write(disk, 0, 3, false).unwrap();
            client.write(disk, 0, 4, true).unwrap_err();
            client.flush(disk).unwrap_err();
        }
    }
    drop(host);
    target.server.stop();
    assert_mentions(
        &target.server.log(),
        &["could not flush the bdev `b`", "writes may have been lost"],
    );
}

#[test]
fn nothing_is_acknowledged_into_a_file_that_has_been_deleted() {
    let place = place();
    let calls = on_files(&place, "bdev_aio_create", &["a"]);
    let mut target = start(&place, "near", "", calls, &["a"]);
    let mut clients = target.exports.clients();
    clients[0].1.write(0, 0, 1, true).unwrap();
    fs::remove_file(place.path("a")).unwrap();
    for (_, mut client) in clients {
        client.write(0, 0, 2, true).unwrap_err();
        client.flush(0).unwrap_err();
    }
    target.server.stop();
    assert_mentions(&target.server.log(), &["its file has been deleted"]);
}

#[test]
#[ignore = "needs strace, io_uring and SPDK's uring module; scripts/test runs it"]
fn needs_strace_and_needs_uring_bdevs_to_see_the_right_file_synced_after_a_rename() {
    let place = place();
    let mut calls = vec![("bdev_set_options", json!({ "bdev_auto_examine": false }))];
    calls.push((
        "bdev_malloc_create",
        json!({ "name": "memory", "num_blocks": 64, "block_size": BLOCK }),
    ));
    let mut target = start_traced(&place, calls, &[("memory", &[])]);
    let call = |(method, params): Call| {
        let mut socket = UnixStream::connect(place.socket().with_file_name("near")).unwrap();
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        socket.write_all(request.to_string().as_bytes()).unwrap();
        let reply = BufReader::new(socket).lines().next().unwrap().unwrap();
        assert_mentions(&reply, &["\"result\""]);
    };
    on_files(&place, "bdev_uring_create", &["a"])
        .into_iter()
        .for_each(call);
    fs::rename(place.path("a"), place.path("moved")).unwrap();
    let (method, mut params) = on_files(&place, "bdev_uring_create", &["a"]).remove(0);
    params["name"] = json!("other");
    call((method, params));
    call(namespace("a"));
    let mut host = Host::connect(target.exports.nvme);
    let synced = synced_by(&place, || host.flush(1).unwrap());
    assert_eq!(synced, set_of(&["moved"]));
    drop(host);
    target.server.stop();
}
