//! Checking the metadata, and finding the volumes that have lost data.

use std::collections::{BTreeMap, BTreeSet};

use rmi::block::ErrorKind;

use super::Pool;
use crate::catalog::{Audit, Auditor, Found, Loss, Step, Tx, VolumeInfo};
use crate::failure::Result;
use crate::log::{Kind, Pointer};
use crate::shape::PAGE;

impl Pool {
    pub(super) fn check(&self) -> Result<Audit> {
        let mut audit = self.audit()?;
        let damaged = BTreeSet::from_iter(
            self.log
                .root()
                .segments
                .values()
                .filter(|it| it.is_damaged)
                .map(|it| it.stripe.number),
        );
        if !damaged.is_empty() {
            for volume in self.volumes()? {
                match self.loss_of(&volume, &damaged) {
                    // It has just been deleted.
                    Err(failure) if failure.is(ErrorKind::Offline) => {}
                    loss => audit.losses.extend(loss?),
                }
            }
        }
        Ok(audit)
    }

    /// Reads all of the metadata. Checkpoints wait meanwhile, and so do writes once the log is long.
    fn audit(&self) -> Result<Audit> {
        let _no_checkpoint = self.page_draft.lock();
        let state = self.state.lock();
        let (view, root) = (state.tree.view(0..u64::MAX), self.log.root().clone());
        drop(state);
        let (mut auditor, mut page_bytes) = (Auditor::default(), BTreeMap::<u64, u64>::new());
        let load = |pointer: &Pointer| {
            rmi::yield_now();
            *page_bytes.entry(pointer.segment).or_default() += u64::from(pointer.len);
            self.load(pointer)
        };
        view.for_each(load, |key, value| auditor.visit(key, value))?;
        let mut audit = auditor.finish(|number| {
            root.segments
                .get(&number)
                .is_some_and(|it| it.kind == Kind::Blocks)
        });
        let with_pages = root.segments.iter().filter(|(_, it)| it.page_bytes > 0);
        if !with_pages
            .map(|(number, it)| (*number, it.page_bytes))
            .eq(page_bytes)
        {
            audit
                .problems
                .push("the root's counts of the tree's pages are wrong".into());
        }
        let mut places = Vec::from_iter(root.segments.values().flat_map(|it| &it.stripe.places));
        places.sort();
        if !places.is_sorted_by(|a, b| a < b) {
            audit
                .problems
                .push("two segments have the same slot".into());
        }
        Ok(audit)
    }

    /// Reads those of a volume's blocks that are in `damaged` segments.
    fn loss_of(&self, volume: &VolumeInfo, damaged: &BTreeSet<u64>) -> Result<Option<Loss>> {
        let (mut place, mut loss) = (0, None);
        while place < volume.size / PAGE as u64 {
            rmi::yield_now();
            let (end, pointers) = self.look(|tx| pointers_from(tx, volume, place))?;
            for (place, pointer) in pointers.iter().filter(|it| damaged.contains(&it.1.segment)) {
                match self.log.read(&[*pointer]) {
                    Err(failure) if failure.is(ErrorKind::Corrupted) => {
                        let first = || Loss {
                            volume: volume.name.clone(),
                            offset: place * PAGE as u64,
                            bytes: 0,
                        };
                        loss.get_or_insert_with(first).bytes += PAGE as u64;
                    }
                    outcome => _ = outcome?,
                }
            }
            place = end;
        }
        Ok(loss)
    }
}

/// Where the hole or the bottom node at `place` ends, and its blocks with their places.
fn pointers_from(
    tx: &mut Tx<'_>,
    volume: &VolumeInfo,
    place: u64,
) -> Step<(u64, Vec<(u64, Pointer)>)> {
    let volume = tx.volume(volume.id, &(place..place + 1))?;
    let ids = match tx.find(&volume, place)? {
        Found::Hole { end } => return Ok((end, Vec::new())),
        Found::Blocks(ids) => ids,
    };
    let blocks = (place..).zip(&ids).filter(|it| *it.1 != 0);
    let pointers = blocks.map(|(place, &id)| Ok((place, tx.block(id)?.pointer)));
    Ok((place + ids.len() as u64, pointers.collect::<Step<_>>()?))
}
