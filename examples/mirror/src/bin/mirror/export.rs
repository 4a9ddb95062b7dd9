//! `mirror serve`: the volume for NBD clients, a VM or the kernel.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use rmi::nbd::{self, Address, Listener, Tls, User};
use rmi::signal::{Signal, Signals};
use rmi::{ublk, vhost_user};

/// For each server's requests, once a signal has come.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[group(id = "export")]
pub struct Options {
    /// Serve NBD on unix:PATH, HOST:PORT, or a PORT of 127.0.0.1 [default: 127.0.0.1:10809, without
    /// --vhost-user or --ublk]
    #[arg(long, value_name = "ADDRESS")]
    nbd: Option<Address>,
    /// Serve a VM through a vhost-user-blk socket at this path
    #[arg(long, value_name = "PATH")]
    vhost_user: Option<PathBuf>,
    /// Give the volume to this machine's kernel, as /dev/ublkbN; needs root
    #[arg(long)]
    ublk: bool,
    /// Make NBD clients use TLS, with the certificates in this folder, as `rmi serve` does
    #[arg(long, value_name = "FOLDER")]
    tls_certificates: Option<PathBuf>,
    /// Admit this local user's clients too, beside this user's and root's; may be repeated
    #[arg(long, value_name = "USER")]
    allow_user: Vec<User>,
    /// Admit any NBD client that can connect; without TLS, needed for --nbd beyond loopback
    #[arg(long, conflicts_with = "allow_user")]
    allow_unauthenticated: bool,
}

impl Options {
    fn prepare_nbd(&self) -> Result<Option<(nbd::ServerBuilder, Listener)>> {
        let is_default = !self.ublk && self.vhost_user.is_none();
        let Some(address) = self.nbd.clone().or(is_default.then_some("10809".parse()?)) else {
            let is_for_nbd = self.allow_unauthenticated || self.tls_certificates.is_some();
            ensure!(
                !is_for_nbd,
                "--allow-unauthenticated and --tls-certificates need --nbd"
            );
            return Ok(None);
        };
        let listener = Listener::bind_addr(&address)?;
        let mut server = nbd::Server::builder().allow_unauthenticated(self.allow_unauthenticated);
        match &self.tls_certificates {
            Some(folder) => server = server.tls(Tls::from_folder(folder)?),
            None => ensure!(
                listener.is_local() || self.allow_unauthenticated,
                "anyone on the network could use the volume at {address}; give --nbd a loopback address \
                 or a Unix socket, or add --tls-certificates or --allow-unauthenticated"
            ),
        }
        Ok(Some((server, listener)))
    }

    /// Runs the node until a signal comes.
    pub fn serve(&self, node: &crate::node::Options) -> Result<()> {
        let signals = Signals::new([Signal::Interrupt, Signal::Terminate])?;
        let (nbd, users) = (self.prepare_nbd()?, || self.allow_user.iter().copied());
        if self.ublk {
            ublk::check()?;
        }
        let mirror = node.start()?;
        let volume = || Arc::clone(&mirror);
        let nbd = nbd.map(|(server, listener)| {
            // Beside TLS, which has its own way of admitting clients, the users are the VM's.
            let are_for_nbd = self.tls_certificates.is_none() || self.vhost_user.is_none();
            let users = users().filter(|_| are_for_nbd);
            let server = users.fold(server, nbd::ServerBuilder::allow_user);
            server.export("", volume()).start(listener)
        });
        let nbd = nbd.transpose()?;
        let vm = self.vhost_user.as_ref().map(|path| {
            let server = vhost_user::Server::builder(volume());
            users()
                .fold(server, vhost_user::ServerBuilder::allow_user)
                .start(path)
        });
        let vm = vm.transpose()?;
        let kernel = self.ublk.then(|| ublk::Server::builder(volume()).start());
        let kernel = kernel.transpose()?;
        let uri = nbd.iter().map(|server| server.uri(""));
        let paths = vm.iter().map(|server| server.path());
        let paths = paths.chain(kernel.iter().map(|server| server.path()));
        for line in uri.chain(paths.map(|path| path.display().to_string())) {
            // A script may read only the first.
            let _ = writeln!(std::io::stdout(), "{line}");
        }
        signals.wait()?;
        drop(signals);

        // A VM's request that failed for want of an owner would not be tried again after a restart.
        let vm = vm.map_or(Ok(()), |server| {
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
        let kernel = kernel.map_or(Ok(()), |server| server.shutdown(GRACE));
        let nbd = nbd.map_or(Ok(()), |server| server.shutdown(GRACE));
        match vm.and(kernel).and(nbd) {
            // The last flush fails where there is no owner, but this node has nothing to lose by it.
            Err(_) if !mirror.status().is_serving && !mirror.has_unflushed_writes() => Ok(()),
            outcome => Ok(outcome?),
        }
    }
}
