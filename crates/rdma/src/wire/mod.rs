//! Reliable, ordered links, as a verbs adapter offers them. Everything above is the same for all
//! transports.
#![allow(unsafe_code)]

mod bare;
pub(crate) mod sim;
mod socket;
pub(crate) mod tcp;
#[cfg_attr(not(feature = "verbs"), path = "no_verbs.rs")]
mod verbs;
mod windows;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use bare::BareLink;
use rmi_io::raw::{Region, off_reactor};
use rmi_runtime::raw::simulation::is_simulated;
use serde::{Deserialize, Serialize};
pub(crate) use socket::Socket;

pub(crate) use windows::{OpenWindow, RemoteAddress, Windows, fresh_address};

use crate::types::packet::PACKET_BYTES;
use crate::types::{Access, Error, Keys, NodeBuilder, ReceiveSlots, Result, Transport};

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
    /// Among its node's ports. It picks the port's key from a `RemoteBuf`.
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
    pub(crate) service_level: u8,
    pub(crate) partition_key: u16,
}

/// One end of a link that has just been made.
pub(crate) struct Opened {
    pub(crate) link: LinkId,
    pub(crate) endpoint: Endpoint,
    /// Which pool of receive slots it uses.
    pub(crate) pool: usize,
}

impl Opened {
    /// For a socket, whose pools are only counts.
    fn socket(link: LinkId, slots: ReceiveSlots) -> Self {
        let pool = if slots.may_grow {
            link / slots.links_per_pool()
        } else {
            0
        };
        Self {
            link,
            endpoint: Endpoint::default(),
            pool,
        }
    }
}

/// The part of aiming a link that can wait for the network, if it has one.
#[derive(Default)]
#[must_use]
pub(crate) struct Aiming(Option<Box<dyn FnOnce() -> Result<()> + Send>>);

impl Aiming {
    /// Parks while a helper thread does it.
    pub(crate) fn finish(self) -> Result<()> {
        let Some(work) = self.0 else { return Ok(()) };
        off_reactor(|| Ok(work())).unwrap_or_else(|_| Err(Error::closed()))
    }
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
    fn open(&mut self, path: u8, local: IpAddr) -> Result<Opened>;
    /// Points it at the other end. It may receive once the result has been finished.
    fn aim(&mut self, link: LinkId, theirs: &Endpoint, timeout: Duration) -> Result<Aiming>;
    /// Gives it the handshake's connection, after which it may send. The end of that breaks the link.
    fn start(&mut self, link: LinkId, socket: Socket) -> Result<()>;

    /// The key by which the link's adapter knows `bytes`, if it does.
    fn local_key(&mut self, link: LinkId, bytes: &[u8], origin: Option<&Region>) -> Option<u32>;
    fn longest_transfer(&self) -> usize;

    /// Whether the peer must have a receive slot for each packet.
    fn needs_credits(&self) -> bool;
    /// Copies a packet. A failure breaks the link.
    fn post_packet(&mut self, link: LinkId, header: &[u8], body: &[u8]);
    /// # Safety
    /// Until the transfer has ended or been forsaken, the link has been released, or the wire is dropped,
    /// the local memory stays valid and nothing else writes it, nor reads that of a read.
    unsafe fn post_transfer(&mut self, link: LinkId, transfer: Transfer);
    /// Lets go of the memory of the link's posted transfer `index`, from the oldest, and says whether it
    /// could. The sink still hears of its end.
    fn forsake(&mut self, link: LinkId, index: usize) -> bool;
    /// Hands over what has been posted, in one batch for each link.
    fn flush(&mut self, sink: &mut dyn Sink);
    /// Says whether anything happened. Every slot that it reports is posted again when it returns.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// Breaks the link, and begins to release it. Call it once.
    fn close(&mut self, link: LinkId);
    /// Whether a packet that has been [`sent`](Sink::sent) survives the closing of its link.
    fn is_sent_final(&self) -> bool;
    /// Whether a drop would wait for an [`Aiming`].
    fn is_aiming(&self) -> bool {
        false
    }
    /// Called ten times a second.
    fn tick(&mut self, sink: &mut dyn Sink);
    /// Says whether the reactor may now sleep on [`events`](Self::events), or must poll first.
    fn prepare_to_sleep(&mut self) -> bool;
    /// Readable when something has happened, or the doorbell has rung. A simulation needs none.
    fn events(&self) -> Option<BorrowedFd<'_>>;
}

/// Peers can reach some memory until this is dropped, and no access lands after that.
pub(crate) trait Window: Send + Sync {
    /// Its address, and its key on each port.
    fn place(&self) -> (u64, Keys);
    /// Says that no access is under way, and that none will come.
    fn note_quiet(&mut self);
}

/// What the wires of one node share.
pub(crate) trait Fabric: Send + Sync {
    fn transport(&self) -> Transport;

    fn new_wire(&self, doorbell: Option<BorrowedFd<'_>>) -> Result<Box<dyn Wire>>;

    /// Lets peers reach `bytes` through the adapters, if there are any.
    ///
    /// # Safety
    /// Until the window is dropped the bytes stay valid, and nothing else writes them. If `access`
    /// allows writing, nothing else reads them either.
    unsafe fn expose(&self, bytes: *mut [u8], access: Access) -> Result<Option<Box<dyn Window>>>;
}

/// The first vacant index of a table, which grows if need be.
pub(crate) fn vacancy<T>(links: &mut Vec<Option<T>>) -> LinkId {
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

pub(crate) fn choose(
    settings: &NodeBuilder,
    listening: &[SocketAddr],
    reactors: usize,
    windows: &Arc<Windows>,
) -> Result<Box<dyn Fabric>> {
    let tcp = || Box::new(tcp::TcpFabric(Arc::clone(windows), settings.receive_slots));
    let is_free = settings.transport == Transport::Auto && settings.ports.is_empty();
    if settings.transport == Transport::Tcp || is_simulated() {
        return Ok(tcp());
    }
    match verbs::open(settings, listening, reactors) {
        Ok(fabric) => {
            tracing::info!("using the verbs transport");
            Ok(fabric)
        }
        Err(NoVerbs::Absent(why)) if is_free => {
            tracing::info!("using the tcp transport, since {why}");
            Ok(tcp())
        }
        Err(NoVerbs::Absent(why)) => Err(Error::unavailable(format!(
            "cannot use the verbs transport, since {why}"
        ))),
        Err(NoVerbs::Failed(error)) => Err(error),
    }
}
