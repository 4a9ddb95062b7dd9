//! SPDK's own vhost target, on our reactors.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rmi::spdk::{self, Registration};
use serde_json::json;

use crate::guest::*;
use crate::rig::{malloc, rpc, spdk_builder};
use crate::steady::*;
use crate::support::*;

/// Runs `test` on an OS thread, in the folder where SPDK makes its sockets. What it returns lasts through the
/// shutdown.
fn with_vhost<T>(test: impl FnOnce() -> T + Send) {
    rmi_testkit::alone(|| {
        let folder = tempfile::tempdir().unwrap();
        std::env::set_current_dir(&folder).unwrap();
        let spdk = spdk_builder().start().unwrap();
        let _guests = test();
        spdk.shutdown(LONG).unwrap();
    });
}

fn guest_of(bdev: &str) -> Guest {
    rpc(
        "vhost_create_blk_controller",
        json!({ "ctrlr": "vm", "dev_name": bdev }),
    );
    let mut guest = Guest::new(1);
    guest.connect(Path::new("vm")).unwrap();
    guest
}

#[test]
fn a_guest_uses_a_bdev_through_a_private_socket_and_does_not_hold_up_the_shutdown() {
    with_vhost(|| {
        malloc("disk", 8);
        let mut guest = guest_of("disk");
        guest.assert_served();
        assert_eq!(guest.call(FLUSH, 0, &[]), OK);
        rpc("vhost_create_scsi_controller", json!({ "ctrlr": "scsi" }));
        for socket in ["vm", "scsi"] {
            let mode = Path::new(socket).metadata().unwrap().permissions().mode();
            assert_eq!(mode & 0o777, 0o600, "{socket}");
        }
        guest
    });
}

#[test]
fn a_registered_device_sees_steady_bytes_while_the_guest_changes_its_buffer() {
    with_vhost(|| {
        Registration::new("sums").register(Checksumming).unwrap();
        let mut guest = guest_of("sums");
        assert_changing_buffers_pass(&mut guest);
        guest
    });
}

#[test]
fn a_long_request_reaches_a_registered_device_in_pieces() {
    with_vhost(|| {
        let device = rmi::block::MemoryDevice::new(8 << 20, 512).unwrap();
        Registration::new("disk").register(device).unwrap();
        let mut guest = guest_of("disk");
        let bytes = Vec::from_iter((0..600 << 10).map(|_| fastrand::u8(..)));
        assert_eq!(guest.write(512, &bytes), OK);
        assert!(guest.read(512, bytes.len()) == Ok(bytes));
        guest
    });
}

#[test]
fn a_misspelt_readonly_is_refused_and_the_right_one_holds() {
    with_vhost(|| {
        malloc("disk", 8);
        let create = |key: &str| {
            let params = json!({ "ctrlr": "vm", "dev_name": "disk", key: true });
            spdk::rpc::call::<bool>("vhost_create_blk_controller", &params)
        };
        assert_mentions(create("read_only").unwrap_err(), &["no `read_only`"]);
        create("readonly").unwrap();
        let mut guest = Guest::new(1);
        guest.connect(Path::new("vm")).unwrap();
        assert_eq!(guest.write(0, &[1; 512]), IOERR);
        guest
    });
}
