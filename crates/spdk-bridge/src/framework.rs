//! Starting and stopping SPDK's subsystems, in the order that `spdk_tgt` has.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi_runtime::raw::hosting::excuse_stalls;
use rmi_sync::IVar;
use serde_json::Value;

use crate::config::{Call, Config};
use crate::dispatch::{self, Done, call, on_app_thread};
use crate::lock::Locked;
use crate::log::Mark;
use crate::{Error, export, keys, pools, rpc, sys};

/// `spdk_tgt` has these, and so the files that it saves do. They cannot be hosted.
const LEFT_OUT: &[&str] = &["ublk", "fsdev", "vfio_user_target"];

/// Only the app thread changes these.
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);

/// Whether the subsystems started, and the whole configuration was applied.
pub(crate) static HAS_STARTED: IVar<bool> = IVar::new();

type Deferred = (Config, fn(&Error));
static DEFERRED: Mutex<Option<Deferred>> = Mutex::new(None);

/// On the app thread, the answer holds until the caller returns to SPDK.
pub(crate) fn check_running() -> Result<(), Error> {
    IS_RUNNING
        .load(SeqCst)
        .then_some(())
        .ok_or(Error::NotRunning)
}

/// Parks until no module is examining a bdev.
#[track_caller]
pub(crate) fn wait_for_examine() -> Result<(), Error> {
    call(|done| match check_running() {
        // SAFETY: the bdev layer is running, and the callback takes the argument.
        Ok(()) => drop(unsafe {
            sys::spdk_bdev_wait_for_examine(Some(dispatch::finish), done.into_raw())
        }),
        Err(_) => done.finish(()),
    })
}

fn nvme_options() -> sys::spdk_bdev_nvme_opts {
    let mut options = sys::spdk_bdev_nvme_opts::default();
    // SAFETY: SPDK writes within the size.
    unsafe { sys::spdk_bdev_nvme_get_opts(&mut options, size_of::<sys::spdk_bdev_nvme_opts>()) };
    options
}

/// Without this option, an NVMe bdev answers a flush and does not send it.
pub(crate) fn sends_nvme_flushes() -> bool {
    nvme_options().enable_flush
}

/// Files that `spdk_tgt` has saved and `rpc.py bdev_nvme_set_options` turn them off, though nobody
/// chose that. The caller is the app thread. SPDK refuses once a controller has been attached.
pub(crate) fn turn_nvme_flushes_on() {
    let mut options = nvme_options();
    if !std::mem::replace(&mut options.enable_flush, true) {
        // SAFETY: SPDK copies the options.
        unsafe { sys::spdk_bdev_nvme_set_opts(&options) };
    }
    crate::nvme::give_bdevs_a_timeout();
}

unsafe extern "C" fn on_started(status: c_int, done: *mut c_void) {
    IS_RUNNING.store(status == 0, SeqCst);
    // SAFETY: this is the app thread, and `start` passes a `Done<i32>`.
    unsafe {
        if status == 0 {
            sys::spdk_rpc_set_state(sys::SPDK_RPC_RUNTIME);
        }
        Done::from_raw(done).finish(status);
    }
}

/// Applies what the configuration has for the start, and returns the rest.
pub(crate) fn prepare(mut config: Config) -> Result<Config, Error> {
    let (mut early, mut late) = (Vec::new(), Vec::new());
    for call in std::mem::take(&mut config.calls) {
        match rpc::is_for_the_start(&call.method) {
            _ if LEFT_OUT.contains(&&*call.subsystem) => {
                tracing::warn!(
                    "skipping `{}`: the subsystem `{}` is not hosted",
                    call.method,
                    call.subsystem
                );
            }
            // It would wait for itself, or start the subsystems twice.
            _ if matches!(
                &*call.method,
                "framework_wait_init" | "framework_start_init"
            ) => {}
            Some(true) => early.push(call),
            Some(false) => late.push(call),
            None => return Err(config.blame(&call, rpc::no_such_method(&call.method))),
        }
    }
    // Before any call has had an effect.
    for call in early.iter().chain(&late) {
        keys::check(&call.method, call.params.as_ref(), sys::DECODERS)
            .map_err(|cause| config.blame(call, cause))?;
    }
    apply(&config, &early)?;
    config.calls = late;
    Ok(config)
}

/// Leaves the start to [`start_deferred`].
pub(crate) fn defer(rest: Config, on_failure: fn(&Error)) {
    *DEFERRED.locked() = Some((rest, on_failure));
}

/// `None` if the start has begun already.
pub(crate) fn start_deferred() -> Option<Result<(), Error>> {
    let (rest, on_failure) = DEFERRED.locked().take()?;
    Some(rpc::with_public_socket_paused(|| start(&rest)).inspect_err(on_failure))
}

/// Starts the subsystems, and applies the rest of the configuration.
pub(crate) fn start(rest: &Config) -> Result<(), Error> {
    let runtime = &crate::host::host()?.runtime;
    // SPDK fills its pools without a pause, and nothing is served yet.
    excuse_stalls(runtime, true);
    let outcome = start_subsystems().and_then(|()| apply(rest, &rest.calls));
    excuse_stalls(runtime, false);
    let _ = HAS_STARTED.write(outcome.is_ok());
    outcome
}

fn start_subsystems() -> Result<(), Error> {
    pools::size()?;
    let mark = Mark::now();
    // SAFETY: this is the app thread, and the callback takes the argument.
    let status: i32 = call(|done| unsafe {
        turn_nvme_flushes_on();
        export::add_module();
        rpc::add_scheduler_subsystem();
        HAS_BEGUN.store(true, SeqCst);
        sys::spdk_subsystem_init(Some(on_started), done.into_raw());
    })?;
    if status != 0 {
        return Err(Error::start(
            "start SPDK's subsystems",
            mark.explain(pools::memory_advice()),
        ));
    }
    Ok(())
}

fn apply(config: &Config, calls: &[Call]) -> Result<(), Error> {
    calls.iter().try_for_each(|call| {
        let outcome = rpc::call::<Value>(&call.method, &call.params);
        outcome.map(drop).map_err(|error| config.blame(call, error))
    })
}

/// Parks until the targets have stopped, and every bdev has been removed.
pub(crate) fn stop() -> Result<(), Error> {
    let was_running = on_app_thread(|| IS_RUNNING.swap(false, SeqCst))?;
    // SAFETY: this is the app thread, and the bdev layer is running.
    while was_running && on_app_thread(|| unsafe { export::is_removal_under_way() })? {
        rmi_runtime::sleep(Duration::from_millis(1));
    }
    if HAS_BEGUN.load(SeqCst) {
        // SPDK frees its pools without a pause. The shutdown's own deadline reports a hang.
        excuse_stalls(&crate::host::host()?.runtime, true);
        // SAFETY: this is the app thread, and the callback takes the argument.
        call::<()>(|done| unsafe {
            sys::spdk_subsystem_fini(Some(dispatch::finish), done.into_raw())
        })?;
    }
    Ok(())
}
