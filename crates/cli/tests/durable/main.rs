//! What the NVMe-oF and iSCSI targets acknowledge has reached the medium.
//!
//! The clients are written out here, since the usual ones choose for themselves when to set FUA.

mod devices;
mod files;
mod gpt;
mod iscsi;
mod nvme;
mod power_cuts;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../serve/served.rs"]
mod served;

use rmi_testkit::process::free_port;
use serde_json::{Value, json};

const BLOCK: usize = 4096;

/// Of every write. It spans two strips of the raids, and so is split.
const BLOCKS: u16 = 2;
const LEN: usize = BLOCKS as usize * BLOCK;

/// The status of a command that failed.
type Outcome = Result<(), u16>;

/// A connection to the bdevs of an [`Exports`], which are numbered from 0.
trait Client {
    fn write(&mut self, disk: usize, block: u32, byte: u8, fua: bool) -> Outcome;
    fn flush(&mut self, disk: usize) -> Outcome;
}

type Call = (&'static str, Value);

/// The ports of both targets, on loopback.
struct Exports {
    nvme: u16,
    iscsi: u16,
}

impl Exports {
    fn new() -> Self {
        let nvme = free_port();
        let iscsi = std::iter::repeat_with(free_port).find(|&port| port != nvme);
        let iscsi = iscsi.unwrap();
        Self { nvme, iscsi }
    }

    fn address(&self) -> Value {
        json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": self.nvme.to_string() })
    }

    /// The calls that export each bdev both ways. iSCSI is first, as NVMe-oF claims them.
    fn calls(&self, bdevs: &[&str]) -> Vec<Call> {
        let portal = json!({ "host": "127.0.0.1", "port": self.iscsi.to_string() });
        let mut calls = vec![
            (
                "iscsi_create_portal_group",
                json!({ "tag": 1, "portals": [portal] }),
            ),
            (
                "iscsi_create_initiator_group",
                json!({ "tag": 1, "initiators": ["ANY"], "netmasks": ["127.0.0.1/32"] }),
            ),
            iscsi_node(iscsi::IQN, bdevs),
            (
                "nvmf_create_transport",
                json!({ "trtype": "TCP", "in_capsule_data_size": LEN }),
            ),
            (
                "nvmf_create_subsystem",
                json!({ "nqn": nvme::NQN, "allow_any_host": true }),
            ),
        ];
        calls.extend(bdevs.iter().map(|bdev| namespace(bdev)));
        calls.push((
            "nvmf_subsystem_add_listener",
            json!({ "nqn": nvme::NQN, "listen_address": self.address() }),
        ));
        calls
    }

    fn clients(&self) -> [(&'static str, Box<dyn Client>); 2] {
        [
            ("NVMe/TCP", Box::new(nvme::Host::connect(self.nvme))),
            ("iSCSI", Box::new(iscsi::Initiator::connect(self.iscsi))),
        ]
    }
}

fn iscsi_node(name: &str, bdevs: &[&str]) -> Call {
    let lun = |(id, bdev)| json!({ "bdev_name": bdev, "lun_id": id });
    let luns = Vec::from_iter(bdevs.iter().enumerate().map(lun));
    (
        "iscsi_create_target_node",
        json!({ "name": name, "alias_name": "disks", "luns": luns, "queue_depth": 8,
            "pg_ig_maps": [{ "pg_tag": 1, "ig_tag": 1 }], "disable_chap": true }),
    )
}

fn namespace(bdev: &str) -> Call {
    (
        "nvmf_subsystem_add_ns",
        json!({ "nqn": nvme::NQN, "namespace": { "bdev_name": bdev } }),
    )
}

fn passthru(name: &str, base: &str) -> Call {
    (
        "bdev_passthru_create",
        json!({ "name": name, "base_bdev_name": base }),
    )
}

fn raid(name: &str, level: &str, bases: &[&str]) -> Call {
    let strip = if level == "raid1" { 0 } else { 4 };
    (
        "bdev_raid_create",
        json!({ "name": name, "raid_level": level, "strip_size_kb": strip, "base_bdevs": bases }),
    )
}

/// The calls that make the thin volume `STORE/thin`, of 8 clusters of 1 MiB.
fn lvol(store: &str, base: &str) -> [Call; 2] {
    [
        (
            "bdev_lvol_create_lvstore",
            json!({ "bdev_name": base, "lvs_name": store, "cluster_sz": 1 << 20, "clear_method": "none" }),
        ),
        (
            "bdev_lvol_create",
            json!({ "lvs_name": store, "lvol_name": "thin", "size_in_mib": 8, "thin_provision": true }),
        ),
    ]
}
