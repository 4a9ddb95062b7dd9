//! The methods that `spdk_tgt` has from the library whose reactors we replace.
#![allow(unsafe_code)]

use std::ffi::CString;

use serde::Deserialize;
use serde_json::Value;

use super::{Method, MethodResult, register};
use crate::{Error, sys};

/// These are about SPDK's own reactors and schedulers.
const UNAVAILABLE: &[&str] = &[
    "framework_get_reactors",
    "framework_get_scheduler",
    "framework_get_governor",
    "framework_monitor_context_switch",
    "framework_enable_cpumask_locks",
    "framework_disable_cpumask_locks",
    "thread_set_cpumask",
    "thread_get_stats",
    "thread_get_pollers",
    "thread_get_io_channels",
];

/// `rpc.py load_config` needs to know these, and skips them as being for the start.
const SKIPPED: &[&str] = &[
    "framework_start_init",
    "framework_set_scheduler",
    "scheduler_set_options",
    "fsdev_set_opts",
];

#[derive(Deserialize)]
struct Kill {
    sig_name: String,
}

#[derive(Deserialize)]
struct Flag {
    flag: String,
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
    let (_, number) = signals
        .into_iter()
        .find(is_meant)
        .ok_or("sig_name is SIGINT, SIGTERM, SIGQUIT, SIGHUP or SIGKILL")?;
    // SAFETY: the calls take no pointers.
    unsafe { libc::kill(libc::getpid(), number) };
    Ok(())
}

fn set_log_flag(Flag { flag }: Flag, is_on: bool) -> MethodResult<()> {
    let name = CString::new(&*flag)?;
    let change = if is_on {
        sys::spdk_log_set_flag
    } else {
        sys::spdk_log_clear_flag
    };
    // SAFETY: SPDK only reads the name.
    match crate::dispatch::on_app_thread(|| unsafe { change(name.as_ptr()) })? {
        0 => Ok(()),
        _ => Err(format!("there is no log flag `{flag}`").into()),
    }
}

pub(crate) fn register_built_in() -> Result<(), Error> {
    let refuse =
        |_: Value| -> MethodResult<()> { Err("rmi's reactors do not have this method".into()) };
    let mut methods = Vec::from_iter(
        UNAVAILABLE
            .iter()
            .map(|&name| Method::new(name.to_owned(), refuse)),
    );
    for &name in SKIPPED
        .iter()
        .filter(|name| super::is_for_the_start(name).is_none())
    {
        let mut method = Method::new(name.to_owned(), refuse);
        method.state = sys::SPDK_RPC_STARTUP;
        methods.push(method);
    }
    methods.extend([
        // The socket opens only after the start.
        Method::new("framework_wait_init".to_owned(), |()| Ok(())),
        Method::new("spdk_kill_instance".to_owned(), kill),
        Method::new("log_set_flag".to_owned(), |flag| set_log_flag(flag, true)),
        Method::new("log_clear_flag".to_owned(), |flag| {
            set_log_flag(flag, false)
        }),
    ]);
    register(methods)
}
