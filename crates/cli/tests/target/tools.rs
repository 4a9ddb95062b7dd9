//! SPDK's own tools against `rmi target`, and its replies beside `spdk_tgt`'s.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use rmi_testkit::eventually;
use serde_json::{Value, json};

use crate::commands::malloc;
use crate::served::*;
use crate::{NQN, cpus, free_port, nvme_tcp_config};

const RPC: &str = "spdk-rpc -s rpc";

/// With an NVMe/TCP target on up to two CPUs.
fn arguments(place: &ServeSandbox) -> String {
    fs::write(
        place.path("target.json"),
        nvme_tcp_config(&malloc(), free_port()),
    )
    .unwrap();
    let cpus = Vec::from_iter(cpus().iter().take(2).map(usize::to_string)).join(",");
    format!("-c target.json -r rpc -m '[{cpus}]' -u --no-huge -s 1024")
}

fn ask(place: &ServeSandbox, call: &str) -> Value {
    let text = place.run(&format!("{RPC} {call}"));
    serde_json::from_str(&text).unwrap_or(Value::String(text))
}

/// Each path to a value, and its type.
fn shape(value: &Value, path: &str, paths: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Array(items) => {
            items
                .iter()
                .for_each(|item| shape(item, &format!("{path}[]"), paths));
            "array"
        }
        Value::Object(fields) => {
            fields
                .iter()
                .for_each(|(key, field)| shape(field, &format!("{path}.{key}"), paths));
            "object"
        }
        Value::Number(number) if number.is_u64() => "count",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    };
    paths.insert(format!("{path}: {kind}"));
}

/// Takes a target from `--wait-for-rpc` to its end.
fn shapes_of(program: &str) -> BTreeSet<String> {
    let (place, mut paths) = (
        ServeSandbox::with_limit(Duration::from_secs(180)),
        BTreeSet::new(),
    );
    let mut target = place.serve(&format!(
        "echo; exec {program} --wait-for-rpc {} >out",
        arguments(&place)
    ));
    eventually(|| place.path("rpc").exists());
    assert!(
        !place
            .try_run(&format!("{RPC} thread_get_stats"))
            .status
            .success()
    );
    place.run(&format!("{RPC} framework_wait_init & {RPC} bdev_set_options -c 99; {RPC} framework_start_init; wait $!"));
    eventually(|| {
        ask(&place, "nvmf_get_subsystems")
            .to_string()
            .contains("trsvcid")
    });
    assert_mentions(
        &ask(&place, "framework_get_config bdev").to_string(),
        &["\"bdev_io_cache_size\":99"],
    );
    assert!(
        !place
            .try_run(&format!("{RPC} framework_start_init"))
            .status
            .success()
    );
    let mask = ask(&place, "thread_get_stats")["threads"][0]["cpumask"].clone();
    for call in [
        "framework_get_scheduler",
        "framework_get_reactors",
        "framework_get_governor",
        "framework_get_config scheduler",
        "thread_get_stats",
        "thread_get_pollers",
        "thread_get_io_channels",
        &format!("thread_set_cpumask -i 1 -m {}", mask.as_str().unwrap()),
        "log_set_level WARNING",
        "log_get_level",
        "log_set_print_level NOTICE",
        "log_get_print_level",
        "framework_set_scheduler dynamic -p 100000 --load-limit 10",
        "framework_get_scheduler ",
    ] {
        shape(&ask(&place, call), call, &mut paths);
    }
    assert_eq!(ask(&place, "log_get_flags")["bdev"], false);
    place.run(&format!("{RPC} spdk_kill_instance SIGTERM"));
    assert_eq!(
        target.child.wait().unwrap().code(),
        Some(0),
        "{}",
        target.log()
    );
    // Whether there is a governor depends on the machine.
    paths.retain(|path| {
        !["framework_get_governor.", "governor_name"]
            .iter()
            .any(|it| path.contains(it))
    });
    paths
}

#[test]
#[ignore = "needs SPDK's tools; scripts/test runs it"]
fn needs_tools_to_compare_the_replies_with_spdk_tgts() {
    let ours = shapes_of("\"$RMI\" target --no-governor");
    let theirs = shapes_of("spdk_tgt --disable-cpumask-locks");
    assert!(theirs.len() > 60, "{theirs:?}");
    assert_eq!(Vec::from_iter(theirs.difference(&ours)), [""; 0]);
    assert_eq!(
        Vec::from_iter(ours.difference(&theirs)),
        ["framework_get_scheduler .wake_latency: count"]
    );
}

