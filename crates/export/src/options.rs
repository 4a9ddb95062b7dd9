//! The command-line options with which a program offers a disk, as `rmi serve` does.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rmi_block::block::BlockDevice;
use rmi_runtime::now;

use crate::nbd::{self, Address, Listener, Tls, User};
use crate::{ublk, vhost_user};

/// `--nbd`, `--vhost-user`, `--ublk` and the options that go with them. Flatten it into a `clap` command.
///
/// ```no_run
/// # use rmi_block::block::MemoryDevice;
/// # use rmi_export::ExportOptions;
/// #[derive(clap::Parser)]
/// struct Command {
///     #[command(flatten)]
///     exports: ExportOptions,
/// }
///
/// # fn main() -> std::io::Result<()> {
/// let prepared = <Command as clap::Parser>::parse().exports.prepare()?;
/// let servers = prepared.start(MemoryDevice::new(1 << 30, 512)?)?;
/// servers.places().for_each(|place| println!("{place}"));
/// # Ok(())
/// # }
/// ```
#[derive(clap::Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct ExportOptions {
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

/// Options that have been checked, with the NBD server's socket bound.
#[derive(Debug)]
#[must_use]
pub struct PreparedExports {
    options: ExportOptions,
    nbd: Option<(Listener, Option<Tls>)>,
    read_only: bool,
}

/// The servers of one disk.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Servers {
    /// That of `--nbd`.
    pub nbd: Option<nbd::Server>,
    /// That of `--vhost-user`.
    pub vhost_user: Option<vhost_user::Server>,
    /// That of `--ublk`.
    pub ublk: Option<ublk::Server>,
}

/// Why options could not be prepared.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PrepareError {
    /// They do not go together, or would admit strangers.
    #[error("{0}")]
    Usage(String),
    /// A socket, a certificate or the ublk driver cannot be used.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<PrepareError> for io::Error {
    fn from(error: PrepareError) -> Self {
        match error {
            PrepareError::Usage(message) => Self::new(io::ErrorKind::InvalidInput, message),
            PrepareError::Io(error) => error,
        }
    }
}

impl ExportOptions {
    /// Whether the disk's size must be a multiple of 512 bytes.
    pub fn needs_whole_sectors(&self) -> bool {
        self.ublk || self.vhost_user.is_some()
    }

    /// Finds what mistakes it can without the disk. Call it before making one, so that a mistake leaves
    /// nothing behind. Parks.
    ///
    /// # Errors
    /// See [`PrepareError`].
    pub fn prepare(&self) -> Result<PreparedExports, PrepareError> {
        Ok(PreparedExports {
            nbd: self.prepare_nbd()?,
            options: self.clone(),
            read_only: false,
        })
    }

    /// Arguments that give these options to a process with another current folder. Never parks.
    ///
    /// # Errors
    /// If the current folder is gone, or a path is not UTF-8.
    pub fn to_arguments(&self) -> io::Result<Vec<String>> {
        let absolute = |path: &PathBuf| {
            let not_text = |_| {
                io::Error::new(
                    io::ErrorKind::InvalidInput,
                    format!("{path:?} is not UTF-8"),
                )
            };
            std::path::absolute(path)?
                .into_os_string()
                .into_string()
                .map_err(not_text)
        };
        let nbd = match &self.nbd {
            Some(Address::Unix(path)) => Some(format!("unix:{}", absolute(path)?)),
            other => other.as_ref().map(Address::to_string),
        };
        let valued = [
            ("nbd", nbd),
            (
                "vhost-user",
                self.vhost_user.as_ref().map(absolute).transpose()?,
            ),
            (
                "tls-certificates",
                self.tls_certificates.as_ref().map(absolute).transpose()?,
            ),
            ("serial", self.serial.clone()),
        ];
        let users = self
            .allow_user
            .iter()
            .map(|&user| ("allow-user", Some(u32::from(user).to_string())));
        let valued = valued
            .into_iter()
            .chain(users)
            .filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
        let flags = [
            ("--ublk", self.ublk),
            ("--allow-unauthenticated", self.allow_unauthenticated),
        ];
        Ok(valued
            .chain(
                flags
                    .into_iter()
                    .filter(|it| it.1)
                    .map(|it| it.0.to_owned()),
            )
            .collect())
    }

