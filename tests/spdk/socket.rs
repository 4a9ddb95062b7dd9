//! The RPC socket, and the checks that a call passes on each of its ways to SPDK.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rmi::spdk::{self, SpdkBuilder};
use rustix::fs::Mode;
use serde_json::{Value, json};

use crate::rig::*;
use crate::support::*;

/// Runs `test` on an OS thread, with the path of the socket.
fn run_with_socket(builder: fn(SpdkBuilder) -> SpdkBuilder, test: impl FnOnce(&Path)) {
    rmi_testkit::alone(|| {
        rustix::process::umask(Mode::empty());
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("rpc");
        let spdk = builder(spdk_builder()).rpc_socket(&socket).start().unwrap();
        test(&socket);
        spdk.shutdown(LONG).unwrap();
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    });
}

/// Writes `text` at once, and returns that many lines of the reply.
fn send(socket: &Path, text: &str, replies: usize) -> Vec<Value> {
    let mut socket = UnixStream::connect(socket).unwrap();
    socket.write_all(text.as_bytes()).unwrap();
    let lines = BufReader::new(socket).lines().take(replies);
    lines.map(|it| it.unwrap().parse().unwrap()).collect()
}

fn request(method: &str, params: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": method, "method": method, "params": params })
}

fn ask(socket: &Path, method: &str, params: &Value) -> Value {
    send(socket, &request(method, params.clone()).to_string(), 1).remove(0)
}

/// The path to each key, at any depth.
fn keys_in(params: &Value) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for (key, value) in params.as_object().into_iter().flatten() {
        found.push((String::new(), key.clone()));
        let inner = keys_in(value).into_iter();
        found.extend(inner.map(|(path, inner)| (format!("/{key}{path}"), inner)));
    }
    found
}

#[test]
fn a_misspelt_key_of_any_lenient_method_is_refused_and_has_no_effect() {
    run_with_socket(
        |builder| builder,
        |socket| {
            let key = tempfile::NamedTempFile::new().unwrap();
            let psk = "NVMeTLSkey-1:01:MDAxMTIyMzM0NDU1NjY3Nzg4OTlhYWJiY2NkZGVlZmZwJEiQ:";
            std::fs::write(&key, psk).unwrap();
            malloc("disk", 1);
            rpc("nvmf_create_subsystem", json!({ "nqn": NQN }));
            let port = rmi_testkit::process::free_port().to_string();
            let address = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port });
            let state = || {
                ["nvmf", "keyring"].map(|name| rpc("framework_get_config", json!({ "name": name })))
            };
            for (method, params) in [
                (
                    "keyring_file_add_key",
                    json!({ "name": "key", "path": key.path() }),
                ),
                (
                    "nvmf_create_transport",
                    json!({ "trtype": "TCP", "disable_command_passthru": true, "c2h_success": false, "no_srq": false }),
                ),
                (
                    "nvmf_subsystem_add_host",
                    json!({ "nqn": NQN, "host": "nqn.2016-06.io.spdk:host", "psk": "key" }),
                ),
                (
                    "nvmf_subsystem_add_ns",
                    json!({ "nqn": NQN, "namespace": { "bdev_name": "disk", "no_auto_visible": true } }),
                ),
                (
                    "nvmf_subsystem_add_listener",
                    json!({ "nqn": NQN, "listen_address": address, "secure_channel": true }),
                ),
                (
                    "nvmf_discovery_add_referral",
                    json!({ "address": address, "secure_channel": true }),
                ),
            ] {
                let before = state();
                for (path, key) in keys_in(&params) {
                    let mut wrong = params.clone();
                    let object = wrong.pointer_mut(&path).unwrap();
                    object[format!("{key}x")] = object[&key].clone();
                    let error = &ask(socket, method, &wrong)["error"];
                    assert_eq!(error["code"], -32602, "{method} {wrong}");
                    let inside = spdk::rpc::call::<Value>(method, &wrong).unwrap_err();
                    if path.is_empty() {
                        assert_mentions(error, &[&format!("`{key}x`"), "takes"]);
                        assert_mentions(inside, &[&format!("`{key}x`"), "takes"]);
                    }
                }
                assert_eq!(state(), before);
                let reply = ask(socket, method, &params);
                assert!(reply["error"].is_null(), "{reply}");
                assert_ne!(state(), before);
            }
        },
    );
}

#[test]
fn the_keys_are_those_of_the_installed_release() {
    run_spdk(|| {
        let params = json!({ "trtype": "TCP", "iobuf_large_cache_size": 20 });
        let outcome = spdk::rpc::call::<bool>("nvmf_create_transport", &params);
        if is_at_least_26_05() {
            outcome.unwrap();
            assert_eq!(get("nvmf_get_transports")[0]["iobuf_large_cache_size"], 20);
        } else {
            assert_mentions(outcome.unwrap_err(), &["no `iobuf_large_cache_size`"]);
        }
    });
}

