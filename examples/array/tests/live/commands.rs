//! What an operator does from day to day.

use std::net::TcpListener;

use rmi_array::{Health, VolumeInfo};
use rmi_testkit::nbd::{self, Client};
use rmi_testkit::process::{Signal, assert_mentions, scrape};

use crate::nodes::{Nodes, wait_for};
use crate::noise;

const MIB: usize = 1 << 20;

/// Below the ports that the kernel hands out, so they stay free.
fn three_free_ports() -> u16 {
    let are_free =
        |first: &u16| (0..3).all(|it| TcpListener::bind(("127.0.0.1", first + it)).is_ok());
    wait_for(|| Some(fastrand::u16(10_000..20_000)).filter(are_free))
}

fn names(nodes: &Nodes) -> Vec<String> {
    let all: Vec<VolumeInfo> = serde_json::from_str(&nodes.run(2, "list --json")).unwrap();
    all.into_iter().map(|it| it.name).collect()
}

#[test]
fn volumes_are_made_copied_grown_and_deleted_through_any_node() {
    let nodes = Nodes::within(120).formatted("32M");
    let mut processes = nodes.start_all("");
    let (first, second) = (noise("first", MIB), noise("second", 4096));
    assert_mentions(
        &nodes.run(1, "create home --size 1T"),
        &["home", "1.00 TiB"],
    );
    let uri = nodes.export(1, "home");
    let mut home = Client::connect(&uri);
    assert_eq!([0, 1 << 39].map(|at| home.write(at, &first)), [0, 0]);
    nodes.run(2, "snapshot home home@monday");
    nodes.run(0, "clone home@monday trial");
    assert_eq!(home.write(0, &second), 0);

    let (mut monday, mut trial) = (nodes.client(2, "home@monday"), nodes.client(0, "trial"));
    assert_eq!(monday.write(0, &second), nbd::EPERM);
    assert_eq!(trial.write(4096, &second), 0);
    assert!(monday.read(0, MIB).unwrap() == first);
    assert!(trial.read(0, 8192).unwrap() == [&first[..4096], &second].concat());
    assert!(home.read(0, 8192).unwrap() == [&second, &first[4096..8192]].concat());
    assert_mentions(
        &nodes.run(1, "status"),
        &[
            "healthy",
            "6.00 MiB: 5.98x by deduplication",
            "exports home@monday",
        ],
    );

    nodes.run(2, "grow home --size 2T");
    assert_eq!(
        Client::connect(&uri).read((2 << 40) - 512, 512).unwrap(),
        [0; 512]
    );
    assert_mentions(
        &nodes.refusal("delete trial"),
        &["node 0 exports `trial`", "array unexport trial"],
    );
    drop((home, monday, trial));
    nodes.run(0, "unexport trial");
    nodes.run(0, "delete trial");
    processes.iter_mut().rev().for_each(|it| it.stop());

    let _processes = nodes.start_all("");
    assert_eq!(names(&nodes), ["home", "home@monday"]);
    let mut home = nodes.client(2, "home");
    assert!(home.read(1 << 39, MIB).unwrap() == first);
    assert_eq!(home.read((2 << 40) - 512, 512).unwrap(), [0; 512]);
    assert_mentions(&nodes.run(0, "scrub"), &["checked:  257 blocks"]);
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    let nodes = Nodes::within(120).formatted("8M");
    nodes
        .place
        .run("head -c 8M /dev/urandom >precious; cp precious copy; truncate -s 8M blank");
    let role = "--pool tank --number 0 --of 3";
    let [own, other] = [0, 1].map(|it| nodes.address(it));
    for (command, expected) in [
        (
            format!("format precious {role}"),
            "it holds data; `--force`",
        ),
        (
            format!("format 1 {role}"),
            "it holds node 1 of the pool `tank`",
        ),
        (format!("format new {role}"), "add `--size`"),
        (format!("format new {role} --size 1M"), "a disk needs"),
        (
            format!("format new {role} --size 8M --layout 4+2"),
            "needs 6 to 16 nodes",
        ),
        (
            "format new --pool tank --number 3 --of 3 --size 8M".into(),
            "from 0 to 2",
        ),
        (
            nodes.serve(0).replace("serve 0", "serve blank"),
            "`array format` makes one",
        ),
        (
            format!("serve 0 --nodes {own},{other}"),
            "`--nodes` has 2 addresses",
        ),
        (format!("serve 0 --nodes {own},{other},{other}"), "twice"),
        (
            format!("serve 0 --nodes 0.0.0.0:1,{own},{other}"),
            "`--key-file`",
        ),
        (
            format!("{} --etcd {other}", nodes.serve(0)),
            "http://HOST:PORT",
        ),
        ("status".into(), "no node answers"),
    ] {
        assert_mentions(&nodes.refusal(&command), &[expected]);
    }
    nodes.place.run("cmp precious copy; test ! -e new");

    let _processes = nodes.start_all("");
    nodes.run(0, "create home --size 1G");
    for (command, expected) in [
        ("create home --size 1G", "`home`"),
        ("create 'a/b' --size 1G", "will not do"),
        ("create odd --size 1000", "4096"),
        ("grow home --size 1M", "shrink"),
        ("grow home --size 2P", "1 PiB"),
        ("snapshot absent copy", "absent"),
        ("export absent --nbd unix:socket", "absent"),
        ("list >/dev/full", "could not print"),
        ("unexport home", "does not export"),
        (&format!("format 0 {role} --force"), "has it open"),
        (&nodes.serve(0), "has it open"),
    ] {
        assert_mentions(&nodes.refusal(command), &[expected]);
    }
    assert_eq!(names(&nodes), ["home"]);
}

