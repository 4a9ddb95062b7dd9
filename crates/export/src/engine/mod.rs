//! What every server does, whatever its protocol.
//!
//! A front end decodes requests and sends their answers. In between it calls a [`Disk`], which is the
//! only way to the device. [`Running`] starts the front end, drains it, and flushes the devices.

mod disk;
mod export;
mod running;
mod staging;
mod stats;
mod warnings;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_utils::CachePadded;
use rmi_runtime::raw::hosting::{Party, Requests};
use rmi_runtime::{Builder, CancelToken, Class, Error, Handle};
use rmi_sync::{Mutex, Semaphore};

pub(crate) use disk::{Disk, Operation, Outcome};
pub(crate) use export::Export;
pub(crate) use running::{Running, never_ran};
use stats::Counters;
pub use stats::Stats;
use warnings::Warnings;

/// The most data that a device is given at once.
pub(crate) const LONGEST_PAYLOAD: usize = 32 << 20;

/// A request that is not held whole passes in pieces of this size, a multiple of every block size.
pub(crate) const PIECE: usize = 256 << 10;

/// The default of the memory for requests' data.
pub(crate) const BYTES_IN_FLIGHT: usize = 256 << 20;

pub(crate) struct Engine {
    /// For messages.
    pub(crate) protocol: &'static str,
    pub(crate) runtime: Handle,
    pub(crate) exports: Vec<Export>,
    /// For each of those.
    pub(crate) requests: Vec<Arc<Requests>>,
    connection_class: Class,
    request_class: Class,
    /// A permit for each byte that requests may hold, beyond the little that each has to itself.
    pub(crate) memory: Semaphore,
    /// Take no new work.
    pub(crate) stop: CancelToken,
    /// Give up the work that is left.
    pub(crate) abort: CancelToken,
    /// How long after `stop` to abort, if at all.
    grace: Mutex<Option<Duration>>,
    /// What a shutdown must report, even if all else goes well.
    failure: Mutex<Option<io::Error>>,
    pub(crate) warnings: Warnings,
    /// By reactor.
    counters: Box<[CachePadded<Counters>]>,
}

pub(crate) fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

/// Puts what was tried before an error's message.
pub(crate) fn could_not(what: impl std::fmt::Display, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("could not {what}: {cause}"))
}

/// The runtime that a builder was given, or else the caller's.
pub(crate) fn chosen_runtime(given: Option<Handle>) -> io::Result<Handle> {
    Ok(given
        .or_else(Handle::try_current)
        .ok_or(Error::NotInRuntime)?)
}

/// The most requests of one server that run at once. That leaves stacks for whatever the devices spawn.
pub(crate) fn most_requests(runtime: &Handle) -> usize {
    (runtime.max_threads() / 4).max(1)
}

impl Engine {
    pub(crate) fn new(
        protocol: &'static str,
        runtime: Handle,
        exports: Vec<Export>,
        bytes_in_flight: usize,
    ) -> io::Result<Arc<Self>> {
        let class = |what| Class::builder(format!("{} {what}", protocol.to_lowercase()));
        let requests = class("requests")
            .cap(most_requests(&runtime))
            .reserve(16.min(runtime.max_threads() / 16));
        let label = protocol.to_lowercase();
        let figures =
            |it: &Export| Requests::new(&runtime, Party::Disk, &label, &it.name, Operation::NAMES);
        Ok(Arc::new(Self {
            protocol,
            requests: exports.iter().map(figures).collect(),
            exports,
            connection_class: class("connections").build(&runtime)?,
            request_class: requests.build(&runtime)?,
            memory: Semaphore::new(bytes_in_flight.min(Semaphore::MAX_PERMITS)),
            stop: CancelToken::new(),
            abort: CancelToken::new(),
            grace: Mutex::new(None),
            failure: Mutex::new(None),
            warnings: Warnings::default(),
            counters: (0..runtime.reactors())
                .map(|_| CachePadded::default())
                .collect(),
            runtime,
        }))
    }

    fn requests_of(&self, export: &Export) -> &Arc<Requests> {
        let position = self.exports.iter().position(|it| it.name == export.name);
        &self.requests[position.expect("it is one of this engine's")]
    }

    /// For a thread that lasts as long as a client, or the server.
    pub(crate) fn connection_thread(&self, token: &CancelToken) -> Builder {
        Builder::new()
            .class(&self.connection_class)
            .cancel_token(token)
    }

    /// Has the shutdown fail with `error`, unless it has an earlier one.
    pub(crate) fn fail(&self, error: io::Error) {
        self.failure.lock().get_or_insert(error);
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats::sum(self.counters.iter().map(|counters| &**counters))
    }
}
