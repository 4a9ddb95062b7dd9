//! A running node, with its exports, its election and its metrics.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rmi::metrics::Endpoint;
use rmi::rdma::{Node, Service};
use rmi::signal::{Signal, Signals};
use rmi::{Builder, CancelToken, JoinHandle};
use rmi_array::{Array, Settings, Store};
use serde::{Deserialize, Serialize};

use crate::etcd::Election;
use crate::exports::{Export, Exports};

/// An order for one node, and not for the pool.
#[derive(Serialize, Deserialize)]
pub enum Local {
    /// The arguments of an [`Export`].
    Export(Vec<String>),
    Unexport(String),
    Promote,
}

/// The reply has the lines to print.
pub const LOCAL: Service<Local, Vec<String>, String> = Service::new(100, "local order");

/// How to run a node, on any disk.
#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[group(id = "node")]
pub struct NodeOptions {
    /// Where every node of the pool listens, in the order of their numbers. Give all nodes the same list
    #[arg(
        long,
        value_name = "HOST:PORT,...",
        value_delimiter = ',',
        required = true
    )]
    nodes: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    network: crate::network::Options,
    /// Fail over automatically, with a lease in this etcd, such as http://10.0.0.1:2379; may be a list
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    #[serde(default)]
    etcd: Vec<String>,
    /// A node is lost after this much silence [default: 5]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// A request fails when it has waited this long for an owner [default: 30]
    #[arg(long, value_name = "SECONDS")]
    patience: Option<f64>,
    /// What the owner may use for metadata [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = rmi_values::size::<usize>)]
    memory: Option<usize>,
    /// The most that a rebuild or a scrub reads from each node in a second [default: 50M]
    #[arg(long, value_name = "SIZE", value_parser = rmi_values::size::<u64>)]
    repair_rate: Option<u64>,
}

#[derive(clap::Args)]
#[group(id = "daemon")]
pub struct Options {
    /// The file or raw device that `array format` has labelled
    disk: PathBuf,
    #[command(flatten)]
    node: NodeOptions,
    /// Bypass the page cache
    #[arg(long)]
    direct: bool,
    /// Export a volume once the pool is up, as in --export 'home --nbd unix:home.nbd'; may be repeated
    #[arg(long, value_name = "'VOLUME OPTIONS'", value_parser = Export::from_line, allow_hyphen_values = true)]
    export: Vec<Export>,
    /// Serve figures for Prometheus on HOST:PORT, or a PORT of 127.0.0.1, to anyone who can connect
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
}

fn seconds(name: &str, value: Option<f64>, default: Duration) -> Result<Duration> {
    ensure!(
        value.is_none_or(|it| (0.5..=3600.0).contains(&it)),
        "the {name} must be from 0.5 to 3600 seconds"
    );
    Ok(value.map_or(default, Duration::from_secs_f64))
}

impl NodeOptions {
    fn settings(&self) -> Result<Settings> {
        let usual = Settings::new(self.nodes.iter().map(|it| it.trim()));
        let memory = self.memory.unwrap_or(usual.memory);
        ensure!(memory >= 1 << 20, "the memory must be at least 1M");
        let repair_rate = self
            .repair_rate
            .map_or(Some(usual.repair_rate), NonZeroU64::new);
        Ok(Settings {
            timeout: seconds("timeout", self.timeout, usual.timeout)?,
            patience: seconds("patience", self.patience, usual.patience)?,
            repair_rate: repair_rate.context("the repair rate must be more than 0")?,
            memory,
            ..usual
        })
    }
}

/// Dropping it stops the node, and so parks.
pub struct Daemon {
    pub array: Arc<Array>,
    exports: Arc<Exports>,
    stop: CancelToken,
    threads: Vec<JoinHandle<()>>,
}

