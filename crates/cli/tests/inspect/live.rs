//! The commands that look into a running server.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rmi_testkit::eventually;
use rustix::process::Signal;
use serde_json::Value;

use crate::served::*;

const SERVE: &str = "$SERVE --memory 1M $NBD";

fn refusal(place: &ServeSandbox, command: &str) -> String {
    let output = place.try_run(&format!("\"$RMI\" {command}"));
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_server_is_dumped_by_its_id_alone_and_on_sigquit() {
    let place = ServeSandbox::new();
    assert_mentions(
        &refusal(&place, "dump"),
        &["no process has a control socket", "ControlSocket::open"],
    );
    assert_mentions(
        &refusal(&place, &format!("top {}", std::process::id())),
        &["has no control socket"],
    );
    assert_mentions(&refusal(&place, "dump 99999999"), &["no process 99999999"]);
    let mut server = place.serve(SERVE);
    let (id, _client) = (server.child.id(), server.client());
    assert_mentions(
        &place.run("\"$RMI\" dump"),
        &["thread(s)", "parked in", "src/serve.rs"],
    );
    let dump: Value =
        serde_json::from_str(&place.run(&format!("\"$RMI\" dump {id} --json"))).unwrap();
    assert_eq!(dump["threads"][0]["state"], "parked");
    assert_eq!(
        fs::metadata(place.control()).unwrap().permissions().mode() & 0o777,
        0o700
    );
    assert_mentions(&refusal(&place, "dump ."), &["not a socket"]);
    server.signal(Signal::STOP);
    eventually(|| {
        fs::read_to_string(format!("/proc/{id}/status"))
            .unwrap()
            .contains("(stopped)")
    });
    assert_mentions(&refusal(&place, "dump"), &["is stopped"]);
    server.signal(Signal::CONT);
    server.signal(Signal::QUIT);
    eventually(|| server.log().contains("peak stack use"));
    server.stop();
    assert_eq!(fs::read_dir(place.control()).unwrap().count(), 0);
}

#[test]
fn a_killed_servers_socket_is_swept_and_an_open_folder_is_refused() {
    let place = ServeSandbox::new();
    place.serve(SERVE).end(Signal::KILL);
    assert_mentions(&refusal(&place, "dump"), &["no process has"]);
    place.serve(SERVE).stop();
    assert_eq!(fs::read_dir(place.control()).unwrap().count(), 0);
    fs::set_permissions(place.control(), fs::Permissions::from_mode(0o777)).unwrap();
    let mut server = place.serve(SERVE);
    assert_mentions(&server.log(), &["will not work", "closed to others"]);
    server.stop();
}

#[test]
fn top_prints_tables_json_and_prometheus_and_draws_on_a_terminal() {
    let place = ServeSandbox::new();
    let mut server = place.serve(SERVE);
    let _client = server.client();
    assert_mentions(
        &place.run("\"$RMI\" top -i 0.1"),
        &["of 16,384 threads", "overflows/s", "socket"],
    );
    let stats: Value = serde_json::from_str(&place.run("\"$RMI\" top --json")).unwrap();
    let reads = stats["reactors"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["io"][0]["reads"].as_u64().unwrap());
    assert!(reads.sum::<u64>() > 0);
    assert_mentions(
        &place.run("\"$RMI\" top --prometheus"),
        &["\nrmi_pool_threads 16384\n"],
    );
    for (size, last) in [("cols 120 rows 30", "rdma"), ("cols 20 rows 4", "quit")] {
        let screen = place.run(&format!(
            "rm -f screen; {{ until grep -qs {last} screen; do sleep 0.1; done; printf '\\033[Bq'; }} |
             script --quiet --flush --return -c 'stty {size}; \"$RMI\" top' screen"
        ));
        // It has left the alternate screen.
        assert_mentions(&screen, &["Reactors", "\x1b[?1049l"]);
    }
    server.stop();
}

#[test]
fn metrics_are_served_only_when_asked_for_and_top_shows_the_disk() {
    let (place, port) = (ServeSandbox::new(), rmi_testkit::process::free_port());
    let mut server = place.serve(&format!("{SERVE} --metrics {port}"));
    assert_eq!(server.client().write(0, &[1; 512]), 0);
    let scraped = rmi_testkit::process::scrape(port);
    assert_mentions(
        &scraped,
        &[r#"rmi_disk_bytes_total{disk="",protocol="nbd",operation="write"} 512"#],
    );
    assert_mentions(
        &place.run("\"$RMI\" top -i 0.1"),
        &["Disks", "(default)  nbd      write", "p99"],
    );
    let taken = refusal(
        &place,
        &format!("serve --file new --size 1M --nbd unix:other --metrics {port}"),
    );
    assert_mentions(&taken, &["could not serve metrics", "in use"]);
    assert!(!place.path("new").exists());
    server.stop();
    let mut server = place.serve(&format!("{SERVE} --json"));
    assert_mentions(&server.uri, &[r#""metrics":null"#]);
    server.stop();
}
