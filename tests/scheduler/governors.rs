//! Governors. The machines that run these tests need no frequency control.

use std::path::Path;
use std::{fs, io};

use rmi::Handle;
use rmi::scheduler::{CpuFreq, Dynamic, Frequencies, Governor};
use rmi::sync::queue::{self, Sender};

use crate::live::plan;
use crate::support::*;
use crate::sysfs::{FOUND, add_policy, cap};

#[test]
fn cpufreq_follows_the_scheduler_and_a_shutdown_restores_it() {
    let (root, cpu) = (tempfile::tempdir().unwrap(), affinity()[0]);
    let root = root.path();
    add_policy(root, &[cpu], Some("3000000 2000000 1000000 \n"));
    run(1, || {
        let runtime = Handle::current();
        runtime.set_governor(CpuFreq::at(root)).unwrap();
        for (speed, khz) in [
            (100, 3_000_000),
            (0, 1_000_000),
            (34, 2_000_000),
            (67, 3_000_000),
        ] {
            plan(move |_, decisions| _ = decisions.set_speed(0, speed));
            assert_eq!(cap(root, cpu), khz);
        }
        let status = runtime.scheduler_status().unwrap().governor.unwrap();
        let frequencies = Frequencies::new([1_000_000, 2_000_000, 3_000_000], 2_345_678);
        assert_eq!(
            (&*status.name, status.cores),
            ("cpufreq", vec![frequencies])
        );
        runtime.remove_governor().unwrap();
        assert_eq!(cap(root, cpu), FOUND);

        runtime.set_governor(CpuFreq::at(root)).unwrap();
        runtime.set_governor(CpuFreq::at(root)).unwrap();
        runtime.set_scheduler_period(SHORT).unwrap();
        runtime.set_scheduler(Dynamic::new()).unwrap();
        while (cap(root, cpu), runtime.metrics().unwrap().cores[0].speed) != (1_000_000, 33) {
            rmi::sleep(SHORT);
        }
    });
    assert_eq!(cap(root, cpu), FOUND);
}

#[test]
fn cpus_that_share_a_policy_get_the_highest_wish_and_one_governor() {
    let (_limit, root) = (time_limit(), tempfile::tempdir().unwrap());
    let root = root.path();
    add_policy(root, &[4, 5], None);
    add_policy(root, &[6], None);
    let (mut governor, mut second) = (CpuFreq::at(root), CpuFreq::at(root));
    governor.start(&[4, 5]).unwrap();
    assert_eq!(governor.frequencies(5).unwrap().available.len(), 21);
    governor.set_frequency(4, 2_500_000).unwrap();
    governor.set_frequency(5, 1_200_000).unwrap();
    assert_eq!(cap(root, 5), 2_500_000);
    assert_mentions(second.start(&[6, 5]).unwrap_err(), &["governs CPU 5"]);
    assert_eq!(cap(root, 5), 2_500_000);
    drop(governor);
    assert_eq!(cap(root, 5), FOUND);
    CpuFreq::at(root).start(&[5, 6]).unwrap();
}

#[test]
fn no_frequency_control_is_a_clear_error_and_the_previous_governor_stays() {
    let (root, cpu) = (tempfile::tempdir().unwrap(), affinity()[0]);
    let [good, damaged] = ["good", "damaged"].map(|it| root.path().join(it));
    [&good, &damaged]
        .into_iter()
        .for_each(|it| add_policy(it, &[cpu], None));
    fs::write(
        damaged.join(format!("cpu{cpu}/cpufreq/cpuinfo_max_freq")),
        "<unknown>",
    )
    .unwrap();
    run(1, || {
        let runtime = Handle::current();
        runtime.set_governor(CpuFreq::at(&good)).unwrap();
        plan(|_, decisions| _ = decisions.set_speed(0, 50));
        let error = runtime.set_governor(CpuFreq::at(root.path())).unwrap_err();
        assert_mentions(
            &error,
            &["`cpufreq`", &format!("CPU {cpu} has no frequency control")],
        );
        assert_eq!(io::Error::from(error).kind(), io::ErrorKind::Unsupported);
        let error = runtime.set_governor(CpuFreq::at(&damaged)).unwrap_err();
        assert_mentions(error, &["cpuinfo_max_freq", "no frequency"]);
        assert_eq!((cap(&good, cpu), cap(&damaged, cpu)), (1_500_000, FOUND));
    });
}

#[test]
fn an_exit_without_a_shutdown_restores_the_frequencies() {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cpufreq-at-exit");
    let cpu = affinity()[0];
    rmi_testkit::alone(|| {
        drop(fs::remove_dir_all(&root));
        add_policy(&root, &[cpu], None);
        run(1, || {
            Handle::current().set_governor(CpuFreq::at(&root)).unwrap();
            plan(|_, decisions| _ = decisions.set_speed(0, 0));
            assert_eq!(cap(&root, cpu), 1_000_000);
            std::process::exit(0);
        });
    });
    assert_eq!(cap(&root, cpu), FOUND);
}

/// Refuses its lowest frequency.
struct Logged(Sender<String>);

impl Governor for Logged {
    fn name(&self) -> &str {
        "logged"
    }

    fn start(&mut self, cpus: &[usize]) -> io::Result<()> {
        self.0
            .send(format!("start {}", cpus.len()))
            .map_err(io::Error::other)
    }

    fn frequencies(&mut self, _: usize) -> io::Result<Frequencies> {
        Ok(Frequencies::new([100, 10, 50], 50))
    }

    fn set_frequency(&mut self, _: usize, khz: u32) -> io::Result<()> {
        self.0
            .send(format!("set {khz}"))
            .map_err(io::Error::other)?;
        (khz > 10).then_some(()).ok_or(io::Error::other("too slow"))
    }

    fn stop(&mut self) -> io::Result<()> {
        self.0.send("stop".to_owned()).map_err(io::Error::other)
    }
}

#[test]
fn a_users_governor_hears_of_changes_and_is_stopped_when_it_fails() {
    let (log, logged) = queue::unbounded();
    let (builder, reports) = reporting(rmi::Runtime::builder().cores([affinity()[0]; 2]));
    run_with(builder, || {
        Handle::current().set_governor(Logged(log)).unwrap();
        for speeds in [[0, 100], [40, 0], [0, 50], [0, 0]] {
            plan(move |_, decisions| _ = decisions.set_speed(0, speeds[0]).set_speed(1, speeds[1]));
        }
        assert!(
            Handle::current()
                .scheduler_status()
                .unwrap()
                .governor
                .is_none()
        );
    });
    assert_eq!(
        Vec::from_iter(logged),
        ["start 1", "set 100", "set 50", "set 10", "stop"]
    );
    assert_mentions(reports.try_recv().unwrap(), &["`logged`", "too slow"]);
}
