//! `array target`: a node on a bdev, whose volume is exported over NVMe/TCP.

#[allow(dead_code, reason = "each suite uses a part")]
#[path = "../live/nodes.rs"]
mod nodes;

use rmi_array::Health;
use rmi_testkit::process::{Signal, free_port};
use serde_json::json;

use crate::nodes::Nodes;

const NQN: &str = "nqn.2016-06.io.spdk:home";

#[test]
#[ignore = "needs SPDK's tools; scripts/test runs it"]
fn needs_tools_to_keep_a_shard_on_a_bdev_and_export_over_nvme_tcp() {
    let (nodes, port) = (Nodes::within(180).formatted("16M"), free_port().to_string());
    let mut others = [0, 1].map(|number| nodes.start(number, ""));
    let address =
        json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port });
    let all = [0, 1, 2].map(|it| nodes.address(it));
    let configuration = json!({ "subsystems": [
        { "subsystem": "bdev", "config": [
            { "method": "bdev_malloc_create", "params": { "name": "flash", "num_blocks": 4096, "block_size": 4096 } },
            { "method": "array_format", "params": { "bdev": "flash", "role": { "pool": "tank", "number": 2, "of": 3, "layout": "2+1" } } },
            { "method": "bdev_array_create", "params": { "name": "disk", "volume": "home",
                "start": { "bdev": "flash", "node": { "nodes": all, "transport": "tcp" } } } },
        ] },
        { "subsystem": "nvmf", "config": [
            { "method": "nvmf_create_transport", "params": { "trtype": "TCP" } },
            { "method": "nvmf_create_subsystem", "params": { "nqn": NQN, "allow_any_host": true } },
            { "method": "nvmf_subsystem_add_ns", "params": { "nqn": NQN, "namespace": { "bdev_name": "disk" } } },
            { "method": "nvmf_subsystem_add_listener", "params": { "nqn": NQN, "listen_address": address } },
        ] },
    ] });
    let mut far = address.clone();
    (far["name"], far["subnqn"]) = ("far".into(), NQN.into());
    let far = json!({ "subsystems": [{ "subsystem": "bdev", "config": [{ "method": "bdev_nvme_attach_controller", "params": far }] }] });
    for (name, text) in [("target.json", configuration), ("far.json", far)] {
        std::fs::write(nodes.place.path(name), text.to_string()).unwrap();
    }

    // The target's blank bdev replaces this node's file.
    let mut on_a_file = nodes.start(2, "");
    nodes.run(0, "create home --size 1G");
    on_a_file.stop();
    let cpu = rmi::Runtime::new().unwrap().handle().cores()[0];
    let environment = format!("-m '[{cpu}]' -u --no-huge");
    let mut target = nodes.place.serve(&format!(
        "exec \"$RMI\" target -c target.json -r rpc {environment} --nap"
    ));
    nodes.wait_until(2, |it| it.health == Health::Healthy);

    let dd = format!(
        "spdk_dd -c far.json -r dd.rpc --disable-cpumask-locks {environment} -s 512 --bs 65536 --count 16"
    );
    nodes.place.run(&format!(
        "head -c 1M /dev/urandom >data; {dd} --if data --ob farn1"
    ));
    let data = std::fs::read(nodes.place.path("data")).unwrap();
    assert!(nodes.client(1, "home").read(0, data.len()).unwrap() == data);
    others[0].end(Signal::KILL);
    nodes.run(2, "promote");
    nodes
        .place
        .run(&format!("{dd} --ib farn1 --of copy; cmp data copy"));
    target.stop();
}
