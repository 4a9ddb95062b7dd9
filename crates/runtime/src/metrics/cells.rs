//! Words that each reactor has its own copy of.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::reactor::{Handle, with_reactor};

/// Some CPUs fetch cache lines in pairs.
const LINE_BYTES: usize = 128;
const LINE_WORDS: usize = LINE_BYTES / size_of::<AtomicU64>();

/// A shard for each reactor of one runtime, and a last one that every other OS thread shares.
pub(super) struct Cells {
    runtime: u64,
    reactors: usize,
    /// The words before the first whole line.
    skipped: usize,
    shard_words: usize,
    words: Box<[AtomicU64]>,
}

/// Some of the caller's own words. It stays on the caller's OS thread.
#[derive(Clone, Copy)]
pub(super) struct Shard<'a> {
    words: &'a [AtomicU64],
    is_shared: bool,
}

impl Cells {
    pub(super) fn new(runtime: &Handle, words: usize) -> Self {
        let (reactors, shard_words) = (runtime.reactors(), words.next_multiple_of(LINE_WORDS));
        let all = shard_words * (reactors + 1) + LINE_WORDS;
        let words = Box::from_iter((0..all).map(|_| AtomicU64::new(0)));
        Self {
            runtime: runtime.shared().id,
            reactors,
            skipped: words.as_ptr().addr().wrapping_neg() % LINE_BYTES / size_of::<AtomicU64>(),
            shard_words,
            words,
        }
    }

    /// The caller's copy of `len` words from `first`.
    #[inline(always)]
    pub(super) fn mine(&self, first: usize, len: usize) -> Shard<'_> {
        let index = with_reactor(|reactor| {
            let reactor = reactor.filter(|it| it.shared().id == self.runtime);
            reactor.map_or(self.reactors, |it| it.index)
        });
        Shard {
            words: &self.words[self.skipped + index * self.shard_words + first..][..len],
            is_shared: index == self.reactors,
        }
    }

    fn copies(&self, word: usize) -> impl Iterator<Item = u64> {
        let words = self.words[self.skipped + word..].iter();
        let copies = words.step_by(self.shard_words).take(self.reactors + 1);
        copies.map(|it| it.load(Acquire))
    }

    pub(super) fn sum(&self, word: usize) -> u64 {
        self.copies(word).fold(0, u64::wrapping_add)
    }

    pub(super) fn float_sum(&self, word: usize) -> f64 {
        self.copies(word).map(f64::from_bits).sum()
    }
}

impl Shard<'_> {
    /// Returns the new value. A reactor's threads are not preempted, so they need no atomic addition.
    #[inline(always)]
    pub(super) fn add(self, word: usize, amount: u64) -> u64 {
        let word = &self.words[word];
        if self.is_shared {
            std::hint::cold_path();
            return word.fetch_add(amount, Release).wrapping_add(amount);
        }
        let sum = word.load(Relaxed).wrapping_add(amount);
        word.store(sum, Release);
        sum
    }

    #[inline]
    pub(super) fn add_float(self, word: usize, amount: f64) {
        let add = |bits: u64| (f64::from_bits(bits) + amount).to_bits();
        match self.is_shared {
            true => drop(self.words[word].update(Release, Relaxed, add)),
            false => self.set(word, add(self.get(word))),
        }
    }

    #[inline(always)]
    pub(super) fn get(self, word: usize) -> u64 {
        self.words[word].load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn set(self, word: usize, value: u64) {
        self.words[word].store(value, Release);
    }

    pub(super) fn is_shared(self) -> bool {
        self.is_shared
    }
}
