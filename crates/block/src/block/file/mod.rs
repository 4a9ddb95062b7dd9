//! A disk in a file, or on a raw device.

mod lock;
mod open;
mod probe;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{fmt, io};

pub use open::FileOptions;
use rmi_io::fs::File;
use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_sync::Mutex;

use super::device::fill_with_zeroes;
use super::{BlockDevice, Error, ErrorKind, Info, Result, WriteOptions, ZeroOptions};

/// A disk whose bytes are those of a file or a raw device, with no header.
///
/// It locks the file, so that a writer shares it with no other `FileDevice` and with no writing
/// QEMU. It never changes the file's size. A flush is an `fdatasync`, which flushes that overlap
/// share. Once one has failed, all later ones fail, since the kernel may have dropped the data.
/// Only opening it and its requests park.
///
/// ```
/// # use rmi_block::block::{self, BlockDevice, FileDevice, WriteOptions};
/// # let path = std::env::temp_dir().join(format!("rmi-doc-disk-{}", std::process::id()));
/// let disk = FileDevice::options().create_if_missing(1 << 20).open(&path)?;
/// disk.write(0, (&[7; 512]).into(), WriteOptions::new().with_fua(true))?;
/// assert_eq!(FileDevice::open(&path).unwrap_err().kind(), block::ErrorKind::Busy);
/// # std::fs::remove_file(&path)?;
/// # Ok::<(), block::Error>(())
/// ```
pub struct FileDevice {
    file: File,
    _claim: lock::Claim,
    info: Info,
    /// What direct I/O needs of each segment's address and length, or else 1.
    alignment: usize,
    bounces: AtomicU64,
    syncs_begun: AtomicU64,
    /// The number of the latest sync, or how one failed. It is held during a sync.
    synced: Mutex<Result<u64, (ErrorKind, String)>>,
}

impl FileDevice {
    /// Opens an existing file or raw device for reading and writing. Parks.
    ///
    /// # Errors
    /// As for [`FileOptions::open`].
    #[track_caller]
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(path)
    }

    /// Options for creating the file, read-only use, direct I/O and the block size.
    pub fn options() -> FileOptions {
        FileOptions::default()
    }

    fn new(file: File, claim: lock::Claim, info: Info, alignment: usize) -> Self {
        Self {
            file,
            _claim: claim,
            info,
            alignment,
            bounces: AtomicU64::new(0),
            syncs_begun: AtomicU64::new(0),
            synced: Mutex::new(Ok(0)),
        }
    }

    /// How many requests were copied because their memory was not aligned for direct I/O.
    pub fn bounces(&self) -> u64 {
        self.bounces.load(Relaxed)
    }

    fn bounce_buffer(&self, bufs: Bufs<'_>) -> Result<Option<IoBuf>> {
        let fits = |part: &[u8]| (part.as_ptr().addr() | part.len()).is_multiple_of(self.alignment);
        if self.alignment == 1 || bufs.iter().all(fits) {
            return Ok(None);
        }
        self.bounces.fetch_add(1, Relaxed);
        Ok(Some(IoBuf::try_unzeroed(bufs.len())?))
    }

    fn flush_if(&self, fua: bool) -> Result<()> {
        if fua { self.flush() } else { Ok(()) }
    }
}

/// Whether the kernel did it, as opposed to not knowing how. A raw device refuses parts of sectors.
fn is_done(outcome: io::Result<()>) -> Result<bool> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match outcome {
        Ok(()) => Ok(true),
        Err(error) if matches!(error.kind(), Unsupported | InvalidInput) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

impl BlockDevice for FileDevice {
    fn info(&self) -> Info {
        self.info
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        self.info.check_read(offset, into.len())?;
        match self.bounce_buffer(into.as_bufs())? {
            None => self.file.read_bufs_at(into, offset)?,
            Some(mut aligned) => {
                self.file.read_exact_at(&mut aligned, offset)?;
                into.copy_from_slice(&aligned);
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        match self.bounce_buffer(from)? {
            None => self.file.write_bufs_at(from, offset)?,
            Some(mut aligned) => {
                from.copy_to_slice(&mut aligned);
                self.file.write_all_at(&aligned, offset)?;
            }
        }
        self.flush_if(options.fua)
    }

    fn flush(&self) -> Result<()> {
        if self.info.read_only {
            return Ok(());
        }
        // A sync that has already begun may have missed the caller's writes.
        let too_early = self.syncs_begun.load(SeqCst);
        let mut synced = self.synced.lock();
        if synced.as_ref().is_ok_and(|&latest| latest <= too_early) {
            let number = self.syncs_begun.fetch_add(1, SeqCst) + 1;
            *synced = self.file.sync_data().map(|()| number).map_err(|error| {
                let error = Error::from(error);
                let is_full = error.kind() == ErrorKind::NoSpace;
                let kind = if is_full { error.kind() } else { ErrorKind::Io };
                (kind, error.to_string())
            });
        }
        synced.as_ref().map(drop).map_err(|(kind, cause)| {
            let message = format!(
                "syncing the file failed, so writes may be lost: {cause}; check the disk, and \
                 open the file again"
            );
            Error::new(*kind, message)
        })
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info.check_change(offset, len)?;
        is_done(self.file.punch_hole(offset, len)).map(drop)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        self.info.check_change(offset, len)?;
        let is_zeroed = options.may_discard && is_done(self.file.punch_hole(offset, len))?
            || is_done(self.file.zero_range(offset, len))?;
        if !is_zeroed {
            fill_with_zeroes(self, offset, len)?;
        }
        self.flush_if(options.fua)
    }
}

impl fmt::Debug for FileDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileDevice")
            .field("file", &self.file)
            .field("info", &self.info)
            .finish_non_exhaustive()
    }
}
