//! `Handle::stats`, and the control socket.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::Handle;
use rmi::debug::{ControlSocket, Dump, ReactorStats, Stats};
use rmi::net::UnixStream;
use rmi::poller::{Activity, PollGroup};

use crate::dumps::hold_the_core;
use crate::support::*;

fn total(figure: impl Fn(&ReactorStats) -> u64) -> u64 {
    Handle::current().stats().reactors.iter().map(figure).sum()
}

#[test]
fn a_held_reactor_shows_its_delay_and_overflows_its_lane() {
    run_with(builder(2).stall_limit(None), || {
        let (runtime, is_held) = (Handle::current(), &AtomicBool::new(true));
        while runtime.stats().reactors[1].sleep_seconds < 0.01 {
            rmi::sleep(SHORT);
        }
        rmi::scope(|s| {
            s.spawn_on(1, || hold_the_core(is_held));
            while runtime.stats().reactors[1].run_queue_delay_seconds < 0.25 {}
            (0..200).for_each(|_| drop(s.spawn_on(1, || ())));
            let stats = runtime.stats();
            assert!(
                stats.reactors[1].busy_seconds >= 0.25 && stats.reactors[0].lane_overflows >= 72
            );
            assert_eq!((stats.reactors[0].threads, stats.max_threads), (1, 16_384));
            is_held.store(false, SeqCst);
        });
        assert!(runtime.stats().reactors[1].tasks_finished >= 200);
        while total(|it| it.tasks_moved) == 0 {
            rmi::scope(|s| (0..100).for_each(|_| drop(s.spawn(|| ()))));
        }
    });
}

#[test]
fn io_is_counted_by_kind_and_names_stay_text_for_prometheus() {
    run(1, || {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        near.write_all(b"12345").unwrap();
        far.read_exact(&mut [0; 3]).unwrap();
        let file = rmi::fs::File::from(tempfile::tempfile().unwrap());
        file.write_all_at(&[1; 700], 0).unwrap();
        let _group = PollGroup::builder("a\"} 1\nrmi_x\\", || Activity::Idle)
            .start()
            .unwrap();
        let text = Handle::current().stats().to_prometheus();
        assert_mentions(
            &text,
            &[
                "# TYPE rmi_io_reads_total counter\n",
                "rmi_io_read_bytes_total{reactor=\"0\",kind=\"socket\"} 3\n",
                "rmi_io_written_bytes_total{reactor=\"0\",kind=\"socket\"} 5\n",
                "rmi_io_written_bytes_total{reactor=\"0\",kind=\"file\"} 700\n",
                r#"rmi_group_moves_total{group="1",name="a\"} 1\\nrmi_x\\"} 0"#,
            ],
        );
        let is_sample = |line: &str| {
            line.starts_with("rmi_") && line.rsplit(' ').next().unwrap().parse::<f64>().is_ok()
        };
        assert!(
            text.lines()
                .all(|line| line.starts_with("# ") || is_sample(line))
        );
    });
}

#[test]
fn the_control_socket_is_its_owners_and_outlasts_bad_clients() {
    run(1, || {
        let (folder, runtime) = (tempfile::tempdir().unwrap(), Handle::current());
        let path = folder.path().join("control");
        fs::write(&path, "precious").unwrap();
        assert_mentions(
            ControlSocket::open_at(&runtime, &path).unwrap_err(),
            &["control socket", "in use"],
        );
        assert_eq!(fs::read(&path).unwrap(), b"precious");
        fs::remove_file(&path).unwrap();
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());

        let socket = ControlSocket::open_at(&runtime, &path).unwrap();
        assert_eq!(
            fs::metadata(&path).unwrap().permissions().mode() & 0o777,
            0o600
        );
        assert!(ControlSocket::open_at(&runtime, &path).is_err());
        let ask = |request: &str| {
            let (mut client, mut reply) = (UnixStream::connect(&path).unwrap(), String::new());
            client.write_all(request.as_bytes()).unwrap();
            client.read_to_string(&mut reply).unwrap();
            reply
        };
        let _mute = UnixStream::connect(&path).unwrap();
        assert_mentions(ask("reboot\n"), &["error"]);
        assert_eq!(
            serde_json::from_str::<Stats>(&ask("stats\n"))
                .unwrap()
                .reactors
                .len(),
            1
        );
        assert_mentions(
            serde_json::from_str::<Dump>(&ask("dump\n")).unwrap(),
            &["UnixStream::read"],
        );
        drop(socket);
        assert!(!path.exists());
    });
}
