//! What the gateway's tests share.

use std::time::Duration;

use rmi::block::{BlockDevice, WriteOptions};
use rmi::io::IoBuf;
use rmi::spdk::Spdk;
use rmi_testkit::process::Sandbox;

pub const KEY: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";
/// From `nvme gen-dhchap-key`: a plain one, and one with `--hmac 2`.
pub const SECRETS: [&str; 2] = [
    "DHHC-1:00:OOg7vn0pX5BEF0aoxEmhv+36/8ewR7gIQSuAAFZ+bOq8lWL7:",
    "DHHC-1:02:YcppMQSv7vvZO64uhShzwKYOpm3jrE8c7zwgl2Phn7T3o0LeYsZjGVtK5JpDu9qp2rzEiA==:",
];

/// A folder with the files `key` and `other-key`.
pub fn place(seconds: u64) -> Sandbox {
    let place = Sandbox::new(
        env!("CARGO_TARGET_TMPDIR"),
        env!("CARGO_BIN_EXE_gateway"),
        Duration::from_secs(seconds),
    );
    place.run(&format!(
        "umask 077; echo {KEY} >key; echo ff{KEY} >other-key"
    ));
    place
}

/// Starts SPDK in this process, if no test has. Calls to it work from the tests' OS threads.
pub fn spdk() -> &'static Spdk {
    static SPDK: std::sync::OnceLock<Spdk> = std::sync::OnceLock::new();
    SPDK.get_or_init(|| {
        let runtime = rmi::Runtime::builder().cores([cpus()[0]]);
        let spdk = Spdk::builder()
            .runtime(runtime)
            .pci(false)
            .huge_pages(false)
            .start()
            .unwrap();
        // Clusters and a guest crowd the CPUs, and a gateway drops a host that is silent for this long.
        let patient = serde_json::json!({ "keep_alive_timeout_ms": 300_000 });
        rmi::spdk::rpc::call::<bool>("bdev_nvme_set_options", &patient).unwrap();
        spdk
    })
}

pub fn cpus() -> &'static [usize] {
    static CPUS: std::sync::OnceLock<Vec<usize>> = std::sync::OnceLock::new();
    CPUS.get_or_init(|| rmi::Runtime::new().unwrap().handle().cores().to_vec())
}

pub fn read(device: &impl BlockDevice, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = IoBuf::new(len);
    device.read(offset, bytes.bufs_mut()).unwrap();
    bytes.to_vec()
}

pub fn write(device: &impl BlockDevice, offset: u64, bytes: &[u8]) {
    device
        .write(offset, IoBuf::from(bytes).bufs(), WriteOptions::new())
        .unwrap();
}
