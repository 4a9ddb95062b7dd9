//! Asking the file system where a file's holes are.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::block::{Extent, ExtentKind};

/// The run that begins at `offset`, which may reach past the end. Blocks.
pub(super) fn extent_at(file: impl AsFd, offset: u64) -> io::Result<Extent> {
    let (kind, end) = match seek(&file, SeekFrom::Data(offset)) {
        Ok(data) if data > offset => (ExtentKind::Hole, data),
        Ok(_) => (ExtentKind::Data, seek(&file, SeekFrom::Hole(offset))?),
        Err(Errno::NXIO) => (ExtentKind::Hole, u64::MAX),
        // A raw device has no holes to tell of.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => (ExtentKind::Data, u64::MAX),
        Err(error) => return Err(error.into()),
    };
    Ok(Extent::new(kind, end.saturating_sub(offset)))
}
