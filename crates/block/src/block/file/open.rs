//! Opening or creating the file behind a device.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use rmi_io::fs::{self, OpenOptions};
use rmi_io::raw::off_reactor;
use rmi_io::raw::simulated::host_path;
use rustix::fs::OFlags;

use super::format_guard::FormatGuard;
use super::probe::{Facts, probe};
use super::watch::Watch;
use super::{FileDevice, lock, loops};
use crate::block::{DeviceId, Info, Result};

/// How to open a [`FileDevice`]. No option truncates, extends or overwrites an existing file.
/// Only [`open`](Self::open) parks.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FileOptions {
    size: Option<u64>,
    read_only: bool,
    direct: bool,
    raw: bool,
    block_size: Option<u32>,
    id: Option<DeviceId>,
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

impl FileOptions {
    /// Creates a sparse file of `size` bytes if there is none, for its owner alone to read and
    /// write. One that exists must have that size.
    pub fn create_if_missing(mut self, size: u64) -> Self {
        self.size = Some(size);
        self
    }

    /// Refuses every change, and shares the file with other readers.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// Bypasses the page cache. A request whose memory is not aligned is then copied.
    pub fn direct(mut self, direct: bool) -> Self {
        self.direct = direct;
        self
    }

    /// Says that the file's bytes are the disk's, whatever they look like. By default a file in a
    /// known format, such as qcow2, is refused, unless its header was written through a
    /// `FileDevice` that was opened without this option.
    pub fn raw(mut self, raw: bool) -> Self {
        self.raw = raw;
        self
    }

    /// Sets the block size. The default is the disk's own for a raw device and for direct I/O, and
    /// otherwise 512.
    pub fn block_size(mut self, bytes: u32) -> Self {
        self.block_size = Some(bytes);
        self
    }

    /// Sets the id. By default it comes from the file's inode, and survives a rename but not a
    /// copy; or from a raw device's world-wide name, or failing that its number.
    pub fn id(mut self, id: DeviceId) -> Self {
        self.id = Some(id);
        self
    }

    /// Opens and locks `path`. Parks.
    ///
    /// # Errors
    /// `Busy` if something else has the file, or if it is for writing and is mounted or attached to
    /// a loop device. `InvalidInput` if it is empty, is not a whole number of blocks, is neither a
    /// file nor a block device, or is not [raw](Self::raw).
    #[track_caller]
    pub fn open(&self, path: impl AsRef<Path>) -> Result<FileDevice> {
        let path = path.as_ref();
        let device = off_reactor(|| self.open_or_create(path)).map_err(|error| {
            let message = format!("could not open {}: {error}", path.display());
            io::Error::new(error.kind(), message)
        });
        Ok(device?)
    }

    fn open_or_create(&self, path: &Path) -> io::Result<FileDevice> {
        let mut options = OpenOptions::new();
        options.read(true).write(!self.read_only);
        match (fs::metadata(path).map(|found| found.file_type()), self.size) {
            (Ok(kind), _) if kind.is_file() || kind.is_block_device() => {
                // The kernel then refuses a device that is mounted, and keeps it from being so.
                let is_exclusive = kind.is_block_device() && !self.read_only;
                options.custom_flags(if is_exclusive { libc::O_EXCL } else { 0 });
                let file = options
                    .open(path)
                    .map_err(|error| match error.kind() {
                        io::ErrorKind::ResourceBusy => io::Error::new(
                            error.kind(),
                            "it is mounted, or another program has it open",
                        ),
                        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem
                            if !self.read_only && fs::File::open(path).is_ok() =>
                        {
                            io::Error::new(
                                error.kind(),
                                format!("{error}; it can be used read-only"),
                            )
                        }
                        _ => error,
                    })?
                    .into_std();
                let claim = lock::claim(&file, !self.read_only)?;
                if !self.read_only {
                    loops::check_unattached(&file)?;
                }
                self.finish(file, claim)
            }
            (Ok(_), _) => Err(invalid("it is neither a file nor a block device")),
            (Err(error), _) if error.kind() != io::ErrorKind::NotFound => Err(error),
            (Err(_), _) if host_path(path)?.is_symlink() => {
                Err(invalid("it is a link to a missing file"))
            }
            (Err(_), Some(_)) if self.read_only => Err(invalid(
                "it is missing, and a read-only file is not created",
            )),
            (Err(_), Some(size)) => {
                let file = options.create_new(true).mode(0o600).open(path)?;
                // Nobody else can have a use for the file while it is empty.
                let created = self.fill_in(file, path, size);
                created.inspect_err(|_| drop(fs::remove_file(path)))
            }
            (Err(error), _) => Err(error),
        }
    }

    fn fill_in(&self, file: fs::File, path: &Path, size: u64) -> io::Result<FileDevice> {
        let claim = lock::claim(&file.try_clone()?.into_std(), true)?;
        file.set_len(size)?;
        // A flush promises nothing unless the file's name is on the disk too.
        file.sync_all()?;
        let folder = path
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        fs::File::open(folder.unwrap_or(Path::new(".")))?.sync_all()?;
        self.finish(file.into_std(), claim)
    }

    fn finish(&self, file: File, claim: lock::Claim) -> io::Result<FileDevice> {
        let Facts {
            size,
            id,
            is_raw,
            sector,
        } = probe(&file)?;
        if size == 0 {
            return Err(invalid(
                "it is empty; give it a size first, as with `truncate -s 1G`",
            ));
        }
        let format_guard = (!self.raw).then(|| FormatGuard::new(&file, size, id));
        let format_guard = format_guard.transpose()?;
        if let Some(wanted) = self.size.filter(|&wanted| wanted != size) {
            return Err(invalid(format!(
                "it exists with {size} bytes, not {wanted}, and is never resized; ask for no size, \
                 or name a new file"
            )));
        }
        let alignment = if self.direct { sector } else { 1 };
        let usual = if self.direct || is_raw { sector } else { 512 };
        let block_size = self.block_size.unwrap_or(usual);
        if !block_size.is_multiple_of(alignment) {
            return Err(invalid(format!(
                "direct I/O on it needs a block size that is a multiple of {alignment}, not \
                 {block_size}"
            )));
        }
        let info = Info::new(self.id.unwrap_or(id), size, block_size);
        info.validate()?;
        let watched = match is_raw {
            true => loops::file_behind(&file)?,
            false => Some((file.try_clone()?, size)),
        };
        let watch = watched.map(|(file, size)| Watch::new(file, size));
        let watch = watch.transpose()?;
        if self.direct {
            let flags = rustix::fs::fcntl_getfl(&file)? | OFlags::DIRECT;
            let refused = |_| invalid("its file system does not support direct I/O");
            rustix::fs::fcntl_setfl(&file, flags).map_err(refused)?;
        }
        let info = info.with_read_only(self.read_only);
        Ok(FileDevice::new(
            file.into(),
            claim,
            info,
            alignment as usize,
            format_guard,
            watch,
        ))
    }
}
