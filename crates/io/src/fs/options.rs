//! How a file is opened.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{fs, io};

use super::helpers::off_reactor;
use super::{File, simulated};
use crate::simulated::files::has_own_files;

/// How to open a [`File`], as `std::fs::OpenOptions` with its Unix extension.
/// Only [`open`](Self::open) parks.
#[derive(Clone, Debug)]
pub struct OpenOptions {
    std: fs::OpenOptions,
    flags: i32,
    is_direct: bool,
    truncates: bool,
}

macro_rules! as_in_std {
    ($($(#[$doc:meta])+ $name:ident($type:ty);)+) => {$(
        $(#[$doc])+
        pub fn $name(&mut self, $name: $type) -> &mut Self {
            self.std.$name($name);
            self
        }
    )+};
}

impl OpenOptions {
    /// With every option off.
    pub fn new() -> Self {
        Self {
            std: fs::OpenOptions::new(),
            flags: 0,
            is_direct: false,
            truncates: false,
        }
    }

    as_in_std! {
        /// Allows reading.
        read(bool);
        /// Allows writing.
        write(bool);
        /// Makes every write go to the end.
        append(bool);
        /// Creates the file if it is missing.
        create(bool);
        /// Creates the file, and fails if it exists.
        create_new(bool);
        /// The permissions of a new file, before the umask.
        mode(u32);
    }

    /// Empties an existing file.
    pub fn truncate(&mut self, truncate: bool) -> &mut Self {
        self.std.truncate(truncate);
        self.truncates = truncate;
        self
    }

    /// Further flags for `open(2)`.
    pub fn custom_flags(&mut self, flags: i32) -> &mut Self {
        self.flags = flags;
        self
    }

    /// Bypasses the page cache, with `O_DIRECT`. Offsets, lengths and buffers must then be aligned
    /// to the disk's block size, as an [`IoBuf`](crate::IoBuf) is. Durability still takes a sync.
    pub fn direct(&mut self, direct: bool) -> &mut Self {
        self.is_direct = direct;
        self
    }

    /// Opens `path`. Parks.
    #[track_caller]
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let (path, mut options) = (path.as_ref(), self.std.clone());
        options.custom_flags(self.flags | if self.is_direct { libc::O_DIRECT } else { 0 });
        let opened = match has_own_files() {
            true => simulated::open(
                &options,
                self.truncates || self.flags & libc::O_TRUNC != 0,
                path,
            ),
            false => off_reactor(|| options.open(path)),
        };
        match opened {
            Ok(file) => Ok(file.into()),
            Err(error) if self.is_direct && error.raw_os_error() == Some(libc::EINVAL) => {
                let message =
                    "the file system does not support direct I/O; open the file without it";
                Err(io::Error::new(io::ErrorKind::InvalidInput, message))
            }
            Err(error) => Err(error),
        }
    }
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self::new()
    }
}
