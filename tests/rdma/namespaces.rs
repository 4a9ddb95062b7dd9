//! TCP between two network namespaces, joined by two links that can be cut.

use std::process::Command;
use std::{env, thread};

use rmi::rdma::{ErrorKind, Event, Outcome};

use crate::rig::*;

const INSIDE: &str = "RMI_TEST_IN_NAMESPACE";

#[test]
#[ignore = "needs user namespaces, and ip"]
fn needs_network_namespace_to_lose_one_port_and_then_both() {
    if env::var_os(INSIDE).is_none() {
        let _limit = rmi_testkit::time_limit_of(std::time::Duration::from_secs(120));
        let mut again = Command::new("unshare");
        again
            .args(["--user", "--map-root-user", "--net"])
            .arg(env::current_exe().unwrap());
        again.args([
            thread::current().name().unwrap(),
            "--exact",
            "--include-ignored",
        ]);
        return assert!(again.env(INSIDE, "1").status().unwrap().success());
    }
    let keyed = Setup {
        key: Some("k".repeat(16)),
        listen: Vec::new(),
        ports: 0,
        ..impatient()
    };
    keyed.run(|node| {
        let far = Setup { listen: vec!["10.8.0.2:7000".to_owned(), "10.8.1.2:7000".to_owned()], ..keyed.clone() };
        let remote = far.remote_under(&["unshare", "--net"], |pid| {
            shell(&format!(
                "for n in 0 1; do
                   ip link add near$n type veth peer far$n netns {pid}
                   ip address add 10.8.$n.1/24 dev near$n; ip link set near$n up
                   nsenter --net --target {pid} sh -ec \"ip address add 10.8.$n.2/24 dev far$n; ip link set far$n up\"
                 done"
            ));
        });
        let peer = remote.connect(node);
        let ports = || Vec::from_iter(peer.links().iter().map(|link| link.port));
        eventually(|| ports() == [0, 0, 1, 1]);
        let events = node.events();

        shell("ip link set near0 down");
        eventually(|| ports() == [1, 1]);
        (0..8).for_each(|it| assert_eq!(*peer.call(ECHO, &[it]).unwrap(), [it]));
        assert_eq!(Vec::from_iter(events.try_iter()), [Event::Up(peer.clone())]);

        shell("ip link set near1 down");
        let cut_off = peer.start_call(ECHO, b"");
        assert_eq!(failure(peer.recv(9)).0, ErrorKind::PeerDown);
        assert_eq!(failure(cut_off.wait()), (ErrorKind::PeerDown, Outcome::Unknown));
        assert_eq!(events.recv().unwrap(), Event::Down(peer.clone()));

        // Not the address that it was connected by.
        shell("ip link set near1 up");
        assert_eq!(events.recv().unwrap(), Event::Up(peer.clone()));
        shell("ip link set near0 up");
        eventually(|| ports() == [0, 0, 1, 1]);
        (0..8).for_each(|it| assert_eq!(*peer.call(ECHO, &[it]).unwrap(), [it]));
    });
}
