//! A link during its handshake.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::operations::gone;
use super::packet::{Header, Kind};
use super::session::Session;
use super::{Address, Engine, State};
use crate::control::LinkClaim;
use crate::node::Shared;
use crate::wire::{Endpoint, Sink, Socket};
use crate::{Error, LinkInfo, Result, Transport};

/// Dropping it before [`start`](Self::start) breaks the link.
pub(crate) struct Draft {
    engine: Rc<Engine>,
    link: Option<Address>,
    endpoint: Endpoint,
}

impl Draft {
    /// On the reactor that is to own the link.
    pub(crate) fn open(node: &Arc<Shared>, path: u8, local: IpAddr) -> Result<Self> {
        let engine = Engine::here(node).ok_or_else(Error::closed)?;
        let (link, endpoint) = engine.with(|State { wire, links, .. }| {
            let (id, endpoint) = wire.open(path, local)?;
            Ok((
                links
                    .add(id, endpoint.port.into())
                    .inspect_err(|_| wire.close(id))?,
                endpoint,
            ))
        })?;
        Ok(Self {
            engine,
            link: Some(link),
            endpoint,
        })
    }

    pub(crate) fn endpoint(&self) -> Endpoint {
        self.endpoint
    }

    /// Readies the link to receive. A failure also goes to the claim.
    pub(crate) fn aim(&self, claim: LinkClaim, theirs: &Endpoint) -> Result<()> {
        let is_verbs = self.engine.node.profile.transport == Transport::Verbs;
        let info = LinkInfo {
            reactor: claim.slot.reactor(self.engine.node.profile.reactors),
            peer_reactor: claim.slot.reactor(claim.terms.their_reactors),
            port: claim.slot.path.into(),
            mtu: is_verbs.then_some(self.endpoint.mtu.min(theirs.mtu).into()),
            gid_index: is_verbs.then_some(self.endpoint.gid_index),
        };
        let timeout = claim.terms.timeout;
        self.step(|State { wire, links, .. }, address| {
            links.touch(address).ok_or_else(gone)?.session =
                Some(Session::new(claim, info, theirs.port));
            wire.aim(address.link, theirs, timeout)
        })
    }

    /// The dialer probes first, since the acceptor was ready before it answered.
    pub(crate) fn start(mut self, socket: Socket) -> Result<()> {
        self.step(|State { wire, links, .. }, address| {
            let session = links
                .touch(address)
                .and_then(|link| link.session.as_mut())
                .ok_or_else(gone)?;
            if session.claim.is_dialed {
                session.notes.push_back(Header::of(Kind::Probe));
            }
            wire.start(address.link, socket)
        })?;
        self.link = None;
        Ok(())
    }

    /// A failure breaks the link.
    fn step(&self, f: impl FnOnce(&mut State, Address) -> Result<()>) -> Result<()> {
        let Some(address) = self.link else {
            return Ok(());
        };
        self.engine.with(|state| {
            let result = if state.is_closing {
                Err(Error::closed())
            } else {
                f(state, address)
            };
            if let (Err(why), Some(_)) = (&result, state.links.touch(address)) {
                state.links.broke(address.link, why.clone());
            }
            result
        })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        drop(self.step(|_, _| Err(Error::down("its handshake broke off"))));
    }
}
