//! What any OS thread may read about a thread, to name it in a report.

use std::panic::Location;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::{fmt, mem};

use super::{Lock, Parker, StaticRef, Wait};
use crate::{CancelToken, Thread, ThreadReport};

pub(crate) struct Label {
    reason: StaticRef<&'static str>,
    parked_at: StaticRef<Location<'static>>,
    /// Set while the parker runs a task.
    spawned_at: StaticRef<Location<'static>>,
    /// The id of the runtime that has this parker, or 0.
    runtime: AtomicU64,
    reactor: AtomicU32,
    /// Whether `details` may have been changed. Only the parker's owner uses this.
    has_details: AtomicBool,
    details: Lock<Details>,
}

/// What most threads lack, so that starting them takes no lock.
#[derive(Clone, Default)]
pub(crate) struct Details {
    pub(crate) named: Option<Thread>,
    /// The id of the class, or 0.
    pub(crate) class: u64,
    pub(crate) is_on_reserve: bool,
    pub(crate) token: Option<CancelToken>,
}

const ON_HELPER: u32 = u32::MAX;

impl Label {
    pub(super) fn new() -> Self {
        Self {
            reason: StaticRef::none(),
            parked_at: StaticRef::none(),
            spawned_at: StaticRef::none(),
            runtime: AtomicU64::new(0),
            reactor: AtomicU32::new(ON_HELPER),
            has_details: AtomicBool::new(false),
            details: Lock::new(Details::default()),
        }
    }

    #[inline(always)]
    pub(crate) fn set_wait(&self, wait: &Wait) {
        self.reason.set(Some(wait.reason));
        self.parked_at.set(Some(wait.at));
    }

    pub(crate) fn set_runtime(&self, id: u64) {
        self.runtime.store(id, SeqCst);
    }

    #[inline]
    pub(crate) fn set_reactor(&self, index: Option<usize>) {
        let index = index.map_or(ON_HELPER, |index| index as u32);
        self.reactor.store(index, Relaxed);
    }

    #[inline]
    pub(crate) fn begin_task(&self, spawned_at: &'static Location<'static>) {
        self.spawned_at.set(Some(spawned_at));
    }

    #[inline]
    pub(crate) fn end_task(&self) {
        self.spawned_at.set(None);
        if self.has_details.load(Relaxed) {
            self.has_details.store(false, Relaxed);
            let details = mem::take(&mut *self.details.lock());
            drop(details);
        }
    }

    /// For the parker's owner.
    pub(crate) fn set_details(&self, mut details: Details) {
        let token = details.token.take();
        self.has_details.store(true, Relaxed);
        *self.details.lock() = details;
        self.replace_token(token);
    }

    /// For the parker's owner.
    #[inline]
    pub(crate) fn token(&self) -> Option<CancelToken> {
        let token = || self.details.lock().token.clone();
        self.has_details.load(Relaxed).then(token).flatten()
    }

    /// Whether the token is cancelled, if there is one. For the parker's owner.
    #[inline]
    pub(crate) fn is_cancelled(&self) -> Option<bool> {
        let look = || Some(self.details.lock().token.as_ref()?.is_cancelled());
        self.has_details.load(Relaxed).then(look).flatten()
    }

    /// For the parker's owner.
    pub(crate) fn replace_token(&self, token: Option<CancelToken>) -> Option<CancelToken> {
        self.has_details.store(true, Relaxed);
        let before = mem::replace(&mut self.details.lock().token, token.clone());
        token.iter().for_each(CancelToken::cancel_if_stopping);
        before
    }
}

/// One thread at one moment. The thread may be running, so the fields need not agree.
pub(crate) struct Summary {
    pub(crate) details: Details,
    pub(crate) reactor: Option<usize>,
    /// Parked, with no deadline.
    pub(crate) is_stuck: bool,
    spawned_at: &'static Location<'static>,
    wait: Option<(&'static str, &'static Location<'static>)>,
}

/// The threads of a runtime, and the calls that its helpers are running.
pub(crate) fn threads_of(runtime: u64) -> impl Iterator<Item = Summary> {
    let ours = move |parker: &&Parker| parker.label.runtime.load(SeqCst) == runtime;
    Parker::all().filter(ours).filter_map(|parker| {
        let label = &parker.label;
        let details = label.details.lock().clone();
        let is_waiting = parker.is_waiting();
        let wait = label.reason.get().copied().zip(label.parked_at.get());
        let reactor = label.reactor.load(Relaxed);
        Some(Summary {
            details,
            reactor: (reactor != ON_HELPER).then_some(reactor as usize),
            is_stuck: is_waiting && !parker.entry.has_timer(),
            spawned_at: label.spawned_at.get()?,
            wait: wait.filter(|_| is_waiting),
        })
    })
}

impl Summary {
    /// One sorted line for each thread, so that like threads are adjacent.
    pub(crate) fn lines(threads: impl IntoIterator<Item = Self>) -> Vec<ThreadReport> {
        let mut lines: Vec<String> = threads.into_iter().map(|t| t.to_string()).collect();
        lines.sort();
        lines.into_iter().map(ThreadReport).collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.details.named.as_ref().and_then(Thread::name);
        write!(f, "thread '{}'", name.unwrap_or("<unnamed>").escape_debug())?;
        match self.reactor {
            Some(index) => write!(f, " on reactor {index}")?,
            None => write!(f, " on a spawn_blocking helper")?,
        }
        write!(f, ", spawned at {}: ", self.spawned_at)?;
        match self.wait {
            Some((reason, at)) => write!(f, "parked in {reason} at {at}"),
            None => write!(f, "running or ready to run"),
        }
    }
}
