//! The ways in which `rmi serve` offers its disk.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use rmi::block::BlockDevice;
use rmi::nbd::{self, Address, Listener, Tls, User};
use rmi::{ublk, vhost_user};

use crate::{Failure, failed};

#[derive(Args)]
pub(super) struct Exports {
    /// Serve NBD on unix:PATH, HOST:PORT, or a PORT of 127.0.0.1 [default: 127.0.0.1:10809, without
    /// --vhost-user or --ublk]
    #[arg(long, value_name = "ADDRESS")]
    nbd: Option<Address>,
    /// Serve a VM through a vhost-user-blk socket at this path
    #[arg(long, value_name = "PATH", value_parser = socket_path)]
    vhost_user: Option<PathBuf>,
    /// Give the disk to this machine's kernel, as /dev/ublkbN; needs root
    #[arg(long)]
    ublk: bool,
    /// The serial number that a VM sees, of up to 20 characters [default: from the disk's id]
    #[arg(long, value_name = "TEXT", requires = "vhost_user")]
    serial: Option<String>,
    /// Make NBD clients use TLS and show a certificate; the folder has server-cert.pem, server-key.pem
    /// and ca-cert.pem
    #[arg(long, value_name = "FOLDER")]
    tls_certificates: Option<PathBuf>,
    /// Admit this local user too, by name or uid; may be repeated
    #[arg(long, value_name = "USER")]
    allow_user: Vec<User>,
    /// Admit any NBD client that can connect; without TLS, needed beyond loopback
    #[arg(long, conflicts_with = "allow_user")]
    allow_unauthenticated: bool,
}

/// Takes the form that `--nbd` has, too.
fn socket_path(text: &str) -> Result<PathBuf, &'static str> {
    match text.strip_prefix("unix:").unwrap_or(text) {
        "" => Err("the path is empty"),
        path => Ok(path.into()),
    }
}

/// What the NBD server needs, got before the disk is opened.
pub(super) struct NbdSetup {
    listener: Listener,
    tls: Option<Tls>,
}

#[derive(Default)]
pub(super) struct Servers {
    pub(super) nbd: Option<nbd::Server>,
    pub(super) vhost_user: Option<vhost_user::Server>,
    pub(super) ublk: Option<ublk::Server>,
}

impl Exports {
    pub(super) fn needs_whole_sectors(&self) -> bool {
        self.ublk || self.vhost_user.is_some()
    }

    /// Finds what mistakes it can without the disk, so that those leave no new file.
    pub(super) fn prepare(&self) -> Result<Option<NbdSetup>, Failure> {
        let usage = |message: &str| Err(Failure::Usage(message.to_owned()));
        let default =
            (!self.needs_whole_sectors()).then(|| Address::Tcp("127.0.0.1".to_owned(), 10809));
        let address = self.nbd.clone().or(default);
        if address.is_none() && (self.allow_unauthenticated || self.tls_certificates.is_some()) {
            return usage("--allow-unauthenticated and --tls-certificates are for NBD; add --nbd");
        }
        if address.is_none() && self.vhost_user.is_none() && !self.allow_user.is_empty() {
            return usage(
                "--allow-user is for sockets; a ublk disk has the permissions of its file in /dev",
            );
        }
        if self.ublk {
            ublk::check().map_err(failed)?;
        }
        // It is held until the NBD socket has been made, in case that has the same path.
        let vhost_user = self
            .vhost_user
            .clone()
            .map(|path| Listener::bind_addr(&Address::Unix(path)));
        let _vhost_user = vhost_user.transpose().map_err(failed)?;
        let Some(address) = address else {
            return Ok(None);
        };
        let tls = self
            .tls_certificates
            .as_ref()
            .map(Tls::from_folder)
            .transpose()
            .map_err(failed)?;
        let listener = Listener::bind_addr(&address).map_err(failed)?;
        if !listener.is_local() && tls.is_none() && !self.allow_unauthenticated {
            return usage(&format!(
                "listening on {address} would let anyone on the network use the disk, as plain NBD has no \
                 authentication; listen on loopback or a Unix socket, or add --tls-certificates or \
                 --allow-unauthenticated"
            ));
        }
        Ok(Some(NbdSetup { listener, tls }))
    }

    /// Starts the servers that have sockets.
    pub(super) fn listen(
        &self,
        setup: Option<NbdSetup>,
        device: &Arc<dyn BlockDevice>,
        read_only: bool,
    ) -> io::Result<Servers> {
        let (mut servers, users) = (Servers::default(), || self.allow_user.iter().copied());
        if let Some(path) = &self.vhost_user {
            let server = vhost_user::Server::builder(Arc::clone(device)).read_only(read_only);
            let server = users().fold(server, vhost_user::ServerBuilder::allow_user);
            let server = self
                .serial
                .iter()
                .fold(server, vhost_user::ServerBuilder::serial);
            servers.vhost_user = Some(server.start(path)?);
        }
        if let Some(NbdSetup { listener, tls }) = setup {
            let lacks = if tls.is_some() {
                "authentication"
            } else {
                "authentication or encryption"
            };
            let is_exposed = !listener.is_local() && self.allow_unauthenticated;
            let server = nbd::Server::builder().allow_unauthenticated(self.allow_unauthenticated);
            // Beside TLS, which has its own way of admitting clients, the users are the VM's.
            let users = users().filter(|_| tls.is_none() || self.vhost_user.is_none());
            let server = users.fold(server, nbd::ServerBuilder::allow_user);
            let server = tls.into_iter().fold(server, nbd::ServerBuilder::tls);
            let server = match read_only {
                true => server.export_read_only("", Arc::clone(device)),
                false => server.export("", Arc::clone(device)),
            };
            servers.nbd = Some(server.start(listener)?);
            if is_exposed {
                tracing::warn!("listening beyond this machine, without {lacks}");
            }
        }
        Ok(servers)
    }

    /// This comes last, since a later failure would remove a disk that has just been recovered.
    pub(super) fn attach(
        &self,
        device: Arc<dyn BlockDevice>,
        read_only: bool,
    ) -> io::Result<Option<ublk::Server>> {
        let start = || ublk::Server::builder(device).read_only(read_only).start();
        self.ublk.then(start).transpose()
    }
}

impl Servers {
    /// Stops them all within one `grace`, and returns the first error.
    pub(super) fn shutdown(self, grace: Duration) -> io::Result<()> {
        let began = Instant::now();
        let left = || grace.saturating_sub(began.elapsed());
        let ublk = self.ublk.map_or(Ok(()), |server| server.shutdown(left()));
        let vhost_user = self
            .vhost_user
            .map_or(Ok(()), |server| server.shutdown(left()));
        let nbd = self.nbd.map_or(Ok(()), |server| server.shutdown(left()));
        ublk.and(vhost_user).and(nbd)
    }
}
