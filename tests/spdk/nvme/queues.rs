//! Fewer I/O queues than reactors.

use rmi::Handle;
use rmi::block::BlockDevice;
use rmi::spdk::nvme::Controller;
use rmi::spdk::{Bdev, Registration};
use serde_json::json;

use super::address_at;
use crate::rig::*;
use crate::support::*;

/// Has `threads` threads on every reactor each write a block of its own, and read it back.
pub fn use_from_every_reactor(device: &impl BlockDevice, threads: usize) {
    let runtime = Handle::current();
    runtime.scope(|s| {
        for index in 0..runtime.reactors() * threads {
            let reactor = index % runtime.reactors();
            s.spawn_on(reactor, move || {
                let (offset, byte) = (index as u64 * 4096, (index % 251) as u8 + 1);
                write(device, offset, byte).unwrap();
                assert_eq!(read(device, offset).unwrap(), byte);
                assert_eq!(rmi::current_reactor(), Some(reactor));
            });
        }
    });
}

#[test]
fn five_reactors_share_two_queues() {
    run_with_spdk(
        |spdk| spdk.runtime(builder(5)),
        || {
            malloc("disk", 16);
            let port = rmi_testkit::process::free_port().to_string();
            let listener = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port });
            rpc(
                "nvmf_create_transport",
                json!({ "trtype": "TCP", "max_io_qpairs_per_ctrlr": 2 }),
            );
            rpc(
                "nvmf_create_subsystem",
                json!({ "nqn": NQN, "allow_any_host": true }),
            );
            rpc(
                "nvmf_subsystem_add_ns",
                json!({ "nqn": NQN, "namespace": { "bdev_name": "disk" } }),
            );
            rpc(
                "nvmf_subsystem_add_listener",
                json!({ "nqn": NQN, "listen_address": listener }),
            );

            let controller = Controller::connect(&address_at(&listener)).unwrap();
            assert_eq!(controller.io_queues(), 2);
            // More than the 512 requests that the driver has room for on a queue.
            use_from_every_reactor(&controller.namespace(1).unwrap(), 300);
        },
    );
}

#[test]
fn a_controller_and_an_nvme_bdev_have_separate_connections_to_one_target() {
    run_spdk(|| {
        Registration::new("disk").register(faulty("disk")).unwrap();
        let mut params = export_over_tcp("disk");
        // The new bdev would have the device's UUID, which one process cannot have twice.
        rpc("nvmf_subsystem_remove_ns", json!({ "nqn": NQN, "nsid": 1 }));
        let namespace = json!({ "bdev_name": "disk", "nguid": "1".repeat(32) });
        rpc(
            "nvmf_subsystem_add_ns",
            json!({ "nqn": NQN, "namespace": namespace }),
        );
        let controller = Controller::connect(&address_at(&params)).unwrap();
        assert_eq!(controller.io_queues(), 2);
        (params["name"], params["subnqn"]) = ("remote".into(), NQN.into());
        rpc("bdev_nvme_attach_controller", params);
        let connected = rpc("nvmf_subsystem_get_controllers", json!({ "nqn": NQN }));
        assert_eq!(connected.as_array().unwrap().len(), 2);

        let namespace = controller.namespace(1).unwrap();
        write(&Bdev::open("remoten1").unwrap(), 0, 7).unwrap();
        rpc("bdev_nvme_reset_controller", json!({ "name": "remote" }));
        rpc("bdev_nvme_detach_controller", json!({ "name": "remote" }));
        assert_eq!(read(&namespace, 0).unwrap(), 7);
    });
}
