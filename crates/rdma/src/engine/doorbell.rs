//! How anyone reaches a reactor's engine without a thread, and wakes it if it sleeps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Instant;

use crossbeam_queue::SegQueue;
use rmi_runtime::raw::simulation;
use rmi_runtime::raw::waiting::{Latch, Wait, now};
use rustix::event::{EventfdFlags, eventfd};

use super::Address;
use super::packet::Header;
use crate::service::Job;
use crate::{Error, Result};

pub(crate) enum Command {
    /// With what the request took from its window.
    Reply(Address, Header, Vec<u8>, usize),
    /// A request that is to wait until the replies before it have left.
    Defer(Box<Job>),
    /// A good part of this tag's window has been received.
    Refund(Address, u16),
    /// Some links have lost their claims.
    CheckClaims,
    Close,
}

pub(crate) struct Doorbell {
    commands: SegQueue<Command>,
    /// Set by the engine before it sleeps, and cleared by whoever then writes to `bell`.
    is_armed: AtomicBool,
    /// `None` in a simulation.
    bell: Option<OwnedFd>,
    has_started: AtomicBool,
    stopped: Latch,
}

impl Doorbell {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let open = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = (!simulation::is_simulated()).then(open).transpose();
        Ok(Arc::new(Self {
            commands: SegQueue::new(),
            is_armed: AtomicBool::new(false),
            bell: bell.map_err(|errno| {
                Error::unavailable(format!("could not make an eventfd: {errno}"))
            })?,
            has_started: AtomicBool::new(false),
            stopped: Latch::new(()),
        }))
    }

    pub(crate) fn ring(&self, command: Command) {
        if self.stopped.is_set() {
            return;
        }
        self.commands.push(command);
        // With the fence in `arm`: either the engine sees the command, or this sees it armed.
        fence(SeqCst);
        if self.is_armed.load(Relaxed) && self.is_armed.swap(false, Relaxed) {
            match &self.bell {
                Some(bell) => _ = rustix::io::write(bell, &1u64.to_ne_bytes()),
                None => simulation::poll_at(now()),
            }
        }
    }

    pub(crate) fn wait_until_stopped(&self, deadline: Instant) {
        if self.has_started.load(Relaxed) {
            self.stopped
                .wait(&Wait::new(&"the closing of an rdma node").until(Some(deadline)));
        }
    }

    pub(super) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.bell.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn pop(&self) -> Option<Command> {
        // Cheaper than a pop that finds nothing, which has a fence.
        (!self.commands.is_empty()).then(|| self.commands.pop())?
    }

    /// Says whether the engine may sleep.
    pub(super) fn arm(&self) -> bool {
        if let Some(bell) = &self.bell {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        self.is_armed.store(true, Relaxed);
        fence(SeqCst);
        self.commands.is_empty()
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.stopped.is_set()
    }

    pub(super) fn note_started(&self) {
        self.has_started.store(true, Relaxed);
    }

    pub(super) fn note_stopped(&self) {
        self.stopped.set();
        while self.pop().is_some() {}
    }
}
