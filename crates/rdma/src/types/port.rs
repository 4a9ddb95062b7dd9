//! Transports, ports and links, as users name and see them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// What carries a node's traffic. Peers must use the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Transport {
    /// Verbs if the feature `verbs` is on and a port is active, and otherwise TCP. It is logged.
    #[default]
    Auto,
    /// Reliable connections on RoCE or InfiniBand. It never falls back.
    Verbs,
    /// Sockets, for machines without RDMA.
    Tcp,
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_named = |it: &Self| it.to_string().eq_ignore_ascii_case(text.trim());
        let found = [Self::Auto, Self::Verbs, Self::Tcp]
            .into_iter()
            .find(is_named);
        found.ok_or_else(|| {
            Error::invalid(format!(
                "`{text}` is no transport; write auto, verbs or tcp"
            ))
        })
    }
}

/// A port of an RDMA device, for [`NodeBuilder::port`](crate::NodeBuilder::port). No method parks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) gid_index: Option<u8>,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
    pub(crate) partition_key: Option<u16>,
}

impl Port {
    /// Port 1 of the device that `ibv_devices` lists under this name.
    pub fn new(device: impl Into<String>) -> Self {
        Self {
            device: device.into(),
            number: 1,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            partition_key: None,
        }
    }

    /// Another port of the device, counted from 1.
    pub fn number(mut self, number: u8) -> Self {
        self.number = number;
        self
    }

    /// Uses this entry of the GID table, and not the routable RoCE v2 one of the local address.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// The type-of-service byte of RoCE packets, by which switches find their lossless queue.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = class;
        self
    }

    /// InfiniBand's service level, from 0 to 15, which picks the packets' virtual lane. The default is 0.
    pub fn service_level(mut self, level: u8) -> Self {
        self.service_level = level;
        self
    }

    /// The InfiniBand partition, such as `0x8001`. The port's table must have the key, with or without
    /// the bit of full membership. The default is the table's first entry.
    pub fn partition_key(mut self, key: u16) -> Self {
        self.partition_key = Some(key);
        self
    }
}

/// One link that is up, from [`Peer::links`](crate::Peer::links).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The reactor that owns it.
    pub reactor: usize,
    /// The peer's reactor.
    pub peer_reactor: usize,
    /// Which pair of ports it joins, from 0.
    pub port: usize,
    /// On verbs, the MTU that the two sides agreed on.
    pub mtu: Option<usize>,
    /// On verbs, this side's entry of the GID table.
    pub gid_index: Option<u8>,
    /// On verbs, the service level of this side's packets.
    pub service_level: Option<u8>,
    /// On verbs, this side's partition key.
    pub partition_key: Option<u16>,
}