impl Daemon {
    pub fn start(store: Store, options: &NodeOptions) -> Result<Self> {
        let (settings, shape, number) = (options.settings()?, store.shape().clone(), store.node());
        let given = settings.nodes.len();
        ensure!(
            given == shape.nodes(),
            "the disk is for {shape}, but `--nodes` has {given} addresses"
        );
        let election = (!options.etcd.is_empty())
            .then(|| Election::new(&options.etcd, &settings, shape.name(), number));
        let election = election.transpose()?.map(Arc::new);
        let node = Node::builder()
            .listen(&settings.nodes[number])
            .peer_timeout(settings.timeout);
        let node = options
            .network
            .build(node)
            .with_context(|| format!("this disk is that of node {number}"))?;
        let array = Arc::new(Array::start(store, node, settings)?);

        let mut daemon = Self {
            array,
            exports: Arc::default(),
            stop: CancelToken::new(),
            threads: Vec::new(),
        };
        let (array, exports, voter) = (
            Arc::downgrade(&daemon.array),
            Arc::clone(&daemon.exports),
            election.clone(),
        );
        daemon.array.node().provide(LOCAL, move |order, _| {
            let array = array.upgrade().ok_or("the node is stopping")?;
            CancelToken::new()
                .run(|| carry_out(order, &array, &exports, voter.as_deref()))
                .map_err(|error| format!("{error:#}"))
        })?;
        if let Some(election) = election {
            daemon.spawn("election", move |array| election.run(array))?;
        }
        Ok(daemon)
    }

    /// Starts a thread that is cancelled and joined when the node stops.
    pub fn spawn(&mut self, name: &str, work: impl FnOnce(&Array) + Send + 'static) -> Result<()> {
        let (thread, array) = (
            Builder::new().name(name.into()).cancel_token(&self.stop),
            Arc::clone(&self.array),
        );
        self.threads.push(thread.spawn(move || work(&array))?);
        Ok(())
    }
}

fn carry_out(
    order: Local,
    array: &Array,
    exports: &Exports,
    election: Option<&Election>,
) -> Result<Vec<String>> {
    match order {
        Local::Export(arguments) => exports.add(array, &Export::from_arguments(arguments)?),
        Local::Unexport(volume) => exports.remove(&volume).map(|()| Vec::new()),
        Local::Promote => {
            election.inspect(|it| it.seize(array));
            array.promote()?;
            Ok(vec!["this node is the owner".into()])
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.exports.stop(&self.array);
        self.stop.cancel();
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}

/// The signals that stop a node or a demo.
pub fn stop_signals() -> std::io::Result<Signals> {
    let hangup = Some(Signal::Hangup).filter(|hangup| !hangup.is_ignored());
    Signals::new(
        [Signal::Interrupt, Signal::Terminate]
            .into_iter()
            .chain(hangup),
    )
}

impl Options {
    /// Runs the node until a signal comes.
    pub fn serve(&self) -> Result<()> {
        let (signals, runtime) = (stop_signals()?, rmi::Handle::current());
        let metrics = self
            .metrics
            .as_ref()
            .map(|address| Endpoint::start(&runtime, address))
            .transpose()?;
        self.export.iter().try_for_each(Export::check)?;
        let store = crate::disk::open(&self.disk, self.direct)?;
        let started = format!("node {} of {}", store.node(), store.shape());
        let mut daemon = Daemon::start(store, &self.node)?;
        crate::say(format_args!(
            "{started} listens on {}",
            daemon.array.node().local_addrs()[0]
        ));
        if let Some(metrics) = &metrics {
            crate::say(metrics.url());
            daemon.spawn("metrics", crate::metrics::keep_publishing)?;
        }
        for export in self.export.clone() {
            let exports = Arc::clone(&daemon.exports);
            daemon.spawn("first export", move |array| {
                exports.keep_trying(array, &export)
            })?;
        }
        signals.wait()?;
        // A second signal ends the process at once.
        drop(signals);
        Ok(())
    }
}
