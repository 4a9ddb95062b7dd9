//! The `rmi` command, run as a user would.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

/// Runs the command under `timeout`, so that a hung one does not outlive its test.
fn rmi(arguments: &str) -> Output {
    let mut command = Command::new("timeout");
    command.args(["120", env!("CARGO_BIN_EXE_rmi")]);
    command.args(arguments.split(' ')).output().unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn json(arguments: &str) -> (Value, String) {
    let output = rmi(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", stderr(&output));
    (
        serde_json::from_slice(&output.stdout).unwrap(),
        stderr(&output),
    )
}

#[test]
fn bench_io_measures_a_file_and_does_not_overwrite_it_unasked() {
    let (_limit, file) = (
        rmi_testkit::time_limit(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&file, vec![7; 1 << 16]).unwrap();
    let run = |arguments: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_rmi"));
        command
            .args(["bench", "io", "-t", "0.1", "--json", "--file"])
            .arg(file.path());
        command.args(arguments.split(' ')).output().unwrap()
    };
    let report: serde_json::Value = serde_json::from_slice(&run("-q 4").stdout).unwrap();
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert!(
        figure("iops") > 0.0 && figure("p50_us") > 0.0 && figure("p50_us") <= figure("p999_us")
    );
    for refused in ["-w write", "--size 100", "--size 1M", "--size 0", "-q 0"] {
        assert_eq!(run(refused).status.code(), Some(2), "{refused}");
    }
    assert!(std::fs::read(&file).unwrap() == vec![7; 1 << 16]);
    assert!(run("-w write --overwrite").status.success());
    assert!(std::fs::read(&file).unwrap() != vec![7; 1 << 16]);
}

#[test]
fn bench_io_refuses_a_memory_disk_that_is_too_large_or_empty() {
    for (size, cause) in [("1000T", "is available"), ("0", "at least one block")] {
        let output = rmi(&format!("bench io --memory {size}"));
        let message = stderr(&output);
        assert_eq!(output.status.code(), Some(2));
        assert!(message.contains("--memory") && message.contains(cause));
    }
}

#[test]
fn the_sieve_counts_the_primes_with_any_queue() {
    for queue in ["spsc", "mpmc"] {
        for capacity in [0, 1, 64] {
            let options = format!("--limit 20k --filters 40 --queue {queue} --capacity {capacity}");
            let (report, stderr) = json(&format!("bench prime {options}"));
            assert_eq!(report["primes"], 2262, "{options}");
            assert!(report["seconds"].as_f64().unwrap() > 0.0);
            assert!(!stderr.contains("warning"), "{stderr}");
        }
    }
}

#[test]
#[cfg(not(debug_assertions))]
fn the_sieve_counts_the_primes_to_a_million() {
    let (report, _) = json("bench prime --limit 1M --filters 1000");
    assert_eq!(report["primes"], 78_498);
}

#[test]
fn the_sieve_handles_its_smallest_inputs() {
    for (limit, filters, primes) in [(0, 5, 0), (1, 5, 0), (2, 5, 1), (3, 0, 2), (100, 999, 25)] {
        let (report, _) = json(&format!("bench prime --limit {limit} --filters {filters}"));
        assert_eq!(report["primes"], primes, "{limit}, {filters}");
    }
}

#[test]
fn too_few_filters_get_a_warning_from_the_first_composite_on() {
    let (report, stderr) = json("bench prime --limit 48 --filters 3");
    assert!(report["primes"] == 15 && !stderr.contains("warning"));
    let (report, stderr) = json("bench prime --limit 49 --filters 3");
    assert!(report["primes"] == 16 && stderr.contains("not all prime"));
}

#[test]
fn bad_options_exit_with_2_and_name_the_cause() {
    for (arguments, cause) in [
        ("bench prime --cores=", "no cores"),
        ("bench prime --cores 0x0", "no cores"),
        ("bench prime --cores 4000", "CPU 4000 is absent"),
        ("bench prime --stack-size 1k", "stack_size is 1024"),
        (
            "bench prime --filters 20k",
            "20000 filters need 20002 threads",
        ),
        ("bench prime --capacity 1G", "--capacity"),
        ("bench prime --limit ten", "not a number"),
        ("bench prime --queue lifo", "spsc, mpmc"),
        ("bench rtt --cores 4000", "CPU 4000 is absent"),
    ] {
        let output = rmi(arguments);
        assert_eq!(output.status.code(), Some(2), "{arguments}");
        assert!(stderr(&output).contains(cause), "{}", stderr(&output));
        assert!(output.stdout.is_empty());
    }
}

#[test]
fn the_round_trip_reports_every_queue_or_asks_for_a_second_core() {
    let (sieve, _) = json("bench prime --limit 2");
    let cores = sieve["cores"].as_array().unwrap();
    let alone = rmi(&format!("bench rtt --cores {}", cores[0]));
    assert!(alone.status.code() == Some(2) && stderr(&alone).contains("two or more cores"));
    let Some(second) = cores.get(1) else { return };

    let (report, _) = json(&format!("bench rtt --cores {},{second}", cores[0]));
    let rows = report["rows"].as_array().unwrap();
    for queue in ["rmi", "floor", "vyukov", "crossbeam-array"] {
        let row = rows.iter().find(|row| row["queue"] == queue).unwrap();
        let [p50, p99] = ["p50_ns", "p99_ns"].map(|key| row[key].as_u64().unwrap());
        assert!(0 < p50 && p50 <= p99, "{row}");
    }
}

#[test]
fn help_has_examples() {
    for (command, first) in [
        ("", "serve"),
        ("serve", "serve"),
        ("bench io", "bench io"),
        ("bench prime", "bench prime"),
        ("bench rtt", "bench rtt"),
    ] {
        let output = rmi(format!("{command} --help").trim_start());
        assert!(output.status.success());
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(
            text.contains(&format!("Examples:\n  rmi {first}")),
            "{text}"
        );
    }
}

#[test]
fn bench_rdma_compares_dedicated_and_shared_links_for_each_kind_of_work() {
    let _limit = rmi_testkit::time_limit();
    let (report, _) = json("bench rdma --transport tcp --pairs 1,3 --time 0.01");
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(
        (report["transport"].as_str(), rows.len()),
        (Some("tcp"), 5 * 2 * 2)
    );
    assert_eq!(
        [&rows[19]["work"], &rows[19]["links"]],
        ["write-8k", "shared"]
    );
    assert!(
        rows.iter()
            .all(|row| row["p50_us"].as_f64() > Some(0.0) && row["operations"].as_u64() > Some(0))
    );
    for refused in [
        "--pairs 65",
        "--transport roce",
        "--listen 0.0.0.0:0",
        "--connect nowhere",
        "--key-file /dev/null",
    ] {
        assert_eq!(
            rmi(&format!("bench rdma {refused}")).status.code(),
            Some(2),
            "{refused}"
        );
    }
}

#[test]
fn bench_rdma_joins_two_processes_that_have_the_same_key() {
    let (_limit, folder) = (rmi_testkit::time_limit(), tempfile::tempdir().unwrap());
    let key = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        format!(
            "bench rdma --transport tcp --key-file {}",
            folder.path().join(name).display()
        )
    };
    let mut server = Command::new("timeout");
    server
        .args(["60", env!("CARGO_BIN_EXE_rmi")])
        .args(key("unix", "0123456789abcdef\n").split(' '));
    let mut server = server
        .args(["--listen", "127.0.0.1:0"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(server.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let run = format!(
        "--connect {} --work message --pairs 2 --time 0.01",
        line.rsplit(' ').next().unwrap()
    );
    assert!(
        stderr(&rmi(&format!("{} {run}", key("other", "fedcba9876543210"))))
            .contains("different keys")
    );
    let (report, _) = json(&format!(
        "{} {run}",
        key("windows", "\u{FEFF}0123456789abcdef\r\n")
    ));
    assert_eq!(report["rows"].as_array().unwrap().len(), 2);
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&server),
        rustix::process::Signal::TERM,
    )
    .unwrap();
    assert!(server.wait().unwrap().success());
}
