//! A server for a test, which is its client on an OS thread, and a device that records its calls.

use std::sync::Arc;

use rmi::block::{BlockDevice, ErrorKind, Info, MemoryDevice, Result, WriteOptions, ZeroOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::nbd::{Listener, Server, ServerBuilder};
use rmi::sync::{IVar, Mutex};
use rmi::{CancelToken, Runtime, RuntimeBuilder};
use rmi_testkit::nbd::Client;
use rmi_testkit::{TimeLimit, eventually};
use tempfile::TempDir;

use crate::support::*;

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

pub struct Rig {
    pub uri: String,
    /// The default export.
    pub spy: Arc<Spy>,
    pub server: Server,
    pub runtime: Runtime,
    _folder: TempDir,
    _limit: TimeLimit,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Server::builder())
    }

    pub fn with(server: ServerBuilder) -> Self {
        Self::custom(builder(2), server, Spy::new(|info| info), false)
    }

    pub fn custom(
        runtime: RuntimeBuilder,
        server: ServerBuilder,
        spy: Arc<Spy>,
        is_tcp: bool,
    ) -> Self {
        let (_limit, _folder) = (time_limit(), tempfile::tempdir().unwrap());
        let unix = format!("unix:{}/socket", _folder.path().display());
        let listener = Listener::bind(if is_tcp { "127.0.0.1:0" } else { &unix }).unwrap();
        let runtime = runtime.build().unwrap();
        let server = server
            .export("", Arc::clone(&spy))
            .runtime(runtime.handle());
        let server = server.start(listener).unwrap();
        Self {
            uri: server.uri(""),
            spy,
            server,
            runtime,
            _folder,
            _limit,
        }
    }

    pub fn client(&self) -> Client {
        Client::connect(&self.uri)
    }

    pub fn wait_for_connections(&self, count: usize) {
        eventually(|| self.server.connections() == count);
    }

    pub fn wait_for_calls(&self, count: usize) {
        eventually(|| self.spy.call_count() >= count);
    }
}

/// Writes and reads back one block.
#[track_caller]
pub fn assert_served(client: &mut Client) {
    assert_eq!(client.write(8192, &[0xA5; 4096]), 0);
    assert_eq!(client.read(8192, 4096), Ok(vec![0xA5; 4096]));
}
