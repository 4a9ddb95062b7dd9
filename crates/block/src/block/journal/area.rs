//! The part of a device that holds a journal: two copies of its header, and then a ring of pages.

use std::ops::Range;

use crc32c::crc32c;
use rmi_io::{Bufs, BufsMut, IoBuf};

use super::claim::Claim;
use super::format::{BATCH_HEADER_BYTES, BatchHeader, Found, Header, LENGTH_BYTES, Mark};
use crate::block::info::invalid;
use crate::block::{BlockDevice, Result, WriteOptions};

const HEADER_PAGES: u64 = 2;
const LEAST_PAGES: u64 = 32;
const LONGEST_RECORD: usize = 1 << 20;
const LONGEST_TRANSFER: usize = 1 << 20;

pub(super) struct Area<D> {
    pub(super) device: D,
    offset: u64,
    /// A write that is torn can spoil any of its pages, and no other.
    pub(super) page_bytes: usize,
    pub(super) ring_pages: u64,
    _claim: Claim,
}

/// A batch that has passed its checksums.
pub(super) struct Batch {
    pub(super) header: BatchHeader,
    pub(super) end: Mark,
    pages: IoBuf,
}

impl Batch {
    pub(super) fn body(&self) -> &[u8] {
        &self.pages[BATCH_HEADER_BYTES..][..self.header.body_bytes as usize]
    }
}

impl<D: BlockDevice> Area<D> {
    pub(super) fn new(device: D, range: Range<u64>) -> Result<Self> {
        let (info, len) = (device.info(), range.end.saturating_sub(range.start));
        info.validate()?;
        info.check_change(range.start, len)?;
        let page = 4096u64.next_multiple_of(info.block_size.into());
        if len < LEAST_PAGES * page || !range.start.is_multiple_of(page) {
            return Err(invalid(format!(
                "a journal needs at least {} bytes that start at a multiple of {page}, but was given {range:?}",
                LEAST_PAGES * page
            )));
        }
        Ok(Self {
            device,
            offset: range.start,
            page_bytes: page as usize,
            ring_pages: len / page - HEADER_PAGES,
            _claim: Claim::new(info.id, range)?,
        })
    }

    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    pub(super) fn longest_record(&self) -> usize {
        let eighth = (self.ring_pages / 8).saturating_mul(self.page_bytes as u64);
        eighth.min(LONGEST_RECORD as u64) as usize
    }

    /// A batch takes one more record of any length while its body is shorter than the longest record.
    pub(super) fn longest_body(&self) -> usize {
        2 * self.longest_record() + LENGTH_BYTES
    }

    pub(super) fn pages_for(&self, body_bytes: usize) -> u64 {
        (BATCH_HEADER_BYTES + body_bytes).div_ceil(self.page_bytes) as u64
    }

    pub(super) fn read_headers(&self) -> Result<[Result<Found>; 2]> {
        let mut page = IoBuf::try_new(self.page_bytes)?;
        Ok([0, 1].map(|copy| {
            self.read_pages(copy, page.bufs_mut())?;
            Ok(Header::decode(&page))
        }))
    }

    /// Makes one copy durable and then the other, so that a crash leaves at least one whole. A copy that is
    /// the only good one must be `last`.
    pub(super) fn write_headers(&self, header: &Header, last: usize) -> Result<()> {
        let mut page = IoBuf::try_new(self.page_bytes)?;
        header.encode(&mut page);
        for copy in [1 - last, last] {
            self.write_pages(copy as u64, page.bufs())?;
            self.device.flush()?;
        }
        Ok(())
    }

    /// Returns when the batch is durable.
    pub(super) fn write_batch(&self, header: &BatchHeader, body: &[u8]) -> Result<()> {
        let mut pages = IoBuf::try_new(self.pages_for(body.len()) as usize * self.page_bytes)?;
        header.encode(&mut pages);
        pages[BATCH_HEADER_BYTES..][..body.len()].copy_from_slice(body);
        let (place, len) = self.locate(header.start.page, pages.len());
        let (front, wrapped) = pages.bufs().split_at(len);
        self.write_pages(place, front)?;
        self.write_pages(HEADER_PAGES, wrapped)?;
        self.device.flush()
    }

    /// `None` unless a whole batch of the journal `id` was written at just this mark.
    pub(super) fn read_batch(&self, id: &[u8; 16], start: Mark) -> Result<Option<Batch>> {
        let mut pages = self.read_ring(start.page, 1)?;
        let Some(header) = BatchHeader::decode(&pages, id)
            .filter(|it| it.start == start && it.body_bytes as usize <= self.longest_body())
        else {
            return Ok(None);
        };
        let count = self.pages_for(header.body_bytes as usize);
        if count > 1 {
            pages = self.read_ring(start.page, count)?;
        }
        let end = Mark {
            page: start.page + count,
            record: start.record + u64::from(header.records),
        };
        let batch = Batch { header, end, pages };
        Ok((crc32c(batch.body()) == header.body_checksum).then_some(batch))
    }

    /// Looks through the whole ring for the header of a batch that `is_wanted` accepts.
    pub(super) fn find_batch(
        &self,
        id: &[u8; 16],
        is_wanted: impl Fn(&BatchHeader) -> bool,
    ) -> Result<Option<BatchHeader>> {
        let step = LONGEST_TRANSFER.div_ceil(self.page_bytes);
        for first in (0..self.ring_pages).step_by(step) {
            let pages = self.read_ring(first, (self.ring_pages - first).min(step as u64))?;
            let found = pages
                .chunks(self.page_bytes)
                .find_map(|page| BatchHeader::decode(page, id).filter(&is_wanted));
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn read_ring(&self, first: u64, count: u64) -> Result<IoBuf> {
        let mut pages = IoBuf::try_new(count as usize * self.page_bytes)?;
        let (place, len) = self.locate(first, pages.len());
        let (front, wrapped) = pages.bufs_mut().split_at(len);
        self.read_pages(place, front)?;
        self.read_pages(HEADER_PAGES, wrapped)?;
        // A read need not park, and there may be millions.
        rmi_runtime::raw::waiting::spend(64);
        Ok(pages)
    }

    /// The area's page for a page of any lap, and how many of `len` bytes fit before the ring wraps.
    fn locate(&self, page: u64, len: usize) -> (u64, usize) {
        let index = page % self.ring_pages;
        let room = (self.ring_pages - index) * self.page_bytes as u64;
        (HEADER_PAGES + index, room.min(len as u64) as usize)
    }

    fn offset_and_step(&self, place: u64) -> (u64, usize) {
        let step = self.device.info().transfer_size(LONGEST_TRANSFER);
        (self.offset + place * self.page_bytes as u64, step)
    }

    fn read_pages(&self, place: u64, into: BufsMut<'_>) -> Result<()> {
        let (offset, step) = self.offset_and_step(place);
        into.chunks_at(offset, step)
            .try_for_each(|(at, part)| self.device.read(at, part))
    }

    fn write_pages(&self, place: u64, from: Bufs<'_>) -> Result<()> {
        let (offset, step) = self.offset_and_step(place);
        from.chunks_at(offset, step)
            .try_for_each(|(at, part)| self.device.write(at, part, WriteOptions::new()))
    }
}
