//! The command `array`.
#![forbid(unsafe_code)]

mod client;
mod daemon;
mod demo;
mod disk;
mod etcd;
mod exports;
mod metrics;
mod network;
#[cfg(feature = "spdk")]
mod target;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use rmi_values::Cores;

/// Deduplicated, compressed and erasure-coded volumes on three or more nodes
#[derive(Parser)]
#[command(
    name = "array",
    version,
    after_help = "\
Examples:
  array demo                 three nodes on loopback, with a volume

  array format disk.img --pool tank --number 0 --of 3 --size 100G
  array serve disk.img --nodes 10.0.0.1:7000,10.0.0.2:7000,10.0.0.3:7000 --key-file key

  export ARRAY_NODE=10.0.0.1:7000 ARRAY_KEY_FILE=key
  array create home --size 1T
  array export home --nbd unix:home.nbd
  array snapshot home home@monday
  array status"
)]
enum Command {
    /// Run a pool of three nodes on loopback, with a volume, and say how to use it
    Demo(demo::Options),
    /// Make a file or a raw device the blank disk of one node
    Format(disk::Format),
    /// Run one node
    Serve {
        #[command(flatten)]
        options: Box<daemon::Options>,
        /// CPUs to run on, such as 0-1 or 0x3 [default: all allowed]
        #[arg(long, value_name = "LIST", value_parser = rmi_values::cores)]
        cores: Option<Cores>,
        /// For the demo: stop when the process that has started this one ends
        #[arg(long, hide = true)]
        with_parent: bool,
    },
    /// Run one node with SPDK's targets, for NVMe-oF and iSCSI (needs the feature `spdk`)
    #[command(disable_help_flag = true)]
    Target {
        /// Those of `rmi target`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    #[command(flatten)]
    Client(client::Command),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo(options) => options.run(),
        Command::Format(options) => options.run(),
        Command::Serve {
            options,
            cores,
            with_parent,
        } => serve(&options, cores, with_parent),
        #[cfg(feature = "spdk")]
        Command::Target { arguments } => return target::main(arguments),
        #[cfg(not(feature = "spdk"))]
        Command::Target { .. } => Err(anyhow::anyhow!("build with `--features spdk` for this")),
        Command::Client(command) => command.run(),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn serve(options: &daemon::Options, cores: Option<Cores>, with_parent: bool) -> Result<()> {
    if with_parent {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    }
    let log = tracing_subscriber::fmt()
        .with_target(false)
        .log_internal_errors(false);
    log.with_writer(std::io::stderr).init();
    let runtime = cores
        .into_iter()
        .fold(rmi::Runtime::builder(), |it, Cores(cores)| it.cores(cores))
        .build()?;
    let _control = rmi::debug::ControlSocket::open(runtime.handle())
        .inspect_err(|error| tracing::warn!("`rmi dump` and `rmi top` will not work: {error}"));
    runtime.block_on(|| options.serve())?;
    Ok(runtime.shutdown(Duration::from_secs(10))?)
}

/// Prints a line. A reader that has left is no error.
fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stdout(), "{text}");
}

fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = rustix::thread::sched_getaffinity(None)?;
    Ok((0..rustix::thread::CpuSet::MAX_CPU)
        .filter(|&it| allowed.is_set(it))
        .collect())
}
