//! What a controller says of itself.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{iter, slice};

use rmi_block::block::DeviceId;
use serde::Serialize;

use crate::sys;

/// From a controller's Identify data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Identity {
    /// What [`Controller::connect`](super::Controller::connect) takes.
    pub address: String,
    /// The model number.
    pub model: String,
    /// The serial number.
    pub serial: String,
    /// The firmware revision.
    pub firmware: String,
    /// The name of its subsystem.
    pub nqn: String,
    /// Whether it has a volatile write cache.
    pub has_write_cache: bool,
    /// Those that are active.
    pub namespaces: Vec<NamespaceIdentity>,
}

/// From a namespace's Identify data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NamespaceIdentity {
    /// Its number, from 1.
    pub id: u32,
    /// In bytes.
    pub size: u64,
    /// In bytes, without metadata.
    pub block_size: u32,
    /// In bytes for each block.
    pub metadata_size: u32,
    /// Its own, or else one that is made from the controller's serial number.
    pub uuid: String,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes)
        .trim_matches([' ', '\0'])
        .to_owned()
}

/// # Safety
/// The id is one of SPDK's, whose strings end.
pub(super) unsafe fn address_of(id: *const sys::spdk_nvme_transport_id) -> String {
    // SAFETY: passed on from the caller.
    unsafe {
        let string = |start| CStr::from_ptr(start).to_string_lossy();
        let (id, family) = (&*id, sys::spdk_nvme_transport_id_adrfam_str((*id).adrfam));
        if id.trtype == sys::SPDK_NVME_TRANSPORT_PCIE || family.is_null() {
            return string(id.traddr.as_ptr()).into_owned();
        }
        let [transport, family, host, port, nqn] = [
            id.trstring.as_ptr(),
            family,
            id.traddr.as_ptr(),
            id.trsvcid.as_ptr(),
            id.subnqn.as_ptr(),
        ]
        .map(string);
        format!("trtype:{transport} adrfam:{family} traddr:{host} trsvcid:{port} subnqn:{nqn}")
    }
}

/// # Safety
/// The controller is attached.
pub(super) unsafe fn identify(controller: *mut sys::spdk_nvme_ctrlr) -> Identity {
    // SAFETY: passed on from the caller. The data has the 4,096 bytes that NVMe lays out.
    unsafe {
        let data =
            slice::from_raw_parts(sys::spdk_nvme_ctrlr_get_data(controller).cast::<u8>(), 4096);
        let (serial, model) = (text(&data[4..24]), text(&data[24..64]));
        let first = sys::spdk_nvme_ctrlr_get_first_active_ns(controller);
        let ids = iter::successors(Some(first), |&id| {
            Some(sys::spdk_nvme_ctrlr_get_next_active_ns(controller, id))
        });
        let describe = |id| {
            let namespace = sys::spdk_nvme_ctrlr_get_ns(controller, id);
            let own = sys::spdk_nvme_ns_get_uuid(namespace)
                .as_ref()
                .map(|uuid| uuid.u.raw);
            let made = || DeviceId::from_name(format!("nvme {model} {serial} {id}"));
            NamespaceIdentity {
                id,
                size: sys::spdk_nvme_ns_get_size(namespace),
                block_size: sys::spdk_nvme_ns_get_sector_size(namespace),
                metadata_size: sys::spdk_nvme_ns_get_md_size(namespace),
                uuid: own
                    .filter(|&uuid| uuid != [0; 16])
                    .map_or_else(made, DeviceId::from_bytes)
                    .to_string(),
            }
        };
        Identity {
            address: address_of(sys::spdk_nvme_ctrlr_get_transport_id(controller)),
            firmware: text(&data[64..72]),
            nqn: text(&data[768..1024]),
            has_write_cache: data[525] & 1 != 0,
            namespaces: ids.take_while(|&id| id != 0).map(describe).collect(),
            model,
            serial,
        }
    }
}
