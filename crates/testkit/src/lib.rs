//! Time limits, child processes and an NBD client for the tests of `rmi`.

pub mod allocations;
pub mod kernel;
pub mod layers;
pub mod nbd;
pub mod process;

use std::io::Write;
use std::process::{Command, Output};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, io, thread};

/// Ends the process, naming the test, unless it is dropped in time.
#[must_use = "the limit ends when this is dropped"]
pub struct TimeLimit(#[allow(dead_code, reason = "dropping it is the signal")] Sender<()>);

/// Gives the calling test a minute.
pub fn time_limit() -> TimeLimit {
    time_limit_of(Duration::from_secs(60))
}

/// Gives the calling test `limit`.
pub fn time_limit_of(limit: Duration) -> TimeLimit {
    let test = test_name();
    let (alive, watched) = mpsc::channel();
    thread::spawn(move || {
        if watched.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
            // Not `eprintln!`, whose output the test harness would keep.
            let _ = writeln!(io::stderr(), "test {test} ran past its limit of {limit:?}");
            std::process::abort();
        }
    });
    TimeLimit(alive)
}

/// Blocks until `condition` holds, for what no event tells of. The test's limit ends the wait.
pub fn eventually(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

fn test_name() -> String {
    thread::current().name().unwrap_or("?").to_owned()
}

/// Runs the calling test again in a process of its own, where it calls `body` and nothing after
/// it. Returns that process's status and output.
///
/// # Panics
/// If that process did not reach `body`, as when the calling thread is not named after a test.
pub fn in_child_process(body: impl FnOnce()) -> Output {
    const MARK: &str = "RMI_TEST_CHILD";
    const PROOF: &str = "the child has reached the test's body\n";
    let _limit = time_limit();
    if env::var_os(MARK).is_some() {
        print!("{PROOF}");
        body();
        std::process::exit(0);
    }
    // An emulator does not follow a program into the ones that it starts.
    let emulator = env::var("RMI_TEST_EMULATOR").unwrap_or_default();
    let output = Command::new("env")
        .args(emulator.split_whitespace())
        .arg(env::current_exe().expect("the test binary has a path"))
        .args([&test_name(), "--exact", "--nocapture", "--include-ignored"])
        .env(MARK, "1")
        .env("RUST_BACKTRACE", "full")
        .output()
        .expect("the test binary can be run");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(
        stdout.contains(PROOF),
        "the child ran no test:\n{stdout}{stderr}"
    );
    output
}

/// Like [`in_child_process`], for a body that must succeed. Returns what it wrote to stderr.
pub fn alone(body: impl FnOnce()) -> String {
    let output = in_child_process(body);
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{}:\n{stderr}", output.status);
    stderr
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_child_that_runs_no_test_is_a_failure() {
        let caller = std::thread::Builder::new().name("no such test".into());
        let outcome = caller.spawn(|| super::alone(|| ())).unwrap().join();
        let message = outcome.unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("ran no test"), "{message}");
    }

    #[test]
    fn a_child_runs_the_body() {
        assert_eq!(super::alone(|| eprint!("here")), "here");
    }
}
