//! An NVMe-oF subsystem for each volume, made through SPDK's own RPC methods.

use std::fmt;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use rmi::block::DeviceId;
use rmi::spdk::SpdkBuilder;
use rmi::spdk::rpc::{self, MethodResult};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Two gateways of one volume must give their controllers different ids.
const CONTROLLERS_EACH: u16 = 2000;

const QUICK_GROUPS: [&str; 2] = ["null", "ffdhe2048"];

/// Where hosts reach this gateway.
#[derive(clap::Args, Debug)]
pub struct Portal {
    /// Listen for hosts here; may be repeated. Beyond loopback, each host needs a secret
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:4420", value_parser = exact_address)]
    pub listen: Vec<SocketAddr>,
    /// The NVMe-oF transport. With rdma, each host needs a secret
    #[arg(long, default_value = "tcp", value_parser = ["tcp", "rdma"])]
    pub transport: String,
    /// From 0 to 31, and different for each gateway that serves the same volumes
    #[arg(long, default_value = "0", value_parser = clap::value_parser!(u16).range(..32))]
    pub id: u16,
}

/// SPDK listens on a wildcard, but then refuses every host, whose address for it is another.
fn exact_address(text: &str) -> Result<SocketAddr> {
    let address: SocketAddr = text.parse()?;
    ensure!(
        !address.ip().is_unspecified() && address.port() != 0,
        "SPDK admits no host on a wildcard; give each address and port that hosts connect to"
    );
    Ok(address)
}

/// The parts of SPDK's listing of a subsystem that say who may use it.
#[derive(Deserialize)]
pub struct Subsystem {
    nqn: String,
    pub listen_addresses: Vec<Address>,
    pub allow_any_host: bool,
    pub hosts: Vec<Host>,
}

#[derive(Deserialize)]
pub struct Host {
    pub nqn: String,
    /// The name of its secret in SPDK's keyring.
    pub dhchap_key: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Address {
    trtype: String,
    adrfam: Option<String>,
    pub traddr: String,
    #[serde(default)]
    trsvcid: String,
}

impl Subsystem {
    pub fn find(nqn: &str, target: Option<&str>) -> Result<Option<Self>> {
        let params = target.map(|name| json!({ "tgt_name": name }));
        let subsystems: Vec<Self> = rpc::call("nvmf_get_subsystems", &params)?;
        Ok(subsystems.into_iter().find(|it| it.nqn == nqn))
    }
}

impl Address {
    /// Compares as SPDK does.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.trtype.eq_ignore_ascii_case(&other.trtype)
            && self.traddr.eq_ignore_ascii_case(&other.traddr)
            && self.trsvcid.eq_ignore_ascii_case(&other.trsvcid)
    }

    pub fn is_tcp(&self) -> bool {
        self.trtype.eq_ignore_ascii_case("tcp")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {} ({})", self.traddr, self.trsvcid, self.trtype)
    }
}

/// Changes those of SPDK's defaults that do not suit a gateway, also in saved configurations.
pub fn set_defaults(builder: SpdkBuilder) -> SpdkBuilder {
    builder
        .rpc_guard("nvmf_create_transport", mask_locking_commands)
        .rpc_guard("nvmf_set_config", drop_slow_groups)
        .call_at_start(
            "nvmf_set_config",
            json!({ "dhchap_dhgroups": QUICK_GROUPS }),
        )
}

/// SPDK authenticates each queue on its reactor, with the largest Diffie-Hellman group that the host
/// knows. The larger ones would stall every volume there for over 100 ms at a time.
fn drop_slow_groups(params: &mut Value) -> MethodResult<()> {
    // This is how SPDK saves its default. A shorter list is the operator's choice.
    let all = [
        "null",
        "ffdhe2048",
        "ffdhe3072",
        "ffdhe4096",
        "ffdhe6144",
        "ffdhe8192",
    ];
    if params["dhchap_dhgroups"] == json!(all) {
        params["dhchap_dhgroups"] = json!(QUICK_GROUPS);
    }
    Ok(())
}

/// SPDK does reservations and compare-and-write within one process, so they would not hold against
/// a host of another gateway. It does not save these masks.
fn mask_locking_commands(params: &mut Value) -> MethodResult<()> {
    if let Some(params) = params.as_object_mut() {
        params.entry("masked_oncs").or_insert(json!(["reservs"]));
        params.entry("masked_fuses").or_insert(json!(["fcws"]));
    }
    Ok(())
}

pub fn call(method: &str, params: Value) -> Result<Value> {
    Ok(rpc::call(method, &params)?)
}

pub fn nqn_of(volume: &str) -> String {
    format!("nqn.2016-06.io.spdk:{volume}")
}

impl Portal {
    pub(crate) fn addresses(&self) -> Vec<Address> {
        let address = |it: &SocketAddr| Address {
            trtype: self.transport.to_uppercase(),
            adrfam: Some(if it.is_ipv4() { "IPv4" } else { "IPv6" }.to_owned()),
            traddr: it.ip().to_string(),
            trsvcid: it.port().to_string(),
        };
        self.listen.iter().map(address).collect()
    }

    /// Exports the bdev `volume` to `hosts` alone. After an error nothing is left of that.
    pub(crate) fn export(&self, volume: &str, id: DeviceId, hosts: &[Host]) -> Result<()> {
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
                let mut params = json!({ "nqn": nqn, "host": host.nqn });
                if let Some(key) = &host.dhchap_key {
                    params["dhchap_key"] = json!(key);
                }
                call("nvmf_subsystem_add_host", params)?;
            }
            for address in self.addresses() {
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
    let subsystem = Subsystem::find(&nqn_of(volume), None)?;
    Ok(subsystem.map(|it| it.hosts.into_iter().map(|host| host.nqn).collect()))
}

/// Disconnects the hosts of `volume`, once their requests have ended.
pub fn withdraw(volume: &str) -> Result<()> {
    if hosts_of(volume)?.is_some() {
        call("nvmf_delete_subsystem", json!({ "nqn": nqn_of(volume) }))?;
    }
    Ok(())
}
