//! Holes, odd sizes and the newer commands, with real clients.

use serde_json::Value;

use crate::served::*;

#[test]
#[ignore = "needs QEMU's tools; scripts/test runs it"]
fn needs_qemu_which_copies_a_last_partial_sector() {
    let place = ServeSandbox::new();
    place.run("head -c 1000000 /dev/urandom >disk");
    let mut server = place.serve("$SERVE --file disk $NBD");
    place.run(&format!(
        "qemu-img convert -f raw -O raw '{}' copy; cmp -n 1000000 disk copy",
        server.uri
    ));
    server.stop();
    assert_eq!(server.log(), "");
}

#[test]
#[ignore = "needs QEMU's and libnbd's tools; scripts/test runs it"]
fn needs_qemu_and_nbdcopy_which_skip_the_holes_of_a_terabyte() {
    for disk in [
        "--memory 1T",
        "--file disk --size 1T",
        "--file disk --size 1T --direct",
    ] {
        let place = ServeSandbox::new();
        let mut server = place.serve(&format!("$SERVE {disk} $NBD"));
        let uri = &server.uri;
        place.run(&format!(
            "qemu-io -f raw '{uri}' -c 'write -P 7 700G 3M' -c 'discard {} 2M'",
            (700u64 << 30) + (1 << 20)
        ));
        let map: Value =
            serde_json::from_str(&place.run(&format!("nbdinfo --map --json '{uri}'"))).unwrap();
        let runs = map
            .as_array()
            .unwrap()
            .iter()
            .map(|it| ["offset", "length", "type"].map(|key| it[key].as_u64().unwrap()));
        let (start, end) = (700 << 30, (700 << 30) + (1 << 20));
        assert_eq!(
            Vec::from_iter(runs),
            [
                [0, start, 3],
                [start, 1 << 20, 0],
                [end, (1 << 40) - end, 3]
            ]
        );
        let output = place.run(&format!(
            "qemu-img convert -f raw -O raw '{uri}' first; nbdcopy '{uri}' second
             for copy in first second; do qemu-io -f raw $copy -c 'read -P 7 700G 1M'; [ $(du -k $copy | cut -f1) -lt 9000 ]; done"
        ));
        assert!(!output.contains("fail"), "{output}");
        server.stop();
    }
}

#[test]
#[ignore = "needs QEMU's and libnbd's tools; scripts/test runs it"]
fn needs_qemu_and_nbdinfo_which_find_fast_zeroes_and_the_cache_command() {
    for disk in ["--memory 1G", "--file disk --size 1G"] {
        let place = ServeSandbox::new();
        let mut server = place.serve(&format!("$SERVE {disk} $NBD"));
        let output = place.run(&format!(
            "for feature in cache df fast-zero; do nbdinfo --can $feature '{0}'; done
             qemu-io -f raw '{0}' -c 'write -P 7 0 1M' -c 'write -z -u -n 0 1G' -c 'read -P 0 0 1M'",
            server.uri
        ));
        assert!(!output.contains("fail"), "{output}");
        server.stop();
        assert_eq!(server.log(), "");
    }
}
