//! A server for a test, which is its client on an OS thread.

use std::sync::Arc;

use rmi::nbd::{Listener, Server, ServerBuilder};
use rmi::{Runtime, RuntimeBuilder};
use rmi_testkit::nbd::Client;
use rmi_testkit::{TimeLimit, eventually};
use tempfile::TempDir;

pub use crate::spy::*;
use crate::support::*;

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
