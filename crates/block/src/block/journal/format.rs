//! The bytes of headers and batches, as `docs/journal.md` gives them.

use crc32c::crc32c;

pub(super) const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"RMIJOURN";

/// Every version has its magic, its version and its checksum in these bytes.
const HEADER_BYTES: usize = 512;
pub(super) const BATCH_HEADER_BYTES: usize = 56;
/// A record's length comes before it.
pub(super) const LENGTH_BYTES: usize = 4;

/// The place between two batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    /// The pages that were written before it, over all laps.
    pub(super) page: u64,
    /// The number of the record that follows it.
    pub(super) record: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub(super) page_bytes: u32,
    pub(super) id: [u8; 16],
    pub(super) ring_pages: u64,
    /// Counts the header's writes.
    pub(super) generation: u64,
    /// Counts the journal's openings.
    pub(super) epoch: u64,
    /// The start of the oldest batch that is still needed.
    pub(super) head: Mark,
    /// The oldest record that has not been trimmed.
    pub(super) first_record: u64,
    /// Every batch before this page was durable when the header was written.
    pub(super) sealed_page: u64,
}

/// What a header's page holds.
pub(super) enum Found {
    Nothing,
    Damaged,
    Version(u32),
    Header(Header),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct BatchHeader {
    pub(super) id: [u8; 16],
    pub(super) epoch: u64,
    pub(super) start: Mark,
    pub(super) records: u32,
    pub(super) body_bytes: u32,
    pub(super) body_checksum: u32,
}

/// Reads the fields of a header in order.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().expect("a page holds a header");
        self.0 = rest;
        *field
    }

    fn u32(&mut self) -> u32 {
        u32::from_le_bytes(self.bytes())
    }

    fn u64(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes())
    }

    fn mark(&mut self) -> Mark {
        let (page, record) = (self.u64(), self.u64());
        Mark { page, record }
    }
}

/// Fills `into` with the fields, zeroes, and the checksum of both.
fn put(fields: &[&[u8]], into: &mut [u8]) {
    let (covered, checksum) = into.split_at_mut(into.len() - 4);
    let bytes = fields
        .iter()
        .copied()
        .flatten()
        .chain(std::iter::repeat(&0));
    covered.iter_mut().zip(bytes).for_each(|(to, it)| *to = *it);
    checksum.copy_from_slice(&crc32c(covered).to_le_bytes());
}

fn checked(bytes: &[u8]) -> Option<Fields<'_>> {
    let (covered, checksum) = bytes.split_last_chunk()?;
    (crc32c(covered) == u32::from_le_bytes(*checksum)).then_some(Fields(covered))
}

impl Header {
    pub(super) fn encode(&self, page: &mut [u8]) {
        let fields: [&[u8]; _] = [
            &MAGIC,
            &VERSION.to_le_bytes(),
            &self.page_bytes.to_le_bytes(),
            &self.id,
            &self.ring_pages.to_le_bytes(),
            &self.generation.to_le_bytes(),
            &self.epoch.to_le_bytes(),
            &self.head.page.to_le_bytes(),
            &self.head.record.to_le_bytes(),
            &self.first_record.to_le_bytes(),
            &self.sealed_page.to_le_bytes(),
        ];
        put(&fields, &mut page[..HEADER_BYTES]);
    }

    pub(super) fn decode(page: &[u8]) -> Found {
        if !page.starts_with(&MAGIC) {
            return Found::Nothing;
        }
        let Some(mut fields) = checked(&page[..HEADER_BYTES]) else {
            return Found::Damaged;
        };
        let (_magic, version) = (fields.u64(), fields.u32());
        if version != VERSION {
            return Found::Version(version);
        }
        let header = Self {
            page_bytes: fields.u32(),
            id: fields.bytes(),
            ring_pages: fields.u64(),
            generation: fields.u64(),
            epoch: fields.u64(),
            head: fields.mark(),
            first_record: fields.u64(),
            sealed_page: fields.u64(),
        };
        match header.is_possible() {
            true => Found::Header(header),
            false => Found::Damaged,
        }
    }

    fn is_possible(&self) -> bool {
        let counts = [
            self.generation,
            self.epoch,
            self.first_record,
            self.sealed_page,
        ];
        counts.iter().all(|&it| it < 1 << 63)
            && self.head.record <= self.first_record
            && self.head.page <= self.sealed_page
    }
}

impl BatchHeader {
    pub(super) fn encode(&self, page: &mut [u8]) {
        let fields: [&[u8]; _] = [
            &self.id,
            &self.epoch.to_le_bytes(),
            &self.start.page.to_le_bytes(),
            &self.start.record.to_le_bytes(),
            &self.records.to_le_bytes(),
            &self.body_bytes.to_le_bytes(),
            &self.body_checksum.to_le_bytes(),
        ];
        put(&fields, &mut page[..BATCH_HEADER_BYTES]);
    }

    /// `None` unless the page begins with a whole header of the journal `id`.
    pub(super) fn decode(page: &[u8], id: &[u8; 16]) -> Option<Self> {
        let mut fields = checked(
            page.get(..BATCH_HEADER_BYTES)
                .filter(|it| it.starts_with(id))?,
        )?;
        Some(Self {
            id: fields.bytes(),
            epoch: fields.u64(),
            start: fields.mark(),
            records: fields.u32(),
            body_bytes: fields.u32(),
            body_checksum: fields.u32(),
        })
    }
}

pub(super) fn push_record(body: &mut Vec<u8>, record: &[u8]) {
    body.extend_from_slice(&(record.len() as u32).to_le_bytes());
    body.extend_from_slice(record);
}

/// Takes the first record off `body`, if there is a whole one.
pub(super) fn pop_record<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = body.split_first_chunk()?;
    let (record, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *body = rest;
    Some(record)
}
