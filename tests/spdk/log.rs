//! SPDK's log, and the RPC methods for it.
#![allow(unsafe_code)]

use rmi::spdk::sys;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[test]
fn spdks_log_goes_to_tracing() {
    // SAFETY: the arguments suit the format.
    let log = run_spdk(|| unsafe {
        sys::spdk_log(
            sys::SPDK_LOG_WARN,
            c"lib/a.c".as_ptr(),
            7,
            c"f".as_ptr(),
            c"%s %d\n".as_ptr(),
            c"disk".as_ptr(),
            42,
        );
    });
    assert_mentions(
        log,
        &["WARN spdk: a.c:7: disk 42\n", "INFO spdk: Starting SPDK"],
    );
}

#[test]
fn the_log_level_that_was_set_last_holds() {
    let log = run_spdk(|| {
        let set = |method: &str, level: &str| {
            rpc(method, json!({ "level": level }));
            assert_eq!(get(&method.replace("set", "get")), level.to_uppercase());
        };
        assert_eq!(get("log_get_level"), "NOTICE");
        set("log_set_print_level", "error");
        rpc("nvmf_create_transport", json!({ "trtype": "TCP" }));
        set("log_set_level", "INFO");
        rpc("log_set_flag", json!({ "flag": "vbdev_gpt" }));
        assert_eq!(get("log_get_flags")["vbdev_gpt"], true);
        rpc(
            "bdev_null_create",
            json!({ "name": "null", "num_blocks": 8, "block_size": 512 }),
        );
        rpc(
            "bdev_passthru_create",
            json!({ "name": "over", "base_bdev_name": "null" }),
        );
    });
    assert!(!log.contains("TCP Transport Init"), "{log}");
    assert_mentions(log, &["Match on null"]);
}
