//! Running transactions, and meeting their needs.

use std::sync::Arc;

use rmi::sync::MutexGuard;

use super::room::{Priority, Waiting};
use super::{Pool, State};
use crate::catalog::{Step, Tx};
use crate::failure::{Failure, Result};
use crate::log::{Pointer, no_space};
use crate::tree::{Loaded, Page, Stop};

/// A transaction that has been applied, and may not be durable yet.
pub struct Applied<R> {
    pub result: R,
    pub has_changed: bool,
}

/// On whose behalf a transaction runs.
pub(super) struct Author<'a> {
    pub priority: Priority,
    /// Fails if the request must no longer take effect. It is called under the lock.
    pub check: &'a (dyn Fn(&State) -> Result<()> + Sync),
}

impl Author<'_> {
    pub const CLEANER: Self = Self {
        priority: Priority::Cleaning,
        check: &|_| Ok(()),
    };
}

impl Pool {
    /// Runs a transaction that changes nothing.
    pub(super) fn look<R>(&self, mut look: impl FnMut(&mut Tx<'_>) -> Step<R>) -> Result<R> {
        let mut loaded = Loaded::new();
        loop {
            let outcome = Tx::new(&mut self.state.lock().tree, &loaded, None)
                .and_then(|mut tx| look(&mut tx));
            match outcome {
                Ok(result) => return Ok(result),
                Err(stop) => self.overcome(stop, &mut loaded)?,
            }
        }
    }

    /// Runs a transaction, and puts its changes in the open frame, with `item` if it stores that.
    pub(super) fn change<R>(
        &self,
        author: &Author<'_>,
        item: &[u8],
        mut change: impl FnMut(&mut Tx<'_>) -> Step<R>,
    ) -> Result<Applied<R>> {
        let (mut loaded, mut waiting) = (Loaded::new(), Waiting::default());
        loop {
            let mut guard = self.state.lock();
            self.log.members.check_term()?;
            (author.check)(&guard)?;
            if self.lacks_room(&guard, author.priority) {
                self.wait_for_room(guard, author.priority, &mut waiting)?;
                continue;
            }
            let State {
                tree,
                draft,
                records,
                is_closing,
                ..
            } = &mut *guard;
            let Some(draft) = draft
                .as_mut()
                .filter(|it| !*is_closing && self.log.is_current(&it.stripe))
            else {
                self.rotate(guard)?;
                continue;
            };

            let outcome =
                Tx::new(tree, &loaded, Some(draft.pointer_to(item))).and_then(|mut tx| {
                    let result = change(&mut tx)?;
                    if tx.grows() && tx.totals.charge() > self.most_charge(author.priority) {
                        return Err(no_space().into());
                    }
                    Ok((result, if tx.stores_item { item } else { &[] }, tx.finish()))
                });
            match outcome {
                Err(stop) => {
                    drop(guard);
                    self.overcome(stop, &mut loaded)?;
                }
                Ok((result, _, changes)) if changes.is_empty() => {
                    return Ok(Applied {
                        result,
                        has_changed: false,
                    });
                }
                Ok((result, item, changes))
                    if draft
                        .has_room(item.len(), records.stored_bytes() + changes.stored_bytes()) =>
                {
                    draft.push(item);
                    records.extend(&changes);
                    tree.recent.extend(&changes);
                    return Ok(Applied {
                        result,
                        has_changed: true,
                    });
                }
                Ok(_) if !records.is_empty() => self.start_next_frame(&mut guard)?,
                Ok(_) => self.rotate(guard)?,
            }
        }
    }

    fn start_next_frame(&self, state: &mut MutexGuard<'_, State>) -> Result<()> {
        let full = state.closed + 1;
        state.is_frame_full = true;
        self.wait_until(state, full, |state| state.closed >= full)
    }

    fn overcome(&self, stop: Stop, loaded: &mut Loaded) -> Result<()> {
        match stop {
            Stop::Failed(failure) => Err(failure),
            Stop::Missing(pointer) => self.load(&pointer).map(|page| loaded.push((pointer, page))),
        }
    }

    /// A page of the tree.
    pub(super) fn load(&self, pointer: &Pointer) -> Result<Arc<Page>> {
        if let Some(page) = self.state.lock().tree.cached(pointer) {
            return Ok(page);
        }
        let items = self.log.read(&[*pointer])?.ok_or_else(moved)?;
        let page = Arc::new(Page::decode(&items.bytes)?);
        self.state.lock().tree.cache(pointer, Arc::clone(&page));
        Ok(page)
    }
}

/// The request is tried again, and then finds the new place.
pub fn moved() -> Failure {
    Failure::NotNow("what it was reading has just been moved".into())
}
