//! Who may use a volume.
//!
//! A host's NQN is only a name. So on loopback the kernel says whose a connection is, and anywhere
//! else the host proves that it knows a secret. The rule is checked on SPDK's own methods, so it also
//! holds for a saved configuration and for `rpc.py`.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rmi::nbd::{LocalUsers, User};
use rmi::spdk::{self, SpdkBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::export::{Address, Host, Subsystem, call};

const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
const OPT_OUT: &str = "on a closed network, `gateway serve --allow-unauthenticated` does without";

/// The exceptions that the operator makes.
#[derive(clap::Args, Debug)]
pub struct Admission {
    /// On loopback, admit this user as well as the gateway's own and root; may be repeated
    #[arg(long, value_name = "USER")]
    pub allow_user: Vec<User>,
    /// Admit a host that has no secret by its NQN alone, from any address and as any user
    #[arg(long, conflicts_with = "allow_user")]
    pub allow_unauthenticated: bool,
}

/// What a call would do to the subsystem that it names.
type Change = fn(&mut Subsystem, &Value) -> serde_json::Result<()>;

const CHANGES: [(&str, Change); 4] = [
    ("nvmf_subsystem_add_listener", |subsystem, params| {
        let address = Address::deserialize(&params["listen_address"])?;
        subsystem.listen_addresses.push(address);
        Ok(())
    }),
    ("nvmf_subsystem_add_host", set_host),
    ("nvmf_subsystem_set_keys", set_host),
    ("nvmf_subsystem_allow_any_host", |subsystem, params| {
        subsystem.allow_any_host = bool::deserialize(&params["allow_any_host"])?;
        Ok(())
    }),
];

fn set_host(subsystem: &mut Subsystem, params: &Value) -> serde_json::Result<()> {
    let host = Host {
        nqn: Deserialize::deserialize(&params["host"])?,
        dhchap_key: Deserialize::deserialize(&params["dhchap_key"])?,
    };
    subsystem.hosts.retain(|it| it.nqn != host.nqn);
    subsystem.hosts.push(host);
    Ok(())
}

impl Admission {
    /// Has `builder` refuse every call that would let a stranger in.
    pub(crate) fn guard(&self, mut builder: SpdkBuilder) -> Result<SpdkBuilder> {
        if self.allow_unauthenticated {
            return Ok(builder);
        }
        let users = Arc::new(LocalUsers::new(&self.allow_user)?);
        for (method, change) in CHANGES {
            let users = Arc::clone(&users);
            builder = builder.rpc_guard(method, move |params| {
                check_call(params, change, &users).map_err(|error| format!("{error:#}").into())
            });
        }
        Ok(builder
            .rpc_guard("nvmf_subsystem_add_listener", |it| Ok(limit_discovery(it)?))
            .rpc_guard("nvmf_subsystem_remove_listener", |it| {
                Ok(close_unused_discovery(it)?)
            }))
    }

    /// Refuses a volume that could not be exported, before its image is touched.
    pub(crate) fn check_new(&self, addresses: &[Address], hosts: &[Host]) -> Result<()> {
        match exposure(addresses, hosts) {
            Some(exposure) if !self.allow_unauthenticated => bail!(
                "{exposure}; make a secret with `nvme gen-dhchap-key`, and name its file with \
                 `--secret-file`; {OPT_OUT}"
            ),
            _ => Ok(()),
        }
    }
}

fn check_call(params: &Value, change: Change, users: &Arc<LocalUsers>) -> Result<()> {
    let nqn = params["nqn"].as_str().unwrap_or_default();
    let mut subsystem = Subsystem::find(nqn, params["tgt_name"].as_str())?
        .with_context(|| format!("there is no subsystem `{nqn}`"))?;
    change(&mut subsystem, params).context("invalid parameters")?;
    if nqn != DISCOVERY {
        check_hosts(&subsystem, nqn)?;
    }
    // A connection to a discovery listener can stay open, and later ask for a volume on that port.
    if subsystem.listen_addresses.iter().any(Address::is_tcp) {
        let users = Arc::clone(users);
        spdk::filter_nvme_tcp(move |local, peer| admits(&users, local, peer))?;
    }
    Ok(())
}

fn check_hosts(subsystem: &Subsystem, nqn: &str) -> Result<()> {
    let addresses = &subsystem.listen_addresses;
    if let Some(exposure) = exposure(addresses, &subsystem.hosts) {
        bail!(
            "{exposure} and use {nqn}; add the volume again with `gateway add --secret-file`, if \
             need be to a gateway that was started without `--config`, and save the configuration \
             again; {OPT_OUT}"
        );
    }
    if let Some(address) = beyond_loopback(addresses) {
        ensure!(
            !subsystem.allow_any_host,
            "anyone who reaches {address} could use {nqn}; list its hosts, with secrets; {OPT_OUT}"
        );
    }
    Ok(())
}

/// SPDK's discovery service answers on every listener, and lists a host's volumes to anyone who
/// knows its NQN. This keeps it closed until the operator gives it a listener of its own.
fn limit_discovery(listener: &Value) -> Result<()> {
    let target = listener["tgt_name"].as_str();
    if Subsystem::find(DISCOVERY, target)?.is_some_and(|it| it.listen_addresses.is_empty()) {
        set_discovery_open(target, listener["nqn"] == DISCOVERY)?;
    }
    Ok(())
}

/// Closes the discovery service again if `listener`, which is being removed, is its last.
fn close_unused_discovery(listener: &Value) -> Result<()> {
    let target = listener["tgt_name"].as_str();
    if listener["nqn"] == DISCOVERY
        && let Ok(removed) = Address::deserialize(&listener["listen_address"])
        && let Some(discovery) = Subsystem::find(DISCOVERY, target)?
        && matches!(&discovery.listen_addresses[..], [last] if last.is_same_as(&removed))
    {
        set_discovery_open(target, false)?;
    }
    Ok(())
}

fn set_discovery_open(target: Option<&str>, is_open: bool) -> Result<()> {
    let mut params = json!({ "nqn": DISCOVERY, "allow_any_host": is_open });
    if let Some(target) = target {
        params["tgt_name"] = json!(target);
    }
    call("nvmf_subsystem_allow_any_host", params)?;
    Ok(())
}

/// Says how a stranger could get in, if one could.
fn exposure(addresses: &[Address], hosts: &[Host]) -> Option<String> {
    let address = beyond_loopback(addresses)?;
    let host = &hosts.iter().find(|it| it.dhchap_key.is_none())?.nqn;
    Some(format!(
        "the host {host} has no secret, so anyone who reaches {address} could take its name"
    ))
}

/// An address whose users the kernel cannot name. Over RDMA that is any.
fn beyond_loopback(addresses: &[Address]) -> Option<&Address> {
    let is_local = |it: &Address| it.is_tcp() && it.traddr.parse().is_ok_and(is_loopback);
    addresses.iter().find(|it| !is_local(it))
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

fn admits(users: &LocalUsers, local: SocketAddr, peer: SocketAddr) -> bool {
    let refused = |error: &_| tracing::warn!("refused a connection from {peer}: {error}");
    !is_loopback(local.ip()) || users.check(local, peer).inspect_err(refused).is_ok()
}
