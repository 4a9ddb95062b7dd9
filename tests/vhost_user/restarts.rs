//! Stopping a server, and starting another under the same guest.

use std::io::ErrorKind;
use std::time::Duration;

use rmi::block::{DeviceId, MemoryDevice};
use rmi::vhost_user::Server;
use rmi_testkit::eventually;
use vhost::VhostBackend;
use vhost::vhost_user::Frontend;

use crate::rig::*;

#[test]
fn the_next_server_does_exactly_the_requests_that_were_not_answered() {
    let (rig, spy) = (Rig::new(), spy());
    let (server, mut guest) = (rig.serve(&spy), rig.guest(2));
    let queue = &mut guest.queues[1];
    queue.submit(0, IN, SLOW, &[(DATA, 512)]);
    queue.submit(3, OUT, 0, &[(2 * DATA, 512)]);
    queue.submit(6, IN, SLOW, &[(DATA, 1024)]);
    assert_eq!(queue.answer(), Some((3, 1, OK)));
    eventually(|| spy.call_count() == 3);
    assert_eq!(
        server.shutdown(Duration::ZERO).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    // Both reads are cancelled, and the device is flushed.
    eventually(|| spy.call_count() == 6);
    assert!(!guest.queues[1].has_answer());

    guest.queues[1].submit(9, FLUSH, 0, &[]);
    spy.take_calls();
    spy.gate.write(()).unwrap();
    let _server = rig.serve(&spy);
    guest.connect(&rig.path).unwrap();
    let answers = [(); 3].map(|()| guest.queues[1].answer().unwrap());
    assert_eq!(answers, [(0, 513, OK), (6, 1025, OK), (9, 1, OK)]);
    assert_eq!(
        spy.take_calls(),
        [
            format!("read {SLOW} 512"),
            format!("read {SLOW} 1024"),
            "flush".to_owned()
        ]
    );
}

#[test]
fn a_shutdown_answers_what_has_begun_and_then_flushes() {
    let (rig, spy) = (Rig::new(), spy());
    let (server, mut guest) = (rig.serve(&spy), rig.guest(1));
    guest.queues[0].submit(0, IN, SLOW, &[(DATA, 512)]);
    eventually(|| spy.call_count() == 1);
    let stopping = rig.runtime.spawn(|| server.shutdown(LONG));
    eventually(|| !rig.path.exists());
    spy.gate.write(()).unwrap();
    stopping.join().unwrap().unwrap();
    assert_eq!(guest.queues[0].answer(), Some((0, 513, OK)));
    assert_eq!(spy.take_calls()[1..], ["flush"]);
    assert_eq!(std::sync::Arc::strong_count(&spy), 1);
}

#[test]
fn a_runtime_that_stops_leaves_running_requests_to_the_next_server() {
    let (rig, spy) = (Rig::new(), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(1));
    guest.queues[0].submit(0, IN, SLOW, &[(DATA, 512)]);
    eventually(|| spy.call_count() == 1);
    rig.runtime.shutdown(LONG).unwrap();
    assert_eq!(spy.take_calls()[1..], ["cancelled", "flush"]);
    assert!(!guest.queues[0].has_answer());
}

#[test]
fn a_guest_is_not_given_another_disk_in_place_of_its_own() {
    let (rig, own) = (Rig::new(), spy());
    let (server, mut guest) = (rig.serve(&own), rig.guest(1));
    server.shutdown(LONG).unwrap();
    let server = rig.serve(&spy());
    assert!(guest.connect(&rig.path).is_err());
    server.shutdown(LONG).unwrap();
    let _server = rig.serve(&own);
    guest.connect(&rig.path).unwrap();
    guest.assert_served();
}

#[test]
fn a_queue_that_the_vmm_stops_first_ends_its_requests() {
    let (rig, spy) = (Rig::new(), spy());
    let (_server, mut guest) = (rig.serve(&spy), rig.guest(1));
    guest.assert_served();
    guest.queues[0].submit(0, IN, SLOW, &[(DATA, 512)]);
    eventually(|| spy.call_count() == 3);
    let position = std::thread::scope(|s| {
        s.spawn(|| (std::thread::sleep(SHORT), spy.gate.write(())));
        guest.vmm.as_ref().unwrap().get_vring_base(0).unwrap()
    });
    assert!(position == 3 && guest.queues[0].has_answer());
}

#[test]
fn a_guest_is_not_given_its_disk_in_a_shape_that_would_fail_its_requests() {
    let (rig, id) = (Rig::new(), DeviceId::from_name("disk"));
    let serve = |size: u64, block, is_read_only| {
        let device = MemoryDevice::new(size << 20, block).unwrap().with_id(id);
        rig.try_start(Server::builder(device).read_only(is_read_only))
            .unwrap()
    };
    let (server, mut guest) = (serve(2, 512, false), rig.guest(1));
    server.shutdown(LONG).unwrap();
    for (size, block, is_taken) in [(1, 512, false), (2, 4096, false), (3, 512, true)] {
        let server = serve(size, block, false);
        assert_eq!(guest.connect(&rig.path).is_ok(), is_taken, "{size} {block}");
        server.shutdown(LONG).unwrap();
    }
    let _server = serve(2, 512, true);
    let (features, vmm) = (guest.features, Frontend::connect(&rig.path, 1).unwrap());
    vmm.set_features(features).unwrap();
    assert!(vmm.get_features().is_err());
}

#[test]
fn a_vmm_that_stops_a_queue_during_a_shutdown_waits_for_its_requests() {
    let (rig, spy) = (Rig::new(), spy());
    let (server, mut guest) = (rig.serve(&spy), rig.guest(1));
    guest.queues[0].submit(0, IN, SLOW, &[(DATA, 512)]);
    eventually(|| spy.call_count() == 1);
    let stopping = rig.runtime.spawn(|| server.shutdown(LONG));
    eventually(|| !rig.path.exists());
    std::thread::scope(|s| {
        s.spawn(|| (std::thread::sleep(4 * SHORT), spy.gate.write(())));
        std::thread::sleep(SHORT);
        drop(guest.vmm.as_ref().unwrap().get_vring_base(0));
        assert!(guest.queues[0].has_answer());
    });
    stopping.join().unwrap().unwrap();
}
