//! Reliable, ordered links, as a verbs adapter offers them. Everything above is the same for all
//! transports.
#![allow(unsafe_code)]

pub(crate) mod sim;
mod socket;
pub(crate) mod tcp;
#[cfg(feature = "verbs")]
mod verbs;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rmi_io::raw::Region;
use rmi_runtime::raw::simulation::is_simulated;
use serde::{Deserialize, Serialize};
pub(crate) use socket::Socket;

use crate::memory::Keys;
use crate::{Access, Error, NodeBuilder, Result, Transport};

/// The longest packet, and so the size of a receive slot.
pub(crate) const PACKET_BYTES: usize = 8192;
/// A link has at most this many packets posted,
pub(crate) const PACKET_DEPTH: usize = 64;
/// this many transfers,
pub(crate) const TRANSFER_DEPTH: usize = 64;
/// and this many bytes in those, so that a keepalive is never far behind.
pub(crate) const TRANSFER_BYTES: usize = 2 << 20;

/// An index that is reused after [`Sink::released`].
pub(crate) type LinkId = usize;

/// What one end of a link tells the other. TCP needs none of it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// Among its node's ports. It picks the port's key from a `RemoteBuf`, and its pool of slots.
    pub(crate) port: u8,
    pub(crate) queue_pair: u32,
    pub(crate) first_sequence: u32,
    /// InfiniBand's local id, and 0 on Ethernet.
    pub(crate) lid: u16,
    /// Whether packets need a routing header: always on Ethernet, and where InfiniBand says so.
    pub(crate) is_global: bool,
    pub(crate) gid: [u8; 16],
    pub(crate) gid_index: u8,
    pub(crate) mtu: u16,
    /// How many reads it can serve at once.
    pub(crate) reads: u8,
}

/// One contiguous read or write.
#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) is_read: bool,
    pub(crate) local: *mut [u8],
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    pub(crate) local_key: u32,
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// Hears what has happened on a wire's links.
pub(crate) trait Sink {
    fn received(&mut self, link: LinkId, packet: &[u8]);
    /// The link's oldest packet has left.
    fn sent(&mut self, link: LinkId);
    /// The link's oldest transfer has ended, and its memory is free again.
    fn transferred(&mut self, link: LinkId, result: Result<()>);
    /// The link is of no more use, and should be closed. This may come more than once.
    fn broke(&mut self, link: LinkId, why: Error);
    /// A closed link is gone, and nothing touches the memory of its transfers any more.
    fn released(&mut self, link: LinkId);
}

/// One reactor's links. No call parks. Dropping it releases every link without a word.
pub(crate) trait Wire: Send {
    /// Makes one end of a link on the port that suits `path` and `local`.
    fn open(&mut self, path: u8, local: IpAddr) -> Result<(LinkId, Endpoint)>;
    /// Points it at the other end, after which it may receive.
    fn aim(&mut self, link: LinkId, theirs: &Endpoint, timeout: Duration) -> Result<()>;
    /// Gives it the handshake's connection, after which it may send. The end of that breaks the link.
    fn start(&mut self, link: LinkId, socket: Socket) -> Result<()>;

    /// The key by which the link's adapter knows `bytes`, if it does.
    fn local_key(&mut self, link: LinkId, bytes: &[u8], origin: Option<&Region>) -> Option<u32>;
    fn longest_transfer(&self) -> usize;

    /// Copies a packet, for which the peer must have a receive slot. A failure breaks the link.
    fn post_packet(&mut self, link: LinkId, header: &[u8], body: &[u8]);
    /// # Safety
    /// Until the sink hears that the transfer has ended or the link has been released, or the wire
    /// is dropped, the local memory stays valid and nothing else writes it, nor reads that of a read.
    unsafe fn post_transfer(&mut self, link: LinkId, transfer: Transfer);
    /// Hands over what has been posted, in one batch for each link.
    fn flush(&mut self, sink: &mut dyn Sink);
    /// Says whether anything happened. Every slot that it reports is posted again when it returns.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// Breaks the link, and begins to release it. Call it once.
    fn close(&mut self, link: LinkId);
    /// Whether a packet that has been [`sent`](Sink::sent) survives the closing of its link.
    fn is_sent_final(&self) -> bool;
    /// Called ten times a second.
    fn tick(&mut self, sink: &mut dyn Sink);
    /// Says whether the reactor may now sleep on [`events`](Self::events), or must poll first.
    fn prepare_to_sleep(&mut self) -> bool;
    /// Readable when something has happened, or the doorbell has rung. A simulation needs none.
    fn events(&self) -> Option<BorrowedFd<'_>>;
}

/// Peers can reach some memory until this is dropped, and no access lands after that.
pub(crate) trait Window: Send + Sync {
    fn keys(&self) -> Keys;
}

/// What the wires of one node share.
pub(crate) trait Fabric: Send + Sync {
    fn transport(&self) -> Transport;

    fn new_wire(&self, doorbell: Option<BorrowedFd<'_>>) -> Result<Box<dyn Wire>>;

    /// Lets peers reach `bytes` as `address`.
    ///
    /// # Safety
    /// Until the window is dropped the bytes stay valid, and nothing else writes them. If `access`
    /// allows writing, nothing else reads them either.
    unsafe fn expose(
        &self,
        bytes: *mut [u8],
        address: u64,
        access: Access,
    ) -> Result<Box<dyn Window>>;
}

/// The first vacant index of a table of links, which grows if need be.
fn vacancy<T>(links: &mut Vec<Option<T>>) -> LinkId {
    links.iter().position(Option::is_none).unwrap_or_else(|| {
        links.push(None);
        links.len() - 1
    })
}

/// Why a node cannot use verbs.
enum NoVerbs {
    /// The machine or the build has none, which lets the automatic choice take TCP.
    Absent(String),
    #[cfg_attr(not(feature = "verbs"), expect(dead_code))]
    Failed(Error),
}

#[cfg(not(feature = "verbs"))]
mod verbs {
    use super::{Fabric, NoVerbs, NodeBuilder, SocketAddr};

    pub(super) fn open(_: &NodeBuilder, _: &[SocketAddr]) -> Result<Box<dyn Fabric>, NoVerbs> {
        Err(NoVerbs::Absent(
            "this program was built without the feature `verbs`".to_owned(),
        ))
    }
}

pub(crate) fn choose(settings: &NodeBuilder, listening: &[SocketAddr]) -> Result<Box<dyn Fabric>> {
    let is_free = settings.transport == Transport::Auto && settings.ports.is_empty();
    if settings.transport == Transport::Tcp || is_simulated() {
        return Ok(Box::<tcp::TcpFabric>::default());
    }
    match verbs::open(settings, listening) {
        Ok(fabric) => {
            tracing::info!("using the verbs transport");
            Ok(fabric)
        }
        Err(NoVerbs::Absent(why)) if is_free => {
            tracing::info!("using the tcp transport, since {why}");
            Ok(Box::<tcp::TcpFabric>::default())
        }
        Err(NoVerbs::Absent(why)) => Err(Error::unavailable(format!(
            "cannot use the verbs transport, since {why}"
        ))),
        Err(NoVerbs::Failed(error)) => Err(error),
    }
}
