//! A receiver's side of the budget: what one channel has granted to its sender.

use std::sync::Arc;

use crate::shared::{Budget, ChannelId, Doorbell};
use crate::types::Terms;
use crate::types::packet::{Header, Kind, Traffic, cost, lead};

pub(super) struct Grants {
    traffic: Traffic,
    /// Since the start of the conversation. It wraps.
    pub(super) total: u32,
    /// What of that the sender has not used.
    unused: usize,
    /// What the sender waits for beyond it.
    wanted: usize,
    terms: Terms,
    budget: Arc<Budget>,
    owner: (Arc<Doorbell>, ChannelId),
}

impl Grants {
    /// The first grant rides in the probes.
    pub(super) fn new(
        traffic: Traffic,
        terms: Terms,
        budget: &Arc<Budget>,
        owner: (&Arc<Doorbell>, ChannelId),
    ) -> Self {
        let mut grants = Self {
            traffic,
            total: 0,
            unused: 0,
            wanted: 0,
            terms,
            budget: Arc::clone(budget),
            owner: (Arc::clone(owner.0), owner.1),
        };
        grants.renew();
        grants
    }

    /// `None` means that the sender has used more than it was granted.
    #[inline]
    pub(super) fn note_used(&mut self, bytes: usize) -> Option<()> {
        self.unused = self.unused.checked_sub(bytes)?;
        Some(())
    }

    pub(super) fn note_given_back(&mut self, bytes: usize) -> Option<()> {
        self.note_used(bytes)?;
        self.budget
            .with(self.traffic, |account| account.release(bytes));
        Some(())
    }

    /// `None` means that no message is that long, or that it has the means for a longest one already.
    pub(super) fn note_wanted(&mut self, total: u32) -> Option<()> {
        let (more, longest) = (
            lead(total, self.total).unwrap_or(0),
            cost(self.terms.max_message),
        );
        self.wanted = self.wanted.max(more);
        (more <= longest).then_some(())
    }

    #[inline]
    pub(super) fn is_low(&self, standing: usize) -> bool {
        self.wanted > 0 || self.unused < standing / 2
    }

    /// Grants what is wanted and tops up the rest, as far as the budget allows.
    pub(super) fn renew(&mut self) -> Option<Header> {
        let (limit, standing) = (self.terms.account_bytes(), self.terms.standing_grant());
        if !self.is_low(standing) {
            return None;
        }
        let more = self.budget.with(self.traffic, |account| match self.wanted {
            0 => account.take_spare(standing - self.unused, limit),
            wanted if account.take(wanted, limit, (&self.owner.0, self.owner.1)) => {
                wanted + account.take_spare(standing, limit)
            }
            _ => 0,
        });
        (more > 0).then(|| {
            (self.unused, self.wanted) = (self.unused + more, 0);
            self.total = self.total.wrapping_add(more as u32);
            self.traffic.note(Kind::Grant, self.total)
        })
    }
}

impl Drop for Grants {
    fn drop(&mut self) {
        self.budget.with(self.traffic, |account| {
            account.leave((&self.owner.0, self.owner.1));
            account.release(self.unused);
        });
    }
}
