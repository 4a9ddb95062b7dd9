//! Files that must not be served, or not any longer.

use std::fs;

use rmi_testkit::kernel::confined;
use rmi_testkit::nbd::*;
use rustix::process::Signal;

use crate::command_line::assert_refused;
use crate::served::*;

const QCOW2: &[u8] = b"QFI\xfb\0\0\0\x03";

#[test]
#[ignore = "needs QEMU's tools; scripts/test runs it"]
fn needs_qemu_whose_images_are_refused_unless_they_are_called_raw() {
    let place = ServeSandbox::new();
    let create = |format| format!("qemu-img create -f {format} image 1M");
    for (script, name) in [
        (create("qcow"), "a qcow image"),
        (create("qed"), "QED"),
        (create("vmdk"), "VMDK"),
        (create("vmdk -o subformat=monolithicFlat"), "VMDK"),
        (create("vdi"), "VDI"),
        (create("vpc"), "VHD"),
        (create("vpc -o subformat=fixed"), "VHD"),
        (create("vhdx"), "VHDX"),
        (create("parallels"), "Parallels"),
        ("echo disk | gzip >image".to_owned(), "gzip"),
        ("touch disk; tar -cf image disk".to_owned(), "tar"),
        (create("qcow2"), "qcow2"),
    ] {
        place.run(&format!("rm -f image; {script}"));
        assert_refused(&place, "--file image $NBD", 2, name);
    }
    assert_refused(&place, "--file image --read-only $NBD", 2, "--raw");
    let server = place.serve("$SERVE --file image --raw $NBD");
    assert_eq!(server.client().read(0, 8), Ok(QCOW2.to_vec()));
    place.run("qemu-img check -U image");
}

#[test]
fn a_header_from_a_client_leaves_the_disk_servable_after_a_kill() {
    for forbidden in [None, Some(libc::SYS_fsetxattr)] {
        let place = ServeSandbox::new();
        let script = "export XDG_STATE_HOME=$PWD/state; $SERVE --file disk --size 1M $NBD";
        let serve = || confined(forbidden.as_slice(), || place.serve(script));
        let mut server = serve();
        assert_eq!(server.client().write(0, &[1; 512]), 0);
        assert!(!place.path("state").exists());
        assert_eq!(server.client().write(0, QCOW2), 0);
        server.end(Signal::KILL);
        assert_eq!(serve().client().read(0, 8), Ok(QCOW2.to_vec()));
        assert!(forbidden.is_none() || place.path("state/rmi/raw").exists());
    }
}

#[test]
fn a_header_that_cannot_be_recorded_is_not_written() {
    let place = ServeSandbox::new();
    fs::write(place.path("state"), "not a folder").unwrap();
    let script = "export XDG_STATE_HOME=$PWD/state; $SERVE --file disk --size 1M $NBD";
    let mut server = confined(&[libc::SYS_fsetxattr], || place.serve(script));
    assert_eq!(server.client().write(0, QCOW2), EPERM);
    server.stop();
    assert_mentions(&server.log(), &["state/rmi/raw", "`raw` option"]);
    assert_eq!(place.serve(script).client().read(0, 8), Ok(vec![0; 8]));
}

#[test]
#[ignore = "needs root and a loop device; scripts/test runs it"]
fn needs_loop_device_to_refuse_a_mounted_image_and_remember_a_raw_device() {
    let place = ServeSandbox::new();
    // The mount, and with it the loop device, ends with the namespace.
    let inside = r#"mount -o loop disk in; exec "$RMI" serve --file disk $NBD"#;
    let refused = place.try_run(&format!(
        "mkdir in; mkfs.ext4 -q disk 4M; unshare -m sh -ec '{inside}'"
    ));
    assert_mentions(&String::from_utf8_lossy(&refused.stderr), &["/dev/loop"]);
    assert_eq!(refused.status.code(), Some(1));

    // While the test holds it open, detaching it only marks it to go when it is closed.
    let node = place.run("truncate -s 1M other; losetup -f --show other");
    let _held = fs::File::open(node.trim()).unwrap();
    place.run(&format!("losetup -d {node}"));
    let script = format!("export XDG_STATE_HOME=$PWD/state; $SERVE $NBD --file {node}");
    let mut server = place.serve(&script);
    assert_eq!(server.client().write(0, &QCOW2.repeat(64)), 0);
    server.stop();
    place.serve(&script).stop();
    place.run(&format!("printf 'QED\\0' | dd conv=fsync of={node}"));
    assert_eq!(place.try_run(&script).status.code(), Some(2));
}

#[test]
fn a_truncated_or_deleted_file_fails_its_clients_and_the_stop() {
    for (mishap, text) in [("truncate -s 4K disk", "truncated"), ("rm disk", "deleted")] {
        let place = ServeSandbox::new();
        let mut server = place.serve("$SERVE --file disk --size 1M $NBD");
        let mut client = server.client();
        assert_eq!(client.write(8192, b"precious"), 0);
        place.run(mishap);
        assert_eq!(client.write((1 << 20) - 1, b"x"), EIO);
        assert_eq!(client.call(WRITE | FUA, 0, 1, b"x"), EIO);
        assert_eq!(client.call(FLUSH, 0, 0, &[]), EIO);
        let expected = (text == "deleted").then(|| b"precious".to_vec());
        assert_eq!(client.read(8192, 8), expected.ok_or(EIO));
        assert_eq!(server.end(Signal::TERM).code(), Some(1));
        assert_mentions(&server.log(), &[text]);
    }
}
