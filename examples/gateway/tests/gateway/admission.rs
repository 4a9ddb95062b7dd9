//! Who gets in: hosts beyond loopback, local users on it, and the gateway itself at Ceph.

use std::net::SocketAddr;
use std::process::Command;
use std::{env, fs, thread};

use rmi::spdk::rpc;
use rmi_testkit::process::{Sandbox, assert_mentions, free_port};
use serde_json::json;

use crate::processes::*;
use crate::rig::*;

const SECOND: &str = "nqn.2016-06.io.spdk:second";

/// Runs the calling test again where the only network is its own, and says whether this is that run.
fn is_in_own_network() -> bool {
    const INSIDE: &str = "RMI_TEST_IN_NAMESPACE";
    if env::var_os(INSIDE).is_some() {
        return true;
    }
    let _limit = rmi_testkit::time_limit_of(std::time::Duration::from_secs(420));
    let output = Command::new("unshare")
        .args(["--user", "--map-root-user", "--net"])
        .arg(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--ignored"])
        .env(INSIDE, "1")
        .stderr(std::process::Stdio::inherit())
        .output()
        .unwrap();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["ok. 1 passed"]);
    false
}

#[test]
#[ignore = "needs Ceph, user namespaces and ip; scripts/test runs it"]
fn needs_ceph_needs_network_to_keep_strangers_out() {
    if !is_in_own_network() {
        return;
    }
    let (place, address) = (place(400), ([192, 0, 2, 1], 4420).into());
    place.run("ip link set lo up; ip address add 192.0.2.1/32 dev lo");
    let _cluster = Cluster::start(&place);
    let mut gateway = Gateway::start(&place, 0, address, "", "");
    let mut shown = only_a_private_keyring_with_the_right_key_reaches_ceph(&place, &gateway);
    shown += &hosts_prove_who_they_are(&place, &gateway);
    shown += &spdks_methods_let_no_stranger_in(&place);
    shown += &place.run(&format!(
        "{RPC} save_config | tee saved.json; {RPC} bdev_get_bdevs; {RPC} keyring_get_keys
         {RPC} nvmf_get_subsystems; {RPC} bdev_rbd_get_clusters_info; cat ceph/client.gateway.log"
    ));
    gateway.command("remove a").unwrap();
    assert_eq!(place.run(&format!("{RPC} keyring_get_keys")).trim(), "[]");
    gateway.process.stop();
    shown += &gateway.process.log();

    let mut gateway = Gateway::start(&place, 0, address, "", "-c saved.json");
    each_host_needs_its_own_secret(&gateway);
    discovery_is_closed_until_it_is_asked_for(&place);
    shown += &gateway.command("list").unwrap();
    gateway.process.stop();
    shown += &gateway.process.log();
    let cephs = place.run("sed -n 's/.*key = //p' good.keyring");
    for secret in [SECRETS[0], SECRETS[1], &cephs] {
        assert!(!shown.contains(&secret[20..36]), "a secret is shown");
    }

    a_configuration_without_secrets_loads_only_on_loopback(&place, address);
}

/// Leaves the keyring as an editor on Windows would. Returns what the gateway has said.
fn only_a_private_keyring_with_the_right_key_reaches_ceph(
    place: &Sandbox,
    gateway: &Gateway<'_>,
) -> String {
    const KEYRING: &str = "ceph/client.gateway.keyring";
    place.run(&format!(
        "umask 077; cp {KEYRING} good.keyring; echo {} >secret",
        SECRETS[0]
    ));
    let mut shown = String::new();
    for (change, cause) in [
        (format!("chmod 644 {KEYRING}"), "chmod 600"),
        (
            format!("sed s/admin/gateway/ ceph/client.admin.keyring >{KEYRING}"),
            "that user's key",
        ),
        (
            format!("sed 's/key = ../key = !/' good.keyring >{KEYRING}"),
            "that user's key",
        ),
        (format!("rm {KEYRING}"), "that user's key"),
    ] {
        place.run(&format!("chmod 600 {KEYRING}; {change}"));
        let message = gateway
            .add("rbd/a", "--key-file key --secret-file secret --format")
            .unwrap_err();
        assert_mentions(&message, &[cause]);
        shown += &message;
    }
    place.run("cp ceph/ceph.conf good.conf");
    for (wrong, cause) in [
        ("secret", "not a Ceph configuration"),
        ("good.keyring", "has no `mon_host`"),
    ] {
        place.run(&format!(
            "chmod 600 ceph/ceph.conf; cp {wrong} ceph/ceph.conf"
        ));
        let message = gateway.add("rbd/a", "--key-file key --secret-file secret");
        assert_mentions(message.as_ref().unwrap_err(), &[cause]);
        shown += &message.unwrap_err();
    }
    // The configuration can hold the key itself.
    place.run(
        "cp good.conf ceph/ceph.conf; chmod 644 ceph/ceph.conf
         sed -n '1p; s/.*key =/key =/p' good.keyring >>ceph/ceph.conf",
    );
    let message = gateway.add("rbd/a", "--key-file key --secret-file secret");
    assert_mentions(&message.unwrap_err(), &["has a key in it", "chmod 600"]);
    place.run("cp good.conf ceph/ceph.conf");

    let good = fs::read_to_string(place.path("good.keyring")).unwrap();
    place.run(&format!("umask 077; : >{KEYRING}"));
    let saved = format!("\u{feff}# Zoë's\n{}", good.trim_end()).replace('\n', "\r\n");
    fs::write(place.path(KEYRING), saved).unwrap();
    shown
}

