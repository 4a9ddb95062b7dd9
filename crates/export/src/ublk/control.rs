//! Commands to the driver. They need wider entries than the reactors' rings have, and they block.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::types::Fd;
use io_uring::{IoUring, opcode, squeue};
use rmi_runtime::raw::waiting::abort_on_unwind;
use rustix::thread::{CapabilitySet, capabilities};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{self, DeviceInfo, Geometry, Order};

const PATH: &str = "/dev/ublk-control";

pub(super) struct Control {
    file: File,
    ring: IoUring<squeue::Entry128>,
}

/// Says what to do about the errors that come from how the machine is set up.
fn explain(error: io::Error) -> io::Error {
    let advice = match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => {
            "ublk needs root, or CAP_SYS_ADMIN and access to /dev/ublk-control"
        }
        Some(libc::EOPNOTSUPP) => "ublk needs Linux 6.4 or later",
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{error}; {advice}"))
}

impl Control {
    pub(super) fn open() -> io::Result<Self> {
        let file =
            File::options()
                .read(true)
                .write(true)
                .open(PATH)
                .map_err(|error| match error.raw_os_error() {
                    Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => io::Error::new(
                        io::ErrorKind::Unsupported,
                        format!(
                            "there is no {PATH}; run `modprobe ublk_drv`, on Linux 6.4 or later"
                        ),
                    ),
                    _ => explain(error),
                })?;
        if !capabilities(None)?
            .effective
            .contains(CapabilitySet::SYS_ADMIN)
        {
            return Err(explain(io::Error::from_raw_os_error(libc::EPERM)));
        }
        let ring = IoUring::builder().build(2).map_err(|error| {
            let message = format!(
                "ublk needs io_uring, which is refused: {error}; `rmi doctor` tells how to allow it"
            );
            io::Error::new(error.kind(), message)
        })?;
        Ok(Self { file, ring })
    }

    /// The kernel reads or fills `value`.
    fn send<T: FromBytes + IntoBytes>(
        &mut self,
        code: u32,
        device: u32,
        data: u64,
        mut value: T,
    ) -> io::Result<T> {
        let bytes = value.as_mut_bytes();
        let address = if bytes.is_empty() {
            0
        } else {
            bytes.as_mut_ptr().expose_provenance()
        };
        let order = Order {
            device,
            queue: u16::MAX,
            len: bytes.len() as u16,
            address: address as u64,
            data: [data, 0],
        };
        let mut command = [0; 80];
        command[..size_of::<Order>()].copy_from_slice(order.as_bytes());
        let entry = opcode::UringCmd80::new(Fd(self.file.as_raw_fd()), code)
            .cmd(command)
            .build();
        // SAFETY: the driver touches at most `len` bytes of `value`, for which any bytes are valid.
        // Nothing below returns or unwinds while the kernel may have the entry.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        let result = abort_on_unwind(|| {
            loop {
                let waited = self.ring.submit_and_wait(1);
                if let Some(completion) = self.ring.completion().next() {
                    break Ok(completion.result());
                }
                // The kernel has not taken the entry, and a new ring sees to it that it never does.
                if let Err(error) = waited
                    && error.kind() != io::ErrorKind::Interrupted
                    && !self.ring.submission().is_empty()
                    && let Ok(ring) = IoUring::builder().build(2)
                {
                    self.ring = ring;
                    break Err(error);
                }
            }
        })?;
        match result {
            0.. => Ok(value),
            _ => Err(explain(io::Error::from_raw_os_error(-result))),
        }
    }

    /// Returns what the kernel has made of `wanted`.
    pub(super) fn add(&mut self, wanted: DeviceInfo) -> io::Result<DeviceInfo> {
        self.send(abi::ADD, wanted.number, 0, wanted)
    }

    /// `None` if there is no such device.
    pub(super) fn info(&mut self, number: u32) -> io::Result<Option<DeviceInfo>> {
        match self.send(abi::GET_INFO, number, 0, DeviceInfo::default()) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub(super) fn set_geometry(&mut self, number: u32, geometry: Geometry) -> io::Result<()> {
        let len = size_of::<Geometry>() as u32;
        self.send(abi::SET_GEOMETRY, number, 0, Geometry { len, ..geometry })
            .map(drop)
    }

    pub(super) fn geometry(&mut self, number: u32) -> io::Result<Geometry> {
        let len = size_of::<Geometry>() as u32;
        self.send(
            abi::GET_GEOMETRY,
            number,
            0,
            Geometry {
                len,
                ..Geometry::default()
            },
        )
    }

    pub(super) fn begin_recovery(&mut self, number: u32) -> io::Result<()> {
        self.send(abi::BEGIN_RECOVERY, number, 0, ())
    }

    /// Waits until every queue has asked for requests, and lets them come.
    pub(super) fn start(&mut self, number: u32, is_recovery: bool) -> io::Result<()> {
        let code = if is_recovery {
            abi::END_RECOVERY
        } else {
            abi::START
        };
        self.send(code, number, std::process::id().into(), ())
    }

    /// The kernel removes the disk and ends the queues. Fails before Linux 6.9.
    pub(super) fn delete_at_once(&mut self, number: u32) -> io::Result<()> {
        self.send(abi::DELETE_AT_ONCE, number, 0, ())
    }

    /// The same on any kernel. An old one also waits until nobody has the disk mounted or open.
    pub(super) fn delete(&mut self, number: u32) -> io::Result<()> {
        self.delete_at_once(number)
            .or_else(|_| self.send(abi::DELETE, number, 0, ()))
    }
}
