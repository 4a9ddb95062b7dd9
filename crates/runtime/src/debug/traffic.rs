//! Each reactor's counts of I/O.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::IoStats;
use crate::context;
use crate::poller::record::add;

/// What an operation goes through.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum IoKind {
    Socket,
    File,
    Spdk,
    Rdma,
}

const NAMES: [&str; 4] = ["socket", "file", "spdk", "rdma"];

/// Which way its data goes.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Flow {
    Read,
    Write,
}

/// By kind and flow: operations, and bytes.
#[derive(Default)]
pub(crate) struct Traffic([[[AtomicU64; 2]; 2]; NAMES.len()]);

/// Counts one operation for the caller's reactor, if it is on one.
#[inline]
pub fn count_io(kind: IoKind, flow: Flow, bytes: usize) {
    context::with_reactor(|reactor| {
        if let Some(reactor) = reactor {
            let [operations, total] = &reactor.gauge().traffic.0[kind as usize][flow as usize];
            add(operations, 1);
            add(total, bytes as u64);
        }
    });
}

impl Traffic {
    pub(super) fn stats(&self) -> Vec<IoStats> {
        let stats = |(name, [read, written]): (&str, &[[AtomicU64; 2]; 2])| IoStats {
            kind: name.to_owned(),
            reads: read[0].load(Relaxed),
            read_bytes: read[1].load(Relaxed),
            writes: written[0].load(Relaxed),
            written_bytes: written[1].load(Relaxed),
        };
        NAMES.into_iter().zip(&self.0).map(stats).collect()
    }
}
