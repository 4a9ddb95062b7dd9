//! Memory that another process can read or change at any time, as a VM's can.
#![allow(unsafe_code)]

use std::ops::Range;

use libc::iovec;

/// A scatter list of such memory. Its bytes can only be copied, since a reference would promise that
/// they hold still. No method parks.
#[derive(Clone, Copy, Debug)]
pub struct VolatileBufs<'a> {
    pub(crate) segments: &'a [iovec],
    len: usize,
}

impl<'a> VolatileBufs<'a> {
    /// # Safety
    /// For all of `'a`, the segments are mapped for what is done with them, and no reference points into them
    /// that this would break.
    #[inline]
    pub unsafe fn new(segments: &'a [iovec]) -> Self {
        let len = segments.iter().map(|segment| segment.iov_len).sum();
        Self { segments, len }
    }

    /// The bytes of all the segments.
    #[inline]
    pub fn byte_len(self) -> usize {
        self.len
    }

    /// Calls `each` for the parts of `len` bytes from `start`, with each one's address and its place among them.
    #[inline]
    fn for_each_part(self, start: usize, len: usize, mut each: impl FnMut(*mut u8, Range<usize>)) {
        assert!(
            start <= self.len && len <= self.len - start,
            "the range is past the end"
        );
        let (mut skip, mut done) = (start, 0);
        for segment in self.segments {
            let skipped = skip.min(segment.iov_len);
            let count = (segment.iov_len - skipped).min(len - done);
            if count > 0 {
                each(
                    segment.iov_base.cast::<u8>().wrapping_add(skipped),
                    done..done + count,
                );
            }
            (skip, done) = (skip - skipped, done + count);
        }
    }

    /// Copies `bytes` in, from `start` on.
    #[inline]
    pub fn store(self, start: usize, bytes: &[u8]) {
        // SAFETY: the part is in a segment, which is mapped, and which `bytes` cannot point into.
        self.for_each_part(start, bytes.len(), |to, part| unsafe {
            to.copy_from_nonoverlapping(bytes[part.clone()].as_ptr(), part.len());
        });
    }

    /// Fills `bytes`, from `start` on.
    #[inline]
    pub fn load(self, start: usize, bytes: &mut [u8]) {
        // SAFETY: the part is in a segment, which is mapped, and which `bytes` cannot point into. Each byte is
        // copied once, and any value will do.
        self.for_each_part(start, bytes.len(), |from, part| unsafe {
            from.copy_to_nonoverlapping(bytes[part.clone()].as_mut_ptr(), part.len());
        });
    }

    /// Sets `len` bytes to zero, from `start` on.
    #[inline]
    pub fn zero(self, start: usize, len: usize) {
        // SAFETY: the part is in a segment, which is mapped for writing.
        self.for_each_part(start, len, |to, part| unsafe {
            to.write_bytes(0, part.len())
        });
    }
}
