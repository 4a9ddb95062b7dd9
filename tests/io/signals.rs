//! Signals. Each test has a process to itself.

use std::os::unix::process::ExitStatusExt;

use rmi::CancelToken;
use rmi::signal::{Signal, Signals};
use rmi_testkit::{alone, in_child_process};
use rustix::process;

use crate::support::*;

fn raise(signal: process::Signal) {
    process::kill_process(process::getpid(), signal).unwrap();
}

#[test]
fn a_thread_waits_for_a_signal_while_its_reactor_runs_others() {
    alone(|| {
        run(1, || {
            let signals = Signals::new([Signal::Interrupt, Signal::Terminate]).unwrap();
            assert_eq!(
                (signals.try_wait(), signals.wait_timeout(SHORT).unwrap()),
                (None, None)
            );
            rmi::spawn(|| (rmi::sleep(SHORT), raise(process::Signal::TERM)));
            assert_eq!(signals.wait().unwrap().to_string(), "SIGTERM");
            let token = CancelToken::new();
            token.cancel();
            assert!(rmi::io::is_cancellation(
                &token.run(|| signals.wait()).unwrap_err()
            ));
        });
    });
}

#[test]
fn signals_that_come_before_the_wait_are_kept_for_every_watcher() {
    alone(|| {
        let both = [Signal::Interrupt, Signal::Hangup];
        let watchers = [Signals::new(both).unwrap(), Signals::new(both).unwrap()];
        raise(process::Signal::INT);
        raise(process::Signal::HUP);
        for watcher in watchers {
            let seen = [watcher.wait().unwrap(), watcher.wait().unwrap()];
            assert!(both.iter().all(|signal| seen.contains(signal)));
            assert_eq!(watcher.try_wait(), None);
        }
        assert_mentions(Signals::new([]).unwrap_err(), &["no signals"]);
    });
}

#[test]
fn a_signal_ends_the_process_again_once_nobody_watches() {
    let output = in_child_process(|| {
        drop(Signals::new([Signal::Terminate]).unwrap());
        let signals = Signals::new([Signal::Terminate]).unwrap();
        raise(process::Signal::TERM);
        eprintln!("caught {}", signals.wait().unwrap());
        drop(signals);
        raise(process::Signal::TERM);
        std::thread::sleep(LONG);
    });
    assert_mentions(String::from_utf8_lossy(&output.stderr), &["caught SIGTERM"]);
    assert_eq!(output.status.signal(), Some(libc::SIGTERM));
}
