//! The NVMe driver and NVMe bdevs: over TCP to our own target, and over PCIe in the guest.

mod failures;
mod namespaces;
mod pcie;
mod queues;

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use rmi::block::{BlockDevice, Durability, ErrorKind, ZeroOptions, conformance};
use rmi::io::IoBuf;
use rmi::spdk::nvme::{self, Controller};
use rmi::spdk::{Bdev, Registration, Spdk};
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

#[test]
fn flush_and_fua_reach_a_rust_bdev_through_the_driver_and_the_target() {
    run_spdk(|| {
        let device = faulty("disk");
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        let target = format!(
            "trtype:TCP traddr:127.0.0.1 trsvcid:{}",
            export_over_tcp("disk")["trsvcid"].as_str().unwrap()
        );
        let found = nvme::probe(Some(&target)).unwrap();
        let address = found.iter().find(|address| address.ends_with(NQN)).unwrap();
        let controller = Controller::connect(address).unwrap();
        let identity = controller.identity();
        assert_eq!(
            (&*identity.serial, &*identity.nqn, identity.namespaces.len()),
            ("S1", NQN, 1)
        );
        assert_eq!(
            controller.namespace(2).unwrap_err().kind(),
            ErrorKind::Offline
        );

        let namespace = controller.namespace(1).unwrap();
        assert_eq!(namespace.info(), device.info());
        conformance::check(&namespace).assert_passed();
        let crash = |it| (device.cut_power().unwrap(), device.restore_power(), it).2;
        conformance::check_durability(namespace, crash).assert_passed();

        assert_eq!(
            Controller::connect("disk").unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            Controller::connect(&format!("{address}x"))
                .unwrap_err()
                .kind(),
            ErrorKind::Offline
        );
        let namespace = controller.namespace(1).unwrap();
        rpc("nvmf_subsystem_remove_ns", json!({ "nqn": NQN, "nsid": 1 }));
        rpc(
            "bdev_malloc_create",
            json!({ "name": "other", "num_blocks": 64, "block_size": 4096 }),
        );
        rpc(
            "nvmf_subsystem_add_ns",
            json!({ "nqn": NQN, "namespace": { "bdev_name": "other" } }),
        );
        yield_until(|| {
            read(&namespace, 0)
                .unwrap_err()
                .to_string()
                .contains("replaced")
        });
        assert_eq!(
            Controller::connect(address).unwrap_err().kind(),
            ErrorKind::Busy
        );
        drop((controller, namespace));
        let controller = Controller::connect(address).unwrap();
        let namespace = controller.namespace(1).unwrap();
        read(&namespace, 0).unwrap();
        rpc("nvmf_delete_subsystem", json!({ "nqn": NQN }));
        assert!((0..3).all(|_| read(&namespace, 0).is_err()));
    });
}

#[test]
fn discards_and_zeroes_may_exceed_the_controllers_limit() {
    run_spdk(|| {
        let disk = json!({ "name": "disk", "num_blocks": 1024, "block_size": 4096 });
        rpc("bdev_malloc_create", disk);
        let address = address_at(&export_with_limit("disk", 64));
        let namespace = Controller::connect(&address).unwrap().namespace(1).unwrap();
        for discards in [true, false] {
            (0..1024).for_each(|block| write(&namespace, block * 4096, 7).unwrap());
            match discards {
                true => namespace.discard(4096, 1001 * 4096).unwrap(),
                false => namespace
                    .write_zeroes(4096, 1001 * 4096, ZeroOptions::new())
                    .unwrap(),
            }
            let zeroed = (0..1024).filter(|block| read(&namespace, block * 4096).unwrap() == 0);
            assert!(zeroed.eq(1..1002));
        }
    });
}

#[test]
fn an_nvme_bdev_sends_its_flushes() {
    run_spdk(|| {
        let device = faulty("disk");
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        let mut params = export_over_tcp("disk");
        // The new bdev would have the device's UUID, which one process cannot have twice.
        rpc("nvmf_subsystem_remove_ns", json!({ "nqn": NQN, "nsid": 1 }));
        let namespace = json!({ "bdev_name": "disk", "nguid": "1".repeat(32) });
        rpc(
            "nvmf_subsystem_add_ns",
            json!({ "nqn": NQN, "namespace": namespace }),
        );
        (params["name"], params["subnqn"]) = ("remote".into(), NQN.into());
        rpc("bdev_nvme_set_options", json!({ "enable_flush": false }));
        rpc("bdev_nvme_attach_controller", params);
        let crash = |it| (device.cut_power().unwrap(), device.restore_power(), it).2;
        conformance::check_durability(Bdev::open("remoten1").unwrap(), crash).assert_passed();
        rpc("bdev_nvme_detach_controller", json!({ "name": "remote" }));
    });
}

