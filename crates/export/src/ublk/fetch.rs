//! One tag of a queue: the exchange of an answer for the next request.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use rmi_io::IoBuf;
use rmi_io::raw::driver_command;
use rmi_runtime::raw::waiting::Wait;
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};
use zerocopy::{FromZeros, IntoBytes};

use super::abi::{self, Answer, DeviceInfo, Request};

/// Where the kernel describes one queue's requests.
pub(super) struct Table {
    file: Arc<File>,
    requests: MmapRegion,
    queue: u16,
    longest_request: usize,
}

pub(super) struct Tag {
    table: Arc<Table>,
    index: u16,
    /// The kernel puts a write's data here, and takes a read's from here.
    buffer: IoBuf,
}

impl Table {
    /// `file` is the `/dev/ublkcN` that `device` describes.
    pub(super) fn map(file: &Arc<File>, device: &DeviceInfo, queue: u16) -> io::Result<Arc<Self>> {
        let bytes_for = |depth: usize| {
            (depth * size_of::<Request>()).next_multiple_of(rustix::param::page_size())
        };
        let offset = FileOffset::from_arc(
            Arc::clone(file),
            u64::from(queue) * bytes_for(abi::DEEPEST_QUEUE) as u64,
        );
        let requests = MmapRegion::build(
            Some(offset),
            bytes_for(device.depth.into()),
            libc::PROT_READ,
            libc::MAP_SHARED,
        );
        Ok(Arc::new(Self {
            file: Arc::clone(file),
            requests: requests.map_err(io::Error::other)?,
            queue,
            longest_request: device.longest_request as usize,
        }))
    }
}

impl Tag {
    /// `buffer` has room for the device's longest request.
    pub(super) fn new(table: Arc<Table>, index: u16, buffer: IoBuf) -> Self {
        Self {
            table,
            index,
            buffer,
        }
    }

    pub(super) fn buffer(&mut self) -> &mut IoBuf {
        &mut self.buffer
    }

    /// Gives the result of the last request, if there was one, and parks until the next.
    #[inline]
    pub(super) fn exchange(&mut self, result: Option<i32>) -> io::Result<Request> {
        assert!(self.buffer.len() >= self.table.longest_request);
        let code = if result.is_some() {
            abi::ANSWER_AND_FETCH
        } else {
            abi::FETCH
        };
        let answer = Answer {
            queue: self.table.queue,
            tag: self.index,
            result: result.unwrap_or(0),
            buffer: self.buffer.as_mut_ptr().expose_provenance() as u64,
        };
        let (bytes, wait) = (zerocopy::transmute!(answer), Wait::new(&"a ublk request"));
        // SAFETY: the buffer has room for the longest request, and is borrowed for the call. The driver
        // uses it only between taking such a command and completing it.
        unsafe { driver_command(self.table.file.as_fd(), code, bytes, &wait) }?;
        let (mut request, at) = (
            Request::new_zeroed(),
            usize::from(self.index) * size_of::<Request>(),
        );
        let requests = self.table.requests.as_volatile_slice();
        requests
            .read_slice(request.as_mut_bytes(), at)
            .map_err(io::Error::other)?;
        Ok(request)
    }
}
