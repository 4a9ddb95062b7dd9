//! The `rmi` command.

use std::fs;

use serde_json::{Value, json};

use crate::served::*;
use crate::{NQN, cpus, free_port, nvme_tcp_config, on_one_core};

pub fn malloc() -> Value {
    json!({ "method": "bdev_malloc_create", "params": { "name": "disk", "num_blocks": 1024, "block_size": 4096 } })
}

#[test]
fn a_target_is_identified_and_benchmarked_and_stops_on_sigterm() {
    let (place, port) = (ServeSandbox::new(), free_port());
    fs::write(place.path("target.json"), nvme_tcp_config(&malloc(), port)).unwrap();
    let mut target = place.serve(&format!(
        "exec \"$RMI\" target --json target.json -r rpc -s 1024 {}",
        on_one_core()
    ));
    assert_eq!(target.uri, "ready; RPC is on rpc");

    let found = place.run(&format!(
        "\"$RMI\" identify --json 'trtype:TCP traddr:127.0.0.1 trsvcid:{port} subnqn:{NQN}'"
    ));
    let found = &serde_json::from_str::<Value>(&found).unwrap()["controllers"][0];
    assert_eq!(
        (&found["nqn"], &found["namespaces"][0]["size"]),
        (&json!(NQN), &json!(4 << 20))
    );

    let params = json!({ "name": "far", "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port.to_string(), "subnqn": NQN });
    let config = json!([{ "method": "bdev_nvme_attach_controller", "params": params }]);
    fs::write(
        place.path("far.json"),
        json!({ "subsystems": [{ "subsystem": "bdev", "config": config }] }).to_string(),
    )
    .unwrap();
    let report =
        place.run("\"$RMI\" bench io -c far.json --bdev farn1 -w randrw --overwrite -t 0.3 --json");
    assert!(
        serde_json::from_str::<Value>(&report).unwrap()["requests"]
            .as_u64()
            .unwrap()
            > 0
    );

    let second = place.try_run(&format!("\"$RMI\" target -r rpc {}", on_one_core()));
    assert_mentions(
        &String::from_utf8_lossy(&second.stderr),
        &["error: could not listen for RPC", "in use"],
    );
    target.stop();
    assert!(!place.path("rpc").exists());
}

#[test]
fn a_vhost_socket_is_made_in_its_folder_and_is_removed_at_the_stop() {
    let place = ServeSandbox::new();
    let controller = json!({ "method": "vhost_create_blk_controller", "params": { "ctrlr": "vm", "dev_name": "disk" } });
    let config = json!({ "subsystems": [
        { "subsystem": "bdev", "config": [malloc()] },
        { "subsystem": "vhost_blk", "config": [controller] },
    ] });
    fs::write(place.path("target.json"), config.to_string()).unwrap();
    let command = format!("\"$RMI\" target -c target.json -r rpc {}", on_one_core());
    for folder in ["absent", "target.json"] {
        let output = place.try_run(&format!("{command} -S {folder}"));
        assert_mentions(
            &String::from_utf8_lossy(&output.stderr),
            &["vhost sockets", folder],
        );
    }
    let mut target = place.serve(&format!("exec {command} -S \"$SOCKETS\""));
    assert_eq!(
        place.run("stat -c '%F %a' \"$SOCKETS/vm\"").trim(),
        "socket 600"
    );
    target.stop();
    place.run("[ ! -e \"$SOCKETS/vm\" ]");
}

#[test]
fn bad_arguments_and_files_are_named_and_left_alone() {
    let place = ServeSandbox::new();
    fs::write(place.path("bad.json"), "{\n  \"subsystem\": []\n}").unwrap();
    for (arguments, status, text) in [
        (
            "-c bad.json",
            1,
            "bad.json: unknown field `subsystem`, expected `subsystems` at line 2",
        ),
        ("--config missing.json", 1, "missing.json: No such file"),
        ("--cores 8000", 2, "allowed CPUs"),
        ("--scheduler eager", 2, "static, dynamic"),
        ("-s lots", 2, "64MiB"),
        ("-u --no-huge --rpc-socket bad.json", 1, "not a socket"),
    ] {
        let output = place.try_run(&format!("\"$RMI\" target {arguments}"));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &[text]);
        assert_eq!(output.status.code(), Some(status), "{arguments}");
    }
    assert!(fs::read(place.path("bad.json")).unwrap().starts_with(b"{"));
    assert_mentions(
        &place.run("\"$RMI\" target --help"),
        &["--rpc-socket", "Examples:"],
    );
}

#[test]
fn an_ordinary_user_gets_no_huge_mode_and_is_told() {
    let place = ServeSandbox::new();
    // That user may not be able to reach the build.
    let script = r#"folder=$(dirname "${NBD#*:}"); cp "$RMI" "$folder"; chmod 777 "$folder"; cd "$folder"
        [ "$(id -u)" != 0 ] || as="setpriv --reuid 65534 --regid 65534 --clear-groups"
        exec env XDG_RUNTIME_DIR="$folder" TMPDIR="$folder" $as ./rmi target -r rpc --nap"#;
    let mut target = place.serve(script);
    target.stop();
    assert_mentions(&target.log(), &["starting in no-huge mode, since"]);
}

#[test]
fn bench_power_measures_a_target_under_both_schedulers() {
    let place = ServeSandbox::new();
    let cores = format!("--cores {}", cpus()[0]);
    let report = place.run(&format!(
        "\"$RMI\" bench power {cores} -q 2,4 --rounds 1 -t 0.1 --period 10 --json"
    ));
    let report = serde_json::from_str::<Value>(&report).unwrap();
    let deepest = &report["targets"][0]["depths"][1];
    assert_eq!(
        (&deepest["depth"], &report["ramp"]["groups"]),
        (&json!(4), &json!(1))
    );
    assert!(deepest["iops"]["dynamic"].as_f64().unwrap() > 0.0);
}
