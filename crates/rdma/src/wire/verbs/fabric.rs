//! The ports of one node, and memory exposed on them.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::VerbsWire;
use super::device::{Adapter, Device, Registration};
use super::gid::{self, Gid};
use super::sys::ibv_access_flags;
use crate::builder::MOST_PORTS;
use crate::control::lock;
use crate::memory::Keys;
use crate::wire::{Endpoint, Fabric, NoVerbs, Window, Wire};
use crate::{Access, Error, NodeBuilder, Port, Result, Transport};

pub(super) struct OpenPort {
    pub(super) settings: Port,
    pub(super) adapter: Arc<Adapter>,
    logged: Mutex<Vec<Gid>>,
}

pub(super) struct Ports {
    pub(super) all: Vec<OpenPort>,
    /// Whether the user chose them, in which case path `i` has port `i`.
    are_named: bool,
    pub(super) receive_slots: usize,
}

fn has_address(device: &Device, port: &Port, ip: IpAddr) -> bool {
    device
        .port(port.number)
        .is_ok_and(|state| state.gids.iter().any(|gid| gid.ip() == ip))
}

/// The active ports that have the addresses listened on, or else all that are active.
fn discover(listening: &[SocketAddr]) -> Result<Vec<(Arc<Device>, Port)>, NoVerbs> {
    let (mut active, mut why) = (Vec::new(), "this machine has no RDMA device".to_owned());
    for name in Device::names() {
        match Device::open(&name) {
            Ok(device) if device.limits.max_srq == 0 => {
                why = format!("{name} has no shared receive queues")
            }
            Ok(device) => {
                why = "no RDMA port is active".to_owned();
                let numbers = (1..=device.limits.phys_port_cnt)
                    .filter(|&it| device.port(it).is_ok_and(|state| state.is_active));
                active.extend(
                    numbers.map(|number| (Arc::clone(&device), Port::new(&name).number(number))),
                );
            }
            Err(error) => why = error.to_string(),
        }
    }
    let serves = |(device, port): &(Arc<Device>, Port), address: &SocketAddr| {
        has_address(device, port, address.ip().to_canonical())
    };
    if !listening.is_empty()
        && listening
            .iter()
            .all(|address| active.iter().any(|port| serves(port, address)))
    {
        active.retain(|port| listening.iter().any(|address| serves(port, address)));
    }
    active.truncate(MOST_PORTS);
    if active.is_empty() {
        Err(NoVerbs::Absent(why))
    } else {
        Ok(active)
    }
}

pub(in crate::wire) fn open(
    settings: &NodeBuilder,
    listening: &[SocketAddr],
) -> Result<Box<dyn Fabric>, NoVerbs> {
    let are_named = !settings.ports.is_empty();
    let open_named = |port: &Port| {
        let device = Device::open(&port.device)?;
        let state = device.port(port.number)?;
        if port.gid_index.is_some() {
            choose_gid(port, &state.gids, IpAddr::from([0; 4]))?;
        }
        Ok((device, port.clone()))
    };
    let ports = match are_named {
        true => settings
            .ports
            .iter()
            .map(open_named)
            .collect::<Result<_>>()
            .map_err(NoVerbs::Failed)?,
        false => discover(listening)?,
    };
    let attach = |(device, settings)| {
        Ok(OpenPort {
            adapter: Adapter::of(&device)?,
            settings,
            logged: Mutex::default(),
        })
    };
    let all = ports
        .into_iter()
        .map(attach)
        .collect::<Result<_>>()
        .map_err(NoVerbs::Failed)?;
    Ok(Box::new(Arc::new(Ports {
        all,
        are_named,
        receive_slots: settings.receive_slots,
    })))
}

fn choose_gid(port: &Port, table: &[Gid], local: IpAddr) -> Result<Gid> {
    let chosen = match port.gid_index {
        Some(index) => table.iter().copied().find(|gid| gid.index == index),
        None => gid::choose(table, local),
    };
    chosen.ok_or_else(|| {
        let wanted = port
            .gid_index
            .map_or(String::new(), |index| format!(" {index}"));
        let present = Vec::from_iter(table.iter().map(|gid| (gid.index, gid.ip())));
        Error::unavailable(format!(
            "port {} of {} has no GID{wanted}; it has {present:?}",
            port.number, port.device
        ))
    })
}

impl Ports {
    /// The port and the GID of a new link. The rest of the endpoint is left to its queue pair.
    pub(super) fn locate(&self, path: u8, local: IpAddr) -> Result<Endpoint> {
        let has_local = |port: &OpenPort| has_address(&port.adapter.device, &port.settings, local);
        let by_address =
            (!self.are_named && self.all.len() > 1).then(|| self.all.iter().position(has_local));
        let index = by_address
            .flatten()
            .unwrap_or(usize::from(path) % self.all.len());
        let OpenPort {
            settings,
            adapter,
            logged,
        } = &self.all[index];
        let (state, Port { device, number, .. }) =
            (adapter.device.port(settings.number)?, settings);
        if !state.is_active {
            return Err(Error::down(format!(
                "port {number} of {device} is not active"
            )));
        }
        let gid = choose_gid(settings, &state.gids, local)?;
        let mut logged = lock(logged);
        if !logged.contains(&gid) {
            logged.push(gid);
            let kind = if gid.is_v2 {
                "RoCE v2"
            } else if state.lid == 0 {
                "RoCE v1"
            } else {
                "InfiniBand"
            };
            tracing::info!(
                "using GID {} ({}, {kind}) on port {number} of {device}, whose MTU is {}",
                gid.index,
                gid.ip(),
                state.mtu
            );
        }
        Ok(Endpoint {
            port: index as u8,
            lid: state.lid,
            is_global: state.is_global,
            gid: gid.bytes,
            gid_index: gid.index,
            mtu: state.mtu,
            ..Endpoint::default()
        })
    }
}

struct Exposed {
    /// By port. They are dropped before their devices.
    regions: SmallVec<[Registration; 2]>,
    _ports: Arc<Ports>,
}

impl Window for Exposed {
    fn keys(&self) -> Keys {
        self.regions.iter().map(|region| region.keys().1).collect()
    }
}

impl Fabric for Arc<Ports> {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn new_wire(&self, doorbell: Option<BorrowedFd<'_>>) -> Result<Box<dyn Wire>> {
        Ok(Box::new(VerbsWire::new(self, doorbell)?))
    }

    /// Each exposure is a memory region, since only deregistering is sure to wait for an access
    /// that has begun.
    unsafe fn expose(
        &self,
        bytes: *mut [u8],
        address: u64,
        access: Access,
    ) -> Result<Box<dyn Window>> {
        let read = ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        let write =
            ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let rights = match access {
            Access::Read => read,
            Access::Write => write,
            Access::ReadWrite => read | write,
        };
        // SAFETY: passed on from the caller, and the window holds the devices.
        let register =
            |port: &OpenPort| unsafe { port.adapter.device.register(bytes, address, rights) };
        let regions = self
            .all
            .iter()
            .map(register)
            .collect::<Result<_, _>>()
            .map_err(Error::unavailable)?;
        Ok(Box::new(Exposed {
            regions,
            _ports: Arc::clone(self),
        }))
    }
}
