//! Reading whole frames from all of their shards, and repairing them. A replay, the cleaner and a scrub all do this.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::frame::MOST_PAGES;
use super::{Frame, Log, Stripe, parity, shards_of};
use crate::failure::Result;
use crate::members::{Nodes, Pages};
use crate::shape::PAGE;

pub struct Scan<'a> {
    log: &'a Log,
    stripe: Arc<Stripe>,
    /// The least rows that it reads at once.
    step: u64,
    /// The rows that were read last, and each shard's pages of them.
    rows: Range<u64>,
    shards: Vec<Option<Pages>>,
    /// By shard and row: the right page, where a wrong one was found.
    repairs: BTreeMap<(usize, u64), Vec<u8>>,
    looks_for_repairs: bool,
    /// The nodes that have answered every read.
    pub heard: Nodes,
    /// Those whose wrong pages it has not been able to rewrite.
    pub unrepaired: Nodes,
    /// The bytes that it has read from each of them.
    pub bytes_read: u64,
}

impl<'a> Scan<'a> {
    /// A step for going through a whole segment.
    pub const LONG_STEP: u64 = 64;

    pub fn new(log: &'a Log, stripe: Arc<Stripe>, step: u64) -> Self {
        let heard = stripe.nodes();
        Self {
            log,
            stripe,
            step,
            rows: 0..0,
            shards: Vec::new(),
            repairs: BTreeMap::new(),
            looks_for_repairs: true,
            heard,
            unrepaired: Nodes::default(),
            bytes_read: 0,
        }
    }

    /// For a segment that is about to be freed.
    pub fn without_repairs(self) -> Self {
        Self {
            looks_for_repairs: false,
            ..self
        }
    }

    /// How many shards of the last rows were missing or not wholly readable.
    pub fn erasures(&self) -> usize {
        self.shards
            .iter()
            .filter(|it| it.as_ref().is_none_or(|pages| !pages.are_whole))
            .count()
    }

    /// `None` if no frame starts at `row`, or its first row is lost.
    pub fn frame_at(&mut self, row: u64) -> Result<Option<Frame>> {
        let (stripe, most) = (Arc::clone(&self.stripe), self.log.shape().rows());
        let first = self.solve(row..row + 1, |content| {
            Frame::begin(&stripe, row, content).is_some()
        })?;
        let frame = first.and_then(|content| Frame::begin(&stripe, row, &content));
        let Some(mut frame) = frame.filter(|it| it.rows.end <= most) else {
            return Ok(None);
        };
        for row in row + 1..frame.rows.end {
            let at = frame.content.len();
            match self.solve(row..frame.rows.end, |content| {
                frame.has_pages(at / PAGE, content)
            })? {
                Some(content) => frame.content.extend(content),
                None => {
                    frame.content.resize(at + stripe.row_bytes(), 0);
                    frame.lost.push(at..frame.content.len());
                }
            }
        }
        Ok(Some(frame))
    }

    /// Whether a frame starts soon after `row`, which shows that the one at `row` was finished. It repairs nothing.
    pub fn has_frame_after(&self, row: u64) -> Result<bool> {
        let (stripe, most) = (&self.stripe, self.log.shape().rows());
        let mut ahead = Self::new(self.log, Arc::clone(stripe), Self::LONG_STEP).without_repairs();
        for row in row + 1..most.min(row + 1 + (MOST_PAGES / stripe.data) as u64) {
            if ahead
                .solve(row..row + 1, |content| {
                    Frame::begin(stripe, row, content).is_some()
                })?
                .is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The content of the first of `rows`, which are all going to be needed. Notes its pages that are wrong.
    fn solve(
        &mut self,
        rows: Range<u64>,
        is_right: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        let row = rows.start;
        if !self.rows.contains(&row) {
            self.read(row..rows.end.max(row + self.step).min(self.log.shape().rows()))?;
        }
        let at = (row - self.rows.start) as usize * PAGE;
        let found = Vec::from_iter(
            self.shards
                .iter()
                .map(|it| Some(&it.as_ref()?.bytes[at..][..PAGE])),
        );
        let content = match parity::solve(self.stripe.data, &found, is_right) {
            Some(content) if self.looks_for_repairs => content,
            solved => return Ok(solved),
        };
        for (shard, right) in shards_of(&self.stripe, &content)?.iter().enumerate() {
            // An unreadable page was given as zeroes, which may be just what it should hold.
            let may_be_unreadable = || {
                self.shards[shard].as_ref().is_some_and(|it| !it.are_whole) && **right == [0; PAGE]
            };
            if found[shard].is_some_and(|page| *page != **right) || may_be_unreadable() {
                self.repairs.insert((shard, row), right.to_vec());
            }
        }
        Ok(Some(content))
    }

    fn read(&mut self, rows: Range<u64>) -> Result<()> {
        let len = (rows.end - rows.start) as usize * PAGE;
        let request = |&(node, slot): &(usize, u64)| {
            (node, self.log.shape().offset_of(slot, rows.start), len)
        };
        self.shards = self
            .log
            .members
            .read(&Vec::from_iter(self.stripe.places.iter().map(request)));
        let silent = self
            .stripe
            .places
            .iter()
            .zip(&self.shards)
            .filter(|(_, pages)| pages.is_none());
        self.heard = self
            .heard
            .without(silent.map(|(place, _)| place.0).collect());
        (self.rows, self.bytes_read) = (rows, self.bytes_read + len as u64);
        self.log.members.check_term()
    }

    /// Whether it is time to [write the repairs](Self::write_repairs), which share a sync while they gather.
    pub fn has_many_repairs(&self) -> bool {
        self.repairs.len() as u64 >= Self::LONG_STEP
    }

    /// Rewrites the wrong pages that it has found so far, except on disks that are full.
    pub fn write_repairs(&mut self) -> Result<()> {
        let mut runs: Vec<(usize, u64, Vec<u8>)> = Vec::new();
        for ((shard, row), page) in std::mem::take(&mut self.repairs) {
            let (node, slot) = self.stripe.places[shard];
            let offset = self.log.shape().offset_of(slot, row);
            match runs
                .last_mut()
                .filter(|run| (run.0, run.1 + run.2.len() as u64) == (node, offset))
            {
                Some(run) => run.2.extend(page),
                None => runs.push((node, offset, page)),
            }
        }
        let full = self.log.members.full();
        let skipped = runs.extract_if(.., |run| full.has(run.0)).map(|run| run.0);
        self.unrepaired = self.unrepaired.union(skipped.collect());
        let requests = runs
            .iter()
            .map(|(node, offset, bytes)| (*node, *offset, &bytes[..]));
        if let Err(failure) = self.log.members.write(&Vec::from_iter(requests)) {
            self.unrepaired = self
                .unrepaired
                .union(runs.iter().map(|run| run.0).collect());
            return Err(failure);
        }
        let bytes = runs.iter().map(|run| run.2.len() as u64).sum();
        self.log.repaired.fetch_add(bytes, Relaxed);
        self.log.written.fetch_add(bytes, Relaxed);
        Ok(())
    }
}
