//! A Ceph cluster and gateway processes. This process is their host, through SPDK's NVMe bdev.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use rmi::spdk::{Bdev, rpc};
use rmi_testkit::process::{Sandbox, Served, free_port};
use serde_json::{Value, json};

use crate::rig::spdk;

pub const HOST: &str = "nqn.2016-06.io.spdk:host";
pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts");
pub const RPC: &str = "spdk-rpc -s \"$SOCKETS/0\"";
pub const RBD: &str = "rbd -c ceph/ceph.conf";

/// Has the images `rbd/a`, `rbd/c` and, on the second OSD, `other/b`.
pub struct Cluster(Served, pub u16);

impl Cluster {
    pub fn start(place: &Sandbox) -> Self {
        let port = free_port();
        let cluster = Self(
            place.serve_as("ceph.log", &format!("exec '{SCRIPTS}/ceph' ceph {port}")),
            port,
        );
        place.run("for image in rbd/a other/b rbd/c; do rbd -c ceph/ceph.conf create --size 17M $image; done");
        cluster
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // This closes its input.
        drop(self.0.child.wait());
    }
}

pub struct Gateway<'a> {
    place: &'a Sandbox,
    id: u16,
    address: SocketAddr,
    pub process: Served,
}

/// The command that runs a gateway. `own` are its own options, and `target` those of `rmi target`.
pub fn serve(id: u16, address: SocketAddr, own: &str, target: &str) -> String {
    format!(
        "exec \"$RMI\" serve -r \"$SOCKETS/{id}\" --ceph-conf ceph/ceph.conf --ceph-user gateway \
         --listen {address} --id {id} {own} -- -u --no-huge --nap --log-level debug {target}"
    )
}

pub fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

impl<'a> Gateway<'a> {
    pub fn start(
        place: &'a Sandbox,
        id: u16,
        address: SocketAddr,
        own: &str,
        target: &str,
    ) -> Self {
        Self {
            place,
            id,
            address,
            process: place.serve_as(&format!("log{id}"), &serve(id, address, own, target)),
        }
    }

    /// The output of `gateway`, or its error.
    pub fn command(&self, arguments: &str) -> Result<String, String> {
        let output = self
            .place
            .try_run(&format!("\"$RMI\" -r \"$SOCKETS/{}\" {arguments}", self.id));
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        if output.status.success() {
            Ok(stdout)
        } else {
            Err(stderr)
        }
    }

    pub fn add(&self, image: &str, options: &str) -> Result<String, String> {
        let name = image.split_once('/').unwrap().1;
        self.command(&format!(
            "add {name} --image {image} --host {HOST} {options}"
        ))
    }

    pub fn connect(&self, volume: &str, host: &str) -> Result<Connection, rmi::spdk::Error> {
        self.connect_with(volume, host, None)
    }

    /// `secret` is the name of a key in this process's keyring.
    pub fn connect_with(
        &self,
        volume: &str,
        host: &str,
        secret: Option<&str>,
    ) -> Result<Connection, rmi::spdk::Error> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let name = format!("host{}-", COUNT.fetch_add(1, SeqCst));
        let mut params = json!({
            "name": name, "trtype": "TCP", "adrfam": "IPv4",
            "traddr": self.address.ip(), "trsvcid": self.address.port().to_string(),
            "subnqn": format!("nqn.2016-06.io.spdk:{volume}"), "hostnqn": host,
        });
        if let Some(secret) = secret {
            params["dhchap_key"] = json!(secret);
        }
        spdk();
        let [bdev]: [String; 1] = rpc::call("bdev_nvme_attach_controller", &params)?;
        Ok(Connection(Bdev::open(&bdev).unwrap(), name))
    }
}

pub struct Connection(pub Bdev, String);

impl Drop for Connection {
    fn drop(&mut self) {
        drop(rpc::call::<Value>(
            "bdev_nvme_detach_controller",
            &json!({ "name": self.1 }),
        ));
    }
}
