//! `rmi dump` and `rmi top`: the clients of a process's control socket.

mod rates;
mod requests;
mod screen;
pub mod top;

use std::fs;
use std::io::{self, BufReader, Write};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use rmi::debug::{ControlSocket, Dump};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;

use crate::{Failure, failed};

const TIMEOUT: Duration = Duration::from_secs(60);

const OPEN_ONE: &str = "`rmi serve` and `rmi target` have one; in your own program, call rmi::debug::ControlSocket::open";

#[derive(Args)]
pub struct Process {
    /// A process id, or the path of a control socket [default: your only rmi process]
    #[arg(value_name = "PID|PATH")]
    process: Option<PathBuf>,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  rmi dump
  rmi dump 4242 --json")]
pub struct DumpOptions {
    #[command(flatten)]
    process: Process,
    /// Print one JSON object, with an entry for each thread
    #[arg(long)]
    json: bool,
}

fn folder_of(process: &str) -> io::Result<PathBuf> {
    Ok(ControlSocket::folder(
        fs::metadata(format!("/proc/{process}"))?.uid(),
    ))
}

impl Process {
    fn socket(&self) -> Result<PathBuf, Failure> {
        let Some(given) = &self.process else {
            return only_socket();
        };
        let Some(id) = given.to_str().and_then(|it| it.parse::<u32>().ok()) else {
            return Ok(given.clone());
        };
        let folder =
            folder_of(&id.to_string()).map_err(|_| failed(format!("there is no process {id}")))?;
        let socket = folder.join(format!("{id}.sock"));
        match socket.try_exists() {
            Ok(false) => Err(failed(format!(
                "process {id} has no control socket in {}. {OPEN_ONE}",
                folder.display()
            ))),
            _ => Ok(socket),
        }
    }
}

fn only_socket() -> Result<PathBuf, Failure> {
    let folder = folder_of("self").map_err(failed)?;
    let id_of = |path: PathBuf| {
        path.file_name()?
            .to_str()?
            .strip_suffix(".sock")?
            .parse::<u32>()
            .ok()
    };
    let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut ids = Vec::from_iter(
        entries
            .filter_map(|it| id_of(it.path()))
            .filter(|id| folder_of(&id.to_string()).is_ok()),
    );
    ids.sort_unstable();
    match ids[..] {
        [id] => Ok(folder.join(format!("{id}.sock"))),
        [] => Err(failed(format!(
            "no process has a control socket in {}. {OPEN_ONE}",
            folder.display()
        ))),
        _ => Err(Failure::Usage(format!(
            "name one of these processes: {ids:?}"
        ))),
    }
}

fn ask<T: DeserializeOwned>(socket: &Path, request: &str) -> Result<T, Failure> {
    let exchange = || -> io::Result<T> {
        if !fs::metadata(socket)?.file_type().is_socket() {
            return Err(io::Error::other("it is not a socket"));
        }
        let mut stream = UnixStream::connect(socket)?;
        // Another user could have made the folder first.
        let (server, user) = (socket_peercred(&stream)?, geteuid());
        if server.uid != user && !user.is_root() {
            return Err(io::Error::other("another user's process has it"));
        }
        let status = fs::read_to_string(format!("/proc/{}/status", server.pid.as_raw_pid()));
        if status.is_ok_and(|it| it.to_lowercase().contains("\nstate:\tt ")) {
            return Err(io::Error::other(
                "its process is stopped, by a signal or a debugger",
            ));
        }
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(format!("{request}\n").as_bytes())?;
        Ok(serde_json::from_reader(BufReader::new(stream))?)
    };
    exchange().map_err(|error| failed(format!("no answer from {}: {error}", socket.display())))
}

pub fn dump(options: &DumpOptions) -> Result<(), Failure> {
    crate::print(
        &ask::<Dump>(&options.process.socket()?, "dump")?,
        options.json,
    )
}
