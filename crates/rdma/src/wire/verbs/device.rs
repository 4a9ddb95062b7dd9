//! An adapter: its ports, and the memory that it knows.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};
use std::{fs, io, slice};

use rmi_io::raw::{Domain, Registrar};

use super::context::{Context, Registration};
use super::events::Events;
use super::gid::Gid;
use super::sys::{self, check, failed, ibv_access_flags};
use crate::types::{Error, Result, lock};
use crate::wire::Endpoint;

/// `IBV_QPF_GRH_REQUIRED`.
const GRH_REQUIRED: u8 = 1;
/// `IBV_DEVICE_MEM_WINDOW`.
const HAS_WINDOWS: u32 = 1 << 17;
/// The vendor ids that Soft-RoCE has had.
const SOFTWARE_VENDORS: [u32; 2] = [0, 0xff_ffff];
/// The bit of a partition key that makes a full member.
pub(super) const FULL_MEMBER: u16 = 0x8000;

pub(super) struct Device {
    pub(super) name: String,
    pub(super) limits: sys::ibv_device_attr,
    /// Its entry in sysfs, with that entry's inode.
    entry: (PathBuf, Option<u64>),
    /// `None` once it has failed for good, or has been removed.
    context: Mutex<Option<Arc<Context>>>,
}

pub(super) struct PortState {
    pub(super) is_active: bool,
    /// 0 on Ethernet.
    pub(super) lid: u16,
    pub(super) is_global: bool,
    pub(super) mtu: u16,
    pub(super) gids: Vec<Gid>,
}

impl PortState {
    /// Whether a link that was made with `endpoint` can still use it.
    pub(super) fn has_address_of(&self, endpoint: &Endpoint) -> bool {
        let is_it = |gid: &Gid| (gid.index, gid.bytes) == (endpoint.gid_index, endpoint.gid);
        self.lid == endpoint.lid && self.gids.iter().any(is_it)
    }
}

/// Calls `f` with the name of each InfiniBand or RoCE device. iWARP cannot connect this way.
fn with_devices<R>(f: impl FnOnce(Vec<(String, *mut sys::ibv_device)>) -> R) -> R {
    let mut count = 0;
    // SAFETY: the list has `count` devices with names that end, and is freed after `f`.
    unsafe {
        let list = sys::ibv_get_device_list(&mut count);
        if list.is_null() {
            return f(Vec::new());
        }
        let devices = slice::from_raw_parts(list, count as usize).iter().copied();
        let devices = devices.filter(|&device| (*device).transport_type == sys::IBV_TRANSPORT_IB);
        let name = |device| {
            CStr::from_ptr(sys::ibv_get_device_name(device))
                .to_string_lossy()
                .into_owned()
        };
        let result = f(devices.map(|device| (name(device), device)).collect());
        sys::ibv_free_device_list(list);
        result
    }
}

impl Device {
    pub(super) fn names() -> Vec<String> {
        let mut names =
            with_devices(|devices| Vec::from_iter(devices.into_iter().map(|(name, _)| name)));
        names.sort();
        names
    }

