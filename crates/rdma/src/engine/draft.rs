//! A link during its handshake.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::link::Session;
use super::operations::gone;
use super::{Address, Engine, State};
use crate::shared::{LinkClaim, Shared};
use crate::types::{Error, LinkInfo, Result, Transport};
use crate::wire::{Aiming, Endpoint, Opened, Sink, Socket};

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
            let Opened {
                link,
                endpoint,
                pool,
            } = wire.open(path, local)?;
            Ok((
                links.add(link, pool).inspect_err(|_| wire.close(link))?,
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

    /// Readies the link to receive. A failure also goes to the claim. Parks.
    pub(crate) fn aim(&self, claim: LinkClaim, theirs: &Endpoint) -> Result<()> {
        let (profile, ours) = (&self.engine.node.profile, &self.endpoint);
        let is_verbs = profile.transport == Transport::Verbs;
        let info = LinkInfo {
            reactor: claim.slot.reactor(profile.reactors),
            peer_reactor: claim.slot.reactor(claim.terms.their_reactors),
            port: claim.slot.path.into(),
            mtu: is_verbs.then_some(ours.mtu.min(theirs.mtu).into()),
            gid_index: is_verbs.then_some(ours.gid_index),
            service_level: is_verbs.then_some(ours.service_level),
            partition_key: is_verbs.then_some(ours.partition_key),
        };
        let (timeout, mut rest) = (claim.terms.timeout, Aiming::default());
        self.step(|State { wire, links, .. }, address| {
            // The slot's last link is closed before this one can come up, and earlier conversations end.
            links.review(claim.member.id);
            claim.check()?;
            let channel = links.channels.open(
                (&claim.member, &claim.conversation),
                claim.terms,
                claim.slot.lane,
            );
            links.touch(address).ok_or_else(gone)?.session =
                Some(Session::new(claim, channel, info, theirs.port));
            wire.aim(address.link, theirs, timeout)
                .map(|aiming| rest = aiming)
        })?;
        let aimed = rest.finish();
        self.step(|_, _| aimed)
    }

    /// The dialer probes first, since the acceptor was ready before it answered.
    pub(crate) fn start(mut self, socket: Socket) -> Result<()> {
        self.step(|State { wire, links, .. }, address| {
            let session = links
                .touch(address)
                .and_then(|link| link.session.as_mut())
                .ok_or_else(gone)?;
            session.owes_probe |= session.claim.is_dialed;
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
        self.engine.with_no_parking(|state| {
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
