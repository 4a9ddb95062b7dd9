//! What everyone may know of a poll group: where it is, where it should be, and what it has done.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::gauge::add;
use super::shared::Shared;
use crate::error::Error;
use crate::wait::Latch;

const NOWHERE: usize = usize::MAX;

/// Set in the count of messages, so that one atomic both admits and counts.
const CLOSED: u64 = 1 << 63;

#[repr(align(128))]
pub(crate) struct Record {
    pub(crate) id: u64,
    pub(crate) name: Arc<str>,
    /// Only the reactor that has the group writes this.
    host: AtomicUsize,
    /// Written under `placement`, so it is always within the mask, and the loop needs no lock.
    wanted: AtomicUsize,
    placement: Mutex<Placement>,
    /// Messages that have been accepted and have not run.
    messages: AtomicU64,
    is_woken: AtomicBool,
    pub(crate) counts: GroupCounts,
    pub(crate) ended: Latch,
}

#[derive(Clone)]
pub(crate) struct Placement {
    /// Ascending, and never empty.
    pub(crate) reactors: Arc<[usize]>,
    /// Where the group started, or where its owner last put it.
    pub(crate) home: usize,
}

/// Only the group's reactor writes these.
#[derive(Default)]
pub(crate) struct GroupCounts {
    pub(crate) busy_nanos: AtomicU64,
    pub(crate) idle_nanos: AtomicU64,
    pub(crate) polls: AtomicU64,
    pub(crate) busy_polls: AtomicU64,
    pub(crate) arrivals: AtomicU64,
    /// By the runtime's [age](Shared::age).
    pub(crate) arrived_nanos: AtomicU64,
}

impl Record {
    pub(crate) fn new(id: u64, name: &str, placement: Placement) -> Self {
        Self {
            id,
            name: name.into(),
            host: AtomicUsize::new(NOWHERE),
            wanted: AtomicUsize::new(placement.home),
            placement: Mutex::new(placement),
            messages: AtomicU64::new(0),
            is_woken: AtomicBool::new(false),
            counts: GroupCounts::default(),
            ended: Latch::new(()),
        }
    }

    #[inline]
    pub(crate) fn host(&self) -> Option<usize> {
        Some(self.host.load(SeqCst)).filter(|&host| host != NOWHERE)
    }

    pub(crate) fn arrive(&self, reactor: usize, age: Duration) {
        add(&self.counts.arrivals, 1);
        (self.counts.arrived_nanos).store(age.as_nanos() as u64, Relaxed);
        self.host.store(reactor, SeqCst);
    }

    pub(crate) fn leave(&self) {
        self.host.store(NOWHERE, SeqCst);
    }

    #[inline]
    pub(crate) fn wanted(&self) -> usize {
        self.wanted.load(SeqCst)
    }

    pub(crate) fn placement(&self) -> MutexGuard<'_, Placement> {
        self.placement
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the group's reactor take a turn. A group on its way is polled when it arrives: the
    /// caller has written before it reads the host, and a new host is set before it reads.
    pub(crate) fn nudge(&self, shared: &Shared) {
        if let Some(host) = self.host() {
            shared.doors[host].mailbox.nudge();
        }
    }

    pub(crate) fn wake(&self, shared: &Shared) {
        self.is_woken.store(true, SeqCst);
        self.nudge(shared);
    }

    #[inline]
    pub(crate) fn take_wake(&self) -> bool {
        self.is_woken.load(SeqCst) && self.is_woken.swap(false, SeqCst)
    }

    /// A scheduler's move, which is dropped if the mask has changed meanwhile.
    pub(crate) fn steer(&self, shared: &Shared, to: usize, unless_home_left: usize) {
        let placement = self.placement();
        if placement.reactors.contains(&to) && placement.home == unless_home_left {
            self.wanted.store(to, SeqCst);
            self.nudge(shared);
        }
    }

