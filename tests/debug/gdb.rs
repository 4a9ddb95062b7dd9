//! `scripts/rmi-gdb.py`, on a live process and on its core file.

use std::env;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rmi::Builder;
use rmi::sync::IVar;
use rustix::process::{Signal, getpid, kill_process};

use crate::dumps::{await_the_answer, hold_the_core};
use crate::support::*;

const MARK: &str = "RMI_TEST_UNDER_GDB";
const NAME: &str = "gdb::needs_gdb_to_list_threads_and_their_backtraces";

fn stop_in_the_debugger() {
    static ANSWER: IVar<u32> = IVar::new();
    // gdb's own `gcore` skips a whole mapping that has a guard region in it.
    rmi_testkit::kernel::without_guard_regions();
    run_with(builder(2).max_threads(8).stall_limit(None), || {
        let on = |name: &str| Builder::new().name(name.to_owned()).reactor(1);
        let (started, has_started) = rmi::sync::oneshot();
        on("reader\x1b")
            .spawn(|| await_the_answer(&ANSWER))
            .unwrap();
        on("hog")
            .spawn(|| (started.write(()), hold_the_core(&AtomicBool::new(true))))
            .unwrap();
        has_started.read().unwrap();
        rmi::sleep(SHORT * 20);
        kill_process(getpid(), Signal::ABORT).unwrap();
        ANSWER.read();
    });
}

#[test]
#[ignore = "needs gdb; scripts/test runs it"]
fn needs_gdb_to_list_threads_and_their_backtraces() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(180));
    if env::var_os(MARK).is_some() {
        return stop_in_the_debugger();
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = concat!("source ", env!("CARGO_MANIFEST_DIR"), "/scripts/rmi-gdb.py");
    let live = [
        &*format!("run {NAME} --exact --include-ignored"),
        "gcore core",
    ];
    for start in [&live[..], &["core-file core"]] {
        let commands = start
            .iter()
            .chain([&source, &"rmi threads", &"rmi bt", &"rmi bt 99"]);
        let output = Command::new("gdb")
            .args(["--batch", "--nx", "-iex", "set debuginfod enabled off"])
            .args(commands.flat_map(|&command| ["-ex", command]))
            .arg(env::current_exe().unwrap())
            .current_dir(&folder)
            .env(MARK, "1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let reader = format!(
            "'reader\\x1b' on reactor 1 of runtime 1, spawned at {}",
            file!()
        );
        assert_mentions(
            &text,
            &[
                &reader,
                "parked in IVar::read at tests/debug/dumps.rs",
                ": running",
                "no thread 99",
            ],
        );
        let backtrace_of = |name: &str| {
            let lines = text.rsplit_once(name).unwrap().1.lines().skip(1);
            Vec::from_iter(lines.take_while(|line| !line.contains(" of runtime "))).join("\n")
        };
        assert_mentions(backtrace_of("'reader"), &["await_the_answer"]);
        assert_mentions(backtrace_of("'hog'"), &["hold_the_core"]);
    }
}
