//! Parsing addresses, and finding the controllers at them.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};

use rmi_block::block::{Error, ErrorKind, Result};
use rmi_io::raw::off_reactor;

use super::identity::address_of;
use crate::log::Mark;
use crate::{framework, sys};

pub(super) fn parse(address: &str) -> Result<Box<sys::spdk_nvme_transport_id>> {
    let is_pci = !address.to_ascii_lowercase().contains("trtype");
    let text = if is_pci {
        format!("trtype:PCIe traddr:{address}")
    } else {
        address.to_owned()
    };
    let mut id = Box::<sys::spdk_nvme_transport_id>::default();
    let mut pci = sys::spdk_pci_addr::default();
    // SAFETY: SPDK reads the text, and writes strings that end within the id.
    let is_valid = CString::new(text).is_ok_and(|text| unsafe {
        sys::spdk_nvme_transport_id_parse(&mut *id, text.as_ptr()) == 0
            && (!is_pci
                || address.matches('.').count() == 1
                    && sys::spdk_pci_addr_parse(&mut pci, id.traddr.as_ptr()) == 0)
    });
    if !is_valid {
        let message = format!(
            "`{address}` is no NVMe address; write 0000:01:00.0, or `trtype:TCP traddr:HOST trsvcid:PORT subnqn:NAME`"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    if id.trtype != sys::SPDK_NVME_TRANSPORT_PCIE && id.adrfam == 0 {
        let is_v6 = id.traddr.contains(&(b':' as _));
        id.adrfam = if is_v6 {
            sys::SPDK_NVMF_ADRFAM_IPV6
        } else {
            sys::SPDK_NVMF_ADRFAM_IPV4
        };
    }
    Ok(id)
}

#[track_caller]
pub(super) fn probe(address: &str) -> Result<Vec<String>> {
    unsafe extern "C" fn note(
        found: *mut c_void,
        id: *const sys::spdk_nvme_transport_id,
        _: *mut sys::spdk_nvme_ctrlr_opts,
    ) -> bool {
        // SAFETY: `probe` passes its vector, and SPDK an id.
        unsafe { (*found.cast::<Vec<String>>()).push(address_of(id)) };
        false
    }
    framework::check_running()?;
    let (mut id, mark, mut found) = (parse(address)?, Mark::now(), Vec::<String>::new());
    if id.trtype != sys::SPDK_NVME_TRANSPORT_PCIE && id.subnqn[0] == 0 {
        let discovery = sys::SPDK_NVMF_DISCOVERY_NQN.iter();
        id.subnqn
            .iter_mut()
            .zip(discovery)
            .for_each(|(to, &from)| *to = from as _);
    }
    let status = off_reactor(|| {
        // SAFETY: the id and the vector outlive the call, which attaches nothing.
        Ok(unsafe { sys::spdk_nvme_probe(&*id, (&raw mut found).cast(), Some(note), None, None) })
    })?;
    let failed = || {
        Error::new(
            ErrorKind::Offline,
            mark.explain(format!("could not probe `{address}`")),
        )
    };
    (status == 0).then_some(found).ok_or_else(failed)
}
