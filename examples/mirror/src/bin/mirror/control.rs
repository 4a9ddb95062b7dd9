//! The socket on which a running node takes its operator's commands.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rmi::net::{UnixListener, UnixStream};
use rmi_mirror::Mirror;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Order {
    Status,
    Promote { force: bool },
    Discard,
}

/// The status after the order, or why it was refused.
type Answer = Result<String, String>;

#[derive(clap::Args)]
pub struct Place {
    /// The copy's file or raw device
    pub disk: PathBuf,
    /// The node's socket [default: DISK.sock]
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
}

impl Place {
    pub fn socket(&self) -> PathBuf {
        self.control
            .clone()
            .unwrap_or_else(|| self.disk.with_added_extension("sock"))
    }

    /// `None` if no node is running.
    pub fn send(&self, order: Order) -> Result<Option<String>> {
        let Some(mut stream) = self.connect()? else {
            return Ok(None);
        };
        stream.write_all(&postcard::to_allocvec(&order)?)?;
        stream.shutdown(Shutdown::Write)?;
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes)?;
        let answer: Answer = postcard::from_bytes(&bytes).context("the node gave no answer")?;
        answer.map(Some).map_err(|refusal| anyhow!(refusal))
    }

    fn connect(&self) -> Result<Option<UnixStream>> {
        match UnixStream::connect(self.socket()) {
            Ok(stream) => Ok(Some(stream)),
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error).with_context(|| self.advice()),
        }
    }

    pub fn listen(&self) -> Result<Control> {
        let path = self.socket();
        let is_socket = fs::symlink_metadata(&path).is_ok_and(|it| it.file_type().is_socket());
        if is_socket && self.connect()?.is_none() {
            fs::remove_file(&path).with_context(|| self.advice())?;
        }
        let listener = UnixListener::bind(&path).with_context(|| self.advice())?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(Control { listener, path })
    }

    fn advice(&self) -> String {
        format!(
            "could not use the socket {} (`--control` names another)",
            self.socket().display()
        )
    }
}

pub struct Control {
    listener: UnixListener,
    path: PathBuf,
}

impl Control {
    /// Answers on a thread, until the node stops.
    pub fn serve(self, mirror: &Arc<Mirror>) -> Result<()> {
        let (life, mirror) = (mirror.life(), Arc::downgrade(mirror));
        let thread = rmi::Builder::new()
            .name("operator".into())
            .cancel_token(&life);
        thread.spawn(move || {
            while !life.is_cancelled() {
                let accepted = self.listener.accept().map_err(anyhow::Error::from);
                if accepted
                    .and_then(|(stream, _)| answer(stream, &mirror))
                    .is_err()
                {
                    life.wait_timeout(Duration::from_millis(10));
                }
            }
            drop(self);
        })?;
        Ok(())
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.path));
    }
}

fn answer(mut stream: UnixStream, mirror: &Weak<Mirror>) -> Result<()> {
    let mut bytes = Vec::new();
    stream.set_read_timeout(Some(Duration::from_secs(1)))?;
    Read::by_ref(&mut stream).take(16).read_to_end(&mut bytes)?;
    let mirror = mirror.upgrade().context("the node is stopping")?;
    let done = match postcard::from_bytes(&bytes)? {
        Order::Status => Ok(()),
        Order::Promote { force } => mirror.promote(force),
        Order::Discard => mirror.discard_changes(),
    };
    let answer: Answer = done
        .map(|()| mirror.status().to_string())
        .map_err(|error| format!("{error:#}"));
    Ok(stream.write_all(&postcard::to_allocvec(&answer)?)?)
}
