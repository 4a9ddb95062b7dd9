//! `rmi bench power`.

#[cfg(feature = "spdk")]
mod client;
mod ramp;
#[cfg(feature = "spdk")]
mod target;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rmi_values::{self as values, Cores};
use serde::Serialize;

use crate::Failure;
use crate::cores::checked;

#[derive(Args)]
#[command(after_help = "\
It starts an NVMe/TCP target on loopback, reads 4 KiB blocks from it at each depth, and switches its
scheduler in between; measuring `static` again shows the noise. That part needs SPDK. Then it times how
soon idle poll groups that become busy reach their full throughput.

Examples:
  rmi bench power
  rmi bench power --beside spdk_tgt --rounds 9
  rmi bench power --cores 0-29 --client-cores 30-37 --connections 16 --json")]
pub struct Options {
    /// The target's CPUs [default: the first half of those allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// The initiator's CPUs [default: the others, or all if there are none]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    client_cores: Option<Cores>,
    /// Requests in flight on each connection
    #[arg(short = 'q', long, value_name = "N,...", value_delimiter = ',', default_value = "8,32,64,128", value_parser = clap::value_parser!(u16).range(1..=1024))]
    depths: Vec<u16>,
    /// Connections, each to a subsystem of its own [default: one for each of the target's CPUs]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256))]
    connections: Option<u16>,
    /// Measure this program too, which takes spdk_tgt's arguments
    #[arg(long, value_name = "PROGRAM")]
    beside: Option<PathBuf>,
    /// Run the targets in SPDK's interrupt mode
    #[arg(long)]
    interrupt_mode: bool,
    /// The scheduler's period
    #[arg(long, value_name = "MILLISECONDS", default_value = "50", value_parser = clap::value_parser!(u64).range(10..=60_000))]
    period: u64,
    /// How long each measurement lasts
    #[arg(short, long, value_name = "SECONDS", default_value = "0.5", value_parser = super::seconds)]
    time: Duration,
    /// How often each is repeated
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Serialize)]
pub struct Report {
    target_cores: Vec<usize>,
    client_cores: Vec<usize>,
    /// Empty without SPDK.
    targets: Vec<TargetReport>,
    ramp: ramp::Report,
}

#[derive(Serialize)]
struct TargetReport {
    program: String,
    idle_cpu_percent: Pair,
    /// Of a read that follows a pause.
    lone_read_us: Pair,
    depths: Vec<DepthReport>,
}

#[derive(Serialize)]
struct DepthReport {
    depth: u16,
    cpu_percent: Pair,
    iops: Pair,
    dynamic_over_static: Spread,
    /// A second measurement of `static` over the first, which shows the noise.
    static_over_static: Spread,
}

#[derive(Serialize)]
struct Pair {
    r#static: f64,
    dynamic: f64,
}

/// Over the rounds.
#[derive(Serialize)]
struct Spread {
    median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    /// There is at least one figure.
    fn of(figures: impl IntoIterator<Item = f64>) -> Self {
        let mut all = Vec::from_iter(figures);
        all.sort_by(f64::total_cmp);
        Self {
            median: f64::midpoint(all[(all.len() - 1) / 2], all[all.len() / 2]),
            least: all[0],
            most: all[all.len() - 1],
        }
    }
}

impl Options {
    fn period(&self) -> Duration {
        Duration::from_millis(self.period)
    }
}

pub fn run(options: &Options) -> Result<Report, Failure> {
    let allowed = checked(None)?;
    let target_cores = match &options.cores {
        Some(cores) => checked(Some(cores))?,
        None => allowed[..allowed.len().div_ceil(2)].to_vec(),
    };
    let others = Vec::from_iter(
        allowed
            .iter()
            .copied()
            .filter(|it| !target_cores.contains(it)),
    );
    let client_cores = match &options.client_cores {
        Some(cores) => checked(Some(cores))?,
        None if others.is_empty() => allowed.clone(),
        None => others,
    };
    #[cfg(feature = "spdk")]
    let targets = client::measure(options, &target_cores, &client_cores)?;
    #[cfg(not(feature = "spdk"))]
    let targets = {
        eprintln!("note: the NVMe/TCP part does not run, since this rmi was built without SPDK");
        Vec::new()
    };
    let ramp = ramp::measure(
        if options.cores.is_some() {
            &target_cores
        } else {
            &allowed
        },
        options,
    )?;
    Ok(Report {
        target_cores,
        client_cores,
        targets,
        ramp,
    })
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.2} ({:.2} to {:.2})",
            self.median, self.least, self.most
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for target in &self.targets {
            let (idle, lone) = (&target.idle_cpu_percent, &target.lone_read_us);
            writeln!(
                f,
                "{} on CPUs {:?}, read from {:?}",
                target.program, self.target_cores, self.client_cores
            )?;
            writeln!(
                f,
                "              CPU, %             IOPS          IOPS over static's"
            )?;
            writeln!(
                f,
                "  depth   static dynamic    static   dynamic   dynamic               static again"
            )?;
            writeln!(f, "   idle {:8.1}{:8.1}", idle.r#static, idle.dynamic)?;
            for it in &target.depths {
                let (cpu, iops) = (&it.cpu_percent, &it.iops);
                write!(f, "{:7} {:8.1}{:8.1}", it.depth, cpu.r#static, cpu.dynamic)?;
                write!(f, "{:10.0}{:10.0}", iops.r#static, iops.dynamic)?;
                writeln!(
                    f,
                    "   {}   {}",
                    it.dynamic_over_static, it.static_over_static
                )?;
            }
            writeln!(
                f,
                "  a read after a pause: {:.0} µs under static, {:.0} µs under dynamic\n",
                lone.r#static, lone.dynamic
            )?;
        }
        self.ramp.fmt(f)
    }
}
