//! The options that choose how the disk is served. `scripts/test-exports` uses each with a kernel.

use serde_json::Value;

use crate::served::*;

#[test]
fn the_options_combine_and_nbd_is_the_default_only_without_them() {
    let place = ServeSandbox::new();
    for nbd in ["", "$NBD"] {
        let mut server = place.serve(&format!(
            "$SERVE --memory 1M --json --vhost-user unix:$SOCKETS/vm {nbd}"
        ));
        let serving: Value = serde_json::from_str(&server.uri).unwrap();
        let socket = std::path::Path::new(serving["vhost_user"].as_str().unwrap());
        assert!(socket.exists() && serving["ublk"].is_null());
        assert_eq!(serving["uri"].is_null(), nbd.is_empty());
        server.stop();
        assert!(!socket.exists());
    }
}

#[test]
fn a_mistake_is_explained_and_leaves_no_file() {
    let place = ServeSandbox::new();
    for (arguments, status, text) in [
        ("--size 1000 --vhost-user vm", 2, "multiple of 512"),
        ("--size 1M --vhost-user missing/vm", 1, "missing/vm"),
        (
            "--size 1M --vhost-user vm --nbd unix:vm",
            1,
            "another server",
        ),
        (
            "--size 1M --vhost-user vm --allow-unauthenticated",
            2,
            "add --nbd",
        ),
        ("--size 1M --ublk --allow-user 0", 2, "for sockets"),
        ("--size 1M --serial x", 2, "--vhost-user"),
        (
            "--size 1M $NBD --tls-certificates missing",
            1,
            "missing/server-cert.pem",
        ),
    ] {
        let output = place.try_run(&format!("$SERVE --file disk {arguments}"));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &[text]);
        assert_eq!(output.status.code(), Some(status), "{arguments}");
        assert!(!place.path("disk").exists() && !place.path("vm").exists());
    }
}

#[test]
#[ignore = "needs user namespaces; scripts/test runs it"]
fn needs_namespace_in_which_a_missing_ublk_driver_is_explained() {
    let place = ServeSandbox::new();
    let output = place.try_run(r#"unshare -Urm sh -c 'mount -t tmpfs none /dev; "$RMI" serve --file disk --size 1M --ublk'"#);
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["modprobe ublk_drv"],
    );
    assert!(!place.path("disk").exists());
}
