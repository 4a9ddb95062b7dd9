//! The bytes of a frame.
//!
//! ```text
//! | header, the first records | items: blocks or pages | the other records | zeroes |
//! |<------- one page -------->|                                  to the row's end ->|
//! ```

use std::ops::Range;
use std::sync::Arc;

use crc32c::{crc32c, crc32c_append};

use super::root::{Pointer, Position, Stripe};
use crate::shape::PAGE;

pub const MOST_PAGES: usize = 256;

// The header is made of 32-bit words. The first is the checksum of the rest of its page.
const ITEM_BYTES: usize = 1;
const RECORD_BYTES: usize = 2;
/// That of the frame's second page. The others follow it.
const FIRST_CHECKSUM: usize = 3;
const HEADER_BYTES: usize = 4 * (FIRST_CHECKSUM + MOST_PAGES - 1);
const FIRST_RECORDS: usize = PAGE - HEADER_BYTES;

fn word(page: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(page.as_chunks().0[index])
}

fn set_word(page: &mut [u8], index: usize, value: u32) {
    page.as_chunks_mut().0[index] = value.to_le_bytes();
}

fn header_checksum(stripe: &Stripe, row: u64, page: &[u8]) -> u32 {
    let place = crc32c_append(crc32c(&stripe.salt), &row.to_le_bytes());
    crc32c_append(place, &page[4..PAGE])
}

fn rows_for(stripe: &Stripe, item_bytes: usize, record_bytes: usize) -> usize {
    (PAGE + item_bytes + record_bytes.saturating_sub(FIRST_RECORDS)).div_ceil(stripe.row_bytes())
}

/// About how many bytes of a segment's content go to headers and padding, if its frames are as long as can be.
pub fn overhead(content_bytes: u64, data: usize) -> u64 {
    content_bytes.div_ceil((MOST_PAGES * PAGE) as u64) * ((1 + data) * PAGE) as u64
}

/// A frame that is being filled.
pub struct Draft {
    pub stripe: Arc<Stripe>,
    pub row: u64,
    most_rows: usize,
    /// Room for the first page, and then the items.
    content: Vec<u8>,
}

impl Draft {
    /// It starts at `row` of a segment that has `rows`.
    pub fn new(stripe: Arc<Stripe>, row: u64, rows: u64) -> Self {
        let most_rows = (rows - row).min((MOST_PAGES / stripe.data) as u64) as usize;
        Self {
            stripe,
            row,
            most_rows,
            content: vec![0; PAGE],
        }
    }

    pub fn position(&self) -> Position {
        Position {
            segment: self.stripe.number,
            row: self.row,
        }
    }

    pub fn has_items(&self) -> bool {
        self.content.len() > PAGE
    }

    /// Whether it can take more items, and this many bytes of records in all.
    pub fn has_room(&self, more_items: usize, record_bytes: usize) -> bool {
        rows_for(
            &self.stripe,
            self.content.len() - PAGE + more_items,
            record_bytes,
        ) <= self.most_rows
    }

    /// Where `item` will be, if it is the next to be pushed.
    pub fn pointer_to(&self, item: &[u8]) -> Pointer {
        let row_bytes = self.stripe.row_bytes();
        Pointer {
            segment: self.stripe.number,
            offset: self.row * row_bytes as u64 + self.content.len() as u64,
            len: item.len() as u16,
            rows_into_frame: (self.content.len() / row_bytes) as u8,
            checksum: crc32c(item).to_le_bytes(),
        }
    }

    pub fn push(&mut self, item: &[u8]) {
        self.content.extend_from_slice(item);
    }