#[test]
fn only_those_with_the_key_are_admitted_however_an_editor_has_saved_it() {
    let nodes = Nodes::within(120).formatted("8M");
    nodes.place.run(r"printf 'correct horse battery' >key; printf '\357\273\277correct horse battery\r\n' >saved; echo 'a different key, as long' >wrong");
    let _processes = [(0, "key"), (1, "saved"), (2, "key")]
        .map(|(number, key)| nodes.start(number, &format!("--key-file {key}")));
    nodes.run(0, "create home --size 1G --key-file saved");
    for option in ["", "--key-file wrong"] {
        assert_mentions(&nodes.refusal(&format!("delete home {option}")), &["key"]);
    }
    assert_mentions(&nodes.run(1, "list --key-file key"), &["home"]);
}

#[test]
fn the_metrics_follow_the_status() {
    let (nodes, port) = (Nodes::within(120).formatted("16M"), three_free_ports());
    let mut processes = [
        nodes.start(0, ""),
        nodes.start(1, &format!("--metrics {port} --export \"home $NBD\"")),
        nodes.start(2, ""),
    ];
    nodes.run(0, "create home --size 1G");
    wait_for(|| nodes.place.socket().exists().then_some(()));
    let mut home = Client::connect(&format!(
        "nbd+unix:///?socket={}",
        nodes.place.socket().display()
    ));
    assert_eq!(home.write(0, &noise("", 4096).repeat(4)), 0);
    let wait_for_all = |figures: &[(&str, u64)]| {
        let has_all = |page: &String| {
            figures.iter().all(|(name, value)| {
                page.contains(&format!("array_{name}{{pool=\"tank\"}} {value}\n"))
            })
        };
        wait_for(|| Some(scrape(port)).filter(has_all))
    };
    wait_for_all(&[
        ("healthy", 1),
        ("nodes_up", 3),
        ("logical_bytes", 16384),
        ("unique_bytes", 4096),
    ]);
    processes[2].end(Signal::KILL);
    wait_for_all(&[("healthy", 0), ("serving", 1), ("nodes_up", 2)]);
}

#[test]
#[ignore = "needs qemu-io; scripts/test runs it"]
fn needs_qemu_io_and_the_demo_prints_commands_that_work_and_keeps_its_data() {
    let (nodes, port) = (Nodes::within(120), three_free_ports());
    let start = || {
        let demo = nodes.place.serve(&format!(": >said; echo starting; exec \"$RMI\" demo \"$SOCKETS/a folder\" --size 16M --port {port} >said"));
        let said = wait_for(|| {
            std::fs::read_to_string(nodes.place.path("said"))
                .ok()
                .filter(|it| it.contains("Ctrl-C"))
        });
        (
            demo,
            Vec::from_iter(
                said.lines()
                    .filter_map(|it| it.strip_prefix("  "))
                    .map(str::to_owned),
            ),
        )
    };
    let (mut demo, commands) = start();
    let status = format!("\n{}", commands[2]);
    assert_mentions(
        &nodes.place.run(&(commands.join("\n") + &status)),
        &[
            "wrote 67108864/67108864",
            "demo@first",
            "healthy",
            "degraded",
        ],
    );
    demo.stop();

    let (mut demo, commands) = start();
    assert_mentions(
        &nodes.place.run(&commands[1].replace("'write", "'read")),
        &["read 67108864/67108864"],
    );
    assert_mentions(
        &nodes.refusal("demo \"$SOCKETS/a folder\""),
        &["another demo"],
    );
    assert_mentions(
        &nodes.refusal(&format!("demo other --port {port}")),
        &["`--port`"],
    );
    demo.end(Signal::KILL);
    (port..port + 3)
        .for_each(|port| drop(wait_for(|| TcpListener::bind(("127.0.0.1", port)).ok())));
}

/// The archive's pool has been through a checkpoint, and has changes in its log too.
#[test]
fn a_pool_of_format_1_opens_whole_with_any_two_of_its_disks() {
    let text = b"The pool's first format.\n".repeat(MIB / 16)[..MIB].to_vec();
    let old = [noise("old", 8192), text[8192..].to_vec()].concat();
    let new = [&old[..4096], &noise("new", 4096), &old[8192..]].concat();
    let open_without = |absent: usize| {
        let nodes = Nodes::within(120);
        nodes.place.run(concat!(
            "tar -xf '",
            env!("CARGO_MANIFEST_DIR"),
            "/tests/live/format-1.tar.gz'"
        ));
        let present = [1, 2].map(|it| (absent + it) % 3);
        let _processes = present.map(|number| nodes.start(number, ""));
        wait_for(|| {
            nodes
                .place
                .try_run(&nodes.script(present[0], "promote"))
                .status
                .success()
                .then_some(())
        });
        assert!(nodes.client(present[0], "home@old").read(0, MIB).unwrap() == old);
        assert!(nodes.client(present[1], "home").read(0, MIB).unwrap() == new);
        assert_eq!(
            nodes.wait_until(present[0], |_| true).health,
            Health::Degraded
        );
        nodes.run(present[1], "scrub");
    };
    std::thread::scope(|s| (0..3).for_each(|absent| drop(s.spawn(move || open_without(absent)))));
}
