//! The owned, pooled buffer.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::{fmt, io, panic, slice};

use super::pool::{self, Block};
use super::registry::Region;
use super::{Bufs, BufsMut};

/// An owned buffer that is aligned for direct I/O, and that devices can reach without a copy.
///
/// It dereferences to `[u8]`. It comes from a pool and returns to it, so on a reactor making one
/// usually takes no lock and no system call. It takes up its length rounded up to a power of two,
/// and at least 4 KiB. None of its calls parks.
///
/// ```
/// # use rmi_io::IoBuf;
/// let mut sector = IoBuf::new(512);
/// sector[510..].copy_from_slice(&[0x55, 0xAA]);
/// assert!(sector.as_ptr().addr().is_multiple_of(IoBuf::ALIGNMENT));
/// ```
pub struct IoBuf {
    start: NonNull<u8>,
    len: usize,
    /// `None` if the buffer was made empty.
    block: Option<Block>,
}

// SAFETY: the buffer alone may use its block's bytes, as a `Vec` does.
unsafe impl Send for IoBuf {}
// SAFETY: a shared buffer only reads its bytes, and nothing else writes them.
unsafe impl Sync for IoBuf {}

impl panic::UnwindSafe for IoBuf {}
impl panic::RefUnwindSafe for IoBuf {}

impl IoBuf {
    /// Every buffer starts at a multiple of this.
    pub const ALIGNMENT: usize = pool::SMALLEST;

    /// A buffer of `len` zeroes.
    ///
    /// # Panics
    /// Where [`try_new`](Self::try_new) fails.
    #[track_caller]
    pub fn new(len: usize) -> Self {
        match Self::try_new(len) {
            Ok(buffer) => buffer,
            Err(error) => panic!("{error}"),
        }
    }

    /// Like [`new`](Self::new).
    ///
    /// # Errors
    /// If there is no memory, or a device refuses to register it.
    pub fn try_new(len: usize) -> io::Result<Self> {
        let (mut buffer, is_zeroed) = Self::take(len)?;
        if !is_zeroed {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    /// Like [`try_new`](Self::try_new), without the cost of zeroing. The buffer may hold the bytes
    /// of any earlier buffer of this process, so overwrite all of it before a client sees it.
    ///
    /// # Errors
    /// As for [`try_new`](Self::try_new).
    pub fn try_unzeroed(len: usize) -> io::Result<Self> {
        Ok(Self::take(len)?.0)
    }

    #[inline]
    fn take(len: usize) -> io::Result<(Self, bool)> {
        if len == 0 {
            return Ok((Self::default(), true));
        }
        let (block, is_zeroed) = pool::take(len).map_err(|error| {
            let message = format!("could not get an I/O buffer of {len} bytes: {error}");
            io::Error::new(error.kind(), message)
        })?;
        // SAFETY: a block lies inside its region.
        let start = unsafe { block.region.start().add(block.offset) };
        let block = Some(block);
        Ok((Self { start, len, block }, is_zeroed))
    }

    /// Shortens the buffer to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The buffer as a scatter list, which knows that its memory is the pool's.
    #[inline]
    pub fn bufs(&self) -> Bufs<'_> {
        Bufs::from(&**self).within(self.region())
    }

    /// Like [`bufs`](Self::bufs), to be read into.
    #[inline]
    pub fn bufs_mut(&mut self) -> BufsMut<'_> {
        // SAFETY: the bytes are initialised, and are this buffer's alone. The result borrows the whole buffer.
        let bytes = unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) };
        BufsMut::from(bytes).within(self.region())
    }

    fn region(&self) -> Option<&Region> {
        Some(&self.block.as_ref()?.region)
    }
}

impl Drop for IoBuf {
    #[inline]
    fn drop(&mut self) {
        self.block.take().into_iter().for_each(pool::give);
    }
}

impl Deref for IoBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block has at least `len` bytes, which were zeroes when they were mapped.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for IoBuf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised and mapped, and no other block has them.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// An empty buffer, which takes no memory.
impl Default for IoBuf {
    fn default() -> Self {
        const ALIGNED: NonNull<u8> =
            NonNull::new(std::ptr::without_provenance_mut(IoBuf::ALIGNMENT)).unwrap();
        Self {
            start: ALIGNED,
            len: 0,
            block: None,
        }
    }
}

/// Copies the bytes, and panics where [`IoBuf::new`] does.
impl From<Bufs<'_>> for IoBuf {
    #[track_caller]
    fn from(bytes: Bufs<'_>) -> Self {
        match Self::try_unzeroed(bytes.len()) {
            Ok(mut buffer) => {
                bytes.copy_to_slice(&mut buffer);
                buffer
            }
            Err(error) => panic!("{error}"),
        }
    }
}

/// Copies the bytes, and panics where [`IoBuf::new`] does.
impl From<&[u8]> for IoBuf {
    #[track_caller]
    fn from(bytes: &[u8]) -> Self {
        Bufs::from(bytes).into()
    }
}

impl Clone for IoBuf {
    fn clone(&self) -> Self {
        self.bufs().into()
    }
}

impl AsRef<[u8]> for IoBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for IoBuf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl PartialEq for IoBuf {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for IoBuf {}

impl fmt::Debug for IoBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IoBuf")
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

impl<'a> From<&'a IoBuf> for Bufs<'a> {
    fn from(buffer: &'a IoBuf) -> Self {
        buffer.bufs()
    }
}

impl<'a> From<&'a mut IoBuf> for BufsMut<'a> {
    fn from(buffer: &'a mut IoBuf) -> Self {
        buffer.bufs_mut()
    }
}
