//! A user's own target, which `scripts/build-outside-target` makes from `examples/target.rs`.

use std::fs;
use std::time::Duration;

use serde_json::json;

use crate::served::*;
use crate::{NQN, cpus, free_port, nvme_tcp_config, on_one_core};

const RPC: &str = "spdk-rpc -s rpc";

fn start(place: &ServeSandbox, arguments: &str) -> Served {
    place.serve(&format!(
        "exec \"$RMI_OUTSIDE_TARGET\" -r rpc {} {arguments}",
        on_one_core()
    ))
}

fn create(path: &str) -> serde_json::Value {
    json!({ "method": "bdev_file_create", "params": { "name": "disk", "path": path, "size": 32 << 20 } })
}

#[test]
#[ignore = "needs the outside target and SPDK's tools; scripts/test runs it"]
fn needs_tools_to_create_write_save_restart_and_read() {
    let (place, nvme_port, iscsi_port) = (
        ServeSandbox::with_limit(Duration::from_secs(180)),
        free_port(),
        free_port(),
    );
    let mut target = start(&place, "");
    let ours = json!({ "subsystem": "bdev", "config": [create("disk.img")] });
    let uuid = |place: &ServeSandbox| {
        place.run(&format!("{RPC} bdev_get_bdevs -b disk | grep '\"uuid\"'"))
    };
    place.run(&format!(
        "echo '{ours}' | {RPC} load_subsystem_config
         {RPC} framework_wait_init
         {RPC} bdev_malloc_create -b scratch 1 512
         {RPC} nvmf_create_transport -t TCP
         {RPC} nvmf_create_subsystem -a {NQN}
         {RPC} nvmf_subsystem_add_ns {NQN} disk
         {RPC} nvmf_subsystem_add_listener {NQN} -t TCP -a 127.0.0.1 -s {nvme_port}
         {RPC} save_config >saved.json"
    ));
    let (where_, cpu) = (
        format!("trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{nvme_port} subnqn:{NQN}"),
        *cpus().last().unwrap(),
    );
    let perf = place.run(&format!("spdk_nvme_perf -r '{where_}' -q 32 -o 65536 -w randrw -M 50 -t 1 -c '[{cpu}]' --no-huge -s 512"));
    assert_mentions(&perf, &["Total"]);
    let far = json!({ "name": "far", "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": nvme_port.to_string(), "subnqn": NQN });
    let far = json!({ "subsystems": [{ "subsystem": "bdev", "config": [{ "method": "bdev_nvme_attach_controller", "params": far }] }] });
    fs::write(place.path("far.json"), far.to_string()).unwrap();
    let dd = format!(
        "spdk_dd -c far.json -m '[{cpu}]' -r dd.rpc --disable-cpumask-locks -u --no-huge -s 512 --bs 65536 --count 64"
    );
    place.run(&format!(
        "head -c 4M /dev/urandom >data; {dd} --if data --ob farn1"
    ));
    let first_uuid = uuid(&place);
    target.stop();

    let mut target = start(&place, "-c saved.json");
    assert_eq!(uuid(&place), first_uuid);
    let url = format!("iscsi://127.0.0.1:{iscsi_port}/iqn.2016-06.io.spdk:disk/0");
    let output = place.run(&format!(
        "{dd} --ib farn1 --of copy; cmp data copy
         {RPC} bdev_get_bdevs -b scratch
         {RPC} nvmf_delete_subsystem {NQN}
         {RPC} iscsi_create_portal_group 1 127.0.0.1:{iscsi_port}
         {RPC} iscsi_create_initiator_group 2 ANY 127.0.0.1/32
         {RPC} iscsi_create_target_node disk alias disk:0 1:2 64 -d
         iscsi-inq {url}; iscsi-readcapacity16 {url}
         iscsi-test-cu --dataloss --fail --silent --test SCSI.Read10.Simple,SCSI.Write10.Simple,SCSI.Read16.BeyondEol {url}"
    ));
    assert_mentions(&output, &["rmi device", "Total size:33554432"]);
    target.stop();

    let mut target = start(&place, "");
    place.run(&format!("{RPC} load_config <saved.json"));
    assert_eq!(uuid(&place), first_uuid);
    target.stop();
}

#[test]
#[ignore = "needs the outside target and the guest; scripts/test runs it"]
fn needs_guest_for_the_kernels_initiator_with_ext4_and_fio() {
    let place = ServeSandbox::with_limit(Duration::from_secs(600));
    fs::write(
        place.path("target.json"),
        nvme_tcp_config(&create("/run/disk.img"), 4420),
    )
    .unwrap();
    let job = "--name=verify --directory=/run/mnt --size=4M --numjobs=2 --rw=randwrite --bsrange=4k-64k \
        --direct=1 --ioengine=libaio --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0";
    let inside = format!(
        "mkfifo /run/ready; \"$1\" -c target.json -r /run/rpc -m 0x2 -u --nap >/run/ready & read -r _ </run/ready
         modprobe -a nvme-tcp crc32c_generic ext4
         nvme connect -t tcp -a 127.0.0.1 -s 4420 -n {NQN} -q nqn.2016-06.io.spdk:guest
         until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
         mkfs.ext4 -q /dev/nvme0n1; mkdir /run/mnt; mount /dev/nvme0n1 /run/mnt
         fio {job} --fsync=64
         umount /run/mnt; nvme disconnect -n {NQN}; kill $!; wait $!
         e2fsck -fn /run/disk.img; debugfs -R ls /run/disk.img"
    );
    fs::write(place.path("inside"), inside).unwrap();
    let guest = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/guest");
    let output = place.run(&format!("'{guest}' sh -e inside \"$RMI_OUTSIDE_TARGET\""));
    assert_mentions(&output, &["err= 0", "READ:", "verify.1.0"]);
}
