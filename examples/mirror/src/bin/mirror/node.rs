//! Starting a node, from the command line or from an RPC call.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rmi::rdma::{Node, Port, Transport};
use rmi_mirror::{Mirror, Settings};
use serde::{Deserialize, Serialize};

use crate::control::NodePaths;

#[derive(clap::Args, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The file or raw device that `mirror create` has labelled
    disk: PathBuf,
    /// Listen for the other node here
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// Where the other node listens
    #[arg(long, value_name = "HOST:PORT")]
    peer: String,
    /// A secret of 16 bytes or more that both nodes have; needed beyond loopback, or between two users. If the file is
    /// UTF-8, a byte-order mark and white space at its ends do not count
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
    /// auto, tcp or verbs
    #[arg(long, default_value = "auto")]
    #[serde(default)]
    transport: Transport,
    /// The RDMA device [default: the one that has the listening address]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// Bypass the page cache
    #[arg(long)]
    #[serde(default)]
    direct: bool,
    /// The peer is lost after this much silence [default: 5]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
    /// A request fails when it has waited this long for an owner [default: 30]
    #[arg(long, value_name = "SECONDS")]
    patience: Option<f64>,
    /// Copy at most this much a second when catching the other node up [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    catch_up_rate: Option<NonZeroU64>,
    /// Take the operator's commands on this socket [default: DISK.sock]
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
}

impl Options {
    pub fn start(&self) -> Result<Arc<Mirror>> {
        let mut settings = Settings::new(&self.peer);
        settings.timeout = seconds("timeout", self.timeout)?.unwrap_or(settings.timeout);
        settings.request_timeout =
            seconds("patience", self.patience)?.unwrap_or(settings.request_timeout);
        settings.catch_up_rate = self.catch_up_rate;
        let has_port = self
            .peer
            .rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        ensure!(
            has_port,
            "the peer is `{}`, but must be HOST:PORT",
            self.peer
        );
        ensure!(
            self.peer != self.listen,
            "the peer must be the other node, and not this one"
        );

        let replica = crate::image::open(&self.disk, self.direct)?;
        let mut node = Node::builder()
            .listen(&self.listen)
            .transport(self.transport);
        if let Some(path) = &self.key_file {
            let key = rmi::fs::read(path)
                .with_context(|| format!("could not read {}", path.display()))?;
            node = node.key(key_in(&key));
        }
        if let Some(device) = &self.device {
            node = node.port(Port::new(device));
        }
        let node = node
            .peer_timeout(settings.timeout)
            .build(&rmi::Handle::current())
            .with_context(|| match self.key_file {
                Some(_) => "could not start the node",
                None => "could not start the node, which has no `--key-file`",
            })?;

        let place = NodePaths {
            disk: self.disk.clone(),
            control: self.control.clone(),
        };
        let control = place.listen()?;
        let mirror = Arc::new(Mirror::start(replica, node, settings)?);
        control.serve(&mirror)?;
        Ok(mirror)
    }
}

fn rate(text: &str) -> Result<NonZeroU64> {
    NonZeroU64::new(crate::image::size(text)?).context("write more than 0, or leave the option out")
}

/// Drops what an editor may put around a key that is text.
fn key_in(file: &[u8]) -> &[u8] {
    match str::from_utf8(file) {
        Ok(text) => text.trim_start_matches('\u{feff}').trim_ascii().as_bytes(),
        Err(_) => file,
    }
}

fn seconds(name: &str, value: Option<f64>) -> Result<Option<Duration>> {
    let is_valid = value.is_none_or(|value| (0.5..=3600.0).contains(&value));
    ensure!(is_valid, "the {name} must be from 0.5 to 3600 seconds");
    Ok(value.map(Duration::from_secs_f64))
}

#[cfg(test)]
mod tests {
    use super::key_in;

    #[test]
    fn only_a_key_that_is_text_is_trimmed() {
        assert_eq!(key_in("\u{feff}a secret\r\n".as_bytes()), b"a secret");
        assert_eq!(key_in(b" \xFF\n"), b" \xFF\n");
    }
}
