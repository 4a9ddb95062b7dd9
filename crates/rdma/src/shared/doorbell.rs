//! How anyone reaches a reactor's engine without a thread, and wakes it if it sleeps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::time::Instant;

use crossbeam_queue::SegQueue;
use rmi_runtime::raw::hosting::reactor_key;
use rmi_runtime::raw::simulation;
use rmi_runtime::raw::waiting::{Latch, Wait, now};
use rustix::event::{EventfdFlags, eventfd};

use super::{Job, OutgoingReply};
use crate::types::{Error, Result};

/// A channel of one reactor. It never comes to mean another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ChannelId {
    pub(crate) index: u32,
    pub(crate) serial: u32,
}

pub(crate) enum Command {
    Reply(OutgoingReply, Vec<u8>),
    /// A request that is to wait until the replies before it have left.
    Defer(Box<Job>),
    /// A good part of this tag's messages has been received, or of the requests answered.
    Collect(ChannelId, Option<u16>),
    /// The budget may have room for the channel's sender.
    Grant(ChannelId),
    /// The caller of this call has stopped waiting.
    Cancel(ChannelId, u32),
    /// This peer's links have lost their claims, or its conversation has ended.
    Review(u64),
    Close,
}

pub(crate) struct Doorbell {
    commands: SegQueue<Command>,
    /// Set by the engine before it sleeps, and cleared by whoever then writes to `bell`.
    is_armed: AtomicBool,
    /// `None` in a simulation.
    bell: Option<OwnedFd>,
    /// The key of the engine's reactor, once it has started.
    reactor: AtomicUsize,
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
            reactor: AtomicUsize::new(0),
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
        if self.stopped.is_set() {
            // A command may hold this doorbell, so none may be left behind in it.
            while self.pop().is_some() {}
        } else if self.is_armed.load(Relaxed) && self.is_armed.swap(false, Relaxed) {
            match &self.bell {
                Some(bell) => _ = rustix::io::write(bell, &1u64.to_ne_bytes()),
                None => simulation::poll_at(self.reactor.load(Relaxed), now()),
            }
        }
    }

    pub(crate) fn wait_until_stopped(&self, deadline: Instant) {
        if self.reactor.load(Relaxed) != 0 {
            self.stopped
                .wait(&Wait::new(&"the closing of an rdma node").until(Some(deadline)));
        }
    }

    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.bell.as_ref().map(AsFd::as_fd)
    }

    pub(crate) fn pop(&self) -> Option<Command> {
        // Cheaper than a pop that finds nothing, which has a fence.
        (!self.commands.is_empty()).then(|| self.commands.pop())?
    }

    /// Says whether the engine may sleep.
    pub(crate) fn arm(&self) -> bool {
        if let Some(bell) = &self.bell {
            let _ = rustix::io::read(bell, &mut [0; 8]);
        }
        self.is_armed.store(true, Relaxed);
        fence(SeqCst);
        self.commands.is_empty()
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.stopped.is_set()
    }

    pub(crate) fn note_started(&self) {
        self.reactor.store(reactor_key(), Relaxed);
    }

    pub(crate) fn note_stopped(&self) {
        self.stopped.set();
        fence(SeqCst);
        while self.pop().is_some() {}
    }
}
