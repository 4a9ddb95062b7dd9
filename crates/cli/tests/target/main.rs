//! `rmi target`, `rmi identify`, `rmi bench io` and a user's own target, as processes on real SPDK.

mod commands;
mod files;
mod outside;
#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../serve/served.rs"]
mod served;
mod tools;

use rmi_testkit::process::free_port;

const NQN: &str = "nqn.2016-06.io.spdk:test";

/// One CPU is left for the client.
fn on_one_core() -> String {
    format!("-m '[{}]' -u --no-huge --nap", cpus()[0])
}

fn cpus() -> Vec<usize> {
    rmi::Runtime::new().unwrap().handle().cores().to_vec()
}

/// The text of a configuration file that exports `bdev`, which `create` makes, over NVMe/TCP.
fn nvme_tcp_config(create: &serde_json::Value, port: u16) -> String {
    let address = serde_json::json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port.to_string() });
    let nvmf = serde_json::json!([
        { "method": "nvmf_create_transport", "params": { "trtype": "TCP" } },
        { "method": "nvmf_create_subsystem", "params": { "nqn": NQN, "allow_any_host": true } },
        { "method": "nvmf_subsystem_add_ns", "params": { "nqn": NQN, "namespace": { "bdev_name": "disk" } } },
        { "method": "nvmf_subsystem_add_listener", "params": { "nqn": NQN, "listen_address": address } },
    ]);
    let subsystems = serde_json::json!([{ "subsystem": "bdev", "config": [create] }, { "subsystem": "nvmf", "config": nvmf }]);
    serde_json::json!({ "subsystems": subsystems }).to_string()
}