#[test]
fn the_socket_is_its_owners_and_speaks_as_spdks_does() {
    run_with_socket(
        |builder| builder,
        |socket| {
            let mode = socket.metadata().unwrap().permissions().mode();
            assert_eq!(mode & 0o7777, 0o1600);

            // Each call needs the one before it.
            let disk = json!({ "name": "0", "num_blocks": 8, "block_size": 512 });
            let stack = |level: u32| {
                let (base, name) = (level.to_string(), (level + 1).to_string());
                let params = json!({ "base_bdev_name": base, "name": name });
                request("bdev_passthru_create", params)
            };
            let mut calls = vec![request("bdev_null_create", disk)];
            calls.extend((0..8).map(stack));
            calls.push(request("bdev_get_bdevs", json!({ "name": "8" })));
            let replies = match is_at_least_26_05() {
                true => {
                    serde_json::from_value(send(socket, &json!(calls).to_string(), 1).remove(0))
                        .unwrap()
                }
                false => send(
                    socket,
                    &String::from_iter(calls.iter().map(Value::to_string)),
                    calls.len(),
                ),
            };
            assert_eq!(replies.len(), calls.len());
            assert!(
                replies.iter().all(|it| it["error"].is_null()),
                "{replies:?}"
            );

            let twice = r#"{"jsonrpc":"2.0","id":7,"method":"bdev_get_bdevs","params":{"name":"0","name":"1"}}"#;
            let reply = send(socket, twice, 1).remove(0);
            assert!(reply["id"] == 7 && reply["error"].is_object(), "{reply}");
            assert_eq!(ask(socket, "nope", &Value::Null)["error"]["code"], -32601);
        },
    );
}

fn with_guard(builder: SpdkBuilder) -> SpdkBuilder {
    builder.rpc_guard("bdev_null_create", |params| {
        if spdk::rpc::call::<Vec<Value>>("bdev_get_bdevs", &())?.len() == 1 {
            return Err("one is enough".into());
        }
        rmi::sleep(Duration::from_millis(20));
        params["block_size"] = 4096.into();
        Ok(())
    })
}

#[test]
fn a_guard_changes_or_refuses_a_call_from_the_socket_and_from_inside() {
    run_with_socket(with_guard, |socket| {
        let disk = |name| json!({ "name": name, "num_blocks": 8, "block_size": 512 });
        assert_eq!(ask(socket, "bdev_null_create", &disk("a"))["result"], "a");
        assert_eq!(get("bdev_get_bdevs")[0]["block_size"], 4096);
        let reply = ask(socket, "bdev_null_create", &disk("b"));
        assert_eq!(reply["error"]["message"], "one is enough");
        let error = spdk::rpc::call::<Value>("bdev_null_create", &disk("b")).unwrap_err();
        assert_mentions(error, &["one is enough"]);
    });
}

#[test]
fn guarded_calls_from_two_clients_do_not_both_pass_on_the_same_state() {
    run_with_socket(with_guard, |socket| {
        let create = |name| {
            let disk = json!({ "name": name, "num_blocks": 8 });
            ask(socket, "bdev_null_create", &disk)
        };
        std::thread::scope(|scope| {
            for name in ["a", "b", "c", "d"] {
                scope.spawn(move || create(name));
            }
        });
        assert_eq!(get("bdev_get_bdevs").as_array().unwrap().len(), 1);
    });
}

#[test]
fn more_calls_than_the_pool_has_threads_are_each_answered() {
    run_with_socket(
        |builder| {
            let builder = builder.runtime(crate::support::builder(2).max_threads(64));
            builder.rpc_method("nothing", |(): ()| Ok(()))
        },
        |socket| {
            let call = r#"{"jsonrpc":"2.0","id":1,"method":"nothing"}"#;
            let replies = send(socket, &call.repeat(200), 200);
            let is_done = |it: &&Value| it["error"].is_null();
            assert!(replies.iter().filter(is_done).count() >= 16);
            for refused in replies.iter().filter(|it| !is_done(it)) {
                assert_mentions(refused, &["16 calls are in progress"]);
            }
            assert!(is_done(&&send(socket, call, 1)[0]));
        },
    );
}

#[test]
fn a_batch_in_a_file_is_applied_in_order_and_guarded() {
    rmi_testkit::alone(|| {
        let disk = |name| json!({ "method": "bdev_null_create", "params": { "name": name, "num_blocks": 8 } });
        let file =
            config_file(json!([{ "subsystem": "bdev", "config": [[disk("a"), disk("b")]] }]));
        let builder = with_guard(spdk_builder()).config_file(file.path());
        assert_mentions(
            builder.start().unwrap_err(),
            &["call 2 of entry 1", "one is enough"],
        );
    });
}

#[test]
fn a_guard_of_a_misspelt_method_is_an_error() {
    rmi_testkit::alone(|| {
        let builder = spdk_builder().rpc_guard("bdev_nul_create", |_| Ok(()));
        assert_mentions(
            builder.start().unwrap_err(),
            &["no method `bdev_nul_create`"],
        );
    });
}
