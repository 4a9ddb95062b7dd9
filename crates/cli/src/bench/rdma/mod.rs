//! `rmi bench rdma`.

mod client;
mod server;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use client::{Links, Work};
use rmi::Runtime;
use rmi::rdma::{self, Node, Port, Transport};
use rmi::signal::{Signal, Signals};
use rmi_values::{self as values, Cores};

use crate::{Failure, failed};

#[derive(Args)]
#[command(after_help = "\
Examples:
  rmi bench rdma                                                  both ends, on this machine
  rmi bench rdma --listen 10.0.0.1:7471 --key-file cluster.key    on one node
  rmi bench rdma --connect 10.0.0.1:7471 --key-file cluster.key   on the other
  rmi bench rdma --transport verbs --work read-8k --pairs 1,64 --json")]
pub struct Options {
    /// Be the passive end, until SIGINT or SIGTERM
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["connect", "pairs", "work", "links", "time", "json"])]
    listen: Option<String>,
    /// Measure against the passive end at this address
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
    /// auto, verbs or tcp
    #[arg(long, default_value = "auto")]
    transport: Transport,
    /// Use port 1 of this RDMA device [default: the one that has the local address]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// A file with the cluster's key; a byte-order mark and white space around it are ignored
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
    /// Without a key, accept or dial other machines and other users
    #[arg(long, conflicts_with = "key_file")]
    allow_unauthenticated: bool,
    /// The numbers of thread pairs to try, each up to 64
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1,4,16,64", value_parser = clap::value_parser!(u8).range(1..=64))]
    pairs: Vec<u8>,
    /// What to measure [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    work: Vec<Work>,
    /// The designs to compare
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "dedicated,shared"
    )]
    links: Vec<Links>,
    /// How long to run for each figure
    #[arg(short, long, value_name = "SECONDS", default_value = "0.3", value_parser = super::seconds)]
    time: Duration,
    /// The CPUs to use, as 0x3, 0-1, 0,1 or [0,1]; two local ends get half each [default: all that are allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Options {
    fn node(&self) -> Result<rdma::NodeBuilder, Failure> {
        let mut node = Node::builder()
            .transport(self.transport)
            .allow_unauthenticated(self.allow_unauthenticated);
        if let Some(path) = &self.key_file {
            let unreadable =
                |error| Failure::Usage(format!("could not read {}: {error}", path.display()));
            let key = std::fs::read(path).map_err(unreadable)?;
            node = node.key(
                key.strip_prefix(b"\xEF\xBB\xBF")
                    .unwrap_or(&key)
                    .trim_ascii(),
            );
        }
        Ok(self
            .device
            .iter()
            .map(Port::new)
            .fold(node, rdma::NodeBuilder::port))
    }
}

fn polling_on(cores: &[usize]) -> Result<Runtime, Failure> {
    Ok(Runtime::builder()
        .cores(cores.iter().copied())
        .always_poll(true)
        .build()?)
}

pub fn run(options: &Options) -> Result<(), Failure> {
    crate::log_to_stderr();
    let cores = crate::cores::checked(options.cores.as_ref())?;
    let measure = |cores: &[usize], address: &str| {
        let runtime = polling_on(cores)?;
        let node = options.node()?.build(runtime.handle())?;
        crate::print(
            &runtime.block_on(|| client::measure(&node, address, options))?,
            options.json,
        )
    };
    let listen = |cores: &[usize], address: &str| {
        let runtime = polling_on(cores)?;
        let node = server::start(options.node()?.listen(address).build(runtime.handle())?)?;
        Ok::<_, Failure>((node, runtime))
    };
    match (&options.listen, &options.connect) {
        (_, Some(address)) => measure(&cores, address),
        (Some(address), _) => {
            let signals = Signals::new([Signal::Interrupt, Signal::Terminate]).map_err(failed)?;
            let server = listen(&cores, address)?;
            writeln!(
                io::stdout(),
                "listening on {}",
                server.0.node.local_addrs()[0]
            )?;
            signals.wait().map(drop).map_err(failed)
        }
        (None, None) => {
            let (near, far) = (&cores[..cores.len().div_ceil(2)], &cores[cores.len() / 2..]);
            let server = listen(far, "127.0.0.1:0")?;
            measure(near, &server.0.node.local_addrs()[0].to_string())
        }
    }
}
