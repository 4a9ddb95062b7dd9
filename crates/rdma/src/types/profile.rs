//! What two nodes tell each other, and what follows from it.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::{
    LEAST_PEER_MEMORY, LONGEST_NAME, LONGEST_TIMEOUT, MOST_BYTES, SHORTEST_TIMEOUT,
};
use super::{Error, MOST_PORTS, NodeBuilder, Result, Transport};

const DEFAULT_PEER_MEMORY: usize = 256 << 20;
/// So that the counts of a channel's grants can wrap at 32 bits.
const LARGEST_STANDING_GRANT: usize = 64 << 20;
const MOST_REACTORS: u16 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub(crate) name: String,
    /// 0 for a peer that has only been named.
    pub(crate) incarnation: u64,
    pub(crate) transport: Transport,
    pub(crate) reactors: u16,
    pub(crate) addresses: Vec<SocketAddr>,
    named_ports: u8,
    max_message: u32,
    tag_window: u32,
    timeout_ms: u32,
    peer_memory: Option<u64>,
}

/// What holds between two nodes. Both work it out alike.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    /// Lane `i` joins the reactors `i % n` of the two nodes, so each reactor has at least one.
    pub(crate) lanes: u16,
    pub(crate) max_message: usize,
    pub(crate) tag_window: usize,
    pub(crate) timeout: Duration,
    pub(crate) their_reactors: u16,
    pub(crate) their_incarnation: u64,
    peer_memory: usize,
}

impl Terms {
    /// The budget for messages, and that for requests. Handlers wait while replies take as much.
    pub(crate) fn account_bytes(&self) -> usize {
        self.peer_memory / 8
    }

    /// What a channel's sender may use without asking. All of those together are a quarter of an account.
    pub(crate) fn standing_grant(&self) -> usize {
        (self.account_bytes() / 4 / usize::from(self.lanes)).min(LARGEST_STANDING_GRANT)
    }

    pub(crate) fn bulk_bytes(&self) -> usize {
        self.peer_memory / 4
    }

    /// Beyond this a reply is discarded.
    pub(crate) fn reply_bytes(&self) -> usize {
        self.peer_memory / 2
    }
}

/// The place of one link among those of two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Slot {
    /// A pair of ports.
    pub(crate) path: u8,
    pub(crate) lane: u16,
}

impl Slot {
    pub(crate) fn reactor(self, reactors: u16) -> usize {
        (self.lane % reactors).into()
    }
}

impl Profile {
    pub(crate) fn new(
        settings: &NodeBuilder,
        incarnation: u64,
        transport: Transport,
        reactors: usize,
        addresses: Vec<SocketAddr>,
    ) -> Self {
        Self {
            name: settings.name.clone(),
            incarnation,
            transport,
            reactors: reactors.try_into().unwrap_or(u16::MAX),
            addresses,
            named_ports: settings.ports.len() as u8,
            max_message: settings.max_message as u32,
            tag_window: settings.tag_window as u32,
            timeout_ms: settings.peer_timeout.as_millis() as u32,
            peer_memory: settings.peer_memory.map(|bytes| bytes as u64),
        }
    }

    /// Stands for a node that has not been met, with this node's own limits.
    pub(crate) fn of_stranger(&self) -> Self {
        Self {
            name: String::new(),
            incarnation: 0,
            addresses: Vec::new(),
            ..self.clone()
        }
    }

    pub(crate) fn is_known(&self) -> bool {
        self.incarnation != 0
    }

    fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.into())
    }

    /// Whether this node can work with one that said `theirs`. The message suits either's log.
    pub(crate) fn check(&self, theirs: &Self) -> Result<()> {
        let is_size = |bytes: u32| (1..=MOST_BYTES).contains(&(bytes as usize));
        let is_in_range = theirs.name.len() <= LONGEST_NAME
            && (1..=MOST_REACTORS).contains(&theirs.reactors)
            && theirs.addresses.len().max(theirs.named_ports.into()) <= MOST_PORTS
            && is_size(theirs.max_message)
            && is_size(theirs.tag_window)
            && theirs.is_known()
            && theirs
                .peer_memory
                .is_none_or(|bytes| bytes >= LEAST_PEER_MEMORY as u64)
            && (SHORTEST_TIMEOUT..=LONGEST_TIMEOUT).contains(&theirs.timeout());
        Err(Error::refused(if !is_in_range {
            "a node's settings are out of range".to_owned()
        } else if theirs.incarnation == self.incarnation {
            "a node cannot connect to itself".to_owned()
        } else if !self.name.is_empty() && theirs.name == self.name {
            format!(
                "both nodes are named `{}`; give each its own name",
                self.name
            )
        } else if theirs.transport != self.transport {
            format!(
                "one node uses {} and the other {}; set the same transport on both",
                self.transport, theirs.transport
            )
        } else {
            return Ok(());
        }))
    }

    pub(crate) fn terms(&self, theirs: &Self) -> Terms {
        let lanes = self.reactors.max(theirs.reactors);
        let tag_window = self.tag_window.min(theirs.tag_window) as usize;
        // One tag that nobody receives then takes at most half of an account.
        let by_default = DEFAULT_PEER_MEMORY.max(16 * tag_window * usize::from(lanes));
        let memory = |of: &Self| of.peer_memory.map_or(by_default, |bytes| bytes as usize);
        Terms {
            lanes,
            peer_memory: memory(self).min(memory(theirs)),
            max_message: self.max_message.min(theirs.max_message) as usize,
            tag_window,
            timeout: self.timeout().min(theirs.timeout()),
            their_reactors: theirs.reactors,
            their_incarnation: theirs.incarnation,
        }
    }

    /// The address to dial for each path to a node that said `theirs` when `reached`.
    pub(crate) fn paths(&self, theirs: &Self, reached: SocketAddr) -> Vec<SocketAddr> {
        let as_seen_here = |&address: &SocketAddr| match address.ip() {
            ip if ip.is_unspecified() => Some(SocketAddr::new(reached.ip(), address.port())),
            ip if ip.is_loopback() && !reached.ip().is_loopback() => None,
            _ => Some(address),
        };
        let mut addresses = Vec::from_iter(theirs.addresses.iter().filter_map(as_seen_here));
        // Behind a proxy or a NAT, the addresses that a node knows are of no use.
        if !addresses.contains(&reached) {
            addresses = vec![reached];
        }
        let paths = addresses
            .len()
            .max(self.named_ports.min(theirs.named_ports).into());
        addresses.into_iter().cycle().take(paths).collect()
    }
}
