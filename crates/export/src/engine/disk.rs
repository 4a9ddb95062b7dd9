//! Checking requests, and carrying them out.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use rmi_block::block::{
    self, BlockDevice, Error, ErrorKind, Extent, Info, WriteOptions, ZeroOptions,
};
use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::hosting::Requests;
use rmi_runtime::raw::waiting::{Described, doing};
use rmi_runtime::{Builder, CancelToken};

use super::stats::Counters;
use super::{Engine, Export, LONGEST_PAYLOAD};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
    Flush,
    Discard,
    WriteZeroes,
    /// A question about holes.
    Map,
}

impl Operation {
    /// In the order of the variants.
    pub(super) const NAMES: &[&str] = &["read", "write", "flush", "discard", "write_zeroes", "map"];
}

/// A client learns only an error's kind. The rest goes to the log.
pub(crate) type Outcome<T = ()> = Result<T, ErrorKind>;

/// An export as one client sees it, on one reactor. A device is never given a request that breaks
/// its info, and its panic fails one request.
pub(crate) struct Disk {
    pub(crate) engine: Arc<Engine>,
    pub(super) export: Export,
    requests: Arc<Requests>,
    /// As the client was told it.
    pub(crate) info: Info,
    /// The token of the requests. A client that vanishes does not cancel it, since a device should
    /// not have to undo half a write for that.
    pub(crate) abort: CancelToken,
    reactor: usize,
    stays_on_its_reactor: PhantomData<*const ()>,
}

impl Disk {
    pub(crate) fn new(engine: &Arc<Engine>, export: Export, info: Info) -> Self {
        Self {
            engine: Arc::clone(engine),
            requests: Arc::clone(engine.requests_of(&export)),
            export,
            info,
            abort: engine.abort.child(),
            reactor: rmi_runtime::current_reactor().unwrap_or(0),
            stays_on_its_reactor: PhantomData,
        }
    }

    /// For a thread that carries out requests.
    #[inline]
    pub(crate) fn request_thread(&self) -> Builder {
        Builder::new()
            .class(&self.engine.request_class)
            .cancel_token(&self.abort)
    }

    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        &self.engine.counters[self.reactor]
    }

    /// Each request does this first. A front end calls it too, for a request of several parts.
    #[inline]
    pub(crate) fn check(&self, operation: Operation, offset: u64, len: u64) -> Outcome {
        let checked = match operation {
            Operation::Read | Operation::Flush | Operation::Map => {
                self.info.check_range(offset, len)
            }
            _ => self.info.check_change(offset, len),
        };
        checked.map_err(|error| error.kind())
    }

    #[inline]
    fn call<T>(
        &self,
        operation: Operation,
        (offset, len): (u64, u64),
        call: impl FnOnce(&dyn BlockDevice) -> block::Result<T>,
    ) -> Outcome<T> {
        let request = self.requests.begin(operation as usize);
        // The devices may have had their last flush.
        if self.abort.is_cancelled() {
            return Err(ErrorKind::Cancelled);
        }
        self.check(operation, offset, len)?;
        let panicked = |_| Err(Error::new(ErrorKind::Io, "the device panicked"));
        let describe = |f: &mut fmt::Formatter<'_>| {
            let what = Described(Operation::NAMES[operation as usize], offset, len);
            write!(
                f,
                "{what} the {} disk {:?}",
                self.engine.protocol,
                self.requests.name()
            )
        };
        let call = || doing(describe, || call(&*self.export.device));
        let outcome = panic::catch_unwind(AssertUnwindSafe(call));
        let value = outcome.unwrap_or_else(panicked).map_err(|error| {
            self.counters().count_failure();
            let range = match operation {
                Operation::Flush => "of".to_owned(),
                _ => format!("of {len} bytes at {offset} on"),
            };
            self.engine.warnings.warn(format_args!(
                "{operation:?} {range} {} failed: {error}",
                self.export
            ));
            error.kind()
        })?;
        self.counters().count_success(operation, len);
        request.succeed(len);
        Ok(value)
    }

    #[inline]
    fn step(&self) -> usize {
        self.info
            .max_transfer
            .map_or(LONGEST_PAYLOAD, |most| most.min(LONGEST_PAYLOAD))
    }

    /// The caller gives zeroes, so that a device that leaves bytes alone shows nobody else's data.
    #[inline]
    pub(crate) fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Outcome {
        self.call(Operation::Read, (offset, into.len() as u64), |device| {
            let mut at = offset;
            while into.len() > self.step() {
                let part;
                (part, into) = into.split_at(self.step());
                device.read(at, part)?;
                at += self.step() as u64;
            }
            if into.is_empty() {
                Ok(())
            } else {
                device.read(at, into)
            }
        })
    }

    #[inline]
    pub(crate) fn write(&self, offset: u64, from: Bufs<'_>, fua: bool) -> Outcome {
        self.call(Operation::Write, (offset, from.len() as u64), |device| {
            let step = self.step();
            match from.len() {
                0 => Ok(()),
                len if len <= step => device.write(offset, from, WriteOptions::new().with_fua(fua)),
                _ => {
                    for (at, part) in (offset..).step_by(step).zip(from.chunks(step)) {
                        device.write(at, part, WriteOptions::new())?;
                    }
                    if fua { device.flush() } else { Ok(()) }
                }
            }
        })
    }

    pub(crate) fn flush(&self) -> Outcome {
        self.call(Operation::Flush, (0, 0), BlockDevice::flush)
    }

    pub(crate) fn discard(&self, offset: u64, len: u64, fua: bool) -> Outcome {
        self.call(Operation::Discard, (offset, len), |device| {
            if len == 0 {
                return Ok(());
            }
            device.discard(offset, len)?;
            if fua { device.flush() } else { Ok(()) }
        })
    }

    pub(crate) fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Outcome {
        self.call(Operation::WriteZeroes, (offset, len), |device| match len {
            0 => Ok(()),
            _ => device.write_zeroes(offset, len, options),
        })
    }

    /// Says false if that would be slow, which is no failure of the device.
    pub(crate) fn write_zeroes_quickly(
        &self,
        offset: u64,
        len: u64,
        options: ZeroOptions,
    ) -> Outcome<bool> {
        self.call(Operation::WriteZeroes, (offset, len), |device| match device
            .write_zeroes_quickly(offset, len, options)
        {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(len == 0),
            outcome => outcome.map(|()| true),
        })
    }

    /// Some whole blocks of a range that is not empty.
    pub(crate) fn extent_at(&self, offset: u64, len: u64) -> Outcome<Extent> {
        self.call(Operation::Map, (offset, len), |device| {
            let extent = device.extent_at(offset, len)?;
            if (1..=len).contains(&extent.len)
                && extent.len.is_multiple_of(self.info.block_size.into())
            {
                return Ok(extent);
            }
            let message =
                format!("the device gave {extent:?}, which is not whole blocks of that range");
            Err(Error::new(ErrorKind::Io, message))
        })
    }
}
