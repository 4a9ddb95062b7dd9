//! The calls between the two nodes. Data under 8 KiB rides in the message, and the rest goes by RDMA.

use std::sync::Arc;
use std::time::Duration;

use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::rdma::{self, Access, Message, Node, Peer, RemoteBuf};
use rmi::sync::IVar;
use rmi::{Class, block};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::replica::MAX_TRANSFER;

const RDMA_FROM: usize = 8 << 10;

/// Each kind of call has its own tag, and so its own window. A change to one needs a new number.
#[derive(Clone, Copy)]
pub enum Tag {
    /// Either way: how do you stand?
    Heartbeat = 21,
    /// From the owner: start a session.
    Join,
    /// From the owner: make this change.
    Apply,
    /// From the owner: make your changes durable.
    Commit,
    /// From the owner: the copies are equal outside these regions.
    Sweep,
    /// From the owner: you are up to date.
    CaughtUp,
    /// From the owner: describe these blocks, and perhaps send them.
    Inspect,
    /// From the owner: I serve no more, and you have every change.
    Release,
    /// From the follower: read for my client.
    Read,
    /// From the follower: change the volume for my client.
    Change,
    /// From the follower: flush for my client.
    Flush,
    /// From the follower: compare the copies for my operator.
    Verify,
    /// From the follower: let me be the owner.
    HandOver,
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Failure {
    /// A later try may work.
    #[error("{0}")]
    NotNow(String),
    /// The call may have been carried out, or may still be.
    #[error("{0}")]
    Lost(String),
    #[error("on this node, {0}")]
    Disk(#[from] block::Error),
    #[error("on the peer {0}, {1}")]
    PeerDisk(String, block::Error),
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<rdma::Error> for Failure {
    fn from(error: rdma::Error) -> Self {
        Self::Lost(error.to_string())
    }
}

impl From<postcard::Error> for Failure {
    fn from(error: postcard::Error) -> Self {
        Self::Lost(format!("a message is not a mirror's: {error}"))
    }
}

pub struct Link {
    pub node: Node,
    pub address: String,
    peer: IVar<Peer>,
}

impl Link {
    pub fn new(node: Node, address: String) -> Self {
        Self {
            node,
            address,
            peer: IVar::new(),
        }
    }

    /// Once it has been reached, the node keeps it connected.
    fn peer(&self) -> Result<&Peer> {
        if self.peer.try_read().is_none() {
            drop(self.peer.write(self.node.connect(&self.address)?));
        }
        Ok(self.peer.read())
    }

    /// Makes a call that has no data.
    pub fn call<R: DeserializeOwned>(
        &self,
        tag: Tag,
        header: impl Serialize,
        timeout: Duration,
    ) -> Result<R> {
        Ok(self
            .exchange(tag, header, None, Bufs::default(), timeout)?
            .0)
    }

    /// Makes a call whose handler can [`Request::take`] `data`.
    pub fn push(
        &self,
        tag: Tag,
        header: impl Serialize,
        data: Bufs<'_>,
        timeout: Duration,
    ) -> Result<()> {
        let call = |remote: Option<&RemoteBuf>, inline| {
            self.exchange(tag, &header, remote, inline, timeout)
                .map(|((), _)| ())
        };
        match data.len() {
            ..RDMA_FROM => call(None, data),
            _ => self
                .node
                .with_readable(data, |remote| call(Some(remote), Bufs::default()))?,
        }
    }

    /// Makes a call whose handler fills `into`, with [`Request::give`].
    pub fn pull<R: DeserializeOwned>(
        &self,
        tag: Tag,
        header: impl Serialize,
        mut into: BufsMut<'_>,
        timeout: Duration,
    ) -> Result<R> {
        let call = |remote: Option<&RemoteBuf>| {
            self.exchange(tag, &header, remote, Bufs::default(), timeout)
        };
        if into.len() >= RDMA_FROM {
            return self
                .node
                .with_exposed(into, Access::Write, |remote| call(Some(remote)))?
                .map(|(reply, _)| reply);
        }
        let (reply, data) = call(None)?;
        if data.len() != into.len() {
            return Err(Failure::Lost("a reply has the wrong length".into()));
        }
        into.copy_from_slice(&data);
        Ok(reply)
    }

    /// A request is its header, perhaps a `RemoteBuf`, and data. A reply is a result, and data.
    fn exchange<R: DeserializeOwned>(
        &self,
        tag: Tag,
        header: impl Serialize,
        remote: Option<&RemoteBuf>,
        inline: Bufs<'_>,
        timeout: Duration,
    ) -> Result<(R, Vec<u8>)> {
        let mut request = postcard::to_allocvec(&(header, remote))?;
        inline
            .iter()
            .for_each(|segment| request.extend_from_slice(segment));
        let reply = self.peer()?.timeout(timeout).call(tag as u16, &request)?;
        let (result, data) = postcard::take_from_bytes::<Result<R>>(&reply)?;
        match result {
            Ok(reply) => Ok((reply, data.to_vec())),
            Err(Failure::Disk(error)) => Err(Failure::PeerDisk(self.address.clone(), error)),
            Err(Failure::PeerDisk(_, error)) => Err(Failure::Disk(error)),
            Err(failure) => Err(failure),
        }
    }

    /// Answers the calls of `tag` for as long as `service` lives, each on a thread of `class`.
    pub fn serve<
        S: Send + Sync + 'static,
        H: DeserializeOwned + 'static,
        R: Serialize + 'static,
    >(
        &self,
        service: &Arc<S>,
        class: &Class,
        tag: Tag,
        handler: fn(&S, H, &mut Request<'_>) -> Result<R>,
    ) -> rdma::Result<()> {
        let service = Arc::downgrade(service);
        self.node
            .serve_in(class, tag as u16, move |message: Message| {
                let service = service.upgrade().ok_or("the node is stopping")?;
                let ((header, remote), inline) = postcard::take_from_bytes(&message)?;
                let mut request = Request {
                    peer: message.peer(),
                    remote,
                    inline,
                    reply: IoBuf::default(),
                };
                let mut reply = postcard::to_allocvec(&handler(&service, header, &mut request))?;
                reply.extend_from_slice(&request.reply);
                Ok(reply)
            })
    }
}

/// The data of a call that is being handled.
pub struct Request<'a> {
    peer: &'a Peer,
    remote: Option<RemoteBuf>,
    inline: &'a [u8],
    reply: IoBuf,
}

impl Request<'_> {
    /// What the caller has pushed.
    pub fn take(&self) -> Result<IoBuf> {
        let Some(remote) = &self.remote else {
            return Ok(IoBuf::from(self.inline));
        };
        let mut data = buffer(remote.len() as u64)?;
        self.peer.read(remote, 0, &mut data)?;
        Ok(data)
    }

    /// Gives the caller what it pulls.
    pub fn give(&mut self, data: IoBuf) -> Result<()> {
        match &self.remote {
            Some(remote) => self.peer.write(remote, 0, &data)?,
            None => self.reply = data,
        }
        Ok(())
    }
}

/// Room for one request's data.
pub fn buffer(len: u64) -> block::Result<IoBuf> {
    match len as usize {
        len @ ..=MAX_TRANSFER => Ok(IoBuf::try_unzeroed(len)?),
        _ => Err(block::ErrorKind::InvalidInput.into()),
    }
}
