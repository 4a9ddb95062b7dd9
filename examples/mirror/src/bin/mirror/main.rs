//! The command `mirror`.

#![forbid(unsafe_code)]

mod control;
mod export;
mod image;
mod node;
mod orders;
#[cfg(feature = "spdk")]
mod target;

use std::io::Write;
use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use crate::orders::{Answer, Order};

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
  mirror status a.img
  mirror verify a.img"
)]
enum Command {
    /// Make one copy of a volume, in a new file or on a blank disk
    Create(image::Create),
    /// Run one node, and export the volume over NBD, vhost-user-blk or ublk
    Serve {
        #[command(flatten)]
        node: Box<node::Options>,
        #[command(flatten)]
        export: export::Options,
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
    Status(control::NodePaths),
    /// Compare the copies while they are in use, and repair bad blocks
    Verify(control::NodePaths),
    /// Make this running node the owner
    Promote {
        #[command(flatten)]
        place: control::NodePaths,
        /// Even if it cannot prove that it is current; writes that only the other copy has are lost
        #[arg(long)]
        force: bool,
    },
    /// Give up the changes of this running node, whose copy has diverged
    Discard(control::NodePaths),
}

fn cpus(text: &str) -> Result<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let [first, last] = [first.parse::<u16>()?, last.parse()?].map(usize::from);
    ensure!(first <= last, "a range goes upward");
    Ok(first..=last)
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Create(options) => options.run(),
        Command::Serve {
            node,
            export,
            cores,
        } => serve(&node, &export, cores.into_iter().flatten().collect()),
        #[cfg(feature = "spdk")]
        Command::Target { arguments } => return target::main(arguments),
        #[cfg(not(feature = "spdk"))]
        Command::Target { .. } => Err(anyhow::anyhow!("build with `--features spdk` for this")),
        Command::Status(place) => status(&place),
        Command::Verify(place) => command(&place, Order::Verify),
        Command::Promote { place, force } => command(&place, Order::Promote { force }),
        Command::Discard(place) => command(&place, Order::Discard),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn serve(node: &node::Options, export: &export::Options, cores: Vec<usize>) -> Result<()> {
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
    runtime.block_on(|| export.serve(node))?;
    Ok(runtime.shutdown(Duration::from_secs(10))?)
}

fn status(place: &control::NodePaths) -> Result<()> {
    let text = match place.send(Order::Status, |_, _| ())? {
        Some(answer) => answer.text,
        None => image::inspect(&place.disk)?.status().to_string(),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn command(place: &control::NodePaths, order: Order) -> Result<()> {
    let style = ProgressStyle::with_template("{wide_bar} {binary_bytes} of {binary_total_bytes}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let answer = place.send(order, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    });
    bar.finish_and_clear();
    let Some(Answer { text, problem }) = answer? else {
        bail!(
            "no node answers at {}; start it first",
            place.socket().display()
        );
    };
    std::io::stdout().write_all(text.as_bytes())?;
    problem.map_or(Ok(()), |problem| bail!(problem))
}
