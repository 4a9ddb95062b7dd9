//! What SPDK's tests share.

use std::sync::Arc;

use rmi::block::{BlockDevice, DeviceId, FaultyDevice, MemoryDevice, Result, WriteOptions};
use rmi::io::IoBuf;
use rmi::spdk::{self, Spdk, SpdkBuilder};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::*;

pub fn spdk_builder() -> SpdkBuilder {
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr);
    drop(log.try_init());
    Spdk::builder()
        .runtime(builder(2))
        .pci(false)
        .huge_pages(false)
}

/// Runs `test` on reactor 0 of a new process, checks the shutdown, and returns the log.
pub fn run_with_spdk(
    builder: fn(SpdkBuilder) -> SpdkBuilder,
    test: impl FnOnce() + Send,
) -> String {
    rmi_testkit::alone(|| {
        let spdk = builder(spdk_builder()).start().unwrap();
        let outcome = spdk.handle().scope(|s| s.spawn_on(0, test).join());
        if outcome.is_err() {
            std::process::exit(1);
        }
        spdk.shutdown(LONG).unwrap();
    })
}

pub fn run_spdk(test: impl FnOnce() + Send) -> String {
    run_with_spdk(|builder| builder, test)
}

pub fn config_file(subsystems: Value) -> NamedTempFile {
    let file = NamedTempFile::with_suffix("-target.json").unwrap();
    std::fs::write(&file, json!({ "subsystems": subsystems }).to_string()).unwrap();
    file
}

#[track_caller]
pub fn rpc(method: &str, params: Value) -> Value {
    spdk::rpc::call(method, &params).unwrap()
}

pub fn get(method: &str) -> Value {
    rpc(method, Value::Null)
}

pub fn malloc(name: &str, mebibytes: u64) {
    rpc(
        "bdev_malloc_create",
        json!({ "name": name, "num_blocks": mebibytes << 11, "block_size": 512 }),
    );
}

pub fn faulty(name: &str) -> Arc<FaultyDevice<MemoryDevice>> {
    let memory = MemoryDevice::new(32 << 20, 512).unwrap();
    Arc::new(FaultyDevice::new(
        memory.with_id(DeviceId::from_name(name)),
        1,
    ))
}

pub fn read(device: &impl BlockDevice, offset: u64) -> Result<u8> {
    let mut block = IoBuf::new(4096);
    device.read(offset, block.bufs_mut()).map(|()| block[0])
}

pub fn write(device: &impl BlockDevice, offset: u64, byte: u8) -> Result<()> {
    device.write(
        offset,
        IoBuf::from(&[byte; 4096][..]).bufs(),
        WriteOptions::new(),
    )
}

pub const NQN: &str = "nqn.2016-06.io.spdk:test";

/// Exports `bdev` over NVMe/TCP on loopback, and returns the address without the NQN.
pub fn export_over_tcp(bdev: &str) -> Value {
    export_with_limit(bdev, 0)
}

/// The same, where a discard or a write of zeroes may have `most_kib`, or any size if that is 0.
pub fn export_with_limit(bdev: &str, most_kib: u64) -> Value {
    let port = rmi_testkit::process::free_port();
    let address = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port.to_string() });
    rpc("nvmf_create_transport", json!({ "trtype": "TCP" }));
    rpc(
        "nvmf_create_subsystem",
        json!({
            "nqn": NQN, "allow_any_host": true, "serial_number": "S1",
            "max_discard_size_kib": most_kib, "max_write_zeroes_size_kib": most_kib,
        }),
    );
    rpc(
        "nvmf_subsystem_add_ns",
        json!({ "nqn": NQN, "namespace": { "bdev_name": bdev } }),
    );
    for nqn in [NQN, "nqn.2014-08.org.nvmexpress.discovery"] {
        rpc(
            "nvmf_subsystem_add_listener",
            json!({ "nqn": nqn, "listen_address": address }),
        );
    }
    address
}

pub fn is_at_least_26_05() -> bool {
    (spdk::sys::SPDK_VERSION_MAJOR, spdk::sys::SPDK_VERSION_MINOR) >= (26, 5)
}
