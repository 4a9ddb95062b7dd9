//! The order and the deadline of a shutdown.

use std::sync::Arc;
use std::time::Duration;

use rmi::block::{ErrorKind, Fault, Operation};
use rmi::spdk::{Bdev, Error, Registration};
use rmi_testkit::alone;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[test]
fn a_stack_goes_from_the_top_and_its_devices_are_flushed_and_dropped() {
    alone(|| {
        let (spdk, device) = (spdk_builder().start().unwrap(), faulty("disk"));
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        rpc(
            "bdev_lvol_create_lvstore",
            json!({ "bdev_name": "disk", "lvs_name": "pool" }),
        );
        rpc(
            "bdev_lvol_create",
            json!({ "lvs_name": "pool", "lvol_name": "one", "size_in_mib": 4 }),
        );
        let volume = Bdev::open("pool/one").unwrap();
        write(&volume, 0, 0xAB).unwrap();
        let reader = spdk.handle().spawn_on(1, move || {
            std::iter::repeat_with(|| read(&volume, 0)).find_map(Result::err)
        });
        spdk.shutdown(LONG).unwrap();
        assert_eq!(reader.join().unwrap().unwrap().kind(), ErrorKind::Offline);
        assert_eq!(Arc::strong_count(&device), 1);
        assert!((0..8).any(|cluster| read(device.get_ref(), cluster << 22).unwrap() == 0xAB));
    });
}

#[test]
fn a_leaked_handle_is_named_and_stays_safe() {
    alone(|| {
        let spdk = spdk_builder().start().unwrap();
        malloc("disk", 1);
        let leaked = Bdev::open("disk").unwrap();
        write(&leaked, 0, 1).unwrap();
        let error = spdk.shutdown(LONG).unwrap_err();
        assert!(matches!(error, Error::Leaked { .. }));
        assert_mentions(error, &["the bdev `disk`", file!()]);
        assert_eq!(read(&leaked, 0).unwrap_err().kind(), ErrorKind::Offline);
    });
}

#[test]
fn a_stuck_request_ends_the_shutdown_at_its_deadline_and_the_process_exits() {
    alone(|| {
        let (spdk, device) = (spdk_builder().start().unwrap(), faulty("disk"));
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        device.inject(Fault::delay(10 * LONG).on([Operation::Read]));
        spdk.handle()
            .spawn(|| read(&Bdev::open("disk").unwrap(), 0));
        rmi_testkit::eventually(|| device.strikes() == 1);
        let error = spdk.shutdown(Duration::from_secs(1)).unwrap_err();
        assert_mentions(
            error,
            &["deadline", "finish their requests", "the bdev `disk`"],
        );
    });
}

#[test]
fn a_failed_last_flush_fails_the_shutdown() {
    alone(|| {
        let (spdk, device) = (spdk_builder().start().unwrap(), faulty("disk"));
        device.inject(Fault::error(ErrorKind::Io).on([Operation::Flush]));
        Registration::new("disk").register(device).unwrap();
        assert_mentions(
            spdk.shutdown(LONG).unwrap_err(),
            &["could not flush", "disk"],
        );
    });
}

#[test]
fn a_leak_makes_a_target_exit_with_a_failure_on_sigterm() {
    let output = rmi_testkit::in_child_process(|| {
        let folder = tempfile::tempdir().unwrap();
        let (socket, config) = (folder.path().join("rpc"), folder.path().join("config"));
        let leak = |()| {
            malloc("disk", 1);
            std::mem::forget(Bdev::open("disk")?);
            Ok(rmi::spdk::rpc::call::<bool>(
                "spdk_kill_instance",
                &json!({ "sig_name": "SIGTERM" }),
            )?)
        };
        std::fs::write(
            &config,
            r#"{"subsystems": [{"subsystem": "bdev", "config": [{"method": "leak"}]}]}"#,
        )
        .unwrap();
        let builder = spdk_builder()
            .rpc_method("leak", leak)
            .rpc_socket(socket)
            .config_file(config);
        assert_eq!(
            rmi::spdk::target::main_with(builder, ["target"]),
            std::process::ExitCode::FAILURE
        );
    });
    assert_mentions(
        String::from_utf8_lossy(&output.stderr),
        &["error: handles were leaked", "`disk`"],
    );
    assert!(output.status.success());
}

#[test]
fn a_removal_that_is_under_way_is_waited_for() {
    alone(|| {
        let (spdk, device) = (spdk_builder().start().unwrap(), faulty("disk"));
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        write(&device, 0, 7).unwrap();
        device.inject(Fault::delay(100 * SHORT).on([Operation::Flush]));
        let removal = spdk.handle().spawn(|| rmi::spdk::unregister("disk"));
        rmi_testkit::eventually(|| device.strikes() == 1);
        spdk.shutdown(LONG).unwrap();
        removal.join().unwrap().unwrap();
        assert_eq!(read(device.get_ref(), 0).unwrap(), 7);
    });
}
