//! The `rmi` command.

mod bench;
mod campaign;
mod cores;
mod doctor;
mod failure;
mod inspect;
mod serve;
#[cfg_attr(not(feature = "spdk"), path = "no_spdk.rs")]
mod spdk;
mod ublk;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use failure::{Failure, failed};

/// Green threads for storage services: blocking code at callback speed
#[derive(Parser)]
#[command(name = "rmi", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  rmi serve --memory 64M --nbd unix:/tmp/disk.sock
  rmi target --config target.json
  rmi top
  rmi bench prime
  rmi bench rtt --cores 0-1 --json";

const IDENTIFY_EXAMPLES: &str = "\
Examples:
  rmi identify 0000:01:00.0
  rmi identify 'trtype:TCP traddr:127.0.0.1 trsvcid:4420' --json";

const BENCH_EXAMPLES: &str = "\
Examples:
  rmi bench io --memory 1G
  rmi bench power
  rmi bench prime
  rmi bench rdma --transport tcp
  rmi bench rtt --cores 0-1 --json";

#[derive(Subcommand)]
enum Command {
    /// Serve a disk to VMs, the kernel or NBD clients
    #[command(after_help = serve::EXAMPLES)]
    Serve(serve::Serve),
    /// List or remove the ublk disks whose servers have died
    #[command(subcommand, after_help = ublk::EXAMPLES)]
    Ublk(ublk::Command),
    /// Run SPDK's targets and bdevs on rmi's reactors, as spdk_tgt does
    #[command(disable_help_flag = true)]
    Target {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Describe NVMe controllers, through SPDK's driver
    #[command(after_help = IDENTIFY_EXAMPLES)]
    Identify {
        /// A PCI address or a transport id [default: every controller that is bound to DPDK]
        address: Option<String>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List a running process's threads, with their backtraces
    Dump(inspect::DumpOptions),
    /// Watch a running process's reactors, poll groups and I/O
    Top(inspect::top::Options),
    /// Check this host's settings, and print the fix for each finding
    Doctor(doctor::Options),
    /// Run many seeds of a simulated test, on all cores
    #[command(after_help = campaign::EXAMPLES)]
    Campaign(campaign::Options),
    /// Run a benchmark
    #[command(subcommand, after_help = BENCH_EXAMPLES)]
    Bench(bench::Benchmark),
}

fn log_to_stderr() {
    let log = tracing_subscriber::fmt()
        .with_target(false)
        .with_writer(io::stderr);
    log.log_internal_errors(false).init();
}

/// Prints a result as one line of JSON, or for a person.
fn print(result: &(impl serde::Serialize + std::fmt::Display), json: bool) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    if json {
        serde_json::to_writer(&mut stdout, result).map_err(io::Error::from)?;
        Ok(writeln!(stdout)?)
    } else {
        Ok(writeln!(stdout, "{result}")?)
    }
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Serve(serve) => serve.run(),
        Command::Ublk(command) => command.run(),
        Command::Target { arguments } => match spdk::target(arguments) {
            Ok(status) => return status,
            Err(failure) => Err(failure),
        },
        Command::Identify { address, json } => spdk::identify(address.as_deref(), json),
        Command::Dump(options) => inspect::dump(&options),
        Command::Top(options) => inspect::top::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Campaign(options) => options.run(),
        Command::Bench(benchmark) => benchmark.run(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            ExitCode::SUCCESS
        }
        Err(failure) => {
            eprintln!("error: {failure}");
            ExitCode::from(if let Failure::Usage(_) = failure {
                2
            } else {
                1
            })
        }
    }
}
