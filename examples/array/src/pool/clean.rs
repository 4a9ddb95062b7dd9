//! The cleaner, which gives the space of dead blocks back, and widens narrow segments.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rmi::block::ErrorKind;

use super::Pool;
use super::checkpoint::Thoroughness;
use super::transact::Author;
use crate::catalog::{BLOCKS, Block, USAGE, blocks_among};
use crate::failure::Result;
use crate::log::{Kind, Scan, Segment, no_space, overhead};
use crate::members::Nodes;

/// A segment is cleaned only if its blocks will take less than this part of the slots that it frees.
const MOST_COST: f64 = 0.92;
/// An idle pool is cleaned until it takes no more than this many times what is live.
const TIDY: f64 = 1.12;

/// A segment of blocks.
#[derive(Clone)]
pub struct Candidate {
    pub segment: Segment,
    pub live: u64,
    is_in_log: bool,
}

#[derive(Default)]
struct Memory {
    /// The segments that still had blocks after they were cleaned, while these nodes were attached.
    stuck: (BTreeSet<u64>, Nodes),
    /// The bytes that clients had written, and since when that has been so.
    quiet: Option<(u64, Instant)>,
}

impl Pool {
    pub(super) fn keep_cleaning(&self) {
        let (mut memory, beat) = (Memory::default(), self.log.members.settings().beat());
        while self.is_alive() {
            match self.clean(&mut memory) {
                Ok(true) => rmi::yield_now(),
                Ok(false) => self.cleaner.wait(beat),
                Err(failure) => {
                    self.note_setback(failure);
                    self.log.members.life.wait_timeout(beat / 4);
                }
            }
        }
    }

    /// Takes one step, and says whether there was any to take.
    fn clean(&self, memory: &mut Memory) -> Result<bool> {
        self.log.members.note_full_disks();
        self.log.count_spare();
        if !self.has_firm_tail() {
            return Ok(false);
        }
        self.close_if_outdated()?;
        let has_collected = self.collect_garbage()?;
        let candidates = self.candidates()?;
        if self.free_empty(&candidates)? {
            return Ok(true);
        }
        if memory.stuck.1 != self.log.members.attached() {
            memory.stuck = (BTreeSet::new(), self.log.members.attached());
        }
        memory.stuck.0.retain(|number| {
            candidates
                .iter()
                .any(|it| it.segment.stripe.number == *number)
        });

        let (headroom, slots) = (self.headroom(), self.log.shape().slots as i64);
        let is_wanted =
            headroom < 2 + slots / 16 || self.is_idle(memory) && self.is_untidy(&candidates);
        let open = self.state.lock().draft.as_ref().map(|it| it.stripe.number);
        let may_move = |it: &&Candidate| {
            Some(it.segment.stripe.number) != open
                && !memory.stuck.0.contains(&it.segment.stripe.number)
        };
        let movable = || candidates.iter().filter(may_move);
        let cheap = movable().filter(|it| is_wanted && self.cost(it) < MOST_COST);
        // One that is in the log costs a checkpoint too.
        let cheapest = cheap.min_by(|a, b| {
            a.is_in_log
                .cmp(&b.is_in_log)
                .then(self.cost(a).total_cmp(&self.cost(b)))
        });
        let is_weak = |it: &&Candidate| {
            headroom > 2 && (self.is_needlessly_narrow(&it.segment) || it.segment.is_damaged)
        };

        let (is_limited, victim) = (
            cheapest.is_none(),
            cheapest.or_else(|| movable().find(is_weak)).cloned(),
        );
        // They would keep the slots of freed segments taken.
        drop(candidates);
        match victim {
            Some(victim) if victim.is_in_log => self.checkpoint(Thoroughness::Usual)?,
            Some(victim) => match self.empty(&victim.segment, is_limited) {
                Ok(true) => {}
                Ok(false) => drop(memory.stuck.0.insert(victim.segment.stripe.number)),
                Err(failure) if failure.is(ErrorKind::NoSpace) => self.make_room_for_cleaning()?,
                Err(failure) => return Err(failure),
            },
            None if (is_wanted || self.has_narrow_pages()) && self.has_pages_to_move() => {
                self.checkpoint(Thoroughness::ForSpace)?
            }
            None if headroom < 0 && !has_collected => self.make_room_for_cleaning()?,
            None => return Ok(has_collected),
        }
        Ok(true)
    }

    /// A checkpoint lets the log's segments go, and shrinks its own reserve. Fails if that has gained nothing.
    fn make_room_for_cleaning(&self) -> Result<()> {
        let before = self.headroom();
        let has_changes = !self.state.lock().tree.recent.is_empty();
        if has_changes || self.has_pages_to_move() {
            self.checkpoint(Thoroughness::ForSpace)?;
        }
        self.free_empty(&self.candidates()?)?;
        self.log.count_spare();
        if self.headroom() > before {
            Ok(())
        } else {
            Err(no_space())
        }
    }

    /// Releases some nodes of deleted volumes, and says whether there were any.
    fn collect_garbage(&self) -> Result<bool> {
        for count in 0..256 {
            if self.look(|tx| Ok(tx.totals.garbage))? == 0 || self.headroom() < -3 && count > 0 {
                return Ok(count > 0);
            }
            match self.change(&Author::CLEANER, &[], |tx| tx.collect_garbage()) {
                Err(failure) if failure.is(ErrorKind::NoSpace) => return Ok(count > 0),
                outcome => _ = outcome?,
            }
        }
        Ok(true)
    }

