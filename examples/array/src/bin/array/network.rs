//! How nodes and commands reach one another.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rmi::rdma::{Node, NodeBuilder, Port, Transport};
use serde::{Deserialize, Serialize};

#[derive(clap::Args, Clone, Serialize, Deserialize)]
#[group(id = "network")]
pub struct Options {
    /// A secret of 16 bytes or more that all nodes have; needed beyond loopback, or between users. If the file is
    /// UTF-8, a byte-order mark and white space at its ends do not count
    #[arg(long, value_name = "PATH", env = "ARRAY_KEY_FILE")]
    key_file: Option<PathBuf>,
    /// auto, tcp or verbs
    #[arg(long, default_value = "auto", env = "ARRAY_TRANSPORT")]
    #[serde(default)]
    transport: Transport,
    /// The RDMA device [default: the one that has the address]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

impl Options {
    pub fn build(&self, node: NodeBuilder) -> Result<Node> {
        let mut node = self
            .device
            .iter()
            .fold(node.transport(self.transport), |node, it| {
                node.port(Port::new(it))
            });
        if let Some(path) = &self.key_file {
            let key = rmi::fs::read(path)
                .with_context(|| format!("could not read {}", path.display()))?;
            node = node.key(str::from_utf8(&key).map_or(&key[..], |text| {
                text.trim_start_matches('\u{feff}').trim_ascii().as_bytes()
            }));
        }
        node.build(&rmi::Handle::current()).context(
            "could not use the network (see `--key-file`, `--transport` and the addresses)",
        )
    }
}
