//! The settings of a node.

use std::fmt;
use std::time::Duration;

use super::{Error, Port, Result, Transport};

pub(crate) const MOST_PORTS: usize = 8;
pub(crate) const LONGEST_NAME: usize = 255;
/// Of a message, and of a tag's window.
pub(crate) const MOST_BYTES: usize = 1 << 30;
pub(crate) const SHORTEST_TIMEOUT: Duration = Duration::from_millis(500);
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
pub(super) const LEAST_PEER_MEMORY: usize = 1 << 20;
const SHORTEST_KEY: usize = 16;

/// The receive buffers of one reactor and port, which come in pools.
#[derive(Clone, Copy)]
pub(crate) struct ReceiveSlots {
    pub(crate) per_pool: usize,
    /// Whether another pool is added when the links need it.
    pub(crate) may_grow: bool,
}

impl ReceiveSlots {
    /// Each link needs four.
    pub(crate) fn links_per_pool(self) -> usize {
        self.per_pool / 4
    }

    pub(crate) fn exhausted(self) -> Error {
        Error::unavailable(format!(
            "a reactor has the {} links that its {} receive slots allow; raise receive_slots",
            self.links_per_pool(),
            self.per_pool
        ))
    }
}

/// The settings of a [`Node`](crate::Node). They are checked by [`build`](Self::build), which alone parks.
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
    pub(crate) peer_memory: Option<usize>,
    pub(crate) receive_slots: ReceiveSlots,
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
            peer_memory: None,
            receive_slots: ReceiveSlots {
                per_pool: 256,
                may_grow: true,
            },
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

    /// How many bytes of one tag a reactor may have sent that have not been received, or answered:
    /// 1 MiB by default. Each message counts 256 more than its length. The smaller of two peers'
    /// settings holds.
    pub fn tag_window(mut self, bytes: usize) -> Self {
        self.tag_window = bytes;
        self
    }

    /// The most that one peer can make this node hold, over all its tags, links and reconnections: an eighth
    /// each for messages and for requests, a quarter for bulk data, and half for replies. Each part may be
    /// passed by one message. The smaller of two peers' settings holds, and the least is 1 MiB.
    ///
    /// The default is 256 MiB, or 16 windows for each reactor of the larger node if that is more.
    pub fn peer_memory(mut self, bytes: usize) -> Self {
        self.peer_memory = Some(bytes);
        self
    }

    /// Fixes the number of receive buffers of 8 KiB that each reactor posts on each port. A reactor can
    /// then have one link on a port for every four. By default it adds 256 whenever its links need them.
    pub fn receive_slots(mut self, slots: usize) -> Self {
        self.receive_slots = ReceiveSlots {
            per_pool: slots,
            may_grow: false,
        };
        self
    }

    /// How long a link or a handshake may be silent: 5 s by default, and at least 0.5 s. Keepalives
    /// go out four times as often. The smaller of two peers' settings holds.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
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
        within("receive_slots", self.receive_slots.per_pool, 16, 16_384)?;
        if let Some(bytes) = self.peer_memory {
            within("peer_memory", bytes, LEAST_PEER_MEMORY, 1 << 40)?;
        }
        for port in &self.ports {
            within("a port's service level", port.service_level, 0, 15)?;
        }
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
