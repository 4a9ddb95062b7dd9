//! Reading what pointers point to.

use std::ops::Range;
use std::sync::Arc;

use super::{Log, Pointer, Scan, Stripe, parity};
use crate::failure::{Failure, Result};
use crate::members::{Nodes, Pages};
use crate::shape::PAGE;

/// The items of a run of pointers.
pub struct Items {
    /// One after another.
    pub bytes: Vec<u8>,
    /// The stores that have answered.
    pub heard: Nodes,
}

impl Log {
    /// Reads items that lie one after another in a segment. `None` if that has been freed, so they have moved.
    pub fn read(&self, run: &[Pointer]) -> Result<Option<Items>> {
        let range = run[0].offset..run[run.len() - 1].end();
        let segment = self
            .root()
            .segments
            .get(&run[0].segment)
            .map(|it| (Arc::clone(&it.stripe), it.suspects));
        let Some((stripe, suspects)) = segment else {
            return Ok(None);
        };
        let mut items = self.read_unchecked(&stripe, suspects, range.clone());
        for pointer in run {
            let item =
                &mut items.bytes[(pointer.offset - range.start) as usize..][..pointer.len.into()];
            if !pointer.is_to(item) {
                self.recover(&stripe, pointer, item)?;
            }
        }
        Ok(Some(items))
    }

    /// Reads only the pages that have the range, or whole rows if a shard must be rebuilt. Gives zeroes for what it lacks.
    fn read_unchecked(&self, stripe: &Stripe, suspects: Nodes, range: Range<u64>) -> Items {
        let (data, usable) = (
            stripe.data as u64,
            self.members.attached().without(suspects),
        );
        let pages = range.start / PAGE as u64..range.end.div_ceil(PAGE as u64);
        let rows = pages.start / data..pages.end.div_ceil(data);
        let is_usable = |shard: &usize| usable.has(stripe.places[*shard].0);
        let wanted = pages
            .clone()
            .take(stripe.data)
            .map(|page| (page % data) as usize);
        let is_direct = wanted.clone().all(|shard| is_usable(&shard));
        let chosen = match is_direct {
            true => Vec::from_iter(wanted),
            false => Vec::from_iter((0..stripe.places.len()).filter(is_usable).take(stripe.data)),
        };

        let request = |&shard: &usize| {
            let (node, slot) = stripe.places[shard];
            (
                node,
                self.shape().offset_of(slot, rows.start),
                (rows.end - rows.start) as usize * PAGE,
            )
        };
        let answers = self
            .members
            .read(&Vec::from_iter(chosen.iter().map(request)));
        let mut shards: Vec<Option<Pages>> = stripe.places.iter().map(|_| None).collect();
        chosen
            .iter()
            .zip(answers)
            .for_each(|(&shard, answer)| shards[shard] = answer);
        let heard = chosen
            .iter()
            .filter(|&&shard| shards[shard].is_some())
            .map(|&shard| stripe.places[shard].0);

        let mut bytes = Vec::with_capacity((pages.end - pages.start) as usize * PAGE);
        for (index, row) in rows.enumerate() {
            let found = Vec::from_iter(
                shards
                    .iter()
                    .map(|it| Some(&it.as_ref()?.bytes[index * PAGE..][..PAGE])),
            );
            let rebuilt = (!is_direct)
                .then(|| parity::decode(stripe.data, &found))
                .flatten();
            for shard in
                (0..stripe.data).filter(|&shard| pages.contains(&(row * data + shard as u64)))
            {
                let page = rebuilt
                    .as_ref()
                    .map(|it| &it[shard * PAGE..][..PAGE])
                    .or(found[shard]);
                bytes.extend_from_slice(page.unwrap_or(&[0; PAGE]));
            }
        }
        bytes.drain(..range.start as usize % PAGE);
        bytes.truncate((range.end - range.start) as usize);
        Items {
            bytes,
            heard: heard.collect(),
        }
    }

    /// Takes an item from its whole frame, which repairs that.
    fn recover(&self, stripe: &Arc<Stripe>, pointer: &Pointer, into: &mut [u8]) -> Result<()> {
        let attached = self.members.attached();
        let row = pointer.offset / stripe.row_bytes() as u64 - u64::from(pointer.rows_into_frame);
        let mut scan = Scan::new(self, Arc::clone(stripe), 1);
        let frame = scan.frame_at(row)?;
        // A shard that cannot be repaired now is found again later.
        drop(scan.write_repairs());
        if let Some(item) = frame.as_ref().and_then(|frame| frame.item(pointer)) {
            into.copy_from_slice(item);
            return Ok(());
        }
        // The frame's header may be all that is lost.
        let parity = self.shape().layout.parity() as u32;
        for left_out in (1u32..1 << stripe.places.len()).filter(|it| it.count_ones() <= parity) {
            let nodes = stripe
                .nodes()
                .iter()
                .enumerate()
                .filter(|(bit, _)| left_out >> bit & 1 == 1);
            let item = self.read_unchecked(
                stripe,
                nodes.map(|it| it.1).collect(),
                pointer.offset..pointer.end(),
            );
            if pointer.is_to(&item.bytes) {
                into.copy_from_slice(&item.bytes);
                return Ok(());
            }
        }
        let silent = stripe.nodes().without(scan.heard);
        if silent.iter().any(|node| attached.has(node)) {
            return Err(Failure::NotNow("a node was lost during the read".into()));
        }
        self.note_damage(stripe.number);
        let (segment, absent) = (stripe.number, Vec::from_iter(silent.iter()));
        let hint = if absent.is_empty() {
            String::new()
        } else {
            format!(" without the nodes {absent:?}")
        };
        Err(Failure::corrupted(format!(
            "row {row} of segment {segment} has too many bad shards to be recovered{hint}"
        )))
    }

    pub fn note_damage(&self, segment: u64) {
        self.root()
            .segments
            .entry(segment)
            .and_modify(|it| it.is_damaged = true);
    }
}