    pub(super) fn open(name: &str) -> Result<Arc<Self>> {
        let (context, entry) = with_devices(|devices| {
            let Some(&(_, device)) = devices.iter().find(|(other, _)| other == name) else {
                let names = Vec::from_iter(devices.iter().map(|(name, _)| name.as_str()));
                let names = if names.is_empty() {
                    "none".to_owned()
                } else {
                    names.join(", ")
                };
                return Err(Error::unavailable(format!(
                    "there is no RDMA device `{name}`; this machine has {names}"
                )));
            };
            // SAFETY: the device is listed, and its path ends.
            let (context, path) = unsafe {
                (
                    Context::open(device),
                    CStr::from_ptr((*device).dev_path.as_ptr()),
                )
            };
            let path = PathBuf::from(&*path.to_string_lossy());
            Ok((
                context.map_err(failed(&format!("open {name}")))?,
                (path.clone(), fs::metadata(&path).ok().map(|it| it.ino())),
            ))
        })?;
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open.
        let status = unsafe { sys::ibv_query_device(context.raw.as_ptr(), &mut limits) };
        check(status, "query the device")?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            limits,
            entry,
            context: Mutex::new(Some(context)),
        }))
    }

    pub(super) fn context(&self) -> Result<Arc<Context>> {
        lock(&self.context)
            .clone()
            .ok_or_else(|| Error::down(format!("{} has gone", self.name)))
    }

    /// Whether its removal has begun. A driver that waits for its users to close it sends no event.
    pub(super) fn is_being_removed(&self) -> bool {
        self.entry.1.is_some()
            && fs::metadata(&self.entry.0).map_or_else(
                |it| it.kind() == io::ErrorKind::NotFound,
                |it| Some(it.ino()) != self.entry.1,
            )
    }

    pub(super) fn has_windows(&self) -> bool {
        self.limits.device_cap_flags & HAS_WINDOWS != 0 && self.limits.max_mw > 0
    }

    pub(super) fn is_software(&self) -> bool {
        SOFTWARE_VENDORS.contains(&self.limits.vendor_id)
    }

    /// Whether it has failed for good, or has been removed.
    pub(super) fn is_gone(&self) -> bool {
        lock(&self.context).is_none()
    }

    pub(super) fn note_gone(&self) {
        let context = lock(&self.context).take();
        if context.is_some() {
            tracing::warn!(
                "the RDMA device {} has failed, or has been removed",
                self.name
            );
        }
    }

    /// The port's partition keys, in the order of its table.
    pub(super) fn partition_keys(&self, port: u8) -> impl Iterator<Item = u16> {
        let context = self.context().ok();
        (0..self.limits.max_pkeys).map_while(move |index| {
            let (context, mut key) = (context.as_ref()?, 0);
            // SAFETY: the context is open, and the call writes one key.
            let status =
                unsafe { sys::ibv_query_pkey(context.raw.as_ptr(), port, index.into(), &mut key) };
            (status == 0).then_some(u16::from_be(key))
        })
    }

    /// Asked anew for each link, since addresses come and go.
    pub(super) fn port(&self, number: u8) -> Result<PortState> {
        let (context, mut port) = (self.context()?, sys::ibv_port_attr::default());
        // SAFETY: the call fills the front of the struct, which is all that is read here.
        let status =
            unsafe { sys::ibv_query_port(context.raw.as_ptr(), number, (&raw mut port).cast()) };
        check(status, &format!("query port {number} of {}", self.name))?;
        // The call fails if there is no room for every port's entries, and most tables are short.
        let most = port.gid_tbl_len as usize * usize::from(self.limits.phys_port_cnt);
        let entries = self.gid_table(32).or_else(|_| self.gid_table(most))?;
        let gid = |entry: &sys::ibv_gid_entry| {
            Some(Gid {
                index: entry
                    .gid_index
                    .try_into()
                    .ok()
                    .filter(|_| entry.port_num == u32::from(number))?,
                // SAFETY: both forms of the union are 16 plain bytes.
                bytes: unsafe { entry.gid.raw },
                is_v2: entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2,
            })
        };
        let is_ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        Ok(PortState {
            is_active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            lid: if is_ethernet { 0 } else { port.lid },
            is_global: is_ethernet || port.flags & GRH_REQUIRED != 0,
            mtu: 128 << port.active_mtu,
            gids: entries.iter().filter_map(gid).collect(),
        })
    }

    /// The entries of all ports, without the gaps.
    fn gid_table(&self, room: usize) -> Result<Vec<sys::ibv_gid_entry>> {
        let (mut entries, size) = (
            vec![sys::ibv_gid_entry::default(); room],
            size_of::<sys::ibv_gid_entry>(),
        );
        let context = self.context()?;
        // SAFETY: the call is told how many entries there is room for, and their size.
        let count = unsafe {
            sys::_ibv_query_gid_table(context.raw.as_ptr(), entries.as_mut_ptr(), room, 0, size)
        };
        check(-count.min(0) as i32, "read the GID table")?;
        entries.truncate(count as usize);
        Ok(entries)
    }

    /// `None` if the device has gone, so that the node can go on with its others.
    ///
    /// # Safety
    /// As for [`Context::register`].
    pub(super) unsafe fn register(
        &self,
        bytes: *mut [u8],
        address: u64,
        rights: ibv_access_flags,
    ) -> io::Result<Option<Registration>> {
        let Ok(context) = self.context() else {
            return Ok(None);
        };
        // SAFETY: passed on from the caller.
        let region = unsafe { context.register(bytes, address, rights) };
        // The event that says so may not have been read yet.
        if region.as_ref().is_err_and(sys::means_gone) && self.port(1).is_err() {
            return Ok(None);
        }
        region.map(Some).map_err(|error| {
            let (len, name, hint) = (bytes.len(), &self.name, sys::locked_memory_hint(&error));
            io::Error::new(
                error.kind(),
                format!("{name} needs to lock another {len} bytes, and cannot: {error}{hint}"),
            )
        })
    }
}

/// Registers I/O memory, with no remote right.
struct LocalRights {
    regions: BTreeMap<(usize, usize, u32), Registration>,
    device: Arc<Device>,
}

impl Registrar for LocalRights {
    fn register(&mut self, start: NonNull<u8>, len: usize) -> io::Result<u64> {
        let (bytes, address) = (
            NonNull::slice_from_raw_parts(start, len).as_ptr(),
            start.addr().get(),
        );
        // SAFETY: the memory is mapped until `unregister`.
        let region = unsafe {
            self.device.register(
                bytes,
                address as u64,
                ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            )
        }?;
        let Some(region) = region else { return Ok(0) };
        let key = region.local_key;
        self.regions.insert((address, len, key), region);
        Ok(key.into())
    }

    fn unregister(&mut self, start: NonNull<u8>, len: usize, key: u64) {
        self.regions.remove(&(start.addr().get(), len, key as u32));
    }
}

/// A device that knows all I/O memory. The nodes of a process share it.
pub(super) struct Adapter {
    pub(super) domain: Domain,
    pub(super) events: Events,
    pub(super) device: Arc<Device>,
}

impl Adapter {
    pub(super) fn of(device: &Arc<Device>) -> Result<Arc<Self>> {
        static ALL: Mutex<Vec<Weak<Adapter>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|adapter| adapter.strong_count() > 0);
        if let Some(adapter) = all
            .iter()
            .filter_map(Weak::upgrade)
            .find(|it| it.device.name == device.name && !it.device.is_gone())
        {
            return Ok(adapter);
        }
        let registrar = LocalRights {
            regions: BTreeMap::new(),
            device: Arc::clone(device),
        };
        let adapter = Arc::new(Self {
            events: Events::new(device)?,
            domain: Domain::attach(registrar).map_err(Error::unavailable)?,
            device: Arc::clone(device),
        });
        all.push(Arc::downgrade(&adapter));
        Ok(adapter)
    }
}