/// What `Controller::connect` takes for the test's subsystem at `listener`.
fn address_at(listener: &Value) -> String {
    let port = listener["trsvcid"].as_str().unwrap();
    format!("trtype:TCP traddr:127.0.0.1 trsvcid:{port} subnqn:{NQN}")
}

const PCI_ADDRESS: &str = "0000:00:10.0";

fn use_the_disk_both_ways() {
    let early = IoBuf::new(16 << 10);
    // The search for partitions would wait for the slow namespace.
    let call = json!({ "method": "bdev_set_options", "params": { "bdev_auto_examine": false } });
    let config = config_file(json!([{ "subsystem": "bdev", "config": [call] }]));
    drop(tracing_subscriber::fmt().try_init());
    // The emulator is slow enough to look like a stall.
    let builder = Spdk::builder().runtime(builder(2).stall_limit(None));
    let builder = builder.huge_pages(true).config_file(config.path());
    let spdk = builder.start().unwrap();
    spdk.block_on(|| {
        assert_eq!(nvme::probe(None).unwrap(), [PCI_ADDRESS, pcie::ADDRESS]);
        let controller = Controller::connect(PCI_ADDRESS).unwrap();
        assert_eq!(controller.identity().serial, "rmi-guest");
        let namespace = controller.namespace(1).unwrap();
        write(&namespace, 0, 1).unwrap();
        assert_eq!(namespace.bounces(), 0);
        // It has no physical address that would hold.
        namespace
            .write(0, early.bufs(), Default::default())
            .unwrap();
        assert_eq!(namespace.bounces(), 1);
        conformance::check(&namespace).assert_passed();
        write(&namespace, 0, 0xD1).and(namespace.flush()).unwrap();
        drop((namespace, controller));

        rpc(
            "bdev_nvme_attach_controller",
            json!({ "name": "disk", "trtype": "PCIe", "traddr": PCI_ADDRESS }),
        );
        let bdev = Bdev::open("diskn2").unwrap();
        assert_eq!(bdev.info().durability, Durability::OnFlush);
        conformance::check(&bdev).assert_passed();
        write(&bdev, 0, 0xD2).and(bdev.flush()).unwrap();
        drop(bdev);
        pcie::detach_bdev("disk");
    });
    let checks = spdk.handle().scope(|s| s.spawn_on(0, pcie::check).join());
    checks.unwrap();
    // SPDK frees its pools very slowly in the emulator.
    spdk.shutdown(4 * LONG).unwrap();
}

#[test]
#[ignore = "needs the guest; scripts/test runs it"]
fn needs_guest_for_the_pcie_driver_whose_trace_shows_our_flushes() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    if env::var_os("RMI_IN_GUEST").is_some() {
        return use_the_disk_both_ways();
    }
    let folder = tempfile::tempdir().unwrap();
    let [one, two, trace] = ["1", "2", "trace"].map(|name| folder.path().join(name));
    for disk in [&one, &two] {
        fs::File::create(disk).unwrap().set_len(3 << 20).unwrap();
    }
    let script = format!(
        "echo 600 >/proc/sys/vm/nr_hugepages; modprobe uio_pci_generic; cd /sys/bus/pci
         for it in {PCI_ADDRESS} {}; do
           echo uio_pci_generic >devices/$it/driver_override; echo $it >drivers_probe
         done
         RMI_IN_GUEST=1 \"$0\" --ignored --nocapture for_the_pcie_driver",
        pcie::ADDRESS
    );
    let mut guest = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/guest"));
    guest
        .arg("--nvme")
        .arg(&one)
        .arg("--nvme")
        .arg(&two)
        .arg("--trace")
        .arg(&trace)
        .args(pcie::guest_options(folder.path()));
    let output = guest
        .args(["sh", "-ec", &script])
        .arg(env::current_exe().unwrap())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    let trace = fs::read_to_string(trace).unwrap();
    for (namespace, disk) in [(1, one), (2, two)] {
        let last = trace.lines().rfind(|line| {
            line.contains(&format!("nsid {namespace:#x} ")) && !line.contains("READ")
        });
        assert_mentions(last.unwrap(), &["NVME_NVM_CMD_FLUSH"]);
        assert_eq!(fs::read(disk).unwrap()[0], 0xD0 + namespace);
    }
}
