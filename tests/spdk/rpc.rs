//! RPC methods, and configuration files.

use rmi::spdk::rpc::MethodResult;
use rmi::spdk::{self, Bdev, Error, SpdkBuilder};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fill {
    name: String,
    byte: u8,
}

fn with_methods(builder: SpdkBuilder) -> SpdkBuilder {
    builder
        .rpc_method("fill", |Fill { name, byte }| {
            Ok(write(&Bdev::open(&name)?, 0, byte)?)
        })
        .rpc_method("echo", |params: Value| Ok(json!([params])))
        .rpc_method("panic", |()| -> MethodResult<()> { panic!("planted") })
}

fn start_with(calls: Value) -> Result<spdk::Spdk, Error> {
    let ublk = json!({ "subsystem": "ublk", "config": [{ "method": "ublk_create_target" }] });
    let file = config_file(json!([ublk, { "subsystem": "bdev", "config": calls }]));
    with_methods(spdk_builder())
        .config_file(file.path())
        .start()
}

#[test]
fn a_method_is_a_blocking_function_over_serde_types() {
    run_with_spdk(with_methods, || {
        malloc("disk", 1);
        assert_eq!(rpc("fill", json!({ "name": "disk", "byte": 7 })), true);
        assert_eq!(read(&Bdev::open("disk").unwrap(), 0).unwrap(), 7);
        let odd = json!({ "é \"\n": [1.5, -2, u64::MAX, null, { "long": "x".repeat(20_000) }] });
        assert_eq!(rpc("echo", odd.clone()), json!([odd]));
        for (method, params, texts) in [
            (
                "fill",
                json!({ "name": "disk", "bite": 7 }),
                ["unknown field `bite`", "-32602"],
            ),
            ("fill", Value::Null, ["missing field `name`", "-32602"]),
            (
                "fill",
                json!({ "name": "nope", "byte": 7 }),
                ["`nope`", "code -19"],
            ),
            ("panic", Value::Null, ["panicked", "-32603"]),
            (
                "bdev_nope_create",
                Value::Null,
                ["its module (`bdev_nope`)", "-32601"],
            ),
            (
                "framework_monitor_context_switch",
                Value::Null,
                ["do not have", "-32603"],
            ),
        ] {
            assert_mentions(
                spdk::rpc::call::<Value>(method, &params).unwrap_err(),
                &texts,
            );
        }
    });
}

#[test]
fn a_file_has_early_methods_spdks_and_ours() {
    let log = rmi_testkit::alone(|| {
        let spdk = start_with(json!([
            { "method": "bdev_malloc_create", "params": { "name": "disk", "num_blocks": 64, "block_size": 512 } },
            { "method": "fill", "params": { "name": "disk", "byte": 3 } },
            { "method": "bdev_set_options", "params": { "bdev_io_cache_size": 99 } },
            { "method": "bdev_nvme_set_options", "params": { "enable_flush": false } },
        ]));
        assert_eq!(read(&Bdev::open("disk").unwrap(), 0).unwrap(), 3);
        let saved = rpc("framework_get_config", json!({ "name": "bdev" }));
        assert_mentions(
            saved,
            &["\"bdev_io_cache_size\":99", "\"enable_flush\":true"],
        );
        spdk.unwrap().shutdown(LONG).unwrap();
    });
    assert_mentions(log, &["skipping `ublk_create_target`"]);
}

#[test]
fn a_call_that_fails_names_the_file_the_method_and_the_cause() {
    rmi_testkit::alone(|| {
        let calls = json!([
            { "method": "bdev_wait_for_examine" },
            { "method": "bdev_malloc_create", "params": { "num_blocks": 64, "block_size": 500 } },
        ]);
        let texts = ["-target.json", "entry 2", "`bdev_malloc_create`", "512"];
        assert_mentions(start_with(calls).unwrap_err(), &texts);
    });
}

#[test]
fn a_missing_module_is_named() {
    rmi_testkit::alone(|| {
        let error = start_with(json!([{ "method": "bdev_daos_create" }])).unwrap_err();
        assert_mentions(
            error,
            &["-target.json", "`bdev_daos_create`", "module (`bdev_daos`)"],
        );
    });
}

#[test]
fn a_method_cannot_take_one_of_spdks_names() {
    rmi_testkit::alone(|| {
        let builder = spdk_builder().rpc_method("bdev_get_bdevs", |()| Ok(()));
        assert_mentions(
            builder.start().unwrap_err(),
            &["`bdev_get_bdevs`", "one of that name"],
        );
    });
}

#[test]
fn a_call_at_the_start_comes_before_the_file() {
    rmi_testkit::alone(|| {
        let call = json!({ "method": "bdev_set_options", "params": { "bdev_io_cache_size": 99 } });
        let file = config_file(json!([{ "subsystem": "bdev", "config": [call] }]));
        let options = json!({ "bdev_io_cache_size": 98, "iobuf_small_cache_size": 97 });
        let builder = spdk_builder().call_at_start("bdev_set_options", options);
        let _spdk = builder.config_file(file.path()).start().unwrap();
        assert_mentions(
            rpc("framework_get_config", json!({ "name": "bdev" })),
            &["\"bdev_io_cache_size\":99", "\"iobuf_small_cache_size\":97"],
        );
    });
}
