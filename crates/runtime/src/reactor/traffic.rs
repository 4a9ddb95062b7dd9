//! Each reactor's counts of I/O.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::current::with_reactor;
use super::gauge::add;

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
#[repr(align(128))]
pub(crate) struct Traffic([[[AtomicU64; 2]; 2]; NAMES.len()]);

/// Counts one operation for the caller's reactor, if it is on one.
#[inline]
pub fn count_io(kind: IoKind, flow: Flow, bytes: usize) {
    with_reactor(|reactor| {
        if let Some(reactor) = reactor {
            let [operations, total] = &reactor.traffic.0[kind as usize][flow as usize];
            add(operations, 1);
            add(total, bytes as u64);
        }
    });
}

impl Traffic {
    /// With the name of each kind.
    pub(crate) fn totals(&self) -> impl Iterator<Item = (&'static str, [[u64; 2]; 2])> {
        let read = |flow: &[AtomicU64; 2]| flow.each_ref().map(|it| it.load(Relaxed));
        NAMES
            .into_iter()
            .zip(self.0.iter().map(move |kind| kind.each_ref().map(read)))
    }
}
