//! `rmi serve`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use clap::{ArgGroup, Args};
use rmi::block::{BlockDevice, FileDevice, MemoryDevice, Throttled};
use rmi::exports::{ExportOptions, PrepareError};
use rmi::metrics::Endpoint;
use rmi::signal::{Signal, Signals};
use rmi::sync::RateLimiter;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::{Failure, cores, failed, print};
use rmi_values::{self as values, Cores};

pub const EXAMPLES: &str = "\
Examples:
  rmi serve --memory 64M --nbd unix:/tmp/disk.sock
  rmi serve --file disk.img --size 10G --nbd 127.0.0.1:10809
  rmi serve --file /dev/sdb --read-only --direct
  rmi serve --file disk.img --allow-user libvirt-qemu
  rmi serve --file disk.img --vhost-user /run/disk.sock
  rmi serve --file disk.img --ublk --metrics 9100
  rmi serve --file disk.img --nbd 0.0.0.0:10809 --tls-certificates /etc/pki/rmi

--nbd, --vhost-user and --ublk combine. It prints a line for each: the URI for clients, as in
`qemu-img info nbd://127.0.0.1:10809`, the socket for QEMU, the /dev/ublkbN, and the URL of --metrics.
On SIGTERM, SIGINT or SIGHUP it finishes the requests in flight, flushes and exits. A second signal
ends it at once. By default only this user and root may connect, and only from this machine.";

/// How long requests may take once a signal has come.
const GRACE: Duration = Duration::from_secs(30);
const LEAST_SPARE_BYTES: usize = 64 << 20;

#[derive(Args)]
#[command(group(ArgGroup::new("disk").required(true)))]
pub struct Serve {
    /// Serve a disk in memory, of this size
    #[arg(long, group = "disk", value_name = "SIZE", value_parser = values::size::<u64>)]
    memory: Option<u64>,
    /// Serve a file or a raw device, which is never truncated or resized
    #[arg(long, group = "disk", value_name = "PATH")]
    file: Option<PathBuf>,
    /// Create the file with this size and mode 0600 if it is missing
    #[arg(long, conflicts_with = "memory", value_parser = values::size::<u64>)]
    size: Option<u64>,
    /// Serve the file's own bytes, even if they look like qcow2 or another known format
    #[arg(long, conflicts_with = "memory")]
    raw: bool,
    #[command(flatten)]
    exports: ExportOptions,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Bypass the page cache
    #[arg(long, conflicts_with = "memory")]
    direct: bool,
    /// Take only whole blocks of this size [default: the disk's for --direct and raw devices, else 1]
    #[arg(long, value_name = "SIZE", value_parser = block_size)]
    block_size: Option<u32>,
    /// Serve at most this many requests a second, over all clients
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    max_iops: Option<u64>,
    /// Read and write at most this much a second, over all clients
    #[arg(long, value_name = "SIZE", value_parser = bandwidth)]
    max_bandwidth: Option<u64>,
    /// Serve figures for Prometheus on HOST:PORT, or a PORT of 127.0.0.1, to anyone who can connect
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// CPUs to run on, such as 0-1 or 0x3 [default: all allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// Print one JSON object in place of those lines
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

fn bandwidth(text: &str) -> Result<u64, String> {
    match values::size(text)? {
        0 => Err("write more than 0, or leave the option out for no cap".to_owned()),
        bytes => Ok(bytes),
    }
}

/// A server that could not hold the longest request, and some short ones, should not start.
fn check_spare_memory() -> io::Result<()> {
    let mut probe = Vec::<u8>::new();
    let outcome = probe.try_reserve_exact(LEAST_SPARE_BYTES);
    std::hint::black_box(probe);
    outcome.map_err(|_| io::Error::other("too little memory is left for requests"))
}

/// The kernel's errors do not say that a limit is their cause.
fn with_memory_limit(failure: Failure) -> Failure {
    let limits = [(Resource::As, 'v'), (Resource::Data, 'd')];
    let is_set = |(resource, flag)| Some((getrlimit(resource).current? >> 10, flag));
    match (limits.into_iter().filter_map(is_set).min(), failure) {
        (None, failure) | (_, failure @ Failure::Usage(_)) => failure,
        (Some((kib, flag)), failure) => failed(format!(
            "{failure}; `ulimit -{flag}` allows only {kib} KiB, so raise that, or use fewer --cores"
        )),
    }
}

#[derive(Serialize)]
struct Serving {
    uri: Option<String>,
    vhost_user: Option<String>,
    ublk: Option<String>,
    metrics: Option<String>,
    size: u64,
    block_size: u32,
    read_only: bool,
    id: String,
}

impl fmt::Display for Serving {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let places = [&self.uri, &self.vhost_user, &self.ublk, &self.metrics]
            .into_iter()
            .flatten();
        f.write_str(&Vec::from_iter(places.map(String::as_str)).join("\n"))
    }
}

