//! A disk in a file, or on a raw device.

mod canary;
mod format_guard;
mod formats;
mod holes;
mod lock;
mod loops;
mod open;
mod probe;
mod raw_mark;
mod watch;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::{fmt, io};

use format_guard::FormatGuard;
pub use open::FileOptions;
use rmi_io::fs::File;
use rmi_io::raw::{VolatileBufs, off_reactor, read_volatile_at, write_volatile_at};
use rmi_io::{Bufs, BufsMut, IoBuf};
use rmi_sync::Mutex;
use rustix::fs::{Advice, fadvise};
use watch::Watch;

use super::device::fill_with_zeroes;
use super::{BlockDevice, Error, ErrorKind, Extent, Info, Result, WriteOptions, ZeroOptions};

/// A disk whose bytes are those of a file or a raw device, with no header.
///
/// It locks the file, so that a writer shares it with no other `FileDevice` and with no writing
/// QEMU. It never changes the file's size. A flush is an `fdatasync`, which flushes that overlap
/// share. Once one has failed, all later ones fail, since the kernel may have dropped the data.
/// Once another program has truncated the file, every request fails with `Offline`. So does every
/// change and flush once it has been deleted. Only opening it and its requests park.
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
    /// `None` if the user has said that the file is raw.
    format_guard: Option<FormatGuard>,
    /// `None` for a raw device that shows no file.
    watch: Option<Watch>,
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

    fn new(
        file: File,
        claim: lock::Claim,
        info: Info,
        alignment: usize,
        format_guard: Option<FormatGuard>,
        watch: Option<Watch>,
    ) -> Self {
        Self {
            file,
            _claim: claim,
            info,
            alignment,
            format_guard,
            watch,
            bounces: AtomicU64::new(0),
            syncs_begun: AtomicU64::new(0),
            synced: Mutex::new(Ok(0)),
        }
    }

    /// How many requests were copied because their memory was not aligned for direct I/O.
    pub fn bounces(&self) -> u64 {
        self.bounces.load(Relaxed)
    }

    fn is_direct(&self) -> bool {
        self.alignment > 1
    }

    fn bounce_buffer(&self, bufs: Bufs<'_>) -> Result<Option<IoBuf>> {
        let fits = |part: &[u8]| (part.as_ptr().addr() | part.len()).is_multiple_of(self.alignment);
        if !self.is_direct() || bufs.iter().all(fits) {
            return Ok(None);
        }
        self.bounces.fetch_add(1, Relaxed);
        Ok(Some(IoBuf::try_unzeroed(bufs.len())?))
    }

    fn flush_if(&self, fua: bool) -> Result<()> {
        if fua { self.flush() } else { Ok(()) }
    }

    #[inline]
    fn check(&self, look: impl FnOnce(&Watch) -> Result<()>) -> Result<()> {
        self.watch.as_ref().map_or(Ok(()), look)
    }

    /// Calls `apply`, which puts `data`, or else zeroes, in a range of the file.
    #[inline]
    fn change(
        &self,
        (offset, len): (u64, u64),
        data: Option<Bufs<'_>>,
        apply: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if len == 0 {
            return self.check(Watch::verdict_on_changes);
        }
        let range = offset..offset + len;
        let watched = || {
            self.check(|watch| watch.before_change(self.info.size - (offset + len)))?;
            let outcome = apply();
            self.check(Watch::after_change).and(outcome)
        };
        match &self.format_guard {
            Some(guard) if guard.covers(&range) => guard.change(self, range, data, watched),
            _ => watched(),
        }
    }

    /// Says whether the kernel has made the range zeroes, in one of the ways that are allowed.
    fn zero_in_kernel(
        &self,
        offset: u64,
        len: u64,
        may_punch: bool,
        may_keep: bool,
    ) -> Result<bool> {
        self.info.check_change(offset, len)?;
        let mut is_zeroed = false;
        self.change((offset, len), None, || {
            is_zeroed = may_punch && is_done(self.file.punch_hole(offset, len))?
                || may_keep && is_done(self.file.zero_range(offset, len))?;
            Ok(())
        })?;
        Ok(is_zeroed)
    }

    /// Syncs the file with `call`, unless a sync with a number above `too_early` has been made.
    fn sync(&self, call: fn(&File) -> io::Result<()>, too_early: u64) -> Result<()> {
        let mut synced = self.synced.lock();
        if synced.as_ref().is_ok_and(|&latest| latest <= too_early) {
            let number = self.syncs_begun.fetch_add(1, SeqCst) + 1;
            *synced = call(&self.file).map(|()| number).map_err(|error| {
                // Linux keeps the pages that it could not write, as clean ones. Whoever opens the file next
                // would read them, and take them for durable.
                let _ = off_reactor(|| Ok(fadvise(&self.file, 0, None, Advice::DontNeed)?));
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
        if into.is_empty() {
            return Ok(());
        }
        let outcome = match self.bounce_buffer(into.as_bufs())? {
            None => self.file.read_bufs_at(into, offset),
            Some(mut aligned) => {
                let outcome = self.file.read_exact_at(&mut aligned, offset);
                outcome.map(|()| into.copy_from_slice(&aligned))
            }
        };
        self.check(|watch| watch.after_read(outcome.is_err()))?;
        Ok(outcome?)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        let mut aligned = self.bounce_buffer(from)?;
        if let Some(aligned) = &mut aligned {
            from.copy_to_slice(aligned);
        }
        let from = aligned.as_ref().map_or(from, IoBuf::bufs);
        self.change((offset, from.len() as u64), Some(from), || {
            Ok(self.file.write_bufs_at(from, offset)?)
        })?;
        self.flush_if(options.fua)
    }

    fn try_read_volatile(&self, offset: u64, into: VolatileBufs<'_>) -> bool {
        // With direct I/O, a disk could fill the memory after this process has died and the next has answered.
        !self.is_direct()
            && self.info.check_read(offset, into.byte_len()).is_ok()
            && read_volatile_at(&self.file, into, offset)
            && self.check(|watch| watch.after_read(false)).is_ok()
    }

    fn try_write_volatile(&self, offset: u64, from: VolatileBufs<'_>) -> bool {
        let (len, mut is_written) = (from.byte_len() as u64, false);
        let is_guarded = |guard: &FormatGuard| guard.covers(&(offset..offset + len));
        let write = || {
            is_written = write_volatile_at(&self.file, from, offset);
            Ok(())
        };
        // The guard looks at the data. With direct I/O, so may a file system's checksums or a RAID.
        !self.is_direct()
            && self.info.check_change(offset, len).is_ok()
            && !self.format_guard.as_ref().is_some_and(is_guarded)
            && self.change((offset, len), None, write).is_ok()
            && is_written
    }

    fn flush(&self) -> Result<()> {
        if self.info.read_only {
            return Ok(());
        }
        // A sync that has already begun may have missed the caller's writes.
        let outcome = self.sync(File::sync_data, self.syncs_begun.load(SeqCst));
        self.check(Watch::after_sync)?;
        outcome
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.info.check_change(offset, len)?;
        self.change((offset, len), None, || {
            is_done(self.file.punch_hole(offset, len)).map(drop)
        })
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        if !self.zero_in_kernel(offset, len, options.may_discard, true)? {
            fill_with_zeroes(self, offset, len)?;
        }
        self.flush_if(options.fua)
    }

    fn write_zeroes_quickly(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        // On a raw device the kernel may keep a range's space by writing all of it.
        let is_file = self.file.metadata()?.is_file();
        match self.zero_in_kernel(offset, len, options.may_discard, is_file)? || len == 0 {
            true => self.flush_if(options.fua),
            false => Err(ErrorKind::Unsupported.into()),
        }
    }

    fn extent_at(&self, offset: u64, len: u64) -> Result<Extent> {
        self.info.check_range(offset, len)?;
        let extent = off_reactor(|| holes::extent_at(&self.file, offset));
        // What has been cut off the file would pass for a hole.
        self.check(|watch| watch.after_read(true))?;
        Ok(extent?.in_blocks(self.info.block_size, len))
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
