//! The hooks of RPC methods: what SPDK's targets must not promise, and what must not overlap.
#![allow(unsafe_code)]

use std::ffi::c_int;

use serde_json::Value;

use super::adopt_all;
use super::shim::volume_of;
use super::stack::Node;
use crate::dispatch::on_app_thread;
use crate::rpc::{Call, Fault, Reply};
use crate::{framework, sys};

/// The hook of the RPC methods that give clients a bdev, or put one below a bdev that they may have.
/// It refuses a bdev that cannot make its writes durable. Any other fault is SPDK's to report. Parks.
pub(crate) fn check_export(call: Call) -> Reply {
    let (method, params) = (&call.method, &call.params);
    on_app_thread(|| match framework::check_running() {
        // SAFETY: this is the app thread, and the bdev layer is running.
        Ok(()) => unsafe { check(method, params) },
        Err(_) => Ok(()),
    })?
    .map_err(|refusal| Fault::new(-libc::ENOTSUP, refusal))?;
    call.proceed()
}

/// The hook of the RPC methods that need a shim at once, even with `bdev_auto_examine` off: a file
/// can be renamed as soon as its bdev is made, and a new lvol store goes on to write. Parks.
pub(crate) fn adopt_after(call: Call) -> Reply {
    let reply = call.proceed()?;
    on_app_thread(|| {
        if framework::check_running().is_ok() {
            // SAFETY: this is the app thread, and the bdev layer is running.
            unsafe { adopt_all() };
        }
    })?;
    Ok(reply)
}

/// The hook of the RPC methods that change an lvol's map, which must not overlap an allocation. Parks.
pub(crate) fn between_allocations(call: Call) -> Reply {
    let is_deletion = call.method == "bdev_lvol_delete";
    let name = match call.method.as_str() {
        "bdev_lvol_snapshot" => &call.params["lvol_name"],
        _ => &call.params["name"],
    };
    let name = name.as_str().unwrap_or_default().to_owned();
    let volume = with_bdev(&name, |node| {
        // Deleting a snapshot changes its clone's map. Any other deletion waits for the volume's own
        // writes, which must be able to pass the gate.
        let has_clone = || !node.details()["clones"][0].is_null();
        volume_of(node).filter(|_| !is_deletion || has_clone())
    })?;
    let Some(volume) = volume.flatten() else {
        return call.proceed();
    };
    volume.alone(!is_deletion, || {
        // SAFETY: the bdev is registered, and the list's head is only compared, never followed.
        let is_open =
            |node: Node| unsafe { !(*node.raw()).internal.open_descs.tqh_first.is_null() };
        // The deletion would wait for its user, who may be waiting for a write at the gate.
        if is_deletion && with_bdev(&name, is_open)? == Some(true) {
            let cause = format!("the snapshot `{name}` is in use; stop exporting it first");
            return Err(Fault::new(-libc::EBUSY, cause));
        }
        call.proceed()
    })
}

/// Calls `f` on the app thread, if there is such a bdev. Parks.
fn with_bdev<R: Send>(name: &str, f: impl FnOnce(Node) -> R + Send) -> Result<Option<R>, Fault> {
    Ok(on_app_thread(|| {
        framework::check_running().ok()?;
        // SAFETY: this is the app thread, and the node does not outlive this closure.
        unsafe { Node::find(name) }.map(f)
    })?)
}

/// # Safety
/// The caller is the app thread, and the bdev layer is running.
unsafe fn check(method: &str, params: &Value) -> Result<(), String> {
    // SAFETY: passed on from the caller.
    unsafe { adopt_all() };
    // SAFETY: this is the app thread, and no node outlives this function.
    let find = |name: &Value| unsafe { Node::find(name.as_str()?) };
    let (action, names) = match method {
        "bdev_raid_add_base_bdev" => {
            let raid = find(&params["raid_bdev"]).filter(|raid| raid.durability().is_ok());
            ("add", Vec::from_iter(raid.map(|_| &params["base_bdev"])))
        }
        "iscsi_create_target_node" => {
            let luns = params["luns"].as_array().into_iter().flatten();
            ("export", luns.map(|lun| &lun["bdev_name"]).collect())
        }
        "nvmf_subsystem_add_ns" => ("export", vec![&params["namespace"]["bdev_name"]]),
        "vhost_create_blk_controller" => ("export", vec![&params["dev_name"]]),
        _ => ("export", vec![&params["bdev_name"]]),
    };
    let nodes = names.into_iter().filter_map(find);
    nodes
        .filter(|node| node.supports(sys::SPDK_BDEV_IO_TYPE_WRITE))
        .try_for_each(|node| {
            node.durability().map(drop).map_err(|cause| {
                format!(
                    "refusing to {action} the bdev `{}`, since a client's flush would not reach \
                     the medium: {cause}; keep the data on a bdev that can flush",
                    node.name()
                )
            })
        })
}

/// A host that turns the volatile write cache off stops flushing. SPDK's NVMe-oF target would agree
/// and go on caching, so the host is told that the setting cannot be changed.
///
/// Call it before the subsystems start.
pub(crate) fn keep_write_cache_on() {
    unsafe extern "C" fn on_set_features(request: *mut sys::spdk_nvmf_request) -> c_int {
        const LEFT_TO_SPDK: c_int = -1;
        // SAFETY: SPDK passes a request, which has a command of 16 words and a response.
        unsafe {
            let command = sys::spdk_nvmf_request_get_cmd(request);
            let words = command.cast::<[u32; 16]>().read_unaligned();
            let (feature, is_enabled) = (words[10] & 0xFF, words[11] & 1 != 0);
            if feature != sys::SPDK_NVME_FEAT_VOLATILE_WRITE_CACHE || is_enabled {
                return LEFT_TO_SPDK;
            }
            let response = sys::spdk_nvmf_request_get_response(request);
            let status = &mut (*response).__bindgen_anon_1.status;
            status.set_sct(sys::SPDK_NVME_SCT_COMMAND_SPECIFIC as u16);
            status.set_sc(sys::SPDK_NVME_SC_FEATURE_NOT_CHANGEABLE as u16);
            status.set_dnr(1);
        }
        sys::SPDK_NVMF_REQUEST_EXEC_STATUS_COMPLETE as c_int
    }
    let opcode = sys::SPDK_NVME_OPC_SET_FEATURES as u8;
    // SAFETY: the call stores the function in a table that no thread reads yet.
    unsafe { sys::spdk_nvmf_set_custom_admin_cmd_hdlr(opcode, Some(on_set_features)) };
}
