//! Errors, and their codes in NBD and NVMe.

use std::{error, fmt, io};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The result of a call on a device.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. A client learns only this. No method parks.
// New kinds go last, since some formats store the position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The device failed, in a way that no other kind describes.
    Io,
    /// A request or a setting is malformed: not in whole blocks, say.
    InvalidInput,
    /// The request reaches past the end of the device.
    OutOfRange,
    /// The device may not be changed.
    ReadOnly,
    /// The storage behind the device is full.
    NoSpace,
    /// The device cannot do this.
    Unsupported,
    /// The data cannot be read, or fails its checksum.
    Corrupted,
    /// Memory is short, or somebody else has the device. A later try may work.
    Busy,
    /// The device has been removed, or has lost its power or its connection.
    Offline,
    /// The caller's token was cancelled.
    Cancelled,
    /// The device took too long.
    TimedOut,
}

impl ErrorKind {
    /// The error value of an NBD reply. A server answers a write past the end with `NoSpace`'s.
    pub const fn nbd_code(self) -> u32 {
        const EPERM: u32 = 1;
        const EIO: u32 = 5;
        const ENOMEM: u32 = 12;
        const EINVAL: u32 = 22;
        const ENOSPC: u32 = 28;
        const ESHUTDOWN: u32 = 108;
        match self {
            Self::Io | Self::Corrupted | Self::Offline | Self::TimedOut => EIO,
            Self::InvalidInput | Self::OutOfRange | Self::Unsupported => EINVAL,
            Self::ReadOnly => EPERM,
            Self::NoSpace => ENOSPC,
            Self::Busy => ENOMEM,
            Self::Cancelled => ESHUTDOWN,
        }
    }

    /// The status code type and the status code of an NVMe completion.
    pub const fn nvme_status(self) -> (u8, u8) {
        const GENERIC: u8 = 0;
        const MEDIA: u8 = 2;
        match self {
            Self::Unsupported => (GENERIC, 0x01),         // invalid opcode
            Self::InvalidInput => (GENERIC, 0x02),        // invalid field
            Self::Io | Self::TimedOut => (GENERIC, 0x06), // internal error
            Self::Cancelled => (GENERIC, 0x07),           // abort requested
            Self::Offline => (GENERIC, 0x0B),             // invalid namespace
            Self::ReadOnly => (GENERIC, 0x20),            // namespace is write protected
            Self::OutOfRange => (GENERIC, 0x80),          // LBA out of range
            Self::NoSpace => (GENERIC, 0x81),             // capacity exceeded
            Self::Busy => (GENERIC, 0x82),                // namespace not ready
            Self::Corrupted => (MEDIA, 0x81),             // unrecovered read error
        }
    }

    fn of(error: &io::Error) -> Self {
        use io::ErrorKind as Std;
        match error.kind() {
            _ if rmi_io::is_cancellation(error) => Self::Cancelled,
            Std::StorageFull | Std::QuotaExceeded | Std::FileTooLarge => Self::NoSpace,
            Std::ReadOnlyFilesystem => Self::ReadOnly,
            Std::InvalidInput => Self::InvalidInput,
            Std::InvalidData => Self::Corrupted,
            Std::Unsupported => Self::Unsupported,
            Std::OutOfMemory | Std::ResourceBusy | Std::WouldBlock => Self::Busy,
            Std::TimedOut => Self::TimedOut,
            _ => match error.raw_os_error() {
                Some(libc::ENODEV | libc::ENXIO | libc::ENOMEDIUM) => Self::Offline,
                Some(libc::EBADMSG | libc::EILSEQ | libc::ENODATA) => Self::Corrupted,
                _ => Self::Io,
            },
        }
    }

    fn to_std(self) -> io::ErrorKind {
        use io::ErrorKind as Std;
        match self {
            Self::Io | Self::Offline | Self::Cancelled => Std::Other,
            Self::InvalidInput | Self::OutOfRange => Std::InvalidInput,
            Self::ReadOnly => Std::ReadOnlyFilesystem,
            Self::NoSpace => Std::StorageFull,
            Self::Unsupported => Std::Unsupported,
            Self::Corrupted => Std::InvalidData,
            Self::Busy => Std::ResourceBusy,
            Self::TimedOut => Std::TimedOut,
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Io => "the device failed",
            Self::InvalidInput => "the request is invalid",
            Self::OutOfRange => "the request reaches past the end of the device",
            Self::ReadOnly => "the device is read-only",
            Self::NoSpace => "no space is left behind the device",
            Self::Unsupported => "the device does not support this",
            Self::Corrupted => "the data is corrupted",
            Self::Busy => "the device is busy",
            Self::Offline => "the device is offline",
            Self::Cancelled => "the request was cancelled",
            Self::TimedOut => "the device timed out",
        })
    }
}

/// An [`ErrorKind`], and perhaps a cause. `?` converts to and from `std::io::Error`.
///
/// `Debug` prints the kind and the message, so that `main` can return this type. Serde keeps
/// the same two, so that an error can be sent to another node. No method parks.
pub struct Error {
    kind: ErrorKind,
    cause: Option<Box<dyn error::Error + Send + Sync>>,
}

impl Error {
    /// An error whose message is `cause`'s, which may be a string.
    pub fn new(kind: ErrorKind, cause: impl Into<Box<dyn error::Error + Send + Sync>>) -> Self {
        let cause = Some(cause.into());
        Self { kind, cause }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause that the error was made with.
    pub fn get_ref(&self) -> Option<&(dyn error::Error + Send + Sync + 'static)> {
        self.cause.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cause {
            Some(cause) => fmt::Display::fmt(cause, f),
            None => fmt::Display::fmt(&self.kind, f),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.cause.as_ref()?.source()
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.kind, self.to_string()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (kind, message) = <(ErrorKind, String)>::deserialize(deserializer)?;
        Ok(Self::new(kind, message))
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self { kind, cause: None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let converted = |error| Self::new(ErrorKind::of(&error), error);
        error.downcast().unwrap_or_else(converted)
    }
}

impl From<rmi_runtime::Error> for Error {
    fn from(error: rmi_runtime::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        if error.kind == ErrorKind::Cancelled {
            return rmi_runtime::Error::Cancelled.into();
        }
        let cause = error
            .get_ref()
            .and_then(|cause| cause.downcast_ref::<Self>());
        let kind = match cause.filter(|&cause| ErrorKind::of(cause) == error.kind) {
            Some(cause) if cause.kind() != io::ErrorKind::Interrupted => cause.kind(),
            _ => error.kind.to_std(),
        };
        Self::new(kind, error)
    }
}
