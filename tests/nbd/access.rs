//! Who may connect. `crates/cli/tests/serve` has the tests that need a second user.

use std::os::unix::fs::MetadataExt;

use rmi::block::MemoryDevice;
use rmi::nbd::{Listener, Server, User};
use rmi_testkit::kernel::confined;
use rmi_testkit::nbd::Client;

use crate::rig::*;
use crate::support::*;

#[test]
fn the_own_user_is_admitted_on_tcp_with_or_without_netlink() {
    let start = || Rig::custom(builder(1), Server::builder(), Spy::new(|info| info), true);
    assert_served(&mut start().client());

    let _limit = time_limit();
    let listener = Listener::bind("127.0.0.1:0").unwrap();
    let (server, _runtime) = confined(&[libc::SYS_socket], || {
        let runtime = builder(1).build().unwrap();
        let server = Server::builder().export("", Spy::new(|info| info));
        let server = server.runtime(runtime.handle()).start(listener);
        (server.unwrap(), runtime)
    });
    assert_served(&mut Client::connect(&server.uri("")));
}

#[test]
fn a_sockets_mode_lets_in_those_who_are_admitted() {
    run(1, || {
        let folder = tempfile::tempdir().unwrap();
        let builder = || Server::builder().export("", MemoryDevice::new(512, 512).unwrap());
        for (name, builder, mode) in [
            ("own", builder(), 0o600),
            ("some", builder().allow_user(1234), 0o666),
            ("all", builder().allow_unauthenticated(true), 0o666),
        ] {
            let path = folder.path().join(name);
            let listener = Listener::bind(format!("unix:{}", path.display())).unwrap();
            let _server = builder.start(listener).unwrap();
            assert_eq!(path.metadata().unwrap().mode() & 0o777, mode);
        }
    });
}

#[test]
#[ignore = "needs user and network namespaces; scripts/test runs it"]
fn needs_network_of_its_own_to_see_every_address_refused_without_the_opt_out() {
    const MARK: &str = "RMI_TEST_HAS_OWN_NETWORK";
    let _limit = time_limit();
    if std::env::var_os(MARK).is_none() {
        let inside = std::process::Command::new("unshare")
            .args([
                "-Urn".as_ref(),
                std::env::current_exe().unwrap().as_os_str(),
            ])
            .args([
                std::thread::current().name().unwrap(),
                "--exact",
                "--ignored",
            ])
            .env(MARK, "1")
            .output();
        let output = String::from_utf8(inside.unwrap().stdout).unwrap();
        return assert_mentions(output, &["1 passed"]);
    }
    run(1, || {
        let builder = || Server::builder().export("", MemoryDevice::new(512, 512).unwrap());
        let bound = || Listener::bind("0.0.0.0:0").unwrap();
        let given = Listener::try_from(rmi::net::TcpListener::bind("0.0.0.0:0").unwrap());
        for listener in [bound(), given.unwrap()] {
            assert!(!listener.is_local());
            let error = builder().allow_user(1234).start(listener).unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::InvalidInput);
            assert_mentions(error, &["0.0.0.0", "allow unauthenticated"]);
        }
        drop(
            builder()
                .allow_unauthenticated(true)
                .start(bound())
                .unwrap(),
        );
    });
}

#[test]
fn a_user_is_a_name_or_a_number() {
    let _limit = time_limit();
    assert_eq!("root".parse::<User>().unwrap(), User::from(0));
    assert_eq!(u32::from("1234".parse::<User>().unwrap()), 1234);
    assert_mentions("no such".parse::<User>().unwrap_err(), &["`no such`"]);
}
