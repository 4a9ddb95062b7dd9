//! A running SPDK, and its end.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi_runtime::raw::waiting::{may_park, now};
use rmi_runtime::{Builder, CancelToken, Handle, Runtime};
use rmi_sync::queue;

use crate::host::host;
use crate::lock::Locked;
use crate::{Error, SpdkBuilder, dispatch, env, export, framework, handles, nvme, rpc};

const DROP_DEADLINE: Duration = Duration::from_secs(10);

/// A runtime whose reactors host SPDK. Dropping it is a [`shutdown`](Self::shutdown) with ten
/// seconds, whose error goes to stderr.
///
/// ```no_run
/// # use rmi_spdk as spdk;
/// # use rmi_block::block::BlockDevice;
/// # use rmi_io::IoBuf;
/// let spdk = spdk::Spdk::builder().config_file("bdevs.json").start()?;
/// spdk.block_on(|| {
///     let mut block = IoBuf::new(4096);
///     spdk::Bdev::open("Malloc0")?.read(0, block.bufs_mut())
/// })?;
/// spdk.shutdown(std::time::Duration::from_secs(10))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Spdk {
    /// `None` once a shutdown has taken it.
    runtime: Option<Runtime>,
    handle: Handle,
}

impl Spdk {
    /// The default settings, to be changed. Never parks.
    pub fn builder() -> SpdkBuilder {
        SpdkBuilder::default()
    }

    pub(crate) fn new(runtime: Runtime) -> Self {
        Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        }
    }

    /// The runtime. Stop it through [`shutdown`](Self::shutdown), and not through this. Never parks.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Runs `f` on a thread, and parks or blocks until it has returned. See [`Handle::block_on`].
    #[track_caller]
    pub fn block_on<T: Send>(&self, f: impl FnOnce() -> T + Send) -> T {
        self.handle.block_on(f)
    }

    /// Stops everything, within `timeout`. Blocks.
    ///
    /// 1. The RPC socket closes, once the methods that are running have returned.
    /// 2. SPDK's targets stop, and its bdevs are removed from the top down. Registered devices are
    ///    flushed and dropped, and calls on a [`Bdev`](crate::Bdev) begin to fail.
    /// 3. SPDK's threads exit.
    /// 4. The runtime shuts down, which cancels the threads that are left.
    ///
    /// So finish your own I/O first.
    ///
    /// # Errors
    /// If a flush fails, a handle is still open at the end, or the deadline passes. The reactors
    /// are then left running, with the memory that devices may still use (invariant 5).
    pub fn shutdown(mut self, timeout: Duration) -> Result<(), Error> {
        self.stop(timeout)
    }

    fn stop(&mut self, timeout: Duration) -> Result<(), Error> {
        let (Some(runtime), began) = (self.runtime.take(), now()) else {
            return Ok(());
        };
        let (progress, steps) = queue::unbounded();
        let builder = Builder::new()
            .name("spdk shutdown".to_owned())
            .runtime(&self.handle);
        let stop = move || stop_spdk(|step| progress.send(step).unwrap_or_default());
        let stopping = builder.cancel_token(&CancelToken::new()).spawn(stop);
        let outcome =
            match stopping.map(|thread| may_park().then(|| thread.join_timeout(timeout).ok())) {
                Ok(Some(Some(Ok(outcome)))) => outcome,
                Ok(_) => {
                    let step = steps.try_iter().last().unwrap_or("a free thread");
                    Err(Error::ShutdownTimedOut {
                        step,
                        open: handles::open(),
                    })
                }
                Err(_) => Err(Error::NotRunning),
            };
        if outcome.is_err() {
            std::mem::forget(runtime);
            return outcome;
        }
        let left = || timeout.saturating_sub(now() - began);
        let stopped = runtime.shutdown(left());
        // A detachment uses SPDK's memory, which the process unmaps at its exit.
        let is_detached = nvme::wait_for_detachments(left());
        let failures = export::FAILED_FLUSHES.locked().clone();
        match handles::open() {
            _ if !failures.is_empty() => Err(Error::FlushFailed { failures }),
            open if !open.is_empty() => Err(Error::Leaked { open }),
            open if !is_detached => Err(Error::ShutdownTimedOut {
                step: "NVMe controllers to detach",
                open,
            }),
            _ => {
                // From one of its own threads, the runtime has only begun to stop.
                env::IS_IN_USE.store(stopped.is_err() || Handle::try_current().is_some(), SeqCst);
                Ok(stopped?)
            }
        }
    }
}

fn stop_spdk(waits_for: impl Fn(&'static str)) -> Result<(), Error> {
    // First, since a shutdown that fails leaves the runtime running; and again, since a method that
    // was running may have started one.
    waits_for("the governor to stop");
    drop(host()?.runtime.remove_governor());
    waits_for("RPC methods to return");
    rpc::close_sockets()?;
    drop(host()?.runtime.remove_governor());
    waits_for("SPDK's targets and bdevs to finish their requests");
    framework::stop()?;
    waits_for("SPDK's threads to exit");
    dispatch::refuse_messages();
    host()?.end_threads();
    Ok(())
}

impl Drop for Spdk {
    fn drop(&mut self) {
        if let Err(error) = self.stop(DROP_DEADLINE) {
            eprintln!("rmi: {error}");
        }
    }
}
