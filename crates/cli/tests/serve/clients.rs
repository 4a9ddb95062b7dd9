//! Real clients.

use rmi_testkit::kernel::confined;
use serde_json::{Value, json};

use crate::served::*;

/// Runs `test` on memory and on files, over both families, with and without io_uring.
fn on_each_disk(test: impl Fn(&ServeSandbox, &str) + Sync) {
    for (arguments, forbidden) in [
        ("--memory 32M --nbd 127.0.0.1:0", None),
        ("--file disk --size 32M $NBD", None),
        ("--file disk --size 32M --direct $NBD", None),
        (
            "--file disk --size 32M $NBD",
            Some(libc::SYS_io_uring_setup),
        ),
    ] {
        let place = ServeSandbox::new();
        let mut server = confined(forbidden.as_slice(), || {
            place.serve(&format!("$SERVE {arguments}"))
        });
        test(&place, &server.uri);
        server.stop();
        let log = server.log();
        assert!(
            log.lines().all(|line| line.contains("use helper threads")),
            "{log}"
        );
        assert!(forbidden.is_none() || log.lines().count() == 1);
    }
}

#[test]
#[ignore = "needs libnbd's tools; scripts/test runs it"]
fn needs_nbdinfo_which_sees_what_is_offered() {
    let place = ServeSandbox::new();
    for (flag, is_writable) in [("", true), ("--read-only", false)] {
        let mut server = place.serve(&format!("$SERVE --memory 64M --block-size 4K $NBD {flag}"));
        let listed = place.run(&format!("nbdinfo --list --json '{}'", server.uri));
        let listed: Value = serde_json::from_str(&listed).unwrap();
        assert_eq!(listed["protocol"], "newstyle-fixed");
        let expected = json!({
            "export-name": "", "export-size": 64 << 20, "is_read_only": !is_writable,
            "can_flush": true, "can_fua": true, "can_multi_conn": true,
            "can_trim": is_writable, "can_zero": is_writable,
            "block_size_minimum": 4096, "block_size_preferred": 4096, "block_size_maximum": 32 << 20,
        });
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&listed["exports"][0][key], value, "{key}");
        }
        server.stop();
    }
}

#[test]
#[ignore = "needs libnbd's tools; scripts/test runs it"]
fn needs_nbdcopy_which_copies_data_and_holes_both_ways() {
    on_each_disk(|place, uri| {
        place.run(&format!(
            "head -c 32M /dev/urandom >first; head -c 5000001 first >second; truncate -s 32M second
             for image in first second; do
               nbdcopy --flush --connections=4 --threads=4 $image '{uri}'
               nbdcopy '{uri}' - | cmp - $image
             done"
        ));
    });
}

#[test]
#[ignore = "needs QEMU's tools; scripts/test runs it"]
fn needs_qemu_whose_images_and_commands_work() {
    on_each_disk(|place, uri| {
        let output = place.run(&format!(
            "head -c 8M /dev/urandom >data
             qemu-img convert -n -f raw -O raw data '{uri}'
             qemu-img compare -f raw -F raw data '{uri}'
             qemu-io -f raw '{uri}' -c 'write -P 7 0 3M' -c 'write -f -P 8 1001 77' \
               -c 'write -z 1M 64k' -c 'write -z -u 2M 64k' -c 'discard 4M 1M' -c flush \
               -c 'read -P 7 0 1001' -c 'read -P 8 1001 77' -c 'read -P 0 1M 64k' \
               -c 'read -P 0 2M 64k' -c 'read -P 7 1088k 960k'
             qemu-img create -f qcow2 '{uri}' 8M
             qemu-img convert -n -f raw -O qcow2 data '{uri}'
             qemu-img check -f qcow2 '{uri}'
             qemu-img compare -f raw -F qcow2 data '{uri}'"
        ));
        assert!(!output.contains("fail"), "{output}");
    });
}

#[test]
#[ignore = "needs QEMU's tools; scripts/test runs it"]
fn needs_qemu_which_keeps_off_a_served_file_and_the_reverse() {
    let place = ServeSandbox::new();
    let mut server = place.serve("$SERVE --file disk --size 1M $NBD");
    let refused = place.try_run("qemu-io -f raw disk -c 'write 0 512'");
    assert_mentions(&String::from_utf8_lossy(&refused.stderr), &["lock"]);
    server.stop();

    let _qemu = place.serve("exec stdbuf -oL qemu-io -f raw disk -c length -c 'sleep 50000'");
    let refused = place.try_run("$SERVE --file disk $NBD");
    assert_mentions(&String::from_utf8_lossy(&refused.stderr), &["has it open"]);
}

#[test]
#[ignore = "needs fio; scripts/test runs it"]
fn needs_fio_which_verifies_at_depth_64_over_4_connections() {
    on_each_disk(|place, uri| {
        place.run(&format!(
            "fio --name=verify --ioengine=nbd --uri='{uri}' --rw=randwrite --bsrange=4k-32k \
               --iodepth=64 --numjobs=4 --size=8M --offset_increment=8M --verify=crc32c \
               --verify_fatal=1 --fsync=200 --output-format=json --output=report"
        ));
        let report: Value =
            serde_json::from_slice(&std::fs::read(place.path("report")).unwrap()).unwrap();
        for job in (0..4).map(|index| &report["jobs"][index]) {
            assert_eq!(job["error"], 0);
            assert!(job["read"]["io_bytes"].as_u64().unwrap() > 7 << 20, "{job}");
        }
    });
}
