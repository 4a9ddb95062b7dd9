//! Namespaces with metadata, and namespaces that change while they are attached.

use rmi::block::{BlockDevice, ErrorKind};
use rmi::spdk::nvme::Controller;
use serde_json::json;

use super::address_at;
use crate::rig::*;
use crate::support::*;

fn add_namespace(bdev: &str) {
    rpc(
        "nvmf_subsystem_add_ns",
        json!({ "nqn": NQN, "namespace": { "bdev_name": bdev } }),
    );
}

#[test]
fn a_namespace_is_followed_when_resized_and_refused_when_replaced_or_with_metadata() {
    run_spdk(|| {
        malloc("plain", 1);
        malloc("twin", 1);
        let address = address_at(&export_over_tcp("plain"));
        rpc(
            "bdev_null_create",
            json!({ "name": "growing", "num_blocks": 256, "block_size": 4096 }),
        );
        add_namespace("growing");
        for (name, dif_type) in [("metadata", 0), ("protected", 1)] {
            let params = json!({
                "name": name, "num_blocks": 256, "block_size": 512,
                "md_size": 8, "md_interleave": true, "dif_type": dif_type,
            });
            rpc("bdev_malloc_create", params);
            add_namespace(name);
        }
        let controller = Controller::connect(&address).unwrap();
        for id in [3, 4] {
            let error = controller.namespace(id).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert_mentions(error, &["8 bytes of metadata"]);
        }

        let growing = controller.namespace(2).unwrap();
        assert_eq!(
            write(&growing, 1 << 20, 1).unwrap_err().kind(),
            ErrorKind::OutOfRange
        );
        rpc(
            "bdev_null_resize",
            json!({ "name": "growing", "new_size": 2 }),
        );
        yield_until(|| growing.info().size == 2 << 20);
        write(&growing, 1 << 20, 1).unwrap();

        // Only its UUID tells the twin apart.
        let plain = controller.namespace(1).unwrap();
        rpc("nvmf_subsystem_remove_ns", json!({ "nqn": NQN, "nsid": 1 }));
        add_namespace("twin");
        yield_until(|| controller.namespace(1).is_err());
        for error in [
            read(&plain, 0).unwrap_err(),
            write(&plain, 0, 1).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Offline);
            assert_mentions(error, &["namespace 1", "replaced"]);
        }
        write(&growing, 0, 1).unwrap();
    });
}