    pub(crate) fn rehome(&self, shared: &Shared, reactor: usize) -> Result<(), Error> {
        shared.check_reactor(reactor)?;
        if self.mail().1 {
            return Err(Error::NoSuchGroup { id: self.id });
        }
        let mut placement = self.placement();
        if !placement.reactors.contains(&reactor) {
            let (group, allowed) = (self.name.to_string(), placement.reactors.to_vec());
            return Err(Error::OutsideMask {
                group,
                reactor,
                allowed,
            });
        }
        placement.home = reactor;
        self.wanted.store(reactor, SeqCst);
        self.nudge(shared);
        Ok(())
    }

    pub(crate) fn confine(&self, shared: &Shared, reactors: Arc<[usize]>) {
        let mut placement = self.placement();
        let is_allowed = |reactor: &usize| reactors.contains(reactor);
        let staying = [self.wanted(), placement.home].into_iter().find(is_allowed);
        let to = staying.unwrap_or_else(|| shared.groups.next_of(&reactors));
        placement.home = Some(placement.home).filter(is_allowed).unwrap_or(to);
        placement.reactors = reactors;
        self.wanted.store(to, SeqCst);
        self.nudge(shared);
    }

    /// GroupCounts a message that the caller then queues, unless the group is closed.
    pub(crate) fn admit(&self) -> bool {
        let admit = |count: u64| (count & CLOSED == 0).then_some(count + 1);
        self.messages.try_update(SeqCst, SeqCst, admit).is_ok()
    }

    pub(crate) fn count_delivered(&self) {
        self.messages.fetch_sub(1, SeqCst);
    }

    pub(crate) fn close(&self) {
        self.messages.fetch_or(CLOSED, SeqCst);
    }

    /// Whether messages wait, and whether more are refused.
    #[inline]
    pub(crate) fn mail(&self) -> (bool, bool) {
        let messages = self.messages.load(SeqCst);
        (messages & !CLOSED != 0, messages & CLOSED != 0)
    }
}

/// A runtime's poll groups.
#[derive(Default)]
pub(crate) struct Register {
    records: Mutex<BTreeMap<u64, Arc<Record>>>,
    last_id: AtomicU64,
    turn: AtomicUsize,
}

impl Register {
    /// Without the groups that have ended, which their reactors do not remove (invariant 2).
    fn records(&self) -> MutexGuard<'_, BTreeMap<u64, Arc<Record>>> {
        let mut records = self.records.lock().unwrap_or_else(PoisonError::into_inner);
        records.retain(|_, record| !record.ended.is_set());
        records
    }

    pub(crate) fn add(&self, name: &str, reactors: Arc<[usize]>) -> Arc<Record> {
        let (id, home) = (
            self.last_id.fetch_add(1, Relaxed) + 1,
            self.next_of(&reactors),
        );
        let record = Arc::new(Record::new(id, name, Placement { reactors, home }));
        self.records().insert(id, Arc::clone(&record));
        record
    }

    /// By id.
    pub(crate) fn all(&self) -> Vec<Arc<Record>> {
        self.records().values().cloned().collect()
    }

    pub(crate) fn find(&self, id: u64) -> Result<Arc<Record>, Error> {
        let found = self.records().get(&id).cloned();
        found.ok_or(Error::NoSuchGroup { id })
    }

    /// Takes the reactors in turn. A group that has no choice takes no turn.
    fn next_of(&self, reactors: &[usize]) -> usize {
        match reactors {
            [only] => *only,
            _ => reactors[self.turn.fetch_add(1, Relaxed) % reactors.len()],
        }
    }
}

impl Shared {
    fn check_reactor(&self, index: usize) -> Result<usize, Error> {
        let reactors = self.cores.len();
        let exists = index < reactors;
        (exists.then_some(index)).ok_or(Error::NoSuchReactor { index, reactors })
    }

    pub(crate) fn mask(
        &self,
        reactors: impl IntoIterator<Item = usize>,
    ) -> Result<Arc<[usize]>, Error> {
        let checked = reactors.into_iter().map(|index| self.check_reactor(index));
        let mut mask = checked.collect::<Result<Vec<_>, _>>()?;
        mask.sort_unstable();
        mask.dedup();
        match mask.is_empty() {
            true => Err(Error::invalid(
                "the number of a group's reactors",
                0,
                "at least 1",
            )),
            false => Ok(mask.into()),
        }
    }
}
