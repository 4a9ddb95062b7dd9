//! `mirror serve`: the volume for NBD clients, a VM or the kernel.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rmi::exports::ExportOptions;
use rmi::metrics::Endpoint;
use rmi::signal::{Signal, Signals};

/// For each server's requests, once a signal has come.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "export")]
pub struct Options {
    #[command(flatten)]
    exports: ExportOptions,
    /// Serve figures for Prometheus on HOST:PORT, or a PORT of 127.0.0.1, to anyone who can connect
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
}

impl Options {
    /// Runs the node until a signal comes.
    pub fn serve(&self, node: &crate::node::Options) -> Result<()> {
        let signals = Signals::new([Signal::Interrupt, Signal::Terminate])?;
        let start = |address| Endpoint::start(&rmi::Handle::current(), address);
        let metrics = self.metrics.as_ref().map(start).transpose()?;
        let exports = self.exports.prepare()?;
        let mirror = node.start()?;
        let mut servers = exports.start(Arc::clone(&mirror))?;
        for line in servers.places().chain(metrics.iter().map(Endpoint::url)) {
            // A script may read only the first.
            let _ = writeln!(std::io::stdout(), "{line}");
        }
        signals.wait()?;
        drop(signals);

        // A VM's request that failed for want of an owner would not be tried again after a restart.
        let vm = servers.vhost_user.take().map_or(Ok(()), |server| {
            rmi::scope(|s| {
                let stopping = s
                    .spawn(|| server.shutdown(GRACE))
                    .join_timeout(GRACE + Duration::from_secs(1));
                mirror.stop_waiting();
                stopping
                    .unwrap_or_else(|late| late.join())
                    .expect("a shutdown does not panic")
            })
        });
        mirror.stop_waiting();
        match vm.and(servers.shutdown(GRACE)) {
            // The last flush fails where there is no owner, but this node has nothing to lose by it.
            Err(_) if !mirror.status().is_serving && !mirror.has_unflushed_writes() => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}
