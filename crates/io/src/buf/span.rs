//! A range of bytes in an array of iovecs, which splits without changing the array.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use libc::iovec;

use super::registry::Region;

/// The first `len` bytes of `head` followed by the iovecs at `rest`. It never touches the bytes.
#[derive(Clone, Copy)]
pub(super) struct Span<'a> {
    head: *mut [u8],
    /// Valid for `'a`, and for as many iovecs as it takes to make up `len`.
    rest: *const iovec,
    len: usize,
    /// A region that holds all of the bytes.
    pub(super) origin: Option<&'a Region>,
    iovecs: PhantomData<&'a [iovec]>,
}

// SAFETY: a span only reads iovecs that nothing changes during `'a`.
unsafe impl Send for Span<'_> {}
// SAFETY: a shared span gives only addresses, and never touches the bytes there.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    #[inline]
    pub(super) fn one(bytes: *mut [u8]) -> Self {
        Self {
            head: bytes,
            rest: ptr::null(),
            len: bytes.len(),
            origin: None,
            iovecs: PhantomData,
        }
    }

    #[inline]
    pub(super) fn many(iovecs: &'a [iovec]) -> Self {
        let add = |sum: usize, next: &iovec| sum.checked_add(next.iov_len);
        let len = iovecs.iter().try_fold(0, add);
        Self {
            rest: iovecs.as_ptr(),
            len: len.expect("the length of a scatter list fits a usize"),
            ..Self::one(ptr::slice_from_raw_parts_mut(
                NonNull::dangling().as_ptr(),
                0,
            ))
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Takes the next contiguous bytes off the front: at least one, and at most `most`.
    #[inline]
    pub(super) fn pop(&mut self, most: usize) -> Option<*mut [u8]> {
        let most = Some(most.min(self.len)).filter(|&most| most > 0)?;
        while self.head.is_empty() {
            // SAFETY: bytes remain and the head has none of them, so there is another iovec.
            let (next, rest) = unsafe { (*self.rest, self.rest.add(1)) };
            self.head = ptr::slice_from_raw_parts_mut(next.iov_base.cast(), next.iov_len);
            self.rest = rest;
        }
        let (start, taken) = (self.head.cast::<u8>(), most.min(self.head.len()));
        self.head =
            ptr::slice_from_raw_parts_mut(start.wrapping_add(taken), self.head.len() - taken);
        self.len -= taken;
        Some(ptr::slice_from_raw_parts_mut(start, taken))
    }

    /// The bytes, if they are contiguous.
    #[inline(always)]
    pub(super) fn only(mut self) -> Option<*mut [u8]> {
        let len = self.len;
        if self.head.len() >= len {
            return Some(ptr::slice_from_raw_parts_mut(self.head.cast(), len));
        }
        self.pop(len).filter(|first| first.len() == len)
    }

    #[inline]
    pub(super) fn segments(mut self) -> impl Iterator<Item = *mut [u8]> + Send + 'a {
        std::iter::from_fn(move || self.pop(usize::MAX))
    }

    /// Two spans that have no byte of this one in common.
    #[inline]
    #[track_caller]
    pub(super) fn split_at(self, mid: usize) -> (Self, Self) {
        let len = self.len;
        assert!(mid <= len, "cannot split {len} bytes at byte {mid}");
        let mut tail = self;
        while tail.pop(tail.len - (len - mid)).is_some() {}
        (Self { len: mid, ..self }, tail)
    }

    /// Pieces that end wherever their position, counted from `offset`, is a multiple of `size`.
    #[inline]
    #[track_caller]
    pub(super) fn chunks_at(
        mut self,
        mut offset: u64,
        size: usize,
    ) -> impl Iterator<Item = (u64, Self)> + Send + 'a {
        assert!(size > 0, "a chunk needs a size of at least 1");
        std::iter::from_fn(move || {
            let room = size - (offset % size as u64) as usize;
            let (chunk, rest) = (self.len > 0).then(|| self.split_at(room.min(self.len)))?;
            let at = offset;
            (self, offset) = (rest, at.wrapping_add(chunk.len as u64));
            Some((at, chunk))
        })
    }
}
