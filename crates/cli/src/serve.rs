//! `rmi serve`.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgGroup, Args};
use rmi::block::{BlockDevice, FileDevice, MemoryDevice};
use rmi::nbd::{Address, Listener, Server};
use rmi::signal::{Signal, Signals};
use serde::Serialize;

use crate::{Failure, cores, failed, print};
use rmi_values::{self as values, Cores};

pub const EXAMPLES: &str = "\
Examples:
  rmi serve --memory 64M --nbd unix:/tmp/disk.sock
  rmi serve --file disk.img --size 10G --nbd 127.0.0.1:10809
  rmi serve --file /dev/sdb --read-only --direct

It prints the URI for clients, as in: qemu-img info nbd://127.0.0.1:10809
On SIGTERM, SIGINT or SIGHUP it finishes the requests in flight, flushes and exits. A second signal
ends it at once. There is no authentication: whoever can connect can use the disk.";

/// How long requests may take once a signal has come.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Args)]
#[command(group(ArgGroup::new("disk").required(true)))]
pub struct Serve {
    /// Serve a disk in memory, of this size
    #[arg(long, group = "disk", value_name = "SIZE", value_parser = values::size::<u64>)]
    memory: Option<u64>,
    /// Serve a file or a raw device, which is never truncated or resized
    #[arg(long, group = "disk", value_name = "PATH")]
    file: Option<PathBuf>,
    /// Create the file with this size if it is missing
    #[arg(long, conflicts_with = "memory", value_parser = values::size::<u64>)]
    size: Option<u64>,
    /// Listen on unix:PATH, HOST:PORT, or a PORT of 127.0.0.1
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:10809")]
    nbd: Address,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Bypass the page cache
    #[arg(long, conflicts_with = "memory")]
    direct: bool,
    /// Take only whole blocks of this size [default: the disk's for --direct and raw devices, else 1]
    #[arg(long, value_name = "SIZE", value_parser = block_size)]
    block_size: Option<u32>,
    /// CPUs to run on, such as 0-1 or 0x3 [default: all allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// Print one JSON object in place of the URI
    #[arg(long)]
    json: bool,
}

fn block_size(text: &str) -> Result<u32, String> {
    let size: u32 = values::size(text)?;
    let is_valid = size.is_power_of_two() && size <= 64 << 10;
    is_valid
        .then_some(size)
        .ok_or_else(|| "write a power of two, up to 64K".to_owned())
}

#[derive(Serialize)]
struct Serving {
    uri: String,
    size: u64,
    block_size: u32,
    read_only: bool,
    id: String,
}

impl fmt::Display for Serving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.uri)
    }
}

impl Serve {
    pub fn run(self) -> Result<(), Failure> {
        crate::log_to_stderr();
        // With a handler, a write past `ulimit -f` fails, and does not end the process.
        signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default())
            .map_err(failed)?;
        let runtime = cores::runtime_on(self.cores.as_ref()).build()?;
        let _control = rmi_io::raw::open_diagnostics(runtime.handle());
        runtime.block_on(|| self.serve())?;
        Ok(runtime.shutdown(Duration::from_secs(5))?)
    }

    fn serve(&self) -> Result<(), Failure> {
        // Signals are caught before the URI invites them, and a bad address leaves no new file.
        let hangup = Some(Signal::Hangup).filter(|hangup| !hangup.is_ignored());
        let signals = [Signal::Interrupt, Signal::Terminate]
            .into_iter()
            .chain(hangup);
        let signals = Signals::new(signals).map_err(failed)?;
        let listener = Listener::bind_addr(&self.nbd).map_err(failed)?;
        let device = self.open()?;
        let info = device.info();
        let server = match self.read_only {
            true => Server::builder().export_read_only("", device),
            false => Server::builder().export("", device),
        };
        let server = server.start(listener).map_err(failed)?;
        if let Address::Tcp(host, _) = server.address()
            && host
                .parse()
                .is_ok_and(|ip: std::net::IpAddr| !ip.is_loopback())
        {
            tracing::warn!("listening beyond this machine, without authentication or encryption");
        }
        if !info.size.is_multiple_of(512) {
            tracing::warn!(
                "the size is not a multiple of 512, so QEMU may hang at the last sector"
            );
        }
        let serving = Serving {
            uri: server.uri(""),
            size: info.size,
            block_size: info.block_size,
            read_only: self.read_only,
            id: info.id.to_string(),
        };
        if let Err(error) = print(&serving, self.json) {
            tracing::warn!("{error}; serving {serving} all the same");
        }
        signals.wait().map_err(failed)?;
        drop(signals);
        server.shutdown(GRACE).map_err(failed)
    }

    fn open(&self) -> Result<Box<dyn BlockDevice>, Failure> {
        let Some(path) = &self.file else {
            let memory = MemoryDevice::new(self.memory.unwrap_or(0), self.block_size.unwrap_or(1));
            return Ok(Box::new(memory?));
        };
        let mut options = FileDevice::options()
            .read_only(self.read_only)
            .direct(self.direct);
        match self.size {
            Some(0) => return Err(Failure::Usage("--size must be more than 0".to_owned())),
            Some(size) => options = options.create_if_missing(size),
            None if !self.read_only && path.try_exists().is_ok_and(|exists| !exists) => {
                let path = path.display();
                return Err(failed(format!(
                    "{path} does not exist; add --size to create it"
                )));
            }
            None => {}
        }
        // Then a file of any size is served whole, to clients of any alignment.
        let takes_bytes = !self.direct && (path.is_file() || !path.exists());
        if let Some(block_size) = self.block_size.or(takes_bytes.then_some(1)) {
            options = options.block_size(block_size);
        }
        Ok(Box::new(options.open(path)?))
    }
}
