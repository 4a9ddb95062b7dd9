//! Borrowed scatter lists.
#![allow(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::{fmt, ptr, slice};

use libc::iovec;

use super::registry::Region;
use super::span::Span;

/// Borrowed bytes to be written, in one or more segments: a `&[u8]` that need not be contiguous.
///
/// It is made with `into()` from a slice, an array, a `Vec`, an [`IoBuf`](crate::IoBuf) or a
/// slice of [`IoSlice`]s. It remembers where its memory came from, through any split, so that a
/// device can use that memory without a copy. None of its calls parks, and only `to_vec` allocates.
///
/// ```
/// # use rmi_io::Bufs;
/// use std::io::IoSlice;
///
/// let parts = [IoSlice::new(b"head"), IoSlice::new(b"body")];
/// let (front, back) = Bufs::from(&parts).split_at(6);
/// assert_eq!(front.to_vec(), b"headbo");
/// assert_eq!(back.as_slice(), Some(&b"dy"[..]));
/// ```
#[derive(Clone, Copy)]
pub struct Bufs<'a>(Span<'a>, PhantomData<&'a [u8]>);

/// Borrowed bytes to be read into: a `&mut [u8]` that need not be contiguous. See [`Bufs`].
///
/// The bytes are always initialised, and no method parks. The parts of a split can go to different
/// threads:
///
/// ```
/// # use rmi_io::{BufsMut, IoBuf};
/// # use rmi_runtime as rmi;
/// rmi::Runtime::new()?.block_on(|| {
///     let mut buffer = IoBuf::new(8192);
///     rmi::scope(|s| {
///         for (index, mut stripe) in buffer.bufs_mut().chunks(4096).enumerate() {
///             s.spawn(move || stripe.fill(index as u8));
///         }
///     });
///     assert_eq!(buffer[4095..4097], [0, 1]);
/// });
/// # Ok::<(), rmi::Error>(())
/// ```
///
/// It cannot be used while it is lent:
///
/// ```compile_fail,E0499
/// # use rmi_io::BufsMut;
/// let mut bytes = [0u8; 8];
/// let mut whole = BufsMut::from(&mut bytes);
/// let mut lent = whole.reborrow();
/// whole.fill(1);
/// lent.fill(2);
/// ```
pub struct BufsMut<'a>(Span<'a>, PhantomData<&'a mut [u8]>);

impl<'a> Bufs<'a> {
    /// The bytes must be initialised, and nothing may change them during `'a`.
    #[inline]
    fn of(span: Span<'a>) -> Self {
        Self(span, PhantomData)
    }

    #[inline]
    pub(super) fn within(mut self, origin: Option<&'a Region>) -> Self {
        self.0.origin = origin;
        self
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The segments, none of which is empty.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &'a [u8]> + Send + use<'a> {
        // SAFETY: the bytes are initialised and unchanging during `'a`.
        self.0.segments().map(|segment| unsafe { &*segment })
    }

    /// The bytes, if they are in one segment.
    #[inline]
    pub fn as_slice(&self) -> Option<&'a [u8]> {
        // SAFETY: the bytes are initialised and unchanging during `'a`.
        self.0.only().map(|segment| unsafe { &*segment })
    }

    /// The first `mid` bytes, and the rest.
    ///
    /// # Panics
    /// If there are fewer.
    #[inline]
    #[track_caller]
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let (front, back) = self.0.split_at(mid);
        (Self::of(front), Self::of(back))
    }

    /// Pieces of `size` bytes. The last may be shorter.
    ///
    /// # Panics
    /// If `size` is 0.
    #[inline]
    #[track_caller]
    pub fn chunks(self, size: usize) -> impl Iterator<Item = Self> + Send {
        self.chunks_at(0, size).map(|(_, chunk)| chunk)
    }

    /// Takes the bytes to lie at `offset` of a device, and cuts them wherever the offset is a
    /// multiple of `size`, as for stripes or pages. Each piece comes with its own offset.
    ///
    /// # Panics
    /// If `size` is 0.
    #[inline]
    #[track_caller]
    pub fn chunks_at(self, offset: u64, size: usize) -> impl Iterator<Item = (u64, Self)> + Send {
        let chunks = self.0.chunks_at(offset, size);
        chunks.map(|(at, chunk)| (at, Self::of(chunk)))
    }

    /// Copies the bytes to `to`.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    #[track_caller]
    pub fn copy_to_slice(&self, to: &mut [u8]) {
        BufsMut::from(to).copy_from(*self);
    }

    /// A copy of the bytes.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len());
        self.iter()
            .for_each(|segment| bytes.extend_from_slice(segment));
        bytes
    }
}

impl<'a> BufsMut<'a> {
    /// The bytes must be initialised, and nothing else may use them during `'a`.
    #[inline]
    fn of(span: Span<'a>) -> Self {
        Self(span, PhantomData)
    }

    #[inline]
    pub(super) fn within(mut self, origin: Option<&'a Region>) -> Self {
        self.0.origin = origin;
        self
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Lends the bytes to a call, so that they can be used again after it.
    #[inline]
    pub fn reborrow(&mut self) -> BufsMut<'_> {
        BufsMut::of(self.0)
    }

