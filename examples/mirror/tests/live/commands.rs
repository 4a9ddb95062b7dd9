//! What an operator types.

use rmi_testkit::process::{Signal, assert_mentions, free_port};

use crate::{COMPARE, create, field, node, place, wait_until_mirrored};

#[test]
fn both_nodes_export_one_volume_and_a_clean_restart_copies_nothing() {
    let (place, ports) = (place(60), [free_port(), free_port()]);
    let start = |side| {
        place.serve_as(
            &format!("log{side}"),
            &format!("exec \"$RMI\" {}", node(side, ports)),
        )
    };
    create(&place);
    let mut nodes = [start(0), start(1)];
    wait_until_mirrored(&place);
    for (side, len) in [(0, 512), (1, 7680), (1, 8192), (0, 3 << 20), (1, 3 << 20)] {
        let bytes = Vec::from_iter((0..len).map(|_| fastrand::u8(..)));
        assert_eq!(nodes[side].client().write(512, &bytes), 0);
        assert!(nodes[1 - side].client().read(512, len).unwrap() == bytes);
    }
    nodes.iter_mut().for_each(|node| node.stop());
    place.run(COMPARE);
    place.run("[ ! -e 0.sock ]");
    assert_eq!(
        [field(&place, 0, "state"), field(&place, 0, "dirty")],
        ["owner", "0 bytes"]
    );

    let mut nodes = [start(0), start(1)];
    wait_until_mirrored(&place);
    assert_eq!(field(&place, 0, "copied"), "0 bytes");
    assert_mentions(&place.run("\"$RMI\" promote 1"), &["epoch:   2"]);
    assert_eq!(wait_until_mirrored(&place), 1);
    nodes[1].end(Signal::KILL);
    nodes[0].stop();
}

#[test]
fn a_node_serves_a_vm_beside_nbd_and_removes_both_sockets_at_its_stop() {
    let (place, ports) = (place(60), [free_port(), free_port()]);
    create(&place);
    let metrics = free_port();
    let arguments = format!(
        "{} --vhost-user \"$SOCKETS/vm\" --metrics {metrics}",
        node(0, ports)
    );
    let mut node = place.serve(&format!("exec \"$RMI\" {arguments}"));
    place.run("[ -S \"$SOCKETS/vm\" ] && [ -S \"$SOCKETS/0\" ]");
    assert_mentions(
        &rmi_testkit::process::scrape(metrics),
        &["protocol=\"vhost-user\"", "rmi_peer_errors_total"],
    );
    node.stop();
    place.run("[ ! -e \"$SOCKETS/vm\" ] && [ ! -e \"$SOCKETS/0\" ]");
}

#[test]
fn mistakes_are_explained_and_change_nothing() {
    let place = place(60);
    create(&place);
    place.run("echo precious >notes; truncate -s 8M notes; truncate -s 8M tail; echo end >>tail; truncate -s 9M tail; cp 0 short; truncate -s 2M short; cksum 0 1 notes >sums");
    let serve = "--listen 127.0.0.1:0 --peer 127.0.0.1:1 --nbd unix:nbd";
    for (arguments, cause) in [
        ("create 0 --name vol --size 4M", "in use"),
        ("create notes --name vol --size 4M", "in use"),
        ("create tail --name vol --size 1G", "needs 1083183104"),
        ("create new --name 'a b' --size 4M", "letters"),
        ("create new --name vol --size 1000", "whole blocks"),
        (
            "create new --name vol --size 1T --region-size 1M",
            "from 67108864",
        ),
        ("status notes", "no mirror's label"),
        ("status absent", "absent"),
        ("promote 1", "start it first"),
        ("verify 1", "start it first"),
        (
            "serve 0 --listen 127.0.0.1:0 --peer 127.0.0.1:1 --nbd 0.0.0.0:0",
            "--allow-unauthenticated",
        ),
        (&format!("serve notes {serve}"), "no mirror's label"),
        (&format!("serve short {serve}"), "truncated"),
        (&format!("serve 0 {serve} --timeout 0"), "0.5 to"),
        (
            &format!("serve 0 {serve} --key-file absent"),
            "could not read absent",
        ),
        (&format!("serve 0 {serve} --control notes"), "--control"),
        (
            "serve 0 --listen 127.0.0.1:0 --peer west --nbd unix:nbd",
            "HOST:PORT",
        ),
    ] {
        let output = place.try_run(&format!("\"$RMI\" {arguments}"));
        assert_eq!(output.status.code(), Some(1), "{arguments}");
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &[cause]);
    }
    place.run("cksum 0 1 notes | cmp - sums; [ ! -e new ]");
}
