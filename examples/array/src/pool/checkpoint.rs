//! Checkpoints, which move the recent changes into the tree and so shorten the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Pool;
use super::rescue::Tail;
use crate::failure::Result;
use crate::log::{Draft, Kind, Pointer, Root, Segment};
use crate::threads::in_parallel;
use crate::tree::{Page, Pages, merge};

/// A checkpoint empties each segment of pages that is less full than this.
#[derive(Clone, Copy)]
pub enum Thoroughness {
    Usual = 35,
    ForSpace = 70,
}

/// Where one checkpoint puts its pages.
struct Writer<'a> {
    pool: &'a Pool,
    draft: Option<Draft>,
    to_empty: BTreeSet<u64>,
    /// By segment: the bytes of pages that have come, less those that have gone.
    gained: BTreeMap<u64, i64>,
}

impl Writer<'_> {
    fn write_frame(&mut self) -> Result<()> {
        if let Some(draft) = self.draft.take_if(|it| it.has_items()) {
            let (frame, next) = draft.finish(&[], self.pool.log.shape().rows());
            self.pool.log.write(frame)?;
            self.draft = Some(next);
        }
        Ok(())
    }
}

impl Pages for Writer<'_> {
    fn load(&mut self, pointer: &Pointer) -> Result<Arc<Page>> {
        // Reading need not park, and there may be millions of pages.
        rmi::yield_now();
        self.pool.load(pointer)
    }

    fn prefetch(&mut self, pointers: &[Pointer]) {
        let mut state = self.pool.state.lock();
        let missing = Vec::from_iter(pointers.iter().filter(|it| state.tree.cached(it).is_none()));
        drop(state);
        // An error comes again when the page is loaded.
        drop(in_parallel(&missing, 16, |pointer| {
            self.pool.load(pointer).map(drop)
        }));
    }

    fn store(&mut self, bytes: &[u8]) -> Result<Pointer> {
        let has_room =
            |draft: &Option<Draft>| draft.as_ref().is_some_and(|it| it.has_room(bytes.len(), 0));
        if !has_room(&self.draft) {
            self.write_frame()?;
        }
        if !has_room(&self.draft) {
            self.draft = Some(self.pool.log.open_segment(Kind::Pages)?);
        }
        let draft = self.draft.as_mut().expect("it has room");
        let pointer = draft.pointer_to(bytes);
        draft.push(bytes);
        *self.gained.entry(pointer.segment).or_default() += i64::from(pointer.len);
        let page = Arc::new(Page::decode(bytes)?);
        self.pool.state.lock().tree.cache(&pointer, page);
        Ok(pointer)
    }

    fn release(&mut self, pointer: &Pointer) {
        *self.gained.entry(pointer.segment).or_default() -= i64::from(pointer.len);
        self.pool.state.lock().tree.demote(pointer);
    }

    fn must_move(&self, pointer: &Pointer, level: u8) -> bool {
        // Only its parent knows where a page is.
        level > 0 && !self.to_empty.is_empty() || self.to_empty.contains(&pointer.segment)
    }
}

impl Pool {
    pub(super) fn keep_checkpointing(&self) {
        let beat = self.log.members.settings().beat();
        while self.is_alive() {
            let is_due = {
                let state = self.state.lock();
                state.tail == Tail::Firm
                    && (state.tree.merging.is_some() || self.is_checkpoint_due(&state))
            };
            match is_due.then(|| self.checkpoint(Thoroughness::Usual)) {
                Some(Ok(())) => {}
                Some(Err(failure)) => {
                    self.note_setback(failure);
                    self.log.members.life.wait_timeout(beat);
                }
                None => self.checkpointer.wait(4 * beat),
            }
        }
    }

    /// The segments of pages that a checkpoint would empty, other than the `open` one.
    fn worth_emptying(&self, open: Option<u64>, thoroughness: Thoroughness) -> BTreeSet<u64> {
        let is_worth_it = |it: &&Segment| {
            let capacity = it.stripe.data as u64 * self.log.shape().slot_bytes;
            it.page_bytes * 100 < capacity * thoroughness as u64
                || self.is_needlessly_narrow(it)
                || it.is_damaged
        };
        let root = self.log.root();
        let closed = root
            .segments
            .values()
            .filter(|it| it.kind == Kind::Pages && Some(it.stripe.number) != open);
        closed
            .filter(is_worth_it)
            .map(|it| it.stripe.number)
            .collect()
    }

    /// Whether a checkpoint for space would free or widen a segment of pages. It waits for one that is running.
    pub(super) fn has_pages_to_move(&self) -> bool {
        let draft = self.page_draft.lock();
        let open = draft
            .as_ref()
            .filter(|it| self.log.is_current(&it.stripe))
            .map(|it| it.stripe.number);
        !self.worth_emptying(open, Thoroughness::ForSpace).is_empty()
    }

    pub(super) fn checkpoint(&self, thoroughness: Thoroughness) -> Result<()> {
        let mut page_draft = self.page_draft.lock();
        let mut state = self.state.lock();
        // One that has failed is finished first, so that memory stays within its limit.
        let (changes, log_start) = match state.tree.merging.clone() {
            Some(changes) => (changes, state.merged_until),
            None => {
                let changes = Arc::new(std::mem::take(&mut state.tree.recent));
                (state.tree.merging, state.log_bytes) = (Some(Arc::clone(&changes)), 0);
                // The frames from here on may have some of these changes too. Replaying those does no harm.
                state.merged_until = state.durable_end;
                (changes, state.merged_until)
            }
        };
        let top = state.tree.top;
        drop(state);

        let draft = page_draft
            .take()
            .filter(|it| self.log.is_current(&it.stripe));
        let to_empty = self.worth_emptying(draft.as_ref().map(|it| it.stripe.number), thoroughness);
        let mut writer = Writer {
            pool: self,
            draft,
            to_empty,
            gained: BTreeMap::new(),
        };
        let merged =
            merge(&mut writer, top, &changes).and_then(|top| writer.write_frame().map(|()| top));
        let top = merged.or_else(|failure| {
            self.log
                .publish(|root| free_empty_pages(root, None))
                .and(Err(failure))
        })?;
        // The tree must have nothing that the log could still lose.
        self.settle()?;

        let mut state = self.state.lock();
        (state.tree.top, state.tree.merging) = (top, None);
        drop(state);
        self.log.publish(|root| {
            for (number, gained) in &writer.gained {
                root.segments
                    .entry(*number)
                    .and_modify(|it| it.page_bytes = it.page_bytes.wrapping_add_signed(*gained));
            }
            (root.tree, root.log_start) = (top, log_start);
            free_empty_pages(root, writer.draft.as_ref().map(|it| it.stripe.number));
            self.tree_bytes.store(root.tree_bytes(), Relaxed);
        })?;
        *page_draft = writer.draft;
        self.cleaner.ring();
        Ok(())
    }
}

pub fn free_empty_pages(root: &mut Root, open: Option<u64>) {
    root.segments
        .retain(|number, it| it.kind == Kind::Blocks || it.page_bytes > 0 || Some(*number) == open);
}
