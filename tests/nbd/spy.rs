//! A device that records its calls.

use std::sync::Arc;

use rmi::CancelToken;
use rmi::block::{BlockDevice, ErrorKind, Info, MemoryDevice, Result, WriteOptions, ZeroOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::sync::{IVar, Mutex};

pub const SIZE: u64 = 128 << 20;
/// A read here waits for the gate, or for a cancellation.
pub const SLOW: u64 = 100 << 20;
pub const PANICS: u64 = 101 << 20;
/// A read here succeeds without touching its buffer.
pub const LAZY: u64 = 102 << 20;

pub struct Spy {
    memory: MemoryDevice,
    describe: fn(Info) -> Info,
    calls: Mutex<Vec<String>>,
    pub gate: IVar<()>,
}

impl Spy {
    pub fn new(describe: fn(Info) -> Info) -> Arc<Self> {
        let memory = MemoryDevice::new(SIZE, 512).unwrap();
        Arc::new(Self {
            memory,
            describe,
            calls: Mutex::default(),
            gate: IVar::new(),
        })
    }

    pub fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.calls.lock())
    }

    pub fn call_count(&self) -> usize {
        self.calls.lock().len()
    }

    fn note(&self, call: String, flags: &[(&str, bool)]) {
        let set = flags.iter().filter(|(_, is_set)| *is_set);
        self.calls
            .lock()
            .push(set.fold(call, |call, (name, _)| format!("{call} {name}")));
    }
}

impl BlockDevice for Spy {
    fn info(&self) -> Info {
        (self.describe)(self.memory.info())
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.note(format!("read {offset} {}", into.len()), &[]);
        match offset {
            SLOW => rmi::sync::queue::select! {
                recv(self.gate) -> _ => {}
                recv(CancelToken::current()) -> () => {
                    self.note("cancelled".to_owned(), &[]);
                    return Err(ErrorKind::Cancelled.into());
                }
            },
            PANICS => panic!("planted"),
            LAZY => return Ok(()),
            _ => {}
        }
        self.memory.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.note(
            format!("write {offset} {}", from.len()),
            &[("fua", options.fua)],
        );
        self.memory.write(offset, from, options)
    }

    fn flush(&self) -> Result<()> {
        self.note("flush".to_owned(), &[]);
        Ok(())
    }

    fn discard(&self, offset: u64, len: u64) -> Result<()> {
        self.note(format!("discard {offset} {len}"), &[]);
        self.memory.discard(offset, len)
    }

    fn write_zeroes(&self, offset: u64, len: u64, options: ZeroOptions) -> Result<()> {
        let flags = [("fua", options.fua), ("may_discard", options.may_discard)];
        self.note(format!("zeroes {offset} {len}"), &flags);
        self.memory.write_zeroes(offset, len, options)
    }
}