    /// The bytes, to look at or to write elsewhere.
    #[inline]
    pub fn as_bufs(&self) -> Bufs<'_> {
        Bufs::of(self.0)
    }

    /// The segments, none of which is empty.
    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut [u8]> + Send {
        // SAFETY: the bytes are initialised and ours alone, and no two segments overlap.
        self.0.segments().map(|segment| unsafe { &mut *segment })
    }

    /// The bytes, if they are in one segment.
    #[inline]
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        // SAFETY: the bytes are initialised and ours alone.
        self.0.only().map(|segment| unsafe { &mut *segment })
    }

    /// The first `mid` bytes, and the rest.
    ///
    /// # Panics
    /// If there are fewer.
    #[inline]
    #[track_caller]
    pub fn split_at(self, mid: usize) -> (Self, Self) {
        let (front, back) = self.0.split_at(mid);
        (Self::of(front), Self::of(back))
    }

    /// Like [`Bufs::chunks`].
    #[inline]
    #[track_caller]
    pub fn chunks(self, size: usize) -> impl Iterator<Item = Self> + Send {
        self.chunks_at(0, size).map(|(_, chunk)| chunk)
    }

    /// Like [`Bufs::chunks_at`].
    #[inline]
    #[track_caller]
    pub fn chunks_at(self, offset: u64, size: usize) -> impl Iterator<Item = (u64, Self)> + Send {
        let chunks = self.0.chunks_at(offset, size);
        chunks.map(|(at, chunk)| (at, Self::of(chunk)))
    }

    /// Sets every byte to `value`.
    #[inline]
    pub fn fill(&mut self, value: u8) {
        self.iter_mut().for_each(|segment| segment.fill(value));
    }

    /// Overwrites the bytes with those of `from`.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    #[track_caller]
    pub fn copy_from(&mut self, from: Bufs<'_>) {
        let (ours, theirs) = (self.len(), from.len());
        assert!(ours == theirs, "cannot copy {theirs} bytes to {ours} bytes");
        let mut from = from.0;
        for mut segment in self.iter_mut() {
            while let Some(piece) = from.pop(segment.len()) {
                let (front, back) = segment.split_at_mut(piece.len());
                // SAFETY: the piece is part of a `Bufs`.
                front.copy_from_slice(unsafe { &*piece });
                segment = back;
            }
        }
    }

    /// Like [`copy_from`](Self::copy_from), from a slice.
    #[inline]
    #[track_caller]
    pub fn copy_from_slice(&mut self, from: &[u8]) {
        self.copy_from(from.into());
    }
}

/// # Safety
/// The iovecs point to initialised bytes that nothing changes during `'a`, inside `origin`.
#[inline]
pub unsafe fn from_iovecs<'a>(iovecs: &'a [iovec], origin: Option<&'a Region>) -> Bufs<'a> {
    Bufs::of(Span::many(iovecs)).within(origin)
}

/// # Safety
/// The iovecs point to initialised bytes that nothing else uses during `'a`, inside `origin`, and
/// do not overlap.
#[inline]
pub unsafe fn from_iovecs_mut<'a>(iovecs: &'a [iovec], origin: Option<&'a Region>) -> BufsMut<'a> {
    BufsMut::of(Span::many(iovecs)).within(origin)
}

/// The region that holds all of `bufs`, if that is known.
#[inline]
pub fn origin(bufs: Bufs<'_>) -> Option<&Region> {
    bufs.0.origin
}

/// No bytes.
impl Default for Bufs<'_> {
    fn default() -> Self {
        Self::from(&[0u8; 0][..])
    }
}

impl<'a> From<&'a [u8]> for Bufs<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::of(Span::one(ptr::from_ref(bytes).cast_mut()))
    }
}

impl<'a> From<&'a mut [u8]> for BufsMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::of(Span::one(bytes))
    }
}

impl<'a> From<&'a [IoSlice<'_>]> for Bufs<'a> {
    fn from(slices: &'a [IoSlice<'_>]) -> Self {
        // SAFETY: std promises that an `IoSlice` is an iovec, and its bytes outlive `'a`.
        unsafe {
            from_iovecs(
                slice::from_raw_parts(slices.as_ptr().cast(), slices.len()),
                None,
            )
        }
    }
}

impl<'a> From<&'a mut [IoSliceMut<'_>]> for BufsMut<'a> {
    fn from(slices: &'a mut [IoSliceMut<'_>]) -> Self {
        let (start, count) = (slices.as_ptr().cast(), slices.len());
        // SAFETY: std promises that an `IoSliceMut` is an iovec. Each has its bytes to itself, and
        // all are borrowed for `'a`.
        unsafe { from_iovecs_mut(slice::from_raw_parts(start, count), None) }
    }
}

impl<'a> From<BufsMut<'a>> for Bufs<'a> {
    fn from(bufs: BufsMut<'a>) -> Self {
        Self::of(bufs.0)
    }
}

macro_rules! from_containers {
    ($bufs:ident, $item:ty $(, $mut:tt)?) => {
        impl<'a, const N: usize> From<&'a $($mut)? [$item; N]> for $bufs<'a> {
            fn from(items: &'a $($mut)? [$item; N]) -> Self {
                Self::from(&$($mut)? items[..])
            }
        }

        impl<'a> From<&'a $($mut)? Vec<$item>> for $bufs<'a> {
            fn from(items: &'a $($mut)? Vec<$item>) -> Self {
                Self::from(&$($mut)? items[..])
            }
        }
    };
}

from_containers!(Bufs, u8);
from_containers!(Bufs, IoSlice<'_>);
from_containers!(BufsMut, u8, mut);
from_containers!(BufsMut, IoSliceMut<'_>, mut);

fn describe(name: &str, span: Span<'_>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.debug_struct(name)
        .field("len", &span.len())
        .field("segments", &span.segments().count())
        .finish()
}

impl fmt::Debug for Bufs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe("Bufs", self.0, f)
    }
}

impl fmt::Debug for BufsMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe("BufsMut", self.0, f)
    }
}
