//! `rmi doctor`. It only reads.

mod cpus;
mod devices;
mod host;
mod memory;

use std::fmt;
use std::path::PathBuf;

use clap::Args;
use host::Host;
use rmi_values::{self as values, Cores};
use serde::Serialize;

use crate::Failure;

#[derive(Args)]
#[command(after_help = "\
It changes nothing. The status is 1 if something would keep a runtime from starting, and otherwise 0.

Examples:
  rmi doctor
  rmi doctor --cores 2-15 --json")]
pub struct Options {
    /// The CPUs that the reactors would use [default: all that are allowed]
    #[arg(long, value_name = "LIST", value_parser = values::cores)]
    cores: Option<Cores>,
    /// Read proc and sys under this folder, as from a copy of another host's
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    root: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// It matters only for some uses.
    Note,
    /// It costs speed, or a feature that is built in.
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    found: String,
    fix: Option<String>,
}

fn ok(found: impl Into<String>) -> Finding {
    Finding {
        level: Level::Ok,
        found: found.into(),
        fix: None,
    }
}

impl Level {
    fn finding(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding {
            level: self,
            found: found.into(),
            fix: Some(fix.into()),
        }
    }

    fn warning_if(is_needed: bool) -> Self {
        if is_needed { Self::Warning } else { Self::Note }
    }
}

#[derive(Serialize)]
struct Check {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Report {
    checks: Vec<Check>,
}

type Examination = fn(&Host) -> Finding;

const CHECKS: &[(&str, Examination)] = &[
    ("allowed CPUs", cpus::allowed),
    ("isolated CPUs", cpus::isolated),
    ("interrupts", cpus::interrupts),
    ("frequency", cpus::frequency),
    ("NUMA", cpus::numa),
    ("huge pages", memory::huge_pages),
    ("locked memory", memory::locked),
    ("mappings", memory::mappings),
    ("io_uring", devices::io_uring),
    ("ublk", devices::ublk),
    ("NVMe binding", devices::binding),
    ("RDMA", devices::rdma),
    ("features", features),
];

fn features(_: &Host) -> Finding {
    match (cfg!(feature = "spdk"), cfg!(feature = "verbs")) {
        (true, true) => ok("spdk and verbs are built in"),
        (true, false) => Level::Note.finding(
            "spdk is built in, and verbs is not",
            "for RDMA adapters, build with --features spdk,verbs",
        ),
        (false, true) => Level::Note.finding(
            "verbs is built in, and spdk is not",
            "for bdevs and targets, install SPDK and build with --features spdk,verbs",
        ),
        (false, false) => Level::Note.finding(
            "neither spdk nor verbs is built in",
            "for SPDK or RDMA adapters, build with --features spdk,verbs",
        ),
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let host = Host::new(
        &options.root,
        options.cores.as_ref().map(|Cores(cores)| &cores[..]),
    )?;
    let checks = Vec::from_iter(CHECKS.iter().map(|&(check, examine)| Check {
        check,
        finding: examine(&host),
    }));
    let problems = checks
        .iter()
        .filter(|it| it.finding.level == Level::Problem)
        .count();
    let printed = crate::print(&Report { checks }, options.json);
    match problems {
        0 => printed,
        _ => Err(crate::failed(format!(
            "{problems} problem(s) would keep a runtime from starting"
        ))),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Check { check, finding }) in self.checks.iter().enumerate() {
            let level = match finding.level {
                Level::Ok => "ok",
                Level::Note => "note",
                Level::Warning => "warning",
                Level::Problem => "PROBLEM",
            };
            let gap = if index > 0 { "\n" } else { "" };
            write!(
                f,
                "{gap}{level:8} {check:14} {}",
                rmi_runtime::raw::hosting::printable(&finding.found)
            )?;
            if let Some(fix) = &finding.fix {
                write!(
                    f,
                    "\n{:24}fix: {}",
                    "",
                    rmi_runtime::raw::hosting::printable(fix)
                )?;
            }
        }
        Ok(())
    }
}
