//! The methods that `spdk_tgt` has from the library whose reactors we replace.
#![allow(unsafe_code)]

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::methods::Invalid;
use super::table::is_closed;
use super::{
    Method, MethodResult, Schedulers, log_levels, reactors, register, scheduling, threads,
};
use crate::{Error, framework};

/// These are about SPDK's own reactors and its own log.
const UNAVAILABLE: &[&str] = &[
    "framework_monitor_context_switch",
    "framework_enable_cpumask_locks",
    "framework_disable_cpumask_locks",
    "log_enable_timestamps",
];

/// `rpc.py load_config` needs to know these, and skips them as being for the start.
const SKIPPED: &[&str] = &["scheduler_set_options", "fsdev_set_opts"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Kill {
    sig_name: String,
}

fn kill(Kill { sig_name }: Kill) -> MethodResult<()> {
    let signals = [
        ("INT", libc::SIGINT),
        ("TERM", libc::SIGTERM),
        ("QUIT", libc::SIGQUIT),
        ("HUP", libc::SIGHUP),
        ("KILL", libc::SIGKILL),
    ];
    let is_meant = |(name, number): &(&str, i32)| {
        sig_name == format!("SIG{name}") || sig_name == number.to_string()
    };
    let (_, number) = signals.into_iter().find(is_meant).ok_or_else(|| {
        Invalid(format!(
            "sig_name is `{sig_name}`, but must be SIGINT, SIGTERM, SIGQUIT, SIGHUP or SIGKILL"
        ))
    })?;
    if number == libc::SIGKILL {
        crate::host::host()?.runtime.remove_governor()?;
    }
    // SIGQUIT itself asks for a dump.
    signal_this_process(if number == libc::SIGQUIT {
        libc::SIGTERM
    } else {
        number
    });
    Ok(())
}

pub(crate) fn signal_this_process(signal: i32) {
    if let Some(signal) = rustix::process::Signal::from_named_raw(signal) {
        let _ = rustix::process::kill_process(rustix::process::getpid(), signal);
    }
}

fn start_init((): ()) -> MethodResult<()> {
    Ok(framework::start_deferred().ok_or("the start has begun already")??)
}

fn wait_init((): ()) -> MethodResult<()> {
    while !is_closed() {
        match framework::HAS_STARTED.read_timeout(Duration::from_millis(50)) {
            Some(true) => return Ok(()),
            Some(false) => return Err("SPDK's subsystems did not start".into()),
            None => {}
        }
    }
    Err("SPDK is shutting down".into())
}

pub(crate) fn register_built_in(schedulers: Schedulers) -> Result<(), Error> {
    let refuse =
        |_: Value| -> MethodResult<()> { Err("rmi's reactors do not have this method".into()) };
    let mut methods = vec![
        Method::new("framework_start_init", start_init).at_the_start(),
        Method::new("framework_wait_init", wait_init).at_any_time(),
        Method::new("spdk_kill_instance", kill),
        reactors::method(),
    ];
    methods.extend(UNAVAILABLE.iter().map(|&name| Method::new(name, refuse)));
    let unknown = SKIPPED
        .iter()
        .filter(|name| super::is_for_the_start(name).is_none());
    methods.extend(unknown.map(|&name| Method::new(name, refuse).at_the_start()));
    methods.extend(log_levels::methods());
    methods.extend(scheduling::methods(schedulers));
    methods.extend(threads::methods());
    register(methods)
}
