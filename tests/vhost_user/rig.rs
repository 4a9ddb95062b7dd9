//! A server for a test.

use std::path::PathBuf;
use std::sync::Arc;

use rmi::Runtime;
use rmi::block::BlockDevice;
use rmi::vhost_user::{Server, ServerBuilder};
use rmi_testkit::TimeLimit;
use tempfile::TempDir;

pub use crate::guest::*;
pub use crate::spy::*;
pub use crate::support::*;

pub struct Rig {
    pub runtime: Runtime,
    pub path: PathBuf,
    _folder: TempDir,
    _limit: TimeLimit,
}

impl Rig {
    pub fn new() -> Self {
        Self::on(builder(2))
    }

    pub fn on(runtime: rmi::RuntimeBuilder) -> Self {
        let (_limit, _folder) = (time_limit(), tempfile::tempdir().unwrap());
        Self {
            runtime: runtime.build().unwrap(),
            path: _folder.path().join("socket"),
            _folder,
            _limit,
        }
    }

    pub fn try_start(&self, server: ServerBuilder) -> std::io::Result<Server> {
        server.runtime(self.runtime.handle()).start(&self.path)
    }

    pub fn serve(&self, device: &Arc<impl BlockDevice>) -> Server {
        self.try_start(Server::builder(Arc::clone(device))).unwrap()
    }

    pub fn guest(&self, queues: u64) -> Guest {
        let mut guest = Guest::new(queues);
        guest.connect(&self.path).unwrap();
        guest
    }
}

pub fn spy() -> Arc<Spy> {
    Spy::new(|info| info)
}

/// The data of a discard or a write of zeroes.
pub fn range(offset: u64, len: u32, flags: u32) -> [u8; 16] {
    (u128::from(offset / 512) | u128::from(len / 512) << 64 | u128::from(flags) << 96).to_le_bytes()
}
