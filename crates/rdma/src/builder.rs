//! The settings of a node.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use rmi_runtime::Handle;
use serde::{Deserialize, Serialize};

use crate::{Error, Node, Result};

pub(crate) const MOST_PORTS: usize = 8;
pub(crate) const LONGEST_NAME: usize = 255;
/// Of a message, and of a tag's window.
pub(crate) const MOST_BYTES: usize = 1 << 30;
pub(crate) const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
const SHORTEST_KEY: usize = 16;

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

/// A port of an RDMA device, for [`NodeBuilder::port`]. No method parks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) gid_index: Option<u8>,
    pub(crate) traffic_class: u8,
}

impl Port {
    /// Port 1 of the device that `ibv_devices` lists under this name.
    pub fn new(device: impl Into<String>) -> Self {
        Self {
            device: device.into(),
            number: 1,
            gid_index: None,
            traffic_class: 0,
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
}

/// The settings of a [`Node`]. They are checked by [`build`](Self::build), which alone parks.
#[derive(Clone)]
#[must_use]
pub struct NodeBuilder {
    pub(crate) name: String,
    pub(crate) transport: Transport,
    pub(crate) addresses: Vec<String>,
    pub(crate) ports: Vec<Port>,
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) allows_anyone: bool,
    pub(crate) max_message: usize,
    pub(crate) tag_window: usize,
    pub(crate) receive_slots: usize,
    pub(crate) peer_timeout: Duration,
}

impl NodeBuilder {
    pub(crate) fn new() -> Self {
        Self {
            name: String::new(),
            transport: Transport::Auto,
            addresses: Vec::new(),
            ports: Vec::new(),
            key: None,
            allows_anyone: false,
            max_message: 16 << 20,
            tag_window: 1 << 20,
            receive_slots: 256,
            peer_timeout: Duration::from_secs(5),
        }
    }

    /// A name of up to 255 bytes that no other node of the cluster has. By it, a peer that this
    /// node dials knows it again after a restart.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The default is [`Transport::Auto`].
    pub fn transport(mut self, transport: Transport) -> Self {
        self.transport = transport;
        self
    }

    /// Accepts peers at `host:port`. Call it once for each network port, up to 8 times: a peer
    /// that connects to one address makes links to all of them.
    pub fn listen(mut self, address: impl fmt::Display) -> Self {
        self.addresses.push(address.to_string());
        self
    }

    /// Uses this RDMA port, and so the verbs transport. Call it once for each, up to 8 times. Two
    /// nodes pair their ports in that order. By default a link uses the port of its local address.
    pub fn port(mut self, port: Port) -> Self {
        self.ports.push(port);
        self
    }

    /// The cluster's secret, of at least 16 bytes. Each side proves that it has it. Data is neither
    /// encrypted nor signed.
    pub fn key(mut self, key: impl AsRef<[u8]>) -> Self {
        self.key = Some(key.as_ref().to_vec());
        self
    }

    /// Lets a node without a [`key`](Self::key) listen beyond loopback, and accept or dial anyone.
    /// Otherwise such a node trusts only its own user and root, on its own machine.
    pub fn allow_unauthenticated(mut self, allow: bool) -> Self {
        self.allows_anyone = allow;
        self
    }

    /// The longest message, request or reply: 16 MiB by default, and at most 1 GiB. The smaller of
    /// two peers' settings holds.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    /// How many bytes of one tag a link may have sent that have not been received, or answered:
    /// 1 MiB by default. Each message counts 256 more than its length. The smaller of two peers'
    /// settings holds.
    pub fn tag_window(mut self, bytes: usize) -> Self {
        self.tag_window = bytes;
        self
    }

    /// The receive buffers of 8 KiB that each reactor posts on each port: 256 by default. A reactor
    /// can have one link on a port for every four.
    pub fn receive_slots(mut self, slots: usize) -> Self {
        self.receive_slots = slots;
        self
    }

    /// How long a link or a handshake may be silent: 5 s by default, and at least 0.5 s. Keepalives
    /// go out four times as often. The smaller of two peers' settings holds.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    /// Starts the node on every reactor of `runtime`. Parks.
    ///
    /// # Errors
    /// `InvalidInput` for a bad setting, and `Unavailable` for an address that is taken, a missing
    /// device or too little locked memory. Whatever had been set up is undone.
    #[track_caller]
    pub fn build(self, runtime: &Handle) -> Result<Node> {
        self.check()?;
        Node::start(self, runtime)
    }

    fn check(&self) -> Result<()> {
        fn within<T: PartialOrd + fmt::Debug>(
            what: &str,
            value: T,
            least: T,
            most: T,
        ) -> Result<()> {
            match least <= value && value <= most {
                true => Ok(()),
                false => Err(Error::invalid(format!(
                    "{what} is {value:?}, and must be from {least:?} to {most:?}"
                ))),
            }
        }
        within("the length of the name", self.name.len(), 0, LONGEST_NAME)?;
        within(
            "the number of addresses",
            self.addresses.len(),
            0,
            MOST_PORTS,
        )?;
        within("the number of ports", self.ports.len(), 0, MOST_PORTS)?;
        within("max_message", self.max_message, 1, MOST_BYTES)?;
        within("tag_window", self.tag_window, 1, MOST_BYTES)?;
        within("receive_slots", self.receive_slots, 16, 16_384)?;
        within(
            "peer_timeout",
            self.peer_timeout,
            SHORTEST_TIMEOUT,
            LONGEST_TIMEOUT,
        )?;
        if let Some(len) = self
            .key
            .as_ref()
            .map(Vec::len)
            .filter(|&len| len < SHORTEST_KEY)
        {
            return Err(Error::invalid(format!(
                "the key has {len} bytes, and needs at least {SHORTEST_KEY}; `openssl rand -hex 32` makes one"
            )));
        }
        if self.transport == Transport::Tcp && !self.ports.is_empty() {
            return Err(Error::invalid(
                "an RDMA port is named, but the transport is tcp; its ports are the addresses that it listens on",
            ));
        }
        Ok(())
    }
}

/// Leaves the key out.
impl fmt::Debug for NodeBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeBuilder")
            .field("name", &self.name)
            .field("transport", &self.transport)
            .field("addresses", &self.addresses)
            .field("ports", &self.ports)
            .finish_non_exhaustive()
    }
}
