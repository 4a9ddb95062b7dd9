//! What a device knows of its holes and zeroes.

/// What a run of blocks holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExtentKind {
    /// Anything. This is always a true answer.
    Data,
    /// Zeroes, whose space is reserved.
    Zeroes,
    /// Zeroes that may have no space, so that a write there could find none.
    Hole,
}

/// The answer of [`BlockDevice::extent_at`](super::BlockDevice::extent_at). No method parks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// What the bytes are.
    pub kind: ExtentKind,
    /// How many there are, from the offset that was asked about.
    pub len: u64,
}

impl Extent {
    /// A run of `len` bytes.
    pub const fn new(kind: ExtentKind, len: u64) -> Self {
        Self { kind, len }
    }

    /// At most `most` bytes of it, in whole blocks. A block that is partly data counts as data.
    pub(super) fn in_blocks(self, block_size: u32, most: u64) -> Self {
        let (block, len) = (u64::from(block_size), self.len.min(most));
        match self.kind {
            kind if kind != ExtentKind::Data && len >= block => Self::new(kind, len - len % block),
            _ => Self::new(
                ExtentKind::Data,
                len.max(1).next_multiple_of(block).min(most),
            ),
        }
    }
}
