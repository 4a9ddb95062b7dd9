//! Running out of disk, descriptors or memory harms only the request or the connection that does.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use rmi_testkit::eventually;
use rmi_testkit::nbd::*;

use crate::served::*;

/// Each reactor takes descriptors and memory too.
fn two_cores() -> String {
    let cpus = rmi::Runtime::new().unwrap().handle().cores().to_vec();
    format!("{},{}", cpus[0], cpus[cpus.len() - 1])
}

fn fill_up(server: &Served) -> Client {
    let mut client = server.client();
    let errors = Vec::from_iter((0..64).map(|index| client.write(index << 16, &[7; 1 << 16])));
    assert_eq!((errors[0], errors[63]), (0, ENOSPC));
    assert!(errors.iter().all(|error| [0, ENOSPC].contains(error)));
    assert_eq!(
        (client.write(0, &[8; 512]), client.call(FLUSH, 0, 0, &[])),
        (0, 0)
    );
    assert_eq!(server.client().read(511, 2), Ok(vec![8, 7]));
    client
}

#[test]
#[ignore = "needs user namespaces; scripts/test runs it"]
fn needs_namespace_for_a_full_disk_that_fails_only_its_writes() {
    let place = ServeSandbox::new();
    let inside = "mount -t tmpfs -o size=1M none small && $SERVE --file small/disk --size 8M $NBD";
    let mut server = place.serve(&format!("mkdir small; exec unshare -Urm sh -c '{inside}'"));
    let mut client = fill_up(&server);
    assert_eq!(
        (
            client.call(TRIM, 0, 1 << 20, &[]),
            client.write(4 << 20, &[1; 4096])
        ),
        (0, 0)
    );
    server.stop();
    assert_mentions(&server.log(), &["No space left"]);
    assert!(server.log().lines().count() < 30);
}

#[test]
fn a_limit_on_file_size_fails_only_the_writes_past_it() {
    for forbidden in [None, Some(libc::SYS_io_uring_setup)] {
        let place = ServeSandbox::new();
        let script = "truncate -s 8M disk; ulimit -f 2048; $SERVE --file disk $NBD";
        let mut server =
            rmi_testkit::kernel::confined(forbidden.as_slice(), || place.serve(script));
        fill_up(&server);
        server.stop();
    }
}

#[test]
fn without_descriptors_new_clients_are_refused_and_the_others_are_served() {
    // Over TCP it takes one more to learn who the client is.
    ["$NBD", "--nbd 0"]
        .into_iter()
        .for_each(run_out_of_descriptors);
}

fn run_out_of_descriptors(address: &str) {
    let place = ServeSandbox::new();
    let cores = two_cores();
    let mut server = place.serve(&format!(
        "ulimit -n 40; $SERVE --file disk --size 1M --cores {cores} {address}"
    ));
    let connect = || Some(Client::try_greet(&server.uri, 3)?.go(""));
    let mut clients = Vec::from_iter(std::iter::from_fn(connect));
    assert!((5..40).contains(&clients.len()));
    assert!((0..50).all(|_| connect().is_none()));
    for client in &mut clients {
        assert_eq!(client.call(WRITE | FUA, 0, 2, b"ok"), 0);
    }
    drop(clients);
    eventually(|| connect().is_some_and(|mut client| client.read(0, 2) == Ok(b"ok".to_vec())));
    server.stop();
    assert_mentions(&server.log(), &["ulimit -n"]);
    assert!(!server.log().contains("unauthenticated"));
}

#[test]
fn under_any_limit_on_address_space_it_serves_or_exits_and_says_why() {
    let (place, cores) = (ServeSandbox::new(), two_cores());
    let serves_within = |mebibytes: u32| {
        let script = format!(
            "ulimit -v {}; exec '{RMI}' serve --memory 64M --nbd 0 --cores {cores}",
            mebibytes << 10
        );
        let mut command = Command::new("sh");
        command
            .args(["-c", &script])
            .env("RMI_CONTROL_DIR", place.control());
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let Some(uri) = BufReader::new(child.stdout.take().unwrap()).lines().next() else {
            let output = child.wait_with_output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            // The loader, or Rust's own start of a thread, may be the first to fail.
            let causes = [
                "ulimit -v",
                "failed to map",
                "Cannot allocate",
                "memory allocation",
            ];
            assert!(!output.status.success());
            assert!(causes.iter().any(|it| said.contains(it)), "{said}");
            return false;
        };
        let uri = uri.unwrap();
        let outcome = std::panic::catch_unwind(|| {
            // One on each reactor.
            let mut clients = [(); 2].map(|()| Client::connect(&uri));
            assert_eq!(clients[0].write(0, b"ok"), 0);
            assert!(clients[1].read(0, 32 << 20).unwrap().starts_with(b"ok"));
        });
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(outcome.is_ok(), "with {mebibytes} MiB");
        true
    };
    // Below this, a shared library can crash in its constructor, before any of the program runs.
    let loads_within = |mebibytes: &u32| {
        let script = format!("ulimit -v {}; exec '{RMI}' --version", mebibytes << 10);
        let output = Command::new("sh").args(["-c", &script]).output();
        output.unwrap().status.success()
    };
    let least = (32..1024)
        .step_by(6)
        .skip_while(|limit| !loads_within(limit))
        .find(|&limit| serves_within(limit))
        .unwrap();
    assert!(least > 32);
    for more in [24, 100, 180, 260, 340] {
        assert!(serves_within(least + more), "{least} + {more}");
    }
}

#[test]
fn clients_that_never_read_cannot_take_more_than_the_stated_memory() {
    let place = ServeSandbox::new();
    let mut server = place.serve("$SERVE --memory 1G $NBD");
    // Together they ask for 128 GiB.
    let deaf = Vec::from_iter((0..16).map(|_| {
        let mut client = server.client();
        client
            .0
            .set_write_timeout(Some(Duration::from_secs(1)))
            .unwrap();
        drop(
            client
                .0
                .write_all(&request(READ, 1, 0, 32 << 20).repeat(256)),
        );
        client
    }));
    let mut client = server.client();
    assert_eq!(client.read(0, 4096), Ok(vec![0; 4096]));
    assert!(client.read(0, 32 << 20).is_ok());
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    let peak_kib: u64 = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!(peak_kib < 400 << 10, "{peak}");
    drop(deaf);
    server.stop();
}
