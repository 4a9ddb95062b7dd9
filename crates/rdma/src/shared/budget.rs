//! What one peer may make this node hold, over all its channels and conversations.
//!
//! A channel takes from the budget in large pieces, and grants them to its sender. Each message that
//! arrives has a [`Receipt`], and its bytes come back to the budget after that has been dropped.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rmi_runtime::raw::waiting::{Monitor, Wait};

use super::{ChannelId, Command, Doorbell};
use crate::types::packet::Traffic;
use crate::types::{Result, lock, stand_in};

pub(crate) struct Budget {
    /// By [`Traffic`].
    accounts: [Mutex<Account>; 2],
    /// The bytes of the long replies that have not left.
    pub(super) unsent_replies: AtomicUsize,
    /// What the handlers that are running will probably add to that.
    pub(super) expected_replies: AtomicUsize,
    /// The bulk data that handlers have for the peer's requests.
    pub(crate) bulk_served: Arc<Quota>,
    /// The copies of bulk data that this node keeps until the peer answers.
    pub(crate) bulk_lent: Arc<Quota>,
}

#[derive(Default)]
pub(crate) struct Account {
    /// Granted, or in messages that have arrived.
    held: usize,
    /// The channels whose senders wait, in their order.
    line: VecDeque<(Arc<Doorbell>, ChannelId)>,
}

impl Budget {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            accounts: Default::default(),
            unsent_replies: AtomicUsize::new(0),
            expected_replies: AtomicUsize::new(0),
            bulk_served: Arc::new(Quota(Monitor::new(0))),
            bulk_lent: Arc::new(Quota(Monitor::new(0))),
        })
    }

    pub(crate) fn with<R>(&self, traffic: Traffic, f: impl FnOnce(&mut Account) -> R) -> R {
        f(&mut lock(&self.accounts[traffic as usize]))
    }
}

impl Account {
    /// Takes up to `bytes`, for a sender that does not need them yet.
    pub(crate) fn take_spare(&mut self, bytes: usize, limit: usize) -> usize {
        let spare = limit.saturating_sub(self.held).min(bytes);
        let taken = if self.line.is_empty() { spare } else { 0 };
        self.held += taken;
        taken
    }

    /// Takes all of `bytes` while any room is left, so that a message longer than the limit can pass.
    /// Otherwise the channel stands in line, and hears when to ask again.
    pub(crate) fn take(
        &mut self,
        bytes: usize,
        limit: usize,
        by: (&Arc<Doorbell>, ChannelId),
    ) -> bool {
        let place = self.position_of(by);
        let is_taken = self.held < limit && place.unwrap_or(self.line.len()) == 0;
        if is_taken {
            self.held += bytes;
            self.leave(by);
        } else if place.is_none() {
            self.line.push_back((Arc::clone(by.0), by.1));
        }
        is_taken
    }

    pub(crate) fn release(&mut self, bytes: usize) {
        self.held -= bytes;
        self.call_first();
    }

    pub(crate) fn leave(&mut self, who: (&Arc<Doorbell>, ChannelId)) {
        if let Some(place) = self.position_of(who) {
            self.line.remove(place);
            self.call_first();
        }
    }

    fn position_of(&self, (doorbell, channel): (&Arc<Doorbell>, ChannelId)) -> Option<usize> {
        let mut line = self.line.iter();
        line.position(|it| it.1 == channel && Arc::ptr_eq(&it.0, doorbell))
    }

    fn call_first(&self) {
        if let Some((doorbell, channel)) = self.line.front() {
            doorbell.ring(Command::Grant(*channel));
        }
    }
}

/// Set in [`Meter::freed`] once the channel has gone.
const ORPHANED: usize = 1 << (usize::BITS - 1);

/// Counts the bytes of one channel's requests, or of its messages of one tag, that have been let go.
pub(crate) struct Meter {
    freed: AtomicUsize,
    /// The engine hears when this much waits to be collected, and finds less on its ticks.
    threshold: usize,
    doorbell: Arc<Doorbell>,
    channel: ChannelId,
    /// `None` for requests.
    tag: Option<u16>,
    budget: Arc<Budget>,
}

/// The cost of one message or request, which is held until this is dropped, on any thread.
pub(crate) struct Receipt(Arc<Meter>, usize);

impl Meter {
    pub(crate) fn new(
        (doorbell, channel): (&Arc<Doorbell>, ChannelId),
        tag: Option<u16>,
        threshold: usize,
        budget: &Arc<Budget>,
    ) -> Arc<Self> {
        Arc::new(Self {
            freed: AtomicUsize::new(0),
            threshold,
            doorbell: Arc::clone(doorbell),
            channel,
            tag,
            budget: Arc::clone(budget),
        })
    }

    #[inline]
    pub(crate) fn receipt(self: &Arc<Self>, cost: usize) -> Receipt {
        Receipt(Arc::clone(self), cost)
    }

    /// Gives what has been let go back to the budget, and says how much that was.
    pub(crate) fn collect(&self) -> usize {
        match self.freed.load(Relaxed) {
            0 => 0,
            _ => self.release(self.freed.swap(0, Relaxed)),
        }
    }

    /// From now on each receipt goes straight back to the budget.
    pub(crate) fn orphan(&self) {
        self.release(self.freed.swap(ORPHANED, Relaxed));
    }

    fn release(&self, bytes: usize) -> usize {
        let traffic = self.tag.map_or(Traffic::Requests, |_| Traffic::Messages);
        self.budget.with(traffic, |account| account.release(bytes));
        bytes
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        let Self(meter, cost) = self;
        let before = meter.freed.fetch_add(*cost, Relaxed);
        if before >= ORPHANED {
            meter.release(*cost);
        } else if before < meter.threshold && meter.threshold <= before + *cost {
            (meter.doorbell).ring(Command::Collect(meter.channel, meter.tag));
        }
    }
}

/// A count of bytes, for which threads wait. Any number can be taken while it is below its limit.
pub(crate) struct Quota(Monitor<usize>);

/// A part of a [`Quota`], until this is dropped.
pub(crate) struct Share(Arc<Quota>, usize);

impl Quota {
    pub(crate) fn try_take(self: &Arc<Self>, bytes: usize, limit: usize) -> Option<Share> {
        let mut taken = self.0.lock();
        (*taken < limit).then(|| {
            *taken += bytes;
            if *taken < limit {
                taken.wake_one(0, 0);
            }
            Share(Arc::clone(self), bytes)
        })
    }

    /// Parks until there is room.
    pub(crate) fn take(self: &Arc<Self>, bytes: usize, limit: usize, wait: &Wait) -> Result<Share> {
        loop {
            if let Some(share) = self.try_take(bytes, limit) {
                return Ok(share);
            }
            stand_in(&self.0, wait, |&taken| taken >= limit)?;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut taken = self.0.0.lock();
        *taken -= self.1;
        taken.wake_one(0, 0);
    }
}
