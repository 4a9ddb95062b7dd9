//! Finding a journal's header and its end.
//!
//! A batch is written only when the one before it is durable. So a bad batch is a torn tail if nothing
//! was written after it, and is damage otherwise.

use std::collections::VecDeque;

use super::area::Area;
use super::format::{Found, Header, Mark, VERSION};
use crate::block::info::invalid;
use crate::block::{BlockDevice, Error, ErrorKind, Result};

/// The newest whole header, and which copy it is.
pub(super) fn newest(copies: &[Result<Found>; 2]) -> Option<(usize, Header)> {
    let whole = (0..2).filter_map(|copy| match copies[copy] {
        Ok(Found::Header(header)) => Some((copy, header)),
        _ => None,
    });
    whole.max_by_key(|(_, header)| header.generation)
}

pub(super) fn damaged(area: &Area<impl BlockDevice>, what: &str) -> Error {
    let at = area.offset();
    let message = format!("the journal at offset {at} is damaged: {what}");
    Error::new(ErrorKind::Corrupted, message)
}

pub(super) fn find_header(area: &Area<impl BlockDevice>) -> Result<(usize, Header)> {
    let (copies, at) = (area.read_headers()?, area.offset());
    for copy in &copies {
        if let Ok(Found::Version(version)) = copy {
            let message = format!(
                "the journal at offset {at} has format {version}, and this program knows only {VERSION}; use a newer one"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    let Some((copy, header)) = newest(&copies) else {
        let [first, second] = copies;
        return Err(match (first?, second?) {
            (Found::Nothing, Found::Nothing) => invalid(format!(
                "there is no journal at offset {at}; create one first"
            )),
            _ => damaged(area, "neither copy of its header is whole"),
        });
    };
    if (header.page_bytes as usize, header.ring_pages) != (area.page_bytes, area.ring_pages) {
        return Err(invalid(format!(
            "the journal at offset {at} was created with a ring of {} pages of {} bytes, but this range and block size give {} of {}",
            header.ring_pages, header.page_bytes, area.ring_pages, area.page_bytes
        )));
    }
    Ok((copy, header))
}

/// The start of each batch from the head on, and the end of the last. Changes nothing.
pub(super) fn find_batches(
    area: &Area<impl BlockDevice>,
    header: &Header,
) -> Result<(VecDeque<Mark>, Mark)> {
    let (mut starts, mut end) = (VecDeque::new(), header.head);
    while let Some(batch) = area.read_batch(&header.id, end)? {
        // An earlier opening has dropped this one as torn, and a later write has completed it by chance.
        if end.page >= header.sealed_page && batch.header.epoch < header.epoch {
            break;
        }
        starts.push_back(std::mem::replace(&mut end, batch.end));
    }
    // A later epoch means that both copies of the header have missed a write.
    let later = area.find_batch(&header.id, |it| {
        it.epoch > header.epoch || it.epoch == header.epoch && it.start.page > end.page
    })?;
    match later {
        Some(it) if it.epoch > header.epoch => {
            Err(damaged(area, "its header is older than its records"))
        }
        None if end.page >= header.sealed_page && end.record >= header.first_record => {
            Ok((starts, end))
        }
        _ => {
            let record = end.record.max(header.first_record);
            let what = format!("record {record} was durable, and cannot be read back");
            Err(damaged(area, &what))
        }
    }
}