    /// The frame, and the draft of the next one in this segment, which has `rows`.
    pub fn finish(self, records: &[u8], rows: u64) -> (Sealed, Self) {
        let Self {
            stripe,
            row,
            mut content,
            ..
        } = self;
        let (item_bytes, (first, rest)) = (
            content.len() - PAGE,
            records.split_at(records.len().min(FIRST_RECORDS)),
        );
        let own_rows = rows_for(&stripe, item_bytes, records.len());
        content[HEADER_BYTES..][..first.len()].copy_from_slice(first);
        content.extend_from_slice(rest);
        content.resize(own_rows * stripe.row_bytes(), 0);
        set_word(&mut content, ITEM_BYTES, item_bytes as u32);
        set_word(&mut content, RECORD_BYTES, records.len() as u32);
        let next = Self::new(stripe.clone(), row + own_rows as u64, rows);
        (
            Sealed {
                stripe,
                rows: row..next.row,
                content,
            },
            next,
        )
    }
}

/// A frame that is ready to be written, but for its checksums.
pub struct Sealed {
    pub stripe: Arc<Stripe>,
    pub rows: Range<u64>,
    content: Vec<u8>,
}

impl Sealed {
    /// Its content, with the checksums.
    pub fn checksummed(&mut self) -> &[u8] {
        let (header, rest) = self.content.split_at_mut(PAGE);
        for (index, page) in rest.chunks(PAGE).enumerate() {
            set_word(header, FIRST_CHECKSUM + index, crc32c(page));
        }
        set_word(
            header,
            0,
            header_checksum(&self.stripe, self.rows.start, header),
        );
        &self.content
    }
}

/// A frame that has been read back. Its header is right, and other rows may be lost.
pub struct Frame {
    pub rows: Range<u64>,
    /// Of the segment's content, before this frame.
    offset: u64,
    /// Zeroes where it is lost.
    pub(super) content: Vec<u8>,
    /// The parts of the content that are.
    pub(super) lost: Vec<Range<usize>>,
}

impl Frame {
    /// `None` unless `first_row` is that of a frame that was written just there. It must be followed by the others.
    pub(super) fn begin(stripe: &Stripe, row: u64, first_row: &[u8]) -> Option<Self> {
        let rows = rows_for(
            stripe,
            word(first_row, ITEM_BYTES) as usize,
            word(first_row, RECORD_BYTES) as usize,
        );
        let frame = Self {
            rows: row..row + rows as u64,
            offset: row * stripe.row_bytes() as u64,
            content: first_row.to_vec(),
            lost: Vec::new(),
        };
        let is_header = word(first_row, 0) == header_checksum(stripe, row, first_row)
            && rows * stripe.data <= MOST_PAGES;
        (is_header && frame.has_pages(1, &first_row[PAGE..])).then_some(frame)
    }

    /// Whether `bytes` are this frame's pages from number `first` on.
    pub(super) fn has_pages(&self, first: usize, bytes: &[u8]) -> bool {
        let expected = |page: usize| word(&self.content, FIRST_CHECKSUM + page - 1);
        (first..)
            .zip(bytes.chunks(PAGE))
            .all(|(number, page)| crc32c(page) == expected(number))
    }

    pub fn is_whole(&self) -> bool {
        self.lost.is_empty()
    }

    /// `None` if some of them are lost.
    pub fn records(&self) -> Option<Vec<u8>> {
        let len = word(&self.content, RECORD_BYTES) as usize;
        let (first, start) = (
            len.min(FIRST_RECORDS),
            PAGE + word(&self.content, ITEM_BYTES) as usize,
        );
        let rest = start..start + len - first;
        let is_lost = !rest.is_empty()
            && self
                .lost
                .iter()
                .any(|it| it.start < rest.end && rest.start < it.end);
        (!is_lost).then(|| [&self.content[HEADER_BYTES..][..first], &self.content[rest]].concat())
    }

    /// `None` if it is lost, or not in this frame.
    pub fn item(&self, pointer: &Pointer) -> Option<&[u8]> {
        let start = pointer.offset.checked_sub(self.offset)? as usize;
        self.content
            .get(start..start + usize::from(pointer.len))
            .filter(|it| pointer.is_to(it))
    }
}

impl Pointer {
    pub fn is_to(&self, bytes: &[u8]) -> bool {
        crc32c(bytes).to_le_bytes() == self.checksum
    }

    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }
}
