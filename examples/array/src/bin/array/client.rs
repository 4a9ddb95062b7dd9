//! The commands that talk to a running node.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{BinaryBytes, ProgressBar, ProgressStyle};
use rmi::rdma::Node;
use rmi_array::{Health, Loss, Order, Outcome, Remote, VolumeInfo};
use serde::Serialize;
use serde_json::json;

use crate::daemon::{LOCAL, Local};
use crate::exports::Export;

#[derive(clap::Args)]
pub struct Connection {
    /// Any running node of the pool
    #[arg(long, value_name = "HOST:PORT", env = "ARRAY_NODE", default_value = crate::demo::FIRST_NODE)]
    node: String,
    #[command(flatten)]
    network: crate::network::Options,
    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the pool's health, space and savings. The status is 1 if it is offline or damaged
    Status(Connection),
    /// List the volumes and snapshots
    List(Connection),
    /// Make an empty volume, which takes no space until it is written
    Create {
        name: String,
        /// A multiple of 4K, such as 100G
        #[arg(long, value_parser = rmi_values::size::<u64>)]
        size: u64,
        #[command(flatten)]
        to: Connection,
    },
    /// Make a volume larger. Clients see that when they next connect
    Grow {
        name: String,
        /// The new size
        #[arg(long, value_parser = rmi_values::size::<u64>)]
        size: u64,
        #[command(flatten)]
        to: Connection,
    },
    /// Make a read-only copy of a volume, at once
    Snapshot {
        source: String,
        name: String,
        #[command(flatten)]
        to: Connection,
    },
    /// Make a writable copy of a volume or a snapshot, at once
    Clone {
        source: String,
        name: String,
        #[command(flatten)]
        to: Connection,
    },
    /// Delete a volume or a snapshot that no node exports. Its snapshots and clones stay
    Delete {
        name: String,
        #[command(flatten)]
        to: Connection,
    },
    /// Have the node export a volume, until it stops. Paths are on the node's machine
    #[command(override_usage = "array export [OPTIONS] <VOLUME>")]
    Export {
        #[command(flatten)]
        export: Export,
        #[command(flatten)]
        to: Connection,
    },
    /// Have the node stop exporting a volume
    Unexport {
        name: String,
        #[command(flatten)]
        to: Connection,
    },
    /// Make the node the owner. That is safe whatever the present owner is doing
    Promote(Connection),
    /// Read every shard and repair the bad ones, and then check the metadata. The status is 1 if anything is lost
    Scrub(Connection),
}

impl Command {
    pub fn run(self) -> Result<()> {
        // Each reactor would make a link of its own.
        let runtime = rmi::Runtime::builder()
            .cores(crate::allowed_cpus()?.into_iter().take(1))
            .build()?;
        runtime.block_on(|| match self {
            Self::Status(to) => to.open()?.status(),
            Self::List(to) => to.open()?.order(&Order::List),
            Self::Create { name, size, to } => to.open()?.order(&Order::Create(name, size)),
            Self::Grow { name, size, to } => to.open()?.order(&Order::Grow(name, size)),
            Self::Snapshot { source, name, to } => to.open()?.order(&Order::Snapshot(source, name)),
            Self::Clone { source, name, to } => to.open()?.order(&Order::Clone(source, name)),
            Self::Delete { name, to } => to.open()?.order(&Order::Delete(name)),
            Self::Export { export, to } => to.open()?.local(&Local::Export(export.to_arguments()?)),
            Self::Unexport { name, to } => to.open()?.local(&Local::Unexport(name)),
            Self::Promote(to) => to.open()?.local(&Local::Promote),
            Self::Scrub(to) => to.open()?.scrub(),
        })
    }
}

struct Client {
    remote: Remote,
    json: bool,
    _node: Node,
}

impl Connection {
    fn open(&self) -> Result<Client> {
        let node = self.network.build(Node::builder())?;
        let peer = node.connect(&self.node).with_context(|| {
            format!("no node answers at {} (`--node` names another)", self.node)
        })?;
        Ok(Client {
            remote: Remote(peer),
            json: self.json,
            _node: node,
        })
    }
}

fn table(volumes: &[VolumeInfo]) -> String {
    let width = volumes.iter().map(|it| it.name.len()).fold(4, usize::max);
    let line = |name: &str, kind: &str, size: &str, used: &str| {
        format!("{name:width$}  {kind:8}  {size:>11}  {used:>11}")
    };
    let row = |it: &VolumeInfo| {
        let [size, used] = [it.size, it.used].map(|bytes| BinaryBytes(bytes).to_string());
        line(
            &it.name,
            if it.is_snapshot { "snapshot" } else { "volume" },
            &size,
            &used,
        )
    };
    Vec::from_iter(
        [line("NAME", "KIND", "SIZE", "WRITTEN")]
            .into_iter()
            .chain(volumes.iter().map(row)),
    )
    .join("\n")
}

impl Client {
    fn print(&self, value: &impl Serialize, text: &str) -> Result<()> {
        let text = match self.json {
            true => serde_json::to_string(value)?,
            false => text.to_owned(),
        };
        match text
            .lines()
            .try_for_each(|line| writeln!(std::io::stdout(), "{line}"))
        {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            printed => printed.context("could not print the result"),
        }
    }

    fn status(&self) -> Result<()> {
        let status = self.remote.status()?;
        self.print(&status, &status.to_string())?;
        ensure!(
            ![Health::Offline, Health::Damaged].contains(&status.health),
            "the pool is {}",
            status.health
        );
        Ok(())
    }

    fn order(&self, order: &Order) -> Result<()> {
        match self.remote.order(order)? {
            Outcome::Volume(volume) => self.print(&volume, &table(std::slice::from_ref(&volume))),
            Outcome::Volumes(volumes) => self.print(&volumes, &table(&volumes)),
            Outcome::Done | Outcome::Audit(_) => self.print(&json!({}), ""),
        }
    }

    fn local(&self, order: &Local) -> Result<()> {
        let lines = LOCAL
            .call(&self.remote.0, order)
            .map_err(|error| anyhow!("{error}"))?;
        let value = if let Local::Export(_) = order {
            json!({ "places": lines })
        } else {
            json!({})
        };
        self.print(&value, &lines.join("\n"))
    }

    fn scrub(&self) -> Result<()> {
        self.remote.order(&Order::Scrub)?;
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
            "{wide_bar} {pos} of {len} segments",
        )?);
        let status = loop {
            let status = self.remote.status()?;
            let progress = status
                .scrub
                .context("the scrub has ended early, since the owner has changed; run it again")?;
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            if progress.done == progress.total {
                break status;
            }
            rmi::sleep(Duration::from_millis(200));
        };
        bar.finish_and_clear();
        let Outcome::Audit(audit) = self.remote.order(&Order::Check)? else {
            anyhow::bail!("the node has not checked the metadata");
        };
        let report = json!({ "status": status, "metadata": audit });
        let lost = |it: &Loss| {
            format!(
                "\nlost:     {} of {}, the first at byte {}",
                BinaryBytes(it.bytes),
                it.volume,
                it.offset
            )
        };
        let losses = String::from_iter(audit.losses.iter().map(lost));
        self.print(
            &report,
            &format!("{status}checked:  {} blocks{losses}", audit.blocks),
        )?;
        ensure!(
            audit.problems.is_empty(),
            "the metadata is wrong: {}",
            audit.problems.join("; ")
        );
        ensure!(
            status.health != Health::Damaged,
            "some data cannot be recovered"
        );
        Ok(())
    }
}
