//! A target that stops answering.

use std::time::Duration;

use rmi::Handle;
use rmi::block::{BlockDevice, Error, ErrorKind};
use rmi::io::IoBuf;
use rmi::spdk::nvme::{ConnectOptions, Controller};
use rmi::spdk::{Bdev, Spdk};
use rmi_testkit::process::{Sandbox, Served, Signal, free_port};
use serde_json::{Value, json};

use super::address_at;
use crate::rig::*;
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(2);
const IMPATIENT: ConnectOptions = ConnectOptions::new().with_timeout(TIMEOUT);

/// A buffer that was lent to a read that has failed.
pub struct Returned(IoBuf);

impl Returned {
    /// Reads until that fails.
    pub fn by(device: &impl BlockDevice) -> (Self, Error) {
        let mut buffer = IoBuf::new(4096);
        loop {
            if let Err(error) = device.read(0, buffer.bufs_mut()) {
                buffer.fill(0xEE);
                return (Self(buffer), error);
            }
        }
    }

    pub fn assert_untouched(&self) {
        assert!(self.0.iter().all(|&byte| byte == 0xEE));
    }
}

fn bdev_timeout() -> Value {
    let calls = rpc("framework_get_config", json!({ "name": "bdev" }));
    let mut calls = calls.as_array().unwrap().iter();
    let params = &calls
        .find(|it| it["method"] == "bdev_nvme_set_options")
        .unwrap()["params"];
    json!([params["timeout_us"], params["action_on_timeout"]])
}

#[test]
fn timeouts_have_defaults_and_limits() {
    run_spdk(|| {
        let set = |params| (rpc("bdev_nvme_set_options", params), bdev_timeout()).1;
        assert_eq!(bdev_timeout(), json!([30_000_000, "reset"]));
        // As in every file that `spdk_tgt` has saved.
        let saved = json!({ "timeout_us": 0, "action_on_timeout": "none" });
        assert_eq!(set(saved), json!([30_000_000, "reset"]));
        let slow = json!({ "keep_alive_timeout_ms": 60_000 });
        assert_eq!(set(slow), json!([120_000_000, "reset"]));
        let chosen = json!({ "timeout_us": 40_000_000, "action_on_timeout": "none" });
        assert_eq!(set(chosen), json!([40_000_000, "none"]));

        assert_eq!(ConnectOptions::new().timeout, Duration::from_secs(30));
        for timeout in [Duration::ZERO, Duration::MAX] {
            let options = ConnectOptions::new().with_timeout(timeout);
            let error = Controller::connect_with("0000:00:10.0", options).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert_mentions(error, &["100 ms to 30 minutes"]);
        }
    });
}

/// Starts `spdk_tgt` with one disk, and two listeners for it.
fn start_target(place: &Sandbox) -> (Served, [Value; 2]) {
    let listeners = [(); 2].map(|()| {
        json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": free_port().to_string() })
    });
    let call = |method: &str, params: Value| json!({ "method": method, "params": params });
    let listen = |it| {
        call(
            "nvmf_subsystem_add_listener",
            json!({ "nqn": NQN, "listen_address": it }),
        )
    };
    let disk = json!({ "name": "disk", "num_blocks": 256, "block_size": 4096 });
    let config = json!({ "subsystems": [
        { "subsystem": "bdev", "config": [call("bdev_malloc_create", disk)] },
        { "subsystem": "nvmf", "config": [
            call("nvmf_create_transport", json!({ "trtype": "TCP" })),
            call("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true })),
            call("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": { "bdev_name": "disk" } })),
            listen(&listeners[0]),
            listen(&listeners[1]),
        ] },
    ] });
    std::fs::write(place.path("target.json"), config.to_string()).unwrap();
    // It dies with this process even while it is stopped.
    let target = place.serve(&format!(
        "echo; exec setpriv --pdeathsig KILL spdk_tgt -c target.json -r $SOCKETS/rpc -m '[{}]' \
         -u --no-huge -s 1024 --disable-cpumask-locks >&2",
        affinity()[0]
    ));
    while std::net::TcpStream::connect(format!(
        "127.0.0.1:{}",
        listeners[1]["trsvcid"].as_str().unwrap()
    ))
    .is_err()
    {
        rmi::sleep(SHORT);
    }
    (target, listeners)
}

