//! A server's settings, its start and its end.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rmi_block::block::{BlockDevice, Info};
use rmi_io::raw::off_reactor;
use rmi_runtime::raw::hosting::spawn_unpinned;
use rmi_runtime::{CancelToken, Handle};
use rmi_sync::{WaitGroup, oneshot};

use super::abi::DeviceInfo;
use super::control::Control;
use super::devices::{self, Claimed};
use super::{Stats, queue};
use crate::engine::{
    BYTES_IN_FLIGHT, Engine, Export, PIECE, Running, chosen_runtime, could_not, most_requests,
};

/// The requests of one queue that run at once, if the server's threads and memory allow.
const DEPTH: usize = 64;

/// The settings of a [`Server`]. Only [`start`](Self::start) parks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerBuilder {
    export: Export,
    runtime: Option<Handle>,
}

/// A disk that the kernel has, and its running server.
///
/// [`shutdown`](Self::shutdown) removes the disk. Dropping the server, or shutting its runtime down,
/// does the same in the background, with errors going to the log. Only `shutdown` parks.
#[must_use = "dropping the server removes its disk"]
pub struct Server {
    running: Running,
    path: PathBuf,
    is_recovery: bool,
}

impl ServerBuilder {
    /// Keeps the kernel from changing the device.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.export.read_only = read_only;
        self
    }

    /// Runs the server on `runtime`, and not on the caller's.
    pub fn runtime(mut self, runtime: &Handle) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// Makes the disk, or takes over the one that a dead server of a device with the same id has left.
    /// Parks until the disk can be used.
    ///
    /// # Errors
    /// If the driver or the rights are missing, another server has a device with this id, or the caller is
    /// on no runtime and has named none. If the size is not whole sectors, or the block size is not a
    /// power of two up to the page size.
    #[track_caller]
    pub fn start(self) -> io::Result<Server> {
        let runtime = chosen_runtime(self.runtime)?;
        let info = self
            .export
            .check_sectors("ublk", rustix::param::page_size() as u32)?;
        let engine = Engine::new("ublk", runtime, vec![self.export], BYTES_IN_FLIGHT)?;
        let ((started, has_started), requests) = (oneshot(), Arc::clone(&engine.requests[0]));
        let running = Running::start(
            Arc::clone(&engine),
            "ublk server".to_owned(),
            move |threads| {
                // A stop must not cut this short, and leave half a disk.
                let outcome = CancelToken::new().run(|| attach(&engine, info, threads));
                let device = outcome.as_ref().ok().map(|claimed| claimed.device);
                let _ = started.write(outcome);
                if let Some(device) = device {
                    engine.stop.wait();
                    detach(&engine, device, threads);
                }
            },
        )?;
        let outcome = has_started
            .read()
            .unwrap_or_else(|_| Err(io::Error::other("its thread has panicked")));
        let claimed = outcome.map_err(|error| could_not("make a ublk disk", error))?;
        let path = devices::path_of(claimed.device.number);
        requests.rename(&path.display().to_string());
        Ok(Server {
            running,
            path,
            is_recovery: claimed.is_recovery,
        })
    }
}

fn attach(engine: &Arc<Engine>, info: Info, threads: &WaitGroup) -> io::Result<Claimed> {
    let most = most_requests(&engine.runtime).min(BYTES_IN_FLIGHT / PIECE);
    let queues = engine.runtime.reactors().min(most);
    let depth = DEPTH.min(most / queues);
    let mut control = off_reactor(Control::open)?;
    let claimed = off_reactor(|| devices::claim(&mut control, &info, queues as u16, depth as u16))?;
    let Claimed {
        device,
        is_recovery,
    } = claimed;
    let when_ready = || match is_recovery {
        true => off_reactor(|| devices::begin_recovery(&mut control, &device)),
        false => Ok(()),
    };
    let started = queue::start(engine, &device, info, threads, when_ready)
        .and_then(|()| off_reactor(|| control.start(device.number, is_recovery)));
    // A disk that was waiting for a server goes on waiting.
    if started.is_err() && !is_recovery {
        drop(off_reactor(|| control.delete(device.number)));
    }
    started.map(|()| claimed)
}

/// The queues go on meanwhile, since the disk is synced first. They end when the disk has gone.
fn detach(engine: &Arc<Engine>, device: DeviceInfo, threads: &WaitGroup) {
    let failed = move |error| {
        could_not(
            format_args!("remove {}", devices::path_of(device.number).display()),
            error,
        )
    };
    let (theirs, member) = (Arc::clone(engine), threads.clone());
    let thread = spawn_unpinned(&engine.runtime, "rmi-ublk", move || {
        let deleted =
            Control::open().and_then(|mut control| devices::delete(&mut control, &device));
        deleted.unwrap_or_else(|error| theirs.fail(failed(error)));
        drop((theirs, member));
    });
    if let Err(error) = thread {
        engine.fail(failed(error));
    }
}

impl Server {
    /// Starts from `device`. To keep using it, pass a clone of an `Arc` of it.
    pub fn builder(device: impl BlockDevice) -> ServerBuilder {
        ServerBuilder {
            export: Export::new(device),
            runtime: None,
        }
    }

    /// The disk, as `/dev/ublkbN`.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the disk was there already, left by a server that died.
    pub fn has_recovered(&self) -> bool {
        self.is_recovery
    }

    /// What the server has done so far.
    pub fn stats(&self) -> Stats {
        self.running.engine.stats()
    }

    /// Syncs and removes the disk, and flushes the device. Parks until all that is done. A file
    /// system that is still mounted fails from then on, so unmount it first.
    ///
    /// Requests that are still running after `timeout` are cancelled. The device is flushed even then, and
    /// that has no time limit.
    ///
    /// # Errors
    /// If the flush or the removal fails, or else `TimedOut` if requests were left.
    #[track_caller]
    pub fn shutdown(self, timeout: Duration) -> io::Result<()> {
        self.running.shutdown(timeout)
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
