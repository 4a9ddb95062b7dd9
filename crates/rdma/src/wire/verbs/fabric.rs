//! The ports of one node.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use super::VerbsWire;
use super::binder::Binder;
use super::device::{Adapter, Device, FULL_MEMBER};
use super::exposing::Stock;
use super::gid::{self, Gid};
use crate::types::{
    Access, Error, MOST_PORTS, NodeBuilder, Port, ReceiveSlots, Result, Transport, lock,
};
use crate::wire::{Endpoint, Fabric, NoVerbs, Window, Wire};

const NO_ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::UNSPECIFIED);

pub(super) struct OpenPort {
    pub(super) settings: Port,
    pub(super) adapter: Arc<Adapter>,
    logged: Mutex<Vec<Gid>>,
}

pub(super) struct Ports {
    /// By reactor.
    pub(super) stocks: Vec<Mutex<Stock>>,
    pub(super) all: Vec<OpenPort>,
    /// Whether the user chose them, in which case path `i` has port `i`.
    are_named: bool,
    pub(super) receive_slots: ReceiveSlots,
}

impl OpenPort {
    /// The index and the value of the partition key. A full membership is preferred.
    pub(super) fn partition(&self) -> Result<(u16, u16)> {
        let Port {
            device,
            number,
            partition_key,
            ..
        } = &self.settings;
        let table = || (0..).zip(self.adapter.device.partition_keys(*number));
        let found = match partition_key {
            None => table().next(),
            Some(wanted) => [wanted | FULL_MEMBER, wanted & !FULL_MEMBER]
                .into_iter()
                .find_map(|wanted| {
                    table().find(|&(_, key)| key == wanted && key & !FULL_MEMBER != 0)
                }),
        };
        found.ok_or_else(|| {
            let wanted = partition_key.map_or(String::new(), |key| format!(" {key:#06x}"));
            let present = Vec::from_iter(
                table()
                    .map(|(_, key)| key)
                    .filter(|key| key & !FULL_MEMBER != 0),
            );
            Error::unavailable(format!(
                "port {number} of {device} has no partition key{wanted}; it has {present:04x?}"
            ))
        })
    }

    /// The port's part of a new queue pair's endpoint, and its GID.
    fn locate(&self, index: usize, local: IpAddr) -> Result<(Endpoint, Gid)> {
        let Port {
            device,
            number,
            service_level,
            ..
        } = &self.settings;
        let state = (!self.adapter.device.is_gone()).then(|| self.adapter.device.port(*number));
        let Some(state) = state.and_then(Result::ok).filter(|it| it.is_active) else {
            return Err(Error::down(format!(
                "port {number} of {device} is not active"
            )));
        };
        let gid = choose_gid(&self.settings, &state.gids, local)?;
        let endpoint = Endpoint {
            port: index as u8,
            lid: state.lid,
            is_global: state.is_global,
            gid: gid.bytes,
            gid_index: gid.index,
            mtu: state.mtu,
            service_level: *service_level,
            ..Endpoint::default()
        };
        Ok((endpoint, gid))
    }

    /// Without one, exposures are registered one by one.
    pub(super) fn binder(&self) -> Option<Binder> {
        let make = || Binder::new(self, self.locate(0, NO_ADDRESS)?.0);
        let made = self.adapter.device.has_windows().then(make)?;
        made.inspect_err(|why| tracing::debug!("using no memory windows: {why}"))
            .ok()
    }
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
    reactors: usize,
) -> Result<Box<dyn Fabric>, NoVerbs> {
    let are_named = !settings.ports.is_empty();
    let open_named = |port: &Port| {
        let device = Device::open(&port.device)?;
        let state = device.port(port.number)?;
        if port.gid_index.is_some() {
            choose_gid(port, &state.gids, NO_ADDRESS)?;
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
        let port = OpenPort {
            adapter: Adapter::of(&device)?,
            settings,
            logged: Mutex::default(),
        };
        port.settings
            .partition_key
            .map(|_| port.partition())
            .transpose()?;
        Ok(port)
    };
    let all = ports
        .into_iter()
        .map(attach)
        .collect::<Result<Vec<_>>>()
        .map_err(NoVerbs::Failed)?;
    let stock = |_| Mutex::new(Stock::new(all.iter().map(OpenPort::binder).collect()));
    let stocks = (0..reactors).map(stock).collect();
    Ok(Box::new(Arc::new(Ports {
        stocks,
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
            settings: Port { device, number, .. },
            logged,
            ..
        } = &self.all[index];
        let (state, gid) = self.all[index].locate(index, local)?;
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
        Ok(state)
    }
}

impl Fabric for Arc<Ports> {
    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn new_wire(&self, doorbell: Option<BorrowedFd<'_>>) -> Result<Box<dyn Wire>> {
        Ok(Box::new(VerbsWire::new(self, doorbell)?))
    }

    unsafe fn expose(&self, bytes: *mut [u8], access: Access) -> Result<Option<Box<dyn Window>>> {
        // SAFETY: passed on from the caller.
        unsafe { Ports::expose(self, bytes, access) }.map(Some)
    }
}