    pub(super) fn candidates(&self) -> Result<Vec<Candidate>> {
        let root = self.log.root();
        let candidate = |it: &Segment| Candidate {
            segment: it.clone(),
            live: 0,
            is_in_log: root.is_in_log(it),
        };
        let mut all = Vec::from_iter(
            root.segments
                .values()
                .filter(|it| it.kind == Kind::Blocks)
                .map(candidate),
        );
        drop(root);
        for some in all.chunks_mut(256) {
            self.look(|tx| {
                some.iter_mut().try_for_each(|it| {
                    tx.get(&USAGE, it.segment.stripe.number)
                        .map(|live| it.live = live.unwrap_or(0))
                })
            })?;
        }
        Ok(all)
    }

    /// Says whether there were any to free.
    fn free_empty(&self, candidates: &[Candidate]) -> Result<bool> {
        let empty = BTreeSet::from_iter(
            candidates
                .iter()
                .filter(|it| it.live == 0 && !it.is_in_log)
                .map(|it| it.segment.stripe.number),
        );
        if !empty.is_empty() {
            self.settle()?;
            self.log
                .publish(|root| root.segments.retain(|number, _| !empty.contains(number)))?;
        }
        Ok(!empty.is_empty())
    }

    fn is_idle(&self, memory: &mut Memory) -> bool {
        let written = self.written.load(Relaxed);
        memory.quiet.take_if(|(before, _)| *before != written);
        rmi::now() - memory.quiet.get_or_insert((written, rmi::now())).1
            >= 4 * self.log.members.settings().beat()
    }

    fn is_untidy(&self, candidates: &[Candidate]) -> bool {
        let live = candidates.iter().map(|it| it.live).sum::<u64>() + self.tree_bytes.load(Relaxed);
        let taken: usize = self
            .log
            .root()
            .segments
            .values()
            .map(|it| it.stripe.data)
            .sum();
        (taken as u64 * self.log.shape().slot_bytes) as f64 > TIDY * live as f64
    }

    /// The slots that moving its blocks would take, for each that it would free on a node that can use it.
    fn cost(&self, candidate: &Candidate) -> f64 {
        let (shape, stripe) = (self.log.shape(), &candidate.segment.stripe);
        let width = self.log.width().unwrap_or(shape.layout.width());
        let content = (width - shape.layout.parity()) as u64 * shape.slot_bytes;
        let room = content - overhead(content, width - shape.layout.parity());
        let freed = stripe.places.len() - stripe.nodes().without(self.log.members.writable()).len();
        candidate.live as f64 / room as f64 * width as f64 / (freed as f64).max(0.01)
    }

    pub(super) fn is_needlessly_narrow(&self, segment: &Segment) -> bool {
        let full = self.log.shape().layout.width();
        segment.stripe.places.len() < full && self.log.width() == Some(full)
    }

    fn has_narrow_pages(&self) -> bool {
        self.log
            .root()
            .segments
            .values()
            .any(|it| it.kind == Kind::Pages && self.is_needlessly_narrow(it))
    }

    /// Moves a segment's blocks to the log, and says whether none is left.
    fn empty(&self, segment: &Segment, is_limited: bool) -> Result<bool> {
        let (number, mut row) = (segment.stripe.number, 0);
        let is_empty = || {
            self.look(|tx| tx.get(&USAGE, number))
                .map(|live| live.is_none())
        };
        let mut scan =
            Scan::new(&self.log, Arc::clone(&segment.stripe), Scan::LONG_STEP).without_repairs();
        while row < segment.rows && !is_empty()? {
            let frame = scan.frame_at(row)?;
            row = frame.as_ref().map_or(row + 1, |it| it.rows.end);
            if let Some((records, frame)) = frame.and_then(|frame| Some((frame.records()?, frame)))
            {
                let records = postcard::from_bytes(&records)?;
                for (id, block) in
                    blocks_among(&records).filter(|(_, it)| it.pointer.segment == number)
                {
                    if self.look(|tx| tx.is_block_at(id, &block.pointer))?
                        && let Some(item) = frame.item(&block.pointer)
                    {
                        self.change(&Author::CLEANER, item, |tx| {
                            tx.move_block(id, &block.pointer)
                        })?;
                    }
                }
            }
            let bytes = std::mem::take(&mut scan.bytes_read);
            if is_limited && self.headroom() > 2 {
                self.pace(bytes)?;
            }
        }
        while !is_empty()? && self.move_strays(number)? {}
        is_empty()
    }

    /// Moves some readable blocks whose frames' records are lost, and says whether there were any. It reads every block's entry.
    fn move_strays(&self, number: u64) -> Result<bool> {
        const MOST: usize = 1 << 16;
        let (mut strays, no_checkpoint) = (Vec::new(), self.page_draft.lock());
        let view = self.state.lock().tree.view(BLOCKS.keys());
        let load = |pointer: &_| {
            rmi::yield_now();
            self.load(pointer)
        };
        let searched = view.for_each(load, |key, value| {
            let Block { pointer, .. } = postcard::from_bytes(value)?;
            let is_stray = pointer.segment == number && strays.len() < MOST;
            strays.extend(
                BLOCKS
                    .number_of(key)
                    .filter(|_| is_stray)
                    .map(|id| (id, pointer)),
            );
            Ok(())
        });
        drop(no_checkpoint);
        let mut has_moved = false;
        for (id, pointer) in strays {
            match self.log.read(&[pointer]) {
                Ok(Some(item)) => {
                    has_moved |= self
                        .change(&Author::CLEANER, &item.bytes, |tx| {
                            tx.move_block(id, &pointer)
                        })?
                        .has_changed
                }
                Err(failure) if !failure.is(ErrorKind::Corrupted) => return Err(failure),
                _ => {}
            }
        }
        match searched {
            Err(failure) if !failure.is(ErrorKind::Corrupted) => Err(failure),
            _ => Ok(has_moved),
        }
    }
}
