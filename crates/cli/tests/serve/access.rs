//! Who may connect.

use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use rmi_testkit::nbd::Client;
use rustix::process::Uid;

use crate::served::*;

const FRIEND: u32 = 61_001;
const STRANGER: u32 = 61_002;

/// Whether the server greets a client with this uid, which only root can take.
fn admits(server: &Served, uid: u32) -> bool {
    let connect = || {
        rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
        let client = Client::try_greet(&server.uri, 3);
        client.is_some_and(|client| client.go("").read(0, 1).is_ok())
    };
    thread::scope(|scope| scope.spawn(connect).join().unwrap())
}

fn open_to_all(path: &std::path::Path) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
}

#[test]
#[ignore = "needs root; scripts/test runs it"]
fn needs_root_to_see_other_users_refused_until_they_are_allowed() {
    let place = ServeSandbox::new();
    open_to_all(place.socket().parent().unwrap());
    for address in ["--nbd 0", "$NBD"] {
        for (option, expected) in [
            (String::new(), [true, false, false]),
            (format!("--allow-user {FRIEND}"), [true, true, false]),
            ("--allow-unauthenticated".to_owned(), [true, true, true]),
        ] {
            let mut server = place.serve(&format!("$SERVE --memory 1M {address} {option}"));
            // The server does not rely on the socket's mode.
            if option.is_empty() && address == "$NBD" {
                open_to_all(&place.socket());
            }
            let found = [0, FRIEND, STRANGER].map(|uid| admits(&server, uid));
            assert_eq!(found, expected, "{address} {option}");
            server.stop();
            assert_eq!(server.log().contains("uid is 61002"), !expected[2]);
        }
    }
}

#[test]
#[ignore = "needs root; scripts/test runs it"]
fn needs_root_to_see_a_users_server_admit_that_user_and_root() {
    let place = ServeSandbox::new();
    // The capability only lets it reach the program, wherever that was built.
    let become_friend = format!(
        "setpriv --reuid {FRIEND} --inh-caps +dac_read_search --ambient-caps +dac_read_search"
    );
    let server = place.serve(&format!(
        r#"exec {become_friend} "$RMI" serve --memory 1M --nbd 0"#
    ));
    let found = [0, FRIEND, STRANGER].map(|uid| admits(&server, uid));
    assert_eq!(found, [true, true, false]);
}

#[test]
#[ignore = "needs root; scripts/test runs it"]
fn needs_root_to_see_users_outside_the_namespace_not_taken_for_nobody() {
    let place = ServeSandbox::new();
    let serve = r#""$RMI" serve --memory 1M --nbd 0"#;
    let server = place.serve(&format!("exec unshare -Ur {serve} --allow-user 65534"));
    assert_eq!([0, STRANGER].map(|uid| admits(&server, uid)), [true, false]);
    let unmapped = place.try_run(&format!("unshare -U {serve}"));
    assert_mentions(&String::from_utf8_lossy(&unmapped.stderr), &["namespace"]);
    assert_eq!(unmapped.status.code(), Some(1));
}

#[test]
#[ignore = "needs user and network namespaces; scripts/test runs it"]
fn needs_network_of_its_own_to_listen_beyond_loopback_only_when_told() {
    let place = ServeSandbox::new();
    let serve = r#"exec unshare -Urn "$RMI" serve --file disk --size 1M --nbd 0.0.0.0:0"#;
    let refused = place.try_run(serve);
    let said = String::from_utf8_lossy(&refused.stderr);
    assert_mentions(&said, &["anyone", "--allow-unauthenticated"]);
    assert_eq!(refused.status.code(), Some(2));
    assert!(!place.path("disk").exists());
    let mut server = place.serve(&format!("{serve} --allow-unauthenticated"));
    server.stop();
    assert_mentions(&server.log(), &["without authentication"]);
}