#[test]
#[ignore = "needs SPDK's tools; scripts/test runs it"]
fn needs_tools_to_show_every_tab_of_spdk_top() {
    let place = ServeSandbox::new();
    let mut target = place.serve(&format!(
        "exec \"$RMI\" target --scheduler dynamic --no-governor {}",
        arguments(&place)
    ));
    // Each key waits for the screen that the one before it should bring. spdk_top crashes on `g`
    // until it has asked for the scheduler once, so a poller is added that only a later round shows.
    let screen = place.run(
        "until_shown() { until grep -qs \"$1\" screen; do sleep 0.1; done; }
         { until_shown nvmf_tgt_poll_group_000; printf 2; until_shown nvmf_tcp_accept
           spdk-rpc -s rpc bdev_set_qd_sampling_period disk 100000 >&2; until_shown measured
           printf 3; until_shown 'Intr'; printf g; until_shown dynamic; printf '\\033'; sleep 2; printf q; } |
           TERM=xterm script --quiet --flush --return -c 'stty cols 200 rows 50; spdk_top -r \"$PWD/rpc\"' screen",
    );
    assert_mentions(&screen, &["app_thread", "Timed"]);
    assert!(
        !screen.contains("ERROR") && !screen.contains("Could not"),
        "{screen}"
    );
    target.stop();
}

#[test]
#[ignore = "needs SPDK's tools; scripts/test runs it"]
fn needs_tools_to_save_and_load_the_scheduler() {
    let place = ServeSandbox::new();
    let start = |options: &str| {
        place.serve(&format!(
            "exec \"$RMI\" target -r rpc -u --no-huge --no-governor {options}"
        ))
    };
    let chosen = || {
        let reply = ask(&place, "framework_get_scheduler");
        json!(
            [
                "scheduler_name",
                "scheduler_period",
                "core_limit",
                "wake_latency"
            ]
            .map(|key| &reply[key])
        )
    };
    let mut target = start("--wake-latency 250");
    place.run(&format!("{RPC} framework_set_scheduler dynamic -p 200000 --core-limit 70; {RPC} save_config >saved.json"));
    target.stop();
    target = start("--wait-for-rpc");
    place.run(&format!(
        "{RPC} load_config <saved.json; {RPC} bdev_get_bdevs"
    ));
    assert_eq!(chosen(), json!(["dynamic", 200_000, 70, 250]));
    target.stop();
    target = start("-c saved.json --wake-latency 50");
    assert_eq!(chosen(), json!(["dynamic", 200_000, 70, 50]));
    target.stop();
}

#[test]
#[ignore = "needs SPDK's tools; scripts/test runs it"]
fn needs_tools_to_end_a_target_that_waits_or_whose_start_fails() {
    let place = ServeSandbox::new();
    let start =
        || place.serve("exec \"$RMI\" target -c bad.json -r rpc -u --no-huge --nap --wait-for-rpc");
    let config = json!([{ "method": "bdev_malloc_create", "params": { "num_blocks": 64, "block_size": 500 } }]);
    fs::write(
        place.path("bad.json"),
        json!({ "subsystems": [{ "subsystem": "bdev", "config": config }] }).to_string(),
    )
    .unwrap();
    start().stop();
    let mut target = start();
    let reply = place.try_run(&format!("{RPC} framework_start_init"));
    assert_mentions(
        &String::from_utf8_lossy(&reply.stdout),
        &["bad.json: entry 1"],
    );
    assert_eq!(target.child.wait().unwrap().code(), Some(1));
    assert_mentions(&target.log(), &["error: ", "bad.json: entry 1"]);
}

#[test]
#[ignore = "needs SPDK's tools; scripts/test runs it"]
fn needs_tools_to_load_what_spdk_tgt_saves_and_to_refuse_a_misspelt_key_from_rpc_py() {
    let place = ServeSandbox::with_limit(Duration::from_secs(120));
    let arguments = arguments(&place);
    let mut theirs = place.serve(&format!(
        "echo; exec spdk_tgt --disable-cpumask-locks {arguments} >out"
    ));
    eventually(|| place.path("rpc").exists());
    // Only releases from 26.05 on have batches.
    place.run(&format!(
        "{RPC} framework_wait_init
         {RPC} save_config --with-batches >target.json || {RPC} save_config >target.json"
    ));
    let subsystems = ask(&place, "nvmf_get_subsystems");
    theirs.stop();

    let mut ours = place.serve(&format!("exec \"$RMI\" target --nap {arguments}"));
    assert_mentions(&subsystems.to_string(), &["trsvcid", "\"disk\""]);
    assert_eq!(ask(&place, "nvmf_get_subsystems"), subsystems);
    let address = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": free_port().to_string() });
    let params = json!({ "nqn": NQN, "listen_address": address, "secure_chanel": true });
    let call = json!({ "method": "nvmf_subsystem_add_listener", "params": params });
    let section = json!({ "subsystem": "nvmf", "config": [call] });
    let reply = place.try_run(&format!("echo '{section}' | {RPC} load_subsystem_config"));
    assert_mentions(
        &String::from_utf8_lossy(&reply.stdout),
        &["no `secure_chanel`"],
    );
    assert_eq!(ask(&place, "nvmf_get_subsystems"), subsystems);
    ours.stop();
}