fn hosts_prove_who_they_are(place: &Sandbox, gateway: &Gateway<'_>) -> String {
    let [first, second] = SECRETS;
    place.run(&format!(
        "umask 077; echo {second} >second; printf '\\357\\273\\277{second}\\r\\n' >windows"
    ));
    spdk();
    for name in ["secret", "second"] {
        let params = json!({ "name": name, "path": place.path(name) });
        rpc::call::<bool>("keyring_file_add_key", &params).unwrap();
    }
    let mut shown = String::new();
    let add = |options: &str| gateway.add("rbd/a", &format!("--key-file key --format {options}"));
    for (options, cause) in [
        ("", "--allow-unauthenticated"),
        (
            &format!("--secret-file secret --host {SECOND}"),
            "one file for each host",
        ),
        (&format!("--secret-file {first}"), "could not find"),
        ("--secret-file key", "gen-dhchap-key"),
    ] {
        let message = add(options).unwrap_err();
        assert_mentions(&message, &[cause]);
        shown += &message;
    }
    // None of those has formatted the image.
    shown += &add(&format!(
        "--secret-file secret --host {SECOND} --secret-file windows"
    ))
    .unwrap();
    let connection = gateway.connect_with("a", HOST, Some("secret")).unwrap();
    write(&connection.0, 0, &[7; 4096]);
    let queues = place.run(&format!(
        "{RPC} nvmf_subsystem_get_qpairs nqn.2016-06.io.spdk:a"
    ));
    assert_mentions(
        &queues,
        &[r#""state": "completed""#, r#""dhgroup": "ffdhe2048""#],
    );
    drop(connection);
    each_host_needs_its_own_secret(gateway);
    shown
}

fn each_host_needs_its_own_secret(gateway: &Gateway<'_>) {
    for (host, secret) in [
        (HOST, None),
        (HOST, Some("second")),
        ("nqn.2016-06.io.spdk:stranger", Some("secret")),
    ] {
        let error = gateway.connect_with("a", host, secret).err().unwrap();
        assert_mentions(&error.to_string(), &["Failed to attach"]);
    }
    assert_mentions(
        &gateway.process.log(),
        &["challenge response mismatch", "does not allow host"],
    );
    for (host, secret) in [(HOST, "secret"), (SECOND, "second")] {
        let connection = gateway.connect_with("a", host, Some(secret)).unwrap();
        assert_eq!(read(&connection.0, 0, 4096), [7; 4096]);
    }
}

fn discovery_is_closed_until_it_is_asked_for(place: &Sandbox) {
    let address = "trtype:TCP adrfam:IPv4 traddr:192.0.2.1 trsvcid:4420";
    let discover = || spdk().block_on(|| rmi::spdk::nvme::probe(Some(address)));
    assert!(discover().is_err());
    place.run(&format!(
        "{RPC} nvmf_subsystem_add_listener discovery -t tcp -a 192.0.2.1 -s 4420"
    ));
    // It asks under a random NQN, which has no volumes.
    assert!(discover().unwrap().is_empty());
    let remove = format!("{RPC} nvmf_subsystem_remove_listener discovery -t tcp -a 192.0.2.1");
    place.run(&format!("! {remove} -s 4421"));
    assert!(discover().is_ok());
    place.run(&format!("{remove} -s 4420"));
    assert!(discover().is_err());
}

fn spdks_methods_let_no_stranger_in(place: &Sandbox) -> String {
    let mut shown = String::new();
    for call in [
        "nvmf_subsystem_add_host nqn.2016-06.io.spdk:a nqn.2016-06.io.spdk:stranger",
        &format!("nvmf_subsystem_set_keys nqn.2016-06.io.spdk:a {HOST}"),
        "nvmf_subsystem_allow_any_host --enable nqn.2016-06.io.spdk:a",
    ] {
        let message = place.run(&format!("! {RPC} {call} 2>&1"));
        assert_mentions(&message, &["anyone who reaches 192.0.2.1"]);
        shown += &message;
    }
    shown
}

/// The header and the entries of the file are what version 0.1.0 wrote, before hosts had secrets.
fn a_configuration_without_secrets_loads_only_on_loopback(place: &Sandbox, address: SocketAddr) {
    let mut image = hex::decode(
        "524d49474154455701000000001000009931cdd753b041b7a0891e7b9ae1ecea\
         744fc9c10da9b91fe0294b0b33c9e3de93a4994d387e8cec3620550efac68f5d",
    )
    .unwrap();
    image.resize(4092, 0);
    image.extend([0x85, 0xea, 0xf5, 0x53]);
    image.resize(2 << 20, 0);
    fs::write(place.path("old"), image).unwrap();
    place.run(&format!("{RBD} import --no-progress old rbd/old"));
    let saved = include_str!("saved_without_secrets.json")
        .replace("KEY_FILE", place.path("key").to_str().unwrap());
    fs::write(place.path("near.json"), &saved).unwrap();
    fs::write(
        place.path("far.json"),
        saved.replace("127.0.0.1", "192.0.2.1"),
    )
    .unwrap();

    let refused = place.try_run(&serve(0, loopback(4420), "", "-c far.json"));
    assert_eq!(refused.status.code(), Some(1));
    assert_mentions(
        &String::from_utf8_lossy(&refused.stderr),
        &[
            "far.json",
            "has no secret",
            "--secret-file",
            "--allow-unauthenticated",
        ],
    );
    for (address, own, target) in [
        (loopback(4420), "", "-c near.json"),
        (address, "--allow-unauthenticated", "-c far.json"),
    ] {
        let mut gateway = Gateway::start(place, 0, address, own, target);
        let connection = gateway.connect("old", HOST).unwrap();
        assert_eq!(read(&connection.0, 0, 4096), [0; 4096]);
        drop(connection);
        let saved = place.run(&format!("{RPC} framework_get_config nvmf"));
        assert!(saved.contains("ffdhe2048") && !saved.contains("ffdhe8192"));
        gateway.process.stop();
    }
}

#[test]
fn an_address_that_would_admit_no_host_is_a_usage_error() {
    let place = place(60);
    for address in ["0.0.0.0:4420", "[::]:4420", "127.0.0.1:0"] {
        let output = place.try_run(&format!(
            "\"$RMI\" serve --ceph-conf absent --listen '{address}'"
        ));
        assert_eq!(output.status.code(), Some(2));
        assert_mentions(
            &String::from_utf8_lossy(&output.stderr),
            &["that hosts connect to"],
        );
    }
}

#[test]
#[ignore = "needs root; scripts/test runs it"]
fn needs_root_to_see_other_users_refused_on_loopback() {
    let (place, port) = (place(120), free_port());
    let saved = include_str!("saved_without_secrets.json").replace("4420", &port.to_string());
    let mut saved: serde_json::Value = serde_json::from_str(&saved).unwrap();
    saved["subsystems"][0]["config"][0] = json!({
        "method": "bdev_null_create", "params": { "name": "old", "num_blocks": 16, "block_size": 4096 },
    });
    fs::write(place.path("saved.json"), saved.to_string()).unwrap();
    // A connection to this listener could stay, and later ask for a volume on the same port.
    let discovery = json!({ "subsystems": [{ "subsystem": "nvmf", "config": [
        { "method": "nvmf_create_transport", "params": { "trtype": "TCP" } },
        { "method": "nvmf_subsystem_add_listener", "params": {
            "nqn": "nqn.2014-08.org.nvmexpress.discovery",
            "listen_address": { "trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": port.to_string() },
        } },
    ] }] });
    fs::write(place.path("discovery.json"), discovery.to_string()).unwrap();
    place.run("mkdir ceph; : >ceph/ceph.conf");
    // It sends NVMe/TCP's opening request, whose answer has 128 bytes.
    let is_answered = |uid: u32| {
        let request = r#"{ printf "\0\0\200\0\200"; head -c 123 /dev/zero; }"#;
        let script = format!(
            "exec 3<>/dev/tcp/127.0.0.1/{port}; echo connected; {request} >&3; head -c 128 <&3 | wc -c"
        );
        let output = place.try_run(&format!("cd /; setpriv --reuid {uid} bash -c '{script}'"));
        let output = String::from_utf8(output.stdout).unwrap();
        assert_mentions(&output, &["connected"]);
        output.contains("128")
    };
    for (options, file, expected) in [
        ("", "saved", [true, false, false]),
        ("", "discovery", [true, false, false]),
        ("--allow-user 4001", "saved", [true, true, false]),
        ("--allow-unauthenticated", "saved", [true, true, true]),
    ] {
        let config = format!("-c {file}.json");
        let mut gateway = Gateway::start(&place, 0, loopback(port), options, &config);
        assert_eq!([0, 4001, 4002].map(is_answered), expected, "{options}");
        gateway.process.stop();
        assert_eq!(
            gateway.process.log().contains("its uid is 4002"),
            !expected[2]
        );
    }
}
