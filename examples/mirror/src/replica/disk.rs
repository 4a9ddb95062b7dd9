//! The disk under a copy. Its errors name it, and once it may have lost writes it does nothing more.

use std::fmt::Display;
use std::ops::Range;
use std::sync::OnceLock;

use rmi::block::{BlockDevice, Error, ErrorKind, Result, WriteOptions, ZeroOptions};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::sync::Mutex;

pub struct Disk {
    pub device: Box<dyn BlockDevice>,
    pub name: String,
    /// The commit record, as it is on the disk. It is held while that or the label is written.
    pub pen: Mutex<IoBuf>,
    failure: OnceLock<String>,
}

impl Disk {
    pub fn new(device: impl BlockDevice) -> Self {
        Self {
            device: Box::new(device),
            name: "the disk".into(),
            pen: Mutex::default(),
            failure: OnceLock::new(),
        }
    }

    /// Why this copy no longer counts, if it does not.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Takes the disk out of use, until the node is restarted.
    pub fn fail(&self, cause: impl Display) -> Error {
        let failure = self.failure.get_or_init(|| {
            let failure = format!("{} has failed: {cause}", self.name);
            tracing::error!("{failure}");
            failure + "; mend or replace it, and restart its node"
        });
        Error::new(ErrorKind::Io, failure.clone())
    }

    pub fn check(&self) -> Result<()> {
        self.failure()
            .map_or(Ok(()), |failure| Err(Error::new(ErrorKind::Io, failure)))
    }

    fn run(&self, request: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        request().map_err(|error| match error.kind() {
            ErrorKind::Offline => self.fail(error),
            kind => Error::new(kind, format!("{}: {error}", self.name)),
        })
    }

    /// For a request whose failure leaves the disk's contents in doubt. Nothing cancels it.
    pub fn vital(&self, what: &str, request: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check()?;
        let outcome = rmi::CancelToken::new().run(request);
        outcome.map_err(|error| self.fail(format_args!("could not {what}: {error}")))
    }

    pub fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.run(|| self.device.read(offset, into))
    }

    pub fn load(&self, offset: u64, len: usize) -> Result<IoBuf> {
        let mut bytes = IoBuf::try_unzeroed(len)?;
        self.read(offset, bytes.bufs_mut())?;
        Ok(bytes)
    }

    pub fn write(&self, offset: u64, from: Bufs<'_>) -> Result<()> {
        self.run(|| self.device.write(offset, from, WriteOptions::new()))
    }

    pub fn zero(&self, range: Range<u64>, may_discard: bool) -> Result<()> {
        let (len, options) = (range.end - range.start, ZeroOptions::new());
        let options = options.with_may_discard(may_discard);
        self.run(|| self.device.write_zeroes(range.start, len, options))
    }

    /// After a failed flush, the kernel may have dropped the data and still report the next as good.
    pub fn flush(&self) -> Result<()> {
        self.vital("flush it", || self.device.flush())
    }

    /// Fails the disk unless it still has what this node last wrote at `offset`.
    pub fn expect(&self, offset: u64, expected: &[u8]) -> Result<()> {
        let mut found = IoBuf::try_unzeroed(expected.len())?;
        self.vital("read its metadata", || {
            self.device.read(offset, found.bufs_mut())
        })?;
        match *found == *expected {
            true => Ok(()),
            false => Err(self.fail("something else has truncated or overwritten it")),
        }
    }
}
