//! What all threads of a server share.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rmi_sync::WaitGroup;
use rustls::ServerConfig;

use crate::engine::Engine;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) connections: usize,
    pub(super) requests_per_connection: usize,
    pub(super) bytes_in_flight: usize,
    pub(super) handshake: Duration,
    pub(super) stall: Duration,
}

pub(super) struct Shared {
    pub(super) engine: Arc<Engine>,
    pub(super) limits: Limits,
    /// If there is one, clients must use it.
    pub(super) tls: Option<Arc<ServerConfig>>,
    /// The connections of each reactor.
    pub(super) connections: Box<[AtomicUsize]>,
    /// Counts the times that a connection could not borrow what it asked for.
    pub(super) shortages: AtomicU64,
}

/// Counts one connection until it is dropped.
pub(super) struct ClientCount {
    pub(super) server: Arc<Shared>,
    pub(super) reactor: usize,
    /// Last, so that a shutdown that has waited for it finds the devices released.
    _member: WaitGroup,
}

impl Drop for ClientCount {
    fn drop(&mut self) {
        self.server.connections[self.reactor].fetch_sub(1, Relaxed);
    }
}

impl Shared {
    pub(super) fn open_connections(&self) -> usize {
        self.connections
            .iter()
            .map(|count| count.load(Relaxed))
            .sum()
    }

    /// Counts a new connection, on the reactor that has the fewest.
    pub(super) fn count_client(self: &Arc<Self>, group: &WaitGroup) -> io::Result<ClientCount> {
        let most = self.limits.connections;
        if self.open_connections() >= most {
            return Err(io::Error::other(format!(
                "the limit of {most} connections has been reached"
            )));
        }
        let load = |&reactor: &usize| self.connections[reactor].load(Relaxed);
        let reactor = (0..self.connections.len()).min_by_key(load).unwrap_or(0);
        self.connections[reactor].fetch_add(1, Relaxed);
        Ok(ClientCount {
            server: Arc::clone(self),
            reactor,
            _member: group.clone(),
        })
    }
}
