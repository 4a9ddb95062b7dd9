//! A disk in a `Vec`, served over NBD until Ctrl-C.

use std::time::Duration;

use rmi::block::{BlockDevice, DeviceId, Durability, Info, Result, WriteOptions};
use rmi::io::{Bufs, BufsMut};
use rmi::nbd::{Listener, Server};
use rmi::signal::{Signal, Signals};
use rmi::sync::RwLock;

struct RamDisk {
    info: Info,
    bytes: RwLock<Vec<u8>>,
}

impl RamDisk {
    fn new(size: usize) -> Self {
        let info = Info::new(DeviceId::random(), size as u64, 512);
        let info = info.with_durability(Durability::Volatile);
        let bytes = RwLock::new(vec![0; size]);
        Self { info, bytes }
    }
}

impl BlockDevice for RamDisk {
    fn info(&self) -> Info {
        self.info
    }

    fn read(&self, offset: u64, mut into: BufsMut<'_>) -> Result<()> {
        self.info.check_read(offset, into.len())?;
        into.copy_from_slice(&self.bytes.read()[offset as usize..][..into.len()]);
        Ok(())
    }

    fn write(&self, offset: u64, from: Bufs<'_>, _: WriteOptions) -> Result<()> {
        self.info.check_write(offset, from.len())?;
        from.copy_to_slice(&mut self.bytes.write()[offset as usize..][..from.len()]);
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

fn main() -> std::io::Result<()> {
    rmi::Runtime::new()?.block_on(|| {
        let signals = Signals::new([Signal::Interrupt, Signal::Terminate])?;
        let server = Server::builder()
            .export("", RamDisk::new(64 << 20))
            .start(Listener::bind("unix:ramdisk.sock")?)?;
        println!("{}", server.uri(""));
        signals.wait()?;
        server.shutdown(Duration::from_secs(10))
    })
}
