//! Arguments, output, signals and exit statuses.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rmi_testkit::nbd::*;
use rustix::process::Signal;

use crate::served::*;

#[track_caller]
pub fn assert_refused(place: &ServeSandbox, arguments: &str, status: i32, text: &str) {
    let output = place.try_run(&format!("$SERVE {arguments}"));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &[text]);
    assert_eq!(
        (output.status.code(), output.stdout.len()),
        (Some(status), 0),
        "{arguments}"
    );
}

#[test]
fn it_prints_its_uri_and_each_signal_stops_it_cleanly() {
    let place = ServeSandbox::new();
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let mut server = place.serve(r#"exec env --default-signal "$RMI" serve --memory 64M $NBD"#);
        assert_eq!(
            server.uri,
            format!("nbd+unix:///?socket={}", place.socket().display())
        );
        let mut client = server.client();
        assert_eq!(
            (
                client.write((64 << 20) - 1, b"x"),
                client.write(64 << 20, b"x")
            ),
            (0, ENOSPC)
        );
        assert_eq!(server.end(signal).code(), Some(0));
        assert!(!place.socket().exists());
    }
}

#[test]
fn a_second_signal_ends_it_at_once() {
    let place = ServeSandbox::new();
    let mut server = place.serve("$SERVE --memory 64M $NBD");
    let mut client = server.client();
    client.send(&request(READ, 1, 0, 32 << 20));
    assert_eq!(client.reply(), (1, 0));
    server.signal(Signal::TERM);
    rmi_testkit::eventually(|| !place.socket().exists());
    assert_eq!(server.end(Signal::TERM).signal(), Some(libc::SIGTERM));
}

#[test]
fn a_bare_port_is_on_loopback_and_json_describes_the_disk() {
    let place = ServeSandbox::new();
    let server = place.serve("$SERVE --memory 1MiB --nbd 0 --read-only --json");
    let json: serde_json::Value = serde_json::from_str(&server.uri).unwrap();
    assert_eq!(
        (&json["size"], &json["read_only"]),
        (&1_048_576.into(), &true.into())
    );
    let uri = json["uri"].as_str().unwrap();
    assert_eq!(Client::connect(uri).write(0, b"x"), EPERM);
    let port = uri.strip_prefix("nbd://127.0.0.1:").unwrap();
    assert_refused(
        &place,
        &format!("--memory 1M --nbd {port}"),
        1,
        "already in use",
    );
    assert_mentions(
        &place.run("$SERVE --help"),
        &["default: 127.0.0.1:10809", "Examples:"],
    );
}

#[test]
fn an_existing_file_is_served_whole_and_never_resized() {
    let place = ServeSandbox::new();
    fs::write(place.path("disk"), "precious").unwrap();
    assert_refused(
        &place,
        "--file disk --size 1M $NBD",
        2,
        "exists with 8 bytes",
    );
    assert_refused(
        &place,
        "--file disk --block-size 512 $NBD",
        2,
        "512-byte blocks",
    );
    assert_refused(&place, "--memory 1M --nbd unix:disk", 1, "not a socket");
    let mut server = place.serve("$SERVE --file disk --size 8 $NBD");
    assert_eq!(server.client().read(0, 8), Ok(b"precious".to_vec()));
    server.stop();
    assert_eq!(fs::read(place.path("disk")).unwrap(), b"precious");
}

#[test]
fn two_servers_share_a_file_only_to_read_it() {
    let place = ServeSandbox::new();
    let mut writer = place.serve("$SERVE --file disk --size 1M $NBD");
    assert_refused(&place, "--file disk --nbd 0", 1, "another server");
    assert_refused(
        &place,
        "--file disk --nbd 0 --read-only",
        1,
        "another server",
    );
    assert_refused(
        &place,
        "--file other --size 1M $NBD",
        1,
        "another server is listening",
    );
    assert!(!place.path("other").exists());
    assert_eq!(writer.client().write(0, b"x"), 0);
    writer.stop();
    let readers = [(); 2].map(|()| place.serve("$SERVE --file disk --nbd 0 --read-only"));
    assert_eq!(
        readers.map(|it| it.client().read(0, 1)),
        [Ok(b"x".to_vec()), Ok(b"x".to_vec())]
    );
}

#[test]
fn bad_arguments_say_what_to_do() {
    let place = ServeSandbox::new();
    for (arguments, status, text) in [
        ("$NBD", 2, "--memory"),
        ("--memory 1M --file disk $NBD", 2, "cannot be used with"),
        ("--memory 1M --size 1M $NBD", 2, "cannot be used with"),
        ("--memory lots $NBD", 2, "64MiB"),
        ("--memory 0 $NBD", 2, "at least one block"),
        ("--memory 1M --block-size 520 $NBD", 2, "power of two"),
        ("--memory 1M --nbd ./socket", 2, "unix:PATH"),
        ("--memory 1M --cores 8000 $NBD", 2, "allowed CPUs"),
        ("--memory 1M --nbd unix:missing/socket", 1, "missing/socket"),
        ("--file disk $NBD", 1, "add --size"),
        ("--file disk --size 0 $NBD", 2, "more than 0"),
        (
            "--file disk --size 1M --read-only $NBD",
            2,
            "is not created",
        ),
        ("--memory 1M --raw $NBD", 2, "cannot be used with"),
        (
            "--memory 1M --allow-user no-such $NBD",
            2,
            "no user `no-such`",
        ),
        ("--file . $NBD", 2, "neither a file"),
    ] {
        assert_refused(&place, arguments, status, text);
    }
    assert!(!place.path("disk").exists() && !place.socket().exists());
}

#[test]
fn under_nohup_a_hangup_is_ignored() {
    let place = ServeSandbox::new();
    let mut server = place.serve("trap '' HUP; $SERVE --memory 1000 $NBD");
    server.signal(Signal::HUP);
    (0..20).for_each(|_| assert_eq!(server.client().write(0, b"x"), 0));
    server.stop();
    assert_eq!(server.log(), "");
}

#[test]
fn a_cap_holds_requests_back_and_a_cap_of_nothing_is_refused() {
    let place = ServeSandbox::new();
    // After the burst, each of these needs half a second. A slow machine only takes longer.
    for cap in ["--max-iops 10", "--max-bandwidth 40K"] {
        let mut server = place.serve(&format!("$SERVE --memory 1M {cap} $NBD"));
        let (mut client, began) = (server.client(), std::time::Instant::now());
        (0..5).for_each(|page| assert_eq!(client.write(page * 4096, &[7; 4096]), 0));
        assert_eq!(client.read(4096, 4096), Ok(vec![7; 4096]));
        assert!(began.elapsed().as_millis() >= 500, "{cap}");
        server.stop();
    }
    assert_refused(&place, "--memory 1M --max-iops 0", 2, "--max-iops");
    assert_refused(&place, "--memory 1M --max-bandwidth 0", 2, "more than 0");
}
