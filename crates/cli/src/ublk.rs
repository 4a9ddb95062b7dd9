//! `rmi ublk`.

use std::fmt;
use std::path::PathBuf;

use clap::Subcommand;
use serde::Serialize;

use crate::{Failure, failed, print};

pub const EXAMPLES: &str = "\
When `rmi serve --ublk` dies, its disk's users wait. Run the same command again to go on, or remove
the disk to make their requests fail.

Examples:
  rmi ublk list
  rmi ublk remove /dev/ublkb0";

#[derive(Subcommand)]
pub enum Command {
    /// List the disks that wait for a server
    List {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Remove one of those disks
    Remove {
        /// As /dev/ublkbN
        disk: PathBuf,
    },
}

#[derive(Serialize)]
struct Listing {
    abandoned: Vec<PathBuf>,
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = Vec::from_iter(self.abandoned.iter().map(|path| path.to_string_lossy()));
        match lines.is_empty() {
            true => f.write_str("no disk waits for a server"),
            false => f.write_str(&lines.join("\n")),
        }
    }
}

impl Command {
    pub fn run(self) -> Result<(), Failure> {
        match self {
            Self::List { json } => print(
                &Listing {
                    abandoned: rmi::ublk::abandoned().map_err(failed)?,
                },
                json,
            ),
            Self::Remove { disk } => rmi::ublk::remove(disk).map_err(failed),
        }
    }
}
