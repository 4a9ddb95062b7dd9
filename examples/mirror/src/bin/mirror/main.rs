//! The command `mirror`.

#![forbid(unsafe_code)]

mod control;
mod node;
#[cfg(feature = "spdk")]
mod target;

use std::io::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rmi::block::{BlockDevice, FileDevice};
use rmi::nbd::{Address, Listener, Server};
use rmi::signal::{Signal, Signals};
use rmi_mirror::{DATA_START, Replica, Shape};

use crate::control::Order;

/// A volume with a copy on each of two nodes
#[derive(Parser)]
#[command(
    name = "mirror",
    after_help = "\
Example, on one machine:
  mirror create a.img --name vol --size 1G --owner
  mirror create b.img --name vol --size 1G
  mirror serve a.img --listen 127.0.0.1:7001 --peer 127.0.0.1:7002 --nbd unix:a.nbd &
  mirror serve b.img --listen 127.0.0.1:7002 --peer 127.0.0.1:7001 --nbd unix:b.nbd &
  mirror status a.img"
)]
enum Command {
    /// Make one copy of a volume, in a new file or on a blank disk
    Create(Create),
    /// Run one node, and export the volume over NBD
    Serve {
        #[command(flatten)]
        node: node::Options,
        /// Listen for clients on unix:PATH, HOST:PORT, or a PORT of 127.0.0.1
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:10809")]
        nbd: Address,
        /// CPUs to run on, such as 0,1 or 2-7 [default: all allowed]
        #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = cpus)]
        cores: Vec<RangeInclusive<usize>>,
    },
    /// Run SPDK's targets, with the method bdev_mirror_create (needs the feature `spdk`)
    #[command(disable_help_flag = true)]
    Target {
        /// Those of `rmi target`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Show how a copy stands, whether or not its node runs
    Status(control::Place),
    /// Make this running node the owner
    Promote {
        #[command(flatten)]
        place: control::Place,
        /// Even if it lacks changes, which are then given up
        #[arg(long)]
        force: bool,
    },
    /// Give up the changes of this running node, whose copy has diverged
    Discard(control::Place),
}

#[derive(clap::Args)]
struct Create {
    /// The file or raw device, which also holds 1 MiB of metadata
    disk: PathBuf,
    /// The volume's name, the same for both copies
    #[arg(long)]
    name: String,
    /// The volume's size, the same for both copies
    #[arg(long, value_parser = size)]
    size: u64,
    /// Give this to exactly one of the two
    #[arg(long)]
    owner: bool,
    /// 512 or 4096
    #[arg(long, value_name = "BYTES", default_value = "512")]
    block_size: u32,
    /// The unit of a catch-up [default: 1M, or more above 30G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    region_size: Option<u64>,
}

fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

fn cpus(text: &str) -> Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let [first, last] = [first.parse::<u16>()?, last.parse()?].map(usize::from);
    ensure!(first <= last, "a range goes upward");
    Ok(first..=last)
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Create(options) => create(&options),
        Command::Serve { node, nbd, cores } => {
            serve(&node, &nbd, cores.into_iter().flatten().collect())
        }
        #[cfg(feature = "spdk")]
        Command::Target { arguments } => return target::main(arguments),
        #[cfg(not(feature = "spdk"))]
        Command::Target { .. } => Err(anyhow::anyhow!("build with `--features spdk` for this")),
        Command::Status(place) => status(&place),
        Command::Promote { place, force } => command(&place, Order::Promote { force }),
        Command::Discard(place) => command(&place, Order::Discard),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn create(options: &Create) -> Result<()> {
    let Create {
        disk, name, size, ..
    } = options;
    let shape = Shape::new(name, *size, options.block_size, options.region_size)?;
    let device = match disk.exists() {
        true => FileDevice::options().open(disk)?,
        false => FileDevice::options()
            .create_if_missing(DATA_START + size)
            .open(disk)?,
    };
    let replica = Replica::create(device, shape, options.owner);
    let replica = replica.with_context(|| format!("could not use {}", disk.display()))?;
    println!("{} holds {}", disk.display(), replica.status().shape);
    Ok(())
}

fn open(path: &Path, disk: impl BlockDevice) -> Result<Replica> {
    Replica::open(disk).with_context(|| format!("could not open {}", path.display()))
}

fn serve(node: &node::Options, nbd: &Address, cores: Vec<usize>) -> Result<()> {
    tracing_subscriber::fmt()
        .with_target(false)
        .with_writer(std::io::stderr)
        .init();
    let runtime = match cores.is_empty() {
        true => rmi::Runtime::new()?,
        false => rmi::Runtime::builder().cores(cores).build()?,
    };
    let _control = rmi::debug::ControlSocket::open(runtime.handle())
        .inspect_err(|error| tracing::warn!("`rmi dump` and `rmi top` will not work: {error}"));
    runtime.block_on(|| {
        let signals = Signals::new([Signal::Interrupt, Signal::Terminate])?;
        let listener = Listener::bind_addr(nbd)?;
        let server = Server::builder()
            .export("", node.start()?)
            .start(listener)?;
        println!("{}", server.uri(""));
        signals.wait()?;
        drop(signals);
        anyhow::Ok(server.shutdown(Duration::from_secs(10))?)
    })?;
    Ok(runtime.shutdown(Duration::from_secs(10))?)
}

fn status(place: &control::Place) -> Result<()> {
    let text = match place.send(Order::Status)? {
        Some(text) => text,
        None => {
            let disk = FileDevice::options().read_only(true).open(&place.disk)?;
            open(&place.disk, disk)?.status().to_string()
        }
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn command(place: &control::Place, order: Order) -> Result<()> {
    let Some(text) = place.send(order)? else {
        bail!(
            "no node answers at {}; start it first",
            place.socket().display()
        );
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