impl Serve {
    pub fn run(self) -> Result<(), Failure> {
        crate::log_to_stderr();
        // With a handler, a write past `ulimit -f` fails, and does not end the process.
        signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default())
            .map_err(failed)?;
        if getrlimit(Resource::As).current.is_some() {
            rmi_runtime::raw::hosting::share_one_heap();
        }
        let runtime = cores::runtime_on(self.cores.as_ref()).build();
        let runtime = runtime.map_err(|error| with_memory_limit(error.into()))?;
        let _control = rmi_io::raw::open_diagnostics(runtime.handle());
        match runtime.spawn(move || self.serve()).join() {
            Ok(outcome) => outcome?,
            Err(payload) => match payload.downcast::<rmi::Error>() {
                Ok(never_ran) => return Err(with_memory_limit((*never_ran).into())),
                Err(payload) => std::panic::resume_unwind(payload),
            },
        }
        Ok(runtime.shutdown(Duration::from_secs(5))?)
    }

    fn serve(&self) -> Result<(), Failure> {
        check_spare_memory().map_err(|error| with_memory_limit(failed(error)))?;
        // Signals are caught before the URI invites them, and a bad address leaves no new file.
        let hangup = Some(Signal::Hangup).filter(|hangup| !hangup.is_ignored());
        let signals = [Signal::Interrupt, Signal::Terminate]
            .into_iter()
            .chain(hangup);
        let signals = Signals::new(signals).map_err(failed)?;
        if let Some(size) = self.size.or(self.memory)
            && self.exports.needs_whole_sectors()
            && !size.is_multiple_of(512)
        {
            return Err(Failure::Usage(format!(
                "--vhost-user and --ublk need a multiple of 512 bytes, not {size}"
            )));
        }
        let start = |address| Endpoint::start(&rmi::Handle::current(), address);
        let metrics = self
            .metrics
            .as_ref()
            .map(start)
            .transpose()
            .map_err(failed)?;
        let exports = self.exports.prepare().map_err(|error| match error {
            PrepareError::Usage(message) => Failure::Usage(message),
            error => failed(error),
        })?;
        let device = self.capped(self.open()?);
        let info = device.info();
        let servers = (exports.read_only(self.read_only)).start_if(device, check_spare_memory);
        let servers = servers.map_err(|error| with_memory_limit(failed(error)))?;
        let text = |path: &Path| path.display().to_string();
        let serving = Serving {
            uri: servers.nbd.as_ref().map(|server| server.uri("")),
            vhost_user: servers
                .vhost_user
                .as_ref()
                .map(|server| text(server.path())),
            ublk: servers.ublk.as_ref().map(|server| text(server.path())),
            metrics: metrics.as_ref().map(Endpoint::url),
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
        servers.shutdown(GRACE).map_err(failed)
    }

    fn capped(&self, device: Box<dyn BlockDevice>) -> Arc<dyn BlockDevice> {
        if self.max_iops.or(self.max_bandwidth).is_none() {
            return Arc::from(device);
        }
        let mut device = Throttled::new(device);
        if let Some(requests) = self.max_iops {
            device = device.with_requests(RateLimiter::new(requests));
        }
        if let Some(bytes) = self.max_bandwidth {
            device = device.with_bytes(RateLimiter::new(bytes));
        }
        Arc::new(device)
    }

    fn open(&self) -> Result<Box<dyn BlockDevice>, Failure> {
        let Some(path) = &self.file else {
            let memory = MemoryDevice::new(self.memory.unwrap_or(0), self.block_size.unwrap_or(1));
            return Ok(Box::new(memory?));
        };
        let mut options = FileDevice::options()
            .read_only(self.read_only)
            .raw(self.raw)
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