    fn prepare_nbd(&self) -> Result<Option<(Listener, Option<Tls>)>, PrepareError> {
        let usage = |message: &str| Err(PrepareError::Usage(message.to_owned()));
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
            ublk::check()?;
        }
        // It is held until the NBD socket has been made, in case that has the same path.
        let vhost_user = self
            .vhost_user
            .clone()
            .map(|path| Listener::bind_addr(&Address::Unix(path)));
        let _vhost_user = vhost_user.transpose()?;
        let Some(address) = address else {
            return Ok(None);
        };
        let tls = self
            .tls_certificates
            .as_ref()
            .map(Tls::from_folder)
            .transpose()?;
        let listener = Listener::bind_addr(&address)?;
        if !listener.is_local() && tls.is_none() && !self.allow_unauthenticated {
            return usage(&format!(
                "listening on {address} would let anyone on the network use the disk, as plain NBD has no \
                 authentication; listen on loopback or a Unix socket, or add --tls-certificates or \
                 --allow-unauthenticated"
            ));
        }
        Ok(Some((listener, tls)))
    }
}

impl PreparedExports {
    /// Has the servers refuse writes.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Starts the servers, on the caller's runtime. Parks.
    ///
    /// # Errors
    /// Those of each server's own `start`.
    pub fn start(self, device: impl BlockDevice) -> io::Result<Servers> {
        self.start_if(device, || Ok(()))
    }

    /// Like [`start`](Self::start), but calls `check` once the sockets are served, and before the kernel is
    /// given a disk. A failure after that would remove a disk that has just been recovered.
    pub fn start_if(
        self,
        device: impl BlockDevice,
        check: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Servers> {
        let Self {
            options,
            nbd,
            read_only,
        } = self;
        let (device, mut servers) = (Arc::new(device), Servers::default());
        let users = || options.allow_user.iter().copied();
        if let Some(path) = &options.vhost_user {
            let server = vhost_user::Server::builder(Arc::clone(&device)).read_only(read_only);
            let server = users().fold(server, vhost_user::ServerBuilder::allow_user);
            let server = options
                .serial
                .iter()
                .fold(server, vhost_user::ServerBuilder::serial);
            servers.vhost_user = Some(server.start(path)?);
        }
        if let Some((listener, tls)) = nbd {
            let lacks = if tls.is_some() {
                "authentication"
            } else {
                "authentication or encryption"
            };
            let is_exposed = !listener.is_local() && options.allow_unauthenticated;
            let server =
                nbd::Server::builder().allow_unauthenticated(options.allow_unauthenticated);
            // Beside TLS, which has its own way of admitting clients, the users are the VM's.
            let users = users().filter(|_| tls.is_none() || options.vhost_user.is_none());
            let server = users.fold(server, nbd::ServerBuilder::allow_user);
            let server = tls.into_iter().fold(server, nbd::ServerBuilder::tls);
            let server = match read_only {
                true => server.export_read_only("", Arc::clone(&device)),
                false => server.export("", Arc::clone(&device)),
            };
            servers.nbd = Some(server.start(listener)?);
            if is_exposed {
                tracing::warn!("listening beyond this machine, without {lacks}");
            }
        }
        check()?;
        if options.ublk {
            servers.ublk = Some(ublk::Server::builder(device).read_only(read_only).start()?);
        }
        Ok(servers)
    }
}

impl Servers {
    /// What to give to the clients: the NBD server's URI, the VM's socket, and the kernel's disk.
    pub fn places(&self) -> impl Iterator<Item = String> {
        let vm = self.vhost_user.iter().map(vhost_user::Server::path);
        let paths = vm.chain(self.ublk.iter().map(ublk::Server::path));
        let uri = self.nbd.iter().map(|server| server.uri(""));
        uri.chain(paths.map(|path: &Path| path.display().to_string()))
    }

    /// Stops them all within one `grace`, and returns the first error. Parks.
    pub fn shutdown(self, grace: Duration) -> io::Result<()> {
        let began: Instant = now();
        let left = || grace.saturating_sub(now() - began);
        let ublk = self.ublk.map_or(Ok(()), |server| server.shutdown(left()));
        let vhost_user = self
            .vhost_user
            .map_or(Ok(()), |server| server.shutdown(left()));
        let nbd = self.nbd.map_or(Ok(()), |server| server.shutdown(left()));
        ublk.and(vhost_user).and(nbd)
    }
}