#[test]
#[ignore = "needs spdk_tgt; scripts/test runs it"]
fn needs_tools_to_freeze_a_target_whose_requests_then_fail() {
    run_with_spdk(
        |spdk| spdk.runtime(builder(2).stall_limit(None)),
        || {
            let place = Sandbox::new(env!("CARGO_TARGET_TMPDIR"), "", Duration::from_secs(120));
            let (target, [mut listener, other]) = start_target(&place);
            let (address, runtime) = (address_at(&listener), Handle::current());
            let disk = Controller::connect_with(&address, IMPATIENT)
                .unwrap()
                .namespace(1)
                .unwrap();
            let idle = Controller::connect_with(&address_at(&other), IMPATIENT).unwrap();
            (listener["name"], listener["subnqn"]) = ("remote".into(), NQN.into());
            rpc("bdev_nvme_attach_controller", listener);
            let bdev = Bdev::open("remoten1").unwrap();

            // A reactor that is too busy to poll does not make the target seem frozen.
            runtime.scope(|s| {
                s.spawn_on(0, || write(&disk, 0, 7).unwrap());
                s.spawn_on(0, || std::thread::sleep(TIMEOUT * 3 / 2));
            });
            assert_eq!(read(&bdev, 0).unwrap(), 7);

            target.signal(Signal::STOP);
            let returned = runtime.scope(|s| {
                let disk = &disk;
                let by_the_driver = [0, 1].map(|reactor| {
                    s.spawn_on(reactor, move || {
                        let (buffer, error) = Returned::by(disk);
                        assert_eq!(error.kind(), ErrorKind::Offline);
                        assert_mentions(error, &["within 2s", "connect again"]);
                        buffer
                    })
                });
                s.spawn_on(1, move || drop(idle));
                let [one, two] = by_the_driver;
                [
                    Returned::by(&bdev).0,
                    one.join().unwrap(),
                    two.join().unwrap(),
                ]
            });
            assert_eq!(disk.flush().unwrap_err().kind(), ErrorKind::Offline);
            drop(disk);

            // The target now finds the old reads in its sockets.
            target.signal(Signal::CONT);
            let disk = Controller::connect(&address).unwrap().namespace(1).unwrap();
            assert_eq!(read(&disk, 0).unwrap(), 7);
            while read(&bdev, 0).ok() != Some(7) {
                rmi::sleep(SHORT);
            }
            returned.iter().for_each(Returned::assert_untouched);
            drop(bdev);
            rpc("bdev_nvme_detach_controller", json!({ "name": "remote" }));

            drop(target);
            assert_mentions(Returned::by(&disk).1, &["connection to it was lost"]);
        },
    );
}

/// How many connections to `listener` their clients hold open.
fn connections_to(listener: &Value) -> usize {
    let port: u16 = listener["trsvcid"].as_str().unwrap().parse().unwrap();
    let peer_and_state = format!("0100007F:{port:04X} 01 ");
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    table.matches(&peer_and_state).count()
}

/// SPDK's memory is unmapped at the exit that follows a clean shutdown.
#[test]
#[ignore = "needs spdk_tgt; scripts/test runs it"]
fn needs_tools_to_see_a_shutdown_wait_for_a_detachment() {
    rmi_testkit::alone(|| {
        let place = Sandbox::new(env!("CARGO_TARGET_TMPDIR"), "", Duration::from_secs(120));
        let (target, [listener, _]) = start_target(&place);
        let spdk = Spdk::builder().pci(false).huge_pages(false);
        let spdk = spdk.runtime(builder(1)).start().unwrap();
        spdk.block_on(|| {
            let controller = Controller::connect_with(&address_at(&listener), IMPATIENT).unwrap();
            assert!(connections_to(&listener) > 0);
            target.signal(Signal::STOP);
            rmi_runtime::raw::waiting::in_scheduler_context(|| drop(controller));
        });
        spdk.shutdown(Duration::from_secs(60)).unwrap();
        assert_eq!(connections_to(&listener), 0);
        target.signal(Signal::CONT);
    });
}
