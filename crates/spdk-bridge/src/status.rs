//! How a call of SPDK's ended.

use std::io;

use rmi_block::block::{Error, ErrorKind, Result};

/// Zero for success, a negated `errno`, or else an NVMe status code type and code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(pub(crate) i32);

const KINDS: [ErrorKind; 10] = [
    ErrorKind::Io,
    ErrorKind::InvalidInput,
    ErrorKind::OutOfRange,
    ErrorKind::ReadOnly,
    ErrorKind::NoSpace,
    ErrorKind::Unsupported,
    ErrorKind::Corrupted,
    ErrorKind::Busy,
    ErrorKind::Offline,
    ErrorKind::Cancelled,
];

impl Status {
    pub(crate) const OK: Self = Self(0);

    pub(crate) fn nvme(code_type: u8, code: u8) -> Self {
        Self(i32::from(code_type) << 8 | i32::from(code))
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self == Self::OK {
            Ok(())
        } else {
            Err(self.error())
        }
    }

    #[cold]
    fn error(self) -> Error {
        if self.0 < 0 {
            return io::Error::from_raw_os_error(-self.0).into();
        }
        let status = ((self.0 >> 8) as u8, self.0 as u8);
        let kind = match status {
            // The guard, the application tag or the reference tag is wrong.
            (2, 0x82..=0x84) => ErrorKind::Corrupted,
            // The queue was deleted, or the path to the device has failed.
            (0, 0x08) | (3, _) => ErrorKind::Offline,
            _ => KINDS
                .into_iter()
                .find(|kind| kind.nvme_status() == status)
                .unwrap_or(ErrorKind::Io),
        };
        Error::new(
            kind,
            format!("{kind} (NVMe status {:#x}/{:#04x})", status.0, status.1),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_survives_a_trip_through_nvme_and_others_are_io() {
        let _limit = rmi_testkit::time_limit();
        let kind = |status: Status| status.check().unwrap_err().kind();
        for expected in KINDS {
            let (code_type, code) = expected.nvme_status();
            assert_eq!(kind(Status::nvme(code_type, code)), expected);
        }
        assert_eq!(kind(Status::nvme(7, 0xC0)), ErrorKind::Io);
        assert_eq!(kind(Status(-libc::ENOSPC)), ErrorKind::NoSpace);
        assert!(Status::nvme(0, 0).check().is_ok());
    }
}
