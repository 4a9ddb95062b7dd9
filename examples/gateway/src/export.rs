//! An NVMe-oF subsystem for each volume, made through SPDK's own RPC methods.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use rmi::block::DeviceId;
use rmi::spdk::rpc;
use serde::Deserialize;
use serde_json::{Value, json};

/// Two gateways of one volume must give their controllers different ids.
const CONTROLLERS_EACH: u16 = 2000;

/// Where hosts reach this gateway.
#[derive(clap::Args, Debug)]
pub struct Portal {
    /// Listen for hosts here; may be repeated
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:4420")]
    pub listen: Vec<SocketAddr>,
    /// The NVMe-oF transport
    #[arg(long, default_value = "tcp", value_parser = ["tcp", "rdma"])]
    pub transport: String,
    /// From 0 to 31, and different for each gateway that serves the same volumes
    #[arg(long, default_value = "0", value_parser = clap::value_parser!(u16).range(..32))]
    pub id: u16,
}

pub fn call(method: &str, params: Value) -> Result<Value> {
    Ok(rpc::call(method, &params)?)
}

pub fn nqn_of(volume: &str) -> String {
    format!("nqn.2016-06.io.spdk:{volume}")
}

impl Portal {
    /// Exports the bdev `volume` to `hosts` alone. After an error nothing is left of that.
    pub(crate) fn export(&self, volume: &str, id: DeviceId, hosts: &[String]) -> Result<()> {
        let (nqn, trtype) = (nqn_of(volume), self.transport.to_uppercase());
        let transports = call("nvmf_get_transports", Value::Null)?;
        if !transports
            .as_array()
            .into_iter()
            .flatten()
            .any(|it| it["trtype"] == trtype)
        {
            call("nvmf_create_transport", json!({ "trtype": trtype }))?;
        }
        let subsystem = json!({
            "nqn": nqn,
            "allow_any_host": false,
            "model_number": "rmi gateway",
            "serial_number": hex::encode(&id.to_bytes()[..10]),
            "min_cntlid": self.id * CONTROLLERS_EACH + 1,
            "max_cntlid": (self.id + 1) * CONTROLLERS_EACH,
        });
        call("nvmf_create_subsystem", subsystem)?;
        let open = || {
            call(
                "nvmf_subsystem_add_ns",
                json!({ "nqn": nqn, "namespace": { "bdev_name": volume } }),
            )?;
            for host in hosts {
                call(
                    "nvmf_subsystem_add_host",
                    json!({ "nqn": nqn, "host": host }),
                )?;
            }
            for address in &self.listen {
                let address = json!({
                    "trtype": trtype,
                    "adrfam": if address.is_ipv4() { "IPv4" } else { "IPv6" },
                    "traddr": address.ip(),
                    "trsvcid": address.port().to_string(),
                });
                call(
                    "nvmf_subsystem_add_listener",
                    json!({ "nqn": nqn, "listen_address": address }),
                )?;
            }
            Ok(())
        };
        open().inspect_err(|_| drop(withdraw(volume)))
    }
}

pub fn check_hosts(hosts: &[String]) -> Result<()> {
    ensure!(
        !hosts.is_empty(),
        "no host is listed; a host's NQN is in its /etc/nvme/hostnqn"
    );
    for (index, host) in hosts.iter().enumerate() {
        ensure!(!hosts[..index].contains(host), "{host:?} is listed twice");
        ensure!(
            host.starts_with("nqn."),
            "{host:?} is not an NQN; a host's is in its /etc/nvme/hostnqn"
        );
    }
    Ok(())
}

/// The hosts that may use `volume`, if it is exported.
pub fn hosts_of(volume: &str) -> Result<Option<Vec<String>>> {
    #[derive(Deserialize)]
    struct Named {
        nqn: String,
        #[serde(default)]
        hosts: Vec<Named>,
    }
    let subsystems: Vec<Named> = rpc::call("nvmf_get_subsystems", &())?;
    let subsystem = subsystems.into_iter().find(|it| it.nqn == nqn_of(volume));
    Ok(subsystem.map(|it| it.hosts.into_iter().map(|host| host.nqn).collect()))
}

/// Disconnects the hosts of `volume`, once their requests have ended.
pub fn withdraw(volume: &str) -> Result<()> {
    if hosts_of(volume)?.is_some() {
        call("nvmf_delete_subsystem", json!({ "nqn": nqn_of(volume) }))?;
    }
    Ok(())
}
