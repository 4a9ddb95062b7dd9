//! `array target`: a node whose disk may be a bdev, and whose volumes are bdevs, which SPDK's targets export.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rmi::spdk::rpc::MethodResult;
use rmi::spdk::{self, Bdev, Registration, Spdk};
use rmi::sync::Mutex;
use rmi_array::{Array, Store};
use serde::{Deserialize, Serialize};

use crate::daemon::{Daemon, NodeOptions, stop_signals};
use crate::disk::Role;

/// This process's node, and how it was started.
static NODE: Mutex<Option<(Arc<Array>, Start)>> = Mutex::new(None);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    /// One of these two.
    disk: Option<std::path::PathBuf>,
    bdev: Option<String>,
    node: NodeOptions,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    name: String,
    volume: String,
    /// A saved configuration has it, and so starts the node with its first volume.
    start: Option<Start>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Format {
    bdev: String,
    role: Role,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Delete {
    name: String,
}

fn start(params: Start) -> Result<()> {
    let mut node = NODE.lock();
    ensure!(node.is_none(), "this process runs a node already");
    let store = match (&params.disk, &params.bdev) {
        (Some(path), None) => crate::disk::open(path, false)?,
        (None, Some(name)) => Store::open(Bdev::open(name)?)
            .with_context(|| format!("could not use the bdev {name:?}"))?,
        _ => anyhow::bail!("give either `disk` or `bdev`"),
    };
    let (mut daemon, signals) = (Daemon::start(store, &params.node)?, stop_signals()?);
    daemon.spawn("metrics", crate::metrics::keep_publishing)?;
    *node = Some((Arc::clone(&daemon.array), params));
    // It stops first, since SPDK's shutdown waits for its bdev to be closed.
    rmi::Builder::new().name("signals".into()).spawn(move || {
        drop((signals.wait(), signals));
        NODE.lock().take();
        drop(daemon);
    })?;
    Ok(())
}

fn create(params: Create) -> Result<String> {
    let is_running = NODE.lock().is_some();
    params
        .start
        .clone()
        .filter(|_| !is_running)
        .map(start)
        .transpose()?;
    let (array, start) = NODE
        .lock()
        .clone()
        .context("no node runs here; call array_start first")?;
    let saved = Create {
        start: Some(start),
        ..params
    };
    Registration::new(&saved.name)
        .saved_as("bdev_array_create", &saved)
        .register(array.open(&saved.volume)?)?;
    Ok(saved.name)
}

fn answer<T>(outcome: Result<T>) -> MethodResult<T> {
    Ok(outcome.map_err(|error| format!("{error:#}"))?)
}

pub fn main(arguments: Vec<String>) -> ExitCode {
    let format = |Format { bdev, role }| Ok(role.apply(&Bdev::open(&bdev)?)?.to_string());
    let builder = Spdk::builder()
        .rpc_method("array_format", move |params| answer(format(params)))
        .rpc_method("array_start", |params| answer(start(params)))
        .rpc_method("bdev_array_create", |params| answer(create(params)))
        .rpc_method("bdev_array_delete", |Delete { name }| {
            Ok(spdk::unregister(&name)?)
        });
    spdk::target::main_with(
        builder,
        ["array target".to_owned()].into_iter().chain(arguments),
    )
}
