//! A counting limit that reactors share without sharing a cache line.
//!
//! Each reactor has a shard of the free permits, takes from the others only when its own is empty,
//! and always releases into its own. Permits so drift to where they are used.
//!
//! A reactor that finds none leaves a *claim*. Releases serve claims first and in turn, so a busy
//! reactor cannot keep a full pool to itself.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};

use crossbeam_utils::CachePadded;

use crate::sys::model::{AtomicU8, AtomicUsize, fence};

// | `claim` | Meaning | Left by |
// | --- | --- | --- |
// | `NONE` | | the reactor, to `OPEN` |
// | `OPEN` | the reactor waits for a permit | a releaser, to `GRANTED`; or the reactor |
// | `GRANTED` | a permit has been set aside for it | the reactor |
const NONE: u8 = 0;
const OPEN: u8 = 1;
const GRANTED: u8 = 2;

struct Shard {
    free: AtomicUsize,
    claim: AtomicU8,
}

pub(crate) struct Permits {
    shards: Box<[CachePadded<Shard>]>,
    /// At least the number of open claims.
    claims: CachePadded<AtomicUsize>,
}

impl Permits {
    pub(crate) fn new(permits: usize, reactors: usize) -> Self {
        let shard = |index| Shard {
            free: AtomicUsize::new(permits / reactors + usize::from(index < permits % reactors)),
            claim: AtomicU8::new(NONE),
        };
        Self {
            shards: (0..reactors).map(shard).map(CachePadded::new).collect(),
            claims: CachePadded::new(AtomicUsize::new(0)),
        }
    }

    /// Every shard's index, starting at `first`.
    #[inline]
    fn starting_at(&self, first: usize) -> impl Iterator<Item = usize> {
        (first..self.shards.len()).chain(0..first)
    }

    #[inline]
    pub(crate) fn try_take(&self, reactor: usize) -> bool {
        self.starting_at(reactor).any(|index| {
            let free = &self.shards[index].free;
            let one_less = |free: usize| free.checked_sub(1);
            free.fetch_update(AcqRel, Acquire, one_less).is_ok()
        })
    }

    /// Takes a permit, or leaves a claim. For that reactor only, which must [`withdraw`] a claim
    /// that it no longer needs.
    ///
    /// [`withdraw`]: Self::withdraw
    #[inline]
    pub(crate) fn take_or_claim(&self, reactor: usize) -> bool {
        let claim = &self.shards[reactor].claim;
        match claim.load(Acquire) {
            GRANTED => {
                claim.store(NONE, Relaxed);
                true
            }
            _ if self.try_take(reactor) => true,
            OPEN => false,
            _ => {
                self.claims.fetch_add(1, AcqRel);
                claim.swap(OPEN, AcqRel);
                // With the fence in `release`: it sees the claim, or this sees its permit.
                fence(SeqCst);
                self.try_take(reactor)
            }
        }
    }

    /// Whether `reactor` has a claim, open or granted.
    #[inline]
    pub(crate) fn has_claim(&self, reactor: usize) -> bool {
        self.shards[reactor].claim.load(Relaxed) != NONE
    }

    /// Ends a claim. Returns whether it had been granted, so that the caller now has a permit.
    #[must_use]
    pub(crate) fn withdraw(&self, reactor: usize) -> bool {
        let claim = self.shards[reactor].claim.swap(NONE, AcqRel);
        if claim == OPEN {
            self.claims.fetch_sub(1, AcqRel);
        }
        claim == GRANTED
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.claims.load(Relaxed) > 0
    }

    /// Gives a permit back, and calls `nudge` with the reactor that it was granted to, if any.
    #[inline]
    pub(crate) fn release(&self, reactor: usize, nudge: impl FnOnce(usize)) {
        loop {
            if self.is_wanted()
                && let Some(claimant) = self.grant(reactor)
            {
                return nudge(claimant);
            }
            self.shards[reactor].free.fetch_add(1, SeqCst);
            // On x86 the locked instruction above is already this fence.
            if cfg!(any(loom, not(target_arch = "x86_64"))) {
                fence(SeqCst);
            }
            let is_open = |shard: &CachePadded<Shard>| shard.claim.load(SeqCst) == OPEN;
            let is_late = self.claims.load(SeqCst) > 0 && self.shards.iter().any(is_open);
            if !(is_late && self.try_take(reactor)) {
                return;
            }
        }
    }

    #[cold]
    fn grant(&self, releaser: usize) -> Option<usize> {
        let after = (releaser + 1) % self.shards.len();
        let claimant = self.starting_at(after).find(|&index| {
            let claim = &self.shards[index].claim;
            claim.load(Relaxed) == OPEN
                && claim
                    .compare_exchange(OPEN, GRANTED, AcqRel, Relaxed)
                    .is_ok()
        })?;
        self.claims.fetch_sub(1, AcqRel);
        Some(claimant)
    }
}
