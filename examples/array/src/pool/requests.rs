//! A client's requests, as the owner carries them out.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rmi::CancelToken;
use rmi::block::ErrorKind;
use rmi::io::IoBuf;
use rmi::sync::Mutex;
use serde::{Deserialize, Serialize};

use super::room::Priority;
use super::transact::{Author, moved};
use super::{Pool, State};
use crate::catalog::{Block, Content, FANOUT, Found, Id, Step, Tx};
use crate::failure::{Failure, Result};
use crate::log::no_space;
use crate::members::Nodes;
use crate::shape::PAGE;
use crate::store::Epoch;
use crate::threads::in_parallel;

/// Says who sends a request. A node takes a higher number once it has lost track of one, and the owner then refuses
/// the lower. So a request that was given up cannot land on top of a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub epoch: Epoch,
    pub node: usize,
    /// New at each start of that node.
    pub start: [u8; 16],
    pub number: u64,
}

/// A change to some bytes of a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub volume: Id,
    pub bytes: Range<u64>,
}

/// The places that a range of bytes touches.
fn places_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / PAGE as u64..bytes.end.div_ceil(PAGE as u64)
}

impl Pool {
    /// Runs a request as part of the term, whatever becomes of its caller.
    pub(super) fn serve<R>(
        &self,
        ticket: Ticket,
        priority: Priority,
        request: impl FnOnce(&Author<'_>) -> Result<R>,
    ) -> Result<R> {
        let (members, caller) = (&self.log.members, CancelToken::current());
        if ticket.epoch != members.epoch {
            return Err(Failure::NotNow("the owner has changed".into()));
        }
        let check = |state: &State| match state.tickets.get(&ticket.node) {
            _ if caller.is_cancelled() => Err(Failure::NotNow("its caller has left".into())),
            Some(newest) if *newest == ticket => Ok(()),
            _ => Err(Failure::NotNow(
                "its node has lost track of a request".into(),
            )),
        };
        let mut state = self.state.lock();
        if !caller.is_cancelled()
            && state
                .tickets
                .get(&ticket.node)
                .is_none_or(|it| it.start != ticket.start || it.number < ticket.number)
        {
            state.tickets.insert(ticket.node, ticket);
        }
        check(&state)?;
        drop(state);
        // An owner that has been replaced must not report its own view's errors either.
        members.life.run(|| {
            request(&Author {
                priority,
                check: &check,
            })
            .or_else(|failure| match failure {
                Failure::Final(_) => members
                    .check_term()
                    .and_then(|()| members.confirm(Nodes::default()))
                    .and(Err(failure)),
                passing => Err(passing),
            })
        })
    }

    /// Parks until the changes that a request has made, or has found to be made already, can be acknowledged.
    pub(super) fn acknowledge(&self, has_changed: bool) -> Result<()> {
        self.settle()?;
        // A frame that is written proves that the stores obey this owner.
        if has_changed {
            Ok(())
        } else {
            self.log.members.confirm(Nodes::default())
        }
    }

    pub fn read(&self, ticket: Ticket, volume: Id, bytes: Range<u64>) -> Result<IoBuf> {
        self.serve(ticket, Priority::Freeing, |_| {
            let (whole, _, heard) = self.read_places(volume, places_of(&bytes))?;
            self.log.members.confirm(heard)?;
            let (skipped, len) = (
                bytes.start as usize % PAGE,
                (bytes.end - bytes.start) as usize,
            );
            Ok(if len == whole.len() {
                whole
            } else {
                whole[skipped..][..len].into()
            })
        })
    }

    /// Returns their bytes, their blocks' ids, and the stores that have answered.
    fn read_places(&self, volume: Id, places: Range<u64>) -> Result<(IoBuf, Vec<Id>, Nodes)> {
        let (mut ids, mut blocks) = (Vec::new(), Vec::<(usize, Block)>::new());
        while let Some(place) = Some(places.start + ids.len() as u64).filter(|it| *it < places.end)
        {
            let left = (places.end - place) as usize;
            let found = self.look(|tx| {
                let volume = tx.volume(volume, &places)?;
                let ids = match tx.find(&volume, place)? {
                    Found::Hole { end } => vec![0; (end - place).min(left as u64) as usize],
                    Found::Blocks(ids) => ids,
                };
                let with_block = |id| Ok((id, (id != 0).then(|| tx.block(id)).transpose()?));
                ids.into_iter()
                    .take(left)
                    .map(with_block)
                    .collect::<Result<Vec<_>, _>>()
            })?;
            for (id, block) in found {
                blocks.extend(block.map(|it| (ids.len(), it)));
                ids.push(id);
            }
        }
        let state = self.state.lock();
        let are_durable = blocks.iter().all(|(_, it)| state.is_durable(&it.pointer));
        drop(state);
        if !are_durable {
            self.settle()?;
        }

        let is_next = |(_, one): &(usize, Block), (_, next): &(usize, Block)| {
            (one.pointer.segment, one.pointer.end()) == (next.pointer.segment, next.pointer.offset)
        };
        let result = Mutex::new((IoBuf::try_new(ids.len() * PAGE)?, Nodes::default()));
        in_parallel(&Vec::from_iter(blocks.chunk_by(is_next)), 8, |run| {
            let items = self
                .log
                .read(&Vec::from_iter(run.iter().map(|(_, it)| it.pointer)))?
                .ok_or_else(moved)?;
            let (mut result, mut rest) = (result.lock(), &items.bytes[..]);
            result.1 = result.1.union(items.heard);
            run.iter().try_for_each(|(index, block)| {
                let stored;
                (stored, rest) = rest.split_at(block.pointer.len.into());
                block.unpack(stored, &mut result.0[index * PAGE..][..PAGE])
            })
        })?;
        let (bytes, heard) = result.into_inner();
        Ok((bytes, ids, heard))
    }

    /// Writes `data`, or zeroes if that is `None`. Returns when the change is durable.
    pub fn write(
        &self,
        ticket: Ticket,
        Change { volume, bytes }: &Change,
        data: Option<&[u8]>,
    ) -> Result<()> {
        if bytes.end < bytes.start
            || data.is_some_and(|it| it.len() as u64 != bytes.end - bytes.start)
        {
            return Err(Failure::Final(ErrorKind::InvalidInput.into()));
        }
        self.written
            .fetch_add(data.map_or(0, |it| it.len() as u64), Relaxed);
        self.serve(ticket, Priority::Storing, |author| {
            // Even a request that finds nothing to change would depend on the log's last frame.
            if !self.has_firm_tail() {
                return Err(no_space());
            }
            let (mut at, mut has_changed) = (bytes.start, false);
            while at < bytes.end {
                let (place, skipped) = (at / PAGE as u64, at as usize % PAGE);
                let len = (PAGE - skipped).min((bytes.end - at).min(PAGE as u64) as usize);
                let part = data.map(|it| &it[(at - bytes.start) as usize..][..len]);
                let (end, changed) = match part {
                    None if len == PAGE => {
                        self.clear(author, *volume, place..bytes.end / PAGE as u64)?
                    }
                    Some(block) if len == PAGE => (
                        at + len as u64,
                        self.put(author, *volume, place, block, None)? == Some(true),
                    ),
                    _ => (
                        at + len as u64,
                        self.patch(
                            author,
                            *volume,
                            place,
                            skipped,
                            part.unwrap_or(&[0; PAGE][..len]),
                        )?,
                    ),
                };
                (at, has_changed) = (end, has_changed | changed);
            }
            self.acknowledge(has_changed)
        })
    }

    /// Writes one block, unless the place has another than `expected`. Says whether that changed anything.
    fn put(
        &self,
        author: &Author<'_>,
        volume: Id,
        place: u64,
        bytes: &[u8],
        expected: Option<Id>,
    ) -> Result<Option<bool>> {
        let (content, places) = (Content::of(bytes), place..place + 1);
        let priority = if content.is_some() {
            author.priority
        } else {
            Priority::Freeing
        };
        let item = content.as_ref().map_or(&[][..], |it| &it.stored);
        let applied = self.change(
            &Author {
                priority,
                ..*author
            },
            item,
            |tx| {
                tx.change_volume(volume, &places, |tx, volume| {
                    let present = (expected.is_some() || content.is_none())
                        .then(|| tx.block_at(volume, place))
                        .transpose()?;
                    match &content {
                        _ if expected.is_some() && present != expected => return Ok(false),
                        None if present == Some(0) => {}
                        None => tx.set(volume, places.clone(), 0)?,
                        Some(content) => {
                            let block =
                                tx.store_block(content, |segment| self.log.is_sound(segment))?;
                            tx.set(volume, places.clone(), block)?;
                        }
                    }
                    Ok(true)
                })
            },
        )?;
        Ok(applied.result.then_some(applied.has_changed))
    }

    /// Writes a part of a block.
    fn patch(
        &self,
        author: &Author<'_>,
        volume: Id,
        place: u64,
        skipped: usize,
        part: &[u8],
    ) -> Result<bool> {
        loop {
            let (mut block, ids, _) = self.read_places(volume, place..place + 1)?;
            block[skipped..][..part.len()].copy_from_slice(part);
            if let Some(has_changed) = self.put(author, volume, place, &block, Some(ids[0]))? {
                return Ok(has_changed);
            }
        }
    }

    /// Empties the first of `places`. Returns the byte after those, and whether any had a block.
    fn clear(&self, author: &Author<'_>, volume: Id, places: Range<u64>) -> Result<(u64, bool)> {
        let (end, has_blocks) = self.look(|tx| run_at(tx, volume, &places))?;
        let end = if has_blocks {
            places
                .end
                .min((places.start + 1).next_multiple_of(FANOUT as u64))
        } else {
            end
        };
        let (author, cleared) = (
            Author {
                priority: Priority::Freeing,
                ..*author
            },
            places.start..end,
        );
        let clear = || {
            self.change(&author, &[], |tx| {
                tx.change_volume(volume, &cleared, |tx, it| tx.set(it, cleared.clone(), 0))
            })
        };
        Ok((end * PAGE as u64, has_blocks && clear()?.has_changed))
    }
}

/// Where the run of places ends that are like the first of `places`, and whether they have blocks.
fn run_at(tx: &mut Tx<'_>, volume: Id, places: &Range<u64>) -> Step<(u64, bool)> {
    let volume = tx.volume(volume, places)?;
    let (end, has_blocks) = match tx.find(&volume, places.start)? {
        Found::Hole { end } => (end, false),
        Found::Blocks(ids) => (
            places.start
                + ids
                    .iter()
                    .take_while(|&&id| (id == 0) == (ids[0] == 0))
                    .count() as u64,
            ids[0] != 0,
        ),
    };
    Ok((end.min(places.end), has_blocks))
}

impl Pool {
    /// How many of these bytes, from the first on, are all data or all a hole, and whether they are data.
    pub fn extent(&self, ticket: Ticket, volume: Id, bytes: Range<u64>) -> Result<(u64, bool)> {
        self.serve(ticket, Priority::Freeing, |_| {
            let places = places_of(&bytes);
            let (mut end, has_blocks) = self.look(|tx| run_at(tx, volume, &places))?;
            for _ in 0..1024 {
                match (end < places.end)
                    .then(|| self.look(|tx| run_at(tx, volume, &(end..places.end))))
                    .transpose()?
                {
                    Some((further, is_alike)) if is_alike == has_blocks => end = further,
                    _ => break,
                }
            }
            self.log.members.confirm(Nodes::default())?;
            Ok((bytes.end.min(end * PAGE as u64) - bytes.start, has_blocks))
        })
    }
}
