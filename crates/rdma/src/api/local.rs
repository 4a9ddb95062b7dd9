//! A node's reads and writes of its own exposures, which are copies.

use std::ops::Range;

use rmi_io::{Bufs, BufsMut};

use crate::shared::Shared;
use crate::types::{Access, Error, RemoteBuf, Result};
use crate::wire::RemoteAddress;

/// Each copy holds its exposure's spin lock.
const PIECE_BYTES: usize = 64 << 10;

/// Calls `copy` for each piece of the `len` bytes at `offset`, with their range among those.
fn for_each_piece(
    memory: &RemoteBuf,
    (mut offset, len): (usize, usize),
    mut copy: impl FnMut(RemoteAddress, Range<usize>) -> Option<()>,
) -> Result<()> {
    let mut done = 0;
    for segment in &memory.segments {
        while offset < segment.len && done < len {
            let count = (segment.len - offset).min(len - done).min(PIECE_BYTES);
            let place = RemoteAddress {
                key: segment.keys[0],
                address: segment.address + offset as u64,
            };
            copy(place, done..done + count).ok_or_else(|| Error::access_refused().sent_if(true))?;
            (offset, done) = (offset + count, done + count);
        }
        offset = offset.saturating_sub(segment.len);
    }
    Ok(())
}

pub(super) fn read(
    node: &Shared,
    from: &RemoteBuf,
    mut offset: usize,
    mut into: BufsMut<'_>,
) -> Result<()> {
    from.check(
        (node.profile.incarnation, 0),
        Access::Read,
        offset,
        into.len(),
    )?;
    for local in into.iter_mut() {
        for_each_piece(from, (offset, local.len()), |place, range| {
            node.windows.read(place, range.len(), |bytes| {
                local[range].copy_from_slice(bytes)
            })
        })?;
        offset += local.len();
    }
    Ok(())
}

pub(super) fn write(
    node: &Shared,
    to: &RemoteBuf,
    mut offset: usize,
    from: Bufs<'_>,
) -> Result<()> {
    to.check(
        (node.profile.incarnation, 0),
        Access::Write,
        offset,
        from.len(),
    )?;
    for local in from.iter() {
        for_each_piece(to, (offset, local.len()), |place, range| {
            node.windows.write(place, &local[range])
        })?;
        offset += local.len();
    }
    Ok(())
}
